//! Appending. One client at a time has the lease for that, and within it one caller at a time has the turn.

use std::sync::Arc;

use sheen_proto::inode::Credentials;
use sheen_proto::mds::{Audience, Lease, OpenIntent};
use sheen_proto::{Error, Result};
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;

use super::OpenFile;
use super::write::Manner;

/// Keeps the parts of one append together: while it lives, nobody else appends to the file.
#[derive(Default)]
pub struct AppendTurn {
    held: Option<OwnedMutexGuard<()>>,
    wanted: CancellationToken,
    /// Where the last part ended, if the next belongs to the same append.
    end: Option<u64>,
}

impl AppendTurn {
    pub(super) fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// The next part begins another append.
    pub fn begin_append(&mut self) {
        self.end = None;
    }

    /// Cancelled once another client is waiting for the turn to end. It is of use after the first part.
    pub fn wanted(&self) -> &CancellationToken {
        &self.wanted
    }
}

impl OpenFile {
    /// Writes at the end, and returns where that was.
    pub(super) async fn append(self: &Arc<Self>, turn: &mut AppendTurn, data: &[u8]) -> Result<u64> {
        self.hope_for_lease();
        let mut interrupted = false;
        loop {
            if !self.is_ready() {
                // Resuming waits for the turn.
                turn.held = None;
                self.until_ready().await?;
            }
            if turn.held.is_none() {
                interrupted = true;
                turn.held = Some(self.appending.clone().lock_owned().await);
                turn.wanted = self.state.lock().lease.recall_signal();
            }
            let gate = self.gate.read().await;
            if let lease @ (Lease::Exclusive | Lease::Append) = self.lease()
                && let Some(writing) = self.try_begin_write()
            {
                let offset = self.size().await?;
                if interrupted && turn.end.is_some_and(|end| end != offset) {
                    return Err(Error::Io("another client has appended in the middle of this append".into()));
                }
                self.write_gated(data, offset, Manner::Lone).await?;
                drop((gate, writing));
                let end = offset + data.len() as u64;
                turn.end = Some(end);
                if lease == Lease::Append && self.state.lock().lease.had_other_writer() {
                    self.announce(Audience::Appenders(end)).await;
                }
                return Ok(offset);
            }
            drop(gate);
            // The MDS may recall this client's own lease first.
            turn.held = None;
            self.until_ready().await?;
            let file = self.clone();
            let ask = async move {
                let handles = file.handles.lock().await;
                if !matches!(file.lease(), Lease::Exclusive | Lease::Append) {
                    file.request(&handles, OpenIntent::Append, &Credentials::default(), 0).await?;
                }
                Ok(())
            };
            self.session.to_the_end(ask).await?;
        }
    }
}
