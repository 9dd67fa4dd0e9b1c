//! Shell patterns, as the C library and so `find` understand them.

#![allow(unsafe_code, reason = "it calls the C library")]

use std::ffi::CString;

/// Whether `name` fits `pattern`, byte by byte.
pub fn fits_pattern(pattern: &[u8], name: &[u8]) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else { return false };
    // SAFETY: both strings end in NUL and outlive the call, which only reads them.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}
