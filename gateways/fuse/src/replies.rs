//! Running a request's work, and answering the kernel with its outcome.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::{FileHandle, INodeNo, ReplyAttr, ReplyCreate, ReplyEntry};
use sheen_client::Attr;

use crate::convert::file_attr;
use crate::file::OpenFile;
use crate::held::Held;
use crate::inodes::generation;
use crate::subtree;

pub(crate) const UNCACHED: &Duration = &Duration::ZERO;

/// Awaits a result, and replies with its error or as the last argument says.
macro_rules! answer {
    ($gateway:expr, $op:ident, $caller:expr, $reply:ident, $work:expr, |$value:pat_param| $success:expr) => {{
        let op = sheen_proto::activity::Op::$op;
        let calls = $gateway.calls.clone();
        let caller = $crate::interrupts::Caller::from($caller);
        $gateway.run(async move {
            let outcome = calls.serve(Some(op), caller, std::pin::pin!(async { $work })).await;
            match outcome {
                Ok($value) => $success,
                Err(error) => $reply.error(error),
            }
        })
    }};
}
pub(crate) use answer;

pub(crate) fn bytes(name: &OsStr) -> Vec<u8> {
    name.as_bytes().to_vec()
}

pub(crate) fn entry(held: &Held, reply: ReplyEntry, attr: &Attr) {
    held.tell(attr, 1);
    let mut told = file_attr(attr);
    if attr.fid == subtree::top() {
        told.ino = INodeNo::ROOT;
    }
    reply.entry(UNCACHED, &told, generation(attr.fid));
}

pub(crate) fn attributes(held: &Held, reply: ReplyAttr, attr: &Attr) {
    held.tell(attr, 0);
    reply.attr(UNCACHED, &file_attr(attr));
}

pub(crate) fn created(
    held: &Held,
    reply: ReplyCreate,
    attr: &Attr,
    open: impl FnOnce() -> (FileHandle, Arc<OpenFile>),
) {
    held.tell(attr, 1);
    let (handle, open) = open();
    reply.created(UNCACHED, &file_attr(attr), generation(attr.fid), handle, open.mode);
}
