//! All that a copy takes over besides its data: owner, mode, times, extended attributes, ACLs and layouts.
//!
//! They are set through a descriptor, since whoever can write to the directory could lead a name to any other file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sheen_client::{FileKind, ShardSpec, StripeCount, StripeSpec, Striping, Timestamp};
use sheen_fuse::control;
use sheen_proto::copy::{Original, Xattrs};
use sheen_proto::inode::{SETGID, SETUID};
use sheen_proto::xattr::MAX_VALUE;

use super::Arguments;
use super::file::Place;
use super::progress::Progress;
use crate::commands::tree::handle::{Handle, Status, path_of};

/// Holds [`Layouts`] as JSON, outside Sheen.
const SAVED_LAYOUTS: &[u8] = b"user.sheen.layout";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const GROUP_BITS: u16 = 0o070;

/// How a file or a directory of Sheen is spread.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Layouts {
    /// A file's layout, or a directory's default.
    pub(super) stripe: StripeSpec,
    pub(super) shards: u16,
    shard_default: Option<ShardSpec>,
    pub(super) relaxed: bool,
}

/// What an original has that `stat` does not show.
#[derive(Clone, Default)]
pub(super) struct Extras {
    pub(super) xattrs: Xattrs,
    /// There are none for a copy outside Sheen.
    pub(super) layouts: Option<Layouts>,
    /// Whether a layout that an earlier run has saved stays, since this one saves none.
    keeps_saved_layouts: bool,
}

/// Security labels and other file systems' own attributes belong to their place, and not to the file.
fn travels(name: &[u8]) -> bool {
    name.starts_with(b"system.posix_acl_")
        || !(name.starts_with(b"system.")
            || name == b"security.selinux"
            || name.starts_with(b"trusted.overlay."))
}

fn read_xattrs(path: &Path) -> io::Result<Xattrs> {
    let mut names = Vec::with_capacity(MAX_VALUE);
    match rustix::fs::listxattr(path, spare_capacity(&mut names)) {
        Err(Errno::OPNOTSUPP) => {}
        listed => drop(listed?),
    }
    let mut xattrs = Xattrs::new();
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && travels(name)) {
        let mut value = Vec::with_capacity(MAX_VALUE);
        match rustix::fs::getxattr(path, name, spare_capacity(&mut value)) {
            Err(Errno::NODATA) => {}
            read => drop(xattrs.insert(name.into(), read.map(|_| value.to_vec())?)),
        }
    }
    Ok(xattrs)
}

impl Layouts {
    /// For a file or a directory in a mount.
    pub(super) fn read(path: &Path, status: &Status) -> io::Result<Self> {
        let Status { shards, relaxed, .. } = *status;
        if status.kind == FileKind::Directory {
            let stripe = control::own_default(path)?;
            let shard_default = control::sharding(path)?.default;
            return Ok(Self { stripe, shards, shard_default, relaxed });
        }
        let stripe = match control::striping(path)?.1 {
            Striping::File(layout) => {
                let mut stripe = StripeSpec::default();
                let count = layout.stripe_count();
                let is_overstriped = layout.osts().iter().collect::<BTreeSet<_>>().len() < count.into();
                stripe.count = Some(if is_overstriped {
                    StripeCount::Overstriped(count)
                } else {
                    StripeCount::Exactly(count)
                });
                stripe.size = Some(layout.stripe_size().into());
                stripe.pool = layout.pool().map(Into::into);
                stripe
            }
            Striping::Small(stripe) => stripe,
            _ => StripeSpec::default(),
        };
        Ok(Self { stripe, shards, shard_default: None, relaxed })
    }

    fn is_plain(&self) -> bool {
        !self.has_defaults() && !self.relaxed && self.shards <= 1
    }

    pub(super) fn has_defaults(&self) -> bool {
        self.stripe != StripeSpec::default() || self.shard_default.is_some()
    }

    /// Has `make` use the layout or, if the destination refuses that, the same without the targets that it names.
    pub(super) fn attempt(
        &self,
        progress: &Progress,
        make: impl Fn(&Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut portable = self.clone();
        let StripeSpec { count, first_ost, pool, osts, .. } = &mut portable.stripe;
        if let Ok(named @ 1..) = u16::try_from(std::mem::take(osts).len()) {
            *count = Some(StripeCount::Exactly(named));
        }
        *first_ost = None;
        *pool = None;
        portable.shard_default.iter_mut().for_each(|spec| spec.first_mdt = None);
        match make(self) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && portable != *self => {
                make(&portable).inspect(|()| progress.note_osts_left_out())
            }
            outcome => outcome,
        }
    }

    pub(super) fn set_defaults(&self, directory: &Path, progress: &Progress) -> Result<()> {
        let set = |layouts: &Self| {
            if control::own_default(directory)? != layouts.stripe {
                control::set_default(directory, layouts.stripe.clone())?;
            }
            if control::sharding(directory)?.default != layouts.shard_default {
                control::set_default_shards(directory, layouts.shard_default)?;
            }
            Ok(())
        };
        self.attempt(progress, set).context("cannot set its default layout")
    }
}

impl Extras {
    /// For a copy in the directory `to`. `original` is what came with the listing, if anything did.
    pub(super) fn read(
        from: Place<'_>,
        to: &Handle,
        status: &Status,
        original: Option<&Original>,
        arguments: &Arguments,
    ) -> Result<Self> {
        let mut xattrs = match original {
            Some(original) => original.xattrs.clone(),
            None => read_xattrs(&path_of(&from.directory.hold(from.name)?))?,
        };
        xattrs.retain(|name, _| travels(name));
        let may_have_layout = matches!(status.kind, FileKind::File | FileKind::Directory);
        let is_from_sheen = may_have_layout && (original.is_some() || from.is_on_sheen());
        let own_layouts = || match original {
            Some(Original { stripe, shard_default, .. }) => {
                let Status { shards, relaxed, .. } = *status;
                Ok(Layouts { stripe: stripe.clone(), shards, shard_default: *shard_default, relaxed })
            }
            None => Layouts::read(&from.path(), status),
        };
        let mut extras = Self { xattrs, layouts: None, keeps_saved_layouts: false };
        match (is_from_sheen, to.is_on_sheen) {
            _ if arguments.no_layouts => _ = extras.xattrs.remove(SAVED_LAYOUTS),
            (true, true) => extras.layouts = Some(own_layouts()?),
            (true, false) if arguments.save_layouts => {
                let layouts = own_layouts()?;
                if !layouts.is_plain() {
                    extras.xattrs.insert(SAVED_LAYOUTS.into(), serde_json::to_vec(&layouts)?);
                }
            }
            (true, false) => extras.keeps_saved_layouts = true,
            (false, true) => {
                let saved = extras.xattrs.remove(SAVED_LAYOUTS).map(|saved| serde_json::from_slice(&saved));
                extras.layouts = saved.transpose().context("its saved layout is damaged")?;
            }
            (false, false) => {}
        }
        Ok(extras)
    }
}

/// Only root may give a file away. Returns the set-id bits of what the copy cannot be given.
fn set_owner(path: &Path, now: &Status, wanted: &Status) -> io::Result<u16> {
    let refused = |uid, gid| match chown(path, uid, gid) {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::PERM | Errno::INVAL)) => Ok(true),
        outcome => outcome.map(|()| false),
    };
    if (now.uid, now.gid) == (wanted.uid, wanted.gid) || !refused(Some(wanted.uid), Some(wanted.gid))? {
        return Ok(0);
    }
    let lacks_group = now.gid != wanted.gid && refused(None, Some(wanted.gid))?;
    Ok(if now.uid == wanted.uid { 0 } else { SETUID } | if lacks_group { SETGID } else { 0 })
}

/// Makes the attributes of `path` those `wanted`. Unless they were, it returns those that it has failed at.
fn set_xattrs(path: &Path, now: &Status, extras: &Extras) -> io::Result<Option<BTreeMap<Vec<u8>, Errno>>> {
    let mut present = read_xattrs(path)?;
    let wanted = &extras.xattrs;
    if extras.keeps_saved_layouts && !wanted.contains_key(SAVED_LAYOUTS) {
        present.remove(SAVED_LAYOUTS);
    }
    if present == *wanted {
        return Ok(None);
    }
    if now.mode & 0o200 == 0 && now.kind != FileKind::Symlink {
        fs::set_permissions(path, Permissions::from_mode(u32::from(now.mode | 0o200)))?;
    }
    let surplus = present.keys().filter(|name| !wanted.contains_key(*name));
    let removed = surplus.map(|name| (name, rustix::fs::removexattr(path, &name[..])));
    // Those of users come before the ACL, which may take away the right to set them.
    let different = wanted.iter().rev().filter(|(name, value)| present.get(*name) != Some(value));
    let set = different
        .map(|(name, value)| (name, rustix::fs::setxattr(path, &name[..], value, XattrFlags::empty())));
    Ok(Some(removed.chain(set).filter_map(|(name, outcome)| Some((name.clone(), outcome.err()?))).collect()))
}

/// Changes what differs on `copy`, which is in `directory` or is that. The inner error is of an owner or an extended
/// attribute that it lacks, and then all else has been done.
pub(super) fn apply(
    copy: impl AsFd,
    directory: &Handle,
    wanted: &Status,
    extras: &Extras,
) -> Result<Result<()>> {
    let path = path_of(&copy);
    let now = directory.status_of(&copy)?;
    // First, since it clears set-id bits and capabilities.
    let forfeited = set_owner(&path, &now, wanted).context("cannot set its owner")?;
    let mut mode = wanted.mode & !forfeited;
    let failures = set_xattrs(&path, &now, extras)?;
    let has_changed = failures.is_some();
    let failures = failures.unwrap_or_default();
    if failures.contains_key(ACCESS_ACL) {
        // They are the ACL's mask, and may be more than the group had.
        mode &= !GROUP_BITS;
    }
    if let Some(layouts) = extras.layouts.as_ref().filter(|layouts| layouts.relaxed != now.relaxed) {
        control::set_relaxed(&path, layouts.relaxed)?;
    }
    if (wanted.atime, wanted.mtime) != (now.atime, now.mtime) {
        let time = |Timestamp { secs, nanos }| Timespec { tv_sec: secs, tv_nsec: nanos.into() };
        let times = Timestamps { last_access: time(wanted.atime), last_modification: time(wanted.mtime) };
        rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty()).context("cannot set its times")?;
    }
    if wanted.kind != FileKind::Symlink && (mode != now.mode || has_changed || mode & (SETUID | SETGID) != 0)
    {
        fs::set_permissions(&path, Permissions::from_mode(mode.into())).context("cannot set its mode")?;
    }
    // As for `cp`, an ordinary user's copies are their own.
    if forfeited != 0 && rustix::process::geteuid().is_root() {
        let Status { uid, gid, .. } = wanted;
        return Ok(Err(anyhow!("it is copied without its owner {uid}:{gid}, which root may not give there")));
    }
    let failure = failures.into_iter().next();
    Ok(failure.map_or(Ok(()), |(name, errno)| {
        Err(errno).context(format!("it is copied without {}", name.escape_ascii()))
    }))
}
