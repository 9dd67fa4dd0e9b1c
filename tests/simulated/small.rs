//! Files that live in their inodes, and what small files cost.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::gateway::NamespaceExt;
use sheen_client::{
    Error, Fid, Node, OpenOptions, Portion, SetAttr, SetTime, StripeCount, StripeSpec, Striping, Timestamp,
};
use tokio::time::{sleep, timeout};

use super::{Host, MDS, MDT, OSTS, Shape, simulate, simulate_shape, small};
use crate::noise;

impl Host {
    async fn is_small(&self, path: &str) -> bool {
        let fid = self.client.metadata(path).await.unwrap().fid;
        matches!(self.client.namespace().striping(fid).await.unwrap(), Striping::Small(_))
    }
}

async fn all_of(file: &sheen_client::File) -> Vec<u8> {
    file.read_parts(1 << 20, 0).await.unwrap().concat()
}

#[test]
fn a_cold_small_file_costs_one_request_and_no_commit_and_no_ost() {
    simulate(1, async |world| {
        let writer = world.host().await;
        let reader = world.host().await;
        let directory = writer.client.create_dir("d").await.unwrap().fid;
        let data = noise(1, 64 << 10);
        writer.put_small("d/by library", &data).await;
        writer.put_small("d/by kernel", &data).await;
        sleep(Duration::from_secs(1)).await;
        reader.client.metadata("d").await.unwrap();
        world.all().filter(|server| *server != MDS).for_each(|server| world.kill(server));
        let counts = async || [reader.count([MDT], "requests").await, reader.count([MDT], "commits").await];

        // A kernel looks a name up first, and does not say what for.
        let [requests, commits] = counts().await;
        let names = reader.client.namespace();
        let fid = names.lookup_for_kernel(directory, b"by kernel").await.unwrap().fid;
        let file = names.open(fid, &OpenOptions::new()).await.unwrap().1;
        assert!(all_of(&file).await == data);
        file.close().await.unwrap();
        assert_eq!(counts().await, [requests + 1, commits]);
        assert!(reader.read("d/by library").await.unwrap() == data);
        assert_eq!(counts().await, [requests + 2, commits]);
    });
}

#[test]
fn walking_a_directory_takes_few_requests_and_commits_nothing() {
    simulate(1, async |world| {
        let writer = world.host().await;
        let reader = world.host().await;
        let directory = writer.client.create_dir("d").await.unwrap().fid;
        let files: Vec<_> = (0..1000).map(|number| (number.to_string(), noise(number, 300))).collect();
        for some in files.chunks(50) {
            assert!(
                writer
                    .client
                    .namespace()
                    .create_many(directory, 0o644, some)
                    .await
                    .unwrap()
                    .iter()
                    .all(Result::is_ok)
            );
        }
        reader.client.metadata("d").await.unwrap();
        let requests = reader.count([MDT], "requests").await;
        let commits = reader.count([MDT], "commits").await;
        for (name, data) in &files {
            assert_eq!(reader.client.metadata(format!("d/{name}")).await.unwrap().size, data.len() as u64);
        }
        for (name, data) in &files {
            assert_eq!(&reader.read(&format!("d/{name}")).await.unwrap(), data);
        }
        assert!(reader.count([MDT], "requests").await - requests < 25);
        assert_eq!(reader.count([MDT], "commits").await, commits);
    });
}

#[test]
fn a_file_opened_from_the_cache_sees_writes_and_outlives_its_name() {
    for (case, restarts) in (0..6).flat_map(|case| [(case, false), (case, true)]) {
        simulate(case, async |world| {
            let other = world.host().await;
            let reader = world.host().await;
            other.put_small("f", b"old data").await;
            let file = reader.client.open("f", &OpenOptions::new()).await.unwrap();
            assert_eq!(
                (all_of(&file).await, reader.count([MDT], "open_files").await),
                (b"old data".into(), 0)
            );
            if restarts {
                world.start(MDS);
            }
            let actor = if case % 2 == 0 { &other } else { &reader };
            let mut set = SetAttr::default();
            set.size = Some(3);
            let expected = match case / 2 {
                0 => actor.client.remove_file("f").await.map(|()| "old data"),
                1 => actor.client.namespace().set_attr(file.fid(), set, None).await.map(|_| "old"),
                _ => Ok((actor.put_small("f", b"new").await, "new data").1),
            };
            sleep(Duration::from_secs(3)).await;
            assert_eq!(
                (all_of(&file).await, file.metadata().await.unwrap().size),
                (expected.clone().unwrap().into(), expected.unwrap().len() as u64)
            );
            drop(file);
            other.assert_nothing_leaks().await;
        });
    }
}

#[test]
fn a_file_leaves_its_inode_only_when_it_must() {
    simulate(1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        let data = noise(1, 200_000);
        let mut wide = StripeSpec::default();
        wide.count = Some(StripeCount::Exactly(2));
        host.client.open("explicit", &small().stripe(wide.clone())).await.unwrap();
        assert!(!host.is_small("explicit").await);

        // It grows past the limit, with a time set on what was still buffered.
        wide.small_limit = Some(8192);
        let file = host.client.open("grown", &small().stripe(wide)).await.unwrap();
        file.write_at(&data[..8192], 0).await.unwrap();
        let mut set = SetAttr::default();
        let long_ago = Timestamp { secs: 5, nanos: 7 };
        set.mtime = Some(SetTime::To(long_ago));
        host.client.namespace().set_attr(file.fid(), set, None).await.unwrap();
        let reader = other.client.open("grown", &OpenOptions::new()).await.unwrap();
        assert!(all_of(&reader).await == data[..8192] && host.is_small("grown").await);
        assert_eq!(reader.metadata().await.unwrap().mtime, long_ago);
        file.write_at(&data[8192..], 8192).await.unwrap();
        assert!(all_of(&reader).await == data && reader.layout().unwrap().stripe_count() == 2);

        // A reader who has come and gone is no reason to move.
        let log = host.client.open("log", &small()).await.unwrap();
        log.write_at(b"one", 0).await.unwrap();
        assert_eq!(other.read("log").await.unwrap(), b"one");
        log.write_at(b"two", 3).await.unwrap();
        assert!(other.read("log").await.unwrap() == b"onetwo" && host.is_small("log").await);

        // Past the number of open files that keep their data.
        let mut many = Vec::new();
        for number in 0..1100u64 {
            many.push(host.client.open(number.to_string(), &small()).await.unwrap());
        }
        let last = many.last().unwrap();
        for (at, part) in [(0, b"ab"), (2, b"cd")] {
            last.write_at(part, at).await.unwrap();
            last.sync().await.unwrap();
        }
        assert!(all_of(last).await == b"abcd" && host.is_small("1099").await);

        host.put_small("cut", b"data").await;
        let file = host.client.open("cut", &small()).await.unwrap();
        for (size, stays) in [(65_536, true), (65_537, false)] {
            file.set_len(size).await.unwrap();
            let read = other.read("cut").await.unwrap();
            assert!(
                host.is_small("cut").await == stays
                    && read.len() as u64 == size
                    && read.starts_with(b"data\0")
            );
        }
    });
}

/// The MDS or an OSS loses power at each millisecond of the move, while another client reads.
#[test]
fn moving_to_objects_loses_and_leaks_nothing_in_a_crash() {
    simulate(1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        let data = noise(1, 100_000);
        let mut spares = 0;
        for (server, millis) in
            (MDS..world.servers.len()).flat_map(|server| (0..24).map(move |millis| (server, millis)))
        {
            let path = format!("{server}.{millis}");
            host.put_small(&path, &data[..50_000]).await;
            let file = host.client.open(&path, &small()).await.unwrap();
            let reader = other.client.open(&path, &OpenOptions::new()).await.unwrap();
            let crash = async {
                sleep(Duration::from_millis(millis)).await;
                spares += other.count([MDT], "spares").await;
                world.cut_power(server);
                sleep(Duration::from_millis(if millis % 4 == 0 { 5000 } else { 20 })).await;
                world.start(server);
                assert!(all_of(&reader).await.starts_with(&data[..50_000]));
            };
            tokio::join!(biased; file.write_at(&data[50_000..], 50_000), crash).0.unwrap();
            assert!(all_of(&reader).await == data);
        }
        assert!(spares > 0, "no crash came during a copy");
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn small_files_go_to_the_osts_when_the_mdt_is_half_full() {
    simulate(1, async |world| {
        let host = world.host().await;
        let data = noise(1, 60_000);
        let early = host.client.open("early", &small()).await.unwrap();
        for number in 0..150 {
            host.put_small(&number.to_string(), &data).await;
        }
        early.write_at(&data, 0).await.unwrap();
        early.close().await.unwrap();
        assert_eq!(
            join_all(["0", "149", "early"].map(|path| host.is_small(path))).await,
            [true, false, false]
        );
        let names: Vec<_> = (0..150).map(|number| number.to_string()).chain(["early".into()]).collect();
        let read = world.host().await.client.namespace().read_many(Fid::ROOT, &names).await.unwrap();
        assert!(
            read.iter().all(|found| found.as_ref().unwrap()[..] == data[..])
                && host.count(OSTS, "data_written_bytes").await > 0
        );
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn a_small_file_that_was_closed_survives_a_power_cut_and_one_that_was_evicted_reports_it() {
    simulate(1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        host.put_small("f", b"closed").await;
        world.all().for_each(|server| world.cut_power(server));
        world.all().for_each(|server| world.start(server));
        assert_eq!(other.read("f").await.unwrap(), b"closed");

        let file = host.client.open("f", &small()).await.unwrap();
        file.write_at(b"too late", 0).await.unwrap();
        world.isolate(&host, &[MDS]);
        timeout(Duration::from_secs(12), other.put_small("f", b"newest")).await.unwrap();
        world.isolate(&host, &[]);
        assert_eq!((file.close().await, host.read("f").await), (Err(Error::Evicted), Ok(b"newest".into())));
    });
}

#[test]
fn each_file_of_a_batch_has_its_own_outcome() {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let directory = host.place(Fid::ROOT, "d", 1, 4).await;
        let names = host.client.namespace();
        let other = world.host().await.client.namespace();
        names.make(directory, b"folder", 0o755, Node::Directory).await.unwrap();
        let mut files: Vec<_> = (0..600)
            .map(|number| {
                (
                    number.to_string(),
                    noise(number, [0, 700, 65_536, 65_537][usize::try_from(number).unwrap().min(4) % 4]),
                )
            })
            .collect();
        files.extend(["folder", "5", "a/b", "..", &"x".repeat(256)].map(|name| (name.into(), Vec::new())));
        let commits = host.count(world.shape.mdts(), "commits").await;
        let errnos = |outcomes: &[Result<_, Error>]| {
            outcomes[600..]
                .iter()
                .map(|outcome| outcome.as_ref().err().map_or(0, Error::errno))
                .collect::<Vec<_>>()
        };
        let made = names.create_many(directory, 0o644, &files).await.unwrap();
        assert_eq!(errnos(&made), [17, 17, 22, 22, 36]);
        assert!(host.count(world.shape.mdts(), "commits").await - commits < 40);

        // One is being written, and one lives on another MDT.
        let open = host.client.open("d/7", &small()).await.unwrap();
        open.write_at(b"buffered", 0).await.unwrap();
        host.put_small("elsewhere", b"moved").await;
        host.client.rename("elsewhere", "d/8").await.unwrap();
        files[7].1 = b"buffered".into();
        files[8].1 = b"moved".into();
        let all: Vec<_> = files.iter().map(|(name, _)| name).collect();
        let attrs = other.lookup_many(directory, &all).await.unwrap();
        let read = other.read_many(directory, &all).await.unwrap();
        for ((name, data), (attr, read)) in files[..600].iter().zip(attrs.iter().zip(&read)) {
            assert!(
                attr.as_ref().unwrap().size == data.len() as u64 && read.as_ref().unwrap() == data,
                "{name}"
            );
        }
        assert_eq!((errnos(&attrs), &read[600]), (vec![0, 0, 2, 0, 36], &Err(Error::IsDirectory)));
        let gone = other.unlink_many(directory, &all).await.unwrap();
        assert!(gone[..600].iter().all(Result::is_ok) && errnos(&gone) == [21, 2, 22, 22, 36]);
        drop(open);
        host.assert_nothing_leaks().await;
    });
}

/// A portion of each path, in memory that the library finds.
async fn read_portions(host: &Host, wanted: &[(&str, u64, Option<u64>)]) -> Vec<Result<Vec<u8>, Error>> {
    let wanted = wanted.iter().map(|&(path, offset, len)| (path.into(), Portion { offset, len, into: None }));
    let outcomes = host.client.read_many(wanted.collect(), &|| ()).await;
    outcomes.into_iter().map(|got| got.map(|got| got.data.to_vec())).collect()
}

#[test]
fn a_batch_reads_files_of_many_directories_with_one_request_and_opens_none() {
    simulate(1, async |world| {
        let writer = world.host().await;
        let reader = world.host().await;
        let files: Vec<_> = (0..12)
            .map(|n| {
                (
                    format!("{}/{n}", n % 4),
                    noise(n, [900, 110 << 10, 2_200_000][usize::try_from(n % 3).unwrap()]),
                )
            })
            .collect();
        for (path, data) in &files {
            let _ = writer.client.create_dir(&path[..1]).await;
            writer.put_small(path, data).await;
        }
        sleep(Duration::from_secs(1)).await;
        for (offset, len) in
            [(0, None), (700, Some(1_100_000)), (3 << 20, Some(5)), (u64::MAX, Some(u64::MAX))]
        {
            let wanted: Vec<_> = files.iter().map(|(path, _)| (path.as_str(), offset, len)).collect();
            let before = reader.count([MDT], "requests").await;
            for (read, (_, data)) in read_portions(&reader, &wanted).await.into_iter().zip(&files) {
                let rest = data.get(usize::try_from(offset).unwrap()..).unwrap_or_default();
                assert!(
                    read.unwrap()
                        == rest[..rest.len().min(len.map_or(usize::MAX, |len| len.try_into().unwrap()))]
                );
            }
            // The first batch also looks up the directories.
            assert!(offset == 0 || reader.count([MDT], "requests").await == before + 1);
        }
        let odd = ["0/none", "none/0", "0", "0/", "0/0/x", "1/../0/0"].map(|path| (path, 0, None));
        let errnos: Vec<_> = read_portions(&reader, &odd)
            .await
            .iter()
            .map(|read| read.as_ref().err().map_or(0, Error::errno))
            .collect();
        assert_eq!(errnos, [2, 2, 21, 21, 20, 0]);
    });
}

#[test]
fn a_batch_never_reads_what_a_file_did_not_hold() {
    const LEN: usize = 200_000;
    for case in 0..3 {
        simulate(case, async |world| {
            let writer = world.host().await;
            let reader = world.host().await;
            let mut stripe = StripeSpec::default();
            stripe.first_ost = Some(sheen_client::OstIndex(2));
            let file = writer.client.open("f", &small().stripe(stripe)).await.unwrap();
            file.write_at(&[1; LEN], 0).await.unwrap();
            file.close().await.unwrap();
            // The reader gets its capability, and reaches the OST only after the change.
            world.isolate(&reader, &[3]);
            let change = async {
                sleep(Duration::from_millis(300)).await;
                let (file, expected) = match case {
                    0 => (writer.client.open("f", &small()).await.unwrap(), vec![2; LEN + 1]),
                    1 => (writer.client.open("f", &small().truncate(true)).await.unwrap(), vec![2; LEN]),
                    _ => (writer.client.open("new", &small()).await.unwrap(), vec![2; LEN]),
                };
                if case == 1 {
                    // The end is sent at once, and the start is still buffered when the reader comes.
                    file.write_at(&expected[LEN / 2..], LEN as u64 / 2).await.unwrap();
                    file.sync().await.unwrap();
                    world.isolate(&writer, &[3]);
                    file.write_at(&expected[..LEN / 2], 0).await.unwrap();
                    world.isolate(&reader, &[]);
                    sleep(Duration::from_secs(3)).await;
                    world.isolate(&writer, &[]);
                    return (expected, file);
                }
                file.write_at(&expected, 0).await.unwrap();
                file.sync().await.unwrap();
                if case == 2 {
                    writer.client.rename("new", "f").await.unwrap();
                    sleep(Duration::from_secs(3)).await;
                }
                world.isolate(&reader, &[]);
                (expected, file)
            };
            let (read, (expected, _file)) = tokio::join!(read_portions(&reader, &[("f", 0, None)]), change);
            assert!(read == [Ok(expected)], "case {case}");
        });
    }
}
