//! Keys and their files.
//!
//! The server key is one secret or, while it is rotated, two, of which one is in use and both are
//! accepted. Every other key is a [`Claim`] with a secret derived from it and one of those,
//! so a server checks any key without a table, and no key yields another.

use std::fmt;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sheen_proto::key::{Claim, Power, Rank, Wrapped};
use sheen_proto::{Error, Result, decode, encode};

/// The first line of a key file. A program that quotes the line that it fails on so shows no secret.
const HEADING: &str = "sheen-key";
const VERSION: &str = "1";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// 256 secret bits.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret([u8; 32]);

/// The content of a key file.
#[derive(Clone)]
pub struct Keyring {
    keys: Arc<Keys>,
    path: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Keys {
    claim: Claim,
    secret: Secret,
    /// Only in the server key, oldest first.
    roots: Vec<Secret>,
    /// For what has to outlast a rotation of those.
    lasting: Option<Secret>,
}

impl Secret {
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }

    fn fingerprint(&self) -> u32 {
        u32::from_le_bytes(*self.derive("sheen 1 fingerprint").first_chunk().expect("32 bytes"))
    }

    fn issue(&self, claim: &Claim) -> Self {
        Self(blake3::keyed_hash(&self.derive("sheen 1 keys"), &encode(claim)).into())
    }

    /// Its own inverse. A claim always has the same secret, so no pad hides two.
    fn mask(&self, claim: &Claim, other: [u8; 32]) -> [u8; 32] {
        let pad = blake3::keyed_hash(&self.derive("sheen 1 wrapping"), &encode(claim));
        std::array::from_fn(|at| pad.as_bytes()[at] ^ other[at])
    }

    fn check(&self) -> [u8; 32] {
        self.derive("sheen 1 check")
    }
}

impl Keyring {
    fn of(keys: Keys) -> Self {
        Self { keys: Arc::new(keys), path: None }
    }

    fn server(in_use: Secret, roots: Vec<Secret>, lasting: Option<Secret>) -> Self {
        let claim = Claim { issuer: in_use.fingerprint(), ..Claim::of_server("server", Power::Server) };
        Self::of(Keys { secret: in_use.issue(&claim), claim, roots, lasting })
    }

    /// A new server key, from random bytes.
    pub fn generate(random: [u8; 32]) -> Self {
        let root = Secret(random);
        Self::server(root, vec![root], Some(Secret(root.derive("sheen 1 lasting"))))
    }

    /// The key for `claim`. This must be [the server key](Keyring::require_server).
    #[must_use]
    pub fn issue(&self, claim: Claim) -> Self {
        let root = self.roots().next().expect("only the server key issues keys");
        let claim = Claim { issuer: root.fingerprint(), ..claim };
        Self::of(Keys { secret: root.issue(&claim), claim, roots: Vec::new(), lasting: None })
    }

    /// Whose it is.
    pub fn claim(&self) -> &Claim {
        &self.keys.claim
    }

    /// Refuses any other key.
    pub fn require_server(self) -> Result<Self> {
        if self.roots().next().is_none() {
            let path = self.path.clone().unwrap_or_default();
            let rank = self.claim().power.rank();
            return Err(Error::invalid(format!("{} holds {rank}, and not {}", path.display(), Rank::Server)));
        }
        Ok(self)
    }

    pub(crate) fn secret(&self) -> Secret {
        self.keys.secret
    }

    /// The one in use comes first.
    fn roots(&self) -> impl Iterator<Item = &Secret> {
        let roots = self.keys.roots.iter();
        let in_use = |root: &&Secret| root.fingerprint() == self.claim().issuer;
        roots.clone().filter(in_use).chain(roots.filter(move |root| !in_use(root)))
    }

    /// The secret that the holder of `claim` must have.
    pub(crate) fn secret_of(&self, claim: &Claim) -> Option<Secret> {
        self.keys.roots.iter().find(|root| root.fingerprint() == claim.issuer).map(|root| root.issue(claim))
    }

    /// For each of the server key's secrets, the one in use first, its fingerprint and a key for `purpose`.
    pub fn derive(&self, purpose: &str) -> Vec<(u32, [u8; 32])> {
        self.roots().map(|root| (root.fingerprint(), root.derive(purpose))).collect()
    }

    /// The fingerprints of those secrets.
    pub fn fingerprints(&self) -> Vec<u32> {
        self.roots().map(Secret::fingerprint).collect()
    }

    /// A key for `purpose` that no rotation of the server key changes.
    pub fn lasting(&self, purpose: &str) -> [u8; 32] {
        self.keys.lasting.unwrap_or(self.keys.secret).derive(purpose)
    }

    /// The server key with a second secret, which is accepted and not yet used.
    pub fn with_secret(&self, random: [u8; 32]) -> Result<Self> {
        match self.keys.roots[..] {
            [old] => Ok(Self::server(old, vec![old, Secret(random)], self.keys.lasting)),
            _ => Err(Error::invalid("a rotation is under way; finish it with `use` and `drop`")),
        }
    }

    /// The server key with that secret in use.
    pub fn using_newest(&self) -> Result<Self> {
        match self.keys.roots[..] {
            [old, new] => Ok(Self::server(new, vec![old, new], self.keys.lasting)),
            _ => Err(Error::invalid("there is no other secret; `add` one first")),
        }
    }

    /// The server key without the secret that is no longer used.
    pub fn without_older(&self) -> Result<Self> {
        match self.keys.roots[..] {
            [.., new] if new.fingerprint() == self.claim().issuer => {
                Ok(Self::server(new, vec![new], self.keys.lasting))
            }
            _ => Err(Error::invalid("the old secret is still in use; `use` the new one first")),
        }
    }

    /// The key of `claim`, such that only the holder of the key `recipient` can read it.
    pub fn wrap(&self, claim: Claim, recipient: &Claim) -> Option<Wrapped> {
        let secret = self.secret_of(&claim)?;
        let wrapping = self.secret_of(recipient)?;
        Some(Wrapped { secret: wrapping.mask(&claim, secret.0), check: secret.check(), claim })
    }

    /// The reverse, at the recipient.
    pub fn unwrap(&self, Wrapped { claim, secret, check }: Wrapped) -> Result<Self> {
        let secret = Secret(self.keys.secret.mask(&claim, secret));
        if secret.check() != check {
            return Err(Error::Io("the new key was damaged on its way".into()));
        }
        Ok(Self::of(Keys { claim, secret, roots: Vec::new(), lasting: None }))
    }

    /// What its file holds.
    pub fn to_text(&self) -> String {
        let bytes = encode(&*self.keys);
        let sum = blake3::hash(&bytes);
        format!("{HEADING} {VERSION}\n{}{}\n", hex::encode(&bytes), hex::encode(&sum.as_bytes()[..4]))
    }

    /// The reverse. An error quotes nothing of `text`.
    pub(crate) fn from_text(text: &str) -> Result<Self, &'static str> {
        let mut words = text.trim_start_matches('\u{feff}').split_ascii_whitespace();
        if words.next() != Some(HEADING) {
            return Err("it is not a Sheen key");
        }
        if words.next() != Some(VERSION) {
            return Err("it has a version that this program does not read");
        }
        let bytes = hex::decode(words.collect::<String>()).unwrap_or_default();
        let whole = bytes.split_last_chunk::<4>();
        let whole = whole.filter(|(body, sum)| blake3::hash(body).as_bytes().starts_with(*sum));
        whole.and_then(|(body, _)| decode(body).ok()).map(Self::of).ok_or("it is damaged or cut short")
    }

    /// Reads a key file, unless any user could.
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |cause: &dyn fmt::Display| {
            Error::invalid(format!("cannot use the key file {}: {cause}", path.display()))
        };
        let mut bytes = Vec::new();
        let mode = std::fs::File::open(path).and_then(|file| {
            (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            Ok(file.metadata()?.permissions().mode() & 0o777)
        });
        let mode = mode.map_err(|error| refuse(&error))?;
        let keyring = Self::from_text(&String::from_utf8_lossy(&bytes)).map_err(|cause| refuse(&cause))?;
        if mode & 0o006 != 0 {
            return Err(refuse(&format_args!(
                "others can read or change it (mode {mode:03o}); run `chmod 600` on it, and rotate the key"
            )));
        }
        Ok(Self { path: std::path::absolute(path).ok(), ..keyring })
    }

    /// The key that its file holds now, if that is another. It blocks.
    pub(crate) fn successor(&self) -> Option<Self> {
        Self::read(self.path.as_ref()?).ok().filter(|new| new.keys != self.keys)
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyring").field("claim", self.claim()).finish_non_exhaustive()
    }
}
