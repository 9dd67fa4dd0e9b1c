//! Answering as Linux would for an inode that has been removed while the kernel holds it.
//!
//! The MDS has forgotten such an inode. Locally it would live on with no name.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_client::gateway::AttrExt;
use sheen_client::gateway::posix::or_removed;
use sheen_client::{Attr, Error, Fid, Result, SetAttr};
use tokio::time::Instant;

use crate::held::Held;

/// A thread's second try follows its first within this time.
const RETRY_TIME: Duration = Duration::from_secs(60);

/// The attributes of a removed inode, with `set` applied.
pub(crate) fn last_attr(held: &Held, fid: Fid, set: &SetAttr) -> Result<Attr> {
    Ok(held.last_told(fid).ok_or(Error::NotFound)?.after_removal(set))
}

/// The threads whose call has been answered with `ESTALE`. Linux then looks the path up again, but only once.
#[derive(Default)]
pub(crate) struct Retries(Mutex<BTreeMap<u32, Instant>>);

impl Retries {
    /// For a call that needs the contents of `fid`: its name may stand for a new inode by now.
    pub(crate) fn once<T>(&self, thread: u32, fid: Fid, outcome: Result<T>) -> Result<T> {
        let mut threads = self.0.lock();
        let is_second = threads.remove(&thread).is_some_and(|first| first.elapsed() < RETRY_TIME);
        or_removed(fid, outcome, || {
            if is_second && thread != 0 {
                return Err(Error::NotFound);
            }
            threads.retain(|_, first| first.elapsed() < RETRY_TIME);
            threads.insert(thread, Instant::now());
            Err(Error::Stale)
        })
    }

    pub(crate) fn has(&self, thread: u32) -> bool {
        self.0.lock().get(&thread).is_some_and(|first| first.elapsed() < RETRY_TIME)
    }

    /// The thread's second try has found no inode to be stale.
    pub(crate) fn end(&self, thread: u32) {
        self.0.lock().remove(&thread);
    }
}
