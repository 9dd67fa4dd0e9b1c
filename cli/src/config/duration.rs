//! Durations as people write them, such as `90s` or `1h30m`. Every command reads them here.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

/// The argument of `--every`: a duration, or `never`.
#[derive(Clone)]
pub(crate) struct Interval(pub(crate) Option<Duration>);

fn units(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphabetic()).filter(|unit| !unit.is_empty())
}

pub(crate) fn parse(text: &str) -> Result<Duration> {
    ensure!(units(text).all(|unit| unit != "M"), "M could be minutes or months; write `m` or `months`");
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|cause| anyhow!("{cause}; write a time such as 90s, 1h30m or 7d"))
}

/// The smallest unit that `text` names.
pub(crate) fn smallest_unit(text: &str) -> Option<Duration> {
    units(text).filter_map(|unit| parse(&format!("1{unit}")).ok()).min()
}

impl FromStr for Interval {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        (text != "never").then(|| parse(text)).transpose().map(Self)
    }
}

#[test]
fn a_unit_that_could_be_minutes_or_months_is_refused() {
    let seconds = |text| parse(text).ok().map(|duration| duration.as_secs());
    assert_eq!(
        ["1h30m", "1H 30min", "2D", "1month"].map(seconds),
        [5400, 5400, 172_800, 2_630_016].map(Some)
    );
    assert_eq!(["1M", "1h30M", "1 M", "5", "", "1x"].map(seconds), [None; 6]);
}
