//! The metadata server of one MDT.
//!
//! `state` has the parts that decide, and `service` holds one of each. `requests` hands each request to the folder that does
//! the I/O for its subject. Imports run only that way: `requests`, the subjects, `grants` and `delegations`, `service`, `state`.

mod delegations;
mod files;
mod grants;
mod lfsck;
mod namespace;
mod requests;
mod service;
mod sessions;
mod state;
mod transactions;
mod upkeep;

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use sheen_cluster::ServerContext;
use sheen_hw::disk::Disk;
use sheen_lnet::{Nids, Server};
use sheen_proto::{Error, MdtIndex, Result, Target};
use sheen_volume::Superblock;

use self::service::Service;
use self::state::placer::Surveyed;
use crate::metadata::mdt::tables::Tables;
use crate::metadata::mdt::{Command, LogEntry};
use crate::raft::{self, Group};

/// A metadata server that is listening.
pub struct Mds {
    node: ServerContext,
    server: Server,
    root_owner: (u32, u32),
}

impl Mds {
    /// Listens at `nids`. A new file system's root belongs to the user and group `root_owner`.
    pub fn bind(node: ServerContext, nids: &Nids, root_owner: (u32, u32)) -> Result<Self> {
        Ok(Self { server: node.bind(nids)?, node, root_owner })
    }

    /// Serves the MDT's replica on `disk` until `stop` completes, or the device is refused or fails.
    pub fn run<'a>(
        self,
        superblock: &'a Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<()>> {
        // Boxed, the server's code is compiled here, and not again for each caller.
        Box::pin(self.serve(superblock, disk, stop))
    }

    async fn serve(
        self,
        superblock: &Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'_, ()>,
    ) -> Result<()> {
        let Target::Mdt(index) = superblock.label.device.target else {
            return Err(Error::invalid(format!("{} is not an MDT", superblock.label.device)));
        };
        let start = async |node, group| Service::start(node, group, index, self.root_owner).await;
        raft::run(self.node, self.server, superblock, disk, start, stop).await
    }
}

impl Service {
    async fn start(
        node: ServerContext,
        group: Group,
        index: MdtIndex,
        root_owner: (u32, u32),
    ) -> Result<Rc<Self>> {
        node.cluster.adopt(Tables(group.rows()).clock()?.epoch);
        let start = LogEntry {
            epoch: node.cluster.epoch(),
            command: Command::Start { index, root_owner, now: node.now() },
        };
        let incarnation = group.propose(&start).await?;
        let env = node.env.clone();
        let service = Rc::new(Service::new(node, group, index, incarnation)?);
        service.load_sessions()?;
        service.load_intents().await?;
        service.load_decisions().await?;
        env.spawn_local(service.clone().watch_sessions());
        env.spawn_local(service.clone().reap());
        env.spawn_local(service.clone().prune());
        env.spawn_local(service.clone().tidy_missed());
        env.spawn_local(service.clone().recheck_all());
        env.spawn_local(service.clone().survey(Surveyed::Osts));
        env.spawn_local(service.clone().survey(Surveyed::Mdts));
        env.spawn_local(service.clone().share_root_default());
        Ok(service)
    }
}
