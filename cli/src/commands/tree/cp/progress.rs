//! What a copy has done so far.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::config::size::Size;
use crate::output::{self, say};

/// How often a terminal's line is replaced, and how often a log gets one.
const TERMINAL_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    began: Instant,
    files: AtomicU64,
    directories: AtomicU64,
    bytes: AtomicU64,
    skipped: AtomicU64,
    has_left_out_osts: AtomicBool,
}

impl Progress {
    pub(super) fn new() -> Self {
        let [files, directories, bytes, skipped] = [0; 4].map(AtomicU64::new);
        Self { began: Instant::now(), files, directories, bytes, skipped, has_left_out_osts: false.into() }
    }

    pub(super) fn note_file(&self) {
        self.files.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn note_directory(&self) {
        self.directories.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn note_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(super) fn note_skipped(&self) {
        self.skipped.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn note_osts_left_out(&self) {
        if !self.has_left_out_osts.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "some layouts name a pool, an OST or an MDT that the destination lacks, and are copied without that"
            );
        }
    }

    /// Shows it while `work` runs, and sums it up.
    pub(super) fn show_during(&self, work: impl FnOnce()) -> io::Result<()> {
        let is_terminal = io::stderr().is_terminal();
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let interval = if is_terminal { TERMINAL_INTERVAL } else { LOG_INTERVAL };
                while ended.recv_timeout(interval) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if is_terminal {
                        output::progress(&self.to_string());
                    } else {
                        let _ = writeln!(io::stderr(), "{self}");
                    }
                }
            });
            work();
            drop(running);
        });
        output::progress("");
        say!("{self}")
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [files, directories, bytes, skipped] =
            [&self.files, &self.directories, &self.bytes, &self.skipped]
                .map(|count| count.load(Ordering::Relaxed));
        let elapsed = self.began.elapsed();
        let rate =
            Size(u64::try_from(u128::from(bytes) * 1000 / elapsed.as_millis().max(1)).unwrap_or(u64::MAX));
        write!(
            f,
            "Copied {files} files and {directories} directories, {} in {:.1} s ({}/s). {skipped} were up to date.",
            Size(bytes).rounded(),
            elapsed.as_secs_f64(),
            rate.rounded()
        )
    }
}
