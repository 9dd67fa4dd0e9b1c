//! Requests to a file's objects.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use futures_util::future::try_join_all;
use sheen_cluster::{Spread, Ticket};
use sheen_hw::IoBuf;
use sheen_lnet::{Bulk, Lane};
use sheen_proto::capability::{Access, Capability};
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, Checksums, Span, packed};
use sheen_proto::oss::{INLINE_BELOW, ObjectStat, Part, ReadReply, Request, Write, WriteMode};
use sheen_proto::{Call, Error, RequestId, Result, Target, Timestamp, mds, oss};
use tokio::time::Instant;

use super::OpenFile;
use super::state::chunk::ChunkId;
use super::state::sizes::ObjectSizes;
use crate::ost_account::{Reservation, Shortage};

/// A checksum can fail on the wire, so a transfer is tried this often before the data is blamed.
const ATTEMPTS: usize = 2;
/// A new capability is refused only if a truncate overtakes it, or the servers' clocks disagree.
const MAX_RENEWALS: usize = 100;

/// The OSTs know a session by the identity in its capabilities, which changes with each suspension.
pub(super) fn id_for(ticket: &Ticket, capability: &Capability) -> RequestId {
    RequestId { session: capability.rights.session, ..ticket.id() }
}

/// A write to one chunk.
pub(super) struct ChunkWrite {
    pub(super) chunk: ChunkId,
    pub(super) ranges: Vec<Range<usize>>,
    /// The bytes of the ranges, packed.
    pub(super) data: Bytes,
    pub(super) mode: WriteMode,
    pub(super) stamp: Timestamp,
    /// If set, it fails with [`Error::StaleCapability`] once the file has been truncated out of that generation.
    pub(super) generation: Option<u32>,
}

impl OpenFile {
    /// A capability for `access` that is not due for renewal, and is not the one `refused`.
    async fn capability(&self, access: Access, refused: Option<&Capability>) -> Result<Capability> {
        let current = || self.state.lock().capability.usable(access, refused, Instant::now());
        if let Some(capability) = current() {
            return Ok(capability);
        }
        let _one = self.renewing.lock().await;
        if let Some(capability) = current() {
            return Ok(capability);
        }
        let is_setback = access == Access::Write && refused.is_some();
        let setbacks = if is_setback { self.state.lock().capability.note_setback() } else { 0 };
        loop {
            let suspensions = self.session.suspensions();
            let request = |_| mds::Fetch { session: self.session.id, fid: self.fid, setbacks };
            let mds::Storage::Objects(_, capability) = Box::pin(self.ask_mds(Lane::Urgent, request)).await?
            else {
                return Err(Error::Stale);
            };
            // An answer from the middle of the file's reopening allows only reading.
            if capability.rights.access >= access || self.session.suspensions() == suspensions {
                self.state.lock().capability.set(capability.clone(), Instant::now());
                return Ok(capability);
            }
        }
    }

    pub(super) async fn call<C: Call<Family = Request>>(
        &self,
        stripe: u16,
        access: Access,
        bulk: &mut Option<Bulk>,
        request: impl Fn(Capability) -> C,
    ) -> Result<C::Reply> {
        self.call_in(None, stripe, access, bulk, request).await
    }

    /// As [`OpenFile::call`], for a request that must not outlive a `generation`.
    async fn call_in<C: Call<Family = Request>>(
        &self,
        generation: Option<u32>,
        stripe: u16,
        access: Access,
        bulk: &mut Option<Bulk>,
        request: impl Fn(Capability) -> C,
    ) -> Result<C::Reply> {
        Ok(self
            .ask(stripe, access, generation, None, bulk, request)
            .await?
            .expect("the head is always asked"))
    }

    /// Asks the head or, with a `spread`, the next replica if one is left.
    async fn ask<C: Call<Family = Request>>(
        &self,
        stripe: u16,
        access: Access,
        generation: Option<u32>,
        mut spread: Option<&mut Spread>,
        bulk: &mut Option<Bulk>,
        request: impl Fn(Capability) -> C,
    ) -> Result<Option<C::Reply>> {
        let target = Target::Ost(self.layout().object(stripe).0);
        let mut refused = None;
        for _ in 0..MAX_RENEWALS {
            self.check_not_lost()?;
            let capability = self.capability(access, refused.as_ref()).await?;
            if generation.is_some_and(|generation| generation < capability.rights.generation) {
                return Err(Error::StaleCapability);
            }
            let cluster = &self.session.base.cluster;
            let request = request(capability.clone());
            let answer = match &mut spread {
                Some(spread) => cluster.read(target, spread, &request, bulk).await.transpose(),
                None => cluster.call_with(target, Lane::Bulk, &request, bulk).await.map(Some),
            };
            match answer {
                // Only the MDS knows whether a session that is fenced has been suspended or evicted.
                Err(Error::StaleCapability | Error::Evicted) => refused = Some(capability),
                answer => return answer.inspect_err(|error| self.session.note(error)),
            }
        }
        Err(Error::Io(format!(
            "{target} refuses new capabilities; check that its clock agrees with the MDS's"
        )))
    }

    /// Reads and verifies `span`. Returns the data up to where only zeros follow, and the object's size.
    pub(super) async fn fetch(&self, stripe: u16, span: &Span, buffer: IoBuf) -> Result<(Bytes, u64)> {
        let mut bulk = Some(Bulk::Sink(buffer));
        let ReadReply { len, object_size, .. } = self.fill(stripe, span, &mut bulk).await?;
        let Some(Bulk::Sink(buffer)) = bulk else { unreachable!("its data has been verified") };
        Ok((buffer.freeze().slice(..len), object_size))
    }

    /// As [`OpenFile::fetch`], but the buffer stays with the caller.
    pub(super) async fn fill(&self, stripe: u16, span: &Span, bulk: &mut Option<Bulk>) -> Result<ReadReply> {
        let request = |capability| oss::Read { capability, stripe, span: span.clone() };
        // A chunk keeps to one replica, and neighbouring chunks go to different ones.
        let (ost, object) = self.layout().object(stripe);
        let mut outcome = Error::NotReady;
        for _ in 0..ATTEMPTS {
            let mut spread = Spread::new(span.chunk.wrapping_add(object.oid.into()));
            loop {
                outcome = match self.ask(stripe, Access::Read, None, Some(&mut spread), bulk, request).await {
                    Ok(None) => break,
                    Ok(Some(reply)) => {
                        let data = bulk.as_deref().and_then(|buffer| buffer.get(..reply.len));
                        if data.is_some_and(|data| reply.checksums.verify(span.bytes.start, data)) {
                            return Ok(reply);
                        }
                        Error::Corrupt("on the client".into())
                    }
                    Err(error @ (Error::Corrupt(_) | Error::Io(_))) => error,
                    Err(error) => return Err(error),
                };
                if let Error::Corrupt(place) = &outcome {
                    let file = self.fid;
                    let ost = Target::Ost(ost);
                    let replica = spread.asked.0;
                    let chunk = span.chunk;
                    tracing::error!(
                        "checksum mismatch {place}: file {file}, object {object} on {ost}, replica {replica}, MiB {chunk}"
                    );
                }
            }
        }
        Err(outcome)
    }

    /// Returns once it is durable.
    pub(super) async fn store(&self, write: ChunkWrite) -> Result<()> {
        let ChunkWrite { chunk: (stripe, chunk), ranges, data, mode, stamp, generation } = write;
        let account = self.session.ost(self.layout().object(stripe).0);
        let lead = ranges[0].start % CHECKSUM_BLOCK;
        let part = |(bytes, place): (&Range<usize>, Range<usize>)| Part {
            bytes: bytes.clone(),
            checksums: Checksums::of(bytes.start, &data[place.start - lead..place.end - lead]),
        };
        let ticket = account.numbers.take();
        let parts = ranges.iter().zip(packed(&ranges)).map(part).collect::<Vec<_>>();
        let (inline, mut bulk) =
            if data.len() < INLINE_BELOW { (data, None) } else { (Bytes::new(), Some(Bulk::Source(data))) };
        let sent_in = AtomicU32::new(0);
        let request = |capability: Capability| {
            sent_in.store(capability.rights.generation, Ordering::Relaxed);
            let parts = parts.clone();
            let inline = inline.clone();
            let buffered_bytes = account.buffered_bytes();
            Write {
                id: id_for(&ticket, &capability),
                capability,
                stripe,
                chunk,
                parts,
                mode: mode.clone(),
                stamp,
                buffered_bytes,
                inline,
            }
        };
        let asked = Instant::now();
        let mut outcome = Err(Error::NotReady);
        for _ in 0..ATTEMPTS {
            outcome = self.call_in(generation, stripe, Access::Write, &mut bulk, request).await;
            if !matches!(outcome, Err(Error::Corrupt(_))) {
                break;
            }
        }
        account.granted(outcome.as_ref().map_or(0, |reply| reply.granted_bytes), asked);
        let reply = outcome?;
        let mut state = self.state.lock();
        state.writes.note_stored(stripe);
        state.writes.sizes.learn(stripe, reply.generation, reply.object_size);
        if mode == WriteMode::Extending {
            let end = ranges.into_iter().map(|bytes| Span { chunk, bytes }.object_end()).max().unwrap_or(0);
            state.writes.sizes.learn(stripe, sent_in.into_inner(), end);
        }
        Ok(())
    }

    /// Raises the objects to these sizes, over staged data that has landed in `generation`.
    pub(super) async fn raise_sizes(&self, sizes: &ObjectSizes, generation: u32) -> Result<()> {
        let (lacking, stamp) = {
            let state = self.state.lock();
            (state.writes.sizes.lacking(sizes), state.changes.stamp())
        };
        if lacking.is_empty() {
            return Ok(());
        }
        let raise = async |(stripe, size): (u16, u64)| {
            let ticket = self.session.ost(self.layout().object(stripe).0).numbers.take();
            let request = |capability: Capability| oss::Punch {
                id: id_for(&ticket, &capability),
                capability,
                stripe,
                bytes: 0..0,
                size,
                stamp,
            };
            self.call_in(Some(generation), stripe, Access::Write, &mut None, request).await?;
            self.state.lock().writes.sizes.learn(stripe, generation, size);
            Ok(())
        };
        Box::pin(try_join_all(lacking.into_iter().map(raise))).await.map(drop)
    }

    /// Takes `bytes` of the grant of `stripe`'s OST, unless the whole grant is smaller. If earlier
    /// writes hold the grant, it waits for them, since writing through would send partial checksum blocks.
    pub(super) async fn reserve(&self, stripe: u16, bytes: u64) -> Option<Reservation> {
        let account = self.session.ost(self.layout().object(stripe).0);
        loop {
            let now = Instant::now();
            if account.needs_grant(now) {
                let request =
                    |capability| oss::Grant { capability, buffered_bytes: account.buffered_bytes() };
                let granted = Box::pin(self.call(stripe, Access::Write, &mut None, request)).await;
                account.granted(granted.unwrap_or(0), now);
            }
            let released = account.released();
            match account.reserve(bytes) {
                Ok(reservation) => return Some(reservation),
                Err(Shortage::Grant) => return None,
                Err(Shortage::InUse) => {}
            }
            self.session.sending_meanwhile(released).await;
        }
    }

    /// The file according to its objects.
    pub(super) async fn stored(&self) -> Result<ObjectStat> {
        let stat = async |stripe| {
            self.call(stripe, Access::Read, &mut None, |capability| oss::Stat { capability, stripe }).await
        };
        Ok(ObjectStat::of_file(
            self.layout(),
            &try_join_all((0..self.layout().stripe_count()).map(stat)).await?,
        ))
    }
}
