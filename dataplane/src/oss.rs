//! One core of an object storage server: it checks each request's right, moves its bulk data, and
//! passes it to the replica of its OST.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use sheen_cluster::{Registration, ServerContext, excuse, refuse, reply, unpack};
use sheen_hw::Task;
use sheen_hw::disk::Disk;
use sheen_lnet::{Nids, Request};
use sheen_proto::capability::{Access, Capability};
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, Span, checksum_blocks};
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::map::DeviceId;
use sheen_proto::oss::{self, MAX_MASKED, Parent, ReadReply, WriteMode, WriteReply};
use sheen_proto::status::Health;
use sheen_proto::{
    Addressee, Call, Epoch, Error, Fid, RequestId, Result, Target, Timestamp, encode, replica,
};
use sheen_volume::{Backups, Superblock};
use tokio::sync::Notify;

use crate::Buffers;
use crate::chain::{Need, Ost, Peer, has_others};
use crate::store::runs::{Run, Tag};
use crate::store::{Footprint, Op, Origin, Source, Store};
use crate::transfer::{receive, transfer_failed};

/// One core's listener and OSTs.
pub struct Oss {
    core: Rc<Core>,
    nids: Nids,
    _serving: Task,
}

struct Core {
    node: ServerContext,
    buffers: Buffers,
    osts: RefCell<BTreeMap<Target, Served>>,
    /// Why the devices of other OSTs cannot be used.
    excuses: RefCell<BTreeMap<Target, Error>>,
}

/// An OST that has failed answers with the reason.
type Served = (DeviceId, Result<Rc<Ost>>);

impl Oss {
    /// Listens at `nids`. Data passes through `buffers`, between the NIC and the disk.
    pub fn bind(node: ServerContext, nids: &Nids, buffers: Buffers) -> Result<Self> {
        node.driver.register(buffers.clients.memory()).map_err(|error| Error::Io(error.to_string()))?;
        let server = node.bind(nids)?;
        let env = node.env.clone();
        let core = Rc::new(Core { node, buffers, osts: RefCell::default(), excuses: RefCell::default() });
        let nids = server.nids().clone();
        let own = core.clone();
        Ok(Self { core, nids, _serving: env.local_task(server.serve(move |request| own.dispatch(request))) })
    }

    /// Recovers, registers and serves one device until `stop` completes, the MGS refuses it, or it
    /// fails. The only replica of an OST stays when it fails, and answers with errors.
    pub fn serve<'a>(
        &'a self,
        superblock: &'a Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<()>> {
        // Boxed, the server's code is compiled here, and not again for each caller.
        Box::pin(self.run(superblock, disk, stop))
    }

    /// Has whoever asks for the health of this core's replica of `target` told why it is not served.
    pub fn excuse(&self, target: Target, cause: Error) {
        self.core.excuses.borrow_mut().insert(target, cause);
    }

    async fn run(
        &self,
        superblock: &Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'_, ()>,
    ) -> Result<()> {
        let Core { node, buffers, osts, excuses } = &*self.core;
        let device = superblock.label.device;
        let mut stop = pin!(stop.fuse());
        excuses.borrow_mut().remove(&device.target);
        let backups = Arc::new(Backups::new(disk.device(), superblock));
        let opened = Store::open(&node.env, disk, superblock).await;
        let (mark, version) = opened
            .as_ref()
            .map_or((Registration::UNCHECKED, 0), |(store, _)| (store.last_batch(), store.floor().term));
        let registration = tokio::select! {
            biased;
            () = &mut stop => return Ok(()),
            registration = Registration::take(node, device, &self.nids, mark, version, backups) => registration?,
        };
        let outcome = async {
            let (store, committer) = opened?;
            let ost = Rc::new(Ost::new(node, device, store, buffers.clone()));
            osts.borrow_mut().insert(device.target, (device, Ok(ost.clone())));
            let store = &ost.site.store;
            let target_stats = node.target_stats(device.target);
            let refused = async {
                store.fail(registration.keep(|| store.last_batch()).await);
                std::future::pending().await
            };
            let parted = Notify::new();
            let follow = async {
                tokio::select! {
                    biased;
                    () = &mut stop => {}
                    never = ost.run() => match never {},
                }
                ost.part().await;
                parted.notify_one();
                std::future::pending().await
            };
            let outcome = tokio::select! {
                biased;
                outcome = store.run(committer, parted.notified()) => outcome,
                never = follow => never,
                never = refused => never,
                never = target_stats.attend(async || self.core.health(&ost, device.target)) => match never {},
            };
            ost.end();
            outcome.map(|()| store.last_batch())
        };
        let failure = match outcome.await {
            Ok(mark) => {
                registration.leave(mark).await;
                return Ok(());
            }
            Err(Error::Retired) => {
                osts.borrow_mut().remove(&device.target);
                return Err(Error::Retired);
            }
            Err(cause) => Error::Io(format!("{device} has failed: {cause}")),
        };
        osts.borrow_mut().insert(device.target, (device, Err(failure.clone())));
        if has_others(&self.core.node, device) {
            return Err(failure);
        }
        tracing::error!("{failure}");
        if !futures_util::future::FusedFuture::is_terminated(&*stop) {
            stop.await;
        }
        Ok(())
    }
}

impl Core {
    fn dispatch(self: &Rc<Self>, request: Request) {
        let received = self.node.receive(&request);
        if let Ok((target, Addressee::Replica)) = &received
            && let Some(cause) = self.excuses.borrow().get(target)
        {
            return excuse(request, cause.clone());
        }
        let found = received.and_then(|(target, addressee)| match self.osts.borrow().get(&target) {
            Some((device, Err(_))) if has_others(&self.node, *device) && addressee == Addressee::Target => {
                Err(Error::NotReady)
            }
            Some((_, ost)) => ost.clone().map(|ost| (ost, addressee)),
            None => Err(Error::NotReady),
        });
        let core = self.clone();
        match found {
            Ok((ost, Addressee::Target)) => self.node.env.spawn_local(async move {
                let Some((request, envelope)) = unpack(request, oss::Request::needs) else { return };
                let request_span =
                    core.node.request_span(&envelope, Some(oss::Request::op(&envelope.request)));
                let answer = core.answer(&request, &ost, envelope.request).await;
                request_span.end(&request, &answer);
                match answer {
                    Ok(answer) => core.node.answer(request, answer),
                    // The chain is about to go on without this replica.
                    Err(_) if !ost.site.is_alone() && ost.site.store.check_healthy().is_err() => {
                        refuse(request, Error::NotReady)
                    }
                    Err(error) => core.node.answer(request, encode(&Result::<()>::Err(error))),
                }
            }),
            Ok((ost, Addressee::Replica)) => self.node.env.spawn_local(async move {
                let Some((request, envelope)) = unpack(request, replica::Request::<Peer>::needs) else {
                    return;
                };
                match envelope.request {
                    replica::Request::Health(_) => {
                        reply::<replica::Health>(request, core.health(&ost, envelope.target))
                    }
                    replica::Request::Activity(replica::Activity { window }) => reply::<replica::Activity>(
                        request,
                        Box::pin(core.node.target_stats(envelope.target).watch(window)).await,
                    ),
                    replica::Request::Check(_) => {
                        reply::<replica::Check>(request, ost.site.store.check().await)
                    }
                    replica::Request::Peer(peer) => ost.answer(request, peer).await,
                    replica::Request::AwaitLead(_)
                    | replica::Request::Members(_)
                    | replica::Request::Offer(_) => refuse(request, Error::Unsupported),
                }
            }),
            Err(error) => refuse(request, error),
        }
    }

    async fn answer(&self, call: &Request, ost: &Ost, request: oss::Request) -> Result<Vec<u8>> {
        match request {
            oss::Request::Read(oss::Read { capability, stripe, span }) => {
                self.read(call, ost, &capability, stripe, &span).await.map(oss::Read::ok)
            }
            oss::Request::Write(write) => self.write(call, ost, &write).await.map(oss::Write::ok),
            other => Box::pin(self.answer_without_data(ost, other)).await,
        }
    }

    async fn answer_without_data(&self, ost: &Ost, request: oss::Request) -> Result<Vec<u8>> {
        use oss::*;
        let need = if let Request::Punch(_) = request { Need::Redundancy } else { Need::Head };
        let term = ost.serving(need).await?;
        let store = &ost.site.store;
        let verify =
            |capability, stripe, access| self.node.signer.verify(capability, stripe, access, self.node.now());
        let submit = async |op: Op| match op.is_sound() {
            true => term.submit(op, Bytes::new(), || Ok(())).await,
            false => Err(Error::TooLarge),
        };
        let check_made =
            async |object, made: bool| if made { store.check_exists(object).await } else { Ok(()) };
        let vouch = async |object, answer: Vec<u8>| {
            ost.site.check_kept(object)?;
            let seen = store.newest_in(object, || Footprint::whole(object));
            term.vouch(seen).await.map(|()| answer)
        };
        match request {
            Request::Read(_) | Request::Write(_) => unreachable!("they carry data"),
            Request::Stat(Stat { ref capability, stripe }) => {
                let object = verify(capability, stripe, Access::Read)?;
                let stat = store.stat(Some(capability.rights.session), object).await?;
                ost.site.check_kept(object).and(check_made(object, stripe < capability.rights.made).await)?;
                vouch(object, Stat::ok(stat)).await
            }
            Request::Grant(Grant { ref capability, buffered_bytes }) => {
                verify(capability, 0, Access::Write)?;
                store.grant(capability.rights.session, buffered_bytes).map(Grant::ok)
            }
            Request::Punch(Punch { id, ref capability, stripe, ref bytes, size, stamp }) => {
                let admit = || self.admit(id, capability, stripe, stamp);
                let (object, origin) = admit()?;
                let punch = |bytes| Op::Punch { object, bytes, size, origin };
                if !punch(bytes.clone()).is_sound() {
                    return Err(Error::TooLarge);
                }
                check_made(object, stripe < capability.rights.made).await?;
                let (_, start) = store.last_step(object, bytes).await?;
                term.submit(punch(start..bytes.end), Bytes::new(), || admit().map(drop)).await?;
                Ok(Punch::ok(store.reach_of(id).unwrap_or(bytes.end)))
            }
            Request::Search(Search { ref capability, stripe, from, what }) => {
                let object = verify(capability, stripe, Access::Read)?;
                let whole = match store.stat(Some(capability.rights.session), object).await {
                    Ok(_) => check_made(object, stripe < capability.rights.made).await,
                    outcome => outcome.map(drop),
                };
                ost.site.check_kept(object).and(whole)?;
                let sought =
                    store.seek(capability.rights.session, object, MAX_FILE_SIZE.min(from), what).await?;
                vouch(object, Search::ok(sought)).await
            }
            Request::Scrub(Scrub { from }) => term.scrub(from).await.map(Scrub::ok),
            Request::Retained(_) => Ok(Retained::ok(store.retained())),
            Request::Losses(_) => Ok(Losses::ok(store.lost_below().to_vec())),
            Request::Seal(_) => term.seal().await.map(Seal::ok),
            Request::Inspect(Inspect { object, made }) => {
                let stat = store.stat(None, object).await?;
                ost.site.check_kept(object).and(check_made(object, made).await)?;
                vouch(object, Inspect::ok((stat, store.view_of_object(object).await?.end()))).await
            }
            Request::List(List { objects, limit }) => {
                store.object_listing(objects, limit.into()).await.map(List::ok)
            }
            Request::Truncate(Truncate { object, parent, size, generation, made }) => {
                // What is left of a missing object must not pass for a hole.
                if let row = store.row(object).await?
                    && made
                    && size > 0
                    && row.is_absent()
                {
                    submit(Op::Restore { object, row: row.lost_after(Epoch(0)) }).await?;
                }
                term.shrink(object, size, Some(generation)).await?;
                submit(Op::Truncate { object, parent, size, generation }).await?;
                vouch(object, Truncate::ok(store.row(object).await?.stat)).await
            }
            Request::Destroy(Destroy { object, until }) => {
                submit(Op::Destroy { object, until }).await?;
                term.shrink(object, 0, None).await?;
                // A copy of this request may be making the last step.
                vouch(object, Destroy::ok(())).await
            }
            Request::Fence(Fence { session }) => {
                submit(Op::Fence { session }).await?;
                term.drain().await.map(Fence::ok)
            }
        }
    }

    fn health(&self, ost: &Ost, target: Target) -> Result<Health> {
        let mut health = ost.health()?;
        health.data_server = self.node.data_servers.get(&target).copied();
        health
            .counters
            .extend(self.node.driver.counters().into_iter().map(|(name, count)| (name.into(), count)));
        health.counters.insert("buffer_bytes".into(), self.buffers.used_bytes() as u64);
        Ok(health)
    }

    async fn read(
        &self,
        request: &Request,
        ost: &Ost,
        capability: &Capability,
        stripe: u16,
        span: &Span,
    ) -> Result<ReadReply> {
        let object = self.node.signer.verify(capability, stripe, Access::Read, self.node.now())?;
        if !span.is_valid() {
            return Err(Error::invalid("the range is not within one chunk"));
        }
        let term = ost.serving(Need::Any).await?;
        let len = checksum_blocks(&span.bytes).len() * CHECKSUM_BLOCK;
        let permit = request.reserve(len).await;
        let _share = ost.site.shares.clients.take(len).await;
        let buffer = self.buffers.clients.alloc(len).await;
        let mut read = ost.site.store.read(capability.rights.session, object, span, buffer).await;
        if stripe < capability.rights.made
            && read.as_ref().is_ok_and(|(_, answer, _)| answer.object_size == 0)
        {
            read = Box::pin(ost.site.store.check_exists(object)).await.and(read);
        }
        if let Err(Error::Io(_)) = read {
            Box::pin(ost.site.store.check_device()).await.map_err(|cause| ost.site.give_up(cause))?;
        }
        let (buffer, answer, seen) = ost.site.check_kept(object).and(read)?;
        term.vouch(seen).await?;
        let start = span.bytes.start % CHECKSUM_BLOCK;
        request.deliver(buffer.freeze().slice(start..start + answer.len), permit).map_err(transfer_failed)?;
        Ok(answer)
    }

    async fn write(&self, request: &Request, ost: &Ost, write: &oss::Write) -> Result<WriteReply> {
        let oss::Write { id, capability, stripe, chunk, parts, mode, stamp, buffered_bytes, inline } = write;
        let admit = || self.admit(*id, capability, *stripe, *stamp);
        let (object, origin) = admit()?;
        let tag = Tag::new(self.node.env.random());
        let pieces = parts
            .iter()
            .map(|part| (Run { bytes: part.bytes.clone(), tag, epoch: Epoch(0) }, part.checksums.clone()));
        let op = Op::Write {
            object,
            chunk: *chunk,
            pieces: pieces.collect(),
            holes: Vec::new(),
            source: if *mode == WriteMode::Extending {
                Source::Extending(origin)
            } else {
                Source::Staged(origin)
            },
        };
        if !op.is_sound() {
            return Err(Error::invalid("the parts overlap, or are not within one chunk"));
        }
        let term = ost.serving(Need::Redundancy).await?;
        let store = &ost.site.store;
        if *stripe < capability.rights.made && store.row(object).await?.is_absent() {
            Box::pin(store.check_exists(object)).await?;
        }
        let permit = request.reserve(op.payload().end).await;
        let _share = ost.site.shares.clients.take(op.payload().end).await;
        let data = receive(request, &op, inline, &self.buffers.clients, store).await?;
        // From here on the buffer waits only for servers, never for the client.
        drop(permit);
        // The waits may have been long, and the MDS counts on an expired capability being useless.
        let allowed = || admit().map(drop);
        match mode {
            WriteMode::Masked(_) if op.payload().len() > MAX_MASKED => Err(Error::TooLarge),
            WriteMode::Masked(mask) => Box::pin(term.merge(op, data, mask, allowed)).await,
            WriteMode::Extending | WriteMode::Staged => term.submit(op, data, allowed).await,
        }?;
        let row = store.row(object).await?;
        // A size that another write has just raised may yet be lost with this head.
        let settled = store.newest_in(object, || Footprint::whole(object)) <= store.floor();
        Ok(WriteReply {
            granted_bytes: store.grant(id.session, *buffered_bytes).unwrap_or(0),
            object_size: if settled { row.stat.size } else { 0 },
            generation: row.generation,
        })
    }

    /// The object that a client's change is for, if its capability allows it.
    fn admit(
        &self,
        id: RequestId,
        capability: &Capability,
        stripe: u16,
        stamp: Timestamp,
    ) -> Result<(Fid, Origin)> {
        let rights = &capability.rights;
        let object = self.node.signer.verify(capability, stripe, Access::Write, self.node.now())?;
        let parent = Parent {
            file: rights.file,
            stripe,
            stripe_count: rights.stripe_count,
            stripe_size: rights.stripe_size,
        };
        let origin = Origin { id, parent, generation: rights.generation, stamp };
        if id.session == rights.session && !object.is_read_only() {
            Ok((object, origin))
        } else {
            Err(Error::Access)
        }
    }
}
