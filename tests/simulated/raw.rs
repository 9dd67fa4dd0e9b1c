//! A client that sends requests as a test composes them.

use std::cell::Cell;
use std::sync::Arc;

use sheen_client::gateway::Credentials;
use sheen_client::{Fid, Result};
use sheen_cluster::keys::Keyring;
use sheen_cluster::{Cluster, Numbers};
use sheen_lnet::{Lane, Net, Networks};
use sheen_proto::capability::Access;
use sheen_proto::mds::{self, Change, Lease, OpenIntent, Opened, Polled, Query};
use sheen_proto::{Call, RequestId, SessionId};

use super::MDT;
use super::world::World;

pub(super) fn who(uid: u32) -> Credentials {
    Credentials { uid, gid: uid, groups: Vec::new() }
}

/// Sends whatever requests it likes, in a session with MDT 0.
pub(super) struct Raw {
    pub(super) cluster: Cluster,
    pub(super) session: SessionId,
    pub(super) numbers: Arc<Numbers>,
    incarnation: Cell<u64>,
}

impl Raw {
    pub(super) async fn new(world: &World, key: Keyring) -> Self {
        let net = Net::new(world.env.clone(), world.network.driver(&world.env, 98), key, Networks::Any);
        let cluster = Cluster::new(world.env.clone(), net, &world.mgs());
        let session = SessionId(world.env.random());
        let raw = Self { cluster, session, numbers: Numbers::new(session), incarnation: Cell::new(0) };
        raw.incarnation.set(raw.ask(mds::Connect { session, owner: None, inherits: false }).await.unwrap());
        raw
    }

    pub(super) fn attempt(&self, id: RequestId) -> mds::Attempt {
        mds::Attempt { id, incarnation: self.incarnation.get() }
    }

    pub(super) async fn ask<C: Call<Family = mds::Request>>(&self, request: C) -> Result<C::Reply> {
        self.cluster.call(MDT, Lane::Normal, &request).await
    }

    pub(super) async fn open(
        &self,
        credentials: Credentials,
        fid: Fid,
        intent: OpenIntent,
        check: u16,
    ) -> Result<Opened> {
        self.ask(mds::Open { id: self.numbers.take().id(), credentials, fid, intent, check })
            .await
            .map(|(opened, _)| opened)
    }

    pub(super) fn modify(&self, id: RequestId, changes: Vec<Change>) -> mds::Modify {
        mds::Modify { attempt: self.attempt(id), credentials: who(1), changes, aware: Vec::new() }
    }

    pub(super) async fn change(&self, id: RequestId, changes: Vec<Change>) -> Result<mds::Outcomes> {
        self.ask(self.modify(id, changes)).await.map(|(outcomes, _)| outcomes)
    }

    pub(super) async fn adopt(&self, fid: Fid) -> Result<u64> {
        self.ask(mds::Adopt { id: self.numbers.take().id(), fid }).await
    }

    pub(super) async fn query(&self, query: impl Call + Into<Query>) -> Result<()> {
        self.ask(mds::Request::query(self.session, who(1), query)).await.map(drop)
    }

    pub(super) async fn reclaim(&self, fids: &[Fid]) -> Result<()> {
        let session = self.session;
        let locks = Vec::new();
        let polled = self
            .ask(mds::Poll { session, incarnation: 0, after: 0, suspensions: 0, has_kernel: false })
            .await;
        let Ok(Polled::Restarted(incarnation)) = polled else { panic!("it has restarted") };
        self.incarnation.set(incarnation);
        let claim = |&fid| mds::HeldFile {
            fid,
            access: Access::Read,
            lease: Lease::None,
            paged: false,
            page_token: false,
        };
        let claims = fids.iter().map(claim).collect();
        self.ask(mds::Reclaim { session, incarnation, live: Vec::new(), claims, locks, last: true }).await
    }
}
