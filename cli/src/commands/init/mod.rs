//! `sheen init`: from one description to the configuration and the keys of every host.

mod description;
mod folder;
mod placement;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use sheen_cluster::keys::{Claim, Keyring, Power};
use sheen_cluster::{MgsList, Source};
use sheen_proto::Target;

use self::description::{Description, Kind, Listed, Server};
use self::folder::{Folder, SERVER_KEY, State};
use self::placement::Placed;
use crate::config::size::Size;
use crate::config::{DeviceConfig, NodeConfig, require};
use crate::output::{self, say, text};

/// The name of the administrator's key.
const ADMIN: &str = "admin";
/// Where Prometheus is told to find each client's mount.
const MOUNT_METRICS_PORT: u16 = 9878;
const HEADING: &str = "# `sheen init` wrote this, and will write over it. Change the description instead.\n";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The hosts, with their NIDs and devices
    #[arg(value_name = "CLUSTER.toml")]
    description: PathBuf,
    /// A new folder, or that of an earlier run to add to its file system
    #[arg(value_name = "OUT")]
    folder: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Plan {
    description: Description,
    state: State,
    mgs: MgsList,
    key: Keyring,
}

fn client_key(host: &str) -> String {
    format!("hosts/{host}/client.key")
}

/// Refuses a host's copy of the server key that has been rotated in place of the original, which is about to replace it.
fn check_copy(folder: &Folder, host: &str, original: &Keyring) -> Result<()> {
    let path = folder.join(&format!("hosts/{host}/{SERVER_KEY}"));
    let original_path = folder.join(SERVER_KEY);
    let changed = |path: &Path| path.metadata().and_then(|found| found.modified()).ok();
    let Ok(copy) = Keyring::read(&path) else { return Ok(()) };
    let has_more = copy.fingerprints().iter().any(|secret| !original.fingerprints().contains(secret));
    // An older copy has the secret that the original has since dropped.
    ensure!(
        !has_more || changed(&path) < changed(&original_path),
        "{} has a secret that {} lacks, and would be written over; copy it there, or remove it",
        text(&path),
        text(&original_path)
    );
    Ok(())
}

impl Plan {
    /// It writes nothing.
    fn make(
        description: Description,
        source: &Source,
        folder: &Folder,
        earlier: Option<State>,
    ) -> Result<Self> {
        let key = match earlier.is_some() || folder.join(SERVER_KEY).try_exists()? {
            true => Keyring::read(&folder.join(SERVER_KEY))?.require_server()?,
            false => Keyring::generate(rand::random()),
        };
        description.server.iter().try_for_each(|server| check_copy(folder, &server.host, &key))?;
        let mut state = earlier.unwrap_or_else(|| State::new(&description.name));
        require!(
            state.name == description.name,
            source,
            "name",
            "that folder is for the file system {:?}",
            state.name
        );
        state.placed = placement::extend(&state.placed, &description, source)?;
        let mut copies = BTreeMap::<_, u8>::new();
        for placed in state.placed.iter().filter(|placed| placed.kind == Kind::Ost) {
            *copies.entry(placed.target()).or_default() +=
                u8::from(!state.placed.iter().any(|other| other.relieves(placed)));
        }
        for (ost, count) in copies {
            let enough = description.min_replicas.is_none_or(|least| count >= least);
            require!(
                enough,
                source,
                "min_replicas",
                "{ost} has {count} replicas, so writes to it would wait for ever"
            );
        }
        for (at, client) in description.client.iter().enumerate() {
            let host = &client.host;
            let file = folder.join(&client_key(&client.host));
            require!(
                !file.try_exists()?
                    || Keyring::read(&file)?.claim().power == (Power::Node { squash: client.root_squash }),
                source,
                format!("client.{at}.root_squash"),
                "the key of {host} has another `root_squash`; `sheen key revoke` it, and `sheen key issue` a new {}",
                text(&file)
            );
        }
        // The founders come first, in the order of their replicas.
        let members = state.placed.iter().filter(|placed| placed.kind == Kind::Mgt);
        let nids = |member: &Placed| {
            Some(description.server.iter().find(|server| server.host == member.host)?.nids.clone())
        };
        let mgs = MgsList::new(members.filter_map(nids).collect()).map_err(anyhow::Error::msg)?;
        Ok(Self { description, state, mgs, key })
    }

    fn held(&self, listed: &Listed<'_>) -> Option<&Placed> {
        self.state.placed.iter().find(|placed| placed.is_on(listed))
    }

    /// Nothing, if the server has only spare devices.
    fn node(&self, server: &Server) -> Option<NodeConfig> {
        let of_kind = |kind| -> Vec<_> {
            let own =
                self.description.devices().filter(|listed| listed.host == server.host && listed.kind == kind);
            let table = |listed: Listed<'_>| {
                let placed = self.held(&listed)?;
                // A server does without a device only if it knows that not to be the only copy.
                let has_grown = || {
                    self.state.placed.iter().any(|other| other.target() == placed.target() && other != placed)
                };
                let replicas = placed.replicas.filter(|count| *count > 1 || !has_grown());
                Some(DeviceConfig {
                    index: placed.index,
                    replica: Some(placed.replica),
                    // The MGT takes its own from `mgs`, which changes as members come and go.
                    replicas: replicas.filter(|_| kind != Kind::Mgt),
                    joins: replicas.is_none(),
                    path: placed.path.clone(),
                    size: listed.device.size,
                    nfs: listed.device.nfs,
                })
            };
            own.filter_map(table).collect()
        };
        let config = NodeConfig {
            name: self.state.name.clone(),
            id: self.state.id.clone(),
            mgs: self.mgs.clone(),
            key_file: SERVER_KEY.into(),
            listen: Some(server.nids.clone()),
            rdma_only: self.description.rdma_only,
            min_replicas: self.description.min_replicas,
            pid_file: None,
            metrics: Some(server.metrics()),
            nfs: server.nfs,
            export: self.description.export.clone(),
            mgt: of_kind(Kind::Mgt).pop(),
            mdt: of_kind(Kind::Mdt),
            ost: of_kind(Kind::Ost),
        };
        (config.devices().next().is_some() || config.nfs.is_some()).then_some(config)
    }

    fn client(&self, key_file: &str) -> Result<String> {
        Ok(HEADING.to_owned() + &crate::config::client_text(&self.mgs, key_file, self.description.rdma_only)?)
    }

    /// A key that is there stays, since it may have been rotated.
    fn issue(&self, folder: &Folder, file: &str, name: &str, power: Power) -> Result<bool> {
        Ok(!folder.join(file).try_exists()?
            && folder.write(file, 0o600, &self.key.issue(Claim::new(name, 1, power)).to_text())?)
    }

    /// Returns the hosts whose files have changed.
    fn write(&self, folder: &Folder) -> Result<BTreeSet<&str>> {
        let Description { server: servers, client: clients, .. } = &self.description;
        let key = self.key.to_text();
        folder.write(SERVER_KEY, 0o600, &key)?;
        folder.keep(&self.state)?;
        self.issue(folder, "admin.key", ADMIN, Power::Admin)?;
        folder.write("admin.toml", 0o644, &self.client("admin.key")?)?;
        let mut changed = BTreeSet::new();
        let mut targets = Vec::new();
        for (server, config) in servers.iter().filter_map(|server| Some((server, self.node(server)?))) {
            let host = &*server.host;
            let contents = HEADING.to_owned() + &toml::to_string(&config)?;
            let new_key = folder.write(&format!("hosts/{host}/{SERVER_KEY}"), 0o600, &key)?;
            changed.extend(
                (folder.write(&format!("hosts/{host}/node.toml"), 0o644, &contents)? || new_key)
                    .then_some(host),
            );
            targets.push(json!({ "targets": [server.scraped_at()], "labels": { "host": host } }));
        }
        for client in clients {
            let host = &*client.host;
            let power = Power::Node { squash: client.root_squash };
            let new_key = self.issue(folder, &client_key(host), host, power)?;
            let new_file =
                folder.write(&format!("hosts/{host}/client.toml"), 0o644, &self.client("client.key")?)?;
            changed.extend((new_key || new_file).then_some(host));
            targets.push(
                json!({ "targets": [format!("{host}:{MOUNT_METRICS_PORT}")], "labels": { "host": host } }),
            );
        }
        folder.write("targets.json", 0o644, &format!("{:#}\n", json!(targets)))?;
        Ok(changed)
    }

    /// For each target whose devices are known to differ in size, the bytes that the smallest leaves unused on the others.
    fn waste(&self) -> Vec<(Target, Size)> {
        let mut sizes = BTreeMap::<_, Vec<u64>>::new();
        for listed in self.description.devices() {
            let staying =
                self.held(&listed).filter(|held| !self.state.placed.iter().any(|other| other.relieves(held)));
            if let (Some(held), Some(size)) = (staying, listed.device.size) {
                sizes.entry(held.target()).or_default().push(size.0);
            }
        }
        let unused = |sizes: &[u64]| {
            sizes.iter().map(|size| size - sizes.iter().min().unwrap_or(size)).fold(0, u64::saturating_add)
        };
        sizes
            .into_iter()
            .map(|(target, sizes)| (target, Size(unused(&sizes))))
            .filter(|(_, waste)| waste.0 > 0)
            .collect()
    }

    fn report(&self, earlier: &[Placed], changed: &BTreeSet<&str>, as_json: bool) -> Result<()> {
        let rows = self.description.devices().map(|listed| {
            let held = self.held(&listed);
            let is_relieved = |held: &Placed| self.state.placed.iter().any(|other| other.relieves(held));
            let state = match held {
                None => "spare",
                Some(held) if is_relieved(held) => "leaving",
                Some(held) if earlier.contains(held) => "kept",
                Some(held) if earlier.iter().any(|other| other.is_same_replica(held)) => "swapped",
                Some(held) if held.replicas.is_none() => "joining",
                Some(_) => "new",
            };
            (listed.host, text(&listed.device.path), held.map(Placed::name), state)
        });
        let rows: Vec<_> = rows.collect();
        if as_json {
            let device = |(host, path, replica, state): &_| json!({ "host": host, "path": path, "replica": replica, "state": state });
            let name = &self.state.name;
            let id = &self.state.id;
            let devices = rows.iter().map(device).collect::<Vec<_>>();
            let wasted: BTreeMap<_, _> =
                self.waste().into_iter().map(|(target, waste)| (target.to_string(), waste.0)).collect();
            return Ok(output::json(
                &json!({ "name": name, "id": id, "devices": devices, "changed": changed, "wasted_bytes": wasted }),
            )?);
        }
        let width = rows.iter().map(|row| row.0.len()).fold(4, usize::max);
        say!("{:width$}  {:10}  {:7}  DEVICE", "HOST", "REPLICA", "STATE")?;
        for (host, path, replica, state) in &rows {
            say!("{host:width$}  {:10}  {state:7}  {path}", replica.as_deref().unwrap_or("-"))?;
        }
        if rows.iter().any(|row| row.2.is_none()) {
            say!("A spare device waits for free ones on enough other hosts to hold the other replicas.")?;
        }
        if rows.iter().any(|row| row.3 == "swapped") {
            say!("Where a swapped device is a new disk, run `sheen replace`. Then restart its server.")?;
        }
        for (target, waste) in self.waste() {
            say!(
                "The devices of {target} differ in size, and it holds only what the smallest does: {} is wasted.",
                waste.rounded()
            )?;
        }
        match Vec::from_iter(changed.iter().copied()).join(" ") {
            hosts if hosts.is_empty() => say!("No host's files have changed."),
            hosts => say!("Copy hosts/HOST to /etc/sheen/{} on: {hosts}", self.state.name),
        }?;
        Ok(())
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let source = Source::read(&arguments.description)?;
    let description = Description::parse(&source)?;
    ensure!(!arguments.folder.is_file(), "{} is a file; OUT is a folder", text(&arguments.folder));
    let folder = Folder::lock(&arguments.folder)?;
    let state = folder.state(&arguments.description)?;
    let earlier = state.as_ref().map(|state| state.placed.clone()).unwrap_or_default();
    let plan = Plan::make(description, &source, &folder, state)?;
    plan.report(&earlier, &plan.write(&folder)?, arguments.json)
}
