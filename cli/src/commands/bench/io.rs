//! `sheen bench io`: through the kernel if CLUSTER is a mount, and through the library if it is a
//! `client.toml`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::files::{Open, Place};
use super::{MAX_BUFFER_BYTES, MAX_IN_FLIGHT, scratch_name};
use crate::config::size::Size;
use crate::latency::Latencies;
use crate::output::{self, say};
use crate::reach::Reach;
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Pattern {
    #[value(alias = "seq")]
    Sequential,
    #[value(alias = "rand")]
    Random,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Read,
    Write,
}

#[derive(clap::Args)]
pub(crate) struct Io {
    /// A directory in a mount, or a client.toml
    cluster: PathBuf,
    /// The order of the blocks
    #[arg(long, value_enum, default_value = "sequential")]
    pattern: Pattern,
    /// Writes are timed until they are durable; reads come from a file that is written first
    #[arg(long, value_enum, default_value = "read")]
    op: Operation,
    /// Bytes in each request
    #[arg(long, value_name = "SIZE", default_value = "1M")]
    block_size: Size,
    /// Requests in flight in each job
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..=MAX_IN_FLIGHT))]
    depth: u64,
    /// Jobs, each with a file of its own
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..=MAX_IN_FLIGHT))]
    jobs: u64,
    /// The size of each job's file, and the most that the job transfers
    #[arg(long, value_name = "SIZE", default_value = "512M")]
    size: Size,
    /// Start no request after this many seconds
    #[arg(long, default_value = "10")]
    seconds: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One pass over the files.
#[derive(Clone, Copy)]
struct Pass {
    pattern: Pattern,
    operation: Operation,
    block_size: u64,
    blocks: u64,
    depth: u64,
    deadline: Option<Instant>,
}

impl Pass {
    /// Takes requests from the job's counter until there are none left.
    fn work(self, file: &Open, taken: &AtomicU64) -> Result<Latencies> {
        let mut block = vec![0; usize::try_from(self.block_size)?];
        let mut latencies = Latencies::new();
        rand::fill(&mut block[..]);
        while let number = taken.fetch_add(1, Ordering::Relaxed)
            && number < self.blocks
            && self.deadline.is_none_or(|deadline| Instant::now() < deadline)
        {
            let number =
                if self.pattern == Pattern::Random { rand::random_range(0..self.blocks) } else { number };
            let began = Instant::now();
            match self.operation {
                Operation::Read => file.read(&mut block, number * self.block_size),
                Operation::Write => file.write(&block, number * self.block_size),
            }?;
            latencies.record(began.elapsed());
        }
        if self.operation == Operation::Write {
            file.sync()?;
        }
        Ok(latencies)
    }

    fn run(self, files: &[Open]) -> Result<Latencies> {
        let jobs: Vec<_> = files.iter().map(|file| (file, AtomicU64::new(0))).collect();
        std::thread::scope(|scope| {
            let workers = jobs.iter().flat_map(|job| (0..self.depth).map(move |_| job));
            let workers: Vec<_> =
                workers.map(|(file, taken)| scope.spawn(move || self.work(file, taken))).collect();
            workers
                .into_iter()
                .map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }
}

impl Io {
    fn measure(&self, reach: &Reach) -> Result<(Latencies, Duration)> {
        // The files have no names, so nothing is left behind however the run ends.
        let place = Place::new(reach, &self.cluster);
        let name = scratch_name();
        let nameless = |_| place.open(&name, true).and_then(|file| place.remove(&name).map(|()| file));
        let files = (0..self.jobs).map(nameless).collect::<Result<Vec<_>>>()?;
        if self.op == Operation::Read {
            let pattern = Pattern::Sequential;
            let operation = Operation::Write;
            let blocks = self.size.0.div_ceil(1 << 20);
            Pass { pattern, operation, block_size: 1 << 20, blocks, depth: 1, deadline: None }
                .run(&files)
                .context("cannot write the files to read")?;
        }
        let began = Instant::now();
        let blocks = self.size.0 / self.block_size.0;
        let deadline = began.checked_add(Duration::from_secs(self.seconds));
        let pass = Pass {
            pattern: self.pattern,
            operation: self.op,
            block_size: self.block_size.0,
            blocks,
            depth: self.depth,
            deadline,
        };
        Ok((pass.run(&files)?, began.elapsed()))
    }

    fn report(&self, through: &str, latencies: &Latencies, elapsed: Duration) -> Result<()> {
        let requests = latencies.count();
        let seconds = elapsed.as_secs_f64();
        let bytes = requests * self.block_size.0;
        let rate = requests as f64 / seconds;
        let report = json!({
            "through": through, "pattern": self.pattern, "op": self.op, "block_size": self.block_size.0, "depth": self.depth, "jobs": self.jobs,
            "bytes": bytes, "seconds": seconds, "bytes_per_second": bytes as f64 / seconds, "requests_per_second": rate,
            "latency_us": latencies,
        });
        if self.json {
            return Ok(output::json(&report)?);
        }
        let [pattern, op] = ["pattern", "op"].map(|field| report[field].as_str().unwrap_or_default());
        say!(
            "{pattern} {op} through the {through}: blocks of {}, depth {}, jobs {}",
            self.block_size,
            self.depth,
            self.jobs
        )?;
        say!(
            "{} in {seconds:.2} s: {:.1} MiB/s, {rate:.0} requests/s",
            Size(bytes).rounded(),
            bytes as f64 / seconds / f64::from(1 << 20)
        )?;
        Ok(say!("{latencies}")?)
    }
}

pub(super) async fn run(io: Io) -> Result<()> {
    ensure!((1..=io.size.0).contains(&io.block_size.0), "--block-size must be between 1 and --size");
    ensure!(io.jobs * io.depth <= MAX_IN_FLIGHT, "--jobs times --depth must be at most {MAX_IN_FLIGHT}");
    ensure!(
        io.block_size.0 <= MAX_BUFFER_BYTES / (io.jobs * io.depth),
        "the blocks in flight must add up to at most {}",
        Size(MAX_BUFFER_BYTES)
    );
    let reach = Reach::new(&io.cluster).await?;
    let measured = tokio::task::block_in_place(|| io.measure(&reach));
    let through = match &reach {
        Reach::Mount(_) => "mount",
        Reach::Library(client) => client.shutdown().await.map(|()| "library")?,
    };
    let (latencies, elapsed) = measured?;
    io.report(through, &latencies, elapsed)
}
