//! An open directory. The MDS lists many entries at a time and the kernel takes few, so the rest wait here.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use fuser::{FileType, ReplyDirectory};
use sheen_client::gateway::NamespaceExt;
use sheen_client::gateway::posix::or_removed;
use sheen_client::{DirEntry, Fid, Namespace, ReadDir, Result};
use tokio::sync::Mutex;

use crate::convert::file_type;
use crate::subtree;

/// Offsets 1 and 2 are `.` and `..`, and an entry's offset is its cursor plus this.
const DOTS: u64 = 2;
const MAY_READ: u16 = 4;

pub(crate) struct OpenDirectory {
    namespace: Namespace,
    fid: Fid,
    parent: Fid,
    page: Mutex<Page>,
}

#[derive(Default)]
struct Page {
    /// The entries come after this cursor.
    start: u64,
    entries: Vec<DirEntry>,
    listing: Option<ReadDir>,
}

impl OpenDirectory {
    pub(crate) async fn open(namespace: Namespace, fid: Fid) -> Result<Self> {
        let (allowed, parent) = tokio::join!(namespace.access(fid, MAY_READ), namespace.parent(fid));
        // A directory may be readable and yet not searchable.
        or_removed(fid, allowed.map(drop), || Ok(()))?;
        let parent = parent.ok().filter(|_| !subtree::is_top(fid)).unwrap_or(fid);
        Ok(Self { namespace, fid, parent, page: Mutex::default() })
    }

    pub(crate) async fn list(&self, offset: u64, reply: &mut ReplyDirectory) -> Result<()> {
        let cursor = offset.saturating_sub(DOTS);
        let Page { start, entries, listing } = &mut *self.page.lock().await;
        // After a rewind the directory must be seen as it is now.
        let listing = match listing {
            Some(listing) if offset > 0 => listing,
            _ => {
                entries.clear();
                listing.insert(self.namespace.read_dir(self.fid).await?)
            }
        };
        if cursor < *start || entries.last().is_none_or(|last| last.cursor <= cursor) {
            *entries = subtree::list(&self.namespace, self.fid, listing, cursor).await?;
            *start = cursor;
        }
        let dots =
            [(1, self.fid, FileType::Directory, &b"."[..]), (2, self.parent, FileType::Directory, b"..")];
        let names = entries
            .iter()
            .map(|entry| (entry.cursor + DOTS, entry.fid, file_type(entry.kind), &entry.name[..]));
        for (next, fid, kind, name) in dots.into_iter().chain(names).skip_while(|(next, ..)| *next <= offset)
        {
            if reply.add(crate::inodes::number(fid), next, kind, OsStr::from_bytes(name)) {
                break;
            }
        }
        Ok(())
    }
}
