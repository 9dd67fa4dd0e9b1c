//! Calls by path.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::FutureExt;
use pyo3::exceptions::{PyBaseException, PyConnectionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::fs::OFlags;
use sheen_client::gateway::fork::{Own, runtime};
use sheen_client::gateway::{ConfigExt, MountPoint, posix};
use sheen_client::{Bytes, Client, Config, Error, Fid, Got, Node, OpenOptions, Portion, RenameMode, Result};

use crate::call::{Call, Caller, Watchdog};
use crate::convert::{self, At, Layout, Stat, os_error};
use crate::file::Handle;
use crate::memory::{Registration, View};

/// The `client.toml` of the mount that `path` is in, and a description of the mount for [`Connection::new`].
#[pyfunction]
pub(crate) fn find_mount(py: Python<'_>, path: PathBuf) -> PyResult<Option<(OsString, Vec<u8>)>> {
    match py.detach(|| MountPoint::find(&path)) {
        Ok(mount) => Ok(mount.map(|mount| (mount.config().into(), mount.to_bytes()))),
        Err(error) => Err(convert::host_error(error, &path)),
    }
}

type Failures = Vec<Option<Py<PyBaseException>>>;

fn failures(py: Python<'_>, outcomes: Vec<Result<()>>, paths: &[PathBuf]) -> Failures {
    let failure =
        |(outcome, path): (Result<()>, &PathBuf)| Some(os_error(&outcome.err()?, path).into_value(py));
    outcomes.into_iter().zip(paths).map(failure).collect()
}

#[pyclass(frozen, module = "sheenfs._native")]
pub(crate) struct Connection(Own<Caller>);

impl Connection {
    fn client(&self) -> Client {
        self.0.client.clone().expect("it is connected")
    }

    fn call<T, F>(
        &self,
        py: Python<'_>,
        path: &Path,
        work: impl FnOnce(Client, PathBuf, Watchdog) -> F,
    ) -> PyResult<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let call = Call::new(py, &self.0)?;
        let work = work(self.client(), path.into(), call.watchdog());
        call.run(work).at(path)
    }
}

#[pymethods]
impl Connection {
    #[new]
    fn new(
        py: Python<'_>,
        config: PathBuf,
        patience: Option<Duration>,
        mount: Option<&[u8]>,
    ) -> PyResult<Self> {
        let caller = Own::new(Caller { runtime: runtime()?, client: None, patience });
        // The file may be on a mount, where a thread of the runtime must not get stuck.
        let config = py.detach(|| match mount {
            Some(mount) => Config::of_mount_point(MountPoint::from_bytes(mount)?),
            None => Config::load(config),
        });
        let config = config.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let client = Call::new(py, &caller)?.run(async move { Client::connect(&config).await })?;
        let client = client.map_err(|error| PyConnectionError::new_err(error.to_string()))?;
        Ok(Self(Own::new(Caller { client: Some(client), ..*caller })))
    }

    fn shutdown(&self, py: Python<'_>, patience: Duration) -> PyResult<()> {
        let client = self.client();
        let patience = Some(self.0.patience.map_or(patience, |own| own.min(patience)));
        self.0.check()?;
        let caller = Own::new(Caller { patience, client: None, ..*self.0 });
        Call::new(py, &caller)?.run(async move { client.shutdown().await }).at(Path::new("/"))
    }

    fn stat(&self, py: Python<'_>, path: PathBuf, follow: bool) -> PyResult<Stat> {
        let attr = self.call(py, &path, |client, path, _| async move {
            if follow {
                return client.metadata(path).await;
            }
            let (parent, name) = client.parent_and_name(path).await?;
            client.namespace().lookup(parent, &name).await
        })?;
        Ok(convert::stat(&attr))
    }

    fn list(&self, py: Python<'_>, path: PathBuf, stats: bool) -> PyResult<Vec<(OsString, Option<Stat>)>> {
        self.call(py, &path, |client, path, watchdog| async move {
            let directory = client.metadata(path).await?.fid;
            let namespace = client.namespace();
            let mut listing = namespace.read_dir(directory).await?;
            let mut cursor = 0;
            let mut all = Vec::new();
            while let entries = listing.after(cursor).await?
                && let Some(last) = entries.last()
            {
                cursor = last.cursor;
                let lacking: Vec<_> = entries
                    .iter()
                    .filter(|entry| stats && entry.attr.is_none())
                    .map(|entry| entry.name.clone())
                    .collect();
                let mut found = namespace.lookup_many(directory, &lacking).await?.into_iter();
                for entry in entries {
                    let attr = stats.then(|| entry.attr.map(Ok).or_else(|| found.next())).flatten();
                    match attr.transpose() {
                        Ok(attr) => {
                            all.push((OsString::from_vec(entry.name), attr.as_ref().map(convert::stat)))
                        }
                        Err(Error::NotFound) => {}
                        Err(error) => return Err(error),
                    }
                }
                watchdog.beat();
            }
            Ok(all)
        })
    }

    fn mkdir(&self, py: Python<'_>, path: PathBuf, mode: u16, umask: u16) -> PyResult<()> {
        self.call(py, &path, |client, path, _| async move {
            let (parent, name) = client.parent_and_name(path).await?;
            if matches!(&name[..], b"." | b"..") {
                return Err(Error::Exists);
            }
            client.namespace().with_umask(umask).make(parent, &name, mode, Node::Directory).await.map(drop)
        })
    }

    fn remove(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.call(py, &path, |client, path, _| async move { client.remove_file(path).await })
    }

    fn rmdir(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.call(py, &path, |client, path, _| async move { client.remove_dir(path).await })
    }

    fn rename(&self, py: Python<'_>, source: PathBuf, target: PathBuf, replace: bool) -> PyResult<()> {
        let mode = if replace { RenameMode::Replace } else { RenameMode::NoReplace };
        self.call(py, &source, |client, source, _| async move {
            let from = client.parent_and_name(source).await?;
            let to = client.parent_and_name(target).await?;
            client.namespace().rename((from.0, &from.1), (to.0, &to.1), mode).await
        })
    }

    fn readlink(&self, py: Python<'_>, path: PathBuf) -> PyResult<OsString> {
        self.call(py, &path, |client, path, _| async move {
            let (parent, name) = client.parent_and_name(path).await?;
            let namespace = client.namespace();
            namespace.read_link(namespace.lookup(parent, &name).await?.fid).await.map(OsString::from_vec)
        })
    }

    fn layout(&self, py: Python<'_>, path: PathBuf) -> PyResult<Layout> {
        self.call(py, &path, |client, path, _| async move {
            convert::layout(client.namespace().striping(client.metadata(path).await?.fid).await?)
        })
    }

    fn set_layout(&self, py: Python<'_>, path: PathBuf, layout: Layout) -> PyResult<()> {
        self.call(py, &path, |client, path, _| async move {
            client
                .namespace()
                .set_default_stripe(client.metadata(path).await?.fid, convert::spec(layout)?)
                .await
        })
    }

    fn open(
        &self,
        py: Python<'_>,
        path: PathBuf,
        flags: u32,
        umask: u16,
        layout: Layout,
    ) -> PyResult<Handle> {
        let options = posix::open_options(OFlags::from_bits_retain(flags)).mode(0o666).umask(umask);
        let file = self.call(py, &path, |client, path, _| async move {
            client.open(path, &options.stripe(convert::spec(layout)?)).await
        })?;
        Ok(Handle::new(&self.0, file, path))
    }

    fn reopen(&self, py: Python<'_>, path: PathBuf, fid: &str, write: bool) -> PyResult<Handle> {
        let fid = fid.parse::<Fid>();
        let (_, file) = self.call(py, &path, |client, _, _| async move {
            client.namespace().open(fid?, &OpenOptions::new().read(!write).write(write)).await
        })?;
        Ok(Handle::new(&self.0, file, path))
    }

    /// For each portion its data, or with `buffers` its length, or else the exception.
    fn read_many<'py>(
        &self,
        py: Python<'py>,
        portions: Vec<(PathBuf, u64, Option<u64>)>,
        buffers: Option<Vec<Bound<'py, PyAny>>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let views = buffers.as_deref().map(View::apart).transpose()?;
        if let Some(views) = views.as_ref().filter(|views| views.len() != portions.len()) {
            return Err(PyValueError::new_err(format!(
                "there are {} reads, and {} buffers",
                portions.len(),
                views.len()
            )));
        }
        let call = Call::new(py, &self.0)?;
        let mut wanted = Vec::with_capacity(portions.len());
        for (index, (path, offset, len)) in portions.iter().cloned().enumerate() {
            let into = views.as_ref().map(|views| views[index].buffer(&call)).transpose()?;
            wanted.push((path, Portion { offset, len, into }));
        }
        let client = self.client();
        let watchdog = call.watchdog();
        let outcomes =
            call.spawn(async move { client.read_many(wanted, &|| watchdog.beat()).await }.boxed())?;
        let convert = |(outcome, (path, ..)): (Result<Got>, &(PathBuf, _, _))| {
            let error = match outcome {
                Ok(got) if views.is_some() => return Ok(got.len.into_pyobject(py)?.into_any()),
                Ok(got) => return Ok(PyBytes::new(py, &got.data).into_any()),
                Err(error) if Portion::is_short_buffer(&error) => {
                    PyValueError::new_err(format!("{path:?}: {error}"))
                }
                Err(error) => os_error(&error, path),
            };
            Ok(error.into_value(py).into_bound(py).into_any())
        };
        outcomes.into_iter().zip(&portions).map(convert).collect()
    }

    /// For each file `None`, or else the exception.
    fn write_many(
        &self,
        py: Python<'_>,
        files: Vec<(PathBuf, Bound<'_, PyBytes>)>,
        umask: u16,
    ) -> PyResult<Failures> {
        let paths: Vec<_> = files.iter().map(|(path, _)| path.clone()).collect();
        let files: Vec<_> =
            files.into_iter().map(|(path, data)| (path, Bytes::copy_from_slice(data.as_bytes()))).collect();
        let call = Call::new(py, &self.0)?;
        let client = self.client();
        let watchdog = call.watchdog();
        let outcomes =
            call.spawn(async move { client.write_many(&files, umask, &|| watchdog.beat()).await }.boxed())?;
        Ok(failures(py, outcomes, &paths))
    }

    /// For each path `None`, or else the exception.
    fn remove_many(&self, py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Failures> {
        let call = Call::new(py, &self.0)?;
        let client = self.client();
        let watchdog = call.watchdog();
        let own = paths.clone();
        let outcomes =
            call.spawn(async move { client.remove_many(&own, &|| watchdog.beat()).await }.boxed())?;
        Ok(failures(py, outcomes, &paths))
    }

    fn register(&self, py: Python<'_>, buffer: &Bound<'_, PyAny>) -> PyResult<Option<Registration>> {
        self.0.check()?;
        Registration::new(py, &self.client(), View::of(buffer)?)
    }
}
