//! Reading the index ahead. Rows that were written together lie on neighbouring pages, and are often read together.

use std::collections::VecDeque;
use std::sync::Arc;

use sheen_hw::IoBuf;

/// Pages in a window, which starts at a multiple of this.
pub(crate) const WINDOW: u64 = 32;
/// How many windows are remembered.
const REMEMBERED: usize = 32;
/// A window is read whole once this many of its pages have been read one by one.
const MISSES: u8 = 2;

/// What to do about a page.
pub(crate) enum Advice {
    Take(Arc<IoBuf>),
    ReadWindow,
    ReadPage,
}

/// The latest windows to be missed, each with how often, and its pages once it has been read.
#[derive(Default)]
pub(crate) struct Ahead(VecDeque<(u64, u8, Option<Arc<IoBuf>>)>);

impl Ahead {
    pub(crate) fn advise(&mut self, page: u64) -> Advice {
        match self.0.iter_mut().find(|(window, ..)| *window == page / WINDOW) {
            Some((.., Some(pages))) => return Advice::Take(pages.clone()),
            Some((_, MISSES, _)) => return Advice::ReadWindow,
            Some((_, misses, _)) => *misses += 1,
            None => {
                self.0.truncate(REMEMBERED - 1);
                self.0.push_front((page / WINDOW, 1, None));
            }
        }
        Advice::ReadPage
    }

    /// Keeps a window that was advised, unless a page of it has been written since.
    pub(crate) fn keep(&mut self, page: u64, pages: &Arc<IoBuf>) {
        let advised =
            self.0.iter_mut().find(|(window, misses, _)| (*window, *misses) == (page / WINDOW, MISSES));
        advised.into_iter().for_each(|(.., kept)| *kept = Some(pages.clone()));
    }

    pub(crate) fn forget(&mut self, page: u64) {
        self.0.retain(|(window, ..)| *window != page / WINDOW);
    }
}
