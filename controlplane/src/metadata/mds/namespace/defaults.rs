//! The root's default layout, which every MDT has a copy of, so that making a file needs no other MDT.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use sheen_proto::layout::{StripeRules, StripeSpec};
use sheen_proto::{Error, Fid, Result};
use tokio::time::sleep;

use crate::metadata::mds::service::Service;
use crate::metadata::mds::transactions::peers::{RootDefault, SetRootDefault};
use crate::metadata::mdt::Command;

const RETRY: Duration = Duration::from_millis(50);

impl Service {
    /// The layout that new files in `directory` ask for.
    pub(crate) async fn inherited(&self, directory: Fid) -> Result<StripeSpec> {
        loop {
            match self.inherited_now(directory)? {
                Some(spec) => return Ok(spec),
                None => sleep(RETRY).await,
            }
        }
    }

    /// The same, unless this MDT has yet to learn the root's default.
    pub(crate) fn inherited_now(&self, directory: Fid) -> Result<Option<StripeSpec>> {
        let own = self.tables().inode(directory)?.directory()?.default.clone();
        Ok(match self.tables().root_default()? {
            Some(root) => Some(own.or(&root)),
            None => (self.fids.mdt == Fid::ROOT.mdt()).then_some(own),
        })
    }

    /// A later reading has a higher version.
    pub(crate) fn versioned_root_default(&self) -> Result<(u64, StripeSpec)> {
        Ok((self.next_serial(), self.tables().root_default()?.ok_or(Error::Stale)?))
    }

    /// An MDT that the map does not have yet will ask for it.
    pub(crate) async fn spread_root_default(&self) -> Result<()> {
        let (version, spec) = self.versioned_root_default()?;
        let map = self.node.cluster.current_map().await;
        let tell = || SetRootDefault { version, spec: spec.clone() };
        try_join_all(map.mdts().filter(|mdt| *mdt != self.fids.mdt).map(|mdt| self.call_peer(mdt, tell())))
            .await
            .map(drop)
    }

    /// Fetches the first copy, or finishes spreading a change that a crash may have interrupted.
    pub(crate) async fn share_root_default(self: Rc<Self>) {
        let share = async || {
            if self.fids.mdt == Fid::ROOT.mdt() {
                return self.spread_root_default().await;
            }
            if self.tables().root_default()?.is_some() {
                return Ok(());
            }
            let (version, spec) = self.call_peer(Fid::ROOT.mdt(), RootDefault).await?;
            self.propose(Command::RootDefault(version, spec)).await
        };
        while let Err(error) = share().await {
            tracing::warn!("cannot share the root's default layout: {error}");
            sleep(100 * RETRY).await;
        }
    }
}
