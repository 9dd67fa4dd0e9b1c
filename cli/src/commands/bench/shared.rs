//! `sheen bench shared`: rank *r* of *n* writes the records *r*, *r* + *n*, ... of one file.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use serde_json::json;
use sheen_client::{Client, Config, OpenOptions, SetAttr};
use sheen_fuse::control;
use tokio::task::{block_in_place, spawn_blocking};

use super::{MAX_BUFFER_BYTES, MAX_IN_FLIGHT, scratch_name};
use crate::config::size::Size;
use crate::output::{self, say, text};
use crate::reach::Reach;

/// Each rank of the library is a client, with connections and buffers of its own.
const MAX_RANKS: u64 = 256;

#[derive(clap::Args)]
pub(crate) struct Shared {
    /// A client.toml, which makes each rank a client of the library; or one directory as several
    /// mounts show it, which take the ranks in turn
    #[arg(required = true, value_name = "CLUSTER")]
    clusters: Vec<PathBuf>,
    /// How many writers
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u64).range(1..=MAX_RANKS))]
    ranks: u64,
    /// Bytes in each record
    #[arg(long, value_name = "SIZE", default_value = "47008")]
    record_size: Size,
    /// The size of the file, rounded down to whole records
    #[arg(long, value_name = "SIZE", default_value = "512M")]
    size: Size,
    /// Mark the file relaxed, whatever its directory says
    #[arg(long)]
    relaxed: bool,
    /// Writes that each rank of the library has in flight; through a mount it is 1
    #[arg(long, default_value = "32", value_parser = clap::value_parser!(u64).range(1..=MAX_IN_FLIGHT))]
    depth: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One rank's handle to the file.
enum Rank {
    Kernel(std::fs::File),
    Library(sheen_client::File),
}

/// The file's contents. Each record is a stretch of the same noise from a place of its own, so making
/// one costs nothing, and one in the wrong place shows.
struct Records {
    noise: Vec<u8>,
    size: usize,
    count: u64,
}

impl Records {
    const PLACES: u64 = 1_048_573;

    fn new(size: usize, count: u64) -> Result<Arc<Self>> {
        let mut noise = vec![0; size + usize::try_from(Self::PLACES)?];
        rand::fill(&mut noise[..]);
        Ok(Arc::new(Self { noise, size, count }))
    }

    /// The record's bytes and its offset.
    fn get(&self, number: u64) -> (&[u8], u64) {
        let place = usize::try_from(number % Self::PLACES).expect("below a million");
        (&self.noise[place..][..self.size], number * self.size as u64)
    }
}

impl Rank {
    /// Writes every `stride`th record from `first`, and syncs.
    async fn write(
        self: Arc<Self>,
        records: Arc<Records>,
        first: u64,
        stride: u64,
        depth: u64,
    ) -> Result<()> {
        let numbers = (first..records.count).step_by(usize::try_from(stride)?);
        let Self::Library(file) = &*self else {
            return spawn_blocking(move || {
                let Self::Kernel(file) = &*self else { unreachable!("there are two kinds") };
                numbers
                    .map(|number| records.get(number))
                    .try_for_each(|(data, offset)| file.write_all_at(data, offset))?;
                Ok(file.sync_all()?)
            })
            .await?;
        };
        let numbers = std::sync::Mutex::new(numbers);
        let next = || numbers.lock().expect("nothing panics under it").next();
        let work = async |_| {
            while let Some((data, offset)) = next().map(|number| records.get(number)) {
                file.write_at(data, offset).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..depth).map(work).collect::<Vec<_>>()).await?;
        Ok(file.sync().await?)
    }

    async fn verify(&self, records: &Records) -> Result<()> {
        let per_read = ((4 << 20) / records.size).max(1);
        let mut buffer = vec![0; per_read * records.size];
        let size = match self {
            Self::Kernel(file) => block_in_place(|| file.metadata())?.len(),
            Self::Library(file) => file.metadata().await?.size,
        };
        ensure!(size == records.get(records.count).1, "the file has {size} bytes, which is wrong");
        for first in (0..records.count).step_by(per_read) {
            let offset = records.get(first).1;
            let len = buffer.len().min(usize::try_from(size - offset).unwrap_or(usize::MAX));
            match self {
                Self::Kernel(file) => block_in_place(|| file.read_exact_at(&mut buffer[..len], offset))?,
                Self::Library(file) => {
                    ensure!(file.read_at(&mut buffer[..len], offset).await? == len, "a read was short")
                }
            }
            for (number, found) in (first..).zip(buffer[..len].chunks(records.size)) {
                ensure!(found == records.get(number).0, "record {number} reads back wrong");
            }
        }
        Ok(())
    }
}

impl Shared {
    /// Each rank's handle, and whether the file is relaxed. The file has lost its name by then, so
    /// nothing is left behind however the run ends.
    fn open_in_mounts(&self) -> Result<(Vec<Rank>, bool)> {
        let name = scratch_name();
        let path = self.clusters[0].join(&name);
        std::fs::File::create_new(&path).with_context(|| format!("cannot make {}", text(&path)))?;
        let open = |(_, directory): (_, &PathBuf)| {
            let file = std::fs::OpenOptions::new().read(true).write(true).open(directory.join(&name));
            file.map(Rank::Kernel).with_context(|| format!("{} is not the same directory", text(directory)))
        };
        let opened = (|| {
            if self.relaxed {
                control::set_relaxed(&path, true)?;
            }
            let ranks = (0..self.ranks).zip(self.clusters.iter().cycle()).map(open).collect::<Result<_>>()?;
            Ok((ranks, control::is_relaxed(&path)?))
        })();
        std::fs::remove_file(path)?;
        opened
    }

    async fn open_in_library(&self, clients: &[Client]) -> Result<(Vec<Rank>, bool)> {
        let name = scratch_name();
        let options = OpenOptions::new().write(true);
        let made = clients[0]
            .open(&name, &options.clone().create_new(true))
            .await
            .context("cannot make a file in the root")?;
        let opened = async {
            let mut set = SetAttr::default();
            set.relaxed = self.relaxed.then_some(true);
            let relaxed = clients[0].namespace().set_attr(made.fid(), set, None).await?.relaxed;
            let files = try_join_all(clients.iter().map(|client| client.open(&name, &options))).await?;
            anyhow::Ok((files.into_iter().map(Rank::Library).collect(), relaxed))
        };
        let opened = opened.await;
        clients[0].remove_file(&name).await?;
        opened
    }

    async fn measure(&self, ranks: Vec<Rank>, records: &Arc<Records>) -> Result<Duration> {
        let ranks: Vec<_> = ranks.into_iter().map(Arc::new).collect();
        let began = Instant::now();
        let start = |(number, rank): (u64, &Arc<Rank>)| {
            tokio::spawn(rank.clone().write(records.clone(), number, self.ranks, self.depth))
        };
        try_join_all((0..).zip(&ranks).map(start)).await?.into_iter().collect::<Result<()>>()?;
        let elapsed = began.elapsed();
        ranks[ranks.len() - 1].verify(records).await.context("the file does not verify")?;
        Ok(elapsed)
    }

    pub(super) async fn run(self) -> Result<()> {
        let Self { ranks, record_size, size, .. } = self;
        ensure!(
            (1..=size.0.min(MAX_BUFFER_BYTES)).contains(&record_size.0),
            "--record-size must be between 1 and --size, and at most {}",
            Size(MAX_BUFFER_BYTES)
        );
        let records = Records::new(usize::try_from(record_size.0)?, size.0 / record_size.0)?;
        let mut clients = Vec::new();
        for cluster in &self.clusters {
            match Reach::new(cluster).await? {
                Reach::Mount(_) => {}
                Reach::Library(client) if self.clusters.len() == 1 => clients.push(client),
                Reach::Library(_) => bail!("name one client.toml, or only directories in mounts"),
            }
        }
        while (1..ranks).contains(&(clients.len() as u64)) {
            clients.push(Client::connect(&Config::load(&self.clusters[0])?).await?);
        }
        let measured = async {
            let (ranks, relaxed) = match clients.is_empty() {
                true => block_in_place(|| self.open_in_mounts())?,
                false => self.open_in_library(&clients).await?,
            };
            anyhow::Ok((self.measure(ranks, &records).await?.as_secs_f64(), relaxed))
        };
        let measured = measured.await;
        let ended = try_join_all(clients.iter().map(Client::shutdown)).await;
        let (seconds, relaxed) = measured?;
        let _ = ended?;

        let (through, depth) = if clients.is_empty() { ("mount", 1) } else { ("library", self.depth) };
        let bytes = records.count * record_size.0;
        let rate = bytes as f64 / seconds;
        let record_rate = records.count as f64 / seconds;
        if self.json {
            return Ok(output::json(&json!({
                "through": through, "ranks": ranks, "record_size": record_size.0, "depth": depth, "relaxed": relaxed,
                "bytes": bytes, "seconds": seconds, "bytes_per_second": rate, "records_per_second": record_rate, "verified": true,
            }))?);
        }
        let kind = if relaxed { "relaxed" } else { "strict" };
        say!(
            "one {kind} file through the {through}: {ranks} ranks, records of {} bytes, depth {depth}",
            record_size.0
        )?;
        let bytes = Size(bytes).rounded();
        let mib = rate / f64::from(1 << 20);
        Ok(say!("{bytes} in {seconds:.2} s: {mib:.1} MiB/s, {record_rate:.0} records/s, verified")?)
    }
}
