//! Answering as Linux would for an inode that has been removed while the kernel holds it.
//!
//! The MDS has forgotten such an inode. Locally it would live on with no name, and no call would give `ESTALE`. A
//! deleted snapshot has no local counterpart, and keeps that error.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_client::{Attr, Error, Fid, Result, SetAttr, SetTime};
use tokio::time::Instant;

use crate::held::Held;

/// A thread's second try follows its first within this time.
const RETRY_TIME: Duration = Duration::from_secs(60);

/// `outcome`, or else `instead` if it says that `fid` has been removed.
pub(crate) fn or_removed<T>(fid: Fid, outcome: Result<T>, instead: impl FnOnce() -> Result<T>) -> Result<T> {
    match outcome {
        Err(Error::Stale) if !fid.is_read_only() => instead(),
        outcome => outcome,
    }
}

/// For a call on a name in `directory`, which can have none once it is removed.
pub(crate) fn in_directory<T>(directory: Fid, outcome: Result<T>) -> Result<T> {
    or_removed(directory, outcome, || Err(Error::NotFound))
}

/// The attributes of a removed inode, with `set` applied.
pub(crate) fn last_attr(held: &Held, fid: Fid, set: &SetAttr) -> Result<Attr> {
    let mut attr = held.last_told(fid).ok_or(Error::NotFound)?;
    attr.nlink = 0;
    attr.mode = set.mode.unwrap_or(attr.mode);
    attr.uid = set.uid.unwrap_or(attr.uid);
    attr.gid = set.gid.unwrap_or(attr.gid);
    attr.size = set.size.unwrap_or(attr.size);
    for (time, new) in [(&mut attr.atime, set.atime), (&mut attr.mtime, set.mtime)] {
        match new {
            Some(SetTime::To(new)) => *time = new,
            Some(SetTime::Now) => *time = std::time::SystemTime::now().into(),
            None => {}
        }
    }
    Ok(attr)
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

    /// The thread's second try has found no inode to be stale.
    pub(crate) fn end(&self, thread: u32) {
        self.0.lock().remove(&thread);
    }
}
