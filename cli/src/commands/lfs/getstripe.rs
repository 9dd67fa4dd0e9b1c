//! `sheen getstripe`.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sheen_client::gateway::LayoutExt;
use sheen_client::{Fid, Layout, OstIndex, StripeCount, StripeSpec, Striping};
use sheen_fuse::control;
use sheen_proto::layout::{DEFAULT_STRIPE_COUNT, DEFAULT_STRIPE_SIZE, StripeRules};

use super::{Failures, osts_of};
use crate::output::{self, say, text};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print only the stripe count
    #[arg(short = 'c', long)]
    stripe_count: bool,
    /// Print only the stripe size in bytes
    #[arg(short = 'S', long)]
    stripe_size: bool,
    /// Print only the first OST
    #[arg(short = 'i', long)]
    stripe_index: bool,
    /// Print only the pool
    #[arg(short, long)]
    pool: bool,
    /// Print only the FID
    #[arg(short = 'F', long)]
    fid: bool,
    /// Print only the MDT's index
    #[arg(short, long)]
    mdt_index: bool,
    /// Show a directory itself, and not its files
    #[arg(short, long)]
    directory: bool,
    /// Descend into subdirectories
    #[arg(short, long, conflicts_with = "directory")]
    recursive: bool,
    /// Also print the FID
    #[arg(short, long)]
    verbose: bool,
    /// Print YAML
    #[arg(short, long)]
    yaml: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "yaml")]
    json: bool,
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

/// What is printed about a file or a directory.
struct Report {
    path: String,
    fid: Fid,
    count: i32,
    size: u64,
    first_ost: i32,
    pool: Option<String>,
    pattern: &'static str,
    is_file: bool,
    /// Up to this size a file lives in its inode.
    small_limit: u32,
    /// What a directory's default says besides: that limit if it is set, and a list of OSTs.
    extras: Vec<(&'static str, String)>,
    layout: Option<Layout>,
}

fn pattern(osts: &[OstIndex]) -> &'static str {
    if BTreeSet::from_iter(osts).len() < osts.len() { "raid0,overstriped" } else { "raid0" }
}

impl Report {
    fn read(path: &Path) -> Result<Self> {
        let (fid, striping) = control::striping(path)?;
        let small = Self {
            path: text(path),
            fid,
            count: 0,
            size: 0,
            first_ost: -1,
            pool: None,
            pattern: "mdt",
            is_file: true,
            small_limit: 0,
            extras: Vec::new(),
            layout: None,
        };
        match striping {
            Striping::Small(spec) => {
                Ok(Self { size: spec.small_up_to().into(), small_limit: spec.small_up_to(), ..small })
            }
            Striping::File(layout) => Ok(Self {
                count: layout.stripe_count().into(),
                size: layout.stripe_size().into(),
                first_ost: layout.osts()[0].0.into(),
                pool: layout.pool().map(Into::into),
                pattern: pattern(layout.osts()),
                layout: Some(layout),
                ..small
            }),
            Striping::Directory(spec) => {
                let (count, pattern) = match spec.count {
                    _ if !spec.osts.is_empty() => (spec.osts.len().try_into()?, pattern(&spec.osts)),
                    Some(StripeCount::Exactly(count)) => (count.into(), "raid0"),
                    Some(StripeCount::Overstriped(count)) => (count.into(), "raid0,overstriped"),
                    Some(_) => (-1, "raid0"),
                    None => (
                        i32::try_from(osts_of(&control::targets(path)?).len())?
                            .min(DEFAULT_STRIPE_COUNT.into()),
                        "raid0",
                    ),
                };
                let small_limit = spec.small_up_to();
                let list = spec.osts.iter().map(|ost| ost.0.to_string()).collect::<Vec<_>>().join(",");
                // Any other setting implies a limit of 0.
                let mut rest = spec.clone();
                rest.small_limit = None;
                let extras = [
                    spec.small_limit
                        .is_some_and(|limit| limit > 0 || rest == StripeSpec::default())
                        .then(|| ("small_limit", small_limit.to_string())),
                    (!list.is_empty()).then_some(("osts", list)),
                ];
                Ok(Self {
                    count,
                    size: spec.size.unwrap_or(DEFAULT_STRIPE_SIZE.into()),
                    first_ost: spec.osts.first().or(spec.first_ost.as_ref()).map_or(-1, |ost| ost.0.into()),
                    pool: spec.pool,
                    pattern,
                    is_file: false,
                    small_limit,
                    extras: extras.into_iter().flatten().collect(),
                    ..small
                })
            }
            _ => anyhow::bail!("it has a kind of layout that this program does not know"),
        }
    }

    fn generation(&self) -> u32 {
        self.layout.as_ref().map_or(0, Layout::generation)
    }

    fn objects(&self) -> impl Iterator<Item = (u16, Fid)> {
        self.layout
            .iter()
            .flat_map(|layout| (0..layout.stripe_count()).map(|stripe| layout.object(stripe)))
            .map(|(ost, object)| (ost.0, object))
    }

    fn json(&self) -> Value {
        let mut value = json!({
            "path": self.path, "fid": self.fid.to_string(), "kind": if self.is_file { "file" } else { "directory" },
            "stripe_count": self.count, "stripe_size": self.size, "stripe_offset": self.first_ost, "pattern": self.pattern, "pool": self.pool,
            "small_limit": self.small_limit, "mdt_index": self.fid.mdt().0,
        });
        if self.is_file {
            value["layout_gen"] = self.generation().into();
            value["objects"] = self
                .objects()
                .map(|(ost, object)| json!({ "ost": ost, "fid": object.to_string() }))
                .collect();
        }
        value
    }

    fn text(&self, arguments: &Arguments) -> Result<String> {
        let prefix = if self.is_file { "lmm_" } else { "" };
        let line = |name: &str, value: &dyn ToString| {
            format!("{:width$} {}", format!("{prefix}{name}:"), value.to_string(), width = prefix.len() + 14)
        };
        let fields: [(bool, &str, &dyn ToString); 6] = [
            (arguments.fid, "fid", &self.fid),
            (arguments.stripe_count, "stripe_count", &self.count),
            (arguments.stripe_size, "stripe_size", &self.size),
            (arguments.stripe_index, "stripe_offset", &self.first_ost),
            (arguments.pool, "pool", &self.pool.as_deref().unwrap_or_default()),
            (arguments.mdt_index, "mdt_index", &self.fid.mdt().0),
        ];
        match &fields.iter().filter(|(chosen, ..)| *chosen).collect::<Vec<_>>()[..] {
            [] => {}
            [(_, _, value)] => return Ok(value.to_string()),
            several => {
                return Ok(several
                    .iter()
                    .map(|(_, name, value)| line(name, *value))
                    .collect::<Vec<_>>()
                    .join("\n"));
            }
        }

        let mut lines = Vec::from_iter(arguments.verbose.then(|| line("fid", &self.fid)));
        lines.extend([
            line("stripe_count", &self.count),
            line("stripe_size", &self.size),
            line("pattern", &self.pattern),
        ]);
        lines.extend(self.is_file.then(|| line("layout_gen", &self.generation())));
        lines.push(line("stripe_offset", &self.first_ost));
        lines.extend(self.pool.iter().map(|pool| line("pool", pool)));
        lines.extend(self.extras.iter().map(|(name, value)| line(name, value)));
        let mut text = match (arguments.yaml, &self.layout) {
            (true, None) => format!("---\n{}\n", lines.join("\n")),
            (true, Some(_)) => format!("---\n{}\nlmm_objects:\n", lines.join("\n")),
            (false, None) if self.is_file => format!("{}\n{}\n", self.path, lines.join("\n")),
            (false, None) if arguments.directory => format!("{}\n", lines.join(" ")),
            (false, None) => format!("{}\n{}\n", self.path, lines.join(" ")),
            (false, Some(_)) => {
                format!("{}\n{}\n\tobdidx\t\t objid\t\t objid\t\t group\n", self.path, lines.join("\n"))
            }
        };
        for (ost, Fid { seq, oid, ver }) in self.objects() {
            match arguments.yaml {
                true => {
                    writeln!(text, "      - l_ost_idx: {ost}\n        l_fid:     {seq:#x}:{oid:#x}:{ver:#x}")
                }
                false => writeln!(text, "\t{ost:6}\t{oid:14}\t{oid:#13x}\t{seq:#14x}"),
            }?;
        }
        Ok(text)
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let mut failures = Failures::default();
    let mut reports = Vec::new();
    let depth = if arguments.recursive { usize::MAX } else { usize::from(!arguments.directory) };
    for entry in arguments
        .paths
        .iter()
        .flat_map(|path| walkdir::WalkDir::new(path).max_depth(depth).sort_by_file_name())
    {
        let report = match entry {
            Ok(entry) if entry.depth() > 0 && !entry.file_type().is_file() && !entry.file_type().is_dir() => {
                continue;
            }
            Ok(entry) => Report::read(entry.path())
                .with_context(|| format!("cannot get the layout of {}", text(entry.path()))),
            Err(error) => {
                let path = error.path().map(text).unwrap_or_default();
                Err(error
                    .into_io_error()
                    .map_or(anyhow::anyhow!("a loop of links"), Into::into)
                    .context(path))
            }
        };
        match report {
            Ok(report) if arguments.json => reports.push(report.json()),
            Ok(report) => say!("{}", report.text(arguments)?)?,
            Err(error) => failures.note(Err(error)),
        }
    }
    if arguments.json {
        output::json(&reports.into())?;
    }
    failures.finish()
}
