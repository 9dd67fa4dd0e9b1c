//! `sheen cp`, `rm`, `du` and `find`.
