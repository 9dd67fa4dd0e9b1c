//! Faults drawn from the seed. None lasts long enough to cost a client its lease, and none destroys
//! the last copy of anything, so no call may fail.

use std::collections::BTreeSet;
use std::time::Duration;

use sheen_client::Target;
use sheen_client::admin::ClientAdmin;
use sheen_lnet::driver::Hindrance;
use tokio::time::sleep;

use super::growth::Operator;
use super::{Host, World};

/// Has one spell of faults, and heals it. Returns how many bytes a scrub repaired.
pub(super) async fn spell(world: &World, hosts: &[Host]) -> u64 {
    let map = hosts[0].client.cluster().current_map().await;
    let all = || {
        map.targets.iter().flat_map(|(target, chain)| chain.iter().map(|(replica, _)| (*target, replica.0)))
    };
    let replicated: Vec<_> = all().filter(|(target, _)| map.targets[target].replicas.len() > 1).collect();
    let (target, replica) = replicated[world.below(replicated.len())];
    *world.echo.percent.lock().unwrap() = [0, 0, 5, 30][world.below(4)];
    let has_spare = world.servers.iter().any(|server| server.drives().is_empty());
    match world.below(14) {
        4.. if has_spare => {
            let storm = async {
                sleep(Duration::from_millis(world.env.below(1 << world.below(11)))).await;
                storm(world, hosts, target, replica).await;
            };
            let (moved, old) = all().nth(world.below(all().count())).unwrap();
            tokio::join!(biased; relocate(world, moved, old), storm);
        }
        0 => {
            hosts[0].until_in_sync().await;
            world.replace(target, replica).await;
            hosts[0].until_in_sync().await;
        }
        1 | 2 if matches!(target, Target::Ost(_)) => {
            hosts[0].until_in_sync().await;
            world.rot(target, replica, 1 + world.env.below(8));
            sleep(Duration::from_millis(300)).await;
            // An earlier spell may yet cost a replica its lease for a moment, and the scrub then leaves it out.
            let mut repaired = 0;
            for _ in 0..4 {
                let findings = hosts[0].scrub().await;
                assert!(findings.lost.is_empty(), "{findings:?}");
                repaired += findings.repaired_bytes;
                if findings.faults.is_empty() {
                    return repaired;
                }
                assert!(findings.faults.iter().all(|fault| fault.ends_with("not in sync")), "{findings:?}");
                hosts[0].until_in_sync().await;
            }
            panic!("no scrub reached every replica");
        }
        _ => storm(world, hosts, target, replica).await,
    }
    0
}

/// Moves a replica to a spare server: in one step, or by adding one and removing one.
async fn relocate(world: &World, target: Target, old: u8) {
    let operator = Operator::new(world).await;
    let present: Vec<_> = operator.replicas(target).await;
    let new = present.last().unwrap() + 1;
    match world.below(2) {
        0 => operator.shift(target, old, new).await,
        _ if present.len() < target.replica_counts()[2].into() => {
            operator.add(target, new).await;
            operator.remove(target, old).await;
        }
        _ => {
            operator.remove(target, old).await;
            operator.add(target, new).await;
        }
    }
}

async fn storm(world: &World, hosts: &[Host], target: Target, replica: u8) {
    let (owner, drive) = world.find(target, replica);
    let length = Duration::from_millis([world.env.below(400), 2500 + world.env.below(2000)][world.below(2)]);
    let mut down = BTreeSet::new();
    let everyone = || world.all().chain(hosts.iter().map(|host| host.id));
    let anyone = || everyone().nth(world.below(everyone().count())).unwrap();
    let first_oss = usize::from(1 + world.shape.mdts) * usize::from(world.shape.members);
    for _ in 0..1 + world.below(3) {
        let oss = first_oss + world.below(world.servers.len() - first_oss);
        let server = [oss, world.below(world.servers.len())][world.below(2)];
        let host = &hosts[world.below(hosts.len())];
        match world.below(16) {
            0 => {
                world.kill(server);
                down.insert(server);
            }
            kind @ 1..=3 => {
                let struck = if kind == 3 { world.all() } else { server..server + 1 };
                down.extend(struck.inspect(|server| world.cut_power(*server)));
            }
            4 => world.servers[server].process.borrow().freeze(length),
            5 => world.partition(&[server], everyone()),
            6 => world.partition(&[server], [world.below(world.servers.len())]),
            7 => everyone()
                .filter(|other| *other != server)
                .for_each(|other| world.network.hinder(other, server, Hindrance::Cut)),
            8 => (0..6).for_each(|_| world.network.hinder(server, anyone(), Hindrance::Cut)),
            // An OSS and a client that can still reach each other, and do not hear of the new chains.
            9 | 10 => {
                world.partition(&[oss], world.all());
                world.partition(&[host.id], 0..world.shape.members.into());
            }
            11 => (0..40).for_each(|_| {
                world.network.hinder(anyone(), anyone(), Hindrance::Delay(1 << world.below(8)))
            }),
            12 => world.network.sever(|| world.below(2) == 0),
            13 => host.process.freeze(length),
            14 => drive.borrow().hangs_until.set(tokio::time::Instant::now() + length),
            // The disk dies in the middle of a write or a flush, while its server lives.
            _ => {
                let mut drive = drive.borrow_mut();
                drive.doomed = true;
                if world.below(3) == 0 {
                    drive.disk.fail_next_flush()
                } else {
                    drive.disk.cut_power_after(world.env.below(30))
                }
            }
        }

        sleep(Duration::from_millis(world.env.below(1 << world.below(8)))).await;
    }
    sleep(length).await;
    if std::mem::take(&mut drive.borrow_mut().doomed) {
        world.cut_power(owner);
        down.insert(owner);
    }
    world.network.heal();
    down.into_iter().for_each(|server| world.start(server));
    // The next spell may well strike during a resync or an election, but clients get to renew.
    sleep(Duration::from_millis(world.env.below(600)) + length / 5).await;
}
