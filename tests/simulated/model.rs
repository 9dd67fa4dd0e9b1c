//! Several clients take turns at random calls while servers crash. Every result must be the one
//! that a plain map of byte vectors gives.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use sheen_client::{Error, File, OpenOptions, OstIndex, Seek, StripeCount, StripeSpec};
use tokio::time::{Instant, sleep};

use super::{Host, MDT, World, seeds, simulate};
use crate::noise;

type Contents = Rc<RefCell<Vec<u8>>>;

struct Handle {
    file: File,
    contents: Contents,
    writable: bool,
    position: usize,
}

pub(super) struct Run<'a> {
    world: &'a World,
    hosts: &'a [Host],
    max_size: usize,
    /// What the path of each of its files starts with.
    prefix: &'a str,
    names: BTreeMap<String, Contents>,
    handles: Vec<Handle>,
}

impl<'a> Run<'a> {
    pub(super) fn new(world: &'a World, hosts: &'a [Host], prefix: &'a str, max_size: usize) -> Self {
        Self { world, hosts, max_size, prefix, names: BTreeMap::new(), handles: Vec::new() }
    }

    pub(super) async fn step(&mut self, what: &str) {
        if self.handles.is_empty() || self.world.below(6) == 0 {
            self.by_name(what).await
        } else {
            self.by_handle(what).await
        }
    }

    /// Syncs every file, and returns what each name has.
    pub(super) async fn settle(&self) -> BTreeMap<String, Vec<u8>> {
        try_join_all(self.handles.iter().map(|handle| handle.file.sync())).await.unwrap();
        // A handle that was dropped writes back in its own time, unless it is recalled.
        for (name, host) in self.names.keys().flat_map(|name| self.hosts.iter().map(move |host| (name, host)))
        {
            host.client.open(name, &OpenOptions::new()).await.unwrap().close().await.unwrap();
        }
        self.names.iter().map(|(name, contents)| (name.clone(), contents.borrow().clone())).collect()
    }

    /// Closes every file, and has every host read it.
    pub(super) async fn finish(&mut self) {
        self.handles.clear();
        for ((name, contents), host) in
            self.names.iter().flat_map(|file| self.hosts.iter().map(move |host| (file, host)))
        {
            assert!(host.read(name).await.unwrap() == *contents.borrow(), "{name} at the end");
        }
    }
    fn length(&self) -> usize {
        1 + self.world.below([10, 5000, self.max_size / 12, self.max_size / 2][self.world.below(4)])
    }

    async fn by_name(&mut self, what: &str) {
        let world = self.world;
        let client = &self.hosts[self.world.below(self.hosts.len())].client;
        let [name, other] = [(); 2].map(|()| format!("{}{}", self.prefix, world.below(3)));
        let known = self.names.get(&name).cloned().ok_or(Error::NotFound);
        match world.below(10) {
            0 => assert_eq!(
                client.remove_file(&name).await,
                known.map(|_| drop(self.names.remove(&name))),
                "{what}"
            ),
            1 => {
                assert_eq!(client.rename(&name, &other).await, known.map(drop), "{what}");
                self.names.remove(&name).map(|contents| self.names.insert(other, contents));
            }
            2..4 => assert_eq!(
                client.metadata(&name).await.map(|attr| attr.size),
                known.map(|contents| contents.borrow().len() as u64),
                "{what}"
            ),
            _ => {
                let writable = world.below(3) > 0;
                let truncate = world.below(8) == 0;
                let mut stripe = StripeSpec::default();
                stripe.size = Some([1, 3, 16][world.below(3)] << 16);
                stripe.count = Some(StripeCount::Exactly([1, 2, 3][world.below(3)]));
                stripe.first_ost = [None, Some(OstIndex(2))][world.below(2)];
                stripe.small_limit = Some([0, 8192, 65_536, 65_536][world.below(4)]);
                let options =
                    OpenOptions::new().write(writable).create(true).truncate(truncate).stripe(stripe);
                let file = client.open(&name, &options).await.expect(what);
                let contents = self.names.entry(name).or_default().clone();
                contents.borrow_mut().retain(|_| !truncate);
                self.handles.push(Handle { file, contents, writable, position: 0 });
            }
        }
    }

    async fn by_handle(&mut self, what: &str) {
        let world = self.world;
        let len = self.length();
        let chosen = self.world.below(self.handles.len());
        // A small file stays in its inode only while its writer is alone.
        let crowded = self.handles.len() > if self.max_size < 65_536 { 1 } else { 3 };
        let Handle { file, contents, writable, position } = &mut self.handles[chosen];
        let size = contents.borrow().len();
        let offset =
            if world.below(2) == 0 { *position } else { world.below(size + 100_000.min(self.max_size / 3)) }
                .min(self.max_size - len);
        *position = offset + len;
        match world.below(24) {
            0..7 if *writable => {
                let data = noise(world.env.random(), len);
                file.write_at(&data, offset as u64).await.expect(what);
                contents.borrow_mut().resize(size.max(offset + len), 0);
                contents.borrow_mut()[offset..][..len].copy_from_slice(&data);
            }
            7..9 if *writable && size + len <= self.max_size => {
                let data = noise(world.env.random(), len);
                assert_eq!(file.append(&data).await, Ok(size as u64), "{what}");
                contents.borrow_mut().extend(data);
            }
            9 if *writable => {
                file.set_len(offset as u64).await.expect(what);
                contents.borrow_mut().resize(offset, 0);
            }
            10 => file.sync().await.expect(what),
            11 => assert_eq!(file.metadata().await.expect(what).size, size as u64, "{what}"),
            12 => drop(self.handles.swap_remove(chosen)),
            kind @ 13..17 if kind == 13 || crowded => {
                self.handles.swap_remove(chosen).file.close().await.expect(what)
            }
            17 if *writable => {
                file.punch_hole(offset as u64..(offset + len) as u64).await.expect(what);
                contents.borrow_mut()[offset.min(size)..size.min(offset + len)].fill(0);
            }
            18 if *writable => {
                file.grow(offset as u64).await.expect(what);
                contents.borrow_mut().resize(size.max(offset), 0);
            }
            // Records with gaps between them, all at once.
            19 if *writable => {
                let data = noise(world.env.random(), len);
                let step = 1 + len / (1 + world.below(40));
                let records = || data.chunks(step).zip((offset..).step_by(step)).step_by(2);
                try_join_all(records().map(|(record, at)| file.write_at(record, at as u64)))
                    .await
                    .expect(what);
                for (record, at) in records() {
                    contents.borrow_mut().resize(size.max(at + record.len()), 0);
                    contents.borrow_mut()[at..][..record.len()].copy_from_slice(record);
                }
            }
            // Zeros may count as data, but data never counts as a hole, and each byte is one or the other.
            20 => {
                let data = file
                    .seek(offset as u64, Seek::Data)
                    .await
                    .expect(what)
                    .map(|at| usize::try_from(at).unwrap());
                let hole = file.seek(offset as u64, Seek::Hole).await.expect(what);
                assert!(
                    contents.borrow()[offset.min(size)..data.unwrap_or(size)].iter().all(|byte| *byte == 0),
                    "{what}"
                );
                assert_eq!(
                    hole.map(|hole| hole == offset as u64),
                    (offset < size).then_some(data != Some(offset)),
                    "{what}"
                );
            }
            _ => {
                let mut found = vec![0xee; len];
                let count = file.read_at(&mut found, offset as u64).await.expect(what);
                assert!(
                    found[..count] == contents.borrow()[offset.min(size)..size.min(offset + len)],
                    "{what}: read {offset}+{len} of {size}"
                );
            }
        }
    }
}

pub(super) async fn misbehave(world: &World, done: &Cell<bool>) {
    while !done.get() {
        sleep(Duration::from_millis(world.env.below(600))).await;
        let server = world.below(world.servers.len());
        match world.below(3) {
            0 => {
                world.network.sever(|| world.below(2) == 0);
                continue;
            }
            1 => world.kill(server),
            _ => world.cut_power(server),
        }
        sleep(Duration::from_millis(world.env.below(300))).await;
        world.start(server);
    }
}

/// Returns a digest of when each call ended and of every disk afterwards, and the number of recalls.
fn run(seed: u64) -> (blake3::Hash, u64) {
    simulate(seed, async |world| {
        let hosts = vec![world.logging_host().await, world.logging_host().await, world.host().await];
        let mut run = Run::new(world, &hosts, "f", if seed % 3 == 2 { 40_000 } else { 2_500_000 });
        let mut trace = blake3::Hasher::new();
        let began = Instant::now();
        let done = Cell::new(seed.is_multiple_of(4));
        let work = async {
            for step in 0..300 {
                run.step(&format!("seed {seed}, step {step}")).await;
                trace.update(&began.elapsed().as_nanos().to_le_bytes());
                sleep(Duration::from_millis([0, 0, 1, 30][world.below(4)])).await;
            }
            done.set(true);
        };
        tokio::join!(biased; work, misbehave(world, &done));
        run.finish().await;
        run.hosts[0].assert_nothing_leaks().await;
        for drive in world.servers.iter().flat_map(|server| server.drives()) {
            drive.borrow().disk.visit(0..u64::MAX, |offset, block| {
                trace.update(&offset.to_le_bytes()).update(block);
            });
        }
        (trace.finalize(), run.hosts[0].health(MDT).await.counters["recalls"])
    })
}

#[test]
fn every_call_agrees_with_the_model() {
    let recalls: u64 = seeds("0..48").map(|seed| run(seed).1).sum();
    assert!(recalls > 0, "no lease was ever recalled");
}

#[test]
fn a_seed_replays_identically() {
    let digests = [1, 2, 1, 2].map(|seed| run(seed).0);
    assert_eq!(digests[..2], digests[2..]);
    assert_ne!(digests[0], digests[1]);
}
