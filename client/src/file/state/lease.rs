//! How the MDS has a file open for this session: the access, the lease, and the standing after a suspension.
//!
//! The serial never falls, so a grant that a recall has overtaken is refused. A lease is of use only while the file is
//! ready.

use std::time::Duration;

use sheen_proto::capability::Access;
use sheen_proto::mds::Lease;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// A reader stands aside for a writer after this long without a read.
const IDLE_AFTER: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    #[default]
    Ready,
    /// The MDS no longer has it open.
    Suspended,
    /// It has again, with this lease. What was under way may end, and nothing new begins.
    Reopened(Lease),
    /// Another client has overtaken this one. Every call fails, and a new open gets a new state.
    Lost,
}

#[derive(Default)]
pub(crate) struct LeaseState {
    access: Option<Access>,
    standing: Standing,
    /// While it is not ready, how many locks the client had lost before the suspension.
    lost_locks_before: u64,
    held: Lease,
    /// Whether another client had it open for writing at the last grant.
    shared: bool,
    /// Whether idle readers had it open then.
    has_idle_readers: bool,
    last_read: Option<Instant>,
    /// Cancelled when the lease is being recalled.
    recalled: CancellationToken,
    /// The serial of the latest grant or recall.
    serial: u64,
    retry: Retry,
}

/// When a file that is used without a lease next asks for one.
#[derive(Default)]
struct Retry {
    at: Option<Instant>,
    pause: Duration,
    asking: bool,
}

impl LeaseState {
    /// The lease that was last granted, which may have lapsed.
    pub(crate) fn held(&self) -> Lease {
        self.held
    }

    /// The lease that may be relied on while the session is valid.
    pub(crate) fn usable(&self) -> Lease {
        if self.is_ready() { self.held } else { Lease::None }
    }

    pub(crate) fn access(&self) -> Option<Access> {
        self.access
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.standing == Standing::Ready
    }

    pub(crate) fn had_other_writer(&self) -> bool {
        self.shared
    }

    /// Whether this client may write, and others may have the file open.
    pub(crate) fn is_shared_writer(&self) -> bool {
        self.access == Some(Access::Write) && self.held != Lease::Exclusive
    }

    /// Whether no other client has the file open, so that there is nobody to publish to.
    pub(crate) fn is_alone(&self) -> bool {
        self.held == Lease::Exclusive && !self.has_idle_readers
    }

    pub(crate) fn is_idle_reader(&self, now: Instant) -> bool {
        self.access == Some(Access::Read)
            && self.is_ready()
            && self.last_read.is_none_or(|last| last + IDLE_AFTER <= now)
    }

    pub(crate) fn note_read(&mut self, now: Instant) {
        self.last_read = Some(now);
    }

    pub(crate) fn note_idle_readers(&mut self, has_any: bool) {
        self.has_idle_readers = has_any;
    }

    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    pub(crate) fn note_serial(&mut self, serial: u64) {
        self.serial = self.serial.max(serial);
    }

    /// Whether a grant still counts, in a session that has voided those below `lowest_serial`.
    pub(crate) fn accepts(&self, serial: u64, lowest_serial: u64) -> bool {
        serial >= self.serial.max(lowest_serial) && self.is_ready()
    }

    /// Takes what comes with the lease in a grant that it [accepts](Self::accepts).
    pub(crate) fn granted(&mut self, serial: u64, access: Access, shared: bool) {
        self.serial = serial;
        self.access = Some(access);
        self.shared = shared;
    }

    pub(crate) fn set_access(&mut self, access: Option<Access>) {
        self.access = access;
    }

    /// Returns whether what was cached under the old lease is void.
    #[must_use]
    pub(crate) fn set(&mut self, lease: Lease, now: Instant) -> bool {
        let voids = self.held != lease && !(self.held.caches() && lease.caches());
        self.retry.pause = if self.held.caches() {
            FIRST_RETRY
        } else {
            (self.retry.pause * 2).clamp(FIRST_RETRY, LAST_RETRY)
        };
        self.retry.at = Some(now + self.retry.pause);
        self.held = lease;
        voids
    }

    /// Whether it is time to ask for a caching lease. If so, it is not again before [`Self::end_asking`].
    pub(crate) fn begin_asking(&mut self, clock: impl Fn() -> Instant) -> bool {
        if self.held.caches()
            || self.held == Lease::Idle
            || self.retry.asking
            || self.retry.at.is_some_and(|at| clock() < at)
        {
            return false;
        }
        self.retry.asking = true;
        self.retry.at = Some(clock() + LAST_RETRY);
        true
    }

    pub(crate) fn end_asking(&mut self) {
        self.retry.asking = false;
    }

    /// Cancelled from [`Self::begin_recall`] on.
    pub(crate) fn recall_signal(&self) -> CancellationToken {
        self.recalled.clone()
    }

    pub(crate) fn begin_recall(&self) {
        self.recalled.cancel();
    }

    /// Later callers get a signal for the next recall.
    pub(crate) fn renew_recall_signal(&mut self) {
        self.recalled = CancellationToken::new();
    }

    /// Returns whether the file has to be reopened.
    pub(crate) fn suspend(&mut self, lost_locks: u64) -> bool {
        if self.is_ready() {
            self.lost_locks_before = lost_locks;
        }
        self.standing = if self.access.is_some() { Standing::Suspended } else { Standing::Ready };
        self.access.is_some()
    }

    pub(crate) fn lost_locks_before(&self) -> u64 {
        self.lost_locks_before
    }

    pub(crate) fn reopened(&mut self, serial: u64, lease: Lease) {
        self.note_serial(serial);
        self.standing = Standing::Reopened(lease);
    }

    pub(crate) fn resumed(&mut self) {
        if self.standing != Standing::Lost {
            self.standing = Standing::Ready;
        }
    }

    /// Returns whether the file was ready until now, and so has to be closed at the MDS.
    pub(crate) fn lose(&mut self) -> bool {
        std::mem::replace(&mut self.standing, Standing::Lost) == Standing::Ready
    }

    /// The lease that an MDS that has restarted is told of, unless the old one did not have the file open.
    pub(crate) fn to_reclaim(&self) -> Option<Lease> {
        match self.standing {
            Standing::Ready => Some(self.held),
            Standing::Reopened(lease) => Some(lease),
            Standing::Suspended | Standing::Lost => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_that_a_recall_has_overtaken_is_refused() {
        let mut lease = LeaseState::default();
        lease.note_serial(7);
        lease.note_serial(3);
        assert!(!lease.accepts(6, 0) && lease.accepts(7, 0) && !lease.accepts(7, 8));
    }

    #[test]
    fn the_cache_outlasts_only_a_change_between_caching_leases() {
        let mut lease = LeaseState::default();
        let steps = [Lease::Exclusive, Lease::Shared, Lease::Relaxed, Lease::Relaxed, Lease::None];
        assert_eq!(steps.map(|step| lease.set(step, Instant::now())), [true, false, true, false, true]);
    }

    #[test]
    fn each_refusal_doubles_the_pause_and_one_caller_asks_at_a_time() {
        let mut lease = LeaseState::default();
        let now = Instant::now();
        assert!(!lease.set(Lease::None, now));
        assert!(!lease.set(Lease::None, now));
        assert!(!lease.begin_asking(|| now + FIRST_RETRY));
        assert!(lease.begin_asking(|| now + 2 * FIRST_RETRY));
        assert!(!lease.begin_asking(|| now + 2 * LAST_RETRY));
        lease.end_asking();
        assert!(lease.begin_asking(|| now + 2 * LAST_RETRY));
    }

    #[test]
    fn a_suspended_lease_is_of_no_use_and_a_lost_file_does_not_resume() {
        let mut lease = LeaseState::default();
        assert!(lease.set(Lease::Exclusive, Instant::now()));
        lease.granted(1, Access::Write, false);
        assert!(lease.suspend(4) && lease.suspend(5));
        assert_eq!(lease.lost_locks_before(), 4);
        assert!(lease.usable() == Lease::None && lease.to_reclaim().is_none() && !lease.accepts(2, 0));
        lease.reopened(2, Lease::None);
        assert_eq!(lease.to_reclaim(), Some(Lease::None));
        assert!(!lease.lose());
        lease.resumed();
        assert!(!lease.is_ready());
    }
}
