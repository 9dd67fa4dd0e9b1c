//! A ring of numbered batches, of which at most one is ever unflushed.
//!
//! So after a crash only the last batch can be torn. A gap before an intact batch is damage, and so
//! is a missing batch that the *mark* says was flushed. Neither is ever taken for the journal's end.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use sheen_hw::disk::Disk;
use sheen_hw::{BLOCK, Env, Task};
use sheen_proto::{Error, Result};
use tokio::sync::watch;

use crate::superblock::JOURNAL_MARK;
use crate::{Stored, Superblock, device_error, frame, stored};

const BATCH_MAGIC: frame::Magic = *b"SHEENJNL";
const MARK_MAGIC: frame::Magic = *b"SHEENMRK";
/// The mark follows a commit by this long, so that a stream of commits shares one write of it.
const MARK_DELAY: Duration = Duration::from_millis(2);

/// A batch found at recovery.
pub struct Batch {
    /// Its number.
    pub number: u64,
    /// What the owner wrote.
    pub records: Vec<u8>,
    /// If not, data that it points to may not have been written.
    pub known_flushed: bool,
}

impl Batch {
    /// The records, if the owner wrote them one after another with [`stored::encode`].
    pub fn decode<R: Stored>(&self) -> Result<Vec<R>> {
        let mut records = Vec::new();
        let mut rest = &self.records[..];
        while !rest.is_empty() {
            let next = stored::take(rest);
            let record;
            (record, rest) = next.map_err(|error| Error::Io(format!("in batch {}: {error}", self.number)))?;
            records.push(record);
        }
        Ok(records)
    }
}

/// Proof that a batch, and every write that completed before it was taken, is durable.
pub struct Flushed(u64);

impl Flushed {
    /// The batch's number.
    pub fn batch(&self) -> u64 {
        self.0
    }
}

/// A point between two batches.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) next_batch: u64,
    /// Bytes since recovery, not wrapped.
    bytes: u64,
}

impl Position {
    fn is_at_or_before(self, other: Self) -> bool {
        self.next_batch <= other.next_batch && self.bytes <= other.bytes
    }
}

pub(crate) struct Journal {
    disk: Rc<dyn Disk>,
    superblock: Superblock,
    head: Position,
    /// What the last checkpoint covers.
    tail: Position,
    flushed: watch::Sender<u64>,
    _marker: Task,
}

impl Journal {
    /// Finds the batches from `first` on. Nothing may be appended until a checkpoint covers them.
    pub(crate) async fn recover(
        env: &Env,
        disk: Rc<dyn Disk>,
        superblock: &Superblock,
        first: u64,
    ) -> Result<(Self, Vec<Batch>)> {
        let ring = superblock.geometry.journal.clone();
        let len = usize::try_from(ring.end - ring.start).expect("at most 32 MiB");
        let bytes = disk.read_at(ring.start, len).await.map_err(device_error)?;
        let found: BTreeMap<_, _> = (0..len)
            .step_by(BLOCK)
            .filter_map(|at| numbered(BATCH_MAGIC, superblock, ring.start + at as u64, &bytes[at..]))
            .filter(|(number, _)| *number >= first)
            .collect();
        let mark = disk.read_at(JOURNAL_MARK, BLOCK).await.ok();
        let marked =
            mark.and_then(|mark| Some(numbered(MARK_MAGIC, superblock, JOURNAL_MARK, &mark)?.0)).unwrap_or(0);

        let next_batch = (first..).find(|number| !found.contains_key(number)).expect("the ring is finite");
        if marked >= next_batch || found.range(next_batch..).next().is_some() {
            return Err(Error::Corrupt(format!(
                "batch {next_batch} of the journal was committed but is damaged"
            )));
        }
        let batches = found.into_iter().map(|(number, records)| Batch {
            number,
            records: records.to_vec(),
            known_flushed: number <= marked || number + 1 < next_batch,
        });

        let (flushed, to_mark) = watch::channel(0);
        let _marker = env.local_task(keep_mark(disk.clone(), superblock.clone(), to_mark));
        let head = Position { next_batch, bytes: 0 };
        let tail = Position { next_batch: first, bytes: 0 };
        Ok((Self { disk, superblock: superblock.clone(), head, tail, flushed, _marker }, batches.collect()))
    }

    pub(crate) fn head(&self) -> Position {
        self.head
    }

    /// Whether it has batches that no checkpoint covers.
    pub(crate) fn has_uncovered(&self) -> bool {
        self.head.next_batch > self.tail.next_batch
    }

    /// Frees the space before `covered`, an earlier head that a durable checkpoint has reached.
    pub(crate) fn release_to(&mut self, covered: Position) {
        assert!(self.tail.is_at_or_before(covered), "a checkpoint went back");
        assert!(covered.is_at_or_before(self.head), "a checkpoint covers batches that were never written");
        self.tail = covered;
    }

    fn capacity(&self) -> u64 {
        self.superblock.geometry.journal.end - self.superblock.geometry.journal.start
    }

    /// Where a batch with `len` bytes of records would lie. A batch does not wrap.
    fn extent(&self, len: usize) -> std::ops::Range<u64> {
        let size = frame::size(8 + len) as u64;
        let head = self.head.bytes;
        let start = if head % self.capacity() + size > self.capacity() {
            head.next_multiple_of(self.capacity())
        } else {
            head
        };
        start..start + size
    }

    pub(crate) fn has_room(&self, len: usize) -> bool {
        self.extent(len).end - self.tail.bytes <= self.capacity()
    }

    pub(crate) fn is_half_full(&self) -> bool {
        self.head.bytes - self.tail.bytes >= self.capacity() / 2
    }

    pub(crate) async fn append(&mut self, records: &[u8]) -> Result<Flushed> {
        assert!(self.has_room(records.len()), "the batch would overwrite one that no checkpoint covers");
        let extent = self.extent(records.len());
        let number = self.head.next_batch;
        let offset = self.superblock.geometry.journal.start + extent.start % self.capacity();
        let batch = frame::seal(
            BATCH_MAGIC,
            self.superblock.place(offset),
            &[&number.to_le_bytes(), records].concat(),
        );
        self.disk.write_and_flush(offset, batch).await.map_err(device_error)?;
        self.head = Position { next_batch: number + 1, bytes: extent.end };
        self.flushed.send_replace(number);
        Ok(Flushed(number))
    }
}

fn numbered<'a>(
    magic: frame::Magic,
    superblock: &Superblock,
    offset: u64,
    bytes: &'a [u8],
) -> Option<(u64, &'a [u8])> {
    let (number, rest) = frame::unseal(magic, superblock.place(offset), bytes)?.1.split_first_chunk()?;
    Some((u64::from_le_bytes(*number), rest))
}

/// The mark needs no flush: whichever one survives is true, and a torn one is ignored.
async fn keep_mark(disk: Rc<dyn Disk>, superblock: Superblock, mut flushed: watch::Receiver<u64>) {
    while flushed.changed().await.is_ok() {
        tokio::time::sleep(MARK_DELAY).await;
        let mark = frame::seal(
            MARK_MAGIC,
            superblock.place(JOURNAL_MARK),
            &flushed.borrow_and_update().to_le_bytes(),
        );
        let _ = disk.write_at(JOURNAL_MARK, mark).await;
    }
}
