//! The command line of `find`, which is not of the usual kind: `!` negates, and long options may have one dash.

use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use sheen_client::{FileKind, MdtIndex, OstIndex};
use sheen_proto::find::{Filter, Test};

use super::indexes;
use crate::config::duration;

const SIZE_UNITS: [(&str, u64); 9] = [
    ("c", 1),
    ("w", 2),
    ("b", 512),
    ("k", 1 << 10),
    ("m", 1 << 20),
    ("g", 1 << 30),
    ("t", 1 << 40),
    ("p", 1 << 50),
    ("e", 1 << 60),
];
const DAY: u64 = 24 * 3600;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Form {
    #[default]
    Lines,
    Nul,
    Json,
}

#[derive(Default)]
pub(super) struct Search {
    pub(super) paths: Vec<PathBuf>,
    pub(super) filter: Filter,
    pub(super) max_depth: Option<u32>,
    pub(super) form: Form,
}

/// How many units a value counts as.
#[derive(Clone, Copy)]
enum Counted {
    Begun,
    Completed,
    Exactly,
}

/// The values that `[+-]N[UNIT]` means.
fn range(text: &str, units: &[(&str, u64)], usual: u64, counted: Counted) -> Result<RangeInclusive<u64>> {
    let bare = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (digits, suffix) = bare.split_at(bare.find(|c: char| !c.is_ascii_digit()).unwrap_or(bare.len()));
    let unit = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(suffix)).map(|(_, unit)| *unit);
    let unit =
        unit.or(suffix.is_empty().then_some(usual)).with_context(|| format!("{suffix:?} is no unit"))?;
    let exact = digits
        .parse::<u64>()
        .ok()
        .and_then(|count| count.checked_mul(unit))
        .context("it is not a number that fits")?;
    Ok(signed(text, exact, unit, counted))
}

/// The ages in seconds that `[+-]DAYS` or `[+-]DURATION` means. They are rounded down to the smallest unit named.
fn ages(text: &str) -> Result<RangeInclusive<u64>> {
    let bare = text.strip_prefix(['+', '-']).unwrap_or(text);
    if bare.bytes().all(|byte| byte.is_ascii_digit()) {
        return range(text, &[], DAY, Counted::Completed);
    }
    let age = duration::parse(bare)?.as_secs();
    let unit = duration::smallest_unit(bare).map_or(0, |unit| unit.as_secs());
    ensure!(unit > 0, "it takes no unit below a second");
    ensure!(!bare.contains('.'), "write a fraction in a smaller unit, such as 1h30m");
    Ok(signed(text, age, unit, Counted::Completed))
}

/// The values that count as `exact` or, if `text` has a sign, as more or less.
fn signed(text: &str, exact: u64, unit: u64, counted: Counted) -> RangeInclusive<u64> {
    let (first, last) = match counted {
        Counted::Begun => (exact.saturating_sub(unit - 1), exact),
        Counted::Completed => (exact, exact.saturating_add(unit - 1)),
        Counted::Exactly => (exact, exact),
    };
    match text.as_bytes()[0] {
        b'+' => last.saturating_add(1)..=u64::MAX,
        b'-' => u64::from(first == 0)..=first.saturating_sub(1),
        _ => first..=last,
    }
}

fn test(option: &str, value: &OsStr, now: i64) -> Result<Option<Test>> {
    let text = &*value.to_string_lossy();
    Ok(Some(match option {
        "name" | "n" => Test::Name(value.as_bytes().into()),
        "type" | "t" => Test::Kind(match text {
            "f" => FileKind::File,
            "d" => FileKind::Directory,
            "l" => FileKind::Symlink,
            "p" => FileKind::Fifo,
            "s" => FileKind::Socket,
            "c" => FileKind::CharDevice,
            "b" => FileKind::BlockDevice,
            _ => bail!("it is none of f, d, l, p, s, c and b"),
        }),
        "size" | "s" => Test::Size(range(text, &SIZE_UNITS, 512, Counted::Begun)?),
        "mtime" | "M" => {
            let ages = ages(text)?;
            // What was written by a clock that is ahead is younger than anything.
            let newest =
                if text.starts_with('-') { i64::MAX } else { now.saturating_sub_unsigned(*ages.start()) };
            Test::Modified(now.saturating_sub_unsigned(*ages.end())..=newest)
        }
        "uid" | "u" => Test::Uid(range(text, &[], 1, Counted::Exactly)?),
        "gid" | "g" => Test::Gid(range(text, &[], 1, Counted::Exactly)?),
        "ost" | "obd" | "O" => Test::Ost(indexes(text, "OST")?.into_iter().map(OstIndex).collect()),
        "mdt" | "mdt-index" | "m" => Test::Mdt(indexes(text, "MDT")?.into_iter().map(MdtIndex).collect()),
        // A pool's name has no dot, so what comes before one is the file system's.
        "pool" => Test::Pool(text.rsplit('.').next().unwrap_or(text).into()),
        "stripe-count" | "c" => Test::StripeCount(range(text, &[], 1, Counted::Exactly)?),
        "stripe-size" | "S" => Test::StripeSize(range(text, &SIZE_UNITS, 1, Counted::Exactly)?),
        _ => return Ok(None),
    }))
}

impl Search {
    /// `now` is in seconds since 1970.
    pub(super) fn parse(words: &[OsString], now: i64) -> Result<Self> {
        let mut search = Self::default();
        let mut words = words.iter();
        let mut wanted = true;
        while let Some(word) = words.next() {
            let Some(option @ [_, ..]) = word.as_bytes().strip_prefix(b"-") else {
                match word == "!" {
                    true => wanted = !wanted,
                    false => search.paths.push(word.into()),
                }
                continue;
            };
            let mut halves = option.strip_prefix(b"-").unwrap_or(option).splitn(2, |byte| *byte == b'=');
            let option = String::from_utf8_lossy(halves.next().unwrap_or_default());
            let shown = word.display();
            let mut value =
                || halves.next().map(OsStr::from_bytes).or_else(|| words.next().map(OsString::as_os_str));
            match &*option {
                "not" => {
                    wanted = !wanted;
                    continue;
                }
                "print" | "P" => search.form = Form::Lines,
                "print0" | "0" => search.form = Form::Nul,
                "json" => search.form = Form::Json,
                "maxdepth" | "D" => {
                    let depth = value().and_then(|depth| depth.to_str()?.parse().ok());
                    search.max_depth = Some(depth.with_context(|| format!("{shown} needs a number"))?);
                }
                option => {
                    ensure!(
                        !matches!(test(option, OsStr::new(""), now), Ok(None)),
                        "{shown} is not supported"
                    );
                    let value = value().with_context(|| format!("{shown} needs a value"))?;
                    let test =
                        test(option, value, now).with_context(|| format!("{shown} cannot take {value:?}"))?;
                    search.filter.0.extend(test.map(|test| (test, std::mem::replace(&mut wanted, true))));
                }
            }
            ensure!(wanted, "{shown} cannot be negated");
        }
        ensure!(wanted, "nothing follows the !");
        ensure!(!search.paths.is_empty(), "name a directory to search");
        Ok(search)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_up_and_ages_round_down_as_in_find() {
        let size = |text| range(text, &SIZE_UNITS, 512, Counted::Begun).ok();
        assert_eq!(
            ["2k", "+2K", "-2k", "1", "0c"].map(size),
            [1025..=2048, 2049..=u64::MAX, 0..=1024, 1..=512, 0..=0].map(Some)
        );
        assert!(size("-0").unwrap().is_empty());
        assert_eq!(["", "+", "k", "1x", "1.5k", "99999999e"].map(size), [const { None }; 6]);
        let age = |text| ages(text).unwrap();
        assert_eq!(age("+1h30m"), 5460..=u64::MAX);
        assert!(["+1M", "1ms", "1.5h", "+"].into_iter().all(|text| ages(text).is_err()));
        assert_eq!(
            ["1", "+1", "-1", "-5m"].map(age),
            [DAY..=2 * DAY - 1, 2 * DAY..=u64::MAX, 0..=DAY - 1, 0..=299]
        );
    }
}
