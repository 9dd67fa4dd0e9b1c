//! The NFS servers, against a client that sends what no kernel would.

mod conformance;
mod mangled;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sheen_client::gateway::{ConfigExt, Credentials};
use sheen_client::{Lock, LockMode, LockOwner, OpenOptions, StripeSpec};
use sheen_nfs::probe::{Failure, Opened, Probe, StateId, next};
use sheen_nfs::protocol::{MAX_MESSAGE, Status, op};
use sheen_nfs::xdr::{Reader, Writer};
use sheen_nfs::{Role, Server, Settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::sleep;

use super::world::DATA_PORTS;
use super::{Host, World, simulate, small};
use crate::noise;

const OPEN: &str = "networks = ['10.0.0.0/24']\nroot_squash = false";
/// The length of a lock that reaches to the end of the file.
const TO_THE_END: u64 = u64::MAX;

type Caller = Probe<DuplexStream>;

struct Served {
    host: Host,
    server: Arc<Server>,
}

impl Served {
    /// Servers of one `name` succeed each other.
    async fn start(world: &World, role: Role, name: u8, export: &str) -> Self {
        let host = world.host_with(|config| config.inheriting(name.into())).await;
        let settings = Settings {
            role,
            name: name.to_string(),
            key: [7; 32],
            exports: vec![toml::from_str(export).unwrap()],
        };
        Self { server: Server::new(host.process.clone(), host.client.clone(), settings), host }
    }

    fn stream_from(&self, address: &str) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (reader, writer) = tokio::io::split(theirs);
        self.host.process.spawn(self.server.clone().serve(address.parse().unwrap(), reader, writer));
        ours
    }

    fn connect(&self) -> Caller {
        Probe::new(self.stream_from("10.0.0.9:700"), Credentials::default())
    }

    async fn caller(&self, name: &str) -> Caller {
        let mut caller = self.connect();
        caller.start(name).await.unwrap();
        caller.settle().await.unwrap();
        caller
    }
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, Failure>, status: Status) {
    assert_eq!(outcome.unwrap_err(), status.into(), "it should be {status:?}");
}

fn make_directory<'a>(out: &'a mut Writer, name: &[u8]) -> &'a mut Writer {
    out.u32(op::CREATE).u32(2).opaque(name).bitmap(0).opaque(&[])
}

/// An exclusive lock. With `how` 4, the client waits for it.
async fn lock(
    caller: &mut Caller,
    file: &Opened,
    how: u32,
    reclaims: bool,
    first: u64,
    len: u64,
) -> Result<StateId, Failure> {
    let ask = caller.call(&file.handle, 1, |out| {
        out.u32(op::LOCK)
            .u32(how)
            .bool(reclaims)
            .u64(first)
            .u64(len)
            .bool(true)
            .u32(0)
            .fixed(&file.stateid)
            .u32(0)
            .u64(0)
            .opaque(b"owner")
    });
    Ok(next(&mut ask.await?)?.fixed()?)
}

async fn reclaim(caller: &mut Caller, file: &Opened) -> Result<Opened, Failure> {
    let ask = caller.call(&file.handle, 1, |out| {
        out.u32(op::OPEN).u32(0).u32(3).u32(0).u64(0).opaque(b"probe").u32(0).u32(1).u32(0)
    });
    Ok(Opened { stateid: next(&mut ask.await?)?.fixed()?, handle: file.handle.clone() })
}

/// Renews the lease for a while, and answers callbacks.
async fn idle(caller: &mut Caller, seconds: u32) {
    for _ in 0..seconds {
        sleep(Duration::from_secs(1)).await;
        caller.send(&caller.request(0)).await.unwrap();
    }
}

#[test]
fn a_slot_carries_out_a_request_once() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let mut caller = gateway.caller("a").await;
        let mut request = caller.request(2);
        let mut other = caller.request(2);
        make_directory(request.u32(op::PUTROOTFH), b"d");
        make_directory(other.u32(op::PUTROOTFH), b"e");
        // The connection breaks while the MDS is out of reach, and the retries come on another.
        world.isolate(&gateway.host, &[super::MDS]);
        assert!(tokio::time::timeout(Duration::from_millis(200), caller.send(&request)).await.is_err());
        let session = caller.session;
        let sequence = caller.sequence;
        let mut caller = (drop(caller), gateway.connect()).1;
        caller.session = session;
        caller.sequence = sequence;
        refused(caller.send(&request).await, Status::Delay);
        world.isolate(&gateway.host, &[]);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(caller.send(&request).await.unwrap().0, caller.send(&request).await.unwrap().0);
        refused(caller.send(&other).await, Status::SeqFalseRetry);
        refused(caller.call(&[], 1, |out| make_directory(out, b"d")).await, Status::Exist);
        refused(caller.send(&request).await, Status::SeqMisordered);

        let file = caller.open("f", true).await.unwrap();
        caller.write(&file, 0, noise(1, 9000).into()).await.unwrap();
        let read = |caller: &Caller, must_keep| {
            let mut request = caller.header(3);
            request
                .u32(op::SEQUENCE)
                .fixed(&caller.session)
                .u32(caller.sequence + 1)
                .u32(0)
                .u32(0)
                .bool(must_keep);
            request
                .u32(op::PUTFH)
                .opaque(&file.handle)
                .u32(op::READ)
                .fixed(&file.stateid)
                .u64(0)
                .u32(9000)
                .clone()
        };
        refused(caller.send(&read(&caller, true)).await, Status::RepTooBigToCache);
        let long = read(&caller, false);
        caller.send(&long).await.unwrap();
        refused(caller.send(&long).await, Status::RetryUncachedRep);
        let slot = |session: &[u8], slot| {
            caller.header(1).u32(op::SEQUENCE).fixed(session).u32(1).u32(slot).u32(0).bool(false).clone()
        };
        for (request, status) in
            [(slot(&session, 4), Status::Badslot), (slot(&[1; 16], 0), Status::Badsession)]
        {
            refused(caller.send(&request).await, status);
        }
    });
}

#[test]
fn what_is_malformed_forged_or_stale_gets_its_error() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let mut caller = gateway.caller("a").await;
        let mut stranger = gateway.caller("b").await;
        let file = caller.open("f", true).await.unwrap();
        let other = caller.open("g", true).await.unwrap();
        type Fill = fn(&mut Writer) -> &mut Writer;
        let cases: [(Fill, Status); 12] = [
            (|out| out.u32(2), Status::OpIllegal),
            (|out| out.u32(59), Status::OpIllegal),
            (|out| out.u32(35), Status::Notsupp),
            (|out| out, Status::Badxdr),
            (|out| out.u32(op::LOOKUP).u32(u32::MAX), Status::Badxdr),
            (|out| out.u32(op::GETATTR).u32(u32::MAX), Status::Badxdr),
            (|out| out.u32(op::LOOKUP).opaque(b".."), Status::Badname),
            (|out| out.u32(op::LOOKUP).opaque(b"f/"), Status::Badchar),
            (|out| out.u32(op::LOOKUP).opaque(&[b'x'; 256]), Status::Nametoolong),
            (|out| out.u32(op::SEQUENCE), Status::SequencePos),
            (|out| out.u32(op::SETATTR).fixed(&[0; 16]).bitmap(1 << 12).opaque(&[]), Status::Attrnotsupp),
            (|out| out.u32(op::WRITE).fixed(&[0; 28]).opaque(&vec![0; 3 * MAX_MESSAGE]), Status::ReqTooBig),
        ];
        for (fill, status) in cases {
            refused(caller.call(&[], 1, fill).await, status);
        }
        refused(caller.send(&caller.request(u32::MAX - 1)).await, Status::TooManyOps);
        refused(caller.send(caller.header(1).u32(op::PUTROOTFH)).await, Status::OpNotInSession);
        refused(caller.send(caller.header(2).u32(op::EXCHANGE_ID)).await, Status::NotOnlyOp);
        refused(caller.send(caller.request(1).u32(op::GETFH)).await, Status::Nofilehandle);

        // Each change to the header of a call, with the start of the answer.
        for (word, value, answer) in [
            (2, 3, &[1, 0, 2, 2][..]),
            (3, 100_005, &[0, 0, 0, 1]),
            (4, 3, &[0, 0, 0, 2, 4, 4]),
            (5, 2, &[0, 0, 0, 3]),
            (6, 6, &[1, 1, 1]),
            (18, 2, &[0, 0, 0, 0, 10021]),
        ] {
            let mut bytes = caller.header(0).to_vec();
            bytes[4 * word..][..4].copy_from_slice(&u32::to_be_bytes(value));
            let mut reply = caller.exchange(Writer::default().fixed(&bytes)).await.unwrap();
            assert_eq!(
                answer.iter().map(|_| reply.u32().unwrap()).collect::<Vec<_>>(),
                answer,
                "word {word}"
            );
        }
        let mut stream = gateway.stream_from("10.0.0.9:701");
        let mut null = Writer::default();
        null.u32(8).u32(77).u32(0).u32(0).u32(1 << 31 | 32).u32(2).u32(100_003).u32(4).fixed(&[0; 20]);
        stream.write_all(&null.to_vec()).await.unwrap();
        assert_eq!(stream.read_u64().await.unwrap(), (1 << 31 | 24) << 32 | 77, "a call in three fragments");

        for bit in 0..file.handle.len() * 8 {
            let mut forged = file.handle.to_vec();
            forged[bit / 8] ^= 1 << (bit % 8);
            refused(caller.call(&forged, 0, |out| out).await, Status::Badhandle);
        }
        refused(stranger.read(&file, 0, 1).await, Status::BadStateid);
        refused(
            caller.read(&Opened { stateid: other.stateid, ..file.clone() }, 0, 1).await,
            Status::BadStateid,
        );
        let again = caller.open("f", true).await.unwrap();
        refused(caller.read(&file, 0, 1).await, Status::OldStateid);
        let reading = stranger.open("f", false).await.unwrap();
        refused(stranger.write(&reading, 0, "x".into()).await, Status::Openmode);
        refused(stranger.layout(&reading, true).await, Status::Badiomode);
        caller.close(&other).await.unwrap();
        refused(caller.read(&other, 0, 1).await, Status::BadStateid);
        caller.remove("g").await.unwrap();
        sleep(Duration::from_secs(2)).await;
        refused(caller.call(&other.handle, 1, |out| out.u32(op::GETATTR).bitmap(2)).await, Status::Stale);
        refused(caller.write(&again, u64::MAX, "x".into()).await, Status::Fbig);
    });
}

#[test]
fn a_data_server_takes_only_what_a_layout_allows_for_as_long_as_that_lasts() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let data = Served::start(world, Role::Data, 2, OPEN).await;
        let mut caller = gateway.caller("a").await;
        let mut direct = data.caller("a").await;
        let native = world.host().await;
        let mut stripe = StripeSpec::default();
        stripe.first_ost = Some(sheen_client::OstIndex(1));
        stripe.size = Some(128 << 10);
        stripe.small_limit = Some(4096);
        native.client.open("f", &small().stripe(stripe)).await.unwrap().close().await.unwrap();
        let file = caller.open("f", true).await.unwrap();
        let other = caller.open("g", true).await.unwrap();
        caller.write(&file, 0, "inline".into()).await.unwrap();
        refused(caller.layout(&file, false).await, Status::Layoutunavailable);
        let layout = caller.layout(&file, true).await.unwrap();
        let reading = caller.layout(&file, false).await.unwrap();
        let ports: Vec<_> = layout.servers.iter().map(|server| server.port()).collect();
        assert_eq!((layout.unit, ports), (128 << 10, [1, 2, 0].map(|ost| DATA_PORTS[ost]).into()));

        let at = |handle: &Bytes, stateid| Opened { handle: handle.clone(), stateid };
        let granted = at(&layout.handle, file.stateid);
        direct.write(&granted, 2, "LINE, and more".into()).await.unwrap();
        assert_eq!(native.read("f").await.unwrap(), b"inLINE, and more");
        assert_eq!(direct.read(&at(&reading.handle, file.stateid), 0, 6).await.unwrap(), "inLINE");
        for (forged, status) in [
            (at(&reading.handle, file.stateid), Status::Openmode),
            (at(&file.handle, file.stateid), Status::Badhandle),
            (at(&layout.handle, other.stateid), Status::BadStateid),
            (at(&layout.handle, layout.stateid), Status::BadStateid),
            (at(&layout.handle, [0; 16]), Status::BadStateid),
        ] {
            refused(direct.write(&forged, 0, "x".into()).await, status);
        }
        refused(caller.read(&granted, 0, 1).await, Status::Badhandle);
        refused(direct.open("f", true).await, Status::Notsupp);

        idle(&mut caller, 50).await;
        let [recall] = &mut caller.callbacks[..] else { panic!("{:?}", caller.callbacks) };
        assert_eq!(
            (recall.u32(), recall.fixed::<16>().and(recall.opaque(128))),
            (Ok(5), Ok(file.handle.clone()))
        );
        refused(caller.layout(&at(&file.handle, reading.stateid), true).await, Status::Recallconflict);
        direct.write(&granted, 0, "IN".into()).await.unwrap();
        idle(&mut caller, 11).await;
        refused(direct.write(&granted, 0, "x".into()).await, Status::Stale);
        let renewed = caller.layout(&file, true).await.unwrap();
        assert_eq!(direct.read(&at(&renewed.handle, file.stateid), 0, 6).await.unwrap(), "INLINE");
    });
}

#[test]
fn a_write_that_was_answered_survives_a_power_cut_of_everything() {
    for (seed, len) in [(1, 5000), (2, 300_000)] {
        simulate(seed, async |world| {
            let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
            let data = noise(seed, len);
            let mut caller = gateway.caller("a").await;
            let file = caller.open("f", true).await.unwrap();
            for (offset, half) in [0, len as u64 / 2].into_iter().zip(data.chunks(len / 2)) {
                caller.write(&file, offset, half.to_vec().into()).await.unwrap();
            }
            gateway.host.process.kill();
            world.all().for_each(|server| world.cut_power(server));
            world.all().for_each(|server| world.start(server));
            assert!(world.host().await.read("f").await.unwrap() == data);
        });
    }
}

#[test]
fn gateways_and_data_servers_each_enforce_their_exports() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let mut caller = gateway.caller("a").await;
        let file = caller.open("f", true).await.unwrap();
        let granted = Opened { handle: caller.layout(&file, true).await.unwrap().handle, ..file.clone() };
        for (role, file) in [(Role::Metadata, Opened { stateid: [0; 16], ..file }), (Role::Data, granted)] {
            for (export, status) in
                [("read_only = true\nroot_squash = false", Status::Rofs), ("", Status::Access)]
            {
                let strict =
                    Served::start(world, role, 2, &format!("networks = ['10.0.0.9']\n{export}")).await;
                let mut caller = strict.caller("a").await;
                caller.read(&file, 0, 1).await.unwrap();
                refused(caller.write(&file, 0, "x".into()).await, status);
                if role == Role::Metadata {
                    refused(caller.open("new", true).await, status);
                    refused(caller.open("f", true).await, status);
                    refused(caller.remove("f").await, status);
                }
                for address in ["10.0.0.8:700", "10.0.0.9:1024"] {
                    let outcome =
                        Probe::new(strict.stream_from(address), Credentials::default()).start("b").await;
                    assert!(matches!(outcome, Err(Failure::Other(cause)) if cause.contains("refuses")));
                }
                strict.host.process.kill();
            }
        }
    });
}

#[test]
fn locks_hold_between_gateways_and_native_clients_until_a_lease_ends() {
    simulate(1, async |world| {
        let one = Served::start(world, Role::Metadata, 1, OPEN).await;
        let two = Served::start(world, Role::Metadata, 2, OPEN).await;
        let mut first = one.caller("a").await;
        let mut second = two.caller("b").await;
        let native = world.host().await;
        let ours = first.open("f", true).await.unwrap();
        let theirs = second.open("f", true).await.unwrap();
        let file = native.client.open("f", &OpenOptions::new()).await.unwrap();
        for owner in [LockOwner::Flock(1), LockOwner::Record(1)] {
            file.lock(Lock::new(owner, LockMode::Shared), async {}).await.unwrap();
            refused(lock(&mut first, &ours, 4, false, 0, TO_THE_END).await, Status::Denied);
            idle(&mut first, 2).await;
            assert!(first.callbacks.is_empty());
            file.unlock(owner).await.unwrap();
            idle(&mut first, 2).await;
            assert_eq!(
                first.callbacks.drain(..).map(|mut callback| callback.u32()).collect::<Vec<_>>(),
                [Ok(13)]
            );
            let held = lock(&mut first, &ours, 2, false, 0, TO_THE_END).await.unwrap();
            assert!(file.lock(Lock::new(owner, LockMode::Shared), async {}).await.is_err());
            refused(
                first.call(&[], 1, |out| out.u32(op::FREE_STATEID).fixed(&held)).await,
                Status::LocksHeld,
            );
            first
                .call(&ours.handle, 1, |out| {
                    out.u32(op::LOCKU).u32(2).u32(0).fixed(&held).u64(0).u64(u64::MAX)
                })
                .await
                .unwrap();
        }
        lock(&mut first, &ours, 2, false, 10, 10).await.unwrap();
        lock(&mut second, &theirs, 2, false, 0, 10).await.unwrap();
        idle(&mut second, 85).await;
        refused(lock(&mut second, &theirs, 2, false, 19, 1).await, Status::Denied);
        idle(&mut second, 8).await;
        lock(&mut second, &theirs, 2, false, 0, TO_THE_END).await.unwrap();
        refused(first.read(&ours, 0, 1).await, Status::Badsession);
    });
}

#[test]
fn a_restarted_gateway_gives_back_only_the_locks_that_were_never_free() {
    for (away, lost) in [(1, false), (12, false), (12, true)] {
        simulate(1, async |world| {
            let before = Served::start(world, Role::Metadata, 1, OPEN).await;
            let native = world.host().await;
            let mut caller = before.caller("a").await;
            let mut gone = before.caller("b").await;
            let file = caller.open("f", true).await.unwrap();
            let other = gone.open("g", true).await.unwrap();
            lock(&mut caller, &file, 2, false, 0, 10).await.unwrap();
            lock(&mut gone, &other, 2, false, 0, TO_THE_END).await.unwrap();
            let is_free = async |name| {
                let file = native.client.open(name, &OpenOptions::new()).await.unwrap();
                file.conflicting_lock(Lock::new(LockOwner::Record(1), LockMode::Shared))
                    .await
                    .unwrap()
                    .is_none()
            };
            before.host.process.kill();
            // Once the gateway is evicted, its locks are kept for as long as a layout may let their holders write.
            sleep(Duration::from_secs(away)).await;
            assert!(!is_free("f").await);
            if lost {
                sleep(Duration::from_secs(85)).await;
                assert!(!is_free("f").await);
                sleep(Duration::from_secs(10)).await;
            }

            let after = Served::start(world, Role::Metadata, 1, OPEN).await;
            sleep(Duration::from_secs(30)).await;
            assert_eq!([is_free("f").await, is_free("g").await], [lost; 2]);
            let mut caller = after.connect();
            caller.start("a").await.unwrap();
            refused(caller.open("f", true).await, Status::Grace);
            let file = reclaim(&mut caller, &file).await.unwrap();
            refused(lock(&mut caller, &file, 2, true, 10, 5).await, Status::ReclaimBad);
            assert_eq!(lock(&mut caller, &file, 2, true, 0, 10).await.is_err(), lost);
            caller.settle().await.unwrap();
            refused(reclaim(&mut caller, &file).await, Status::NoGrace);
            idle(&mut caller, 65).await;
            assert_eq!([is_free("f").await, is_free("g").await], [lost, true]);
        });
    }
}

#[test]
fn a_gateway_that_was_evicted_tells_its_clients_that_their_state_is_gone() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let native = world.host().await;
        let mut caller = gateway.caller("a").await;
        let file = caller.open("f", true).await.unwrap();
        lock(&mut caller, &file, 2, false, 0, TO_THE_END).await.unwrap();
        world.isolate(&gateway.host, &[super::MDS]);
        native.put_small("f", b"the next holder's").await;
        world.isolate(&gateway.host, &[]);
        sleep(Duration::from_secs(3)).await;
        refused(caller.write(&file, 0, "late".into()).await, Status::Badsession);
        let mut caller = gateway.caller("a").await;
        let file = caller.open("f", false).await.unwrap();
        assert_eq!(caller.read(&file, 0, 99).await.unwrap(), "the next holder's");
    });
}

#[test]
fn an_exclusive_create_is_known_again_after_a_restart() {
    simulate(1, async |world| {
        for _restart in 0..2 {
            let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
            let mut callers = [gateway.caller("a").await, gateway.caller("b").await];
            for (who, verifier, outcome) in
                [(0, 7, Ok(())), (0, 8, Err(Status::Exist.into())), (1, 7, Err(Status::Exist.into()))]
            {
                let create = callers[who].call(&[], 1, |out| {
                    out.u32(op::OPEN)
                        .u32(0)
                        .u32(2)
                        .u32(0)
                        .u64(0)
                        .opaque(b"o")
                        .bool(true)
                        .u32(2)
                        .u64(verifier)
                        .u32(0)
                        .opaque(b"f")
                });
                assert_eq!(create.await.map(drop), outcome);
            }
            gateway.host.process.kill();
        }
    });
}

#[test]
fn the_change_attribute_is_final_only_once_a_file_has_no_writer() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let native = world.host().await;
        let mut caller = gateway.caller("a").await;
        let writer = native.client.open("f", &super::writing()).await.unwrap();
        let file = caller.open("f", false).await.unwrap();
        let mut change =
            async || caller.call(&file.handle, 1, |out| out.u32(op::GETATTR).bitmap(1 << 3)).await.unwrap().0;
        writer.write_at(b"stamped, and perhaps not there yet", 0).await.unwrap();
        let meanwhile = change().await;
        writer.close().await.unwrap();
        let last = change().await;
        let again = change().await;
        assert!(meanwhile != last && last == again);
    });
}
