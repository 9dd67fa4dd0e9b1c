//! A gateway's calls on names.

use easy_ext::ext;
use sheen_proto::inode::{FileKind, RenameMode};
use sheen_proto::mds::{MAY_EXECUTE, MAY_READ, MAY_WRITE};
use sheen_proto::{Error, Fid, Result};

use crate::{Attr, Namespace};

/// What a gateway asks of a [`Namespace`].
#[ext(NamespaceExt)]
#[allow(async_fn_in_trait, reason = "it is implemented for one type")]
pub impl Namespace {
    /// As [`Namespace::lookup`], for a gateway whose kernel may be about to open the file.
    async fn lookup_for_kernel(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        let prefetch_budget = &self.client.base().prefetch_budget;
        self.lookup_to(parent, name, prefetch_budget.depth())
            .await
            .inspect(|attr| prefetch_budget.note_lookup(attr))
    }

    /// The directory that holds `directory`. It needs no MDT but that of `directory`.
    async fn parent(&self, directory: Fid) -> Result<Fid> {
        Ok(self.resolve(directory, b"..").await?.fid)
    }

    /// An inode's kind, and the permission bits that the user has.
    async fn permissions(&self, fid: Fid) -> Result<(FileKind, u16)> {
        let bits = [MAY_READ, MAY_WRITE, MAY_EXECUTE];
        let mut may = 0;
        if let Some(view) = self.cached(fid).await? {
            return Ok((
                view.attr.kind,
                bits.into_iter().filter(|bit| view.check(&self.credentials, *bit).is_ok()).sum(),
            ));
        }
        for bit in bits {
            match self.access(fid, bit).await {
                Ok(_) => may |= bit,
                Err(Error::Access | Error::ReadOnly) => {}
                Err(error) => return Err(error),
            }
        }
        Ok((self.attr(fid).await?.kind, may))
    }

    /// As [`Namespace::rename`]. With `whiteout`, a character device numbered 0 takes the old name, as overlayfs needs.
    async fn rename_leaving(
        &self,
        from: (Fid, &[u8]),
        to: (Fid, &[u8]),
        mode: RenameMode,
        whiteout: bool,
    ) -> Result<()> {
        self.move_name(from, to, mode, whiteout).await
    }
}
