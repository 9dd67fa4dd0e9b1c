//! `sheen recover`.
