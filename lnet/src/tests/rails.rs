//! Choosing among a server's NIDs. The in-memory network serves `o2ib` NIDs like any other.

use futures_util::future::join_all;

use super::*;
use crate::driver::{Connected, MemoryNetwork};
use crate::packet::{Header, Kind};

const ALL: &str = "10.0.0.1:1@o2ib,10.0.1.1:1@o2ib1,10.0.2.1:1@tcp";

pub(super) fn simulate(test: impl AsyncFnOnce(Env, MemoryNetwork)) {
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
        let nids: Nids = ALL.parse().unwrap();
        let net = caller(&env, &network.driver(&env, 0), Networks::Any);
        // A server for each rail, so that each can go on its own.
        let serve = |rail: usize| Some(Served::start(&env, network.driver(&env, 0), &nids[rail].into()));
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
        let strict = caller(&env, &network.driver(&env, 0), Networks::RdmaOnly);
        assert_eq!(strict.call(&nids, Lane::Bulk, b"echo", &mut None).await.unwrap_err().causes().count(), 2);
        assert_eq!(cause(strict.call(&nids[2..], Lane::Bulk, b"echo", &mut None).await), Error::TcpForbidden);

        rails[0] = serve(0);
        rails[1] = serve(1);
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
        let served = Served::start(&env, network.driver(&env, 0), &ALL.parse().unwrap());
        let net = caller(&env, &network.driver(&env, 0), Networks::Any);
        assert_eq!(net.discover(&served.nids[2..]).await.unwrap().to_string(), ALL);
    });
}

/// Answers every request at `nid` with nothing, except while `silent` is set.
fn fickle_rail(env: &Env, network: &MemoryNetwork, nid: Nid, silent: &Rc<Cell<bool>>) {
    let mut listener = network.driver(env, 0).listen(nid).unwrap();
    let shared = (env.clone(), silent.clone());
    let converse = async |(env, silent): (Env, Rc<Cell<bool>>), (link, mut inbox): Connected| {
        let hush = async || {
            if silent.get() {
                std::future::pending().await
            }
        };
        hush().await;
        handshake::accept(&env, &server_key(), &*link, &mut *inbox, |_| Ok(())).await.unwrap();
        while let Ok(message) = inbox.receive(100).await {
            hush().await;
            let id = Header::split(&message).unwrap().0.id.get();
            link.send(Header::new(Kind::Reply, id).with_body(&[])).unwrap();
        }
    };
    env.spawn_local(async move {
        while let Ok(connected) = listener.accept().await {
            shared.0.spawn_local(converse(shared.clone(), connected));
        }
    });
}

#[test]
fn rails_that_fall_silent_together_are_left_within_a_lease() {
    simulate(async |env, network| {
        let nids: Nids = format!("10.0.3.1:1@o2ib,10.0.4.1:1@o2ib,{ALL}").parse().unwrap();
        let net = caller(&env, &network.driver(&env, 0), Networks::Any);
        let silent = Rc::default();
        nids[..4].iter().for_each(|nid| fickle_rail(&env, &network, *nid, &silent));
        let _tcp = Served::start(&env, network.driver(&env, 0), &nids[4].into());
        let call = async || net.call(&nids, Lane::Urgent, b"echo", &mut None).await.unwrap();
        for _ in 0..4 {
            assert_eq!(call().await, "");
        }
        silent.set(true);
        assert_eq!(tokio::time::timeout(Duration::from_secs(5), call()).await.unwrap(), "echo");
    });
}

#[test]
fn a_call_on_the_last_rail_moves_to_one_that_returns() {
    simulate(async |env, network| {
        let nids: Nids = ALL.parse().unwrap();
        let net = caller(&env, &network.driver(&env, 0), Networks::Any);
        let silent = Rc::default();
        fickle_rail(&env, &network, nids[2], &silent);
        let call = async || net.call(&nids, Lane::Urgent, b"echo", &mut None).await.unwrap();
        assert_eq!(call().await, "");
        silent.set(true);
        let revive = async {
            sleep(Duration::from_secs(1)).await;
            Served::start(&env, network.driver(&env, 0), &nids[0].into())
        };
        let (answer, _served) = tokio::join!(tokio::time::timeout(Duration::from_secs(5), call()), revive);
        assert_eq!(answer.unwrap(), "echo");
    });
}

#[test]
fn a_rail_whose_server_hangs_up_on_every_transfer_is_left() {
    simulate(async |env, network| {
        let nids: Nids = ALL.parse().unwrap();
        let net = caller(&env, &network.driver(&env, 0), Networks::Any);
        let broken =
            Server::bind(env.clone(), network.driver(&env, 0), &nids[1].into(), server_key()).unwrap();
        let _servers = (
            env.local_task(broken.serve(drop)),
            Served::start(&env, network.driver(&env, 0), &nids[2].into()),
        );
        let mut sink = Some(Bulk::Sink(sheen_hw::IoBuf::zeroed(9)));
        let mut answered = Vec::new();
        for _ in 0..3 {
            answered.push(net.call(&nids[1..], Lane::Bulk, b"r9", &mut sink).await.is_ok());
        }
        assert_eq!((answered, net.route(&nids[1..]).is_fallback()), (vec![false, false, true], true));
    });
}
