//! Agreeing on a version, and proving possession of a key in both directions.
//!
//! Each side's proof covers both greetings, and so a fresh nonce from each side, and the caller's claim. The two proofs use
//! different keys, so neither can be reflected.

use std::time::Duration;

use bytes::Bytes;
use sheen_hw::Env;
use sheen_proto::key::Claim;
use sheen_proto::{decode, encode};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::driver::{Inbox, Link};
use crate::key::Secret;
use crate::{CREDITS, Caller, Error, Keyring};

/// Covers the framing and every message above it.
pub(crate) const VERSION: u16 = 2;
/// How long connecting and the handshake may take together.
pub(crate) const DEADLINE: Duration = Duration::from_secs(5);
const MAGIC: [u8; 8] = *b"SHEENNET";
/// The longest message from a peer that has proved nothing yet. The largest claim fits.
const UNTRUSTED_LIMIT: usize = 6 << 10;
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
    caller: CallerId,
    nonce: [u8; 32],
}

impl Greeting {
    fn new(env: &Env, caller: CallerId) -> Self {
        Self { magic: MAGIC, version: VERSION.into(), caller, nonce: env.random() }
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

/// The listener's answer to a caller that has proved its key.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Verdict {
    /// One of the three below.
    outcome: u8,
    credits: U32,
}

const WELCOME: u8 = 0;
const REVOKED: u8 = 1;
const CROWDED: u8 = 2;

/// `Hash` compares in constant time.
fn proof(secret: &Secret, side: &str, said: &[&[u8]]) -> blake3::Hash {
    blake3::keyed_hash(&secret.derive(side), &said.concat())
}

/// The connecting side. Returns the credits that the server grants.
pub(crate) async fn connect(
    env: &Env,
    keyring: &Keyring,
    id: CallerId,
    link: &dyn Link,
    inbox: &mut dyn Inbox,
) -> Result<usize, Error> {
    let ours = Greeting::new(env, id);
    let claim = encode(keyring.claim());
    let secret = keyring.secret();
    let theirs = ours.exchange(link, inbox).await?;
    let said = [ours.as_bytes(), theirs.as_bytes(), &claim].concat();
    link.send([proof(&secret, CLIENT_PROOF, &[&said]).as_bytes(), &claim[..]].concat().into())?;
    match Verdict::read_from_prefix(&inbox.receive(UNTRUSTED_LIMIT).await?) {
        Ok((verdict, shown)) if proof(&secret, SERVER_PROOF, &[&said, verdict.as_bytes()]) == *shown => {
            match verdict.outcome {
                WELCOME => Ok((verdict.credits.get() as usize).clamp(1, CREDITS)),
                REVOKED => Err(Error::Revoked),
                _ => Err(Error::Crowded),
            }
        }
        _ => Err(Error::WrongKey),
    }
}

/// The listening side. `admit` is asked once the caller has proved its key.
pub(crate) async fn accept<T>(
    env: &Env,
    server_key: &Keyring,
    link: &dyn Link,
    inbox: &mut dyn Inbox,
    admit: impl FnOnce(&Caller) -> Result<T, Error>,
) -> Result<(Caller, T), Error> {
    let ours = Greeting::new(env, CallerId::default());
    let theirs = ours.exchange(link, inbox).await?;
    let message = inbox.receive(UNTRUSTED_LIMIT).await?;
    let proven = message.split_first_chunk::<32>().and_then(|(shown, written)| {
        let claim: Claim = decode(written).ok()?;
        let secret = server_key.secret_of(&claim)?;
        let said = [theirs.as_bytes(), ours.as_bytes(), written].concat();
        (proof(&secret, CLIENT_PROOF, &[&said]) == *shown).then_some((claim, secret, said))
    });
    let Some((claim, secret, said)) = proven else {
        // An empty verdict tells the peer why it is turned away.
        link.send(Bytes::new())?;
        return Err(Error::WrongKey);
    };
    let caller = Caller { claim, host: link.host(), id: theirs.caller, connection: Default::default() };
    let admitted = admit(&caller);
    let outcome = match admitted {
        Ok(_) => WELCOME,
        Err(Error::Revoked) => REVOKED,
        Err(_) => CROWDED,
    };
    let verdict = Verdict { outcome, credits: U32::new(u32::try_from(CREDITS).expect("a small constant")) };
    let shown = proof(&secret, SERVER_PROOF, &[&said, verdict.as_bytes()]);
    link.send([verdict.as_bytes(), shown.as_bytes()].concat().into())?;
    Ok((caller, admitted?))
}
