//! An open directory. The MDS lists many entries at a time and the kernel takes few, so the rest wait here.

use fuser::{FileType, INodeNo, ReplyDirectory};
use sheen_client::{DirEntry, Fid, Namespace, Result};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use tokio::sync::Mutex;

use crate::convert::file_type;

/// Offsets 1 and 2 are `.` and `..`, and an entry's offset is its cursor plus this.
const DOTS: u64 = 2;
const MAY_READ: u16 = 4;

pub(crate) struct OpenDirectory {
    namespace: Namespace,
    fid: Fid,
    parent: Fid,
    /// The entries after some cursor.
    page: Mutex<(u64, Vec<DirEntry>)>,
}

impl OpenDirectory {
    pub(crate) async fn open(namespace: Namespace, fid: Fid) -> Result<Self> {
        let (allowed, parent) = tokio::join!(namespace.access(fid, MAY_READ), namespace.lookup(fid, b".."));
        // A directory may be readable and yet not searchable.
        let parent = allowed.map(|_| parent.map_or(fid, |parent| parent.fid))?;
        Ok(Self { namespace, fid, parent, page: Mutex::default() })
    }

    pub(crate) async fn list(&self, offset: u64, reply: &mut ReplyDirectory) -> Result<()> {
        let (cursor, (start, entries)) = (offset.saturating_sub(DOTS), &mut *self.page.lock().await);
        // After a rewind the directory must be seen as it is now.
        if offset == 0 || cursor < *start || entries.last().is_none_or(|last| last.cursor <= cursor) {
            (*start, *entries) = (cursor, self.namespace.read_dir(self.fid, cursor).await?);
        }
        let dots =
            [(1, self.fid, FileType::Directory, &b"."[..]), (2, self.parent, FileType::Directory, b"..")];
        let names = entries
            .iter()
            .map(|entry| (entry.cursor + DOTS, entry.fid, file_type(entry.kind), &entry.name[..]));
        for (next, fid, kind, name) in dots.into_iter().chain(names).skip_while(|(next, ..)| *next <= offset)
        {
            if reply.add(INodeNo(fid.inode_number()), next, kind, OsStr::from_bytes(name)) {
                break;
            }
        }
        Ok(())
    }
}
