//! `sheen up`: a whole file system on this machine.

mod fleet;
mod folder;
mod metrics;
mod wiring;

use std::fmt::Display;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use sheen_client::Config;
use sheen_client::gateway::ConfigExt;
use sheen_cluster::Cluster;
use sheen_hw::Env;
use sheen_lnet::Lane;
use sheen_proto::Target;
use sheen_proto::map::DeviceId;
use sheen_proto::status::Condition;
use tokio::time::{sleep, timeout};

use self::fleet::{Fleet, Member};
use self::folder::{Folder, GATEWAY, Shape};
use self::wiring::{Net, Wiring};
use crate::commands::mount::Mounted;
use crate::config::NodeConfig;
use crate::config::size::Size;
use crate::output::{say, text};
use crate::wiring::metrics::Endpoint;
use crate::wiring::signals::Stop;

/// How long the start waits for every replica to be in sync, once the MGS and the MDS serve.
const SYNC_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The folder for the targets: formatted on first use, and reopened afterwards
    dir: PathBuf,
    /// How many OSTs [default: 4]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
    osts: Option<u16>,
    /// The size of each OST [default: 4G, or less so that all take at most half of the free space]
    #[arg(long, value_name = "SIZE")]
    ost_size: Option<Size>,
    /// The size of each MDT [default: likewise]
    #[arg(long, value_name = "SIZE")]
    mdt_size: Option<Size>,
    /// How many MDTs [default: 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=64))]
    mdts: Option<u16>,
    /// How many copies of each OST; with 2 or 3, the MGT and each MDT have 3 [default: 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=3))]
    replicas: Option<u8>,
    /// The network: o2ib is every working RDMA port, with TCP as the fallback [default: as last time, or tcp]
    #[arg(long, value_enum, required_if_eq("rdma_only", "true"))]
    net: Option<Net>,
    /// With --net o2ib: never fall back to TCP
    #[arg(long)]
    rdma_only: bool,
    /// Run each server as a process of its own, with its id in DIR/NAME.pid
    #[arg(long)]
    processes: bool,
    /// Also serve NFSv4.1 to this host, with the pNFS data servers on the ports after this one
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    nfs: Option<u16>,
    /// Serve metrics for Prometheus on loopback: the mount's on this port, and each server's on the next
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    metrics: Option<u16>,
    /// Run the servers, but do not mount
    #[arg(long)]
    no_mount: bool,
}

fn unchanged<T: PartialEq + Display>(flag: &str, asked: Option<T>, formatted: T) -> Result<()> {
    ensure!(
        asked.is_none_or(|asked| asked == formatted),
        "the folder was formatted with {flag} {formatted}; leave the flag out, or name a new folder"
    );
    Ok(())
}

fn prepare(arguments: &Arguments, wiring: Option<&Wiring>, folder: &Folder) -> Result<(Shape, Vec<Member>)> {
    let found = folder.inspect()?;
    let available = folder.available()?;
    let shape = found.clone().unwrap_or_else(|| Shape::new(arguments, available));
    let nids = match (wiring, &found) {
        (Some(wiring), _) => wiring.nids(0)?,
        (None, Some(_)) => NodeConfig::load(&folder.join("mgs0.toml"))?.listener(0)?,
        (None, None) => Wiring::loopback().nids(0)?,
    };
    wiring::check_host(&nids, &shape, arguments)?;
    if found.is_none() {
        folder.format(&shape)?;
        let _ = say!(
            "Formatted {}. It takes {} of the {} that were free: {} for each OST, and {} for each MDT.",
            text(&arguments.dir),
            shape.total().rounded(),
            available.rounded(),
            shape.ost_size,
            shape.mdt_size
        );
    }
    unchanged("--osts", arguments.osts, shape.osts)?;
    unchanged("--mdts", arguments.mdts, shape.mdts)?;
    unchanged("--replicas", arguments.replicas, shape.replicas)?;
    unchanged("--ost-size", arguments.ost_size, shape.ost_size)?;
    unchanged("--mdt-size", arguments.mdt_size, shape.mdt_size)?;
    wiring.map_or(Ok(()), |wiring| folder.rewire(&shape, wiring))?;
    folder.export(&shape, arguments.nfs)?;
    metrics::assign(folder, &shape, arguments)?;
    let member = |name| {
        let path = folder.join(&format!("{name}.toml"));
        Ok(Member { config: NodeConfig::load(&path)?, name, path })
    };
    let names =
        shape.servers().into_iter().map(|(name, _)| name).chain(arguments.nfs.map(|_| GATEWAY.to_owned()));
    let members = names.map(member).collect::<Result<_>>()?;
    Ok((shape, members))
}

/// Waits until the device is in sync or, with `whole`, its target serves. An only copy may also have failed.
async fn until_ready(cluster: &Cluster, DeviceId { target, replica, replicas, .. }: DeviceId, whole: bool) {
    loop {
        let map = cluster.refresh().await;
        // It has been moved or removed.
        if map.targets.get(&target).is_some_and(|chain| chain.get(replica).is_none()) {
            return;
        }
        let health = match (replicas, whole) {
            (2.., true) => Ok(cluster.health(target).await),
            _ => {
                cluster
                    .ask(
                        target,
                        replica,
                        Lane::Urgent,
                        &sheen_proto::replica::Health,
                        &mut None,
                        std::future::pending(),
                    )
                    .await
            }
        };
        if health
            .is_ok_and(|health| health.map_or(replicas == 1, |health| health.condition == Condition::InSync))
        {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

async fn come_up(arguments: &Arguments, folder: &Folder, members: &[Member]) -> Result<Option<Mounted>> {
    let node = members[0].config.node(&Env::real())?;
    let devices = || members.iter().flat_map(|member| member.config.devices()).map(|slot| slot.id);
    join_all(
        devices()
            .filter(|id| id.replica.0 == 0 && (id.replicas == 1 || !matches!(id.target, Target::Ost(_))))
            .map(|id| until_ready(&node.cluster, id, true)),
    )
    .await;
    // Twice, since the last replica to return starts a new chain for the others too.
    let in_sync = async {
        for _ in 0..2 {
            join_all(devices().filter(|id| id.replicas > 1).map(|id| until_ready(&node.cluster, id, false)))
                .await;
        }
    };
    if timeout(SYNC_PATIENCE, in_sync).await.is_err() {
        tracing::warn!("not every replica is in sync; `sheen status` shows which");
    }
    if let Some(port) = arguments.nfs {
        let listens = async {
            while tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_err() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(SYNC_PATIENCE, listens).await.context("the NFS gateway did not start")?;
    }
    if arguments.no_mount {
        return Ok(None);
    }
    if !sheen_fuse::is_stale(&folder.join("mnt")) {
        std::fs::create_dir_all(folder.join("mnt"))?;
    }
    // The folder's lock proves that the mount of any earlier `up` is dead.
    let config = Config::load(folder.join("client.toml"))?.succeeding(node.identity.id);
    Mounted::start(&config, &folder.join("mnt"), &Default::default()).await.map(Some)
}

fn quoted(path: &Path) -> String {
    shlex::try_quote(&text(path)).map(Into::into).unwrap_or_default()
}

fn greet(folder: &Folder, osts: usize, mounted: Option<&Mounted>, nfs: Option<u16>) -> Result<()> {
    // The program as it was started, since it may not be on the PATH.
    let sheen = quoted(Path::new(&std::env::args_os().next().unwrap_or_default()));
    let [config, mount, file] = ["client.toml", "mnt", "mnt/demo"].map(|name| quoted(&folder.join(name)));
    let (state, commands) = match mounted {
        None => (" and no mount.".into(), format!("{sheen} status {config}\n  {sheen} mount {config} PATH")),
        Some(mounted) => (
            format!(", and mounted at {}", text(mounted.mount.path())),
            format!(
                "{sheen} setstripe -c {osts} {file}\n  dd if=/dev/urandom of={file} bs=1M count=100\n  \
                 {sheen} getstripe {file}\n  {sheen} df -h {mount}"
            ),
        ),
    };
    let nfs = nfs.map(|port| {
        format!("\n\nTo mount it over NFS, as root:\n  mount -t nfs -o vers=4.1,port={port} 127.0.0.1:/ PATH")
    });
    Ok(say!(
        "Sheen is up, with {osts} OSTs{state}\n\nTry, in another terminal:\n  {commands}{}\n\nCtrl-C stops it.",
        nfs.unwrap_or_default()
    )?)
}

async fn supervise(
    arguments: &Arguments,
    folder: &Folder,
    (shape, members): &(Shape, Vec<Member>),
    fleet: &mut Fleet,
    stop: &mut Stop,
) -> Result<()> {
    let replicated = shape.replicas > 1;
    let endpoint = Endpoint::bind(metrics::of_mount(arguments))?;
    if arguments.processes {
        fleet.start_processes(members)
    } else {
        fleet.start_threads(members, replicated)
    }?;
    let mut coming = std::pin::pin!(come_up(arguments, folder, members));
    let mut mounted = loop {
        ensure!(!fleet.is_empty(), "no server could start");
        tokio::select! {
            () = stop.asked() => return Ok(()),
            failure = fleet.failure() => if replicated { tracing::warn!("{failure:#}") } else { return Err(failure) },
            mounted = &mut coming => break mounted?,
        }
    };
    mounted.iter().for_each(|mounted| endpoint.show_gateway("mount", &mounted.client));
    let _ = metrics::announce(shape, arguments);
    let _ = greet(folder, shape.osts.into(), mounted.as_ref(), arguments.nfs);
    let outcome = loop {
        tokio::select! {
            () = stop.asked() => break Ok(()),
            failure = fleet.failure() => match arguments.processes {
                true => tracing::warn!("{failure}; `sheen serve` on its configuration file brings it back"),
                false if replicated => tracing::warn!("{failure:#}"),
                false => break Err(failure),
            },
            Some(_) = async { Some(mounted.as_mut()?.mount.ended().await) } => tracing::info!("the file system was unmounted; the servers go on"),
        }
    };
    match mounted {
        Some(mounted) => outcome.and(mounted.stop().await),
        None => outcome,
    }
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut stop = Stop::listen()?;
    if !arguments.no_mount {
        sheen_fuse::check_host()
            .map_err(|error| anyhow::anyhow!("{error}. With --no-mount, the servers run without FUSE"))?;
    }
    let wiring = arguments.net.map(|net| Wiring::new(net, arguments.rdma_only)).transpose()?;
    let folder = Folder::lock(&arguments.dir)?;
    let members = prepare(&arguments, wiring.as_ref(), &folder)?;
    if arguments.no_mount {
        sheen_fuse::clear_stale(&folder.join("mnt"))?;
    }
    let mut fleet = Fleet::default();
    let outcome = supervise(&arguments, &folder, &members, &mut fleet, &mut stop).await;
    outcome.and(fleet.stop().await)
}
