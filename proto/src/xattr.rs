//! Extended attributes: their limits, and who may use each kind, by the rules of Linux.

use serde::{Deserialize, Serialize};

use crate::acl::Acls;
use crate::inode::{Attr, Credentials, FileKind};
use crate::mds::MAY_WRITE;
use crate::{Error, Result};

/// The longest name.
pub const MAX_NAME: usize = 255;
/// The longest value, as on Linux.
pub const MAX_VALUE: usize = 64 << 10;
/// The most that one inode's names may take, each with a NUL, so that Linux can list them and the ACLs.
pub const MAX_NAME_BYTES: usize = 63 << 10;
/// The most that one inode's values may take.
pub const MAX_VALUE_BYTES: usize = 1 << 20;
/// The name of the access ACL.
/// The name of an inode's ACL.
pub const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// The name of the default ACL.
/// The name of the ACL that a directory passes on.
pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// The name of a program's capabilities.
pub const CAPABILITIES: &[u8] = b"security.capability";
const STICKY: u16 = 0o1000;

/// What setting an extended attribute expects to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum XattrMode {
    /// Anything.
    Any,
    /// That it is absent.
    Create,
    /// That it is present.
    Replace,
}

/// What a name stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The access ACL.
    AccessAcl,
    /// The default ACL.
    DefaultAcl,
    /// Bytes that mean nothing to Sheen.
    Plain,
}

/// Checks that `who` may read the attribute `name` of an inode, or change it if `wanted` is [`MAY_WRITE`].
pub fn check(name: &[u8], attr: &Attr, acls: &Acls, who: &Credentials, wanted: u16) -> Result<Kind> {
    if !(1..=MAX_NAME).contains(&name.len()) {
        return Err(Error::XattrName);
    }
    let changes = wanted == MAY_WRITE;
    let require = |allowed| match (allowed, changes) {
        (true, _) => Ok(()),
        (false, true) => Err(Error::NotPermitted),
        (false, false) => Err(Error::NoXattr),
    };
    if matches!(name, ACCESS_ACL | DEFAULT_ACL) {
        if attr.kind == FileKind::Symlink {
            return Err(Error::Unsupported);
        }
        require(!changes || who.owns(attr))?;
        return Ok(if name == ACCESS_ACL { Kind::AccessAcl } else { Kind::DefaultAcl });
    }
    let (space, rest) = name.split_at(name.iter().position(|byte| *byte == b'.').map_or(0, |dot| dot + 1));
    match space {
        b"user." => {
            let shared_folder = attr.kind == FileKind::Directory && attr.mode & STICKY != 0;
            require(matches!(attr.kind, FileKind::File | FileKind::Directory))?;
            require(!(changes && shared_folder) || who.owns(attr))?;
            acls.check(attr, who, wanted)?;
        }
        b"trusted." => require(who.is_root())?,
        b"security." => require(!changes || who.is_root())?,
        _ => return Err(Error::Unsupported),
    }
    if rest.is_empty() || rest.contains(&0) {
        return Err(Error::invalid("that is no name of an extended attribute"));
    }
    Ok(Kind::Plain)
}

/// Whether `who` sees `name` in a list of attributes.
pub fn is_listed(name: &[u8], who: &Credentials) -> bool {
    who.is_root() || !name.starts_with(b"trusted.")
}
