//! Giving freed memory back to the kernel.

#![allow(unsafe_code, reason = "it calls the C library")]

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(10);

/// Starts a thread that keeps the process's resident size near what it uses. Left alone, each of glibc's
/// arenas stays at the highest size that any burst has given it.
///
/// The heap belongs to the program, so a library must not call this.
pub fn keep_trimmed() -> std::io::Result<()> {
    let trim = || {
        loop {
            std::thread::sleep(INTERVAL);
            // SAFETY: it takes each arena's lock, and touches only free pages.
            #[cfg(target_env = "gnu")]
            let _ = unsafe { libc::malloc_trim(0) };
        }
    };
    std::thread::Builder::new().name("trim".into()).spawn::<_, ()>(trim).map(drop)
}
