//! Where a replica is observed: its meter, its health for other threads, and who uses it.
//!
//! Senders are charged only while somebody watches, in tables that belong to that watcher and end with it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_lnet::{Lane, Request};
use sheen_proto::activity::{Activity, Op, Ranking, Sender, Usage, WINDOWS};
use sheen_proto::status::Health;
use sheen_proto::{Envelope, Error, ReplicaIndex, Result, Target, replica};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::{Cluster, Meter, ServerContext, Timer};

/// How many may watch one replica at once.
const MAX_WATCHERS: usize = 8;
/// How long a replica's thread gets to report its health.
const PATIENCE: Duration = Duration::from_secs(2);

type Ask = oneshot::Sender<Result<Health>>;

/// One replica's. It outlasts the devices that hold the replica, so its counts never go back.
pub struct TargetStats {
    /// Its requests.
    pub meter: Arc<Meter>,
    ask: mpsc::Sender<Ask>,
    /// Locked for as long as the replica runs.
    asked: tokio::sync::Mutex<mpsc::Receiver<Ask>>,
    /// Each watcher's clients and jobs.
    watchers: Mutex<BTreeMap<usize, [Ranking; 2]>>,
}

/// A request that is being served.
pub struct RequestSpan {
    target_stats: Arc<TargetStats>,
    sender: Sender,
    timer: Option<Timer>,
}

struct Watcher<'a>(&'a TargetStats, usize);

impl Default for TargetStats {
    fn default() -> Self {
        let (ask, asked) = mpsc::channel(MAX_WATCHERS);
        Self { meter: Arc::default(), ask, asked: asked.into(), watchers: Mutex::default() }
    }
}

impl TargetStats {
    /// The replica runs this on its own thread, for as long as it serves.
    pub async fn attend(&self, health: impl AsyncFn() -> Result<Health>) -> Infallible {
        let mut asked = self.asked.lock().await;
        loop {
            let ask = asked.recv().await.expect("the sender is in `self`");
            if !ask.is_closed() {
                let _ = ask.send(health().await);
            }
        }
    }

    /// Asks the replica, from any thread.
    pub async fn health(&self) -> Result<Health> {
        if self.asked.try_lock().is_ok() {
            return Err(Error::NotReady);
        }
        let (ask, answer) = oneshot::channel();
        let answer = timeout(PATIENCE, async { self.ask.send(ask).await.ok().and(answer.await.ok()) }).await;
        answer.ok().flatten().unwrap_or(Err(Error::NotReady))
    }

    /// Watches the replica for the length of `window`.
    pub async fn watch(&self, window: Duration) -> Result<Activity> {
        if !WINDOWS.contains(&window) {
            return Err(Error::invalid("a replica can be watched for 100 ms to a minute"));
        }
        let before = self.health().await?;
        let watcher = Watcher::new(self)?;
        let began = Instant::now();
        let earlier = self.meter.tallies();
        let under_way = self.meter.in_flight();
        sleep(window).await;
        let [clients, jobs] = watcher.finish();
        let elapsed = began.elapsed();
        let mut ops = self.meter.tallies();
        let in_flight = [under_way, self.meter.in_flight()];
        for (op, earlier) in earlier {
            ops.entry(op).and_modify(|tally| *tally = tally.zip(&earlier, u64::wrapping_sub));
        }
        ops.retain(|_, tally| tally.count() > 0);
        Ok(Activity { elapsed, before, after: self.health().await?, ops, in_flight, clients, jobs })
    }
}

impl<'a> Watcher<'a> {
    fn new(target_stats: &'a TargetStats) -> Result<Self> {
        let mut watchers = target_stats.watchers.lock();
        let place = (0..MAX_WATCHERS).find(|place| !watchers.contains_key(place)).ok_or_else(|| {
            Error::invalid(format!("{MAX_WATCHERS} others are watching it, which is the limit"))
        })?;
        watchers.insert(place, Default::default());
        Ok(Self(target_stats, place))
    }

    fn finish(self) -> [Ranking; 2] {
        self.0.watchers.lock().get_mut(&self.1).map(std::mem::take).unwrap_or_default()
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        self.0.watchers.lock().remove(&self.1);
    }
}

impl RequestSpan {
    /// Ends it, with the encoded answer.
    pub fn end(self, request: &Request, answer: &Result<Vec<u8>>) {
        let Some(timer) = self.timer else { return };
        if let Err(Error::Io(_) | Error::Corrupt(_) | Error::NoSpace | Error::Evicted) = answer {
            timer.fail();
        }
        for [clients, jobs] in self.target_stats.watchers.lock().values_mut() {
            let (fetched, delivered) = request.bulk_bytes();
            let usage = Usage {
                requests: 1,
                read_bytes: (delivered + answer.as_ref().map_or(0, Vec::len)) as u64,
                written_bytes: (fetched + request.body().len()) as u64,
                nanos: timer.nanos(),
            };
            clients.add(self.sender.client, &usage);
            jobs.add(self.sender.job, &usage);
        }
    }
}

impl ServerContext {
    /// That of this core's replica of `target`.
    pub fn target_stats(&self, target: Target) -> Arc<TargetStats> {
        self.all_target_stats.lock().entry(target).or_default().clone()
    }

    /// Starts counting a request for a target that is served here, unless it has no `op`.
    pub fn request_span<R>(&self, envelope: &Envelope<R>, op: Option<Op>) -> RequestSpan {
        let target_stats = self.target_stats(envelope.target);
        RequestSpan {
            timer: op.map(|op| target_stats.meter.begin(op)),
            target_stats,
            sender: envelope.sender,
        }
    }
}

impl Cluster {
    /// Has one replica watch its requests for the length of `window`. It fails soon after that if the replica is away.
    pub async fn activity(
        &self,
        target: Target,
        replica: ReplicaIndex,
        window: Duration,
    ) -> Result<Activity> {
        let request = replica::Activity { window };
        self.ask_within(target, replica, Lane::Normal, &request, window.saturating_add(2 * PATIENCE)).await
    }
}
