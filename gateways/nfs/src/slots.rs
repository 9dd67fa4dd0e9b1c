//! A session's slots, which have each request carried out at most once.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::back_channel::BackChannel;
use crate::compound::Compound;
use crate::peers::Peer;
use crate::protocol::{Result, Status};
use crate::reply_size::{ReplyLimits, SEQUENCE_BYTES};
use crate::rpc::REPLY_HEADER;
use crate::xdr::Writer;

/// How much of a request's start tells a retry from another request.
const FINGERPRINT_BYTES: usize = 512;
const CB_PATH_DOWN_SESSION: u32 = 0x200;

pub(crate) type SessionId = [u8; 16];

/// The limits of one direction.
#[derive(Clone, Copy)]
pub(crate) struct Channel {
    pub(crate) request_bytes: usize,
    pub(crate) reply_bytes: usize,
    pub(crate) kept_bytes: usize,
    pub(crate) operations: usize,
    pub(crate) slots: usize,
}

pub(crate) struct Session {
    pub(crate) id: SessionId,
    pub(crate) peer: Arc<Peer>,
    pub(crate) channel: Channel,
    slots: Mutex<Vec<Slot>>,
    pub(crate) back: BackChannel,
}

#[derive(Clone, Default)]
struct Slot {
    sequence: u32,
    /// That of its last request, if it has had one.
    fingerprint: Option<blake3::Hash>,
    busy: bool,
    reply: Option<Vec<u8>>,
}

/// A request's hold on its slot.
pub(crate) struct Turn {
    pub(crate) session: Arc<Session>,
    slot: usize,
    pub(crate) limits: ReplyLimits,
}

pub(crate) enum Entered {
    New,
    /// It is a retry, and this was the reply.
    Answered(Vec<u8>),
    /// It is a retry, and the reply was not kept.
    Forgotten,
}

impl Session {
    pub(crate) fn new(id: SessionId, peer: Arc<Peer>, channel: Channel, back: BackChannel) -> Self {
        Self { id, peer, channel, slots: Mutex::new(vec![Slot::default(); channel.slots]), back }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.slots.lock().iter().any(|slot| slot.busy)
    }

    fn enter(&self, slot: usize, sequence: u32, fingerprint: blake3::Hash) -> Result<Entered> {
        let mut slots = self.slots.lock();
        let slot = slots.get_mut(slot).ok_or(Status::Badslot)?;
        if let Some(earlier) = slot.fingerprint.filter(|_| sequence == slot.sequence) {
            Status::Delay.unless(!slot.busy)?;
            Status::SeqFalseRetry.unless(earlier == fingerprint)?;
            return Ok(slot.reply.clone().map_or(Entered::Forgotten, Entered::Answered));
        }
        Status::SeqMisordered.unless(sequence == slot.sequence.wrapping_add(1) && !slot.busy)?;
        *slot = Slot { sequence, fingerprint: Some(fingerprint), busy: true, reply: None };
        Ok(Entered::New)
    }
}

impl Turn {
    /// Keeps any reply that is short enough.
    pub(crate) fn finish(self, reply: &Writer) {
        let kept = (reply.byte_count() <= self.session.channel.kept_bytes)
            .then(|| reply.to_vec().split_off(REPLY_HEADER));
        debug_assert!(kept.is_some() || self.limits.cached_bytes.is_none(), "a reply outgrew the cache");
        let slot = &mut self.session.slots.lock()[self.slot];
        slot.busy = false;
        slot.reply = kept;
        self.session.peer.renew();
    }
}

impl Compound<'_> {
    pub(crate) fn sequence(&mut self, request_bytes: usize) -> Result<Entered> {
        let args = &mut self.args;
        let id = args.fixed()?;
        let sequence = args.u32()?;
        let slot = args.size()?;
        let _highest = args.u32()?;
        let must_keep = args.bool()?;
        let session = self.server.peers.lock().session(id)?;
        Status::ReqTooBig.unless(request_bytes <= session.channel.request_bytes)?;
        Status::TooManyOps.unless((self.left as usize) < session.channel.operations)?;
        let limits = ReplyLimits {
            reply_bytes: session.channel.reply_bytes,
            cached_bytes: must_keep.then_some(session.channel.kept_bytes),
        };
        // An error of SEQUENCE must leave the slot as it was.
        limits.check(self.out.byte_count() + SEQUENCE_BYTES + self.next_error_bytes())?;
        let mut fingerprint = blake3::Hasher::new();
        fingerprint
            .update(&self.who.uid.to_be_bytes())
            .update(&self.args.0[..self.args.0.len().min(FINGERPRINT_BYTES)]);
        let entered = session.enter(slot, sequence, fingerprint.finalize())?;
        session.peer.renew();
        let highest = session.channel.slots - 1;
        let flags = if session.back.is_broken() { CB_PATH_DOWN_SESSION } else { 0 };
        self.out.fixed(&id).u32(sequence).size(slot).size(highest).size(highest).u32(flags);
        if let Entered::New = entered {
            self.turn = Some(Turn { session, slot, limits });
        }
        Ok(entered)
    }
}
