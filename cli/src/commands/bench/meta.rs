//! `sheen bench meta`: jobs create, stat, read and delete small files, in a directory each or in one for all.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use sheen_client::{Client, Config, Node, ShardSpec};
use sheen_fuse::control;
use tokio::task::spawn_blocking;

use super::{MAX_BUFFER_BYTES, MAX_IN_FLIGHT, scratch_name};
use crate::config::size::Size;
use crate::output::{self, say, text};
use crate::reach::Reach;

/// Each file's data is a stretch of the same noise, from one of this many places.
const PLACES: u64 = 65_521;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Directories {
    Private,
    Shared,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Create,
    Stat,
    Read,
    Delete,
}

#[derive(clap::Args)]
pub(crate) struct Meta {
    /// A client.toml, for the library's batches; or a directory in a mount
    cluster: PathBuf,
    /// The same directory in another mount, which then does the stats and the reads
    reader: Option<PathBuf>,
    /// A directory for each job, or one for all
    #[arg(long, value_enum, value_delimiter = ',', default_value = "private,shared")]
    directories: Vec<Directories>,
    /// How many jobs
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u64).range(1..=MAX_IN_FLIGHT))]
    jobs: u64,
    /// How many files each job makes in a round
    #[arg(long, default_value = "2500", value_parser = clap::value_parser!(u64).range(1..=1 << 30))]
    files: u64,
    /// The size of each file
    #[arg(long, default_value = "3901")]
    size: Size,
    /// How often to add files; each round stats and reads as many as it adds, from all so far
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..=1000))]
    rounds: u64,
    /// Files in each call of the library
    #[arg(long, default_value = "1024", value_parser = clap::value_parser!(u64).range(1..=1 << 16))]
    batch: u64,
    /// Over how many MDTs the shared directory is hashed [default: all]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
    shards: Option<u16>,
    /// Delete nothing
    #[arg(long)]
    keep: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One way into the file system.
#[derive(Clone)]
enum Way {
    Mount(PathBuf),
    Library(Client),
}

/// One job's files.
#[derive(Clone)]
struct Files {
    job: u64,
    directory: String,
    noise: Arc<[u8]>,
    size: usize,
}

impl Files {
    fn name(&self, number: u64) -> String {
        format!("f.{}.{number}", self.job)
    }

    fn data(&self, number: u64) -> &[u8] {
        &self.noise[usize::try_from((number * 31 + self.job) % PLACES).expect("below 2^16")..][..self.size]
    }

    fn through_kernel(&self, top: &Path, phase: Phase, number: u64) -> Result<()> {
        let path = top.join(&self.directory).join(self.name(number));
        let right = match phase {
            Phase::Create => std::fs::File::create_new(&path)
                .and_then(|mut file| {
                    std::io::Write::write_all(&mut file, self.data(number)).and_then(|()| file.sync_all())
                })
                .map(|()| true),
            Phase::Stat => path.metadata().map(|found| found.len() == self.size as u64),
            Phase::Read => std::fs::read(&path).map(|found| found == self.data(number)),
            Phase::Delete => std::fs::remove_file(&path).map(|()| true),
        };
        ensure!(right.with_context(|| text(&path))?, "{} is not as it was written", text(&path));
        Ok(())
    }

    async fn through_library(&self, client: &Client, phase: Phase, numbers: &[u64]) -> Result<()> {
        let namespace = client.namespace();
        let directory = client.metadata(&self.directory).await?.fid;
        let names: Vec<_> = numbers.iter().map(|number| self.name(*number)).collect();
        let right: Vec<sheen_client::Result<bool>> = match phase {
            Phase::Create => {
                let files: Vec<_> =
                    names.iter().zip(numbers).map(|(name, number)| (name, self.data(*number))).collect();
                namespace
                    .create_many(directory, 0o644, &files)
                    .await?
                    .into_iter()
                    .map(|made| made.map(|_| true))
                    .collect()
            }
            Phase::Stat => namespace
                .lookup_many(directory, &names)
                .await?
                .into_iter()
                .map(|attr| Ok(attr?.size == self.size as u64))
                .collect(),
            Phase::Read => namespace
                .read_many(directory, &names)
                .await?
                .into_iter()
                .zip(numbers)
                .map(|(data, number)| Ok(data? == self.data(*number)))
                .collect(),
            Phase::Delete => namespace
                .unlink_many(directory, &names)
                .await?
                .into_iter()
                .map(|gone| gone.map(|_| true))
                .collect(),
        };
        for (name, right) in names.iter().zip(right) {
            ensure!(right.with_context(|| name.clone())?, "{name} is not as it was written");
        }
        Ok(())
    }
}

impl Way {
    async fn make(&self, name: &str, spec: ShardSpec) -> Result<()> {
        let node = Node::PlacedDirectory(spec);
        match self {
            Self::Mount(top) => control::make(top, name.as_ref(), 0o755, 0, node)?,
            Self::Library(client) => {
                _ = client.namespace().make(sheen_client::Fid::ROOT, name.as_bytes(), 0o755, node).await?;
            }
        }
        Ok(())
    }

    async fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Mount(top) => Ok(std::fs::remove_dir(top.join(name))?),
            Self::Library(client) => Ok(client.remove_dir(name).await?),
        }
    }

    async fn work(
        self,
        files: Files,
        phase: Phase,
        numbers: Range<u64>,
        step: u64,
        batch: u64,
    ) -> Result<()> {
        let mut numbers = numbers.step_by(step.try_into()?);
        match self {
            Self::Mount(top) => {
                spawn_blocking(move || {
                    numbers.try_for_each(|number| files.through_kernel(&top, phase, number))
                })
                .await?
            }
            Self::Library(client) => {
                while let some @ [_, ..] = &numbers.by_ref().take(batch.try_into()?).collect::<Vec<_>>()[..] {
                    files.through_library(&client, phase, some).await?;
                }
                Ok(())
            }
        }
    }
}

impl Meta {
    /// Files a second.
    async fn rate(
        &self,
        way: &Way,
        all: &[Files],
        phase: Phase,
        numbers: Range<u64>,
        step: u64,
    ) -> Result<f64> {
        let began = Instant::now();
        let start = |files: &Files| {
            tokio::spawn(way.clone().work(files.clone(), phase, numbers.clone(), step, self.batch))
        };
        try_join_all(all.iter().map(start)).await?.into_iter().collect::<Result<()>>()?;
        Ok((self.jobs * self.files) as f64 / began.elapsed().as_secs_f64())
    }

    async fn measure(
        &self,
        [writer, reader]: &[Way; 2],
        kind: Directories,
        noise: &Arc<[u8]>,
    ) -> Result<Vec<Value>> {
        let shared = kind == Directories::Shared;
        let size = usize::try_from(self.size.0)?;
        let directories: Vec<_> = (0..if shared { 1 } else { self.jobs }).map(|_| scratch_name()).collect();
        for directory in &directories {
            let shards = if shared { self.shards.unwrap_or(ShardSpec::ALL) } else { 1 };
            writer.make(directory, ShardSpec::new(shards, None)).await.context("cannot make a directory")?;
        }
        let files = |(job, directory): (u64, &String)| Files {
            job,
            directory: directory.clone(),
            noise: noise.clone(),
            size,
        };
        let all: Vec<_> = (0..self.jobs).zip(directories.iter().cycle()).map(files).collect();
        let added = |round: u64| round * self.files..(round + 1) * self.files;
        let mut rows = Vec::new();
        for round in 0..self.rounds {
            // Each round takes other files than the last, so that few are in a cache.
            let sample = round..(round + 1) * self.files;
            rows.push(json!({
                "directories": if shared { "shared" } else { "private" },
                "files": (round + 1) * self.files * self.jobs,
                "creates_per_second": self.rate(writer, &all, Phase::Create, added(round), 1).await?,
                "stats_per_second": self.rate(reader, &all, Phase::Stat, sample.clone(), round + 1).await?,
                "reads_per_second": self.rate(reader, &all, Phase::Read, sample, round + 1).await?,
                "deletes_per_second": null,
            }));
        }
        if self.keep {
            return Ok(rows);
        }
        for (round, row) in (0..self.rounds).rev().zip(rows.iter_mut().rev()) {
            row["deletes_per_second"] = self.rate(writer, &all, Phase::Delete, added(round), 1).await?.into();
        }
        try_join_all(directories.iter().map(|directory| writer.remove(directory))).await.map(|_| rows)
    }

    pub(super) async fn run(self) -> Result<()> {
        ensure!(
            self.size.0.saturating_mul(self.jobs * self.batch) <= MAX_BUFFER_BYTES,
            "--size, --jobs and --batch together take more than {}",
            Size(MAX_BUFFER_BYTES)
        );
        let ways = match (Reach::new(&self.cluster).await?, &self.reader) {
            (Reach::Mount(_), reader) => {
                [&self.cluster, reader.as_ref().unwrap_or(&self.cluster)].map(|top| Way::Mount(top.clone()))
            }
            (Reach::Library(client), None) => {
                [client, Client::connect(&Config::load(&self.cluster)?).await?].map(Way::Library)
            }
            (Reach::Library(_), Some(_)) => bail!("name one client.toml, or only directories in mounts"),
        };
        let mut noise = vec![0; usize::try_from(self.size.0 + PLACES)?];
        rand::fill(&mut noise[..]);
        let noise = noise.into();
        let mut rows = Vec::new();
        let measured = async {
            for kind in &self.directories {
                rows.extend(self.measure(&ways, *kind, &noise).await?);
            }
            anyhow::Ok(())
        };
        let measured = measured.await;
        let mut through = "mount";
        for way in &ways {
            if let Way::Library(client) = way {
                through = "library";
                client.shutdown().await?;
            }
        }
        measured?;
        if self.json {
            return Ok(output::json(
                &json!({ "through": through, "jobs": self.jobs, "size": self.size.0, "rounds": rows }),
            )?);
        }
        say!("files of {} bytes through the {through}, {} jobs, a second", self.size.0, self.jobs)?;
        say!(
            "{:12}{:>12}{:>10}{:>10}{:>10}{:>10}",
            "directories",
            "files",
            "create",
            "stat",
            "read",
            "delete"
        )?;
        for row in rows {
            let rate = |verb| {
                row[format!("{verb}s_per_second")].as_f64().map_or("-".into(), |rate| format!("{rate:.0}"))
            };
            let rates =
                ["create", "stat", "read", "delete"].map(|verb| format!("{:>10}", rate(verb))).concat();
            say!(
                "{:12}{:>12}{rates}",
                row["directories"].as_str().unwrap_or_default(),
                row["files"].to_string()
            )?;
        }
        Ok(())
    }
}
