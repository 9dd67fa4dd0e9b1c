//! One member's life: recovering, taking its place, answering its peers, and leading.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use openraft::async_runtime::WatchReceiver;
use openraft::{Config, Raft, ServerState, SnapshotPolicy};
use sheen_cluster::{Registration, ServerContext, refuse, reply, unpack};
use sheen_hw::disk::Disk;
use sheen_lnet::{Request, Server};
use sheen_proto::activity::Op;
use sheen_proto::map::Chain;
use sheen_proto::status::{Condition, Health, Role};
use sheen_proto::{Addressee, Error, Result, Target, replica};
use sheen_volume::{Backups, Superblock, Volume};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::group::Group;
use super::host::Host;
use super::network::{Network, Peer};
use super::rows::Rows;
use super::runtime::under;
use super::storage::{Member, Storage};
use super::types::{Apply, LEADER_LEASE, failed, member_id};

pub(super) const PAGE_CACHE_BYTES: usize = 128 << 20;
/// How often the I/O watchdog is told the time.
const TICK: Duration = Duration::from_secs(1);
/// How long a caller's wait for this member to lead lasts.
const AWAIT_TIME: Duration = Duration::from_secs(20);
/// A follower that is further behind than this many entries is catching up.
const MAX_LAG: u64 = 1000;

/// What the leader of a group serves.
pub(crate) trait Service: 'static {
    const APPLY: Apply;

    fn answer(self: Rc<Self>, request: Request) -> impl Future<Output = ()>;
    /// The MGT's members, if these rows list them.
    fn mgs_members(_rows: &Rows) -> Option<Chain> {
        None
    }
    /// Adds what every member knows, and with `leader` what only that does.
    fn describe(_rows: &Rows, _leader: Option<&Self>, _health: &mut Health) -> Result<()> {
        Ok(())
    }
}

/// `capacity` is how many bytes of rows the device can hold.
fn config(capacity: u64) -> Result<Config> {
    // Entries are also purged by their size, in `Host::trim_log`.
    let kept = (capacity >> 16).clamp(16, 5000);
    let lease = u64::try_from(LEADER_LEASE.as_millis()).expect("a second");
    let config = Config {
        heartbeat_interval: 250,
        election_timeout_min: lease / 2,
        election_timeout_max: lease,
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A leader that can send and not receive falls silent, so that the others elect a new one.
        quorum_loss_probe_interval: Some(3 * lease),
        // The alternative is a panic of the leader. The MGS refuses the stale copy behind it.
        allow_log_reversion: Some(true),
        // A fresh term's first entry commits all before it, which a restored leader's would not.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(kept),
        max_in_snapshot_log_to_keep: kept,
        ..Config::default()
    };
    config.validate().map_err(failed)
}

/// Runs the member on `disk` until `stop` completes, the MGS refuses it or the device fails.
pub(crate) async fn run<S: Service>(
    node: ServerContext,
    server: Server,
    superblock: &Superblock,
    disk: Rc<dyn Disk>,
    start: impl AsyncFn(ServerContext, Group) -> Result<Rc<S>>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (env, _tasks) = node.env.scope();
    let node = node.within(env.clone());
    let device = superblock.label.device;
    let nids = server.nids().clone();
    let Volume { index, batches, last_batch, mut committer } =
        Volume::open(&env, disk.clone(), superblock, PAGE_CACHE_BYTES).await?;
    let member = Rc::new(Member::recover(Rows::new(index), &batches, last_batch, S::APPLY)?);
    drop(batches);
    committer.checkpoint(&*member).await?;

    let registration = std::cell::OnceCell::new();
    let serving = watch::Sender::new(None);
    let mut registering = pin!(
        Registration::take(
            &node,
            device,
            &nids,
            last_batch,
            0,
            Arc::new(Backups::new(disk.device(), superblock))
        )
        .map(|taken| taken.map(|taken| drop(registration.set(taken))))
        .fuse()
    );
    let serve = async {
        let mut stop = pin!(stop);
        let id = member_id(device.replica, device.volume);
        let storage = Storage(member.clone());
        let network = Network { node: node.clone(), target: device.target, member: id, own: member.clone() };
        let raft = Raft::new(
            id,
            Arc::new(config(member.rows.limit_and_used().0)?),
            network,
            storage.clone(),
            storage,
        )
        .await
        .map_err(failed)?;
        // It does nothing until it is served, but the lease that it may owe an earlier leader runs out from here.
        let began = Instant::now();
        // The MGT's members need each other to register.
        if device.target != Target::Mgt {
            tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                is_registered = &mut registering => is_registered?,
            }
        }
        let had_rivals = raft
            .with_raft_state(move |state| {
                state.membership_state.effective().voter_ids().any(|voter| voter != id)
            })
            .await
            .map_err(failed)?;
        let host = Rc::new(Host {
            node: node.clone(),
            group: Group {
                metrics: raft.metrics(),
                raft,
                member: member.clone(),
                device,
                env: env.clone(),
                lease: Rc::default(),
            },
            disk,
            serving: serving.clone(),
            had_rivals,
            votes_from: began + LEADER_LEASE * 11 / 10 * had_rivals.into(),
            heard: Cell::default(),
            lost: Cell::default(),
            incoming: Mutex::default(),
            receiving: RefCell::default(),
            installing: Cell::default(),
        });
        let own = host.clone();
        env.spawn_local(server.serve(move |request| own.dispatch(request)));
        let keep = async {
            if registration.get().is_none() {
                registering.await?;
            }
            // Storing an MGT's mark raises it, so that is told only when the map has changed.
            let told = Cell::new((0, last_batch));
            let mark = || {
                let version = node.cluster.map().version;
                told.update(|old| {
                    if device.target == Target::Mgt && old.0 == version {
                        old
                    } else {
                        (version, member.mark.get())
                    }
                });
                told.get().1
            };
            Err(match registration.get().expect("taken above").keep(mark).await {
                Error::Retired => Error::Retired,
                cause => Error::Io(cause.to_string()),
            })
        };
        let stopped = host.group.raft.wait(None);
        let target_stats = node.target_stats(device.target);
        let unreliable = async {
            let fault = member.rows.fault.wait().await;
            let _ = stopped.metrics(|_| !host.group.is_alone(), "not alone").await;
            fault.clone()
        };
        let outcome = tokio::select! {
            biased;
            () = stop => Ok(()),
            _ = stopped.state(ServerState::Shutdown, "stopped") => Err(host.group.raft.is_initialized().await.err().map_or(Error::NotReady, failed)),
            fault = unreliable => Err(fault),
            () = member.ousted.notified() => Err(Error::Retired),
            never = host.locate_peers(), if device.target == Target::Mgt => match never {},
            outcome = keep => outcome,
            never = target_stats.attend(async || host.health().await) => match never {},
            never = host.watch_device() => match never {},
            never = host.trim_log() => match never {},
            outcome = async { tokio::try_join!(biased; host.join(), host.lead(start)) } => outcome.map(drop),
        };
        member.end_tenure();
        serving.send_replace(None);
        // Otherwise it would lead, and serve nothing, until its last checkpoint is stored.
        host.resign().await;
        outcome
    };
    let mut served = Ok(());
    let ended = Notify::new();
    let until_stopped = async {
        served = under(&env, serve).await;
        ended.notify_one();
        std::future::pending().await
    };
    // The committer does not look at its signal while it waits for the device, and serving must go on then.
    let committed = tokio::select! {
        biased;
        committed = committer.run(&*member, ended.notified()) => committed,
        never = until_stopped => never,
    };
    serving.send_replace(None);
    if let (Ok(()), Ok(()), Some(registration)) = (&committed, &served, registration.get()) {
        registration.leave(member.mark.get()).await;
    }
    committed.and(served)
}

impl<S: Service> Host<S> {
    /// `openraft` counts entries, which small files' data makes large.
    async fn trim_log(&self) -> std::convert::Infallible {
        loop {
            if let Some(last) = self.group.member.surplus().await {
                // Only what is in a snapshot is purged, so this one serves the next turn.
                let _ = self.group.raft.trigger().purge_log(last).await;
                let _ = self.group.raft.trigger().snapshot().await;
            }
        }
    }

    async fn watch_device(&self) -> std::convert::Infallible {
        let Group { raft, member, device, .. } = &self.group;
        loop {
            // If all devices hang, no member would lead better.
            let others_store = member.watchdog.is_hung()
                && self.group.leads()
                && matches!(timeout(TICK, raft.write_blank()).await, Ok(Ok(_)));
            sleep(TICK).await;
            member.watchdog.tick(TICK);
            if others_store && member.watchdog.is_hung() {
                tracing::warn!("{device} hands over, since its device does not answer");
                self.resign().await;
            }
        }
    }

    /// The MGT's members find each other by their own logs. The entry that names one may need it to be committed.
    async fn locate_peers(&self) -> std::convert::Infallible {
        let progress = |now: &openraft::RaftMetrics<_>| (now.last_log_index, now.last_applied);
        loop {
            let seen = progress(&self.group.metrics.borrow_watched());
            if let Some(members) = self.group.member.foresee(S::mgs_members) {
                self.node.cluster.suggest_mgs(members);
            }
            if self.group.raft.wait(None).metrics(|now| progress(now) != seen, "logged").await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Runs a service whenever this member leads.
    async fn lead(&self, start: impl AsyncFn(ServerContext, Group) -> Result<Rc<S>>) -> Result<()> {
        let Group { raft, member, device, .. } = &self.group;
        let mut term = 0;
        loop {
            let elected = raft
                .wait(None)
                .metrics(|now| now.state.is_leader() && now.current_term > term, "elected")
                .await;
            let Ok(elected) = elected else { return std::future::pending().await };
            let (env, tasks) = self.node.env.scope();
            let waiter = raft.wait(None);
            term = elected.current_term;
            let tenure = async {
                while raft.write_blank().await.is_err() {
                    sleep(Duration::from_millis(20)).await;
                }
                let service = start(self.node.within(env.clone()), self.group.clone()).await?;
                self.serving.send_replace(Some((term, env, service)));
                if !self.group.is_alone() {
                    tracing::info!("{device} is the leader");
                }
                tokio::select! {
                    biased;
                    outcome = self.follow_map() => outcome,
                    never = self.stay_in_reach() => match never {},
                }
            };
            tokio::select! {
                biased;
                () = member.hold_tenure(&elected.vote, tasks) => {}
                _ = waiter.metrics(|now| !now.state.is_leader() || now.current_term != term, "deposed") => {}
                outcome = tenure => return outcome,
            }
            member.end_tenure();
            self.group.lease.take();
            self.serving.send_replace(None);
        }
    }

    fn dispatch(self: &Rc<Self>, request: Request) {
        match (self.node.receive(&request), &*self.serving.borrow()) {
            (Err(error), _) => refuse(request, error),
            (Ok((target, _)), _) if target != self.group.device.target => refuse(request, Error::NotReady),
            (Ok((_, Addressee::Replica)), _) => self.node.env.spawn_local(self.clone().answer(request)),
            (Ok(_), Some((_, env, service))) => env.spawn_local(service.clone().answer(request)),
            (Ok(_), None) => refuse(request, Error::NotReady),
        }
    }

    async fn answer(self: Rc<Self>, request: Request) {
        let Some((request, envelope)) = unpack(request, replica::Request::<Peer>::needs) else { return };
        match envelope.request {
            replica::Request::Health(_) => reply::<replica::Health>(request, self.health().await),
            replica::Request::AwaitLead(replica::AwaitLead { known }) => {
                let mut serving = self.serving.subscribe();
                let leads =
                    serving.wait_for(|serving| serving.as_ref().is_some_and(|(term, ..)| *term > known));
                let term =
                    timeout(AWAIT_TIME, leads).await.ok().and_then(|leads| Some(leads.ok()?.as_ref()?.0));
                reply::<replica::AwaitLead>(request, term.ok_or(Error::NotReady));
            }
            replica::Request::Activity(replica::Activity { window }) => reply::<replica::Activity>(
                request,
                Box::pin(self.node.target_stats(envelope.target).watch(window)).await,
            ),
            replica::Request::Members(_) => {
                reply::<replica::Members>(request, Ok(self.node.cluster.mgs_members()))
            }
            replica::Request::Offer(_) => reply::<replica::Offer>(request, Ok(None)),
            replica::Request::Check(_) => {
                let index = self.group.rows().index();
                reply::<replica::Check>(request, self.node.env.blocking(move || index.verify()).await);
            }
            replica::Request::Peer(peer) => {
                let _timer = self.node.target_stats(envelope.target).meter.begin(Op::Replicate);
                self.answer_peer(request, peer).await
            }
        }
    }

    async fn health(&self) -> Result<Health> {
        let Group { member, metrics, .. } = &self.group;
        let mut health = Health::default();
        let service = self.serving.borrow().as_ref().map(|(.., service)| service.clone());
        let leads = self.group.leads();
        let (term, votes, applied) = {
            let now = metrics.borrow_watched();
            let votes = now.membership_config.voter_ids().any(|voter| voter == now.id);
            (now.current_term, votes, now.last_applied.map_or(0, |last| last.index))
        };
        let waiting = |cause: &str| Condition::Waiting(cause.into());
        let heard = self.heard.get();
        health.role = if leads {
            Role::Leader
        } else if votes {
            Role::Follower
        } else {
            Role::Joining
        };
        let receiving = self.receiving.borrow().clone();
        health.condition = match heard.filter(|(when, _)| when.elapsed() < 2 * LEADER_LEASE) {
            _ if member.watchdog.is_hung() => waiting("its device does not answer"),
            _ if leads && self.group.confirm().await.is_err() => waiting("it cannot reach a majority"),
            _ if leads && service.is_none() => waiting("it is taking over"),
            _ if leads => Condition::InSync,
            None => waiting("it hears from no leader"),
            Some((_, committed)) if votes && applied + MAX_LAG >= committed && receiving.is_none() => {
                Condition::InSync
            }
            Some((_, committed)) => receiving.unwrap_or(Condition::resyncing(applied, committed)),
        };
        (health.total_bytes, health.used_bytes) = member.rows.limit_and_used();
        health.available_bytes = health.total_bytes.saturating_sub(health.used_bytes);
        health.engine = self.disk.engine().into();
        health.sector_size = self.disk.device().sector_size();
        let counters = [
            ("commits", member.commits.get()),
            ("term", term),
            ("last_entry_term", member.last_entry().map_or(0, |last| last.term)),
            ("last_entry", member.last_entry().map_or(0, |last| last.index)),
            ("log_entries", member.log_len()),
            ("snapshots_installed", member.installed.get()),
        ];
        health.counters.extend(counters.map(|(name, count)| (name.into(), count)));
        S::describe(&member.rows, service.as_deref(), &mut health).map(|()| health)
    }
}
