//! Keys, and what holding one makes a peer.

use std::fmt;

/// What a peer has proved itself to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It holds the client key.
    Client = 1,
    /// It holds the server key, from which every other key derives.
    Server = 2,
}

/// A 256-bit secret.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    /// A key of these random bytes.
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// Parses 64 hexadecimal digits.
    pub fn from_hex(text: &str) -> Option<Self> {
        blake3::Hash::from_hex(text).ok().map(|hash| Self(hash.into()))
    }

    /// The key as 64 hexadecimal digits.
    pub fn to_hex(&self) -> String {
        blake3::Hash::from(self.0).to_hex().to_string()
    }

    /// Given the server key, the key of `role`.
    #[must_use]
    pub fn for_role(&self, role: Role) -> Self {
        match role {
            Role::Server => self.clone(),
            Role::Client => Self(self.derive("sheen 1 client key")),
        }
    }

    /// An independent secret for `purpose`.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
