//! The metadata server of one MDT.

mod absences;
mod access;
mod allocator;
mod changes;
mod defaults;
mod fences;
mod files;
mod intents;
mod keyed_locks;
mod leases;
mod lfsck;
mod listings;
mod locks;
mod missed;
mod pages;
mod peers;
mod placement;
mod queries;
mod reaper;
mod recheck;
mod resume;
mod sessions;
mod small;
mod snapshots;
mod transactions;
mod waits;
mod walks;
mod watchers;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use sheen_cluster::{Numbers, ServerContext, unpack};
use sheen_hw::disk::Disk;
use sheen_lnet::{Caller, Nids, Server};
use sheen_proto::activity::Label;
use sheen_proto::key::Power;
use sheen_proto::mds::{BATCH, Change, Name, Node, OpenIntent, Request, first_serial};
use sheen_proto::small::Contents;
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, MdtIndex, Result, SessionId, Target, decode};
use sheen_volume::{Key, Superblock};
use tokio::sync::Notify;

use self::access::Paths;
use self::changes::{Asked, only};
use self::files::{Report, Right};
use self::resume::Reopening;
use self::sessions::Poll;
use crate::metadata::mdt::tables::{DECISIONS, SPARES, Tables};
use crate::metadata::mdt::{self, Command, Transaction};
use crate::metadata::plan::{Fids, Item};
use crate::ok;
use crate::raft::{self, Group, Rows};

/// What a file with a short name takes in the index, for estimating how many more fit.
const BYTES_PER_INODE: u64 = 320;

/// A metadata server that is listening.
pub struct Mds {
    node: ServerContext,
    server: Server,
    root_owner: (u32, u32),
}

struct Service {
    node: ServerContext,
    group: Group,
    incarnation: u64,
    last_serial: Cell<u64>,
    sessions: RefCell<BTreeMap<SessionId, sessions::Session>>,
    in_grace: Cell<bool>,
    fences: RefCell<fences::Fences>,
    /// Identities whose fences are not in `fences` yet.
    unlisted_fences: Cell<usize>,
    /// Signalled when the grace period, a fence or a survey ends.
    progress: Notify,
    leases: RefCell<leases::Leases>,
    absences: RefCell<absences::Absences>,
    watchers: RefCell<watchers::Watchers>,
    locks: RefCell<locks::Locks>,
    waits: RefCell<waits::Waits>,
    /// What stands in for an owner's evicted sessions as the holder of their locks, and until when.
    orphaned_locks: RefCell<BTreeMap<SessionId, tokio::time::Instant>>,
    /// The locks, outermost first.
    busy_requests: keyed_locks::KeyedLocks<(SessionId, u64)>,
    busy_transactions: keyed_locks::KeyedLocks<Transaction>,
    busy_pages: keyed_locks::KeyedLocks<Fid>,
    busy_sizes: keyed_locks::KeyedLocks<Fid>,
    busy_files: keyed_locks::KeyedLocks<Fid>,
    busy_items: keyed_locks::KeyedLocks<Item>,
    /// The transactions that this MDT coordinates, and has yet to decide on.
    undecided: RefCell<BTreeSet<u64>>,
    prepared_transactions: RefCell<intents::PreparedTransactions>,
    fids: Fids,
    /// Numbers this incarnation's writes to the OSTs.
    copies: Arc<Numbers>,
    /// Held by a step of LFSCK.
    checking: tokio::sync::Mutex<()>,
    allocator: RefCell<allocator::Allocator>,
    ost_survey: placement::Survey,
    mdt_survey: placement::Survey,
    wake_reaper: Notify,
    lingering: RefCell<reaper::Lingering>,
    doubts: RefCell<mdt::survivor::Doubts>,
    counters: Counters,
}

#[derive(Default)]
struct Counters {
    requests: Cell<u64>,
    received_bytes: Cell<u64>,
    sent_bytes: Cell<u64>,
    recalls: Cell<u64>,
    forgets: Cell<u64>,
    evictions: Cell<u64>,
    transactions: Cell<u64>,
    polls: Cell<u64>,
}

impl Mds {
    /// Listens at `nids`. A new file system's root belongs to the user and group `root_owner`.
    pub fn bind(node: ServerContext, nids: &Nids, root_owner: (u32, u32)) -> Result<Self> {
        Ok(Self { server: node.bind(nids)?, node, root_owner })
    }

    /// Serves the MDT's replica on `disk` until `stop` completes, or the device is refused or fails.
    pub fn run<'a>(
        self,
        superblock: &'a Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<()>> {
        // Boxed, the server's code is compiled here, and not again for each caller.
        Box::pin(self.serve(superblock, disk, stop))
    }

    async fn serve(
        self,
        superblock: &Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'_, ()>,
    ) -> Result<()> {
        let Target::Mdt(index) = superblock.label.device.target else {
            return Err(Error::invalid(format!("{} is not an MDT", superblock.label.device)));
        };
        let start = async |node, group| Service::start(node, group, index, self.root_owner).await;
        raft::run((self.node, self.server), (superblock, disk), start, stop).await
    }
}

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
        let answer = answer.map_err(|error| match session.map(|session| self.check_session(session)) {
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
    async fn start(
        node: ServerContext,
        group: Group,
        index: MdtIndex,
        root_owner: (u32, u32),
    ) -> Result<Rc<Self>> {
        node.cluster.adopt(Tables(group.rows()).clock()?.epoch);
        let start = (node.cluster.epoch(), Command::Start { index, root_owner, now: node.now() });
        let incarnation = group.propose(&start).await?;
        let env = node.env.clone();
        let fids = Fids::new(index, &Tables(group.rows()).counters()?.ok_or(Error::NotReady)?);
        let doubts = RefCell::new(mdt::survivor::doubts(group.rows())?);
        let service = Rc::new(Service {
            node,
            group,
            incarnation,
            last_serial: Cell::new(first_serial(incarnation)),
            sessions: Default::default(),
            in_grace: Cell::new(true),
            fences: Default::default(),
            unlisted_fences: Default::default(),
            progress: Default::default(),
            leases: Default::default(),
            absences: Default::default(),
            waits: Default::default(),
            watchers: Default::default(),
            locks: Default::default(),
            orphaned_locks: Default::default(),
            busy_requests: Default::default(),
            busy_transactions: Default::default(),
            busy_pages: Default::default(),
            busy_sizes: Default::default(),
            busy_files: Default::default(),
            busy_items: Default::default(),
            undecided: Default::default(),
            prepared_transactions: Default::default(),
            fids,
            copies: Numbers::new(SessionId(env.random())),
            checking: Default::default(),
            allocator: Default::default(),
            ost_survey: Default::default(),
            mdt_survey: Default::default(),
            wake_reaper: Default::default(),
            lingering: Default::default(),
            doubts,
            counters: Default::default(),
        });
        service.load_sessions()?;
        service.load_intents().await?;
        service.load_decisions().await?;
        env.spawn_local(service.clone().watch_sessions());
        env.spawn_local(service.clone().reap());
        env.spawn_local(service.clone().prune());
        env.spawn_local(service.clone().tidy_missed());
        env.spawn_local(service.clone().recheck_all());
        env.spawn_local(service.clone().survey_osts());
        env.spawn_local(service.clone().survey_mdts());
        env.spawn_local(service.clone().share_root_default());
        Ok(service)
    }

    fn tables(&self) -> Tables<'_> {
        Tables(self.group.rows())
    }

    /// Commits `command` in the newest epoch that this server has heard of.
    async fn propose(&self, command: &Command) -> Result<()> {
        self.group.propose(&(self.node.cluster.epoch(), command)).await
    }

    fn next_serial(&self) -> u64 {
        self.last_serial.update(|serial| serial + 1);
        self.last_serial.get()
    }

    /// Holds a request until the rows and the leases are complete.
    async fn admit(&self, session: SessionId) -> Result<()> {
        self.after_grace().await;
        self.group.confirm().await?;
        self.check_session(session)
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
                self.connect((session, caller), owner, inherits).await.map(ok)
            }
            Request::HeldLocks { session, after } => Ok(ok(self.held_locks(session, after))),
            Request::Disconnect { session } => self.evict(session).await.map(ok),
            Request::Poll { session, incarnation, after, suspensions, has_kernel } => {
                // It counts first, so that a time without a majority is not held against the client.
                let polled =
                    self.poll(session, Poll { process, incarnation, after, suspensions, has_kernel }).await;
                self.group.confirm().await.and(polled).map(ok)
            }
            Request::Acknowledge { session, id, written } => self.acknowledge(session, id, written).map(ok),
            Request::Reclaim { session, incarnation, floor, mut claims, locks, last } => {
                Box::pin(self.check_claims(session, &mut claims, &locks)).await?;
                self.reclaim(session, (incarnation, floor), (&claims, &locks), last).map(ok)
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
                    Box::pin(self.open_at(&mut grantor, (id, &credentials), &at, (intent, check))).await?,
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
                self.waits.borrow_mut().remove((session, owner));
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

    fn count(&self, health: &mut Health) {
        let Counters {
            requests,
            received_bytes,
            sent_bytes,
            recalls,
            forgets,
            evictions,
            transactions,
            polls,
        } = &self.counters;
        let counters = [
            ("requests", requests.get()),
            ("received_bytes", received_bytes.get()),
            ("sent_bytes", sent_bytes.get()),
            ("recalls", recalls.get()),
            ("forgets", forgets.get()),
            ("watches", self.watchers.borrow().count() as u64),
            ("locks", self.locks.borrow().values().map(|locks| locks.table.count() as u64).sum()),
            ("evictions", evictions.get()),
            ("polls", polls.get()),
            ("transactions", transactions.get()),
            ("intents", self.prepared_transactions.borrow().len() as u64),
            ("sessions", self.sessions.borrow().len() as u64),
            ("open_files", self.leases.borrow().open_files() as u64),
        ];
        health.counters.extend(counters.map(|(name, count)| (name.into(), count)));
    }
}
