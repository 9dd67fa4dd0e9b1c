//! Questions about the inode whose attribute is read.

use serde::{Deserialize, Serialize};
use sheen_client::{Node, StripeSpec};
use sheen_proto::copy::NewFile;
use sheen_proto::find::{Filter, Sifted};
use sheen_proto::mds::Depth;
use sheen_proto::requests;

use super::Question;

requests! {
    #[derive(Serialize, Deserialize)]
    pub(crate) enum Get {
        Fid -> sheen_client::Fid;
        Striping -> (sheen_client::Fid, sheen_client::Striping);
        Sharding -> sheen_client::Sharding;
        Relaxed -> bool;
        Passes { filter: Filter } -> bool;
        /// The reply starts with the number of shards.
        Find { shard: u16, cursor: u64, filter: Filter, depth: Depth } -> (u16, Sifted);
        Attr -> sheen_client::Attr;
        OwnDefault -> StripeSpec;
        /// The reply has the owner and the group of each that has been made.
        MakeCopies { node: Node, copies: Vec<NewFile> } -> Vec<Option<(u32, u32)>>;
        /// The reply says whether each has been removed.
        Unlink { names: Vec<Vec<u8>> } -> Vec<bool>;
    }
    carrying {
        Whole(Question),
    }
}

impl Get {
    pub(super) fn changes(&self) -> bool {
        matches!(self, Self::Whole(Question::Give(_)) | Self::MakeCopies(_) | Self::Unlink(_))
    }
}
