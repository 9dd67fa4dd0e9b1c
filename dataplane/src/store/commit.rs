//! Committing: a record goes from the queue to the journal, and then to each part that it changes.
//!
//! A record is applied only once it is durable, so a reader never sees what a crash could take
//! back. It is never refused then: the head has decided that beforehand.

use std::sync::Arc;

use sheen_proto::{Error, Result};
use sheen_volume::stored::encode;
use sheen_volume::{Changes, Flushed, Key, Owner};

use super::Store;
use super::chunk::Effects;
use super::objects::Touched;
use super::queue::Waiting;
use super::record::{Entry, Record};
use super::rows::{OBJECT_COUNT, TAIL, TALLIES};

/// An entry with the rows that it changes, loaded beforehand so that a commit need not wait for them.
pub(crate) struct Loaded {
    entry: Entry,
    rows: Touched,
}

impl Store {
    pub(super) async fn load(&self, entry: Entry) -> Result<Loaded> {
        let rows = self.objects.load_for(&entry.record, entry.epoch_stamp.newest).await?;
        Ok(Loaded { entry, rows })
    }

    /// Returns once `loaded` is durable and applied. The data that it maps must have been written.
    pub(super) async fn commit(&self, loaded: Loaded) -> Result<()> {
        self.check_healthy()?;
        let result = self.queue.push(loaded);
        self.watchdog()
            .time(&self.watchdog().committing, result)
            .await
            .or_else(|_| self.check_healthy().and(Err(Error::NotReady)))
    }

    /// Refuses all further requests with `cause`.
    pub(crate) fn fail(&self, cause: Error) {
        self.failure.record(cause);
        self.queue.abandon();
        self.failure.announce();
        self.space.wake_waiters();
        self.checkpoints.interrupt();
    }

    pub(super) fn apply(&self, loaded: Loaded, batch: u64, effects: &mut Effects) {
        let Loaded { entry: Entry { record, epoch_stamp, note }, rows } = loaded;
        note.into_iter().for_each(|note| self.tail.borrow_mut().note(note));
        if let Some((id, reach)) = record.request() {
            self.sessions.borrow_mut().note_applied(id, reach, self.now());
        }
        match record {
            Record::Fence { session } => {
                self.sessions.borrow_mut().fence(session, self.now());
                self.admission.revoke_grant(session, tokio::time::Instant::now());
            }
            Record::ClearSessions => {
                self.sessions.borrow_mut().clear();
                // This starts a resync, and the chain may have gone on without this replica's last operations.
                self.tail.borrow_mut().newest_shared = Default::default();
            }
            Record::MergeSessions(news) => {
                news.into_iter().for_each(|(id, session)| self.sessions.borrow_mut().merge(id, session));
            }
            record => self.objects.apply(record, &rows, batch, epoch_stamp, effects),
        }
    }

    /// Returns once everything applied so far is in the index.
    pub(super) async fn checkpoint(&self) -> Result<()> {
        if self.checkpoints.is_idle() && self.objects.dirty_pages() == 0 {
            return Ok(());
        }
        let wanted = self.checkpoints.request();
        self.queue.wake_committer();
        self.checkpoints.wait_for(wanted, &self.failure).await
    }
}

impl Owner for Store {
    type Pending = Vec<Waiting<Loaded>>;

    async fn changed(&self) {
        self.queue.woken().await;
    }

    fn take_batch(&self) -> Option<(Vec<u8>, Self::Pending)> {
        self.queue.take_batch(|loaded| encode(&loaded.entry))
    }

    async fn committed(&self, pending: Self::Pending, proof: Flushed) -> Result<()> {
        let mut effects = Effects::default();
        let batch = proof.batch();
        let (entries, waiters): (Vec<_>, Vec<_>) = pending.into_iter().unzip();
        entries.into_iter().for_each(|loaded| self.apply(loaded, batch, &mut effects));
        self.queue.note_applied(batch);
        let freed = self.space.account(effects).await?;
        self.space.retire(self.queue.finish_batch(freed));
        self.space.wake_waiters();
        waiters.into_iter().for_each(|done| done.send(()).unwrap_or(()));
        Ok(())
    }

    fn dirty_pages(&self) -> usize {
        self.objects.dirty_pages() + self.space.dirty_pages()
    }

    fn wants_checkpoint(&self) -> bool {
        self.checkpoints.is_wanted()
    }

    fn capture(&self) -> Arc<Changes> {
        let mut changes = vec![
            (Key::new(OBJECT_COUNT), Some(self.objects.encode_count())),
            (Key::new(TAIL), Some(encode(&*self.tail.borrow()))),
            (Key::new(TALLIES), Some(self.objects.versions().encode_tallies())),
        ];
        self.objects.capture(&mut changes);
        self.space.capture(&mut changes);
        self.sessions.borrow_mut().capture(&mut changes);
        self.checkpoints.begin();
        Arc::new(changes.into_iter().collect())
    }

    fn checkpointed(&self) {
        self.objects.checkpointed();
        self.space.checkpointed();
        self.checkpoints.finish();
    }
}
