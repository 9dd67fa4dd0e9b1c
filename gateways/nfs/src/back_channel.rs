//! Calling a client, over a connection that it has made, with one slot.

use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use sheen_client::gateway::Credentials;

use crate::Server;
use crate::connection::Link;
use crate::protocol::{OPAQUE_LIMIT, Result, Status};
use crate::rpc::{self, AUTH_NONE, AUTH_SYS};
use crate::xdr::{Reader, Writer};

const CB_SEQUENCE: u32 = 11;
const RPCSEC_GSS: u32 = 6;

/// The program to call, and as whom.
#[derive(Clone)]
pub(crate) struct Callee(u32, Option<Credentials>);

pub(crate) struct BackChannel {
    callee: Mutex<Option<Callee>>,
    link: Mutex<Option<Weak<Link>>>,
    /// The slot, with the number of its last call.
    sequence: tokio::sync::Mutex<u32>,
}

impl Callee {
    /// There is none if the client takes no flavour that is spoken here.
    pub(crate) fn read(args: &mut Reader) -> Result<Option<Self>> {
        let program = args.u32()?;
        let mut who = None;
        for _ in 0..args.u32()? {
            match args.u32()? {
                AUTH_NONE => who = who.or(Some(None)),
                AUTH_SYS => who = Some(Some(rpc::system_credentials(args)?)),
                RPCSEC_GSS => drop((args.u32()?, args.opaque(OPAQUE_LIMIT)?, args.opaque(OPAQUE_LIMIT)?)),
                _ => return Err(Status::Badxdr),
            }
        }
        Ok(who.map(|who| Self(program, who)))
    }
}

impl BackChannel {
    pub(crate) fn new(callee: Option<Callee>) -> Self {
        Self { callee: Mutex::new(callee), link: Mutex::default(), sequence: Default::default() }
    }

    /// Returns whether there is anyone to call.
    pub(crate) fn bind(&self, link: &Arc<Link>) -> bool {
        self.callee.lock().is_some().then(|| *self.link.lock() = Some(Arc::downgrade(link))).is_some()
    }

    pub(crate) fn redirect(&self, callee: Callee) {
        *self.callee.lock() = Some(callee);
    }

    fn link(&self) -> Option<Arc<Link>> {
        self.link.lock().as_ref()?.upgrade().filter(|link| link.is_open())
    }

    /// Whether it has lost its connection.
    pub(crate) fn is_broken(&self) -> bool {
        let bound = self.link.lock().is_some();
        bound && self.link().is_none()
    }
}

/// The status of the CB_SEQUENCE, and that of the whole call.
fn statuses(mut reply: Reader) -> Result<(u32, u32)> {
    rpc::reply(&mut reply)?;
    let whole = reply.u32()?;
    let _tag = reply.opaque(OPAQUE_LIMIT)?;
    let _count = reply.u32()?;
    let _operation = reply.u32()?;
    Ok((reply.u32()?, whole))
}

impl Server {
    /// Sends one operation to a client, once, and returns its status if the client has got as far as that.
    pub(crate) async fn call_back(&self, peer: u64, operation: &Writer) -> Option<u32> {
        let session =
            self.peers.lock().sessions_of(peer).find(|session| session.back.link().is_some())?.clone();
        let mut sequence = session.back.sequence.lock().await;
        let link = session.back.link()?;
        let Callee(program, who) = session.back.callee.lock().clone()?;
        let xid = self.env.random();
        let mut call = rpc::compound_call(xid, program, 1, who.as_ref());
        call.opaque(&[]).u32(1).u32(0).u32(2);
        call.u32(CB_SEQUENCE)
            .fixed(&session.id)
            .u32(sequence.wrapping_add(1))
            .u32(0)
            .u32(0)
            .bool(false)
            .u32(0);
        call.fixed(&operation.to_vec());
        let (entered, whole) = statuses(link.call(xid, call).await?).ok()?;
        // The last two say that an earlier call with this number arrived after all.
        if [0, Status::RetryUncachedRep as u32, Status::SeqFalseRetry as u32].contains(&entered) {
            *sequence = sequence.wrapping_add(1);
        }
        (entered == 0).then_some(whole)
    }
}
