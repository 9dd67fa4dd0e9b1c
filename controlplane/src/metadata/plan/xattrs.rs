//! Setting and removing extended attributes. ACLs live in the inode, and the rest in rows of their own.

use sheen_proto::acl::Acl;
use sheen_proto::inode::{Attr, FileKind};
use sheen_proto::mds::MAY_WRITE;
use sheen_proto::rules::allowed_mode;
use sheen_proto::xattr::{self, Kind, MAX_NAME_BYTES, MAX_VALUE, MAX_VALUE_BYTES, XattrMode};
use sheen_proto::{Error, Fid, Result};

use super::Call;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::Inode;

impl Call<'_> {
    pub(super) fn set_xattr(
        &self,
        fid: Fid,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<Attr> {
        let mut inode = self.subject(fid)?;
        self.apply_xattr(&mut inode, name, value, mode)?;
        if value.is_some() && !self.prepared.has_room {
            return Err(Error::NoSpace);
        }
        inode.attr.ctime = self.plan.now;
        self.save(&inode, false);
        Ok(inode.attr)
    }

    /// Sets or removes an attribute or an ACL, if the caller may. It then stores the inode.
    pub(super) fn apply_xattr(
        &self,
        inode: &mut Inode,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        let kind = xattr::check(name, &inode.attr, &inode.acls, self.who, MAY_WRITE)?;
        let attr = &mut inode.attr;
        let acl = || Acl::parse(value.unwrap_or_default());
        match kind {
            Kind::AccessAcl => {
                let acl = acl()?;
                if let Some(acl) = &acl {
                    attr.mode = allowed_mode(self.who, attr.gid, attr.mode & 0o7000 | acl.mode());
                }
                inode.acls.access = acl.and_then(|acl| acl.with_mode(attr.mode));
            }
            Kind::DefaultAcl if attr.kind != FileKind::Directory && acl()?.is_some() => {
                return Err(Error::Access);
            }
            Kind::DefaultAcl => inode.acls.default = acl()?,
            Kind::Plain => self.put_xattr(inode, name, value, mode)?,
        }
        Ok(())
    }

    /// The caller stores the inode.
    pub(super) fn put_xattr(
        &self,
        inode: &mut Inode,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        let old = self.plan.tables.xattr(inode, name)?;
        match (&old, mode) {
            (Some(_), XattrMode::Create) => return Err(Error::Exists),
            (None, XattrMode::Replace) => return Err(Error::NoXattr),
            _ if value.is_some_and(|value| value.len() > MAX_VALUE) => return Err(Error::XattrTooLarge),
            _ => {}
        }
        let cost = |value: Option<&[u8]>| value.map_or((0, 0), |value| (name.len() + 1, value.len()));
        let (names, values) = inode.xattr_bytes;
        let before = cost(old.as_deref());
        let after = cost(value);
        inode.xattr_bytes =
            ((names + after.0).saturating_sub(before.0), (values + after.1).saturating_sub(before.1));
        if inode.xattr_bytes.0 > MAX_NAME_BYTES || inode.xattr_bytes.1 > MAX_VALUE_BYTES {
            return Err(Error::NoSpace);
        }
        if name == xattr::CAPABILITIES {
            inode.has_capabilities = value.is_some();
        }
        if value.is_some() || old.is_some() {
            self.plan.add(Effect::Xattr {
                fid: inode.attr.fid,
                name: name.to_vec(),
                value: value.map(<[u8]>::to_vec),
            });
        }
        Ok(())
    }
}
