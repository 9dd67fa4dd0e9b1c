//! What one process knows of where the targets are: the map, and who leads each Raft group.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sheen_lnet::{Nid, Nids, nid_texts};
use sheen_proto::map::{Chain, ClusterMap, REPLICA_INDEXES};
use sheen_proto::{ReplicaIndex, Target};

/// The setting `mgs`: the NIDs of the servers at which to look for the MGS. While the MGT is being formed, they are
/// its members in the order of their replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MgsList(Vec<Nids>);

impl MgsList {
    /// A list of 1 to 16 servers.
    pub fn new(members: Vec<Nids>) -> Result<Self, String> {
        if (1..=usize::from(REPLICA_INDEXES)).contains(&members.len()) {
            return Ok(Self(members));
        }
        Err(format!("it names {} servers, and must name 1 to {REPLICA_INDEXES}", members.len()))
    }

    /// The members.
    pub fn members(&self) -> &[Nids] {
        &self.0
    }
}

impl From<Nids> for MgsList {
    fn from(only: Nids) -> Self {
        Self(vec![only])
    }
}

impl Serialize for MgsList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Nids::to_string))
    }
}

impl<'de> Deserialize<'de> for MgsList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let members = nid_texts(deserializer)?.iter().map(|text| text.parse()).collect::<Result<_, _>>();
        Self::new(members.map_err(de::Error::custom)?).map_err(de::Error::custom)
    }
}

/// An *endpoint* is where a target's head or leader may be found: a replica or, for the MGT, a server of the setting `mgs`
/// that is not known to be one. Those have the indexes from this on.
const FIRST_SEED: u8 = 128;

#[derive(Clone)]
pub(crate) struct View {
    pub(crate) map: Arc<ClusterMap>,
    /// The servers of the setting `mgs`.
    seeds: Vec<Vec<Nid>>,
    /// The MGT's newest chain. It may be hearsay, so it serves only to find the members.
    pub(crate) mgt: Chain,
    mgs_endpoints: BTreeMap<ReplicaIndex, Vec<Nid>>,
    /// The highest term heard of for each group, and its leader's endpoint.
    pub(crate) leaders: BTreeMap<Target, (u64, ReplicaIndex)>,
}

fn parse(nids: &[String]) -> Vec<Nid> {
    nids.iter().filter_map(|nid| nid.parse().ok()).collect()
}

fn is_among(nid: &Nid, nids: &[Nid]) -> bool {
    nids.iter().any(|other| other.is_same_place(nid))
}

/// The NIDs of both, if they are one server's.
fn unite(seed: &[Nid], member: &[Nid]) -> Option<Vec<Nid>> {
    let more = member.iter().filter(|nid| !is_among(nid, seed));
    (more.clone().count() < member.len()).then(|| seed.iter().chain(more).copied().collect())
}

impl View {
    pub(crate) fn new(mgs: &MgsList) -> Self {
        let seeds = mgs.0.iter().map(|nids| nids.to_vec()).collect();
        let mut view = Self {
            map: Default::default(),
            seeds,
            mgt: Default::default(),
            mgs_endpoints: Default::default(),
            leaders: Default::default(),
        };
        view.set_mgt(Chain::default());
        view
    }

    /// Returns whether `map` is news.
    pub(crate) fn take_map(&mut self, map: ClusterMap) -> bool {
        if map.version <= self.map.version {
            return false;
        }
        if let Some(mgt) = map.targets.get(&Target::Mgt).filter(|mgt| mgt.version >= self.mgt.version) {
            self.set_mgt(mgt.clone());
        }
        self.map = Arc::new(map);
        true
    }

    pub(crate) fn set_mgt(&mut self, mgt: Chain) {
        let members = mgt.iter().map(|(index, place)| (index, parse(&place.nids)));
        self.mgs_endpoints =
            members.filter(|(index, nids)| index.0 < FIRST_SEED && !nids.is_empty()).collect();
        for (endpoint, seed) in (FIRST_SEED..).zip(&self.seeds) {
            match self.mgs_endpoints.values_mut().find_map(|nids| Some((unite(seed, nids)?, nids))) {
                Some((all, nids)) => *nids = all,
                None => drop(self.mgs_endpoints.insert(ReplicaIndex(endpoint), seed.clone())),
            }
        }
        self.mgt = mgt;
    }

    pub(crate) fn replicas(&self, target: Target) -> Vec<ReplicaIndex> {
        match self.map.targets.get(&target) {
            Some(chain) => chain.replicas.keys().copied().collect(),
            None if target == Target::Mgt => (0..).map(ReplicaIndex).take(self.seeds.len()).collect(),
            None => Vec::new(),
        }
    }

    pub(crate) fn endpoints(&self, target: Target) -> Vec<ReplicaIndex> {
        if target == Target::Mgt {
            self.mgs_endpoints.keys().copied().collect()
        } else {
            self.replicas(target)
        }
    }

    pub(crate) fn has_several_endpoints(&self, target: Target) -> bool {
        match target {
            Target::Mgt => self.mgs_endpoints.len() > 1,
            _ => self.map.targets.get(&target).is_some_and(|chain| chain.replicas.len() > 1),
        }
    }

    /// The endpoints that the setting `mgs` has, and no member is known to.
    pub(crate) fn seed_endpoints(&self, member: ReplicaIndex) -> Vec<ReplicaIndex> {
        let seeds = self.mgs_endpoints.range(ReplicaIndex(FIRST_SEED)..);
        let known = self.nids(Target::Mgt, member);
        seeds.filter(|(_, nids)| **nids != known).map(|(endpoint, _)| *endpoint).collect()
    }

    /// Those of a replica, or of any other endpoint.
    pub(crate) fn nids(&self, target: Target, replica: ReplicaIndex) -> Vec<Nid> {
        if target != Target::Mgt {
            let place = self.map.targets.get(&target).and_then(|chain| chain.get(replica));
            return place.map(|place| parse(&place.nids)).unwrap_or_default();
        }
        let is_unregistered =
            self.mgt.get(replica).map_or(self.mgt.version == 0, |place| place.volume.is_none());
        let seed = || {
            let seed = replica.0.checked_sub(FIRST_SEED).or(is_unregistered.then_some(replica.0))?;
            let seed = self.seeds.get(usize::from(seed))?;
            self.mgs_endpoints.values().find_map(|nids| unite(seed, nids))
        };
        self.mgs_endpoints.get(&replica).cloned().or_else(seed).unwrap_or_default()
    }

    /// The head of a chain, or the leader of a group.
    pub(crate) fn front(&self, target: Target) -> Option<ReplicaIndex> {
        match target {
            Target::Ost(_) => self.map.targets.get(&target)?.in_sync().next(),
            Target::Mgt | Target::Mdt(_) => self.leaders.get(&target).map(|(_, leader)| *leader),
        }
    }

    /// Whether a request to `replica` has lost its point.
    pub(crate) fn has_left(&self, target: Target, replica: ReplicaIndex) -> bool {
        match target {
            Target::Ost(_) => self
                .map
                .targets
                .get(&target)
                .and_then(|chain| chain.get(replica))
                .is_none_or(|place| !place.in_sync),
            Target::Mgt | Target::Mdt(_) => self.front(target).is_some_and(|leader| leader != replica),
        }
    }
}
