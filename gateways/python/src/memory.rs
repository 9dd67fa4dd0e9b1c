//! Lending Python's memory to the library.
//!
//! As with `readinto` on any file, a buffer's contents are the caller's to keep other threads away from.
#![allow(unsafe_code, reason = "a Python buffer is raw memory that the interpreter keeps allocated")]

use std::ops::Range;
use std::ptr::{self, NonNull};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sheen_client::gateway::BufferExt;
use sheen_client::gateway::fork::Own;
use sheen_client::{Buffer, Client};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::call::Call;

/// Contiguous memory, which stays where it is for as long as this lives.
pub(crate) struct View {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    _export: Option<PyUntypedBuffer>,
}

// SAFETY: it gives no access to the bytes, and the export may be released on any thread.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

/// A view's bytes, for the library.
pub(crate) struct Loan {
    bytes: NonNull<[u8]>,
    _token: Option<TaskTrackerToken>,
}

// SAFETY: it is a `&mut [u8]`, or for one that is only read a `&[u8]`, in all but its lifetime.
unsafe impl Send for Loan {}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the view outlives the call or the registration, which outlives the loan.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. A loan has this type outside the module only if its view is writable.
        unsafe { self.bytes.as_mut() }
    }
}

impl View {
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let export = PyUntypedBuffer::get(object)?;
        if !export.is_c_contiguous() {
            return Err(PyValueError::new_err("the buffer is not contiguous"));
        }
        let start = NonNull::new(export.buf_ptr().cast()).unwrap_or(NonNull::dangling());
        let len = export.len_bytes();
        Ok(Self { start, len, writable: !export.readonly(), _export: Some(export) })
    }

    /// Views to read into, of which no two share a byte.
    pub(crate) fn apart(objects: &[Bound<'_, PyAny>]) -> PyResult<Vec<Self>> {
        let views = objects.iter().map(Self::of).collect::<PyResult<Vec<_>>>()?;
        let mut places: Vec<Range<usize>> =
            views.iter().map(|view| view.start.addr().get()..view.start.addr().get() + view.len).collect();
        places.retain(|place| !place.is_empty());
        places.sort_unstable_by_key(|place| place.start);
        if places.windows(2).any(|pair| pair[0].end > pair[1].start) {
            return Err(PyValueError::new_err("two of the buffers overlap"));
        }
        Ok(views)
    }

    /// Has `fill` write a new `bytes` of `len` zeros, and say how many of them count.
    pub(crate) fn new_bytes(
        py: Python<'_>,
        len: usize,
        fill: impl FnOnce(&Self) -> PyResult<usize>,
    ) -> PyResult<Bound<'_, PyBytes>> {
        // This takes untouched pages from `calloc`, where `PyBytes::new_with` would write them with the GIL held.
        let bytes = py.get_type::<PyBytes>().call1((len,))?.cast_into::<PyBytes>()?;
        // SAFETY: it is a `bytes`. Unless it is empty nobody else has it, so it may still be written.
        let start = unsafe { pyo3::ffi::PyBytes_AsString(bytes.as_ptr()) };
        let start = NonNull::new(start.cast()).ok_or_else(|| PyErr::fetch(py))?;
        let filled = fill(&Self { start, len, writable: true, _export: None })?;
        Ok(if filled == len { bytes } else { PyBytes::new(py, &bytes.as_bytes()[..filled]) })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    fn loan(&self, token: Option<TaskTrackerToken>) -> Loan {
        let bytes =
            NonNull::new(ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.len)).expect("not null");
        Loan { bytes, _token: token }
    }

    fn check_writable(&self) -> PyResult<()> {
        self.writable.then_some(()).ok_or_else(|| PyTypeError::new_err("the buffer is read-only"))
    }

    /// For a write. The view must have been made before the call.
    pub(crate) fn source(&self, call: &Call<'_>) -> impl AsRef<[u8]> + Send + use<> {
        self.loan(Some(call.token()))
    }

    /// For a read. The view must have been made before the call.
    pub(crate) fn sink(&self, call: &Call<'_>) -> PyResult<Loan> {
        self.check_writable().map(|()| self.loan(Some(call.token())))
    }

    /// The same, for the network to fill.
    pub(crate) fn buffer(&self, call: &Call<'_>) -> PyResult<Buffer> {
        self.sink(call).map(Buffer::unregistered)
    }
}

/// Keeps a buffer registered with the NICs. It must outlive every read into that buffer.
#[pyclass(frozen, module = "sheenfs._native")]
pub(crate) struct Registration {
    /// Declared first, so that the registration ends before the memory can go.
    _registered: Own<Buffer>,
    _view: View,
}

impl Registration {
    pub(crate) fn new(py: Python<'_>, client: &Client, view: View) -> PyResult<Option<Self>> {
        view.check_writable()?;
        // Over the memlock limit, reads still work, and pin each MiB while that is on its way.
        let registered = py.detach(|| client.register(view.loan(None))).ok();
        Ok(registered.map(|buffer| Self { _registered: Own::new(buffer), _view: view }))
    }
}
