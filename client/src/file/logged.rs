//! A new file in the namespace log: its making, its attributes, its data or else its move to objects, and its close.
//!
//! That lasts until a request concerns the file, or the delegation ends.

use std::sync::Arc;

use bytes::Bytes;
use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Credentials, SETGID, SETUID, SetAttr, SetTime};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::log::Settlement;
use sheen_proto::mds::{Name, Node, Storage};
use sheen_proto::rules::Birth;
use sheen_proto::small::Contents;
use sheen_proto::{Fid, Result, Timestamp};
use tokio::time::Instant;

use super::state::Closing;
use super::{File, OpenFile};
use crate::cache::Cache;
use crate::log::decisions;
use crate::lookup::known_attr;
use crate::session::Session;
use crate::{Namespace, OpenOptions};

/// A close that has returned before the data was durable.
#[derive(Clone, Copy)]
pub(super) struct LazyClose {
    /// How many writes had failed by then.
    failures: u64,
    is_awaited: bool,
}

impl File {
    /// Makes a file and opens it, unless the MDS has to.
    pub(crate) async fn log_create(
        namespace: &Namespace,
        at: &Name,
        options: &OpenOptions,
    ) -> Result<Option<(crate::Attr, Self)>> {
        let is_plain =
            options.write && options.atime_nanos.is_none() && options.stripe == StripeSpec::default();
        if !is_plain || !namespace.client.base().has_few_open_files() {
            return Ok(None);
        }
        // The cache stays locked, so that whoever ends the delegation finds the file open.
        let create = |session: &Arc<Session<OpenFile>>, cache: &mut Cache, now| {
            let umask = namespace.umask | options.umask;
            let birth = Birth { who: &namespace.credentials, mode: options.mode, umask, now };
            // Somebody who has guessed the FID may be trying to open it.
            let open = |fid, limit| {
                let shared = session.file(fid);
                let mut handles = shared.handles.try_lock().ok()?;
                shared.state.lock().open_new(limit, Instant::now());
                Some(Self::new(shared.clone(), &mut handles, namespace.clone(), Access::Write))
            };
            let (attr, file) = decisions::make(cache, birth, at, &Node::File(StripeSpec::default()), open)?;
            Ok((attr.into(), file))
        };
        namespace.log_new_name(at, create).await
    }

    /// Opens such a file once more while it is open, unless the MDS has to. It truncates only one that is empty.
    pub(crate) async fn log_reopen(
        namespace: &Namespace,
        fid: Fid,
        options: &OpenOptions,
    ) -> Option<(crate::Attr, Self)> {
        let session = namespace.client.valid_session(fid)?;
        let shared = session.open_file(fid)?;
        let who = &namespace.credentials;
        let allowed = || {
            let cache = session.cache.lock();
            let view = cache.view(fid).filter(|_| cache.delegation.is_logged_open(fid))?;
            view.check(who, options.permission_bits()).ok().map(|()| view.clone())
        };
        let view = allowed()?;
        if options.truncate {
            let is_unchanged = shared.written()?.size == 0 && view.attr.mode & (SETUID | SETGID) == 0;
            (is_unchanged && view.small && options.write).then_some(())?;
            shared.log_set_attr(who, &SetAttr { mtime: Some(SetTime::Now), ..SetAttr::default() }).await?;
        }
        let mut handles = shared.handles.lock().await;
        (handles.access() == Some(Access::Write) && shared.is_ready()).then_some(())?;
        let attr = known_attr(&session, allowed()?)?;
        Some((
            attr.into(),
            Self::new(shared.clone(), &mut handles, namespace.clone(), options.intent().access()),
        ))
    }
}

impl OpenFile {
    /// Runs `change` on the cache, if the session may be logging.
    fn log<T>(&self, change: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
        let session = &self.session;
        (session.base.logs_names && session.is_valid()).then_some(())?;
        let logged = change(&mut session.cache.lock())?;
        session.send_log();
        Some(logged)
    }

    /// The new attributes, unless the MDS has to set them.
    pub(crate) async fn log_set_attr(&self, who: &Credentials, set: &SetAttr) -> Option<Attr> {
        let room = self.session.cache.lock().log.room();
        self.session.until_answered(room).await;
        let written = self.written()?;
        let attr = self.log(|cache| {
            let now = cache.log.next_time(self.session.base.env.wall_clock().into());
            decisions::set_attr(cache, who, self.fid, set, written, now)
        })?;
        self.session.recalls().attributes(&[self.fid]).await;
        Some(attr)
    }

    /// Returns whether the data is durable now.
    pub(super) async fn log_store(&self, contents: &Contents, stamp: Timestamp) -> bool {
        let store = |cache: &mut Cache| {
            let outcome = decisions::store(cache, self.fid, contents, stamp)?;
            if self.state.lock().lazy_close.is_none_or(|close| close.is_awaited) {
                let end = cache.log.end();
                cache.log.wait_for(end);
            }
            Some(outcome)
        };
        match self.log(store) {
            Some(outcome) => matches!(outcome.await, Ok(Ok(_))),
            None => false,
        }
    }

    /// The file's objects, unless the MDS has to be asked for them.
    pub(super) async fn log_spill(&self) -> Option<Storage> {
        self.log(|cache| decisions::spill(cache, self.fid))?.await.ok()?.ok()?
    }

    /// Returns whether the last close is in the log. All that was written is durable, and a small file has this `data`.
    pub(super) fn log_close(&self, data: Option<Bytes>, &Closing { written, stripes }: &Closing) -> bool {
        let map = self.session.base.cluster.newest_map_version();
        let settlement = match (self.layout.get(), written) {
            (None, _) => None,
            (Some(_), Some(written)) => Some(Settlement { written, stripes, map }),
            (Some(_), None) => return false,
        };
        self.log(|cache| decisions::close(cache, self.fid, data, settlement).then_some(())).is_some()
    }

    pub(super) fn close_lazily(&self) {
        let mut state = self.state.lock();
        let failures = state.lazy_close.map_or(state.failures.count(), |earlier| earlier.failures);
        state.lazy_close = Some(LazyClose { failures, is_awaited: false });
    }

    /// Makes the data durable, if a close has not.
    pub(crate) async fn finish_lazy_close(self: &Arc<Self>) -> Result<()> {
        let failures = match &mut self.state.lock().lazy_close {
            Some(close) => {
                close.is_awaited = true;
                close.failures
            }
            None => return Ok(()),
        };
        self.session.drain_log().await;
        self.write_back().await;
        self.failure_since(failures).map_or(Ok(()), |(_, error)| Err(error))?;
        self.state.lock().lazy_close.take_if(|close| close.is_awaited);
        Ok(())
    }
}
