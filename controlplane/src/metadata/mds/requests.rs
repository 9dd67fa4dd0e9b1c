//! Where every request arrives. It is authorised, held until it may be served, and handed to the code for its subject.
//!
//! A new request needs an arm in each `match` of [`Service::carry_out`] that concerns it.

use std::rc::Rc;

use sheen_cluster::unpack;
use sheen_lnet::Caller;
use sheen_proto::activity::Label;
use sheen_proto::key::Power;
use sheen_proto::mds::{BATCH, Change, Name, Node, OpenIntent, Request};
use sheen_proto::small::Contents;
use sheen_proto::status::Health;
use sheen_proto::{Error, Result, SessionId, decode};
use sheen_volume::Key;
use tokio::time::{Instant, timeout};

use super::files::open::{Report, Right};
use super::namespace::changes::{Asked, only};
use super::service::Service;
use super::sessions::access::Paths;
use super::sessions::resume::Reopening;
use super::state::sessions::Poll;
use super::transactions::coordinator::LOCK_PATIENCE;
use super::transactions::peers::Peer;
use crate::metadata::mdt::tables::{DECISIONS, SPARES, Tables};
use crate::metadata::mdt::{self, Command};
use crate::ok;
use crate::raft::{self, Rows};

/// What a file with a short name takes in the index, for estimating how many more fit.
const BYTES_PER_INODE: u64 = 320;

impl raft::Service for Service {
    const APPLY: raft::Apply = mdt::apply;

    async fn answer(self: Rc<Self>, request: sheen_lnet::Request) {
        let Some((request, envelope)) = unpack(request, Request::needs) else { return };
        let counter = if let Request::Poll { .. } = envelope.request {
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
            | Request::HeldLocks { session, .. }
            | Request::TestLock { session, .. }
            | Request::Page { session, .. }
            | Request::Resumed { session, .. }
            | Request::Publish { session, .. } => self.admit(*session).await?,
            Request::Change { id, .. }
            | Request::Open { id, .. }
            | Request::OpenAt { id, .. }
            | Request::Reopen { id, .. }
            | Request::Store { id, .. }
            | Request::Spill { id, .. }
            | Request::Create { id, .. }
            | Request::Close { id, .. }
            | Request::Lock { id, .. } => self.admit(id.session).await?,
            Request::Poll { .. } => {}
            _ => self.group.confirm().await?,
        }
        let paths = match &caller.claim.power {
            Power::User(user) => Box::pin(self.check_paths(&request, user)).await?,
            _ => Paths::Allowed,
        };
        match request {
            Request::Connect { session, owner, inherits } => {
                self.connect(session, caller, owner, inherits).await.map(ok)
            }
            Request::HeldLocks { session, after } => Ok(ok(self.locks.held(session, after))),
            Request::Disconnect { session } => self.evict(session).await.map(ok),
            Request::Poll { session, incarnation, after, suspensions, has_kernel } => {
                // It counts first, so that a time without a majority is not held against the client.
                let polled =
                    self.poll(session, Poll { process, incarnation, after, suspensions, has_kernel }).await;
                self.group.confirm().await.and(polled).map(ok)
            }
            Request::Acknowledge { session, id, written } => {
                self.sessions.acknowledge(session, id, written).map(ok)
            }
            Request::Reclaim { session, incarnation, floor, mut claims, locks, last } => {
                Box::pin(self.check_claims(session, &mut claims, &locks)).await?;
                self.reclaim(session, incarnation, floor, &claims, &locks, last).map(ok)
            }
            Request::Reopen { id, suspensions, claim, locks, unfinished } => {
                Box::pin(self.reopen(Reopening { id, suspensions, claim, locks: &locks, unfinished }))
                    .await
                    .map(ok)
            }
            Request::Resumed { session, suspensions } => {
                Box::pin(self.resumed(session, suspensions)).await.map(ok)
            }
            Request::Fetch { session, fid } => self.storage(session, fid).map(ok),
            Request::Adopt { id, fid } => self.adopt(id, fid).map(ok),
            Request::Store { id, fid, contents, stamp } => {
                Box::pin(self.store(id, fid, contents, stamp)).await.map(ok)
            }
            Request::Spill { id, fid } => Box::pin(self.spill(id, fid)).await.map(ok),
            Request::Query { session, credentials, query } => {
                Box::pin(self.query(session, &credentials, query)).await
            }
            Request::Change { id, credentials, changes, aware } => {
                let asked = Asked { id, who: &credentials, aware: &aware, will_write: false };
                let outcomes = Box::pin(self.change(asked, &changes)).await?;
                let mut grantor = self.grantor(id.session);
                if paths == Paths::Allowed {
                    self.tell_changed(&mut grantor, &changes, &outcomes);
                }
                Ok(ok((outcomes, grantor.cache_grants)))
            }
            Request::OpenAt { id, credentials, at, intent, check } => {
                let mut grantor = self.grantor(id.session);
                Ok(ok((
                    Box::pin(self.open_at(&mut grantor, id, &credentials, &at, intent, check)).await?,
                    grantor.cache_grants,
                )))
            }
            Request::Open { id, credentials, fid, intent, check } => {
                let opened =
                    Box::pin(self.open(id, fid, intent, Right::Permission(&credentials, check))).await?;
                let mut grantor = self.grantor(id.session);
                self.tables().inode(fid).iter().for_each(|inode| _ = grantor.inode(inode));
                Ok(ok((opened, grantor.cache_grants)))
            }
            Request::Create { id, credentials, parent, name, mode, umask, stripe, intent, atime_nanos } => {
                let asked =
                    Asked { id, who: &credentials, aware: &[parent], will_write: intent != OpenIntent::Read };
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
                let outcomes = Box::pin(self.change(asked, &make)).await?;
                let opened =
                    Box::pin(self.open(id, only(outcomes.clone())?.fid, intent, Right::Creator)).await?;
                let mut grantor = self.grantor(id.session);
                if paths == Paths::Allowed {
                    self.tell_changed(&mut grantor, &make, &outcomes);
                }
                Ok(ok((opened, grantor.cache_grants)))
            }
            Request::Lock { id, fid, lock, waits } => {
                Box::pin(self.set_lock(id, fid, lock, waits)).await.map(ok)
            }
            Request::StopWaiting { session, owner } => {
                self.locks.end_wait(session, owner);
                Ok(ok(()))
            }
            Request::TestLock { session, fid, lock } => {
                Box::pin(self.conflict(session, fid, lock)).await.map(ok)
            }
            Request::NextObject => Ok(ok(self.tables().counters()?.ok_or(Error::NotReady)?.next_object)),
            Request::Lfsck(order) => Box::pin(self.check(order)).await.map(ok),
            Request::Sessions { after } => Ok(ok(self.report_sessions(after))),
            Request::Evict(session) => self.expel(session, "as an administrator has asked").await.map(ok),
            Request::Peer(peer) => Box::pin(self.answer_peer(decode(&peer)?)).await,
            Request::Retained => self.retained().map(ok),
            Request::Seal => Box::pin(self.seal()).await.map(ok),
            Request::ShowSnapshot { name, snapshot } => Box::pin(self.show(name, snapshot)).await.map(ok),
            Request::HideSnapshot(snapshot) => Box::pin(self.hide(snapshot)).await.map(ok),
            Request::Page { session, fid, token } => Box::pin(self.page(session, fid, token)).await.map(ok),
            Request::Publish { session, fid, audience } => {
                Box::pin(self.publish(session, fid, audience)).await.map(ok)
            }
            Request::Close { id, fid, keep, written, stripes, map } => {
                Box::pin(self.close(id, fid, keep, Report { written, made: stripes, map })).await.map(ok)
            }
            Request::Diff(request) => self.diff(request).map(ok),
            Request::OwnedObjects { ost, after } => self.owned_objects(ost, after).map(ok),
            Request::Missed { ost, after } => self.tables().missed(ost, after, BATCH).map(ok),
        }
    }

    async fn answer_peer(self: &Rc<Self>, peer: Peer) -> Result<Vec<u8>> {
        match peer {
            Peer::Read(item) => item.read(self.tables(), &self.fids).map(ok),
            Peer::Prepare { intent, seen, adds, patience } => {
                self.prepare(intent, seen, Instant::now() + patience, adds).await.map(ok)
            }
            Peer::Sure(items) => {
                Ok(ok(timeout(LOCK_PATIENCE, self.until_sure(|item| items.contains(item))).await.is_ok()))
            }
            Peer::Resolve { serial, commit } => self.resolve(serial, commit).await.map(ok),
            Peer::Verdict { transaction, intent } => self.verdict(transaction, intent).map(ok),
            Peer::Above(who, step) => self.above(&who, step).await.map(ok),
            Peer::RootDefault => self.versioned_root_default().map(ok),
            Peer::SetRootDefault(version, spec) => {
                self.propose(&Command::RootDefault(version, spec)).await.map(ok)
            }
        }
    }
}
