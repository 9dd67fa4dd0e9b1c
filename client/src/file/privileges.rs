//! Changing a file's data takes its privileges away, as on Linux: its capabilities, and for most users setuid and setgid.

use sheen_proto::inode::{Credentials, SETGID, SETUID};
use sheen_proto::view::View;
use sheen_proto::xattr::CAPABILITIES;
use sheen_proto::{Result, inode};

use super::File;
use super::inquiries::Privileges;
use crate::SetAttr;

impl File {
    /// Whichever client set them.
    async fn privileges(&self) -> Result<Privileges> {
        if let Some(known) = self.cached_privileges() {
            return Ok(known);
        }
        self.shared
            .inquiries
            .answer(|| self.cached_privileges(), || Box::pin(self.ask_for_privileges()))
            .await
    }

    fn cached_privileges(&self) -> Option<Privileges> {
        // The kernel lets no write overlap a `chmod`, and asking for a lease must not hold writes up.
        let of_view = |view: &View| Privileges { mode: view.attr.mode, capable: view.has_capabilities };
        let cached = self.shared.session.cache.lock().view_before_own_changes(self.fid()).map(of_view);
        cached.or_else(|| self.shared.state.lock().nameless.then(Privileges::default))
    }

    async fn ask_for_privileges(&self) -> Result<Privileges> {
        // This brings the inode too, and unlike its size needs no OST.
        let capable = self.namespace.xattr(self.fid(), CAPABILITIES).await.is_ok();
        if let Some(known) = self.cached_privileges() {
            return Ok(known);
        }
        let attr = self.metadata().await?;
        self.shared.state.lock().nameless = attr.nlink == 0 && attr.mode & (SETUID | SETGID) == 0 && !capable;
        Ok(Privileges { mode: attr.mode, capable })
    }

    /// `writer` is asked only if the file has setuid or setgid, and gives `None` for a user who may keep it.
    pub(super) async fn drop_privileges_of(
        &self,
        writer: impl FnOnce() -> Option<Credentials>,
    ) -> Result<()> {
        self.shared.until_ready().await?;
        let Privileges { mode, capable } = self.privileges().await?;
        let writer = if mode & (SETUID | SETGID) == 0 { None } else { writer() };
        let mut drops = false;
        let mut namespace = &self.namespace;
        let writer = writer.map(|writer| self.namespace.client.on_behalf_of(writer));
        if let Some(writer) = &writer {
            let attr = inode::Attr::from(Box::pin(self.metadata()).await?);
            drops = attr.mode != attr.mode_without_privileges(&writer.credentials);
            namespace = writer;
        }
        if drops || capable {
            let set =
                SetAttr { drop_privileges: Some(drops), drop_capabilities: capable, ..SetAttr::default() };
            Box::pin(namespace.set_attr(self.fid(), set, Some(self))).await?;
        }
        Ok(())
    }

    /// The same for the user who opened the file, unless a gateway did.
    pub(super) async fn drop_own_privileges(&self) -> Result<()> {
        if self.namespace.is_gateway {
            return Ok(());
        }
        self.drop_privileges_of(|| Some(self.namespace.credentials.clone()).filter(|who| who.uid != 0)).await
    }
}
