//! The page token of a small file that several mounts write: only its holder's kernel has pages of the file.
//!
//! A mapping of such a file then behaves as shared memory does, with no call to publish a store. Databases keep their
//! reader tables and transaction numbers in one. A larger file would spend its time passing the token around.

use std::sync::Arc;
use std::time::Duration;

use sheen_lnet::Lane;
use sheen_proto::Result;
use sheen_proto::mds::Request;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::OpenFile;

/// The largest file that has a token.
pub(super) const MAX_SIZE: u64 = 256 << 10;
/// The holder keeps it this long after it has been asked for it, so that a thread gets to use the page that it has waited for.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// How long a grant that its own recall has overtaken is waited for.
const GRANT_LAG: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Token {
    pub(super) held: bool,
    /// A grant with a lower serial has been taken back.
    void_below: u64,
    yielding: Option<Yielding>,
    /// Held while the MDS is asked.
    asking: Arc<tokio::sync::Mutex<()>>,
}

/// One attempt to empty the kernel.
struct Yielding {
    ended: CancellationToken,
    /// How long a page that the kernel asks for meanwhile is held back.
    patience: Duration,
    /// One has been given all the same.
    spoilt: bool,
}

impl OpenFile {
    /// Returns once the kernel may be given a page.
    pub(super) async fn hold_page_token(self: &Arc<Self>) -> Result<()> {
        loop {
            let (held, yielding) = {
                let token = &self.state.lock().pages.token;
                (token.held, token.yielding.as_ref().map(|attempt| (attempt.ended.clone(), attempt.patience)))
            };
            match (held, yielding) {
                (false, _) => self.ask_for_page_token().await?,
                (true, None) => return Ok(()),
                // The kernel has locked the page, so dropping it may be waiting for this very read.
                (true, Some((ended, patience))) => {
                    if timeout(patience, ended.cancelled()).await.is_err()
                        && let Some(attempt) = &mut self.state.lock().pages.token.yielding
                    {
                        attempt.spoilt = true;
                        return Ok(());
                    }
                }
            }
        }
    }

    async fn ask_for_page_token(self: &Arc<Self>) -> Result<()> {
        let asking = self.state.lock().pages.token.asking.clone();
        let _one = asking.lock().await;
        if !self.state.lock().pages.token.held {
            let request = |_| Request::Page { session: self.session.id, fid: self.fid, token: true };
            let serial = self.ask_mds(Lane::Normal, request).await?;
            self.take_up(serial, |state| state.pages.token.held = serial > state.pages.token.void_below);
        }
        Ok(())
    }

    pub(crate) async fn yield_pages(self: &Arc<Self>, serial: u64) {
        let asking = self.state.lock().pages.token.asking.clone();
        drop(timeout(GRANT_LAG, asking.lock()).await);
        self.state.lock().pages.token.void_below = serial;
        sleep(TIME_SLICE).await;
        let mut patience = TIME_SLICE;
        while self.state.lock().pages.token.held {
            let ended = CancellationToken::new();
            let _ends = ended.clone().drop_guard();
            self.state.lock().pages.token.yielding = Some(Yielding { ended, patience, spoilt: false });
            self.drop_pages().await;
            let token = &mut self.state.lock().pages.token;
            token.held &= token.yielding.take().is_none_or(|attempt| attempt.spoilt);
            patience = (patience * 2).min(Duration::from_secs(1));
        }
    }
}
