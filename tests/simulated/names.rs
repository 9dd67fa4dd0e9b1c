//! Cached names and attributes, against a model and under races.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::{
    Error, Fid, FileKind, Namespace, Node, RenameMode, SetAttr, SetTime, Timestamp, XattrMode,
};
use tokio::time::sleep;

use super::model::misbehave;
use super::{MDT, Shape, World, seeds, simulate, simulate_shape, writing};

type Name = (Fid, Vec<u8>);

#[derive(Default)]
struct Inode {
    mode: u16,
    size: u64,
    note: Option<Vec<u8>>,
}

/// The files of three directories.
#[derive(Default)]
struct Model {
    names: BTreeMap<Name, Fid>,
    inodes: BTreeMap<Fid, Inode>,
}

impl Model {
    async fn change(&mut self, world: &World, user: &Namespace, [at, to]: [Name; 2], what: &str) {
        let found = self.names.get(&at).copied();
        let other = self.names.get(&to).copied();
        let from = (at.0, &at.1[..]);
        let onto = (to.0, &to.1[..]);
        let value = world.env.random::<u8>();
        let Some(fid) = found else {
            assert_eq!(user.unlink(at.0, &at.1).await, Err(Error::NotFound), "{what}");
            let made =
                user.make(at.0, &at.1, value.into(), Node::File(Default::default())).await.expect(what);
            self.inodes.insert(made.fid, Inode { mode: value.into(), ..Inode::default() });
            self.names.insert(at, made.fid);
            return;
        };
        let inode = self.inodes.get_mut(&fid).unwrap();
        let mut set = SetAttr::default();
        match world.below(8) {
            0 => assert_eq!(
                user.unlink(at.0, &at.1).await.ok().map(|attr| attr.fid),
                self.names.remove(&at),
                "{what}"
            ),
            1 => {
                let linked = user.link(fid, to.0, &to.1).await.map(drop);
                assert_eq!(linked, other.map_or(Ok(()), |_| Err(Error::Exists)), "{what}");
                self.names.entry(to).or_insert(fid);
            }
            2 => {
                user.rename(from, onto, RenameMode::Replace).await.expect(what);
                if found != other {
                    self.names.remove(&at);
                    self.names.insert(to, fid);
                }
            }
            3 => {
                assert_eq!(
                    user.rename(from, onto, RenameMode::Exchange).await.ok(),
                    other.map(drop),
                    "{what}"
                );
                self.names
                    .extend(other.into_iter().flat_map(|other| [(at.clone(), other), (to.clone(), fid)]));
            }
            4 => {
                set.mode = Some(value.into());
                set.size = value.is_multiple_of(2).then_some(value.into());
                inode.mode = value.into();
                inode.size = set.size.unwrap_or(inode.size);
                user.set_attr(fid, set, None).await.expect(what);
            }
            5 if inode.note.take().is_some() => user.remove_xattr(fid, b"user.note").await.expect(what),
            5 => user
                .set_xattr(fid, b"user.note", inode.note.insert(vec![value]), XattrMode::Create)
                .await
                .expect(what),
            _ => {
                let file = user.open(fid, &writing()).await.expect(what).1;
                inode.size = file.append(b"more").await.expect(what) + 4;
                assert_eq!(user.attr(fid).await.expect(what).size, inode.size, "{what}");
            }
        }
    }

    async fn check(&self, world: &World, user: &Namespace, at: Name, what: &str) {
        let expected = |fid: &Fid| {
            let links = self.names.values().filter(|other| *other == fid).count();
            (*fid, self.inodes[fid].mode, self.inodes[fid].size, links)
        };
        let seen = |attr: sheen_client::Attr| (attr.fid, attr.mode, attr.size, attr.nlink as usize);
        let fid = self.names.get(&at);
        assert_eq!(
            user.lookup(at.0, &at.1).await.map(seen),
            fid.map(expected).ok_or(Error::NotFound),
            "{what}"
        );
        if let Some(fid) = fid {
            assert_eq!(user.xattr(*fid, b"user.note").await.ok(), self.inodes[fid].note, "{what}");
        }
        if world.below(3) == 0 {
            let mut entries = Vec::<sheen_client::DirEntry>::new();
            let mut listing = user.read_dir(at.0).await.expect(what);
            while let more @ [_, ..] =
                &listing.after(entries.last().map_or(0, |last| last.cursor)).await.expect(what)[..]
            {
                entries.extend_from_slice(more);
            }
            entries.retain(|entry| entry.kind == FileKind::File);
            assert_eq!(entries.len(), self.names.keys().filter(|name| name.0 == at.0).count(), "{what}");
            for entry in entries {
                let wanted = expected(&self.names[&(at.0, entry.name)]);
                assert!(entry.attr.is_none_or(|attr| seen(attr) == wanted), "{what}");
            }
        }
    }
}

#[test]
fn cached_names_and_attributes_agree_with_the_model() {
    let run = |seed: u64| {
        simulate_shape(
            if seed.is_multiple_of(3) { Shape::FOUR_MDTS } else { Shape::PLAIN },
            seed,
            async |world| {
                let hosts = [world.host().await, world.host().await, world.host().await];
                let a = hosts[0].place(Fid::ROOT, "a", world.shape.mdts - 1, 1).await;
                let folders = [Fid::ROOT, a, hosts[0].place(a, "b", 0, 4).await];
                let mut model = Model::default();
                let name = || (folders[world.below(3)], format!("f{}", world.below(2)).into_bytes());
                let done = Cell::new(!seed.is_multiple_of(4));
                let work = async {
                    for step in 0..500 {
                        let user = hosts[world.below(3)].client.namespace();
                        let what = format!("seed {seed}, step {step}");
                        match world.below(6) {
                            0 => model.change(world, &user, [name(), name()], &what).await,
                            _ => model.check(world, &user, name(), &what).await,
                        }
                        sleep(Duration::from_millis([0, 0, 1, 200][world.below(4)])).await;
                    }
                    done.set(true);
                };
                tokio::join!(biased; work, misbehave(world, &done));
                // An MDS that has only just started has no such counter.
                let health = hosts[0].client.health(MDT).await.ok();
                health.and_then(|health| health.counters.get("forgets").copied()).unwrap_or(0)
            },
        )
    };
    assert!(seeds("0..40").map(run).sum::<u64>() > 0, "nothing was ever cached");
}

/// One client counts upwards in a file's mtime and in a name, while all clients look, itself included.
#[test]
fn nobody_sees_an_older_state_than_anybody_has_seen() {
    for seed in seeds("0..16") {
        simulate(seed, async |world| {
            let hosts = [world.host().await, world.host().await, world.host().await];
            let writer = &hosts[0].client;
            let newest = [Cell::new(0), Cell::new(0)];
            let done = Cell::new(seed % 2 == 0);
            let fid = writer.create_dir("clock").await.unwrap().fid;
            let set_time = async |secs| {
                let mut set = SetAttr::default();
                set.mtime = Some(SetTime::To(Timestamp { secs, nanos: 0 }));
                writer.namespace().set_attr(fid, set, None).await.unwrap();
            };
            set_time(0).await;
            let pause = || sleep(Duration::from_millis([0, 1, 2, 600][world.below(4)]));
            let finished = Cell::new(false);
            let count = async {
                for number in 1..30 {
                    set_time(number).await;
                    newest[0].set(number);
                    writer.create_dir(number.to_string()).await.unwrap();
                    newest[1].set(number);
                    pause().await;
                }
                done.set(true);
                finished.set(true);
            };
            let look = async |host: &super::Host| {
                while !finished.get() {
                    let [time, name] = [0, 1].map(|which| newest[which].get());
                    let seen = host.client.metadata("clock").await.unwrap().mtime.secs;
                    assert!(seen >= time, "seed {seed}");
                    newest[0].update(|newest| newest.max(seen));
                    assert!(name == 0 || host.client.metadata(name.to_string()).await.is_ok(), "seed {seed}");
                    if host.client.metadata((name + 1).to_string()).await.is_ok() {
                        newest[1].update(|newest| newest.max(name + 1));
                    }
                    sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::join!(biased; count, join_all(hosts.iter().chain(&hosts).map(look)), misbehave(world, &done));
        });
    }
}

#[test]
fn what_is_cached_costs_the_mds_nothing() {
    simulate(1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        other.client.create_dir("d").await.unwrap();
        for number in 0..100 {
            other.client.open(format!("d/{number}"), &writing()).await.unwrap().close().await.unwrap();
        }
        let own = host.client.open("own", &writing()).await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(host.client.metadata("d/absent").await, Err(Error::NotFound));
        let listed = host.client.read_dir("d").await.unwrap();
        assert!(listed.iter().all(|entry| entry.attr.is_some()));
        own.metadata().await.unwrap();

        let before = host.health(MDT).await.counters["requests"];
        for number in 0..100 {
            let fid = host.client.metadata(format!("d/{number}")).await.unwrap().fid;
            assert_eq!(host.client.namespace().xattr(fid, b"security.capability").await, Err(Error::NoXattr));
            assert_eq!(host.client.metadata("d/absent").await, Err(Error::NotFound));
            own.write_at(b"x", number).await.unwrap();
            assert_eq!(own.metadata().await.unwrap().size, number + 1);
        }
        assert_eq!(host.client.read_dir("d").await.unwrap(), listed);
        let directory = host.client.metadata("d").await.unwrap().fid;
        let mut listing = host.client.namespace().read_dir(directory).await.unwrap();
        assert_eq!(listing.after(listed[39].cursor).await.unwrap(), listed[40..]);
        assert_eq!(host.health(MDT).await.counters["requests"], before);
    });
}
