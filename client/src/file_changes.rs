//! The changes of an inode that have to be ordered with this client's open file: naming it, and setting its attributes.

use sheen_proto::mds::Change;
use sheen_proto::{Fid, Result};

use crate::{Attr, File, Namespace, SetAttr};

impl Namespace {
    /// As [`Namespace::link`], for a file from [`Namespace::open_unnamed`], which may have no name yet.
    pub async fn link_unnamed(&self, file: &File, parent: Fid, name: &[u8]) -> Result<Attr> {
        // The name must not show before the data is there, and stay after a crash without it.
        file.flush().await?;
        self.add_link(file.fid(), parent, name, true).await.inspect(|_| file.shared.note_inode_change())
    }

    /// Keeps a new name of a file from outliving data that was closed before it.
    pub(crate) async fn finish_lazy_close(&self, fid: Fid) -> Result<()> {
        if self.client.base().lazy_close
            && let Some(file) = self.client.session(fid).await?.open_file(fid)
        {
            file.finish_lazy_close().await?;
        }
        Ok(())
    }

    /// Changes an inode. If `through` is that file, open for writing, it stands in for write permission.
    pub async fn set_attr(&self, fid: Fid, set: SetAttr, through: Option<&File>) -> Result<Attr> {
        let truncates = set.size.is_some();
        let takes_lease = set.size.is_some() || set.relaxed.is_some();
        let through_handle = through.is_some_and(|file| file.fid() == fid && file.is_writable());
        through.map_or(Ok(()), |file| file.shared.check_not_lost())?;
        let open = self.client.session(fid).await?.open_file(fid);
        if let Some(file) = &open {
            file.send_relaxed().await;
        }
        let set = set.sent_by(&self.credentials);
        if let Some(file) = &open
            && let Some(attr) = file.log_set_attr(&self.credentials, &set).await
        {
            return Ok(attr.into());
        }
        let change = || self.change(Change::SetAttr { fid, set: set.clone(), through_handle });
        let attr = match through.filter(|_| through_handle && truncates) {
            Some(file) => {
                let _writing = file.shared.begin_write().await?;
                file.shared.while_open(change).await?
            }
            None => change().await?,
        };
        if let Some(file) = open.filter(|_| takes_lease) {
            if truncates {
                file.note_truncate();
            }
            let session = file.session.clone();
            let ask = async move {
                file.ask_again().await;
                Ok(())
            };
            session.to_the_end(ask).await?;
        }
        self.whole(attr).await
    }
}
