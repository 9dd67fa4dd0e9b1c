//! Agreeing on a version, and proving possession of a key in both directions.
//!
//! Each side's proof covers both greetings, and so a fresh nonce from each side. The two proofs use
//! different keys, so neither can be reflected.

use std::time::Duration;

use bytes::Bytes;
use sheen_hw::Env;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::driver::{Inbox, Link};
use crate::{CREDITS, Error, Key, Role};

/// Covers the framing and every message above it.
pub(crate) const VERSION: u16 = 1;
/// How long connecting and the handshake may take together.
pub(crate) const DEADLINE: Duration = Duration::from_secs(5);
const MAGIC: [u8; 8] = *b"SHEENNET";
/// The longest message from a peer that has proved nothing yet.
const UNTRUSTED_LIMIT: usize = 256;
const CLIENT_PROOF: &str = "sheen 1 client proof";
const SERVER_PROOF: &str = "sheen 1 server proof";

/// Tells a server which connections belong together.
pub(crate) type CallerId = [u8; 16];

/// Its first two fields stay the same in every version.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    version: U16,
    role: u8,
    caller: CallerId,
    nonce: [u8; 32],
}

impl Greeting {
    fn new(env: &Env, role: Role, caller: CallerId) -> Self {
        Self { magic: MAGIC, version: VERSION.into(), role: role as u8, caller, nonce: env.random() }
    }

    async fn exchange(&self, link: &dyn Link, inbox: &mut dyn Inbox) -> Result<Self, Error> {
        link.send(Bytes::copy_from_slice(self.as_bytes()))?;
        let message = inbox.receive(UNTRUSTED_LIMIT).await?;
        let version = message.strip_prefix(&MAGIC).and_then(|rest| U16::read_from_prefix(rest).ok());
        match version.ok_or(Error::Protocol("a bad greeting"))?.0.get() {
            VERSION => Self::read_from_bytes(&message).map_err(|_| Error::Protocol("a bad greeting")),
            theirs => Err(Error::Version { ours: VERSION, theirs }),
        }
    }
}

/// `Hash` compares in constant time.
fn proof(key: &Key, side: &str, client: &Greeting, server: &Greeting) -> blake3::Hash {
    blake3::keyed_hash(&key.derive(side), &[client.as_bytes(), server.as_bytes()].concat())
}

/// The connecting side. Returns the credits that the server grants.
pub(crate) async fn connect(
    env: &Env,
    (role, key, id): (Role, &Key, CallerId),
    link: &dyn Link,
    inbox: &mut dyn Inbox,
) -> Result<usize, Error> {
    let ours = Greeting::new(env, role, id);
    let theirs = ours.exchange(link, inbox).await?;
    link.send(Bytes::copy_from_slice(proof(key, CLIENT_PROOF, &ours, &theirs).as_bytes()))?;
    let welcome = inbox.receive(UNTRUSTED_LIMIT).await?;
    match U32::read_from_prefix(&welcome) {
        Ok((credits, shown)) if proof(key, SERVER_PROOF, &ours, &theirs) == *shown => {
            Ok((credits.get() as usize).clamp(1, CREDITS))
        }
        _ => Err(Error::WrongKey),
    }
}

/// The listening side.
pub(crate) async fn accept(
    env: &Env,
    server_key: &Key,
    link: &dyn Link,
    inbox: &mut dyn Inbox,
) -> Result<(Role, CallerId), Error> {
    let ours = Greeting::new(env, Role::Server, CallerId::default());
    let theirs = ours.exchange(link, inbox).await?;
    let role = [Role::Client, Role::Server].into_iter().find(|role| *role as u8 == theirs.role);
    let role = role.ok_or(Error::Protocol("an unknown role"))?;
    let key = server_key.for_role(role);
    if proof(&key, CLIENT_PROOF, &theirs, &ours) != *inbox.receive(UNTRUSTED_LIMIT).await? {
        // An empty welcome tells the peer why it is turned away.
        link.send(Bytes::new())?;
        return Err(Error::WrongKey);
    }
    let credits = U32::new(u32::try_from(CREDITS).expect("a small constant"));
    link.send([credits.as_bytes(), proof(&key, SERVER_PROOF, &theirs, &ours).as_bytes()].concat().into())?;
    Ok((role, theirs.caller))
}
