//! The encoding of all that a device holds: rows, journal records and commands, each of a type with a version.
//!
//! Version 1 is plain `postcard`. A later version has [`TAG`] and its number in front. `postcard` never starts a number
//! or a variant with those bytes, so a stored type must start with one of these.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_proto::small::Contents;
use sheen_proto::{Epoch, Error, Result};

/// A zero with a needless second byte.
const TAG: [u8; 2] = [0x80, 0];

/// A type that a device holds. Only the crate that declares a type can say so, which keeps messages off the disk.
pub trait Stored: Serialize + DeserializeOwned {
    /// The version that is written. It rises with any change but a new last variant, also of a type within.
    const VERSION: u8 = 1;

    /// Reads a value of another version from the front of `bytes`, and returns the rest too.
    fn convert(version: u8, bytes: &[u8]) -> Result<(Self, &[u8])> {
        let _ = bytes;
        Err(Error::Io(format!(
            "a stored value has version {version}, and this release reads {}",
            Self::VERSION
        )))
    }
}

/// Reads any row, for a caller that wants only its key.
impl Stored for () {
    fn convert(_: u8, _: &[u8]) -> Result<(Self, &[u8])> {
        Ok(((), &[]))
    }
}

impl Stored for u64 {}
impl Stored for Vec<u8> {}
impl Stored for Option<Bytes> {}
impl Stored for Epoch {}
impl Stored for Contents {}

/// Encodes a value in its type's version.
pub fn encode<T: Stored>(value: &T) -> Vec<u8> {
    match T::VERSION {
        1 => sheen_proto::encode(value),
        version => sheen_proto::encode(&(TAG, version, value)),
    }
}

/// Decodes what [`encode`] made, in this release or an earlier one.
pub fn decode<T: Stored>(bytes: &[u8]) -> Result<T> {
    take(bytes).map(|(value, _)| value)
}

/// As [`decode`], for the front of `bytes`. It returns the rest too.
pub fn take<T: Stored>(bytes: &[u8]) -> Result<(T, &[u8])> {
    let (version, body) = match bytes.strip_prefix(&TAG) {
        Some([version, body @ ..]) => (*version, body),
        _ => (1, bytes),
    };
    if version != T::VERSION {
        return T::convert(version, body);
    }
    postcard::take_from_bytes(body).map_err(|error| Error::Io(format!("undecodable bytes: {error}")))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Widened {
        old: u64,
        new: bool,
    }

    impl Stored for Widened {
        const VERSION: u8 = 2;

        fn convert(version: u8, bytes: &[u8]) -> Result<(Self, &[u8])> {
            assert_eq!(version, 1);
            take(bytes).map(|(old, rest)| (Self { old, new: false }, rest))
        }
    }

    #[test]
    fn a_later_version_reads_the_earlier_and_the_earlier_refuses_the_later() {
        // The encodings of these come nearest to the tag.
        for old in [0u64, 128, 1 << 14, u64::MAX] {
            let newer = Widened { old, new: true };
            let both = [encode(&old), encode(&newer)].concat();
            let (first, rest) = take::<Widened>(&both).unwrap();
            assert_eq!(first, Widened { old, new: false });
            assert_eq!(decode(rest), Ok(newer));
            assert!(decode::<u64>(rest).unwrap_err().to_string().contains("has version 2"));
            assert_eq!(decode(rest), Ok(()));
        }
    }
}
