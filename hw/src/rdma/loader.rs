//! Opening `librdmacm`, which brings `libibverbs` with it, once in each process.
//!
//! The library opens a device once and keeps it in its own variables. A forked process would so post to
//! its parent's device context, whose doorbells it has not even mapped. It gets a copy of the library.

use std::error::Error;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use libloading::os::unix::Library;
use rustix::fs::MemfdFlags;

use super::sys;

const NAME: &str = "librdmacm.so.1";

/// One process's library, and its descendant's.
struct Loaded {
    process: u32,
    library: Result<sys::Library, String>,
    child: OnceLock<Box<Loaded>>,
}

static FIRST: OnceLock<Box<Loaded>> = OnceLock::new();

fn open() -> Result<sys::Library, Box<dyn Error>> {
    // SAFETY: these are the system's rdma-core libraries, whose ABI the bindings were made from.
    Ok(unsafe { sys::Library::new(NAME) }?)
}

fn open_copy() -> Result<sys::Library, Box<dyn Error>> {
    let original = open()?;
    // SAFETY: the structure holds only pointers. `dladdr` fills it with a name that lives as long as the library.
    let path = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(original.rdma_create_id as *const _, &mut found) == 0 {
            return Err("the file of librdmacm is unknown".into());
        }
        OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes())
    };
    let mut copy = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(path)?, &mut copy)?;
    // The descriptor stays open, since the loader would take a later copy of the same name for this one.
    let path = format!("/proc/self/fd/{}", copy.into_raw_fd());
    // SAFETY: as in `open`. Deep binding keeps the copy's calls to itself away from the original.
    Ok(unsafe {
        sys::Library::from_library(Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_DEEPBIND)?)
    }?)
}

fn newest() -> Option<&'static Loaded> {
    std::iter::successors(FIRST.get(), |loaded| loaded.child.get()).last().map(|loaded| &**loaded)
}

/// Whether the RDMA libraries can be loaded. The error says what to install.
pub fn check_library() -> io::Result<()> {
    let process = std::process::id();
    let mut place = &FIRST;
    loop {
        let Some(loaded) = place.get() else {
            // Before the cell is locked, which a fork could leave it.
            let library = if std::ptr::eq(place, &FIRST) { open() } else { open_copy() };
            let library = library.map_err(|error| error.to_string());
            let _ = place.set(Box::new(Loaded { process, library, child: OnceLock::new() }));
            continue;
        };
        if loaded.process == process && loaded.child.get().is_none() {
            return loaded.library.as_ref().map(drop).map_err(|error| {
                io::Error::other(format!(
                    "the RDMA libraries cannot be loaded ({error}); install librdmacm1 and ibverbs-providers, or \
                     librdmacm and libibverbs on Red Hat"
                ))
            });
        }
        place = &loaded.child;
    }
}

/// Everything here starts from an [`Id`](super::Id), which checks the library.
pub(super) fn library() -> &'static sys::Library {
    newest().and_then(|loaded| loaded.library.as_ref().ok()).expect("the library has been checked")
}
