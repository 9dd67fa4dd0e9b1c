//! The management service: its server (`mgs`), and its target's state machine (`mgt`).

pub(crate) mod mgs;
pub(crate) mod mgt;
pub(crate) mod recovery;
