//! `sheen net selftest`: requests and bulk transfers as for file I/O, with no disk and no checksum.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::json;
use sheen_hw::{Arena, Env, cores};
use sheen_lnet::{Bulk, MAX_BULK, Net, Network, Nid, Nids, Server, driver, test_pattern};

use super::peers::{self, Caller};
use crate::config::size::Size;
use crate::latency::Latencies;
use crate::output::{self, say};
use crate::wiring::signals::Stop;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Test {
    /// The peer sends data: by RDMA WRITE, as ib_write_bw does
    Read,
    /// The peer takes data: by RDMA READ, as ib_read_bw does
    Write,
    /// One request at a time, with no data
    Ping,
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    peers: peers::Arguments,
    /// Be the peer, at these NIDs, until Ctrl-C
    #[arg(long, value_name = "NIDS", conflicts_with = "peers", required_unless_present = "peer")]
    listen: Option<Nids>,
    /// The tests to run
    #[arg(long, value_enum, value_delimiter = ',', default_value = "read,write,ping")]
    op: Vec<Test>,
    /// Bytes in each transfer, at most 1M
    #[arg(long, value_name = "SIZE", default_value = "1M")]
    block_size: Size,
    /// Transfers in flight
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u16).range(1..=512))]
    depth: u16,
    /// How long each test runs
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Outcome {
    op: Test,
    block_size: u64,
    depth: u16,
    seconds: f64,
    bytes_per_second: f64,
    requests_per_second: f64,
    latency_us: Latencies,
    /// The NIDs that carried the test.
    paths: Vec<Share>,
}

#[derive(Serialize)]
struct Share {
    nid: Nid,
    requests: u64,
}

async fn listen(env: Env, nids: Nids) -> Result<()> {
    let mut stop = Stop::listen()?;
    let server =
        Server::bind(env.clone(), driver::host(&env), &nids, peers::public_key()).context("cannot listen")?;
    say!("Listening. On the other node, run: sheen net selftest {}", server.nids())?;
    // Any request but a test is dropped, which closes its connection.
    let _serving = env.local_task(server.serve(drop));
    stop.asked().await;
    Ok(())
}

impl Arguments {
    async fn measure(&self, net: &Net, arena: &Arena, nids: &[Nid], op: Test) -> Result<Outcome> {
        let (len, depth) =
            if op == Test::Ping { (0, 1) } else { (usize::try_from(self.block_size.0)?, self.depth) };
        let buffer = || {
            let mut buffer = arena.try_alloc(len).expect("the arena has room for the depth");
            buffer.fill(0);
            if op == Test::Read { Bulk::Sink(buffer) } else { Bulk::Source(buffer.freeze()) }
        };
        let mut buffers: Vec<_> = (0..depth).map(|_| (len > 0).then(buffer)).collect();
        // Not timed: connecting, and the first use of each buffer.
        try_join_all(buffers.iter_mut().map(|bulk| net.test(nids, bulk))).await.map_err(peers::explain)?;

        let before = net.route(nids);
        let began = Instant::now();
        let work = async |bulk: &mut Option<Bulk>| {
            let mut latencies = Latencies::new();
            let mut sent = Instant::now();
            while sent - began < Duration::from_secs(self.seconds.into()) {
                net.test(nids, bulk).await.map_err(peers::explain)?;
                let answered = Instant::now();
                latencies.record(answered - std::mem::replace(&mut sent, answered));
            }
            anyhow::Ok(latencies)
        };
        let latency_us: Latencies = try_join_all(buffers.iter_mut().map(work)).await?.into_iter().collect();
        let seconds = began.elapsed().as_secs_f64();
        let intact = |bulk: &Bulk| bulk.iter().copied().eq(test_pattern().take(len));
        ensure!(op != Test::Read || buffers.iter().flatten().all(intact), "the data arrived damaged");

        let paths = net.route(nids).paths.into_iter().zip(before.paths);
        let paths =
            paths.map(|(now, before)| Share { nid: now.nid, requests: now.requests - before.requests });
        let paths = paths.filter(|share| share.requests > 0).collect();
        let requests_per_second = latency_us.count() as f64 / seconds;
        let block_size = len as u64;
        let bytes_per_second = requests_per_second * len as f64;
        Ok(Outcome {
            op,
            block_size,
            depth,
            seconds,
            bytes_per_second,
            requests_per_second,
            latency_us,
            paths,
        })
    }

    async fn test(&self, env: Env, caller: Caller, servers: Vec<Vec<Nid>>) -> Result<()> {
        let slot = usize::try_from(self.block_size.0)?.next_power_of_two().max(sheen_hw::BLOCK);
        let driver = driver::host(&env);
        let arena = Arena::new(slot * usize::from(self.depth))?;
        driver.register(arena.memory())?;
        let net = caller.net(&env, driver);
        let mut reports = Vec::new();
        for nids in servers {
            let mut outcomes = Vec::new();
            for op in &self.op {
                let outcome = self.measure(&net, &arena, &nids, *op).await?;
                if !self.json {
                    outcome.print(&nids)?;
                }
                outcomes.push(outcome);
            }
            reports.push(json!({ "nids": nids, "tests": outcomes }));
        }
        Ok(if self.json { output::json(&reports.into()) } else { Ok(()) }?)
    }
}

impl Outcome {
    fn print(&self, nids: &[Nid]) -> Result<()> {
        let Self { op, block_size, depth, bytes_per_second, requests_per_second, latency_us, paths, .. } =
            self;
        let over = paths.iter().map(|share| share.nid.to_string()).collect::<Vec<_>>().join(", ");
        let has_rdma = nids.iter().any(|nid| nid.network == Network::O2ib);
        let fallback = if has_rdma && paths.iter().any(|share| share.nid.network == Network::Tcp) {
            " (fallback to TCP)"
        } else {
            ""
        };
        let mib = bytes_per_second / f64::from(1 << 20);
        let gbit = bytes_per_second * 8e-9;
        let rate = format!("{}, depth {depth}: {mib:.1} MiB/s, {gbit:.2} Gbit/s, ", Size(*block_size));
        let (name, rate) = match op {
            Test::Read => ("read", rate),
            Test::Write => ("write", rate),
            Test::Ping => ("ping", String::new()),
        };
        Ok(say!("{name} over {over}{fallback}\n  {rate}{requests_per_second:.0} requests/s\n  {latency_us}")?)
    }
}

pub(super) async fn run(arguments: Arguments) -> Result<()> {
    ensure!((1..=MAX_BULK as u64).contains(&arguments.block_size.0), "--block-size must be between 1 and 1M");
    // One thread, as on a server's core.
    let thread = cores::spawn("selftest".into(), async move |env| match arguments.listen.clone() {
        Some(nids) => listen(env, nids).await,
        None => {
            let (caller, servers) = arguments.peers.resolve().await?;
            arguments.test(env, caller, servers).await
        }
    })?;
    tokio::task::block_in_place(|| thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))?
}
