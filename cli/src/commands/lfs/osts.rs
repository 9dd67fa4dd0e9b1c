//! `sheen osts`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use sheen_client::Target;

use crate::output::{self, say, target_name};
use crate::reach::{Answer, Reach};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Mount points or client.toml files [default: every mount]
    paths: Vec<PathBuf>,
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut rows = Vec::new();
    for reach in Reach::all(&arguments.paths).await? {
        let survey = reach.survey().await?;
        if !arguments.json {
            say!("OBDS:")?;
        }
        for Answer { target, health, closed, .. } in &survey.targets {
            let Target::Ost(index) = target else { continue };
            let uuid = target_name(&survey.name, *target) + "_UUID";
            let state = if health.is_ok() { "ACTIVE" } else { "INACTIVE" };
            match arguments.json {
                true => {
                    rows.push(json!({ "index": index.0, "uuid": uuid, "state": state, "closed": closed }))
                }
                false => say!(
                    "{}: {uuid} {state}{}",
                    index.0,
                    if *closed { " (closed to new files)" } else { "" }
                )?,
            }
        }
    }
    if arguments.json {
        output::json(&rows.into())?;
    }
    Ok(())
}
