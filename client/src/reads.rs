//! Reading many files, or parts of them, without opening them.
//!
//! One request looks up many names, and brings each file's data or a capability for it. A file that is being
//! written, or that changes meanwhile, is opened and read like any other.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::{StreamExt, stream};
use sheen_proto::inode::Attr;
use sheen_proto::mds::{Depth, Name, Storage, query};
use sheen_proto::{Error, Fid, Result};

use crate::file::{OpenFile, STEP, part_of};
use crate::{Buffer, Client, File, Namespace, OpenOptions, Progress};

/// How many files are looked up before they are read. It bounds their data that waits in memory to 64 MiB.
const GROUP: usize = 1024;
const IN_FLIGHT: usize = 64;
/// How the refusal of a buffer that is too small begins.
const SHORT_BUFFER: &str = "the buffer has";

/// What to read of a file.
#[derive(Default)]
pub struct Portion {
    /// Where it starts.
    pub offset: u64,
    /// Without one, it reaches to the end.
    pub len: Option<u64>,
    /// Without one, memory is allocated.
    pub into: Option<Buffer>,
}

/// What has been read.
pub struct Got {
    /// How many bytes.
    pub len: usize,
    /// It is empty if the portion had a buffer.
    pub data: Bytes,
}

type Sighting = Option<Result<(Attr, Option<Storage>)>>;

impl Portion {
    /// Whether `error` blames the caller's buffer, and not the path or the file.
    pub fn is_short_buffer(error: &Error) -> bool {
        matches!(error, Error::Invalid(cause) if cause.starts_with(SHORT_BUFFER))
    }

    /// How much of it a file of `size` bytes has.
    fn len_in(&self, size: u64) -> Result<usize> {
        let len = size.saturating_sub(self.offset).min(self.len.unwrap_or(u64::MAX));
        match (self.into.as_ref().map(|buffer| buffer.len() as u64), self.len.unwrap_or(len)) {
            (Some(room), needed) if room < needed => {
                Err(Error::invalid(format!("{SHORT_BUFFER} {room} bytes, and {needed} are to be read")))
            }
            _ => len.try_into().map_err(|_| Error::TooLarge),
        }
    }

    /// The buffer for `len` bytes, which is `own` unless the caller has given one.
    fn room<'a>(&'a mut self, own: &'a mut Option<Buffer>, len: usize) -> Result<&'a mut Buffer> {
        if let Some(buffer) = &mut self.into {
            return Ok(buffer);
        }
        let mut memory = Vec::new();
        memory.try_reserve_exact(len).map_err(|_| Error::TooLarge)?;
        memory.resize(len, 0);
        Ok(own.insert(Buffer::adopt(memory)))
    }
}

impl Got {
    fn new(own: Option<Buffer>, len: usize) -> Self {
        Self { len, data: own.map(|buffer| buffer.0.freeze().slice(..len)).unwrap_or_default() }
    }
}

impl Namespace {
    async fn read_sighted(&self, attr: Attr, storage: Option<Storage>, portion: &mut Portion) -> Option<Got> {
        let len = portion.len_in(attr.size).ok()?;
        let mut own = None;
        let bytes = portion.offset..portion.offset + len as u64;
        match storage? {
            Storage::Inode { contents, .. } => {
                let data = part_of(contents.data(), bytes);
                let Some(buffer) = &mut portion.into else { return Some(Got { len: data.len(), data }) };
                buffer[..data.len()].copy_from_slice(&data);
                Some(Got::new(None, data.len()))
            }
            Storage::Objects(layout, capability) if len <= STEP => {
                let session = self.client.session(attr.fid).await.ok()?;
                let buffer = portion.room(&mut own, len).ok()?;
                let unchanged =
                    OpenFile::read_unopened(session, &attr, layout, capability, &mut buffer.0, bytes).await;
                unchanged.then(|| Got::new(own, len))
            }
            Storage::Objects(..) => None,
        }
    }

    async fn read_portion<'a>(
        &self,
        sighting: Sighting,
        open: impl FnOnce() -> BoxFuture<'a, Result<File>>,
        mut portion: Portion,
        progress: Progress<'_>,
    ) -> Result<Got> {
        if let Some((attr, storage)) = sighting.transpose()?
            && let Some(got) = self.read_sighted(attr, storage, &mut portion).await
        {
            progress();
            return Ok(got);
        }
        let opened = async {
            let file = open().await?;
            let offset = portion.offset;
            let mut own = None;
            let len = portion.len_in(file.metadata().await?.size)?;
            let len = file.read_into_with(portion.room(&mut own, len)?, 0..len, offset, progress).await?;
            file.close().await.map(|()| Got::new(own, len))
        };
        Box::pin(opened).await.inspect(|_| progress())
    }

    /// All the data of each regular file. A symbolic link is not followed.
    pub async fn read_many(&self, directory: Fid, names: &[impl AsRef<[u8]>]) -> Result<Vec<Result<Bytes>>> {
        let names = names.iter().map(AsRef::as_ref).collect::<Vec<_>>();
        let mut all = Vec::new();
        for names in names.chunks(GROUP) {
            let read = |(index, sighting): (usize, Sighting)| {
                let open = move || {
                    async move { Ok(self.open_at(directory, names[index], &OpenOptions::new()).await?.1) }
                        .boxed()
                };
                self.read_portion(sighting, open, Portion::default(), &|| ())
                    .map(|got| got.map(|got| got.data))
            };
            let sightings = self.gather(&self.route_all(directory, names).await?, Depth::Contents).await;
            all.extend(
                stream::iter(sightings).enumerate().map(read).buffered(IN_FLIGHT).collect::<Vec<_>>().await,
            );
        }
        Ok(all)
    }
}

impl Client {
    /// Looks up each path, but each of its directories and files only once.
    async fn sight(&self, paths: &[PathBuf], progress: Progress<'_>) -> Vec<Sighting> {
        let namespace = &self.namespace();
        let mut directories = BTreeMap::<&[u8], BTreeMap<&[u8], Vec<usize>>>::new();
        for (index, path) in paths.iter().map(|path| path.as_os_str().as_bytes()).enumerate() {
            let (directory, name) =
                path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |at| at + 1));
            if !name.is_empty() && !self.may_name_mount(name) {
                directories.entry(directory).or_default().entry(name).or_default().push(index);
            }
        }
        let routes: Vec<_> = directories
            .iter()
            .map(|(directory, files)| {
                async move {
                    let directory = self.directory(Path::new(std::ffi::OsStr::from_bytes(directory))).await?;
                    // Once that is cached, so is whether it is striped.
                    namespace
                        .inode(directory, query::Inode { fid: directory, depth: Depth::Inode }, 0)
                        .await?;
                    let names =
                        namespace.route_all(directory, &files.keys().copied().collect::<Vec<_>>()).await?;
                    progress();
                    Result::<_>::Ok(names.into_iter().zip(files.values()).collect::<Vec<_>>())
                }
                .boxed()
            })
            .collect();
        let routes: Vec<_> = stream::iter(routes).buffered(IN_FLIGHT).collect().await;
        let (names, askers): (Vec<Name>, Vec<_>) = routes.into_iter().flatten().flatten().unzip();
        let mut sightings = vec![None; paths.len()];
        for (sighting, askers) in namespace.gather(&names, Depth::Contents).await.into_iter().zip(askers) {
            // The host may have that name, as a symbolic link into the mount.
            if self.mount_point().is_some() && matches!(sighting, Some(Err(Error::NotFound))) {
                continue;
            }
            askers.iter().for_each(|index| sightings[*index] = sighting.clone());
        }
        sightings
    }

    /// Whether a path that ends in `name` may be the mount point, which a lookup in its directory would not show.
    fn may_name_mount(&self, name: &[u8]) -> bool {
        self.mount_point()
            .and_then(|mount| mount.path().file_name())
            .is_some_and(|own| own.as_bytes() == name)
    }

    /// Reads a portion of each file, which is shorter only at the file's end. Each has an outcome of its own.
    pub async fn read_many(
        &self,
        wanted: Vec<(PathBuf, Portion)>,
        progress: Progress<'_>,
    ) -> Vec<Result<Got>> {
        let namespace = self.namespace();
        let mut wanted = wanted.into_iter();
        let mut all = Vec::new();
        while wanted.len() > 0 {
            let (paths, portions): (Vec<_>, Vec<_>) = wanted.by_ref().take(GROUP).unzip();
            let sightings = self.sight(&paths, progress).await;
            let paths = &paths;
            let read = |(index, (sighting, portion)): (usize, (Sighting, Portion))| {
                let open = move || async move { self.open(&paths[index], &OpenOptions::new()).await }.boxed();
                namespace.read_portion(sighting, open, portion, progress).map(move |got| (index, got))
            };
            let reads = stream::iter(sightings.into_iter().zip(portions).enumerate()).map(read);
            let mut some: Vec<_> = reads.buffer_unordered(IN_FLIGHT).collect().await;
            some.sort_unstable_by_key(|(index, _)| *index);
            all.extend(some.into_iter().map(|(_, got)| got));
        }
        all
    }
}
