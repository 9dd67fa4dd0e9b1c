//! `mount.sheen`, which `mount -t sheen` and `/etc/fstab` run.
//!
//! It starts itself again as a daemon, and returns once that has mounted or failed. The daemon's
//! standard output carries that outcome, and its log goes to syslog.

use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sheen_client::Config;
use sheen_fuse::Flags;
use tokio::time::{Instant, sleep, timeout};

use crate::commands::mount::{Mounted, Settings, WRITE_BACK_PATIENCE};
use crate::output::text;
use crate::wiring::metrics::Endpoint;
use crate::wiring::signals::Stop;

pub(crate) const PROGRAM: &str = "mount.sheen";
/// What mount(8) runs for a remount that has no line in `/etc/fstab`, after the type that the kernel shows.
pub(crate) const ALIASES: [&str; 2] = ["mount.fuse.sheen", "mount.fuseblk.sheen"];
/// What mount(8) exits with when a mount fails.
pub(crate) const FAILURE: u8 = 32;
/// The daemon's report of success. Any other first byte starts an error.
const MOUNTED: u8 = 0;
/// Below the 90 s that systemd gives a mount.
const PATIENCE: Duration = Duration::from_secs(60);
/// Lets the last try to reach the MGS end, so that its cause is reported.
const LAST_TRY: Duration = Duration::from_secs(8);

/// The flag that a word sets, and the word that clears it.
const SWITCHES: [(Flags, &str, &str); 6] = [
    (Flags::RDONLY, "ro", "rw"),
    (Flags::NOSUID, "nosuid", "suid"),
    (Flags::NODEV, "nodev", "dev"),
    (Flags::NOEXEC, "noexec", "exec"),
    (Flags::SYNCHRONOUS, "sync", "async"),
    (Flags::DIRSYNC, "dirsync", "nodirsync"),
];
/// Words for mount(8) and systemd, and those that every Sheen mount satisfies.
const SETTLED: &str = "defaults auto noauto nofail _netdev nouser comment noatime nodiratime lazytime nolazytime flock \
                       user_xattr acl allow_other default_permissions user_id group_id";

/// Mount a Sheen file system, for mount(8) and /etc/fstab
#[derive(clap::Parser)]
#[command(
    name = PROGRAM,
    version,
    after_help = "\
A line of /etc/fstab:
  /etc/sheen/scratch/client.toml /mnt/scratch sheen _netdev,nosuid,nodev 0 0

Options:
  ro, rw           Refuse every change, or do not
  subdir=DIR       Show only this directory, named from the file system's root
  timeout=TIME     How long to wait for the servers, by default 60s
  rdma_only        Never use TCP
  lazy_close       Let close(2) return before the data is durable
  metrics=ADDRESS:PORT
                   Serve metrics for Prometheus there
  nosuid, nodev, noexec, sync, dirsync, remount, noauto, nofail, _netdev, x-*
                   As in mount(8)
  noatime, nodiratime, flock, user_xattr, acl
                   Always in force

The mount's log goes to syslog. The exit code is 32 if it cannot mount."
)]
pub(crate) struct Arguments {
    #[arg(value_name = "CLIENT.toml")]
    config: PathBuf,
    /// The directory to mount on
    path: PathBuf,
    /// Options, with commas between them
    #[arg(short, value_name = "OPTIONS")]
    options: Vec<OsString>,
    /// Ignore unknown options
    #[arg(short)]
    sloppy: bool,
    /// Check the options and the configuration, and do not mount
    #[arg(short)]
    fake: bool,
    #[arg(short = 'n', hide = true)]
    _no_mtab: bool,
    #[arg(short = 'v', hide = true)]
    _verbose: bool,
    #[arg(long, hide = true)]
    daemon: bool,
}

struct Choices {
    settings: Settings,
    patience: Duration,
    rdma_only: bool,
    remount: bool,
    metrics: Option<SocketAddr>,
}

impl Arguments {
    fn choices(&self) -> Result<Choices> {
        // `mount -a` knows by the source that a line is already mounted.
        // It leaves out `suid` and `dev`, so they have to be the default.
        let source = self.config.to_str().map(Into::into);
        let settings = Settings { source, flags: Flags::empty(), ..Settings::default() };
        let mut choices =
            Choices { settings, patience: PATIENCE, rdma_only: false, remount: false, metrics: None };
        for option in self.options.iter().flat_map(|list| list.as_bytes().split(|byte| *byte == b',')) {
            let mut parts = option.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
            let word = parts.next().unwrap_or_default().to_string_lossy();
            let value = parts.next();
            let switch = SWITCHES.iter().find(|(_, on, off)| [*on, *off].contains(&&*word));
            match (&*word, value, switch) {
                (_, None, Some((flag, on, _))) => choices.settings.flags.set(*flag, word == *on),
                ("subdir", Some(path), _) if !path.is_empty() => choices.settings.subdir = path.into(),
                ("timeout", Some(time), _) => {
                    let time = time.to_string_lossy();
                    let parsed = time
                        .parse()
                        .map(Duration::from_secs)
                        .or_else(|_| crate::config::duration::parse(&time));
                    choices.patience =
                        parsed.map_err(|cause| anyhow!("timeout={time} is not a time: {cause}"))?;
                }
                ("metrics", Some(address), _) => {
                    let address = address.to_string_lossy();
                    choices.metrics = Some(
                        address.parse().map_err(|_| anyhow!("metrics={address} is not an ADDRESS:PORT"))?,
                    );
                }
                ("subdir" | "timeout" | "metrics", ..) => bail!("the option {word} needs a value"),
                ("rdma_only", None, _) => choices.rdma_only = true,
                ("lazy_close", None, _) => choices.settings.lazy_close = true,
                ("remount", None, _) => choices.remount = true,
                _ if word.is_empty() || word.starts_with("x-") || word.starts_with("X-") => {}
                _ if self.sloppy || SETTLED.split(' ').any(|settled| settled == word) => {}
                ("atime" | "relatime" | "strictatime" | "diratime", ..) => {
                    bail!("the option {word} is not supported: reading never changes a file's access time")
                }
                _ => bail!(
                    "unknown option {}; `man {PROGRAM}` lists them",
                    text(OsStr::from_bytes(option).as_ref())
                ),
            }
        }
        Ok(choices)
    }

    fn load(&self, choices: &Choices) -> Result<Config> {
        Ok(Config::load(&self.config)
            .map(|config| if choices.rdma_only { config.rdma_only() } else { config })?)
    }

    /// The servers may be starting at the same time as this host.
    async fn mount(&self, choices: &Choices) -> Result<(Mounted, Endpoint)> {
        let config = self.load(choices)?;
        let waited = humantime::format_duration(choices.patience);
        let config = config.waiting(choices.patience);
        let metrics = listen(choices.metrics).await?;
        let mounted = timeout(
            choices.patience.saturating_add(LAST_TRY),
            Mounted::start(&config, &self.path, &choices.settings),
        );
        let mounted = mounted.await.unwrap_or_else(|_| bail!("the MDS did not answer in {waited}"))?;
        metrics.show_gateway("mount", &mounted.client);
        Ok((mounted, metrics))
    }

    async fn serve(&self, choices: &Choices) -> Result<()> {
        let mut stop = Stop::listen()?;
        let mounted = tokio::select! {
            () = stop.asked() => Err(anyhow!("interrupted")),
            mounted = self.mount(choices) => mounted,
        };
        let mut starter = std::io::stdout();
        let (mounted, _metrics) = mounted.inspect_err(|error| drop(writeln!(starter, "{error:#}")))?;
        // Only now, so that Ctrl-C has reached it while it waited.
        let _ = (rustix::process::setsid(), std::env::set_current_dir("/"));
        if starter.write_all(&[MOUNTED]).and_then(|()| starter.flush()).is_err() {
            return mounted.stop().await;
        }
        tracing::info!("Sheen is mounted at {}", text(mounted.mount.path()));
        mounted.serve(stop).await
    }
}

/// The process of a mount that has just been unmounted keeps its port until it has said goodbye to the servers.
async fn listen(address: Option<SocketAddr>) -> Result<Endpoint> {
    let deadline = Instant::now() + WRITE_BACK_PATIENCE;
    let is_taken =
        |error: &anyhow::Error| error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::AddrInUse);
    loop {
        match Endpoint::bind(address) {
            Err(error) if is_taken(&error) && Instant::now() < deadline => {
                sleep(Duration::from_millis(20)).await
            }
            outcome => return outcome,
        }
    }
}

/// Each write is one message. One that syslog has no room for is dropped, since the mount must not wait.
fn syslog() -> std::io::Result<Stdio> {
    let socket = UnixDatagram::unbound()?;
    socket.connect("/dev/log").and_then(|()| socket.set_nonblocking(true))?;
    Ok(OwnedFd::from(socket).into())
}

fn start_daemon() -> Result<()> {
    let mut daemon = std::process::Command::new(std::env::current_exe()?)
        .arg0(PROGRAM)
        .arg("--daemon")
        .args(std::env::args_os().skip(1))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(syslog().unwrap_or_else(|_| Stdio::null()))
        .spawn()
        .context("cannot start the mount's process")?;
    let mut pipe = daemon.stdout.take().expect("it is piped");
    let mut report = Vec::new();
    (&mut pipe).take(1).read_to_end(&mut report)?;
    if report == [MOUNTED] {
        return Ok(());
    }
    let status = pipe.read_to_end(&mut report).and_then(|_| daemon.wait())?;
    ensure!(!report.is_empty(), "the mount's process ended: {status}");
    bail!("{}", String::from_utf8_lossy(&report).trim_end())
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let choices = arguments.choices()?;
    let path = &arguments.path;
    if arguments.fake {
        arguments.load(&choices).map(drop)
    } else if choices.remount {
        ensure!(
            sheen_fuse::mount_points()?.contains(&path.canonicalize()?),
            "Sheen is not mounted at {}",
            text(path)
        );
        let remounted = rustix::mount::mount_remount(path, choices.settings.flags | Flags::NOATIME, "");
        remounted.with_context(|| format!("cannot remount {}", text(path)))
    } else if arguments.daemon {
        arguments.serve(&choices).await
    } else {
        tokio::task::spawn_blocking(start_daemon).await?
    }
}
