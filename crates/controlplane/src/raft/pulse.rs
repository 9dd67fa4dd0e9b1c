//! Noticing that a member's device has stopped answering. A leader can commit without its own, but cannot checkpoint, so
//! it would run out of memory or of room.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Group;
use super::server::Host;

/// Time is counted in ticks, so that a process that was itself held up does not blame its device.
const TICK: Duration = Duration::from_secs(1);
/// A saturated disk can be silent for several seconds.
const SILENT_TICKS: u32 = 10;

impl<S> Host<S> {
    pub(super) fn is_hung(&self) -> bool {
        self.silent_ticks.get() >= SILENT_TICKS
    }

    pub(super) async fn watch_device(&self) -> Infallible {
        let Group { raft, member, device, .. } = &self.group;
        loop {
            let (awaited, commits) = (member.unstored.get() > 0, member.commits.get());
            // If all devices hang, no member would lead better.
            let others_store = self.is_hung()
                && self.group.leads()
                && matches!(timeout(TICK, raft.write_blank()).await, Ok(Ok(_)));
            sleep(TICK).await;
            let is_silent = awaited && member.commits.get() == commits;
            self.silent_ticks.update(|ticks| if is_silent { ticks.saturating_add(1) } else { 0 });
            if is_silent && others_store {
                tracing::warn!("{device} hands over, since its device does not answer");
                self.resign().await;
            }
        }
    }
}
