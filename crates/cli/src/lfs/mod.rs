//! The verbs of Lustre's `lfs`, with its flags and its output.

pub(crate) mod df;
pub(crate) mod getstripe;
pub(crate) mod osts;
pub(crate) mod setstripe;

use anyhow::{Result, ensure};
use sheen_client::{OstIndex, Target, Targets};

use crate::output::Failures;

/// A flag of Lustre's that Sheen lacks is refused by name, never ignored.
fn refuse(flag: &str, given: Option<&String>) -> Result<()> {
    ensure!(given.is_none(), "{flag} is not supported");
    Ok(())
}

fn osts_of(targets: &Targets) -> Vec<OstIndex> {
    targets
        .targets
        .iter()
        .filter_map(|target| if let Target::Ost(index) = target { Some(*index) } else { None })
        .collect()
}
