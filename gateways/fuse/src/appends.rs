//! Keeping one append whole.
//!
//! The kernel hands a write over in pieces, and does not say which is the last. So the mount keeps the file's append turn
//! after any piece that may be continued. The kernel holds the inode's lock from the first piece to the last, so any
//! request that it makes under that lock shows that the append has ended. When another client wants the turn, the mount
//! provokes such a request.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use sheen_client::{AppendTurn, Fid, File, Result};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::file::Write;
use crate::kernel::MountKernel;

/// The turn ends anyway after this many ticks without a piece. The inode's lock may be held by a call that waits for the turn.
const MAX_SILENT_TICKS: u32 = 10;
const TICK: Duration = Duration::from_millis(500);
/// It ends this long after it is wanted if the mount cannot reach itself, as after `umount -l`.
const BLIND_WAIT: Duration = Duration::from_secs(2);

/// The shortest piece that the kernel may continue: it has run out of pages, and each held one byte.
static MIN_CONTINUED: LazyLock<usize> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/fs/fuse/max_pages_limit");
    let pages = crate::gateway::MAX_REQUEST as usize / rustix::param::page_size();
    limit.ok().and_then(|limit| limit.trim().parse().ok()).unwrap_or(pages).min(pages)
});

/// One file's append turn.
#[derive(Default)]
pub(crate) struct Appends(Mutex<Option<Kept>>);

struct Kept {
    turn: AppendTurn,
    /// Who appended last, and where the kernel takes that to have ended.
    thread: u32,
    end: u64,
    /// How often the watcher has looked since. Unlike a clock, that stands still while the mount is stopped.
    silent_ticks: u32,
    _watcher: AbortOnDropHandle<()>,
}

impl Appends {
    /// Appends a piece, and returns its offset.
    pub(crate) async fn append(
        self: &Arc<Self>,
        file: &File,
        data: &[u8],
        write: &Write,
        kernel: &Arc<MountKernel>,
    ) -> Result<u64> {
        let mut slot = self.0.lock().await;
        let (mut turn, watcher) = match slot.take() {
            Some(Kept { mut turn, thread, end, _watcher: watcher, .. }) => {
                if (thread, end) != (write.writer.thread, write.offset) {
                    turn.begin_append();
                }
                (turn, Some(watcher))
            }
            None => (AppendTurn::default(), None),
        };
        let watched = turn.wanted().clone();
        let offset = file.append_part(&mut turn, data).await?;
        if data.len() >= *MIN_CONTINUED {
            let watcher = watcher.filter(|_| watched == *turn.wanted()).unwrap_or_else(|| {
                let watch = watch(Arc::downgrade(self), turn.wanted().clone(), kernel.clone(), file.fid());
                AbortOnDropHandle::new(tokio::spawn(watch))
            });
            let end = write.offset.saturating_add(data.len() as u64);
            *slot = Some(Kept { turn, thread: write.writer.thread, end, silent_ticks: 0, _watcher: watcher });
        }
        Ok(offset)
    }

    /// For a request that the kernel makes under the inode's lock.
    pub(crate) fn end(&self) {
        self.end_if(|_| true);
    }

    /// For any other request of `thread`.
    pub(crate) fn end_for(&self, thread: u32) {
        self.end_if(|kept| kept.thread == thread && thread != 0);
    }

    fn end_if(&self, ended: impl FnOnce(&mut Kept) -> bool) -> bool {
        self.0.try_lock().is_ok_and(|mut slot| slot.take_if(ended).is_some())
    }
}

/// Ends the turn once it is wanted. It is aborted when the turn ends.
async fn watch(appends: Weak<Appends>, wanted: CancellationToken, kernel: Arc<MountKernel>, fid: Fid) {
    wanted.cancelled().await;
    let began = Instant::now();
    let probe = async {
        if let Err(error) = kernel.lock_inode(fid).await {
            tracing::debug!("cannot learn whether an append to {fid} has ended: {error}");
        }
        sleep_until(began + BLIND_WAIT).await;
        if let Some(appends) = appends.upgrade() {
            appends.0.lock().await.take();
        }
    };
    let silence = async {
        let is_silent = |kept: &mut Kept| {
            kept.silent_ticks += 1;
            kept.silent_ticks >= MAX_SILENT_TICKS
        };
        sleep(TICK).await;
        while appends.upgrade().is_some_and(|appends| !appends.end_if(is_silent)) {
            sleep(TICK).await;
        }
    };
    tokio::select! {
        () = probe => {}
        () = silence => {}
    }
}
