//! `sheen pool`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use sheen_client::{OstIndex, Target, Targets};
use sheen_fuse::control::{Order, question};
use sheen_proto::pool::{self, PoolChange};

use crate::commands::lfs::indexes;
use crate::output::{self, say, target_name};
use crate::reach::Reach;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a pool
    New(Members),
    /// Add OSTs to a pool
    Add(Members),
    /// Take OSTs out of a pool; files keep their layouts
    Remove(Members),
    /// Remove a pool; files keep their layouts
    Destroy(Pool),
    /// List the pools with their OSTs
    List {
        /// A mount point or a client.toml
        cluster: PathBuf,
        /// List only this pool
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Pool {
    /// A mount point or a client.toml
    cluster: PathBuf,
    name: String,
}

#[derive(clap::Args)]
pub(crate) struct Members {
    #[command(flatten)]
    pool: Pool,
    /// Indexes, ranges such as 0-3, or names such as OST000a
    #[arg(value_delimiter = ',')]
    osts: Vec<String>,
}

impl Members {
    fn osts(&self, needed: bool) -> Result<BTreeSet<OstIndex>> {
        ensure!(!needed || !self.osts.is_empty(), "name at least one OST");
        Ok(self
            .osts
            .iter()
            .map(|word| indexes(word, "OST"))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .map(OstIndex)
            .collect())
    }
}

/// Lustre writes a pool as `FSNAME.POOL`.
pub(crate) fn bare_name<'a>(name: &'a str, file_system: &str) -> &'a str {
    name.strip_prefix(file_system).and_then(|rest| rest.strip_prefix('.')).unwrap_or(name)
}

fn list(targets: &Targets, name: Option<String>, as_json: bool) -> Result<()> {
    let name = name.map(|name| bare_name(&name, &targets.name).to_owned());
    name.iter().try_for_each(|name| pool::members(&targets.pools, name).map(drop))?;
    let pools = targets.pools.iter().filter(|(pool, _)| name.as_ref().is_none_or(|name| name == *pool));
    if as_json {
        return Ok(output::json(&pools.map(|(name, osts)| json!({ "name": name, "osts": osts })).collect())?);
    }
    for (name, osts) in pools {
        say!("Pool: {}.{name}", targets.name)?;
        osts.iter().try_for_each(|ost| say!("{}_UUID", target_name(&targets.name, Target::Ost(*ost))))?;
    }
    Ok(())
}

pub(crate) async fn run(command: Command) -> Result<()> {
    let (change, Pool { cluster, name }) = match command {
        Command::New(members) => (PoolChange::New(members.osts(false)?), members.pool),
        Command::Add(members) => (PoolChange::Add(members.osts(true)?), members.pool),
        Command::Remove(members) => (PoolChange::Remove(members.osts(true)?), members.pool),
        Command::Destroy(pool) => (PoolChange::Destroy, pool),
        Command::List { cluster, name, json } => {
            return list(&Reach::new(&cluster).await?.ask(question::Targets).await?, name, json);
        }
    };
    let reach = Reach::new(&cluster).await?;
    let targets: Targets = reach.ask(question::Targets).await?;
    let name = bare_name(&name, &targets.name).to_owned();
    reach.order(Order::Pool(name, change)).await
}
