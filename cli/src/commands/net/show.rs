//! `sheen net show`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use sheen_client::admin::{PathReport, PathState};
use sheen_hw::{rdma, topology};
use sheen_lnet::Nid;

use crate::config::size::Size;
use crate::output::{self, say};
use crate::reach::{Answer, Reach};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A mount point, to see how that mount fares on each rail, or a client.toml
    cluster: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The NIDs of one server, as one client has found them.
struct Server {
    targets: Vec<String>,
    paths: Vec<PathReport>,
}

fn state(path: &PathReport) -> (&'static str, Option<&str>) {
    match &path.state {
        PathState::Unused => ("unused", None),
        PathState::Up => ("up", None),
        PathState::Down(cause) => ("down", Some(cause)),
    }
}

fn tcp_nids() -> impl Iterator<Item = (String, Nid)> {
    topology::addresses()
        .into_iter()
        .map(|address| (address.interface, Nid::tcp((address.ip, Nid::DEFAULT_PORT))))
}

async fn servers(cluster: &std::path::Path) -> Result<Vec<Server>> {
    let survey = Reach::new(cluster).await?.survey_replicas().await?;
    let mut servers = Vec::<Server>::new();
    for answer in survey.targets {
        let name = answer.name(&survey.name);
        let Answer { route, .. } = answer;
        let nids = || route.paths.iter().map(|path| path.nid);
        match servers.iter_mut().find(|server| server.paths.iter().map(|path| path.nid).eq(nids())) {
            Some(server) => server.targets.push(name),
            None => servers.push(Server { targets: vec![name], paths: route.paths }),
        }
    }
    Ok(servers)
}

fn to_json(servers: &[Server]) -> Value {
    let ports = super::rdma_ports().into_iter().map(|(port, nid)| {
        json!({
            "device": port.device, "port": port.number, "state": port.state, "link_layer": port.link_layer, "rate": port.rate,
            "numa_node": port.numa_node, "interfaces": port.interfaces, "nid": nid, "fault": port.fault(),
        })
    });
    let tcp = tcp_nids().map(|(interface, nid)| json!({ "interface": interface, "nid": nid }));
    let path = |path: &PathReport| {
        let (state, error) = state(path);
        json!({ "nid": path.nid, "state": state, "error": error, "requests": path.requests, "bulk_bytes": path.bulk_bytes, "outages": path.outages })
    };
    let servers = servers.iter().map(|server| json!({ "targets": server.targets, "paths": Value::from_iter(server.paths.iter().map(path)) }));
    json!({ "rdma": Value::from_iter(ports), "rdma_fault": rdma::explain(None), "tcp": Value::from_iter(tcp), "servers": Value::from_iter(servers) })
}

fn print(servers: &[Server]) -> Result<()> {
    let ports = super::rdma_ports();
    say!("{:28} {:12} {:7} {:11} {:4} RATE", "NID", "DEVICE", "STATE", "LINK", "NUMA")?;
    for (port, nid) in &ports {
        let nid = nid.map_or("-".into(), String::from);
        let node = port.numa_node.map_or("-".into(), |node| node.to_string());
        let device = format!("{}/{}", port.device, port.number);
        say!("{nid:28} {device:12} {:7} {:11} {node:4} {}", port.state, port.link_layer, port.rate)?;
    }
    tcp_nids().try_for_each(|(interface, nid)| say!("{:28} {interface}", nid.to_string()))?;
    match rdma::explain(None) {
        Some(fault) => say!("\nNo RDMA: {fault}")?,
        None => ports
            .iter()
            .filter_map(|(port, _)| port.fault())
            .try_for_each(|fault| say!("\nUnusable: {fault}"))?,
    }
    for Server { targets, paths } in servers {
        say!("\n{}", targets.join(", "))?;
        for path @ PathReport { nid, requests, bulk_bytes, outages, .. } in paths {
            let (state, cause) = state(path);
            let bytes = Size(*bulk_bytes).rounded();
            let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
            say!(
                "  {:28} {state:6} {requests} requests, {bytes}, {outages} outages{cause}",
                nid.to_string()
            )?;
        }
    }
    Ok(())
}

pub(super) async fn run(arguments: Arguments) -> Result<()> {
    let servers = match &arguments.cluster {
        Some(cluster) => servers(cluster).await?,
        None => Vec::new(),
    };
    if arguments.json { Ok(output::json(&to_json(&servers))?) } else { print(&servers) }
}
