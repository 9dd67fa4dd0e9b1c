//! What only gateways ask.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::inode::FileKind;
use sheen_proto::layout::Layout;
use sheen_proto::lock::Lock;
use sheen_proto::mds::{MAY_EXECUTE, MAY_READ, MAY_WRITE};
use sheen_proto::{Error, Fid, MdtIndex, OstIndex, Result, Target, mds};

use crate::{Client, Namespace};

#[doc(hidden)]
impl Client {
    /// Fails unless each OST that answers has room for its share of `bytes`, of which `present` take room already.
    pub(crate) async fn check_room(&self, layout: &Layout, bytes: Range<u64>, present: u64) -> Result<()> {
        let mut needs = BTreeMap::<OstIndex, u64>::new();
        for stripe in 0..layout.stripe_count() {
            let share = layout.object_size(stripe, bytes.end) - layout.object_size(stripe, bytes.start);
            *needs.entry(layout.object(stripe).0).or_default() +=
                share.saturating_sub(present.div_ceil(layout.stripe_count().into()));
        }
        let lacks = async |(ost, need): (OstIndex, u64)| {
            need > 0 && self.health(Target::Ost(ost)).await.is_ok_and(|health| health.available_bytes < need)
        };
        if join_all(needs.into_iter().map(lacks)).await.contains(&true) {
            Err(Error::NoSpace)
        } else {
            Ok(())
        }
    }

    /// The NFS data server of the first replica in an OST's chain that answers and has one.
    pub async fn data_server(&self, ost: OstIndex) -> Option<SocketAddr> {
        let cluster = self.cluster();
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

    /// The locks on `mdt` that an [inheriting](crate::Config::inheriting) client has been left. To keep them, or to be rid
    /// of them, it must open each file and take them as its own.
    pub async fn inherited_locks(&self, mdt: MdtIndex) -> Result<Vec<(Fid, Lock)>> {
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

#[doc(hidden)]
impl Namespace {
    /// An inode's kind, and the permission bits that the user has.
    pub async fn permissions(&self, fid: Fid) -> Result<(FileKind, u16)> {
        let bits = [MAY_READ, MAY_WRITE, MAY_EXECUTE];
        let mut may = 0;
        if let Some(view) = self.cached(fid).await? {
            return Ok((
                view.attr.kind,
                bits.into_iter().filter(|bit| view.check(&self.credentials, *bit).is_ok()).sum(),
            ));
        }
        for bit in bits {
            match self.access(fid, bit).await {
                Ok(_) => may |= bit,
                Err(Error::Access | Error::ReadOnly) => {}
                Err(error) => return Err(error),
            }
        }
        Ok((self.attr(fid).await?.kind, may))
    }
}
