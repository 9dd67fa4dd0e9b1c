//! Making a change in the cache, and adding its record to the log. No I/O.
//!
//! The cache must end up as the MDT will. A change that would fail is left to the MDS, which says why.

use bytes::Bytes;
use sheen_proto::inode::{Attr, Child, Credentials, FileKind, MAX_LINKS, SetAttr, check_name};
use sheen_proto::mds::log::{Record, Rights, Settlement, Times};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE, Name, Node};
use sheen_proto::oss::ObjectStat;
use sheen_proto::rules::{self, Birth};
use sheen_proto::small::Contents;
use sheen_proto::view::View;
use sheen_proto::{Fid, Result, Timestamp};
use tokio::sync::oneshot;

use super::delegation::Delegated;
use super::queue::Answer;
use crate::cache::Cache;

/// A user with more groups, and a directory with longer ACLs, would make records large.
const MAX_GROUPS: usize = 1024;
const MAX_ACL_ENTRIES: usize = 256;

/// Why a change of names has not been logged.
#[derive(PartialEq, Eq)]
pub(crate) enum Unlogged {
    /// It could be, with what the MDS gives on request.
    LacksDelegation,
    NeedsMds,
}

fn unless(is_loggable: bool) -> Result<(), Unlogged> {
    if is_loggable { Ok(()) } else { Err(Unlogged::NeedsMds) }
}

/// The directory of `at`, if `who` may change that name by the log, and what the name stands for.
fn entry(cache: &Cache, who: &Credentials, at: &Name) -> Result<(View, Rights, Option<Child>), Unlogged> {
    unless(check_name(&at.name).is_ok() && who.groups.len() <= MAX_GROUPS)?;
    let directory = cache.view(at.parent).ok_or(Unlogged::LacksDelegation)?;
    unless(directory.attr.shards == 1 && directory.acls.entries() <= MAX_ACL_ENTRIES)?;
    unless(directory.check(who, MAY_WRITE | MAY_EXECUTE).is_ok())?;
    let known = cache.delegation.rights(at.parent).zip(cache.name(at));
    let (rights, child) = known.ok_or(Unlogged::LacksDelegation)?;
    Ok((directory.clone(), rights, child))
}

fn set_entry(
    cache: &mut Cache,
    mut directory: View,
    at: &Name,
    old: Option<Child>,
    new: Option<Child>,
    now: Timestamp,
) {
    rules::note_entry(&mut directory.attr, old, new, now);
    cache.put_view(directory);
    cache.put_name(at, new);
}

/// `open` gets the FID, and how large a regular file may be in its inode. That is then open for writing.
pub(crate) fn make<T>(
    cache: &mut Cache,
    birth: Birth<'_>,
    at: &Name,
    node: &Node,
    open: impl FnOnce(Fid, u32) -> Option<T>,
) -> Result<(Attr, T), Unlogged> {
    let kind = match node {
        Node::File(_) => FileKind::File,
        Node::Directory if at.parent != Fid::ROOT => FileKind::Directory,
        Node::Symlink(target) if rules::check_target(target).is_ok() => FileKind::Symlink,
        _ => return Err(Unlogged::NeedsMds),
    };
    cache.make_room();
    let (directory, rights, old) = entry(cache, birth.who, at)?;
    unless(old.is_none())?;
    unless(kind != FileKind::File || rights.small_up_to > 0)?;
    unless(kind != FileKind::Directory || rights.directories)?;
    let fid = cache.delegation.take_fid().ok_or(Unlogged::LacksDelegation)?;
    let opened = open(fid, rights.small_up_to).ok_or(Unlogged::NeedsMds)?;

    let Birth { who, mode, umask, now } = birth;
    let child = Child { fid, kind };
    let (mut attr, acls) = birth.inode(&directory.attr, &directory.acls, child);
    if let Node::Symlink(target) = node {
        attr.size = target.len() as u64;
    }
    set_entry(cache, directory, at, None, Some(child), now);
    cache.put_view(View {
        attr: attr.clone(),
        acls,
        has_xattrs: false,
        has_capabilities: false,
        small: kind == FileKind::File,
        parent: (kind == FileKind::Directory).then_some(at.parent),
        unsettled: (kind == FileKind::File).then(Timestamp::default),
    });
    let delegated = match kind {
        FileKind::File => Delegated::NewFile,
        FileKind::Directory => {
            cache.put_empty(fid);
            Delegated::Directory(rights)
        }
        _ => Delegated::Victim,
    };
    cache.delegation.set(fid, delegated);
    let small_up_to = rights.small_up_to;
    let record = Record::Make {
        who: who.clone(),
        now,
        at: at.clone(),
        fid,
        mode,
        umask,
        node: node.clone(),
        small_up_to,
    };
    cache.log.push(record, None);
    Ok((attr, opened))
}

/// Removes `at`, which must be a directory's name exactly if `kind` says so.
pub(crate) fn remove(
    cache: &mut Cache,
    who: &Credentials,
    at: &Name,
    kind: FileKind,
    is_open: impl Fn(Fid) -> bool,
    now: Timestamp,
) -> Result<Attr, Unlogged> {
    let (directory, _, child) = entry(cache, who, at)?;
    let child = child.ok_or(Unlogged::NeedsMds)?;
    let fid = child.fid;
    let is_directory = child.kind == FileKind::Directory;
    unless(
        is_directory == (kind == FileKind::Directory) && fid.mdt() == at.parent.mdt() && !fid.is_read_only(),
    )?;
    let delegated = cache.delegation.of(fid);
    // The record has the times that the MDT will have, which a refused store would upset.
    let is_logged_open = match delegated {
        Some(Delegated::NewFile) => true,
        Some(Delegated::SyncedFile) => !cache.log.concerns(fid),
        _ => false,
    };
    unless(is_logged_open || !is_open(fid))?;
    let mut victim = delegated.and(cache.view(fid)).ok_or(Unlogged::LacksDelegation)?.clone();
    unless((is_logged_open || victim.unsettled.is_none()) && victim.attr.shards == 1)?;
    unless(!is_directory || cache.is_empty(fid))?;
    unless(rules::check_remove(who, &directory.attr, &directory.acls, &victim.attr).is_ok())?;

    let times = Times::of(&victim.attr);
    set_entry(cache, directory, at, Some(child), None, now);
    victim.attr.nlink = if is_directory { 0 } else { victim.attr.nlink.saturating_sub(1) };
    victim.attr.ctime = now;
    let attr = victim.attr.clone();
    if attr.nlink > 0 {
        cache.put_view(victim);
    } else {
        cache.forget(fid);
        // Its close is logged too.
        delegated.filter(|_| is_logged_open).into_iter().for_each(|open| cache.delegation.set(fid, open));
    }
    cache.delegation.note_removal();
    cache.delegation.cancel_recall(fid);
    cache.log.push(Record::Remove { who: who.clone(), now, at: at.clone(), victim: child, times }, None);
    Ok(attr)
}

/// Gives a delegated inode the further name `at`.
pub(crate) fn link(
    cache: &mut Cache,
    who: &Credentials,
    fid: Fid,
    at: &Name,
    now: Timestamp,
) -> Result<(Attr, oneshot::Receiver<Answer>), Unlogged> {
    let mut view = cache.delegation.of(fid).and(cache.view(fid)).ok_or(Unlogged::NeedsMds)?.clone();
    let kind = view.attr.kind;
    unless(kind != FileKind::Directory && (1..MAX_LINKS).contains(&view.attr.nlink))?;
    let (directory, _, old) = entry(cache, who, at)?;
    unless(old.is_none())?;

    set_entry(cache, directory, at, None, Some(Child { fid, kind }), now);
    view.attr.nlink += 1;
    view.attr.ctime = now;
    let attr = view.attr.clone();
    cache.put_view(view);
    Ok((attr, cache.log.push_awaited(Record::Link { who: who.clone(), now, at: at.clone(), fid })))
}

/// Moves the name of a delegated inode, other than a directory, to one that is free.
pub(crate) fn rename(
    cache: &mut Cache,
    who: &Credentials,
    from: &Name,
    to: &Name,
    now: Timestamp,
) -> Result<(Attr, oneshot::Receiver<Answer>), Unlogged> {
    // Asking would only add a request to the one that does it.
    let (source, _, child) = entry(cache, who, from).or(Err(Unlogged::NeedsMds))?;
    let (_, _, old) = entry(cache, who, to).or(Err(Unlogged::NeedsMds))?;
    let child = child.filter(|child| child.kind != FileKind::Directory && old.is_none());
    let child = child.ok_or(Unlogged::NeedsMds)?;
    let fid = child.fid;
    let mut view = cache.delegation.of(fid).and(cache.view(fid)).ok_or(Unlogged::NeedsMds)?.clone();
    unless(rules::check_remove(who, &source.attr, &source.acls, &view.attr).is_ok())?;

    set_entry(cache, source, from, Some(child), None, now);
    let target = cache.view(to.parent).expect("it has been looked at").clone();
    set_entry(cache, target, to, None, Some(child), now);
    view.attr.ctime = now;
    let attr = view.attr.clone();
    cache.put_view(view);
    let record = Record::Rename { who: who.clone(), now, from: from.clone(), to: to.clone(), fid };
    Ok((attr, cache.log.push_awaited(record)))
}

/// Sets the attributes of a new file, to which this much has been `written`.
pub(crate) fn set_attr(
    cache: &mut Cache,
    who: &Credentials,
    fid: Fid,
    set: &SetAttr,
    written: ObjectStat,
    now: Timestamp,
) -> Option<Attr> {
    let is_loggable = cache.delegation.of(fid) == Some(Delegated::NewFile)
        && set.size.is_none()
        && set.relaxed.is_none()
        && who.groups.len() <= MAX_GROUPS;
    let mut view = cache.view(fid).filter(|view| is_loggable && who.owns(&view.attr))?.clone();
    let before = view.attr.clone();
    let may_write = view.check(who, MAY_WRITE);
    absorb(&mut view, written)?;
    rules::set_attr(&mut view.attr, &mut view.acls, who, set, &may_write, now).ok()?;
    let attr = view.attr.clone();
    if view.small {
        // The data has not been stored.
        view.attr.size = before.size;
        view.attr.allocated = before.allocated;
    }
    cache.put_view(view);
    let times = Times::of(&before);
    cache.log.push(Record::SetAttr { who: who.clone(), now, fid, times, set: set.clone(), written }, None);
    Some(attr)
}

fn absorb(view: &mut View, written: ObjectStat) -> Option<()> {
    let counted = view.unsettled.as_mut()?;
    view.attr.absorb(written, *counted);
    *counted = written.stamp.max(*counted);
    Some(())
}

/// Stores a new file's data. The MDT may turn out to have no room for it.
pub(crate) fn store(
    cache: &mut Cache,
    fid: Fid,
    contents: &Contents,
    stamp: Timestamp,
) -> Option<oneshot::Receiver<Answer>> {
    let mut view = cache.view(fid).filter(|view| view.small && cache.delegation.is_logged_open(fid))?.clone();
    absorb(&mut view, ObjectStat { size: contents.data().len() as u64, allocated: u64::MAX, stamp })?;
    cache.put_view(view);
    cache.delegation.note_sync(fid);
    Some(cache.log.push_awaited(Record::Store { fid, contents: contents.clone(), stamp }))
}

/// Gives objects to a new file that has stored nothing.
pub(crate) fn spill(cache: &mut Cache, fid: Fid) -> Option<oneshot::Receiver<Answer>> {
    let is_empty = |view: &&View| view.small && view.attr.size == 0;
    let view = cache.view(fid).filter(is_empty).filter(|_| cache.delegation.is_logged_open(fid))?.clone();
    cache.put_view(View { small: false, ..view });
    let answer = cache.log.push_awaited(Record::Spill(fid));
    cache.log.wait_for(cache.log.end());
    Some(answer)
}

/// Closes a new file, which has stored all of its `data`, or has a `settlement`. Returns whether it has.
pub(crate) fn close(
    cache: &mut Cache,
    fid: Fid,
    data: Option<Bytes>,
    settlement: Option<Settlement>,
) -> bool {
    if !cache.delegation.is_logged_open(fid) {
        return false;
    }
    match cache.view(fid).cloned() {
        Some(view) if view.small == settlement.is_some() => return false,
        Some(mut view) => {
            settlement.and_then(|settlement| absorb(&mut view, settlement.written));
            cache.put_view(View { unsettled: None, ..view });
            data.into_iter().for_each(|data| cache.put_data(fid, data));
            cache.delegation.set(fid, Delegated::Victim);
        }
        None => cache.delegation.give_up(fid),
    }
    cache.log.push(Record::Close(fid, settlement), None);
    true
}
