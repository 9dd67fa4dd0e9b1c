//! `sheen mkdir` and `sheen getdirstripe`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sheen_client::{MdtIndex, Node, ShardSpec, Sharding, Target};
use sheen_fuse::control;

use super::{Failures, split, take_umask};
use crate::output::{self, say, text};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Set {
    /// Over how many MDTs the names are hashed: -1 for all
    #[arg(short = 'c', long, alias = "stripe-count", default_value = "1", value_parser = clap::value_parser!(i16).range(-1..=256))]
    mdt_count: i16,
    /// The MDT of the first shard: with -1 the MDTs take turns
    #[arg(short = 'i', long, alias = "stripe-index", default_value = "-1", value_parser = clap::value_parser!(i32).range(-1..=65_535))]
    mdt_index: i32,
    /// Set the default for the subdirectories of existing directories
    #[arg(short = 'D', long)]
    default: bool,
    /// Drop that default
    #[arg(short, long, conflicts_with_all = ["mdt_count", "mdt_index"])]
    delete: bool,
    /// The permission bits, in octal [default: 777 less the umask]
    #[arg(short = 'o', long, conflicts_with_all = ["default", "delete"], value_parser = octal)]
    mode: Option<u16>,
    #[arg(required = true)]
    directories: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Get {
    /// Print only the number of shards, which is 0 unless it is striped
    #[arg(short = 'c', long, alias = "stripe-count")]
    mdt_count: bool,
    /// Print only the first MDT
    #[arg(short = 'i', short_alias = 'm', long, alias = "stripe-index")]
    mdt_index: bool,
    /// Show the default for subdirectories instead
    #[arg(short = 'D', long)]
    default: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[arg(required = true)]
    directories: Vec<PathBuf>,
}

fn octal(text: &str) -> Result<u16> {
    u16::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777).context("it must be octal, up to 7777")
}

impl Set {
    pub(super) fn run(&self) -> Result<()> {
        let count = u16::try_from(self.mdt_count).map_or(ShardSpec::ALL, |count| count.max(1));
        let spec = ShardSpec::new(count, u16::try_from(self.mdt_index).ok().map(MdtIndex));
        let (mode, umask) = self.mode.map_or_else(|| (0o777, take_umask()), |mode| (mode, 0));
        let mut failures = Failures::default();
        // The mount can answer only with an error number, so the cause is found here first.
        let checked = |directory: &Path| {
            if let Some(mdt) = spec.first_mdt {
                ensure!(
                    control::targets(directory)?.targets.contains(&Target::Mdt(mdt)),
                    "there is no MDT {}; `sheen df` lists them",
                    mdt.0
                );
            }
            Ok(spec)
        };
        for path in &self.directories {
            failures.note(match self.default || self.delete {
                true => checked(path)
                    .and_then(|spec| Ok(control::set_default_shards(path, (!self.delete).then_some(spec))?))
                    .with_context(|| format!("cannot set the default of {}", text(path))),
                false => split(path)
                    .and_then(|(parent, name)| {
                        Ok(control::make(
                            &parent,
                            name,
                            mode,
                            umask,
                            Node::PlacedDirectory(checked(&parent)?),
                        )?)
                    })
                    .with_context(|| format!("cannot make {}", text(path))),
            });
        }
        failures.finish()
    }
}

fn hash_type(count: i32) -> &'static str {
    if matches!(count, 0 | 1) { "none" } else { "blake3" }
}

/// A default's count and first MDT.
fn numbers(spec: ShardSpec) -> (i32, i32) {
    (
        if spec.count == ShardSpec::ALL { -1 } else { spec.count.into() },
        spec.first_mdt.map_or(-1, |mdt| mdt.0.into()),
    )
}

impl Get {
    fn report(&self, path: &Path) -> Result<Value> {
        let Sharding { shards, default, .. } = control::sharding(path)?;
        let count = if shards.len() > 1 { shards.len().try_into()? } else { 0 };
        let first = shards[0].mdt().0.into();
        if self.json {
            let shards: Value = shards
                .iter()
                .map(|shard| json!({ "mdt": shard.mdt().0, "fid": shard.to_string() }))
                .collect();
            let default = default
                .map(numbers)
                .map(|(count, first)| json!({ "stripe_count": count, "stripe_offset": first }));
            return Ok(
                json!({ "path": text(path), "stripe_count": count, "stripe_offset": first, "hash_type": hash_type(count), "shards": shards, "default": default }),
            );
        }
        let (count, first) = if self.default { default.map_or((0, -1), numbers) } else { (count, first) };
        match (self.mdt_count, self.mdt_index) {
            (true, false) => say!("{count}")?,
            (false, true) => say!("{first}")?,
            (true, true) => say!("lmv_stripe_count: {count} lmv_stripe_offset: {first}")?,
            (false, false) => {
                say!(
                    "lmv_stripe_count: {count} lmv_stripe_offset: {first} lmv_hash_type: {}",
                    hash_type(count)
                )?;
                if !self.default && count > 0 {
                    say!("mdtidx\t\t FID[seq:oid:ver]")?;
                    shards.iter().try_for_each(|shard| say!("{:6}\t\t {shard}", shard.mdt().0))?;
                }
            }
        }
        Ok(Value::Null)
    }

    pub(super) fn run(&self) -> Result<()> {
        let mut failures = Failures::default();
        let mut reports = Vec::new();
        for path in &self.directories {
            failures.note(self.report(path).map(|report| reports.push(report)).with_context(|| text(path)));
        }
        if self.json {
            output::json(&reports.into())?;
        }
        failures.finish()
    }
}
