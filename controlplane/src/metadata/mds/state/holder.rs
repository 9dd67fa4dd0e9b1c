//! Whose a session is, and what that key may have open. Only the key that began a session, or a server, speaks for it.

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use sheen_lnet::Caller;
use sheen_proto::capability::Access;
use sheen_proto::inode::{Credentials, SETGID};
use sheen_proto::key::{NOBODY, Power};
use sheen_proto::mds::{LEASE_TIME, MAY_READ, MAY_WRITE};
use sheen_proto::{Error, Fid, Result};
use tokio::time::Instant;

use crate::metadata::mdt::inode::Inode;

/// The most directories that a session is remembered to reach.
const MAX_REACHED: usize = 4096;

pub(crate) struct Holder {
    key: String,
    caller: Option<Rc<Caller>>,
    /// The directories that its user was found to reach and search.
    reached: BTreeSet<Fid>,
    trusted_until: Instant,
}

impl Holder {
    pub(super) fn new(key: String) -> Self {
        Self { key, caller: None, reached: BTreeSet::new(), trusted_until: Instant::now() }
    }

    pub(super) fn key(&self) -> &str {
        &self.key
    }

    /// `None` until this server has heard from it.
    pub(super) fn caller(&self) -> Option<&Rc<Caller>> {
        self.caller.as_ref()
    }

    /// Refuses anyone but the holder. A server speaks for all.
    pub(super) fn hear(&mut self, caller: &Rc<Caller>) -> Result<()> {
        if caller.claim.name == self.key {
            self.caller = Some(caller.clone());
        } else if caller.claim.power != Power::Server {
            return Err(Error::Evicted);
        }
        Ok(())
    }

    /// Its caller, if its key is confined.
    pub(crate) fn confined(&self) -> Option<Rc<Caller>> {
        self.caller.clone().filter(|caller| caller.claim.power.is_confined())
    }

    /// Whether it may be told, unasked, what is in a directory.
    pub(crate) fn may_look_into(&mut self, shard: Fid, now: Instant) -> bool {
        self.caller.as_ref().is_some_and(|caller| !matches!(caller.claim.power, Power::User(_)))
            || self.reaches(shard, now)
    }

    pub(crate) fn reaches(&mut self, directory: Fid, now: Instant) -> bool {
        self.reached(now).contains(&directory)
    }

    pub(crate) fn note_reached(&mut self, directories: impl Iterator<Item = Fid>, now: Instant) {
        self.reached(now).extend(directories);
    }

    fn reached(&mut self, now: Instant) -> &mut BTreeSet<Fid> {
        if self.trusted_until <= now || self.reached.len() >= MAX_REACHED {
            self.reached.clear();
            self.trusted_until = now + LEASE_TIME;
        }
        &mut self.reached
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a client with the key {}", self.key)?;
        self.caller.iter().try_for_each(|caller| write!(f, " at {}", caller.host))
    }
}

/// Whether a key may have the file open at all. A capability for writing also reads, and its holder
/// need not clear the file's privileges. So it gets one only for privileges that it could give back.
pub(crate) fn may_hold(power: &Power, inode: &Inode, access: Access) -> bool {
    let attr = &inode.attr;
    let bits = if access == Access::Write { MAY_READ | MAY_WRITE } else { MAY_READ };
    let allows = |who: &Credentials| {
        let owns = who.uid == attr.uid;
        let set_id = attr.mode & !attr.mode_without_privileges(&Credentials::default());
        let could_set = set_id == 0 || (owns && (set_id & SETGID == 0 || who.in_group(attr.gid)));
        (owns || inode.check(who, bits).is_ok())
            && (access == Access::Read || (could_set && !inode.has_capabilities))
    };
    match power {
        Power::User(user) => allows(user),
        Power::Node { squash: true } => {
            let (users, groups) = inode.acls.access.as_ref().map(|acl| acl.named()).unwrap_or_default();
            let users = users.into_iter().chain([attr.uid, NOBODY]).map(|uid| (uid, NOBODY));
            let members = groups.into_iter().chain([attr.gid]).map(|gid| (NOBODY, gid));
            let mut anyone = users
                .chain(members)
                .chain([(attr.uid, attr.gid)])
                .filter(|(uid, gid)| *uid != 0 && *gid != 0);
            anyone.any(|(uid, gid)| allows(&Credentials { uid, gid, groups: Vec::new() }))
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_was_checked_is_trusted_for_one_lease() {
        let mut holder = Holder::new("user".into());
        let now = Instant::now();
        assert!(!holder.may_look_into(Fid::ROOT, now));
        holder.note_reached([Fid::ROOT].into_iter(), now);
        assert!(holder.may_look_into(Fid::ROOT, now + LEASE_TIME / 2));
        assert!(!holder.may_look_into(Fid::ROOT, now + LEASE_TIME));
    }
}
