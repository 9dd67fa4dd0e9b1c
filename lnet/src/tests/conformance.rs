//! One suite, run on every driver.

use std::io::Write;

use futures_util::future::join_all;
use sheen_hw::IoBuf;
use tokio::time::timeout;

use super::*;
use crate::driver::{Connected, MemoryNetwork};
use crate::packet::{Header, Kind};

struct Rig {
    env: Env,
    driver: Arc<dyn Driver>,
    arena: Arena,
    net: Net,
    /// Where a further listener can go.
    any_port: Nid,
    server: Served,
}

fn run(nid: &'static str, in_memory: bool, test: impl AsyncFnOnce(Rig) + Send + 'static) {
    if nid.ends_with("o2ib") && std::env::var_os("SHEEN_GUEST").is_none() {
        assert!(std::env::var_os("CI").is_none(), "CI needs the SoftRoCE guest");
        return drop(writeln!(std::io::stderr(), "SKIPPED: o2ib needs the SoftRoCE guest; use tests/run"));
    }
    let main = async move |env: Env| {
        let network = MemoryNetwork::default();
        let any_port = nid.parse::<Nid>().unwrap();
        let host = || if in_memory { network.driver(&env, 0) } else { driver::host(&env) };
        let driver = host();
        let server = Served::start(&env, host(), &any_port.into());
        let net = caller(&env, &driver, Networks::Any);
        let arena = registered_arena(&*driver);
        let rig = Rig { env: env.clone(), driver, arena, net, any_port, server };
        timeout(Duration::from_secs(120), test(rig)).await.expect("the test ran out of time");
    };
    sheen_hw::cores::spawn("test".into(), main).unwrap().join().unwrap().unwrap();
}

macro_rules! suite {
    ($($test:ident),*) => {
        mod memory { $(#[test] fn $test() { super::run("127.0.0.1:0@tcp", true, super::$test) })* }
        mod tcp { $(#[test] fn $test() { super::run("127.0.0.1:0@tcp", false, super::$test) })* }
        mod guest { $(#[test] fn $test() { super::run("192.0.2.1:0@o2ib", false, super::$test) })* }
    };
}

suite!(
    bulk_of_every_size_arrives_and_the_server_copies_none,
    messages_of_every_size_arrive,
    exhausted_credits_hold_back_only_their_own_lane,
    a_cancelled_call_keeps_its_buffer_until_the_server_is_done,
    a_broken_connection_returns_the_buffer_and_is_made_again,
    a_peer_reaches_only_the_buffer_of_an_open_request,
    a_stalled_or_dead_peer_costs_only_its_own_requests,
    a_wrong_key_or_version_is_refused,
    garbage_on_the_port_harms_nobody
);

impl Rig {
    async fn call(&self, lane: Lane, body: &str) -> Result<Bytes, Failure> {
        self.server.call(&self.net, lane, body).await
    }

    async fn bulk(&self, body: &str, bulk: &mut Option<Bulk>) -> Result<Bytes, Failure> {
        self.net.call(&self.server.nids, Lane::Bulk, body.as_bytes(), bulk).await
    }

    /// Zeros, in registered memory or on the heap, which RDMA opens in different ways.
    async fn buffer(&self, len: usize, registered: bool) -> IoBuf {
        let mut buffer = if registered { self.arena.alloc(len).await } else { IoBuf::zeroed(len) };
        buffer.fill(0);
        buffer
    }

    /// Both ends of a bare connection: the caller's, then the listener's.
    async fn pair(&self) -> (Connected, Connected) {
        let mut listener = self.server.driver.listen(self.any_port).unwrap();
        let (near, far) = tokio::join!(self.driver.connect(listener.nid()), listener.accept());
        let mut near = near.unwrap();
        let mut far = far.unwrap();
        far.0.send("hello".into()).unwrap();
        near.1.receive(9).await.unwrap();
        near.0.send("hello".into()).unwrap();
        far.1.receive(9).await.unwrap();
        (near, far)
    }
}

async fn bulk_of_every_size_arrives_and_the_server_copies_none(rig: Rig) {
    let both_ways = async |(turn, len): (usize, usize)| {
        let mut sink = Some(Bulk::Sink(rig.buffer(len, turn % 2 == 0).await));
        rig.bulk(&format!("r{len}"), &mut sink).await.unwrap();
        let Some(Bulk::Sink(buffer)) = sink else { panic!("the buffer is gone") };
        assert!(buffer[..] == pattern(len));
        // From an odd address too: the pattern repeats every 251 bytes.
        let data = buffer.freeze();
        let skip = if turn % 3 == 0 && len > 251 { 251 } else { 0 };
        let same = rig.bulk(&format!("w{}", len - skip), &mut Some(Bulk::Source(data.slice(skip..)))).await;
        assert_eq!(same.unwrap()[..], [1]);
    };
    join_all(
        [0, 1, 4095, 4096, 47_008, MAX_BULK - 1, MAX_BULK].repeat(6).into_iter().enumerate().map(both_ways),
    )
    .await;
    assert!(rig.server.driver.counters().contains(&("network_copied_bytes", 0)));
    let mut too_large = Some(Bulk::Sink(IoBuf::zeroed(MAX_BULK + 1)));
    assert_eq!(cause(rig.bulk("r1", &mut too_large).await), Error::TooLarge);
}

async fn messages_of_every_size_arrive(rig: Rig) {
    // With the header, some lie on each side of RDMA's inline limit and of its fragments.
    let around = |whole: usize| (whole - 1..=whole + 1).map(|len| len - size_of::<Header>());
    let sizes = [256, 8192, 16384].into_iter().flat_map(around).chain([1, MAX_REQUEST]);
    let echo =
        async |len| assert!(rig.call(Lane::Normal, &"e".repeat(len)).await.unwrap() == "e".repeat(len));
    join_all(sizes.cycle().take(110).map(echo)).await;
    assert!(rig.call(Lane::Normal, "l").await.unwrap() == pattern(MAX_REPLY));
    assert_eq!(cause(rig.call(Lane::Normal, &"e".repeat(MAX_REQUEST + 1)).await), Error::TooLarge);
}

async fn exhausted_credits_hold_back_only_their_own_lane(rig: Rig) {
    let Service { gate, held, .. } = &*rig.server.service;
    let call = async |_| {
        let mut sink = Some(Bulk::Sink(rig.buffer(100, true).await));
        rig.net.call(&rig.server.nids, Lane::Normal, b"h100", &mut sink).await.unwrap();
        assert!(*sink.unwrap() == pattern(100));
    };
    let observe = async {
        until(|| held.get() >= CREDITS).await;
        assert_eq!(rig.call(Lane::Urgent, "echo").await.unwrap(), "echo");
        assert_eq!(held.get(), CREDITS);
        gate.add_permits(CREDITS + 50);
    };
    tokio::join!(join_all((0..CREDITS + 50).map(call)), observe);
}

async fn a_cancelled_call_keeps_its_buffer_until_the_server_is_done(rig: Rig) {
    let mut sink = Some(Bulk::Sink(rig.buffer(MAX_BULK, true).await));
    tokio::select! {
        _ = rig.bulk("h100000", &mut sink) => panic!("the gate is shut"),
        () = until(|| rig.server.service.held.get() == 1) => {}
    }
    assert_eq!(rig.call(Lane::Bulk, "echo").await.unwrap(), "echo");
    assert_eq!(rig.arena.used_bytes(), MAX_BULK);
    rig.server.service.gate.add_permits(1);
    until(|| rig.arena.used_bytes() == 0).await;
}

async fn a_broken_connection_returns_the_buffer_and_is_made_again(rig: Rig) {
    for registered in [true, false].repeat(3) {
        let mut sink = Some(Bulk::Sink(rig.buffer(10, registered).await));
        assert_eq!(cause(rig.bulk("x", &mut sink).await), Error::Closed);
        rig.bulk("r10", &mut sink).await.unwrap();
        assert!(*sink.unwrap() == pattern(10));
    }
}

async fn a_peer_reaches_only_the_buffer_of_an_open_request(rig: Rig) {
    for (misuse, registered) in
        ["late", "long", "wrong way"].into_iter().flat_map(|misuse| [(misuse, true), (misuse, false)])
    {
        // SoftRoCE checks a transfer against the region under a window, and not against the window.
        if (misuse, registered, rig.any_port.network) == ("long", true, Network::O2ib) {
            continue;
        }
        let ((near, mut inbox), (far, mut far_inbox)) = rig.pair().await;
        let buffer = rig.buffer(4096, registered).await;
        let neighbour = rig.buffer(4096, registered).await;
        let bulk = if misuse == "wrong way" { Bulk::Source(buffer.freeze()) } else { Bulk::Sink(buffer) };
        let window = near.expose(&mut Some(bulk)).unwrap();
        near.send("request".into()).unwrap();
        far_inbox.receive(9).await.unwrap();
        let mut returned = None;
        if misuse == "late" {
            far.finish(window, "reply".into()).unwrap();
            inbox.receive(9).await.unwrap();
            returned = near.retract(window);
        }
        far.deliver(window, vec![1; if misuse == "long" { 4097 } else { 4096 }].into()).unwrap();
        far.send("after".into()).unwrap();
        assert!(inbox.receive(9).await.is_err(), "{misuse}");
        let buffer = returned.or_else(|| near.retract(window)).unwrap();
        assert!(neighbour.iter().all(|byte| *byte == 0), "{misuse}");
        assert!(misuse == "long" || buffer.iter().all(|byte| *byte == 0), "{misuse}");
    }
}

async fn a_stalled_or_dead_peer_costs_only_its_own_requests(rig: Rig) {
    let key = node_key("node");
    let mut inboxes = Vec::new();
    let data = rig.buffer(MAX_BULK, true).await.freeze();
    // It asks for more than the server has memory for, on as many connections as two rails have, and never listens.
    for _ in 0..8 {
        let (link, mut inbox) = rig.driver.connect(rig.server.nids[0]).await.unwrap();
        handshake::connect(&rig.env, &key, [1; 16], &*link, &mut *inbox).await.unwrap();
        inboxes.push((link, inbox));
    }
    for (id, (link, _)) in (0..80).zip(inboxes.iter().cycle()) {
        let mut header = Header::new(Kind::Request, id);
        header.window = link.expose(&mut Some(Bulk::Source(data.clone()))).unwrap();
        link.send(header.with_body(format!("w{MAX_BULK}").as_bytes())).unwrap();
    }
    let arena = &rig.server.service.arena;
    until(|| arena.used_bytes() > 0).await;
    let mut sink = Some(Bulk::Sink(rig.buffer(MAX_BULK, true).await));
    timeout(driver::STALL_LIMIT / 2, rig.bulk(&format!("r{MAX_BULK}"), &mut sink)).await.unwrap().unwrap();
    drop(inboxes);
    until(|| arena.used_bytes() == 0).await;
    assert_eq!(rig.call(Lane::Bulk, "echo").await.unwrap(), "echo");
}

async fn a_wrong_key_or_version_is_refused(rig: Rig) {
    let net = Net::new(rig.env.clone(), rig.driver.clone(), Keyring::generate([8; 32]), Networks::Any);
    assert_eq!(cause(rig.server.call(&net, Lane::Normal, "echo").await), Error::WrongKey);
    let mut newer = rig.server.driver.listen(rig.any_port).unwrap();
    let nids = [newer.nid()];
    let greet = async {
        let connected = newer.accept().await.unwrap();
        connected.0.send(Bytes::from_static(b"SHEENNET\x09\x00 and whatever version 9 adds")).unwrap();
        connected
    };
    let (refused, _connected) =
        tokio::join!(async { rig.net.call(&nids, Lane::Normal, b"", &mut None).await }, greet);
    assert_eq!(cause(refused), Error::Version { ours: handshake::VERSION, theirs: 9 });
}

async fn garbage_on_the_port_harms_nobody(rig: Rig) {
    for first in 0..8 {
        let garbage: Vec<u8> = std::iter::once(first).chain((0..300).map(|_| rig.env.random())).collect();
        let (link, mut inbox) = rig.driver.connect(rig.server.nids[0]).await.unwrap();
        link.send(garbage[..usize::from(first) * 40].to_vec().into()).unwrap();
        while inbox.receive(256).await.is_ok() {}
    }
    assert_eq!(rig.call(Lane::Normal, "echo").await.unwrap(), "echo");
}
