//! The start of a term: whatever operation any replica has, all are given. Nothing is rolled back.
//!
//! An operation that some replica lacks never gave up its range lock, so nothing has overwritten its data.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use sheen_proto::mgs::Reshape;
use sheen_proto::{Error, Result};

use super::Term;
use super::copy::Place;
use super::peer::{Begin, LoggedOp, Standing};
use crate::store::runs::within;
use crate::store::{Op, Step, Version};

/// How many operations are passed on at once.
const AT_ONCE: usize = 32;

impl Term {
    pub(super) async fn standing_of(&self, place: Place<'_>) -> Result<Standing> {
        let floor = self.site.store.floor();
        match place {
            Some(link) => self.call(link, Begin { floor }).await,
            None => self.standing(floor).await,
        }
    }

    pub(super) async fn reconcile(&self) -> Result<()> {
        let outcome = async {
            let asked = join_all(self.members().map(|place| self.standing_of(place))).await;
            let all: Vec<_> = self.members().zip(asked.into_iter().collect::<Result<Vec<_>>>()?).collect();
            let standings = || all.iter().map(|(_, standing)| standing);
            let shared = standings().map(|standing| standing.newest_shared).max().unwrap_or_default();
            let floor = standings().map(|standing| standing.floor).max().unwrap_or_default();
            let lacks = |standing: &Standing| {
                standing.newest < shared || standing.dropped.is_some_and(|dropped| dropped <= floor)
            };
            if let Some((stale, _)) = all.iter().find(|(_, standing)| all.len() > 1 && lacks(standing)) {
                let replica = stale.map_or(self.site.device.replica, |link| link.replica);
                tracing::warn!(
                    "{}.{} lacks writes that it had, and is to be resynced",
                    self.site.device.target,
                    replica.0
                );
                self.reshape(replica, Reshape::Distrust).await;
                return self.until(|| false).await;
            }
            self.site.store.limit_to(standings().map(|standing| standing.capacity));
            let versions: BTreeSet<_> =
                standings().flat_map(|standing| standing.logged_ops.keys().copied()).collect();
            let unsettled: Vec<_> = versions.into_iter().filter(|version| *version > floor).collect();
            for some in unsettled.chunks(AT_ONCE) {
                join_all(some.iter().map(|version| self.roll_forward(*version, floor, &all)))
                    .await
                    .into_iter()
                    .collect::<Result<()>>()?;
            }
            Result::<()>::Ok(())
        };
        let outcome = outcome.await;
        self.check_alive()?;
        outcome.inspect_err(|cause| self.site.store.fail(cause.clone()))?;
        self.finish_reconciling();
        Ok(())
    }

    async fn roll_forward(
        &self,
        version: Version,
        floor: Version,
        all: &[(Place<'_>, Standing)],
    ) -> Result<()> {
        let has = |(_, standing): &&(Place<'_>, Standing)| standing.logged_ops.get(&version).copied();
        let lacking: Vec<_> = all.iter().filter(|member| has(member) != Some(true)).collect();
        let Some(&(holder, _)) = all.iter().find(|member| has(member).is_some() && !lacking.is_empty())
        else {
            return Ok(());
        };
        let (step, logged_op): (Step, Op) = match holder {
            Some(link) => self.call(link, LoggedOp { version }).await?,
            None => self.logged_op(version)?,
        };
        let step = Step { version, floor, ..step };
        let (op, data) = match logged_op {
            _ if !logged_op.is_sound() => {
                return Err(Error::Io("a replica's tail holds an impossible operation".into()));
            }
            Op::Write { object, chunk, pieces, source, .. } => {
                let ranges = || pieces.iter().map(|(run, _)| &run.bytes);
                let hull = ranges()
                    .cloned()
                    .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                    .unwrap_or_default();
                let holders = all.iter().filter(|member| has(member).is_some()).map(|(place, _)| *place);
                let image = self.best_image(holders, (object, chunk), &hull).await?;
                let runs = ranges().flat_map(|bytes| within(&image.runs, bytes)).collect();
                self.write_of((object, chunk), &image, runs, Vec::new(), source).await
            }
            other => (other, Bytes::new()),
        };
        let op = Rc::new(op);
        join_all(lacking.iter().map(|(place, _)| self.give(*place, step, &op, &data)))
            .await
            .into_iter()
            .collect()
    }
}
