//! A TOML file whose text is kept, so that a fault in it can be given its line.
//!
//! No message quotes the text: a key file may have been named by mistake.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use sheen_proto::{Error, Result};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A file that has been read.
pub struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    /// Reads the file.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), text: crate::config::files::read_text(path)? })
    }

    /// What it holds. An error names the file, the line and the cause.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let line = self.line_at(error.span().map_or(0, |span| span.start));
            Error::invalid(format!("{}:{line}: {}", self.path.display(), error.message().trim_end()))
        })
    }

    /// The line of a value such as `ost.1.index`, or if that is left out, of the table that it would be in.
    pub fn line(&self, key: &str) -> usize {
        let Ok(table) = DeTable::parse(&self.text) else { return 1 };
        let mut value = &Spanned::new(0..0, DeValue::Table(table.into_inner()));
        for step in key.split('.') {
            let next = match step.parse::<usize>() {
                Ok(position) => value.get_ref().get(position),
                Err(_) => value.get_ref().get(step),
            };
            let Some(next) = next else { break };
            value = next;
        }
        self.line_at(value.span().start)
    }

    /// `FILE:LINE` of that value.
    pub fn place(&self, key: &str) -> String {
        format!("{}:{}", self.path.display(), self.line(key))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }
}
