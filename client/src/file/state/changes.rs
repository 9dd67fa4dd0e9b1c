//! This client's changes of a file: their stamps, their job, and which of them other clients' kernels have seen.
//!
//! Each stamp is above the last, whatever the clock does.

use std::time::Duration;

use sheen_proto::Timestamp;
use sheen_proto::activity::Label;

#[derive(Default)]
pub(crate) struct Changes {
    /// The stamp of the latest write.
    stamp: Timestamp,
    /// The job that last changed the file, which is charged for what is written behind.
    job: Label,
    /// How often this client has changed the file, and how many of those changes other kernels have seen.
    count: u64,
    published: u64,
    /// Whether it is among the client's shared files.
    listed: bool,
}

impl Changes {
    pub(crate) fn stamp(&self) -> Timestamp {
        self.stamp
    }

    pub(crate) fn job(&self) -> Label {
        self.job
    }

    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    /// Later stamps must be above this one of the MDS's.
    pub(crate) fn learn_stamp(&mut self, stamp: Timestamp) {
        self.stamp = self.stamp.max(stamp);
    }

    /// Moves on to the stamp of a change that `job` is about to make.
    pub(crate) fn advance(&mut self, now: Timestamp, job: Label) {
        self.job = job.or(self.job);
        self.stamp = self.stamp.plus(Duration::from_nanos(1)).max(now);
    }

    pub(crate) fn note_unpublished(&mut self) {
        self.count += 1;
    }

    /// Whether other kernels have seen the first `count` changes.
    pub(crate) fn has_published(&self, count: u64) -> bool {
        self.published >= count
    }

    pub(crate) fn note_published(&mut self, count: u64) {
        self.published = self.published.max(count);
    }

    /// Returns whether the file has to be added to the client's shared files.
    pub(crate) fn list(&mut self) -> bool {
        !std::mem::replace(&mut self.listed, true)
    }

    /// Returns whether it is to be removed from them, since all is published.
    pub(crate) fn unlist(&mut self) -> bool {
        let done = self.published == self.count;
        self.listed &= !done;
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stamps_rise_when_the_clock_falls_behind() {
        let mut changes = Changes::default();
        changes.learn_stamp(Timestamp { secs: 9, nanos: 0 });
        changes.advance(Timestamp { secs: 5, nanos: 0 }, Label::new(b"job"));
        changes.advance(Timestamp { secs: 4, nanos: 0 }, Label::NONE);
        assert_eq!(changes.stamp(), Timestamp { secs: 9, nanos: 2 });
        assert_eq!(changes.job().as_str(), "job");
    }

    #[test]
    fn a_change_during_a_publication_keeps_the_file_listed() {
        let mut changes = Changes::default();
        changes.note_unpublished();
        assert!(changes.list());
        changes.note_unpublished();
        changes.note_published(1);
        assert!(!changes.has_published(2) && !changes.unlist() && !changes.list());
        changes.note_published(2);
        assert!(changes.unlist() && changes.list());
    }
}
