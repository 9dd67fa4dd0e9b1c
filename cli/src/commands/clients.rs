//! `sheen clients` and `sheen evict`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use serde_json::json;
use sheen_client::admin::ClientAdmin;
use sheen_client::{Client, MdtIndex, Target};
use sheen_lnet::Lane;
use sheen_proto::activity::Label;
use sheen_proto::key::Rank;
use sheen_proto::mds::SessionReport;
use sheen_proto::{Call, SessionId, mds};

use crate::output::{self, Failures, say};
use crate::reach::Reach;

/// Longer than a failover, and than the lease of a client that is evicted.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub(crate) struct List {
    /// The client.toml of an administrator's key
    #[arg(value_name = "ADMIN.toml")]
    cluster: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Evict {
    /// The client.toml of an administrator's key
    #[arg(value_name = "ADMIN.toml")]
    cluster: PathBuf,
    /// An id that `sheen clients` shows or, for all that have it, a HOST:PID, an address or a key's name
    client: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Who {
    key: String,
    address: String,
    id: String,
}

#[derive(Default)]
struct Holdings {
    sessions: Vec<(MdtIndex, SessionId)>,
    /// As `sheen top` names it.
    process: Option<String>,
    open_files: u64,
    locks: u64,
    lapsed: bool,
}

async fn ask<C: Call<Family = mds::Request>>(
    client: &Client,
    mdt: MdtIndex,
    request: &C,
) -> Result<C::Reply> {
    let answer =
        tokio::time::timeout(PATIENCE, client.cluster().call(Target::Mdt(mdt), Lane::Urgent, request));
    Ok(answer.await.with_context(|| format!("{} does not answer", Target::Mdt(mdt)))??)
}

/// The clients of the MDTs that answer.
async fn gather(client: &Client, failures: &mut Failures) -> Result<BTreeMap<Who, Holdings>> {
    client.key().claim().power.require(Rank::Admin)?;
    let sessions = async |mdt| {
        let mut all: Vec<SessionReport> = Vec::new();
        while let request = (mds::Sessions { after: all.last().map(|last| last.session) })
            && let more @ [_, ..] = &ask(client, mdt, &request).await?[..]
        {
            all.extend_from_slice(more);
        }
        anyhow::Ok((mdt, all))
    };
    let mut clients = BTreeMap::<_, Holdings>::new();
    for answer in join_all(client.cluster().map().mdts().map(sessions)).await {
        failures.note(answer.map(|(mdt, reports)| {
            for SessionReport { session, key, client, process, open_files, locks, lapsed } in reports {
                let known = client.map(|(id, address)| (hex::encode(&id[..6]), address));
                let (id, address) = known.unwrap_or_else(|| ("-".into(), "-".into()));
                let held = clients.entry(Who { key, address, id }).or_default();
                held.sessions.push((mdt, session));
                held.open_files += open_files;
                held.locks += locks;
                held.lapsed |= lapsed;
                if process != Label::NONE {
                    held.process = Some(process.as_str().into());
                }
            }
        }));
    }
    Ok(clients)
}

pub(crate) async fn list(List { cluster, json }: List) -> Result<()> {
    let mut failures = Failures::default();
    let clients = gather(&Reach::connect(&cluster).await?, &mut failures).await?;
    let state = |held: &Holdings| if held.lapsed { "silent" } else { "live" };
    if json {
        let rows = clients.iter().map(|(Who { key, address, id }, held)| {
            json!({
                "id": id, "key": key, "address": address, "process": held.process, "state": state(held),
                "open_files": held.open_files, "locks": held.locks,
            })
        });
        output::json(&rows.collect())?;
        return failures.finish();
    }
    let width = clients.keys().map(|who| who.address.len()).fold(7, usize::max);
    let keys = clients.keys().map(|who| who.key.len()).fold(3, usize::max);
    say!("CLIENT        {:width$}  STATE  OPEN FILES    LOCKS  {:keys$}  PROCESS", "ADDRESS", "KEY")?;
    for (Who { key, address, id }, held) in &clients {
        say!(
            "{id:12}  {address:width$}  {:6} {:>10} {:>8}  {key:keys$}  {}",
            state(held),
            held.open_files,
            held.locks,
            held.process.as_deref().unwrap_or("-")
        )?;
    }
    failures.finish()
}

pub(crate) async fn evict(Evict { cluster, client: wanted }: Evict) -> Result<()> {
    let client = Reach::connect(&cluster).await?;
    let mut failures = Failures::default();
    let mut clients = gather(&client, &mut failures).await?;
    clients.retain(|Who { key, address, id }, held| {
        held.process.as_ref() == Some(&wanted)
            || [key, id, address.trim_matches(['[', ']'])].contains(&wanted.trim_matches(['[', ']']))
    });
    if clients.is_empty() {
        failures.finish()?;
        bail!("no client has the id, process, address or key {wanted:?}; `sheen clients` lists them");
    }
    let evict = async |&(mdt, session): &_| ask(&client, mdt, &mds::Evict { session }).await;
    let outcomes = join_all(clients.values().map(|held| join_all(held.sessions.iter().map(evict)))).await;
    for (Who { key, address, id }, outcomes) in clients.keys().zip(outcomes) {
        let evicted: Result<()> = outcomes.into_iter().collect();
        failures.note(evicted.and_then(|()| Ok(say!("Evicted {id}, at {address} with the key {key}")?)));
    }
    failures.finish()
}
