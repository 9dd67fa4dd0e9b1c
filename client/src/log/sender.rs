//! Sending a session's log, one request at a time, and waiting for it.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sheen_cluster::job;
use sheen_lnet::Lane;
use sheen_proto::mds::Storage;
use sheen_proto::mds::log::{Logged, Record};
use sheen_proto::{Error, Fid, mds};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::queue::{Entry, Position};
use crate::session::{Registry, Session};
use crate::session_file::SessionFile;

/// Records that nobody waits for stay this long, so that a new file's share a commit.
const LINGER: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Signals {
    urgent: Notify,
    answered: Notify,
}

/// Where each of a client's logs ended at some moment.
pub(crate) struct Backlog<F>(Vec<(Arc<Session<F>>, Position)>);

impl<F: SessionFile> Backlog<F> {
    pub(crate) fn hurry(&self) {
        for (session, position) in &self.0 {
            session.hurry_log(*position);
        }
    }

    /// Waits until those records have been committed, or lost.
    pub(crate) async fn drain(self) {
        self.hurry();
        for (session, position) in self.0 {
            session.until_answered(position).await;
        }
    }
}

impl<F: SessionFile> Registry<F> {
    pub(crate) fn backlog(&self) -> Backlog<F> {
        let sessions: Vec<_> = self.sessions.lock().values().filter_map(Weak::upgrade).collect();
        let end = |session: Arc<Session<F>>| {
            let end = session.cache.lock().log.end();
            (session, end)
        };
        Backlog(sessions.into_iter().filter(|session| session.base.logs_names).map(end).collect())
    }
}

impl<F: SessionFile> Session<F> {
    /// Call it after adding a record.
    pub(crate) fn send_log(self: &Arc<Self>) {
        let mut cache = self.cache.lock();
        if cache.log.begin_sending() {
            self.base.env.spawn(self.clone().keep_sending());
        } else if cache.log.is_urgent() {
            self.log_signals.urgent.notify_waiters();
        }
    }

    /// Returns whether `position` is still to be reached.
    pub(crate) fn hurry_log(&self, position: Position) -> bool {
        let waits = self.cache.lock().log.wait_for(position);
        if waits {
            self.log_signals.urgent.notify_waiters();
        }
        waits
    }

    pub(crate) async fn until_answered(&self, position: Position) {
        while self.hurry_log(position) {
            let answered = Box::pin(self.log_signals.answered.notified());
            if self.cache.lock().log.wait_for(position) {
                answered.await;
            }
        }
    }

    pub(crate) async fn drain_log(&self) {
        let end = self.cache.lock().log.end();
        self.until_answered(end).await;
    }

    /// Waits until the MDS may be asked about these inodes. It tells nothing of other delegated ones, but after a
    /// suspension or a restart it does not know which those are.
    pub(crate) async fn until_logged(&self, inodes: &[Fid]) {
        if self.base.logs_names {
            let position = {
                let cache = self.cache.lock();
                if cache.delegation.is_held() { cache.log.latest_of(inodes) } else { cache.log.end() }
            };
            self.until_answered(position).await;
        }
    }

    /// Before a request about an open file, of which nothing is logged any more. Other records may be waiting for that request.
    pub(crate) async fn stop_logging(&self, fid: Fid) {
        let position = {
            let mut cache = self.cache.lock();
            cache.delegation.give_up(fid);
            cache.log.latest_of(&[fid])
        };
        self.until_answered(position).await;
    }

    async fn keep_sending(self: Arc<Self>) {
        loop {
            let urgent = pin!(self.log_signals.urgent.notified());
            if !self.cache.lock().log.is_urgent() {
                let _ = timeout(LINGER, urgent).await;
            }
            // It has stayed for a moment, since waking a thread for each record would cost more.
            if self.cache.lock().log.end_sending() {
                return;
            }
            // Calls that are ready now get to join this request.
            tokio::task::yield_now().await;
            let (records, job) = self.cache.lock().log.batch();
            let count = records.len();
            let ticket = self.numbers.take();
            let answer =
                job::scope(job, self.call(Lane::Normal, &mds::Log { id: ticket.id(), records })).await;
            drop(ticket);
            let refuse_all = |error| Logged { refusals: vec![Some(error); count], spilled: Vec::new() };
            let Logged { refusals, mut spilled } = match answer {
                Ok(logged) if (1..=count).contains(&logged.refusals.len()) => logged,
                Ok(_) => refuse_all(Error::Io("the MDS has answered other records".into())),
                Err(error) => refuse_all(error),
            };
            for refusal in refusals {
                self.settle_record(refusal, &mut spilled).await;
            }
            self.log_signals.answered.notify_waiters();
        }
    }

    async fn settle_record(self: &Arc<Self>, refusal: Option<Error>, spilled: &mut Vec<(Fid, Storage)>) {
        if let Some(error) = &refusal {
            Box::pin(self.undo_record(error)).await;
        }
        let entry = self.cache.lock().pop_record();
        if let Some(Entry { record, waiter: Some(waiter), .. }) = entry {
            let is_own = |(fid, _): &mut (Fid, Storage)| matches!(record, Record::Spill(own) if own == *fid);
            let storage = spilled.extract_if(.., is_own).next().map(|(_, storage)| storage);
            let _ = waiter.send(refusal.map_or(Ok(storage), Err));
        }
    }

    /// The first record has been refused. Whoever waits for it finds the consequences in place.
    async fn undo_record(self: &Arc<Self>, error: &Error) {
        let Some(record) = self.cache.lock().log.first().cloned() else { return };
        let inodes = Vec::from_iter(record.inodes());
        inodes.iter().for_each(|fid| self.cache.lock().forget(*fid));
        self.recalls().attributes(&inodes).await;
        if matches!(record, Record::Make { .. } | Record::Remove { .. } | Record::SetAttr { .. }) {
            self.base.losses.lock().note(record.fid(), record.names().next().map(|at| at.parent), error);
        }
        let spoils_file = record.opens() || matches!(record, Record::SetAttr { .. });
        if let Some(file) = self.open_file(record.fid()).filter(|_| spoils_file) {
            file.lose();
        }
    }
}
