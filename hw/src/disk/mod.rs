//! Storage, in two views of the same bytes: a [`Device`] blocks and may be used from any thread,
//! and a [`Disk`] is driven by one core's reactor.
//!
//! Every transfer is whole, aligned [`BLOCK`](crate::BLOCK)s. A write is durable only after a
//! flush that began once the write had completed.

mod fake;
mod file;
mod flushes;
mod ring;
mod threaded;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

pub use fake::FakeDisk;
pub use file::{FileDevice, OpenError};
pub use ring::Ring;
pub use threaded::ThreadedDisk;

use crate::IoBuf;

/// Pairs a range of a buffer with a place on the disk.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The bytes of the buffer.
    pub buffer: Range<usize>,
    /// Where on the disk they start.
    pub disk_offset: u64,
}

/// Blocking access. Slices must be aligned as an [`IoBuf`] is.
pub trait Device: Debug + Send + Sync {
    /// The usable size in bytes.
    fn size(&self) -> u64;
    /// The unit that a power cut cannot tear.
    fn sector_size(&self) -> u32;
    /// Fills `into` from `offset`.
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes all of `data` at `offset`.
    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()>;
    /// Makes completed writes durable. After one failure, every later flush fails.
    fn flush(&self) -> io::Result<()>;
}

/// Asynchronous access. A buffer belongs to its operation until the device is done with it, even
/// if the future is dropped.
pub trait Disk {
    /// Reads every segment into `buffer`, all at once.
    fn read(&self, buffer: IoBuf, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<IoBuf>>;
    /// Writes every segment of `data`, all at once. `data` must be a frozen [`IoBuf`].
    fn write(&self, data: Bytes, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<()>>;
    /// As [`Device::flush`].
    fn flush(&self) -> LocalBoxFuture<'_, io::Result<()>>;
    /// Writes all of `data` at `disk_offset`, and then flushes.
    fn write_and_flush(&self, disk_offset: u64, data: IoBuf) -> LocalBoxFuture<'_, io::Result<()>> {
        let segment = Segment { buffer: 0..data.len(), disk_offset };
        Box::pin(async move {
            self.write(data.freeze(), vec![segment]).await?;
            self.flush().await
        })
    }
    /// The blocking view.
    fn device(&self) -> Arc<dyn Device>;
    /// How I/O reaches the device, in words for `sheen status`.
    fn engine(&self) -> &'static str;
}

impl dyn Disk {
    /// Reads `len` bytes at `disk_offset` into a heap buffer.
    pub async fn read_at(&self, disk_offset: u64, len: usize) -> io::Result<IoBuf> {
        self.read(IoBuf::zeroed(len), vec![Segment { buffer: 0..len, disk_offset }]).await
    }

    /// Writes all of `data` at `disk_offset`.
    pub async fn write_at(&self, disk_offset: u64, data: IoBuf) -> io::Result<()> {
        let segment = Segment { buffer: 0..data.len(), disk_offset };
        self.write(data.freeze(), vec![segment]).await
    }
}

#[cfg(test)]
mod tests;
