//! Writing and removing many files by their paths, in few requests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::future::FutureExt;
use futures_util::{StreamExt, stream};
use sheen_proto::inode::FileKind;
use sheen_proto::small::MAX_SMALL;
use sheen_proto::{Error, Fid, Result};

use crate::{Client, OpenOptions, Progress};

/// How many names of one directory are handed on at once, how many such groups are under way, and how many single files.
const GROUP: usize = 1024;
const GROUPS_IN_FLIGHT: usize = 8;
const IN_FLIGHT: usize = 64;
/// A file is written in steps of this many bytes, each of which counts as progress.
const STEP: usize = 16 << 20;

/// Names in one directory, each with the place of its path in the caller's list.
type Group = (Fid, Vec<(usize, Vec<u8>)>);

impl Client {
    /// The directory and the last name of each path.
    async fn locate_all(&self, paths: &[&Path], progress: Progress<'_>) -> Vec<Result<(Fid, Vec<u8>)>> {
        let mut places = Vec::with_capacity(paths.len());
        for path in paths {
            places.push(self.parent_and_name(path).await);
            progress();
        }
        places
    }

    /// Makes or replaces files, each with its data, durably. Each has an outcome of its own. A new file gets the
    /// permission bits 0o666 less `umask`, and appears whole if it fits in its inode. Of several paths to one file, the
    /// last one's data stays.
    pub async fn write_many(
        &self,
        files: &[(PathBuf, Bytes)],
        umask: u16,
        progress: Progress<'_>,
    ) -> Vec<Result<()>> {
        let paths: Vec<_> = files.iter().map(|(path, _)| path.as_path()).collect();
        let places = self.locate_all(&paths, progress).await;
        let last: BTreeMap<_, _> = places
            .iter()
            .enumerate()
            .filter_map(|(index, place)| Some((place.as_ref().ok()?, index)))
            .collect();
        let is_last = |index: usize| places[index].as_ref().ok().is_none_or(|place| last[place] == index);
        let is_small = |index: usize| files[index].1.len() <= MAX_SMALL as usize;

        let namespace = &self.namespace().with_umask(umask);
        let create = |(directory, members): Group| {
            async move {
                let new: Vec<_> = members.iter().map(|(index, name)| (name, &files[*index].1)).collect();
                let made = namespace.create_many(directory, 0o666, &new).await;
                progress();
                outcomes_of(&members, made)
            }
            .boxed()
        };
        let creates: Vec<_> =
            groups(&places, |index| is_last(index) && is_small(index)).map(create).collect();
        let creates = stream::iter(creates).buffer_unordered(GROUPS_IN_FLIGHT).flat_map(stream::iter);
        let mut outcomes: BTreeMap<_, _> = creates.collect().await;

        outcomes.retain(|_, outcome| *outcome != Err(Error::Exists));
        let left =
            Vec::from_iter((0..files.len()).filter(|index| is_last(*index) && !outcomes.contains_key(index)));
        // A link may lead to a file that another path names too. From there on, they are written in order.
        let is_link = |index: usize| {
            let place = places[index].clone();
            async move {
                let (directory, name) = place.ok()?;
                let attr = namespace.lookup(directory, &name).await.inspect(|_| progress()).ok()?;
                (attr.kind == FileKind::Symlink || (attr.kind == FileKind::File && attr.nlink > 1))
                    .then_some(index)
            }
            .boxed()
        };
        let links: Vec<_> =
            stream::iter(left.clone()).map(is_link).buffered(IN_FLIGHT).boxed().collect().await;
        let first_link = links.into_iter().flatten().next().unwrap_or(files.len());
        let write = |index: usize| {
            let (path, data) = &files[index];
            self.write_whole(path, data, umask, progress).map(move |outcome| (index, outcome)).boxed()
        };
        let apart = Vec::from_iter(left.into_iter().filter(|index| *index < first_link));
        outcomes.extend(
            stream::iter(apart).map(write).buffer_unordered(IN_FLIGHT).boxed().collect::<Vec<_>>().await,
        );
        for index in first_link..files.len() {
            if is_last(index) {
                outcomes.extend([write(index).await]);
            }
        }
        let outcome = |(index, place): (usize, &Result<_>)| {
            outcomes[&place.as_ref().map_or(index, |place| last[place])].clone()
        };
        places.iter().enumerate().map(outcome).collect()
    }

    async fn write_whole(&self, path: &Path, data: &[u8], umask: u16, progress: Progress<'_>) -> Result<()> {
        let options = OpenOptions::new().write(true).create(true).truncate(true).mode(0o666).umask(umask);
        let file = self.open(path, &options).await?;
        for (offset, step) in (0..).step_by(STEP).zip(data.chunks(STEP)) {
            file.write_at(step, offset).await?;
            progress();
        }
        file.close().await.inspect(|()| progress())
    }

    /// As [`Client::remove_file`] for each path.
    pub async fn remove_many(&self, paths: &[PathBuf], progress: Progress<'_>) -> Vec<Result<()>> {
        let places = self.locate_all(&Vec::from_iter(paths.iter().map(PathBuf::as_path)), progress).await;
        let namespace = &self.namespace();
        let remove = |(directory, members): Group| {
            async move {
                let names: Vec<_> = members.iter().map(|(_, name)| name).collect();
                let removed = namespace.unlink_many(directory, &names).await;
                progress();
                outcomes_of(&members, removed)
            }
            .boxed()
        };
        let removals: Vec<_> = groups(&places, |_| true).map(remove).collect();
        let removed: Vec<_> = stream::iter(removals).buffer_unordered(GROUPS_IN_FLIGHT).collect().await;
        let mut outcomes: Vec<_> = places.into_iter().map(|place| place.map(drop)).collect();
        removed.into_iter().flatten().for_each(|(index, outcome)| outcomes[index] = outcome);
        outcomes
    }
}

fn groups(places: &[Result<(Fid, Vec<u8>)>], wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Group> {
    let mut directories = BTreeMap::<_, Vec<_>>::new();
    for (index, place) in places.iter().enumerate() {
        if let Some((directory, name)) = place.as_ref().ok().filter(|_| wanted(index)) {
            directories.entry(*directory).or_default().push((index, name.clone()));
        }
    }
    let split = |(directory, members): (Fid, Vec<_>)| {
        Vec::from_iter(members.chunks(GROUP).map(|some| (directory, some.to_vec())))
    };
    directories.into_iter().flat_map(split)
}

/// What fails a whole group fails each of its members.
fn outcomes_of<T>(members: &[(usize, Vec<u8>)], answers: Result<Vec<Result<T>>>) -> Vec<(usize, Result<()>)> {
    let indexes = members.iter().map(|(index, _)| *index);
    match answers {
        Ok(answers) => indexes.zip(answers.into_iter().map(|answer| answer.map(drop))).collect(),
        Err(error) => indexes.map(|index| (index, Err(error.clone()))).collect(),
    }
}
