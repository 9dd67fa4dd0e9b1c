//! Reaching the file system that a CLUSTER argument means: a path in a mount, or a `client.toml`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;
use sheen_client::admin::{HardLink, Route};
use sheen_client::{Client, Config, Fid, Health, Pools, Role, Target, Targets};
use sheen_fuse::control::{self, Order, Question, question};
use sheen_proto::{Call, ReplicaIndex};
use tokio::time::timeout;

use crate::config::size::Size;
use crate::output::{target_name, text};
use crate::subtree::Found;

/// How many targets are asked at once.
const AT_ONCE: usize = 64;
/// How long a report waits for the MDTs to name a file, and a command for them to end its sessions.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a replica has answered, and how it was reached.
pub(crate) type Heard = (ReplicaIndex, question::Heard);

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
    pub(crate) pools: Pools,
    pub(crate) targets: Vec<Answer>,
    /// As in [`Targets`].
    pub(crate) stale: Vec<(Target, ReplicaIndex)>,
    pub(crate) unstarted: Vec<(Target, ReplicaIndex)>,
    pub(crate) unconfirmed: Vec<Target>,
}

pub(crate) struct Answer {
    pub(crate) target: Target,
    /// Which of several replicas has answered.
    pub(crate) replica: Option<u8>,
    /// Whether the target is an OST that takes no new files.
    pub(crate) closed: bool,
    pub(crate) health: sheen_client::Result<Health>,
    /// How the mount, or this command, reaches the target.
    pub(crate) route: Route,
}

impl Survey {
    /// The sum of a counter over the heads and the leaders.
    pub(crate) fn count(&self, name: &str) -> u64 {
        let healths = self.targets.iter().flat_map(|answer| &answer.health);
        let fronts = healths.filter(|health| matches!(health.role, Role::Head | Role::Leader));
        fronts.filter_map(|health| health.counters.get(name)).sum()
    }

    /// A line on the space that only snapshots hold, if they do.
    pub(crate) fn snapshot_note(&self) -> Option<String> {
        let held = self.count("snapshot_bytes");
        let going = self.count("prunable_bytes");
        let remedy = match going {
            0 => "`sheen snapshot list` shows which".into(),
            _ => format!("{} of that is being cleaned up", Size(going).rounded()),
        };
        (held > 0).then(|| format!("Snapshots hold {} of the used space; {remedy}.", Size(held).rounded()))
    }
}

impl Answer {
    /// `sheen-OST0003`, or `sheen-OST0003.1` for a replica.
    pub(crate) fn name(&self, file_system: &str) -> String {
        target_name(file_system, self.target)
            + &self.replica.map(|replica| format!(".{replica}")).unwrap_or_default()
    }
}

impl Reach {
    pub(crate) async fn new(path: &Path) -> Result<Self> {
        Self::with(path, |config| config).await
    }

    /// If it takes a client of its own, that has its configuration `adjust`ed.
    pub(crate) async fn with(path: &Path, adjust: fn(Config) -> Config) -> Result<Self> {
        let full = path.canonicalize().with_context(|| text(path))?;
        let mount = sheen_fuse::mount_points()?.into_iter().filter(|mount| full.starts_with(mount)).max();
        // A mount point is not looked at, since that would wait for an MDS that is down.
        let is_config = (mount.is_none() || full.extension().is_some_and(|extension| extension == "toml"))
            && !full.is_dir();
        if is_config {
            return Ok(Self::Library(Client::connect(&adjust(Config::load(path)?)).await?));
        }
        mount
            .map(Self::Mount)
            .with_context(|| format!("{} is neither in a Sheen mount nor a client.toml", text(path)))
    }

    /// A client of its own, for what an administrator's key must not do through a mount.
    pub(crate) async fn connect(path: &Path) -> Result<Client> {
        ensure!(
            !path.is_dir(),
            "{} is a directory; name the client.toml of an administrator's key",
            text(path)
        );
        Ok(Client::connect(&Config::load(path)?).await?)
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

    pub(crate) async fn ask<C>(&self, question: C) -> Result<C::Reply>
    where
        C: Call<Reply: Send> + Into<Question> + Send + 'static,
    {
        match self {
            Self::Mount(path) => {
                let own = path.clone();
                match tokio::task::spawn_blocking(move || control::ask(&own, question)).await? {
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::PERM) => {
                        Err(error).context("only root and the user who mounted it may ask that of a mount")
                    }
                    answer => Ok(answer?),
                }
                .with_context(|| text(path))
            }
            Self::Library(client) => {
                Ok(sheen_proto::decode::<sheen_client::Result<_>>(&question.into().answer(client).await)??)
            }
        }
    }

    pub(crate) async fn order(&self, order: Order) -> Result<()> {
        Ok(self.ask(question::Give { order }).await??)
    }

    /// Every hard link of an inode.
    pub(crate) async fn hard_links(&self, fid: Fid) -> Result<Vec<HardLink>> {
        let mut all: Vec<HardLink> = Vec::new();
        while let next = (question::HardLinks { fid, after: all.last().map(|last| last.at.clone()) })
            && let more @ [_, ..] = &self.ask(next).await??[..]
        {
            all.extend_from_slice(more);
        }
        Ok(all)
    }

    /// The mount point, or for the library the root.
    pub(crate) fn top(&self) -> &Path {
        if let Self::Mount(mount) = self { mount } else { Path::new("/") }
    }

    /// The paths of each inode, for a report. One that was deleted meanwhile, or that the MDTs do not name, has none.
    pub(crate) async fn name_all(&self, fids: impl IntoIterator<Item = Fid>) -> Vec<Vec<String>> {
        let mut named = Vec::new();
        let mut answers = true;
        for fid in fids {
            let paths = if answers { timeout(PATIENCE, self.paths(fid)).await.ok() } else { None };
            answers = paths.is_some();
            let shown = |path| match path {
                Found::Inside(path) => text(&path),
                Found::Outside(path) => format!("{} (outside this mount)", text(&path)),
            };
            named.push(paths.into_iter().flatten().flatten().map(shown).collect());
        }
        named
    }

    /// Ends the sessions that questions have started.
    pub(crate) async fn leave(&self) {
        if let Self::Library(client) = self {
            let _ = timeout(PATIENCE, client.shutdown()).await;
        }
    }

    /// One answer for each target.
    pub(crate) async fn survey(&self) -> Result<Survey> {
        self.gather(async |target| Ok(vec![(ReplicaIndex(0), self.ask(question::Health { target }).await?)]))
            .await
    }

    /// One answer for each replica.
    pub(crate) async fn survey_replicas(&self) -> Result<Survey> {
        self.gather(async |target| self.ask(question::Replicas { target }).await).await
    }

    async fn gather(&self, ask: impl AsyncFn(Target) -> Result<Vec<Heard>>) -> Result<Survey> {
        let Targets { name, targets, pools, closed, stale, unstarted, unconfirmed, .. } =
            self.ask(question::Targets).await?;
        let answers = async |target| {
            let answers = ask(target).await?;
            let several = answers.len() > 1;
            let answer = |(ReplicaIndex(replica), (health, route))| Answer {
                target,
                replica: (several || replica > 0).then_some(replica),
                closed: closed.contains(&target),
                health,
                route,
            };
            anyhow::Ok(answers.into_iter().map(answer).collect::<Vec<_>>())
        };
        let targets = stream::iter(targets).map(answers).buffered(AT_ONCE).try_concat().await?;
        let place = if let Self::Mount(path) = self { text(path) } else { name.clone() };
        Ok(Survey { name, place, pools, targets, stale, unstarted, unconfirmed })
    }
}
