//! The `o2ib` driver: reliable connections on InfiniBand and RoCE, made through rdma_cm.

mod device;
mod link;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix_futex_sync::Mutex;
use sheen_hw::rdma::{self, Counters, Event, Id, Nic, Offer};
use sheen_hw::{Env, Memory, WeakMemory};
use tokio::time::Instant;

use self::device::Device;
use super::{Connected, Driver, Listener};
use crate::{Error, Nid};

/// Starts each side's note, and covers the size of a fragment. A byte follows that is 1 if the
/// sender's device can close memory windows.
const MAGIC: &[u8] = b"SHEEN1";
const RESOLVE_PATIENCE: Duration = Duration::from_secs(2);
/// Finding out why RDMA does not work reads much of sysfs, so the answer is kept this long.
const DIAGNOSIS_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Rdma(Arc<Shared>);

struct Shared {
    env: Env,
    counters: Arc<Counters>,
    state: Mutex<State>,
    diagnosis: tokio::sync::Mutex<Option<(Instant, Option<String>)>>,
}

#[derive(Default)]
struct State {
    devices: BTreeMap<usize, Arc<Device>>,
    /// What every device must have registered.
    memories: Vec<WeakMemory>,
}

struct Listening {
    driver: Rdma,
    id: Id,
    nid: Nid,
}

fn offer(nic: &Nic, reads: u8) -> Offer {
    Offer { note: [MAGIC, &[nic.closes_windows().into()]].concat(), reads: nic.reads().min(reads) }
}

/// Whether the sender of `offer` can close memory windows.
fn closes_windows(offer: &Offer) -> Result<bool, Error> {
    match offer.note.strip_prefix(MAGIC) {
        Some([closes, ..]) if offer.reads > 0 => Ok(*closes == 1),
        _ => Err(Error::Protocol("a bad rdma_cm offer")),
    }
}

/// Nothing is asked of rdma_cm on a port that is down: one message that SoftRoCE fails to send leaves
/// that device unable ever to connect again.
async fn port_is_down(env: &Env, id: &Id) -> bool {
    let Ok((device, number)) = id.port() else { return false };
    env.blocking(move || rdma::is_down(&device, number)).await
}

impl Rdma {
    pub(super) fn new(env: Env) -> Self {
        Self(Arc::new(Shared {
            env,
            counters: Arc::default(),
            state: Mutex::default(),
            diagnosis: Default::default(),
        }))
    }

    /// The device of `id`, with all memory registered. The first use pins that, and so blocks.
    fn device(&self, id: &Id) -> io::Result<Arc<Device>> {
        let key = id.device()?;
        let mut state = self.0.state.lock();
        state.devices.retain(|_, device| device.works());
        if let Some(device) = state.devices.get(&key) {
            return Ok(device.clone());
        }
        let nic = Nic::open(id, self.0.counters.clone())?;
        nic.register(&state.memories.iter().filter_map(WeakMemory::upgrade).collect::<Vec<_>>())?;
        Ok(state.devices.entry(key).or_insert(Device::start(&self.0.env, nic)).clone())
    }

    async fn resolve(&self, nid: Nid) -> io::Result<Id> {
        let id = Id::new()?;
        id.resolve_address(nid.address, RESOLVE_PATIENCE)?;
        id.event().await?;
        if port_is_down(&self.0.env, &id).await {
            return Err(io::Error::other(format!("the port of {} is down", id.port()?.0)));
        }
        id.resolve_route(RESOLVE_PATIENCE)?;
        id.event().await?;
        Ok(id)
    }

    /// What is wrong with this host, if anything, or else `error`.
    async fn diagnose(&self, error: io::Error) -> Error {
        let mut diagnosis = self.0.diagnosis.lock().await;
        let fault = match diagnosis.as_ref().filter(|(made, _)| made.elapsed() < DIAGNOSIS_LIFETIME) {
            Some((_, fault)) => fault,
            None => &diagnosis.insert((Instant::now(), self.0.env.blocking(|| rdma::explain(None)).await)).1,
        };
        Error::Io(
            fault
                .clone()
                .unwrap_or_else(|| format!("no RDMA route: {error}; `sheen net show` checks the ports")),
        )
    }

    fn accept(&self, id: &Arc<Id>, theirs: &Offer) -> Result<Connected, Error> {
        let peer_closes = closes_windows(theirs)?;
        let device = self.device(id)?;
        let ours = offer(&device.nic, theirs.reads);
        link::start(&self.0.env, device, id.clone(), link::Side::Listener { peer_closes }, || {
            id.accept(&ours)
        })
    }
}

impl Driver for Rdma {
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, Error>> {
        Box::pin(async move {
            let id = match self.resolve(nid).await {
                Ok(id) => Arc::new(id),
                Err(error) => return Err(self.diagnose(error).await),
            };
            let device = self.device(&id)?;
            let ours = offer(&device.nic, u8::MAX);
            link::start(&self.0.env, device, id.clone(), link::Side::Caller, || id.connect(&ours))
        })
    }

    fn listen(&self, nid: Nid) -> Result<Box<dyn Listener>, Error> {
        // A port that is down may still let its address be bound.
        if let Some(fault) = rdma::explain(Some(nid.address.ip())) {
            return Err(Error::Io(fault));
        }
        let id = Id::new()?;
        id.bind(nid.address)?;
        self.device(&id)?;
        id.listen()?;
        let nid = Nid { address: id.local_address().unwrap_or(nid.address), ..nid };
        Ok(Box::new(Listening { driver: self.clone(), id, nid }))
    }

    fn register(&self, memory: &Memory) -> Result<(), Error> {
        let mut state = self.0.state.lock();
        state
            .devices
            .values()
            .filter(|device| device.works())
            .try_for_each(|device| device.nic.register(std::slice::from_ref(memory)))?;
        // Only when the list would otherwise grow, which keeps the cost constant on average.
        if state.memories.len() == state.memories.capacity() {
            state.memories.retain(|memory| memory.upgrade().is_some());
        }
        state.memories.push(memory.downgrade());
        Ok(())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters {
            sends,
            inline_sends,
            receives,
            writes,
            reads,
            bulk_bytes,
            posts,
            signalled,
            registrations,
        } = &*self.0.counters;
        let named = [
            ("rdma_sends", sends),
            ("rdma_inline_sends", inline_sends),
            ("rdma_receives", receives),
            ("rdma_writes", writes),
            ("rdma_reads", reads),
            ("rdma_bulk_bytes", bulk_bytes),
            ("rdma_posts", posts),
            ("rdma_signalled", signalled),
            ("rdma_registrations", registrations),
        ];
        named.map(|(name, counter)| (name, counter.load(Relaxed))).into()
    }
}

impl Listener for Listening {
    fn nid(&self) -> Nid {
        self.nid
    }

    fn accept(&mut self) -> BoxFuture<'_, Result<Connected, Error>> {
        Box::pin(async move {
            loop {
                let event =
                    self.id.event().await.inspect_err(|error| tracing::warn!("{}: {error}", self.nid));
                let Event::Request(id, offer) = event.map_err(|_| Error::Closed)? else { continue };
                let id = Arc::new(id);
                match self.driver.accept(&id, &offer) {
                    Ok(connected) => return Ok(connected),
                    Err(error) => {
                        tracing::warn!("refused an RDMA connection on {}: {error}", self.nid);
                        id.reject(b"the server cannot take it; see its log");
                    }
                }
            }
        })
    }
}
