//! Share reservations. Native clients have none, so they hold only among one gateway's clients.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use sheen_client::Fid;

use crate::protocol::{Result, Status};

pub(crate) const READ: u32 = 1;
pub(crate) const WRITE: u32 = 2;

#[derive(Clone, Copy, Default)]
pub(crate) struct Mode {
    pub(crate) access: u32,
    pub(crate) deny: u32,
}

/// For each open file, how many opens read, write, deny reading and deny writing.
#[derive(Default)]
pub(crate) struct Shares(Mutex<BTreeMap<Fid, [u32; 4]>>);

/// One open's reservation, until it is dropped.
pub(crate) struct Share {
    shares: Arc<Shares>,
    fid: Fid,
    mode: Mode,
}

impl Mode {
    fn counts(self) -> [u32; 4] {
        [self.access & READ, self.access / WRITE, self.deny & READ, self.deny / WRITE]
    }

    fn fits(self, others: [u32; 4]) -> bool {
        let Self { access, deny } = self;
        Self { access: deny, deny: access }
            .counts()
            .iter()
            .zip(others)
            .all(|(ours, theirs)| ours * theirs == 0)
    }

    pub(crate) fn or(self, other: Self) -> Self {
        Self { access: self.access | other.access, deny: self.deny | other.deny }
    }
}

impl Shares {
    /// Checks I/O that comes with no open.
    pub(crate) fn check(&self, fid: Fid, access: u32) -> Result<()> {
        Status::Locked
            .unless(self.0.lock().get(&fid).is_none_or(|others| Mode { access, deny: 0 }.fits(*others)))
    }
}

impl Share {
    pub(crate) fn take(shares: &Arc<Shares>, fid: Fid, mode: Mode) -> Result<Self> {
        let mut share = Self { shares: shares.clone(), fid, mode: Mode::default() };
        share.change(mode).map(|()| share)
    }

    pub(crate) fn mode(&self) -> Mode {
        self.mode
    }

    pub(crate) fn change(&mut self, mode: Mode) -> Result<()> {
        let mut shares = self.shares.0.lock();
        let all = shares.get(&self.fid).copied().unwrap_or_default();
        let ours = self.mode.counts();
        let others: [u32; 4] = std::array::from_fn(|at| all[at] - ours[at]);
        Status::ShareDenied.unless(mode.fits(others))?;
        match std::array::from_fn(|at| others[at] + mode.counts()[at]) {
            [0, 0, 0, 0] => shares.remove(&self.fid),
            all => shares.insert(self.fid, all),
        };
        self.mode = mode;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.change(Mode::default()).expect("nothing conflicts with no access");
    }
}
