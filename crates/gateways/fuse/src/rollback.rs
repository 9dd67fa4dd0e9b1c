//! When an asynchronous write past the end fails, the kernel truncates the file to the size that it
//! last saw, which would cut off whatever other clients have added since. That request looks like
//! any `ftruncate`, so it is recognised by what came before it. No I/O.

use std::ops::Range;

use sheen_client::Result;

/// What one handle has shown the kernel.
pub(crate) struct Rollback {
    /// The kernel believes the file to be at least this long.
    size: u64,
    failed: Option<FailedWrite>,
}

pub(crate) struct FailedWrite(Range<u64>);

impl Rollback {
    pub(crate) fn new(size: u64) -> Self {
        Self { size, failed: None }
    }

    pub(crate) fn wrote(&mut self, bytes: Range<u64>, outcome: &Result<()>) {
        match outcome {
            Ok(()) => self.size = self.size.max(bytes.end),
            Err(_) => self.failed = Some(FailedWrite(bytes)),
        }
    }

    pub(crate) fn resized(&mut self, size: u64) {
        self.size = size;
    }

    /// The write that a truncate to `size` may be the kernel's undoing of. Only the first can be.
    pub(crate) fn undoes(&mut self, size: u64) -> Option<FailedWrite> {
        self.failed.take().filter(|failed| (self.size..failed.0.end).contains(&size))
    }
}

impl FailedWrite {
    /// Whether cutting a file from `actual` to `size` bytes drops any that this write did not cover.
    pub(crate) fn would_cut_more(&self, size: u64, actual: u64) -> bool {
        size < actual && (size < self.0.start || actual > self.0.end)
    }
}
