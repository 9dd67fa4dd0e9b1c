//! The verbs of Lustre's `lfs`, with its flags and its output.

pub(crate) mod df;
pub(crate) mod getstripe;
pub(crate) mod osts;
pub(crate) mod setstripe;

use anyhow::{Result, ensure};
use sheen_client::{OstIndex, Target, Targets};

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

/// Goes on after a path that failed, as `lfs` does, and fails at the end.
#[derive(Default)]
struct Failures(Option<anyhow::Error>);

impl Failures {
    fn note(&mut self, outcome: Result<()>) {
        outcome.err().and_then(|error| self.0.replace(error)).iter().for_each(crate::output::complain);
    }

    fn finish(self) -> Result<()> {
        self.0.map_or(Ok(()), Err)
    }
}
