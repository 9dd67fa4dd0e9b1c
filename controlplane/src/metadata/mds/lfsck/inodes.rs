//! Checks of inodes: their data on the MDT, their shards, their link counts, and that a path leads to them.

use std::collections::BTreeSet;

use sheen_proto::inode::{Attr, FileKind, MAX_NAME};
use sheen_proto::lfsck::Damage;
use sheen_proto::mds::Name;
use sheen_proto::small::Contents;
use sheen_proto::{Error, Fid, Result, encode};
use sheen_volume::Key;

use super::findings::{Verdict, found, later_cursor, stand_in};
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, Directory, Inode};
use crate::metadata::mdt::tables::ORPHANS;
use crate::metadata::plan::Planner;

const LOST_AND_FOUND: &[u8] = b"lost+found";

pub(super) fn small_size(plan: &Planner<'_>, fid: Fid) -> Verdict {
    let Some(mut inode) = plan.find(fid)?.filter(|inode| inode.small().is_some()) else { return Ok(None) };
    let size = inode.attr.size;
    let contents = plan.tables.stored_contents(fid)?;
    if size == contents.data().len() as u64 {
        return Ok(None);
    }
    inode.hold(contents.data());
    plan.rewrite(inode);
    found(
        Damage::WrongSize,
        fid,
        format!("its size is {size}, and {} bytes of data are left", contents.data().len()),
    )
}

pub(super) fn contents(plan: &Planner<'_>, fid: Fid) -> Verdict {
    let inode = plan.find(fid)?;
    if inode.as_ref().is_some_and(|inode| inode.small().is_some()) {
        return Ok(None);
    }
    let contents = plan.tables.stored_contents(fid)?;
    if contents.data().is_empty() {
        return Ok(None);
    }
    let home = if inode.is_some() { plan.fresh(fid.mdt())? } else { fid };
    let mut rebuilt = Box::new(stand_in(plan, home, FileKind::File).expect("a file has a stand-in"));
    rebuilt.hold(contents.data());
    if home == fid {
        plan.add(Effect::Restore(rebuilt));
    } else {
        plan.add(Effect::Make(rebuilt));
        plan.add(Effect::Contents(home, contents.clone()));
        plan.add(Effect::Contents(fid, Contents::default()));
    }
    found(
        Damage::OrphanContents,
        fid,
        format!("{} bytes of its data are in no small file", contents.data().len()),
    )
}

/// What every shard of a directory has a copy of.
fn shared_part(Inode { attr, acls, body, .. }: &Inode) -> Option<Vec<u8>> {
    let Body::Directory(Directory { default, shard_default, shards, .. }) = body else { return None };
    Some(encode(&((attr.mode, attr.uid, attr.gid, attr.relaxed), acls, default, shard_default, shards)))
}

pub(super) fn shards(plan: &Planner<'_>, fid: Fid) -> Verdict {
    let Some(mut inode) = plan.find(fid)?.filter(|inode| inode.shards().len() > 1) else { return Ok(None) };
    let first = inode.whole();
    let all = inode.shards().to_vec();
    // The first shard checks the others, and each of them checks that the first is there.
    for &other in if fid == first { &all[1..] } else { &all[..1] } {
        let Some(theirs) = plan.find(other)? else {
            let mut rebuilt = inode.as_shard(other);
            rebuilt.directory_mut()?.last_cursor = later_cursor(plan);
            plan.add(Effect::Restore(Box::new(rebuilt)));
            return found(Damage::MissingShard, first, format!("its shard {other} has no inode"));
        };
        if fid != first && !theirs.shards().contains(&fid) {
            inode.directory_mut()?.shards = Vec::new();
            inode.attr.shards = 1;
            plan.rewrite(inode);
            return found(
                Damage::WrongShard,
                fid,
                format!("it is not among the shards of its directory {first}"),
            );
        }
        if fid == first && shared_part(&theirs) != shared_part(&inode) {
            if theirs.directory().is_ok() {
                plan.rewrite(inode.as_shard(other));
            }
            return found(Damage::WrongShard, first, format!("its shard {other} disagrees with it"));
        }
    }
    Ok(None)
}

pub(super) fn links(plan: &Planner<'_>, fid: Fid) -> Verdict {
    let Some(inode) = plan.find(fid)?.filter(|inode| fid != Fid::ROOT && inode.whole() == fid) else {
        return Ok(None);
    };
    let nlink = inode.attr.nlink;
    let is_directory = inode.directory().is_ok();
    let recount =
        |count: u32| plan.add(Effect::Count { fid, by: i64::from(count) - i64::from(nlink), lingers: false });
    match plan.links(fid)? {
        None if nlink == 0 && plan.tables.0.get::<()>(&Key::new(ORPHANS).fid(fid))?.is_some() => Ok(None),
        None => {
            shelter(plan, &inode.attr)?;
            recount(if is_directory { nlink.max(1) } else { 1 });
            found(Damage::Unreachable, fid, format!("it has no name, and belongs in lost+found/{fid}"))
        }
        Some((_, at)) if is_directory && is_its_own_ancestor(plan, &inode)? => {
            plan.set_name(&at, &inode.attr, false);
            found(Damage::Unreachable, fid, "it lies inside itself".into())
        }
        Some((count, _)) if !is_directory && count != nlink => {
            recount(count);
            found(Damage::WrongCount, fid, format!("its link count is {nlink}, and it has {count} names"))
        }
        Some(_) => Ok(None),
    }
}

fn is_its_own_ancestor(plan: &Planner<'_>, inode: &Inode) -> Result<bool> {
    let mut ancestor = inode.directory()?.parent;
    let mut seen = BTreeSet::new();
    while ancestor != Fid::ROOT && ancestor != inode.attr.fid && seen.insert(ancestor) {
        let Some(Inode { body: Body::Directory(above), .. }) = plan.find(ancestor)? else { return Ok(false) };
        ancestor = above.parent;
    }
    Ok(ancestor == inode.attr.fid)
}

/// The folder for what has no name, which it makes if need be. One that is not root's would give others' files away.
fn lost_and_found(plan: &Planner<'_>) -> Result<Inode> {
    let mut place = Name { parent: Fid::ROOT, name: LOST_AND_FOUND.into() };
    while let Some(entry) = plan.entry(&place)? {
        match plan.find(entry.child.fid)? {
            Some(folder) if folder.directory().is_ok() && folder.attr.uid == 0 => return Ok(folder),
            _ if place.name.len() < MAX_NAME => place.name.push(b'+'),
            _ => return Err(Error::invalid("lost+found is not a directory of root's; rename it")),
        }
    }
    let attr = Attr::new(plan.fresh(Fid::ROOT.mdt())?, FileKind::Directory, 0o700, 0, 0, plan.now);
    let folder = Inode::new(attr, Body::Directory(Directory::under(Fid::ROOT)));
    plan.add(Effect::Make(Box::new(folder.clone())));
    plan.set_name(&place, &folder.attr, true);
    Ok(folder)
}

fn shelter(plan: &Planner<'_>, attr: &Attr) -> Result<()> {
    let folder = lost_and_found(plan)?;
    let mut name = attr.fid.to_string().into_bytes();
    while plan.entry(&Name { parent: folder.shard_for(&name), name: name.clone() })?.is_some() {
        name.push(b'+');
    }
    plan.set_name(&Name { parent: folder.shard_for(&name), name }, attr, true);
    plan.add(Effect::Moved { fid: attr.fid, parent: folder.attr.fid });
    Ok(())
}
