//! The page token of a small file that several mounts write: only its holder's kernel has pages of the file.
//!
//! A mapping of such a file then behaves as shared memory does, with no call to publish a store. Databases keep their
//! reader tables and transaction numbers in one. A larger file would spend its time passing the token around.

use std::sync::Arc;
use std::time::Duration;

use sheen_lnet::Lane;
use sheen_proto::{Result, mds};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::OpenFile;
use super::state::token::Permit;

/// The largest file that has a token.
pub(super) const MAX_SIZE: u64 = 256 << 10;
/// The holder keeps it this long after it has been asked for it, so that a thread gets to use the page that it has waited for.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// How long a grant that its own recall has overtaken is waited for.
const GRANT_LAG: Duration = Duration::from_millis(50);
/// How long a time slice waits for pages that are still being read.
const READ_PATIENCE: Duration = Duration::from_secs(1);

impl OpenFile {
    /// Returns once the kernel may be given a page.
    pub(super) async fn hold_page_token(self: &Arc<Self>) -> Result<()> {
        loop {
            let permit = self.state.lock().token.permit();
            match permit {
                Permit::AskForToken => self.ask_for_page_token().await?,
                Permit::Give => return Ok(()),
                // The kernel has locked the page, so dropping it may be waiting for this very read.
                Permit::HoldBack { ended, patience } => {
                    if timeout(patience, ended.cancelled()).await.is_err() && self.state.lock().token.spoil()
                    {
                        return Ok(());
                    }
                }
            }
        }
    }

    async fn ask_for_page_token(self: &Arc<Self>) -> Result<()> {
        let asking = self.state.lock().token.asking();
        let _one = asking.lock().await;
        if !self.state.lock().token.is_held() {
            let request = |_| mds::Page { session: self.session.id, fid: self.fid, token: true };
            let serial = self.ask_mds(Lane::Normal, request).await?;
            self.take_up(serial, |state| state.token.granted(serial));
        }
        Ok(())
    }

    pub(super) async fn yield_pages(self: &Arc<Self>, serial: u64) {
        let asking = self.state.lock().token.asking();
        drop(timeout(GRANT_LAG, asking.lock()).await);
        self.state.lock().token.recalled(serial);
        sleep(TIME_SLICE).await;
        // A page that is dropped as it arrives has been of no use, and two mounts could go on like that.
        if self.paging_in.try_write().is_err() {
            drop(timeout(READ_PATIENCE, self.paging_in.write()).await);
            sleep(TIME_SLICE).await;
        }
        let mut patience = TIME_SLICE;
        while self.state.lock().token.is_held() {
            let ended = CancellationToken::new();
            let _ends = ended.clone().drop_guard();
            self.state.lock().token.begin_yielding(ended, patience);
            self.drop_pages().await;
            self.state.lock().token.end_yielding();
            patience = (patience * 2).min(Duration::from_secs(1));
        }
    }
}
