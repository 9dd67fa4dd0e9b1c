//! What each kind of key may do, also when its holder sends requests that no client would.

use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::{ClientExt, ConfigExt, Credentials, FileExt};
use sheen_client::{
    Client, Config, Error, Fid, Lock, LockMode, LockOwner, Node, OpenOptions, Result, SetAttr, Target,
    XattrMode,
};
use sheen_cluster::Limits;
use sheen_cluster::keys::{Claim, KeyChange, Keyring, NOBODY, Power, Rank, Wrapped};
use sheen_lnet::Lane;
use sheen_proto::capability::{Access, Capability, LIFETIME, Signer};
use sheen_proto::lfsck::{Order, Pass};
use sheen_proto::mds::log::{Purpose, Record, Times};
use sheen_proto::mds::{
    self, Change, MAY_EXECUTE, MAY_READ, MAY_WRITE, OpenIntent, SessionReport, Storage, query,
};
use sheen_proto::{
    Call, Carrier, Epoch, RequestId, SessionId, decode, encode, inode, mgs, oss, replica, scrub,
};
use tokio::time::sleep;

use super::raw::{Raw, who};
use super::world::{Host, Shape, World, server_key};
use super::{MDS, MDT, OSTS, simulate, simulate_shape, small, writing};
use crate::noise;

pub(super) const NODE: Power = Power::Node { squash: false };
const SQUASHED: Power = Power::Node { squash: true };

fn key(name: &str, power: Power) -> Keyring {
    server_key().issue(Claim::new(name, 1, power))
}

pub(super) async fn connect(world: &World, key: Keyring) -> Result<Client> {
    let driver = world.network.driver(&world.env, 99);
    let config = Config::new(world.mgs(), key);
    Client::connect_through(world.env.clone(), driver, &config, Credentials::default()).await
}

pub(super) async fn change_key(admin: &Host, name: &str, change: KeyChange) -> Result<Option<Keyring>> {
    let order = |nonce| mgs::Key { nonce, name: name.into(), change };
    let made: Option<Wrapped> = admin.client.cluster().order(order).await?;
    made.map(|made| admin.client.key().unwrap(made)).transpose()
}

async fn chmod(host: &Host, path: &str, mode: u16) -> Fid {
    let fid = host.client.metadata(path).await.unwrap().fid;
    let mut set = SetAttr::default();
    set.mode = Some(mode);
    host.client.namespace().set_attr(fid, set, None).await.unwrap().fid
}

/// Makes a file of root's, in objects.
async fn put(host: &Host, path: &str, mode: u16) -> Fid {
    let file = host.client.open(path, &writing()).await.unwrap();
    file.write_at(b"secret", 0).await.unwrap();
    file.close().await.unwrap();
    chmod(host, path, mode).await
}

fn touch(fid: Fid) -> Vec<Change> {
    vec![Change::SetAttr { fid, set: inode::SetAttr::default(), through_handle: false }]
}

fn sent(request: impl Call) -> Vec<u8> {
    encode(&request.in_family())
}

fn expecting_nothing<F: DeserializeOwned>(request: &[u8]) -> Carrier<F, ()> {
    Carrier::new(decode(request).unwrap())
}

#[test]
fn a_log_is_checked_again_and_uses_each_of_its_sessions_fids_once() {
    simulate(1, async |world| {
        let host = world.host().await;
        host.client.create_dir("open").await.unwrap();
        let open = chmod(&host, "open", 0o1777).await;
        host.put_small("open/roots", b"secret").await;
        let roots = host.client.metadata("open/roots").await.unwrap();
        let raw = Raw::new(world, key("squashed", SQUASHED)).await;
        let at = |parent, name: &str| mds::Name { parent, name: name.into() };
        let purpose = Purpose::Make { spent: Some(Fid::ROOT) };
        let delegate = mds::Delegate {
            session: raw.session,
            credentials: who(1),
            at: at(open, "a"),
            purpose,
            all_names: false,
        };
        let fids = raw.ask(delegate).await.unwrap().0.unwrap().fids;
        let now = roots.mtime;
        let make = |at, fid| Record::Make {
            who: who(0),
            now,
            at,
            fid,
            mode: 0o755,
            umask: 0,
            node: Node::Directory,
            small_up_to: 0,
        };
        let times = Times::of(&roots.clone().into());
        let remove = |name, fid, kind| Record::Remove {
            who: who(0),
            now,
            at: at(open, name),
            victim: inode::Child { fid, kind },
            times,
        };
        let written = oss::ObjectStat::default();
        let records = [
            (make(at(Fid::ROOT, "a"), fids.start), false),
            (make(at(open, "a"), roots.fid), false),
            (make(at(open, "a"), fids.end), false),
            (make(at(open, "a"), fids.start), true),
            (remove("a", fids.start, inode::FileKind::Directory), true),
            (make(at(open, "a"), fids.start), false),
            (remove("roots", roots.fid, inode::FileKind::File), false),
            (Record::Store { fid: roots.fid, contents: Default::default(), stamp: now }, false),
            (
                Record::SetAttr { who: who(0), now, fid: roots.fid, times, set: Default::default(), written },
                false,
            ),
        ];
        for (record, is_allowed) in records {
            let log = mds::Log { id: raw.numbers.take().id(), records: vec![record.clone()] };
            assert_eq!(raw.ask(log).await.unwrap().refusals[0].is_none(), is_allowed, "{record:?}");
        }
        assert_eq!(host.read("open/roots").await.unwrap(), b"secret");
    });
}

#[test]
fn each_request_takes_its_kind_of_key() {
    simulate(1, async |world| {
        let host = world.host().await;
        let file = put(&host, "f", 0o600).await;
        let session = SessionId(1);
        let now = world.env.wall_clock().into();
        let layout = host.client.open("f", &OpenOptions::new()).await.unwrap().layout().unwrap().clone();
        let (ost, object) = layout.object(0);
        let device = world.find(OSTS[0], 0).1.borrow().id();
        let ost = Target::Ost(ost);
        let mgt = Target::Mgt;
        let name = || b"s".to_vec();
        let admin = Rank::Admin;
        let server = Rank::Server;
        let owner = Some(mds::Owner { id: 1, recovers_locks: true });
        let requests = [
            (MDT, Rank::Node, sent(mds::Connect { session, owner, inherits: true })),
            (
                MDT,
                admin,
                sent(mds::Lfsck { order: Order { pass: Pass::ALL[0], from: Vec::new(), repair: true } }),
            ),
            (MDT, admin, sent(mds::Sessions { after: None })),
            (MDT, admin, sent(mds::Evict { session })),
            (MDT, server, sent(mds::Seal)),
            (MDT, server, sent(mds::Quiesce)),
            (
                MDT,
                Rank::Node,
                sent(mds::Log { id: RequestId { session, number: 1, floor: 1 }, records: Vec::new() }),
            ),
            (MDT, server, sent(mds::HideSnapshot { snapshot: Epoch(1) })),
            (MDT, server, encode(&mds::Request::Peer(noise(1, 9).into()))),
            (mgt, admin, sent(mgs::TakeSnapshot { nonce: 1, name: name() })),
            (mgt, admin, sent(mgs::DeleteSnapshot { nonce: 2, name: name() })),
            (mgt, admin, sent(mgs::SetSchedule { nonce: 3, every: None })),
            (mgt, admin, sent(mgs::SetRetention { nonce: 4, retention: None })),
            (
                mgt,
                admin,
                sent(mgs::Key { nonce: 5, name: "k".into(), change: KeyChange::Issue(Power::Admin) }),
            ),
            (mgt, admin, sent(mgs::Keys { after: String::new() })),
            (mgt, server, sent(mgs::Renew { device, version: 1, reconciled: false })),
            (mgt, server, sent(mgs::Mark { device, mark: u64::MAX, parting: true })),
            (mgt, server, sent(mgs::Replace { nonce: 6, device })),
            (ost, admin, sent(oss::Scrub { from: scrub::START })),
            (ost, server, sent(oss::Inspect { object, made: false })),
            (ost, server, sent(oss::List { objects: object..object, limit: 1 })),
            (ost, server, sent(oss::Destroy { object, until: now })),
            (
                ost,
                server,
                sent(oss::Truncate {
                    made: false,
                    object,
                    parent: oss::Parent {
                        file,
                        stripe: 0,
                        stripe_count: layout.stripe_count(),
                        stripe_size: layout.stripe_size(),
                    },
                    size: 0,
                    generation: 9,
                }),
            ),
            (ost, server, sent(oss::Fence { session })),
        ];
        for (name, power) in [("u", Power::User(who(1))), ("n", NODE), ("a", Power::Admin)] {
            let rank = power.rank();
            let raw = Raw::new(world, key(name, power)).await;
            for (target, needed, request) in requests.iter().filter(|(_, needed, _)| *needed > rank) {
                let answer = match target {
                    Target::Mgt => {
                        raw.cluster
                            .call(*target, Lane::Normal, &expecting_nothing::<mgs::Request>(request))
                            .await
                    }
                    Target::Mdt(_) => raw.ask(expecting_nothing(request)).await,
                    Target::Ost(_) => {
                        raw.cluster
                            .call(*target, Lane::Normal, &expecting_nothing::<oss::Request>(request))
                            .await
                    }
                };
                assert_eq!(answer, Err(Error::NeedsKey(*needed)), "{name} at {target}: {request:?}");
            }
            // The first thing that replicas of each kind say to each other, with zeros for its fields.
            for target in [mgt, MDT, ost] {
                let peer = Carrier::<_, ()>::new(replica::Request::Peer([[0u8; 32]; 4]));
                let mut none = None;
                let answer = raw
                    .cluster
                    .ask(target, Default::default(), Lane::Normal, &peer, &mut none, std::future::pending())
                    .await;
                assert_eq!(answer.unwrap(), Err(Error::NeedsKey(server)), "{name} at {target}");
            }
        }
        let issued = change_key(&host, "k", KeyChange::Issue(Power::Server)).await;
        assert!(issued.unwrap_err().to_string().contains("cannot be a server key"));
        assert_eq!(host.read("f").await.unwrap(), b"secret");
    });
}

#[test]
fn an_oss_honours_only_the_mdss_capability_for_that_file_while_it_lasts() {
    simulate(1, async |world| {
        let host = world.host().await;
        let open = put(&host, "open", 0o644).await;
        let closed = put(&host, "closed", 0o600).await;
        let other = host.client.open("closed", &OpenOptions::new()).await.unwrap().layout().unwrap().clone();
        let raw = Raw::new(world, key("u", Power::User(who(1)))).await;
        let Storage::Objects(layout, genuine) =
            raw.open(who(1), open, OpenIntent::Read, MAY_READ).await.unwrap().storage
        else {
            panic!("it is in objects")
        };
        let stat = async |ost, capability: &Capability, stripe| {
            let request = oss::Stat { capability: capability.clone(), stripe };
            raw.cluster.call(Target::Ost(ost), Lane::Normal, &request).await.map(|stat| stat.size)
        };
        let ours = layout.object(0).0;
        let known =
            sheen_proto::layout::Layout::new(other.stripe_size(), other.osts().into(), other.object(0).1)
                .unwrap();
        let theirs = other.object(0).0;
        assert_eq!(stat(ours, &genuine, 0).await, Ok(6));

        let guessed = Signer::new(vec![(server_key().claim().issuer, [0; 32])]);
        let made_up =
            guessed.issue(raw.session, closed, &known, 0, Access::Read, world.env.wall_clock().into());
        assert_eq!(stat(theirs, &made_up, 0).await, Err(Error::Access));
        let mut moved = genuine.clone();
        moved.rights.file = closed;
        moved.rights.first_object = other.object(0).1;
        assert_eq!(stat(theirs, &moved, 0).await, Err(Error::Access));
        // The next file's first object comes right after this one's last.
        assert_eq!(other.object(0).1.oid, layout.object(0).1.oid + u32::from(layout.stripe_count()));
        assert_eq!(stat(theirs, &genuine, layout.stripe_count()).await, Err(Error::Access));
        let id = raw.numbers.take().id();
        let stamp = Default::default();
        let punch = oss::Punch { id, capability: genuine.clone(), stripe: 0, bytes: 0..6, size: 0, stamp };
        assert_eq!(raw.cluster.call(Target::Ost(ours), Lane::Normal, &punch).await, Err(Error::Access));
        sleep(LIFETIME).await;
        assert_eq!(stat(ours, &genuine, 0).await, Err(Error::StaleCapability));
    });
}

#[test]
fn a_user_key_is_its_user_and_no_more() {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let private = host.place(Fid::ROOT, "private", 1, 2).await;
        host.place(private, "below", 0, 1).await;
        host.place(Fid::ROOT, "tmp", 2, 4).await;
        let hidden = put(&host, "private/below/f", 0o644).await;
        let closed = put(&host, "closed", 0o660).await;
        let program = put(&host, "program", 0o713).await;
        let setuid = put(&host, "setuid", 0o4777).await;
        host.put_small("small", b"secret").await;
        let small_fid = chmod(&host, "small", 0o600).await;
        chmod(&host, "private", 0o700).await;
        let tmp = chmod(&host, "tmp", 0o1777).await;

        let user = key("u", Power::User(Credentials { groups: vec![7], ..who(1) }));
        let client = connect(world, user.clone()).await.unwrap();
        client.create_dir("tmp/d").await.unwrap();
        for (path, options) in [("tmp/d/large", writing()), ("tmp/d/small", small())] {
            let file = client.open(path, &options).await.unwrap();
            file.append(b"mine").await.unwrap();
            file.close().await.unwrap();
            assert_eq!(
                (host.read(path).await.unwrap(), host.client.metadata(path).await.unwrap().uid),
                (b"mine".into(), 1)
            );
        }
        client.rename("tmp/d/small", "tmp/moved").await.unwrap();
        let snapshot = host.take("s").await;
        assert!(client.open(format!("{snapshot}/tmp/moved"), &OpenOptions::new()).await.is_ok());
        let as_another = client.namespace_for(who(2)).make(tmp, b"x", 0o755, Node::Directory).await;
        assert_eq!(as_another, Err(Error::NeedsKey(Rank::Node)));

        let raw = Raw::new(world, user).await;
        let refusal = async |who, fid, intent, check| raw.open(who, fid, intent, check).await.err();
        assert_eq!(
            refusal(who(0), closed, OpenIntent::Read, MAY_READ).await,
            Some(Error::NeedsKey(Rank::Node))
        );
        for (who, fid, intent, check) in [
            (who(0), closed, OpenIntent::Read, 0),
            (Credentials { uid: 1, gid: 0, groups: vec![0] }, closed, OpenIntent::Read, MAY_READ),
            (who(1), hidden, OpenIntent::Read, MAY_READ),
            (who(1), program, OpenIntent::Read, MAY_EXECUTE),
            (who(1), program, OpenIntent::Write, MAY_WRITE),
            (who(1), setuid, OpenIntent::Write, MAY_WRITE),
        ] {
            assert_eq!(refusal(who, fid, intent, check).await, Some(Error::Access), "{fid} with {check}");
        }
        host.client.namespace().link(hidden, tmp, b"link").await.unwrap();
        assert_eq!(refusal(who(1), hidden, OpenIntent::Read, MAY_READ).await, None);

        // It takes the answer to another request for that of a create.
        let ticket = raw.numbers.take();
        let credentials = who(1);
        assert!(raw.change(ticket.id(), touch(closed)).await.unwrap()[0].clone().unwrap().is_ok());
        let at = mds::Name { parent: Fid::ROOT, name: b"x".into() };
        let stripe = Default::default();
        let create = mds::Create {
            attempt: raw.attempt(ticket.id()),
            credentials,
            parent: at.parent,
            name: Some(at.name),
            mode: 0,
            umask: 0,
            stripe,
            intent: OpenIntent::Read,
            atime_nanos: None,
        };
        assert_eq!(raw.ask(create).await.err(), Some(Error::Access));

        // It says that it has opened from its cache a file that it has only looked at.
        raw.query(query::GetAttr { fid: small_fid, check: 0 }).await.unwrap();
        assert_eq!(raw.adopt(small_fid).await, Err(Error::BadHandle));

        // It uses the session of a client that has the file open.
        let node = Raw::new(world, key("n", NODE)).await;
        node.open(who(0), closed, OpenIntent::Read, MAY_READ).await.unwrap();
        let fetch = |session| mds::Fetch { session, fid: closed, setbacks: 0 };
        assert!(node.ask(fetch(node.session)).await.is_ok());
        assert_eq!(raw.ask(fetch(node.session)).await.err(), Some(Error::Evicted));
    });
}

#[test]
fn a_user_key_is_told_nothing_of_a_closed_directory() {
    simulate(1, async |world| {
        let host = world.host().await;
        for path in ["private", "private/below"] {
            host.client.create_dir(path).await.unwrap();
        }
        let mut files = Vec::new();
        for number in 0..8 {
            host.put_small(&format!("private/below/{number}"), b"secret").await;
            files.push(chmod(&host, &format!("private/below/{number}"), 0o644).await);
        }
        host.client.create_dir("public").await.unwrap();
        let public = chmod(&host, "public", 0o755).await;
        chmod(&host, "private", 0o700).await;
        let raw = Raw::new(world, key("u", Power::User(who(1)))).await;

        // It reads two in a row that have other links, so that the rest would be sent ahead.
        for (fid, name) in files.iter().zip([b"a", b"b", b"c"]) {
            host.client.namespace().link(*fid, public, name).await.unwrap();
        }
        for fid in files.drain(..3) {
            raw.query(query::Inode { fid, depth: mds::Depth::Contents }).await.unwrap();
        }
        // It names one in a request whose number has had its answer.
        let ticket = raw.numbers.take();
        for fid in [public, files[4]] {
            raw.change(ticket.id(), touch(fid)).await.unwrap();
        }
        for fid in files {
            assert_eq!(raw.adopt(fid).await, Err(Error::BadHandle), "{fid}");
        }
    });
}

#[test]
fn a_confined_key_cannot_write_what_has_privileges_that_it_could_not_give() {
    simulate(1, async |world| {
        let host = world.host().await;
        let names = host.client.namespace();
        let raw = Raw::new(world, key("u", Power::User(who(1)))).await;
        let capable = put(&host, "capable", 0o777).await;
        names.set_xattr(capable, b"security.capability", &[1; 20], XattrMode::Any).await.unwrap();
        let mut files = vec![(capable, false)];
        for (gid, mode, allowed) in [(1, 0o6755, true), (2, 0o4755, true), (2, 0o2755, false)] {
            let path = format!("{gid}.{mode}");
            let mut set = SetAttr::default();
            set.uid = Some(1);
            set.gid = Some(gid);
            names.set_attr(put(&host, &path, 0o644).await, set, None).await.unwrap();
            files.push((chmod(&host, &path, mode).await, allowed));
        }
        for (fid, allowed) in files {
            assert_eq!(raw.open(who(1), fid, OpenIntent::Write, MAY_WRITE).await.is_ok(), allowed, "{fid}");
        }
    });
}

#[test]
fn an_answer_about_many_long_acls_fits_in_a_reply() {
    simulate(1, async |world| {
        let host = world.host().await;
        let named = (0..500).map(|number| (2, u32::MAX - 1 - number));
        let entries = [1u16, 4, 16, 32].map(|tag| (tag, u32::MAX)).into_iter().chain(named);
        let entries =
            entries.flat_map(|(tag, id)| [&tag.to_le_bytes()[..], &[7, 0], &id.to_le_bytes()].concat());
        let acl = Vec::from_iter([2, 0, 0, 0].into_iter().chain(entries));
        let names = host.client.namespace();
        names.set_xattr(Fid::ROOT, b"system.posix_acl_default", &acl, XattrMode::Any).await.unwrap();
        let mut changes = Vec::new();
        for number in 0..400 {
            let made = names.make(Fid::ROOT, format!("{number}").as_bytes(), 0o777, Node::Directory).await;
            changes.push(Change::Unlink(mds::Name { parent: made.unwrap().fid, name: b"x".into() }));
        }
        let raw = Raw::new(world, key("n", NODE)).await;
        assert_eq!(raw.change(raw.numbers.take().id(), changes).await.unwrap().len(), 400);
    });
}

#[test]
fn only_the_same_key_inherits_locks() {
    simulate(1, async |world| {
        let gateway =
            async |name| world.host_with(|_| Config::new(world.mgs(), key(name, NODE)).inheriting(7)).await;
        let host = world.host().await;
        let first = gateway("a").await;
        let file = first.client.open("f", &writing()).await.unwrap();
        file.lock(Lock::new(LockOwner::Record(1), LockMode::Exclusive), async {}).await.unwrap();
        first.process.kill();
        host.client.open("f", &writing()).await.unwrap().close().await.unwrap();
        for (name, count) in [("b", 0), ("a", 1)] {
            let locks = gateway(name).await.client.inherited_locks(Fid::ROOT.mdt()).await.unwrap();
            assert_eq!(locks.len(), count, "{name}");
        }
    });
}

#[test]
fn after_a_restart_a_confined_key_reclaims_only_what_it_may_open() {
    simulate(1, async |world| {
        let host = world.host().await;
        host.client.create_dir("private").await.unwrap();
        let closed = put(&host, "closed", 0o660).await;
        let hidden = put(&host, "private/f", 0o666).await;
        let shared = put(&host, "shared", 0o666).await;
        chmod(&host, "private", 0o700).await;
        let user = || Power::User(who(1));
        let honest = connect(world, key("honest", user())).await.unwrap();
        let file = honest.open("shared", &OpenOptions::new().write(true)).await.unwrap();
        let mut liars = Vec::new();
        for (power, fid) in [(user(), closed), (user(), hidden), (SQUASHED, closed)] {
            liars.push((Raw::new(world, key(&format!("k{}", liars.len()), power)).await, fid));
        }
        let early = Raw::new(world, key("early", user())).await;
        let unborn = Fid { oid: shared.oid + 1, ..shared };
        let unborn = [unborn, closed.at(Epoch(host.client.cluster().epoch().0 + 1))];
        world.start(MDS);
        for (raw, fid) in &liars {
            assert_eq!(raw.reclaim(&[*fid]).await, Err(Error::Evicted), "{fid}");
        }
        early.reclaim(&unborn).await.unwrap();
        let first = host.take("s").await;
        let later = [
            put(&host, "later", 0o600).await,
            host.client.metadata(format!("{first}/closed")).await.unwrap().fid,
        ];
        assert_eq!(later[1], unborn[1]);
        for fid in unborn {
            let fetched = early.ask(mds::Fetch { session: early.session, fid, setbacks: 0 }).await;
            assert_eq!(fetched.err(), Some(Error::BadHandle), "{fid}");
        }
        file.write_at(b"honest", 0).await.unwrap();
        file.close().await.unwrap();
        assert_eq!(host.read("shared").await.unwrap(), b"honest");
    });
}

#[test]
fn a_node_key_speaks_for_its_users_and_may_have_root_squashed() {
    simulate(1, async |world| {
        let host = world.host().await;
        let closed = put(&host, "closed", 0o660).await;
        host.client.create_dir("tmp").await.unwrap();
        let tmp = chmod(&host, "tmp", 0o1777).await;
        for (name, power, root) in [("plain", NODE, 0), ("squashed", SQUASHED, NOBODY)] {
            let client = connect(world, key(name, power.clone())).await.unwrap();
            let raw = Raw::new(world, key(name, power)).await;
            for (uid, owner) in [(0, root), (5, 5)] {
                let names = client.namespace_for(who(uid));
                let name = format!("{name}{uid}");
                let made = names.make(tmp, name.as_bytes(), 0o700, Node::Directory).await.unwrap();
                assert_eq!((made.uid, made.gid), (owner, owner));
                assert!(names.open_at(made.fid, b"f", &small()).await.is_ok());
            }
            for who in [who(0), Credentials { groups: vec![0], ..who(5) }] {
                assert_eq!(raw.open(who, closed, OpenIntent::Read, MAY_READ).await.is_ok(), root == 0);
            }
            let set = inode::SetAttr { mode: Some(0o660), ..Default::default() };
            let changes = vec![Change::SetAttr { fid: closed, set, through_handle: false }];
            let chmod = mds::Modify {
                attempt: raw.attempt(raw.numbers.take().id()),
                credentials: who(0),
                changes,
                aware: vec![closed],
            };
            assert_eq!(
                matches!(raw.ask(chmod).await.map(|(outcomes, _)| outcomes).as_deref(), Ok([Some(Ok(_))])),
                root == 0
            );
        }
    });
}

#[test]
fn a_revoked_key_is_refused_by_every_server_at_once_and_for_good() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        let host = world.host().await;
        let issued = change_key(&host, "node", KeyChange::Issue(NODE)).await.unwrap().unwrap();
        assert!(change_key(&host, "node", KeyChange::Issue(NODE)).await.is_err());
        let rotated = change_key(&host, "node", KeyChange::Rotate).await.unwrap().unwrap();
        let old = connect(world, issued.clone()).await.unwrap();
        let new = connect(world, rotated.clone()).await.unwrap();
        let file = old.open("f", &writing()).await.unwrap();
        file.write_durably(b"before", 0).await.unwrap();

        change_key(&host, "node", KeyChange::RevokeOld).await.unwrap();
        sleep(Duration::from_millis(100)).await;
        assert_eq!(file.write_durably(b"after!", 0).await, Err(Error::Revoked));
        assert_eq!(old.create_dir("d").await.err(), Some(Error::Revoked));
        new.create_dir("d").await.unwrap();
        assert_eq!(host.read("f").await.unwrap(), b"before");

        assert!(change_key(&host, "typo", KeyChange::Revoke { unknown: false }).await.is_err());
        change_key(&host, "unused", KeyChange::Revoke { unknown: true }).await.unwrap();
        change_key(&host, "node", KeyChange::Revoke { unknown: false }).await.unwrap();
        let again = change_key(&host, "node", KeyChange::Issue(Power::User(who(1)))).await.unwrap().unwrap();
        world.all().for_each(|server| world.start(server));
        host.until_in_sync().await;
        for key in [issued, rotated, key("node", NODE), key("unused", NODE)] {
            assert_eq!(connect(world, key).await.err(), Some(Error::Revoked));
        }
        assert!(connect(world, again).await.unwrap().metadata("f").await.is_ok());
    });
}

#[test]
fn the_server_key_is_rotated_under_a_writer() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        let host = world.host().await;
        let first = server_key();
        let added = first.with_secret([2; 32]).unwrap();
        let used = added.using_newest().unwrap();
        assert!(added.without_older().is_err());
        let roll = async |key: &Keyring, host: &Host, file: &sheen_client::File, step: u64| {
            world.key.replace(key.clone());
            for server in world.all() {
                world.start(server);
                file.write_durably(&noise(step, 5000), server as u64 * 5000).await.unwrap();
                host.until_in_sync().await;
            }
            let snapshot = host.take(&format!("s{step}")).await;
            assert_eq!(
                host.read(&format!("{snapshot}/f")).await.unwrap(),
                noise(step, 5000).repeat(world.all().len())
            );
        };
        let file = host.client.open("f", &writing()).await.unwrap();
        roll(&added, &host, &file, 0).await;
        roll(&used, &host, &file, 1).await;
        file.close().await.unwrap();

        let renewed = change_key(&host, "renewed", KeyChange::Issue(Power::Admin)).await.unwrap().unwrap();
        let host = world.host_with(|_| Config::new(world.mgs(), renewed)).await;
        let file = host.client.open("f", &writing()).await.unwrap();
        roll(&used.without_older().unwrap(), &host, &file, 2).await;
        assert!(connect(world, first).await.err().unwrap().to_string().contains("wrong key"));
    });
}

#[test]
fn a_client_past_its_limits_is_refused_and_can_be_evicted() {
    simulate(1, async |world| {
        world.limits.set(Limits { sessions: 2, open_files: 3, locks: 2, ..Limits::default() });
        world.start(MDS);
        let host = world.host().await;
        let greedy = connect(world, key("greedy", NODE)).await.unwrap();
        let mut files = Vec::new();
        for name in ["a", "b", "c"] {
            files.push(greedy.open(name, &writing()).await.unwrap());
        }
        put(&host, "d", 0o644).await;
        assert_eq!(greedy.open("d", &OpenOptions::new()).await.err(), Some(Error::TooManyFiles));
        files.pop().unwrap().close().await.unwrap();
        files.push(greedy.open("d", &writing()).await.unwrap());

        let lock = Lock::new(LockOwner::Record(1), LockMode::Exclusive);
        let take = async |file: &sheen_client::File| file.lock(lock, async {}).await;
        assert_eq!([take(&files[0]).await, take(&files[1]).await], [Ok(()), Ok(())]);
        assert_eq!(take(&files[2]).await, Err(Error::TooManyLocks));
        files[0].unlock(lock.owner).await.unwrap();
        assert_eq!(take(&files[2]).await, Ok(()));

        let raw = Raw::new(world, key("crowd", NODE)).await;
        let enter =
            |number| raw.ask(mds::Connect { session: SessionId(number), owner: None, inherits: false });
        let refusals: Vec<_> =
            join_all((1..5).map(enter)).await.into_iter().filter_map(Result::err).collect();
        assert!(
            refusals.len() == 3 && refusals[0].to_string().contains("already has 2 clients"),
            "{refusals:?}"
        );

        let admin = host.client.cluster();
        let own = host.client.open("d", &writing()).await.unwrap();
        assert_eq!(take(&own).await, Err(Error::WouldBlock));
        let reports: Vec<SessionReport> =
            admin.call(MDT, Lane::Normal, &mds::Sessions { after: None }).await.unwrap();
        let report = reports.iter().find(|report| report.locks > 0).unwrap();
        assert_eq!((&*report.key, report.open_files, report.locks), ("greedy", 3, 2));
        admin.call(MDT, Lane::Normal, &mds::Evict { session: report.session }).await.unwrap();
        assert_eq!(take(&own).await, Ok(()));
        assert_eq!(files[2].write_durably(b"late!!", 0).await, Err(Error::Evicted));
        assert_eq!(host.read("d").await.unwrap(), b"secret");
    });
}
