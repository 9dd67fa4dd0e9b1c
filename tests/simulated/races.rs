//! Hosts that race for one name, one page or two locks get what they would on one machine.

use std::cell::Cell;
use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::gateway::{NamespaceExt, PagesExt};
use sheen_client::{Error, Fid, File, Lock, LockMode, LockOwner, Node, OpenOptions, RenameMode, Result};
use sheen_proto::inode::Credentials;
use tokio::time::{sleep, timeout};

use super::storms::{open_everywhere, rest};
use super::{Host, Shape, World, seeds, simulate, simulate_shape, small, writing};

#[track_caller]
fn succeeds_or<T>(outcome: Result<T>, allowed: &[Error]) {
    if let Err(error) = outcome {
        assert!(allowed.contains(&error), "{error}");
    }
}

/// Every host makes and removes the same file, and the same directory with a file in it.
pub(super) async fn make_and_remove(world: &World, hosts: &[Host], done: &Cell<bool>) {
    let race = async |Host { client, .. }: &Host| {
        while !done.get() {
            let options = [small(), writing()][world.below(2)].clone().truncate(world.below(2) == 0);
            match world.below(8) {
                0 | 1 => client.open("lock", &options).await.unwrap().close().await.unwrap(),
                2 => succeeds_or(client.remove_file("lock").await, &[Error::NotFound]),
                3 => succeeds_or(client.create_dir("nest").await, &[Error::Exists]),
                4 => succeeds_or(client.open("nest/f", &options).await, &[Error::NotFound]),
                5 => succeeds_or(client.read_dir("nest").await, &[Error::NotFound]),
                6 => succeeds_or(client.metadata("nest/f").await, &[Error::NotFound]),
                _ => {
                    succeeds_or(client.remove_file("nest/f").await, &[Error::NotFound]);
                    succeeds_or(client.remove_dir("nest").await, &[Error::NotFound, Error::NotEmpty]);
                }
            }
            rest(world, [1, 3, 100][world.below(3)]).await;
        }
    };
    join_all(hosts.iter().map(race)).await;
}

/// Each host keeps a page as a kernel does, stores to its own bytes of it, and writes it back whole.
pub(super) async fn store_to_one_page(world: &World, hosts: &[Host], done: &Cell<bool>) {
    const AT: u64 = 300 << 10;
    let files = open_everywhere(hosts, "mapped", 1, 2).await;
    files[0].set_len(2 * AT).await.unwrap();
    let store = async |(rank, file): (usize, &File)| {
        let mut page = file.read_pages(4096, AT).await.unwrap().concat();
        while !done.get() {
            for own in page.iter_mut().skip(rank).step_by(files.len()) {
                *own = world.env.random();
            }
            file.write_pages(&page, AT).await.unwrap();
            rest(world, 200).await;
        }
        page
    };
    let pages = join_all(files.iter().enumerate().map(store)).await;
    let mut found = vec![0; 4096];
    files[0].read_at(&mut found, AT).await.unwrap();
    assert!(found.iter().enumerate().all(|(at, byte)| *byte == pages[at % files.len()][at]));
}

async fn for_a_while(length: Duration, done: &Cell<bool>) {
    sleep(length).await;
    done.set(true);
}

#[test]
fn racing_creates_and_removals_succeed_or_find_nothing() {
    for seed in seeds("0..6") {
        let shape = if seed % 2 == 0 { Shape::PLAIN } else { Shape::FOUR_MDTS };
        simulate_shape(shape, seed, async |world| {
            let hosts = [world.logging_host().await, world.logging_host().await, world.host().await];
            let spread = sheen_client::ShardSpec::new(shape.mdts, None);
            hosts[0].client.namespace().set_default_shards(Fid::ROOT, Some(spread)).await.unwrap();
            let done = Cell::new(false);
            tokio::join!(biased; make_and_remove(world, &hosts, &done), for_a_while(Duration::from_secs(8), &done));
            hosts[0].assert_nothing_leaks().await;
        });
    }
}

#[test]
fn pages_that_are_written_back_whole_change_only_the_bytes_that_were_stored() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        let hosts = [world.logging_host().await, world.logging_host().await, world.host().await];
        let done = Cell::new(false);
        tokio::join!(biased; store_to_one_page(world, &hosts, &done), for_a_while(Duration::from_secs(3), &done));
    });
}

#[test]
fn what_has_just_been_looked_up_can_be_used_although_its_name_has_gone() {
    simulate(1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        let names = host.client.namespace();
        host.put_small("f", b"data").await;
        let file = host.client.metadata("f").await.unwrap().fid;
        let link = names.make(Fid::ROOT, b"l", 0o777, Node::Symlink(b"old".into())).await.unwrap().fid;
        other.client.remove_file("f").await.unwrap();
        other.client.remove_file("l").await.unwrap();
        sleep(Duration::from_millis(500)).await;
        assert_eq!(names.read_link(link).await.unwrap(), b"old");
        assert_eq!(names.open(file, &OpenOptions::new()).await.unwrap().0.nlink, 0);
        host.assert_nothing_leaks().await;
        assert_eq!(names.read_link(link).await, Err(Error::Stale));
    });
}

#[test]
fn an_unnamed_file_goes_at_its_close_unless_it_is_linked_and_a_whiteout_takes_an_old_name() {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let names = host.client.namespace();
        let near = host.place(Fid::ROOT, "near", 1, 2).await;
        let far = host.place(Fid::ROOT, "far", 3, 1).await;
        for (name, options) in [("small", small()), ("large", writing())] {
            let (attr, kept) = names.open_unnamed(near, &options).await.unwrap();
            let (_, dropped) = names.open_unnamed(near, &options).await.unwrap();
            kept.write_at(b"kept", 0).await.and(dropped.write_at(b"dropped", 0).await).unwrap();
            sleep(Duration::from_secs(5)).await;
            assert_eq!((attr.nlink, host.client.read_dir("near").await.unwrap().len()), (0, 0));
            assert_eq!(names.link(attr.fid, far, b"x").await, Err(Error::NotFound));
            assert_eq!(names.link_unnamed(&kept, far, name.as_bytes()).await.unwrap().nlink, 1);
            drop((kept, dropped));
            sleep(Duration::from_secs(5)).await;
            assert_eq!(host.read(&format!("far/{name}")).await.unwrap(), b"kept");
        }
        names.rename_leaving((far, b"small"), (near, b"moved"), RenameMode::Replace, true).await.unwrap();
        let whiteout = host.client.metadata("far/small").await.unwrap();
        assert_eq!((whiteout.kind, whiteout.rdev), (sheen_client::FileKind::CharDevice, 0));
        assert_eq!(host.read("near/moved").await.unwrap(), b"kept");
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn every_change_through_the_library_takes_privileges_away() {
    simulate(1, async |world| {
        let root = world.host().await;
        let stranger = world.host_as(Credentials { uid: 7, gid: 7, groups: Vec::new() }).await;
        let names = root.client.namespace();
        root.put_small("f", b"program").await;
        let fid = root.client.metadata("f").await.unwrap().fid;
        let chmod = async |mode| {
            let mut set = sheen_client::SetAttr::default();
            set.mode = Some(mode);
            names.set_attr(fid, set, None).await.unwrap();
        };
        chmod(0o666).await;
        for (host, left) in [(&stranger, 0o666), (&root, 0o6666)] {
            let file = host.client.open("f", &small()).await.unwrap();
            for change in 0..5 {
                chmod(0o6666).await;
                names
                    .set_xattr(fid, b"security.capability", b"x", sheen_client::XattrMode::Any)
                    .await
                    .unwrap();
                match change {
                    0 => file.write_at(b"x", 0).await,
                    1 => file.append(b"x").await.map(drop),
                    2 => file.set_len(3).await,
                    3 => file.grow(9).await,
                    _ => file.punch_hole(0..1).await,
                }
                .unwrap();
                let capabilities = names.xattr(fid, b"security.capability").await;
                assert_eq!((names.attr(fid).await.unwrap().mode, capabilities), (left, Err(Error::NoXattr)));
            }
        }
    });
}

#[test]
fn a_wait_that_would_close_a_circle_of_record_locks_is_refused() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let first = open_everywhere(&hosts, "first", 0, 1).await;
        let second = open_everywhere(&hosts, "second", 0, 1).await;
        let owner = LockOwner::Record(1);
        let moment = || sleep(Duration::from_millis(100));
        let lock = Lock::new(owner, LockMode::Exclusive);
        first[0].lock(lock, async {}).await.and(second[1].lock(lock, async {}).await).unwrap();
        // A wait that has been given up is in no circle.
        assert_eq!(second[0].lock(lock, moment()).await, Err(Error::WouldBlock));
        assert_eq!(first[1].lock(lock, moment()).await, Err(Error::WouldBlock));
        let close_circle = async {
            moment().await;
            assert_eq!(first[1].lock(lock, async {}).await, Err(Error::WouldBlock));
            assert_eq!(first[1].lock(lock, pending()).await, Err(Error::Deadlock));
            second[1].unlock(owner).await
        };
        let both = async { tokio::join!(second[0].lock(lock, pending()), close_circle) };
        assert_eq!(timeout(Duration::from_secs(5), both).await, Ok((Ok(()), Ok(()))));
    });
}
