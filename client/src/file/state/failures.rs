//! The writes that have been lost. The count never falls, so each handle and call can tell which ones are news to it.

use sheen_proto::Error;

#[derive(Default)]
pub(crate) struct Failures {
    /// How many writes have been lost, and why the last one was.
    last: Option<(u64, Error)>,
}

impl Failures {
    pub(crate) fn count(&self) -> u64 {
        self.last.as_ref().map_or(0, |(count, _)| *count)
    }

    pub(crate) fn note(&mut self, error: Error) {
        self.last = Some((self.count() + 1, error));
    }

    /// The count and the last cause, if there are more than have been `seen`.
    pub(crate) fn since(&self, seen: u64) -> Option<(u64, Error)> {
        self.last.clone().filter(|(count, _)| *count > seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_cause_is_news_until_it_has_been_seen() {
        let mut failures = Failures::default();
        assert_eq!(failures.since(0), None);
        failures.note(Error::NoSpace);
        failures.note(Error::Evicted);
        assert_eq!(failures.since(1), Some((2, Error::Evicted)));
        assert_eq!(failures.since(2), None);
    }
}
