//! Cutting a file's objects, and leaving its writers time between two truncates.

use std::time::Duration;

use sheen_proto::mds::Storage;
use sheen_proto::oss::{self, ObjectStat};
use sheen_proto::{Error, Fid, Result, SessionId};
use tokio::time::{Instant, sleep_until, timeout};

use super::open::Inspected;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::{KeyGuard, Locked};
use crate::metadata::mds::upkeep::missed::Touched;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::WriteState;

/// How long a request for a capability waits for a truncate. It is urgent, and so holds a credit that others need.
const FETCH_PATIENCE: Duration = Duration::from_millis(200);

impl Service {
    /// Leaves writers their pause. While the result lives, no other truncate of the file begins.
    pub(crate) async fn begin_cut(&self, fid: Fid) -> KeyGuard<'_, Fid> {
        let guard = self.busy.cuts.take(fid).await;
        let begins = self.cuts.borrow_mut().begin(fid, Instant::now());
        if begins > Instant::now() {
            sleep_until(begins).await;
        }
        guard
    }

    pub(crate) fn end_cut(&self, guard: KeyGuard<'_, Fid>) {
        self.cuts.borrow_mut().end(guard.key, Instant::now());
        self.progress.notify_waiters();
    }

    /// As [`Service::storage`], for a session that a truncate may have overtaken.
    pub(crate) async fn fetch(&self, session: SessionId, fid: Fid, setbacks: u8) -> Result<Storage> {
        if self.leases.borrow().opener(fid, session).is_some_and(|opener| opener.writes()) {
            self.cuts.borrow_mut().note_setbacks(fid, setbacks);
        }
        match self.storage(session, fid) {
            Err(Error::NotReady) if self.busy.cuts.is_taken(&fid) => {
                let is_cutting = || matches!(self.storage(session, fid), Err(Error::NotReady));
                let cut = async {
                    while is_cutting() {
                        self.progress.notified().await;
                    }
                };
                let _ = timeout(FETCH_PATIENCE, cut).await;
                self.storage(session, fid)
            }
            outcome => outcome,
        }
    }

    /// Cuts off what a lost writer has staged past the end, which would otherwise show when the file grows over it.
    /// Nobody is writing.
    pub(crate) async fn cut_staged(&self, locked: &Locked<'_>) -> Result<()> {
        let inode = self.tables().inode(locked.key)?;
        let Some(layout) = inode.layout().filter(|_| inode.write_state() != WriteState::Clear) else {
            return Ok(());
        };
        let Inspected { written, staged, .. } = self.inspect(layout, inode.made()).await?;
        if !staged {
            return Ok(());
        }
        let mut inode = self.tables().inode(locked.key)?;
        inode.absorb(written);
        let file = inode.file()?;
        file.write_state = WriteState::Truncating;
        file.layout.advance_generation()?;
        let effects = vec![Effect::Rewrite { inode: Box::new(inode), sets_mtime: false }];
        self.propose(Command::Change { effects, answer: None, decision: None, now: self.node.now() }).await?;
        self.finish_truncate(locked).await
    }

    /// Cuts every object. No capability of the new generation exists until this is done, and each
    /// object refuses older ones from when it is cut, so afterwards the size is exact.
    pub(crate) async fn finish_truncate(&self, locked: &Locked<'_>) -> Result<()> {
        let file = locked.key;
        let mut inode = self.tables().inode(locked.key)?;
        if inode.write_state() != WriteState::Truncating {
            return Ok(());
        }
        let size = inode.attr.size;
        let made = inode.made();
        let layout = &inode.file()?.layout;
        let cut = |stripe| oss::Truncate {
            object: layout.object(stripe).1,
            parent: layout.parent(file, stripe),
            size: layout.object_size(stripe, size),
            generation: layout.generation(),
            made: stripe < made,
        };
        let objects = self.ask_objects(layout, cut).await.inspect_err(|_| self.reaper.wake())?;
        self.note_touched(&[Touched { file, layout, written: true, destroyed: false }], 0).await?;
        let write_state =
            if self.leases.borrow().has_writer(file) { WriteState::Open } else { WriteState::Clear };
        let written = ObjectStat { size, ..ObjectStat::of_file(layout, &objects) };
        self.propose(Command::Settle { fid: file, written, write_state, made: layout.stripe_count() }).await
    }
}
