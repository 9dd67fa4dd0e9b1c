//! What RFC 8881 asks of client records (18.35, 18.36), of the size of replies (2.10.6.4) and of RENAME (18.26).

use sheen_client::Fid;

use super::*;
use crate::simulated::{Shape, simulate_shape};

const CONN_BACK_CHAN: u32 = 2;
const UPDATE: u32 = 0x4000_0000;
const CONFIRMED: u32 = 0x8000_0000;
const ALICE: u32 = 1000;
const BOB: u32 = 1001;
/// A reply with no tag, up to the end of SEQUENCE's result.
const SEQUENCE_REPLY_BYTES: usize = 80;
/// The xid and the type, which `exchange` takes off a reply.
const RPC_PREFIX_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Channel {
    request_bytes: usize,
    reply_bytes: usize,
    cached_bytes: usize,
    operations: usize,
    slots: usize,
}

const AMPLE: Channel =
    Channel { request_bytes: 8192, reply_bytes: 8192, cached_bytes: 4096, operations: 16, slots: 8 };

impl Channel {
    fn write(self, out: &mut Writer) {
        out.u32(0).size(self.request_bytes).size(self.reply_bytes).size(self.cached_bytes);
        out.size(self.operations).size(self.slots).u32(0);
    }

    fn read(results: &mut Reader) -> Self {
        let _padding = results.u32().unwrap();
        let channel = Self {
            request_bytes: results.size().unwrap(),
            reply_bytes: results.size().unwrap(),
            cached_bytes: results.size().unwrap(),
            operations: results.size().unwrap(),
            slots: results.size().unwrap(),
        };
        let _rdma_depths = results.u32().unwrap();
        channel
    }
}

/// The arguments of CREATE_SESSION.
#[derive(Clone, Copy, Debug)]
struct Offer {
    client: u64,
    sequence: u32,
    flags: u32,
    fore: Channel,
    back: Channel,
}

#[derive(Debug, PartialEq, Eq)]
struct Session {
    id: [u8; 16],
    flags: u32,
    fore: Channel,
    back: Channel,
}

/// The result of EXCHANGE_ID.
#[derive(Debug)]
struct Record {
    client: u64,
    sequence: u32,
    confirmed: bool,
}

impl Record {
    fn offer(&self) -> Offer {
        Offer { client: self.client, sequence: self.sequence, flags: 0, fore: AMPLE, back: AMPLE }
    }

    fn second_offer(&self) -> Offer {
        Offer { sequence: self.sequence + 1, ..self.offer() }
    }
}

fn connect_as(gateway: &Served, uid: u32) -> Caller {
    let mut caller = gateway.connect();
    caller.who.uid = uid;
    caller
}

async fn exchange_id(caller: &mut Caller, owner: &str, verifier: u64, flags: u32) -> Result<Record, Failure> {
    let mut request = caller.header(1);
    request.u32(op::EXCHANGE_ID).u64(verifier).opaque(owner.as_bytes()).u32(flags).u32(0).u32(0);
    let mut results = caller.send(&request).await?;
    let result = next(&mut results)?;
    Ok(Record { client: result.u64()?, sequence: result.u32()?, confirmed: result.u32()? & CONFIRMED != 0 })
}

/// The caller goes on in the session that it gets.
async fn create_session(caller: &mut Caller, offer: Offer) -> Result<Session, Failure> {
    let mut request = caller.header(1);
    request.u32(op::CREATE_SESSION).u64(offer.client).u32(offer.sequence).u32(offer.flags);
    offer.fore.write(&mut request);
    offer.back.write(&mut request);
    request.u32(0x4000_0000).u32(1).u32(0);
    let mut results = caller.send(&request).await?;
    let id = next(&mut results)?.fixed()?;
    assert_eq!(results.u32()?, offer.sequence);
    caller.session = id;
    caller.sequence = 0;
    let flags = results.u32()?;
    Ok(Session { id, flags, fore: Channel::read(&mut results), back: Channel::read(&mut results) })
}

async fn destroy_session(caller: &mut Caller) {
    caller.send(caller.header(1).u32(op::DESTROY_SESSION).fixed(&caller.session)).await.unwrap();
}

/// A further session of the client `owner`, which it must have started with [`Probe::start`].
async fn session_with(gateway: &Served, owner: &str, fore: Channel) -> Caller {
    let mut caller = gateway.connect();
    let record = exchange_id(&mut caller, owner, 0, 0).await.unwrap();
    create_session(&mut caller, Offer { fore, ..record.offer() }).await.unwrap();
    caller
}

/// The start of the slot's next request, with `sa_cachethis`.
fn cached_request(caller: &Caller, count: u32) -> Writer {
    let mut request = caller.header(count + 1);
    request.u32(op::SEQUENCE).fixed(&caller.session).u32(caller.sequence + 1).u32(0).u32(0).bool(true);
    request
}

#[test]
fn a_useless_channel_gets_no_session() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let mut caller = gateway.connect();
        let record = exchange_id(&mut caller, "a", 1, 0).await.unwrap();
        let offer = Offer { flags: CONN_BACK_CHAN, ..record.offer() };
        for useless in [
            Channel { request_bytes: 10, ..AMPLE },
            Channel { reply_bytes: 0, ..AMPLE },
            Channel { operations: 0, ..AMPLE },
            Channel { operations: 1, ..AMPLE },
            Channel { slots: 0, ..AMPLE },
        ] {
            refused(create_session(&mut caller, Offer { back: useless, ..offer }).await, Status::Toosmall);
            refused(create_session(&mut caller, Offer { fore: useless, ..offer }).await, Status::Toosmall);
        }
        let unbound = Offer { back: Channel { request_bytes: 10, ..AMPLE }, ..record.offer() };
        refused(create_session(&mut caller, unbound).await, Status::Toosmall);

        // No refusal has confirmed the client or used up its sequence number. One that wants no callbacks needs no slot.
        refused(exchange_id(&mut caller, "a", 1, UPDATE).await, Status::Noent);
        let no_callbacks = Offer { back: Channel { slots: 0, ..AMPLE }, ..record.offer() };
        create_session(&mut caller, no_callbacks).await.unwrap();
    });
}

#[test]
fn the_channels_of_linux_get_a_session_with_the_back_channel_as_offered() {
    simulate(1, async |world| {
        let fore = Channel {
            request_bytes: (1 << 20) + 1044,
            reply_bytes: (1 << 20) + 904,
            cached_bytes: 2128,
            operations: 8,
            slots: 64,
        };
        let back =
            Channel { request_bytes: 4096, reply_bytes: 4096, cached_bytes: 0, operations: 2, slots: 16 };
        for (role, flags) in [(Role::Metadata, CONN_BACK_CHAN), (Role::Data, 0)] {
            let mut caller = Served::start(world, role, 1, OPEN).await.connect();
            let record = exchange_id(&mut caller, "a", 1, 0).await.unwrap();
            let session = create_session(&mut caller, Offer { flags: 3, fore, back, ..record.offer() }).await;
            assert_eq!(session, Ok(Session { id: caller.session, flags, fore, back }));
        }
    });
}

#[test]
fn the_principal_matters_to_create_session_only_until_the_client_is_confirmed() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let mut alice = connect_as(&gateway, ALICE);
        let mut bob = connect_as(&gateway, BOB);
        let record = exchange_id(&mut alice, "a", 1, 0).await.unwrap();
        for _retry in 0..2 {
            refused(create_session(&mut bob, record.offer()).await, Status::ClidInuse);
        }
        let first = create_session(&mut alice, record.offer()).await.unwrap();
        assert_eq!(create_session(&mut bob, record.offer()).await.unwrap(), first);
        assert_ne!(create_session(&mut bob, record.second_offer()).await.unwrap().id, first.id);
        bob.send(&bob.request(0)).await.unwrap();
        refused(create_session(&mut bob, record.offer()).await, Status::SeqMisordered);

        // The record is still Alice's.
        refused(exchange_id(&mut bob, "a", 1, UPDATE).await, Status::Perm);
        assert_eq!(exchange_id(&mut alice, "a", 1, UPDATE).await.unwrap().client, record.client);
    });
}

#[test]
fn another_principal_replaces_a_client_only_if_that_has_no_state() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        for (owner, verifier) in [("same verifier", 1), ("other verifier", 2)] {
            let mut root = gateway.connect();
            let mut bob = connect_as(&gateway, BOB);
            let old = exchange_id(&mut root, owner, 1, 0).await.unwrap();
            create_session(&mut root, old.offer()).await.unwrap();
            refused(exchange_id(&mut bob, owner, verifier, 0).await, Status::ClidInuse);
            root.settle().await.unwrap();
            let file = root.open("f", true).await.unwrap();
            destroy_session(&mut root).await;
            refused(exchange_id(&mut bob, owner, verifier, 0).await, Status::ClidInuse);
            create_session(&mut root, old.second_offer()).await.unwrap();
            root.close(&file).await.unwrap();
            destroy_session(&mut root).await;

            let new = exchange_id(&mut bob, owner, verifier, 0).await.unwrap();
            assert!(new.client != old.client && !new.confirmed);
            for sequence in [old.sequence + 1, old.sequence + 2] {
                let offer = Offer { sequence, ..old.offer() };
                refused(create_session(&mut root, offer).await, Status::StaleClientid);
            }
            refused(exchange_id(&mut root, owner, 1, UPDATE).await, Status::Noent);
            create_session(&mut bob, new.offer()).await.unwrap();
        }
    });
}

#[test]
fn exchange_id_knows_retries_restarts_updates_and_ended_leases() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let mut alice = connect_as(&gateway, ALICE);
        let mut bob = connect_as(&gateway, BOB);

        // An unconfirmed record is replaced by anyone, and updated by nobody.
        let replaced = exchange_id(&mut bob, "a", 1, 0).await.unwrap();
        let first = exchange_id(&mut alice, "a", 1, 0).await.unwrap();
        refused(create_session(&mut bob, replaced.offer()).await, Status::StaleClientid);
        refused(exchange_id(&mut alice, "a", 1, UPDATE).await, Status::Noent);
        create_session(&mut alice, first.offer()).await.unwrap();

        for flags in [0, UPDATE] {
            let again = exchange_id(&mut alice, "a", 1, flags).await.unwrap();
            assert!(again.client == first.client && again.confirmed);
        }
        refused(exchange_id(&mut alice, "a", 2, UPDATE).await, Status::NotSame);
        refused(exchange_id(&mut bob, "a", 2, UPDATE).await, Status::NotSame);
        refused(exchange_id(&mut bob, "a", 1, UPDATE).await, Status::Perm);

        // After a restart, the old record lasts until the new one is confirmed.
        let mut restarted = connect_as(&gateway, ALICE);
        let second = exchange_id(&mut restarted, "a", 2, 0).await.unwrap();
        alice.send(&alice.request(0)).await.unwrap();
        create_session(&mut restarted, second.offer()).await.unwrap();
        refused(alice.send(&alice.request(0)).await, Status::Badsession);
        refused(create_session(&mut alice, first.second_offer()).await, Status::StaleClientid);

        refused(exchange_id(&mut bob, "a", 2, 0).await, Status::ClidInuse);
        sleep(Duration::from_secs(92)).await;
        assert!(!exchange_id(&mut bob, "a", 2, 0).await.unwrap().confirmed);
    });
}

#[test]
fn a_sequence_whose_reply_is_too_large_leaves_its_slot_alone() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        gateway.caller("a").await;
        let tiny = Channel { reply_bytes: 256, cached_bytes: 10, ..AMPLE };
        let mut caller = session_with(&gateway, "a", tiny).await;
        for _retry in 0..2 {
            refused(caller.send(&cached_request(&caller, 0)).await, Status::RepTooBigToCache);
        }

        // The reply repeats the tag, which follows the RPC header.
        let untagged = caller.request(0).to_vec();
        let tag_at = caller.header(0).byte_count() - 12;
        let mut tagged = Writer::default();
        tagged.fixed(&untagged[..tag_at]).opaque(&[b't'; 200]).fixed(&untagged[tag_at + 4..]);
        refused(caller.send(&tagged).await, Status::RepTooBig);

        assert_eq!(caller.sequence, 0);
        caller.call(&[], 0, |out| out).await.unwrap();
    });
}

#[test]
fn a_retry_that_is_not_in_the_cache_runs_nothing() {
    simulate(1, async |world| {
        const RENEW: u32 = 30;
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        gateway.caller("a").await;
        let mut caller = session_with(&gateway, "a", Channel { cached_bytes: 0, ..AMPLE }).await;
        let mut request = caller.request(2);
        make_directory(request.u32(op::PUTROOTFH), b"d");
        caller.send(&request).await.unwrap();
        refused(caller.send(&request).await, Status::RetryUncachedRep);

        // An operation that only NFSv4.0 has cannot give that error.
        let mut request = caller.request(1);
        request.u32(RENEW).u64(0);
        for _retry in 0..2 {
            refused(caller.send(&request).await, Status::Notsupp);
        }
    });
}

/// An operation that changes something, on the file `f` in the root.
#[derive(Clone, Copy, Debug)]
enum Change {
    Create,
    Link,
    Remove,
    Rename,
    Open,
    Downgrade,
    Close,
    Write,
    Truncate,
    Lock,
    Unlock,
    GetLayout,
    ReturnLayout,
}

/// A client of its own, with `f` open, a lock on its first byte, and a layout.
struct Fixture {
    caller: Caller,
    file: Opened,
    lock: StateId,
    layout: StateId,
}

impl Fixture {
    async fn new(gateway: &Served, owner: &str) -> Self {
        let mut caller = gateway.caller(owner).await;
        let file = caller.open("f", true).await.unwrap();
        caller.write(&file, 0, "old".into()).await.unwrap();
        let lock = lock(&mut caller, &file, 2, false, 0, 1).await.unwrap();
        let layout = caller.layout(&file, true).await.unwrap().stateid;
        Self { caller, file, lock, layout }
    }

    /// Writes four operations, of which the last is `change`.
    fn encode(&self, change: Change, out: &mut Writer) {
        let open = &self.file.stateid;
        match change {
            Change::Rename => out.u32(op::PUTROOTFH),
            _ => out.u32(op::PUTFH).opaque(&self.file.handle),
        };
        out.u32(op::SAVEFH);
        match change {
            Change::Create | Change::Link | Change::Remove | Change::Open => out.u32(op::PUTROOTFH),
            _ => out.u32(op::RESTOREFH),
        };
        match change {
            Change::Create => make_directory(out, b"new"),
            Change::Link => out.u32(op::LINK).opaque(b"new"),
            Change::Remove => out.u32(op::REMOVE).opaque(b"f"),
            Change::Rename => out.u32(op::RENAME).opaque(b"f").opaque(b"new"),
            Change::Open => {
                // Its result is the longest with a mode, and a wish for no delegation.
                out.u32(op::OPEN).u32(0).u32(0x403).u32(0).u64(0).opaque(b"o").bool(true).u32(1);
                out.bitmap(1 << 33).opaque(&0o600u32.to_be_bytes()).u32(0).opaque(b"new")
            }
            Change::Downgrade => out.u32(op::OPEN_DOWNGRADE).fixed(open).u32(0).u32(2).u32(0),
            Change::Close => out.u32(op::CLOSE).u32(0).fixed(open),
            Change::Write => out.u32(op::WRITE).fixed(open).u64(0).u32(2).opaque(b"new"),
            Change::Truncate => out.u32(op::SETATTR).fixed(open).bitmap(1 << 4).opaque(&[0; 8]),
            Change::Lock => {
                out.u32(op::LOCK).u32(2).bool(false).u64(5).u64(1).bool(false).fixed(&self.lock).u32(0)
            }
            Change::Unlock => out.u32(op::LOCKU).u32(2).u32(0).fixed(&self.lock).u64(0).u64(1),
            Change::GetLayout => {
                out.u32(op::LAYOUTGET).bool(false).u32(1).u32(1).u64(0).u64(u64::MAX).u64(0);
                out.fixed(&self.layout).u32(4096)
            }
            Change::ReturnLayout => {
                out.u32(op::LAYOUTRETURN).bool(false).u32(1).u32(3).u32(1).u64(0).u64(1);
                out.fixed(&self.layout).opaque(&[])
            }
        };
    }

    /// All that a [`Change`] can change: the root's names, the file's data, and whether each stateid is the latest.
    async fn observe(&mut self) -> Vec<Result<Bytes, Failure>> {
        let list =
            self.caller.call(&[], 1, |out| out.u32(op::READDIR).u64(0).u64(0).u32(0).u32(4096).bitmap(0));
        let names = list.await.map(|results| results.0);
        let data = self.caller.read(&self.file, 0, 9).await;
        let test = self.caller.call(&[], 1, |out| {
            out.u32(op::TEST_STATEID).u32(3).fixed(&self.file.stateid).fixed(&self.lock).fixed(&self.layout)
        });
        let stateids = test.await.map(|results| results.0);
        vec![names, data, stateids]
    }
}

/// Sends a request with `sa_cachethis` and a retry of it, and returns its status and how many results it has.
async fn send_twice(caller: &mut Caller, request: &Writer, cached_bytes: usize) -> (u32, u32) {
    let mut reply = caller.exchange(request).await.unwrap();
    assert!(RPC_PREFIX_BYTES + reply.0.len() <= cached_bytes, "the reply is over {cached_bytes} bytes");
    assert_eq!(caller.exchange(request).await.unwrap().0, reply.0, "with {cached_bytes} bytes");
    let _rpc_header = reply.fixed::<16>().unwrap();
    let status = reply.u32().unwrap();
    let _tag = reply.opaque(0).unwrap();
    (status, reply.u32().unwrap())
}

#[test]
fn a_change_takes_effect_only_if_its_result_fits_in_the_reply_cache() {
    use Change::*;
    for change in [
        Create,
        Link,
        Remove,
        Rename,
        Open,
        Downgrade,
        Close,
        Write,
        Truncate,
        Lock,
        Unlock,
        GetLayout,
        ReturnLayout,
    ] {
        // The change comes last, or before an operation with the longest error or the result that a client must have.
        for follower in [None, Some(op::SETATTR), Some(op::GETFH)] {
            simulate(1, async |world| {
                let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
                let mut fixture = Fixture::new(&gateway, "a").await;
                let before = fixture.observe().await;
                for cached_bytes in (SEQUENCE_REPLY_BYTES + 8..400).step_by(4) {
                    let case = format!("{change:?}, then {follower:?}, in {cached_bytes} bytes");
                    let mut caller = session_with(&gateway, "a", Channel { cached_bytes, ..AMPLE }).await;
                    let mut request = cached_request(&caller, 4 + u32::from(follower.is_some()));
                    fixture.encode(change, &mut request);
                    if let Some(operation) = follower {
                        request.u32(operation);
                    }
                    let (status, results) = send_twice(&mut caller, &request, cached_bytes).await;
                    destroy_session(&mut caller).await;
                    if status == 0 || results == 6 {
                        assert_ne!(fixture.observe().await, before, "{case}");
                        if matches!(change, Create | Open) && follower == Some(op::GETFH) {
                            assert_eq!(status, 0, "{case}");
                        }
                        return;
                    }
                    assert_eq!(status, Status::RepTooBigToCache as u32, "{case}");
                    assert_eq!(fixture.observe().await, before, "{case}");
                }
                panic!("{change:?} never fits");
            });
        }
    }
}

#[test]
fn a_reply_that_stops_at_the_limit_of_the_cache_is_itself_cached() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let fixture = Fixture::new(&gateway, "a").await;
        let too_big = Status::RepTooBigToCache as u32;
        // The results of PUTFH, and of a LOCKT that is denied.
        let denial_bytes = SEQUENCE_REPLY_BYTES + 8 + 40;
        for cached_bytes in (SEQUENCE_REPLY_BYTES + 8..=denial_bytes).step_by(4) {
            let mut caller = session_with(&gateway, "a", Channel { cached_bytes, ..AMPLE }).await;
            let mut request = cached_request(&caller, 2);
            request.u32(op::PUTFH).opaque(&fixture.file.handle);
            request.u32(op::LOCKT).u32(2).u64(0).u64(1).u64(0).opaque(b"other");
            let (status, _results) = send_twice(&mut caller, &request, cached_bytes).await;
            assert_eq!(status, if cached_bytes == denial_bytes { Status::Denied as u32 } else { too_big });
            destroy_session(&mut caller).await;
        }

        // A reply that is over both limits is too big to cache, and the CREATE before it is made once.
        let mut caller =
            session_with(&gateway, "a", Channel { reply_bytes: 400, cached_bytes: 400, ..AMPLE }).await;
        let mut request = cached_request(&caller, 3);
        make_directory(request.u32(op::PUTROOTFH), b"d");
        request.u32(op::TEST_STATEID).u32(100).fixed(&[0; 1600]);
        assert_eq!(send_twice(&mut caller, &request, 400).await, (too_big, 4));
    });
}

#[test]
fn a_read_or_a_listing_with_no_room_for_anything_is_too_big() {
    simulate(1, async |world| {
        let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
        let fixture = Fixture::new(&gateway, "a").await;
        let mut caller = session_with(&gateway, "a", Channel { reply_bytes: 256, ..AMPLE }).await;
        // The result of TEST_STATEID leaves 12 bytes for that of the last operation.
        let nearly_full = |caller: &Caller| {
            let mut request = caller.request(3);
            request.u32(op::TEST_STATEID).u32(34).fixed(&[0; 34 * 16]);
            request
        };
        let mut read = nearly_full(&caller);
        read.u32(op::PUTFH).opaque(&fixture.file.handle);
        read.u32(op::READ).fixed(&fixture.file.stateid).u64(0).u32(3);
        refused(caller.send(&read).await, Status::RepTooBig);
        let mut list = nearly_full(&caller);
        list.u32(op::PUTROOTFH).u32(op::READDIR).u64(0).u64(0).u32(0).u32(4096).bitmap(0);
        refused(caller.send(&list).await, Status::RepTooBig);
    });
}

/// Renames between two directories in the root, and returns whether the `change_info` of each shows a change.
async fn rename(caller: &mut Caller, from: &str, to: &str) -> [bool; 2] {
    let (from_directory, old) = from.split_once('/').unwrap();
    let (to_directory, new) = to.split_once('/').unwrap();
    let call = caller.call(&[], 5, |out| {
        out.u32(op::LOOKUP).opaque(from_directory.as_bytes()).u32(op::SAVEFH);
        out.u32(op::PUTROOTFH).u32(op::LOOKUP).opaque(to_directory.as_bytes());
        out.u32(op::RENAME).opaque(old.as_bytes()).opaque(new.as_bytes())
    });
    let mut results = call.await.unwrap();
    for _operation in 0..5 {
        next(&mut results).unwrap();
    }
    std::array::from_fn(|_| {
        let _atomic = results.bool().unwrap();
        results.u64().unwrap() != results.u64().unwrap()
    })
}

#[test]
fn a_rename_onto_itself_leaves_change_info_alone() {
    for shards in [1, 4] {
        simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
            let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
            let native = world.host().await;
            let d = native.place(Fid::ROOT, "d", 0, shards).await;
            let e = native.place(Fid::ROOT, "e", 1, shards).await;
            native.place(d, "sub", 2, 1).await;
            native.put_small("d/f", b"data").await;
            let names = native.client.namespace();
            let file = names.lookup(d, b"f").await.unwrap().fid;
            names.link(file, d, b"link").await.unwrap();
            names.link(file, e, b"link").await.unwrap();

            let mut caller = gateway.caller("a").await;
            for (from, to) in [("d/f", "d/f"), ("d/sub", "d/sub"), ("d/f", "d/link"), ("d/f", "e/link")] {
                assert_eq!(rename(&mut caller, from, to).await, [false; 2], "{from} to {to}");
            }
            assert_eq!(names.attr(file).await.unwrap().nlink, 3);
            for (from, to) in [("d/f", "d/g"), ("d/g", "d/f"), ("d/f", "e/f")] {
                assert_eq!(rename(&mut caller, from, to).await, [true; 2], "{from} to {to}");
            }
        });
    }
}
