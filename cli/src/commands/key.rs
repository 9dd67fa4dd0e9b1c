//! `sheen key`. A secret goes only into a file of mode 0600.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sheen_client::Client;
use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::Credentials;
use sheen_cluster::keys::{Claim, KeyChange, Keyring, Power, Record};
use sheen_proto::mgs;
use tempfile::NamedTempFile;

use crate::output::{self, say, text};
use crate::reach::Reach;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a key, and write it to a new file
    Issue {
        #[command(flatten)]
        key: Named,
        file: PathBuf,
        #[command(flatten)]
        kind: Kind,
        /// With --node: take root for the user and group 65534
        #[arg(long, conflicts_with_all = ["admin", "user"])]
        root_squash: bool,
    },
    /// Make a key's successor, and write it over FILE; both work until `revoke --old`
    Rotate {
        #[command(flatten)]
        key: Named,
        file: PathBuf,
    },
    /// Have every server refuse a key
    Revoke {
        #[command(flatten)]
        key: Named,
        /// Only those that came before its last rotation
        #[arg(long)]
        old: bool,
        /// Also a key from `sheen init` that has never been used
        #[arg(long, conflicts_with = "old")]
        unused: bool,
    },
    /// List the keys that have been issued or used
    List {
        /// The client.toml of an administrator's key
        cluster: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Say whose key a file holds
    Show {
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make the server key, or take a step in rotating it
    Server { step: ServerStep, file: PathBuf },
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// The client.toml of an administrator's key
    cluster: PathBuf,
    /// The key's name, such as that of its host or its user
    name: String,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Kind {
    /// For an administrator, who may change the cluster
    #[arg(long)]
    admin: bool,
    /// For a trusted host, which speaks for all its users
    #[arg(long)]
    node: bool,
    /// For one user: a name that this host knows, or UID:GID[,GID...]
    #[arg(long)]
    user: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum ServerStep {
    /// Write a new server key
    New,
    /// Add a secret that servers accept and do not use yet
    Add,
    /// Use that secret, and still accept the old one
    Use,
    /// Accept only the secret in use
    Drop,
}

fn user(written: &str) -> Result<Credentials> {
    if let Some((uid, groups)) = written.split_once(':') {
        let ids: Result<Vec<u32>, _> = [uid].into_iter().chain(groups.split(',')).map(str::parse).collect();
        let ids = ids.with_context(|| format!("{written:?} is not UID:GID[,GID...]"))?;
        return Ok(Credentials { uid: ids[0], gid: ids[1], groups: ids[2..].to_vec() });
    }
    let user = uzers::get_user_by_name(written)
        .with_context(|| format!("this host knows no user {written:?}; write UID:GID[,GID...]"))?;
    let uid = user.uid();
    let gid = user.primary_group_id();
    let groups = user.groups().with_context(|| format!("cannot list the groups of {written}"))?;
    Ok(Credentials {
        uid,
        gid,
        groups: groups.iter().map(uzers::Group::gid).filter(|other| *other != gid).collect(),
    })
}

/// A key file that is ready to be written, so that no key is made that has nowhere to go.
struct Destination<'a> {
    path: &'a Path,
    new: NamedTempFile,
}

impl<'a> Destination<'a> {
    fn beside(path: &'a Path) -> Result<Self> {
        let new = NamedTempFile::new_in(path.with_file_name("."));
        Ok(Self { path, new: new.with_context(|| format!("cannot write {}", text(path)))? })
    }

    fn fresh(path: &'a Path) -> Result<Self> {
        ensure!(path.symlink_metadata().is_err(), "{} exists, and is left alone", text(path));
        Self::beside(path)
    }

    /// Replaces the file in one step, and keeps its owner and mode, since a running client may read it at any time.
    fn write(mut self, key: &Keyring) -> Result<()> {
        let write = || {
            if let Ok(old) = self.path.metadata() {
                use std::os::unix::fs::{MetadataExt, fchown};
                fchown(self.new.as_file(), Some(old.uid()), Some(old.gid()))?;
                self.new.as_file().set_permissions(old.permissions())?;
            }
            self.new.write_all(key.to_text().as_bytes())?;
            self.new.as_file().sync_all()?;
            self.new.persist(self.path)?;
            File::open(self.path.with_file_name("."))?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", text(self.path)))?;
        Ok(say!("{}: {}", text(self.path), describe(key))?)
    }
}

fn kind(power: &Power) -> String {
    match power {
        Power::User(user) => format!("user {}", user.uid),
        Power::Node { squash: true } => "node, root squashed".into(),
        Power::Node { squash: false } => "node".into(),
        Power::Admin => "admin".into(),
        Power::Server => "server".into(),
    }
}

fn describe(key: &Keyring) -> String {
    let Claim { name, serial, power, issuer } = key.claim();
    if *power != Power::Server {
        return format!(
            "the key {name} ({}), serial {serial}, from the server secret {issuer:08x}",
            kind(power)
        );
    }
    let others: String =
        key.fingerprints().iter().skip(1).map(|other| format!(", and accepts {other:08x}")).collect();
    format!("the server key, which uses the secret {issuer:08x}{others}")
}

fn to_json(Claim { name, serial, power, issuer }: &Claim) -> Value {
    let kind = format!("{:?}", power.rank()).to_lowercase();
    let mut row = json!({ "name": name, "kind": kind, "serial": serial, "issuer": format!("{issuer:08x}") });
    match power {
        Power::User(user) => {
            (row["uid"], row["gid"], row["groups"]) = (json!(user.uid), json!(user.gid), json!(user.groups))
        }
        Power::Node { squash } => row["root_squash"] = json!(squash),
        Power::Admin | Power::Server => {}
    }
    row
}

async fn change(client: &Client, name: String, change: KeyChange) -> Result<Option<Keyring>> {
    let made = client.cluster().order(|nonce| mgs::Key { nonce, name, change }).await?;
    Ok(made.map(|wrapped| client.key().unwrap(wrapped)).transpose()?)
}

async fn make(client: &Client, name: String, how: KeyChange, to: Destination<'_>) -> Result<()> {
    let made = change(client, name, how).await?;
    to.write(&made.context("the MGS's members have different server keys; rotate this key when they agree")?)
}

async fn rotate(Named { cluster, name }: Named, file: &Path) -> Result<()> {
    let old = file.symlink_metadata().is_ok().then(|| Keyring::read(file)).transpose()?;
    if let Some(old) = &old {
        let is_its_own = old.claim().name == name && old.claim().power != Power::Server;
        ensure!(is_its_own, "{} holds {}, and is left alone", text(file), describe(old));
    }
    let to = Destination::beside(file)?;
    let client = Reach::connect(&cluster).await?;
    if let Some(old) = &old {
        // Every file system has a key named `admin`.
        let records = records(&client).await?;
        let mut known = records.iter().map(|record| &record.claim).chain([client.key().claim()]);
        ensure!(
            known.any(|claim| claim.issuer == old.claim().issuer),
            "{} holds {}, which this file system does not use; if it is no other's key, remove it",
            text(file),
            describe(old)
        );
    }
    make(&client, name, KeyChange::Rotate, to).await
}

async fn revoke(Named { cluster, name }: Named, how: KeyChange) -> Result<()> {
    let client = Reach::connect(&cluster).await?;
    let own = client.key().claim();
    if own.name == name && own.serial != 0 {
        let records: Vec<Record> = records(&client).await?;
        let is_newest = records.iter().any(|record| record.claim == *own);
        ensure!(
            is_newest && matches!(how, KeyChange::RevokeOld),
            "that would revoke the key that this command runs with; use another administrator's"
        );
    }
    change(&client, name, how).await.map(drop)
}

async fn records(client: &Client) -> Result<Vec<Record>> {
    let mut all: Vec<Record> = Vec::new();
    while let after = all.last().map(|last| last.claim.name.clone()).unwrap_or_default()
        && let more @ [_, ..] = &client.cluster().order(|_| mgs::Keys { after }).await?[..]
    {
        all.extend_from_slice(more);
    }
    Ok(all)
}

async fn list(client: &Client, as_json: bool) -> Result<()> {
    let records = records(client).await?;
    let map = client.cluster().refresh().await;
    let state = |Record { claim, oldest, .. }: &Record| match map
        .revoked
        .get(&claim.name)
        .unwrap_or(oldest)
        .max(oldest)
        .cmp(&claim.serial)
    {
        std::cmp::Ordering::Less => "rotating",
        std::cmp::Ordering::Equal => "valid",
        std::cmp::Ordering::Greater => "revoked",
    };
    if as_json {
        let rows = records.iter().map(|record @ Record { claim, since, .. }| {
            let mut row = to_json(claim);
            row["state"] = json!(state(record));
            row["since"] = json!(since.date());
            row
        });
        return Ok(output::json(&rows.collect())?);
    }
    let width = records.iter().map(|record| record.claim.name.len()).fold(4, usize::max);
    say!("{:width$}  SERIAL STATE     {:20}  ISSUER    KIND", "NAME", "SINCE")?;
    for record @ Record { claim: Claim { name, serial, power, issuer }, since, .. } in &records {
        say!(
            "{name:width$}  {serial:>6} {:9} {}  {issuer:08x}  {}",
            state(record),
            since.date(),
            kind(power)
        )?;
    }
    Ok(())
}

fn change_server_key(step: ServerStep, file: &Path) -> Result<()> {
    if step == ServerStep::New {
        return Destination::fresh(file)?.write(&Keyring::generate(rand::random()));
    }
    let key = Keyring::read(file)?.require_server()?;
    Destination::beside(file)?.write(&match step {
        ServerStep::Add => key.with_secret(rand::random())?,
        ServerStep::Use => key.using_newest()?,
        _ => key.without_older()?,
    })
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Issue { key, file, kind, root_squash } => {
            let power = match &kind.user {
                Some(written) => Power::User(user(written)?),
                None if kind.admin => Power::Admin,
                None => Power::Node { squash: root_squash },
            };
            let to = Destination::fresh(&file)?;
            make(&Reach::connect(&key.cluster).await?, key.name, KeyChange::Issue(power), to).await
        }
        Command::Rotate { key, file } => rotate(key, &file).await,
        Command::Revoke { key, old: true, .. } => revoke(key, KeyChange::RevokeOld).await,
        Command::Revoke { key, unused, .. } => revoke(key, KeyChange::Revoke { unknown: unused }).await,
        Command::List { cluster, json } => list(&Reach::connect(&cluster).await?, json).await,
        Command::Show { file, json: true } => Ok(output::json(&to_json(Keyring::read(&file)?.claim()))?),
        Command::Show { file, .. } => Ok(say!("{}: {}", text(&file), describe(&Keyring::read(&file)?))?),
        Command::Server { step, file } => change_server_key(step, &file),
    }
}
