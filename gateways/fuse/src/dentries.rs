//! Where the kernel has each directory in its tree, so that a lookup of one that another mount has moved does not fail. No I/O.
//!
//! Linux gives a directory one dentry, and moves that when a lookup finds the directory under another parent. For this it only tries
//! the rename mutex and the old parent's lock (`__d_unalias`). So it fails under any rename, and repeats the call once. It also refuses
//! to move a dentry beneath itself. The mount then answers with a *copy*: a further node for the same directory.
//!
//! A move comes first, since it takes working directories and mounts along. The kernel does not say whether it has succeeded.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fuser::INodeNo;
use sheen_client::Fid;

use crate::inodes::{self, copy};

/// The kernel repeats a call within this time.
const RETRY_TIME: Duration = Duration::from_secs(10);

/// A name as the kernel has it.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) parent: INodeNo,
    pub(crate) name: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Dentries {
    nodes: BTreeMap<(Fid, INodeNo), Node>,
    /// The directories in each directory.
    children: BTreeMap<INodeNo, BTreeMap<Vec<u8>, INodeNo>>,
    /// The threads that have had a node moved, and have not used it since.
    movers: BTreeMap<u32, (INodeNo, Instant)>,
}

#[derive(Default)]
struct Node {
    lookups: u64,
    place: Option<Place>,
    /// Until then, the move to its place may turn out to have failed.
    doubted_until: Option<Instant>,
    /// The kernel has it from a file handle, with no name. Giving it one takes no lock.
    is_disconnected: bool,
    /// When this mount last renamed it.
    renamed: Option<Instant>,
}

/// Who looks a directory up.
#[derive(Clone, Copy)]
pub(crate) struct Asker {
    pub(crate) thread: u32,
    /// Whether its call has had `ESTALE` for another reason.
    pub(crate) is_retrying: bool,
    pub(crate) now: Instant,
}

impl Place {
    pub(crate) fn directory(&self) -> Fid {
        inodes::fid(self.parent)
    }
}

impl Node {
    fn is_under(&self, parent: INodeNo) -> bool {
        self.place.as_ref().is_some_and(|place| place.parent == parent)
    }

    fn is_doubted(&self, now: Instant) -> bool {
        self.doubted_until.is_some_and(|end| now < end)
    }
}

impl Dentries {
    fn nodes_of(&self, fid: Fid) -> impl Iterator<Item = (INodeNo, &Node)> {
        self.nodes.range((fid, INodeNo(0))..=(fid, INodeNo(u64::MAX))).map(|((_, id), node)| (*id, node))
    }

    fn node(&mut self, id: INodeNo) -> Option<&mut Node> {
        self.nodes.get_mut(&(inodes::fid(id), id))
    }

    pub(crate) fn copies(&self, fid: Fid) -> impl Iterator<Item = INodeNo> {
        self.nodes_of(fid).map(|(id, _)| id).filter(move |id| *id != inodes::node(fid))
    }

    /// Whether the kernel has a copy of the directory. It does not apply a change through one node to another, so nothing is then lent.
    pub(crate) fn has_copy(&self, fid: Fid) -> bool {
        self.copies(fid).next().is_some()
    }

    /// The directory at `place`.
    pub(crate) fn at(&self, place: &Place) -> Option<INodeNo> {
        self.children.get(&place.parent)?.get(&place.name).copied()
    }

    /// The node of `fid` that may or may not have moved to `parent`, and its place there.
    pub(crate) fn doubt(&self, fid: Fid, parent: INodeNo, now: Instant) -> Option<(INodeNo, Place)> {
        let (id, node) =
            self.nodes_of(fid).find(|(_, node)| node.is_under(parent) && node.is_doubted(now))?;
        Some((id, node.place.clone()?))
    }

    pub(crate) fn is_doubted(&self, id: INodeNo, now: Instant) -> bool {
        self.nodes.get(&(inodes::fid(id), id)).is_some_and(|node| node.is_doubted(now))
    }

    /// Whether a thread has had the node moved, and has made no use of it.
    pub(crate) fn is_unused(&self, id: INodeNo) -> bool {
        self.movers.values().any(|(moved, _)| *moved == id)
    }

    /// Ends a doubt. After a failure, the next lookup gets a copy.
    pub(crate) fn settle(&mut self, id: INodeNo, has_moved: bool, asker: Asker) {
        self.node(id).into_iter().for_each(|node| node.doubted_until = None);
        if has_moved {
            self.movers.retain(|_, (moved, _)| *moved != id);
        } else {
            self.set_place(id, None);
            self.movers.insert(asker.thread, (id, asker.now + RETRY_TIME));
        }
    }

    /// A thread has made a request about a node.
    pub(crate) fn note_use(&mut self, thread: u32, id: INodeNo) {
        self.movers.extract_if(thread..=thread, |_, (moved, _)| *moved == id).count();
    }

    /// A thread's call has found all its names.
    pub(crate) fn end_call(&mut self, thread: u32) {
        self.movers.remove(&thread);
    }

    /// The node with which to answer that the directory `fid` is at `place`.
    pub(crate) fn look_up(&mut self, fid: Fid, place: Place, asker: Asker) -> INodeNo {
        // Such a lookup was checking a dentry, and may have found its old name.
        let is_overtaken = |node: &Node| node.renamed.is_some_and(|renamed| asker.now < renamed);
        let overtaken = self.nodes_of(fid).find(|(_, node)| is_overtaken(node)).map(|(id, _)| id);
        if let Some(id) = overtaken {
            return self.hold(id);
        }
        let fits = |node: &Node| node.is_under(place.parent) || node.is_disconnected;
        let here = self.nodes_of(fid).find(|(_, node)| fits(node)).map(|(id, _)| id);
        let elsewhere = self.nodes_of(fid).next().map(|(id, _)| id);
        let id = match (here, elsewhere) {
            (Some(id), _) => id,
            (None, Some(id)) if self.may_move(id, place.parent, asker) => {
                let end = asker.now + RETRY_TIME;
                self.node(id).into_iter().for_each(|node| node.doubted_until = Some(end));
                self.movers.insert(asker.thread, (id, end));
                id
            }
            _ => self.unused_node(fid),
        };
        self.hold(id);
        self.set_place(id, Some(place));
        id
    }

    fn may_move(&mut self, id: INodeNo, parent: INodeNo, asker: Asker) -> bool {
        self.movers.retain(|_, (_, end)| asker.now < *end);
        let above = |id: &INodeNo| Some(self.nodes.get(&(inodes::fid(*id), *id))?.place.as_ref()?.parent);
        let is_ancestor =
            std::iter::successors(Some(parent), above).take(self.nodes.len()).any(|at| at == id);
        !(is_ancestor || asker.is_retrying || self.movers.contains_key(&asker.thread))
    }

    fn unused_node(&self, fid: Fid) -> INodeNo {
        let mut ids = std::iter::once(inodes::node(fid)).chain((1..).map(|serial| copy(fid, serial)));
        ids.find(|id| !self.nodes.contains_key(&(fid, *id))).expect("an endless list")
    }

    /// The node with which to answer that `fid` is the parent of `child`.
    pub(crate) fn look_up_parent(&mut self, fid: Fid, child: INodeNo) -> INodeNo {
        let known = self.node(child).and_then(|child| child.place.as_ref()).map(|place| place.parent);
        let any = self.nodes_of(fid).next().map_or(inodes::node(fid), |(id, _)| id);
        self.hold(known.filter(|parent| inodes::fid(*parent) == fid).unwrap_or(any))
    }

    /// The kernel gets a reference to a node, without a name.
    pub(crate) fn hold(&mut self, id: INodeNo) -> INodeNo {
        let new = || Node { is_disconnected: true, ..Node::default() };
        self.nodes.entry((inodes::fid(id), id)).or_insert_with(new).lookups += 1;
        id
    }

    pub(crate) fn forget(&mut self, id: INodeNo, lookups: u64) {
        let Some(node) = self.node(id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.set_place(id, None);
            self.nodes.remove(&(inodes::fid(id), id));
        }
    }

    /// No directory is at `place` any more. One that was keeps its parent, as its dentry does.
    pub(crate) fn vacate(&mut self, Place { parent, name }: &Place) {
        let is_emptied = |_: &INodeNo, children: &mut BTreeMap<_, _>| {
            children.remove(name);
            children.is_empty()
        };
        self.children.extract_if(parent..=parent, is_emptied).count();
    }

    /// The kernel is about to move a dentry for a rename.
    pub(crate) fn rename(&mut self, id: INodeNo, to: Place, now: Instant) {
        let Some(node) = self.node(id) else { return };
        node.doubted_until = None;
        node.renamed = Some(now);
        self.movers.retain(|_, (moved, _)| *moved != id);
        self.set_place(id, Some(to));
    }

    fn set_place(&mut self, id: INodeNo, place: Option<Place>) {
        let Some(node) = self.node(id) else { return };
        node.is_disconnected = false;
        let old = std::mem::replace(&mut node.place, place.clone());
        if let Some(old) = old.filter(|old| self.at(old) == Some(id)) {
            self.vacate(&old);
        }
        if let Some(Place { parent, name }) = place {
            self.children.entry(parent).or_default().insert(name, id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fid(oid: u32) -> Fid {
        Fid::from_inode_number(1 << 32 | u64::from(oid))
    }

    fn place(parent: u32) -> Place {
        Place { parent: inodes::node(fid(parent)), name: b"e".to_vec() }
    }

    fn asker() -> Asker {
        Asker { thread: 7, is_retrying: false, now: Instant::now() }
    }

    #[test]
    fn a_failed_move_gives_copies_for_the_rest_of_the_call_and_they_stay_until_forgotten() {
        let mut dentries = Dentries::default();
        let [one, other] = [1, 2].map(|oid| dentries.look_up(fid(oid), place(10 + oid), asker()));
        assert_eq!(dentries.look_up(fid(1), place(20), asker()), one);
        assert!(dentries.doubt(fid(1), place(20).parent, Instant::now()).is_some());
        dentries.settle(one, false, asker());
        let copy = dentries.look_up(fid(1), place(20), asker());
        assert!(copy != one && inodes::fid(copy) == fid(1) && dentries.has_copy(fid(1)));
        assert_ne!(dentries.look_up(fid(2), place(21), asker()), other);
        assert_eq!(dentries.look_up(fid(1), place(20), asker()), copy);
        dentries.forget(copy, 2);
        assert!(!dentries.has_copy(fid(1)));
    }

    #[test]
    fn the_directories_above_a_file_handle_get_their_names_without_copies() {
        let mut dentries = Dentries::default();
        let mut child = dentries.hold(inodes::node(fid(1)));
        for oid in 1..4 {
            let parent = dentries.look_up_parent(fid(oid + 1), child);
            assert_eq!(dentries.look_up(fid(oid), place(oid + 1), asker()), child);
            child = parent;
        }
    }

    #[test]
    fn own_renames_and_moves_that_were_used_make_no_copy_but_a_loop_does() {
        let mut dentries = Dentries::default();
        let id = dentries.look_up(fid(1), place(10), asker());
        let early = asker();
        dentries.rename(id, place(11), early.now + Duration::from_nanos(1));
        assert!(dentries.look_up(fid(1), place(10), early) == id && dentries.at(&place(11)) == Some(id));
        assert!(
            dentries.look_up(fid(1), place(11), asker()) == id && !dentries.is_doubted(id, Instant::now())
        );
        for parent in [12, 13] {
            assert_eq!(dentries.look_up(fid(1), place(parent), asker()), id);
            dentries.note_use(7, id);
        }
        dentries.look_up(fid(2), place(1), asker());
        assert_ne!(dentries.look_up(fid(1), place(2), asker()), id);
    }
}
