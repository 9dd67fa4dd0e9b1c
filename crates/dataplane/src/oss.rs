//! One core of an object storage server: it checks each request's right, moves its bulk data, and
//! passes it to the store of its OST.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use sheen_cluster::{Node, reply, unpack};
use sheen_hw::Arena;
use sheen_hw::disk::Disk;
use sheen_lnet::{Nids, Request, Role, Server};
use sheen_proto::capability::{Access, Capability};
use sheen_proto::cell::{CELL, Span, cells};
use sheen_proto::oss::{self, INLINE_BELOW, ReadReply};
use sheen_proto::{Envelope, Epoch, Error, Result, Target};
use sheen_volume::Superblock;

use crate::store::{Origin, Parent, Store};

/// The memory of one core for data in transit.
pub const ARENA_BYTES: usize = 64 << 20;

/// One core's listener and OSTs.
pub struct Oss {
    core: Rc<Core>,
    server: Server,
}

struct Core {
    node: Node,
    arena: Arena,
    /// An OST that could not be opened answers with the reason.
    stores: RefCell<BTreeMap<Target, Result<Rc<Store>>>>,
}

impl Oss {
    /// Listens at `nids`. Data passes through `arena`, between the NIC and the disk.
    pub fn bind(node: Node, nids: &Nids, arena: Arena) -> Result<Self> {
        node.driver.register(arena.memory()).map_err(|error| Error::Io(error.to_string()))?;
        Ok(Self { server: node.bind(nids)?, core: Rc::new(Core { node, arena, stores: RefCell::default() }) })
    }

    /// Recovers, registers and serves `osts` until `stop` completes. An OST that fails answers
    /// with errors and leaves the others running; only a refusal by the MGS ends the server.
    pub async fn run(
        self,
        osts: Vec<(Superblock, Rc<dyn Disk>)>,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let (core, nids, stop) = (self.core.clone(), self.server.nids().clone(), stop.shared());
        let _serving =
            core.node.env.local_task(self.server.serve(move |request| self.core.dispatch(request)));
        try_join_all(
            osts.into_iter().map(|(superblock, disk)| core.keep(superblock, disk, &nids, stop.clone())),
        )
        .await?;
        Ok(())
    }
}

impl Core {
    async fn keep(
        &self,
        superblock: Superblock,
        disk: Rc<dyn Disk>,
        nids: &Nids,
        stop: impl Future<Output = ()> + Clone,
    ) -> Result<()> {
        let target = superblock.label.target;
        let opened = Store::open(&self.node.env, disk, &superblock).await;
        tokio::select! {
            biased;
            () = stop.clone() => return Ok(()),
            registered = self.node.register(target, superblock.label.volume, nids) => registered?,
        }
        let outcome = async {
            let (store, committer) = opened?;
            let store = Rc::new(store);
            self.stores.borrow_mut().insert(target, Ok(store.clone()));
            store.run(committer, stop.clone()).await
        };
        if let Err(cause) = outcome.await {
            let failure = Error::Io(format!("{target} has failed: {cause}"));
            tracing::error!("{failure}");
            self.stores.borrow_mut().insert(target, Err(failure));
            stop.await;
        }
        Ok(())
    }

    fn dispatch(self: &Rc<Self>, request: Request) {
        match unpack(request, |target| self.stores.borrow().get(&target).cloned()) {
            Some((request, Ok(store), envelope)) => {
                let core = self.clone();
                self.node.env.spawn_local(async move { core.handle(request, &store, envelope).await });
            }
            Some((request, Err(failure), _)) => reply::<()>(request, &Err(failure)),
            None => {}
        }
    }

    async fn handle(&self, request: Request, store: &Store, envelope: Envelope<oss::Request>) {
        use oss::Request::*;
        let verify =
            |capability, stripe, access| self.node.signer.verify(capability, stripe, access, self.node.now());
        let from_server = request.role() == Role::Server;
        match &envelope.request {
            Health => reply(request, &self.health(store)),
            Read { capability, stripe, span } => {
                let answer = self.read(&request, store, capability, *stripe, span).await;
                reply(request, &answer);
            }
            Write(write) => {
                let answer = self.write(&request, store, write, envelope.epoch).await;
                reply(request, &answer);
            }
            Stat { capability, stripe } => {
                let session = Some(capability.rights.session);
                reply(
                    request,
                    &async { store.stat(session, verify(capability, *stripe, Access::Read)?).await }.await,
                );
            }
            Grant { capability, buffered_bytes } => {
                let allowed = verify(capability, 0, Access::Write);
                reply(
                    request,
                    &allowed.and_then(|_| store.grant(capability.rights.session, *buffered_bytes)),
                );
            }
            Inspect { .. } | Truncate { .. } | Destroy { .. } | Fence { .. } if !from_server => {
                reply::<()>(request, &Err(Error::NotPermitted))
            }
            &Inspect { object } => reply(request, &store.stat(None, object).await),
            &Truncate { object, file, stripe, size, generation } => {
                reply(request, &store.truncate(object, Parent { file, stripe }, size, generation).await);
            }
            &Destroy { object, until } => reply(request, &store.destroy(object, until).await),
            &Fence { session } => reply(request, &store.fence(session).await),
        }
    }

    fn health(&self, store: &Store) -> Result<sheen_proto::status::Health> {
        let mut health = store.health()?;
        health
            .counters
            .extend(self.node.driver.counters().into_iter().map(|(name, count)| (name.into(), count)));
        health.counters.insert("buffer_bytes".into(), self.arena.used_bytes() as u64);
        Ok(health)
    }

    async fn read(
        &self,
        request: &Request,
        store: &Store,
        capability: &Capability,
        stripe: u16,
        span: &Span,
    ) -> Result<ReadReply> {
        let object = self.node.signer.verify(capability, stripe, Access::Read, self.node.now())?;
        let len = buffer_len(span)?;
        let permit = request.reserve(len).await;
        let (buffer, answer) =
            store.read(capability.rights.session, object, span, self.arena.alloc(len).await).await?;
        let start = span.bytes.start % CELL;
        request.deliver(buffer.freeze().slice(start..start + answer.len), permit).map_err(transfer_failed)?;
        Ok(answer)
    }

    async fn write(&self, request: &Request, store: &Store, write: &oss::Write, epoch: Epoch) -> Result<u64> {
        let oss::Write { id, capability, stripe, span, checksums, stamp, buffered_bytes, inline } = write;
        let (rights, verify) = (&capability.rights, || {
            self.node.signer.verify(capability, *stripe, Access::Write, self.node.now())
        });
        let (object, len) = (verify()?, buffer_len(span)?);
        if id.session != rights.session {
            return Err(Error::Access);
        }
        let start = span.bytes.start % CELL;
        let payload = start..start + span.bytes.len();
        let permit = request.reserve(len).await;
        let mut buffer = self.arena.alloc(len).await;
        if inline.len() == payload.len() && inline.len() < INLINE_BELOW {
            buffer[payload.clone()].copy_from_slice(inline);
            store.counters.copied_bytes.update(|count| count + inline.len() as u64);
        } else {
            buffer = request.fetch(buffer, payload.clone()).await.map_err(transfer_failed)?;
        }
        // From here on the buffer waits only for this server, never for the peer.
        drop(permit);
        if !checksums.verify(span.bytes.start, &buffer[payload]) {
            return Err(Error::Corrupt("the data was damaged on its way to the OSS".into()));
        }
        // The transfer may have taken long, and the MDS counts on an expired capability being useless.
        verify()?;
        let parent = Parent { file: rights.file, stripe: *stripe };
        let origin = Origin { id: *id, parent, generation: rights.generation, stamp: *stamp };
        store.write((object, span), (origin, epoch), (buffer, checksums)).await?;
        Ok(store.grant(id.session, *buffered_bytes).unwrap_or(0))
    }
}

fn buffer_len(span: &Span) -> Result<usize> {
    span.is_valid()
        .then(|| cells(&span.bytes).len() * CELL)
        .ok_or_else(|| Error::invalid("the range is not within one chunk"))
}

fn transfer_failed(error: sheen_lnet::Error) -> Error {
    Error::Io(format!("the bulk transfer failed: {error}"))
}
