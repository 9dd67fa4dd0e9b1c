//! Sizes as people write and read them. `K` and `KiB` are powers of 1024, and `kB` powers of 1000, as on a drive's label.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const UNITS: [&str; 7] = ["", "K", "M", "G", "T", "P", "E"];

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size(pub(crate) u64);

impl Size {
    /// Rounded to one decimal, as `lfs df -h` does.
    pub(crate) fn rounded(self) -> String {
        let power = self.0.max(1).ilog2() / 10;
        format!(
            "{:.1}{}",
            self.0 as f64 / (1u64 << (10 * power)) as f64,
            if power == 0 { "B" } else { UNITS[power as usize] }
        )
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let config = parse_size::Config::new();
        let is_decimal = text.trim().ends_with(['B', 'b']);
        let parsed =
            if is_decimal { config.with_decimal() } else { config.with_binary() }.parse_size(text.trim());
        parsed.map(Self).map_err(|error| format!("\"{text}\" is not a size such as 4G or 512 MiB: {error}"))
    }
}

/// Exact, in the largest unit that allows it.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).trailing_zeros() / 10;
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power as usize])
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a size such as \"4G\", or a number of bytes")]
        enum Written {
            Bytes(u64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Bytes(bytes) => Ok(Self(bytes)),
            Written::Text(text) => text.parse().map_err(de::Error::custom),
        }
    }
}

#[test]
fn only_a_unit_as_on_a_drives_label_is_decimal() {
    let bytes = |text: &str| text.parse::<Size>().unwrap().0;
    assert_eq!(
        ["3.84TB", "4 gb", "4G", "4GiB", "512B"].map(bytes),
        [3_840_000_000_000, 4_000_000_000, 4 << 30, 4 << 30, 512]
    );
}
