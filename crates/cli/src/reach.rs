//! Reaching the file system that a CLUSTER argument means: a path in a mount, or a `client.toml`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use sheen_client::{Client, Config, Health, Route, Target, Targets};
use sheen_fuse::control;

use crate::output::text;

/// How many targets are asked at once.
const AT_ONCE: usize = 64;

pub(crate) enum Reach {
    /// The mount point.
    Mount(PathBuf),
    Library(Client),
}

/// Every target's answer, or why it gave none.
pub(crate) struct Survey {
    pub(crate) name: String,
    /// The mount point, or else the file system's name.
    pub(crate) place: String,
    pub(crate) targets: Vec<Answer>,
}

pub(crate) struct Answer {
    pub(crate) target: Target,
    pub(crate) health: sheen_client::Result<Health>,
    /// How the mount, or this command, reaches the target.
    pub(crate) route: Route,
}

impl Reach {
    pub(crate) async fn new(path: &Path) -> Result<Self> {
        let full = path.canonicalize().with_context(|| text(path))?;
        let mount = sheen_fuse::mount_points()?.into_iter().filter(|mount| full.starts_with(mount)).max();
        // A mount point is not looked at, since that would wait for an MDS that is down.
        let is_config = (mount.is_none() || full.extension().is_some_and(|extension| extension == "toml"))
            && !full.is_dir();
        if is_config {
            return Ok(Self::Library(Client::connect(&Config::load(path)?).await?));
        }
        mount
            .map(Self::Mount)
            .with_context(|| format!("{} is neither in a Sheen mount nor a client.toml", text(path)))
    }

    /// The file systems at `paths`, or every mounted one if there are none.
    pub(crate) async fn all(paths: &[PathBuf]) -> Result<Vec<Self>> {
        if paths.is_empty() {
            let mounts = sheen_fuse::mount_points()?;
            ensure!(!mounts.is_empty(), "no Sheen file system is mounted; name a client.toml");
            return Ok(mounts.into_iter().map(Self::Mount).collect());
        }
        stream::iter(paths).then(|path| Self::new(path)).try_collect().await
    }

    pub(crate) async fn survey(&self) -> Result<Survey> {
        let (Targets { name, targets, .. }, place) = match self {
            Self::Mount(path) => (control::targets(path).with_context(|| text(path))?, Some(text(path))),
            Self::Library(client) => (client.targets().await, None),
        };
        let ask = async |target| {
            let (health, route) = match self {
                Self::Mount(path) => {
                    let path = path.clone();
                    tokio::task::spawn_blocking(move || control::health(&path, target)).await??
                }
                Self::Library(client) => (client.health(target).await, client.route(target)),
            };
            anyhow::Ok(Answer { target, health, route })
        };
        let targets = stream::iter(targets).map(ask).buffered(AT_ONCE).try_collect().await?;
        Ok(Survey { place: place.unwrap_or_else(|| name.clone()), name, targets })
    }
}
