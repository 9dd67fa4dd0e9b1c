//! What the servers allow, and what a call costs.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::gateway::{ClientExt, Credentials};
use sheen_client::{Error, Fid, Node, OpenOptions, RenameMode, SetAttr, SetTime, Target, Timestamp};
use tokio::time::sleep;

use super::{MDT, OSTS, simulate, writing};
use crate::noise;

const ROOT: Fid = Fid::ROOT;

#[test]
fn the_mds_checks_permissions() {
    simulate(1, async |world| {
        let host = world.host().await;
        let client = &host.client;
        let user = |uid, groups: &[u32]| {
            client.namespace_for(Credentials { uid, gid: uid, groups: groups.to_vec() })
        };
        let owner = user(1, &[]);
        let member = user(2, &[1]);
        let stranger = user(3, &[]);
        assert_eq!(owner.make(ROOT, b"d", 0o777, Node::Directory).await, Err(Error::Access));
        let sticky = client.namespace().make(ROOT, b"tmp", 0o1777, Node::Directory).await.unwrap().fid;

        // Its creator may write a file that its mode forbids to everyone.
        let (attr, file) = owner.open_at(sticky, b"f", &writing().mode(0o440)).await.unwrap();
        file.write_at(b"kept", 0).await.unwrap();
        file.set_len(4).await.unwrap();
        let mut cut = SetAttr::default();
        let recalls = host.health(MDT).await.counters["recalls"];
        cut.size = Some(0);
        assert_eq!(stranger.set_attr(attr.fid, cut, None).await, Err(Error::Access));
        assert_eq!(host.health(MDT).await.counters["recalls"], recalls);
        file.close().await.unwrap();
        assert!(member.open(attr.fid, &OpenOptions::new()).await.is_ok());
        assert_eq!(stranger.open(attr.fid, &OpenOptions::new()).await.err(), Some(Error::Access));
        assert_eq!(owner.open(attr.fid, &writing().truncate(true)).await.err(), Some(Error::Access));
        assert_eq!(member.unlink(sticky, b"f").await, Err(Error::NotPermitted));
        let mut give_away = SetAttr::default();
        give_away.uid = Some(3);
        assert_eq!(owner.set_attr(attr.fid, give_away, None).await, Err(Error::NotPermitted));
        assert_eq!(owner.attr(attr.fid).await.unwrap().size, 4);
    });
}

#[test]
fn names_obey_posix() {
    simulate(1, async |world| {
        let client = world.host().await.client;
        let names = client.namespace();
        let outer = client.create_dir("a").await.unwrap().fid;
        let inner = client.create_dir("a/b").await.unwrap().fid;
        let file = client.open("f", &writing()).await.unwrap().fid();
        assert!(matches!(client.rename("a", "a/b/c").await, Err(Error::Invalid(_))));
        assert_eq!(client.rename("f", "a").await, Err(Error::IsDirectory));
        assert_eq!(client.rename("a", "f").await, Err(Error::NotDirectory));
        assert_eq!(client.rename("a/b", "a").await, Err(Error::NotEmpty));
        assert_eq!(names.rename((ROOT, b"f"), (ROOT, b"a"), RenameMode::NoReplace).await, Err(Error::Exists));
        assert_eq!(names.link(outer, ROOT, b"l").await, Err(Error::NotPermitted));
        assert_eq!(client.create_dir("x".repeat(256)).await, Err(Error::NameTooLong));

        names.rename((ROOT, b"f"), (outer, b"b"), RenameMode::Exchange).await.unwrap();
        assert_eq!(client.metadata("a/b").await.unwrap().fid, file);
        assert_eq!(names.lookup(inner, b"..").await.unwrap().fid, ROOT);
        assert_eq!([names.attr(ROOT).await.unwrap().nlink, names.attr(outer).await.unwrap().nlink], [4, 2]);

        names.make(outer, b"up", 0, Node::Symlink(b"../a/./b".to_vec())).await.unwrap();
        names.make(outer, b"loop", 0, Node::Symlink(b"/a/loop".to_vec())).await.unwrap();
        assert_eq!(client.metadata("/a/up").await.unwrap().fid, file);
        assert_eq!(client.metadata("/a/loop").await, Err(Error::SymlinkLoop));
    });
}

#[test]
fn a_listing_misses_nothing_while_its_entries_are_removed() {
    simulate(1, async |world| {
        let client = world.host().await.client;
        join_all((0..2500).map(|number| client.create_dir(number.to_string()))).await;
        let names = client.namespace();
        let mut cursor = 0;
        let mut seen = 0;
        let mut listing = names.read_dir(ROOT).await.unwrap();
        while let entries = listing.after(cursor).await.unwrap()
            && let Some(last) = entries.last()
        {
            cursor = last.cursor;
            seen += entries.len();
            assert!(
                join_all(entries.iter().map(|entry| names.remove_dir(ROOT, &entry.name)))
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
        }
        assert_eq!((seen, client.read_dir("/").await.unwrap().len()), (2500, 0));
    });
}

#[test]
fn a_write_moves_the_mtime_and_a_time_set_after_it_stays() {
    simulate(1, async |world| {
        let client = world.host().await.client;
        let other = world.host().await.client;
        // Alone, the writer has an exclusive lease; beside a reader, the objects keep the time.
        for with_reader in [false, true] {
            let file = client.open("f", &writing()).await.unwrap();
            let _reader = if with_reader { other.open("f", &OpenOptions::new()).await.ok() } else { None };
            sleep(Duration::from_secs(1)).await;
            file.write_at(b"data", 0).await.unwrap();
            let written = other.metadata("f").await.unwrap();
            assert!(written.mtime >= written.btime.plus(Duration::from_secs(1)));
            let mut set = SetAttr::default();
            let long_ago = Timestamp { secs: 5, nanos: 7 };
            set.mtime = Some(SetTime::To(long_ago));
            client.namespace().set_attr(file.fid(), set, None).await.unwrap();
            file.close().await.unwrap();
            assert_eq!(other.metadata("f").await.unwrap().mtime, long_ago);
        }
    });
}

#[test]
fn appends_from_several_clients_all_survive() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await, world.host().await];
        let append = async |(byte, host): (u8, &super::Host)| {
            let file = host.client.open("log", &writing()).await.unwrap();
            for _ in 0..100 {
                file.append(&[byte; 7]).await.unwrap();
            }
            file.close().await.unwrap();
        };
        join_all((1..).zip(&hosts).map(append)).await;
        let log = hosts[0].read("log").await.unwrap();
        assert_eq!([1, 2, 3].map(|byte| log.chunks(7).filter(|line| *line == [byte; 7]).count()), [100; 3]);
    });
}

#[test]
fn reading_commits_nothing_and_small_writes_share_a_commit() {
    simulate(1, async |world| {
        let host = world.host().await;
        let data = noise(1, 3 << 20);
        let commits = async |targets: &[Target]| {
            join_all(targets.iter().map(|target| host.health(*target)))
                .await
                .iter()
                .map(|health| health.counters["commits"])
                .sum::<u64>()
        };
        let file = host.client.open("f", &writing()).await.unwrap();
        for (number, record) in data[..60_000].chunks(100).enumerate() {
            file.write_at(record, number as u64 * 100).await.unwrap();
        }
        file.sync().await.unwrap();
        assert_eq!(commits(&OSTS).await, 1);
        file.write_at(&data, 0).await.unwrap();
        file.close().await.unwrap();

        let before = commits(&[MDT]).await;
        assert!(host.read("f").await.unwrap() == data);
        host.client.read_dir("/").await.unwrap();
        assert_eq!(commits(&[MDT]).await, before);
    });
}
