//! The namespace log: a client that works alone, while others look, snapshots are taken, and servers or it itself fail.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use sheen_client::gateway::{ClientExt, ConfigExt, FileExt};
use sheen_client::{
    Attr, Error, Fid, FileKind, Node, OpenOptions, SetAttr, SetTime, StripeSpec, Timestamp, XattrMode,
};
use sheen_proto::inode::Credentials;
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{Instant, sleep, timeout};

use super::storms::rest;
use super::{Host, MDS, MDT, Shape, World, fault_injector, seeds, simulate, simulate_shape, small};
use crate::noise;

/// Half of it fits in an inode. One write of it is atomic.
const LARGEST_FILE: usize = 120_000;

/// Each path's kind and data.
type State = BTreeMap<String, (FileKind, Vec<u8>)>;

/// A logging client that makes random changes below `top`, and every state that those have gone through.
pub(super) struct Worker<'a> {
    world: &'a World,
    host: Host,
    top: String,
    largest_file: usize,
    states: RefCell<Vec<State>>,
    /// The latest state whose call has returned, and the latest that has been promised to be durable.
    returned: Cell<usize>,
    durable: Cell<usize>,
}

fn chmod(mode: u16) -> SetAttr {
    let mut set = SetAttr::default();
    set.mode = Some(mode);
    set
}

impl<'a> Worker<'a> {
    /// It works in a directory on each of `mdts`.
    pub(super) async fn new(world: &'a World, top: &str, mdts: &[u16], largest_file: usize) -> Self {
        let host = world.logging_host().await;
        let fid = host.place(Fid::ROOT, top, 0, 1).await;
        let mut first = State::new();
        for (number, mdt) in mdts.iter().enumerate() {
            host.place(fid, &number.to_string(), *mdt, 1).await;
            first.insert(format!("/{number}"), (FileKind::Directory, Vec::new()));
        }
        let states = RefCell::new(vec![first]);
        Self {
            world,
            host,
            top: top.into(),
            largest_file,
            states,
            returned: Cell::new(0),
            durable: Cell::new(0),
        }
    }

    fn state(&self) -> State {
        self.states.borrow().last().unwrap().clone()
    }

    async fn seen_by(&self, host: &Host, root: &str) -> State {
        let picture = host.picture(&format!("{root}/{}", self.top)).await;
        picture.into_iter().map(|(path, (kind, _, data))| (path, (kind, data))).collect()
    }

    /// Makes `call`, which does `change`.
    async fn call<T>(
        &self,
        change: impl FnOnce(&mut State),
        call: impl Future<Output = sheen_client::Result<T>>,
    ) -> T {
        let mut state = self.state();
        change(&mut state);
        self.states.borrow_mut().push(state);
        let outcome = call.await.unwrap();
        self.returned.set(self.states.borrow().len() - 1);
        outcome
    }

    fn promise(&self) {
        self.durable.set(self.returned.get());
    }

    fn pick(&self, wanted: impl Fn(FileKind) -> bool) -> Option<String> {
        let paths: Vec<_> = self.state().into_iter().filter(|(_, (kind, _))| wanted(*kind)).collect();
        paths.get(self.world.below(paths.len().max(1))).map(|(path, _)| path.clone())
    }

    /// There are few names, so each is made and removed again and again.
    async fn step(&self) {
        let Self { world, host: Host { client, .. }, .. } = self;
        let names = client.namespace();
        let full = |path: &str| format!("{}{path}", self.top);
        let directory = self.pick(|kind| kind == FileKind::Directory).unwrap();
        let name = ["a", "b", "c"][world.below(3)];
        let path = format!("{directory}/{name}");
        let parent = client.metadata(full(&directory)).await.unwrap().fid;
        let add = |kind| {
            let path = path.clone();
            move |state: &mut State| _ = state.insert(path, (kind, Vec::new()))
        };
        let remove = |state: &mut State| _ = state.remove(&path);
        let state = self.state();
        let other = self.pick(|kind| kind == FileKind::File);
        match (state.get(&path).map(|(kind, _)| *kind), world.below(12), other) {
            (Some(FileKind::Directory), ..)
                if state.keys().any(|below| below.starts_with(&format!("{path}/"))) =>
            {
                assert_eq!(client.remove_dir(full(&path)).await, Err(Error::NotEmpty));
            }
            (Some(FileKind::Directory), ..) => self.call(remove, client.remove_dir(full(&path))).await,
            (Some(_), 0, _) => assert_eq!(client.create_dir(full(&path)).await.err(), Some(Error::Exists)),
            (Some(_), ..) => self.call(remove, client.remove_file(full(&path))).await,
            (None, 0..3, _) if state.len() < 12 => {
                self.call(add(FileKind::Directory), client.create_dir(full(&path))).await;
            }
            (None, 3 | 4, _) => {
                let link = names.make(parent, name.as_bytes(), 0o777, Node::Symlink(b"target".to_vec()));
                self.call(add(FileKind::Symlink), link).await;
            }
            (None, 5, Some(from)) => {
                let moved = |state: &mut State| {
                    let moved = state.remove(&from).unwrap();
                    state.insert(path.clone(), moved);
                };
                self.call(moved, client.rename(full(&from), full(&path))).await;
                self.promise();
            }
            (None, 6, Some(from)) => {
                let fid = client.metadata(full(&from)).await.unwrap().fid;
                let linked = |state: &mut State| _ = state.insert(path.clone(), state[&from].clone());
                self.call(linked, names.link(fid, parent, name.as_bytes())).await;
                self.promise();
            }
            (None, 7, _) => {
                client.sync_names().await.unwrap();
                self.promise();
            }
            (None, ..) => {
                let file = self.call(add(FileKind::File), client.open(full(&path), &small())).await;
                let sizes = [0, 100, 2000, self.largest_file / 2, self.largest_file];
                let data = noise(world.env.random(), sizes[world.below(sizes.len())]);
                let fill = async {
                    if world.below(3) == 0 {
                        let again = OpenOptions::new().write(true).truncate(world.below(2) == 0);
                        drop(names.open(file.fid(), &again).await?);
                    }
                    file.write_at(&data, 0).await?;
                    let mut set = chmod([0o600, 0o2755][world.below(2)]);
                    set.gid = [None, Some(7)][world.below(2)];
                    set.mtime =
                        [None, Some(SetTime::Now), Some(SetTime::To(Timestamp::default()))][world.below(3)];
                    if world.below(2) == 0 {
                        names.set_attr(file.fid(), set, Some(&file)).await?;
                    }
                    file.sync().await
                };
                self.call(|state| state.get_mut(&path).unwrap().1.clone_from(&data), fill).await;
                self.promise();
                if world.below(4) == 0 {
                    self.call(remove, client.remove_file(full(&path))).await;
                }
                file.close().await.unwrap();
            }
        }
    }

    async fn work(&self, done: &Cell<bool>) {
        while !done.get() {
            self.step().await;
            if self.world.below(4) == 0 {
                rest(self.world, [3, 20, 400][self.world.below(3)]).await;
            }
        }
    }

    /// What the worker answers by itself is what the MDS then tells `other`, by a FID or by a path.
    async fn compare(&self, other: &Host) {
        let mut own = Vec::new();
        for path in self.state().into_keys() {
            let (parent, name) =
                self.host.client.parent_and_name(format!("{}{path}", self.top)).await.unwrap();
            own.push((
                parent,
                name.clone(),
                self.host.client.namespace().lookup(parent, &name).await.unwrap(),
            ));
        }
        for (parent, name, attr) in own.into_iter().rev() {
            let names = other.client.namespace();
            let seen = match self.world.below(2) {
                0 => names.attr(attr.fid).await,
                _ => names.lookup(parent, &name).await,
            };
            assert_eq!(seen, Ok(attr));
        }
        assert_eq!(self.seen_by(other, "").await, self.state());
    }

    /// No failure of a server loses anything.
    pub(super) async fn work_and_compare(self, other: &Host, done: &Cell<bool>) {
        while !done.get() {
            for _ in 0..self.world.below(60) {
                self.step().await;
            }
            self.compare(other).await;
            // The directories then rest.
            rest(self.world, [1, 8000][self.world.below(2)]).await;
        }
        self.host.client.shutdown().await.unwrap();
    }

    fn assert_among(&self, seen: &State, first: usize, seed: u64) {
        let states = self.states.borrow();
        let paths =
            |state: &State| Vec::from_iter(state.iter().map(|(path, (_, data))| (path.clone(), data.len())));
        assert!(
            states[first..].contains(seen),
            "seed {seed}: {:?} is none of {:?}",
            paths(seen),
            Vec::from_iter(states[first..].iter().map(paths))
        );
    }
}

#[test]
fn what_a_client_answers_alone_is_what_others_see() {
    for seed in seeds("0..20") {
        simulate_shape(Shape { mdts: 2, drift: true, ..Shape::PLAIN }, seed, async |world| {
            let other = world.host().await;
            let worker = Worker::new(world, "top", &[0, 1], LARGEST_FILE).await;
            let inherited = other.client.metadata("top/1").await.unwrap().fid;
            let names = other.client.namespace();
            names.set_attr(inherited, chmod(0o2775), None).await.unwrap();
            // The owner, a named user, the group, the mask and the others.
            let acl =
                [(1u16, 7u16, u32::MAX), (2, 6, 5), (4, 5, u32::MAX), (16, 7, u32::MAX), (32, 0, u32::MAX)];
            let entries = acl.map(|(tag, bits, id)| {
                [&tag.to_le_bytes()[..], &bits.to_le_bytes(), &id.to_le_bytes()].concat()
            });
            let acl = [2u32.to_le_bytes().to_vec(), entries.concat()].concat();
            names.set_xattr(inherited, b"system.posix_acl_default", &acl, XattrMode::Any).await.unwrap();
            let done = Cell::new(false);
            let end = async {
                sleep(Duration::from_secs(30)).await;
                done.set(true);
            };
            tokio::join!(biased; worker.work_and_compare(&other, &done), end);
            other.assert_nothing_leaks().await;
        });
    }
}

#[test]
fn a_dead_client_leaves_a_prefix_with_all_that_it_has_closed_synced_or_renamed() {
    let mut cut_short = 0;
    for seed in seeds("0..60") {
        let shape = Shape { members: [1, 3][usize::from(seed % 2 == 1)], copies: [2; 3], ..Shape::PLAIN };
        cut_short += simulate_shape(shape, seed, async |world| {
            let others = [world.host().await];
            let worker = Worker::new(world, "top", &[0], LARGEST_FILE).await;
            let steps = async {
                for _ in 0..world.below(80) {
                    worker.step().await;
                }
            };
            // It dies between two calls, or within one.
            let life = async {
                let _ = timeout(Duration::from_millis(1 << world.below(13)), steps).await;
                rest(world, [1, 8][world.below(2)]).await;
                worker.host.process.kill();
            };
            let faults = async {
                rest(world, 100).await;
                if seed % 4 > 0 {
                    fault_injector::spell(world, &others).await;
                }
            };
            tokio::join!(biased; life, faults);
            let seen = worker.seen_by(&others[0], "").await;
            worker.assert_among(&seen, worker.durable.get(), seed);
            assert_eq!(others[0].lfsck(false).await, []);
            u32::from(seen != worker.states.borrow()[worker.returned.get()])
        });
    }
    assert!(cut_short > 0 || seeds("0..60").count() < 60, "no death has cost a record");
}

#[test]
fn a_snapshot_has_a_prefix_of_the_logs_of_all_mdts_with_every_call_before_it() {
    for seed in seeds("0..20") {
        simulate_shape(Shape { mdts: 2, ..Shape::PLAIN }, seed, async |world| {
            let other = world.host().await;
            let worker = Worker::new(world, "top", &[0, 1], LARGEST_FILE).await;
            let done = Cell::new(false);
            let take = async {
                for number in 0..8 {
                    rest(world, 400).await;
                    if world.below(6) == 0 {
                        let server = MDS + world.below(2);
                        world.kill(server);
                        world.start(server);
                    }
                    let first = worker.returned.get();
                    let snapshot = other.take(&number.to_string()).await;
                    worker.assert_among(&worker.seen_by(&other, &snapshot).await, first, seed);
                }
                done.set(true);
            };
            tokio::join!(biased; worker.work(&done), take);
        });
    }
}

#[test]
fn a_snapshot_waits_for_a_log_that_is_held_up() {
    simulate(1, async |world| {
        let (host, other) = (world.logging_host().await, world.host().await);
        host.client.create_dir("d").await.unwrap();
        host.put_small("d/first", b"").await;
        host.client.sync_names().await.unwrap();
        let began = Instant::now();
        host.client.create_dir("d/unsent").await.unwrap();
        assert_eq!(began.elapsed(), Duration::ZERO, "it was not logged");
        host.process.freeze(LEASE_TIME / 2);
        other.take("s").await;
        other.client.metadata(".snapshots/s/d/unsent").await.unwrap();
    });
}

#[test]
fn a_cached_listing_shows_the_clients_own_logged_changes() {
    simulate(1, async |world| {
        let host = world.logging_host().await;
        host.client.create_dir("d").await.unwrap();
        for count in 1..4 {
            host.client.create_dir(format!("d/{count}")).await.unwrap();
            for _ in 0..3 {
                assert_eq!(host.client.read_dir("d").await.unwrap().len(), count);
            }
        }
    });
}

#[test]
fn a_new_file_is_one_request_and_one_commit_and_removals_share_theirs() {
    simulate(1, async |world| {
        let host = world.logging_host().await;
        let directory = host.client.create_dir("d").await.unwrap().fid;
        host.put_small("d/first", b"data").await;
        let cost = async |work: std::pin::Pin<&mut dyn Future<Output = ()>>| {
            let counts = async || host.health(MDT).await.counters;
            let before = counts().await;
            work.await;
            host.client.sync_names().await.unwrap();
            let after = counts().await;
            ["requests", "last_entry"].map(|name| after[name] - before[name])
        };
        let make = async {
            for number in 0..100 {
                host.client.create_dir(format!("d/{number}")).await.unwrap();
                let file = host.client.open(format!("d/{number}/f"), &small()).await.unwrap();
                file.write_at(b"data", 0).await.unwrap();
                host.client.namespace().set_attr(file.fid(), chmod(0o600), Some(&file)).await.unwrap();
                file.close().await.unwrap();
                assert_eq!(host.read(&format!("d/{number}/f")).await.unwrap(), b"data");
            }
        };
        // The small MDT gives out few FIDs at a time.
        let [requests, commits] = cost(std::pin::pin!(make)).await;
        assert!((100..125).contains(&requests) && (100..115).contains(&commits), "{requests}, {commits}");
        let outgrow = async {
            for number in 0..20 {
                let file = host.client.open(format!("d/large{number}"), &small()).await.unwrap();
                file.write_at(&noise(1, LARGEST_FILE), 0).await.unwrap();
                host.client.namespace().set_attr(file.fid(), chmod(0o600), Some(&file)).await.unwrap();
                let fid = file.fid();
                file.close().await.unwrap();
                let name = format!("link{number}");
                host.client.namespace().link(fid, directory, name.as_bytes()).await.unwrap();
            }
        };
        // One gives the file objects, one has its mode, and one its close and the link.
        let [requests, commits] = cost(std::pin::pin!(outgrow)).await;
        assert!((60..68).contains(&requests) && (60..64).contains(&commits), "{requests}, {commits}");
        let install = async {
            for number in 0..20 {
                let made = host.client.open("d/temporary", &small()).await.unwrap();
                let again = OpenOptions::new().write(true).truncate(true);
                let file = host.client.open("d/temporary", &again).await.unwrap();
                file.write_at(b"data", 0).await.unwrap();
                file.close().await.and(made.close().await).unwrap();
                host.client.rename("d/temporary", format!("d/installed{number}")).await.unwrap();
            }
        };
        // As package managers do it: one has the file, and one its close and the rename.
        let [requests, commits] = cost(std::pin::pin!(install)).await;
        assert!((40..48).contains(&requests) && (40..44).contains(&commits), "{requests}, {commits}");
        let remove = async {
            for number in 0..100 {
                host.client.remove_file(format!("d/{number}/f")).await.unwrap();
                host.client.remove_dir(format!("d/{number}")).await.unwrap();
            }
        };
        let [requests, commits] = cost(std::pin::pin!(remove)).await;
        assert!(requests < 10 && commits < 10, "{requests}, {commits}");
    });
}

/// Has a client log some changes and freeze before it sends them. `other` then does `meanwhile`.
fn frozen_with_a_log(
    restarts: bool,
    meanwhile: impl AsyncFnOnce(&Host),
    check: impl AsyncFnOnce(&Host, sheen_client::Result<Attr>, sheen_client::Result<()>),
) {
    simulate(1, async |world| {
        let (host, other) = (world.logging_host().await, world.host().await);
        host.client.create_dir("d").await.unwrap();
        host.put_small("d/old", b"old").await;
        let early = host.client.open("d/early", &small()).await.unwrap();
        let large = host.client.open("d/large", &small()).await.unwrap();
        large.write_at(&noise(1, LARGEST_FILE), 0).await.unwrap();
        host.client.sync_names().await.unwrap();
        sleep(Duration::from_millis(100)).await;

        host.client.remove_file("d/old").await.unwrap();
        host.client.create_dir("d/directory").await.unwrap();
        let mut set = SetAttr::default();
        set.mtime = Some(SetTime::To(Timestamp::default()));
        let began = Instant::now();
        for file in [&early, &large] {
            host.client.namespace().set_attr(file.fid(), set.clone(), None).await.unwrap();
        }
        assert_eq!(began.elapsed(), Duration::ZERO, "they were not logged");
        let file = host.client.open("d/new", &small()).await.unwrap();
        file.write_at(b"frozen", 0).await.unwrap();
        host.process.freeze(3 * LEASE_TIME);
        assert_eq!(other.client.read_dir("d").await.unwrap().len(), 3);
        assert_eq!(other.client.metadata("d/large").await.unwrap().size, LARGEST_FILE as u64);
        if restarts {
            world.kill(MDS);
            world.start(MDS);
        }
        meanwhile(&other).await;
        sleep(3 * LEASE_TIME).await;
        let closed = file.close().await.and(other.client.metadata("d/new").await);
        let names = host.client.namespace();
        names.sync_dir(Fid::ROOT).await.unwrap();
        let synced = names.sync_dir(host.client.metadata("d").await.unwrap().fid).await;
        assert_eq!(host.client.sync_names().await, synced);
        check(&other, closed, synced).await;
        drop((early, large));
        other.assert_nothing_leaks().await;
    });
}

#[test]
fn a_frozen_clients_log_lands_when_it_returns() {
    for restarts in [false, true] {
        let unrelated = async |other: &Host| other.put_small("d/unrelated", b"").await;
        frozen_with_a_log(restarts, unrelated, async |other, closed, synced| {
            assert_eq!((closed.map(|attr| attr.size), synced), (Ok(6), Ok(())));
            for path in ["d/early", "d/large"] {
                assert_eq!(other.client.metadata(path).await.unwrap().mtime, Timestamp::default());
            }
            let paths = Vec::from_iter(other.picture("d").await.into_keys());
            assert_eq!(paths, ["/directory", "/early", "/large", "/new", "/unrelated"]);
        });
    }
}

#[test]
fn a_frozen_clients_log_never_undoes_what_another_has_done_since() {
    const PATHS: [&str; 4] = ["d/old", "d/new", "d/early", "d/large"];
    for replaces in [false, true] {
        let overtake = async |other: &Host| {
            if replaces {
                other.client.remove_file("d/old").await.unwrap();
            }
            for path in PATHS {
                other.put_small(path, b"later").await;
            }
        };
        frozen_with_a_log(false, overtake, async |other, closed, synced| {
            assert!(closed.is_err() && matches!(synced, Err(Error::Io(_))), "{closed:?}, {synced:?}");
            for path in PATHS {
                let data = other.read(path).await.unwrap();
                let rest = if path == "d/large" { noise(1, LARGEST_FILE).split_off(5) } else { Vec::new() };
                assert!(data == [b"later", &rest[..]].concat(), "{path}");
                assert_ne!(other.client.metadata(path).await.unwrap().mtime, Timestamp::default());
            }
            other.client.metadata("d/directory").await.unwrap();
        });
    }
}

#[test]
fn a_second_open_of_a_new_file_checks_permissions_and_truncates() {
    simulate(1, async |world| {
        let host = world.logging_host().await;
        host.client.create_dir("d").await.unwrap();
        let file = host.client.open("d/f", &small().mode(0o600)).await.unwrap();
        let again = OpenOptions::new().write(true).truncate(true);
        let stranger = host.client.namespace_for(Credentials { uid: 7, gid: 7, groups: Vec::new() });
        assert_eq!(stranger.open(file.fid(), &again).await.err(), Some(Error::Access));
        file.write_at(b"data", 0).await.unwrap();
        let (attr, _emptied) = host.client.namespace().open(file.fid(), &again).await.unwrap();
        assert_eq!((attr.size, file.size().await), (0, Ok(0)));
    });
}

#[test]
fn an_idle_client_that_dies_holds_up_no_reader() {
    simulate(1, async |world| {
        let (host, other) = (world.logging_host().await, world.host().await);
        host.client.create_dir("d").await.unwrap();
        host.client.create_dir("d/e").await.unwrap();
        sleep(Duration::from_secs(2)).await;
        host.process.kill();
        let began = Instant::now();
        other.client.metadata("d/e").await.unwrap();
        assert!(began.elapsed() < Duration::from_millis(100));
    });
}

#[test]
fn new_files_follow_a_default_layout_as_soon_as_it_is_set() {
    simulate_shape(Shape { mdts: 2, ..Shape::PLAIN }, 1, async |world| {
        let (host, other) = (world.logging_host().await, world.host().await);
        let directory = host.place(Fid::ROOT, "d", 1, 1).await;
        let steps = [(&other, Fid::ROOT, 0), (&host, directory, 100), (&host, directory, 0)];
        host.put_small("d/first", b"").await;
        for (number, (setter, fid, limit)) in steps.into_iter().enumerate() {
            let mut stripe = StripeSpec::default();
            stripe.small_limit = Some(limit);
            setter.client.namespace().set_default_stripe(fid, stripe).await.unwrap();
            let file = host.client.open(format!("d/{number}"), &small()).await.unwrap();
            assert_eq!(file.layout().is_some(), limit == 0);
        }
    });
}

#[test]
fn a_filling_mdt_refuses_a_call_and_never_a_record() {
    simulate(1, async |world| {
        let host = world.logging_host().await;
        host.client.create_dir("d").await.unwrap();
        let directory = host.client.metadata("d").await.unwrap().fid;
        let names = host.client.namespace();
        let mut made = 0;
        let refusal = loop {
            let link = Node::Symlink(vec![b'x'; 4000]);
            match names.make(directory, made.to_string().as_bytes(), 0o777, link).await {
                Ok(_) => made += 1,
                Err(error) => break error,
            }
        };
        assert_eq!((refusal, host.client.sync_names().await), (Error::NoSpace, Ok(())));
        assert_eq!(world.host().await.client.read_dir("d").await.unwrap().len(), made);
    });
}

#[test]
fn a_lazy_close_waits_for_no_server_and_a_rename_waits_for_its_data() {
    for size in [100, 300_000] {
        simulate(1, async |world| {
            let host = world.host_with(|config| config.log_names().lazy_close()).await;
            host.client.create_dir("d").await.unwrap();
            let file = host.client.open("d/f", &OpenOptions::new().write(true).create(true)).await.unwrap();
            file.write_at(&noise(1, size), 0).await.unwrap();
            let began = Instant::now();
            file.close_descriptor(1).await.unwrap();
            assert_eq!(began.elapsed(), Duration::ZERO);
            host.client.rename("d/f", "d/g").await.unwrap();
            host.process.kill();
            assert!(world.host().await.read("d/g").await.unwrap() == noise(1, size));
        });
    }
}
