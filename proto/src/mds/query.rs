//! Requests that read the namespace. They commit nothing.

use serde::{Deserialize, Serialize};

use super::{Depth, Found, Gathered, Name};
use crate::find::{Filter, Sifted};
use crate::inode::{Attr, Listing};
use crate::layout::StripeSpec;
use crate::{Fid, requests, shards};

requests! {
    /// What [`Request::Query`](super::Request::Query) carries.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub enum Query {
        /// Looks up a name, which may be `.` or `..`.
        Lookup { at: Name, depth: Depth } -> Option<Found>;
        /// Asks for the attributes as a lookup gives them: the stored ones, if the objects cannot be asked.
        Inode { fid: Fid, depth: Depth } -> Attr;
        /// Looks up names of one MDT. Nothing of it may be cached.
        Many { names: Vec<Name>, depth: Depth } -> Gathered;
        /// Asks for the attributes, if the caller has the permission bits `check`.
        GetAttr { fid: Fid, check: u16 } -> Attr;
        /// Lists what comes after `cursor` in one shard.
        ReadDir { fid: Fid, cursor: u64 } -> Listing;
        /// Lists what passes `filter` of the same, with each hit to that `depth`.
        Find { fid: Fid, cursor: u64, filter: Filter, depth: Depth } -> Sifted;
        /// Asks for a directory's shards.
        Sharding { fid: Fid } -> shards::Sharding;
        /// Asks for the target of a symbolic link.
        ReadLink { fid: Fid } -> Vec<u8>;
        /// Asks for a file's layout, or a directory's default.
        Striping { fid: Fid } -> super::Striping;
        /// Asks for the value of an extended attribute.
        GetXattr { fid: Fid, name: Vec<u8> } -> Option<Vec<u8>>;
        /// Asks for their names.
        ListXattrs { fid: Fid } -> Vec<Vec<u8>>;
        /// For root only: lists the inode's links after the one given.
        Links { fid: Fid, after: Option<Name> } -> super::Links;
        /// Asks for a directory's default layout, without what the root's adds to it.
        OwnDefault { fid: Fid } -> StripeSpec;
    }
}

impl Query {
    /// The inodes that it names by FID.
    pub fn inodes(&self) -> Vec<Fid> {
        match self {
            Self::Many(Many { names, .. }) => names.iter().map(|at| at.parent).collect(),
            Self::Lookup(Lookup { at, .. }) => vec![at.parent],
            Self::Inode(Inode { fid, .. })
            | Self::GetAttr(GetAttr { fid, .. })
            | Self::ReadDir(ReadDir { fid, .. })
            | Self::Find(Find { fid, .. })
            | Self::Sharding(Sharding { fid })
            | Self::ReadLink(ReadLink { fid })
            | Self::Striping(Striping { fid })
            | Self::GetXattr(GetXattr { fid, .. })
            | Self::ListXattrs(ListXattrs { fid })
            | Self::Links(Links { fid, .. })
            | Self::OwnDefault(OwnDefault { fid }) => vec![*fid],
        }
    }
}
