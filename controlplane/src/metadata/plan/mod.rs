//! Deciding on a change, whichever MDTs it concerns. No I/O but reading this MDT's rows.
//!
//! A decision is a function that reads [`Item`]s and adds [`Effect`]s. When it needs an item of another MDT it is
//! abandoned, and run again once that has been fetched. Its result holds if all that it read is still the same under locks.

mod attributes;
mod fids;
mod items;
mod make;
mod namespace;
mod xattrs;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

pub(crate) use fids::Fids;
pub(crate) use items::{Item, Locks, Mode, Value};
pub(crate) use make::{Home, Placement};
use sheen_proto::inode::{Attr, Credentials, FileKind};
use sheen_proto::mds::{Change, Name, Outcomes};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Fid, MdtIndex, Result, SessionId, Timestamp};
use sheen_volume::MAX_RECORD;

use self::make::Blueprint;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::Inode;
use crate::metadata::mdt::rows::Entry;
use crate::metadata::mdt::tables::Tables;

/// More than an [`Attr`] or an error takes in an answer.
const ANSWER_BYTES: usize = 160;

pub(crate) type Reads = BTreeMap<Item, Value>;

/// One run of a decision.
pub(crate) struct Planner<'a> {
    pub(crate) tables: Tables<'a>,
    pub(crate) fids: &'a Fids,
    pub(crate) now: Timestamp,
    fetched: &'a Reads,
    reads: RefCell<Reads>,
    effects: RefCell<Vec<Effect>>,
    missing: RefCell<Option<Item>>,
}

/// What a decision has come to. A refusal has no effects.
pub(crate) struct Plan<T> {
    pub(crate) outcome: Result<T>,
    pub(crate) reads: Reads,
    pub(crate) effects: Vec<Effect>,
    here: MdtIndex,
}

/// What the MDS has found out before a change is decided on.
#[derive(Default)]
pub(crate) struct Prepared {
    pub(crate) has_room: bool,
    /// Whether the MDT has room for more data of small files.
    pub(crate) takes_data: bool,
    /// Where a new file's data goes.
    pub(crate) home: Option<Home>,
    /// The FID that the session has given a new inode.
    pub(crate) fid: Option<Fid>,
    /// The MDTs of a new directory's shards.
    pub(crate) mdts: Vec<MdtIndex>,
    /// The session, if it acts through a file that it has, or is about to have, open for writing.
    pub(crate) writer: Option<SessionId>,
    pub(crate) written: Option<ObjectStat>,
}

/// A client's request being decided on.
pub(crate) struct Call<'a> {
    pub(crate) plan: &'a Planner<'a>,
    pub(crate) who: &'a Credentials,
    pub(crate) prepared: &'a Prepared,
}

impl<'a> Planner<'a> {
    /// Runs `decide`, and fails with the item that it lacks.
    pub(crate) fn run<T>(
        tables: Tables<'a>,
        fids: &'a Fids,
        now: Timestamp,
        fetched: &'a Reads,
        decide: impl FnOnce(&Planner<'_>) -> Result<T>,
    ) -> Result<Plan<T>, Item> {
        let planner = Self {
            tables,
            fids,
            now,
            fetched,
            reads: Default::default(),
            effects: Default::default(),
            missing: Default::default(),
        };
        let outcome = decide(&planner);
        let effects = if outcome.is_ok() { planner.effects.take() } else { Vec::new() };
        planner
            .missing
            .take()
            .map_or(Ok(Plan { outcome, reads: planner.reads.take(), effects, here: fids.mdt }), Err)
    }

    fn read(&self, item: Item) -> Result<Value> {
        if let Some(value) = self.reads.borrow().get(&item) {
            return Ok(value.clone());
        }
        let value = match self.fetched.get(&item) {
            _ if item.mdt() == self.fids.mdt => item.read(self.tables, self.fids)?,
            Some(value) => value.clone(),
            None => {
                self.missing.borrow_mut().get_or_insert(item);
                return Err(Error::NotReady);
            }
        };
        self.reads.borrow_mut().insert(item, value.clone());
        Ok(value)
    }

    pub(crate) fn find(&self, fid: Fid) -> Result<Option<Inode>> {
        Ok(if let Value::Inode(inode) = self.read(Item::Inode(fid))? { Some(*inode) } else { None })
    }

    pub(crate) fn inode(&self, fid: Fid) -> Result<Inode> {
        self.find(fid)?.ok_or(Error::Stale)
    }

    pub(crate) fn entry(&self, at: &Name) -> Result<Option<Entry>> {
        Ok(if let Value::Entry(entry) = self.read(Item::Name(at.clone()))? { Some(entry) } else { None })
    }

    /// Reads an item that is true or not.
    pub(crate) fn holds(&self, item: Item) -> Result<bool> {
        Ok(matches!(self.read(item)?, Value::True))
    }

    /// How many names the linkEA has, and the first.
    pub(crate) fn links(&self, fid: Fid) -> Result<Option<(u32, Name)>> {
        Ok(if let Value::Links(count, first) = self.read(Item::Links(fid))? {
            Some((count, first))
        } else {
            None
        })
    }

    /// A FID for a new inode. Another MDT gives one to each decision.
    pub(crate) fn fresh(&self, mdt: MdtIndex) -> Result<Fid> {
        if mdt == self.fids.mdt {
            return Ok(self.fids.file());
        }
        match self.read(Item::Fresh(mdt))? {
            Value::Fresh { fid, .. } => Ok(fid),
            _ => Err(Error::invalid(format!("there is no MDT {}", mdt.0))),
        }
    }

    pub(crate) fn add(&self, effect: Effect) {
        self.effects.borrow_mut().push(effect);
    }

    pub(crate) fn rewrite(&self, inode: Inode) {
        self.add(Effect::Rewrite { inode: Box::new(inode), sets_mtime: false });
    }

    /// Adds or drops a name, in its directory and in the linkEA.
    pub(crate) fn set_name(&self, at: &Name, attr: &Attr, present: bool) {
        self.add(if present { Effect::Enter(at.clone(), attr.child()) } else { Effect::Erase(at.clone()) });
        self.add(Effect::Link { fid: attr.fid, at: at.clone(), present });
    }
}

impl<T> Plan<T> {
    /// What it must lock on each MDT.
    pub(crate) fn locks(&self) -> BTreeMap<MdtIndex, Locks> {
        let mut all = BTreeMap::<_, Locks>::new();
        let locks =
            self.reads.keys().filter_map(Item::lock).chain(self.effects.iter().flat_map(items::locks_of));
        for (item, mode) in locks {
            let held = all.entry(item.mdt()).or_default().entry(item).or_insert(mode);
            *held = mode.max(*held);
        }
        all
    }

    /// What it must lock if it concerns only the MDT that made it. Nobody else can then know of its new inodes.
    pub(crate) fn local_locks(&self) -> Option<Locks> {
        let mut all = self.locks();
        let mut own = all.remove(&self.here).unwrap_or_default();
        for effect in self.effects.iter().filter(|effect| matches!(effect, Effect::Make(_))) {
            own.remove(&Item::Inode(effect.fid()));
        }
        all.is_empty().then_some(own)
    }
}

impl Call<'_> {
    /// `None` if the change has to be asked for in another way.
    pub(crate) fn change(&self, change: &Change) -> Result<Option<Attr>> {
        match change {
            Change::Make { at, mode, umask, node, contents, atime_nanos, like } => {
                let mode = *mode;
                let umask = *umask;
                let atime_nanos = *atime_nanos;
                let like = like.as_deref();
                return self.make(at, Blueprint { mode, umask, node, contents, atime_nanos, like });
            }
            Change::MakeUnnamed { parent, mode, umask, .. } => self.make_unnamed(*parent, *mode, *umask),
            Change::Link { fid, at, unnamed } => self.link(*fid, at, *unnamed),
            Change::Unlink(at) => self.remove(at, FileKind::File),
            Change::RemoveDir(at) => self.remove(at, FileKind::Directory),
            Change::Rename { from, to, mode, whiteout } => self.rename(from, to, *mode, *whiteout),
            Change::SetAttr { fid, set, .. } => self.set_attr(*fid, set),
            Change::SetDefault { fid, stripe } => {
                self.set_default(*fid, |directory| directory.default = stripe.clone())
            }
            Change::SetShardDefault { fid, spec } => {
                self.set_default(*fid, |directory| directory.shard_default = *spec)
            }
            Change::SetXattr { fid, name, value, mode } => {
                self.set_xattr(*fid, name, value.as_deref(), *mode)
            }
        }
        .map(Some)
    }

    /// Decides on each change by itself. It leaves out those that need another MDT, that repeat a name, or that the
    /// command has no room for.
    pub(crate) fn batch(&self, changes: &[Change]) -> Result<Outcomes> {
        let plan = self.plan;
        let mut names = BTreeSet::new();
        let mut outcomes = Vec::new();
        let mut room = (MAX_RECORD - 1024).saturating_sub(changes.len() * ANSWER_BYTES);
        for change in changes {
            let before = plan.effects.borrow().len();
            let outcome = if change.names().into_iter().all(|at| names.insert(at)) {
                self.change(change)
            } else {
                Ok(None)
            };
            let weight: usize = plan.effects.borrow()[before..].iter().map(Effect::weight).sum();
            let outcome = match outcome {
                Err(fault @ Error::Io(_)) => return Err(fault),
                _ if plan.missing.take().is_some() || weight > room => None,
                outcome => outcome.transpose(),
            };
            match outcome {
                Some(Ok(_)) => room -= weight,
                _ => plan.effects.borrow_mut().truncate(before),
            }
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }
}
