//! Clients take turns at changing a tree that lies on all MDTs. Every result, refusals too, must be the model's.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use sheen_client::gateway::NamespaceExt;
use sheen_client::{
    Error, Fid, FileKind, MdtIndex, Namespace, Node, OpenOptions, RenameMode, Result, SetAttr, ShardSpec,
};
use tokio::time::sleep;

use super::model::misbehave;
use super::{Host, Shape, World, seeds, simulate_shape};
use crate::noise;

type Name = (Fid, Vec<u8>);

pub(super) struct Tree<'a> {
    world: &'a World,
    hosts: &'a [Host],
    top: Fid,
    names: BTreeMap<Name, Fid>,
    /// The mode of each directory that there has been, and the data of each file.
    directories: BTreeMap<Fid, u16>,
    files: BTreeMap<Fid, Vec<u8>>,
}

impl<'a> Tree<'a> {
    pub(super) async fn new(world: &'a World, hosts: &'a [Host]) -> Self {
        let top = hosts[0].place(Fid::ROOT, "tree", 0, world.shape.mdts).await;
        Self {
            world,
            hosts,
            top,
            names: BTreeMap::new(),
            directories: [(top, 0o755)].into(),
            files: BTreeMap::new(),
        }
    }

    fn user(&self) -> Namespace {
        self.hosts[self.world.below(self.hosts.len())].client.namespace()
    }

    fn is_directory(&self, fid: Fid) -> bool {
        self.directories.contains_key(&fid)
    }

    fn children(&self, directory: Fid) -> impl Iterator<Item = (&Name, &Fid)> {
        self.names.iter().filter(move |(at, _)| at.0 == directory)
    }

    fn parent(&self, directory: Fid) -> Option<Fid> {
        self.names.iter().find(|(_, fid)| **fid == directory).map(|(at, _)| at.0)
    }

    fn is_within(&self, directory: Fid, above: Fid) -> bool {
        directory == above || self.parent(directory).is_some_and(|parent| self.is_within(parent, above))
    }

    fn any_name(&self) -> Name {
        let all: Vec<_> =
            self.names.values().copied().filter(|fid| self.is_directory(*fid)).chain([self.top]).collect();
        (all[self.world.below(all.len())], vec![b"abc"[self.world.below(3)]])
    }

    fn may_remove(&self, victim: Fid, as_directory: bool) -> Result<()> {
        match (self.is_directory(victim), as_directory) {
            (true, false) => Err(Error::IsDirectory),
            (false, true) => Err(Error::NotDirectory),
            _ => self.children(victim).next().map_or(Ok(()), |_| Err(Error::NotEmpty)),
        }
    }

    fn rename(&mut self, from: Name, to: Name, mode: RenameMode) -> Result<(), i32> {
        let moved = *self.names.get(&from).ok_or(Error::NotFound.errno())?;
        let other = self.names.get(&to).copied();
        let looped = Err(Error::invalid("").errno());
        match (other, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(Error::Exists.errno()),
            (None, RenameMode::Exchange) => return Err(Error::NotFound.errno()),
            _ if other == Some(moved) => return Ok(()),
            _ if self.is_within(to.0, moved) => return looped,
            (Some(other), RenameMode::Exchange) if self.is_within(from.0, other) => return looped,
            (Some(other), RenameMode::Exchange) => drop(self.names.insert(from, other)),
            _ => {
                other
                    .map_or(Ok(()), |other| self.may_remove(other, self.is_directory(moved)))
                    .map_err(|error| error.errno())?;
                self.names.remove(&from);
            }
        }
        self.names.insert(to, moved);
        Ok(())
    }

    pub(super) async fn step(&mut self) {
        let world = self.world;
        let user = self.user();
        let at = self.any_name();
        let to = self.any_name();
        let found = self.names.get(&at).copied();
        match (world.below(12), found) {
            (kind, None) if kind < 3 && self.names.len() < 12 => {
                let first = MdtIndex(world.env.random::<u16>() % world.shape.mdts);
                let node = [
                    Node::Directory,
                    Node::PlacedDirectory(ShardSpec::new([1, 2, 4][world.below(3)], Some(first))),
                ][world.below(2)]
                .clone();
                let fid = user.make(at.0, &at.1, 0o755, node).await.unwrap().fid;
                self.directories.insert(fid, 0o755);
                self.names.insert(at, fid);
            }
            (2..=5, None) => {
                let data = noise(world.env.random(), [0, 100, 9000, 70_000][world.below(4)]);
                let fid =
                    user.create_many(at.0, 0o644, &[(&at.1, &data)]).await.unwrap().remove(0).unwrap().fid;
                self.files.insert(fid, data);
                self.names.insert(at, fid);
            }
            (kind @ 0..4, _) => {
                let as_directory = found.is_some_and(|fid| self.is_directory(fid)) != (kind == 0);
                let expected =
                    found.ok_or(Error::NotFound).and_then(|fid| self.may_remove(fid, as_directory));
                let outcome = if as_directory {
                    user.remove_dir(at.0, &at.1).await
                } else {
                    user.unlink(at.0, &at.1).await
                };
                assert_eq!(outcome.map(drop), expected);
                self.names.retain(|name, _| *name != at || expected.is_err());
            }
            (4..6, Some(fid)) if self.is_directory(fid) => {
                let mut set = SetAttr::default();
                set.mode = Some(world.env.random::<u16>() & 0o777);
                self.directories.insert(fid, set.mode.unwrap());
                user.set_attr(fid, set, None).await.unwrap();
            }
            (4..6, Some(fid)) => {
                let expected = self.names.get(&to).map_or(Ok(()), |_| Err(Error::Exists));
                assert_eq!(user.link(fid, to.0, &to.1).await.map(drop), expected);
                self.names.entry(to).or_insert(fid);
            }
            (6..10, _) => {
                let mode =
                    [RenameMode::Replace, RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange]
                        [world.below(4)];
                let outcome =
                    user.rename((at.0, &at.1), (to.0, &to.1), mode).await.map_err(|error| error.errno());
                assert_eq!(outcome, self.rename(at, to, mode));
            }
            _ => self.check(&at).await,
        }
        self.check(&self.any_name()).await;
    }

    async fn check(&self, at: &Name) {
        let user = self.user();
        let expected = self.names.get(at).copied();
        let found = user.lookup(at.0, &at.1).await;
        assert_eq!(
            found.as_ref().map(|attr| attr.fid).map_err(Clone::clone),
            expected.ok_or(Error::NotFound)
        );
        let Ok(attr) = found else { return };
        if attr.kind == FileKind::File {
            assert_eq!(attr.nlink as usize, self.names.values().filter(|fid| **fid == attr.fid).count());
            let file = user.open_at(at.0, &at.1, &OpenOptions::new()).await.unwrap().1;
            let data = &self.files[&attr.fid];
            let mut read = vec![0; data.len() + 1];
            assert_eq!((file.read_at(&mut read, 0).await, attr.size), (Ok(data.len()), data.len() as u64));
            assert!(read.starts_with(data));
            return;
        }
        let subdirectories = self.children(attr.fid).filter(|(_, fid)| self.is_directory(**fid)).count();
        // A link count of 1 says that a shard was away for longer than a failover.
        assert!(
            [1, 2 + subdirectories].contains(&(attr.nlink as usize))
                && attr.mode == self.directories[&attr.fid]
        );
        assert_eq!(user.parent(attr.fid).await, Ok(at.0));
        let mut listing = user.read_dir(attr.fid).await.unwrap();
        let mut listed = BTreeMap::new();
        let mut cursor = 0;
        while let entries @ [.., last] = &listing.after(cursor).await.unwrap()[..] {
            listed.extend(entries.iter().map(|entry| ((attr.fid, entry.name.clone()), entry.fid)));
            cursor = last.cursor;
        }
        assert!(listed.iter().eq(self.children(attr.fid)));
    }

    pub(super) async fn finish(&self) {
        for at in self.names.keys() {
            self.check(at).await;
        }
    }
}

#[test]
fn a_tree_over_four_mdts_agrees_with_the_model_through_crashes() {
    for seed in seeds("0..12") {
        simulate_shape(Shape::FOUR_MDTS, seed, async |world| {
            let hosts = [world.logging_host().await, world.logging_host().await, world.host().await];
            let mut tree = Tree::new(world, &hosts).await;
            let calm = Cell::new(seed % 4 == 0);
            let done = Cell::new(false);
            let work = async {
                for _ in 0..250 {
                    tree.step().await;
                    sleep(Duration::from_millis([0, 0, 1, 100][world.below(4)])).await;
                }
                calm.set(true);
                done.set(true);
            };
            let check = async {
                while !done.get() {
                    assert_eq!(hosts[0].lfsck(true).await, [], "seed {seed}");
                }
            };
            tokio::join!(biased; work, check, misbehave(world, &calm));
            tree.finish().await;
            hosts[0].assert_nothing_leaks().await;
        });
    }
}
