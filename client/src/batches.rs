//! Many files of one directory at once, in few requests. Each file has an outcome of its own.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::{StreamExt, stream};
use sheen_proto::copy::NewFile;
use sheen_proto::inode::MAX_NAME;
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{Change, Depth, Gathered, MAX_AT_ONCE, Name, Node, query};
use sheen_proto::shards::shard_of;
use sheen_proto::small::{Contents, MAX_SMALL};
use sheen_proto::{Error, Fid, Result, inode};

use crate::{Attr, Namespace, OpenOptions};

/// How many requests, or files that are handled alone, are in flight.
const IN_FLIGHT: usize = 16;
/// What one request of changes may take in the MDT's log, and what a file takes there besides its name and its data.
const REQUEST_BYTES: usize = 90 << 10;
const FILE_BYTES: usize = 560;

/// For each of some files, its outcome, or `None` if it has to be handled alone.
type Answers<T> = Vec<Option<Result<T>>>;

impl Namespace {
    /// Sends the files to their shards, in groups whose `weight` fits in a request, and then handles the rest `alone`.
    async fn in_groups<'a, T>(
        &'a self,
        directory: Fid,
        names: &[&[u8]],
        weight: impl Fn(usize) -> usize,
        together: impl Fn(Fid, Vec<usize>) -> BoxFuture<'a, Result<Answers<T>>>,
        alone: impl Fn(usize) -> BoxFuture<'a, Result<T>>,
    ) -> Result<Vec<Result<T>>> {
        let shards = self.shards(directory).await?;
        let mut filling = BTreeMap::new();
        let mut groups = Vec::new();
        // A name that is repeated comes after its first use.
        let mut seen = BTreeSet::new();
        for (index, name) in names.iter().enumerate().filter(|(index, name)| {
            name.len() <= MAX_NAME && weight(*index) <= REQUEST_BYTES && seen.insert(**name)
        }) {
            let shard = shard_of(&shards, name).unwrap_or(directory);
            let (members, bytes): &mut (Vec<_>, _) = filling.entry(shard).or_default();
            if members.len() == MAX_AT_ONCE || *bytes + weight(index) > REQUEST_BYTES {
                groups.push((shard, std::mem::take(members)));
                *bytes = 0;
            }
            members.push(index);
            *bytes += weight(index);
        }
        groups.extend(filling.into_iter().map(|(shard, (members, _))| (shard, members)));

        let mut outcomes: Answers<T> = names.iter().map(|_| None).collect();
        let requests: Vec<_> = groups
            .into_iter()
            .map(|(shard, members)| together(shard, members.clone()).map(|answers| (members, answers)))
            .collect();
        let mut answered = stream::iter(requests).buffer_unordered(IN_FLIGHT);
        while let Some((members, answers)) = answered.next().await {
            match answers {
                Ok(answers) => {
                    members.into_iter().zip(answers).for_each(|(index, answer)| outcomes[index] = answer)
                }
                Err(error) => {
                    members.into_iter().for_each(|index| outcomes[index] = Some(Err(error.clone())))
                }
            }
        }
        let left: Vec<_> = (0..names.len()).filter(|index| outcomes[*index].is_none()).collect();
        for some in left.chunks(MAX_AT_ONCE) {
            let singly: Vec<_> = some.iter().map(|index| alone(*index)).collect();
            let singly: Vec<_> = stream::iter(singly).buffered(IN_FLIGHT).collect().await;
            some.iter().zip(singly).for_each(|(index, outcome)| outcomes[*index] = Some(outcome));
        }
        Ok(outcomes.into_iter().flatten().collect())
    }

    async fn change_all(&self, shard: Fid, changes: Vec<Change>) -> Result<Answers<Attr>> {
        let outcomes = self.changes(shard, changes).await?.into_iter();
        Ok(outcomes.map(|outcome| Some(outcome?.map(Attr::from))).collect())
    }

    /// Makes regular files with the permission bits `mode`, each with a name and its data, durably. A file that fits in
    /// its inode appears whole. It fails as a whole only if the directory cannot be used.
    pub async fn create_many(
        &self,
        directory: Fid,
        mode: u16,
        files: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)],
    ) -> Result<Vec<Result<Attr>>> {
        let (names, data): (Vec<_>, Vec<_>) =
            files.iter().map(|(name, data)| (name.as_ref(), data.as_ref())).unzip();
        let names = &names;
        let data = &data;
        let weight = |index: usize| {
            if data[index].len() > MAX_SMALL as usize {
                usize::MAX
            } else {
                FILE_BYTES + 2 * names[index].len() + data[index].len()
            }
        };
        let together = |parent, members: Vec<usize>| {
            let make = move |index: usize| Change::Make {
                at: Name { parent, name: names[index].to_vec() },
                mode,
                umask: self.umask,
                node: Node::File(StripeSpec::default()),
                contents: Contents::new(Bytes::copy_from_slice(data[index])),
                atime_nanos: None,
                like: None,
            };
            async move { self.change_all(parent, members.into_iter().map(make).collect()).await }.boxed()
        };
        let alone = |index: usize| {
            async move {
                // Its batch may only have had no room for it.
                if weight(index) != usize::MAX
                    && let Ok(mut outcomes) =
                        together(self.route(directory, names[index]).0.parent, vec![index]).await
                    && let Some(Some(outcome)) = outcomes.pop()
                    && outcome != Err(Error::WrongShard)
                {
                    return outcome;
                }
                let options = OpenOptions::new().write(true).create_new(true).mode(mode);
                let file = self.open_at(directory, names[index], &options).await?.1;
                file.write_at(data[index], 0).await?;
                let attr = file.metadata().await?;
                file.close().await.map(|()| attr)
            }
            .boxed()
        };
        self.in_groups(directory, names, weight, together, alone).await
    }

    pub(crate) async fn make_each(
        &self,
        directory: Fid,
        node: &Node,
        copies: &[NewFile],
    ) -> Result<Vec<Result<Attr>>> {
        let names = &copies.iter().map(|copy| &copy.name[..]).collect::<Vec<_>>();
        let make = |at: Name, index: usize| {
            let NewFile { mode, contents, like, .. } = copies[index].clone();
            Change::Make {
                at,
                mode,
                umask: 0,
                node: node.clone(),
                contents,
                atime_nanos: None,
                like: Some(like.into()),
            }
        };
        let weight = |index: usize| {
            if let Node::File(_) = node { FILE_BYTES + copies[index].weight() } else { usize::MAX }
        };
        let together = |parent, members: Vec<usize>| {
            let changes =
                members.into_iter().map(|index| make(Name { parent, name: names[index].to_vec() }, index));
            self.change_all(parent, changes.collect()).boxed()
        };
        let alone = |index: usize| {
            let change = move || self.change(make(self.route(directory, names[index]).0, index));
            async move { self.routed(&[directory], change).await }.boxed()
        };
        self.in_groups(directory, names, weight, together, alone).await
    }

    /// As [`Namespace::unlink`] for each name.
    pub async fn unlink_many(&self, directory: Fid, names: &[impl AsRef<[u8]>]) -> Result<Vec<Result<Attr>>> {
        let names = &names.iter().map(AsRef::as_ref).collect::<Vec<_>>();
        let together = |parent, members: Vec<usize>| {
            let unlink = move |index: usize| Change::Unlink(Name { parent, name: names[index].to_vec() });
            async move { self.change_all(parent, members.into_iter().map(unlink).collect()).await }.boxed()
        };
        let weight = |index: usize| FILE_BYTES + 2 * names[index].len();
        self.in_groups(directory, names, weight, together, |index| {
            self.unlink(directory, names[index]).boxed()
        })
        .await
    }

    /// Looks up names in any shards, with a request for up to [`MAX_AT_ONCE`] of one MDT's.
    pub(crate) async fn gather(&self, names: &[Name], depth: Depth) -> Gathered {
        let mut order: Vec<_> =
            (0..names.len()).filter(|index| names[*index].name.len() <= MAX_NAME).collect();
        order.sort_by_key(|index| (names[*index].parent.mdt(), names[*index].parent));
        let ask = |members: &[usize]| {
            let members = members.to_vec();
            async move {
                let mut all = Gathered::new();
                while let Some(rest @ [first, ..]) = members.get(all.len()..) {
                    let query = query::Many {
                        names: rest.iter().map(|index| names[*index].clone()).collect(),
                        depth,
                    };
                    match self.query(names[*first].parent, query).await {
                        Ok(some) if !some.is_empty() => all.extend(some),
                        // Alone, each name gets its own error.
                        _ => all.resize(members.len(), None),
                    }
                }
                members.into_iter().zip(all)
            }
        };
        let requests: Vec<_> = order
            .chunk_by(|one, next| names[*one].parent.mdt() == names[*next].parent.mdt())
            .flat_map(|of_mdt| of_mdt.chunks(MAX_AT_ONCE))
            .map(ask)
            .collect();
        let mut gathered = vec![None; names.len()];
        let mut answers = stream::iter(requests).buffer_unordered(IN_FLIGHT);
        while let Some(some) = answers.next().await {
            some.for_each(|(index, found)| gathered[index] = found);
        }
        gathered
    }

    /// Where each name is.
    pub(crate) async fn route_all(&self, directory: Fid, names: &[&[u8]]) -> Result<Vec<Name>> {
        let shards = self.shards(directory).await?;
        let route =
            |name: &&[u8]| Name { parent: shard_of(&shards, name).unwrap_or(directory), name: name.to_vec() };
        Ok(names.iter().map(route).collect())
    }

    /// As [`Namespace::lookup`] for each name.
    pub async fn lookup_many(&self, directory: Fid, names: &[impl AsRef<[u8]>]) -> Result<Vec<Result<Attr>>> {
        let names = &names.iter().map(AsRef::as_ref).collect::<Vec<_>>();
        let gathered = self.gather(&self.route_all(directory, names).await?, Depth::Inode).await;
        let finish = |(index, found): (usize, Option<Result<(inode::Attr, _)>>)| async move {
            match found {
                Some(found) => found.map(|(attr, _)| attr.into()),
                None => Box::pin(self.lookup(directory, names[index])).await,
            }
        };
        Ok(stream::iter(gathered).enumerate().map(finish).buffered(IN_FLIGHT).collect().await)
    }
}
