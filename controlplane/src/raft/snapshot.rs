//! Catching up a member that the log no longer reaches. The leader sends all its rows, a page at a
//! time. The member stages them in its index, and one checkpoint puts them in place of its own.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use openraft::errors::Unreachable;
use openraft::type_config::alias::SnapshotOf;
use serde::{Deserialize, Serialize};
use sheen_proto::status::Condition;
use sheen_proto::{Error, Result, decode, encode};
use sheen_volume::Key;

use super::Types;
use super::network::{Message, Network};
use super::rows::FrozenRows;
use super::server::Host;
use super::stored::{Applied, Vote};

/// A page takes no more rows once it has this many bytes. A member refuses one of eight times as many.
const PAGE_BYTES: usize = 2 << 20;
const FRAGMENT_BYTES: usize = 60 << 10;

/// The state machine at one place in the log.
pub(super) struct Contents {
    pub(super) applied: Applied,
    pub(super) rows: Arc<FrozenRows>,
    pub(super) sending: Rc<()>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Fragment {
    stream: u64,
    number: u64,
    bytes: Bytes,
    ends_page: bool,
    /// About how many bytes the whole snapshot has.
    total_bytes: u64,
}

/// The snapshot that a member is being sent.
#[derive(Default)]
pub(super) struct Incoming {
    stream: u64,
    fragments: u64,
    page: Vec<u8>,
    staged_bytes: u64,
}

impl Network {
    pub(super) async fn send_snapshot(
        &self,
        vote: Vote,
        Contents { applied, rows, sending: _sending }: Contents,
    ) -> Result<Vote, Unreachable<Types>> {
        let stream = self.node.env.random();
        let mut number = 0;
        let mut next = Some(Key::all().start);
        while let Some(from) = next {
            let (own, page);
            own = rows.clone();
            (page, next) = self
                .node
                .env
                .blocking(move || own.page(from, PAGE_BYTES))
                .await
                .map_err(|error| Unreachable::new(&error))?;
            let mut rest = Bytes::from(encode(&page));
            while !rest.is_empty() {
                let bytes = rest.split_to(rest.len().min(FRAGMENT_BYTES));
                let fragment = Fragment {
                    stream,
                    number,
                    bytes,
                    ends_page: rest.is_empty(),
                    total_bytes: rows.used_bytes,
                };
                self.call::<()>(Message::Fragment(fragment)).await?;
                number += 1;
            }
        }
        self.call(Message::Install { stream, vote, applied }).await
    }
}

impl<S> Host<S> {
    pub(super) async fn take_fragment(
        &self,
        Fragment { stream, number, bytes, ends_page, total_bytes }: Fragment,
    ) -> Result<()> {
        let mut incoming = self.incoming.lock().await;
        if incoming.stream != stream && number == 0 {
            *incoming = Incoming { stream, ..Incoming::default() };
        }
        if incoming.stream != stream || number > incoming.fragments || incoming.page.len() > 8 * PAGE_BYTES {
            return Err(Error::NotReady);
        }
        if number < incoming.fragments {
            return Ok(());
        }
        // Until the fragment has been taken, nothing can continue the stream.
        let mut taken = std::mem::take(&mut *incoming);
        taken.page.extend(bytes);
        if ends_page {
            let page = std::mem::take(&mut taken.page);
            let index = self.group.rows().index();
            let first = taken.staged_bytes == 0;
            taken.staged_bytes += page.len() as u64;
            self.node.env.blocking(move || index.stage(&decode::<Vec<_>>(&page)?, first)).await?;
        }
        self.receiving.replace(Some(Condition::resyncing(taken.staged_bytes, total_bytes)));
        *incoming = Incoming { fragments: number + 1, ..taken };
        Ok(())
    }

    pub(super) async fn install(&self, stream: u64, vote: Vote, applied: Applied) -> Result<Vote> {
        let mut incoming = self.incoming.lock().await;
        if incoming.stream != stream
            || incoming.staged_bytes == 0
            || !incoming.page.is_empty()
            || !vote.covers(applied.last)
        {
            return Err(Error::NotReady);
        }
        *incoming = Incoming::default();
        self.installing.set(true);
        let snapshot = SnapshotOf::<Types, _> { meta: applied.meta(), snapshot: None };
        let answer = self.group.raft.install_full_snapshot(vote.into(), snapshot).await;
        self.installing.set(false);
        self.receiving.take();
        answer.map(|answer| (&answer.vote).into()).map_err(|_| Error::NotReady)
    }
}
