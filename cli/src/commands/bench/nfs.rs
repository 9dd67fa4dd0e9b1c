//! `sheen bench nfs`: streaming through the pNFS data servers, with a client of its own.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde_json::json;
use sheen_client::gateway::Credentials;
use sheen_nfs::probe::{Opened, Probe, Striping};
use sheen_nfs::protocol::MAX_IO;
use tokio::net::{TcpSocket, TcpStream};

use super::scratch_name;
use crate::config::size::Size;
use crate::output::{self, say};

#[derive(clap::Args)]
pub(crate) struct Nfs {
    /// The metadata gateway, such as 10.0.0.1:2049
    gateway: SocketAddr,
    /// The size of the file, which is written, read and verified
    #[arg(long, value_name = "SIZE", default_value = "512M")]
    size: Size,
    /// Requests in flight for each stripe
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u64).range(1..=16))]
    depth: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A session, and the id of its client.
type Caller = (Probe<TcpStream>, u64);

/// From a port below 1024, if this user may have one.
async fn connect(address: SocketAddr) -> Result<Caller> {
    let (socket, any) = match address {
        SocketAddr::V4(_) => (TcpSocket::new_v4()?, std::net::Ipv4Addr::UNSPECIFIED.into()),
        SocketAddr::V6(_) => (TcpSocket::new_v6()?, std::net::Ipv6Addr::UNSPECIFIED.into()),
    };
    let _ = (665..1024).find(|port| socket.bind(SocketAddr::new(any, *port)).is_ok());
    // So that its port is free again at once.
    socket.set_zero_linger()?;
    let stream = socket.connect(address).await.with_context(|| format!("cannot reach {address}"))?;
    stream.set_nodelay(true)?;
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    let mut probe = Probe::new(stream, Credentials { uid, gid, groups: Vec::new() });
    let client = probe.start(&scratch_name()).await.with_context(|| address.to_string())?;
    probe.settle().await?;
    Ok((probe, client))
}

impl Nfs {
    /// Returns the bytes a second of writing, or of reading, the whole file.
    async fn pass(
        &self,
        gateway: &mut Probe<TcpStream>,
        file: &Opened,
        pattern: &Bytes,
        writes: bool,
    ) -> Result<f64> {
        let Striping { handle, unit, servers, .. } =
            gateway.layout(file, writes).await.context("cannot get a layout")?;
        let size = self.size.0;
        let unit = u64::from(unit);
        let count = servers.len() as u64 * self.depth;
        let callers = try_join_all(
            (0..)
                .zip(servers.iter().cycle())
                .take(count.try_into()?)
                .map(async |(first, server)| anyhow::Ok((first, connect(*server).await?))),
        );
        let stream = |(first, (mut probe, client)): (u64, Caller)| {
            let file = Opened { handle: handle.clone(), stateid: file.stateid };
            let pattern = pattern.clone();
            let work = tokio::spawn(async move {
                for start in (first * unit..size).step_by((count * unit).try_into()?) {
                    for offset in (start..size.min(start + unit)).step_by(MAX_IO) {
                        let len = usize::try_from(size.min(start + unit) - offset)?.min(MAX_IO);
                        let data = pattern.slice(usize::try_from(offset / 4096 % 4093)?..).slice(..len);
                        match writes {
                            true => probe.write(&file, offset, data).await?,
                            false => ensure!(
                                probe.read(&file, offset, len).await? == data,
                                "the data at {offset} is wrong"
                            ),
                        }
                    }
                }
                Ok(probe.end(client).await?)
            });
            async { work.await? }
        };
        let callers = callers.await?;
        let began = Instant::now();
        try_join_all(callers.into_iter().map(stream))
            .await
            .context("a data server failed, or a pass outlasted its layout's minute")?;
        Ok(size as f64 / began.elapsed().as_secs_f64())
    }

    pub(super) async fn run(self) -> Result<()> {
        let (mut gateway, client) = connect(self.gateway).await?;
        let name = scratch_name();
        let mut pattern = vec![0; MAX_IO + 4096];
        rand::fill(&mut pattern[..]);
        let file = gateway.open(&name, true).await.context("cannot make a file in the root")?;
        let pattern = pattern.into();
        // With no name, nothing is left behind however the run ends.
        gateway.remove(&name).await?;
        let write = self.pass(&mut gateway, &file, &pattern, true).await?;
        let read = self.pass(&mut gateway, &file, &pattern, false).await?;
        gateway.close(&file).await?;
        gateway.end(client).await?;
        if self.json {
            let report = json!({ "bytes": self.size.0, "depth": self.depth, "write_bytes_per_second": write, "read_bytes_per_second": read });
            return Ok(output::json(&report)?);
        }
        let [write, read] = [write, read].map(|rate| rate / f64::from(1 << 20));
        Ok(say!(
            "{} through the data servers: written at {write:.1} MiB/s, read and verified at {read:.1} MiB/s",
            self.size.rounded()
        )?)
    }
}
