//! `sheen path2fid` and `sheen fid2path`.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use sheen_client::{Error, Fid};
use sheen_fuse::control;

use super::Failures;
use crate::output::{self, for_stdout, text};
use crate::reach::Reach;
use crate::subtree::Found;

#[derive(clap::Args)]
pub(crate) struct PathToFid {
    /// Print the directory's FID and the name of each hard link instead
    #[arg(long)]
    parents: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct FidToPath {
    /// End each path with NUL, and not with a newline
    #[arg(short = '0', long)]
    print0: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "print0")]
    json: bool,
    /// A mount point or a client.toml
    #[arg(value_name = "CLUSTER")]
    mount: PathBuf,
    /// Such as [0x200000400:0x1:0x0]
    #[arg(required = true)]
    fids: Vec<String>,
}

impl PathToFid {
    async fn report(&self, path: &Path) -> Result<Value> {
        let fid = control::fid(path)?;
        let mut links = Vec::new();
        if self.parents {
            let place =
                if path.is_dir() && !path.is_symlink() { path.into() } else { path.with_file_name(".") };
            links = Reach::new(&place).await?.hard_links(fid).await?;
        }
        let links = links.iter().map(|link| (link.directory, Path::new(OsStr::from_bytes(&link.at.name))));
        if self.json {
            let mut report = json!({ "path": text(path), "fid": fid.to_string() });
            if self.parents {
                report["parents"] =
                    links.map(|(fid, name)| json!({ "fid": fid.to_string(), "name": text(name) })).collect();
            }
            return Ok(report);
        }
        let parents: Vec<_> =
            links.map(|(fid, name)| [format!("{fid}/").into(), for_stdout(name)].concat()).collect();
        let label = if self.paths.len() > 1 { [for_stdout(path), b": ".into()].concat() } else { Vec::new() };
        let answer = if self.parents { parents.join(&b'\t') } else { fid.to_string().into() };
        std::io::stdout().write_all(&[label, answer, b"\n".into()].concat())?;
        Ok(Value::Null)
    }

    pub(super) async fn run(self) -> Result<()> {
        let mut failures = Failures::default();
        let mut reports = Vec::new();
        for path in &self.paths {
            failures
                .note(self.report(path).await.map(|report| reports.push(report)).with_context(|| text(path)));
        }
        if self.json {
            output::json(&reports.into())?;
        }
        failures.finish()
    }
}

async fn paths_of(reach: &Reach, fid: Fid) -> Result<Vec<PathBuf>> {
    let paths = reach.paths(fid).await.map_err(|error| match error.downcast_ref() {
        Some(Error::Stale) => anyhow!("no such file: it has been deleted, or never existed"),
        _ => error,
    });
    let paths = paths.with_context(|| fid.to_string())?;
    ensure!(!paths.is_empty(), "{fid}: no such file: it has no name");
    let inside = |path| if let Found::Inside(path) = path { Some(path) } else { None };
    let paths: Vec<_> = paths.into_iter().filter_map(inside).collect();
    ensure!(!paths.is_empty(), "{fid}: it is outside the directory that is mounted at {}", text(reach.top()));
    Ok(paths)
}

impl FidToPath {
    pub(super) async fn run(self) -> Result<()> {
        let reach = Reach::new(&self.mount).await?;
        let mut failures = Failures::default();
        let mut reports = Vec::new();
        for fid in &self.fids {
            let report = async {
                let fid: Fid = fid.parse()?;
                let paths = paths_of(&reach, fid).await?;
                reports.push(json!({ "fid": fid.to_string(), "paths": paths.iter().map(|path| text(path)).collect::<Value>() }));
                for path in paths.iter().filter(|_| !self.json) {
                    let line = if self.print0 {
                        [path.as_os_str().as_bytes(), b"\0"].concat()
                    } else {
                        [for_stdout(path), b"\n".into()].concat()
                    };
                    std::io::stdout().write_all(&line)?;
                }
                Ok(std::io::stdout().flush()?)
            };
            failures.note(report.await);
        }
        reach.leave().await;
        if self.json {
            output::json(&reports.into())?;
        }
        failures.finish()
    }
}
