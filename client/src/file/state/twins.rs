//! Twins: copies of the pages that a kernel has been given. No I/O.
//!
//! A kernel writes back whole pages. Only the bytes that differ from the twin were stored by this host, and the others
//! may have been changed elsewhere since. A twin outlives its page, since before Linux 6.16 a page can be dropped while
//! its write-back is still on the way to the mount.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// No kernel's page is smaller.
const PAGE: usize = 4096;

struct Twin {
    data: Box<[u8; PAGE]>,
    /// When the kernel was given the page, on the clock of its [`Twins`].
    given: u64,
}

pub(crate) struct Twins {
    pages: BTreeMap<u64, Twin>,
    clock: u64,
    /// The memory that all of a client's twins take.
    total_bytes: Arc<AtomicUsize>,
}

/// Each page that `len` bytes from `offset` touch, with their place in it and among themselves.
fn pages(offset: u64, len: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>, usize)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset.checked_add(done as u64).filter(|_| done < len)?;
        let start = usize::try_from(at % PAGE as u64).expect("within a page");
        let page = (at / PAGE as u64, start..PAGE.min(start + len - done), done);
        done += page.1.len();
        Some(page)
    })
}

impl Twins {
    pub(crate) fn new(total_bytes: Arc<AtomicUsize>) -> Self {
        Self { pages: BTreeMap::new(), clock: 0, total_bytes }
    }

    /// Notes what the kernel now has at `offset`. Of a page that has no twin, that must be all.
    pub(crate) fn give(&mut self, offset: u64, data: &[u8]) {
        self.clock += 1;
        for (number, within, from) in pages(offset, data.len()) {
            if within.len() == PAGE && !self.pages.contains_key(&number) {
                self.pages.insert(number, Twin { data: Box::new([0; PAGE]), given: 0 });
                self.total_bytes.fetch_add(PAGE, Ordering::Relaxed);
            }
            if let Some(twin) = self.pages.get_mut(&number) {
                twin.data[within.clone()].copy_from_slice(&data[from..][..within.len()]);
                twin.given = self.clock;
            }
        }
    }

    /// Takes in `data` as it is written back, and returns what it replaces, unless none of it has a twin. Where there is
    /// none, every byte counts as changed.
    pub(crate) fn exchange(&mut self, offset: u64, data: &[u8]) -> Option<Vec<u8>> {
        let mut old: Option<Vec<u8>> = None;
        for (number, within, from) in pages(offset, data.len()) {
            if let Some(twin) = self.pages.get_mut(&number) {
                let old = old.get_or_insert_with(|| data.iter().map(|byte| !byte).collect());
                old[from..][..within.len()].copy_from_slice(&twin.data[within.clone()]);
                twin.data[within.clone()].copy_from_slice(&data[from..][..within.len()]);
            }
        }
        old
    }

    /// The kernel has none of these pages, and is about to get ones that need no twins.
    pub(crate) fn forget(&mut self, offset: u64, len: usize) {
        let dropped = pages(offset, len).filter(|(number, ..)| self.pages.remove(number).is_some()).count();
        self.total_bytes.fetch_sub(dropped * PAGE, Ordering::Relaxed);
    }

    pub(crate) fn now(&self) -> u64 {
        self.clock
    }

    /// The kernel has dropped, and written back, all that it had been given by `time`.
    pub(crate) fn drop_until(&mut self, time: u64) {
        let dropped = self.pages.extract_if(.., |_, twin| twin.given <= time).count();
        self.total_bytes.fetch_sub(dropped * PAGE, Ordering::Relaxed);
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        self.drop_until(u64::MAX);
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::oss::Mask;

    use super::*;

    #[test]
    fn only_what_was_stored_since_the_last_write_back_is_selected() {
        let total = Arc::<AtomicUsize>::default();
        let mut twins = Twins::new(total.clone());
        let mut pages = vec![7; 3 * PAGE];
        assert_eq!(twins.exchange(0, &pages), None);
        twins.give(0, &pages[..PAGE]);
        let first_given = twins.now();
        twins.give(PAGE as u64, &pages[..PAGE]);
        let mut selected = |pages: &[u8]| {
            let mask = Mask::of_changes(&twins.exchange(0, pages).unwrap(), pages);
            (0..pages.len()).filter(|at| mask.selects(*at)).collect::<Vec<_>>()
        };
        pages[PAGE - 1..=PAGE].fill(8);
        assert_eq!(selected(&pages[..2 * PAGE - 5]), [PAGE - 1, PAGE]);
        assert_eq!(selected(&pages), Vec::from_iter(2 * PAGE..3 * PAGE));
        twins.drop_until(first_given);
        assert_eq!(total.load(Ordering::Relaxed), PAGE);
        drop(twins);
        assert_eq!(total.load(Ordering::Relaxed), 0);
    }
}
