//! A [`Link`] over any byte stream. One-sided transfers become frames, whose data goes straight
//! between the stream and the buffer that it is meant for.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use rustix_futex_sync::Mutex;
use sheen_hw::topology::NumaNode;
use sheen_hw::{Bulk, Env, IoBuf};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{Connected, Inbox, Link, MAX_BACKLOG, STALL_LIMIT, Window};
use crate::Error;

/// The counter of bulk data that was received and then copied in user space.
pub(super) const COPIED_BYTES: &str = "network_copied_bytes";
/// How much is read ahead, so that one system call brings in several small messages.
const STAGING_BYTES: usize = 4096;
/// After moving more than this, a task lets all others run. A small request takes several turns on its thread, and
/// would wait at each for all the data that is in flight.
const LARGE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
enum Kind {
    Message = 1,
    /// Asks for the first `len` bytes of a window. No data follows.
    Fetch = 2,
    Fetched = 3,
    Deliver = 4,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Frame {
    kind: Kind,
    len: U32,
    window: U64,
}

/// Whoever writes holds the lock, from before it takes anything out of the queue.
type Writer = tokio::sync::Mutex<dyn AsyncWrite + Unpin + Send>;

struct Shared {
    /// The sending task owns it, so the stream closes when that ends.
    writer: Weak<Writer>,
    peer: String,
    numa_node: Option<NumaNode>,
    state: Mutex<State>,
    queued: Notify,
    closed: CancellationToken,
    copied_bytes: Arc<AtomicU64>,
}

#[derive(Default)]
struct State {
    outgoing: Vec<(Frame, Bytes)>,
    /// How many bytes of the first have left already.
    begun: usize,
    exposed: BTreeMap<u64, Bulk>,
    last_window: u64,
    fetches: BTreeMap<u64, Fetch>,
    failure: Option<Error>,
}

struct Fetch {
    into: IoBuf,
    range: Range<usize>,
    done: oneshot::Sender<IoBuf>,
}

struct Receiver<R> {
    shared: Arc<Shared>,
    reader: Reader<R>,
}

struct Reader<R> {
    stream: R,
    staging: Box<[u8]>,
    staged: Range<usize>,
}

pub(super) fn link(
    env: &Env,
    peer: String,
    numa_node: Option<NumaNode>,
    reader: impl AsyncRead + Unpin + Send + 'static,
    writer: impl AsyncWrite + Unpin + Send + 'static,
    copied_bytes: Arc<AtomicU64>,
) -> Connected {
    let closed = CancellationToken::new();
    let writer = Arc::new(tokio::sync::Mutex::new(writer)) as Arc<Writer>;
    let shared = Arc::new(Shared {
        writer: Arc::downgrade(&writer),
        peer,
        numa_node,
        state: Mutex::default(),
        queued: Notify::new(),
        closed,
        copied_bytes,
    });
    let sender = shared.clone();
    env.spawn(async move {
        sender.closed.run_until_cancelled(sender.transmit(&writer)).await;
    });
    let reader = Reader { stream: reader, staging: vec![0; STAGING_BYTES].into(), staged: 0..0 };
    (shared.clone(), Box::new(Receiver { shared, reader }))
}

impl Shared {
    fn enqueue(&self, kind: Kind, window: u64, len: usize, data: Bytes) -> Result<(), Error> {
        let len = u32::try_from(len).map_err(|_| Error::TooLarge)?;
        let mut state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let frame = Frame { kind, len: len.into(), window: window.into() };
        // A task leaves it to the sending task, which runs next on the same thread and sends several at once. Any other
        // thread would have to wake one.
        if state.outgoing.is_empty() && tokio::task::try_id().is_none() {
            match self.write_at_once(&frame, &data) {
                all if all == size_of::<Frame>() + data.len() => return Ok(()),
                part => state.begun = part,
            }
        }
        state.outgoing.push((frame, data));
        let overfull = state.outgoing.len() > MAX_BACKLOG;
        drop(state);
        self.queued.notify_one();
        if overfull {
            self.close(Error::Protocol("it sends without reading"));
        }
        Ok(())
    }

    /// Returns how much the stream took without waiting. The sending task will meet any error again.
    fn write_at_once(&self, frame: &Frame, data: &[u8]) -> usize {
        let writer = self.writer.upgrade();
        let Some(Ok(mut writer)) = writer.as_ref().map(|writer| writer.try_lock()) else { return 0 };
        let parts = [frame.as_bytes(), data].map(IoSlice::new);
        match Pin::new(&mut *writer).poll_write_vectored(&mut Context::from_waker(Waker::noop()), &parts) {
            Poll::Ready(Ok(written)) => written,
            Poll::Ready(Err(_)) | Poll::Pending => 0,
        }
    }

    async fn transmit(&self, writer: &Writer) {
        loop {
            self.queued.notified().await;
            let mut writer = writer.lock().await;
            // It closes with the lock held, so that nothing can follow a frame that was cut short.
            if let Err(failure) = self.send_queued(&mut *writer).await {
                return self.close(failure);
            }
        }
    }

    async fn send_queued(&self, writer: &mut (dyn AsyncWrite + Unpin + Send)) -> Result<(), Error> {
        let (mut batch, mut begun) = {
            let state = &mut *self.state.lock();
            (std::mem::take(&mut state.outgoing).into_iter(), std::mem::take(&mut state.begun))
        };
        // Each group ends with its first large buffer, which so goes home as soon as it is sent.
        while !batch.as_slice().is_empty() {
            let large = batch.as_slice().iter().position(|(_, data)| data.len() > LARGE_BYTES);
            let count = large.map_or(usize::MAX, |at| at + 2);
            let group: Vec<_> = batch.by_ref().take(count).collect();
            let parts = group.iter().flat_map(|(frame, data)| [frame.as_bytes(), data]);
            let mut parts: Vec<_> = parts.map(IoSlice::new).collect();
            let mut parts = &mut parts[..];
            let deadline = tokio::time::Instant::now() + STALL_LIMIT;
            IoSlice::advance_slices(&mut parts, std::mem::take(&mut begun));
            while !parts.is_empty() {
                match tokio::time::timeout_at(deadline, writer.write_vectored(parts)).await?? {
                    0 => return Err(Error::Closed),
                    written => IoSlice::advance_slices(&mut parts, written),
                }
            }
            if large.is_some() {
                drop(group);
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }
}

impl Link for Shared {
    fn send(&self, message: Bytes) -> Result<(), Error> {
        self.enqueue(Kind::Message, 0, message.len(), message)
    }

    fn expose(&self, bulk: &mut Option<Bulk>) -> Result<Window, Error> {
        let Some(bulk) = bulk.take() else { return Ok(Window::default()) };
        let len = u32::try_from(bulk.len()).expect("at most MAX_BULK");
        let mut state = self.state.lock();
        state.last_window += 1;
        let address = state.last_window;
        state.exposed.insert(address, bulk);
        Ok(Window { address: address.into(), len: len.into(), ..Window::default() })
    }

    fn retract(&self, window: Window) -> Option<Bulk> {
        self.state.lock().exposed.remove(&window.address.get())
    }

    fn fetch(&self, window: Window, into: IoBuf, range: Range<usize>) -> BoxFuture<'_, Result<IoBuf, Error>> {
        Box::pin(async move {
            let (done, fetched) = oneshot::channel();
            let address = window.address.get();
            let len = range.len();
            self.state.lock().fetches.insert(address, Fetch { into, range, done });
            let asked = self.enqueue(Kind::Fetch, address, len, Bytes::new());
            asked.inspect_err(|_| self.state.lock().fetches.clear())?;
            fetched.await.map_err(|_| Error::Closed)
        })
    }

    fn deliver(&self, window: Window, data: Bytes) -> Result<(), Error> {
        self.enqueue(Kind::Deliver, window.address.get(), data.len(), data)
    }

    fn close(&self, reason: Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(reason);
        (state.outgoing, state.begun) = Default::default();
        state.fetches.clear();
        drop(state);
        self.closed.cancel();
    }

    fn peer(&self) -> String {
        self.peer.clone()
    }

    fn numa_node(&self) -> Option<NumaNode> {
        self.numa_node
    }
}

impl<R: AsyncRead + Unpin> Reader<R> {
    /// Fills `into`, and returns how many of its bytes had been staged and so were copied.
    async fn fill(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let copied = into.len().min(self.staged.len());
        into[..copied].copy_from_slice(&self.staging[self.staged.start..][..copied]);
        self.staged.start += copied;
        self.stream.read_exact(&mut into[copied..]).await?;
        Ok(copied)
    }

    async fn frame(&mut self, shared: &Shared) -> Result<Frame, Error> {
        if self.staged.is_empty() {
            let filled = poll_fn(|context| {
                // While fetched data may follow, stage no more than a header, so none of it is copied.
                let limit =
                    if shared.state.lock().fetches.is_empty() { STAGING_BYTES } else { size_of::<Frame>() };
                let mut staging = ReadBuf::new(&mut self.staging[..limit]);
                ready!(Pin::new(&mut self.stream).poll_read(context, &mut staging))?;
                Poll::Ready(io::Result::Ok(staging.filled().len()))
            });
            self.staged = 0..filled.await?;
        }
        let mut frame = [0; size_of::<Frame>()];
        self.fill(&mut frame).await?;
        Frame::try_read_from_bytes(&frame).map_err(|_| Error::Protocol("a bad frame"))
    }

    async fn fill_bulk(&mut self, shared: &Shared, into: &mut [u8]) -> Result<(), Error> {
        shared.copied_bytes.fetch_add(self.fill(into).await? as u64, Ordering::Relaxed);
        Ok(())
    }

    /// Serves transfers until a message comes. A sink that is being filled sits in `lent`.
    async fn message(
        &mut self,
        shared: &Shared,
        limit: usize,
        lent: &mut Option<(u64, Bulk)>,
    ) -> Result<Bytes, Error> {
        const STRAY: Error = Error::Protocol("a transfer outside any buffer");
        loop {
            let frame = self.frame(shared).await?;
            let len = frame.len.get() as usize;
            let window = frame.window.get();
            match frame.kind {
                Kind::Message if len > limit => return Err(Error::Protocol("an oversized message")),
                Kind::Message => {
                    let mut message = vec![0; len];
                    self.fill(&mut message).await?;
                    return Ok(message.into());
                }
                Kind::Fetch => {
                    let data = match shared.state.lock().exposed.get(&window) {
                        Some(Bulk::Source(data)) if len <= data.len() => data.slice(..len),
                        _ => return Err(STRAY),
                    };
                    shared.enqueue(Kind::Fetched, window, len, data)?;
                }
                Kind::Fetched => {
                    let fetch = shared.state.lock().fetches.remove(&window);
                    let Fetch { mut into, range, done } =
                        fetch.filter(|fetch| fetch.range.len() == len).ok_or(STRAY)?;
                    self.fill_bulk(shared, &mut into[range]).await?;
                    let _ = done.send(into);
                    if len > LARGE_BYTES {
                        tokio::task::yield_now().await;
                    }
                }
                Kind::Deliver => {
                    *lent = shared.state.lock().exposed.remove_entry(&window);
                    let Some((_, Bulk::Sink(sink))) = lent else { return Err(STRAY) };
                    self.fill_bulk(shared, sink.get_mut(..len).ok_or(STRAY)?).await?;
                    shared.state.lock().exposed.extend(lent.take());
                }
            }
        }
    }
}

impl<R: AsyncRead + Unpin + Send> Inbox for Receiver<R> {
    fn receive(&mut self, limit: usize) -> BoxFuture<'_, Result<Bytes, Error>> {
        Box::pin(async move {
            let shared = &*self.shared;
            let mut lent = None;
            let received = tokio::select! {
                biased;
                () = shared.closed.cancelled() => Err(Error::Closed),
                received = self.reader.message(shared, limit, &mut lent) => received,
            };
            received.map_err(|failure| {
                shared.close(failure);
                let mut state = shared.state.lock();
                state.exposed.extend(lent);
                state.failure.clone().unwrap_or(Error::Closed)
            })
        })
    }
}

impl<R> Drop for Receiver<R> {
    fn drop(&mut self) {
        self.shared.close(Error::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_left_in_part_is_finished_before_the_next() {
    let env = Env::simulated(1);
    let (near, far) = tokio::io::duplex(20);
    let [(sender, _unused), (_link, mut inbox)] = [near, far].map(|end| {
        let (reader, writer) = tokio::io::split(end);
        link(&env, String::new(), None, reader, writer, Arc::default())
    });
    // This is no task, so the first message of each burst is begun here.
    for len in [0, 3, 7, 8, 100] {
        let burst = [1, 2, 3].map(|fill| Bytes::from(vec![fill; len]));
        burst.iter().for_each(|message| sender.send(message.clone()).unwrap());
        for message in burst {
            assert_eq!(
                tokio::time::timeout(STALL_LIMIT, inbox.receive(100)).await.unwrap().unwrap(),
                message
            );
        }
    }
}
