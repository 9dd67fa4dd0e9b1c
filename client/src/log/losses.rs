//! The changes that have been lost after their calls had returned, until a sync has reported them.

use std::collections::BTreeMap;

use sheen_proto::{Error, Fid, Result};

#[derive(Default)]
pub(crate) struct Losses {
    first: Option<Error>,
    /// The first in each directory.
    of_names: BTreeMap<Fid, Error>,
}

impl Losses {
    pub(crate) fn note(&mut self, fid: Fid, directory: Option<Fid>, cause: &Error) {
        let message = format!("a change of {fid} has been lost after its call had returned: {cause}");
        tracing::warn!("{message}");
        let loss = Error::Io(message);
        if let Some(directory) = directory {
            self.of_names.entry(directory).or_insert_with(|| loss.clone());
        }
        self.first.get_or_insert(loss);
    }

    pub(crate) fn take(&mut self) -> Result<()> {
        self.first.take().map_or(Ok(()), Err)
    }

    pub(crate) fn take_of(&mut self, directory: Fid) -> Result<()> {
        self.of_names.remove(&directory).map_or(Ok(()), Err)
    }
}
