//! What a leader holds for its tenure: its group, the parts of its state, and the locks that order its requests.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use sheen_cluster::{Numbers, ServerContext};
use sheen_proto::mds::first_serial;
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, MdtIndex, Result, SessionId};
use tokio::sync::{Mutex, Notify};

use super::state::absences::Absences;
use super::state::cuts::Cuts;
use super::state::delegations::Delegations;
use super::state::fences::Fences;
use super::state::keyed_locks::KeyedLocks;
use super::state::leases::Leases;
use super::state::lent_names::LentNames;
use super::state::locks::AdvisoryLocks;
use super::state::placer::Placer;
use super::state::reaper::Reaper;
use super::state::recheck::Recheck;
use super::state::sessions::Sessions;
use super::state::transactions::Transactions;
use super::state::watchers::Watchers;
use crate::metadata::mdt::tables::Tables;
use crate::metadata::mdt::{Command, LogEntry, Transaction, survivor};
use crate::metadata::plan::{Fids, Item};
use crate::raft::Group;

pub(crate) struct Service {
    pub(super) node: ServerContext,
    pub(super) group: Group,
    pub(super) incarnation: u64,
    last_serial: Cell<u64>,
    pub(super) fids: Fids,
    /// Numbers this incarnation's writes to the OSTs.
    pub(super) copies: Arc<Numbers>,

    pub(super) sessions: Sessions,
    pub(super) fences: Fences,
    pub(super) leases: RefCell<Leases>,
    pub(super) cuts: RefCell<Cuts>,
    pub(super) absences: RefCell<Absences>,
    pub(super) watchers: RefCell<Watchers>,
    pub(super) delegations: RefCell<Delegations>,
    pub(super) lent_names: RefCell<LentNames>,
    pub(super) locks: AdvisoryLocks,
    pub(super) transactions: Transactions,
    pub(super) placer: Placer,
    pub(super) reaper: Reaper,
    pub(super) recheck: Recheck,

    pub(super) busy: Busy,
    /// Signalled when the grace period, a fence, a survey or a truncate ends.
    pub(super) progress: Notify,
    pub(super) counters: Counters,
}

/// The locks that requests hold while they wait, outermost first.
#[derive(Default)]
pub(super) struct Busy {
    /// Held by a step of LFSCK.
    pub(super) checking: Mutex<()>,
    pub(super) requests: KeyedLocks<(SessionId, u64)>,
    pub(super) transactions: KeyedLocks<Transaction>,
    pub(super) cuts: KeyedLocks<Fid>,
    pub(super) pages: KeyedLocks<Fid>,
    pub(super) sizes: KeyedLocks<Fid>,
    pub(super) files: KeyedLocks<Fid>,
    pub(super) items: KeyedLocks<Item>,
}

#[derive(Default)]
pub(super) struct Counters {
    pub(super) requests: Cell<u64>,
    pub(super) received_bytes: Cell<u64>,
    pub(super) sent_bytes: Cell<u64>,
    pub(super) recalls: Cell<u64>,
    pub(super) forgets: Cell<u64>,
    pub(super) evictions: Cell<u64>,
    pub(super) transactions: Cell<u64>,
    pub(super) polls: Cell<u64>,
}

impl Service {
    pub(super) fn new(node: ServerContext, group: Group, index: MdtIndex, incarnation: u64) -> Result<Self> {
        let fids = Fids::new(index, &Tables(group.rows()).counters()?.ok_or(Error::NotReady)?);
        let recheck = Recheck::new(survivor::doubts(group.rows())?);
        let copies = Numbers::new(SessionId(node.env.random()));
        Ok(Self {
            node,
            group,
            incarnation,
            last_serial: Cell::new(first_serial(incarnation)),
            fids,
            copies,
            sessions: Sessions::starting(),
            fences: Fences::default(),
            leases: RefCell::default(),
            cuts: RefCell::default(),
            absences: RefCell::default(),
            watchers: RefCell::default(),
            delegations: RefCell::default(),
            lent_names: RefCell::default(),
            locks: AdvisoryLocks::default(),
            transactions: Transactions::default(),
            placer: Placer::default(),
            reaper: Reaper::default(),
            recheck,
            busy: Busy::default(),
            progress: Notify::new(),
            counters: Counters::default(),
        })
    }

    pub(super) fn tables(&self) -> Tables<'_> {
        Tables(self.group.rows())
    }

    /// Commits `command` in the newest epoch that this server has heard of.
    pub(super) async fn propose(&self, command: Command) -> Result<()> {
        self.group.propose(&LogEntry { epoch: self.node.cluster.epoch(), command }).await
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.last_serial.update(|serial| serial + 1);
        self.last_serial.get()
    }

    pub(super) fn count(&self, health: &mut Health) {
        let Counters {
            requests,
            received_bytes,
            sent_bytes,
            recalls,
            forgets,
            evictions,
            transactions,
            polls,
        } = &self.counters;
        let counters = [
            ("requests", requests.get()),
            ("received_bytes", received_bytes.get()),
            ("sent_bytes", sent_bytes.get()),
            ("recalls", recalls.get()),
            ("forgets", forgets.get()),
            ("watches", self.watchers.borrow().count() as u64),
            ("locks", self.locks.count() as u64),
            ("evictions", evictions.get()),
            ("polls", polls.get()),
            ("transactions", transactions.get()),
            ("intents", self.transactions.prepared_count() as u64),
            ("sessions", self.sessions.count() as u64),
            ("open_files", self.leases.borrow().open_files() as u64),
        ];
        health.counters.extend(counters.map(|(name, count)| (name.into(), count)));
    }
}
