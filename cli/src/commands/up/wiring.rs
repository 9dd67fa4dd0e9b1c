//! Which networks the servers of `sheen up` listen on.

use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};
use sheen_hw::{cores, rdma};
use sheen_lnet::{Network, Nid, Nids};

use super::Arguments;
use super::folder::Shape;
use crate::wiring::memlock;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Net {
    Tcp,
    O2ib,
}

pub(super) struct Wiring {
    /// With port 0.
    nids: Vec<Nid>,
    pub(super) rdma_only: bool,
}

impl Wiring {
    pub(super) fn loopback() -> Self {
        Self { nids: vec![Nid::tcp((Ipv4Addr::LOCALHOST, 0))], rdma_only: false }
    }

    pub(super) fn new(net: Net, rdma_only: bool) -> Result<Self> {
        if net == Net::Tcp {
            ensure!(!rdma_only, "--rdma-only needs --net o2ib");
            return Ok(Self::loopback());
        }
        if let Some(fault) = rdma::explain(None) {
            bail!("cannot use --net o2ib: {fault}");
        }
        let mut nids = Vec::new();
        for (port, nid) in crate::commands::net::rdma_ports() {
            match port.fault() {
                Some(fault) => tracing::warn!("left out: {fault}"),
                None => nids.extend(nid.map(|nid| nid.with_port(0))),
            }
        }
        nids.extend(Self::loopback().nids.into_iter().filter(|_| !rdma_only));
        Ok(Self { nids, rdma_only })
    }

    pub(super) fn nids(&self, port: u16) -> Result<Nids> {
        Ok(self.nids.iter().map(|nid| nid.with_port(port)).collect::<Vec<_>>().try_into()?)
    }
}

/// Refuses a cluster that is meant to use RDMA and could not, and so would quietly run on TCP.
pub(super) fn check_host(nids: &Nids, shape: &Shape, arguments: &Arguments) -> Result<()> {
    let rails = nids.iter().filter(|nid| nid.network == Network::O2ib).count();
    if rails == 0 {
        return Ok(());
    }
    if let Some(fault) = rdma::explain(None) {
        bail!("the folder is set up for o2ib, and {fault}. With --net tcp it runs without RDMA");
    }
    if let Some(faults) = rdma::ports().iter().map(rdma::Port::trial).collect::<Option<Vec<_>>>() {
        bail!("cannot use o2ib: {}", faults.join("; "));
    }
    let core = memlock::oss_core(rails, shape.replicas > 1);
    let client = if arguments.no_mount { 0 } else { memlock::client(rails) };
    // The limit is on each process. The MGS, the MDS and `up` itself have queues too.
    let cores = |osts: u16| cores::available().min(osts.into()) as u64 * core;
    let needed = match arguments.processes {
        true => cores(shape.osts.min(shape.replicas.into())).max(client) + memlock::queues(rails) * 3,
        false => {
            cores(shape.osts) * u64::from(shape.replicas)
                + client
                + memlock::queues(rails) * (1 + u64::from(1 + shape.mdts) * u64::from(shape.members()))
        }
    };
    memlock::shortage(needed).map_or(Ok(()), |shortage| bail!("cannot use o2ib: {shortage}"))
}
