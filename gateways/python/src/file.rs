//! Calls on an open file, at offsets.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix_futex_sync::Mutex;
use sheen_client::gateway::fork::Own;
use sheen_client::{AppendTurn, Attr, Buffer, File, Result};

use crate::call::{Call, Caller, Watchdog};
use crate::convert::{self, At, Stat};
use crate::memory::View;

/// From this length on, the network fills the caller's memory. Shorter reads gain more from read-ahead.
const DIRECT_BYTES: usize = 4 << 20;
/// A long write shows that it gets further after each such step.
const WRITE_STEP: usize = 16 << 20;
/// How many reads of a batch are in flight.
const IN_FLIGHT: usize = 64;

#[pyclass(frozen, module = "sheenfs._native")]
pub(crate) struct Handle {
    caller: Own<Caller>,
    /// The lock is held only with the GIL.
    file: Own<Mutex<Option<Arc<File>>>>,
    path: PathBuf,
    changed: AtomicBool,
    #[pyo3(get)]
    fid: String,
}

fn closed() -> PyErr {
    PyValueError::new_err("I/O operation on closed file")
}

async fn fill(file: Arc<File>, offset: u64, mut buffer: Buffer, watchdog: Watchdog) -> Result<usize> {
    let whole = 0..buffer.len();
    file.read_into_with(&mut buffer, whole, offset, &|| watchdog.beat()).await
}

impl Handle {
    pub(crate) fn new(caller: &Caller, file: File, path: PathBuf) -> Self {
        let fid = file.fid().to_string();
        let file = Own::new(Mutex::new(Some(Arc::new(file))));
        Self { caller: Own::new(caller.clone()), file, path, changed: AtomicBool::new(false), fid }
    }

    fn begin<'a>(&'a self, py: Python<'a>) -> PyResult<(Call<'a>, Arc<File>)> {
        Ok((Call::new(py, &self.caller)?, self.file.lock().clone().ok_or_else(closed)?))
    }

    fn begin_change<'a>(&'a self, py: Python<'a>) -> PyResult<(Call<'a>, Arc<File>)> {
        self.changed.store(true, Ordering::Relaxed);
        self.begin(py)
    }

    fn bytes_from(&self, py: Python<'_>, offset: u64) -> PyResult<u64> {
        Ok(self.metadata(py)?.size.saturating_sub(offset))
    }

    fn metadata(&self, py: Python<'_>) -> PyResult<Attr> {
        let (call, file) = self.begin(py)?;
        call.run(async move { file.metadata().await }).at(&self.path)
    }

    fn read_direct(&self, py: Python<'_>, view: &View, offset: u64) -> PyResult<usize> {
        let (call, file) = self.begin(py)?;
        let read = fill(file, offset, view.buffer(&call)?, call.watchdog());
        call.run(read).at(&self.path)
    }
}

#[pymethods]
impl Handle {
    fn stat(&self, py: Python<'_>) -> PyResult<Stat> {
        Ok(convert::stat(&self.metadata(py)?))
    }

    fn read<'py>(&self, py: Python<'py>, len: u64, offset: u64) -> PyResult<Bound<'py, PyBytes>> {
        let len = if len < DIRECT_BYTES as u64 { len } else { len.min(self.bytes_from(py, offset)?) };
        let len = usize::try_from(len)?;
        if len >= DIRECT_BYTES {
            return View::new_bytes(py, len, |view| self.read_direct(py, view, offset));
        }
        let (call, file) = self.begin(py)?;
        match &call.run(async move { file.read_parts(len, offset).await }).at(&self.path)?[..] {
            [part] => Ok(PyBytes::new(py, part)),
            parts => Ok(PyBytes::new(py, &parts.concat())),
        }
    }

    fn read_into(&self, py: Python<'_>, buffer: &Bound<'_, PyAny>, offset: u64) -> PyResult<usize> {
        let mut view = View::of(buffer)?;
        if view.len() >= DIRECT_BYTES {
            // The network would zero what lies past the end of the file.
            view.truncate(self.bytes_from(py, offset)?.try_into()?);
            return self.read_direct(py, &view, offset);
        }
        let (call, file) = self.begin(py)?;
        let mut sink = view.sink(&call)?;
        call.run(async move { file.read_at(sink.as_mut(), offset).await }).at(&self.path)
    }

    fn read_ranges_into(
        &self,
        py: Python<'_>,
        offsets: Vec<u64>,
        buffers: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<usize>> {
        let views = View::apart(&buffers)?;
        let (call, file) = self.begin(py)?;
        let buffers = views.iter().map(|view| view.buffer(&call)).collect::<PyResult<Vec<_>>>()?;
        let watchdog = call.watchdog();
        let reads = stream::iter(offsets.into_iter().zip(buffers))
            .map(move |(offset, buffer)| fill(file.clone(), offset, buffer, watchdog.clone()));
        call.spawn(reads.buffered(IN_FLIGHT).try_collect().boxed()).at(&self.path)
    }

    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>, offset: u64) -> PyResult<()> {
        let view = View::of(data)?;
        let (call, file) = self.begin_change(py)?;
        let source = view.source(&call);
        let watchdog = call.watchdog();
        let write = async move {
            let mut at = offset;
            for step in source.as_ref().chunks(WRITE_STEP) {
                file.write_at(step, at).await?;
                at += step.len() as u64;
                watchdog.beat();
            }
            Ok(())
        };
        call.run(write).at(&self.path)
    }

    fn append(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<u64> {
        let view = View::of(data)?;
        let (call, file) = self.begin_change(py)?;
        let source = view.source(&call);
        let watchdog = call.watchdog();
        let append = async move {
            let mut end = 0;
            let mut turn = AppendTurn::default();
            for step in source.as_ref().chunks(WRITE_STEP) {
                end = file.append_part(&mut turn, step).await? + step.len() as u64;
                watchdog.beat();
            }
            Ok(end)
        };
        call.run(append).at(&self.path)
    }

    fn truncate(&self, py: Python<'_>, size: u64) -> PyResult<()> {
        let (call, file) = self.begin_change(py)?;
        call.run(async move { file.set_len(size).await }).at(&self.path)
    }

    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        let (call, file) = self.begin(py)?;
        call.run(async move { file.sync().await }).at(&self.path)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let call = Call::new(py, &self.caller)?;
        let Some(file) = self.file.lock().take() else { return Ok(()) };
        let changed = self.changed.load(Ordering::Relaxed);
        let close = async move {
            match Arc::try_unwrap(file) {
                Ok(file) => file.close().await,
                // Another thread's call still has it, and closes it by dropping it.
                Err(file) if changed => file.sync().await,
                Err(_) => Ok(()),
            }
        };
        call.run(close).at(&self.path)
    }
}
