//! What a client may cache of the namespace.
//!
//! An answer of the MDS comes with [`CacheGrants`]. The session then *watches* those inodes, and the MDS
//! has it forget one before another session changes the inode, or a name in it.

use serde::{Deserialize, Serialize};

use crate::acl::{Acl, Acls};
use crate::inode::{Attr, Child, Credentials};
use crate::mds::{MAY_READ, Name};
use crate::small::Contents;
use crate::xattr::{self, Kind};
use crate::{Error, Fid, Result, Timestamp};

/// An inode.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    /// Its attributes.
    pub attr: Attr,
    /// Its ACLs.
    pub acls: Acls,
    /// Whether it has extended attributes besides them.
    pub has_xattrs: bool,
    /// Whether [`xattr::CAPABILITIES`] is among those, which matters to every write.
    pub has_capabilities: bool,
    /// Whether it is a file that lives in its inode.
    pub small: bool,
    /// A directory's parent.
    pub parent: Option<Fid>,
    /// If the file may be being written, the stamp that the mtime accounts for. Its size and times
    /// are then not to be trusted.
    pub unsettled: Option<Timestamp>,
}

/// What holds until the MDS says otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CacheGrants {
    /// Inodes.
    pub views: Vec<View>,
    /// What names in those inodes stand for, if anything.
    pub names: Vec<(Name, Option<Child>)>,
    /// The shards whose names are all among those.
    pub complete: Vec<Fid>,
    /// The data of small files among those inodes, which nobody has open for writing.
    pub contents: Vec<(Fid, Contents)>,
}

impl View {
    /// Checks that `who` has all of the permission bits `wanted`.
    pub fn check(&self, who: &Credentials, wanted: u16) -> Result<()> {
        self.acls.check(&self.attr, who, wanted)
    }

    /// The value of an extended attribute, or `None` if `who` may read it and only the MDT has it.
    pub fn xattr(&self, who: &Credentials, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let acl = match xattr::check(name, &self.attr, &self.acls, who, MAY_READ)? {
            Kind::AccessAcl => &self.acls.access,
            Kind::DefaultAcl => &self.acls.default,
            Kind::Plain if name == xattr::CAPABILITIES && !self.has_capabilities => &None,
            Kind::Plain if self.has_xattrs => return Ok(None),
            Kind::Plain => &None,
        };
        acl.as_ref().map(Acl::to_bytes).map(Some).ok_or(Error::NoXattr)
    }

    /// The names of the ACLs that it has, as extended attributes.
    pub fn acl_names(&self) -> Vec<Vec<u8>> {
        let names = [(&self.acls.access, xattr::ACCESS_ACL), (&self.acls.default, xattr::DEFAULT_ACL)];
        names.iter().filter(|(acl, _)| acl.is_some()).map(|(_, name)| name.to_vec()).collect()
    }
}
