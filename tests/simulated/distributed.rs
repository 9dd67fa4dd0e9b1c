//! Several MDTs: placement, transactions under crashes and races, and what a lost MDT blocks.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::gateway::ClientExt;
use sheen_client::{
    Error, Fid, MdtIndex, Node, RenameMode, SetAttr, ShardSpec, StripeCount, StripeSpec, Striping, Target,
};
use sheen_lnet::driver::Hindrance;
use sheen_proto::FidSequences;
use sheen_proto::shards::shard_of;
use tokio::time::{sleep, timeout};

use super::{Host, Shape, World, mdt, seeds, simulate_shape, small};

const ROOT: Fid = Fid::ROOT;
const SECOND: Duration = Duration::from_secs(1);

fn four<T>(seed: u64, test: impl AsyncFnOnce(&World, Host) -> T) -> T {
    simulate_shape(Shape::FOUR_MDTS, seed, async |world| test(world, world.host().await).await)
}

#[test]
fn top_level_trees_spread_and_defaults_are_inherited_across_mdts() {
    four(1, async |_, host| {
        let client = &host.client;
        let names = host.client.namespace();
        let mut tally = [0; 4];
        for top in 0..8 {
            let fid = client.create_dir(top.to_string()).await.unwrap().fid;
            assert_eq!(client.create_dir(format!("{top}/below")).await.unwrap().fid.mdt(), fid.mdt());
            tally[usize::from(fid.mdt().0)] += 1;
        }
        assert_eq!(tally, [2; 4]);

        let far = host.place(ROOT, "far", 3, 1).await;
        let mut stripe = StripeSpec::default();
        stripe.count = Some(StripeCount::Overstriped(7));
        names.set_default_stripe(ROOT, stripe).await.unwrap();
        let file = client.open("far/f", &small()).await.unwrap();
        assert!(
            matches!(names.striping(file.fid()).await, Ok(Striping::File(layout)) if layout.stripe_count() == 7)
        );

        names.set_default_shards(far, Some(ShardSpec::new(3, Some(MdtIndex(2))))).await.unwrap();
        client.create_dir("far/a").await.unwrap();
        let shards = names.sharding(client.create_dir("far/a/b").await.unwrap().fid).await.unwrap().shards;
        assert_eq!(shards.iter().map(|shard| shard.mdt().0).collect::<Vec<_>>(), [2, 3, 0]);
        let unknown = Node::PlacedDirectory(ShardSpec::new(1, Some(MdtIndex(4))));
        assert_eq!(names.make(ROOT, b"x", 0o755, unknown).await, Err(Error::invalid("there is no MDT 4")));
        for stale in [Fid::first_file(MdtIndex(9)), Fid { oid: 999, ..far }, Fid::first_object(MdtIndex(0))] {
            assert_eq!(
                (names.attr(stale).await, names.link(stale, far, b"l").await),
                (Err(Error::Stale), Err(Error::Stale))
            );
        }
    });
}

#[test]
fn a_create_costs_the_same_with_any_number_of_mdts_and_touches_only_one() {
    let cost = |mdts| {
        simulate_shape(Shape { mdts, ..Shape::PLAIN }, 1, async |world| {
            let host = world.host().await;
            let directory = host.place(ROOT, "d", 0, mdts).await;
            let shards = host.client.namespace().sharding(directory).await.unwrap().shards;
            for number in 0..40 {
                host.put_small(&format!("d/warm{number}"), b"data").await;
            }
            sleep(3 * SECOND).await;
            // Nothing can be asked of the MGS or the OSTs now.
            world
                .all()
                .filter(|server| !(1..=mdts.into()).contains(server))
                .for_each(|server| world.kill(server));
            let counts = async |index| {
                [host.count([mdt(index)], "requests").await, host.count([mdt(index)], "commits").await]
            };
            let mut costs = Vec::new();
            for name in (0..20).map(|number| format!("f{number}")) {
                let before = join_all((0..mdts).map(counts)).await;
                host.put_small(&format!("d/{name}"), b"data").await;
                for (index, (before, after)) in
                    (0..).zip(before.iter().zip(join_all((0..mdts).map(counts)).await))
                {
                    match shard_of(&shards, name.as_bytes()).unwrap().mdt() == MdtIndex(index) {
                        true => costs.push([after[0] - before[0], after[1] - before[1]]),
                        false => assert_eq!(*before, after),
                    }
                }
            }
            costs
        })
    };
    // Create, store and close; the first two commit.
    assert_eq!([1, 2, 4].map(cost), [[[3, 2]; 20]; 3]);
}

/// Which of the names in `paths` exist, with their link counts and modes.
async fn state(host: &Host, paths: [&str; 4]) -> [Option<(Fid, u32, u16)>; 4] {
    let all = join_all(paths.map(|path| host.client.metadata(path))).await;
    std::array::from_fn(|at| all[at].as_ref().ok().map(|attr| (attr.fid, attr.nlink, attr.mode)))
}

/// Each MDT in turn, and all at once, lose power at each millisecond of each kind of transaction. In half of the
/// cases the client dies too, so that no retry finishes the work.
#[test]
fn a_transaction_is_atomic_through_a_crash_at_each_step() {
    const PATHS: [&str; 4] = ["a/x", "b/y", "a", "b"];
    let in_doubt = Cell::new(0);
    for (kind, client_dies) in (0..6).flat_map(|kind| [(kind, false), (kind, true)]) {
        four(kind, async |world, observer| {
            let a = observer.place(ROOT, "a", 1, 1).await;
            let b = observer.place(ROOT, "b", 2, 1).await;
            let c = observer.place(ROOT, "c", 3, 1).await;
            let names = observer.client.namespace();
            for (from, to) in world.all().flat_map(|from| world.all().map(move |to| (from, to))) {
                world.network.hinder(from, to, Hindrance::Delay(1));
            }
            for victims in [1..2, 2..3, 3..4, 4..5, 1..5] {
                for millis in 0.. {
                    // The file lives on a third MDT, and the directory on all.
                    match kind {
                        0..3 => {
                            observer.put_small("c/f", b"data").await;
                            names.rename((c, b"f"), (a, b"x"), RenameMode::Replace).await.unwrap();
                        }
                        3..5 => _ = observer.place(a, "x", 0, 4).await,
                        _ => {}
                    }
                    let before = state(&observer, PATHS).await;
                    let actor = world.host().await;
                    let user = actor.client.namespace();
                    let x = before[0].map_or(ROOT, |(fid, ..)| fid);
                    join_all([a, b].map(|fid| user.attr(fid))).await;
                    let mut change = Box::pin(async {
                        match kind {
                            0 | 3 => user.rename((a, b"x"), (b, b"y"), RenameMode::Replace).await,
                            1 => user.link(x, b, b"y").await.map(drop),
                            2 => user.unlink(a, b"x").await.map(drop),
                            4 => user.remove_dir(a, b"x").await.map(drop),
                            _ => user
                                .make(
                                    b,
                                    b"y",
                                    0o755,
                                    Node::PlacedDirectory(ShardSpec::new(4, Some(MdtIndex(3)))),
                                )
                                .await
                                .map(drop),
                        }
                    });
                    let early = timeout(Duration::from_millis(millis), &mut change).await.ok();
                    victims.clone().for_each(|server| world.cut_power(server));
                    if client_dies {
                        actor.process.kill();
                    }
                    sleep(Duration::from_millis(30)).await;
                    let survivors = (1..5)
                        .filter(|server| !victims.contains(server))
                        .map(|server| mdt(u16::try_from(server).unwrap() - 1));
                    in_doubt.set(in_doubt.get() + observer.count(survivors, "intents").await);
                    victims.clone().for_each(|server| world.start(server));
                    let outcome = if client_dies || early.is_some() {
                        early.clone()
                    } else {
                        Some((&mut change).await)
                    };
                    drop(change);
                    assert!(outcome.as_ref().is_none_or(Result::is_ok), "{outcome:?}");

                    if outcome.is_none() {
                        // A coordinator that has survived carries on, and may have to wait out the client's lease.
                        sleep(Duration::from_secs(15)).await;
                    }
                    let what = format!("kind {kind}, servers {victims:?}, after {millis} ms");
                    observer
                        .until_all(|_, health| {
                            health
                                .is_none_or(|health| {
                                    health.counters.get("intents").is_some_and(|count| *count > 0)
                                })
                                .then(|| what.clone())
                        })
                        .await;
                    let after = state(&observer, PATHS).await;
                    let links = |found: [Option<(Fid, u32, u16)>; 4]| {
                        found.map(|one| one.map_or(0, |(_, nlink, _)| nlink))
                    };
                    let done =
                        [[0, 1, 2, 2], [2, 2, 2, 2], [0, 0, 2, 2], [0, 2, 2, 3], [0, 0, 2, 2], [0, 2, 2, 3]]
                            [usize::try_from(kind).unwrap()];
                    assert!(
                        links(after) == done || (outcome.is_none() && after == before),
                        "{what}: {after:?}"
                    );
                    assert_eq!(observer.lfsck(false).await, [], "{what}");
                    if !client_dies {
                        actor.client.shutdown().await.unwrap();
                    }
                    observer.empty("a").await;
                    observer.empty("b").await;
                    if early.is_some() {
                        break;
                    }
                }
            }
            observer.assert_nothing_leaks().await;
        });
    }
    assert!(in_doubt.get() > 100, "only {} crashes met an intent", in_doubt.get());
}

#[test]
fn two_directories_moved_into_each_other_at_once_form_no_cycle() {
    for seed in seeds("0..30") {
        four(seed, async |world, host| {
            let other = world.host().await;
            let place = async |parent, name| {
                host.place(parent, name, world.env.random::<u16>() % 4, [1, 4][world.below(2)]).await
            };
            let p = place(ROOT, "p").await;
            let q = place(ROOT, "q").await;
            let a = place(p, "a").await;
            let b = place(q, "b").await;
            let in_a = place(a, "inner").await;
            let in_b = place(b, "inner").await;
            let one = host.client.namespace();
            let two = other.client.namespace();
            join_all([&one, &two].into_iter().flat_map(|user| [p, q, in_a, in_b].map(|fid| user.attr(fid))))
                .await;
            let outcomes = tokio::join!(biased; one.rename((p, b"a"), (in_b, b"a"), RenameMode::Replace), two.rename((q, b"b"), (in_a, b"b"), RenameMode::Replace));
            let refusal = Err(Error::invalid("a directory cannot be moved into itself"));
            assert!(
                outcomes == (Ok(()), refusal.clone()) || outcomes == (refusal, Ok(())),
                "seed {seed}: {outcomes:?}"
            );
            host.assert_nothing_leaks().await;
        });
    }
}

/// A token moves on through names on different MDTs. Whoever finds that it has left one must find it in a later one.
#[test]
fn a_rename_across_mdts_shows_at_one_moment() {
    for seed in seeds("0..12") {
        four(seed, async |world, host| {
            let lookers = [world.host().await, world.host().await];
            let done = Cell::new(false);
            host.place(ROOT, "d", 0, 4).await;
            host.put_small("d/0", b"token").await;
            for (from, to) in world.all().flat_map(|from| world.all().map(move |to| (from, to))) {
                world.network.hinder(from, to, Hindrance::Delay(1 + world.env.below(9)));
            }
            let pass = async {
                for at in 0..30 {
                    host.client.rename(format!("d/{at}"), format!("d/{}", at + 1)).await.unwrap();
                }
                done.set(true);
            };
            let look = async |looker: &Host| {
                let exists = async |at: u32| looker.client.metadata(format!("d/{at}")).await.is_ok();
                let mut at = 0;
                while !done.get() {
                    let next_first = exists(at + 1).await;
                    if exists(at).await {
                        assert!(!next_first, "seed {seed}: the token is at {at} and after it");
                        sleep(Duration::from_millis(1)).await;
                    } else {
                        at += 1;
                        assert!(at <= 30, "seed {seed}: the token was nowhere");
                    }
                }
            };
            tokio::join!(biased; pass, join_all(lookers.iter().map(look)));
        });
    }
}

#[test]
fn every_shard_enforces_its_directorys_permissions_and_counts_for_its_times() {
    four(1, async |world, host| {
        let directory = host.place(ROOT, "d", 1, 4).await;
        let other = world.host().await;
        let user = other.client.namespace_for(sheen_client::gateway::Credentials {
            uid: 7,
            gid: 7,
            groups: Vec::new(),
        });
        for (mode, expected) in [(0o777, Ok(())), (0o755, Err(Error::Access))] {
            let mut set = SetAttr::default();
            set.mode = Some(mode);
            host.client.namespace().set_attr(directory, set, None).await.unwrap();
            for number in 0..16 {
                let before = host.client.metadata("d").await.unwrap();
                sleep(SECOND).await;
                assert_eq!(
                    user.make(directory, format!("{mode}.{number}").as_bytes(), 0o755, Node::Directory)
                        .await
                        .map(drop),
                    expected
                );
                let after = host.client.metadata("d").await.unwrap();
                assert_eq!(
                    (after.mtime > before.mtime, after.nlink - before.nlink),
                    (expected.is_ok(), expected.is_ok().into())
                );
            }
        }
        assert_eq!(host.client.remove_dir("d").await, Err(Error::NotEmpty));
    });
}

#[test]
fn a_lost_mdt_blocks_only_the_paths_through_it() {
    four(1, async |world, host| {
        let striped = host.place(ROOT, "striped", 1, 4).await;
        let shards = host.client.namespace().sharding(striped).await.unwrap().shards;
        host.place(ROOT, "near", 1, 1).await;
        host.place(ROOT, "far", 2, 1).await;
        let lost = world.find(Target::Mdt(MdtIndex(2)), 0).0;
        world.kill(lost);
        for user in [host, world.host().await] {
            let works = async |path: String| {
                let work = async {
                    user.client.metadata(path.split('/').next().unwrap()).await.unwrap();
                    user.put_small(&path, b"data").await;
                    assert_eq!(user.read(&path).await.unwrap(), b"data");
                };
                timeout(20 * SECOND, work).await.is_ok()
            };
            // A change that needs every shard waits, and holds up none of them.
            let names = user.client.namespace();
            let mut set = sheen_client::SetAttr::default();
            set.mode = Some(0o755);
            assert!(timeout(5 * SECOND, names.set_attr(striped, set, None)).await.is_err());
            let name = (0..)
                .map(|number| format!("x{number}"))
                .find(|name| shard_of(&shards, name.as_bytes()).unwrap().mdt() == MdtIndex(1));
            for _ in 0..8 {
                let path = format!("striped/{}", name.as_ref().unwrap());
                let began = tokio::time::Instant::now();
                user.put_small(&path, b"data").await;
                assert!(began.elapsed() < SECOND);
                sleep(SECOND).await;
            }
            assert!(works("near/f".into()).await && !works("far/f".into()).await);
            for name in (0..12).map(|number| number.to_string()) {
                let is_there = shard_of(&shards, name.as_bytes()).unwrap().mdt() != MdtIndex(2);
                assert_eq!(works(format!("striped/{name}")).await, is_there);
            }
            for top in (0..4).map(|number| format!("{}.{number}", user.id)) {
                timeout(20 * SECOND, user.client.create_dir(&top)).await.unwrap().unwrap();
                assert!(works(format!("{top}/f")).await);
            }
        }
        world.start(lost);
        world.host().await.assert_nothing_leaks().await;
    });
}
