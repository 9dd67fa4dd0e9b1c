//! `sheen format`. Every device is judged and held before the first is written, so a refusal changes nothing.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::FallocateFlags;
use sheen_cluster::Identity;
use sheen_hw::disk::{Device, FileDevice};
use sheen_proto::Target;
use sheen_proto::map::DeviceId;
use sheen_volume::{MIN_SIZE, Refusal, Superblock};

use crate::config::size::Size;
use crate::config::{NodeConfig, Slot};
use crate::output::{Failures, say, text};
use crate::wiring::devices::{self, has_no_data, is_same};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(value_name = "NODE.toml")]
    config: PathBuf,
    /// Only these of its devices
    #[arg(value_name = "DEVICE")]
    devices: Vec<PathBuf>,
    /// Destroy what a device holds. One that is in use is still refused, and one that may hold a Sheen target must
    /// be named
    #[arg(long)]
    force: bool,
}

/// What may be destroyed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Licence {
    Nothing,
    Foreign,
    /// Sheen targets too. A swapped disk or a wrong folder must not cost them.
    Anything,
}

enum Step {
    Keep,
    /// It has `joins`.
    Leave,
    Create,
    /// A file with no data at all, as an interrupted `Create` leaves it.
    Allocate,
    Overwrite(FileDevice),
    /// It has `joins`, and is forced.
    Wipe(FileDevice),
}

/// What `blkid` calls the contents, such as ` (ext4)`. It only words a refusal, and decides nothing.
fn signature(path: &Path) -> String {
    let probe = ["--probe", "--output=value", "--match-tag=TYPE", "--match-tag=PTTYPE", "--"];
    let output = std::process::Command::new("blkid").args(probe).arg(path).output();
    let found = output.map(|output| output.stdout).unwrap_or_default();
    match String::from_utf8_lossy(&found).lines().next() {
        Some(kind @ ("dos" | "gpt")) => format!(" (a {kind} partition table)"),
        Some(kind) => format!(" ({kind})"),
        None => String::new(),
    }
}

fn judge(identity: &Identity, slot: &Slot, licence: Licence) -> Result<Step> {
    let path = &slot.path;
    let is_ours = |found: &Superblock| devices::check_label(&found.label, identity, slot);
    if slot.id.replicas == DeviceId::LATECOMER && (licence == Licence::Nothing || !path.exists()) {
        return Ok(Step::Leave);
    }
    if !path.try_exists()? {
        return devices::new_size(slot).map(|_| Step::Create);
    }
    devices::check_no_loop(path)?;
    let is_empty = path.is_file() && slot.size.is_some() && has_no_data(path)?;
    // Its server may be running.
    if !is_empty && Superblock::read(&FileDevice::inspect(path)?).is_ok_and(|found| is_ours(&found).is_ok()) {
        return Ok(Step::Keep);
    }
    let device = FileDevice::open(path)?;
    if is_empty {
        return devices::new_size(slot).map(|_| Step::Allocate);
    }
    let (needed, cause) = match Superblock::read(&device) {
        Ok(found) => match is_ours(&found) {
            Ok(()) => return Ok(Step::Keep),
            Err(cause) => (Licence::Anything, cause.to_string()),
        },
        // A file may hold data anywhere.
        Err(Refusal::Blank) if path.is_file() => {
            (Licence::Foreign, "the file exists and is not a Sheen target".into())
        }
        Err(Refusal::Blank | Refusal::Unfinished) => (Licence::Nothing, String::new()),
        Err(Refusal::Foreign) => {
            (Licence::Foreign, format!("it holds data that is not a Sheen target{}", signature(path)))
        }
        Err(Refusal::Io(error)) => return Err(error.into()),
        Err(refusal) => (Licence::Anything, refusal.to_string()),
    };
    let remedy = if needed == Licence::Anything { "name the device and add --force" } else { "add --force" };
    ensure!(licence >= needed, "{cause}; to destroy that, {remedy}");
    let size = Size(device.size());
    ensure!(size.0 >= MIN_SIZE, "{size} is too little space: a target needs {}", Size(MIN_SIZE));
    Ok(Step::Overwrite(device))
}

/// Leaves a file with that much space, and no data.
fn allocate(path: &Path, size: u64) -> Result<()> {
    let file = File::options().write(true).truncate(true).open(path)?;
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size)?;
    Ok(file.sync_all()?)
}

fn carry_out(identity: &Identity, slot: &Slot, step: Step) -> Result<&'static str> {
    let device = match step {
        Step::Keep => return Ok("already formatted, and left alone"),
        Step::Leave => return Ok("is left for `sheen replica add` or `sheen replica move`"),
        Step::Wipe(device) => {
            match slot.path.is_file() {
                true => allocate(&slot.path, device.size())?,
                false => sheen_volume::wipe(&device)?,
            }
            return Ok("is wiped, for `sheen replica add` or `sheen replica move`");
        }
        Step::Create => devices::create(slot)?,
        Step::Allocate => {
            allocate(&slot.path, devices::new_size(slot)?)?;
            FileDevice::open(&slot.path)?
        }
        Step::Overwrite(device) => device,
    };
    devices::overwrite(identity, DeviceId { volume: rand::random(), ..slot.id }, Vec::new(), device)?;
    Ok("formatted")
}

/// A new MGT would know of no target, no snapshot and no revoked key.
fn check_no_second_mgt(identity: &Identity, slot: &Slot, at_hand: &[Slot]) -> Result<()> {
    let mut others = at_hand.iter().filter(|_| slot.id.target == Target::Mgt);
    if let Some((used, _)) = others.find_map(|other| devices::backup(identity, other)) {
        bail!(
            "this file system has had an MGT, which {used} was used with. If that still has a majority, run \
             `sheen replace`; if not, `sheen recover NODE.toml MGT`"
        );
    }
    Ok(())
}

fn format(
    identity: &Identity,
    slots: &[Slot],
    at_hand: &[Slot],
    licence: Licence,
    report: impl Fn(&Slot, &str) -> Result<()>,
) -> Result<()> {
    let context = |slot: &Slot| format!("cannot format {} as {}", text(&slot.path), slot.id);
    let vet = |slot: &Slot| match judge(identity, slot, licence)? {
        step @ (Step::Keep | Step::Leave) => Ok(step),
        Step::Overwrite(device) if slot.id.replicas == DeviceId::LATECOMER => Ok(Step::Wipe(device)),
        _ if slot.id.replicas == DeviceId::LATECOMER => Ok(Step::Leave),
        step => check_no_second_mgt(identity, slot, at_hand).and(slot.check_founder()).map(|()| step),
    };
    let mut steps = Vec::new();
    let mut refusals = Failures::default();
    for slot in slots {
        refusals.note(vet(slot).map(|step| steps.push(step)).with_context(|| context(slot)));
    }
    refusals.finish()?;
    for (step, slot) in steps.into_iter().zip(slots) {
        report(slot, carry_out(identity, slot, step).with_context(|| context(slot))?)?;
    }
    Ok(())
}

/// Formats what is missing or blank, and says nothing.
pub(crate) fn all_blank(config: &NodeConfig) -> Result<()> {
    format(&config.identity()?, &config.devices().collect::<Vec<_>>(), &[], Licence::Nothing, |_, _| Ok(()))
}

pub(crate) fn run(Arguments { config: path, devices: named, force }: &Arguments) -> Result<()> {
    let config = NodeConfig::load(path)?;
    if let Some(stray) = named.iter().find(|name| !config.devices().any(|slot| is_same(&slot.path, name))) {
        bail!("{} is not a device of {}", text(stray), text(path));
    }
    let wanted = |slot: &Slot| named.is_empty() || named.iter().any(|name| is_same(&slot.path, name));
    let licence = match (force, named.is_empty()) {
        (false, _) => Licence::Nothing,
        (true, true) => Licence::Foreign,
        (true, false) => Licence::Anything,
    };
    let report = |slot: &Slot, outcome: &str| Ok(say!("{}: {} {outcome}", slot.id, text(&slot.path))?);
    let slots: Vec<_> = config.devices().filter(wanted).collect();
    format(&config.identity()?, &slots, &config.devices_at_hand(path), licence, report)
}
