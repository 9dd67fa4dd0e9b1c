//! What a key says of its holder, and what that allows. The secrets are LNet's.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::inode::Credentials;
use crate::{Error, Result, Timestamp};

/// The longest name of a key.
pub const MAX_NAME: usize = 64;
/// The most supplementary groups of a user key.
pub const MAX_GROUPS: usize = 1024;
/// The user and the group that a squashed root becomes.
pub const NOBODY: u32 = 65534;

/// Whom a key was issued to. Its secret is derived from this, so its holder cannot change it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// It stays the same when the key is rotated.
    pub name: String,
    /// Rises with each rotation. A key that was made without the MGS has 1.
    pub serial: u64,
    /// What it may do.
    pub power: Power,
    /// The fingerprint of the server secret that it derives from.
    pub issuer: u32,
}

/// The kinds of key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Power {
    /// Acts as one user.
    User(Credentials),
    /// Speaks for any user.
    Node {
        /// Whether user 0 and group 0 become [`NOBODY`].
        squash: bool,
    },
    /// Also changes the cluster.
    Admin,
    /// Also serves targets.
    Server,
}

/// The kinds in order. Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are those of `Power`")]
pub enum Rank {
    User,
    Node,
    Admin,
    Server,
}

/// For each name that has been revoked, the lowest serial that is still good.
pub type Revocations = BTreeMap<String, u64>;

/// What the MGS knows of a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// The newest key.
    pub claim: Claim,
    /// The serial of the first key of this name that is known.
    pub oldest: u64,
    /// When the newest was issued, or first used.
    pub since: Timestamp,
}

/// A change to the keys of one name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum KeyChange {
    /// Makes a key for a name that has no good one.
    Issue(Power),
    /// Makes a further key like the newest.
    Rotate,
    /// Revokes all but the newest.
    RevokeOld,
    /// Revokes all. With `unknown`, also if the MGS has never met the name.
    Revoke {
        #[expect(missing_docs, reason = "the variant explains it")]
        unknown: bool,
    },
}

/// A new key on its way to the administrator who asked for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wrapped {
    /// Whose it is.
    pub claim: Claim,
    /// Its secret, under a pad that only the administrator's key gives.
    pub secret: [u8; 32],
    /// Shows that it was unwrapped rightly.
    pub check: [u8; 32],
}

impl Claim {
    /// A claim that has yet to be issued.
    pub fn new(name: impl Into<String>, serial: u64, power: Power) -> Self {
        Self { name: name.into(), serial, power, issuer: 0 }
    }

    /// A claim that a server makes for itself, under a name that nobody can be issued.
    pub fn of_server(name: &str, power: Power) -> Self {
        Self::new(format!("({name})"), 0, power)
    }

    /// Refuses what is over the limits.
    pub fn check(&self) -> Result<()> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte);
        if !(1..=MAX_NAME).contains(&self.name.len()) || !self.name.bytes().all(plain) {
            return Err(Error::invalid(format!(
                "the name of a key must be 1 to {MAX_NAME} letters, digits, -, _, . or @"
            )));
        }
        match &self.power {
            Power::User(user) if user.uid == 0 => {
                Err(Error::invalid("a user key cannot be for root; issue a node key"))
            }
            Power::User(user) if user.groups.len() > MAX_GROUPS => {
                Err(Error::invalid(format!("a user key has at most {MAX_GROUPS} groups")))
            }
            _ => Ok(()),
        }
    }

    /// Whether `revocations` has it. What a server makes for itself has serial 0, and ends only with its secret.
    pub fn is_among(&self, revocations: &Revocations) -> bool {
        self.serial != 0 && revocations.get(&self.name).is_some_and(|lowest| self.serial < *lowest)
    }
}

impl Power {
    /// Its place in the order.
    pub fn rank(&self) -> Rank {
        match self {
            Self::User(_) => Rank::User,
            Self::Node { .. } => Rank::Node,
            Self::Admin => Rank::Admin,
            Self::Server => Rank::Server,
        }
    }

    /// Refuses a key that is below `rank`.
    pub fn require(&self, rank: Rank) -> Result<()> {
        if self.rank() >= rank { Ok(()) } else { Err(Error::NeedsKey(rank)) }
    }

    /// Whether there are files that no user whom it speaks for may use.
    pub fn is_confined(&self) -> bool {
        matches!(self, Self::User(_) | Self::Node { squash: true })
    }

    /// Turns whom the key's holder claims to be into whom the servers take it for.
    pub fn vouch(&self, who: &mut Credentials) -> Result<()> {
        match self {
            Self::User(user) if user.uid != who.uid => return Err(Error::NeedsKey(Rank::Node)),
            Self::User(user) => {
                let gid = if user.in_group(who.gid) { who.gid } else { user.gid };
                who.clone_from(user);
                if gid != user.gid {
                    who.gid = gid;
                    who.groups.push(user.gid);
                }
            }
            Self::Node { squash: true } => {
                let ids = [&mut who.uid, &mut who.gid].into_iter().chain(&mut who.groups);
                ids.filter(|id| **id == 0).for_each(|id| *id = NOBODY);
            }
            Self::Node { squash: false } | Self::Admin | Self::Server => {}
        }
        Ok(())
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::User => "a user key",
            Self::Node => "a node key",
            Self::Admin => "an administrator's key",
            Self::Server => "the server key",
        })
    }
}
