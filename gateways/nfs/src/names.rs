//! The operations on names.

use bytes::Bytes;
use sheen_client::gateway::SetAttrExt;
use sheen_client::{Attr, Error, Fid, FileKind, Node, RenameMode, SetAttr};
use sheen_proto::inode::{MAX_NAME, MAX_SYMLINK};

use crate::attributes;
use crate::compound::Compound;
use crate::protocol::{MAX_MESSAGE, Result, Status, op};
use crate::rpc::AUTH_SYS;

impl Compound<'_> {
    /// Any bytes but those that no name has. They need not be UTF-8.
    pub(crate) fn name(&mut self) -> Result<Bytes> {
        let name = self.args.opaque(MAX_MESSAGE)?;
        Status::Inval.unless(!name.is_empty())?;
        Status::Nametoolong.unless(name.len() <= MAX_NAME)?;
        Status::Badname.unless(!matches!(&name[..], b"." | b".."))?;
        Status::Badchar.unless(!name.contains(&b'/') && !name.contains(&0)).map(|()| name)
    }

    /// A directory's change attribute.
    pub(crate) async fn version(&self, directory: Fid) -> Result<u64> {
        let attr = self.namespace().attr(directory).await?;
        Status::Symlink.unless(attr.kind != FileKind::Symlink)?;
        Status::Notdir.unless(attr.kind == FileKind::Directory).map(|()| self.server.change(&attr))
    }

    /// Reports a change to a directory. Other clients may have changed it too, so this never claims to be atomic.
    pub(crate) async fn report_change(&mut self, directory: Fid, before: u64) {
        let after = self.version(directory).await.ok();
        self.write_change(before, after);
    }

    /// The versions always differ, since Linux takes an OPEN with equal ones to have made no file.
    fn write_change(&mut self, before: u64, after: Option<u64>) {
        let after = after.filter(|after| *after != before).unwrap_or(before.wrapping_add(1));
        self.out.bool(false).u64(before).u64(after);
    }

    async fn find(&self, name: &[u8]) -> Result<Attr> {
        match self.namespace().lookup(self.fid()?, name).await {
            Err(Error::NotDirectory) => self.version(self.fid()?).await.and(Err(Status::Notdir)),
            found => Ok(found?),
        }
    }

    pub(crate) async fn look_up(&mut self) -> Result<()> {
        let name = self.name()?;
        self.find(&name).await.map(|attr| self.go_to(attr.fid))
    }

    async fn parent(&self) -> Result<Fid> {
        Status::Noent.unless(self.fid()? != Fid::ROOT)?;
        Ok(self.find(b"..").await?.fid)
    }

    pub(crate) async fn look_up_parent(&mut self) -> Result<()> {
        self.parent().await.map(|fid| self.go_to(fid))
    }

    pub(crate) async fn security(&mut self, operation: u32) -> Result<()> {
        if operation == op::SECINFO {
            self.look_up().await?;
        } else if self.args.bool()? {
            self.parent().await?;
        }
        self.current.take().ok_or(Status::Nofilehandle)?;
        self.out.u32(1).u32(AUTH_SYS);
        Ok(())
    }

    pub(crate) async fn read_link(&mut self) -> Result<()> {
        match self.namespace().read_link(self.fid()?).await {
            Err(Error::Invalid(_)) => Err(Status::WrongType),
            target => Ok(_ = self.out.opaque(&target?)),
        }
    }

    /// Sets what a new inode could not be made with.
    pub(crate) async fn finish_making(
        &self,
        made: &Attr,
        mut set: SetAttr,
        through: Option<&sheen_client::File>,
    ) -> Result<()> {
        set.size = set.size.filter(|size| *size > 0);
        set.mode = None;
        if set != SetAttr::default() {
            set.drop_privileges(false);
            self.namespace().set_attr(made.fid, set, through).await?;
        }
        Ok(())
    }

    pub(crate) async fn create(&mut self) -> Result<()> {
        let (node, usual_mode) = match self.args.u32()? {
            2 => (Node::Directory, 0o700),
            kind @ (3 | 4) => {
                let number = rustix::fs::makedev(self.args.u32()?, self.args.u32()?)
                    .try_into()
                    .map_err(|_| Status::Inval)?;
                Status::Perm.unless(self.who.uid == 0)?;
                (if kind == 3 { Node::BlockDevice(number) } else { Node::CharDevice(number) }, 0o600)
            }
            5 => {
                let target = self.args.opaque(MAX_MESSAGE)?;
                Status::Inval.unless(!target.is_empty())?;
                Status::Nametoolong.unless(target.len() <= MAX_SYMLINK)?;
                (Node::Symlink(target.to_vec()), 0o777)
            }
            6 => (Node::Socket, 0o600),
            7 => (Node::Fifo, 0o600),
            _ => return Err(Status::Badtype),
        };
        let name = self.name()?;
        let (set, bits) = attributes::changes(&mut self.args)?;
        let directory = self.fid_to_change()?;
        Status::Inval.unless(set.size.is_none())?;
        let before = self.version(directory).await?;
        let mode = set.mode.filter(|_| !matches!(node, Node::Symlink(_)));
        let made = self.namespace().make(directory, &name, mode.unwrap_or(usual_mode), node).await?;
        self.finish_making(&made, set, None).await?;
        self.report_change(directory, before).await;
        self.out.bitmap(bits);
        self.go_to(made.fid);
        Ok(())
    }

    fn saved_fid(&self) -> Result<Fid> {
        self.saved.map(|place| place.fid).ok_or(Status::Nofilehandle)
    }

    pub(crate) async fn link(&mut self) -> Result<()> {
        let name = self.name()?;
        let fid = self.saved_fid()?;
        let directory = self.fid_to_change()?;
        let before = self.version(directory).await?;
        match self.namespace().link(fid, directory, &name).await {
            Err(Error::NotPermitted) if self.version(fid).await.is_ok() => return Err(Status::Isdir),
            linked => linked?,
        };
        self.report_change(directory, before).await;
        Ok(())
    }

    pub(crate) async fn remove(&mut self) -> Result<()> {
        let name = self.name()?;
        let directory = self.fid_to_change()?;
        let namespace = self.namespace();
        let before = self.version(directory).await?;
        match namespace.unlink(directory, &name).await {
            Err(Error::IsDirectory) => namespace.remove_dir(directory, &name).await?,
            removed => removed?,
        };
        self.report_change(directory, before).await;
        Ok(())
    }

    pub(crate) async fn rename(&mut self) -> Result<()> {
        let old = self.name()?;
        let new = self.name()?;
        let from = self.saved_fid()?;
        let to = self.fid_to_change()?;
        let from_before = self.version(from).await?;
        let to_before = self.version(to).await?;
        match self.namespace().rename((from, &old), (to, &new), RenameMode::Replace).await {
            // Both are directories, so it is the two names that are of different kinds.
            Err(Error::IsDirectory | Error::NotDirectory) => return Err(Status::Exist),
            renamed => renamed?,
        }
        let from_after = self.version(from).await.ok();
        // If both names are of one file, nothing has happened. The version alone does not prove that, since two changes
        // may have the same time, but any other rename takes the old name away.
        if from_after == Some(from_before) && self.namespace().lookup(from, &old).await.is_ok() {
            self.out.bool(false).u64(from_before).u64(from_before);
            self.out.bool(false).u64(to_before).u64(to_before);
            return Ok(());
        }
        self.write_change(from_before, from_after);
        self.report_change(to, to_before).await;
        Ok(())
    }
}
