//! The mount's end.

use futures_util::future::join_all;
use sheen_client::{Attr, Client, Credentials, Error, Fid, Namespace, Result, SetAttr};
use sheen_proto::mds::Links;
use sheen_proto::scrub::Schedule;
use sheen_proto::snapshot::{Retention, Snapshot};
use sheen_proto::{decode, encode, mgs};

use super::{Get, Order, Question, Set, unknown};

impl Question {
    /// The encoded answer.
    pub async fn answer(self, client: &Client) -> Vec<u8> {
        let (cluster, root) = (client.cluster(), client.namespace_for(Credentials::default()));
        match self {
            Self::Targets => encode(&client.targets().await),
            Self::Health(target) => encode(&(client.health(target).await, client.route(target))),
            Self::Replicas(target) => {
                let ask = |replica| async move {
                    (
                        replica,
                        (cluster.replica_health(target, replica).await, cluster.route(target, Some(replica))),
                    )
                };
                encode(&join_all(cluster.replicas(target).map(ask).collect::<Vec<_>>()).await)
            }
            Self::Schedule => encode(&cluster.order::<Schedule>(|_| mgs::Request::Schedule).await),
            Self::Root => encode(&client.namespace().attr(Fid::ROOT).await),
            Self::Snapshots(after) => {
                encode(&cluster.order::<Vec<Snapshot>>(|_| mgs::Request::Snapshots { after }).await)
            }
            Self::Retained => encode(&cluster.retained().await),
            Self::Retention => encode(&cluster.order::<Option<Retention>>(|_| mgs::Request::Retention).await),
            Self::Dirty => encode(&client.dirty_bytes()),
            Self::Usable => encode(&client.usable_osts().await),
            Self::Links(fid, after) => encode(&root.links(fid, after).await.map(fitting)),
            Self::Diff(mdt, request) => encode(&root.diff(mdt, request).await),
            Self::Give(order) => encode(&order.give(client).await),
            Self::Scrub(target, from) => encode(&cluster.scrub(target, from).await),
            Self::HardLinks(fid, after) => encode(&root.hard_links(fid, after).await),
            Self::Check(mdt, order) => encode(&root.check(mdt, order).await),
        }
    }
}

impl Order {
    /// Has the MGS carry it out.
    pub async fn give(self, client: &Client) -> Result<()> {
        let cluster = client.cluster();
        match self {
            Self::Pool(name, change) => {
                cluster.order(|nonce| mgs::Request::Pool { nonce, name, change }).await
            }
            Self::ScrubEvery(every) => {
                cluster.order(|nonce| mgs::Request::SetSchedule { nonce, every }).await
            }
            Self::RemoveReplica(target, replica) => cluster.remove_replica(target, replica).await,
            Self::Close(osts, closed) => {
                cluster.order(|nonce| mgs::Request::Close { nonce, osts, closed }).await
            }
            Self::TakeSnapshot(name) => cluster.take_snapshot(&name).await,
            Self::DeleteSnapshot(name) => cluster.delete_snapshot(&name).await,
            Self::Retention(retention) => {
                cluster.order(|nonce| mgs::Request::SetRetention { nonce, retention }).await
            }
        }
    }
}

/// With no more names than an answer holds, however long they are.
fn fitting(mut links: Links) -> Links {
    links.names.truncate(128);
    links
}

fn successes(outcomes: Vec<Result<Attr>>) -> Vec<u8> {
    encode(&outcomes.iter().map(Result::is_ok).collect::<Vec<_>>())
}

pub(crate) fn is_admin(request: &fuser::Request) -> bool {
    request.uid().is_some_and(|uid| uid == 0 || uid == rustix::process::geteuid().as_raw())
}

/// A question that is not finished is answered by nothing.
pub(crate) async fn answer_get(
    (client, namespace): (&Client, &Namespace),
    admin: bool,
    fid: Fid,
    asked: Option<Get>,
) -> Result<Vec<u8>> {
    let Some(asked) = asked else { return Ok(Vec::new()) };
    Ok(match asked {
        Get::Whole(
            Question::Scrub(..)
            | Question::HardLinks(..)
            | Question::Links(..)
            | Question::Diff(..)
            | Question::Check(..)
            | Question::Give(_),
        ) if !admin => {
            return Err(Error::NotPermitted);
        }
        Get::Whole(question) => question.answer(client).await,
        Get::Fid => encode(&fid),
        Get::Striping => encode(&(fid, namespace.striping(fid).await?)),
        Get::Sharding => encode(&namespace.sharding(fid).await?),
        Get::Relaxed => encode(&namespace.attr(fid).await?.relaxed),
        Get::Passes(filter) => encode(&namespace.passes(fid, &filter).await?),
        Get::Find { shard, cursor, filter, depth } => {
            encode(&namespace.find((fid, shard), cursor, &filter, depth).await?)
        }
        Get::Attr => encode(&namespace.attr(fid).await?),
        Get::MakeCopies(node, copies) => successes(namespace.make_copies(fid, &node, &copies).await?),
        Get::Unlink(names) => successes(namespace.unlink_many(fid, &names).await?),
    })
}

pub(crate) async fn answer_set(namespace: &Namespace, fid: Fid, value: &[u8]) -> Result<()> {
    match decode(value).map_err(|_| unknown())? {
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
