//! `sheen top`: every replica watches its requests for a moment, and their reports are put together.

mod report;
mod view;

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use sheen_client::admin::ClientAdmin;
use sheen_client::{Client, Config, Error};
use sheen_proto::activity::WINDOWS;

use self::report::{Order, Report, Watched};
use crate::output::{say, text};
use crate::reach::Reach;
use crate::wiring::signals::Stop;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The client.toml of an administrator's key, or a mount that was made with one
    cluster: PathBuf,
    /// How long each report watches, from 100ms to 1m
    #[arg(long, short, value_name = "TIME", default_value = "2s", value_parser = interval)]
    interval: Duration,
    /// Print this many reports and end [default: 1, or on a terminal a live view]
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// What ranks the jobs and the clients
    #[arg(long, value_enum, default_value_t)]
    sort: Order,
    /// The most rows of each table [default: all, or as many as the live view has room for]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rows: Option<u16>,
    /// Print each report as one line of JSON
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration> {
    let interval = crate::config::duration::parse(text)?;
    ensure!(WINDOWS.contains(&interval), "it must be from 100ms to 1m");
    Ok(interval)
}

/// The terminal's other screen, for as long as this lives.
struct Screen;

impl Screen {
    fn open(name: &str) -> Result<Self> {
        say!("\x1b[?1049h\x1b[HWatching {name}...")?;
        Ok(Self)
    }

    fn show(&self, report: &Report, rows: Option<u16>) -> Result<()> {
        let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok().filter(|size| size.ws_row > 0);
        let (width, height) = size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()));
        let rows = rows.map_or_else(|| view::rows_that_fit(report, height), usize::from);
        let lines = view::lines(report, rows).into_iter().take(height);
        let lines: Vec<String> = lines.map(|line| line.chars().take(width.max(2) - 1).collect()).collect();
        write!(std::io::stdout(), "\x1b[H{}\x1b[J", lines.join("\x1b[K\n"))?;
        Ok(std::io::stdout().flush()?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(std::io::stdout(), "\x1b[?1049l").and_then(|()| std::io::stdout().flush());
    }
}

/// The reports are too long for a mount to pass on, so this uses the `client.toml` that the mount was made from.
async fn connect(cluster: &Path) -> Result<Client> {
    match Reach::new(cluster).await? {
        Reach::Library(client) => Ok(client),
        Reach::Mount(mount) => {
            let config = sheen_fuse::control::config_path(&mount).with_context(|| text(&mount))?;
            Ok(Client::connect(&Config::load(config)?).await?)
        }
    }
}

async fn watch(client: &Client, arguments: &Arguments) -> Result<Report> {
    let targets = client.targets().await;
    let cluster = client.cluster();
    let replicas = targets.targets.iter().flat_map(|&target| {
        let several = cluster.replicas(target).len() > 1;
        cluster.replicas(target).map(move |replica| async move {
            let activity = cluster.activity(target, replica, arguments.interval).await;
            Watched { target, replica: several.then_some(replica), activity }
        })
    });
    // With every server away, the failures come at once.
    let (watched, ()) = tokio::join!(join_all(replicas), tokio::time::sleep(arguments.interval));
    for replica in &watched {
        if let Err(refusal @ (Error::NeedsKey(_) | Error::Revoked)) = &replica.activity {
            bail!("cannot watch {}: {refusal}", text(&arguments.cluster));
        }
    }
    Ok(Report::new(targets.name, arguments.interval, &watched, arguments.sort))
}

async fn show(arguments: &Arguments) -> Result<()> {
    let client = connect(&arguments.cluster).await?;
    if arguments.count.is_none() && !arguments.json && std::io::stdout().is_terminal() {
        let screen = Screen::open(&client.cluster().map().name)?;
        loop {
            screen.show(&watch(&client, arguments).await?, arguments.rows)?;
        }
    }
    let rows = arguments.rows.map_or(usize::MAX, usize::from);
    for number in 0..arguments.count.unwrap_or(1) {
        let mut report = watch(&client, arguments).await?;
        if arguments.json {
            report.truncate(rows);
            say!("{}", serde_json::to_string(&report)?)?;
        } else {
            say!("{}{}", if number > 0 { "\n" } else { "" }, view::lines(&report, rows).join("\n"))?;
        }
        ensure!(report.answered > 0 || number + 1 < arguments.count.unwrap_or(1), "no target has answered");
    }
    Ok(())
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut stop = Stop::listen()?;
    tokio::select! {
        () = stop.asked() => Ok(()),
        outcome = show(&arguments) => outcome,
    }
}
