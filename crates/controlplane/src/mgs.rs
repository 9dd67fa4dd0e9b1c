//! The management server, which owns the cluster map.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use sheen_cluster::{Node, reply, unpack};
use sheen_hw::disk::Disk;
use sheen_lnet::{MAX_REPLY, Nids, Request, Role, Server};
use sheen_proto::map::{Chain, ClusterMap, MAX_MDTS, MAX_OSTS, Replica};
use sheen_proto::{Error, MdtIndex, OstIndex, Result, Target, decode, encode, mgs};
use sheen_volume::{Key, Superblock};

use crate::raft::{Group, Rows};

/// The only row.
const MAP: u8 = b'm';

/// A management server that is listening.
pub struct Mgs {
    node: Node,
    server: Server,
}

#[derive(Serialize, Deserialize)]
enum Command {
    Register { target: Target, replica: Replica },
}

fn stored_map(rows: &Rows) -> Result<ClusterMap> {
    Ok(rows.get(&Key::new(MAP))?.unwrap_or_default())
}

fn apply(rows: &Rows, command: &[u8]) -> Result<Vec<u8>> {
    let (Command::Register { target, replica }, mut map) = (decode(command)?, stored_map(rows)?);
    let chain =
        map.targets.entry(target).or_insert_with(|| Chain { version: 1, replicas: vec![replica.clone()] });
    let known = chain.replicas.iter_mut().find(|known| known.volume == replica.volume);
    // Serving an empty device in place of the real one would turn its data into holes.
    *known.ok_or_else(|| Error::invalid(format!("{target} already lives on another device")))? = replica;
    map.version += 1;
    if encode(&map).len() > MAX_REPLY - 1024 {
        return Err(Error::invalid(format!(
            "{target} does not fit in the cluster map, which is limited to {MAX_REPLY} bytes"
        )));
    }
    rows.put(Key::new(MAP), &map);
    Ok(encode(&()))
}

impl Mgs {
    /// Listens at `nids`.
    pub fn bind(node: Node, nids: &Nids) -> Result<Self> {
        Ok(Self { server: node.bind(nids)?, node })
    }

    /// Serves the MGT on `disk` until `stop` completes or the device fails.
    pub async fn run(
        self,
        superblock: Superblock,
        disk: Rc<dyn Disk>,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let Self { node, server } = self;
        let env = node.env.clone();
        let serve = async |group: Group| {
            let _serving = env.local_task(server.serve(move |request| {
                let Some((request, (), envelope)) =
                    unpack(request, |target| (target == Target::Mgt).then_some(()))
                else {
                    return;
                };
                node.env.spawn_local(handle(node.clone(), group.clone(), request, envelope.request));
            }));
            stop.await;
            Ok(())
        };
        Group::run(&env, (&superblock, disk), apply, serve).await
    }
}

async fn handle(node: Node, group: Group, request: Request, asked: mgs::Request) {
    match asked {
        mgs::Request::Health => reply(request, &Ok(group.health())),
        mgs::Request::Map { known_version } => {
            let map = group.catch_up().await.and_then(|()| stored_map(group.rows()));
            // The stored version starts at 0, and a caller that knows nothing must still learn the name.
            let map = map.map(|map| ClusterMap { version: map.version + 1, name: node.identity.name, ..map });
            reply(request, &map.map(|map| Some(map).filter(|map| map.version > known_version)));
        }
        mgs::Request::Register { target, cluster, replica } => {
            let answer = match target {
                _ if request.role() != Role::Server => Err(Error::NotPermitted),
                _ if cluster != node.identity.id => {
                    Err(Error::invalid(format!("{target} belongs to another file system")))
                }
                Target::Mdt(MdtIndex(..MAX_MDTS)) | Target::Ost(OstIndex(..MAX_OSTS)) => {
                    group.propose::<()>(&Command::Register { target, replica }).await
                }
                _ => {
                    Err(Error::invalid(format!("{target} cannot be registered: its index is over the limit")))
                }
            };
            reply(request, &answer);
        }
    }
}
