//! This MDT's part in the transactions that others coordinate.
//!
//! An intent keeps its locks, across restarts too, until the coordinator says how it ends. The change may show on
//! another MDT meanwhile, so whoever reads what the intent changes waits for it.

use std::rc::Rc;
use std::time::Duration;

use sheen_proto::loan::Author;
use sheen_proto::{Epoch, Error, Fid, Result};
use sheen_volume::Key;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::coordinator::{LOCK_PATIENCE, Terms};
use super::peers::{Prepare, Seen, Verdict};
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::transactions::PreparedTransaction;
use crate::metadata::mdt::inode::Inode;
use crate::metadata::mdt::tables::INTENTS;
use crate::metadata::mdt::{Command, Transaction, TransactionIntent};
use crate::metadata::plan::Item;

/// How often a participant asks the coordinator about an intent.
const ASK_INTERVAL: Duration = Duration::from_millis(500);

impl Service {
    pub(crate) async fn prepare(self: &Rc<Self>, prepare: Prepare) -> Result<Option<u64>> {
        let Prepare { intent, seen, adds, author, patience } = prepare;
        // The coordinator then gives up.
        let deadline = Instant::now() + patience;
        let _guard = self.busy.transactions.take(intent.transaction).await;
        if let Some(serial) = self.transactions.prepared_as(intent.transaction) {
            return Ok(Some(serial));
        }
        self.after_grace().await;
        self.check_room_for_history().await?;
        if adds && !self.group.has_room().await {
            return Err(Error::NoSpace);
        }
        self.start_prepared(self.next_serial(), intent, author, Some((seen, deadline))).await
    }

    pub(crate) async fn load_intents(self: &Rc<Self>) -> Result<()> {
        for (key, intent) in self.tables().0.scan(Key::new(INTENTS).and_extensions(), usize::MAX)? {
            self.start_prepared(key.fields().u64()?, intent, Author::default(), None).await?;
        }
        Ok(())
    }

    /// Starts the task that holds the intent's locks. A `new` one is checked and stored first.
    async fn start_prepared(
        self: &Rc<Self>,
        serial: u64,
        intent: TransactionIntent,
        author: Author,
        new: Option<(Seen, Instant)>,
    ) -> Result<Option<u64>> {
        let service = self.clone();
        let (answer, answered) = oneshot::channel();
        self.node.env.spawn_local(async move {
            let patience = if new.is_some() { LOCK_PATIENCE } else { Duration::MAX };
            let Ok(_guards) = timeout(patience, service.lock_items(&intent.locks, Terms::default())).await
            else {
                return drop(answer.send(Ok(None)));
            };
            match new.as_ref().map_or(Ok(true), |(seen, _)| service.is_unchanged(seen)) {
                Ok(true) => {}
                other => return drop(answer.send(other.map(|_| None))),
            }
            let _changing =
                service.before_effects(intent.effects.iter(), Terms { author, ..Terms::default() }).await;
            let transaction = intent.transaction;
            let ended = CancellationToken::new();
            let prepared = PreparedTransaction::new(&intent, ended.clone());
            match new {
                Some((_, deadline)) if Instant::now() > deadline => return drop(answer.send(Ok(None))),
                Some(_) => {
                    if let Err(error) = service.propose(Command::Prepare(serial, intent)).await {
                        return drop(answer.send(Err(error)));
                    }
                }
                None => {}
            }
            service.transactions.add_prepared(serial, prepared);
            let _ = answer.send(Ok(Some(serial)));
            ended.run_until_cancelled(service.inquire(serial, transaction)).await;
        });
        answered.await.unwrap_or(Err(Error::NotReady))
    }

    async fn inquire(&self, serial: u64, transaction: Transaction) {
        let (coordinator, transaction) = transaction;
        loop {
            sleep(ASK_INTERVAL).await;
            let ask = || Verdict { transaction, intent: (self.fids.mdt, serial) };
            if let Ok(Some(commit)) = self.call_peer(coordinator, ask()).await {
                let _ = self.resolve(serial, commit).await;
            }
        }
    }

    pub(crate) async fn resolve(&self, serial: u64, commit: Option<Epoch>) -> Result<()> {
        let Some(removals) = self.transactions.removals_of(serial) else {
            return Ok(());
        };
        self.apply(
            if commit.is_some() { removals } else { Vec::new() },
            Command::Resolve(serial, commit.map(|epoch| (self.node.now(), epoch))),
        )
        .await?;
        self.transactions.end_prepared(serial);
        Ok(())
    }

    /// Waits for the intents that now change an item that is `wanted`. A later one cannot have shown anywhere when the caller began.
    pub(crate) async fn until_sure(&self, wanted: impl Fn(&Item) -> bool) {
        for ended in self.transactions.endings(&wanted) {
            Box::pin(ended.cancelled()).await;
        }
    }

    /// An inode, once no intent is about to change it.
    pub(crate) async fn sure_inode(&self, fid: Fid) -> Result<Inode> {
        self.until_sure(|item| *item == Item::Inode(fid)).await;
        self.tables().inode(fid)
    }
}
