//! A block device or a preallocated file, opened with `O_DIRECT` and held exclusively.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;

use super::Device;
use super::flushes::Flushes;
use crate::BLOCK;

/// The kernel releases a killed owner's lock only when its last write has completed. Waiting for
/// that keeps those writes from landing on top of ours.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Why a device could not be opened. The caller adds the path.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum OpenError {
    #[error("it is in use: mounted, or held by another server")]
    InUse,
    #[error("its file system does not support O_DIRECT; use ext4, XFS, tmpfs or a block device")]
    NoDirectIo,
    #[error("it is neither a regular file nor a block device")]
    WrongKind,
    #[error("its sectors are {0} bytes, and at most 4096 are supported")]
    SectorSize(u32),
    #[error("there is too little space for its {0} bytes")]
    NoSpace(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Exclusive,
    Look,
}

/// A real device.
#[derive(Debug)]
pub struct FileDevice {
    pub(super) file: File,
    size: u64,
    sector_size: u32,
    pub(super) flushes: Flushes,
}

impl FileDevice {
    /// Opens what is already at `path`.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        Self::open_as(path, Access::Exclusive)
    }

    /// Opens it only to read, even if it is in use.
    pub fn inspect(path: &Path) -> Result<Self, OpenError> {
        Self::open_as(path, Access::Look)
    }

    fn open_as(path: &Path, access: Access) -> Result<Self, OpenError> {
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(OpenError::WrongKind);
        }
        // On a block device `O_EXCL` refuses one that is mounted or otherwise claimed.
        let flags = if kind.is_file() { OFlags::DIRECT } else { OFlags::DIRECT | OFlags::EXCL };
        let deadline = Instant::now() + LOCK_PATIENCE;
        let mut file = loop {
            if access == Access::Look {
                break File::open(path)?;
            }
            match open_locked(path, flags) {
                Err(OpenError::InUse) if Instant::now() < deadline => std::thread::sleep(LOCK_PATIENCE / 200),
                opened => break opened?,
            }
        };
        let sector_size = if kind.is_file() {
            let stat = rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
            // The field is zero before Linux 6.1, and on tmpfs.
            stat.map_err(io::Error::from)?.stx_dio_offset_align.max(512)
        } else {
            rustix::fs::ioctl_blksszget(&file).map_err(io::Error::from)?
        };
        if sector_size as usize > BLOCK {
            return Err(OpenError::SectorSize(sector_size));
        }
        let size = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, size: size - size % BLOCK as u64, sector_size, flushes: Flushes::default() })
    }

    /// Makes a new file of `size` bytes at `path`, with its space allocated, and opens it.
    pub fn create(path: &Path, size: u64) -> Result<Self, OpenError> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        let finish = || {
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size).map_err(|errno| match errno {
                Errno::NOSPC | Errno::DQUOT | Errno::FBIG => OpenError::NoSpace(size),
                other => OpenError::Io(other.into()),
            })?;
            file.sync_all()?;
            File::open(std::path::absolute(path)?.with_file_name("."))?.sync_all()?;
            Self::open(path)
        };
        finish().inspect_err(|_| drop(std::fs::remove_file(path)))
    }
}

fn open_locked(path: &Path, flags: OFlags) -> Result<File, OpenError> {
    let opened =
        OpenOptions::new().read(true).write(true).custom_flags(flags.bits().cast_signed()).open(path);
    let file = opened.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::BUSY) => OpenError::InUse,
        Some(Errno::INVAL) => OpenError::NoDirectIo,
        _ => OpenError::Io(error),
    })?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(OpenError::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

impl Device for FileDevice {
    fn size(&self) -> u64 {
        self.size
    }

    fn sector_size(&self) -> u32 {
        self.sector_size
    }

    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(into, offset)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(data, offset)
    }

    fn flush(&self) -> io::Result<()> {
        self.flushes.judge(|| self.file.sync_data())
    }
}
