//! The system calls of a FUSE server that no library makes safe.

#![allow(unsafe_code, reason = "it calls the C library")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;

const LOOP_CTL_GET_FREE: u16 = 0x4c82;
const LOOP_CONFIGURE: u16 = 0x4c0a;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
/// `struct loop_config` in words of 32 bits, and where its descriptor and its flags are.
const LOOP_CONFIG_WORDS: usize = 76;
const LOOP_CONFIG_FD: usize = 0;
const LOOP_CONFIG_FLAGS: usize = 15;

fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Writes `head` and one more byte, which the kernel fails to read. It has then acted on `head` alone.
pub fn write_with_unreadable_byte(device: BorrowedFd<'_>, head: &[u8]) -> io::Result<()> {
    let parts = [
        libc::iovec { iov_base: head.as_ptr().cast_mut().cast(), iov_len: head.len() },
        libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 },
    ];
    // SAFETY: `writev` only reads the parts. `head` is live, and the kernel answers a null address with `EFAULT`.
    match check(unsafe { libc::writev(device.as_raw_fd(), parts.as_ptr(), 2) }) {
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// A call that a server makes on its own mount.
#[derive(Clone, Copy)]
pub enum OwnCall<'a> {
    /// `lstat(2)`.
    Stat,
    /// `lremovexattr(2)` of this name.
    RemoveXattr(&'a str),
}

/// Makes `call` from a thread that has no descriptors. If the server is killed meanwhile, its connection then closes and
/// the call ends. An ordinary thread would keep the connection open, and wait for ever.
pub fn call_own_mount(path: &Path, call: OwnCall<'_>) -> io::Result<()> {
    let isolated = || {
        // SAFETY: `all` is initialised before it is read. The thread then runs no signal handler, and nothing
        // below uses a descriptor, so none is missed. The other threads keep theirs.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&raw mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
            check(libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE))?;
        }
        Ok(match call {
            OwnCall::Stat => rustix::fs::lstat(path).map(drop),
            OwnCall::RemoveXattr(name) => rustix::fs::lremovexattr(path, name),
        }?)
    };
    on_own_thread(isolated)
}

/// Runs `work` on a thread whose root and working directory are `root`.
pub fn with_root(root: BorrowedFd<'_>, work: impl FnOnce() -> io::Result<()> + Send) -> io::Result<()> {
    on_own_thread(|| {
        // SAFETY: it unshares no descriptors, only this new thread's directories and umask.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }?;
        rustix::process::fchdir(root)?;
        rustix::process::chroot(".")?;
        work()
    })
}

fn on_own_thread(work: impl FnOnce() -> io::Result<()> + Send) -> io::Result<()> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// A loop device with one block of memory behind it. It goes when nothing has it open or mounted.
pub fn empty_loop_device() -> io::Result<File> {
    let backing = File::from(rustix::fs::memfd_create("sheen", MemfdFlags::CLOEXEC)?);
    backing.set_len(crate::BLOCK as u64)?;
    let mut config = [0u32; LOOP_CONFIG_WORDS];
    config[LOOP_CONFIG_FD] = backing.as_raw_fd().cast_unsigned();
    config[LOOP_CONFIG_FLAGS] = LO_FLAGS_AUTOCLEAR;
    let control = File::open("/dev/loop-control")?;
    // Another process may take the device in between.
    for _ in 0..100 {
        // SAFETY: this request has no argument.
        let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE.into()) })?;
        let device = File::options().read(true).write(true).open(format!("/dev/loop{number}"))?;
        // SAFETY: the kernel reads a `struct loop_config`, which `config` is as long as.
        match check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE.into(), config.as_ptr()) }) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            outcome => return outcome.map(|_| device),
        }
    }
    Err(Errno::BUSY.into())
}
