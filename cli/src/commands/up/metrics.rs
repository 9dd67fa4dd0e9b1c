//! The ports of `sheen up --metrics`: the mount's, and then the servers'.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

use super::Arguments;
use super::folder::{Folder, GATEWAY, Shape};
use crate::config::NodeConfig;
use crate::output::say;

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

pub(super) fn of_mount(arguments: &Arguments) -> Option<SocketAddr> {
    arguments.metrics.filter(|_| !arguments.no_mount).map(loopback)
}

/// Each server's name, and how far its port is from the first. The OSSs come last: as threads, only the first few run.
fn places(shape: &Shape, arguments: &Arguments) -> Vec<(String, u16)> {
    let gateway = arguments.nfs.map(|_| GATEWAY.to_owned());
    let names = gateway.into_iter().chain(shape.servers().into_iter().map(|(name, _)| name));
    names.zip(u16::from(!arguments.no_mount)..).collect()
}

/// Writes each server's port into its file, or takes it out.
pub(super) fn assign(folder: &Folder, shape: &Shape, arguments: &Arguments) -> Result<()> {
    let places = places(shape, arguments);
    // From the last, so that too high a port changes nothing.
    for (name, place) in places.iter().rev() {
        let too_high = || format!("--metrics needs a port for each of {} servers, up to 65535", places.len());
        let port =
            arguments.metrics.map(|first| first.checked_add(*place).with_context(too_high)).transpose()?;
        let file = format!("{name}.toml");
        let metrics = port.map(loopback);
        let config: NodeConfig = sheen_cluster::read_config(&folder.join(&file))?;
        if config.metrics != metrics {
            folder.replace(&file, &toml::to_string(&NodeConfig { metrics, ..config })?)?;
        }
    }
    Ok(())
}

pub(super) fn announce(shape: &Shape, arguments: &Arguments) -> Result<()> {
    let Some(first) = arguments.metrics else { return Ok(()) };
    let places = places(shape, arguments);
    let last_thread = format!("oss{}", shape.replicas - 1);
    let last = places.iter().rfind(|(name, _)| arguments.processes || *name == last_thread);
    let last = first + last.map_or(0, |(_, place)| *place);
    Ok(say!("Metrics are at http://{}/metrics, and on each port up to {last}.", loopback(first))?)
}
