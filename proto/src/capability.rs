//! Capabilities: the MDS's signed word, shown to an OSS, that a client may use a file's objects.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::{Error, Fid, Result, SessionId, Timestamp};

/// How long a capability lasts. The servers' clocks must agree to well within this.
pub const LIFETIME: Duration = Duration::from_secs(120);

/// What a client may do with a file's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    /// Read.
    Read,
    /// Read and write.
    Write,
}

/// What a capability allows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    /// The client that holds it.
    pub session: SessionId,
    /// The file.
    pub file: Fid,
    /// The first of the file's objects.
    pub first_object: Fid,
    /// How many objects it has.
    pub stripe_count: u16,
    /// The layout's stripe size.
    pub stripe_size: u32,
    /// The layout's generation.
    pub generation: u32,
    /// The objects of this many stripes, from the first, exist. One that is not there is lost, and no hole.
    pub made: u16,
    /// The kind of access.
    pub access: Access,
    /// When it ends.
    pub expires: Timestamp,
}

/// [`Rights`] with their signature.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capability {
    /// What is allowed.
    pub rights: Rights,
    /// Which of the server key's secrets has signed.
    signer: u32,
    signature: [u8; 32],
}

/// The keys that sign capabilities. Only servers have them.
#[derive(Clone)]
pub struct Signer(Vec<(u32, [u8; 32])>);

fn sign(key: &[u8; 32], rights: &Rights) -> blake3::Hash {
    blake3::keyed_hash(key, &crate::encode(rights))
}

impl Signer {
    /// Signs with the first of `keys`, and accepts all of them. Each comes after its fingerprint.
    pub fn new(keys: Vec<(u32, [u8; 32])>) -> Self {
        assert!(!keys.is_empty(), "only the server key signs");
        Self(keys)
    }

    /// A capability for all of `layout`'s objects, of which the first `made` exist.
    pub fn issue(
        &self,
        session: SessionId,
        file: Fid,
        layout: &Layout,
        made: u16,
        access: Access,
        now: Timestamp,
    ) -> Capability {
        let rights = Rights {
            session,
            file,
            first_object: layout.object(0).1,
            stripe_count: layout.stripe_count(),
            stripe_size: layout.stripe_size(),
            generation: layout.generation(),
            made,
            access,
            expires: now.plus(LIFETIME),
        };
        let (signer, key) = &self.0[0];
        Capability { signer: *signer, signature: sign(key, &rights).into(), rights }
    }

    /// Returns the object of `stripe`, if `capability` is genuine and allows `access` to it now.
    pub fn verify(
        &self,
        capability: &Capability,
        stripe: u16,
        access: Access,
        now: Timestamp,
    ) -> Result<Fid> {
        let rights = &capability.rights;
        // The server key has been rotated since, and the MDS will sign anew.
        let (_, key) =
            self.0.iter().find(|(signer, _)| *signer == capability.signer).ok_or(Error::StaleCapability)?;
        // `Hash` compares in constant time.
        if sign(key, rights) != capability.signature
            || stripe >= rights.stripe_count
            || access > rights.access
        {
            return Err(Error::Access);
        }
        if now >= rights.expires {
            return Err(Error::StaleCapability);
        }
        Ok(Fid { oid: rights.first_object.oid + u32::from(stripe), ..rights.first_object })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FidSequences, MdtIndex, OstIndex};

    #[test]
    fn a_capability_allows_only_what_was_signed() {
        let signer = Signer::new(vec![(1, [1; 32])]);
        let now = Timestamp::default();
        let layout =
            Layout::new(1 << 20, vec![OstIndex(0), OstIndex(1)], Fid::first_object(MdtIndex(0))).unwrap();
        let genuine = signer.issue(SessionId(1), Fid::ROOT, &layout, 0, Access::Read, now);
        assert_eq!(signer.verify(&genuine, 1, Access::Read, now), Ok(layout.object(1).1));
        assert_eq!(signer.verify(&genuine, 2, Access::Read, now), Err(Error::Access));
        assert_eq!(signer.verify(&genuine, 0, Access::Write, now), Err(Error::Access));
        assert_eq!(signer.verify(&genuine, 0, Access::Read, now.plus(LIFETIME)), Err(Error::StaleCapability));
        assert_eq!(
            Signer::new(vec![(1, [2; 32])]).verify(&genuine, 0, Access::Read, now),
            Err(Error::Access)
        );
        let mut widened = genuine;
        widened.rights.access = Access::Write;
        assert_eq!(signer.verify(&widened, 0, Access::Write, now), Err(Error::Access));
    }
}
