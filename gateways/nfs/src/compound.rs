//! The COMPOUND procedure: its operations in turn, and what they pass on to each other.

use std::sync::Arc;

use sheen_client::gateway::{ClientExt, Credentials};
use sheen_client::{Fid, Namespace};

use crate::connection::{Link, Permits, SMALL_MESSAGE};
use crate::peers::Peer;
use crate::protocol::{MAX_MESSAGE, OPAQUE_LIMIT, Result, Status, op};
use crate::reply_size::{self, MAX_ERROR_BYTES, ReplyLimits};
use crate::rpc::{self, Refusal};
use crate::seals::{MAX_HANDLE, StateId, Ticket};
use crate::slots::{Entered, Turn};
use crate::xdr::{Reader, Writer};
use crate::{Role, Server};

/// The operations that need no session, if they come alone.
const SESSIONLESS: [u32; 5] = [
    op::EXCHANGE_ID,
    op::CREATE_SESSION,
    op::DESTROY_SESSION,
    op::DESTROY_CLIENTID,
    op::BIND_CONN_TO_SESSION,
];
/// The others that a data server has.
const OF_DATA_SERVERS: [u32; 9] = [
    op::SEQUENCE,
    op::BACKCHANNEL_CTL,
    op::RECLAIM_COMPLETE,
    op::SET_SSV,
    op::SECINFO_NO_NAME,
    op::PUTFH,
    op::READ,
    op::WRITE,
    op::COMMIT,
];

/// OPEN_CONFIRM, RENEW, SETCLIENTID, SETCLIENTID_CONFIRM and RELEASE_LOCKOWNER, which are unsupported even in a retry.
const ONLY_IN_4_0: [u32; 5] = [20, 30, 35, 36, 39];

/// A current or saved file handle.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) fid: Fid,
    pub(crate) stateid: Option<StateId>,
    /// Only a data server's handle has one.
    pub(crate) ticket: Option<Ticket>,
}

pub(crate) struct Compound<'a> {
    pub(crate) server: &'a Arc<Server>,
    pub(crate) link: &'a Arc<Link>,
    /// After squashing.
    pub(crate) who: Credentials,
    pub(crate) args: Reader,
    pub(crate) out: Writer,
    pub(crate) turn: Option<Turn>,
    pub(crate) current: Option<Place>,
    pub(crate) saved: Option<Place>,
    /// The operations after this one.
    pub(crate) left: u32,
    pub(crate) has_opened: bool,
    /// Whether the error that an operation is about to give comes with what it has written.
    pub(crate) error_has_body: bool,
    memory: Permits,
}

impl Compound<'_> {
    pub(crate) fn namespace(&self) -> Namespace {
        self.server.client.namespace_for(self.who.clone())
    }

    pub(crate) fn peer(&self) -> Result<Arc<Peer>> {
        self.turn.as_ref().map(|turn| turn.session.peer.clone()).ok_or(Status::OpNotInSession)
    }

    pub(crate) fn fid(&self) -> Result<Fid> {
        self.current.map(|place| place.fid).ok_or(Status::Nofilehandle)
    }

    /// The current file, which is about to be changed.
    pub(crate) fn fid_to_change(&self) -> Result<Fid> {
        let fid = self.fid()?;
        Status::Rofs.unless(!self.link.export.read_only && !fid.is_read_only()).map(|()| fid)
    }

    pub(crate) fn go_to(&mut self, fid: Fid) {
        self.current = Some(Place { fid, stateid: None, ticket: None });
    }

    pub(crate) fn stateid(&mut self) -> Result<StateId> {
        match StateId::read(&mut self.args)? {
            StateId::CURRENT => self.current.and_then(|place| place.stateid).ok_or(Status::BadStateid),
            stateid => Ok(stateid),
        }
    }

    /// Sends a stateid, and makes it the current one.
    pub(crate) fn give(&mut self, stateid: StateId) {
        stateid.write(&mut self.out);
        self.current.iter_mut().for_each(|place| place.stateid = Some(stateid));
    }

    fn limits(&self) -> ReplyLimits {
        self.turn.as_ref().map_or(ReplyLimits::SESSIONLESS, |turn| turn.limits)
    }

    /// How many more bytes this operation's result may have.
    pub(crate) fn room(&self) -> usize {
        let reserved = if self.left > 0 { MAX_ERROR_BYTES } else { 0 };
        self.limits().reply_bytes.saturating_sub(self.out.byte_count() + reserved)
    }

    /// Fails unless the reply can take `bytes` more.
    pub(crate) fn check_room(&self, bytes: usize) -> Result<()> {
        self.limits().check(self.out.byte_count().saturating_add(bytes))
    }

    /// The error for a result that needs more than [`Self::room`].
    pub(crate) fn too_big(&self) -> Status {
        if self.limits().cached_bytes.is_some() { Status::RepTooBigToCache } else { Status::RepTooBig }
    }

    /// What an error of the next operation would take. This one's arguments must have been read.
    pub(crate) fn next_error_bytes(&self) -> usize {
        let next = self.args.0.first_chunk().copied().map(u32::from_be_bytes);
        if self.left > 0 { reply_size::error_bytes(next) } else { 0 }
    }

    /// Waits for the memory for `bytes` more. It waits only once, or two calls could each hold what the other needs.
    pub(crate) async fn make_room(&mut self, bytes: usize) {
        if self.memory.is_empty() && self.out.byte_count() + bytes > SMALL_MESSAGE {
            self.memory = self
                .link
                .room_for_reply(if self.left == 0 { bytes.min(MAX_MESSAGE) } else { MAX_MESSAGE })
                .await;
        }
    }

    fn put_handle(&mut self) -> Result<()> {
        let handle = Reader(self.args.opaque(MAX_HANDLE)?);
        let seals = &self.server.seals;
        match self.server.role {
            Role::Metadata => seals.open_handle(handle).map(|fid| self.go_to(fid)),
            Role::Data => seals.open_data_handle(handle, self.server.now()).map(|ticket| {
                self.current = Some(Place { fid: ticket.fid, stateid: None, ticket: Some(ticket) });
            }),
        }
    }

    async fn operate(&mut self, operation: u32) -> Result<()> {
        match self.turn {
            Some(_) => Status::SequencePos.unless(operation != op::SEQUENCE)?,
            None if SESSIONLESS.contains(&operation) => Status::NotOnlyOp.unless(self.left == 0)?,
            None => return Err(Status::OpNotInSession),
        }
        let served = self.server.role == Role::Metadata
            || SESSIONLESS.contains(&operation)
            || OF_DATA_SERVERS.contains(&operation);
        Status::Notsupp.unless(served)?;
        let timer = crate::metering::kind(operation).map(|op| self.server.client.meters().calls.begin(op));
        let outcome = match operation {
            op::PUTFH => self.put_handle(),
            op::READ => self.read().await,
            op::WRITE => self.write().await,
            _ => Box::pin(self.operate_rarely(operation)).await,
        };
        if let (Some(timer), Err(Status::Io | Status::Nospc)) = (timer, outcome) {
            timer.fail();
        }
        outcome
    }

    async fn operate_rarely(&mut self, operation: u32) -> Result<()> {
        match operation {
            op::EXCHANGE_ID => self.exchange_id(),
            op::CREATE_SESSION => self.create_session(),
            op::DESTROY_SESSION => self.destroy_session(),
            op::DESTROY_CLIENTID => self.destroy_client(),
            op::BIND_CONN_TO_SESSION => self.bind_connection(),
            op::BACKCHANNEL_CTL => self.control_back_channel(),
            op::RECLAIM_COMPLETE => self.reclaim_complete(),
            // No client can have asked for the protection that it belongs to.
            op::SET_SSV => Err(Status::Inval),

            op::PUTROOTFH | op::PUTPUBFH => Ok(()).inspect(|()| self.go_to(Fid::ROOT)),
            op::GETFH => self.fid().map(|fid| _ = self.out.opaque(&self.server.seals.handle(fid))),
            op::SAVEFH => self.fid().map(|_| self.saved = self.current),
            op::RESTOREFH => self.saved.map(|saved| self.current = Some(saved)).ok_or(Status::Nofilehandle),

            op::ACCESS => self.access().await,
            op::GETATTR => self.get_attributes().await,
            op::SETATTR => self.set_attributes().await,
            op::VERIFY => Status::NotSame.unless(self.attributes_match().await?),
            op::NVERIFY => Status::Same.unless(!self.attributes_match().await?),

            op::LOOKUP => self.look_up().await,
            op::LOOKUPP => self.look_up_parent().await,
            op::SECINFO | op::SECINFO_NO_NAME => self.security(operation).await,
            op::READDIR => self.list().await,
            op::READLINK => self.read_link().await,
            op::CREATE => self.create().await,
            op::LINK => self.link().await,
            op::REMOVE => self.remove().await,
            op::RENAME => self.rename().await,

            op::OPEN => self.open().await,
            op::OPEN_DOWNGRADE => self.downgrade(),
            op::CLOSE => self.close().await,
            op::COMMIT => self.commit().await,
            op::TEST_STATEID => self.test_stateids(),
            op::FREE_STATEID => self.free_stateid(),
            op::LOCK => self.lock().await,
            op::LOCKT => self.test_lock().await,
            op::LOCKU => self.unlock().await,

            op::LAYOUTGET => self.get_layout().await,
            op::GETDEVICEINFO => self.device_info(),
            op::LAYOUTCOMMIT => self.commit_layout(),
            op::LAYOUTRETURN => self.return_layout(),
            _ => Err(Status::Notsupp),
        }
    }

    /// Carries out an operation, and keeps the reply within its limits.
    async fn operate_within_limits(&mut self, operation: u32) -> Result<()> {
        let reservation = reply_size::reservation(operation, self.left, &self.server.name);
        if let Some(bytes) = reservation {
            self.check_room(bytes)?;
        }
        let start = self.out.byte_count();
        let outcome = self.operate(operation).await;
        let next_bytes = match outcome {
            Ok(()) => self.next_error_bytes(),
            Err(_) if self.error_has_body => 0,
            Err(error) => return Err(error),
        };
        debug_assert!(
            reservation.is_none_or(|bytes| self.out.byte_count() + next_bytes <= start + bytes),
            "the operation {operation} outgrew its reservation"
        );
        if let Err(error) = self.check_room(next_bytes) {
            self.error_has_body = false;
            return Err(error);
        }
        outcome
    }

    /// Writes the results, and returns how many there are and the last one's status, unless the call is a retry.
    async fn run(&mut self, request_bytes: usize) -> Result<(u32, Result<()>), Vec<u8>> {
        let mut count = 0;
        let mut outcome = Ok(());
        let mut repeated = false;
        while outcome.is_ok() && self.left > 0 {
            count += 1;
            self.left -= 1;
            self.error_has_body = false;
            let operation = self
                .args
                .u32()
                .and_then(|number| Status::OpIllegal.unless((3..=58).contains(&number)).map(|()| number));
            let status = self.out.u32(operation.unwrap_or(op::ILLEGAL)).reserve();
            let body = self.out.mark();
            outcome = match operation {
                Ok(op::SEQUENCE) if count == 1 => match self.sequence(request_bytes) {
                    Ok(Entered::Answered(reply)) => return Err(reply),
                    entered => entered.map(|entered| repeated = matches!(entered, Entered::Forgotten)),
                },
                Ok(operation) if repeated && ONLY_IN_4_0.contains(&operation) => Err(Status::Notsupp),
                Ok(_) if repeated => Err(Status::RetryUncachedRep),
                Ok(operation) => self.operate_within_limits(operation).await,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                if !self.error_has_body {
                    self.out.rewind(body);
                }
                self.out.patch(status, error as u32);
                if operation == Ok(op::SETATTR) {
                    self.out.bitmap(0);
                }
                tracing::debug!(
                    "answering {error:?} to the NFS operation {}",
                    operation.unwrap_or(op::ILLEGAL)
                );
            }
        }
        Ok((count, outcome))
    }
}

/// `request_bytes` counts what was too long to keep as well.
pub(crate) async fn answer(
    server: &Arc<Server>,
    link: &Arc<Link>,
    xid: u32,
    who: Option<Credentials>,
    mut args: Reader,
    request_bytes: usize,
) -> (Writer, Permits) {
    let (Ok(tag), Ok(minor_version), Ok(left)) = (args.opaque(OPAQUE_LIMIT), args.u32(), args.u32()) else {
        return (rpc::refused(xid, Refusal::Garbage), Permits::new());
    };
    let mut out = rpc::accepted(xid);
    let who = link.export.squash(who);
    let status = out.reserve();
    let count = out.opaque(&tag).reserve();
    let mut compound = Compound {
        server,
        link,
        who,
        args,
        out,
        turn: Default::default(),
        current: Default::default(),
        saved: Default::default(),
        left,
        has_opened: Default::default(),
        error_has_body: Default::default(),
        memory: Default::default(),
    };
    let ran = if minor_version == 1 {
        compound.run(request_bytes).await
    } else {
        Ok((0, Err(Status::MinorVersMismatch)))
    };
    let Compound { mut out, turn, memory, .. } = compound;
    match ran {
        Ok((results, outcome)) => {
            out.patch(count, results);
            out.patch(status, outcome.err().map_or(0, |error| error as u32));
            turn.into_iter().for_each(|turn| turn.finish(&out));
        }
        Err(earlier) => {
            out.rewind(status);
            out.fixed(&earlier);
        }
    }
    (out, memory)
}
