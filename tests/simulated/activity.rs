//! What a replica tells `sheen top`.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::admin::ClientAdmin;
use sheen_client::{Error, Target};
use sheen_cluster::job;
use sheen_proto::ReplicaIndex;
use sheen_proto::activity::{Activity, Label, Op, Usage};
use tokio::time::sleep;

use super::world::Host;
use super::{MDT, OSTS, simulate, small, writing};
use crate::noise;

const WINDOW: Duration = Duration::from_secs(30);
const MIB: u64 = 1 << 20;

impl Host {
    async fn watch(&self, target: Target, window: Duration) -> sheen_client::Result<Activity> {
        self.client.cluster().activity(target, ReplicaIndex(0), window).await
    }
}

fn usage(activities: &[Activity], job: &str) -> Usage {
    let mut sum = Usage::default();
    activities
        .iter()
        .filter_map(|one| one.jobs.named.get(&Label::new(job.as_bytes())))
        .for_each(|one| sum.add(one));
    sum
}

#[test]
fn what_is_read_ahead_and_written_behind_is_charged_to_its_job() {
    simulate(1, async |world| {
        let host = world.host().await;
        let reader = world.host().await;
        let observer = world.host().await;
        let work = async {
            sleep(Duration::from_secs(1)).await;
            // Each leaves a buffer unfilled, which a timer that serves all jobs sends.
            let write = async |name: &str, options, len| {
                let file = host.client.open(name, &options).await.unwrap();
                file.write_at(&noise(1, len), 0).await.unwrap();
                sleep(Duration::from_secs(2)).await;
            };
            tokio::join!(
                job::scope(Label::new(b"large"), write("/large", writing(), (12 << 20) + 500_000)),
                job::scope(Label::new(b"short"), write("/short", writing(), 200_000)),
                job::scope(Label::new(b"small"), write("/small", small(), 40_000)),
            );
            sleep(Duration::from_secs(1)).await;
            let read = async {
                let file = reader.client.open("/large", &Default::default()).await.unwrap();
                for offset in (0..2 * MIB).step_by(64 << 10) {
                    file.read_parts(64 << 10, offset).await.unwrap();
                }
                sleep(Duration::from_secs(1)).await;
            };
            job::scope(Label::new(b"reader"), read).await;
        };
        let watched = join_all([MDT].into_iter().chain(OSTS).map(|target| observer.watch(target, WINDOW)));
        let all: Vec<_> = tokio::join!(watched, work).0.into_iter().map(Result::unwrap).collect();
        let (mdt, osts) = all.split_at(1);

        let near =
            |bytes: u64, data: u64| assert!((data..data + data / 20).contains(&bytes), "{bytes} for {data}");
        near(usage(osts, "large").written_bytes, 12 * MIB + 500_000);
        near(usage(osts, "short").written_bytes, 200_000);
        near(usage(mdt, "small").written_bytes, 40_000);
        assert!(usage(osts, "reader").read_bytes > 3 * MIB, "it reads ahead");
        let nameless = usage(&all, "");
        assert!(nameless.read_bytes + nameless.written_bytes < 4000, "{nameless:?}");
        // The reader's close is the fourth, and all ran in the background.
        assert_eq!(mdt[0].ops[&Op::Close].count(), 4);
        for activity in &all {
            let charged: u64 = activity.jobs.named.values().map(|usage| usage.requests).sum();
            assert_eq!(charged, activity.ops.values().map(|tally| tally.count()).sum::<u64>());
            assert_eq!(activity.in_flight, [0, 0]);
        }
    });
}

#[test]
fn a_replica_takes_few_watchers_for_a_short_time() {
    simulate(1, async |world| {
        let host = world.host().await;
        for target in [Target::Mgt, MDT, OSTS[0]] {
            for window in [Duration::ZERO, Duration::from_secs(61), Duration::MAX] {
                assert!(matches!(host.watch(target, window).await, Err(Error::Invalid(_))));
            }
            for _ in 0..2 {
                let answers = join_all((0..10).map(|_| host.watch(target, WINDOW))).await;
                assert_eq!(answers.iter().flatten().count(), 8);
            }
        }
    });
}
