//! A kernel that keeps names and attributes for as long as it is told to never answers with what has changed.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sheen_client::gateway::{ClientExt, ConfigExt, Kernel, LendingExt, PagesExt};
use sheen_client::{Attr, Error, Fid, Namespace, Node, OpenOptions, RenameMode, Result, SetAttr, StripeSpec};
use sheen_lnet::Lane;
use sheen_proto::loan::NAME_TIME;
use sheen_proto::mds::{self, LEASE_TIME};
use tokio::time::{Instant, sleep};

use super::storms::rest;
use super::{Host, MDT, Shape, World, seeds, simulate, simulate_shape};

type Entry = (Fid, Vec<u8>);

#[derive(Default)]
struct Caches {
    attributes: Mutex<BTreeMap<Fid, (Attr, Instant)>>,
    names: Mutex<BTreeMap<Entry, (Fid, Instant)>>,
    paged: Mutex<BTreeSet<Fid>>,
}

impl Kernel for Caches {
    fn drop_attributes(&self, fid: Fid) -> bool {
        self.attributes.lock().unwrap().remove(&fid);
        true
    }

    fn drop_name(&self, directory: Fid, name: &[u8]) {
        self.names.lock().unwrap().remove(&(directory, name.to_vec()));
    }

    fn drop_pages(&self, fid: Fid) {
        self.paged.lock().unwrap().remove(&fid);
    }

    fn raise_size(&self, _: Fid, _: u64) {}

    fn lower_size(&self, _: Fid, _: u64) {}

    fn twin_budget(&self) -> usize {
        0
    }
}

struct Mount {
    host: Host,
    namespace: Namespace,
    caches: Arc<Caches>,
    /// How many calls the kernel has answered alone.
    hits: Cell<u64>,
}

impl Mount {
    async fn new(world: &World) -> Self {
        let host = world.host_with(|config| config.for_mount().log_names()).await;
        let caches = Arc::<Caches>::default();
        host.client.attach_kernel(caches.clone());
        Self { namespace: host.client.namespace(), host, caches, hits: Cell::new(0) }
    }

    fn cached_name(&self, entry: &Entry) -> Option<Fid> {
        let names = self.caches.names.lock().unwrap();
        names.get(entry).filter(|(_, end)| Instant::now() < *end).map(|(fid, _)| *fid)
    }

    fn cached_attr(&self, fid: Fid) -> Option<Attr> {
        let attributes = self.caches.attributes.lock().unwrap();
        attributes.get(&fid).filter(|(_, end)| Instant::now() < *end).map(|(attr, _)| attr.clone())
    }

    /// As Linux, it first needs the directory's permissions.
    async fn stat(&self, entry @ (directory, name): &Entry) -> Result<Attr> {
        if self.cached_attr(*directory).is_none() {
            self.keep(&self.namespace.attr(*directory).await?);
        }
        let attr = match self.cached_name(entry).map(|fid| (fid, self.cached_attr(fid))) {
            Some((_, Some(attr))) => {
                self.hits.update(|hits| hits + 1);
                return Ok(attr);
            }
            Some((fid, None)) => self.namespace.attr(fid).await?,
            None => {
                let attr = self.namespace.lookup(*directory, name).await?;
                let end = Instant::now() + self.namespace.lend_name(*directory, name, attr.fid);
                self.caches.names.lock().unwrap().insert(entry.clone(), (attr.fid, end));
                attr
            }
        };
        self.keep(&attr);
        Ok(attr)
    }

    fn keep(&self, attr: &Attr) {
        let end = Instant::now() + self.namespace.lend_attributes(attr);
        self.caches.attributes.lock().unwrap().insert(attr.fid, (attr.clone(), end));
    }

    /// As Linux, it keeps the old name's time for the new one.
    async fn rename(&self, from: &Entry, to: &Entry) -> Result<()> {
        let [old, new] = [from, to].map(|(directory, name)| (*directory, &name[..]));
        let _withheld = self.namespace.move_loan(old, new).await?;
        self.namespace.rename(old, new, RenameMode::Replace).await?;
        let mut names = self.caches.names.lock().unwrap();
        let moved = names.remove(from);
        names.remove(to);
        names.extend(moved.map(|moved| (to.clone(), moved)));
        Ok(())
    }
}

fn chmod(mode: u16) -> SetAttr {
    let mut set = SetAttr::default();
    set.mode = Some(mode);
    set
}

/// `other` and the mount itself change names and inodes, and the mount then shows what `other` sees. Returns the kernel's hits.
pub(super) async fn change_and_look(world: &World, other: &Host, done: &Cell<bool>) -> u64 {
    let mount = Mount::new(world).await;
    let names = other.client.namespace();
    let mut hits = 0;
    // A directory in which a lent name has changed lends none for a while, so each serves for a few changes only.
    for round in (0..).take_while(|_| !done.get()) {
        let mdts = world.shape.mdts;
        let directories = [format!("near{round}"), format!("far{round}")];
        let near = other.place(Fid::ROOT, &directories[0], 0, 1).await;
        let far = other.place(Fid::ROOT, &directories[1], mdts - 1, [1, mdts][world.below(2)]).await;
        let entries = [(near, b"a".to_vec()), (near, b"b".to_vec()), (far, b"a".to_vec())];
        for _ in 0..8 {
            let [from, to] = [(); 2].map(|()| &entries[world.below(3)]);
            let (directory, name) = (from.0, &from.1[..]);
            let changer = [&names, &mount.namespace][world.below(2)];
            let outcome = match (names.lookup(directory, name).await, world.below(6)) {
                (Err(_), _) => {
                    names.make(directory, name, 0o644, Node::File(StripeSpec::default())).await.map(drop)
                }
                (Ok(attr), 0) => changer.set_attr(attr.fid, chmod(attr.mode ^ 0o004), None).await.map(drop),
                (Ok(attr), 1) => {
                    let file = changer.open(attr.fid, &super::writing()).await.unwrap().1;
                    file.append(&vec![1; [10, 70_000][world.below(2)]]).await.and(file.close().await)
                }
                (_, 2) => names.unlink(directory, name).await.map(drop),
                (_, 3) => names.rename((directory, name), (to.0, &to.1), RenameMode::Replace).await,
                _ if from != to => mount.rename(from, to).await,
                _ => Ok(()),
            };
            outcome.unwrap();
            for entry in [&entries, &entries].into_iter().flatten().filter(|_| world.below(4) > 0) {
                let seen = |attr: Attr| (attr.fid, attr.mode, attr.size, attr.nlink);
                let shown = mount.stat(entry).await.map(seen);
                assert_eq!(shown, names.lookup(entry.0, &entry.1).await.map(seen), "{entry:?}");
            }
            rest(world, [1, 20, 700][world.below(3)]).await;
        }
        for (directory, name) in &entries {
            assert!(matches!(names.unlink(*directory, name).await, Ok(_) | Err(Error::NotFound)));
        }
        for directory in directories {
            other.client.remove_dir(directory).await.unwrap();
        }
        hits += mount.hits.take();
    }
    mount.host.client.shutdown().await.unwrap();
    hits
}

#[test]
fn a_kernel_answers_alone_and_never_with_what_has_changed() {
    for seed in seeds("0..20") {
        let shape = Shape { mdts: [1, 4][usize::from(seed % 2 == 1)], drift: true, ..Shape::PLAIN };
        simulate_shape(shape, seed, async |world| {
            let done = Cell::new(false);
            let other =
                world.host_with(|config| if seed % 4 < 2 { config } else { config.log_names() }).await;
            let end = async {
                sleep(Duration::from_secs(20)).await;
                done.set(true);
            };
            let (hits, ()) = tokio::join!(biased; change_and_look(world, &other, &done), end);
            assert!(hits > 20, "seed {seed}: only {hits} calls were answered by the kernel");
        });
    }
}

#[test]
fn mounts_that_rename_onto_one_name_soon_stop_waiting_out_each_others_loans() {
    for (seed, has_own_directory) in seeds("0..4").flat_map(|seed| [(seed, false), (seed, true)]) {
        simulate_shape(Shape { mdts: 4, ..Shape::PLAIN }, seed, async |world| {
            let host = world.host().await;
            let shared = (host.place(Fid::ROOT, "shared", 0, 4).await, b"latest".to_vec());
            let mounts = [Mount::new(world).await, Mount::new(world).await];
            let churn = async |mount: &Mount, who: &str| {
                let directory =
                    if has_own_directory { mount.host.place(Fid::ROOT, who, 0, 1).await } else { shared.0 };
                let mut waits = 0;
                for number in 0..40 {
                    let own = (directory, format!("{who}{number}").into_bytes());
                    mount
                        .namespace
                        .make(own.0, &own.1, 0o644, Node::File(StripeSpec::default()))
                        .await
                        .unwrap();
                    mount.stat(&own).await.unwrap();
                    let began = Instant::now();
                    mount.rename(&own, &shared).await.unwrap();
                    waits += usize::from(began.elapsed() > NAME_TIME / 2);
                }
                waits
            };
            let jobs = mounts.iter().cycle().zip(["a", "b", "c", "d"]).map(|(mount, who)| churn(mount, who));
            let waits: usize = futures_util::future::join_all(jobs).await.into_iter().sum();
            assert!(waits <= 16, "seed {seed}: {waits} of 160 renames waited");
        });
    }
}

/// Has a kernel keep a directory's name and attributes, does `upset`, and has another client move the directory.
/// Returns how long all that took.
fn assert_dropped_before_a_change(upset: impl AsyncFnOnce(&World, &Mount)) -> Duration {
    simulate(1, async |world| {
        let mount = Mount::new(world).await;
        let fid = mount.host.client.create_dir("d").await.unwrap().fid;
        let other = world.host().await;
        let entry = (Fid::ROOT, b"d".to_vec());
        mount.stat(&entry).await.unwrap();
        assert!(mount.cached_name(&entry).is_some() && mount.cached_attr(fid).is_some());
        let began = Instant::now();
        upset(world, &mount).await;
        other.client.rename("d", "e").await.unwrap();
        assert!(mount.cached_name(&entry).is_none() && mount.cached_attr(fid).is_none());
        began.elapsed()
    })
}

#[test]
fn the_kernel_of_a_mount_that_is_cut_off_stops_answering_before_a_change_returns() {
    assert_dropped_before_a_change(async |world, mount| world.partition(&[mount.host.id], world.all()));
}

#[test]
fn a_mount_that_is_cut_off_drops_the_pages_that_it_reads_before_a_write_returns() {
    simulate(1, async |world| {
        let (mount, other) = (Mount::new(world).await, world.host().await);
        other.put_small("f", b"old").await;
        let file = mount.host.client.open("f", &OpenOptions::new().read(true)).await.unwrap();
        file.read_pages(4096, 0).await.unwrap();
        mount.caches.paged.lock().unwrap().insert(file.fid());
        sleep(3 * LEASE_TIME).await;
        assert_eq!(mount.caches.paged.lock().unwrap().len(), 1);
        world.partition(&[mount.host.id], world.all());
        other.put_small("f", b"new").await;
        assert!(mount.caches.paged.lock().unwrap().is_empty());
    });
}

#[test]
fn a_restarted_mds_changes_nothing_that_a_kernel_has_from_before() {
    assert_dropped_before_a_change(async |world, _| {
        world.kill(super::MDS);
        world.start(super::MDS);
    });
}

#[test]
fn an_evicted_mounts_kernel_stops_answering_first_and_only_a_frozen_one_takes_its_lease() {
    for is_frozen in [false, true] {
        let took = assert_dropped_before_a_change(async |world, mount| {
            if is_frozen {
                mount.host.process.freeze(3 * LEASE_TIME);
            }
            let admin = world.node(99).cluster;
            for report in admin.call(MDT, Lane::Normal, &mds::Sessions { after: None }).await.unwrap() {
                admin.call(MDT, Lane::Normal, &mds::Evict { session: report.session }).await.unwrap();
            }
        });
        assert!(took < if is_frozen { LEASE_TIME * 11 / 10 } else { LEASE_TIME / 5 }, "{took:?}");
    }
}
