//! The argument of `--every`: a time such as `14d`, or `never`.

use std::str::FromStr;
use std::time::Duration;

#[derive(Clone)]
pub(crate) struct Interval(pub(crate) Option<Duration>);

impl FromStr for Interval {
    type Err = humantime::DurationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (text != "never").then(|| humantime::parse_duration(text)).transpose().map(Self)
    }
}
