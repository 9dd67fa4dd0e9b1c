//! Sending a request to a target, wherever it is.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_hw::Env;
use sheen_lnet::{Bulk, Failure, Lane, Net, Nid, Nids, Route};
use sheen_proto::map::ClusterMap;
use sheen_proto::status::{Health, Probe};
use sheen_proto::{Envelope, Error, Result, Target, decode, encode, mgs};
use tokio::time::{Instant, sleep, timeout};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An absent target is logged once a request has waited this long for it.
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);
/// How long a request waits for the MGS before it goes on with the map that it has.
const REFRESH_PATIENCE: Duration = Duration::from_secs(1);
/// How long a health check waits, for each NID.
const PROBE_PATIENCE: Duration = Duration::from_secs(3);

/// Why one attempt did not reach a target.
#[derive(Clone, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unreachable {
    #[error("{0} at {1}")]
    Network(Target, Failure),
    #[error("{0} is not ready")]
    NotReady(Target),
    #[error("{0} has not registered with the MGS")]
    Unknown(Target),
}

impl Unreachable {
    /// Whether waiting may help. It will not if the peer has another key or speaks another protocol.
    pub fn may_pass(&self) -> bool {
        use sheen_lnet::Error::{Protocol, Version, WrongKey};
        let lasting = |cause: &_| matches!(cause, WrongKey | Version { .. } | Protocol(_));
        !matches!(self, Self::Network(_, failure) if failure.causes().any(lasting))
    }
}

/// One process's way to every target.
pub struct Cluster {
    env: Env,
    net: Net,
    /// As configured, and then with those that the MGS has told of.
    mgs: Nids,
    discovered: OnceLock<Vec<Nid>>,
    map: Mutex<Arc<ClusterMap>>,
    /// Held while the map is fetched; it holds when the last fetch began.
    refreshing: tokio::sync::Mutex<Option<Instant>>,
    complained: Mutex<Option<Instant>>,
}

impl Cluster {
    /// Starts with an empty map, and contacts nobody yet.
    pub fn new(env: Env, net: Net, mgs: Nids) -> Self {
        let refreshing = tokio::sync::Mutex::default();
        Self {
            env,
            net,
            mgs,
            discovered: OnceLock::new(),
            map: Mutex::default(),
            refreshing,
            complained: Mutex::default(),
        }
    }

    /// The newest map seen.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.map.lock().clone()
    }

    /// Asks the MGS for its map, once.
    pub async fn fetch_map(&self) -> Result<Result<Arc<ClusterMap>>, Unreachable> {
        let request = mgs::Request::Map { known_version: self.map().version };
        let newer: Result<Option<ClusterMap>> =
            self.attempt(Target::Mgt, Lane::Urgent, &request, &mut None).await?;
        if newer.is_ok()
            && self.discovered.get().is_none()
            && let Ok(told) = self.net.discover(&self.mgs).await
        {
            let more = told.iter().filter(|nid| !self.mgs.iter().any(|known| known.is_same_place(nid)));
            let _ = self.discovered.set(self.mgs.iter().chain(more).copied().collect());
        }
        Ok(newer.map(|newer| {
            let mut map = self.map.lock();
            if let Some(newer) = newer.filter(|newer| newer.version > map.version) {
                *map = Arc::new(newer);
            }
            map.clone()
        }))
    }

    /// Brings the map up to date if the MGS answers soon. Callers that arrive together share one fetch.
    pub async fn refresh(&self) -> Arc<ClusterMap> {
        let asked = Instant::now();
        let fetch = async {
            let mut began = self.refreshing.lock().await;
            if began.is_none_or(|began| began <= asked) {
                *began = Some(Instant::now());
                let _ = self.fetch_map().await;
            }
        };
        let _ = timeout(REFRESH_PATIENCE, fetch).await;
        self.map()
    }

    /// How calls to `target` have fared on each of its NIDs.
    pub fn route(&self, target: Target) -> Route {
        self.net.route(&self.nids(target))
    }

    /// Where `target` is served, as far as is known.
    pub fn nids(&self, target: Target) -> Vec<Nid> {
        if target == Target::Mgt {
            return self.discovered.get().map_or(&*self.mgs, Vec::as_slice).to_vec();
        }
        let map = self.map();
        let head = map.targets.get(&target).and_then(|chain| chain.replicas.first());
        head.iter().flat_map(|head| &head.nids).filter_map(|nid| nid.parse().ok()).collect()
    }

    /// Tries each address of `target` once. The inner result is the target's own answer.
    async fn attempt<R: DeserializeOwned>(
        &self,
        target: Target,
        lane: Lane,
        request: &impl Serialize,
        bulk: &mut Option<Bulk>,
    ) -> Result<Result<R>, Unreachable> {
        let body = encode(&Envelope { epoch: self.map().epoch, target, request });
        let nids =
            Some(self.nids(target)).filter(|nids| !nids.is_empty()).ok_or(Unreachable::Unknown(target))?;
        match self.net.call(&nids, lane, &body, bulk).await {
            Ok(reply) => match decode::<Result<R>>(&reply).flatten() {
                Err(Error::NotReady) => Err(Unreachable::NotReady(target)),
                answer => Ok(answer),
            },
            Err(failure) => match failure.causes().next() {
                Some(sheen_lnet::Error::TooLarge) => Ok(Err(Error::invalid("the request is too large"))),
                Some(sheen_lnet::Error::TcpForbidden) => Ok(Err(Error::Io(format!("{target} at {failure}")))),
                _ => Err(Unreachable::Network(target, failure.clone())),
            },
        }
    }

    /// Sends `request` until `target` answers, however long that takes. It may so be executed
    /// more than once. Drop the future to give up.
    pub async fn call<R: DeserializeOwned>(
        &self,
        target: Target,
        lane: Lane,
        request: &impl Serialize,
    ) -> Result<R> {
        self.call_with(target, lane, request, &mut None).await
    }

    /// As [`Cluster::call`], with a buffer that the target may transfer to or from.
    pub async fn call_with<R: DeserializeOwned>(
        &self,
        target: Target,
        lane: Lane,
        request: &impl Serialize,
        bulk: &mut Option<Bulk>,
    ) -> Result<R> {
        let (mut pause, mut failing_since) = (FIRST_PAUSE, None);
        loop {
            let failure = match self.attempt(target, lane, request, bulk).await {
                Ok(answer) => return answer,
                Err(failure) => failure,
            };
            if failing_since.get_or_insert_with(Instant::now).elapsed() > COMPLAIN_AFTER {
                self.complain(&failure);
            }
            sleep(pause.mul_f32(0.5 + self.env.random::<f32>())).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            if target != Target::Mgt {
                Box::pin(self.refresh()).await;
            }
        }
    }

    fn complain(&self, failure: &Unreachable) {
        let mut complained = self.complained.lock();
        if complained.is_none_or(|when| when.elapsed() > 10 * COMPLAIN_AFTER) {
            *complained = Some(Instant::now());
            tracing::warn!("still trying: {failure}");
        }
    }

    /// Asks `target` how it is, once, without waiting long.
    pub async fn health(&self, target: Target) -> Result<Health> {
        let patience = PROBE_PATIENCE * self.nids(target).len().clamp(1, 3).try_into().expect("at most 3");
        match timeout(patience, self.attempt(target, Lane::Urgent, &Probe::Health, &mut None)).await {
            Ok(answer) => answer.unwrap_or_else(|failure| Err(Error::Io(failure.to_string()))),
            Err(_) => Err(Error::Io(format!("{target} did not answer in time"))),
        }
    }
}
