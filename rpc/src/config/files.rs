//! Reading the files that say how to reach a file system.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use sheen_proto::{Error, Result};

/// Far above any real configuration, and it stops a mistyped path from reading a whole disk image.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let refuse =
        |cause: &dyn std::fmt::Display| Error::invalid(format!("cannot read {}: {cause}", path.display()));
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| refuse(&error))?;
    if text.len() as u64 > MAX_FILE_BYTES { Err(refuse(&"it is over the limit of 4 MiB")) } else { Ok(text) }
}

/// Reads a TOML file. An error names the file, the line and the cause.
pub fn read_config<T: DeserializeOwned>(path: &Path) -> Result<T> {
    crate::Source::read(path)?.parse()
}
