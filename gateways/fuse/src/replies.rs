//! Running a request's work, and answering the kernel with its outcome.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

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
