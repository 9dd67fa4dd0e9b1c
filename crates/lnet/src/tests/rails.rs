//! Choosing among a server's NIDs. The in-memory network serves `o2ib` NIDs like any other.

use futures_util::future::join_all;

use super::*;
use crate::driver::MemoryNetwork;

const ALL: &str = "10.0.0.1:1@o2ib,10.0.1.1:1@o2ib1,10.0.2.1:1@tcp";

fn simulate(test: impl AsyncFnOnce(Env, MemoryNetwork)) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build_local(Default::default());
    let test = async {
        tokio::time::timeout(Duration::from_secs(600), test(Env::simulated(1), MemoryNetwork::default()))
            .await
    };
    runtime.unwrap().block_on(test).unwrap();
}

#[test]
fn calls_spread_over_rdma_rails_fall_back_and_return() {
    simulate(async |env, network| {
        let (nids, net): (Nids, _) =
            (ALL.parse().unwrap(), caller(&env, &network.driver(&env), Networks::Any));
        // A server for each rail, so that each can go on its own.
        let serve = |rail: usize| Some(Served::start(&env, network.driver(&env), &nids[rail].into()));
        let mut rails = [0, 1, 2].map(serve);
        let burst = async || {
            let before = net.route(&nids).paths;
            let call = async |_| net.call(&nids, Lane::Bulk, b"echo", &mut None).await;
            // A connection that the server closed costs the one attempt that found it so.
            join_all((0..20).map(async |n| {
                if call(n).await.is_err() {
                    drop(call(n).await.unwrap())
                }
            }))
            .await;
            let now = net.route(&nids).paths;
            [0, 1, 2].map(|rail| now[rail].requests - before[rail].requests)
        };
        assert_eq!(burst().await, [10, 10, 0]);
        for (lost, expected) in [(0, [0, 20, 0]), (1, [0, 0, 20])] {
            rails[lost] = None;
            network.sever(|| true);
            sleep(Duration::from_millis(10)).await;
            assert_eq!(burst().await, expected);
            assert_eq!(net.route(&nids).is_fallback(), lost == 1);
        }
        let strict = caller(&env, &network.driver(&env), Networks::RdmaOnly);
        assert_eq!(strict.call(&nids, Lane::Bulk, b"echo", &mut None).await.unwrap_err().causes().count(), 2);
        assert_eq!(cause(strict.call(&nids[2..], Lane::Bulk, b"echo", &mut None).await), Error::TcpForbidden);

        (rails[0], rails[1]) = (serve(0), serve(1));
        for _ in 0..2 {
            sleep(Duration::from_secs(5)).await;
            burst().await;
        }
        assert_eq!((burst().await, net.route(&nids).is_fallback()), ([10, 10, 0], false));
    });
}

#[test]
fn one_nid_of_a_server_tells_of_the_others() {
    simulate(async |env, network| {
        let served = Served::start(&env, network.driver(&env), &ALL.parse().unwrap());
        let net = caller(&env, &network.driver(&env), Networks::Any);
        assert_eq!(net.discover(&served.nids[2..]).await.unwrap().to_string(), ALL);
    });
}
