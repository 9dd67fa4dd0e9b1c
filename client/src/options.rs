//! How to open a file.

use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{MAY_EXECUTE, MAY_READ, MAY_WRITE, OpenIntent};

/// How to open a file. The defaults open an existing file for reading.
#[derive(Clone, Debug)]
#[must_use]
pub struct OpenOptions {
    pub(crate) read: bool,
    pub(crate) write: bool,
    pub(crate) execute: bool,
    pub(crate) truncate: bool,
    pub(crate) create: bool,
    pub(crate) create_new: bool,
    pub(crate) mode: u16,
    pub(crate) umask: u16,
    pub(crate) atime_nanos: Option<u32>,
    pub(crate) stripe: StripeSpec,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            read: true,
            write: false,
            execute: false,
            truncate: false,
            create: false,
            create_new: false,
            mode: 0o644,
            umask: 0,
            atime_nanos: None,
            stripe: StripeSpec::default(),
        }
    }
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the caller needs permission to read.
    pub fn read(self, read: bool) -> Self {
        Self { read, ..self }
    }

    /// Allows writing.
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Empties an existing file.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Makes the file if it does not exist.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Makes the file, and fails if it exists.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }

    /// The permission bits of a new file, 0o644 unless set. The process's umask does not apply.
    pub fn mode(self, mode: u16) -> Self {
        Self { mode, ..self }
    }

    /// As [`Namespace::with_umask`](crate::Namespace::with_umask), for this file.
    pub fn umask(self, umask: u16) -> Self {
        Self { umask, ..self }
    }

    /// The layout of a new file. What it leaves open comes from the directory.
    pub fn stripe(self, stripe: StripeSpec) -> Self {
        Self { stripe, ..self }
    }

    pub(crate) fn intent(&self) -> OpenIntent {
        if self.write { OpenIntent::Write } else { OpenIntent::Read }
    }

    pub(crate) fn permission_bits(&self) -> u16 {
        let look = if self.execute { MAY_EXECUTE } else { MAY_READ * u16::from(self.read || !self.write) };
        look | (MAY_WRITE * u16::from(self.write))
    }
}
