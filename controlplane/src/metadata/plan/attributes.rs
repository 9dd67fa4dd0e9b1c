//! The changes to an inode itself.

use sheen_proto::inode::{Attr, FileKind, MAX_FILE_SIZE, SetAttr};
use sheen_proto::layout::StripeRules;
use sheen_proto::mds::MAY_WRITE;
use sheen_proto::rules::{self, require};
use sheen_proto::small::Contents;
use sheen_proto::xattr::{CAPABILITIES, XattrMode};
use sheen_proto::{Error, Fid, Result};

use super::Call;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, Directory, Inode, WriteState};

impl Call<'_> {
    /// An inode that a client may set the attributes of, which a further shard is not.
    pub(super) fn subject(&self, fid: Fid) -> Result<Inode> {
        Some(self.plan.inode(fid)?).filter(|inode| inode.whole() == fid).ok_or(Error::Stale)
    }

    /// Stores `inode`, and gives a directory's other shards their copies.
    pub(super) fn save(&self, inode: &Inode, sets_mtime: bool) {
        let copies = inode.shards()[1..].iter().map(|shard| inode.as_shard(*shard));
        for inode in copies.chain([inode.clone()]) {
            self.plan.add(Effect::Rewrite { inode: Box::new(inode), sets_mtime });
        }
    }

    pub(super) fn set_attr(&self, fid: Fid, set: &SetAttr) -> Result<Attr> {
        let mut inode = self.subject(fid)?;
        let who = self.who;
        let before = inode.attr.clone();
        let may_write = if self.prepared.writer.is_some() { Ok(()) } else { inode.check(who, MAY_WRITE) };
        self.prepared.written.into_iter().for_each(|written| inode.absorb(written));

        if let Some(size) = set.size {
            inode.check_regular()?;
            may_write.clone()?;
            self.truncate(&mut inode, size)?;
        }
        rules::set_attr(&mut inode.attr, &mut inode.acls, who, set, &may_write, self.plan.now)?;
        if inode.attr.kind == FileKind::File
            && (set.drop_capabilities || set.size.is_some() || set.uid.or(set.gid).is_some())
        {
            self.put_xattr(&mut inode, CAPABILITIES, None, XattrMode::Any)?;
        }
        let answer = inode.attr.clone();
        if inode.small().is_some() && set.size.is_none() {
            // What its writer has buffered counts for the times, but is not here yet.
            inode.attr.size = before.size;
            inode.attr.allocated = before.allocated;
        }
        self.save(&inode, set.mtime.is_some());
        Ok(answer)
    }

    /// For a file in objects it records the intent. The MDS then cuts them, and finishes that after a crash.
    fn truncate(&self, inode: &mut Inode, size: u64) -> Result<()> {
        if size > MAX_FILE_SIZE {
            return Err(Error::TooLarge);
        }
        let unchanged = size == inode.attr.size && inode.write_state() == WriteState::Clear;
        match &mut inode.body {
            _ if unchanged => {}
            Body::File(file) => {
                file.write_state = WriteState::Truncating;
                file.has_objects = true;
                file.layout.advance_generation()?;
            }
            Body::Small(small)
                if size <= small.spec.small_up_to().into()
                    && (size < inode.attr.size || self.prepared.takes_data) =>
            {
                // Emptying it also works when its data is lost.
                let mut data =
                    if size == 0 { Vec::new() } else { self.plan.tables.contents(inode)?.data().to_vec() };
                data.resize(size.try_into().expect("within the limit"), 0);
                inode.hold(&data);
                self.plan.add(Effect::Contents(inode.attr.fid, Contents::new(data.into())));
            }
            _ => return Err(Error::Outgrown),
        }
        inode.attr.size = size;
        inode.attr.mtime = self.plan.now;
        Ok(())
    }

    pub(super) fn set_default(&self, fid: Fid, set: impl FnOnce(&mut Directory)) -> Result<Attr> {
        let mut inode = self.subject(fid)?;
        set(inode.directory_mut()?);
        require(self.who.owns(&inode.attr))?;
        inode.attr.ctime = self.plan.now;
        self.save(&inode, false);
        Ok(inode.attr)
    }
}
