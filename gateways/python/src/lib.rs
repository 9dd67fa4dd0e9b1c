//! `sheenfs._native`: the client library, as calls that block without the GIL.
//!
//! The module is private to the package, which gives it Python's conventions. `_native.pyi` describes it.

mod call;
mod connection;
mod convert;
mod file;
mod memory;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Without the standard library's lock, which a fork could leave held.
struct Stderr;

impl std::io::Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(rustix::io::write(std::io::stderr(), bytes)?)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Not through `logging`: a thread that waited for the GIL could miss the renewal of a lease.
    let filter: Targets = std::env::var("SHEEN_LOG")
        .unwrap_or_else(|_| "warn".into())
        .parse()
        .map_err(|error| PyValueError::new_err(format!("cannot understand SHEEN_LOG: {error}")))?;
    let lines =
        tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_ansi(false).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    module.add_function(wrap_pyfunction!(connection::find_mount, module)?)?;
    module.add_class::<connection::Connection>()?;
    module.add_class::<file::Handle>()?;
    module.add_class::<memory::Registration>()
}
