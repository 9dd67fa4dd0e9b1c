//! One core of an object storage server: it checks each request's right, moves its bulk data, and
//! passes it to the store of its OST.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use sheen_cluster::{Node, reply, unpack};
use sheen_hw::Arena;
use sheen_hw::disk::Disk;
use sheen_lnet::{Nids, Request, Role, Server};
use sheen_proto::capability::{Access, Capability};
use sheen_proto::cell::{CELL, CHUNK, Span, cells, packed};
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::oss::{self, INLINE_BELOW, ReadReply};
use sheen_proto::{Envelope, Epoch, Error, Fid, RequestId, Result, Target, Timestamp};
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
            Punch { id, capability, stripe, bytes, size, stamp } => {
                let punch = async {
                    let (object, origin) = self.admit(*id, capability, *stripe, *stamp)?;
                    if bytes.start > bytes.end || bytes.end.max(*size) > MAX_FILE_SIZE {
                        return Err(Error::TooLarge);
                    }
                    store.punch(object, bytes.clone(), *size, origin).await
                };
                reply(request, &Box::pin(punch).await);
            }
            Seek { capability, stripe, from, what } => {
                let seek = async {
                    let object = verify(capability, *stripe, Access::Read)?;
                    store.seek(capability.rights.session, object, MAX_FILE_SIZE.min(*from), *what).await
                };
                reply(request, &Box::pin(seek).await);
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
        let oss::Write { id, capability, stripe, chunk, parts, stamp, buffered_bytes, inline } = write;
        let admit = || self.admit(*id, capability, *stripe, *stamp);
        let ((object, origin), places) = (admit()?, places(*chunk, parts)?);
        let payload = places[0].start..places[places.len() - 1].end;
        let len = payload.end.next_multiple_of(CELL);
        let permit = request.reserve(len).await;
        let mut buffer = self.arena.alloc(len).await;
        if inline.len() == payload.len() && inline.len() < INLINE_BELOW {
            buffer[payload].copy_from_slice(inline);
            store.counters.copied_bytes.update(|count| count + inline.len() as u64);
        } else {
            buffer = request.fetch(buffer, payload).await.map_err(transfer_failed)?;
        }
        // From here on the buffer waits only for this server, never for the peer.
        drop(permit);
        if !parts
            .iter()
            .zip(places)
            .all(|(part, place)| part.checksums.verify(part.bytes.start, &buffer[place]))
        {
            return Err(Error::Corrupt("the data was damaged on its way to the OSS".into()));
        }
        // The transfer may have taken long, and the MDS counts on an expired capability being useless.
        admit()?;
        store.write((object, *chunk), (origin, epoch), (buffer, parts)).await?;
        Ok(store.grant(id.session, *buffered_bytes).unwrap_or(0))
    }

    /// The object that a client's change is for, if its capability allows it.
    fn admit(
        &self,
        id: RequestId,
        capability: &Capability,
        stripe: u16,
        stamp: Timestamp,
    ) -> Result<(Fid, Origin)> {
        let (rights, object) = (
            &capability.rights,
            self.node.signer.verify(capability, stripe, Access::Write, self.node.now())?,
        );
        let origin =
            Origin { id, parent: Parent { file: rights.file, stripe }, generation: rights.generation, stamp };
        if id.session == rights.session { Ok((object, origin)) } else { Err(Error::Access) }
    }
}

/// Where each part of a write lies in its buffer. There is at least one.
fn places(chunk: u64, parts: &[oss::Part]) -> Result<Vec<Range<usize>>> {
    let mut sorted: Vec<_> = parts.iter().map(|part| &part.bytes).collect();
    sorted.sort_unstable_by_key(|bytes| bytes.start);
    let sound = parts.iter().all(|part| Span { chunk, bytes: part.bytes.clone() }.is_valid())
        && sorted.is_sorted_by(|a, b| a.end <= b.start);
    sound
        .then(|| packed(parts.iter().map(|part| &part.bytes)).collect::<Vec<_>>())
        .filter(|places| places.last().is_some_and(|last| last.end <= CHUNK))
        .ok_or_else(|| Error::invalid("the parts overlap, or are not within one chunk"))
}

fn buffer_len(span: &Span) -> Result<usize> {
    span.is_valid()
        .then(|| cells(&span.bytes).len() * CELL)
        .ok_or_else(|| Error::invalid("the range is not within one chunk"))
}

fn transfer_failed(error: sheen_lnet::Error) -> Error {
    Error::Io(format!("the bulk transfer failed: {error}"))
}
