//! An OST with one object and no network, so that the store can be measured alone.

use std::rc::Rc;

use sheen_hw::disk::Disk;
use sheen_hw::{Env, IoBuf, Task};
use sheen_proto::checksum_block::{Checksums, Span};
use sheen_proto::oss::ReadReply;
use sheen_proto::{Epoch, Fid, FidSequences, MdtIndex, Result, SessionId};
use sheen_volume::Superblock;

use crate::store::runs::{Run, Tag};
use crate::store::{EpochStamp, Op, Source, Store, Taker};

/// A running store.
pub struct Engine {
    store: Rc<Store>,
    object: Fid,
    _running: Task,
}

impl Engine {
    /// Recovers the OST on `disk`.
    pub async fn open(env: &Env, disk: Rc<dyn Disk>, superblock: &Superblock) -> Result<Self> {
        let (store, committer) = Store::open(env, disk, superblock).await?;
        let store = Rc::new(store);
        let own = store.clone();
        let _running = env.local_task(async move { drop(own.run(committer, std::future::pending()).await) });
        Ok(Self { store, object: Fid::first_object(MdtIndex(0)), _running })
    }

    /// Durably writes whole checksum blocks from the start of `chunk`.
    pub async fn write(&self, chunk: u64, data: IoBuf) -> Result<()> {
        let run = Run { bytes: 0..data.len(), tag: Tag::new(chunk + 1), epoch: Epoch(0) };
        let pieces = vec![(run, Checksums::of(0, &data))];
        let op = Op::Write { object: self.object, chunk, pieces, holes: Vec::new(), source: Source::Repair };
        let room = self.store.make_room(&op, Taker::Chain).await?;
        self.store.perform(&op, EpochStamp::default(), None, data.freeze(), room).await
    }

    /// Reads `span` into `buffer`, which has a block for each of its checksum blocks.
    pub async fn read(&self, span: &Span, buffer: IoBuf) -> Result<(IoBuf, ReadReply)> {
        let (buffer, reply, _) = self.store.read(SessionId(0), self.object, span, buffer).await?;
        Ok((buffer, reply))
    }
}
