//! What one running member's tasks share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use sheen_cluster::ServerContext;
use sheen_hw::Env;
use sheen_hw::disk::Disk;
use sheen_proto::Target;
use sheen_proto::status::Condition;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use super::group::Group;
use super::network::Network;
use super::snapshot::Incoming;

pub(super) struct Host<S> {
    pub(super) node: ServerContext,
    pub(super) group: Group,
    pub(super) disk: Rc<dyn Disk>,
    /// The term, and the tasks and the service of the tenure.
    pub(super) serving: watch::Sender<Option<(u64, Env, Rc<S>)>>,
    /// Whether its group had another voter when it started.
    pub(super) had_rivals: bool,
    /// Before this, the member may still owe an earlier leader its lease.
    pub(super) votes_from: Instant,
    /// When a leader was last heard, and how far it had committed.
    pub(super) heard: Cell<Option<(Instant, u64)>>,
    /// The target for want of which this member last handed over, and when.
    pub(super) lost: Cell<Option<(Target, Instant)>>,
    pub(super) incoming: Mutex<Incoming>,
    pub(super) receiving: RefCell<Option<Condition>>,
    pub(super) installing: Cell<bool>,
}

impl<S> Host<S> {
    pub(super) fn network(&self, member: u64) -> Network {
        Network {
            node: self.node.clone(),
            target: self.group.device.target,
            member,
            own: self.group.member.clone(),
        }
    }
}
