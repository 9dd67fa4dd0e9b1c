//! `sheen snapshot diff`. The MDTs name what differs by FID, and this finds the paths.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use sheen_client::{Error, Fid, FileKind, MdtIndex, Target};
use sheen_fuse::control::{self, question};
use sheen_proto::Epoch;
use sheen_proto::diff::{Between, Difference};
use sheen_proto::inode::Child;
use sheen_proto::mds::{Links, Name};

use super::shown;
use crate::output::{self, for_stdout, text};
use crate::reach::Reach;

/// How many inodes are asked for their names at once.
const AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[command(after_help = "\
Each line has + (added), - (removed), M (modified) or R (a directory that has moved with all that is in it), a tab, and
the path from the file system's root, or on a mount of a subdirectory from that.")]
pub(crate) struct Arguments {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// The earlier snapshot
    old: OsString,
    /// The later one
    new: OsString,
    /// Print only the paths to remove from a copy of OLD, each ended by a NUL, for `xargs -0 rm -rf`
    #[arg(long, group = "form")]
    removed: bool,
    /// Print only the paths to copy from NEW after that, for `sheen cp --files-from`
    #[arg(long, group = "form")]
    changed: bool,
    /// Print JSON
    #[arg(long, group = "form")]
    json: bool,
}

/// In the order in which they are made to one path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Removed,
    /// From this path, or from outside the mounted directory.
    Moved(Option<PathBuf>),
    Added,
    Modified,
}

type Changes = BTreeSet<(PathBuf, Change)>;

/// Finds paths in snapshots, and asks once for each directory.
struct Paths<'a> {
    reach: &'a Reach,
    /// The directory that they start at.
    top: Fid,
    /// For each shard, the one above it and the name that leads down from there, unless it is a further shard.
    parents: BTreeMap<Fid, (Fid, Option<Vec<u8>>)>,
}

fn vanished(error: Error) -> anyhow::Error {
    if error == Error::Stale { anyhow!("one of the snapshots has been deleted") } else { error.into() }
}

impl Paths<'_> {
    async fn links(&self, fid: Fid, after: Option<Name>) -> Result<Links> {
        self.reach.ask(question::Links { fid, after }).await?.map_err(vanished)
    }

    async fn names(&self, fid: Fid) -> Result<Vec<Name>> {
        let mut names: Vec<Name> = Vec::new();
        while let more @ [_, ..] = &self.links(fid, names.last().cloned()).await?.names[..] {
            names.extend_from_slice(more);
        }
        Ok(names)
    }

    /// Learns the way from the root to each of `shards`, a level at a time.
    async fn learn(&mut self, mut shards: BTreeSet<Fid>) -> Result<()> {
        while !shards.is_empty() {
            shards.retain(|shard| {
                ![Fid::ROOT, self.top].contains(&shard.live()) && !self.parents.contains_key(shard)
            });
            let parent = async |shard: Fid| match self.links(shard, None).await? {
                Links { of, .. } if of != shard => anyhow::Ok((shard, (of, None))),
                Links { mut names, .. } => {
                    let at = names
                        .pop()
                        .with_context(|| format!("the directory {shard} has no name; run `sheen lfsck`"))?;
                    Ok((shard, (at.parent, Some(at.name))))
                }
            };
            let found: Vec<_> =
                stream::iter(shards).map(parent).buffer_unordered(AT_ONCE).try_collect().await?;
            shards = found.iter().map(|(_, (parent, _))| *parent).collect();
            self.parents.extend(found);
        }
        Ok(())
    }

    /// The files with several names below `directories`.
    async fn shared_below(&self, directories: Vec<Fid>) -> Result<BTreeSet<Fid>> {
        let mut places: Vec<_> = directories.into_iter().map(|fid| (fid, 0, 0)).collect();
        let mut files = BTreeSet::new();
        let mut seen = BTreeSet::new();
        while !places.is_empty() {
            let ask = async |place @ (fid, shard, cursor)| {
                let found = self.reach.ask(question::Shared { directory: fid, shard, cursor });
                anyhow::Ok((place, found.await?.map_err(vanished)?))
            };
            let mut some = places.split_off(places.len().saturating_sub(AT_ONCE));
            some.retain(|place| seen.insert(*place));
            for ((fid, shard, cursor), found) in try_join_all(some.into_iter().map(ask)).await? {
                if (shard, cursor) == (0, 0) {
                    places.extend((1..found.shards).map(|shard| (fid, shard, 0)));
                }
                places.extend(found.next.map(|next| (fid, shard, next)));
                places.extend(found.directories.into_iter().map(|below| (below.at(Epoch(fid.ver)), 0, 0)));
                files.extend(found.files.into_iter().map(Fid::live));
            }
        }
        Ok(files)
    }

    async fn names_of_all(&self, fids: BTreeSet<Fid>, snapshot: Epoch) -> Result<Vec<Name>> {
        stream::iter(fids)
            .map(|fid| self.names(fid.at(snapshot)))
            .buffer_unordered(AT_ONCE)
            .try_concat()
            .await
    }

    /// The shard of `at` has been learnt. `None` if it is not below the top.
    fn path(&self, at: &Name) -> Option<PathBuf> {
        let upwards =
            std::iter::successors(self.parents.get(&at.parent), |(parent, _)| self.parents.get(parent));
        // A damaged snapshot could have a circle.
        let steps: Vec<_> = upwards.take(self.parents.len()).collect();
        let highest = steps.last().map_or(at.parent, |(parent, _)| *parent);
        let names = steps.iter().rev().filter_map(|(_, name)| name.as_ref()).chain([&at.name]);
        (highest.live() == self.top).then(|| names.map(|name| OsStr::from_bytes(name)).collect())
    }
}

async fn differences(reach: &Reach, mdt: MdtIndex, old: Epoch, new: Epoch) -> Result<Vec<Difference>> {
    let mut all = Vec::new();
    let mut next = Some(Vec::new());
    while let Some(from) = next {
        let page = reach.ask(question::Diff { mdt, range: Between { old, new, from } }).await?;
        let page = page.map_err(vanished)?;
        all.extend(page.differences);
        next = page.next;
    }
    Ok(all)
}

/// The directory that the paths start at.
fn top(reach: &Reach, arguments: &Arguments) -> Result<Fid> {
    let Reach::Mount(mount) = reach else { return Ok(Fid::ROOT) };
    ensure!(
        !(arguments.removed || arguments.changed) || arguments.cluster.canonicalize()? == *mount,
        "the paths start at the mount point {}; name that, or mount only this directory with --subdir",
        text(mount)
    );
    Ok(control::fid(mount)?.live())
}

/// Each change with its path in `new`, or in `old` if it is a removal.
async fn changes(reach: &Reach, old: Epoch, new: Epoch, arguments: &Arguments) -> Result<Changes> {
    let top = top(reach, arguments)?;
    let targets = reach.ask(question::Targets).await?.targets;
    let mdts =
        targets.into_iter().filter_map(|target| if let Target::Mdt(mdt) = target { Some(mdt) } else { None });
    let found = try_join_all(mdts.map(|mdt| differences(reach, mdt, old, new))).await?;
    let within = |snapshot, at: &Name| Name { parent: at.parent.at(snapshot), name: at.name.clone() };
    let mut removed = BTreeMap::new();
    let mut added = BTreeMap::new();
    let mut modified = BTreeSet::new();
    let mut unnamed = BTreeSet::new();
    for difference in found.into_iter().flatten() {
        match difference {
            Difference::Entry { at, old: Some(before), new: Some(after) }
                if before.kind != FileKind::Directory && after.kind != FileKind::Directory =>
            {
                modified.insert(within(new, &at));
            }
            Difference::Entry { at, old: before, new: after } => {
                removed.extend(before.map(|child| (within(old, &at), child)));
                added.extend(after.map(|child| (within(new, &at), child)));
            }
            Difference::Inode { fid, name: Some(at) } if fid != top => _ = modified.insert(within(new, &at)),
            Difference::Inode { fid, .. } => _ = unnamed.insert(fid),
        }
    }
    let mut paths = Paths { reach, top, parents: BTreeMap::new() };
    let mut changes = Changes::from_iter(unnamed.remove(&top).then(|| (".".into(), Change::Modified)));
    modified.extend(paths.names_of_all(unnamed, new).await?);
    paths.learn(removed.keys().chain(added.keys()).chain(&modified).map(|at| at.parent).collect()).await?;

    let is_directory = |child: &Child| child.kind == FileKind::Directory;
    let mut departed: BTreeMap<_, _> = removed
        .extract_if(.., |_, child| is_directory(child))
        .map(|(at, child)| (child.fid, paths.path(&at)))
        .collect();
    let mut moved = Vec::new();
    for (at, child) in &added {
        let Some(path) = paths.path(at) else { continue };
        let from = departed.remove(&child.fid);
        moved.extend(from.is_some().then(|| child.fid.at(new)));
        changes.insert((path, from.map_or(Change::Added, Change::Moved)));
    }
    let gone = removed.keys().map(|at| paths.path(at)).chain(departed.into_values());
    changes.extend(gone.flatten().map(|path| (path, Change::Removed)));
    if arguments.changed {
        // A directory that has moved is copied anew, and so the other names of its files must be linked anew.
        let others = paths.names_of_all(paths.shared_below(moved).await?, new).await?;
        paths.learn(others.iter().map(|at| at.parent).collect()).await?;
        modified.extend(others);
    }
    modified.retain(|at| !added.contains_key(at));
    changes.extend(modified.iter().filter_map(|at| Some((paths.path(at)?, Change::Modified))));
    Ok(changes)
}

/// A path below another is left out. It goes with that one, and in a run that is repeated could lead through a symbolic
/// link that has taken its place.
fn removals(changes: &Changes) -> Vec<&Path> {
    let gone = changes.iter().filter_map(|(path, change)| match change {
        Change::Removed => Some(path.as_path()),
        Change::Moved(from) => from.as_deref(),
        Change::Added | Change::Modified => None,
    });
    let mut gone: Vec<_> = gone.collect();
    gone.sort_unstable();
    gone.dedup_by(|below, above| below.starts_with(above));
    gone
}

fn print(changes: &Changes, arguments: &Arguments) -> io::Result<()> {
    if arguments.json {
        let row = |(path, change): &(PathBuf, Change)| match change {
            Change::Moved(from) => {
                json!({ "change": "moved", "path": text(path), "from": from.as_deref().map(text) })
            }
            Change::Removed => json!({ "change": "removed", "path": text(path) }),
            Change::Added => json!({ "change": "added", "path": text(path) }),
            Change::Modified => json!({ "change": "modified", "path": text(path) }),
        };
        return output::json(&changes.iter().map(row).collect());
    }
    let mut out = BufWriter::new(io::stdout());
    let bytes = |path: &Path, end: &[u8]| [path.as_os_str().as_bytes(), end].concat();
    if arguments.removed {
        removals(changes).into_iter().try_for_each(|path| out.write_all(&bytes(path, b"\0")))?;
        return out.flush();
    }
    for (path, change) in changes {
        let line = match (arguments.changed, change) {
            (true, Change::Removed) => continue,
            (true, Change::Added | Change::Modified) => bytes(path, b"\0"),
            (true, Change::Moved(_)) => bytes(path, b"/\0"),
            (_, Change::Removed) => [b"-\t", &for_stdout(path)[..], b"\n"].concat(),
            (_, Change::Added) => [b"+\t", &for_stdout(path)[..], b"\n"].concat(),
            (_, Change::Modified) => [b"M\t", &for_stdout(path)[..], b"\n"].concat(),
            (_, Change::Moved(from)) => {
                let from = from.as_deref().unwrap_or(Path::new(".."));
                [b"R\t", &for_stdout(from)[..], b" -> ", &for_stdout(path), b"\n"].concat()
            }
        };
        out.write_all(&line)?;
    }
    out.flush()
}

pub(super) async fn run(arguments: Arguments) -> Result<()> {
    let reach = Reach::new(&arguments.cluster).await?;
    let all = super::all(&reach).await?;
    let epoch = |name: &OsString| {
        let found = all.iter().find(|snapshot| snapshot.name == name.as_bytes());
        found
            .map(|snapshot| snapshot.epoch)
            .with_context(|| format!("there is no snapshot named {}", shown(name.as_bytes())))
    };
    let old = epoch(&arguments.old)?;
    let new = epoch(&arguments.new)?;
    ensure!(
        old <= new,
        "{} is the later snapshot; name the earlier one first",
        shown(arguments.old.as_bytes())
    );
    let changes = if old == new { Ok(BTreeSet::new()) } else { changes(&reach, old, new, &arguments).await };
    reach.leave().await;
    Ok(print(&changes?, &arguments)?)
}
