//! Making and removing names by the log, and asking for the delegations that this takes.

use std::sync::Arc;

use sheen_lnet::Lane;
use sheen_proto::inode::{Attr, FileKind};
use sheen_proto::mds::log::Purpose;
use sheen_proto::mds::{Name, Node};
use sheen_proto::rules::Birth;
use sheen_proto::{Error, Fid, Result, Timestamp, mds};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::decisions::{self, Unlogged};
use super::delegation::Delegation;
use super::queue::Answer;
use crate::Namespace;
use crate::cache::Cache;
use crate::file::OpenFile;
use crate::session::Session;

impl Namespace {
    /// As [`Client::sync_names`](crate::Client::sync_names), but it reports only a lost change of this directory.
    pub async fn sync_dir(&self, directory: Fid) -> Result<()> {
        self.client.session(directory).await?.registry.backlog().drain().await;
        self.client.base().losses.lock().take_of(directory)
    }

    /// The new inode, unless the MDS has to make it.
    pub(crate) async fn log_make(&self, at: &Name, mode: u16, node: &Node) -> Result<Option<Attr>> {
        if matches!(node, Node::File(_)) {
            return Ok(None);
        }
        let make = |_: &Arc<_>, cache: &mut Cache, now| {
            let birth = Birth { who: &self.credentials, mode, umask: self.umask, now };
            decisions::make(cache, birth, at, node, |_, _| Some(())).map(|(attr, ())| attr)
        };
        self.log_new_name(at, make).await
    }

    /// Has `make` log a new name, which it does under the cache's lock.
    pub(crate) async fn log_new_name<T>(
        &self,
        at: &Name,
        make: impl Fn(&Arc<Session<OpenFile>>, &mut Cache, Timestamp) -> Result<T, Unlogged>,
    ) -> Result<Option<T>> {
        let Some(session) = self.logging_session(at).await? else { return Ok(None) };
        if let Some(Ok(_)) = self.cached_name(&session, at, false) {
            return Err(Error::Exists);
        }
        let made = self.log(&session, at, |delegation| delegation.making(), make).await;
        if made.is_some() {
            self.recall_directory(&session, at.parent).await;
        }
        Ok(made)
    }

    /// The inode that has lost the name, unless the MDS has to remove that.
    pub(crate) async fn log_remove(&self, at: &Name, kind: FileKind) -> Result<Option<Attr>> {
        let Some(session) = self.logging_session(at).await? else { return Ok(None) };
        let remove = |session: &Arc<Session<OpenFile>>, cache: &mut Cache, now| {
            let is_open = |fid| session.state.lock().files.contains_key(&fid);
            decisions::remove(cache, &self.credentials, at, kind, is_open, now)
        };
        let removed = self.log(&session, at, Delegation::removing, remove).await;
        if let Some(attr) = &removed {
            self.recall_directory(&session, at.parent).await;
            session.recalls().attributes(&[attr.fid]).await;
        }
        Ok(removed)
    }

    async fn recall_directory(&self, session: &Session<OpenFile>, directory: Fid) {
        if !(self.is_kernels && session.cache.lock().delegation.defer_recall(directory)) {
            session.recalls().attributes(&[directory]).await;
        }
    }

    pub(crate) async fn log_link(&self, fid: Fid, at: &Name) -> Result<Option<Attr>> {
        let link = |cache: &mut Cache, now| decisions::link(cache, &self.credentials, fid, at, now);
        self.log_durably(at, at, link).await
    }

    pub(crate) async fn log_rename(&self, from: &Name, to: &Name) -> Result<Option<Attr>> {
        let rename = |cache: &mut Cache, now| decisions::rename(cache, &self.credentials, from, to, now);
        self.log_durably(from, to, rename).await
    }

    /// The inode, once the `change` of these names is durable. Otherwise the MDS has to make it, or to say why not.
    async fn log_durably(
        &self,
        from: &Name,
        to: &Name,
        change: impl Fn(&mut Cache, Timestamp) -> Result<(Attr, oneshot::Receiver<Answer>), Unlogged>,
    ) -> Result<Option<Attr>> {
        let Some(session) = self.logging_session(to).await? else { return Ok(None) };
        let logged =
            self.log(&session, to, |delegation| delegation.making(), |_, cache, now| change(cache, now));
        let Some((attr, answer)) = logged.await else { return Ok(None) };
        session.recalls().attributes(&[from.parent, to.parent, attr.fid]).await;
        session.registry.backlog().drain().await;
        Ok(matches!(answer.await, Ok(Ok(_))).then_some(attr))
    }

    async fn logging_session(&self, at: &Name) -> Result<Option<Arc<Session<OpenFile>>>> {
        if !self.client.base().logs_names || at.parent.is_read_only() {
            return Ok(None);
        }
        self.client.session(at.parent).await.map(Some)
    }

    async fn log<T>(
        &self,
        session: &Arc<Session<OpenFile>>,
        at: &Name,
        purpose: impl Fn(&mut Delegation) -> Purpose,
        change: impl Fn(&Arc<Session<OpenFile>>, &mut Cache, Timestamp) -> Result<T, Unlogged>,
    ) -> Option<T> {
        let room = session.cache.lock().log.room();
        session.until_answered(room).await;
        let attempt = || {
            session.is_valid().then_some(()).ok_or(Unlogged::NeedsMds)?;
            let mut cache = session.cache.lock();
            let now = cache.log.next_time(session.base.env.wall_clock().into());
            change(session, &mut cache, now)
        };
        let mut outcome = attempt();
        if matches!(outcome, Err(Unlogged::LacksDelegation))
            && !session.cache.lock().delegation.was_refused(at.parent, Instant::now())
        {
            let purpose = purpose(&mut session.cache.lock().delegation);
            Box::pin(self.ask_for_delegation(session, at, purpose)).await;
            outcome = attempt();
        }
        outcome.inspect(|_| session.send_log()).ok()
    }

    async fn ask_for_delegation(&self, session: &Arc<Session<OpenFile>>, at: &Name, purpose: Purpose) {
        if let Purpose::Make { spent: Some(_) } = purpose {
            session.drain_log().await;
        }
        session.until_logged(&[at.parent]).await;
        let (sent, all_names) = {
            let cache = session.cache.lock();
            (cache.now(), !cache.is_complete(at.parent) && cache.delegation.rights(at.parent).is_none())
        };
        let credentials = self.credentials.clone();
        let request = mds::Delegate { session: session.id, credentials, at: at.clone(), purpose, all_names };
        let answer = session.call(Lane::Normal, &request).await;
        let mut cache = session.cache.lock();
        match answer {
            Ok((Some(granted), cache_grants)) => {
                cache.learn_delegation(at.parent, granted, cache_grants, sent)
            }
            _ => cache.delegation.note_refusal(at.parent, Instant::now()),
        }
    }
}
