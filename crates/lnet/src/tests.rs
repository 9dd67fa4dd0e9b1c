//! One suite, run on every driver.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use sheen_hw::{Arena, Env, IoBuf, Task};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::driver::{Driver, MemoryNetwork, Tcp};
use crate::*;

struct Rig {
    env: Env,
    driver: Arc<dyn Driver>,
    server_driver: Arc<dyn Driver>,
    nid: Nid,
    net: Net,
    /// Requests that begin with `h` wait for a permit.
    gate: Rc<Semaphore>,
    held: Rc<Cell<usize>>,
    _server: Task,
}

fn server_key() -> Key {
    Key::new([7; 32])
}

fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

async fn answer(request: Request, gate: &Semaphore, held: &Cell<usize>) {
    let len = str::from_utf8(&request.body()[1..]).unwrap().parse().unwrap_or(0);
    let reply = match request.body()[0] {
        b'r' => {
            request.deliver(pattern(len).into(), request.reserve(len).await).unwrap();
            Vec::new()
        }
        b'w' => {
            let buffer = request.fetch(IoBuf::zeroed(len + 3), 3..len + 3).await.unwrap();
            vec![u8::from(buffer[3..] == pattern(len))]
        }
        b'h' => {
            held.set(held.get() + 1);
            gate.acquire().await.unwrap().forget();
            request.deliver(pattern(len).into(), request.reserve(len).await).unwrap();
            Vec::new()
        }
        b'x' => return,
        _ => request.body().to_vec(),
    };
    request.reply(&reply);
}

impl Rig {
    fn new(env: &Env, driver: Arc<dyn Driver>, server_driver: Arc<dyn Driver>) -> Self {
        let any_port = Nid::tcp(([127, 0, 0, 1], 0));
        let server = Server::bind(env.clone(), &*server_driver, any_port, server_key()).unwrap();
        let (nid, gate, held) = (server.nid(), Rc::new(Semaphore::new(0)), Rc::new(Cell::new(0)));
        let shared = (env.clone(), gate.clone(), held.clone());
        let _server = env.local_task(server.serve(move |request| {
            let (env, gate, held) = shared.clone();
            env.spawn_local(async move { answer(request, &gate, &held).await });
        }));
        let net = Net::new(env.clone(), driver.clone(), Role::Client, server_key().for_role(Role::Client));
        Self { env: env.clone(), driver, server_driver, nid, net, gate, held, _server }
    }

    async fn call(&self, lane: Lane, body: &str) -> Result<Bytes, Error> {
        self.net.call(self.nid, lane, body.as_bytes(), &mut None).await
    }

    async fn until_held(&self, count: usize) {
        while self.held.get() < count {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

fn on_every_driver(test: impl AsyncFn(Rig) + Send + 'static) {
    let main = async move |env: Env| {
        let network = MemoryNetwork::default();
        let tcp = || Arc::new(Tcp::new(env.clone()));
        for rig in [Rig::new(&env, network.driver(&env), network.driver(&env)), Rig::new(&env, tcp(), tcp())]
        {
            timeout(Duration::from_secs(60), test(rig)).await.expect("the test ran out of time");
        }
    };
    sheen_hw::cores::spawn("test".into(), main).unwrap().join().unwrap().unwrap();
}

#[test]
fn bulk_of_every_size_arrives_and_the_server_copies_none() {
    on_every_driver(async |rig| {
        let both_ways = async |len: usize| {
            let mut sink = Some(Bulk::Sink(IoBuf::zeroed(len)));
            rig.net.call(rig.nid, Lane::Bulk, format!("r{len}").as_bytes(), &mut sink).await.unwrap();
            assert!(matches!(sink, Some(Bulk::Sink(buffer)) if buffer[..] == pattern(len)));
            let mut source = Some(Bulk::Source(pattern(len).into()));
            let same = rig.net.call(rig.nid, Lane::Bulk, format!("w{len}").as_bytes(), &mut source).await;
            assert_eq!(same.unwrap()[..], [1]);
        };
        join_all([0, 1, 4095, 4096, 47_008, MAX_BULK - 1, MAX_BULK].repeat(12).into_iter().map(both_ways))
            .await;
        assert_eq!(rig.server_driver.copied_bytes(), 0);
        let largest = "e".repeat(MAX_REQUEST);
        assert!(rig.call(Lane::Normal, &largest).await.unwrap() == largest);
        assert_eq!(rig.call(Lane::Normal, &(largest + "e")).await, Err(Error::TooLarge));
    });
}

#[test]
fn exhausted_credits_hold_back_only_their_own_lane() {
    on_every_driver(async |rig| {
        let calls = join_all((0..CREDITS + 50).map(|_| rig.call(Lane::Normal, "h")));
        let observe = async {
            rig.until_held(CREDITS).await;
            assert_eq!(rig.call(Lane::Urgent, "echo").await.unwrap(), "echo");
            assert_eq!(rig.held.get(), CREDITS);
            rig.gate.add_permits(CREDITS + 50);
        };
        assert!(tokio::join!(calls, observe).0.iter().all(Result::is_ok));
    });
}

#[test]
fn a_cancelled_call_keeps_its_buffer_until_the_server_is_done() {
    on_every_driver(async |rig| {
        let arena = Arena::new(MAX_BULK).unwrap();
        let mut sink = Some(Bulk::Sink(arena.alloc(MAX_BULK).await));
        tokio::select! {
            _ = rig.net.call(rig.nid, Lane::Bulk, b"h100000", &mut sink) => panic!("the gate is shut"),
            () = rig.until_held(1) => {}
        }
        assert!(arena.alloc(1).now_or_never().is_none());
        rig.gate.add_permits(1);
        arena.alloc(MAX_BULK).await;
    });
}

#[test]
fn a_broken_connection_returns_the_buffer_and_is_made_again() {
    on_every_driver(async |rig| {
        let mut sink = Some(Bulk::Sink(IoBuf::zeroed(10)));
        assert_eq!(rig.net.call(rig.nid, Lane::Bulk, b"x", &mut sink).await, Err(Error::Closed));
        assert!(sink.is_some());
        assert_eq!(rig.call(Lane::Bulk, "echo").await.unwrap(), "echo");
    });
}

#[test]
fn a_wrong_key_role_or_version_is_refused() {
    on_every_driver(async |rig| {
        let client_key = server_key().for_role(Role::Client);
        for (role, key) in [(Role::Client, Key::new([8; 32])), (Role::Server, client_key)] {
            let net = Net::new(rig.env.clone(), rig.driver.clone(), role, key);
            assert_eq!(net.call(rig.nid, Lane::Normal, b"echo", &mut None).await, Err(Error::WrongKey));
        }
        let mut newer = rig.server_driver.listen(Nid::tcp(([127, 0, 0, 1], 0))).unwrap();
        let nid = newer.nid();
        let greet = async {
            let connected = newer.accept().await.unwrap();
            connected.0.send(Bytes::from_static(b"SHEENNET\x09\x00 and whatever version 9 adds")).unwrap();
            connected
        };
        let (refused, _connected) =
            tokio::join!(async { rig.net.call(nid, Lane::Normal, b"", &mut None).await }, greet);
        assert_eq!(refused, Err(Error::Version { ours: handshake::VERSION, theirs: 9 }));
    });
}

#[test]
fn garbage_on_the_port_harms_nobody() {
    on_every_driver(async |rig| {
        for first in 0..8 {
            let garbage: Vec<u8> = std::iter::once(first).chain((0..300).map(|_| rig.env.random())).collect();
            let (link, mut inbox) = rig.driver.connect(rig.nid).await.unwrap();
            link.send(garbage[..usize::from(first) * 40].to_vec().into()).unwrap();
            while inbox.receive(256).await.is_ok() {}
        }
        assert_eq!(rig.call(Lane::Normal, "echo").await.unwrap(), "echo");
    });
}

#[tokio::test]
async fn a_port_that_speaks_something_else_is_named_as_such() {
    let (env, web) = (Env::real(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let nid = Nid::tcp(web.local_addr().unwrap());
    let net = Net::new(env.clone(), Arc::new(Tcp::new(env)), Role::Client, server_key());
    let talk = async {
        let mut socket = web.accept().await.unwrap().0;
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        socket
    };
    let (refused, _socket) = tokio::join!(async { net.call(nid, Lane::Normal, b"", &mut None).await }, talk);
    assert_eq!(refused, Err(Error::Protocol("a bad frame")));
}

#[test]
fn nids_parse_and_print() {
    for (text, canonical) in [
        ("10.0.0.1@tcp", "10.0.0.1:9880@tcp"),
        ("10.0.0.1:7@tcp0", "10.0.0.1:7@tcp"),
        ("[::1]:7@tcp2", "[::1]:7@tcp2"),
    ] {
        assert_eq!(text.parse::<Nid>().unwrap().to_string(), canonical);
    }
    for text in ["", "10.0.0.1", "host@tcp", "10.0.0.1@udp", "10.0.0.1:99999@tcp", "10.0.0.1@tcpx"] {
        assert!(text.parse::<Nid>().unwrap_err().to_string().contains(&format!("\"{text}\" is not a NID")));
    }
}
