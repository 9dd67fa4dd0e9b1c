//! `sheen mount`, and the mount that `sheen up` makes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sheen_client::{Client, Config, Fid};
use sheen_fuse::Mount;

use crate::output::{say, text};
use crate::signals::Stop;

/// How long stopping waits for absent servers to take what is still buffered.
const WRITE_BACK_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(value_name = "CLIENT.toml")]
    config: PathBuf,
    /// The directory to mount on
    path: PathBuf,
    /// Never use TCP, even when no RDMA rail works
    #[arg(long)]
    rdma_only: bool,
}

pub(crate) struct Mounted {
    client: Client,
    pub(crate) mount: Mount,
}

impl Mounted {
    pub(crate) async fn start(config: &Config, path: &Path) -> Result<Self> {
        let context = || format!("cannot mount on {}", text(path));
        sheen_fuse::check_host()
            .and_then(|()| sheen_fuse::clear_stale(path))
            .and_then(|()| path.metadata())
            .with_context(context)?;
        let client = Client::connect(config).await?;
        // The mount appears only once it can answer.
        client.namespace().attr(Fid::ROOT).await?;
        match Mount::new(client.clone(), path).await {
            Ok(mount) => Ok(Self { client, mount }),
            Err(error) => {
                let _ = tokio::time::timeout(WRITE_BACK_PATIENCE, client.shutdown()).await;
                Err(error).with_context(context)
            }
        }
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
    let (mut stop, config) = (Stop::listen()?, Config::load(&arguments.config)?);
    let config = if arguments.rdma_only { config.rdma_only() } else { config };
    let mut mounted = tokio::select! {
        () = stop.asked() => return Ok(()),
        mounted = Mounted::start(&config, &arguments.path) => mounted?,
    };
    let _ = say!("Sheen is mounted at {}", text(mounted.mount.path()));
    let outcome = tokio::select! {
        () = stop.asked() => Ok(()),
        ended = mounted.mount.ended() => ended.context("the mount failed"),
    };
    outcome.and(mounted.stop().await)
}
