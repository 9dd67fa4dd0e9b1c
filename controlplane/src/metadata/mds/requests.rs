//! Where every request arrives. It is authorised, held until it may be served, and handed to the code for its subject.
//!
//! A new request needs an arm in each `match` of [`Service::carry_out`] that concerns it.

use std::rc::Rc;

use sheen_cluster::unpack;
use sheen_lnet::Caller;
use sheen_proto::activity::Label;
use sheen_proto::key::Power;
use sheen_proto::mds::*;
use sheen_proto::small::Contents;
use sheen_proto::status::Health;
use sheen_proto::view::CacheGrants;
use sheen_proto::{Call, Error, Result, SessionId, decode};
use sheen_volume::Key;
use tokio::time::timeout;

use super::files::open::{Report, Right};
use super::namespace::changes::{Asked, only};
use super::service::Service;
use super::sessions::access::Paths;
use super::transactions::coordinator::LOCK_PATIENCE;
use super::transactions::peers::Peer;
use crate::metadata::mdt::tables::{DECISIONS, SPARES, Tables};
use crate::metadata::mdt::{self, Command};
use crate::raft::{self, Rows};

/// What a file with a short name takes in the index, for estimating how many more fit.
const BYTES_PER_INODE: u64 = 320;

impl raft::Service for Service {
    const APPLY: raft::Apply = mdt::apply;

    async fn answer(self: Rc<Self>, request: sheen_lnet::Request) {
        let Some((request, envelope)) = unpack(request, Request::needs) else { return };
        let counter = if let Request::Poll(_) = envelope.request {
            &self.counters.polls
        } else {
            &self.counters.requests
        };
        let request_span = self.node.request_span(&envelope, Request::op(&envelope.request));
        let session = envelope.request.session();
        let answer = self.carry_out(envelope.request, request.caller(), envelope.sender.client).await;
        // A suspension in the middle of a request may have caused its failure.
        let answer = answer.map_err(|error| match session.map(|session| self.sessions.check(session)) {
            Some(Err(Error::Suspended)) if error != Error::NotReady => Error::Suspended,
            _ => error,
        });
        request_span.end(&request, &answer);
        let reply = self.group.reply(answer);
        counter.update(|count| count + 1);
        self.counters.received_bytes.update(|count| count + request.body().len() as u64);
        self.counters.sent_bytes.update(|count| count + reply.len() as u64);
        self.node.answer(request, reply);
    }

    fn describe(rows: &Rows, leader: Option<&Self>, health: &mut Health) -> Result<()> {
        health.inodes = Tables(rows).counters()?.map_or(0, |counters| counters.inodes);
        health.free_inodes = health.available_bytes / BYTES_PER_INODE;
        health.counters.insert("snapshot_bytes".into(), Tables(rows).clock()?.bytes);
        for (name, table) in [("decisions", DECISIONS), ("spares", SPARES)] {
            health.counters.insert(
                name.into(),
                rows.scan::<()>(Key::new(table).and_extensions(), usize::MAX)?.len() as u64,
            );
        }
        leader.into_iter().for_each(|leader| leader.count(health));
        Ok(())
    }
}

impl Service {
    /// Holds a request until the rows and the leases are complete.
    async fn admit(&self, session: SessionId) -> Result<()> {
        self.after_grace().await;
        self.group.confirm().await?;
        self.sessions.check(session)
    }

    async fn carry_out(
        self: &Rc<Self>,
        mut request: Request,
        caller: &Rc<Caller>,
        process: Label,
    ) -> Result<Vec<u8>> {
        self.authorise(&mut request, caller)?;
        match &request {
            Request::Query { session, .. }
            | Request::HeldLocks(HeldLocks { session, .. })
            | Request::TestLock(TestLock { session, .. })
            | Request::Page(Page { session, .. })
            | Request::Delegate(Delegate { session, .. })
            | Request::Resumed(Resumed { session, .. })
            | Request::Publish(Publish { session, .. }) => self.admit(*session).await?,
            Request::Modify(Modify { attempt, .. })
            | Request::Store(Store { attempt, .. })
            | Request::Spill(Spill { attempt, .. })
            | Request::Create(Create { attempt, .. }) => self.admit(attempt.id.session).await?,
            Request::Open(Open { id, .. })
            | Request::OpenAt(OpenAt { id, .. })
            | Request::Reopen(Reopen { id, .. })
            | Request::Close(Close { id, .. })
            | Request::SetLock(SetLock { id, .. }) => self.admit(id.session).await?,
            Request::Poll(_) => {}
            _ => self.group.confirm().await?,
        }
        if !self.delegations.borrow().is_empty() {
            Box::pin(self.recall_inodes(request.session(), &request.inodes())).await;
        }
        let paths = match &caller.claim.power {
            Power::User(user) => Box::pin(self.check_paths(&request, user)).await?,
            _ => Paths::Allowed,
        };
        match request {
            Request::Connect(connect) => self.connect(connect, caller).await.map(Connect::ok),
            Request::HeldLocks(HeldLocks { session, after }) => {
                Ok(HeldLocks::ok(self.locks.held(session, after)))
            }
            Request::Disconnect(Disconnect { session }) => self.evict(session).await.map(Disconnect::ok),
            Request::Poll(poll) => {
                // It counts first, so that a time without a majority is not held against the client.
                let polled = self.poll(poll, process).await;
                self.group.confirm().await.and(polled).map(Poll::ok)
            }
            Request::Acknowledge(Acknowledge { session, notices }) => {
                self.sessions.acknowledge(session, notices).map(Acknowledge::ok)
            }
            Request::Reclaim(mut reclaim) => {
                Box::pin(self.check_claims(reclaim.session, &mut reclaim.claims, &reclaim.locks)).await?;
                self.reclaim(&reclaim).map(Reclaim::ok)
            }
            Request::Reopen(reopen) => Box::pin(self.reopen(&reopen)).await.map(Reopen::ok),
            Request::Resumed(Resumed { session, suspensions }) => {
                Box::pin(self.resumed(session, suspensions)).await.map(Resumed::ok)
            }
            Request::Fetch(Fetch { session, fid, setbacks }) => {
                Box::pin(self.fetch(session, fid, setbacks)).await.map(Fetch::ok)
            }
            Request::Adopt(Adopt { id, fid }) => self.adopt(id, fid).map(Adopt::ok),
            Request::Store(store) => Box::pin(self.store(store)).await.map(Store::ok),
            Request::Spill(Spill { attempt, fid }) => Box::pin(self.spill(attempt, fid)).await.map(Spill::ok),
            Request::Query { session, credentials, query } => {
                Box::pin(self.query(session, &credentials, query)).await
            }
            Request::Modify(modify) => Box::pin(self.answer_modify(modify, paths)).await.map(Modify::ok),
            Request::OpenAt(OpenAt { id, credentials, at, intent, check }) => {
                let mut grantor = self.grantor(id.session);
                let reached =
                    Box::pin(self.open_at(&mut grantor, id, &credentials, &at, intent, check)).await?;
                Ok(OpenAt::ok((reached, grantor.cache_grants)))
            }
            Request::Open(Open { id, credentials, fid, intent, check }) => {
                let opened =
                    Box::pin(self.open(id, fid, intent, Right::Permission(&credentials, check))).await?;
                let mut grantor = self.grantor(id.session);
                self.tables().inode(fid).iter().for_each(|inode| _ = grantor.inode(inode));
                Ok(Open::ok((opened, grantor.cache_grants)))
            }
            Request::Create(create) => Box::pin(self.answer_create(create, paths)).await.map(Create::ok),
            Request::SetLock(lock) => Box::pin(self.set_lock(lock)).await.map(SetLock::ok),
            Request::StopWaiting(StopWaiting { session, owner }) => {
                self.locks.end_wait(session, owner);
                Ok(StopWaiting::ok(()))
            }
            Request::TestLock(TestLock { session, fid, lock }) => {
                Box::pin(self.conflict(session, fid, lock)).await.map(TestLock::ok)
            }
            Request::NextObject(_) => {
                Ok(NextObject::ok(self.tables().counters()?.ok_or(Error::NotReady)?.next_object))
            }
            Request::Lfsck(Lfsck { order }) => Box::pin(self.check(order)).await.map(Lfsck::ok),
            Request::Sessions(Sessions { after }) => Ok(Sessions::ok(self.report_sessions(after))),
            Request::Evict(Evict { session }) => {
                self.expel(session, "as an administrator has asked");
                self.until_gone(session).await;
                Ok(Evict::ok(()))
            }
            Request::Peer(peer) => Box::pin(self.answer_peer(decode(&peer)?)).await,
            Request::Retained(_) => self.retained().map(Retained::ok),
            Request::Seal(_) => Box::pin(self.seal()).await.map(Seal::ok),
            Request::ShowSnapshot(ShowSnapshot { name, snapshot }) => {
                Box::pin(self.show(name, snapshot)).await.map(ShowSnapshot::ok)
            }
            Request::HideSnapshot(HideSnapshot { snapshot }) => {
                Box::pin(self.hide(snapshot)).await.map(HideSnapshot::ok)
            }
            Request::Page(Page { session, fid, token }) => {
                Box::pin(self.page(session, fid, token)).await.map(Page::ok)
            }
            Request::Publish(Publish { session, fid, audience }) => {
                Box::pin(self.publish(session, fid, audience)).await.map(Publish::ok)
            }
            Request::Close(Close { id, fid, keep, written, stripes, map, published }) => {
                Box::pin(self.close(id, fid, keep, Report { written, made: stripes, map, published }))
                    .await
                    .map(Close::ok)
            }
            Request::Delegate(delegate) => {
                let mut grantor = self.grantor(delegate.session);
                let granted = Box::pin(self.delegate(&mut grantor, &delegate)).await?;
                Ok(Delegate::ok((granted, grantor.cache_grants)))
            }
            Request::Log(log) => Box::pin(self.commit_log(log)).await.map(Log::ok),
            Request::Quiesce(_) => Box::pin(self.quiesce()).await.map(Quiesce::ok),
            Request::LendNames(lend) => self.note_lent(lend).map(LendNames::ok),
            Request::Diff(Diff { range }) => self.diff(range).map(Diff::ok),
            Request::OwnedObjects(OwnedObjects { ost, after }) => {
                self.owned_objects(ost, after).map(OwnedObjects::ok)
            }
            Request::Missed(Missed { ost, after }) => self.tables().missed(ost, after, BATCH).map(Missed::ok),
        }
    }

    async fn answer_modify(self: &Rc<Self>, modify: Modify, paths: Paths) -> Result<(Outcomes, CacheGrants)> {
        let Modify { attempt, credentials, changes, aware } = modify;
        let asked = Asked { attempt, who: &credentials, aware: &aware, will_write: false };
        let outcomes = self.change(asked, &changes).await?;
        let mut grantor = self.grantor(attempt.id.session);
        if paths == Paths::Allowed {
            self.tell_changed(&mut grantor, &changes, &outcomes);
        }
        Ok((outcomes, grantor.cache_grants))
    }

    async fn answer_create(self: &Rc<Self>, create: Create, paths: Paths) -> Result<(Opened, CacheGrants)> {
        let Create { attempt, credentials, parent, name, mode, umask, stripe, intent, atime_nanos } = create;
        let id = attempt.id;
        let asked =
            Asked { attempt, who: &credentials, aware: &[parent], will_write: intent != OpenIntent::Read };
        let make = [match name {
            Some(name) => Change::Make {
                at: Name { parent, name },
                mode,
                umask,
                node: Node::File(stripe),
                contents: Contents::default(),
                atime_nanos,
                like: None,
            },
            None => Change::MakeUnnamed { parent, mode, umask, stripe },
        }];
        let outcomes = self.change(asked, &make).await?;
        let opened = self.open(id, only(outcomes.clone())?.fid, intent, Right::Creator).await?;
        let mut grantor = self.grantor(id.session);
        if paths == Paths::Allowed {
            self.tell_changed(&mut grantor, &make, &outcomes);
        }
        Ok((opened, grantor.cache_grants))
    }

    async fn answer_peer(self: &Rc<Self>, peer: Peer) -> Result<Vec<u8>> {
        use super::transactions::peers::*;
        match peer {
            Peer::Read(Read { item }) => {
                self.recall_inodes(None, item.inode().as_slice()).await;
                item.read(self.tables(), &self.fids).map(Read::ok)
            }
            Peer::Prepare(prepare) => self.prepare(prepare).await.map(Prepare::ok),
            Peer::Sure(Sure { items }) => {
                let sure = timeout(LOCK_PATIENCE, self.until_sure(|item| items.contains(item))).await;
                Ok(Sure::ok(sure.is_ok()))
            }
            Peer::Resolve(Resolve { serial, commit }) => self.resolve(serial, commit).await.map(Resolve::ok),
            Peer::Verdict(Verdict { transaction, intent }) => {
                self.verdict(transaction, intent).map(Verdict::ok)
            }
            Peer::Above(Above { who, step }) => self.above(&who, step).await.map(Above::ok),
            Peer::RootDefault(_) => self.versioned_root_default().map(RootDefault::ok),
            Peer::SetRootDefault(SetRootDefault { version, spec }) => {
                self.propose(Command::RootDefault(version, spec)).await?;
                self.recall_delegations().await;
                Ok(SetRootDefault::ok(()))
            }
        }
    }
}
