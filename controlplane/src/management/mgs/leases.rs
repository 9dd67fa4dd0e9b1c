//! Which replicas of OSTs may serve, and which have fallen silent. No I/O.
//!
//! A chain gets no lease while a replica that has left it may still hold one. None of this is
//! stored: a new leader takes every replica to have just been granted a lease.

use std::collections::BTreeMap;
use std::time::Duration;

use sheen_proto::map::Chain;
use sheen_proto::mgs::SILENCE;
use sheen_proto::{ReplicaIndex, Target};
use tokio::time::Instant;

/// A replica counts as there once it has been heard for this long, with no gap as long.
const STEADY: Duration = Duration::from_secs(1);
/// One whose server has stopped is dropped once another is heard this much later. When all stop together, all stay in sync.
const OUTLIVED: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct Holder {
    heard: Instant,
    heard_since: Option<Instant>,
    may_hold_until: Instant,
    /// When it said that its server is stopping.
    parted: Option<Instant>,
}

pub(super) struct Leases {
    holders: BTreeMap<(Target, ReplicaIndex), Holder>,
    unheard: Holder,
}

impl Leases {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            holders: BTreeMap::new(),
            unheard: Holder { heard: now, heard_since: None, may_hold_until: now + SILENCE, parted: None },
        }
    }

    fn of(&self, target: Target, replica: ReplicaIndex) -> Holder {
        self.holders.get(&(target, replica)).copied().unwrap_or(self.unheard)
    }

    pub(super) fn hear(&mut self, target: Target, replica: ReplicaIndex, now: Instant) {
        let holder = self.holders.entry((target, replica)).or_insert(self.unheard);
        holder.heard_since = holder.heard_since.filter(|_| now < holder.heard + STEADY).or(Some(now));
        holder.heard = now;
        holder.parted = None;
    }

    /// Whether this leader has just heard the replica.
    pub(super) fn is_there(&self, target: Target, replica: ReplicaIndex, now: Instant) -> bool {
        let Holder { heard, heard_since, .. } = self.of(target, replica);
        heard_since.is_some() && now < heard + STEADY
    }

    /// The replica has given up its lease, and will ask for no other.
    pub(super) fn part(&mut self, target: Target, replica: ReplicaIndex, now: Instant) {
        let holder = self.holders.entry((target, replica)).or_insert(self.unheard);
        holder.may_hold_until = now;
        holder.parted = Some(now);
    }

    /// Whether a replica that is out of `chain` may still be serving.
    pub(super) fn is_contested(&self, target: Target, chain: &Chain, now: Instant) -> bool {
        let mut out = chain.iter().filter(|(_, place)| !place.in_sync && place.volume.is_some());
        out.any(|(replica, _)| self.may_serve(target, replica, now))
    }

    pub(super) fn may_serve(&self, target: Target, replica: ReplicaIndex, now: Instant) -> bool {
        now < self.of(target, replica).may_hold_until
    }

    /// Whether the replica gets a lease on `version`. It has given up any on an older one.
    pub(super) fn renew(
        &mut self,
        target: Target,
        chain: &Chain,
        replica: ReplicaIndex,
        version: u64,
        now: Instant,
    ) -> bool {
        let in_sync = chain.get(replica).is_some_and(|place| place.in_sync);
        let granted = version == chain.version && in_sync && !self.is_contested(target, chain, now);
        if granted || (version == chain.version && !in_sync) {
            self.holders.entry((target, replica)).or_insert(self.unheard).may_hold_until =
                if granted { now + SILENCE } else { now };
        }
        granted
    }

    /// Whether the replica has been heard for a while, and still is.
    fn is_steady(&self, target: Target, replica: ReplicaIndex, now: Instant) -> bool {
        let Holder { heard, heard_since, .. } = self.of(target, replica);
        now < heard + STEADY && heard_since.is_some_and(|since| since + STEADY <= heard)
    }

    /// A replica to drop. If none is heard steadily, the fault may as well be this server's.
    pub(super) fn silent(&self, target: Target, chain: &Chain, now: Instant) -> Option<ReplicaIndex> {
        let steady = |replica| self.is_steady(target, replica, now);
        let outlives = |replica, parted: Instant| {
            let other = self.of(target, replica);
            other.parted.is_none() && other.heard_since.is_some() && other.heard >= parted + OUTLIVED
        };
        chain.in_sync().find(|replica| {
            let Holder { heard, parted, .. } = self.of(target, *replica);
            (now > heard + SILENCE && chain.in_sync().any(steady))
                || parted.is_some_and(|parted| chain.in_sync().any(|other| outlives(other, parted)))
        })
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::OstIndex;
    use sheen_proto::map::Replica;

    use super::*;

    #[test]
    fn a_chain_waits_for_the_lease_of_a_replica_that_has_left_it() {
        let ost = Target::Ost(OstIndex(0));
        let start = Instant::now();
        let chain = |version, second| {
            let replicas =
                [true, second].map(|in_sync| Replica { volume: Some(1), in_sync, ..Replica::default() });
            Chain { version, replicas: (0..).map(ReplicaIndex).zip(replicas).collect(), ..Chain::default() }
        };
        let renew = |leases: &mut Leases, chain: &Chain, replica, version, millis| {
            leases.renew(ost, chain, ReplicaIndex(replica), version, start + Duration::from_millis(millis))
        };
        let both = chain(1, true);
        let one = chain(2, false);
        let leases = &mut Leases::new(start);
        assert!(!renew(leases, &one, 0, 2, 100), "a new leader does not know what the last one granted");
        assert!(renew(leases, &both, 1, 1, 5000));
        assert!(!renew(leases, &one, 1, 1, 5100) && !renew(leases, &one, 0, 2, 7399));
        assert!(renew(leases, &one, 0, 2, 7400) && !renew(leases, &one, 0, 1, 7400));
        assert!(renew(leases, &both, 1, 1, 9000) && !renew(leases, &one, 1, 2, 9001));
        assert!(renew(leases, &one, 0, 2, 9002), "it has said that it knows");
    }
}
