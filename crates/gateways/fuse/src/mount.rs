//! Mounting and unmounting, and saying what to change when the host will not allow it.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use fuser::{Config, MountOption, Session, SessionACL};
use rustix::io::Errno;
pub use rustix::mount::MountFlags as Flags;
use rustix::mount::UnmountFlags;
use sheen_client::{Client, Fid};
use tokio::sync::oneshot;

use crate::gateway::Gateway;

const HELPER: &str = "fusermount3";
const SUBTYPE: &str = "sheen";

/// A mounted file system, served by threads of its own and by the current tokio runtime.
pub struct Mount {
    path: PathBuf,
    ended: Option<oneshot::Receiver<io::Result<()>>>,
}

/// What is mounted, and how.
pub struct Options {
    /// The directory that appears at the mount point.
    pub top: Fid,
    /// What the mount table shows as its source, if not the file system's name.
    pub source: Option<String>,
    /// `RDONLY`, `NOSUID`, `NODEV`, `NOEXEC`, `SYNCHRONOUS` and `DIRSYNC` count. The kernel enforces them.
    pub flags: Flags,
}

impl Options {
    fn for_kernel(&self) -> impl Iterator<Item = MountOption> {
        let choices = [
            (Flags::RDONLY, MountOption::RO, MountOption::RW),
            (Flags::NOSUID, MountOption::NoSuid, MountOption::Suid),
            (Flags::NODEV, MountOption::NoDev, MountOption::Dev),
            (Flags::NOEXEC, MountOption::NoExec, MountOption::Exec),
            (Flags::SYNCHRONOUS, MountOption::Sync, MountOption::Async),
        ];
        let chosen =
            choices.into_iter().map(|(flag, on, off)| if self.flags.contains(flag) { on } else { off });
        chosen.chain(self.flags.contains(Flags::DIRSYNC).then_some(MountOption::DirSync))
    }
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Checks that this user can mount on this host. The error names the remedy.
pub fn check_host() -> io::Result<()> {
    if let Err(error) = std::fs::OpenOptions::new().read(true).write(true).open("/dev/fuse") {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "have root run `chmod 666 /dev/fuse`, the usual mode",
            _ => "run `modprobe fuse`, or start the container with `--device /dev/fuse`",
        };
        return Err(io::Error::other(format!("cannot open /dev/fuse: {error}; {remedy}")));
    }
    if !is_root() && Command::new(HELPER).arg("--version").output().is_err() {
        return Err(io::Error::other(format!(
            "mounting as an ordinary user needs {HELPER}; install the fuse3 package"
        )));
    }
    Ok(())
}

/// Detaches the mount at once. Files that are open in it work for as long as it is served.
fn detach(path: &Path) -> io::Result<()> {
    if is_root() {
        return Ok(rustix::mount::unmount(path, UnmountFlags::DETACH)?);
    }
    let output = Command::new(HELPER).args(["-u", "-z", "--"]).arg(path).output()?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}

/// Removes a mount at `path` whose server has died.
pub fn clear_stale(path: &Path) -> io::Result<()> {
    while matches!(rustix::fs::statfs(path), Err(Errno::NOTCONN | Errno::CONNABORTED)) {
        tracing::info!("clearing the stale mount at {}", path.display());
        // Without any trailing slash, which would have the path looked up inside the dead mount.
        detach(&path.components().collect::<PathBuf>())?;
    }
    Ok(())
}

/// Where Sheen is mounted.
pub fn mount_points() -> io::Result<Vec<PathBuf>> {
    let (table, kind) = (std::fs::read("/proc/self/mounts")?, format!("fuse.{SUBTYPE}"));
    let mounts =
        table.split(|byte| *byte == b'\n').map(|line| line.split(|byte| *byte == b' ').collect::<Vec<_>>());
    Ok(mounts
        .filter(|fields| fields.get(2) == Some(&kind.as_bytes()))
        .map(|fields| unescape(fields[1]))
        .collect())
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0u8, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

impl Mount {
    /// Mounts `client`'s file system at the directory `path`. Root's mount is open to all users.
    /// A process can mount only once.
    pub async fn new(client: Client, path: &Path, options: &Options) -> io::Result<Self> {
        check_host()?;
        clear_stale(path)?;
        let path = path.canonicalize()?;
        if mount_points()?.contains(&path) {
            return Err(io::Error::other("Sheen is already mounted there"));
        }
        if !path.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        crate::subtree::choose(options.top)?;
        let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 16);
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(options.source.clone().unwrap_or(client.targets().await.name)),
            // `MountOption::Subtype` reaches only the helper, which root does not use.
            MountOption::CUSTOM(format!("subtype={SUBTYPE}")),
            MountOption::NoAtime,
        ];
        config.mount_options.extend(options.for_kernel());
        // The kernel opens pipes and sockets without asking, so it has to check other users itself.
        config.mount_options.extend(is_root().then_some(MountOption::DefaultPermissions));
        config.acl = if is_root() { SessionACL::All } else { SessionACL::Owner };
        (config.n_threads, config.clone_fd) = (Some(threads), true);
        let session = Session::new(Gateway::new(client.clone(), threads), &path, &config)?;
        let notifier = session.notifier();
        // It fails only if the kernel has already dropped the inode.
        client.on_stale_pages(move |fid| drop(notifier.inval_inode(crate::inodes::number(fid), 0, 0)));
        let (done, ended) = oneshot::channel();
        std::thread::Builder::new().name("fuse".into()).spawn(move || drop(done.send(session.run())))?;
        Ok(Self { path, ended: Some(ended) })
    }

    /// The absolute path of the mount point.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until somebody else has unmounted it. It may be cancelled, and completes only once.
    pub async fn ended(&mut self) -> io::Result<()> {
        let Some(ended) = &mut self.ended else { return std::future::pending().await };
        let outcome = ended.await;
        self.ended = None;
        outcome.map_err(io::Error::other)?
    }

    /// Unmounts it, even if it is in use.
    pub fn unmount(self) -> io::Result<()> {
        if self.ended.is_some() && mount_points()?.contains(&self.path) { detach(&self.path) } else { Ok(()) }
    }
}
