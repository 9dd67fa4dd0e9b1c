//! A server that moves test data, and a caller, on any driver.

mod conformance;
mod keys;
mod rails;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sheen_hw::{Arena, Env, Task};
use sheen_proto::key::{Claim, Power};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::driver::Driver;
use crate::*;

/// A request is a letter and a length: `r` reads, `w` writes, `h` reads once the gate lets it, `x`
/// hangs up, and anything else is echoed.
struct Service {
    arena: Arena,
    gate: Semaphore,
    held: Cell<usize>,
}

struct Served {
    service: Rc<Service>,
    driver: Arc<dyn Driver>,
    nids: Nids,
    _task: Task,
}

fn server_key() -> Keyring {
    Keyring::generate([7; 32])
}

fn node_key(name: &str) -> Keyring {
    server_key().issue(Claim::new(name, 1, Power::Node { squash: false }))
}

fn pattern(len: usize) -> Vec<u8> {
    test_pattern().take(251).collect::<Vec<_>>().repeat(len / 251 + 1)[..len].to_vec()
}

fn registered_arena(driver: &dyn Driver) -> Arena {
    let arena = Arena::new(48 * MAX_BULK).unwrap();
    driver.register(arena.memory()).unwrap();
    arena
}

fn caller(env: &Env, driver: &Arc<dyn Driver>, networks: Networks) -> Net {
    Net::new(env.clone(), driver.clone(), node_key("node"), networks)
}

fn cause<T: std::fmt::Debug>(outcome: Result<T, Failure>) -> Error {
    outcome.unwrap_err().causes().next().unwrap().clone()
}

async fn until(done: impl Fn() -> bool) {
    while !done() {
        sleep(Duration::from_millis(2)).await;
    }
}

impl Service {
    async fn answer(&self, request: &Request) -> Result<Vec<u8>, Error> {
        let letter = request.body()[0];
        let len = str::from_utf8(&request.body()[1..]).unwrap().parse().unwrap_or(0);
        if letter == b'h' {
            self.held.set(self.held.get() + 1);
            self.gate.acquire().await.unwrap().forget();
        }
        // The data starts at an odd place in the buffer, where there is room for that.
        let at = 3.min(MAX_BULK - len);
        let buffer = async || (request.reserve(at + len).await, self.arena.alloc(at + len).await);
        match letter {
            b'r' | b'h' => {
                let (permit, mut buffer) = buffer().await;
                buffer[at..].copy_from_slice(&pattern(len));
                request.deliver(buffer.freeze().slice(at..), permit).map(|()| Vec::new())
            }
            b'w' => {
                let (_permit, mut buffer) = buffer().await;
                buffer.fill(0xff);
                Ok(vec![u8::from(request.fetch(buffer, at..at + len).await?[at..] == pattern(len))])
            }
            b'x' => Err(Error::Closed),
            b'l' => Ok(pattern(MAX_REPLY)),
            _ => Ok(request.body().to_vec()),
        }
    }
}

impl Served {
    fn start(env: &Env, driver: Arc<dyn Driver>, nids: &Nids) -> Self {
        let service = Rc::new(Service {
            arena: registered_arena(&*driver),
            gate: Semaphore::new(0),
            held: Cell::new(0),
        });
        let server = Server::bind(env.clone(), driver.clone(), nids, server_key()).unwrap();
        let nids = server.nids().clone();
        let shared = (env.clone(), service.clone());
        let _task = env.local_task(server.serve(move |request| {
            let (env, service) = shared.clone();
            env.spawn_local(async move {
                if let Ok(reply) = service.answer(&request).await {
                    request.reply(&reply);
                }
            });
        }));
        Self { service, driver, nids, _task }
    }

    async fn call(&self, net: &Net, lane: Lane, body: &str) -> Result<Bytes, Failure> {
        net.call(&self.nids, lane, body.as_bytes(), &mut None).await
    }
}

#[tokio::test]
async fn a_port_that_speaks_something_else_is_named_as_such() {
    use tokio::io::AsyncWriteExt;
    let env = Env::real();
    let web = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let nids = [Nid::tcp(web.local_addr().unwrap())];
    let net = caller(&env, &driver::host(&env), Networks::Any);
    let talk = async {
        let mut socket = web.accept().await.unwrap().0;
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        socket
    };
    let (refused, _socket) =
        tokio::join!(async { net.call(&nids, Lane::Normal, b"", &mut None).await }, talk);
    assert_eq!(cause(refused), Error::Protocol("a bad frame"));
}

#[test]
fn nids_parse_and_print() {
    for (text, canonical) in [
        ("10.0.0.1@tcp", "10.0.0.1:9880@tcp"),
        ("10.0.0.1:7@tcp0", "10.0.0.1:7@tcp"),
        ("[::1]:7@tcp2", "[::1]:7@tcp2"),
        (" 10.0.0.1@O2IB1, 10.0.0.1@tcp", "10.0.0.1:9880@o2ib1,10.0.0.1:9880@tcp"),
    ] {
        assert_eq!(text.parse::<Nids>().unwrap().to_string(), canonical);
    }
    for text in [
        "",
        "10.0.0.1",
        "host@tcp",
        "10.0.0.1@udp",
        "10.0.0.1:99999@tcp",
        "10.0.0.1@tcpx",
        "10.0.0.1@o2ib-1",
        "10.0.0.1@ib",
    ] {
        assert!(text.parse::<Nid>().unwrap_err().to_string().contains(&format!("\"{text}\" is not a NID")));
    }
}
