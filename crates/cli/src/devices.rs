//! Opening and formatting the devices that a configuration names. Nothing that holds data is ever
//! formatted, and serving formats nothing: a missing disk must not come back as an empty one.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sheen_cluster::Identity;
use sheen_hw::disk::{Device, FileDevice};
use sheen_proto::Target;
use sheen_volume::{Label, MIN_SIZE, Refusal, Superblock};

use crate::config::{DeviceConfig, NodeConfig};
use crate::output::{say, text};
use crate::size::Size;

/// A device, held exclusively, that holds the target it should.
pub(crate) struct Opened {
    pub(crate) device: Arc<FileDevice>,
    pub(crate) superblock: Superblock,
}

fn check_label(label: &Label, identity: &Identity, target: Target) -> Result<()> {
    ensure!(
        label.cluster == identity.id,
        "it belongs to another file system, \"{}\" with id {:032x}",
        label.name.escape_debug(),
        label.cluster
    );
    ensure!(label.target == target, "it holds {}", label.target);
    Ok(())
}

pub(crate) fn open(identity: &Identity, target: Target, config: &DeviceConfig) -> Result<Opened> {
    let open = || {
        let device = FileDevice::open(&config.path)?;
        let superblock = Superblock::read(&device)?;
        check_label(&superblock.label, identity, target)?;
        anyhow::Ok(Opened { device: Arc::new(device), superblock })
    };
    open().with_context(|| format!("cannot use {} as {target}", text(&config.path)))
}

/// Formats the device, and returns false if it already holds this target.
pub(crate) fn format(identity: &Identity, target: Target, config: &DeviceConfig) -> Result<bool> {
    let format = || {
        let device = if config.path.try_exists()? {
            let device = FileDevice::open(&config.path)?;
            match Superblock::read(&device) {
                Ok(superblock) => return check_label(&superblock.label, identity, target).map(|()| false),
                // A file may hold data anywhere, and one that is not wanted is easily removed.
                Err(Refusal::Blank) if config.path.is_file() => {
                    bail!("the file exists and is not a Sheen target; remove it if it is not needed")
                }
                Err(Refusal::Blank) => device,
                Err(refusal) => return Err(refusal.into()),
            }
        } else {
            let size = config.size.context("it does not exist, and there is no `size` to make it with")?;
            ensure!(size.0 >= MIN_SIZE, "{size} is too little space: a target needs {}", Size(MIN_SIZE));
            FileDevice::create(&config.path, size.0)?
        };
        let label = Label {
            cluster: identity.id,
            name: identity.name.clone(),
            target,
            volume: rand::random(),
            salt: rand::random(),
        };
        sheen_volume::format(&(Arc::new(device) as Arc<dyn Device>), label)?;
        Ok(true)
    };
    format().with_context(|| format!("cannot format {} as {target}", text(&config.path)))
}

pub(crate) fn format_node(config: &NodeConfig) -> Result<()> {
    for (target, device) in config.devices() {
        let outcome = if format(&config.identity()?, target, device)? {
            "formatted"
        } else {
            "already formatted, and left alone"
        };
        say!("{target}: {} {outcome}", text(&device.path))?;
    }
    Ok(())
}
