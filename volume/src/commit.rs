//! Group commit and checkpoints: the one loop that writes a volume's journal and index.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use sheen_hw::Env;
use sheen_proto::Result;

use crate::journal::{Journal, Position};
use crate::{Changes, Flushed, Index};

/// A batch takes no more records once it has this many bytes.
const BATCH_BYTES: usize = 192 << 10;
/// The largest record.
pub const MAX_RECORD: usize = 95 << 10;
/// A checkpoint starts when the owner has this many pages' worth of changed rows.
const MAX_DIRTY_PAGES: usize = 8192;
/// A checkpoint also starts after this long without a commit, which leaves nothing to replay.
const IDLE: Duration = Duration::from_secs(2);

/// The target whose state a volume holds.
#[expect(async_fn_in_trait, reason = "a volume stays on one thread")]
pub trait Owner {
    /// What the owner needs to remember about a batch while it is being written.
    type Pending;

    /// Returns once there is a batch to take, or [`Owner::wants_checkpoint`] may have become true.
    async fn changed(&self);
    /// The next batch's records, unless there is nothing to commit.
    fn take_batch(&self) -> Option<(Vec<u8>, Self::Pending)>;
    /// Applies a batch that is now durable. An error fails the target.
    async fn committed(&self, pending: Self::Pending, proof: Flushed) -> Result<()>;
    /// About how many index pages [`Owner::capture`] would change.
    fn dirty_pages(&self) -> usize;
    /// Whether the owner needs a checkpoint for reasons of its own.
    fn wants_checkpoint(&self) -> bool;
    /// Every row changed since the last capture. They reflect exactly the batches committed so far.
    fn capture(&self) -> Arc<Changes>;
    /// The captured rows can now be read from the index.
    fn checkpointed(&self);
}

/// Takes one batch's worth from the front of `queue`, unless it is empty.
pub fn fill_batch<T>(queue: &mut VecDeque<T>, encode: impl Fn(&T) -> Vec<u8>) -> Option<(Vec<u8>, Vec<T>)> {
    let mut records = Vec::new();
    let mut taken = Vec::new();
    while records.len() < BATCH_BYTES
        && let Some(next) = queue.pop_front()
    {
        records.extend(encode(&next));
        taken.push(next);
    }
    (!taken.is_empty()).then_some((records, taken))
}

type Checkpoint = Pin<Box<dyn Future<Output = Result<Position>>>>;

/// Commits an [`Owner`]'s records.
pub struct Committer {
    env: Env,
    journal: Journal,
    index: Arc<Index>,
    running: Option<Checkpoint>,
}

impl Committer {
    pub(crate) fn new(env: Env, journal: Journal, index: Arc<Index>) -> Self {
        Self { env, journal, index, running: None }
    }

    fn begin_checkpoint(&mut self, owner: &impl Owner) {
        if self.running.is_none() {
            let env = self.env.clone();
            let index = self.index.clone();
            let changes = owner.capture();
            let at = self.journal.head();
            let commit = move || index.commit(&changes, at.next_batch).map(|()| at);
            self.running = Some(Box::pin(async move { env.blocking(commit).await }));
        }
    }

    /// Waits for the running checkpoint, or for ever if there is none. It may be cancelled.
    async fn finish_checkpoint(&mut self, owner: &impl Owner) -> Result<()> {
        let Some(running) = &mut self.running else { return std::future::pending().await };
        let finished = running.await;
        self.running = None;
        self.journal.release_to(finished?);
        owner.checkpointed();
        Ok(())
    }

    /// Checkpoints everything so far. The owner must call it after replaying, before anything else.
    pub async fn checkpoint(&mut self, owner: &impl Owner) -> Result<()> {
        if self.running.is_some() {
            self.finish_checkpoint(owner).await?;
        }
        self.begin_checkpoint(owner);
        self.finish_checkpoint(owner).await
    }

    /// Commits until `stop` completes, and then checkpoints. After an error the target has failed.
    /// `stop` is polled only between batches, so it should be a mere signal.
    pub async fn run(mut self, owner: &impl Owner, stop: impl Future<Output = ()>) -> Result<()> {
        let mut stop = pin!(stop);
        loop {
            let mut busy = false;
            if let Some((records, pending)) = owner.take_batch() {
                // The wait bounds the journal and the owner's memory when the index cannot keep up.
                while !self.journal.has_room(records.len()) || owner.dirty_pages() >= 2 * MAX_DIRTY_PAGES {
                    self.begin_checkpoint(owner);
                    self.finish_checkpoint(owner).await?;
                }
                owner.committed(pending, self.journal.append(&records).await?).await?;
                busy = true;
            }
            if self.journal.is_half_full()
                || owner.dirty_pages() >= MAX_DIRTY_PAGES
                || owner.wants_checkpoint()
            {
                self.begin_checkpoint(owner);
            }
            let behind = self.journal.has_uncovered() || owner.dirty_pages() > 0;
            tokio::select! {
                biased;
                finished = self.finish_checkpoint(owner) => finished?,
                () = &mut stop => return self.checkpoint(owner).await,
                () = async {}, if busy => {}
                () = owner.changed() => {}
                () = tokio::time::sleep(IDLE), if behind => self.begin_checkpoint(owner),
            }
        }
    }
}
