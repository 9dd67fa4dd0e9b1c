//! The library's values as Python's.

use std::path::Path;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use sheen_client::gateway::{StripeRules, posix};
use sheen_client::{Attr, Error, OstIndex, StripeCount, StripeSpec, Striping, Timestamp};

/// Python picks the subclass by the number.
pub(crate) fn os_error(error: &Error, path: &Path) -> PyErr {
    PyOSError::new_err((error.errno(), error.to_string(), path.as_os_str().to_owned()))
}

/// As [`os_error`], for a failed system call.
pub(crate) fn host_error(error: std::io::Error, path: &Path) -> PyErr {
    match error.raw_os_error() {
        Some(errno) => PyOSError::new_err((errno, error.to_string(), path.as_os_str().to_owned())),
        None => error.into(),
    }
}

pub(crate) trait At<T> {
    /// Names `path` in the exception.
    fn at(self, path: &Path) -> PyResult<T>;
}

impl<T> At<T> for PyResult<sheen_client::Result<T>> {
    fn at(self, path: &Path) -> PyResult<T> {
        self?.map_err(|error| os_error(&error, path))
    }
}

/// The mode, inode number, snapshot, links, user, group, size, blocks, and the three times in nanoseconds.
pub(crate) type Stat = (u32, u64, u32, u32, u32, u32, u64, u64, i128, i128, i128);

pub(crate) fn stat(attr: &Attr) -> Stat {
    let nanos = |time: Timestamp| i128::from(time.secs) * 1_000_000_000 + i128::from(time.nanos);
    (
        posix::mode(attr),
        attr.fid.inode_number(),
        attr.fid.ver,
        attr.nlink,
        attr.uid,
        attr.gid,
        attr.size,
        attr.allocated.div_ceil(512),
        nanos(attr.atime),
        nanos(attr.mtime),
        nanos(attr.ctime),
    )
}

/// The fields of `sheenfs.Layout`, in order.
pub(crate) type Layout = (Option<i32>, Option<u64>, Option<u16>, Vec<u16>, Option<String>, Option<u32>);

pub(crate) fn spec(
    (count, size, first_ost, osts, pool, small_limit): Layout,
) -> sheen_client::Result<StripeSpec> {
    let mut spec = StripeSpec::default();
    spec.count = match count.map(|count| (count, u16::try_from(count))) {
        None => None,
        Some((-1, _)) => Some(StripeCount::All),
        Some((_, Ok(count))) => Some(StripeCount::Exactly(count)),
        Some((count, _)) => return Err(Error::invalid(format!("{count} is no stripe count"))),
    };
    spec.size = size;
    spec.first_ost = first_ost.map(OstIndex);
    spec.pool = pool;
    spec.small_limit = small_limit;
    spec.osts = osts.into_iter().map(OstIndex).collect();
    Ok(spec)
}

pub(crate) fn layout(striping: Striping) -> sheen_client::Result<Layout> {
    let numbers = |osts: &[OstIndex]| osts.iter().map(|ost| ost.0).collect::<Vec<_>>();
    match striping {
        Striping::File(layout) => Ok((
            Some(layout.stripe_count().into()),
            Some(layout.stripe_size().into()),
            layout.osts().first().map(|ost| ost.0),
            numbers(layout.osts()),
            layout.pool().map(Into::into),
            Some(0),
        )),
        Striping::Small(spec) | Striping::Directory(spec) => {
            let count = spec.count.map(|count| match count {
                StripeCount::Exactly(count) | StripeCount::Overstriped(count) => count.into(),
                _ => -1,
            });
            let small_limit = Some(spec.small_up_to());
            Ok((
                count,
                spec.size,
                spec.first_ost.map(|ost| ost.0),
                numbers(&spec.osts),
                spec.pool,
                small_limit,
            ))
        }
        _ => Err(Error::Unsupported),
    }
}
