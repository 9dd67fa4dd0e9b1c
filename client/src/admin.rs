//! For the `sheen` command. Unlike the rest of the library, this module may change in any release.

use std::collections::BTreeMap;
use std::path::Path;

use easy_ext::ext;
use sheen_cluster::Cluster;
use sheen_lnet::Lane;
pub use sheen_lnet::{Network, Nid, PathReport, PathState, Route};
use sheen_proto::copy::NewFile;
use sheen_proto::find::{Filter, Sifted};
use sheen_proto::inode::FileKind;
use sheen_proto::lfsck::{Order, Step};
use sheen_proto::mds::{Depth, Links, Name, Node, query};
use sheen_proto::{Error, Fid, MdtIndex, Result, Target, diff, mds};

use crate::{Attr, Client, Namespace, Striping};

/// A path that is longer starts with `...`.
const MAX_PATH: usize = 32 << 10;
/// An answer takes no more paths once they have this many bytes.
const PATH_BYTES: usize = 24 << 10;

/// One hard link.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct HardLink {
    /// What continues the list after it.
    pub at: Name,
    /// The directory that holds it.
    pub directory: Fid,
    /// From the root.
    pub path: Vec<u8>,
}

/// What `sheen` commands ask of a [`Client`].
#[ext(ClientAdmin)]
pub impl Client {
    /// How this client has fared on each of a target's NIDs, and whether it has fallen back to TCP.
    fn route(&self, target: Target) -> Route {
        self.base().cluster.route(target, None)
    }

    /// The way to every target.
    fn cluster(&self) -> &Cluster {
        &self.base().cluster
    }

    /// The key that it connected with.
    fn key(&self) -> &sheen_lnet::Keyring {
        &self.config().key
    }

    /// The `client.toml` that it was made from.
    fn config_path(&self) -> Option<&Path> {
        self.config().path.as_deref()
    }
}

/// What the `lfs` verbs, the commands for trees and LFSCK ask of the MDTs.
#[ext(NamespaceAdmin)]
#[allow(async_fn_in_trait, reason = "it is implemented for one type")]
pub impl Namespace {
    /// How many shards a directory has, and what passes `filter` after `cursor` in one of them. A hit stays undecided
    /// only if its inode cannot be examined.
    async fn find(
        &self,
        directory: Fid,
        shard: u16,
        cursor: u64,
        filter: &Filter,
        depth: Depth,
    ) -> Result<(u16, Sifted)> {
        let shards = self.shards(directory).await?;
        let fid = *shards.get(usize::from(shard)).ok_or(Error::Stale)?;
        let mut sifted: Sifted =
            self.query(fid, query::Find { fid, cursor, filter: filter.clone(), depth }).await?;
        for hit in sifted.hits.iter_mut().filter(|hit| hit.passes.is_none()) {
            hit.passes = match self.passes(hit.child.fid, filter).await {
                Err(Error::Stale) => Some(false),
                passes => passes.ok(),
            };
        }
        Ok((shards.len().try_into().unwrap_or(u16::MAX), sifted))
    }

    /// A directory's default layout, without what the root's adds to it.
    async fn own_default(&self, directory: Fid) -> Result<sheen_proto::layout::StripeSpec> {
        self.query(directory, query::OwnDefault { fid: directory }).await
    }

    /// Whether an inode passes the tests of `filter` that need it.
    async fn passes(&self, fid: Fid, filter: &Filter) -> Result<bool> {
        let attr = sheen_proto::inode::Attr::from(self.attr(fid).await?);
        let striping = if attr.kind == FileKind::File { Some(self.striping(fid).await?) } else { None };
        Ok(filter.passes_inode(
            &attr,
            if let Some(Striping::File(layout)) = &striping { Some(&layout.0) } else { None },
        ))
    }

    /// Some of an inode's hard links after the one at `after`, from its linkEA, and none at the end. Only root may ask.
    async fn hard_links(&self, fid: Fid, after: Option<Name>) -> Result<Vec<HardLink>> {
        let Links { names, .. } = self.links(fid, after).await?;
        let mut links = Vec::new();
        let mut bytes = 0;
        let mut shards = BTreeMap::new();
        for at in names {
            if bytes >= PATH_BYTES {
                break;
            }
            let (directory, above): (Fid, Vec<u8>) = match shards.get(&at.parent) {
                Some(known) => Clone::clone(known),
                None => path_of(self, at.parent).await?,
            };
            shards.insert(at.parent, (directory, above.clone()));
            let path = [above, at.name.clone()].concat();
            bytes += path.len() + at.name.len() + 40;
            links.push(HardLink { at, directory, path });
        }
        Ok(links)
    }

    /// Part of an inode's linkEA. Only root may ask.
    async fn links(&self, fid: Fid, after: Option<Name>) -> Result<Links> {
        self.query(fid, query::Links { fid, after }).await
    }

    /// Some of what differs on an MDT between two snapshots. That takes an administrator's key.
    async fn diff(&self, mdt: MdtIndex, range: diff::Between) -> Result<diff::Page> {
        self.client.base().cluster.call(Target::Mdt(mdt), Lane::Normal, &mds::Diff { range }).await
    }

    /// Has an MDT take one step of LFSCK. That takes an administrator's key.
    async fn check(&self, mdt: MdtIndex, order: Order) -> Result<Step> {
        let request = mds::Lfsck { order };
        self.client.base().cluster.call(Target::Mdt(mdt), Lane::Normal, &request).await
    }

    /// Makes copies that are each a `node`, whole and durably. One that its inode cannot hold is not made.
    async fn make_copies(
        &self,
        directory: Fid,
        node: &Node,
        copies: &[NewFile],
    ) -> Result<Vec<Result<Attr>>> {
        self.make_each(directory, node, copies).await
    }
}

/// The directory that `shard` belongs to, and its path with a `/` after each name.
async fn path_of(namespace: &Namespace, shard: Fid) -> Result<(Fid, Vec<u8>)> {
    let mut fid = shard;
    let mut directory = None;
    let mut path = Vec::new();
    while fid != Fid::ROOT {
        let Links { of, names } = namespace.links(fid, None).await?;
        directory.get_or_insert(of);
        fid = match names.into_iter().next() {
            _ if of != fid => of,
            Some(at) if path.len() < MAX_PATH => {
                path = [at.name, path].join(&b'/');
                at.parent
            }
            _ => return Ok((directory.unwrap_or(shard), [b".../", &path[..]].concat())),
        };
    }
    Ok((directory.unwrap_or(shard), path))
}
