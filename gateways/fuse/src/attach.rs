//! Root's way of mounting, through the calls that make a mount before they give it a place.
//!
//! It can then take the place of a dead one with no moment at which the directory beneath shows. It can also be a
//! `fuseblk` mount, the only kind whose server hears of `syncfs`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen, move_mount,
};

use crate::mount::{Flags, SUBTYPE, clear_stale, detach, is_stale};

/// From this release on, Linux passes `syncfs` to the server of a `fuseblk` mount.
const SYNCFS_RELEASE: [u32; 2] = [6, 18];

/// A mount that has no place yet.
pub(crate) struct Detached(OwnedFd);

/// Whether the kernel is of that release or a later one.
pub(crate) fn is_linux_from(wanted: [u32; 2]) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers =
        release.split(|letter: char| !letter.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    numbers.take(2).ge(wanted)
}

/// Describes a file system of `kind`, and returns it with its end of the connection.
fn configure(kind: &str, source: &str, flags: Flags) -> io::Result<(OwnedFd, File)> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    let descriptor = device.as_raw_fd().to_string();
    let group = rustix::process::getgid().as_raw().to_string();
    let values = [
        ("source", source),
        ("subtype", SUBTYPE),
        ("fd", &descriptor),
        ("rootmode", "40000"),
        ("user_id", "0"),
        ("group_id", &group),
    ];
    for (key, value) in values {
        fsconfig_set_string(&context, key, value)?;
    }
    let chosen = [(Flags::RDONLY, "ro"), (Flags::SYNCHRONOUS, "sync"), (Flags::DIRSYNC, "dirsync")];
    let chosen = chosen.into_iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, key)| key);
    for key in chosen.chain(["default_permissions", "allow_other"]) {
        fsconfig_set_flag(&context, key)?;
    }
    Ok((context, device))
}

/// `fuseblk` needs a block device, which it never reads. The source must be a path to that, and is also what `df` shows
/// and `mount -a` looks for. So it is made one under a root of its own.
fn create_on_block_device(source: &str, flags: Flags) -> io::Result<(OwnedFd, File)> {
    let block_device = sheen_hw::fuse::empty_loop_device()?;
    let number = block_device.metadata()?.rdev();
    let (context, device) = configure("fuseblk", source, flags)?;
    fsconfig_set_string(&context, "blksize", "4096")?;
    let scratch = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&scratch)?;
    let root = fsmount(&scratch, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    sheen_hw::fuse::with_root(root.as_fd(), || {
        Path::new(source).parent().map_or(Ok(()), std::fs::create_dir_all)?;
        rustix::fs::mknodat(CWD, source, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number)?;
        Ok(fsconfig_create(&context)?)
    })?;
    Ok((context, device))
}

impl Detached {
    /// Also returns the server's end of the connection.
    pub(crate) fn new(source: &str, flags: Flags) -> io::Result<(Self, OwnedFd)> {
        let on_block_device = is_linux_from(SYNCFS_RELEASE).then(|| create_on_block_device(source, flags));
        let (context, device) = match on_block_device {
            Some(Ok(created)) => created,
            other => {
                if let Some(Err(error)) = other {
                    tracing::info!("`syncfs` will not reach this mount, which has no loop device: {error}");
                }
                let (context, device) = configure("fuse", source, flags)?;
                fsconfig_create(&context)?;
                (context, device)
            }
        };
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOATIME;
        attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, flags.contains(Flags::RDONLY));
        attributes.set(MountAttrFlags::MOUNT_ATTR_NOSUID, flags.contains(Flags::NOSUID));
        attributes.set(MountAttrFlags::MOUNT_ATTR_NODEV, flags.contains(Flags::NODEV));
        attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, flags.contains(Flags::NOEXEC));
        Ok((Self(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?), device.into()))
    }

    /// Puts it at `path`, in place of any dead mount.
    pub(crate) fn attach(self, path: &Path) -> io::Result<()> {
        let place = |how| move_mount(&self.0, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | how);
        // Linux 6.5 and later can do that.
        if is_stale(path) && place(MoveMountFlags::MOVE_MOUNT_BENEATH).is_ok() {
            return detach(path);
        }
        clear_stale(path)?;
        Ok(place(MoveMountFlags::empty())?)
    }
}
