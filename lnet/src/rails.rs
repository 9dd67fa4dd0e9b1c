//! Which of a server's NIDs a call takes, and when one that failed is tried again. No I/O.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sheen_hw::topology::NumaNode;
use tokio::time::Instant;

use crate::{Error, Network, Nid};

/// A NIC on another NUMA node is used once the near ones have this many more calls in flight.
const FAR_HANDICAP: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A path that fails sooner than this after its return goes on from the pause that it had reached.
const STEADY_AFTER: Duration = Duration::from_secs(60);

/// How one process reaches one server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Route {
    /// One for each NID of the server.
    pub paths: Vec<PathReport>,
}

/// How one process has fared with one NID.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PathReport {
    /// The server's NID.
    pub nid: Nid,
    /// Whether it works.
    pub state: PathState,
    /// Requests that were answered.
    pub requests: u64,
    /// The bytes of their bulk buffers.
    pub bulk_bytes: u64,
    /// How often it has gone down.
    pub outages: u64,
}

/// Whether a NID works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathState {
    /// It has not been needed.
    #[default]
    Unused,
    /// It worked when last used.
    Up,
    /// It failed, for this reason.
    Down(String),
}

impl Route {
    /// The kind of network that calls take now, unless none is known to work.
    pub fn network(&self) -> Option<Network> {
        self.paths.iter().filter(|path| path.state == PathState::Up).map(|path| path.nid.network).min()
    }

    /// Whether calls take TCP although the server has an `o2ib` NID.
    pub fn is_fallback(&self) -> bool {
        self.network() == Some(Network::Tcp)
            && self.paths.iter().any(|path| path.nid.network == Network::O2ib)
    }
}

/// One path as the choice sees it.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) network: Network,
    pub(crate) down: bool,
    pub(crate) calls: usize,
    pub(crate) numa_node: Option<NumaNode>,
}

/// Prefers what is up, then RDMA, then the least busy. Equals take turns, as `turn` rises.
pub(crate) fn choose(candidates: &[Candidate], here: Option<NumaNode>, turn: usize) -> Option<usize> {
    let rank = |at: &usize| {
        let Candidate { network, down, calls, numa_node } = candidates[*at];
        let far = numa_node.zip(here).is_some_and(|(there, here)| there != here);
        (down, network, calls + if far { FAR_HANDICAP } else { 0 })
    };
    let best = (0..candidates.len()).map(|at| rank(&at)).min()?;
    let equals = || (0..candidates.len()).filter(|at| rank(at) == best);
    equals().nth(turn % equals().count())
}

/// One path's record.
#[derive(Default)]
pub(crate) struct Health {
    pub(crate) outage: Option<Outage>,
    pub(crate) outages: u64,
    up_since: Option<Instant>,
    pause: Duration,
}

pub(crate) struct Outage {
    pub(crate) cause: Error,
    /// Whether the log has told of it.
    pub(crate) logged: bool,
    next_probe: Instant,
}

impl Health {
    pub(crate) fn state(&self) -> PathState {
        match (&self.outage, self.up_since) {
            (Some(outage), _) => PathState::Down(outage.cause.to_string()),
            (None, Some(_)) => PathState::Up,
            (None, None) => PathState::Unused,
        }
    }

    /// Returns the outage that this ends.
    pub(crate) fn worked(&mut self, now: Instant) -> Option<Outage> {
        self.up_since.get_or_insert(now);
        self.outage.take()
    }

    pub(crate) fn failed(&mut self, cause: Error, now: Instant) {
        if self.up_since.take().is_some_and(|since| now - since > STEADY_AFTER) {
            self.pause = Duration::ZERO;
        }
        match &mut self.outage {
            Some(outage) => outage.cause = cause,
            None => {
                self.outage = Some(Outage { cause, logged: false, next_probe: now + self.pause });
                self.outages += 1;
            }
        }
    }

    /// Whether it is time to try a path that is down. The caller then does.
    pub(crate) fn probe(&mut self, now: Instant) -> bool {
        let Some(outage) = self.outage.as_mut().filter(|outage| outage.next_probe <= now) else {
            return false;
        };
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        outage.next_probe = now + self.pause;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_takes_the_near_rail_until_it_is_busy_and_tcp_last() {
        let rail = |network, down, calls, node| Candidate { network, down, calls, numa_node: Some(node) };
        let pick = |(near_down, near_calls), far_down, here| {
            let tcp = rail(Network::Tcp, false, 0, 0);
            let far = rail(Network::O2ib, far_down, 0, 1);
            [0, 1].map(|turn| {
                choose(&[tcp, far, rail(Network::O2ib, near_down, near_calls, 0)], here, turn).unwrap()
            })
        };
        assert_eq!(pick((false, 0), false, None), [1, 2]);
        assert_eq!(pick((false, FAR_HANDICAP - 1), false, Some(0)), [2, 2]);
        assert_eq!(pick((false, FAR_HANDICAP + 1), false, Some(0)), [1, 1]);
        assert_eq!(pick((true, 0), false, Some(0)), [1, 1]);
        assert_eq!(pick((false, 1000), true, Some(1)), [2, 2]);
        assert_eq!(pick((true, 0), true, Some(0)), [0, 0]);
    }
}
