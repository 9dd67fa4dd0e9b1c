//! `sheen recover`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sheen_client::gateway::ConfigExt;
use sheen_client::{Client, Config, Target};
use sheen_cluster::{Collection, ServerContext};
use sheen_controlplane::{MdtRecovery, MgtRecovery};
use sheen_dataplane::{Gap, Promotion};
use sheen_hw::disk::{Disk, FileDevice, OpenError, ThreadedDisk};
use sheen_hw::{Env, cores};
use sheen_proto::ReplicaIndex;
use sheen_proto::map::DeviceId;
use sheen_volume::{Refusal, Superblock};

use crate::commands::replica::Name;
use crate::config::{NodeConfig, Slot};
use crate::output::{say, text};
use crate::reach::Reach;
use crate::wiring::devices::{self, Opened};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// That of the server with the device that is left, or for an MGT with none that of any of its servers. It must be stopped
    #[arg(value_name = "NODE.toml")]
    config: PathBuf,
    /// MGT, or a target such as MDT0000 or OST0002
    target: Name,
    /// Do it. Without this, it says what it would do and what may be lost
    #[arg(long)]
    force: bool,
}

struct Recovery {
    node: ServerContext,
    config: NodeConfig,
    path: PathBuf,
    slot: Slot,
    force: bool,
}

fn listed(replicas: impl IntoIterator<Item = (Target, ReplicaIndex)>) -> String {
    let names: Vec<_> =
        replicas.into_iter().map(|(target, replica)| format!("{target}.{}", replica.0)).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

impl Recovery {
    fn attach(&self) -> Result<(Superblock, Rc<dyn Disk>)> {
        let Opened { device, superblock } = devices::open(&self.node.identity, &self.slot)?;
        Ok((superblock, Rc::new(ThreadedDisk::new(self.node.env.clone(), device))))
    }

    async fn reach_mgs(&self) -> Result<()> {
        self.node
            .cluster
            .first_map()
            .await
            .context("cannot reach the MGS; start it, or recover the MGT first")??;
        Ok(())
    }

    fn confirm(&self) -> Result<()> {
        ensure!(self.force, "nothing has been changed; if those devices are lost for good, add --force");
        Ok(())
    }

    fn conclude(&self, checks: &str) -> Result<()> {
        let DeviceId { target, .. } = self.slot.id;
        let config = text(&self.path);
        Ok(say!(
            "{target} is recovered. Start its server: sheen serve {config}\n{checks}\
             To give it more replicas, run `sheen replica add NODE.toml {target}` for each of their servers."
        )?)
    }

    /// Whether the MGT's device holds nothing that could be used. What holds anything else is refused.
    fn is_blank(&self) -> Result<bool> {
        let path = &self.slot.path;
        if !path.try_exists()? {
            return devices::new_size(&self.slot).map(|_| true);
        }
        devices::check_no_loop(path)?;
        let is_written_file = path.is_file() && !devices::has_no_data(path)?;
        match Superblock::read(&FileDevice::open(path)?) {
            Ok(_) => Ok(false),
            Err(Refusal::Blank) if is_written_file => {
                bail!("the file holds data; if none of it is needed, remove it")
            }
            Err(Refusal::Blank | Refusal::Unfinished) => Ok(true),
            Err(refusal) => {
                bail!("{refusal}; if nothing on it is needed, remove the file or zero the device")
            }
        }
    }

    async fn recover_mgt(&self) -> Result<()> {
        let Self { node, slot, .. } = self;
        let mut copies = Collection::default();
        let is_blank =
            self.is_blank().with_context(|| format!("cannot use {} as {}", text(&slot.path), slot.id))?;
        for (device, backup) in self
            .config
            .devices_at_hand(&self.path)
            .iter()
            .filter_map(|other| devices::backup(&node.identity, other))
        {
            copies.add(device, backup);
        }
        let attached = (!is_blank).then(|| self.attach()).transpose()?;
        let member = attached.as_ref().map(|(superblock, disk)| (superblock, disk.clone()));
        let mut plan = MgtRecovery::plan(node, (slot.id, &self.config.listener(0)?), member, copies).await?;
        let map = &plan.map;
        match &plan.backup {
            Some(backup) => say!(
                "{} is to be rebuilt from the copy that the other targets made at {}.",
                slot.id,
                backup.time.date()
            ),
            None => say!(
                "{} is to go on as the only member of the MGT. No other target has a newer copy.",
                slot.id
            ),
        }?;
        let members = map.targets.get(&Target::Mgt).into_iter().flat_map(|chain| chain.replicas.keys());
        say!(
            "It has {} MDTs, {} OSTs, {} pools, {} snapshots and {} revoked keys.\n\
             Members that are given up, and refused if they return: {}",
            map.mdts().count(),
            map.osts().count(),
            map.pools.len(),
            map.snapshots.kept.len(),
            map.revoked.len(),
            listed(members.filter(|other| **other != slot.id.replica).map(|other| (Target::Mgt, *other)))
        )?;
        if plan.unheard.is_empty() {
            say!(
                "Every device's copy has been seen. Only a change of pools, snapshots, keys or replicas in the last moment may be lost."
            )
        } else {
            say!(
                "Later changes of pools, snapshots, keys and replicas may be lost, since these copies have not been seen: {}\n\
                 If their servers can run, start them first.",
                listed(plan.unheard.iter().copied())
            )
        }?;
        if let Some(time) = plan.undoes {
            say!(
                "The recovery at {} did not hear of this copy. Pools, snapshots and keys go back to before then.",
                time.date()
            )?;
        }
        if !plan.unconfirmed.is_empty() {
            say!(
                "These OSTs wait for all of their replicas, since one may have gone on alone: {}\n\
                 If a device of one is lost, run `sheen recover NODE.toml OST` for another replica.",
                plan.unconfirmed.iter().map(Target::to_string).collect::<Vec<_>>().join(", ")
            )?;
        }
        self.confirm()?;
        if is_blank {
            let device =
                if slot.path.exists() { FileDevice::open(&slot.path)? } else { devices::create(slot)? };
            let id = DeviceId { volume: rand::random(), replicas: DeviceId::LATECOMER, ..slot.id };
            devices::overwrite(&node.identity, id, Vec::new(), device)?;
            let (superblock, disk) = self.attach()?;
            plan.use_blank(&superblock, disk).await?;
        }
        plan.carry_out().await?;
        self.conclude("Check `sheen key list`, `sheen snapshot list` and `sheen pool list`.\n")
    }

    async fn recover_mdt(&self) -> Result<()> {
        let (superblock, disk) = self.attach()?;
        let id = self.slot.id;
        self.reach_mgs().await?;
        let plan = MdtRecovery::plan(&self.node, &superblock, disk).await?;
        say!(
            "{id} is to go on as the only member of {}.\n\
             Members that are given up, and refused if they return: {}\n\
             Changes that only they had are lost: those of the last moment, or all since {id} last ran.\n\
             Files of this MDT that clients have open give EIO until they are opened again.",
            id.target,
            listed(plan.lost().into_iter().map(|replica| (id.target, replica)))
        )?;
        let missed = plan.missed_snapshots().await?;
        if !missed.is_empty() {
            let names: Vec<_> = missed.iter().map(|name| text(Path::new(OsStr::from_bytes(name)))).collect();
            say!(
                "These snapshots were taken without it, and its files in them may give EIO: {}",
                names.join(", ")
            )?;
        }
        self.confirm()?;
        plan.carry_out().await?;
        self.conclude("Then run `sheen lfsck CLUSTER`, which names what a lost change has left behind.\n")
    }

    async fn name_files(&self, gap: &Gap) -> Result<()> {
        let files = gap.files();
        if gap.is_total {
            say!(
                "It is not known when it was last in sync, so every file with a stripe on it may lack writes."
            )?;
        }
        if gap.is_torn && !gap.is_total {
            say!(
                "Its resync was cut short, so what has been written or deleted since it left gives EIO in snapshots too."
            )?;
        }
        if files.is_empty() {
            return Ok(say!("No file has been written there since it left.")?);
        }
        say!(
            "These {} files may lack writes, and give EIO on this OST. Delete them, and restore them:",
            files.len()
        )?;
        let config = Config::new(self.config.mgs.clone(), self.node.key.clone());
        let config = if self.config.rdma_only { config.rdma_only() } else { config };
        let reach = Reach::Library(Client::connect(&config).await?);
        let named = reach.name_all(files.iter().copied()).await;
        reach.leave().await;
        for (fid, paths) in files.iter().zip(named) {
            say!("  {}", if paths.is_empty() { fid.to_string() } else { paths.join(", ") })?;
        }
        Ok(())
    }

    async fn recover_ost(&self) -> Result<()> {
        let (superblock, disk) = self.attach()?;
        let id = self.slot.id;
        self.reach_mgs().await?;
        let plan = Promotion::plan(&self.node, &superblock, disk).await?;
        say!(
            "{id} may be stale, and is to become the only replica of {} that is in sync.\n\
             Replicas that are given up, and refused if they return: {}",
            id.target,
            listed(plan.lost.iter().map(|replica| (id.target, *replica)))
        )?;
        if !plan.better.is_empty() {
            say!(
                "These may have been in sync for longer, and do not answer. Recover one of them if you can, or they are overwritten: {}",
                listed(plan.better.iter().map(|replica| (id.target, *replica)))
            )?;
        }
        let gap = if self.force { plan.carry_out().await? } else { plan.gap().await? };
        self.name_files(&gap).await?;
        self.confirm()?;
        self.conclude("`sheen lfsck CLUSTER` names such files for as long as they exist.\n")
    }
}

async fn recover(env: Env, path: &Path, Name(target, replica): Name, force: bool) -> Result<()> {
    let config = NodeConfig::load(path)?;
    let slot = config
        .devices()
        .find(|slot| slot.id.target == target && replica.is_none_or(|replica| replica == slot.id.replica));
    let all = config.devices().map(|slot| slot.id.to_string()).collect::<Vec<_>>().join(", ");
    let slot = slot.with_context(|| format!("{} has no such replica, only {all}", text(path)))?;
    if let Err(OpenError::InUse) = crate::commands::replace::open(&slot).await {
        bail!("{} is in use; stop the server of {} first", text(&slot.path), slot.id);
    }
    let recovery = Recovery { node: config.node(&env)?, config, path: path.into(), slot, force };
    match target {
        Target::Mgt => recovery.recover_mgt().await,
        Target::Mdt(_) => recovery.recover_mdt().await,
        Target::Ost(_) => recovery.recover_ost().await,
    }
}

/// A device is used on a thread with a runtime of its own, as when it is served.
pub(crate) async fn run(Arguments { config, target, force }: Arguments) -> Result<()> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    cores::spawn("recover".into(), async move |env: Env| {
        drop(done.send(recover(env, &config, target, force).await))
    })?;
    outcome.await.map_err(|_| anyhow!("cannot start a runtime"))?
}
