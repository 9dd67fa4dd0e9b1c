//! Carrying out a decision: locking what it has read, on whichever MDTs, and committing its effects.
//!
//! A decision that concerns only this MDT is one command. Any other is a two-phase commit that this MDT coordinates:
//! the participants store intents, in the order of their indexes, so that no locks wait in a circle. The command that
//! applies this MDT's own effects is the decision to commit. Without that, the transaction is aborted.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::loan::Author;
use sheen_proto::mds::Outcomes;
use sheen_proto::{Epoch, Error, Fid, MdtIndex, RequestId, Result, SessionId, Target};
use sheen_volume::Key;
use tokio::time::{Instant, sleep, timeout};

use super::peers::{Prepare, Read, Resolve, Seen, Sure};
use crate::metadata::mds::grants::Changing;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::KeyGuard;
use crate::metadata::mds::state::transactions::removals;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::tables::DECISIONS;
use crate::metadata::mdt::{Command, Decision, TransactionIntent};
use crate::metadata::plan::{Item, Locks, Plan, Planner, Reads, Value};

/// A participant that takes longer to prepare is given up, so that it holds up nothing on the other MDTs. One that turns
/// out to be there, and slow, gets twice as long the next time.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

/// While a transaction holds locks on one MDT, it waits no longer for those on the next.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// Why a transaction has to start again.
enum Setback {
    /// Something has changed since it was read, or is locked.
    Refused(MdtIndex),
    Silent(MdtIndex),
}

/// How a decision is to be carried out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms<'a> {
    /// A session, and the inodes that it has set aside.
    pub(crate) aware: Option<(SessionId, &'a [Fid])>,
    /// Whose change it is.
    pub(crate) author: Author,
    /// It changes nothing that a watcher relies on.
    pub(crate) silent: bool,
    /// It needs room on each MDT that it changes.
    pub(crate) adds: bool,
}

/// A decision whose locks are held, and whose inodes nobody else caches. Dropping it changes nothing.
pub(crate) struct Held<'a, T> {
    pub(crate) outcome: Result<T>,
    /// This MDT's.
    effects: Vec<Effect>,
    locks: (Vec<KeyGuard<'a, Item>>, Changing<'a>),
    open: Open<'a>,
}

/// A transaction that is not decided. Dropping it aborts its intents.
struct Open<'a> {
    service: &'a Rc<Service>,
    serial: u64,
    intents: Vec<(MdtIndex, u64)>,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.service.transactions.end(self.serial);
        for (mdt, serial) in self.intents.drain(..) {
            let service = self.service.clone();
            let abort = Resolve { serial, commit: None };
            // One that does not hear of it asks.
            self.service
                .node
                .env
                .spawn_local(async move { drop(timeout(PATIENCE, service.call_peer(mdt, abort)).await) });
        }
    }
}

impl Service {
    fn plan<T>(&self, fetched: &Reads, decide: impl Fn(&Planner<'_>) -> Result<T>) -> Result<Plan<T>, Item> {
        Planner::run(self.tables(), &self.fids, self.node.now(), fetched, decide)
    }

    /// Runs `decide` until it has all that it needs. It takes no locks, so what it has read may never have been true at once.
    pub(crate) async fn draft<T>(
        &self,
        decide: impl Fn(&Planner<'_>) -> Result<T>,
    ) -> Result<(Plan<T>, Reads)> {
        let mut fetched = Reads::new();
        loop {
            let item = match self.plan(&fetched, &decide) {
                Ok(Plan { outcome: Err(fault @ Error::Io(_)), .. }) => return Err(fault),
                Ok(plan) => return Ok((plan, fetched)),
                Err(item) => item,
            };
            let value = match self.node.cluster.has(Target::Mdt(item.mdt())).await {
                true => self.call_peer(item.mdt(), Read { item: item.clone() }).await?,
                false => Value::Absent,
            };
            fetched.insert(item, value);
        }
    }

    /// Makes a decision that holds for as long as the result lives. It may be cancelled.
    pub(crate) async fn hold<'a, T>(
        self: &'a Rc<Self>,
        terms: Terms<'_>,
        decide: impl Fn(&Planner<'_>) -> Result<T>,
    ) -> Result<Held<'a, T>> {
        let mut pause_millis = 1;
        let mut patience = PATIENCE;
        loop {
            let (plan, fetched) = self.draft(&decide).await?;
            let version = self.tables().0.version();
            let own = plan.local_locks();
            let Some(own) = own else {
                let locks = plan.locks();
                let (mdt, silent) = match Box::pin(self.hold_across(terms, plan, patience)).await? {
                    Ok(held) => return Ok(held),
                    Err(Setback::Refused(mdt)) => (mdt, false),
                    Err(Setback::Silent(mdt)) => (mdt, true),
                };
                // It waits for an absent MDT, or for an absent coordinator's intent, with no lock held.
                let began = Instant::now();
                let items: BTreeSet<_> = locks.get(&mdt).into_iter().flat_map(Locks::keys).cloned().collect();
                while !self.call_peer(mdt, Sure { items: items.clone() }).await? {}
                if silent && began.elapsed() < LOCK_PATIENCE {
                    patience = (patience * 2).min(20 * PATIENCE);
                }
                sleep(Duration::from_millis(self.node.env.below(pause_millis))).await;
                pause_millis = (pause_millis * 2).min(64);
                continue;
            };
            let guards = self.lock_items(&own, terms).await;
            let covered = |plan: &Plan<T>| {
                plan.local_locks()
                    .is_some_and(|locks| locks.iter().all(|(item, mode)| own.get(item) >= Some(mode)))
            };
            let plan = if self.tables().0.version() == version {
                Some(plan)
            } else {
                self.plan(&fetched, &decide).ok().filter(covered)
            };
            if let Some(Plan { outcome, effects, .. }) = plan {
                let locks = (guards, self.before_effects(effects.iter(), terms).await);
                return Ok(Held {
                    outcome,
                    effects,
                    locks,
                    open: Open { service: self, serial: 0, intents: Vec::new() },
                });
            }
        }
    }

    async fn hold_across<'a, T>(
        self: &'a Rc<Self>,
        terms: Terms<'_>,
        plan: Plan<T>,
        patience: Duration,
    ) -> Result<Result<Held<'a, T>, Setback>> {
        let here = self.fids.mdt;
        let mut all = plan.locks();
        let Plan { outcome, mut reads, mut effects, .. } = plan;
        let mut own = None;
        let mut open = Open { service: self, serial: self.next_serial(), intents: Vec::new() };
        self.transactions.begin(open.serial);
        self.counters.transactions.update(|count| count + 1);
        all.entry(here).or_default();
        for (mdt, locks) in all {
            let seen = reads
                .extract_if(.., |item, _| item.mdt() == mdt)
                .map(|(item, value)| (item, value.digest()))
                .collect();
            let effects: Vec<_> = effects.extract_if(.., |effect| effect.fid().mdt() == mdt).collect();
            if mdt == here {
                let guards = match timeout(LOCK_PATIENCE, self.lock_items(&locks, terms)).await {
                    Ok(guards) if self.is_unchanged(&seen)? => guards,
                    _ => return Ok(Err(Setback::Refused(mdt))),
                };
                own = Some(((guards, self.before_effects(effects.iter(), terms).await), effects));
            } else if self.node.cluster.has(Target::Mdt(mdt)).await {
                let adds = terms.adds && !effects.is_empty();
                let prepare = Prepare {
                    intent: TransactionIntent { transaction: (here, open.serial), locks, effects },
                    seen,
                    adds,
                    author: terms.author,
                    patience,
                };
                match timeout(patience, self.call_peer(mdt, prepare)).await.ok().transpose()? {
                    Some(Some(serial)) => open.intents.push((mdt, serial)),
                    Some(None) => return Ok(Err(Setback::Refused(mdt))),
                    None => return Ok(Err(Setback::Silent(mdt))),
                }
            }
        }
        Ok(own.map(|(locks, effects)| Held { outcome, effects, locks, open }).ok_or(Setback::Refused(here)))
    }

    pub(crate) fn is_unchanged(&self, seen: &Seen) -> Result<bool> {
        for (item, digest) in seen {
            if item.read(self.tables(), &self.fids)?.digest() != *digest {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Has the inodes and the names that `effects` change forgotten.
    pub(crate) async fn before_effects(
        &self,
        effects: impl Iterator<Item = &Effect> + Clone,
        terms: Terms<'_>,
    ) -> Changing<'_> {
        let watched = effects.clone().filter(|effect| !terms.silent && !matches!(effect, Effect::Make(_)));
        let aware =
            |fid| (fid, terms.aware.filter(|(_, fids)| fids.contains(&fid)).map(|(session, _)| session));
        let inodes: BTreeSet<_> = watched.map(Effect::fid).collect();
        let changing = self.before_change(inodes.into_iter().map(aware).collect()).await;
        if !terms.silent {
            self.recall_names(effects, terms.author).await;
        }
        changing
    }

    /// Commits a command whose effects have these [`removals`].
    pub(crate) async fn apply(&self, removals: Vec<(Fid, bool)>, command: Command) -> Result<()> {
        removals.iter().filter(|(_, lingers)| *lingers).for_each(|(fid, _)| self.let_linger(*fid));
        self.propose(command).await?;
        for (fid, _) in removals {
            if self.tables().find(fid)?.is_none_or(|inode| inode.attr.nlink == 0) {
                self.watchers.borrow_mut().drop_inode(fid);
                self.delegations.borrow_mut().remove(fid);
                self.reaper.wake();
            }
        }
        Ok(())
    }

    pub(crate) fn verdict(&self, transaction: u64, intent: (MdtIndex, u64)) -> Result<Option<Option<Epoch>>> {
        let stored = self.tables().0.get(&Key::new(DECISIONS).u64(transaction))?;
        Ok(self.transactions.verdict(transaction, stored, intent))
    }

    /// Returns once every participant has committed.
    async fn announce(self: &Rc<Self>, serial: u64, decision: &Decision) {
        let tell = async |&(mdt, serial): &(MdtIndex, u64)| {
            while let Err(error) = self.call_peer(mdt, Resolve { serial, commit: Some(decision.epoch) }).await
            {
                tracing::warn!("{} cannot commit a transaction: {error}", Target::Mdt(mdt));
                sleep(PATIENCE).await;
            }
        };
        join_all(decision.intents.iter().map(tell)).await;
        let service = self.clone();
        self.node.env.spawn_local(async move { drop(service.propose(Command::DropDecision(serial)).await) });
    }

    /// Finishes the transactions that an earlier incarnation decided on. A retry of their requests waits for that.
    pub(crate) async fn load_decisions(self: &Rc<Self>) -> Result<()> {
        for (key, decision) in
            self.tables().0.scan::<Decision>(Key::new(DECISIONS).and_extensions(), usize::MAX)?
        {
            let service = self.clone();
            let serial = key.fields().u64()?;
            let (taken, holds) = tokio::sync::oneshot::channel();
            self.node.env.spawn_local(async move {
                let _guard =
                    service.busy.requests.take(decision.request.unwrap_or((SessionId(0), serial))).await;
                let _ = taken.send(());
                service.announce(serial, &decision).await;
            });
            let _ = holds.await;
        }
        Ok(())
    }
}

impl<T> Held<'_, T> {
    /// Commits the effects everywhere, with the `answer` to a client's request. The outer error says that it did not.
    pub(crate) async fn commit(self, answer: Option<(RequestId, Outcomes)>) -> Result<Result<T>> {
        let Self { outcome, effects, locks, mut open } = self;
        let service = open.service;
        let request = answer.as_ref().map(|(id, _)| (id.session, id.number));
        let decision = (outcome.is_ok() && !open.intents.is_empty())
            .then(|| (open.serial, Decision { request, intents: open.intents.clone(), epoch: Epoch(0) }));
        let removals = removals(effects.iter());
        let now = service.node.now();
        let decides = decision.is_some();
        service
            .apply(removals, Command::Change { effects, answer, decision, now })
            .await
            // It may have been applied all the same, so the participants have to ask.
            .inspect_err(|_| open.intents.clear())?;
        drop(locks);
        if decides {
            open.intents.clear();
            let decision =
                service.tables().0.get(&Key::new(DECISIONS).u64(open.serial))?.ok_or(Error::NotReady)?;
            Box::pin(service.announce(open.serial, &decision)).await;
        }
        Ok(outcome)
    }
}
