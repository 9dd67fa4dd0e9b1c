//! When a leader that still has its majority hands over, and when it does not.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::{Condition, Role, Target};
use tokio::time::{Instant, sleep, timeout};

use super::replicas::{on, triple};
use super::{MDT, OSTS, writing};
use crate::noise;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_leader_that_is_cut_off_from_a_target_hands_over_to_a_member_that_is_not() {
    for (target, role) in [(OSTS[0], Role::Head), (Target::Mgt, Role::Leader)] {
        triple(1, async |world, host| {
            let file = host.client.open("f", &writing().stripe(on(0))).await.unwrap();
            file.write_at(b"before", 0).await.unwrap();
            file.sync().await.unwrap();
            let leader = host.with_role(MDT, Role::Leader).await;
            let front = host.with_role(target, role).await;
            world.partition(&[world.find(MDT, leader).0], [world.find(target, front).0]);
            if target == Target::Mgt {
                // Only the map says where the new head is.
                world.kill(world.find(OSTS[0], 0).0);
            }
            timeout(30 * SECOND, file.set_len(2)).await.expect("the MDS reaches the OST").unwrap();
            assert_eq!(host.read("f").await.unwrap(), b"be");
        });
    }
}

#[test]
fn a_member_whose_device_hangs_is_not_handed_the_lead() {
    // The hand-over comes about 12 s after the cut, and a member that has hung for 10 s no longer answers.
    for (step, delay) in [(1, 5), (2, 5), (1, 10), (2, 10)] {
        triple(1, async |world, host| {
            let file = host.client.open("f", &writing().stripe(on(0))).await.unwrap();
            file.write_at(b"before", 0).await.and(file.sync().await).unwrap();
            let term = async || host.client.health(MDT).await.unwrap().counters["term"];
            let before = term().await;
            let leader = host.with_role(MDT, Role::Leader).await;
            let hung = (leader + step) % 3;
            let sound = (leader + 3 - step) % 3;
            world.partition(&[world.find(MDT, leader).0], [world.find(OSTS[0], 0).0]);
            let hang = async {
                sleep(delay * SECOND).await;
                world.find(MDT, hung).1.borrow().hangs_until.set(Instant::now() + 60 * SECOND);
            };
            let (cut, ()) = tokio::join!(biased; timeout(45 * SECOND, file.set_len(2)), hang);
            cut.expect("the MDS reaches the OST").unwrap();
            assert_eq!((host.with_role(MDT, Role::Leader).await, term().await), (sound, before + 1));
        });
    }
}

#[test]
fn an_heir_whose_device_hangs_at_any_point_of_its_election_holds_nobody_up() {
    let mut elected = false;
    for (step, flushes) in [1, 2].into_iter().flat_map(|step| (1..=4).map(move |flushes| (step, flushes))) {
        triple(1, async |world, host| {
            let file = host.client.open("f", &writing().stripe(on(0))).await.unwrap();
            file.write_at(b"before", 0).await.and(file.sync().await).unwrap();
            let leader = host.with_role(MDT, Role::Leader).await;
            let hung = (leader + step) % 3;
            world.partition(&[world.find(MDT, leader).0], [world.find(OSTS[0], 0).0]);
            // An heir stores the entry that shows it to be fit, its vote, its election and its first entry.
            let hang = async {
                sleep(8 * SECOND).await;
                world.find(MDT, hung).1.borrow().hangs_after.set(Some(flushes));
                sleep(8 * SECOND).await;
                host.replicas(MDT).await.remove(hung.into()).unwrap().role
            };
            let (cut, role) = tokio::join!(biased; timeout(30 * SECOND, file.set_len(2)), hang);
            cut.expect("the MDS reaches the OST").unwrap();
            elected |= role == Role::Leader;
            sleep(15 * SECOND).await;
            assert_ne!(host.with_role(MDT, Role::Leader).await, hung);
        });
    }
    assert!(elected, "no device hung between an election and the start of the service");
}

#[test]
fn a_leader_whose_device_hangs_hands_over_and_says_why() {
    for target in [MDT, Target::Mgt] {
        triple(1, async |world, host| {
            let hung = host.with_role(target, Role::Leader).await;
            world.find(target, hung).1.borrow().hangs_until.set(Instant::now() + 60 * SECOND);
            // It commits on both.
            host.take("s").await;
            sleep(8 * SECOND).await;
            assert_eq!(host.with_role(target, Role::Leader).await, hung, "it may be merely slow");
            sleep(5 * SECOND).await;
            let health = host.client.health(target).await.unwrap();
            assert_eq!(health.condition, Condition::InSync);
            let health = host.replicas(target).await.remove(hung.into()).unwrap();
            assert_eq!(health.condition, Condition::Waiting("its device does not answer".into()));
            assert_ne!(host.with_role(target, Role::Leader).await, hung);
            host.until_in_sync().await;
        });
    }
}

#[test]
fn a_leader_that_cannot_read_its_rows_hands_over_although_it_cannot_stop() {
    triple(1, async |world, host| {
        let files = (0..100).map(|number| (number.to_string(), noise(number, 4000)));
        for (name, data) in files.clone() {
            host.put_small(&name, &data).await;
        }
        // After a checkpoint and a restart, no member has the files in memory.
        sleep(5 * SECOND).await;
        (0..3).for_each(|member| world.start(world.find(MDT, member).0));
        let reader = world.host().await;
        reader.until_in_sync().await;
        let drive = world.find(MDT, reader.with_role(MDT, Role::Leader).await).1;
        drive.borrow().hangs_until.set(Instant::now() + 60 * SECOND);
        reader.client.create_dir("d").await.unwrap();
        drive.borrow_mut().doomed = true;
        let pages = drive.borrow().superblock.geometry.index.clone().step_by(4096);
        pages.for_each(|page| drive.borrow().disk.flip_bit(page, 0));

        let before = reader.client.health(MDT).await.unwrap().counters["term"];
        for (name, data) in files {
            assert!(timeout(5 * SECOND, reader.read(&name)).await.unwrap().unwrap() == data);
        }
        assert_eq!(reader.client.health(MDT).await.unwrap().counters["term"], before + 1);
    });
}

#[test]
fn the_lead_does_not_go_back_and_forth_when_every_member_is_cut_off_from_something() {
    triple(1, async |world, host| {
        let mut files = Vec::new();
        for ost in [0, 1] {
            let file = host.client.open(&ost.to_string(), &writing().stripe(on(ost))).await.unwrap();
            file.write_at(b"before", 0).await.and(file.sync().await).unwrap();
            files.push(file);
        }
        let term = async || host.client.health(MDT).await.unwrap().counters["term"];
        let before = term().await;
        let leader = host.with_role(MDT, Role::Leader).await;
        for member in 0..3 {
            let head = world.find(OSTS[usize::from(member != leader)], 0).0;
            world.partition(&[world.find(MDT, member).0], [head]);
        }
        let cut = join_all(files.iter().map(async |file| {
            loop {
                file.set_len(2).await.and(file.set_len(3).await).unwrap();
                sleep(SECOND).await;
            }
        }));
        timeout(120 * SECOND, cut).await.unwrap_err();
        assert_eq!(term().await, before + 1);
        world.network.heal();
    });
}

#[test]
fn a_target_that_nobody_reaches_moves_no_leader() {
    triple(1, async |world, host| {
        let file = host.client.open("f", &writing().stripe(on(0))).await.unwrap();
        file.write_at(b"before", 0).await.unwrap();
        file.sync().await.unwrap();
        let term = async || host.client.health(MDT).await.unwrap().counters["term"];
        let before = term().await;
        let servers = [0, 1, 2].map(|replica| world.find(OSTS[0], replica).0);
        servers.iter().for_each(|server| world.kill(*server));
        let restart = async {
            sleep(40 * SECOND).await;
            servers.iter().for_each(|server| world.start(*server));
        };
        tokio::join!(biased; file.set_len(2), restart).0.unwrap();
        sleep(20 * SECOND).await;
        assert_eq!(term().await, before);
    });
}
