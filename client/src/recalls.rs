//! Taking back from the kernel what a session has lent it.

use std::pin::pin;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_proto::Fid;
use sheen_proto::loan::NameHash;
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{Instant, sleep, timeout};

use crate::base::Base;
use crate::cache::Cache;

/// How soon the kernel is tried again while an answer is on its way to it.
const RETRY: Duration = Duration::from_millis(1);
/// How long the directory's lock is waited for even if the name's time is up, in case the kernel has started counting late.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);

/// `end` is on the clock of leases.
pub(crate) async fn wait_until(base: &Base, end: Instant) {
    while let Some(left) = end.checked_duration_since(base.env.lease_clock()).filter(|left| !left.is_zero()) {
        sleep(left).await;
    }
}

/// The loans of one session.
#[derive(Clone, Copy)]
pub(crate) struct Recalls<'a> {
    pub(crate) base: &'a Base,
    pub(crate) cache: &'a Mutex<Cache>,
}

impl Recalls<'_> {
    /// Returns whether the kernel is now without the inode's attributes.
    fn try_attributes(self, fid: Fid) -> bool {
        let Some(kernel) = self.base.kernel.get() else { return true };
        let Some(serial) = self.cache.lock().loans.of_attributes(fid) else { return true };
        let dropped = kernel.drop_attributes(fid);
        if dropped {
            self.cache.lock().loans.end_attributes(fid, serial);
        }
        dropped
    }

    /// The cache must have forgotten the inodes, or set them aside.
    pub(crate) async fn attributes(self, inodes: &[Fid]) {
        for &fid in inodes {
            if !self.try_attributes(fid) {
                let insist = async {
                    while !self.try_attributes(fid) {
                        sleep(RETRY).await;
                    }
                };
                // No loan lasts longer.
                let _ = Box::pin(timeout(LEASE_TIME, insist)).await;
            }
        }
    }

    /// For a session that has lost its lease, so that nobody waits for this.
    pub(crate) fn attributes_at_once(self) {
        let inodes = self.cache.lock().loans.lent_inodes();
        inodes.into_iter().for_each(|fid| _ = self.try_attributes(fid));
    }

    /// Another client is about to change the name.
    pub(crate) async fn name(self, shard: Fid, name: NameHash) {
        let now = self.base.env.lease_clock();
        let loan = self.cache.lock().loans.of_name(shard, name, now);
        let (Some(loan), Some(kernel)) = (loan, self.base.kernel.get().cloned()) else { return };
        self.base.contention.lock().note_recall(loan.directory, now);
        // A rename holds the directory's lock, and afterwards the name may stand for another inode, with mounts beneath it.
        if self.cache.lock().loans.is_withheld(shard, name) {
            return wait_until(self.base, loan.end()).await;
        }
        let patience = loan.end().saturating_duration_since(now).max(LEAST_PATIENCE);
        let mut dropped = pin!(self.base.env.blocking(move || kernel.drop_name(loan.directory, &loan.name)));
        if timeout(LEAST_PATIENCE, &mut dropped).await.is_err() {
            self.base.contention.lock().note_stall(now);
            let _ = timeout(patience - LEAST_PATIENCE, dropped).await;
        }
    }

    /// Waits until the kernel uses none of the names that have been lent so far.
    pub(crate) async fn wait_out_names(self) {
        let end = self.cache.lock().loans.end_of_names();
        if let Some(end) = end {
            wait_until(self.base, end).await;
        }
    }

    /// The cache must have forgotten everything.
    pub(crate) async fn all(self) {
        let inodes = self.cache.lock().loans.lent_inodes();
        self.attributes(&inodes).await;
        self.wait_out_names().await;
    }
}
