//! How an MDT stores what is also sent. A message may so change, and leave the devices as they are.

use serde::{Deserialize, Serialize};
use serde_with::{FromInto, Same};
use sheen_proto::inode::{Attr, FileKind};
use sheen_proto::layout::{StripeCount, StripeSpec};
use sheen_proto::mds::Owner;
use sheen_proto::recovery::Missed;
use sheen_proto::shards::ShardSpec;
use sheen_proto::{Fid, MdtIndex, OstIndex, Timestamp};

use crate::stored_as::stored_as;

stored_as! {
    Attr => StoredAttr,
    Owner => StoredOwner,
    Missed => StoredMissed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Attr")]
pub(super) struct StoredAttr {
    fid: Fid,
    kind: FileKind,
    mode: u16,
    uid: u32,
    gid: u32,
    nlink: u32,
    rdev: u32,
    size: u64,
    allocated: u64,
    relaxed: bool,
    shards: u16,
    atime: Timestamp,
    mtime: Timestamp,
    ctime: Timestamp,
    btime: Timestamp,
    being_written: bool,
    #[serde(skip)]
    shard_times: u64,
}

pub(super) type StoredOutcomes = Vec<Option<Result<StoredAttr, Same>>>;

#[derive(Serialize, Deserialize)]
#[serde(remote = "Owner")]
pub(super) struct StoredOwner {
    id: u128,
    recovers_locks: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Missed")]
pub(super) struct StoredMissed {
    file: Fid,
    written: u64,
    destroyed: u64,
}

pub(super) type StoredStripeSpec = FromInto<Stripes>;

#[derive(Serialize, Deserialize)]
pub(super) struct Stripes {
    size: Option<u64>,
    count: Option<StripeCount>,
    first_ost: Option<OstIndex>,
    pool: Option<String>,
    osts: Vec<OstIndex>,
    small_limit: Option<u32>,
}

impl From<StripeSpec> for Stripes {
    fn from(StripeSpec { size, count, first_ost, pool, osts, small_limit, .. }: StripeSpec) -> Self {
        Self { size, count, first_ost, pool, osts, small_limit }
    }
}

impl From<Stripes> for StripeSpec {
    fn from(stored: Stripes) -> Self {
        let mut spec = Self::default();
        Stripes {
            size: spec.size,
            count: spec.count,
            first_ost: spec.first_ost,
            pool: spec.pool,
            osts: spec.osts,
            small_limit: spec.small_limit,
        } = stored;
        spec
    }
}

pub(super) type StoredShardSpec = FromInto<Shards>;

#[derive(Serialize, Deserialize)]
pub(super) struct Shards {
    count: u16,
    first_mdt: Option<MdtIndex>,
}

impl From<ShardSpec> for Shards {
    fn from(ShardSpec { count, first_mdt, .. }: ShardSpec) -> Self {
        Self { count, first_mdt }
    }
}

impl From<Shards> for ShardSpec {
    fn from(Shards { count, first_mdt }: Shards) -> Self {
        Self::new(count, first_mdt)
    }
}

/// These two may gain fields that the compiler would not miss here.
#[test]
fn no_field_of_a_layout_or_a_placement_is_left_out() {
    use sheen_proto::encode;

    let stripes = StripeSpec::default();
    let shards = ShardSpec::new(2, Some(MdtIndex(3)));
    assert_eq!(encode(&Stripes::from(stripes.clone())), encode(&stripes));
    assert_eq!(encode(&Shards::from(shards)), encode(&shards));
}
