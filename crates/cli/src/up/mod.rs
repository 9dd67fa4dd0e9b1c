//! `sheen up`: a whole file system on this machine.

mod fleet;
mod folder;
mod wiring;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use sheen_client::{Config, Health};
use sheen_cluster::Node;
use sheen_hw::Env;
use sheen_lnet::{Lane, driver};
use sheen_proto::status::Probe;

use self::fleet::{Fleet, Member};
use self::folder::{Folder, Shape};
use self::wiring::{Net, Wiring};
use crate::config::NodeConfig;
use crate::mount::Mounted;
use crate::output::{say, text};
use crate::signals::Stop;
use crate::size::Size;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The folder for the targets: formatted on first use, and reopened afterwards
    dir: PathBuf,
    /// How many OSTs [default: 4]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
    osts: Option<u16>,
    /// The size of each OST [default: 4G]
    #[arg(long, value_name = "SIZE")]
    ost_size: Option<Size>,
    /// The size of the MDT [default: 1G]
    #[arg(long, value_name = "SIZE")]
    mdt_size: Option<Size>,
    /// How many MDTs
    #[arg(long, default_value = "1", value_parser = ["1"])]
    mdts: String,
    /// How many copies of each target
    #[arg(long, default_value = "1", value_parser = ["1"])]
    replicas: String,
    /// The network: o2ib is every working RDMA port, with TCP as the fallback [default: as last time, or tcp]
    #[arg(long, value_enum, required_if_eq("rdma_only", "true"))]
    net: Option<Net>,
    /// With --net o2ib: never fall back to TCP
    #[arg(long)]
    rdma_only: bool,
    /// Run each server as a process of its own, with its id in DIR/NAME.pid
    #[arg(long)]
    processes: bool,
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

fn prepare(arguments: &Arguments, wiring: Option<&Wiring>, folder: &Folder) -> Result<Vec<Member>> {
    let found = folder.inspect()?;
    let (ost_size, mdt_size) =
        (arguments.ost_size.unwrap_or(Size(4 << 30)), arguments.mdt_size.unwrap_or(Size(1 << 30)));
    let shape = found.clone().unwrap_or_else(|| Shape::new(arguments.osts.unwrap_or(4), ost_size, mdt_size));
    let nids = match (wiring, &found) {
        (Some(wiring), _) => wiring.nids(0)?,
        (None, Some(_)) => NodeConfig::load(&folder.join("mgs0.toml"))?.listen,
        (None, None) => Wiring::loopback().nids(0)?,
    };
    wiring::check_host(&nids, shape.osts, arguments)?;
    if found.is_none() {
        folder.format(&shape)?;
    }
    unchanged("--osts", arguments.osts, shape.osts)?;
    unchanged("--ost-size", arguments.ost_size, shape.ost_size)?;
    unchanged("--mdt-size", arguments.mdt_size, shape.mdt_size)?;
    wiring.map_or(Ok(()), |wiring| folder.rewire(&shape, wiring))?;
    let member = |(name, _)| {
        let path = folder.join(&format!("{name}.toml"));
        Ok(Member { config: NodeConfig::load(&path)?, name, path })
    };
    shape.servers().into_iter().map(member).collect()
}

/// Waits until every target answers, even if only to say that it has failed, and then mounts.
async fn come_up(arguments: &Arguments, folder: &Folder, members: &[Member]) -> Result<Option<Mounted>> {
    let (env, mgs) = (Env::real(), &members[0].config);
    let key = sheen_cluster::read_key(&mgs.key_file)?;
    let node = Node::new(env.clone(), driver::host(&env), mgs.identity()?, key, mgs.uplink());
    let targets = members.iter().flat_map(|member| member.config.devices());
    join_all(targets.map(|(target, _)| node.cluster.call::<Health>(target, Lane::Urgent, &Probe::Health)))
        .await;
    if arguments.no_mount {
        return Ok(None);
    }
    std::fs::create_dir_all(folder.join("mnt"))?;
    // The folder's lock proves that the mount of any earlier `up` is dead.
    let config = Config::load(folder.join("client.toml"))?.succeeding(node.identity.id);
    Mounted::start(&config, &folder.join("mnt")).await.map(Some)
}

fn quoted(path: &Path) -> String {
    shlex::try_quote(&text(path)).map(Into::into).unwrap_or_default()
}

fn greet(folder: &Folder, osts: usize, mounted: Option<&Mounted>) -> Result<()> {
    // The program as it was started, since it may not be on the PATH.
    let sheen = quoted(Path::new(&std::env::args_os().next().unwrap_or_default()));
    let Some(mounted) = mounted else {
        let config = quoted(&folder.join("client.toml"));
        return Ok(say!(
            "Sheen is up, with {osts} OSTs and no mount.\n\nTry, in another terminal:\n  {sheen} status {config}\n  {sheen} mount {config} PATH\n\nCtrl-C stops it."
        )?);
    };
    let (mount, file) = (quoted(&folder.join("mnt")), quoted(&folder.join("mnt/demo")));
    Ok(say!(
        "Sheen is up, with {osts} OSTs, and mounted at {}\n\nTry, in another terminal:\n  {sheen} setstripe -c {osts} {file}\n  \
         dd if=/dev/urandom of={file} bs=1M count=100\n  {sheen} getstripe {file}\n  {sheen} df -h {mount}\n\nCtrl-C stops it.",
        text(mounted.mount.path())
    )?)
}

async fn supervise(
    arguments: &Arguments,
    folder: &Folder,
    members: &[Member],
    fleet: &mut Fleet,
    stop: &mut Stop,
) -> Result<()> {
    if arguments.processes { fleet.start_processes(members) } else { fleet.start_threads(members) }?;
    let mut mounted = tokio::select! {
        () = stop.asked() => return Ok(()),
        failure = fleet.failure() => return Err(failure),
        mounted = come_up(arguments, folder, members) => mounted?,
    };
    let _ = greet(folder, members.iter().map(|member| member.config.ost.len()).sum(), mounted.as_ref());
    let outcome = loop {
        tokio::select! {
            () = stop.asked() => break Ok(()),
            failure = fleet.failure() => match arguments.processes {
                true => tracing::warn!("{failure}; `sheen serve` on its configuration file brings it back"),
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
    sheen_fuse::clear_stale(&folder.join("mnt"))?;
    let mut fleet = Fleet::default();
    let outcome = supervise(&arguments, &folder, &members, &mut fleet, &mut stop).await;
    outcome.and(fleet.stop().await)
}
