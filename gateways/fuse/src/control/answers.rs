//! The mount's end.

use futures_util::future::join_all;
use sheen_client::admin::{ClientAdmin, NamespaceAdmin};
use sheen_client::gateway::{ClientExt, Credentials, LendingExt};
use sheen_client::{Client, Error, Fid, FileKind, Namespace, Node, Result, SetAttr};
use sheen_proto::find::{Filter, Hit, Sifted};
use sheen_proto::mds::{Depth, Links};
use sheen_proto::{Call, decode, mgs};

use super::asker::{COPY, OVERRIDE};
use super::{Asker, Get, Order, Question, Set, Shared, get, question, unknown};

impl Question {
    /// The encoded answer.
    pub async fn answer(self, client: &Client) -> Vec<u8> {
        let cluster = client.cluster();
        let root = client.namespace_for(Credentials::default());
        match self {
            Self::Targets(_) => question::Targets::ok(client.targets().await),
            Self::Health(question::Health { target }) => {
                question::Health::ok((client.health(target).await, client.route(target)))
            }
            Self::Replicas(question::Replicas { target }) => {
                let ask = |replica| async move {
                    let health = cluster.replica_health(target, replica).await;
                    (replica, (health, cluster.route(target, Some(replica))))
                };
                question::Replicas::ok(join_all(cluster.replicas(target).map(ask).collect::<Vec<_>>()).await)
            }
            Self::Schedule(_) => question::Schedule::ok(cluster.order(|_| mgs::Schedule).await),
            Self::Root(_) => question::Root::ok(client.namespace().attr(Fid::ROOT).await),
            Self::Snapshots(question::Snapshots { after }) => {
                question::Snapshots::ok(cluster.order(|_| mgs::Snapshots { after }).await)
            }
            Self::Retained(_) => question::Retained::ok(cluster.retained().await),
            Self::Retention(_) => question::Retention::ok(cluster.order(|_| mgs::Retention).await),
            Self::Dirty(_) => question::Dirty::ok(client.dirty_bytes()),
            Self::Usable(_) => question::Usable::ok(client.usable_osts().await),
            Self::Links(question::Links { fid, after }) => {
                question::Links::ok(root.links(fid, after).await.map(fitting))
            }
            Self::Diff(question::Diff { mdt, range }) => question::Diff::ok(root.diff(mdt, range).await),
            Self::Shared(question::Shared { directory, shard, cursor }) => {
                question::Shared::ok(shared(&root, directory, shard, cursor).await)
            }
            Self::Give(question::Give { order }) => question::Give::ok(order.give(client).await),
            Self::Scrub(question::Scrub { target, from }) => {
                question::Scrub::ok(cluster.scrub(target, from).await)
            }
            Self::HardLinks(question::HardLinks { fid, after }) => {
                question::HardLinks::ok(root.hard_links(fid, after).await)
            }
            Self::Check(question::Check { mdt, order }) => question::Check::ok(root.check(mdt, order).await),
        }
    }
}

impl Order {
    /// Has the MGS carry it out.
    pub async fn give(self, client: &Client) -> Result<()> {
        let cluster = client.cluster();
        match self {
            Self::Pool(name, change) => cluster.order(|nonce| mgs::Pool { nonce, name, change }).await,
            Self::ScrubEvery(every) => cluster.order(|nonce| mgs::SetSchedule { nonce, every }).await,
            Self::RemoveReplica(target, replica) => cluster.remove_replica(target, replica).await,
            Self::Close(osts, closed) => cluster.order(|nonce| mgs::Close { nonce, osts, closed }).await,
            Self::TakeSnapshot(name) => cluster.take_snapshot(&name).await,
            Self::DeleteSnapshot(name) => cluster.delete_snapshot(&name).await,
            Self::Retention(retention) => cluster.order(|nonce| mgs::SetRetention { nonce, retention }).await,
        }
    }
}

/// With no more names than an answer holds, however long they are.
fn fitting(mut links: Links) -> Links {
    links.names.truncate(128);
    links
}

async fn shared(root: &Namespace, directory: Fid, shard: u16, cursor: u64) -> Result<Shared> {
    let (shards, sifted) = root.find(directory, shard, cursor, &Filter::default(), Depth::Inode).await?;
    let mut shared = Shared { shards, next: sifted.next, ..Shared::default() };
    for Hit { child, attr, .. } in sifted.hits {
        if child.kind == FileKind::Directory {
            shared.directories.push(child.fid);
            continue;
        }
        let links = if let Some(attr) = attr { attr.nlink } else { root.attr(child.fid).await?.nlink };
        shared.files.extend((links > 1).then_some(child.fid));
    }
    Ok(shared)
}

/// Leaves of a listing what `asker` could learn with system calls.
fn censor(sifted: &mut Sifted, asker: Asker, directory: Fid, filter: &Filter) {
    let covered = asker.covered();
    let has_originals = sifted.hits.iter().any(|hit| hit.original.is_some());
    let hides_originals = has_originals && asker.is_root_without(COPY);
    for hit in &mut sifted.hits {
        // A mount of a subdirectory shows other inodes under the names of snapshots.
        if directory == Fid::SNAPSHOTS || covered.may_include(&hit.name) {
            hit.attr = None;
            hit.original = None;
            hit.passes.take_if(|_| filter.needs_inode());
        }
        hit.original.take_if(|_| hides_originals);
    }
}

async fn unlink(namespace: &Namespace, asker: Asker, directory: Fid, names: &[Vec<u8>]) -> Result<Vec<bool>> {
    let covered = asker.covered();
    let open: Vec<_> = names.iter().map(Vec::as_slice).filter(|name| !covered.may_include(name)).collect();
    let _withheld = namespace.withhold_names(directory, &open).await?;
    let mut outcomes = namespace.unlink_many(directory, &open).await?.into_iter();
    let is_removed = |name: &Vec<u8>| !covered.may_include(name) && matches!(outcomes.next(), Some(Ok(_)));
    Ok(names.iter().map(is_removed).collect())
}

/// Only the kernel knows who may make which device.
fn is_device(node: &Node) -> bool {
    matches!(node, Node::CharDevice(_) | Node::BlockDevice(_))
}

/// A question that is not finished is answered by nothing.
pub(crate) async fn answer_get(
    client: &Client,
    namespace: &Namespace,
    asker: Asker,
    fid: Fid,
    asked: Option<Get>,
) -> Result<Vec<u8>> {
    let Some(asked) = asked else { return Ok(Vec::new()) };
    Ok(match asked {
        Get::Whole(
            Question::Scrub(_)
            | Question::HardLinks(_)
            | Question::Links(_)
            | Question::Diff(_)
            | Question::Shared(_)
            | Question::Check(_)
            | Question::Give(_),
        ) if !asker.is_admin() => {
            return Err(Error::NotPermitted);
        }
        Get::Find(_) | Get::Unlink(_) if asker.is_root_without(OVERRIDE) => {
            return Err(Error::NotPermitted);
        }
        Get::MakeCopies(get::MakeCopies { node, .. }) if is_device(&node) || asker.is_root_without(COPY) => {
            return Err(Error::NotPermitted);
        }
        Get::Whole(question) => question.answer(client).await,
        Get::Fid(_) => get::Fid::ok(fid),
        Get::Striping(_) => get::Striping::ok((fid, namespace.striping(fid).await?)),
        Get::Sharding(_) => get::Sharding::ok(namespace.sharding(fid).await?),
        Get::Relaxed(_) => get::Relaxed::ok(namespace.attr(fid).await?.relaxed),
        Get::Passes(get::Passes { filter }) => get::Passes::ok(namespace.passes(fid, &filter).await?),
        Get::Find(get::Find { shard, cursor, filter, depth }) => {
            let (shards, mut sifted) = namespace.find(fid, shard, cursor, &filter, depth).await?;
            if depth > Depth::Entry || filter.needs_inode() {
                censor(&mut sifted, asker, fid, &filter);
            }
            get::Find::ok((shards, sifted))
        }
        Get::Attr(_) => get::Attr::ok(namespace.attr(fid).await?),
        Get::MakeCopies(get::MakeCopies { node, copies }) => {
            let made = namespace.make_copies(fid, &node, &copies).await?.into_iter();
            get::MakeCopies::ok(made.map(|made| made.ok().map(|attr| (attr.uid, attr.gid))).collect())
        }
        Get::Unlink(get::Unlink { names }) => get::Unlink::ok(unlink(namespace, asker, fid, &names).await?),
        Get::OwnDefault(_) => get::OwnDefault::ok(namespace.own_default(fid).await?),
    })
}

pub(crate) async fn answer_set(namespace: &Namespace, asker: Asker, fid: Fid, value: &[u8]) -> Result<()> {
    // An owner could give itself any right.
    if asker.is_root_without(OVERRIDE) && namespace.attr(fid).await?.uid != 0 {
        return Err(Error::NotPermitted);
    }
    match decode(value).map_err(|_| unknown())? {
        Set::Make { node, .. } if is_device(&node) => Err(Error::NotPermitted),
        Set::Default(stripe) => namespace.set_default_stripe(fid, stripe).await,
        Set::DefaultShards(spec) => namespace.set_default_shards(fid, spec).await,
        Set::Relaxed(relaxed) => {
            let mut set = SetAttr::default();
            set.relaxed = Some(relaxed);
            namespace.set_attr(fid, set, None).await.map(drop)
        }
        Set::Make { name, mode, umask, node } => {
            namespace.clone().with_umask(umask).make(fid, &name, mode, node).await.map(drop)
        }
    }
}
