//! The operations that make and end clients and sessions.

use std::sync::Arc;

use crate::Role;
use crate::back_channel::{BackChannel, Callee};
use crate::compound::Compound;
use crate::connection::SMALL_MESSAGE;
use crate::peers::{MAX_PEERS, MAX_SESSIONS, MAX_SESSIONS_OF_ONE, Peer};
use crate::protocol::{MAX_MESSAGE, OPAQUE_LIMIT, Result, Status};
use crate::slots::{Channel, Session};
use crate::xdr::{Reader, Writer};

const USE_PNFS_MDS: u32 = 0x2_0000;
const USE_PNFS_DS: u32 = 0x4_0000;
const UPDATE_CONFIRMED: u32 = 0x4000_0000;
const CONFIRMED: u32 = 0x8000_0000;
const CLIENT_FLAGS: u32 = 0x4007_0103;
const CONN_BACK_CHAN: u32 = 2;

const FORE: Channel = Channel {
    request_bytes: MAX_MESSAGE,
    reply_bytes: MAX_MESSAGE,
    kept_bytes: SMALL_MESSAGE / 2,
    operations: 32,
    slots: 64,
};
/// The server may not lower the operations and the slots that a client offers for callbacks. It uses one slot.
const BACK: Channel = Channel {
    request_bytes: 4096,
    reply_bytes: MAX_MESSAGE,
    kept_bytes: 0,
    operations: usize::MAX,
    slots: usize::MAX,
};
/// No less would hold an OPEN, its reply, or the recall of a layout.
const LEAST_MESSAGE: usize = 256;
/// SEQUENCE or CB_SEQUENCE, and one that does something.
const LEAST_OPERATIONS: usize = 2;

impl Channel {
    /// The lower of what is asked for and of `self`.
    fn agree(self, args: &mut Reader) -> Result<Self> {
        let _padding = args.u32()?;
        let mut lower = |ours: usize| args.size().map(|theirs| theirs.min(ours));
        let agreed = Self {
            request_bytes: lower(self.request_bytes)?,
            reply_bytes: lower(self.reply_bytes)?,
            kept_bytes: lower(self.kept_bytes)?,
            operations: lower(self.operations)?,
            slots: lower(self.slots)?,
        };
        let _rdma_depth = args.bool()?.then(|| args.u32()).transpose()?;
        Ok(agreed)
    }

    fn holds_a_call(self) -> bool {
        self.request_bytes.min(self.reply_bytes) >= LEAST_MESSAGE && self.operations >= LEAST_OPERATIONS
    }

    fn write(self, out: &mut Writer) {
        out.u32(0)
            .size(self.request_bytes)
            .size(self.reply_bytes)
            .size(self.kept_bytes)
            .size(self.operations)
            .size(self.slots)
            .u32(0);
    }
}

impl Compound<'_> {
    pub(crate) fn exchange_id(&mut self) -> Result<()> {
        let server = self.server;
        let args = &mut self.args;
        let uid = self.who.uid;
        let verifier = args.u64()?;
        let name = args.opaque(OPAQUE_LIMIT)?;
        let flags = args.u32()?;
        // Both kinds of state protection need RPCSEC_GSS.
        [Ok(()), Err(Status::Inval), Err(Status::EncrAlgUnsupp)][args.below(3)? as usize]?;
        if args.bool()? {
            let _implementation =
                (args.opaque(OPAQUE_LIMIT)?, args.opaque(OPAQUE_LIMIT)?, args.fixed::<12>()?);
        }
        Status::Inval.unless(flags & !CLIENT_FLAGS == 0)?;

        let mut peers = server.peers.lock();
        let known = peers.with_name(&name, true);
        if flags & UPDATE_CONFIRMED != 0 {
            let known = known.as_ref().ok_or(Status::Noent)?;
            Status::NotSame.unless(known.verifier == verifier)?;
            Status::Perm.unless(known.uid == uid)?;
        }
        let (peer, confirmed) = match known {
            Some(known) if (known.uid, known.verifier) == (uid, verifier) => (known, CONFIRMED),
            known => {
                // A client that has restarted keeps its old record until the new one is confirmed. Another principal's
                // record goes at once, or it could gain state that the confirmation would destroy.
                if let Some(other) = known.filter(|known| known.uid != uid) {
                    Status::ClidInuse.unless(!peers.has_state(&other))?;
                    peers.remove(&other);
                }
                if let Some(unconfirmed) = peers.with_name(&name, false) {
                    peers.remove(&unconfirmed);
                }
                Status::Delay.unless(peers.all().len() < MAX_PEERS)?;
                let peer = Peer::new(server.env.random(), name.to_vec(), verifier, uid);
                peers.enter(&peer, false);
                (peer, 0)
            }
        };
        let role = if server.role == Role::Data { USE_PNFS_DS } else { USE_PNFS_MDS };
        let next = peer.state.lock().created.0.wrapping_add(1);
        self.out.u64(peer.id).u32(next).u32(role | confirmed).u32(0);
        self.out.u64(0).opaque(server.name.as_bytes()).opaque(server.name.as_bytes()).u32(0);
        Ok(())
    }

    pub(crate) fn create_session(&mut self) -> Result<()> {
        let server = self.server;
        let args = &mut self.args;
        let client = args.u64()?;
        let sequence = args.u32()?;
        let flags = args.u32()?;
        let fore = FORE.agree(args)?;
        let back = BACK.agree(args)?;
        let callee = Callee::read(args)?;
        let mut peers = server.peers.lock();
        let peer = peers.with_id(client)?;
        let mut state = peer.state.lock();
        if let (last, Some(result)) = &state.created
            && *last == sequence
        {
            self.out.fixed(result);
            return Ok(());
        }
        Status::SeqMisordered.unless(sequence == state.created.0.wrapping_add(1))?;
        Status::ClidInuse.unless(state.is_confirmed() || peer.uid == self.who.uid)?;
        Status::Inval.unless(flags < 8)?;
        let wants_callbacks = flags & CONN_BACK_CHAN != 0;
        Status::Toosmall.unless(fore.holds_a_call() && fore.slots > 0)?;
        Status::Toosmall.unless(back.holds_a_call() && (back.slots > 0 || !wants_callbacks))?;
        Status::Nospc.unless(
            peers.sessions.len() < MAX_SESSIONS && peers.sessions_of(client).count() < MAX_SESSIONS_OF_ONE,
        )?;

        let callee = callee.filter(|_| server.role == Role::Metadata && back.slots > 0);
        let id = (u128::from(client) << 64 | u128::from(server.env.random::<u64>())).to_be_bytes();
        let channel = BackChannel::new(callee);
        let calls_back = wants_callbacks && channel.bind(self.link);
        let mut result = Writer::default();
        result.fixed(&id).u32(sequence).u32(if calls_back { CONN_BACK_CHAN } else { 0 });
        [fore, back].into_iter().for_each(|channel| channel.write(&mut result));
        self.out.fixed(&result.to_vec());
        state.created = (sequence, Some(result.to_vec()));
        drop(state);
        peer.renew();
        peers.enter(&peer, true);
        peers.sessions.insert(id, Arc::new(Session::new(id, peer, fore, channel)));
        Ok(())
    }

    pub(crate) fn destroy_session(&mut self) -> Result<()> {
        let id = self.args.fixed()?;
        Status::NotOnlyOp
            .unless(self.left == 0 || self.turn.as_ref().is_none_or(|turn| turn.session.id != id))?;
        self.server.peers.lock().sessions.remove(&id).map(drop).ok_or(Status::Badsession)
    }

    pub(crate) fn destroy_client(&mut self) -> Result<()> {
        let id = self.args.u64()?;
        let mut peers = self.server.peers.lock();
        let peer = peers.with_id(id)?;
        Status::ClientidBusy.unless(!peers.has_state(&peer))?;
        peers.remove(&peer);
        Ok(())
    }

    /// Any connection may carry requests, so only the back channel needs binding.
    pub(crate) fn bind_connection(&mut self) -> Result<()> {
        let id = self.args.fixed()?;
        let direction = self.args.u32()?;
        let _rdma = self.args.bool()?;
        Status::NotOnlyOp.unless(self.turn.is_none())?;
        let session = self.server.peers.lock().session(id)?;
        let granted = match direction {
            2 | 3 | 7 if session.back.bind(self.link) => direction.min(3),
            1 | 3 => 1,
            2 | 7 => return Err(Status::Inval),
            _ => return Err(Status::Badxdr),
        };
        self.out.fixed(&id).u32(granted).bool(false);
        Ok(())
    }

    pub(crate) fn control_back_channel(&mut self) -> Result<()> {
        let callee = Callee::read(&mut self.args)?.ok_or(Status::Noent)?;
        self.turn.iter().for_each(|turn| turn.session.back.redirect(callee.clone()));
        Ok(())
    }

    pub(crate) fn reclaim_complete(&mut self) -> Result<()> {
        // That of one file system follows a migration, of which there is none.
        if self.args.bool()? {
            return self.fid().map(drop);
        }
        Status::CompleteAlready.unless(!std::mem::replace(&mut self.peer()?.state.lock().has_reclaimed, true))
    }

    /// Whether the client may now reclaim state, or else ask for new.
    pub(crate) fn check_phase(&self, reclaims: bool) -> Result<()> {
        let done = self.peer()?.state.lock().has_reclaimed;
        if reclaims {
            Status::NoGrace.unless(!done && self.server.in_grace())
        } else {
            Status::Grace.unless(done)
        }
    }
}
