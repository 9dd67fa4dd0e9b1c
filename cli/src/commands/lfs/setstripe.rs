//! `sheen setstripe`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use sheen_client::{Node, OstIndex, StripeCount, StripeSpec};
use sheen_fuse::control;
use sheen_proto::layout::StripeRules;

use super::{Failures, indexes, osts_of, split, take_umask};
use crate::config::size::Size;
use crate::output::text;

/// The options for the OSTs, which belong to the last component.
const FOR_OBJECTS: [&str; 6] =
    ["stripe_count", "stripe_size", "stripe_index", "pool", "overstripe_count", "ost"];

/// The command line, in which the place of an option says which component it is for.
pub(crate) struct Ordered {
    arguments: Arguments,
    misplaced: bool,
}

impl clap::FromArgMatches for Ordered {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |id| {
            let given = matches.value_source(id) == Some(ValueSource::CommandLine);
            matches.indices_of(id).filter(|_| given).into_iter().flatten()
        };
        let arguments = Arguments::from_arg_matches(matches)?;
        let second = places("component_end").nth(1);
        let misplaced = second.is_some_and(|second| {
            FOR_OBJECTS.into_iter().flat_map(places).any(|place| place < second)
                || places("layout").next().is_some_and(|place| place > second)
        });
        Ok(Self { arguments, misplaced })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl clap::Args for Ordered {
    fn augment_args(command: Command) -> Command {
        Arguments::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Arguments::augment_args_for_update(command)
    }
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
struct Arguments {
    /// How many OSTs: 0 for the default, -1 for all
    #[arg(short = 'c', long, default_value = "0", value_parser = clap::value_parser!(i16).range(-1..=2000))]
    stripe_count: i16,
    /// Bytes on one OST before the next: a multiple of 64K, or 0 for the default
    #[arg(short = 'S', long, default_value = "0")]
    stripe_size: String,
    /// The OST of the first stripe: -1 lets the MDS choose
    #[arg(short = 'i', long, default_value = "-1", value_parser = clap::value_parser!(i32).range(-1..=65_535))]
    stripe_index: i32,
    /// The pool to take the OSTs from [default: the OSTs with the most replicas]
    #[arg(short, long)]
    pool: Option<String>,
    /// Drop a directory's default
    #[arg(short, long, conflicts_with_all = ["stripe_count", "stripe_size", "stripe_index", "pool", "overstripe_count", "ost", "component_end", "layout"])]
    delete: bool,
    /// How many stripes, with several on one OST if there are fewer OSTs
    #[arg(short = 'C', long, conflicts_with = "stripe_count", value_parser = clap::value_parser!(u16).range(1..=2000))]
    overstripe_count: Option<u16>,
    /// The OST of each stripe, such as 1,2-4
    #[arg(short, long, alias = "ost-list", value_name = "LIST")]
    ost: Option<String>,
    /// `-E SIZE -L mdt` keeps files of up to SIZE, from 0 to 64K, in their inodes; `-E -1` starts the options for larger ones
    #[arg(short = 'E', long, value_name = "SIZE")]
    component_end: Vec<String>,
    /// `mdt` after the first -E, or `raid0`
    #[arg(short = 'L', long, value_parser = ["mdt", "raid0"])]
    layout: Vec<String>,
    /// New files, or directories
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

impl Arguments {
    /// The limit that `-E` and `-L` give, and whether there may be options for objects.
    fn components(&self) -> Result<(Option<u32>, bool)> {
        let is_last = |end: &String| end == "-1" || end.eq_ignore_ascii_case("eof");
        let on_mdt = self.layout.iter().filter(|layout| *layout == "mdt").count();
        match (&self.component_end[..], on_mdt) {
            ([], 0) => Ok((None, true)),
            ([only], 0) if is_last(only) => Ok((Some(0), true)),
            ([limit, rest @ ..], 1)
                if !is_last(limit)
                    && self.layout[0] == "mdt"
                    && rest.len() < 2
                    && rest.iter().all(is_last) =>
            {
                Ok((Some(bytes(limit)?.try_into().unwrap_or(u32::MAX)), !rest.is_empty()))
            }
            _ => bail!(
                "the only layout with -E/--component-end or -L mdt that is supported is `-E SIZE -L mdt [-E -1 OPTIONS]`"
            ),
        }
    }

    fn spec(&self) -> Result<StripeSpec> {
        let (small_limit, has_objects) = self.components()?;
        let size = bytes(&self.stripe_size)?;
        let mut spec = StripeSpec::default();
        spec.size = Some(size).filter(|size| *size > 0);
        spec.count = u16::try_from(self.stripe_count)
            .map_or(Some(StripeCount::All), |count| (count > 0).then_some(StripeCount::Exactly(count)));
        spec.first_ost = u16::try_from(self.stripe_index).ok().map(OstIndex);
        spec.pool = self.pool.clone().filter(|pool| !pool.is_empty());
        spec.count = self.overstripe_count.map(StripeCount::Overstriped).or(spec.count);
        if let Some(list) = &self.ost {
            let mut osts: Vec<_> = indexes(list, "OST")?.into_iter().map(OstIndex).collect();
            let first =
                spec.first_ost.take().map_or(Some(0), |first| osts.iter().position(|ost| *ost == first));
            osts.rotate_left(first.context("the OST of -i is not in the list of -o")?);
            spec.osts = match spec.count.take() {
                None => osts,
                Some(StripeCount::Exactly(count)) if usize::from(count) == osts.len() => osts,
                Some(StripeCount::Overstriped(count)) if usize::from(count) >= osts.len() => {
                    osts.into_iter().cycle().take(count.into()).collect()
                }
                Some(_) => bail!("the stripe count does not fit the {} OSTs of -o", osts.len()),
            };
        }
        ensure!(has_objects || spec == StripeSpec::default(), "options for the OSTs go after `-E -1`");
        spec.small_limit = small_limit;
        Ok(spec)
    }
}

/// As Lustre reads a size.
fn bytes(text: &str) -> Result<u64> {
    match text.parse::<u64>() {
        Ok(kib @ ..4096) => Ok(kib << 10),
        _ => Ok(text.parse::<Size>().map_err(anyhow::Error::msg)?.0),
    }
}

pub(crate) fn run(Ordered { arguments, misplaced }: &Ordered) -> Result<()> {
    let spec = arguments.spec()?;
    let mut failures = Failures::default();
    ensure!(!misplaced, "`-L mdt` goes before `-E -1`, and options for the OSTs go after it");
    let umask = take_umask();
    for path in &arguments.paths {
        failures.note(
            apply(path, &spec, umask, arguments.delete)
                .with_context(|| format!("cannot set the layout of {}", text(path))),
        );
    }
    failures.finish()
}

fn apply(path: &Path, spec: &StripeSpec, umask: u16, delete: bool) -> Result<()> {
    // The mount can answer only with an error number, so the cause is found here first.
    let checked = |directory| {
        let targets = control::targets(directory)?;
        let mut spec = spec.clone();
        spec.pool = spec.pool.map(|pool| crate::commands::pool::bare_name(&pool, &targets.name).into());
        spec.validate(&osts_of(&targets), &targets.pools)?;
        anyhow::Ok(spec)
    };
    if path.is_dir() {
        return Ok(control::set_default(path, checked(path)?)?);
    }
    ensure!(!delete, "-d needs a directory");
    ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "there is no such directory");
    let (directory, name) = split(path)?;
    match control::make(&directory, name, 0o666, umask, Node::File(checked(&directory)?)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("the file exists, and its layout was fixed when it was made")
        }
        outcome => Ok(outcome?),
    }
}
