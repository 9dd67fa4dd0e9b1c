//! The folder that `sheen up` keeps a file system in.
//!
//! `up.toml` says that the folder is ours. It is written first, as `up.toml.new`, and renamed when
//! all else is in place. So an interrupted start is recognised, and is begun again.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sheen_cluster::MgsList;
use sheen_cluster::keys::{Claim, Keyring, Power};
use sheen_nfs::Export;
use sheen_proto::{MdtIndex, OstIndex, Target};
use sheen_volume::MIN_SIZE;

use super::Arguments;
use super::wiring::Wiring;
use crate::config::size::Size;
use crate::config::{DeviceConfig, NodeConfig, client_text};
use crate::output::{kind_and_index, text};

const SHAPE: &str = "up.toml";
const UNFINISHED: &str = "up.toml.new";
const VERSION: u32 = 1;
/// Of an OST or an MDT, where there is room.
const USUAL_SIZE: u64 = 4 << 30;
/// The name of the NFS metadata gateway.
pub(super) const GATEWAY: &str = "nfs0";

/// What `up` formatted.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Shape {
    version: u32,
    pub(super) osts: u16,
    pub(super) mdts: u16,
    pub(super) replicas: u8,
    pub(super) ost_size: Size,
    pub(super) mdt_size: Size,
}

/// The folder, locked against another `up` for as long as this lives.
pub(super) struct Folder {
    path: PathBuf,
    lock: File,
}

impl Shape {
    /// A size that is not given is the largest power of two, up to the usual one, with which all fits in half of `available`.
    pub(super) fn new(arguments: &Arguments, available: Size) -> Self {
        let with = |size: u64| Self {
            version: VERSION,
            osts: arguments.osts.unwrap_or(4),
            mdts: arguments.mdts.unwrap_or(1),
            replicas: arguments.replicas.unwrap_or(1),
            ost_size: arguments.ost_size.unwrap_or(Size(size)),
            mdt_size: arguments.mdt_size.unwrap_or(Size(size)),
        };
        let mut size = USUAL_SIZE;
        while size > MIN_SIZE && with(size).total().0 > available.0 / 2 {
            size /= 2;
        }
        with(size)
    }

    /// What all its devices take.
    pub(super) fn total(&self) -> Size {
        let devices = self.servers().into_iter().flat_map(|(_, devices)| devices);
        Size(devices.flat_map(|(_, device)| device.size).fold(0, |sum, size| sum.saturating_add(size.0)))
    }

    /// How many replicas the MGT and each MDT have.
    pub(super) fn members(&self) -> u8 {
        if self.replicas > 1 { 3 } else { 1 }
    }

    /// The name of each server with its devices, the MGS first. Each OSS is the head of one OST.
    pub(super) fn servers(&self) -> Vec<(String, Vec<(Target, DeviceConfig)>)> {
        let device = |target, (replica, replicas): (u8, u8), size| {
            let (kind, index) = kind_and_index(target);
            let suffix = if replica > 0 { format!(".{replica}") } else { String::new() };
            let path = format!("{kind}{index}{suffix}.img").into();
            let several = replicas > 1;
            (
                target,
                DeviceConfig {
                    index,
                    replica: several.then_some(replica),
                    replicas: several.then_some(replicas),
                    joins: false,
                    path,
                    size: Some(size),
                    nfs: None,
                },
            )
        };
        let group = |role: &'static str, target, size| {
            (0..self.members()).map(move |replica| {
                let number = kind_and_index(target).1 * u16::from(self.members()) + u16::from(replica);
                (format!("{role}{number}"), vec![device(target, (replica, self.members()), size)])
            })
        };
        let count = self.osts.max(self.replicas.into());
        let osses = (0..count).map(|server| {
            let held =
                (0..self.replicas).map(|replica| ((server + count - u16::from(replica)) % count, replica));
            let held = held.filter(|(ost, _)| *ost < self.osts);
            let devices = held.map(|(ost, replica)| {
                device(Target::Ost(OstIndex(ost)), (replica, self.replicas), self.ost_size)
            });
            (format!("oss{server}"), devices.collect())
        });
        group("mgs", Target::Mgt, Size(MIN_SIZE))
            .chain((0..self.mdts).flat_map(|mdt| group("mds", Target::Mdt(MdtIndex(mdt)), self.mdt_size)))
            .chain(osses)
            .collect()
    }

    fn files(&self) -> Vec<String> {
        let servers = self.servers().into_iter().flat_map(|(name, devices)| {
            devices.into_iter().map(|(_, device)| text(&device.path)).chain([format!("{name}.toml")])
        });
        servers.chain(["server.key", "client.key", "client.toml"].map(String::from)).collect()
    }
}

/// Ports that are free now. They lie below the ephemeral range, so that they are likely to stay free.
fn free_ports(count: u8) -> Result<Vec<u16>> {
    let tries = rand::seq::index::sample(&mut rand::rng(), 12_000, 100)
        .into_iter()
        .flat_map(|port| u16::try_from(20_000 + port));
    let ports: Vec<_> = tries
        .filter(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .take(count.into())
        .collect();
    ensure!(ports.len() == usize::from(count), "cannot listen on 127.0.0.1; is the loopback interface up?");
    Ok(ports)
}

fn mgs_list(wiring: &Wiring, ports: impl IntoIterator<Item = u16>) -> Result<MgsList> {
    MgsList::new(ports.into_iter().map(|port| wiring.nids(port)).collect::<Result<_>>()?)
        .map_err(anyhow::Error::msg)
}

impl Folder {
    pub(super) fn lock(path: &Path) -> Result<Self> {
        let lock = fs::create_dir_all(path)
            .and_then(|()| File::open(path))
            .with_context(|| format!("cannot use {} as a folder", text(path)))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), lock }),
            Err(TryLockError::WouldBlock) => bail!("{} is in use by another `sheen up`", text(path)),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", text(path)))
            }
        }
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The shape of the file system that is here, or `None` if the folder is free for one.
    pub(super) fn inspect(&self) -> Result<Option<Shape>> {
        if self.join(SHAPE).try_exists()? {
            /// A later version may have other fields.
            #[derive(Deserialize)]
            struct Head {
                version: u32,
            }
            let Head { version } = sheen_cluster::read_config(&self.join(SHAPE))?;
            ensure!(
                version == VERSION,
                "{} has version {version}, and this program reads version {VERSION}",
                text(&self.join(SHAPE))
            );
            let shape: Shape = sheen_cluster::read_config(&self.join(SHAPE))?;
            ensure!(
                (1..=256).contains(&shape.osts)
                    && (1..=64).contains(&shape.mdts)
                    && (1..=3).contains(&shape.replicas),
                "{} has an impossible `osts`, `mdts` or `replicas`",
                text(&self.join(SHAPE))
            );
            return Ok(Some(shape));
        }
        if let Ok(unfinished) = sheen_cluster::read_config(&self.join(UNFINISHED)) {
            self.remove(&unfinished);
        }
        // A folder that is a file system of its own has `lost+found`.
        if let Some(entry) =
            fs::read_dir(&self.path)?.flatten().find(|entry| entry.file_name() != "lost+found")
        {
            let folder = text(&self.path);
            let name = text(Path::new(&entry.file_name()));
            bail!(
                "{folder} holds other data ({name}) and is not a Sheen folder, so it is left untouched; name a new or empty one"
            );
        }
        Ok(None)
    }

    fn remove(&self, shape: &Shape) {
        shape
            .files()
            .iter()
            .map(String::as_str)
            .chain([UNFINISHED])
            .for_each(|name| drop(fs::remove_file(self.join(name))));
    }

    fn write(&self, name: &str, mode: u32, contents: &str) -> Result<()> {
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(self.join(name));
        file.and_then(|mut file| file.write_all(contents.as_bytes()).and_then(|()| file.sync_all()))
            .with_context(|| format!("cannot write {}", text(&self.join(name))))
    }

    pub(super) fn replace(&self, file: &str, contents: &str) -> Result<()> {
        // A restart must not need room on the disk.
        if fs::read(self.join(file)).is_ok_and(|present| present == contents.as_bytes()) {
            return Ok(());
        }
        let new = format!("{file}.new");
        let _ = fs::remove_file(self.join(&new));
        self.write(&new, 0o644, contents)?;
        Ok(fs::rename(self.join(&new), self.join(file))?)
    }

    /// Has NFS served on `port`, with a data server beside each replica of an OST on the ports after it, or not at all.
    pub(super) fn export(&self, shape: &Shape, port: Option<u16>) -> Result<()> {
        let gateway = format!("{GATEWAY}.toml");
        if port.is_none() && !self.join(&gateway).try_exists()? {
            return Ok(());
        }
        let count = shape.osts * u16::from(shape.replicas);
        ensure!(
            port.is_none_or(|port| port.checked_add(count).is_some()),
            "--nfs needs {count} more ports after its own, for the data servers"
        );
        let address = |after: u16| port.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port + after)));
        let read = |file: &str| sheen_cluster::read_config::<NodeConfig>(&self.join(file));
        let export = Vec::from_iter(port.map(|_| Export::loopback()));
        if port.is_some() {
            let nfs = address(0);
            let pid_file = Some(format!("{GATEWAY}.pid").into());
            let config = NodeConfig {
                nfs,
                export: export.clone(),
                pid_file,
                listen: None,
                metrics: read(&gateway).ok().and_then(|present| present.metrics),
                mgt: None,
                ..read("mgs0.toml")?
            };
            self.replace(&gateway, &toml::to_string(&config)?)?;
        }
        for (name, _) in shape.servers().into_iter().filter(|(name, _)| name.starts_with("oss")) {
            let mut config = NodeConfig { export: export.clone(), ..read(&format!("{name}.toml"))? };
            for ost in &mut config.ost {
                ost.nfs = address(
                    1 + ost.index.min(shape.osts - 1)
                        + shape.osts * u16::from(ost.replica.unwrap_or(0).min(shape.replicas - 1)),
                );
            }
            self.replace(&format!("{name}.toml"), &toml::to_string(&config)?)?;
        }
        if port.is_none() {
            fs::remove_file(self.join(&gateway))?;
        }
        Ok(())
    }

    /// Moves the file system to other networks. The MGS's file is changed last, so a move that was
    /// interrupted is made again.
    pub(super) fn rewire(&self, shape: &Shape, wiring: &Wiring) -> Result<()> {
        let files: Vec<_> = shape.servers().into_iter().map(|(name, _)| format!("{name}.toml")).collect();
        let read = |file: &str| sheen_cluster::read_config::<NodeConfig>(&self.join(file));
        let present = read(&files[0])?;
        let mgs = mgs_list(wiring, present.mgs.members().iter().map(|nids| nids[0].address.port()))?;
        if (&present.mgs, present.rdma_only) == (&mgs, wiring.rdma_only) {
            return Ok(());
        }
        self.replace("client.toml", &client_text(&mgs, "client.key", wiring.rdma_only)?)?;
        for file in files.iter().rev() {
            let config = read(file)?;
            let listen = Some(wiring.nids(if config.mgt.is_some() {
                config.listener(0)?[0].address.port()
            } else {
                0
            })?);
            let config = NodeConfig { mgs: mgs.clone(), listen, rdma_only: wiring.rdma_only, ..config };
            self.replace(file, &toml::to_string(&config)?)?;
        }
        Ok(self.lock.sync_all()?)
    }

    /// The free space of its file system.
    pub(super) fn available(&self) -> Result<Size> {
        let space = rustix::fs::fstatvfs(&self.lock)?;
        Ok(Size(space.f_bavail.saturating_mul(space.f_frsize)))
    }

    /// Formats the folder, or leaves it as it was.
    pub(super) fn format(&self, shape: &Shape) -> Result<()> {
        for (flag, size) in [("--ost-size", shape.ost_size), ("--mdt-size", shape.mdt_size)] {
            ensure!(
                size.0 >= MIN_SIZE,
                "{flag} {size} is too little space: a target needs {}",
                Size(MIN_SIZE)
            );
        }
        let needed = shape.total();
        let available = self.available()?;
        ensure!(
            needed.0 <= available.0,
            "too little space in {}: the targets need {}, and {} is available; lower --ost-size, --mdt-size or --osts",
            text(&self.path),
            needed.rounded(),
            available.rounded()
        );
        self.fill(shape).inspect_err(|_| self.remove(shape))
    }

    fn fill(&self, shape: &Shape) -> Result<()> {
        self.write(UNFINISHED, 0o644, &toml::to_string(shape)?)?;
        let key = Keyring::generate(rand::random());
        let mgs = mgs_list(&Wiring::loopback(), free_ports(shape.members())?)?;
        self.write("server.key", 0o600, &key.to_text())?;
        self.write("client.key", 0o600, &key.issue(Claim::new("admin", 1, Power::Admin)).to_text())?;
        self.write("client.toml", 0o644, &client_text(&mgs, "client.key", false)?)?;
        let common = NodeConfig {
            name: "sheen".into(),
            id: format!("{:032x}", rand::random::<u128>()),
            mgs: mgs.clone(),
            key_file: "server.key".into(),
            listen: Some(Wiring::loopback().nids(0)?),
            nfs: None,
            export: Vec::new(),
            rdma_only: false,
            min_replicas: None,
            pid_file: None,
            metrics: None,
            mgt: None,
            mdt: Vec::new(),
            ost: Vec::new(),
        };
        for (number, (name, devices)) in shape.servers().into_iter().enumerate() {
            let mut config = NodeConfig { pid_file: Some(format!("{name}.pid").into()), ..common.clone() };
            for (target, device) in devices {
                match target {
                    Target::Mgt => {
                        (config.listen, config.mgt) = (Some(mgs.members()[number].clone()), Some(device))
                    }
                    Target::Mdt(_) => config.mdt.push(device),
                    Target::Ost(_) => config.ost.push(device),
                }
            }
            let file = format!("{name}.toml");
            self.write(&file, 0o644, &toml::to_string(&config)?)?;
            crate::commands::format::all_blank(&NodeConfig::load(&self.join(&file))?)?;
        }
        fs::rename(self.join(UNFINISHED), self.join(SHAPE))?;
        Ok(self.lock.sync_all()?)
    }
}
