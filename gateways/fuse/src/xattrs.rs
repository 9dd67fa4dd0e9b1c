//! The kernel's requests about extended attributes. Some names are the mount's own, and reach no MDS.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use fuser::{Errno, INodeNo, ReplyEmpty, ReplyXattr, Request};
use sheen_client::Error;
use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::posix::{self, or_removed};

use crate::gateway::Gateway;
use crate::inodes::fid;
use crate::interrupts::repeatable;
use crate::kernel::PROBE_XATTR;
use crate::replies::{answer, bytes};
use crate::{control, convert};

/// A `size` of 0 asks only for the length.
fn xattr(reply: ReplyXattr, value: &[u8], size: u32) {
    match u32::try_from(value.len()) {
        Ok(len) if size == 0 => reply.size(len),
        Ok(len) if len <= size => reply.data(value),
        _ => reply.error(Errno::ERANGE),
    }
}

impl Gateway {
    pub(crate) fn get_xattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        if let Some(path) = self.client.config_path().filter(|_| name == control::CONFIG) {
            return xattr(reply, path.as_os_str().as_bytes(), size);
        }
        if name == sheen_client::gateway::FID_XATTR {
            return xattr(reply, fid(inode).to_string().as_bytes(), size);
        }
        let client = self.client.clone();
        let lender = self.lender.clone();
        let asker = control::Asker::from(request);
        let asked = control::verb(name).map(|piece| self.questions.take(asker, fid(inode), &piece));
        // The kernel asks for these at every turn, and they are open to all.
        let public = asked.is_none()
            && (name.as_bytes().starts_with(b"system.") || name.as_bytes().starts_with(b"security."));
        let namespace = if public { client.namespace() } else { self.namespace(request) };
        let name = bytes(name);
        answer!(
            self,
            Xattr,
            repeatable(request),
            reply,
            match asked {
                Some(asked) =>
                    Box::pin(control::answer_get(&client, &namespace, asker, fid(inode), asked?)).await,
                None => or_removed(fid(inode), lender.xattr(&namespace, fid(inode), &name).await, || Err(
                    Error::NoXattr
                )),
            },
            |value| xattr(reply, &value, size)
        );
    }

    pub(crate) fn set_xattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        reply: ReplyEmpty,
    ) {
        let namespace = self.namespace(request);
        let verb = control::verb(name);
        let name = bytes(name);
        let value = value.to_vec();
        let asker = control::Asker::from(request);
        if let Some(place) = verb.as_deref().and_then(|verb| verb.strip_prefix(control::PUT)) {
            return match self.questions.put(asker, fid(inode), place, &value) {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(convert::errno(&error)),
            };
        }
        self.held.end_appends(fid(inode));
        answer!(
            self,
            Xattr,
            request,
            reply,
            match verb {
                Some(_) => Box::pin(control::answer_set(&namespace, asker, fid(inode), &value)).await,
                None => {
                    let set = namespace.set_xattr(fid(inode), &name, &value, posix::xattr_mode(flags)).await;
                    or_removed(fid(inode), set, || Ok(()))
                }
            },
            |()| reply.ok()
        );
    }

    pub(crate) fn remove_xattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let fid = fid(inode);
        self.held.end_appends(fid);
        if name == PROBE_XATTR {
            return reply.ok();
        }
        let namespace = self.namespace(request);
        let name = bytes(name);
        let remove =
            async move { or_removed(fid, namespace.remove_xattr(fid, &name).await, || Err(Error::NoXattr)) };
        answer!(self, Xattr, request, reply, remove.await, |()| reply.ok());
    }

    pub(crate) fn list_xattrs(&self, request: &Request, inode: INodeNo, size: u32, reply: ReplyXattr) {
        let namespace = self.namespace(request);
        answer!(
            self,
            Xattr,
            request,
            reply,
            or_removed(fid(inode), namespace.xattr_names(fid(inode)).await, || Ok(Vec::new())),
            |names| {
                xattr(
                    reply,
                    &names.into_iter().flat_map(|name| name.into_iter().chain([0])).collect::<Vec<_>>(),
                    size,
                );
            }
        );
    }
}
