//! The keys that have been issued or used. A server needs none of this to check a key: it is here to list and rotate them.

use serde::{Deserialize, Serialize};
use serde_with::As;
use sheen_proto::key::{Claim, KeyChange, Power, Record};
use sheen_proto::{Error, Result, Timestamp};
use sheen_volume::{Key, Stored};

use super::stored::{StoredKeyChange, StoredRecord};
use super::{change_map, map};
use crate::raft::Rows;

/// Name → [`Record`].
pub(super) const KEYS: u8 = b'K';
/// The largest records fill half of a reply.
const PAGE: usize = 192;

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) name: String,
    #[serde(with = "As::<StoredKeyChange>")]
    pub(crate) change: KeyChange,
    /// The fingerprint of the server secret in use.
    pub(crate) issuer: u32,
    pub(crate) now: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct RecordRow(#[serde(with = "As::<StoredRecord>")] Record);

impl Stored for RecordRow {}

fn row(name: &str) -> Key {
    Key::new(KEYS).bytes(name.as_bytes())
}

pub(crate) fn record(rows: &Rows, name: &str) -> Result<Option<Record>> {
    Ok(rows.get(&row(name))?.map(|RecordRow(record)| record))
}

pub(crate) fn list(rows: &Rows, after: &str) -> Result<Vec<Record>> {
    let page = rows.scan(row(after).bytes(&[0])..Key::new(KEYS).and_extensions().end, PAGE)?;
    Ok(page.into_iter().map(|(_, RecordRow(record))| record).collect())
}

pub(super) fn meet(rows: &Rows, met: &Record) -> Result<()> {
    let record = record(rows, &met.claim.name)?.map(|known| Record { oldest: met.oldest, ..known });
    rows.put(row(&met.claim.name), &RecordRow(record.unwrap_or_else(|| met.clone())));
    Ok(())
}

pub(super) fn carry_out(rows: &Rows, Order { name, change, issuer, now }: Order) -> Result<()> {
    let known = record(rows, &name)?;
    let revoked = map(rows)?.revoked;
    let (oldest, newest) = known.map(|record| (record.oldest, record.claim)).unzip();
    // Serial 1 is left to keys that are made without the MGS.
    let next = newest.as_ref().map_or(1, |claim| claim.serial).saturating_add(1);
    // A rebuilt MGT may have the revocation without the record.
    let next = next.max(revoked.get(&name).copied().unwrap_or(0));
    let refuse = |cause: &str| Err(Error::invalid(format!("the key {name} {cause}")));
    let issue = |power| {
        let claim = Claim { issuer, ..Claim::new(&name, next, power) };
        claim.check().map(|()| {
            rows.put(row(&name), &RecordRow(Record { claim, oldest: oldest.unwrap_or(next), since: now }))
        })
    };
    let revoke_below = |serial| {
        change_map(rows, |map| {
            map.revoked.insert(name.clone(), serial);
            Ok(())
        })
    };
    match (change, newest.as_ref().map(|claim| (claim, claim.is_among(&revoked)))) {
        (KeyChange::Issue(Power::Server), _) => refuse("cannot be a server key"),
        (KeyChange::Issue(_), Some((_, false))) => refuse("exists; rotate it, or revoke it first"),
        (KeyChange::Issue(power), _) => issue(power),
        (KeyChange::Revoke { .. }, Some(_)) | (KeyChange::Revoke { unknown: true }, None) => {
            revoke_below(next)
        }
        (KeyChange::Revoke { .. }, None) => {
            refuse("has been neither issued here nor used; --unused revokes it anyway")
        }
        (_, None) => refuse("has been neither issued here nor used"),
        (_, Some((_, true))) => refuse("has been revoked; issue it anew"),
        (KeyChange::Rotate, Some((claim, false))) => issue(claim.power.clone()),
        (KeyChange::RevokeOld, Some((claim, false))) => revoke_below(claim.serial),
    }
}
