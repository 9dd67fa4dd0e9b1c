//! Handing over when a leader's device has stopped answering. A leader can commit without its own, but cannot checkpoint, so
//! it would run out of memory or of room.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Group;
use super::server::Host;

const TICK: Duration = Duration::from_secs(1);

impl<S> Host<S> {
    pub(super) async fn watch_device(&self) -> Infallible {
        let Group { raft, member, device, .. } = &self.group;
        loop {
            // If all devices hang, no member would lead better.
            let others_store = member.watchdog.is_hung()
                && self.group.leads()
                && matches!(timeout(TICK, raft.write_blank()).await, Ok(Ok(_)));
            sleep(TICK).await;
            member.watchdog.tick(TICK);
            if others_store && member.watchdog.is_hung() {
                tracing::warn!("{device} hands over, since its device does not answer");
                self.resign().await;
            }
        }
    }
}
