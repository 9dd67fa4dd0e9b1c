//! `sheen bench snapshot`: one workload, replayed in windows that differ only in what is done with snapshots.
//!
//! It takes and prunes its own snapshots, and so leaves the MGS's schedule and all other snapshots alone.

mod chart;
mod report;
mod workload;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{OptionFuture, try_join_all};
use serde::Serialize;
use sheen_fuse::control::{Order, question};
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::{sleep, sleep_until};

use self::report::{Event, Gauges, Measured, Report};
use self::workload::{BLOCK, Job};
use super::files::Place;
use super::{MAX_IN_FLIGHT, scratch_name};
use crate::config::size::Size;
use crate::output::{self, progress, text};
use crate::reach::Reach;
use crate::wiring::signals::Stop;

/// The timeline has a point this often.
const TICK: Duration = Duration::from_millis(250);
/// How many snapshots the schedule keeps.
const KEPT: usize = 2;
/// The longest wait between windows for the last one's space to come back.
const CLEAN_UP: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// Random reads
    Read,
    /// Overwrites with fsync, small temporary files, and some reads
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Window {
    /// No snapshot
    None,
    /// One snapshot, taken a quarter of the way in
    One,
    /// A snapshot at every interval, of which the last two are kept
    Schedule,
    /// One snapshot, which a backup reads over and over
    Backup,
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A directory in a mount, or a client.toml
    cluster: PathBuf,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "read,write")]
    workloads: Vec<Workload>,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "none,one,schedule,backup")]
    windows: Vec<Window>,
    /// The length of each window
    #[arg(long, default_value = "6", value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// How often to go through the windows
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// The schedule's interval
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = crate::config::duration::parse)]
    every: Duration,
    /// How much the backup reads in a second, at most
    #[arg(long, value_name = "SIZE", default_value = "100M")]
    backup_rate: Size,
    /// Jobs, each with a thread and a file of its own
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u64).range(1..=MAX_IN_FLIGHT))]
    jobs: u64,
    /// The size of each job's file
    #[arg(long, value_name = "SIZE", default_value = "128M")]
    size: Size,
    /// Write the timeline to PREFIX.json, and the chart to PREFIX.svg
    #[arg(long, value_name = "PREFIX", default_value = "snapshot-bench")]
    output: PathBuf,
    /// Write over those files
    #[arg(long)]
    force: bool,
    /// Print that JSON instead of the table
    #[arg(long)]
    json: bool,
}

struct Bench<'a> {
    arguments: &'a Arguments,
    reach: &'a Reach,
    /// The name of its directory, which starts those of its snapshots.
    name: String,
    /// That directory, from the file system's root.
    path: PathBuf,
    /// Those that exist, or may, oldest first.
    snapshots: RefCell<VecDeque<String>>,
    stop: Arc<AtomicBool>,
}

impl Bench<'_> {
    async fn gauges(&self) -> Result<Gauges> {
        Ok(Gauges::new(&self.reach.survey_replicas().await?, self.reach.ask(question::Dirty).await?))
    }

    async fn take(&self, events: &mut Vec<Event>) -> Result<()> {
        let name = format!("{}.{}", self.name, events.len());
        let began = Instant::now();
        self.snapshots.borrow_mut().push_back(name.clone());
        self.reach.order(Order::TakeSnapshot(name.into())).await.context("cannot take a snapshot")?;
        events.push(Event { kind: "create", during: began..Instant::now() });
        Ok(())
    }

    async fn prune(&self, keep: usize, events: &mut Vec<Event>) -> Result<()> {
        let surplus = || self.snapshots.borrow().iter().rev().skip(keep).next_back().cloned();
        while let (Some(oldest), began) = (surplus(), Instant::now()) {
            match self.reach.order(Order::DeleteSnapshot(oldest.clone().into())).await {
                Err(error) if error.downcast_ref() != Some(&sheen_client::Error::NotFound) => {
                    return Err(error.context(format!("cannot delete the snapshot {oldest}")));
                }
                _ => self.snapshots.borrow_mut().pop_front(),
            };
            events.push(Event { kind: "delete", during: began..Instant::now() });
        }
        Ok(())
    }

    /// What the window does with snapshots. Returns that, and the bytes that a backup has read.
    async fn operate(&self, window: Window, began: Instant, length: Duration) -> Result<(Vec<Event>, u64)> {
        let mut events = Vec::new();
        let mut next = began + (length / 4).min(self.arguments.every / 2);
        match window {
            Window::None | Window::Backup => {}
            Window::One => sleep_until((began + length / 4).into()).await,
            Window::Schedule => {
                while next < began + length {
                    sleep_until(next.into()).await;
                    self.take(&mut events).await?;
                    self.prune(KEPT, &mut events).await?;
                    next = Instant::now().max(next + self.arguments.every);
                }
            }
        }
        if let Window::One | Window::Backup = window {
            self.take(&mut events).await?;
        }
        let backup = self.snapshots.borrow().back().filter(|_| window == Window::Backup).map(|name| {
            let root = Place::new(self.reach, self.reach.top());
            let place = root.join(Path::new(".snapshots").join(name).join(&self.path));
            let stop = self.stop.clone();
            let jobs = self.arguments.jobs;
            let size = self.arguments.size.0;
            let rate = self.arguments.backup_rate.0;
            spawn_blocking(move || workload::back_up(&place, jobs, size, rate, &stop))
        });
        Ok((events, OptionFuture::from(backup).await.transpose()?.transpose()?.unwrap_or(0)))
    }

    async fn measure(&self, jobs: &[Arc<Job>], workload: Workload, window: Window) -> Result<Measured> {
        let length = Duration::from_secs(self.arguments.seconds.into());
        let mut gauges = vec![self.gauges().await?];
        self.stop.store(false, Ordering::Relaxed);
        let began = Instant::now();
        let start = |job: &Arc<Job>| {
            let job = job.clone();
            let stop = self.stop.clone();
            spawn_blocking(move || job.run(workload, &stop))
        };
        let threads = try_join_all(jobs.iter().map(start));
        let sample = async {
            let ticks = async {
                for tick in (1..).map(|tick| TICK * tick).take_while(|tick| *tick <= length) {
                    sleep_until((began + tick).into()).await;
                    gauges.push(self.gauges().await?);
                }
                anyhow::Ok(())
            };
            let outcome = ticks.await;
            self.stop.store(true, Ordering::Relaxed);
            outcome
        };
        let (calls, sampled, operated) = tokio::join!(threads, sample, self.operate(window, began, length));
        let calls = calls?.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let (events, backup_bytes) = sampled.and(operated)?;
        self.prune(0, &mut Vec::new()).await?;
        while self.gauges().await?.prunable_bytes > 0 && began.elapsed() < length + CLEAN_UP {
            sleep(TICK / 5).await;
        }
        Ok(Measured { workload, window, began, calls, gauges, events, backup_bytes })
    }

    async fn measure_all(&self, place: &Arc<Place>) -> Result<Report> {
        let Arguments { workloads, windows, rounds, jobs, size, .. } = self.arguments;
        let mut report = Report::default();
        progress("writing the files");
        let prepare = |number| {
            let place = place.clone();
            let size = size.0;
            let stop = self.stop.clone();
            spawn_blocking(move || Job::prepare(place, number, size, &stop).map(Arc::new))
        };
        let jobs = try_join_all((0..*jobs).map(prepare)).await?.into_iter().collect::<Result<Vec<_>>>()?;
        for workload in workloads {
            // This one fills the caches and breaks up the files, as the others find them.
            self.measure(&jobs, *workload, Window::None).await?;
            for round in 0..*rounds {
                // So a drift favours no window.
                let order: Vec<_> =
                    if round % 2 == 0 { windows.iter().collect() } else { windows.iter().rev().collect() };
                for window in order {
                    progress(
                        &format!("round {} of {rounds}: {workload:?}, {window:?}", round + 1).to_lowercase(),
                    );
                    report.add(self.measure(&jobs, *workload, *window).await?);
                }
            }
        }
        Ok(report)
    }
}

pub(super) async fn run(arguments: Arguments) -> Result<()> {
    ensure!(
        arguments.size.0.min(arguments.backup_rate.0) >= BLOCK as u64,
        "--size and --backup-rate must be at least {}",
        Size(BLOCK as u64)
    );
    ensure!(arguments.every <= Duration::from_secs(600), "--every must be at most 10 minutes");
    let [timeline, picture] =
        ["json", "svg"].map(|extension| arguments.output.with_added_extension(extension));
    let folder = timeline.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "--output: {} is not a directory", text(folder));
    for file in [&timeline, &picture] {
        ensure!(
            arguments.force || !file.exists(),
            "{} exists; choose another --output, or add --force",
            text(file)
        );
    }
    let reach = Reach::new(&arguments.cluster).await?;
    let name = scratch_name();
    let mut interrupt = Stop::listen()?;
    let path = match &reach {
        Reach::Mount(mount) => arguments.cluster.canonicalize()?.strip_prefix(mount)?.join(&name),
        Reach::Library(_) => PathBuf::from(&name),
    };
    let place = Arc::new(Place::new(&reach, &arguments.cluster).join(&name));
    block_in_place(|| place.make())?;
    let bench = Bench {
        arguments: &arguments,
        reach: &reach,
        name,
        path,
        snapshots: RefCell::default(),
        stop: Arc::default(),
    };
    let report = tokio::select! {
        report = bench.measure_all(&place) => report.map(Some),
        () = interrupt.asked() => Ok(None),
    };
    bench.stop.store(true, Ordering::Relaxed);
    progress("");
    // The threads hold the place until they have stopped.
    while Arc::strong_count(&place) > 1 {
        sleep(TICK / 25).await;
    }
    let cleared = bench.prune(0, &mut Vec::new()).await.and(block_in_place(|| place.clear()));
    reach.leave().await;
    let Some(report) = report? else { bail!("interrupted") };
    let value = serde_json::to_value(&report)?;
    std::fs::write(&timeline, format!("{value:#}\n")).with_context(|| text(&timeline))?;
    std::fs::write(&picture, chart::draw(&report)?).with_context(|| text(&picture))?;
    if arguments.json {
        output::json(&value)?;
    } else {
        report.print()?;
        output::say!("The timeline is in {}, and the chart in {}.", text(&timeline), text(&picture))?;
    }
    cleared
}
