//! One step of a scrub, for the command and for the MGS's schedule alike.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::scrub::{Cursor, START, Step};
use sheen_proto::status::Condition;
use sheen_proto::{Error, ReplicaIndex, Target, oss, replica};
use tokio::time::{sleep, timeout};

use crate::Cluster;

/// An OST that takes longer over one step is left out.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same for reading a replica's whole index.
const CHECK_PATIENCE: Duration = Duration::from_secs(3600);

impl Cluster {
    /// Takes the step at `from`. The first one, at `None`, checks each replica's own structures.
    pub async fn scrub(&self, target: Target, from: Option<Cursor>) -> Step {
        let mut step = Step::default();
        if let Some(from) = from {
            let answer = timeout(PATIENCE, self.call(target, Lane::Normal, &oss::Scrub { from })).await;
            match answer.unwrap_or_else(|_| Err(Error::Io("it does not answer".into()))) {
                Ok(done) => step = done,
                Err(cause) => {
                    step.findings.faults.push(format!("{target} was not scrubbed to its end: {cause}"))
                }
            }
            return step;
        }
        let replicas = self.replicas(target);
        let count = self.replicas(target).len();
        let check = async |replica: ReplicaIndex| {
            let name = if count > 1 { format!("{target}.{}", replica.0) } else { target.to_string() };
            match self.replica_health(target, replica).await.map(|health| health.condition) {
                Ok(Condition::InSync) => {}
                Ok(_) => return (true, Some(format!("{name} was not scrubbed: it is not in sync"))),
                Err(cause) => return (false, Some(format!("{name} was not scrubbed: {cause}"))),
            };
            let checked = self
                .ask(target, replica, Lane::Normal, &replica::Check, &mut None, sleep(CHECK_PATIENCE))
                .await;
            let fault = match checked {
                Ok(Ok(())) => None,
                Ok(Err(cause @ (Error::NeedsKey(_) | Error::Revoked))) => {
                    return (false, Some(format!("{name} was not scrubbed: {cause}")));
                }
                Ok(Err(cause)) => Some(format!("{name} is damaged: {cause}")),
                Err(cause) => Some(format!("{name} was not scrubbed: {cause}")),
            };
            (true, fault)
        };
        let checked = join_all(replicas.map(check)).await;
        let has_data = matches!(target, Target::Ost(_)) && checked.iter().any(|(answered, _)| *answered);
        step.next = has_data.then_some(START);
        step.findings.faults.extend(checked.into_iter().filter_map(|(_, fault)| fault));
        step
    }
}
