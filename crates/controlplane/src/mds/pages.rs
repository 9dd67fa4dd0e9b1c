//! Telling the sessions whose kernels keep pages of a file, for `mmap` and the like, that it has changed.

use futures_util::future::join_all;
use sheen_proto::mds::Demand;
use sheen_proto::{Error, Fid, Result, SessionId};

use super::Service;
use super::leases::Opener;

impl Service {
    pub(super) fn page(&self, session: SessionId, fid: Fid) -> Result<u64> {
        let mut leases = self.leases.borrow_mut();
        let opener = leases.opener(fid, session).ok_or(Error::BadHandle)?;
        leases.set(fid, session, Some(Opener { paged: true, ..opener }));
        Ok(self.next_serial())
    }

    /// Sends the notices at once, and the result waits for them. Nothing that a client's kernel may
    /// be waiting for with pages locked, such as a truncate, may await it without a limit.
    pub(super) fn publish(&self, writer: SessionId, fid: Fid) -> impl Future + use<> {
        let others = self.leases.borrow().pagers(fid).into_iter().filter(|session| *session != writer);
        join_all(others.map(|session| self.notify(session, fid, Demand::DropPages)).collect::<Vec<_>>())
    }
}
