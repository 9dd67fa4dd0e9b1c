//! A [`Disk`] made of blocking calls: for hosts that forbid io_uring, and for the fake disk.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use super::{Device, Disk, Segment};
use crate::{Env, IoBuf};

/// Runs each operation as blocking work of an [`Env`].
pub struct ThreadedDisk {
    env: Env,
    device: Arc<dyn Device>,
}

impl ThreadedDisk {
    /// Drives `device` through `env`.
    pub fn new(env: Env, device: Arc<dyn Device>) -> Self {
        Self { env, device }
    }
}

impl Disk for ThreadedDisk {
    fn read(&self, mut buffer: IoBuf, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<IoBuf>> {
        let device = self.device();
        Box::pin(self.env.blocking(move || {
            segments
                .into_iter()
                .try_for_each(|part| device.read_at(&mut buffer[part.buffer], part.disk_offset))?;
            Ok(buffer)
        }))
    }

    fn write(&self, data: Bytes, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<()>> {
        let device = self.device();
        Box::pin(self.env.blocking(move || {
            segments.into_iter().try_for_each(|part| device.write_at(&data[part.buffer], part.disk_offset))
        }))
    }

    fn flush(&self) -> LocalBoxFuture<'_, io::Result<()>> {
        let device = self.device();
        Box::pin(self.env.blocking(move || device.flush()))
    }

    fn device(&self) -> Arc<dyn Device> {
        self.device.clone()
    }

    fn engine(&self) -> &'static str {
        "blocking threads"
    }
}
