//! A regular file's data: its holes stay holes, a large one is copied in several parts at once, and a copy that is
//! interrupted goes on from its last checkpoint.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{Advice, OFlags, SeekFrom, XattrFlags};
use rustix::io::Errno;

use super::progress::Progress;
use crate::commands::tree::handle::{Status, path_of};

/// On a partial copy: which version of the original it is of, and up to where it is durable.
const CHECKPOINT: &str = "user.sheen.copied";
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
const BUFFER_BYTES: u64 = 1 << 20;
/// Each lane takes this much of the file at a time, so that it reads ahead and writes behind as a stream does.
const SEGMENT_BYTES: u64 = 256 << 20;
const MAX_LANES: usize = 4;
/// A local copy goes to its disk in steps of this size, while the next is being read.
const WRITE_BACK_BYTES: u64 = 16 << 20;

/// Neither follows a symbolic link nor waits for a pipe, should the name have been replaced.
pub(super) fn open(path: &Path, options: &mut std::fs::OpenOptions) -> io::Result<File> {
    options.custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed()).open(path)
}

/// After each step, has the kernel start to write the dirty pages of `written`, and drop the clean ones.
fn write_back(file: &File, written: Range<u64>) {
    if written.end % WRITE_BACK_BYTES < BUFFER_BYTES && written.end >= WRITE_BACK_BYTES {
        let len = NonZero::new(written.end - written.start);
        let _ = rustix::fs::fadvise(file, written.start, len, Advice::DontNeed);
    }
}

pub(super) struct Transfer<'a> {
    pub(super) source: &'a Path,
    pub(super) status: &'a Status,
    pub(super) progress: &'a Progress,
}

/// How far the lanes have come.
struct Lanes {
    next_segment: AtomicU64,
    /// All before the least of these has been written.
    positions: Vec<AtomicU64>,
    last_checkpoint: Mutex<Instant>,
}

impl Transfer<'_> {
    fn version(&self) -> String {
        let Status { size, mtime, ctime, .. } = self.status;
        format!("{size} {}.{} {}.{} ", mtime.secs, mtime.nanos, ctime.secs, ctime.nanos)
    }

    /// Where an earlier run's `partial` copy is good up to. It is cut there.
    pub(super) fn resume(&self, partial: &File) -> io::Result<u64> {
        let mut value = [0; 128];
        let len = rustix::fs::fgetxattr(partial, CHECKPOINT, &mut value[..]).unwrap_or(0);
        let done = String::from_utf8_lossy(&value[..len])
            .strip_prefix(&self.version())
            .and_then(|done| done.parse().ok());
        if done.is_none() && len > 0 {
            rustix::fs::fremovexattr(partial, CHECKPOINT)?;
        }
        let done = done.unwrap_or(0).min(self.status.size);
        partial.set_len(done).map(|()| done)
    }

    pub(super) fn has_checkpoint(&self, partial: &File) -> bool {
        rustix::fs::fgetxattr(partial, CHECKPOINT, &mut [0u8; 0][..]).is_ok()
    }

    /// Copies all from `start` on.
    pub(super) fn run(&self, partial: &File, start: u64) -> io::Result<()> {
        let size = self.status.size;
        let segments = usize::try_from((size - start) / SEGMENT_BYTES).unwrap_or(MAX_LANES);
        let count = segments.min(sheen_hw::cores::available()).clamp(1, MAX_LANES);
        let positions = (0..count).map(|_| AtomicU64::new(start)).collect();
        let lanes = Lanes { next_segment: start.into(), positions, last_checkpoint: Instant::now().into() };
        // Writes that extend a file would take turns.
        if count > 1 || self.is_sparse() {
            partial.set_len(size)?;
        }
        std::thread::scope(|scope| {
            let lanes = &lanes;
            let others: Vec<_> = lanes.positions[1..]
                .iter()
                .map(|position| {
                    scope.spawn(move || {
                        self.run_lane(&File::options().write(true).open(path_of(partial))?, lanes, position)
                    })
                })
                .collect();
            let own = self.run_lane(partial, lanes, &lanes.positions[0]);
            others.into_iter().map(|lane| lane.join().expect("nothing panics")).fold(own, Result::and)
        })
    }

    fn is_sparse(&self) -> bool {
        self.status.allocated < self.status.size
    }

    fn run_lane(&self, partial: &File, lanes: &Lanes, position: &AtomicU64) -> io::Result<()> {
        let source = open(self.source, File::options().read(true))?;
        let size = self.status.size;
        // A buffer that starts within a page has one page more than a FUSE request takes, and so needs two.
        let len = size.min(BUFFER_BYTES).try_into().expect("at most 1 MiB");
        let page = rustix::param::page_size();
        let mut memory = vec![0u8; len + page];
        let skipped = memory.as_ptr().addr().wrapping_neg() % page;
        let buffer = &mut memory[skipped..][..len];
        while let start = lanes.next_segment.fetch_add(SEGMENT_BYTES, Ordering::Relaxed)
            && start < size
        {
            let mut rest = start..size.min(start + SEGMENT_BYTES);
            while let Some(data) = self.next_data(&source, &rest, lanes)? {
                rest.start = data.end;
                for offset in data.clone().step_by(buffer.len()) {
                    let part =
                        &mut buffer[..BUFFER_BYTES.min(data.end - offset).try_into().expect("at most 1 MiB")];
                    source.read_exact_at(part, offset)?;
                    partial.write_all_at(part, offset)?;
                    self.progress.note_bytes(part.len());
                    write_back(partial, start..offset + part.len() as u64);
                    position.store(offset + part.len() as u64, Ordering::Release);
                    self.checkpoint(partial, lanes)?;
                }
            }
        }
        position.store(size, Ordering::Release);
        Ok(())
    }

    /// The first run of data in `bytes`. The lanes skip the segments of a hole that reaches beyond.
    fn next_data(&self, source: &File, bytes: &Range<u64>, lanes: &Lanes) -> io::Result<Option<Range<u64>>> {
        if bytes.is_empty() || !self.is_sparse() {
            return Ok(Some(bytes.clone()).filter(|bytes| !bytes.is_empty()));
        }
        let start = match rustix::fs::seek(source, SeekFrom::Data(bytes.start)) {
            Err(Errno::NXIO) => self.status.size,
            start => start?,
        };
        if start >= bytes.end {
            lanes.next_segment.fetch_max(start, Ordering::Relaxed);
            return Ok(None);
        }
        Ok(Some(start..rustix::fs::seek(source, SeekFrom::Hole(start))?.clamp(start + 1, bytes.end)))
    }

    fn checkpoint(&self, partial: &File, lanes: &Lanes) -> io::Result<()> {
        let Ok(mut last) = lanes.last_checkpoint.try_lock() else { return Ok(()) };
        if last.elapsed() >= CHECKPOINT_INTERVAL {
            let done =
                lanes.positions.iter().map(|position| position.load(Ordering::Acquire)).min().unwrap_or(0);
            partial.sync_data()?;
            // Where the file system has no attributes, the file is begun again.
            let value = format!("{}{done}", self.version());
            let _ = rustix::fs::fsetxattr(partial, CHECKPOINT, value.as_bytes(), XattrFlags::empty());
            *last = Instant::now();
        }
        Ok(())
    }
}
