//! A gateway's client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use easy_ext::ext;
use sheen_hw::Env;
use sheen_lnet::Lane;
use sheen_lnet::driver::Driver;
use sheen_proto::inode::Credentials;
use sheen_proto::lock::Lock;
use sheen_proto::{Fid, FidSequences, MdtIndex, OstIndex, Result, Target, mds};

use crate::kernel::Kernel;
use crate::meters::Meters;
use crate::{Client, Config, Namespace};

/// What a gateway asks of a [`Client`].
#[ext(ClientExt)]
#[allow(async_fn_in_trait, reason = "it is implemented for one type")]
pub impl Client {
    /// As [`Client::connect`], with time, tasks and a network that may be simulated.
    async fn connect_through(
        env: Env,
        driver: Arc<dyn Driver>,
        config: &Config,
        credentials: Credentials,
    ) -> Result<Client> {
        Client::connect_in(env, driver, config, credentials).await
    }

    /// The namespace by FID, on behalf of another user.
    fn namespace_for(&self, credentials: Credentials) -> Namespace {
        self.on_behalf_of(credentials)
    }

    /// Gives a client [for a mount](super::ConfigExt::for_mount) its kernel.
    fn attach_kernel(&self, kernel: Arc<dyn Kernel>) {
        self.base().kernel.get_or_init(|| kernel);
    }

    /// Frees, within about a second, the [`Buffer`](crate::Buffer)s that servers still have from reads that were given up.
    fn take_back_buffers(&self) {
        self.base().cluster.hang_up(Lane::Bulk);
    }

    /// The bytes of the buffers whose writes are not durable yet.
    fn dirty_bytes(&self) -> u64 {
        self.base().write_memory.used_bytes() as u64
    }

    /// What the client and its gateway count.
    fn meters(&self) -> &Arc<Meters> {
        &self.base().meters
    }

    /// The bytes of the buffers that are being read into, or hold cached data.
    fn cached_bytes(&self) -> u64 {
        self.base().read_memory.used_bytes() as u64
    }

    /// How many files it has open.
    fn open_files(&self) -> u64 {
        self.base().open_files.load(Ordering::Relaxed) as u64
    }

    /// The NFS data server of the first replica in an OST's chain that answers and has one.
    async fn data_server(&self, ost: OstIndex) -> Option<SocketAddr> {
        let cluster = &self.base().cluster;
        let target = Target::Ost(ost);
        for replica in cluster.refresh().await.targets.get(&target)?.in_sync() {
            if let Some(address) =
                cluster.replica_health(target, replica).await.ok().and_then(|health| health.data_server)
            {
                return Some(address);
            }
        }
        None
    }

    /// The locks on `mdt` that an [inheriting](super::ConfigExt::inheriting) client has been left. To keep them, or to be rid
    /// of them, it must open each file and take them as its own.
    async fn inherited_locks(&self, mdt: MdtIndex) -> Result<Vec<(Fid, Lock)>> {
        let session = self.session(Fid::first_file(mdt)).await?;
        let mut all = Vec::new();
        while let request = (mds::HeldLocks { session: session.id, after: all.last().copied() })
            && let more = session.call(Lane::Normal, &request).await?
            && !more.is_empty()
        {
            all.extend(more);
        }
        Ok(all)
    }
}
