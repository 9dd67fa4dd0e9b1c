//! LFSCK: each kind of damage is planted in the rows that `docs/internals/formats.md` lists, found, and repaired.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sheen_client::admin::NamespaceAdmin;
use sheen_client::{Fid, FileKind, Node, OstIndex, StripeCount, StripeSpec, Target};
use sheen_hw::disk::ThreadedDisk;
use sheen_proto::inode::{Attr, Child};
use sheen_proto::lfsck::{Damage, Finding};
use sheen_proto::oss::Parent;
use sheen_proto::shards::shard_of;
use sheen_proto::{FidSequences, decode, encode};
use sheen_volume::{Change, Changes, Flushed, Key, Order, Owner, Volume};
use tokio::time::sleep;

use super::{Host, OSTS, Picture, Shape, World, mdt, simulate_shape, small};
use crate::noise;

/// The rows of every target. A key's first FID says which has it, apart from the objects'.
type Rows = BTreeMap<(Target, Key), Vec<u8>>;

/// Stores changes in a checkpoint.
pub(super) struct Editor(pub(super) Vec<Change>);

impl Owner for Editor {
    type Pending = ();

    async fn changed(&self) {}
    fn take_batch(&self) -> Option<(Vec<u8>, ())> {
        None
    }
    async fn committed(&self, (): (), _: Flushed) -> sheen_client::Result<()> {
        Ok(())
    }
    fn dirty_pages(&self) -> usize {
        0
    }
    fn wants_checkpoint(&self) -> bool {
        false
    }
    fn capture(&self) -> Arc<Changes> {
        Arc::new(self.0.iter().cloned().collect())
    }
    fn checkpointed(&self) {}
}

impl World {
    /// Stops the servers, has `change` edit their rows, and starts them again. Returns the rows of files and names.
    async fn edit(&self, change: impl FnOnce(&mut Rows)) -> Rows {
        sleep(Duration::from_secs(8)).await;
        (1..self.servers.len()).for_each(|server| self.kill(server));
        let mut rows = Rows::new();
        let mut volumes = Vec::new();
        for target in self.shape.mdts().chain(OSTS) {
            let drive = self.find(target, 0).1;
            let superblock = drive.borrow().superblock.clone();
            let device = drive.borrow().disk.attach();
            let volume = Volume::open(
                &self.env,
                Rc::new(ThreadedDisk::new(self.env.clone(), device)),
                &superblock,
                1 << 20,
            )
            .await
            .unwrap();
            assert!(volume.batches.is_empty(), "{target} was not idle");
            rows.extend(
                volume
                    .index
                    .scan(&Key::all(), Order::Ascending, usize::MAX)
                    .unwrap()
                    .into_iter()
                    .map(|(key, value)| ((target, key), value)),
            );
            volumes.push((target, volume));
        }
        let before = rows.clone();
        change(&mut rows);
        for (target, mut volume) in volumes {
            let changed = before
                .keys()
                .chain(rows.keys())
                .filter(|key| key.0 == target && before.get(key) != rows.get(key));
            volume
                .committer
                .checkpoint(&Editor(changed.map(|key| (key.1.clone(), rows.get(key).cloned())).collect()))
                .await
                .unwrap();
        }
        (1..self.servers.len()).for_each(|server| self.start(server));
        rows.retain(|(_, key), _| {
            b"cdeilox".iter().any(|table| Key::new(*table).and_extensions().contains(key))
        });
        rows
    }
}

fn row(table: u8, fid: Fid) -> (Target, Key) {
    (Target::Mdt(fid.mdt()), Key::new(table).fid(fid))
}

fn named(table: u8, fid: Fid, rest: impl FnOnce(Key) -> Key) -> (Target, Key) {
    let (target, key) = row(table, fid);
    (target, rest(key))
}

fn entry(directory: Fid, name: &str) -> (Target, Key) {
    named(b'd', directory, |key| key.bytes(name.as_bytes()))
}

fn link(fid: Fid, directory: Fid, name: &str) -> (Target, Key) {
    named(b'l', fid, |key| key.fid(directory).bytes(name.as_bytes()))
}

fn lose(rows: &mut Rows, key: (Target, Key)) -> Vec<u8> {
    rows.remove(&key).expect("there is such a row")
}

/// Removes an entry and its row of the listing.
fn lose_entry(rows: &mut Rows, directory: Fid, name: &str) -> Child {
    let (child, cursor) = decode(&lose(rows, entry(directory, name))).unwrap();
    lose(rows, named(b'e', directory, |key| key.u64(cursor)));
    child
}

fn add_entry(rows: &mut Rows, directory: Fid, name: &str, child: Child) {
    rows.insert(entry(directory, name), encode(&(child, 99u64)));
    rows.insert(named(b'e', directory, |key| key.u64(99)), encode(&(name.as_bytes(), child)));
    rows.insert(link(child.fid, directory, name), Vec::new());
}

/// Changes what a row starts with.
fn patch<T: serde::Serialize + serde::de::DeserializeOwned>(
    rows: &mut Rows,
    key: (Target, Key),
    change: impl FnOnce(&mut T),
) {
    let row = rows.get_mut(&key).unwrap();
    let mut start: T = decode(row).unwrap();
    let len = encode(&start).len();
    change(&mut start);
    row.splice(..len, encode(&start));
}

/// `/a` and `/c`, `/a/sub` and the striped `/w` are on different MDTs. `/a/small` is also `/c/link`.
struct Scene {
    a: Fid,
    c: Fid,
    sub: Fid,
    shards: Vec<Fid>,
    small: Fid,
    big: Fid,
    symlink: Fid,
    /// The second of the big file's three.
    object: (Target, Fid),
}

impl Scene {
    async fn build(host: &Host) -> Self {
        let names = host.client.namespace();
        let a = host.place(Fid::ROOT, "a", 1, 1).await;
        let c = host.place(Fid::ROOT, "c", 2, 1).await;
        let sub = host.place(a, "sub", 3, 1).await;
        let striped = host.place(Fid::ROOT, "w", 1, 4).await;
        for (seed, path) in (0..).zip(
            ["a/small".into(), "a/sub/x".into()]
                .into_iter()
                .chain((0..12).map(|number| format!("w/{number}"))),
        ) {
            host.put_small(&path, &noise(seed, 3000)).await;
        }
        let small_fid = host.client.metadata("a/small").await.unwrap().fid;
        names.link(small_fid, c, b"link").await.unwrap();
        let mut stripe = StripeSpec::default();
        stripe.size = Some(128 << 10);
        stripe.count = Some(StripeCount::Overstriped(4));
        stripe.first_ost = Some(OstIndex(1));
        let big = host.client.open("a/big", &small().stripe(stripe)).await.unwrap();
        big.write_at(&noise(99, 300_000), 0).await.unwrap();
        let fid = big.fid();
        let (ost, object) = big.layout().unwrap().object(1);
        big.close().await.unwrap();
        let symlink = names.make(c, b"symlink", 0o777, Node::Symlink(b"link".into())).await.unwrap().fid;
        let shards = names.sharding(striped).await.unwrap().shards;
        Self { a, c, sub, shards, small: small_fid, big: fid, symlink, object: (Target::Ost(ost), object) }
    }
}

/// `plant` damages the rows, and `outcome` says how the repaired tree differs from the first.
fn repairs(
    damage: Damage,
    plant: impl FnOnce(&Scene, &mut Rows),
    outcome: impl FnOnce(&Scene, &mut Picture),
) {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let scene = Scene::build(&host).await;
        let mut expected = host.picture("").await;
        assert_eq!(host.lfsck(false).await, []);
        let planted = world.edit(|rows| plant(&scene, rows)).await;
        let findings = host.lfsck(false).await;
        assert!(
            findings.iter().any(|finding| finding.damage == damage)
                && !findings.iter().any(|finding| finding.repaired),
            "{damage:?}: {findings:?}"
        );
        assert!(world.edit(|_| ()).await == planted, "{damage:?}: a check has changed something");

        let repaired = host.lfsck(true).await;
        assert!(
            !repaired.is_empty() && repaired.iter().all(|finding| finding.repaired),
            "{damage:?}: {repaired:?}"
        );
        assert_eq!(host.lfsck(false).await, [], "{damage:?} after {repaired:?}");
        outcome(&scene, &mut expected);
        let found = host.picture("").await;
        let summary = |all: &Picture| {
            all.iter().map(|(path, (_, nlink, data))| (path.clone(), *nlink, data.len())).collect::<Vec<_>>()
        };
        assert_eq!(summary(&found), summary(&expected), "{damage:?}");
        assert!(found == expected, "{damage:?}");
        host.empty("").await;
        assert_eq!(host.lfsck(false).await, []);
    });
}

fn same(_: &Scene, _: &mut Picture) {}

/// Moves what is under `path` to `lost+found`.
fn sheltered(all: &mut Picture, path: &str, fid: Fid) {
    let moved: Vec<_> =
        all.extract_if(.., |other, _| other == path || other.starts_with(&format!("{path}/"))).collect();
    let subdirectories = u32::from(moved[0].1.0 == FileKind::Directory);
    all.extend(
        moved.into_iter().map(|(other, what)| (other.replacen(path, &format!("/lost+found/{fid}"), 1), what)),
    );
    all.insert("/lost+found".into(), (FileKind::Directory, 2 + subdirectories, Vec::new()));
}

#[test]
fn entries_and_inodes_are_rebuilt_from_each_other() {
    repairs(Damage::MissingEntry, |s, rows| _ = lose_entry(rows, s.c, "link"), same);
    repairs(Damage::MissingEntry, |s, rows| _ = lose_entry(rows, s.a, "sub"), same);
    repairs(Damage::MissingDirectory, |s, rows| _ = lose(rows, row(b'i', s.a)), same);
    repairs(Damage::OrphanContents, |s, rows| _ = lose(rows, row(b'i', s.small)), same);
    repairs(
        Damage::DanglingEntry,
        |s, rows| _ = lose(rows, row(b'i', s.symlink)),
        |_, all| _ = all.remove("/c/symlink"),
    );
    let bogus = Child { fid: Fid::first_file(sheen_client::MdtIndex(9)), kind: FileKind::File };
    repairs(
        Damage::DanglingEntry,
        |s, rows| {
            add_entry(rows, s.c, "bogus", bogus);
            lose(rows, link(bogus.fid, s.c, "bogus"));
        },
        same,
    );
    repairs(Damage::WrongListing, |s, rows| _ = lose(rows, named(b'e', s.c, |key| key.u64(1))), same);
    repairs(
        Damage::WrongListing,
        |s, rows| _ = rows.insert(named(b'e', s.c, |key| key.u64(0xff)), encode(&(&b"ghost"[..], bogus))),
        same,
    );
}

#[test]
fn the_linkea_and_link_counts_are_put_right() {
    repairs(Damage::MissingLink, |s, rows| _ = lose(rows, link(s.small, s.c, "link")), same);
    repairs(Damage::StaleLink, |s, rows| _ = rows.insert(link(s.small, s.sub, "ghost"), Vec::new()), same);
    for nlink in [0, 1, 7] {
        repairs(
            Damage::WrongCount,
            |s, rows| patch(rows, row(b'i', s.small), |attr: &mut Attr| attr.nlink = nlink),
            same,
        );
        repairs(
            Damage::WrongCount,
            |s, rows| patch(rows, row(b'i', s.a), |attr: &mut Attr| attr.nlink = nlink),
            same,
        );
    }
    repairs(
        Damage::WrongCount,
        |s, rows| add_entry(rows, s.c, "again", Child { fid: s.sub, kind: FileKind::Directory }),
        same,
    );
    repairs(
        Damage::WrongParent,
        |s, rows| patch(rows, row(b'i', s.sub), |inode: &mut (Attr, u8, Fid)| inode.2 = s.c),
        same,
    );
}

#[test]
fn what_has_lost_its_name_is_in_lost_and_found_with_its_data() {
    let unname = |rows: &mut Rows, directory, name| {
        let child = lose_entry(rows, directory, name);
        lose(rows, link(child.fid, directory, name));
        child
    };
    repairs(
        Damage::Unreachable,
        |s, rows| _ = unname(rows, s.a, "big"),
        |s, all| sheltered(all, "/a/big", s.big),
    );
    repairs(
        Damage::Unreachable,
        |_, rows| _ = unname(rows, Fid::ROOT, "w"),
        |s, all| sheltered(all, "/w", s.shards[0]),
    );
    let only_objects =
        |s: &Scene, rows: &mut Rows| _ = (unname(rows, s.a, "big"), lose(rows, row(b'i', s.big)));
    repairs(Damage::OrphanObject, only_objects, |s, all| sheltered(all, "/a/big", s.big));
    let cycle = |s: &Scene, rows: &mut Rows| {
        let child = unname(rows, Fid::ROOT, "a");
        add_entry(rows, s.sub, "a", child);
        patch(rows, row(b'i', s.a), |inode: &mut (Attr, u8, Fid)| inode.2 = s.sub);
    };
    repairs(Damage::Unreachable, cycle, |s, all| sheltered(all, "/a", s.a));
}

#[test]
fn layouts_and_objects_are_rebuilt_from_each_other() {
    repairs(Damage::OrphanObject, |s, rows| _ = lose(rows, row(b'i', s.big)), same);
    let relabel = |s: &Scene, rows: &mut Rows| {
        patch(rows, (s.object.0, Key::new(b'o').fid(s.object.1)), |parent: &mut Option<Parent>| {
            parent.as_mut().unwrap().file = s.small
        })
    };
    repairs(Damage::MislabelledObject, relabel, same);
    repairs(
        Damage::WrongSize,
        |s, rows| patch(rows, row(b'i', s.big), |attr: &mut Attr| attr.size = 5),
        same,
    );
    repairs(
        Damage::WrongSize,
        |s, rows| patch(rows, row(b'i', s.small), |attr: &mut Attr| attr.size = 5),
        same,
    );
}

#[test]
fn an_object_that_is_gone_is_named_and_never_reads_as_a_hole() {
    [false, true].into_iter().for_each(lose_an_object);
}

/// Neither a write nor a truncate makes a new one, unless that leaves none of the old data.
fn lose_an_object(truncates: bool) {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let Scene { object: (ost, object), big, .. } = Scene::build(&host).await;
        let keys = [Key::new(b'o').fid(object), Key::new(b'c').fid(object).u64(0)];
        world.edit(|rows| _ = keys.map(|key| lose(rows, (ost, key)))).await;
        let [Finding { damage, fid, repaired, .. }] = host.lfsck(true).await.try_into().unwrap();
        assert_eq!((damage, fid, repaired), (Damage::MissingObject, big, false));
        let read = world.host().await.read("a/big").await;
        assert!(matches!(read, Err(sheen_client::Error::Io(_))), "{:?}", read.map(|data| data.len()));

        let host = world.host().await;
        let options = sheen_client::OpenOptions::new().write(true);
        let size = host.client.metadata("a/big").await.unwrap().size;
        let file = host.client.open("a/big", &options).await.unwrap();
        if truncates {
            file.set_len(size - 1).await.and(file.close().await).unwrap();
            assert_eq!(host.lfsck(true).await[0].damage, Damage::MissingObject);
        } else {
            let written = file.write_at(&noise(1, size.try_into().unwrap()), 1).await.and(file.close().await);
            assert!(matches!(written, Err(sheen_client::Error::Io(_))), "{written:?}");
        }
        assert!(matches!(host.read("a/big").await, Err(sheen_client::Error::Io(_))));
        let file = host.client.open("a/big", &options.truncate(true)).await.unwrap();
        file.write_at(&noise(2, 300_000), 0).await.and(file.close().await).unwrap();
        assert!(host.read("a/big").await.unwrap() == noise(2, 300_000));
        host.empty("").await;
        assert_eq!(host.lfsck(false).await, []);
    });
}

#[test]
fn a_committed_change_that_damage_stops_is_logged() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);
    let absent = simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let absent = Fid { oid: 9999, ..host.place(Fid::ROOT, "a", 1, 1).await };
        // MDT 0 has decided on its transaction 1, of which MDT 1's part adds a link to an inode that is gone.
        let no_locks = Vec::<()>::new();
        let count = (9u8, absent, 1i64, false);
        let intent = encode(&((0u16, 1u64), no_locks, vec![count]));
        let decision = encode(&(None::<()>, vec![(1u16, 2u64)], 0u32));
        let planted =
            [((mdt(1), Key::new(b'w').u64(2)), intent), ((mdt(0), Key::new(b'y').u64(1)), decision)];
        world.edit(|rows| rows.extend(planted)).await;
        host.assert_nothing_leaks().await;
        absent
    });
    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.contains(&format!("a change that other MDTs have made cannot be made to {absent}")), "{log}");
}

#[test]
fn shards_are_rebuilt_from_each_other() {
    for shard in [0, 2] {
        repairs(Damage::MissingShard, |s, rows| _ = lose(rows, row(b'i', s.shards[shard])), same);
    }
    repairs(
        Damage::WrongShard,
        |s, rows| patch(rows, row(b'i', s.shards[3]), |attr: &mut Attr| attr.mode = 0o777),
        same,
    );
    let misplace = |s: &Scene, rows: &mut Rows| {
        let right = shard_of(&s.shards, b"7").unwrap();
        let child = lose_entry(rows, right, "7");
        lose(rows, link(child.fid, right, "7"));
        add_entry(rows, *s.shards.iter().find(|shard| **shard != right).unwrap(), "7", child);
    };
    repairs(Damage::MisplacedEntry, misplace, same);
}

#[test]
fn a_rebuilt_file_has_all_its_names_before_the_repair_has_ended() {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let scene = Scene::build(&host).await;
        let names = host.client.namespace();
        names.set_xattr(scene.small, b"user.kept", b"value", sheen_client::XattrMode::Any).await.unwrap();
        world.edit(|rows| _ = lose(rows, row(b'i', scene.small))).await;
        let order = super::Order { pass: super::Pass::Contents, from: Vec::new(), repair: true };
        assert_eq!(names.check(scene.small.mdt(), order).await.unwrap().findings.len(), 1);
        host.client.remove_file("a/small").await.unwrap();
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        assert_eq!(host.read("c/link").await.unwrap(), noise(0, 3000));
        assert_eq!(names.xattr(scene.small, b"user.kept").await.unwrap(), b"value");
    });
}

#[test]
fn damage_to_a_snapshot_is_reported_until_that_is_deleted() {
    type Plant = fn(&Scene) -> (Target, Key);
    let plants: [Plant; 3] = [
        |s| (Target::Mdt(s.small.mdt()), Key::new(b'h').key(&row(b'c', s.small).1).bytes(&[0]).u64(1)),
        |s| (Target::Mdt(s.c.mdt()), Key::new(b'h').key(&entry(s.c, "link").1).bytes(&[0]).u64(1)),
        |s| (s.object.0, Key::new(b'p').fid(s.object.1).u64(0).u64(1)),
    ];
    for plant in plants {
        simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
            let host = world.host().await;
            let scene = Scene::build(&host).await;
            host.take("s").await;
            host.empty("").await;
            assert_eq!(host.lfsck(true).await, []);
            world.edit(|rows| _ = lose(rows, plant(&scene))).await;
            let findings = host.lfsck(true).await;
            let reported =
                |one: &Finding| one.damage == Damage::DamagedSnapshot && one.fid.ver == 1 && !one.repaired;
            assert!(!findings.is_empty() && findings.iter().all(reported), "{findings:?}");
            host.delete("s").await;
            assert_eq!(host.lfsck(true).await, []);
        });
    }
}
