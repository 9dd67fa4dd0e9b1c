//! Several writes to one chunk in one buffer, laid out as the OSS takes them.

use std::ops::Range;

use bytes::Bytes;
use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, intersect};

pub(crate) struct Parts {
    /// The bytes of the chunk that it holds, none of them twice. They lie packed, from the first byte on.
    ranges: Vec<Range<usize>>,
    /// From the lowest of them to the highest.
    pub(crate) extent: Range<usize>,
    buffer: IoBuf,
    /// Where in the buffer the last part ends.
    used: usize,
}

impl Parts {
    pub(crate) fn new(mut buffer: IoBuf, bytes: Range<usize>, data: &[u8]) -> Self {
        buffer[..data.len()].copy_from_slice(data);
        Self { ranges: vec![bytes.clone()], extent: bytes, buffer, used: data.len() }
    }

    /// Takes `data` for `bytes`, unless they do not fit, or overlap a part other than by carrying on the last.
    pub(crate) fn add(&mut self, bytes: &Range<usize>, data: &[u8]) -> bool {
        let lead = self.ranges[0].start % CHECKSUM_BLOCK;
        let (last, earlier) = self.ranges.split_last_mut().expect("it is never empty");
        let overlaps = |part: &Range<usize>| !intersect(part, bytes).is_empty();
        let carries_on = (last.start..=last.end).contains(&bytes.start);
        if earlier.iter().any(overlaps) || (overlaps(last) && !carries_on) {
            return false;
        }
        let at = match carries_on {
            true => self.used - (last.end - bytes.start),
            false => {
                (self.used + lead).next_multiple_of(CHECKSUM_BLOCK) + bytes.start % CHECKSUM_BLOCK - lead
            }
        };
        let end = at + data.len();
        let room = self.buffer.len().min(CHUNK - lead);
        if end > room {
            return false;
        }
        self.buffer[at..end].copy_from_slice(data);
        if carries_on {
            last.end = last.end.max(bytes.end);
        } else {
            self.buffer[self.used..at].fill(0);
            self.ranges.push(bytes.clone());
        }
        self.used = self.used.max(end);
        self.extent = self.extent.start.min(bytes.start)..self.extent.end.max(bytes.end);
        true
    }

    pub(crate) fn finish(self) -> (Vec<Range<usize>>, Bytes) {
        (self.ranges, self.buffer.freeze().slice(..self.used))
    }
}

#[cfg(test)]
mod tests {
    use sheen_hw::Env;
    use sheen_proto::checksum_block::packed;

    use super::*;

    #[tokio::test]
    async fn it_holds_the_latest_of_each_byte_that_it_took_once() {
        for seed in 0..300 {
            let env = Env::simulated(seed);
            let mut model = vec![0; 16 * CHECKSUM_BLOCK];
            let mut parts = None::<Parts>;
            let below = |bound: usize| usize::try_from(env.below(bound as u64)).unwrap();
            for value in 1..=30 {
                let start = below(14 * CHECKSUM_BLOCK);
                let bytes = start..start + 1 + below(2 * CHECKSUM_BLOCK);
                let data = vec![value; bytes.len()];
                match &mut parts {
                    None => {
                        parts = Some(Parts::new(IoBuf::zeroed(20 * CHECKSUM_BLOCK), bytes.clone(), &data))
                    }
                    Some(parts) => {
                        if !parts.add(&bytes, &data) {
                            continue;
                        }
                    }
                }
                model[bytes].fill(value);
            }
            let (extent, (ranges, data)) = parts.map(|parts| (parts.extent.clone(), parts.finish())).unwrap();
            let mut found = vec![0; model.len()];
            let lead = ranges[0].start % CHECKSUM_BLOCK;
            for (bytes, place) in ranges.iter().zip(packed(&ranges)) {
                assert!(
                    found[bytes.clone()].iter().all(|byte| *byte == 0) && intersect(bytes, &extent) == *bytes
                );
                found[bytes.clone()].copy_from_slice(&data[place.start - lead..place.end - lead]);
            }
            assert!(found == model && ranges.len() > 1, "seed {seed}");
        }
    }
}
