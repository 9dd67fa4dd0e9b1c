//! The folder that `sheen up` keeps a file system in.
//!
//! `up.toml` says that the folder is ours. It is written first, as `up.toml.new`, and renamed when
//! all else is in place. So an interrupted start is recognised, and is begun again.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sheen_lnet::{Key, Nids, Role};
use sheen_volume::MIN_SIZE;

use super::wiring::Wiring;
use crate::config::{DeviceConfig, NodeConfig};
use crate::devices;
use crate::output::text;
use crate::size::Size;

const SHAPE: &str = "up.toml";
const UNFINISHED: &str = "up.toml.new";
const VERSION: u32 = 1;

/// What `up` formatted.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Shape {
    version: u32,
    pub(super) osts: u16,
    pub(super) ost_size: Size,
    pub(super) mdt_size: Size,
}

/// The folder, locked against another `up` for as long as this lives.
pub(super) struct Folder {
    path: PathBuf,
    lock: File,
}

impl Shape {
    pub(super) fn new(osts: u16, ost_size: Size, mdt_size: Size) -> Self {
        Self { version: VERSION, osts, ost_size, mdt_size }
    }

    /// The name of each server, and of its device, in the order to start them.
    pub(super) fn servers(&self) -> Vec<(String, String)> {
        let osts = (0..self.osts).map(|index| (format!("oss{index}"), format!("ost{index}.img")));
        [("mgs0".into(), "mgt0.img".into()), ("mds0".into(), "mdt0.img".into())]
            .into_iter()
            .chain(osts)
            .collect()
    }

    fn files(&self) -> Vec<String> {
        let servers = self.servers().into_iter().flat_map(|(name, image)| [format!("{name}.toml"), image]);
        servers.chain(["server.key", "client.key", "client.toml"].map(String::from)).collect()
    }
}

/// A port that is free now. It lies below the ephemeral range, so that it is likely to stay free.
fn free_port() -> Result<u16> {
    let mut ports = (0..100).map(|_| rand::random_range(20_000..32_000));
    ports
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .context("cannot listen on 127.0.0.1; is the loopback interface up?")
}

fn client_config(mgs: &Nids, rdma_only: bool) -> Result<String> {
    let (mgs, rdma_only) = (toml::Value::try_from(mgs)?, if rdma_only { "rdma_only = true\n" } else { "" });
    Ok(format!("mgs = {mgs}\nkey_file = \"client.key\"\n{rdma_only}"))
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
            let shape: Shape = sheen_cluster::read_config(&self.join(SHAPE))?;
            ensure!(
                shape.version == VERSION,
                "{} has version {}, and this program reads version {VERSION}",
                text(&self.join(SHAPE)),
                shape.version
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
            let (folder, name) = (text(&self.path), text(Path::new(&entry.file_name())));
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

    /// Moves the file system to other networks. The MGS's file is changed last, so a move that was
    /// interrupted is made again.
    pub(super) fn rewire(&self, shape: &Shape, wiring: &Wiring) -> Result<()> {
        let files: Vec<_> = shape.servers().into_iter().map(|(name, _)| format!("{name}.toml")).collect();
        let read = |file: &str| sheen_cluster::read_config::<NodeConfig>(&self.join(file));
        let present = read(&files[0])?;
        let mgs = wiring.nids(present.listen[0].address.port())?;
        if (&present.listen, present.rdma_only) == (&mgs, wiring.rdma_only) {
            return Ok(());
        }
        let replace = |file: &str, contents: String| {
            let new = format!("{file}.new");
            let _ = fs::remove_file(self.join(&new));
            self.write(&new, 0o644, &contents)?;
            anyhow::Ok(fs::rename(self.join(&new), self.join(file))?)
        };
        replace("client.toml", client_config(&mgs, wiring.rdma_only)?)?;
        for file in files.iter().rev() {
            let config = read(file)?;
            let listen = if config.mgt.is_some() { mgs.clone() } else { wiring.nids(0)? };
            let config = NodeConfig { mgs: mgs.clone(), listen, rdma_only: wiring.rdma_only, ..config };
            replace(file, toml::to_string(&config)?)?;
        }
        Ok(self.lock.sync_all()?)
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
        let needed = shape
            .ost_size
            .0
            .saturating_mul(shape.osts.into())
            .saturating_add(shape.mdt_size.0)
            .saturating_add(MIN_SIZE);
        let space = rustix::fs::fstatvfs(&self.lock)?;
        let (needed, available) = (Size(needed), Size(space.f_bavail.saturating_mul(space.f_frsize)));
        ensure!(
            needed.0 <= available.0,
            "too little space in {}: the targets need {}, and {} is available; lower --ost-size or --osts",
            text(&self.path),
            needed.rounded(),
            available.rounded()
        );
        self.fill(shape).inspect_err(|_| self.remove(shape))
    }

    fn fill(&self, shape: &Shape) -> Result<()> {
        self.write(UNFINISHED, 0o644, &toml::to_string(shape)?)?;
        let (key, mgs) = (Key::new(rand::random()), Wiring::loopback().nids(free_port()?)?);
        self.write("server.key", 0o600, &(key.to_hex() + "\n"))?;
        self.write("client.key", 0o600, &(key.for_role(Role::Client).to_hex() + "\n"))?;
        self.write("client.toml", 0o644, &client_config(&mgs, false)?)?;
        let common = NodeConfig {
            name: "sheen".into(),
            id: format!("{:032x}", rand::random::<u128>()),
            mgs: mgs.clone(),
            key_file: "server.key".into(),
            listen: Wiring::loopback().nids(0)?,
            rdma_only: false,
            pid_file: None,
            mgt: None,
            mdt: Vec::new(),
            ost: Vec::new(),
        };
        for (number, (name, image)) in (0..).zip(shape.servers()) {
            let device = |index, size| DeviceConfig { index, path: image.into(), size: Some(size) };
            let mut config = NodeConfig { pid_file: Some(format!("{name}.pid").into()), ..common.clone() };
            match number {
                0 => (config.listen, config.mgt) = (mgs.clone(), Some(device(0, Size(MIN_SIZE)))),
                1 => config.mdt.push(device(0, shape.mdt_size)),
                _ => config.ost.push(device(number - 2, shape.ost_size)),
            }
            let file = format!("{name}.toml");
            self.write(&file, 0o644, &toml::to_string(&config)?)?;
            let config = NodeConfig::load(&self.join(&file))?;
            config.devices().try_for_each(|(target, device)| {
                devices::format(&config.identity()?, target, device).map(drop)
            })?;
        }
        fs::rename(self.join(UNFINISHED), self.join(SHAPE))?;
        Ok(self.lock.sync_all()?)
    }
}
