//! The paths of `--files-from`, as a tree.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::output::text;

/// What is to be copied of a directory besides its own attributes.
#[derive(Clone, Default)]
pub(super) struct Selection {
    /// Whether it was named with a slash at the end, which means all that is in it.
    is_whole: bool,
    children: BTreeMap<OsString, Arc<Self>>,
}

impl Selection {
    /// `None` if everything is to be copied.
    pub(super) fn read(file: &Path) -> Result<Option<Arc<Self>>> {
        let list = std::fs::read(if file == "-" { Path::new("/dev/stdin") } else { file })
            .with_context(|| text(file))?;
        if list.last().is_some_and(|last| *last != 0) {
            bail!("each path in {} must end with a NUL, as with `find -print0`", text(file));
        }
        let mut top = Self::default();
        for written in list.split(|byte| *byte == 0).filter(|written| !written.is_empty()) {
            let path = Path::new(OsStr::from_bytes(written));
            let mut selection = &mut top;
            for component in path.components() {
                match component {
                    Component::Normal(name) => {
                        selection = Arc::make_mut(selection.children.entry(name.into()).or_default())
                    }
                    Component::CurDir => {}
                    _ => bail!("{} is not a path below the source", text(path)),
                }
            }
            selection.is_whole |= written.ends_with(b"/");
        }
        Ok((!top.is_whole).then(|| top.into()))
    }

    pub(super) fn names(&self) -> Vec<OsString> {
        self.children.keys().cloned().collect()
    }

    /// That of a subdirectory, unless all in it is to be copied.
    pub(super) fn below(&self, name: &OsStr) -> Option<Arc<Self>> {
        self.children.get(name).filter(|child| !child.is_whole).cloned()
    }
}
