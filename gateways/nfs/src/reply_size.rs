//! How long a reply may be (RFC 8881, 2.10.6.4).
//!
//! An operation that changes something runs only if its longest result fits, so none is refused after it has taken
//! effect. Each result also leaves room for the next operation's error, so the reply that reports a limit is within
//! that limit, and the slot can cache it.

use crate::protocol::{MAX_MESSAGE, Result, Status, op};

/// An operation's number and its status.
const STATUS_BYTES: usize = 8;
/// An error of SETATTR comes with an empty bitmap.
pub(crate) const MAX_ERROR_BYTES: usize = STATUS_BYTES + 4;
pub(crate) const SEQUENCE_BYTES: usize = 36;
/// A layout with all that goes with it.
pub(crate) const LAYOUTGET_BYTES: usize = 140;
const STATEID_BYTES: usize = 16;
const CHANGE_INFO_BYTES: usize = 20;
/// Every attribute that can be set is in the first two words.
const BITMAP_BYTES: usize = 12;
const GETFH_BYTES: usize = STATUS_BYTES + 32;

/// The limits of one reply, which count its RPC header.
#[derive(Clone, Copy)]
pub(crate) struct ReplyLimits {
    pub(crate) reply_bytes: usize,
    /// There is none unless the client has asked for the reply to be cached.
    pub(crate) cached_bytes: Option<usize>,
}

impl ReplyLimits {
    pub(crate) const SESSIONLESS: Self = Self { reply_bytes: MAX_MESSAGE, cached_bytes: None };

    pub(crate) fn check(self, bytes: usize) -> Result<()> {
        Status::RepTooBigToCache.unless(self.cached_bytes.is_none_or(|limit| bytes <= limit))?;
        Status::RepTooBig.unless(bytes <= self.reply_bytes)
    }
}

/// What an operation adds to the reply if it is refused.
pub(crate) fn error_bytes(operation: Option<u32>) -> usize {
    if operation == Some(op::SETATTR) { MAX_ERROR_BYTES } else { STATUS_BYTES }
}

/// The room that an operation needs after its status, if it changes anything. `left` more follow it.
pub(crate) fn reservation(operation: u32, left: u32, server_name: &str) -> Option<usize> {
    // A client that has made or opened a file must be able to learn its handle.
    let getfh_bytes = if left > 0 { GETFH_BYTES } else { 0 };
    let result_bytes = match operation {
        op::BACKCHANNEL_CTL
        | op::DESTROY_CLIENTID
        | op::DESTROY_SESSION
        | op::FREE_STATEID
        | op::RECLAIM_COMPLETE => 0,
        op::EXCHANGE_ID => 40 + 2 * server_name.len().next_multiple_of(4),
        op::CREATE_SESSION => 80,
        op::BIND_CONN_TO_SESSION => 24,
        op::SETATTR => BITMAP_BYTES,
        op::CREATE => CHANGE_INFO_BYTES + BITMAP_BYTES + getfh_bytes,
        op::LINK | op::REMOVE => CHANGE_INFO_BYTES,
        op::RENAME => 2 * CHANGE_INFO_BYTES,
        // With its flags, and the reason why there is no delegation.
        op::OPEN => STATEID_BYTES + CHANGE_INFO_BYTES + BITMAP_BYTES + 12 + getfh_bytes,
        op::CLOSE | op::LOCKU | op::OPEN_DOWNGRADE => STATEID_BYTES,
        op::WRITE => 16,
        // A denial is longer than a stateid.
        op::LOCK => 32,
        op::LAYOUTGET => LAYOUTGET_BYTES,
        op::LAYOUTRETURN => 4 + STATEID_BYTES,
        _ => return None,
    };
    Some(result_bytes + if left > 0 { MAX_ERROR_BYTES } else { 0 })
}
