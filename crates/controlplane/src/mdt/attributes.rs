//! The changes to an inode itself.

use sheen_proto::inode::{Attr, FileKind, MAX_FILE_SIZE, SetAttr, SetTime};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::MAY_WRITE;
use sheen_proto::xattr::{CAPABILITIES, XattrMode};
use sheen_proto::{Error, Fid, Result};
use sheen_volume::Key;

use super::Call;
use super::permission::{allowed_mode, require, without_privileges};
use super::tables::{Inode, Mark, TRUNCATES};

impl Call<'_> {
    pub(super) fn set_attr(&self, fid: Fid, set: &SetAttr) -> Result<Attr> {
        let (mut inode, who) = (self.tables.inode(fid)?, self.who);
        let (before, writable) = (inode.attr.clone(), inode.check(who, MAY_WRITE));
        let may_write = || if self.prepared.open_for_write { Ok(()) } else { writable.clone() };
        self.prepared.written.into_iter().for_each(|written| inode.absorb(written));

        if let Some(size) = set.size {
            inode.file()?;
            may_write()?;
            self.truncate(&mut inode, size)?;
        }
        let attr = &mut inode.attr;
        if set.uid.is_some() || set.gid.is_some() {
            (attr.uid, attr.gid) = (set.uid.unwrap_or(attr.uid), set.gid.unwrap_or(attr.gid));
            let own_group = attr.gid == before.gid || who.in_group(attr.gid);
            require(who.uid == 0 || (who.uid == before.uid && attr.uid == before.uid && own_group))?;
            attr.mode = without_privileges(attr);
        }
        if set.drop_privileges && attr.mode != without_privileges(attr) {
            if !who.owns(&before) {
                may_write()?;
            }
            attr.mode = without_privileges(attr);
        }
        if let Some(mode) = set.mode {
            require(who.owns(&before))?;
            attr.mode = allowed_mode(who, attr.gid, mode);
            inode.acls.access = inode.acls.access.take().and_then(|acl| acl.with_mode(mode));
        }
        if let Some(relaxed) = set.relaxed {
            require(who.owns(&before))?;
            if !matches!(attr.kind, FileKind::File | FileKind::Directory) {
                return Err(Error::invalid("only a regular file or a directory can be relaxed"));
            }
            attr.relaxed = relaxed;
        }
        for (time, new) in [(&mut attr.atime, set.atime), (&mut attr.mtime, set.mtime)] {
            match new {
                Some(SetTime::To(new)) if new.nanos >= 1_000_000_000 => {
                    return Err(Error::invalid("too many nanoseconds"));
                }
                Some(SetTime::To(new)) => *time = require(who.owns(&before)).map(|()| new)?,
                Some(SetTime::Now) if who.owns(&before) => *time = self.now,
                Some(SetTime::Now) => *time = may_write().map(|()| self.now)?,
                None => {}
            }
        }
        attr.ctime = self.now;
        if set.drop_capabilities {
            may_write()?;
        }
        if attr.kind == FileKind::File
            && (set.drop_capabilities || set.size.is_some() || set.uid.or(set.gid).is_some())
        {
            self.put_xattr(&mut inode, CAPABILITIES, None, XattrMode::Any)?;
        }
        self.tables.put_inode(&inode);
        Ok(inode.attr)
    }

    /// Records the intent. The MDS then cuts the objects, and finishes that after a crash.
    fn truncate(&self, inode: &mut Inode, size: u64) -> Result<()> {
        if size > MAX_FILE_SIZE {
            return Err(Error::TooLarge);
        }
        let unchanged = size == inode.attr.size && inode.mark() == Mark::Clear;
        (inode.attr.size, inode.attr.mtime) = (size, self.now);
        if !unchanged {
            self.tables.0.put(Key::new(TRUNCATES).fid(inode.attr.fid), &());
            let file = inode.file()?;
            (file.mark, file.has_objects) = (Mark::Truncating, true);
            file.layout.advance_generation()?;
        }
        Ok(())
    }

    pub(super) fn set_default(&self, fid: Fid, stripe: StripeSpec) -> Result<Attr> {
        let mut inode = self.tables.inode(fid)?;
        inode.directory()?.default = stripe;
        require(self.who.owns(&inode.attr))?;
        inode.attr.ctime = self.now;
        self.tables.put_inode(&inode);
        Ok(inode.attr)
    }
}
