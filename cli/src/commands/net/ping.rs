//! `sheen net ping`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use serde_json::json;
use sheen_hw::Env;
use sheen_lnet::{Net, Network, Networks, Nid, driver};

use super::peers;
use crate::output::{self, say};

const ROUND_TRIPS: usize = 5;
const AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    peers: peers::Arguments,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The shortest of a few round trips, which leaves out connecting.
async fn ping(net: &Net, nid: Nid) -> Result<Duration> {
    let mut shortest = Duration::MAX;
    for _ in 0..ROUND_TRIPS {
        let began = Instant::now();
        net.test(&[nid], &mut None).await.map_err(peers::explain)?;
        shortest = shortest.min(began.elapsed());
    }
    Ok(shortest)
}

pub(super) async fn run(arguments: Arguments) -> Result<()> {
    let (caller, servers) = arguments.peers.resolve().await?;
    let env = Env::real();
    let net = caller.net(&env, driver::host(&env));
    let mut nids = servers.concat();
    if let [given] = &servers[..] {
        let told = net.discover(given).await.map_err(peers::explain)?;
        nids.extend(told.iter().filter(|nid| !given.iter().any(|known| known.is_same_place(nid))));
    }
    nids.retain(|nid| caller.networks == Networks::Any || nid.network == Network::O2ib);
    let answers: Vec<_> =
        stream::iter(nids).map(async |nid| (nid, ping(&net, nid).await)).buffered(AT_ONCE).collect().await;
    let micros = |time: &Duration| time.as_secs_f64() * 1e6;
    if arguments.json {
        let row = |(nid, answer): &(Nid, Result<Duration>)| match answer {
            Ok(time) => json!({ "nid": nid, "state": "up", "round_trip_us": micros(time) }),
            Err(error) => json!({ "nid": nid, "state": "down", "error": error.to_string() }),
        };
        output::json(&answers.iter().map(row).collect())?;
    } else {
        answers.iter().try_for_each(|(nid, answer)| match answer {
            Ok(time) => say!("up    {nid}: {:.1} µs", micros(time)),
            Err(error) => say!("down  {error}"),
        })?;
    }
    let down = answers.iter().filter(|(_, answer)| answer.is_err()).count();
    ensure!(down == 0, "{down} of {} NIDs do not answer", answers.len());
    Ok(())
}
