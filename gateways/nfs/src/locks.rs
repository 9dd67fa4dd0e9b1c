//! Byte-range locks, each of which is a record lock in Sheen.
//!
//! Linux sends `flock` as a lock on the whole file, which nothing tells from that of `fcntl`. So an owner that has the
//! whole file locked in one mode holds Sheen's `flock` too.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_client::{Error, File, Lock, LockMode, LockOwner};
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::lock::Table;
use tokio::time::{Instant, sleep};

use crate::compound::Compound;
use crate::opens::Owners;
use crate::peers::{Held, Key, Owner, Peer};
use crate::protocol::{OPAQUE_LIMIT, Result, Status};
use crate::seals::Other;
use crate::shares::{READ, WRITE};
use crate::xdr::{Reader, Writer};

const CB_NOTIFY_LOCK: u32 = 13;
/// For how long, and how often, a lock that a client waits for is looked at. Linux asks again by then.
const WATCH: Duration = Duration::from_secs(30);
const FIRST_LOOK: Duration = Duration::from_millis(10);
const LAST_LOOK: Duration = Duration::from_millis(500);

/// One lock owner's hold on one file.
pub(crate) struct Locker {
    pub(crate) file: Arc<File>,
    pub(crate) open: Other,
    /// Its name in Sheen.
    id: u64,
    held: Mutex<Table<()>>,
    turn: tokio::sync::Mutex<()>,
}

/// The mode, and whether the client is going to wait.
fn lock_type(args: &mut Reader) -> Result<(LockMode, bool)> {
    match args.u32()? {
        kind @ 1..=4 => Ok((if kind % 2 == 1 { LockMode::Shared } else { LockMode::Exclusive }, kind > 2)),
        _ => Err(Status::Badxdr),
    }
}

fn bytes(args: &mut Reader) -> Result<RangeInclusive<u64>> {
    let first = args.u64()?;
    let len = args.u64()?;
    let end = if len == u64::MAX { Some(u64::MAX) } else { first.checked_add(len) };
    end.filter(|_| len > 0 && first <= MAX_FILE_SIZE)
        .map(|end| first..=(end - 1).min(MAX_FILE_SIZE))
        .ok_or(Status::Inval)
}

fn record(id: u64, mode: LockMode, bytes: RangeInclusive<u64>) -> Lock {
    let mut lock = Lock::new(LockOwner::Record(id), mode);
    lock.first = *bytes.start();
    lock.last = *bytes.end();
    lock
}

/// The `flock` that goes with a record lock on the whole file.
fn flock(lock: Lock) -> Option<Lock> {
    let (LockOwner::Record(id), 0, MAX_FILE_SIZE) = (lock.owner, lock.first, lock.last) else { return None };
    Some(Lock::new(LockOwner::Flock(id), lock.mode))
}

async fn conflict(file: &File, lock: Lock) -> Result<Option<Lock>> {
    for lock in [lock].into_iter().chain(flock(lock)) {
        if let Some(conflict) = file.conflicting_lock(lock).await? {
            return Ok(Some(conflict));
        }
    }
    Ok(None)
}

impl Locker {
    pub(crate) fn holds_any(&self) -> bool {
        self.held.lock().count() > 0
    }

    /// Whether it has no lock, and no call is about to give it one.
    pub(crate) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && !self.holds_any()
    }

    /// Makes the `flock` agree with the record locks. That never takes more than was held just before.
    async fn settle_flock(&self) -> Result<(), Error> {
        let whole = self.held.lock().locks().next().and_then(flock);
        match self
            .file
            .lock(whole.unwrap_or(Lock::new(LockOwner::Flock(self.id), LockMode::Unlocked)), async {})
            .await
        {
            // Parts have grown together, or a conversion has had to let go. The record lock holds in any case.
            Err(Error::WouldBlock) => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns what is in the way, if anything.
    async fn set(&self, lock: Lock) -> Result<Option<Lock>> {
        let _turn = self.turn.lock().await;
        let whole = flock(lock).filter(|_| lock.mode != LockMode::Unlocked);
        // A conversion of a `flock` that fails lets go of it, so it is tried only if it should work.
        if whole.is_some()
            && self.holds_any()
            && let Some(conflict) = conflict(&self.file, lock).await?
        {
            return Ok(Some(conflict));
        }
        let take = async {
            for lock in whole.into_iter().chain([lock]) {
                self.file.lock(lock, async {}).await?;
            }
            self.held.lock().set((), lock);
            Ok(())
        };
        let taken = take.await;
        if taken.is_err() || whole.is_none() {
            self.settle_flock().await?;
        }
        match taken {
            // Its holder may have gone since.
            Err(Error::WouldBlock) => Ok(Some(conflict(&self.file, lock).await?.unwrap_or(lock))),
            taken => Ok(taken.map(|()| None)?),
        }
    }
}

impl Compound<'_> {
    /// Sheen does not say who another client's owner is.
    fn deny(&mut self, Lock { first, last, mode, .. }: Lock) -> Result<()> {
        let len = if last == MAX_FILE_SIZE { u64::MAX } else { last - first + 1 };
        self.out.u64(first).u64(len).u32(if mode == LockMode::Shared { 1 } else { 2 }).u64(0).opaque(&[]);
        self.error_has_body = true;
        Err(Status::Denied)
    }

    /// Tells the client once the lock that it waits for is free. Left to itself, it would ask ever more rarely.
    fn watch(&self, peer: &Peer, owner: &[u8], file: &Arc<File>, lock: Lock) {
        let Ok(place) = peer.watches.clone().try_acquire_owned() else { return };
        let mut notice = Writer::default();
        let server = self.server.clone();
        let file = Arc::downgrade(file);
        let client = peer.id;
        let Ok(fid) = self.fid() else { return };
        notice.u32(CB_NOTIFY_LOCK).opaque(&server.seals.handle(fid)).u64(client).opaque(owner);
        self.server.env.spawn(async move {
            let _place = place;
            let began = Instant::now();
            let mut pause = FIRST_LOOK;
            while began.elapsed() < WATCH {
                sleep(pause).await;
                pause = (pause * 2).min(LAST_LOOK);
                let Some(file) = file.upgrade() else { return };
                if conflict(&file, lock).await == Ok(None) {
                    drop(file);
                    server.call_back(client, &notice).await;
                    return;
                }
            }
        });
    }

    /// Reads who is locking, and returns the key of that owner's stateid, which it makes if need be.
    fn locker(&mut self, peer: &Peer) -> Result<Key> {
        let is_new = self.args.bool()?;
        let fid = self.fid()?;
        if !is_new {
            let stateid = self.stateid()?;
            let _seqid = self.args.u32()?;
            return Ok(peer.state.lock().named(stateid, Some(fid))?.key.clone());
        }
        let _seqid = self.args.u32()?;
        let stateid = self.stateid()?;
        let _lock_seqid = self.args.u32()?;
        let _client = self.args.u64()?;
        let owner = self.args.opaque(OPAQUE_LIMIT)?;
        let mut state = peer.state.lock();
        let file = state.named(stateid, Some(fid))?.open()?.file.clone();
        let key = Key(fid, Owner::Lock(stateid.other, owner.to_vec()));
        if state.keyed(&key).is_none() {
            let locker = Locker {
                file,
                open: stateid.other,
                id: peer.name_for(&owner),
                held: Default::default(),
                turn: Default::default(),
            };
            state.add(self.server, key.clone(), Held::Lock(Arc::new(locker)))?;
        }
        Ok(key)
    }

    fn find_locker(peer: &Peer, key: &Key) -> Result<Arc<Locker>> {
        match peer.state.lock().keyed(key).map(|entry| &entry.held) {
            Some(Held::Lock(locker)) => Ok(locker.clone()),
            _ => Err(Status::BadStateid),
        }
    }

    async fn take_lock(
        &mut self,
        peer: &Peer,
        key: &Key,
        mode: LockMode,
        waits: bool,
        reclaims: bool,
        bytes: RangeInclusive<u64>,
    ) -> Result<()> {
        let (locker, Key(fid, Owner::Lock(_, owner))) = (Self::find_locker(peer, key)?, key) else {
            return Err(Status::BadStateid);
        };
        self.check_phase(reclaims)?;
        let access =
            peer.state.lock().get(locker.open).ok_or(Status::BadStateid)?.open()?.share.mode().access;
        Status::Openmode.unless(access & if mode == LockMode::Shared { READ } else { WRITE } != 0)?;
        let lock = record(locker.id, mode, bytes);
        // Before any new lock, which would be taken for an inherited one.
        self.server.inherit(fid.mdt()).await;
        Status::ReclaimBad.unless(!reclaims || self.server.is_recoverable(*fid, lock))?;
        let Some(conflict) = locker.set(lock).await? else { return Ok(()) };
        if waits {
            self.watch(peer, owner, &locker.file, lock);
        }
        self.deny(conflict)
    }

    pub(crate) async fn lock(&mut self) -> Result<()> {
        let (mode, waits) = lock_type(&mut self.args)?;
        let reclaims = self.args.bool()?;
        let bytes = bytes(&mut self.args)?;
        let peer = self.peer()?;
        let key = self.locker(&peer)?;
        let taken = self.take_lock(&peer, &key, mode, waits, reclaims, bytes).await;
        let mut state = peer.state.lock();
        let entry = state.keyed(&key).ok_or(taken.err().unwrap_or(Status::BadStateid))?;
        if taken.is_ok() {
            self.give(entry.advance());
        } else if entry.stateid.seqid == 0 && matches!(&entry.held, Held::Lock(locker) if locker.is_idle()) {
            let unknown = entry.stateid.other;
            state.remove(unknown);
        }
        taken
    }

    pub(crate) async fn unlock(&mut self) -> Result<()> {
        let _kind = self.args.u32()?;
        let _seqid = self.args.u32()?;
        let stateid = self.stateid()?;
        let bytes = bytes(&mut self.args)?;
        let peer = self.peer()?;
        let key = peer.state.lock().named(stateid, Some(self.fid()?))?.key.clone();
        let locker = Self::find_locker(&peer, &key)?;
        locker.set(record(locker.id, LockMode::Unlocked, bytes)).await?;
        let stateid = peer.state.lock().keyed(&key).ok_or(Status::BadStateid)?.advance();
        self.give(stateid);
        Ok(())
    }

    pub(crate) async fn test_lock(&mut self) -> Result<()> {
        let (mode, _) = lock_type(&mut self.args)?;
        let bytes = bytes(&mut self.args)?;
        let _client = self.args.u64()?;
        let owner = self.args.opaque(OPAQUE_LIMIT)?;
        let peer = self.peer()?;
        let fid = self.fid()?;
        let open = peer.state.lock().opens_of(fid).next().map(|open| open.file.clone());
        let file = match open {
            Some(file) => file,
            None => Arc::new(
                crate::opens::open_file(&self.server.client, &self.who, fid, READ, Owners::AreLetIn).await?,
            ),
        };
        conflict(&file, record(peer.name_for(&owner), mode, bytes))
            .await?
            .map_or(Ok(()), |conflict| self.deny(conflict))
    }
}
