//! The scrubs that the MGS runs by itself. A new leader carries on from the last stored step.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use sheen_proto::scrub::{Findings, MAX_REMEMBERED, Schedule};
use sheen_proto::{Result, Target};
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use crate::management::mgt::{self, Command, Scrubs};

const STORE_INTERVAL: Duration = Duration::from_secs(10);
/// The wall clock may step, so a long wait is made in parts.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// A fault is remembered with no more than this many characters.
const FAULT_CHARS: usize = 120;

impl Service {
    pub(super) fn schedule(&self) -> Result<Schedule> {
        let Scrubs { since, last, running } = mgt::scrubs(self.group.rows())?.unwrap_or_default();
        Ok(Schedule {
            every: mgt::interval(self.group.rows())?,
            running: running.is_some(),
            last: last.map(|last| (since, last)),
        })
    }

    pub(super) async fn keep_schedule(self: Rc<Self>) {
        loop {
            if let Err(error) = self.take_turn().await {
                tracing::warn!("cannot scrub: {error}");
                sleep(LONGEST_WAIT).await;
            }
        }
    }

    async fn store(&self, scrubs: Scrubs) -> Result<()> {
        self.group.propose(&Command::Scrubs(scrubs)).await
    }

    /// Scrubs if that is due, and else waits.
    async fn take_turn(&self) -> Result<()> {
        let Some(scrubs) = mgt::scrubs(self.group.rows())? else {
            return self.store(Scrubs { since: self.node.now(), ..Scrubs::default() }).await;
        };
        let left = |every| {
            SystemTime::from(scrubs.since.plus(every))
                .duration_since(self.node.now().into())
                .unwrap_or_default()
        };
        let wait = mgt::interval(self.group.rows())?.map_or(LONGEST_WAIT, left).min(LONGEST_WAIT);
        if scrubs.running.is_none() && !wait.is_zero() {
            let _ = timeout(wait, self.rescheduled.notified()).await;
            return Ok(());
        }
        let (first, mut from, mut findings) =
            scrubs.running.clone().unwrap_or((Target::Mgt, None, Findings::default()));
        let map = self.map();
        let mut stored = None::<Instant>;
        self.node.cluster.map_where(|known| known.version >= map.version).await;
        for (&target, _) in map.targets.range(first..) {
            loop {
                if stored.is_none_or(|when| when.elapsed() > STORE_INTERVAL) {
                    stored = Some(Instant::now());
                    self.store(Scrubs { running: Some((target, from, findings.clone())), ..scrubs.clone() })
                        .await?;
                }
                let mut step = self.node.cluster.scrub(target, from).await;
                step.findings.lost.iter().for_each(|file| {
                    tracing::error!("scrub: file {file} has data that no replica has intact")
                });
                for fault in &mut step.findings.faults {
                    tracing::warn!("scrub: {fault}");
                    *fault = fault.chars().take(FAULT_CHARS).collect();
                }
                findings.absorb(step.findings);
                findings.faults.truncate(MAX_REMEMBERED);
                findings.lost = findings.lost.into_iter().take(MAX_REMEMBERED).collect();
                from = step.next;
                if from.is_none() {
                    break;
                }
            }
        }
        tracing::info!("scrubbed {} bytes, and repaired {}", findings.checked_bytes, findings.repaired_bytes);
        self.store(Scrubs { since: self.node.now(), last: Some(findings), running: None }).await
    }
}
