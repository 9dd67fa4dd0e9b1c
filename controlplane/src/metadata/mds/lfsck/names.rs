//! Checks of names: entries, listings and linkEAs against each other.

use sheen_proto::Fid;
use sheen_proto::inode::FileKind;
use sheen_proto::lfsck::Damage;
use sheen_proto::mds::Name;

use super::findings::{Verdict, found, stand_in};
use crate::metadata::mdt::effects::Effect;
use crate::metadata::plan::{Item, Planner};

fn shown(at: &Name) -> String {
    format!("{}/{}", at.parent, at.name.escape_ascii())
}

pub(super) fn entry(plan: &Planner<'_>, at: &Name) -> Verdict {
    let Some(entry) = plan.entry(at)? else { return Ok(None) };
    let fid = entry.child.fid;
    let name = shown(at);
    let Some(shard) = plan.find(at.parent)? else {
        stand_in(plan, at.parent, FileKind::Directory)
            .into_iter()
            .for_each(|inode| plan.add(Effect::Restore(Box::new(inode))));
        return found(Damage::MissingDirectory, at.parent, "it has entries and no inode".into());
    };
    if shard.directory().is_err() || shard.shard_for(&at.name) != at.parent {
        let right = Name { parent: shard.shard_for(&at.name), name: at.name.clone() };
        plan.add(Effect::Erase(at.clone()));
        plan.add(Effect::Link { fid, at: at.clone(), present: false });
        // If the name is taken there, the inode goes to `lost+found` in a later pass.
        if plan.entry(&right)?.is_none() {
            plan.add(Effect::Enter(right.clone(), entry.child));
            plan.add(Effect::Link { fid, at: right, present: true });
        }
        return found(Damage::MisplacedEntry, fid, format!("its name {name} is in the wrong shard"));
    }
    if plan.tables.listed(at.parent, entry.cursor)? != Some((at.name.clone(), entry.child)) {
        plan.add(Effect::Enter(at.clone(), entry.child));
        return found(Damage::WrongListing, fid, format!("its name {name} is missing from the listing"));
    }
    let Some(inode) = plan.find(fid)? else {
        let issued = plan.holds(Item::Issued(fid))?;
        let rebuilt = stand_in(plan, fid, entry.child.kind).filter(|_| issued);
        plan.add(rebuilt.map_or(Effect::Erase(at.clone()), |inode| Effect::Restore(Box::new(inode))));
        return found(Damage::DanglingEntry, fid, format!("its name {name} has no inode"));
    };
    if inode.attr.child() != entry.child || inode.whole() != fid {
        plan.add(if inode.whole() == fid {
            Effect::Enter(at.clone(), inode.attr.child())
        } else {
            Effect::Erase(at.clone())
        });
        return found(
            Damage::DanglingEntry,
            fid,
            format!("its name {name} is that of another kind of inode"),
        );
    }
    if !plan.holds(Item::Link(fid, at.clone()))? {
        plan.add(Effect::Link { fid, at: at.clone(), present: true });
        return found(Damage::MissingLink, fid, format!("its linkEA lacks the name {name}"));
    }
    Ok(None)
}

pub(super) fn listed(plan: &Planner<'_>, parent: Fid, cursor: u64) -> Verdict {
    let Some((name, child)) = plan.tables.listed(parent, cursor)? else { return Ok(None) };
    let at = Name { parent, name };
    if plan.entry(&at)?.is_some_and(|entry| entry.cursor == cursor) {
        return Ok(None);
    }
    plan.add(Effect::Unlist(parent, cursor));
    found(Damage::WrongListing, child.fid, format!("{} is listed and has no entry", shown(&at)))
}

pub(super) fn link(plan: &Planner<'_>, fid: Fid, at: &Name) -> Verdict {
    if !plan.holds(Item::Link(fid, at.clone()))? {
        return Ok(None);
    }
    let inode = plan.find(fid)?;
    let entry = plan.entry(at)?;
    let name = shown(at);
    let named = entry.is_some_and(|entry| entry.child.fid == fid);
    let stale = || {
        plan.add(Effect::Link { fid, at: at.clone(), present: false });
        found(Damage::StaleLink, fid, format!("its linkEA has the name {name}, and it does not"))
    };
    let Some(inode) = inode else { return stale() };
    let directory = inode.directory().ok();
    if named && directory.is_none() {
        return Ok(None);
    }
    let home = plan
        .find(at.parent)?
        .filter(|shard| shard.directory().is_ok() && shard.shard_for(&at.name) == at.parent);
    let (Some(home), Some((count, first))) = (home, plan.links(fid)?) else {
        return if named { Ok(None) } else { stale() };
    };
    match directory {
        // The link count says whether the entry or the linkEA is right.
        _ if !named && (entry.is_some() || count > directory.map_or(inode.attr.nlink, |_| 1)) => stale(),
        _ if !named => {
            plan.add(Effect::Enter(at.clone(), inode.attr.child()));
            found(Damage::MissingEntry, fid, format!("its name {name} has no entry"))
        }
        Some(directory) if count > 1 && (directory.parent != home.whole() || first != *at) => {
            plan.set_name(at, &inode.attr, false);
            found(Damage::WrongCount, fid, format!("it is a directory, and has the further name {name}"))
        }
        Some(directory) if directory.parent != home.whole() => {
            plan.add(Effect::Moved { fid, parent: home.whole() });
            found(
                Damage::WrongParent,
                fid,
                format!("its name is {name}, and its parent {}", directory.parent),
            )
        }
        _ => Ok(None),
    }
}
