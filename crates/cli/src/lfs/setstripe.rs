//! `sheen setstripe`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;
use sheen_client::{OstIndex, StripeCount, StripeSpec};
use sheen_fuse::control;

use super::{Failures, osts_of, refuse};
use crate::output::text;
use crate::size::Size;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// How many OSTs: 0 for the default, -1 for all
    #[arg(short = 'c', long, default_value = "0", value_parser = clap::value_parser!(i16).range(-1..=2000))]
    stripe_count: i16,
    /// Bytes on one OST before the next: a multiple of 64K, or 0 for the default
    #[arg(short = 'S', long, default_value = "0")]
    stripe_size: String,
    /// The OST of the first stripe: -1 lets the MDS choose
    #[arg(short = 'i', long, default_value = "-1", value_parser = clap::value_parser!(i32).range(-1..=65_535))]
    stripe_index: i32,
    /// Drop a directory's default
    #[arg(short, long, conflicts_with_all = ["stripe_count", "stripe_size", "stripe_index"])]
    delete: bool,
    #[arg(short = 'C', long, hide = true)]
    overstripe_count: Option<String>,
    #[arg(short, long, hide = true)]
    ost: Option<String>,
    #[arg(short, long, hide = true)]
    pool: Option<String>,
    #[arg(short = 'E', long, hide = true)]
    component_end: Vec<String>,
    #[arg(short = 'L', long, hide = true)]
    layout: Vec<String>,
    /// New files, or directories
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

impl Arguments {
    fn spec(&self) -> Result<StripeSpec> {
        refuse("-C/--overstripe-count", self.overstripe_count.as_ref())?;
        refuse("-o/--ost", self.ost.as_ref())?;
        refuse("-p/--pool", self.pool.as_ref())?;
        refuse("-E/--component-end", self.component_end.first())?;
        refuse("-L/--layout", self.layout.first())?;
        let size = match self.stripe_size.parse::<u64>() {
            Ok(kib @ ..4096) => kib << 10,
            _ => self.stripe_size.parse::<Size>().map_err(anyhow::Error::msg)?.0,
        };
        let mut spec = StripeSpec::default();
        spec.size = Some(size).filter(|size| *size > 0);
        spec.count = u16::try_from(self.stripe_count)
            .map_or(Some(StripeCount::All), |count| (count > 0).then_some(StripeCount::Exactly(count)));
        spec.first_ost = u16::try_from(self.stripe_index).ok().map(OstIndex);
        Ok(spec)
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let (spec, mut failures) = (arguments.spec()?, Failures::default());
    let umask = u16::try_from(rustix::process::umask(Mode::empty()).bits()).expect("nine bits");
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
    let validate = |directory| anyhow::Ok(spec.validate(&osts_of(&control::targets(directory)?))?);
    if path.is_dir() {
        validate(path)?;
        return Ok(control::set_default(path, spec)?);
    }
    ensure!(!delete, "-d needs a directory");
    ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "there is no such directory");
    let directory = path.with_file_name(".");
    validate(&directory)?;
    match control::create(&directory, path.file_name().context("it is not a file's name")?, umask, spec) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("the file exists, and its layout was fixed when it was made")
        }
        outcome => Ok(outcome?),
    }
}
