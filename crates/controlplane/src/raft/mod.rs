//! A Raft group over a volume. Every group has one member.

mod rows;
mod runtime;
mod storage;
mod stored;

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{Config, Raft, ReadPolicy, ServerState};
pub(crate) use rows::Rows;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_hw::Env;
use sheen_hw::disk::Disk;
use sheen_proto::status::Health;
use sheen_proto::{Error, Result, decode, encode};
use sheen_volume::{MAX_RECORD, Superblock, Volume};

use self::storage::{Member, Storage};

const PAGE_CACHE_BYTES: usize = 128 << 20;
const ONLY_MEMBER: u64 = 0;

/// Applies an encoded command, and returns its encoded outcome. It must depend on nothing else.
pub(crate) type Apply = fn(&Rows, &[u8]) -> Result<Vec<u8>>;

#[derive(Clone, Debug)]
struct Proposal(Vec<u8>);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.0.len())
    }
}

openraft::declare_raft_types!(
    Types: D = Proposal, R = Result<Vec<u8>>, Node = (), AsyncRuntime = runtime::Runtime,
);

/// A running group, seen from its leader.
#[derive(Clone)]
pub(crate) struct Group {
    raft: Raft<Types, Storage>,
    member: Rc<Member>,
    disk: Rc<dyn Disk>,
}

fn failed(cause: impl fmt::Display) -> Error {
    Error::Io(format!("the Raft group failed: {cause}"))
}

impl Group {
    /// Recovers the group, waits until it leads, and keeps it running while `serve` runs.
    pub(crate) async fn run(
        env: &Env,
        (superblock, disk): (&Superblock, Rc<dyn Disk>),
        apply: Apply,
        serve: impl AsyncFnOnce(Self) -> Result<()>,
    ) -> Result<()> {
        let Volume { index, batches, mut committer } =
            Volume::open(env, disk.clone(), superblock, PAGE_CACHE_BYTES).await?;
        let member = Rc::new(Member::recover(Rows::new(index), &batches, apply)?);
        drop(batches);
        committer.checkpoint(&*member).await?;

        let mut served = Ok(());
        let lead = async {
            let group = Self { raft: Self::elect(&member).await?, member: member.clone(), disk };
            let raft = group.raft.clone();
            let stopped = raft.wait(None);
            let outcome = tokio::select! {
                biased;
                outcome = serve(group) => outcome,
                _ = stopped.state(ServerState::Shutdown, "stopped") => Err(raft.is_initialized().await.err().map_or(Error::NotReady, failed)),
            };
            let _ = raft.shutdown().await;
            outcome
        };
        committer.run(&*member, async { served = runtime::under(env, lead).await }).await?;
        served
    }

    async fn elect(member: &Rc<Member>) -> Result<Raft<Types, Storage>> {
        let config = Config {
            heartbeat_interval: 250,
            election_timeout_min: 1000,
            election_timeout_max: 1500,
            // A fresh term's first entry commits all before it, which a restored leader's would not.
            enable_leader_restore: Some(false),
            ..Config::default()
        };
        let (config, storage) = (Arc::new(config.validate().map_err(failed)?), Storage(member.clone()));
        let raft = Raft::new(ONLY_MEMBER, config, NoPeers, storage.clone(), storage).await.map_err(failed)?;
        if raft.is_initialized().await.map_err(failed)? {
            raft.trigger().elect(false).await.map_err(failed)?;
        } else {
            raft.initialize(BTreeSet::from([ONLY_MEMBER])).await.map_err(failed)?;
        }
        raft.wait(None).state(ServerState::Leader, "elected").await.map_err(failed)?;
        raft.write_blank().await.map_err(failed)?;
        Ok(raft)
    }

    /// Commits `command` durably, applies it, and returns its outcome.
    pub(crate) async fn propose<T: DeserializeOwned>(&self, command: &impl Serialize) -> Result<T> {
        let command = encode(command);
        if command.len() > MAX_RECORD - 64 {
            return Err(Error::invalid("the request is too large"));
        }
        decode(&self.raft.client_write(Proposal(command)).await.map_err(|_| Error::NotReady)?.data?)
    }

    /// Returns once [`Group::rows`] holds every command that has been answered.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        self.raft.ensure_linearizable(ReadPolicy::LeaseRead).await.map(drop).map_err(|_| Error::NotReady)
    }

    pub(crate) fn rows(&self) -> &Rows {
        &self.member.rows
    }

    /// Whether there is room for more rows. Near the limit it takes a checkpoint to know.
    pub(crate) async fn has_room(&self) -> bool {
        if !self.rows().may_be_full() {
            return true;
        }
        if self.rows().dirty_rows() > 0 {
            self.member.checkpoint_wanted.set(true);
            self.member.wake.notify_one();
            self.member.checkpoint_done.notified().await;
        }
        let (limit, used) = self.rows().limit_and_used();
        used < limit
    }

    pub(crate) fn health(&self) -> Health {
        let mut health = Health::default();
        (health.total_bytes, health.used_bytes) = self.rows().limit_and_used();
        health.available_bytes = health.total_bytes.saturating_sub(health.used_bytes);
        health.engine = self.disk.engine().into();
        health.sector_size = self.disk.device().sector_size();
        health.counters.insert("commits".into(), self.member.commits.get());
        health
    }
}

/// The network of a group of one, which `openraft` never uses.
struct NoPeers;

fn no_peers() -> Unreachable<Types> {
    Unreachable::new(&Error::invalid("the group has one member"))
}

impl RaftNetworkFactory<Types> for NoPeers {
    type Network = Self;

    async fn new_client(&mut self, _: u64, (): &()) -> Self {
        Self
    }
}

impl RaftNetworkV2<Types> for NoPeers {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Err(no_peers().into())
    }

    async fn vote(
        &mut self,
        _: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Err(no_peers().into())
    }

    async fn full_snapshot(
        &mut self,
        _: VoteOf<Types>,
        _: SnapshotOf<Types, ()>,
        _: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        Err(no_peers().into())
    }
}
