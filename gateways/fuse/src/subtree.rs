//! A mount of one directory. The kernel's inode 1 stands for it, and its `.snapshots/NAME` is that same
//! directory as the snapshot has it, so nothing above it comes into view.

use std::io;
use std::sync::OnceLock;

use sheen_client::gateway::NamespaceExt;
use sheen_client::{Attr, DirEntry, Error, Fid, Namespace, ReadDir, Result};
use sheen_proto::snapshot::FOLDER;

/// Like the inode numbers, it belongs to the process.
static TOP: OnceLock<Fid> = OnceLock::new();

pub(crate) fn choose(top: Fid) -> io::Result<()> {
    TOP.set(top).map_err(|_| io::Error::other("this process already has a mount"))
}

pub(crate) fn top() -> Fid {
    TOP.get().copied().unwrap_or(Fid::ROOT)
}

/// Whether `fid` is the mounted directory, now or in a snapshot.
pub(crate) fn is_top(fid: Fid) -> bool {
    fid == top() || live_subdirectory() == Some(fid.live())
}

fn live_subdirectory() -> Option<Fid> {
    Some(top()).filter(|top| *top != Fid::ROOT && !top.is_read_only())
}

/// `top` in the snapshot whose root is `root`.
async fn in_snapshot(namespace: &Namespace, top: Fid, root: Fid) -> Result<Attr> {
    let found = namespace.attr(Fid { ver: root.ver, ..top }).await;
    found.map_err(|error| if error == Error::Stale { Error::NotFound } else { error })
}

pub(crate) async fn lookup(namespace: &Namespace, parent: Fid, name: &[u8]) -> Result<Attr> {
    // The kernel asks for these to find the inode of a file handle, which may be any kind of file, and its path.
    match name {
        b"." => return namespace.attr(parent).await,
        b".." if parent == top() => return namespace.attr(parent).await,
        b".." if parent == Fid::SNAPSHOTS => return namespace.attr(top()).await,
        b".." if is_top(parent) => return namespace.attr(Fid::SNAPSHOTS).await,
        _ => {}
    }
    match (namespace.lookup_for_kernel(parent, name).await, live_subdirectory()) {
        // An entry of that name comes first.
        (Err(Error::NotFound), Some(top)) if parent == top && name == FOLDER => {
            Box::pin(namespace.attr(Fid::SNAPSHOTS)).await
        }
        (Ok(root), Some(top)) if parent == Fid::SNAPSHOTS => {
            Box::pin(in_snapshot(namespace, top, root.fid)).await
        }
        (found, _) => found,
    }
}

/// Some entries of `directory` after `cursor`, without the snapshots that lack the mounted directory.
pub(crate) async fn list(
    namespace: &Namespace,
    directory: Fid,
    listing: &mut ReadDir,
    mut cursor: u64,
) -> Result<Vec<DirEntry>> {
    let Some(top) = live_subdirectory().filter(|_| directory == Fid::SNAPSHOTS) else {
        return listing.after(cursor).await;
    };
    let mut kept = Vec::new();
    while kept.is_empty()
        && let page = listing.after(cursor).await?
        && let Some(last) = page.last()
    {
        cursor = last.cursor;
        for mut entry in page {
            match in_snapshot(namespace, top, entry.fid).await {
                Ok(attr) => entry.fid = attr.fid,
                Err(Error::NotFound) => continue,
                Err(error) => return Err(error),
            }
            kept.push(entry);
        }
    }
    Ok(kept)
}
