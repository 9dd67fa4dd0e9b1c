//! `sheen mount`, and the mount that `sheen up` makes.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sheen_client::gateway::ConfigExt;
use sheen_client::{Client, Config, Fid, FileKind};
use sheen_fuse::{Flags, Mount, Options};

use crate::output::{say, text};
use crate::wiring::metrics::Endpoint;
use crate::wiring::signals::Stop;
use crate::wiring::systemd;

/// How long stopping waits for absent servers to take what is still buffered.
pub(crate) const WRITE_BACK_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(value_name = "CLIENT.toml")]
    config: PathBuf,
    /// The directory to mount on
    path: PathBuf,
    /// Never use TCP, even when no RDMA rail works
    #[arg(long)]
    rdma_only: bool,
    /// Serve metrics for Prometheus there
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<SocketAddr>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Let `close` return before the data is durable, as on a local file system
    #[arg(long)]
    lazy_close: bool,
    /// Have each new or removed name durable when its call returns
    #[arg(long)]
    dirsync: bool,
    /// Show only this directory, named from the file system's root
    #[arg(long, value_name = "DIR", default_value = "/")]
    subdir: PathBuf,
}

/// What a mount shows, and how.
pub(crate) struct Settings {
    pub(crate) subdir: PathBuf,
    pub(crate) source: Option<String>,
    pub(crate) flags: Flags,
    pub(crate) lazy_close: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { subdir: "/".into(), source: None, flags: Flags::NOSUID | Flags::NODEV, lazy_close: false }
    }
}

pub(crate) struct Mounted {
    pub(crate) client: Client,
    pub(crate) mount: Mount,
}

impl Mounted {
    pub(crate) async fn start(config: &Config, path: &Path, settings: &Settings) -> Result<Self> {
        let context = || format!("cannot mount on {}", text(path));
        sheen_fuse::check_host().with_context(context)?;
        // A dead mount stays until the new one is ready, so that its jobs never reach the directory beneath.
        if !sheen_fuse::is_stale(path) {
            path.metadata().with_context(context)?;
        }
        let mut config = config.clone().for_mount();
        if !settings.flags.intersects(Flags::DIRSYNC | Flags::SYNCHRONOUS) {
            config = config.log_names();
        }
        if settings.lazy_close {
            config = config.lazy_close();
        }
        let client = Client::connect(&config).await?;
        let mount = async {
            // The mount appears only once it can answer.
            let subdir = &settings.subdir;
            let source = settings.source.clone();
            let flags = settings.flags;
            // The root is not looked up, which a squashed key may have no right to do.
            let top = if subdir == Path::new("/") {
                client.namespace().attr(Fid::ROOT).await
            } else {
                client.metadata(subdir).await
            };
            let top = top.with_context(|| format!("the file system's {}", text(subdir)))?;
            ensure!(top.kind == FileKind::Directory, "the file system's {} is not a directory", text(subdir));
            Ok(Mount::new(client.clone(), path, &Options { top: top.fid, source, flags }).await?)
        };
        match mount.await {
            Ok(mount) => Ok(Self { client, mount }),
            Err(error) => {
                let _ = tokio::time::timeout(WRITE_BACK_PATIENCE, client.shutdown()).await;
                Err(error).with_context(context)
            }
        }
    }

    /// Serves the mount until it is told to stop, or is unmounted.
    pub(crate) async fn serve(mut self, mut stop: Stop) -> Result<()> {
        let outcome = tokio::select! {
            () = stop.asked() => Ok(()),
            ended = self.mount.ended() => ended.context("the mount failed"),
        };
        outcome.and(self.stop().await)
    }

    pub(crate) async fn stop(self) -> Result<()> {
        let unmounted = self.mount.unmount().context("cannot unmount");
        match tokio::time::timeout(WRITE_BACK_PATIENCE, self.client.shutdown()).await {
            Ok(outcome) => outcome.context("a buffered write was lost").and(unmounted),
            Err(_) => bail!(
                "a server did not answer while the mount was stopping; writes that were not yet synced may be lost"
            ),
        }
    }
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut stop = Stop::listen()?;
    let config = Config::load(&arguments.config)?;
    let config = if arguments.rdma_only { config.rdma_only() } else { config };
    let metrics = Endpoint::bind(arguments.metrics)?;
    let mut settings =
        Settings { subdir: arguments.subdir, lazy_close: arguments.lazy_close, ..Settings::default() };
    settings.flags.set(Flags::RDONLY, arguments.read_only);
    settings.flags.set(Flags::DIRSYNC, arguments.dirsync);
    let mounted = tokio::select! {
        () = stop.asked() => return Ok(()),
        mounted = Mounted::start(&config, &arguments.path, &settings) => mounted?,
    };
    metrics.show_gateway("mount", &mounted.client);
    let status = format!("Sheen is mounted at {}", text(mounted.mount.path()));
    let _ = say!("{status}");
    systemd::ready(&status);
    mounted.serve(stop).await
}
