//! One connection: reading calls as far as memory allows, and sending replies and callbacks.
//!
//! A call runs to its end even if its connection breaks, so that its slot has the reply for the retry.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::protocol::MAX_MESSAGE;
use crate::rpc::{self, Fragment, Procedure, Refusal};
use crate::server::LEASE;
use crate::xdr::{Reader, Writer};
use crate::{Export, Server, compound};

const MAX_CONNECTIONS: usize = 16_384;
/// So many of the clients that no export admits are told so at a time. Each gets a few short messages.
const MAX_UNADMITTED: usize = 64;
const STRANGER_BYTES: usize = 1024;
const STRANGER_PATIENCE: Duration = Duration::from_secs(5);
/// The calls of one connection that are unanswered.
const MAX_CALLS: usize = 128;
/// A longer message takes its memory from a budget.
pub(crate) const SMALL_MESSAGE: usize = 8 << 10;
const SERVER_BYTES: usize = 64 << 20;
const CONNECTION_BYTES: usize = 24 << 20;
/// A message that takes longer to arrive or to leave ends its connection.
const STALL_LIMIT: Duration = Duration::from_secs(30);
const CALLBACK_PATIENCE: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// What a server's connections share. Calls and replies have budgets apart, since a call waits for the second while it
/// holds the first.
pub(crate) struct Budgets {
    connections: Semaphore,
    unadmitted: Semaphore,
    calls: Arc<Semaphore>,
    replies: Arc<Semaphore>,
    logged: Mutex<Option<Instant>>,
}

impl Default for Budgets {
    fn default() -> Self {
        let [calls, replies] = [SERVER_BYTES; 2].map(|bytes| Arc::new(Semaphore::new(bytes)));
        let [connections, unadmitted] = [MAX_CONNECTIONS, MAX_UNADMITTED].map(Semaphore::new);
        Self { connections, unadmitted, calls, replies, logged: Mutex::default() }
    }
}

impl Budgets {
    pub(crate) fn is_exhausted(&self) -> bool {
        self.calls.available_permits() < MAX_MESSAGE
    }
}

/// Memory and credits, which go back when this is dropped.
pub(crate) type Permits = Vec<OwnedSemaphorePermit>;

/// The sending end.
pub(crate) struct Link {
    pub(crate) export: Export,
    outgoing: mpsc::UnboundedSender<(Writer, Permits)>,
    /// This connection's share of the budget for replies, and that budget.
    replies: [Arc<Semaphore>; 2],
    callbacks: Mutex<BTreeMap<u32, oneshot::Sender<Reader>>>,
}

async fn take(budgets: [&Arc<Semaphore>; 2], bytes: usize) -> Permits {
    let mut permits = Permits::new();
    for budget in budgets {
        permits.extend(budget.clone().acquire_many_owned(bytes.try_into().expect("at most a message")).await);
    }
    permits
}

impl Link {
    pub(crate) fn is_open(&self) -> bool {
        !self.outgoing.is_closed()
    }

    pub(crate) async fn room_for_reply(&self, bytes: usize) -> Permits {
        take(self.replies.each_ref(), bytes).await
    }

    /// Sends a call to the client, and returns its reply after the xid and the type.
    pub(crate) async fn call(&self, xid: u32, message: Writer) -> Option<Reader> {
        let (answer, answered) = oneshot::channel();
        self.callbacks.lock().insert(xid, answer);
        let _ = self.outgoing.send((message, Permits::new()));
        let reply = tokio::select! {
            biased;
            reply = timeout(CALLBACK_PATIENCE, answered) => reply.ok().and_then(Result::ok),
            () = self.outgoing.closed() => None,
        };
        self.callbacks.lock().remove(&xid);
        reply
    }
}

fn opening(message: &mut Reader) -> io::Result<(u32, u32)> {
    message
        .u32()
        .and_then(|xid| Ok((xid, message.below(2)?)))
        .map_err(|_| io::Error::other("it does not speak RPC"))
}

async fn turn_away(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    complain: impl Fn(),
) -> io::Result<()> {
    // Linux first calls the null procedure, and tries a refused call three times.
    for _ in 0..8 {
        let mut message =
            Reader(Fragment::read(&mut reader).await?.record(&mut reader, STRANGER_BYTES).await?.0);
        complain();
        let reply = match (opening(&mut message)?.0, rpc::call(&mut message)) {
            (xid, Ok(Procedure::Null)) => rpc::accepted(xid),
            (xid, other) => rpc::refused(xid, other.err().unwrap_or(Refusal::WeakCredentials)),
        };
        rpc::send(&mut writer, &[&reply]).await?;
    }
    Ok(())
}

async fn receive(server: &Arc<Server>, link: &Arc<Link>, reader: impl AsyncRead + Unpin) -> io::Result<()> {
    let [credits, share] = [MAX_CALLS, CONNECTION_BYTES].map(|count| Arc::new(Semaphore::new(count)));
    let mut reader = BufReader::with_capacity(4096, reader);
    loop {
        let credit = credits.clone().acquire_owned().await;
        let first = timeout(4 * LEASE, Fragment::read(&mut reader)).await??;
        // Of a message that is too long, only the start is kept, for its error.
        let room = match first.len {
            len if len > MAX_MESSAGE => SMALL_MESSAGE,
            len if first.last => len,
            _ => MAX_MESSAGE,
        };
        let memory = if room > SMALL_MESSAGE {
            take([&share, &server.budgets.calls], room).await
        } else {
            Permits::new()
        };
        let (message, len) = timeout(STALL_LIMIT, first.record(&mut reader, room)).await??;
        let mut message = Reader(message);
        let (xid, kind) = opening(&mut message)?;
        if kind == rpc::REPLY {
            link.callbacks.lock().remove(&xid).map(|awaited| awaited.send(message));
            continue;
        }
        let own = server.clone();
        let link = link.clone();
        server.env.spawn(async move {
            let (reply, mut permits) = match rpc::call(&mut message) {
                Ok(Procedure::Compound(who)) => compound::answer(&own, &link, xid, who, message, len).await,
                Ok(Procedure::Null) => (rpc::accepted(xid), Permits::new()),
                Err(refusal) => (rpc::refused(xid, refusal), Permits::new()),
            };
            drop(memory);
            permits.extend(credit);
            let _ = link.outgoing.send((reply, permits));
        });
    }
}

async fn transmit(
    mut outgoing: mpsc::UnboundedReceiver<(Writer, Permits)>,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    while let Some(first) = outgoing.recv().await {
        let mut batch = vec![first];
        // A batch ends with its first long message, whose memory so goes home as soon as it is sent.
        while batch.last().is_some_and(|(last, _)| last.byte_count() <= SMALL_MESSAGE)
            && let Ok(next) = outgoing.try_recv()
        {
            batch.push(next);
        }
        let messages: Vec<_> = batch.iter().map(|(message, _)| message).collect();
        timeout(STALL_LIMIT, rpc::send(&mut writer, &messages)).await??;
    }
    Ok(())
}

pub(crate) async fn serve(
    server: &Arc<Server>,
    peer: SocketAddr,
    reader: impl AsyncRead + Unpin,
    writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let Budgets { connections, unadmitted, replies, logged, .. } = &server.budgets;
    let complain = |cause: &str| {
        let mut logged = logged.lock();
        if logged.is_none_or(|when| when.elapsed() >= LOG_INTERVAL) {
            *logged = Some(Instant::now());
            tracing::warn!("refused the NFS client {peer}: {cause}");
        }
        io::Error::other(cause.to_owned())
    };
    let export = match Export::find(&server.exports, peer) {
        Ok(export) => export.clone(),
        Err(cause) => {
            let _turn = unadmitted.try_acquire().map_err(|_| complain(cause))?;
            return timeout(STRANGER_PATIENCE, turn_away(reader, writer, || drop(complain(cause)))).await?;
        }
    };
    let _place = connections.try_acquire().map_err(|_| complain("there are too many connections"))?;
    let (outgoing, queued) = mpsc::unbounded_channel();
    let replies = [Arc::new(Semaphore::new(CONNECTION_BYTES)), replies.clone()];
    let link = Arc::new(Link { export, outgoing, replies, callbacks: Mutex::default() });
    tokio::try_join!(receive(server, &link, reader), transmit(queued, writer)).map(drop)
}
