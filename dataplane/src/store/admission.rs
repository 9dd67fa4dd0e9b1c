//! Which operations are let in, given the limits of the device and of its replicas, and the clients' grants. No I/O.
//!
//! A client never gets the headroom, another's grant, or more than the smallest replica could hold.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::oss::GRANT_LIFETIME;
use sheen_proto::{Error, Result, SessionId, Timestamp};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::op::Op;
use super::rows::Object;

/// The most that one client may hold in write-behind for one OST.
const MAX_GRANT_BLOCKS: u64 = (64 << 20) / CHECKSUM_BLOCK as u64;

/// Who needs room.
#[derive(Clone, Copy)]
pub(crate) enum Taker {
    Client(SessionId),
    /// An operation that the head has already let in.
    Chain,
}

/// Blocks of data, and bytes of rows.
pub(crate) type Capacity = (u64, u64);

/// How full the device is at one moment.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) free_blocks: u64,
    /// Those in the index, and an upper estimate of those still to be stored.
    pub(super) row_bytes: u64,
}

pub(super) struct Admission {
    blocks: u64,
    row_bytes: u64,
    /// What the smallest replica can hold.
    usable_blocks: Cell<u64>,
    usable_row_bytes: Cell<u64>,
    grants: RefCell<Grants>,
    turn: Mutex<()>,
}

impl Admission {
    pub(super) fn new(blocks: u64, row_bytes: u64) -> Self {
        Self {
            blocks,
            row_bytes,
            usable_blocks: Cell::new(blocks),
            usable_row_bytes: Cell::new(row_bytes),
            grants: RefCell::default(),
            turn: Mutex::default(),
        }
    }

    pub(super) fn capacity(&self) -> Capacity {
        (self.blocks, self.row_bytes)
    }

    pub(super) fn limit_to(&self, others: impl Iterator<Item = Capacity>) {
        let (blocks, row_bytes) = others.fold(self.capacity(), |a, b| (a.0.min(b.0), a.1.min(b.1)));
        self.usable_blocks.set(blocks);
        self.usable_row_bytes.set(row_bytes);
    }

    /// While one write waits with its turn nothing else is admitted, so what is in flight drains.
    pub(super) fn turn(&self) -> impl Future<Output = MutexGuard<'_, ()>> {
        self.turn.lock()
    }

    /// Blocks that only reclaim may use, so that it can work on a full target.
    fn headroom(&self) -> u64 {
        (self.blocks / 512).max(512)
    }

    /// Blocks that clients may not use.
    fn reserved_blocks(&self) -> u64 {
        self.headroom() + self.blocks - self.usable_blocks.get()
    }

    /// Blocks that clients may use, free or not.
    pub(super) fn client_blocks(&self) -> u64 {
        self.blocks.saturating_sub(self.reserved_blocks())
    }

    pub(super) fn index_room(&self, usage: Usage) -> u64 {
        self.usable_row_bytes.get().saturating_sub(usage.row_bytes)
    }

    /// Blocks that `session` may take without touching the headroom or another's grant.
    fn available_to(&self, session: SessionId, usage: Usage) -> u64 {
        usage.free_blocks.saturating_sub(self.reserved_blocks() + self.grants.borrow().of_others(session))
    }

    pub(super) fn fits(&self, taker: Taker, blocks: u64, usage: Usage) -> bool {
        match taker {
            Taker::Client(session) => {
                blocks <= self.available_to(session, usage) && self.index_room(usage) > 0
            }
            Taker::Chain => blocks + self.headroom() / 2 <= usage.free_blocks,
        }
    }

    /// Whether it is time to reclaim in the background.
    pub(super) fn is_short(&self, usage: Usage) -> bool {
        usage.free_blocks < self.headroom() + self.blocks / 16
            || self.index_room(usage) < self.usable_row_bytes.get() / 8
    }

    /// Whether the index is so far past its limit that what is left is needed for pruning.
    pub(super) fn is_overfull(&self, usage: Usage) -> bool {
        usage.row_bytes > self.usable_row_bytes.get() * 5 / 4
    }

    /// The tombstone of an object that is not here frees nothing, so it must not crowd out writers.
    fn has_room_for_bare_tombstone(&self, usage: Usage) -> bool {
        self.index_room(usage) >= self.usable_row_bytes.get() / 2
    }

    /// Whether `op` is to be made on the object with that `row`, rather than refused or taken for done.
    pub(super) fn is_due(
        &self,
        op: &Op,
        row: &Object,
        usage: Usage,
        tombstone_cutoff: impl FnOnce() -> Timestamp,
    ) -> Result<bool> {
        let absent = *row == Object::default();
        match op {
            Op::Destroy { until, .. } if absent && !self.has_room_for_bare_tombstone(usage) => {
                if *until < tombstone_cutoff() { Ok(false) } else { Err(Error::NoSpace) }
            }
            Op::Destroy { .. } => Ok(true),
            Op::Cut { size, generation, .. } => {
                let wanted = generation
                    .map_or(row.destroyed_until.is_some(), |generation| generation > row.generation);
                Ok(wanted && *size < row.end())
            }
            Op::Truncate { generation, .. }
                if *generation <= row.generation || row.destroyed_until.is_some() =>
            {
                Ok(false)
            }
            _ if row.destroyed_until.is_some() => Err(Error::Stale),
            _ if op.origin().is_some_and(|origin| origin.generation < row.generation) => {
                Err(Error::StaleCapability)
            }
            Op::Truncate { .. } | Op::Punch { .. } if absent && self.index_room(usage) == 0 => {
                Err(Error::NoSpace)
            }
            _ => Ok(true),
        }
    }

    /// From 1 while the target is empty, to 0 once it is nearly full.
    pub(super) fn slack(&self, usage: Usage) -> f64 {
        let free = usage.free_blocks.saturating_sub(self.reserved_blocks());
        let of_blocks = free as f64 / self.usable_blocks.get().max(1) as f64;
        let of_rows = self.index_room(usage) as f64 / self.usable_row_bytes.get().max(1) as f64;
        ((of_blocks.min(of_rows) - 0.125) / 0.875).clamp(0.0, 1.0)
    }

    /// Renews `session`'s grant, and returns it in bytes. What it has `buffered_bytes` under an
    /// earlier, larger grant stays covered.
    pub(super) fn grant(&self, session: SessionId, buffered_bytes: u64, usage: Usage, now: Instant) -> u64 {
        let tight = self.index_room(usage) < self.usable_row_bytes.get() / 16;
        let blocks = if tight { 0 } else { MAX_GRANT_BLOCKS.min(self.available_to(session, usage) / 16) };
        let mut grants = self.grants.borrow_mut();
        assert!(
            blocks == 0 || grants.of_others(session) + blocks <= usage.free_blocks,
            "granted more than is free"
        );
        let covered = grants.of(session).min(buffered_bytes.div_ceil(CHECKSUM_BLOCK as u64));
        grants.set(session, blocks.max(covered), now);
        blocks * CHECKSUM_BLOCK as u64
    }

    pub(super) fn revoke_grant(&self, session: SessionId, now: Instant) {
        self.grants.borrow_mut().set(session, 0, now);
    }

    pub(super) fn expire_grants(&self, now: Instant) {
        self.grants.borrow_mut().expire(now);
    }
}

/// Space set aside for data that clients hold in write-behind. It is not stored: after a restart
/// each client's next request renews its share.
#[derive(Default)]
struct Grants {
    grants: BTreeMap<SessionId, (u64, Instant)>,
    total_blocks: u64,
}

impl Grants {
    fn of(&self, session: SessionId) -> u64 {
        self.grants.get(&session).map_or(0, |(blocks, _)| *blocks)
    }

    fn of_others(&self, session: SessionId) -> u64 {
        self.total_blocks - self.of(session)
    }

    fn set(&mut self, session: SessionId, blocks: u64, now: Instant) {
        self.total_blocks = self.of_others(session) + blocks;
        self.grants.insert(session, (blocks, now + GRANT_LIFETIME));
    }

    fn expire(&mut self, now: Instant) {
        let expired = self.grants.extract_if(.., |_, (_, ends)| *ends <= now);
        self.total_blocks -= expired.map(|(_, (blocks, _))| blocks).sum::<u64>();
        debug_assert_eq!(
            self.total_blocks,
            self.grants.values().map(|(blocks, _)| blocks).sum::<u64>(),
            "the grants do not add up to their total"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADROOM: u64 = 512;
    const ROW_BYTES: u64 = 1600;
    const ONE: SessionId = SessionId(1);
    const OTHER: Taker = Taker::Client(SessionId(2));
    const EMPTY: Usage = Usage { free_blocks: HEADROOM + 1600, row_bytes: 0 };

    fn admission() -> Admission {
        Admission::new(EMPTY.free_blocks, ROW_BYTES)
    }

    fn most(admission: &Admission, taker: Taker, usage: Usage) -> Option<u64> {
        (0..=usage.free_blocks).rfind(|blocks| admission.fits(taker, *blocks, usage))
    }

    #[test]
    fn the_chain_may_go_where_clients_may_not() {
        let admission = admission();
        assert_eq!(most(&admission, OTHER, EMPTY), Some(1600));
        let full_index = Usage { row_bytes: ROW_BYTES, ..EMPTY };
        assert_eq!(most(&admission, OTHER, full_index), None);
        assert_eq!(most(&admission, Taker::Chain, full_index), Some(1600 + HEADROOM / 2));
    }

    #[test]
    fn a_grant_keeps_others_out_until_it_expires() {
        let admission = admission();
        let now = Instant::now();
        assert_eq!(admission.grant(ONE, 0, EMPTY, now), 100 * CHECKSUM_BLOCK as u64);
        admission.expire_grants(now + GRANT_LIFETIME / 2);
        assert_eq!(most(&admission, Taker::Client(ONE), EMPTY), Some(1600));
        assert_eq!(most(&admission, OTHER, EMPTY), Some(1500));
        admission.expire_grants(now + GRANT_LIFETIME);
        assert_eq!(most(&admission, OTHER, EMPTY), Some(1600));
    }

    #[test]
    fn buffered_data_stays_covered_when_a_grant_shrinks_but_cannot_raise_it() {
        let admission = admission();
        let now = Instant::now();
        admission.grant(ONE, 0, EMPTY, now);
        let tight = Usage { row_bytes: ROW_BYTES - 1, ..EMPTY };
        for buffered_bytes in [30 * CHECKSUM_BLOCK as u64, u64::MAX] {
            assert_eq!(admission.grant(ONE, buffered_bytes, tight, now), 0);
            assert_eq!(most(&admission, OTHER, EMPTY), Some(1570));
        }
    }

    #[test]
    fn a_full_index_takes_a_tombstone_only_if_that_frees_something() {
        let admission = admission();
        let full = Usage { row_bytes: ROW_BYTES, ..EMPTY };
        let until = Timestamp::default();
        let later = until.plus(GRANT_LIFETIME);
        let destroy = Op::Destroy { object: sheen_proto::Fid::ROOT, until };
        let absent = Object::default();
        let present = Object { generation: 1, ..Object::default() };
        assert_eq!(admission.is_due(&destroy, &absent, EMPTY, || until), Ok(true));
        assert_eq!(admission.is_due(&destroy, &present, full, || until), Ok(true));
        assert_eq!(admission.is_due(&destroy, &absent, full, || until), Err(Error::NoSpace));
        assert_eq!(admission.is_due(&destroy, &absent, full, || later), Ok(false));
    }

    #[test]
    fn clients_get_what_the_smallest_replica_holds() {
        let admission = admission();
        admission.limit_to([(HEADROOM + 1000, u64::MAX), (u64::MAX, 800)].into_iter());
        assert_eq!(admission.client_blocks(), 1000);
        assert_eq!(admission.index_room(EMPTY), 800);
        admission.limit_to(std::iter::empty());
        assert_eq!(admission.client_blocks(), 1600);
    }
}
