//! Permission bits and POSIX access control lists, by the rules of Linux.

use serde::{Deserialize, Serialize};

use crate::inode::{Attr, Credentials, FileKind};
use crate::{Error, Result};

/// The most entries in one list.
const MAX_ENTRIES: usize = 512;
/// Starts a list in an extended attribute. Each entry follows as a tag, permission bits and an id.
const HEADER: [u8; 4] = 2u32.to_le_bytes();
const NO_ID: u32 = u32::MAX;

/// In the order that a list keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Whom {
    Owner,
    User(u32),
    OwningGroup,
    Group(u32),
    Mask,
    Other,
}

/// A valid list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acl(Vec<(Whom, u16)>);

/// An inode's lists. It has no access list if its mode says it all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acls {
    /// Decides who may use the inode. It agrees with the mode.
    pub access: Option<Acl>,
    /// What a directory's new inodes start from.
    pub default: Option<Acl>,
}

impl Acl {
    /// Reads the value of `system.posix_acl_access` or `_default`. An empty one stands for no list.
    pub fn parse(value: &[u8]) -> Result<Option<Self>> {
        let invalid = || Error::invalid("the access control list is malformed");
        if value.is_empty() || value == HEADER {
            return Ok(None);
        }
        let (entries, []) = value.strip_prefix(&HEADER).ok_or_else(invalid)?.as_chunks() else {
            return Err(invalid());
        };
        if entries.len() > MAX_ENTRIES {
            return Err(Error::XattrTooLarge);
        }
        let entry = |&[t0, t1, p0, p1, id @ ..]: &[u8; 8]| {
            let whom = match (u16::from_le_bytes([t0, t1]), u32::from_le_bytes(id)) {
                (1, _) => Whom::Owner,
                (2, id) if id != NO_ID => Whom::User(id),
                (4, _) => Whom::OwningGroup,
                (8, id) if id != NO_ID => Whom::Group(id),
                (16, _) => Whom::Mask,
                (32, _) => Whom::Other,
                _ => return None,
            };
            Some((whom, u16::from_le_bytes([p0, p1]))).filter(|(_, bits)| *bits <= 7)
        };
        let mut acl = Self(entries.iter().map(entry).collect::<Option<_>>().ok_or_else(invalid)?);
        acl.0.sort_unstable();
        let complete =
            [Whom::Owner, Whom::OwningGroup, Whom::Other].iter().all(|whom| acl.bits(*whom).is_some())
                && (acl.0.len() == 3 || acl.bits(Whom::Mask).is_some());
        if complete && acl.0.is_sorted_by(|a, b| a.0 < b.0) { Ok(Some(acl)) } else { Err(invalid()) }
    }

    /// The reverse of [`Acl::parse`].
    pub fn to_bytes(&self) -> Vec<u8> {
        let entry = |(whom, bits): &(Whom, u16)| {
            let (tag, id): (u16, _) = match *whom {
                Whom::Owner => (1, NO_ID),
                Whom::User(id) => (2, id),
                Whom::OwningGroup => (4, NO_ID),
                Whom::Group(id) => (8, id),
                Whom::Mask => (16, NO_ID),
                Whom::Other => (32, NO_ID),
            };
            [tag.to_le_bytes(), bits.to_le_bytes()].into_iter().flatten().chain(id.to_le_bytes())
        };
        HEADER.into_iter().chain(self.0.iter().flat_map(entry)).collect()
    }

    /// The users and the groups that it names.
    pub fn named(&self) -> (Vec<u32>, Vec<u32>) {
        let users =
            self.0.iter().filter_map(|(whom, _)| if let Whom::User(id) = whom { Some(*id) } else { None });
        let groups =
            self.0.iter().filter_map(|(whom, _)| if let Whom::Group(id) = whom { Some(*id) } else { None });
        (users.collect(), groups.collect())
    }

    fn bits(&self, wanted: Whom) -> Option<u16> {
        self.0.iter().find(|(whom, _)| *whom == wanted).map(|(_, bits)| *bits)
    }

    /// The entries that the mode stands for, each with its shift.
    fn classes(&self) -> [(Whom, u16); 3] {
        let group = if self.bits(Whom::Mask).is_some() { Whom::Mask } else { Whom::OwningGroup };
        [(Whom::Owner, 6), (group, 3), (Whom::Other, 0)]
    }

    /// The nine permission bits that agree with the list.
    pub fn mode(&self) -> u16 {
        self.classes().iter().map(|(whom, shift)| self.bits(*whom).unwrap_or(0) << shift).sum()
    }

    /// The list after a change to `mode`, unless the mode then says it all.
    pub fn with_mode(mut self, mode: u16) -> Option<Self> {
        for (class, shift) in self.classes() {
            self.0
                .iter_mut()
                .filter(|(whom, _)| *whom == class)
                .for_each(|(_, bits)| *bits = mode >> shift & 7);
        }
        (self.0.len() > 3).then_some(self)
    }

    /// For someone other than the owner.
    fn allows(&self, who: &Credentials, attr: &Attr, wanted: u16) -> bool {
        let mask = self.bits(Whom::Mask).unwrap_or(7);
        if let Some(bits) = self.bits(Whom::User(who.uid)) {
            return wanted & !(bits & mask) == 0;
        }
        let is_member = |(whom, _): &&(Whom, u16)| match whom {
            Whom::OwningGroup => who.in_group(attr.gid),
            Whom::Group(gid) => who.in_group(*gid),
            _ => false,
        };
        let mut groups = self.0.iter().filter(is_member).peekable();
        match groups.peek() {
            Some(_) => groups.any(|(_, bits)| wanted & !(bits & mask) == 0),
            None => wanted & !attr.mode == 0,
        }
    }
}

impl Acls {
    /// Checks that `who` has all of the permission bits `wanted` on the inode of these lists and `attr`.
    pub fn check(&self, attr: &Attr, who: &Credentials, wanted: u16) -> Result<()> {
        let (wanted, granted) = (wanted & 7, |bits: u16| wanted & 7 & !bits == 0);
        let stored = matches!(attr.kind, FileKind::File | FileKind::Directory | FileKind::Symlink);
        if wanted & crate::mds::MAY_WRITE != 0 && stored && attr.fid.is_read_only() {
            return Err(Error::ReadOnly);
        }
        let allowed = match &self.access {
            _ if who.is_root() => attr.kind == FileKind::Directory || attr.mode & 0o111 != 0 || granted(6),
            _ if who.uid == attr.uid => granted(attr.mode >> 6),
            // Linux does not read a list whose mask is empty.
            Some(acl) if attr.mode & 0o070 != 0 => acl.allows(who, attr, wanted),
            _ if who.in_group(attr.gid) => granted(attr.mode >> 3),
            _ => granted(attr.mode),
        };
        if allowed { Ok(()) } else { Err(Error::Access) }
    }

    /// The lists and the mode of a new inode in the directory that has these lists.
    pub fn inherit(&self, kind: FileKind, mode: u16, umask: u16) -> (Self, u16) {
        let Some(default) = &self.default else {
            return (Self::default(), mode & !(umask & 0o777));
        };
        let mode = mode & (0o7000 | default.mode());
        let access = default.clone().with_mode(mode);
        let default = (kind == FileKind::Directory).then(|| default.clone());
        (Self { access, default }, mode)
    }

    /// How many entries both lists have.
    pub fn entries(&self) -> usize {
        self.access.iter().chain(&self.default).map(|acl| acl.0.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fid;

    #[test]
    fn the_first_class_that_matches_decides_and_the_mask_bounds_it() {
        use Whom::*;
        let acl = Acl(vec![
            (Owner, 4),
            (User(2), 0),
            (User(3), 7),
            (OwningGroup, 4),
            (Group(20), 2),
            (Mask, 6),
            (Other, 1),
        ]);
        assert_eq!(Acl::parse(&acl.to_bytes()), Ok(Some(acl.clone())));
        let attr = Attr::new(Fid::ROOT, FileKind::File, acl.mode(), 1, 10, Default::default());
        let acls = Acls { access: Some(acl.clone()), default: None };
        let allowed = |uid, groups: &[u32]| {
            let who = Credentials { uid, gid: 99, groups: groups.to_vec() };
            [4, 2, 1, 6].map(|bits| u8::from(acls.check(&attr, &who, bits).is_ok()))
        };
        assert_eq!(allowed(1, &[20]), [1, 0, 0, 0]);
        assert_eq!(allowed(2, &[10]), [0, 0, 0, 0]);
        assert_eq!(allowed(3, &[]), [1, 1, 0, 1]);
        assert_eq!(allowed(4, &[10, 20]), [1, 1, 0, 0]);
        assert_eq!(allowed(4, &[]), [0, 0, 1, 0]);
        for without in [0, 3, 5, 6] {
            let mut broken = acl.clone();
            broken.0.remove(without);
            assert!(Acl::parse(&broken.to_bytes()).is_err());
        }
        assert!(Acl::parse(&acl.to_bytes()[..59]).is_err());
    }
}
