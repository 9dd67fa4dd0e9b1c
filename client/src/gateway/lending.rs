//! Letting a mount's kernel answer from what the client has cached. The client recalls a loan before it lets anybody change that.

use std::sync::Arc;
use std::time::Duration;

use easy_ext::ext;
use sheen_proto::key::Power;
use sheen_proto::loan::{NAME_TIME, NameHash};
use sheen_proto::mds::Name;
use sheen_proto::{Error, Fid, Result, inode};
use tokio::time::Instant;

use crate::file::OpenFile;
use crate::recalls::wait_until;
use crate::session::Session;
use crate::{Attr, Client, Namespace};

/// A loan ends this long before the lease does, since a kernel starts counting only when the caller next runs.
const MARGIN: Duration = Duration::from_millis(500);

/// While it lives, a name is not lent anew.
pub struct Withheld {
    session: Arc<Session<OpenFile>>,
    at: Name,
}

impl Withheld {
    async fn new(client: &Client, at: Name) -> Result<Self> {
        let session = client.session(at.parent).await?;
        session.cache.lock().loans.withhold(at.parent, NameHash::of(&at.name));
        Ok(Self { session, at })
    }

    /// When the kernel stops using the name, if it has been lent lately.
    fn end_of_loan(&self) -> Option<Instant> {
        let now = self.session.base.env.lease_clock();
        let loan = self.session.cache.lock().loans.of_name(self.at.parent, NameHash::of(&self.at.name), now);
        loan.map(|loan| loan.end())
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        self.session.cache.lock().loans.release(self.at.parent, NameHash::of(&self.at.name));
    }
}

/// The session that covers `fid`, and for how long. Nothing is lent of a snapshot, which can go without a notice.
fn cover(client: &Client, fid: Fid) -> Option<(Arc<Session<OpenFile>>, Duration)> {
    let session = client.valid_session(fid).filter(|_| !fid.is_read_only())?;
    let left = session.time_left().checked_sub(MARGIN)?;
    Some((session, left))
}

/// What a mount asks just before it answers its [kernel](super::Kernel).
#[ext(LendingExt)]
#[allow(async_fn_in_trait, reason = "it is implemented for one type")]
pub impl Namespace {
    /// For a request of the kernel that makes or removes a name. The kernel then drops the directory's times by itself, and a
    /// recent one keeps its permissions. A recall would have it ask for those again.
    fn for_kernel(self) -> Namespace {
        Namespace { is_kernels: true, ..self }
    }

    /// How long the kernel may use `attr`. It is zero for a file that is being written, and for a striped directory.
    fn lend_attributes(&self, attr: &Attr) -> Duration {
        let Some((session, left)) = cover(&self.client, attr.fid) else { return Duration::ZERO };
        let told = inode::Attr::from(attr.clone());
        let mut cache = session.cache.lock();
        if !cache
            .view(attr.fid)
            .is_some_and(|view| view.unsettled.is_none() && view.attr == told && told.shards == 1)
        {
            return Duration::ZERO;
        }
        cache.loans.lend_attributes(attr.fid);
        left
    }

    /// Whether the kernel will be made to drop this `answer` about an ACL when that changes. If not, it also loses the attributes.
    async fn lend_acl(&self, fid: Fid, name: &[u8], answer: &Result<Vec<u8>>) -> bool {
        let Some((session, _)) = cover(&self.client, fid) else { return false };
        let lent = {
            let mut cache = session.cache.lock();
            let cached = cache.view(fid).map(|view| view.xattr(&self.credentials, name));
            let lent =
                cached.is_some_and(|cached| cached.and_then(|acl| acl.ok_or(Error::NoXattr)) == *answer);
            if lent {
                cache.loans.lend_attributes(fid);
            }
            lent
        };
        if !lent {
            session.recalls().attributes(&[fid]).await;
        }
        lent
    }

    /// How long the kernel may take `name` to stand for `fid`. It must check permissions itself, since it then asks nobody.
    /// So nothing is lent under a key with which the MDS would allow less than a kernel does.
    fn lend_name(&self, directory: Fid, name: &[u8], fid: Fid) -> Duration {
        let is_confined =
            matches!(self.client.config().key.claim().power, Power::User(_) | Power::Node { squash: true });
        let (at, hashed) = self.route(directory, name);
        let Some((session, left)) = cover(&self.client, at.parent).filter(|_| !is_confined) else {
            return Duration::ZERO;
        };
        let now = session.base.env.lease_clock();
        if session.base.contention.lock().has(directory, at.parent, now) {
            return Duration::ZERO;
        }
        let mut cache = session.cache.lock();
        let is_cached = cache.view(at.parent).is_some_and(|shard| hashed || shard.attr.shards == 1)
            && cache.name(&at).flatten().is_some_and(|child| child.fid == fid);
        let lent = is_cached && cache.loans.lend_name(directory, &at, now);
        if lent { left.min(NAME_TIME) } else { Duration::ZERO }
    }

    /// A kernel keeps using a name that it renames, under the new name. Call this before each such rename, for each name that moves.
    async fn move_loan(&self, from: (Fid, &[u8]), to: (Fid, &[u8])) -> Result<[Withheld; 2]> {
        let old = Withheld::new(&self.client, self.route_all(from.0, &[from.1]).await?.remove(0)).await?;
        let new = Withheld::new(&self.client, self.route_all(to.0, &[to.1]).await?.remove(0)).await?;
        if old.end_of_loan().is_some() {
            let base = self.client.base();
            base.contention.lock().note_move(from.0, to.0, base.env.lease_clock());
            if !note_name(&new.session, to.0, &new.at) {
                new.session.report_lent(new.at.parent, vec![NameHash::of(&new.at.name)]).await;
            }
        }
        Ok([old, new])
    }

    /// Waits until the kernel uses none of `names`, so that the client may remove them without it.
    /// A recall would detach what is mounted on them, even if the removal is then refused.
    async fn withhold_names(&self, directory: Fid, names: &[&[u8]]) -> Result<Vec<Withheld>> {
        let mut withheld = Vec::new();
        for at in self.route_all(directory, names).await? {
            withheld.push(Withheld::new(&self.client, at).await?);
        }
        if let Some(end) = withheld.iter().filter_map(Withheld::end_of_loan).max() {
            wait_until(self.client.base(), end).await;
        }
        Ok(withheld)
    }
}

/// Returns whether the session watches the shard, so that it hears of the next change there.
fn note_name(session: &Session<OpenFile>, directory: Fid, at: &Name) -> bool {
    let mut cache = session.cache.lock();
    cache.loans.note_name(directory, at, session.base.env.lease_clock());
    cache.view_before_own_changes(at.parent).is_some()
}
