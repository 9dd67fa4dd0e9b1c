//! Opening the devices that a configuration names, and making new ones. Serving formats nothing: a
//! missing disk must not come back as an empty one.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use sheen_cluster::Identity;
use sheen_hw::disk::{Device, FileDevice};
use sheen_proto::Fid;
use sheen_proto::map::DeviceId;
use sheen_proto::recovery::{Backup, BackupArea};
use sheen_volume::{Backups, Label, MIN_SIZE, Superblock};

use crate::config::Slot;
use crate::config::size::Size;
use crate::output::text;

/// A device, held exclusively, that holds the target it should.
pub(crate) struct Opened {
    pub(crate) device: Arc<FileDevice>,
    pub(crate) superblock: Superblock,
}

pub(crate) fn check_label(label: &Label, identity: &Identity, slot: &Slot) -> Result<()> {
    ensure!(
        label.cluster == identity.id || label.name != identity.name,
        "it holds {} of a file system that is also named \"{}\", and has the id {:032x}. That one's folder has been lost, \
         or `sheen init` was run with another; find that folder and use it, or its data cannot be reached",
        label.device,
        label.name.escape_debug(),
        label.cluster
    );
    ensure!(
        label.cluster == identity.id,
        "it belongs to another file system, \"{}\" with id {:032x}",
        label.name.escape_debug(),
        label.cluster
    );
    let found = label.device;
    ensure!((found.target, found.replica) == (slot.id.target, slot.id.replica), "it holds {found}");
    Ok(())
}

pub(crate) fn open(identity: &Identity, slot: &Slot) -> Result<Opened> {
    let open = || {
        let device = FileDevice::open(&slot.path)?;
        let superblock = Superblock::read(&device)?;
        check_label(&superblock.label, identity, slot)?;
        anyhow::Ok(Opened { device: Arc::new(device), superblock })
    };
    open().with_context(|| format!("cannot use {} as {}", text(&slot.path), slot.id))
}

/// The copy of the MGT on the slot's device, which may be in use, and whose that is.
pub(crate) fn backup(identity: &Identity, slot: &Slot) -> Option<(DeviceId, Backup)> {
    let device = FileDevice::inspect(&slot.path).ok()?;
    let superblock = Superblock::read(&device).ok().filter(|found| found.label.cluster == identity.id)?;
    Some((superblock.label.device, Backups::new(Arc::new(device), &superblock).read()?))
}

pub(crate) fn is_same(one: &Path, other: &Path) -> bool {
    let id = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino())).ok();
    one == other || id(one).is_some_and(|one| Some(one) == id(other))
}

/// The kernel does not lock a file that is mounted through a loop device.
pub(crate) fn check_no_loop(file: &Path) -> Result<()> {
    let backs = |entry: &fs::DirEntry| {
        let name = fs::read(entry.path().join("loop/backing_file")).unwrap_or_default();
        is_same(Path::new(std::ffi::OsStr::from_bytes(name.strip_suffix(b"\n").unwrap_or_default())), file)
    };
    match fs::read_dir("/sys/block").into_iter().flatten().flatten().find(backs) {
        Some(entry) => bail!("it is in use, by {}", text(&Path::new("/dev").join(entry.file_name()))),
        None => Ok(()),
    }
}

/// It must come before any read, after which the page cache would count as data.
pub(crate) fn has_no_data(file: &Path) -> Result<bool> {
    Ok(rustix::fs::seek(File::open(file)?, SeekFrom::Data(0)) == Err(Errno::NXIO))
}

/// The bytes of the file that is to be made for a slot.
pub(crate) fn new_size(slot: &Slot) -> Result<u64> {
    let size = slot.size.context("it does not exist, and there is no `size` to make it with")?;
    ensure!(size.0 >= MIN_SIZE, "{size} is too little space: a target needs {}", Size(MIN_SIZE));
    Ok(size.0)
}

/// Makes the file of a slot that has none.
pub(crate) fn create(slot: &Slot) -> Result<FileDevice> {
    Ok(FileDevice::create(&slot.path, new_size(slot)?)?)
}

/// Makes `device` an empty `id`, whatever it held.
pub(crate) fn overwrite(
    identity: &Identity,
    id: DeviceId,
    lost_below: Vec<Fid>,
    device: FileDevice,
) -> Result<()> {
    let label = Label {
        cluster: identity.id,
        name: identity.name.clone(),
        device: id,
        lost_below,
        salt: rand::random(),
    };
    sheen_volume::wipe(&device)?;
    sheen_volume::format(&(Arc::new(device) as Arc<dyn Device>), label)?;
    Ok(())
}
