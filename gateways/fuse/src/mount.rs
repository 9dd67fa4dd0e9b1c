//! Mounting and unmounting, and saying what to change when the host will not allow it.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use fuser::{Config, MountOption, Session, SessionACL};
use rustix::io::Errno;
pub use rustix::mount::MountFlags as Flags;
use rustix::mount::UnmountFlags;
use sheen_client::gateway::ClientExt;
use sheen_client::{Client, Fid};
use tokio::sync::oneshot;

use crate::attach::Detached;
use crate::gateway::Gateway;
use crate::kernel::Connection;

/// A call that is under way keeps a mount busy for a moment.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);
const HELPER: &str = "fusermount3";
pub(crate) const SUBTYPE: &str = "sheen";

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

/// Detaches the mount at once, even if it is in use.
pub(crate) fn detach(path: &Path) -> io::Result<()> {
    unmount(path, UnmountFlags::DETACH)
}

fn unmount(path: &Path, flags: UnmountFlags) -> io::Result<()> {
    if is_root() {
        return Ok(rustix::mount::unmount(path, flags)?);
    }
    let lazily = flags.contains(UnmountFlags::DETACH).then_some("-z");
    let output = Command::new(HELPER).arg("-u").args(lazily).arg("--").arg(path).output()?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}

/// Whether `path` has a mount whose server has ended.
pub fn is_stale(path: &Path) -> bool {
    matches!(rustix::fs::statfs(path), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

/// Removes such a mount.
pub fn clear_stale(path: &Path) -> io::Result<()> {
    while is_stale(path) {
        tracing::info!("clearing the stale mount at {}", path.display());
        // Without any trailing slash, which would have the path looked up inside the dead mount.
        detach(&path.components().collect::<PathBuf>())?;
    }
    Ok(())
}

/// Where Sheen is mounted.
pub fn mount_points() -> io::Result<Vec<PathBuf>> {
    let table = std::fs::read("/proc/self/mounts")?;
    let kinds = ["fuse", "fuseblk"].map(|kind| format!("{kind}.{SUBTYPE}"));
    let mounts =
        table.split(|byte| *byte == b'\n').map(|line| line.split(|byte| *byte == b' ').collect::<Vec<_>>());
    Ok(mounts
        .filter(|fields| kinds.iter().any(|kind| fields.get(2) == Some(&kind.as_bytes())))
        .map(|fields| unescape(fields[1]))
        .collect())
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
pub(crate) fn unescape(field: &[u8]) -> PathBuf {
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
        // Without any trailing slash, which would have the path looked up inside a dead mount.
        let path = path.components().collect::<PathBuf>().canonicalize()?;
        if !is_stale(&path) {
            if mount_points()?.contains(&path) {
                return Err(io::Error::other("Sheen is already mounted there"));
            }
            if !path.is_dir() {
                return Err(ErrorKind::NotADirectory.into());
            }
        }
        crate::subtree::choose(options.top)?;
        let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 16);
        let source = options.source.clone().unwrap_or(client.targets().await.name);
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(source.clone()),
            // `MountOption::Subtype` reaches only the helper, which root does not use.
            MountOption::CUSTOM(format!("subtype={SUBTYPE}")),
            MountOption::NoAtime,
        ];
        config.mount_options.extend(options.for_kernel());
        // The kernel opens pipes and sockets without asking, so it has to check other users itself.
        config.mount_options.extend(is_root().then_some(MountOption::DefaultPermissions));
        config.acl = if is_root() { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(threads);
        config.clone_fd = true;
        let gateway = Gateway::new(client.clone(), threads);
        let kernel = gateway.kernel.clone();
        // Before Linux 5.2, and in some containers, root mounts as other users do.
        let (session, detached) = match is_root().then(|| Detached::new(&source, options.flags)) {
            Some(Ok((detached, device))) => {
                (Session::from_fd(gateway, device, config.acl, config)?, Some(detached))
            }
            _ => (clear_stale(&path).and_then(|()| Session::new(gateway, &path, &config))?, None),
        };
        let device = session.as_fd().try_clone_to_owned()?;
        kernel.connect(Connection { notifier: session.notifier(), device, mount_point: path.clone() });
        client.attach_kernel(kernel);
        let (done, ended) = oneshot::channel();
        std::thread::Builder::new().name("fuse".into()).spawn(move || drop(done.send(session.run())))?;
        detached.map_or(Ok(()), |detached| detached.attach(&path))?;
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

    /// Unmounts it, unless it is in use. It then stays, and gives `ENOTCONN` once this process has ended, so that no
    /// program goes on in the directory beneath.
    pub fn unmount(self) -> io::Result<()> {
        let began = Instant::now();
        while self.ended.is_some() && mount_points()?.contains(&self.path) {
            match unmount(&self.path, UnmountFlags::empty()) {
                Ok(()) => break,
                Err(_) if began.elapsed() < BUSY_PATIENCE => std::thread::sleep(BUSY_PATIENCE / 20),
                Err(error) => {
                    let path = self.path.display();
                    tracing::warn!(
                        "{path} stays mounted, and gives errors until the next mount or `umount -l`: {error}"
                    );
                    break;
                }
            }
        }
        Ok(())
    }
}
