//! The highest epoch that a process has heard of. Every request and every answer of a target carries it, so no effect is
//! stamped with a lower epoch than its cause. An answer also carries the highest version of the map, for the same reason.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use sheen_proto::Epoch;
use sheen_proto::snapshot::Proven;

/// An answer ends with this many bytes: an epoch, its proof and a map's version, or zeros.
pub(crate) const TRAILER: usize = 20;

#[derive(Default)]
pub(crate) struct Epochs {
    known: Mutex<Proven>,
    map_version: AtomicU64,
    /// Only a server has them. It proves with the first.
    pub(crate) keys: OnceLock<Vec<[u8; 32]>>,
}

fn proven(key: &[u8; 32], epoch: Epoch) -> Option<Proven> {
    Some(Proven { epoch, proof: *blake3::keyed_hash(key, &epoch.0.to_le_bytes()).as_bytes().first_chunk()? })
}

impl Epochs {
    pub(crate) fn known(&self) -> Proven {
        *self.known.lock()
    }

    pub(crate) fn prove(&self, epoch: Epoch) -> Option<Proven> {
        proven(self.keys.get()?.first()?, epoch)
    }

    pub(crate) fn adopt(&self, heard: Proven) {
        let genuine = |keys: &Vec<_>| keys.iter().any(|key| proven(key, heard.epoch) == Some(heard));
        let mut known = self.known.lock();
        if heard.epoch > known.epoch && self.keys.get().is_none_or(genuine) {
            *known = self.prove(heard.epoch).unwrap_or(heard);
        }
    }

    pub(crate) fn map_version(&self) -> u64 {
        self.map_version.load(Ordering::Relaxed)
    }

    pub(crate) fn hear_of_map(&self, version: u64) {
        // Nearly every answer repeats the version, and a load spares the other cores' caches.
        if version > self.map_version() {
            self.map_version.fetch_max(version, Ordering::Relaxed);
        }
    }

    pub(crate) fn append_to(&self, answer: &mut Vec<u8>) {
        let Proven { epoch, proof } = self.known();
        answer.extend(epoch.0.to_le_bytes().into_iter().chain(proof).chain(self.map_version().to_le_bytes()));
    }

    /// Adopts the epoch that `answer` ends with, and returns the rest.
    pub(crate) fn take_from<'a>(&self, answer: &'a [u8]) -> &'a [u8] {
        let Some((rest, &map_version)) = answer.split_last_chunk() else { return &[] };
        let Some((body, &[a, b, c, d, proof @ ..])) = rest.split_last_chunk::<12>() else { return &[] };
        self.hear_of_map(u64::from_le_bytes(map_version));
        self.adopt(Proven { epoch: Epoch(u32::from_le_bytes([a, b, c, d])), proof });
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_passes_an_epoch_on_and_cannot_invent_one() {
        let [first, second, client] = [(); 3].map(|()| Epochs::default());
        [&first, &second].into_iter().for_each(|server| server.keys.set(vec![[1; 32]]).unwrap());
        first.adopt(first.prove(Epoch(7)).unwrap());
        let mut answer = vec![1, 2];
        first.append_to(&mut answer);
        assert_eq!(client.take_from(&answer), [1, 2]);
        second.adopt(Proven { epoch: Epoch(8), ..client.known() });
        assert_eq!(second.known().epoch, Epoch(0));
        second.adopt(client.known());
        assert_eq!(second.known().epoch, Epoch(7));
    }
}
