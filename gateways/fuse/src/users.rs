//! Acting for a request's user, without reading its supplementary groups where they would change nothing.
//!
//! They come from `/proc`, which takes longer than the rest of a cached call. On root's mount the kernel has already refused what a
//! group is denied. So a call that succeeds without them is right, and one that is refused is made again with them.

use fuser::Request;
use sheen_client::gateway::{ClientExt, LendingExt};
use sheen_client::{Attr, Client, Error, Fid, File, Namespace, OpenOptions, Result};

use crate::convert::Writer;
use crate::dentries::Place;
use crate::gateway::Gateway;

pub(crate) struct User {
    client: Client,
    writer: Writer,
    needs_groups: bool,
}

/// The group's bits are also the mask of an ACL.
fn groups_may_add(attr: &Attr, uid: u32) -> bool {
    attr.uid != uid && (attr.mode >> 3) & !attr.mode & 0o7 != 0
}

impl Gateway {
    /// For a call that only the permissions of `fid` decide.
    pub(crate) fn user(&self, request: &Request, fid: Fid) -> User {
        let writer = Writer::from(request);
        let needs_groups = writer.uid == 0
            || !self.lender.checks_permissions
            || self.held.last_told(fid).is_none_or(|attr| groups_may_add(&attr, writer.uid));
        User { client: self.client.clone(), writer, needs_groups }
    }
}

impl User {
    /// For a call in which they count for more than permissions, as they do for setgid.
    pub(crate) fn with_groups_if(self, needed: bool) -> Self {
        Self { needs_groups: self.needs_groups || needed, ..self }
    }

    pub(crate) async fn call<T, F: Future<Output = Result<T>>>(
        self,
        call: impl Fn(Namespace) -> F,
    ) -> Result<T> {
        if !self.needs_groups {
            match call(self.client.namespace_for(self.writer.without_groups())).await {
                Err(Error::Access) => {}
                outcome => return outcome,
            }
        }
        call(self.client.namespace_for(self.writer.credentials())).await
    }

    /// Makes a file, or opens the one that another client has made since the kernel looked. The kernel has not checked that one.
    pub(crate) async fn create(self, at: &Place, options: OpenOptions, umask: u16) -> Result<(Attr, File)> {
        let open = |who, options: OpenOptions| {
            let namespace = self.client.namespace_for(who).with_umask(umask).for_kernel();
            async move { namespace.open_at(at.directory(), &at.name, &options).await }
        };
        if !self.needs_groups {
            match open(self.writer.without_groups(), options.clone().create_new(true)).await {
                Err(Error::Access | Error::Exists) => {}
                outcome => return outcome,
            }
        }
        open(self.writer.credentials(), options).await
    }
}
