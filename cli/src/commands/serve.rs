//! `sheen serve`.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};

use crate::config::NodeConfig;
use crate::output::text;
use crate::wiring::servers::Servers;
use crate::wiring::signals::Stop;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(value_name = "NODE.toml")]
    config: PathBuf,
    /// Stop when this process, the `sheen up` that started the server, dies
    #[arg(long, hide = true)]
    parent: Option<i32>,
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut stop = Stop::listen()?;
    if let Some(parent) = arguments.parent {
        rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
        ensure!(
            Pid::as_raw(rustix::process::getppid()) == parent,
            "the `sheen up` that started this server has died"
        );
    }
    let config = NodeConfig::load(&arguments.config)?;
    let mut servers = Servers::start(&config)?;
    if let Some(path) = &config.pid_file {
        match std::fs::write(path, format!("{}\n", std::process::id())) {
            // The devices have their space already, so a full disk is no reason not to serve.
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                tracing::warn!("cannot write {}: {error}", text(path));
                let _ = std::fs::remove_file(path);
            }
            written => written.with_context(|| format!("cannot write {}", text(path)))?,
        }
    }
    let nfs = config.nfs_servers().map(|(_, address)| format!("NFS on {address}"));
    let roles: Vec<_> = config.devices().map(|slot| slot.id.to_string()).chain(nfs).collect();
    let serve = async {
        servers.listening().await?;
        let status = format!("serving {}", roles.join(", "));
        tracing::info!("{status}");
        crate::wiring::systemd::ready(&status);
        Err(servers.failure().await)
    };
    let outcome = tokio::select! {
        () = stop.asked() => Ok(()),
        failure = serve => failure,
    };
    // While the devices are still locked, so that it cannot be a successor's file.
    config.pid_file.iter().for_each(|path| drop(std::fs::remove_file(path)));
    outcome.and(servers.stop().await)
}
