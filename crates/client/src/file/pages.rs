//! Keeping the pages that gateways' kernels hold of a file, for `mmap`, true at each sync and close.

use sheen_lnet::Lane;
use sheen_proto::Result;
use sheen_proto::mds::{Lease, Request};

use super::OpenFile;

#[derive(Default)]
pub(super) struct Pages {
    /// Whether the MDS knows that this client's kernel keeps some.
    pub(super) kept: bool,
    /// How often this client has changed the file, and how many of those changes other kernels have seen.
    pub(super) changes: u64,
    published: u64,
}

impl OpenFile {
    pub(super) async fn note_paged(self: &std::sync::Arc<Self>) -> Result<()> {
        while !self.state.lock().pages.kept {
            let file = self.clone();
            self.session
                .to_the_end(async move {
                    file.adopt().await;
                    Ok(())
                })
                .await?;
            let serial = self
                .session
                .call(Lane::Normal, &Request::Page { session: self.session.id, fid: self.fid })
                .await?;
            self.take_up(serial, |state| state.pages.kept = true);
        }
        Ok(())
    }

    /// Has the next sync or close wait until other kernels have seen a truncate.
    pub(crate) fn note_truncate(&self) {
        self.state.lock().pages.changes += 1;
    }

    /// Writes back, and then has every other client's kernel drop its pages. The caller holds no lock of the file.
    pub(super) async fn publish(self: &std::sync::Arc<Self>) {
        let changes = self.state.lock().pages.changes;
        self.write_back().await;
        let due = {
            let state = self.state.lock();
            state.pages.published < changes && state.lease != Lease::Exclusive
        };
        if due {
            // It fails only after an eviction, which any write that was lost reports.
            let request = Request::Publish { session: self.session.id, fid: self.fid };
            let _ = Box::pin(self.session.call::<()>(Lane::Normal, &request)).await;
        }
        let pages = &mut self.state.lock().pages;
        pages.published = pages.published.max(changes);
    }
}
