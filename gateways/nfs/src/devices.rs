//! Which data server sits beside which OST, and the pNFS devices that are made of them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustix_futex_sync::Mutex;
use sheen_client::gateway::ClientExt;
use sheen_client::{Layout, OstIndex};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::Server;
use crate::compound::Compound;
use crate::protocol::{FILES_LAYOUT, Result, Status};
use crate::xdr::Writer;

/// For how long an OST's answer about its data server is used.
const FRESH: Duration = Duration::from_secs(5);
/// Linux takes no more in one device.
const MAX_SERVERS: usize = 256;
/// The list of devices starts afresh when they take this much. A client that misses one asks for a new layout.
const MAX_BYTES: usize = 16 << 20;

pub(crate) type DeviceId = [u8; 16];
type Answer = Arc<OnceCell<Option<SocketAddr>>>;

#[derive(Default)]
pub(crate) struct Devices {
    beside: Mutex<BTreeMap<OstIndex, (Instant, Answer)>>,
    /// Each one's address, by its hash, and the sum of their lengths.
    known: Mutex<(BTreeMap<DeviceId, Vec<u8>>, usize)>,
}

/// The address of the device whose stripes go to `stripes`. Any data server can serve any stripe, so one that has none, or
/// one too many, gets another's.
fn address(stripes: &[Option<SocketAddr>]) -> Option<Vec<u8>> {
    let mut servers: Vec<_> = stripes.iter().flatten().copied().collect();
    servers.sort_unstable();
    servers.dedup();
    servers.truncate(MAX_SERVERS);
    let mut out = Writer::default();
    out.size(stripes.len());
    for (stripe, server) in stripes.iter().enumerate() {
        let own = server.and_then(|server| servers.binary_search(&server).ok());
        out.size(own.or(stripe.checked_rem(servers.len()))?);
    }
    out.size(servers.len());
    for server in servers {
        let [high, low] = server.port().to_be_bytes();
        let network = if server.is_ipv4() { "tcp" } else { "tcp6" };
        out.u32(1).opaque(network.as_bytes()).opaque(format!("{}.{high}.{low}", server.ip()).as_bytes());
    }
    Some(out.to_vec())
}

impl Server {
    async fn data_server(&self, ost: OstIndex) -> Option<SocketAddr> {
        let answer = {
            let mut beside = self.devices.beside.lock();
            beside
                .extract_if(ost..=ost, |_, (asked, answer)| asked.elapsed() > FRESH && answer.initialized())
                .count();
            beside.entry(ost).or_insert_with(|| (Instant::now(), Answer::default())).1.clone()
        };
        *answer.get_or_init(|| self.client.data_server(ost)).await
    }

    /// The device for a file, and its stripe that the file starts with. There is none if no OST of it has a data server.
    pub(crate) async fn device_for(&self, layout: &Layout) -> Option<(DeviceId, usize)> {
        let mut stripes =
            join_all(layout.osts().iter().map(|ost| self.data_server(*ost)).collect::<Vec<_>>()).await;
        // So files that start on different OSTs of the same round share a device.
        let lowest = (0..stripes.len()).min_by_key(|stripe| layout.osts()[*stripe])?;
        stripes.rotate_left(lowest);
        let address = address(&stripes)?;
        let id = *blake3::hash(&address).as_bytes().first_chunk()?;
        let mut known = self.devices.known.lock();
        if !known.0.contains_key(&id) {
            if known.1 > MAX_BYTES {
                *known = Default::default();
            }
            known.1 += address.len();
            known.0.insert(id, address);
        }
        Some((id, (stripes.len() - lowest) % stripes.len()))
    }
}

impl Compound<'_> {
    pub(crate) fn device_info(&mut self) -> Result<()> {
        let id = self.args.fixed()?;
        let kind = self.args.u32()?;
        let limit = self.args.size()?;
        let notices = self.args.bitmap()?;
        Status::UnknownLayouttype.unless(kind == FILES_LAYOUT)?;
        let known = self.server.devices.known.lock();
        let address = known.0.get::<DeviceId>(&id).ok_or(Status::Noent)?;
        // With a limit of 0, the client asks only whether the device exists.
        if (1..address.len() + 8).contains(&limit) {
            self.out.size(address.len() + 8);
            self.error_has_body = true;
            return Err(Status::Toosmall);
        }
        // An id is the hash of its address, so no notice of a change is ever due. Without the promise of them, Linux would
        // drop the device and its connections with each last layout.
        self.out.u32(FILES_LAYOUT).opaque(if limit == 0 { &[] } else { address }).bitmap(notices & 0b110);
        Ok(())
    }
}
