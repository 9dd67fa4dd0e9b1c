//! Presents the index region to `redb` as a file, over aligned direct I/O, with a checksum on
//! every page. `redb` checks its own checksums only when it repairs, and would otherwise return
//! wrong rows, or panic, on a damaged page.
//!
//! `redb` overwrites only its first page while it is live; any other page that it writes is free in
//! the last commit. So a torn page or checksum harms nothing that recovery reads. The first page
//! and the length form the *root*, kept twice and written one copy at a time after all else is flushed.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use redb::{BackendError, StorageBackend};
use rustix_futex_sync::{Mutex, MutexGuard};
use sheen_hw::disk::Device;
use sheen_hw::{BLOCK, IoBuf};

use crate::Superblock;
use crate::ahead::{Advice, Ahead, WINDOW};
use crate::frame;
use crate::superblock::INDEX_ROOTS;

const PAGE: u64 = BLOCK as u64;
const ROOT_MAGIC: frame::Magic = *b"SHEENIDX";
const SUMS_PER_BLOCK: u64 = PAGE / 4;
/// Written pages wait until there are this many, so that neighbours go out together. `redb` hands them over in no order.
const MAX_PENDING_PAGES: usize = 8192;
const MAX_WRITE_PAGES: usize = 256;
/// Blocks of checksums kept in memory. Each covers 4 MiB of the index.
const MAX_SUM_BLOCKS: usize = 512;

pub(crate) struct Backend {
    device: Arc<dyn Device>,
    superblock: Superblock,
    /// Held by whoever adds or takes pending pages.
    writer: Mutex<()>,
    state: Mutex<State>,
}

#[derive(Clone)]
struct Root {
    len: u64,
    first_page: Vec<u8>,
}

struct State {
    root: Root,
    root_changed: bool,
    pending: BTreeMap<u64, Bytes>,
    sums: BTreeMap<u64, Sums>,
    ahead: Ahead,
}

struct Sums {
    block: IoBuf,
    changed: bool,
}

fn damaged(what: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{what} of the index fails its checksum"))
}

/// Splits `len` bytes at `offset` by page: the page, the range within it, and the range of the caller's buffer.
fn by_page(
    offset: u64,
    len: usize,
) -> impl Iterator<Item = (u64, std::ops::Range<usize>, std::ops::Range<usize>)> {
    let skip = usize::try_from(offset % PAGE).expect("less than a page");
    (offset / PAGE..).zip((0..skip + len).step_by(BLOCK)).map(move |(page, base)| {
        let start = base.max(skip);
        let end = (base + BLOCK).min(skip + len);
        (page, start - base..end - base, start - skip..end - skip)
    })
}

impl Backend {
    pub(crate) fn empty(device: Arc<dyn Device>, superblock: &Superblock) -> Self {
        let state = State {
            root: Root { len: 0, first_page: vec![0; BLOCK] },
            root_changed: false,
            pending: Default::default(),
            sums: Default::default(),
            ahead: Default::default(),
        };
        Self { device, superblock: superblock.clone(), writer: Mutex::new(()), state: Mutex::new(state) }
    }

    pub(crate) fn open(device: Arc<dyn Device>, superblock: &Superblock) -> io::Result<Self> {
        let mut backend = Self::empty(device, superblock);
        // What a killed process wrote may be readable but not yet durable. Nothing may build on that.
        backend.device.flush()?;
        let mut bytes = IoBuf::zeroed(frame::size(8 + BLOCK));
        // The first copy is written first, so when it is intact it is the newer.
        for (offset, other) in INDEX_ROOTS.into_iter().zip(INDEX_ROOTS.into_iter().rev()) {
            if backend.device.read_at(&mut bytes, offset).is_err() {
                continue;
            }
            let root = frame::unseal(ROOT_MAGIC, superblock.place(offset), &bytes).map(|(_, root)| root);
            let Some((len, first_page)) = root.and_then(|root| root.split_first_chunk()) else { continue };
            let root = Root { len: u64::from_le_bytes(*len), first_page: first_page.to_vec() };
            if first_page.len() == BLOCK && root.len <= backend.capacity() {
                // The other copy may be torn or older, and must be neither when this one is next written.
                backend.write_root(&root, other)?;
                backend.state.get_mut().root = root;
                return Ok(backend);
            }
        }
        Err(damaged("the root"))
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.superblock.geometry.index.end - self.superblock.geometry.index.start
    }

    fn write_root(&self, root: &Root, offset: u64) -> io::Result<()> {
        let root = [&root.len.to_le_bytes()[..], &root.first_page].concat();
        self.device.write_at(&frame::seal(ROOT_MAGIC, self.superblock.place(offset), &root), offset)?;
        self.device.flush()
    }

    fn offset_of(&self, page: u64) -> u64 {
        self.superblock.geometry.index.start + page * PAGE
    }

    /// The checksum of empty `contents` marks a page that was never written, and so reads as zeros.
    fn sum(&self, page: u64, contents: &[u8]) -> [u8; 4] {
        self.superblock.place(self.offset_of(page)).crc(&[contents]).to_le_bytes()
    }

    /// The stored checksum of `page`, after replacing it with `new`.
    fn stored_sum(&self, state: &mut State, page: u64, new: Option<[u8; 4]>) -> io::Result<[u8; 4]> {
        let offset = self.superblock.geometry.checksums.start + page / SUMS_PER_BLOCK * PAGE;
        if !state.sums.contains_key(&offset) {
            if state.sums.len() >= MAX_SUM_BLOCKS {
                self.write_sums(state)?;
                state.sums.clear();
            }
            let mut block = IoBuf::zeroed(BLOCK);
            self.device.read_at(&mut block, offset)?;
            state.sums.insert(offset, Sums { block, changed: false });
        }
        let sums = state.sums.get_mut(&offset).expect("just loaded");
        let slot = &mut sums.block.as_chunks_mut().0[usize::try_from(page % SUMS_PER_BLOCK).expect("small")];
        sums.changed |= new.is_some();
        *slot = new.unwrap_or(*slot);
        Ok(*slot)
    }

    fn write_sums(&self, state: &mut State) -> io::Result<()> {
        for (offset, sums) in state.sums.iter_mut().filter(|(_, sums)| sums.changed) {
            self.device.write_at(&sums.block, *offset)?;
            sums.changed = false;
        }
        Ok(())
    }

    /// The pages stay pending until all are written, so readers need not wait for the device.
    fn write_pending(&self, _writer: &MutexGuard<'_, ()>) -> io::Result<()> {
        let pages: Vec<_> = self.state.lock().pending.clone().into_iter().collect();
        for run in pages.chunk_by(|a, b| a.0 + 1 == b.0).flat_map(|run| run.chunks(MAX_WRITE_PAGES)) {
            let mut bytes = IoBuf::zeroed(run.len() * BLOCK);
            bytes.chunks_mut(BLOCK).zip(run).for_each(|(slot, (_, page))| slot.copy_from_slice(page));
            self.device.write_at(&bytes, self.offset_of(run[0].0))?;
        }
        let mut state = self.state.lock();
        std::mem::take(&mut state.pending).into_keys().for_each(|page| state.ahead.forget(page));
        Ok(())
    }

    fn read_window(&self, page: u64) -> Option<Arc<IoBuf>> {
        let first = page - page % WINDOW;
        let mut pages = IoBuf::zeroed((self.capacity() - first * PAGE).min(WINDOW * PAGE).try_into().ok()?);
        self.device.read_at(&mut pages, self.offset_of(first)).ok()?;
        Some(Arc::new(pages)).inspect(|pages| self.state.lock().ahead.keep(page, pages))
    }

    /// Takes the lock only around the lookups, so that readers wait for the device side by side.
    fn read_page(&self, page: u64) -> io::Result<IoBuf> {
        let mut state = self.state.lock();
        let first = (page == 0).then_some(&state.root.first_page[..]);
        if let Some(held) = first.or(state.pending.get(&page).map(|held| &held[..])) {
            return Ok(IoBuf::padded(held));
        }
        let stored = self.stored_sum(&mut state, page, None)?;
        let advice = state.ahead.advise(page);
        drop(state);
        let window = match advice {
            Advice::Take(pages) => Some(pages),
            Advice::ReadWindow => self.read_window(page),
            Advice::ReadPage => None,
        };
        let within = usize::try_from(page % WINDOW).expect("small");
        // Whatever is wrong with a window, the page gets a read of its own.
        let ahead = window.as_ref().and_then(|pages| pages.chunks(BLOCK).nth(within));
        if let Some(contents) = ahead.filter(|contents| stored == self.sum(page, contents)) {
            return Ok(IoBuf::padded(contents));
        }
        let mut contents = IoBuf::zeroed(BLOCK);
        self.device.read_at(&mut contents, self.offset_of(page))?;
        if stored == self.sum(page, &contents) {
            Ok(contents)
        } else if stored == self.sum(page, &[]) {
            Ok(IoBuf::zeroed(BLOCK))
        } else {
            Err(damaged(format_args!("page {page}")))
        }
    }

    fn check_range(&self, offset: u64, len: usize) -> io::Result<()> {
        if offset.saturating_add(len as u64) > self.state.lock().root.len {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "past the end of the index"));
        }
        Ok(())
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.state.lock().root.len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.check_range(offset, out.len())?;
        for (page, within, part) in by_page(offset, out.len()) {
            out[part].copy_from_slice(&self.read_page(page)?[within]);
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        if len > self.capacity() {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "the index region is full").into());
        }
        let _writer = self.writer.lock();
        let mut state = self.state.lock();
        for page in state.root.len.div_ceil(PAGE)..len.div_ceil(PAGE) {
            self.stored_sum(&mut state, page, Some(self.sum(page, &[])))?;
        }
        state.pending.retain(|page, _| page * PAGE < len);
        state.root.len = len;
        state.root_changed = true;
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let writer = self.writer.lock();
        self.write_pending(&writer)?;
        let mut state = self.state.lock();
        self.write_sums(&mut state)?;
        let root = state.root.clone();
        let changed = std::mem::take(&mut state.root_changed);
        // `redb` has one writer, so only readers can come in between, and they must not wait for flushes.
        drop(state);
        self.device.flush()?;
        Ok(INDEX_ROOTS
            .into_iter()
            .filter(|_| changed)
            .try_for_each(|offset| self.write_root(&root, offset))?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.check_range(offset, data.len())?;
        let writer = self.writer.lock();
        for (page, within, part) in by_page(offset, data.len()) {
            let mut contents =
                if within.len() == BLOCK { vec![0; BLOCK] } else { self.read_page(page)?.to_vec() };
            contents[within].copy_from_slice(&data[part]);
            let mut state = self.state.lock();
            if page == 0 {
                state.root.first_page = contents;
                state.root_changed = true;
                continue;
            }
            self.stored_sum(&mut state, page, Some(self.sum(page, &contents)))?;
            state.pending.insert(page, contents.into());
            if state.pending.len() >= MAX_PENDING_PAGES {
                drop(state);
                self.write_pending(&writer)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the index of {}", self.superblock.label.device)
    }
}
