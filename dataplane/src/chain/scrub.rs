//! One step of a scrub: every replica verifies the same chunks, and the head repairs what is damaged.

use futures_util::future::join_all;
use sheen_proto::checksum_block::CHUNK;
use sheen_proto::scrub::{Cursor, Findings, START, Step};
use sheen_proto::{Epoch, Result};

use super::Term;
use super::copy::Place;
use super::peer::Verify;
use crate::store::runs::{Tag, select};
use crate::store::{Footprint, Listed, Page};

/// A step ends once it has taken this much data.
const STEP_BYTES: u64 = 32 << 20;

impl Term {
    pub(crate) async fn scrub(&self, from: Cursor) -> Result<Step> {
        let listed = if from.0.ver == 0 { Listed::Chunks } else { Listed::ChunkVersions };
        let Page { rows, next } =
            self.site.store.page(listed, from).await.map_err(|cause| self.site.unreadable(cause))?;
        let next = next.or((listed == Listed::Chunks).then_some((START.0.at(Epoch(1)), 0)));
        let mut step = Step { next, ..Step::default() };
        let mut chunks = Vec::new();
        let mut bytes = 0;
        for (at, (_, len)) in rows {
            if bytes >= STEP_BYTES {
                step.next = Some(at);
                break;
            }
            chunks.push(at);
            bytes += len;
        }
        let verify = async |place: Place<'_>| match place {
            Some(link) => self.call(link, Verify { chunks: chunks.clone() }).await,
            None => self.verify(&chunks).await,
        };
        let verdicts = async {
            join_all(self.members().map(verify)).await.into_iter().collect::<Result<Vec<Vec<bool>>>>()
        };
        let verdicts = self.paced(verdicts).await?;
        step.findings.checked_bytes = bytes * verdicts.len() as u64;
        for (number, at) in chunks.iter().enumerate() {
            if verdicts.iter().any(|damaged| damaged.get(number) != Some(&false)) {
                self.mend(*at, &mut step.findings).await?;
            }
        }
        Ok(step)
    }

    async fn mend(&self, at: Cursor, findings: &mut Findings) -> Result<()> {
        let (object, chunk) = at;
        let _range_lock = self.lock_range(Footprint::in_chunk(object, chunk, Some(0..CHUNK))).await;
        let images = join_all(self.members().map(|place| self.image(place, at, &(0..CHUNK)))).await;
        let images = images.into_iter().collect::<Result<Vec<_>>>()?;
        let mut best = images[0].clone();
        images[1..].iter().for_each(|other| best.patch(other));
        for (place, image) in self.members().zip(&images) {
            let ranges = select(&image.runs, &best.runs, |own, best| own == Some(Tag::LOST) && best != own);
            self.copy(place, at, &best, &ranges).await?;
            findings.repaired_bytes += ranges.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
        }
        if best.is_damaged() {
            findings.lost.extend(self.site.store.file_of(object).await?);
        }
        Ok(())
    }
}
