//! Who asks a question. The kernel checks nothing for the control channel, so the mount must respect what only the kernel
//! knows: which capabilities root has, and which names are hidden under other mounts.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::thread::CapabilitySet;

use crate::convert::status;
use crate::mount::unescape;

/// What lets root past any mode and any ACL.
pub(super) const OVERRIDE: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER);
/// With those, what it takes to read and to set all that a copy has.
pub(super) const COPY: CapabilitySet = OVERRIDE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SYS_ADMIN);

#[derive(Clone, Copy)]
pub(crate) struct Asker {
    pub(super) uid: Option<u32>,
    /// It is 0 outside the mount's PID namespace.
    pub(super) thread: u32,
}

/// The last names of all the mount points that an asker sees, or `None` if it cannot be seen itself.
pub(super) struct Covered(Option<BTreeSet<Vec<u8>>>);

impl From<&fuser::Request> for Asker {
    fn from(request: &fuser::Request) -> Self {
        Self { uid: request.uid(), thread: request.pid() }
    }
}

impl Asker {
    pub(super) fn is_admin(self) -> bool {
        self.uid.is_some_and(|uid| uid == 0 || uid == rustix::process::geteuid().as_raw())
    }

    /// Whether an MDS, which lets uid 0 do anything, would allow it more than the kernel does.
    pub(super) fn is_root_without(self, needed: CapabilitySet) -> bool {
        if self.uid != Some(0) {
            return false;
        }
        let Ok(effective) = u64::from_str_radix(&status(self.thread, "CapEff:"), 16) else {
            return needed != OVERRIDE;
        };
        let namespace = |of: &str| Some(std::fs::metadata(format!("/proc/{of}/ns/user")).ok()?.ino());
        let is_confined =
            namespace(&self.thread.to_string()).is_some_and(|its| Some(its) != namespace("self"));
        is_confined || !CapabilitySet::from_bits_retain(effective).contains(needed)
    }

    pub(super) fn covered(self) -> Covered {
        let name = |line: &[u8]| {
            let point = unescape(line.split(|byte| *byte == b' ').nth(1)?);
            Some(point.file_name()?.as_bytes().to_vec())
        };
        let table = std::fs::read(format!("/proc/{}/mounts", self.thread)).ok();
        Covered(table.map(|table| table.split(|byte| *byte == b'\n').filter_map(name).collect()))
    }
}

impl Covered {
    /// Such a name is left to the ordinary system calls.
    pub(super) fn may_include(&self, name: &[u8]) -> bool {
        self.0.as_ref().is_none_or(|names| names.contains(name))
    }
}
