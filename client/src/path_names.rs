//! A path as the names that are left to resolve, in the file system or on the host.

/// As on Linux.
pub(crate) const MAX_SYMLINKS: usize = 40;

/// The names of a path, last first.
pub(crate) type Names = Vec<Vec<u8>>;

/// The names in `path`, last first.
pub(crate) fn reversed(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}
