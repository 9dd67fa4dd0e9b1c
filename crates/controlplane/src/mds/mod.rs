//! The metadata server of one MDT.

mod allocator;
mod changes;
mod files;
mod leases;
mod locks;
mod pages;
mod queries;
mod reaper;
mod sessions;
mod survey;
mod turns;
mod watchers;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::Serialize;
use sheen_cluster::{Node, unpack};
use sheen_hw::disk::Disk;
use sheen_lnet::{Nids, Server};
use sheen_proto::inode::Credentials;
use sheen_proto::mds::{Change, Intent, Name, Node as Make, Query, Request, first_serial};
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, Result, SessionId, Target, encode};
use sheen_volume::Superblock;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::changes::Asked;
use self::files::Right;
use crate::mdt::tables::Tables;
use crate::mdt::{self, Command};
use crate::raft::Group;

/// What a file with a short name takes in the index, for estimating how many more fit.
const BYTES_PER_INODE: u64 = 320;

/// A metadata server that is listening.
pub struct Mds {
    node: Node,
    server: Server,
    root_owner: (u32, u32),
}

struct Service {
    node: Node,
    group: Group,
    incarnation: u64,
    last_serial: Cell<u64>,
    sessions: RefCell<BTreeMap<SessionId, sessions::Session>>,
    in_grace: Cell<bool>,
    fences: RefCell<sessions::Fences>,
    /// Signalled when the grace period, a fence or a survey ends.
    progress: Notify,
    leases: RefCell<leases::Leases>,
    watchers: RefCell<watchers::Watchers>,
    locks: RefCell<locks::Locks>,
    busy_files: turns::Turns<Fid>,
    busy_names: turns::Turns<Name>,
    allocator: RefCell<allocator::Allocator>,
    surveyed: Cell<Option<Instant>>,
    wake_survey: Notify,
    wake_reaper: Notify,
    replaced: RefCell<reaper::Replaced>,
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
}

impl Mds {
    /// Listens at `nids`. A new file system's root belongs to the user and group `root_owner`.
    pub fn bind(node: Node, nids: &Nids, root_owner: (u32, u32)) -> Result<Self> {
        Ok(Self { server: node.bind(nids)?, node, root_owner })
    }

    /// Serves the MDT on `disk` until `stop` completes or the device fails.
    pub async fn run(
        self,
        superblock: Superblock,
        disk: Rc<dyn Disk>,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let env = self.node.env.clone();
        let serve = async |group| {
            tokio::select! {
                biased;
                () = stop => Ok(()),
                outcome = self.serve(group, &superblock) => outcome,
            }
        };
        Group::run(&env, (&superblock, disk), mdt::apply, serve).await
    }

    async fn serve(self, group: Group, superblock: &Superblock) -> Result<()> {
        let (Self { node, server, root_owner }, target) = (self, superblock.label.target);
        let Target::Mdt(index) = target else {
            return Err(Error::invalid(format!("{target} is not an MDT")));
        };
        node.register(target, superblock.label.volume, server.nids()).await?;
        // Fences must reach every OST that a layout names, so serving waits for the map.
        while !node.cluster.refresh().await.targets.contains_key(&target) {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        let incarnation = group.propose(&Command::Start { index, root_owner, now: node.now() }).await?;
        let env = node.env.clone();
        let service = Rc::new(Service {
            node,
            group,
            incarnation,
            last_serial: Cell::new(first_serial(incarnation)),
            sessions: Default::default(),
            in_grace: Cell::new(true),
            fences: Default::default(),
            progress: Default::default(),
            leases: Default::default(),
            watchers: Default::default(),
            locks: Default::default(),
            busy_files: Default::default(),
            busy_names: Default::default(),
            allocator: Default::default(),
            surveyed: Default::default(),
            wake_survey: Default::default(),
            wake_reaper: Default::default(),
            replaced: Default::default(),
            counters: Default::default(),
        });
        service.load_sessions()?;
        let _background = [
            env.local_task(service.clone().watch_sessions()),
            env.local_task(service.clone().reap()),
            env.local_task(service.clone().survey()),
        ];
        let dispatch = move |request: sheen_lnet::Request| {
            let Some((request, service, envelope)) =
                unpack(request, |asked| (asked == target).then(|| service.clone()))
            else {
                return;
            };
            env.spawn_local(async move {
                let reply = service
                    .answer(envelope.request)
                    .await
                    .unwrap_or_else(|error| encode(&Result::<()>::Err(error)));
                service.counters.requests.update(|count| count + 1);
                service.counters.received_bytes.update(|count| count + request.body().len() as u64);
                service.counters.sent_bytes.update(|count| count + reply.len() as u64);
                request.reply(&reply);
            });
        };
        server.serve(dispatch).await;
        Ok(())
    }
}

fn ok(answer: impl Serialize) -> Vec<u8> {
    encode(&Result::<_>::Ok(answer))
}

impl Service {
    fn tables(&self) -> Tables<'_> {
        Tables(self.group.rows())
    }

    fn next_serial(&self) -> u64 {
        self.last_serial.update(|serial| serial + 1);
        self.last_serial.get()
    }

    /// Holds a request until the rows and the leases are complete.
    async fn admit(&self, session: SessionId) -> Result<()> {
        self.after_grace().await;
        self.group.catch_up().await?;
        self.check_session(session)
    }

    async fn answer(self: &Rc<Self>, request: Request) -> Result<Vec<u8>> {
        match &request {
            Request::Query { session, .. }
            | Request::TestLock { session, .. }
            | Request::Page { session, .. }
            | Request::Publish { session, .. } => self.admit(*session).await?,
            Request::Change { id, .. }
            | Request::Open { id, .. }
            | Request::Create { id, .. }
            | Request::Close { id, .. }
            | Request::Lock { id, .. } => self.admit(id.session).await?,
            _ => {}
        }
        match request {
            Request::Health => self.health().map(ok),
            Request::Connect { session, owner } => self.connect(session, owner).await.map(ok),
            Request::Disconnect { session } => self.evict(session).await.map(ok),
            Request::Poll { session, incarnation, after } => {
                self.poll(session, incarnation, after).await.map(ok)
            }
            Request::Acknowledge { session, id, written } => self.acknowledge(session, id, written).map(ok),
            Request::Reclaim { session, incarnation, claims, locks, last } => {
                self.reclaim(session, incarnation, (&claims, &locks), last).map(ok)
            }
            Request::Capability { session, fid } => self.capability(session, fid).map(ok),
            Request::Query { session, credentials, query } => self.query(session, &credentials, query).await,
            Request::Change { id, credentials, change, aware } => {
                let (mut teller, asked) = (
                    self.teller(id.session),
                    Asked { id, who: &credentials, aware: &aware, will_write: false },
                );
                Ok(ok((Box::pin(self.change(&mut teller, asked, change)).await?, teller.facts)))
            }
            Request::Open { id, credentials, fid, intent, check } => {
                let opened =
                    Box::pin(self.open(id, fid, intent, Right::Permission(&credentials, check))).await?;
                let mut teller = self.teller(id.session);
                self.tables().inode(fid).iter().for_each(|inode| _ = teller.inode(inode));
                Ok(ok((opened, teller.facts)))
            }
            Request::Create { id, credentials, at, mode, umask, stripe, intent } => {
                let (mut teller, will_write) = (self.teller(id.session), intent != Intent::Read);
                let asked = Asked { id, who: &credentials, aware: &[at.parent], will_write };
                let make = Change::Make { at, mode, umask, node: Make::File(stripe) };
                let fid = Box::pin(self.change(&mut teller, asked, make)).await?.fid;
                Ok(ok((Box::pin(self.open(id, fid, intent, Right::Creator)).await?, teller.facts)))
            }
            Request::Lock { id, fid, lock } => Box::pin(self.set_lock(id, fid, lock)).await.map(ok),
            Request::TestLock { session, fid, lock } => {
                Box::pin(self.conflict(session, fid, lock)).await.map(ok)
            }
            Request::Page { session, fid } => self.page(session, fid).map(ok),
            Request::Publish { session, fid } => {
                self.publish(session, fid).await;
                Ok(ok(()))
            }
            Request::Close { id, fid, keep, written } => {
                Box::pin(self.close(id, fid, keep, written)).await.map(ok)
            }
        }
    }

    async fn query(self: &Rc<Self>, session: SessionId, who: &Credentials, query: Query) -> Result<Vec<u8>> {
        let mut teller = self.teller(session);
        let answer = match query {
            Query::Lookup(at) => self.lookup(&mut teller, who, at).await.map(ok),
            Query::GetAttr { fid, check } => self.get_attr(&mut teller, who, fid, check).await.map(ok),
            Query::ReadDir { fid, cursor } => self.read_dir(&mut teller, who, fid, cursor).map(ok),
            Query::ReadLink(fid) => self.read_link(fid).map(ok),
            Query::Striping(fid) => self.striping(fid).map(ok),
            Query::GetXattr { fid, name } => self.get_xattr(&mut teller, who, fid, &name).map(ok),
            Query::ListXattrs(fid) => self.list_xattrs(&mut teller, who, fid).map(ok),
        };
        // A pair is encoded as its halves in turn.
        Ok([answer?, encode(&teller.facts)].concat())
    }

    fn health(&self) -> Result<Health> {
        let (mut health, Counters { requests, received_bytes, sent_bytes, recalls, forgets, evictions }) =
            (self.group.health(), &self.counters);
        health.inodes = self.tables().counters()?.map_or(0, |counters| counters.inodes);
        health.free_inodes = health.available_bytes / BYTES_PER_INODE;
        let counters = [
            ("requests", requests.get()),
            ("received_bytes", received_bytes.get()),
            ("sent_bytes", sent_bytes.get()),
            ("recalls", recalls.get()),
            ("forgets", forgets.get()),
            ("watches", self.watchers.borrow().count() as u64),
            ("locks", self.locks.borrow().values().map(|locks| locks.table.count() as u64).sum()),
            ("evictions", evictions.get()),
            ("sessions", self.sessions.borrow().len() as u64),
            ("open_files", self.leases.borrow().open_files() as u64),
        ];
        health.counters.extend(counters.map(|(name, count)| (name.into(), count)));
        Ok(health)
    }
}
