//! The locks that a gateway takes over from its predecessor, so that they hold without a break until they are reclaimed.
//!
//! Only those can be reclaimed. Any other was lost, and somebody else may have had it since.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use sheen_client::gateway::{ClientExt, Credentials, FileExt};
use sheen_client::{Error, Fid, File, Lock, MdtIndex, OpenOptions, Target};
use sheen_proto::lock::Table;
use tokio::sync::OnceCell;

use crate::Server;

const RETRY: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct LockRecovery {
    taken: Mutex<BTreeMap<MdtIndex, Arc<OnceCell<()>>>>,
    /// A lock that is reclaimed passes to the client's own handle, so closing these frees only the rest.
    files: Mutex<BTreeMap<Fid, (File, Table<()>)>>,
}

impl LockRecovery {
    pub(crate) fn give_up(&self) {
        self.files.lock().clear();
    }

    pub(crate) fn holds_locks(&self) -> bool {
        !self.files.lock().is_empty()
    }
}

impl Server {
    /// Starts a session with every MDT at once, before the predecessor's can lapse.
    pub(crate) fn recover_locks(self: &Arc<Self>) {
        let server = self.clone();
        self.env.spawn(async move {
            for target in server.client.targets().await.targets {
                if let (Target::Mdt(mdt), own) = (target, server.clone()) {
                    server.env.spawn(async move { own.inherit(mdt).await });
                }
            }
        });
    }

    /// Returns false if it has to be tried again: the MDS keeps the locks until a handle takes them and is closed.
    async fn take_over(&self, fid: Fid, locks: &[Lock]) -> bool {
        let file =
            match self.client.namespace_for(Credentials::default()).open(fid, &OpenOptions::new()).await {
                Ok((_, file)) => file,
                Err(error) => return error == Error::Stale,
            };
        let mut table = Table::default();
        // After an eviction, they are in their own way for longer than the grace period lasts.
        for lock in locks {
            if file.lock(*lock, async {}).await.is_ok() {
                table.set((), *lock);
            }
        }
        self.lock_recovery.files.lock().insert(fid, (file, table));
        true
    }

    pub(crate) async fn inherit(self: &Arc<Self>, mdt: MdtIndex) {
        let take = || async {
            let mut by_file = BTreeMap::<_, Vec<_>>::new();
            // It fails only after an eviction, which has taken the locks.
            let locks = self.client.inherited_locks(mdt).await;
            locks.into_iter().flatten().for_each(|(fid, lock)| by_file.entry(fid).or_default().push(lock));
            for (fid, locks) in by_file {
                if let (false, server) = (self.take_over(fid, &locks).await, self.clone()) {
                    self.env.spawn(async move {
                        while !server.take_over(fid, &locks).await {
                            tokio::time::sleep(RETRY).await;
                        }
                    });
                }
            }
        };
        let once = self.lock_recovery.taken.lock().entry(mdt).or_default().clone();
        once.get_or_init(take).await;
    }

    /// Whether the owner of `lock` has held all of it since before the restart. It says so only once.
    pub(crate) fn is_recoverable(&self, fid: Fid, lock: Lock) -> bool {
        let mut files = self.lock_recovery.files.lock();
        let Some((file, table)) = files.get_mut(&fid) else { return false };
        let covers =
            |held: Lock| held.mode == lock.mode && held.first <= lock.first && lock.last <= held.last;
        let held = file.check_session().is_ok() && table.own((), &lock).any(covers);
        let mut taken = lock;
        taken.mode = sheen_client::LockMode::Unlocked;
        table.set((), taken);
        held
    }
}
