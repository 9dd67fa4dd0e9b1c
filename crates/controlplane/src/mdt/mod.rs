//! The MDT's state machine. A command carries everything that is not in the rows (the time, the
//! chosen OSTs, what the objects said), so that every member, and every replay, decides the same.

mod attributes;
mod namespace;
mod permission;
pub(crate) mod tables;
mod xattrs;

use serde::{Deserialize, Serialize};
use sheen_proto::inode::{Attr, Credentials, FileKind};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::Change;
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Fid, MdtIndex, OstIndex, RequestId, Result, SessionId, Timestamp, decode, encode};
use sheen_volume::Key;

use self::tables::{ANSWERS, Counters, Mark, SESSIONS, SessionRow, TRUNCATES, Tables};
use crate::raft::Rows;

/// An entry of the MDT's log.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// Makes the root if this is the first start. The outcome is the new incarnation.
    Start {
        index: MdtIndex,
        root_owner: (u32, u32),
        now: Timestamp,
    },
    Connect {
        session: SessionId,
        owner: Option<u128>,
    },
    Evict(SessionId),
    /// Drops an evicted session that no OST will listen to any more.
    Forget(SessionId),
    /// A client's request. The outcome is an `Attr`.
    Change {
        id: RequestId,
        who: Credentials,
        change: Change,
        prepared: Prepared,
        now: Timestamp,
    },
    /// Someone is about to be allowed to write.
    MarkOpen(Fid),
    /// The last writer has left, or a truncate has reached every object: the size is as given.
    Settle {
        fid: Fid,
        written: ObjectStat,
        mark: Mark,
    },
    /// These orphans' objects are gone.
    Reap(Vec<Fid>),
}

/// What the MDS found out before it proposed a change.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Prepared {
    pub(crate) has_room: bool,
    pub(crate) placement: Option<Placement>,
    /// The caller acts through a file that it has, or is about to have, open for writing.
    pub(crate) open_for_write: bool,
    pub(crate) written: Option<ObjectStat>,
}

/// Where a new file's objects go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) stripe_size: u32,
    pub(crate) osts: Vec<OstIndex>,
}

/// One client request being applied.
struct Call<'a> {
    tables: Tables<'a>,
    session: SessionId,
    who: &'a Credentials,
    prepared: &'a Prepared,
    now: Timestamp,
}

pub(crate) fn apply(rows: &Rows, command: &[u8]) -> Result<Vec<u8>> {
    let tables = Tables(rows);
    let session_key = |session: SessionId| Key::new(SESSIONS).u128(session.0);
    match decode(command)? {
        Command::Start { index, root_owner, now } => {
            return Ok(encode(&start(tables, index, root_owner, now)?));
        }
        Command::Change { id, who, change, prepared, now } => {
            let call = Call { tables, session: id.session, who: &who, prepared: &prepared, now };
            return Ok(encode(&once(rows, id, &prepared, || call.change(change))?));
        }
        Command::Connect { session, owner } => {
            if rows.get::<SessionRow>(&session_key(session))?.is_none() {
                rows.put(session_key(session), &SessionRow { owner, evicted: false, floor: 0 });
            }
        }
        Command::Evict(session) => {
            rows.put(session_key(session), &SessionRow { owner: None, evicted: true, floor: 0 })
        }
        Command::Forget(session) => {
            drop_answers(rows, session, 0..u64::MAX)?;
            rows.remove(session_key(session));
        }
        Command::MarkOpen(fid) => {
            let mut inode = tables.inode(fid)?;
            let file = inode.file()?;
            (file.mark, file.has_objects) = (Mark::Open, true);
            tables.put_inode(&inode);
        }
        Command::Settle { fid, written, mark } => {
            let mut inode = tables.inode(fid)?;
            let file = inode.file()?;
            if std::mem::replace(&mut file.mark, mark) == Mark::Truncating {
                // The truncate set the mtime, and the writes before it must not move that again.
                file.stamp = file.stamp.max(written.stamp);
                rows.remove(Key::new(TRUNCATES).fid(fid));
            }
            inode.absorb(written);
            tables.put_inode(&inode);
        }
        Command::Reap(fids) => fids.into_iter().try_for_each(|fid| tables.remove_inode(fid))?,
    }
    Ok(encode(&()))
}

fn start(tables: Tables<'_>, index: MdtIndex, root_owner: (u32, u32), now: Timestamp) -> Result<u64> {
    if tables.counters()?.is_none() {
        let (next_file, next_object) = (Fid::first_file(index), Fid::first_object(index));
        let holds_root = Fid::ROOT.mdt() == index;
        tables.put_counters(&Counters { incarnation: 0, inodes: holds_root.into(), next_file, next_object });
        if holds_root {
            let attr = Attr::new(Fid::ROOT, FileKind::Directory, 0o755, root_owner, now);
            tables.put_inode(&namespace::new_directory(attr, Fid::ROOT, StripeSpec::default()));
        }
    }
    tables.count(|counters| {
        counters.incarnation += 1;
        counters.incarnation
    })
}

/// Whether the session has so many answers remembered that a full MDT can take no further one.
pub(crate) fn is_far_ahead(id: RequestId) -> bool {
    id.number.saturating_sub(id.floor) > 4096
}

/// Runs `change` unless request `id` has been answered, and remembers the answer, a refusal too.
fn once(
    rows: &Rows,
    id: RequestId,
    prepared: &Prepared,
    change: impl FnOnce() -> Result<Attr>,
) -> Result<Result<Attr>> {
    let (session_key, answer_key) =
        (Key::new(SESSIONS).u128(id.session.0), Key::new(ANSWERS).u128(id.session.0).u64(id.number));
    let session =
        rows.get::<SessionRow>(&session_key)?.filter(|session| !session.evicted).ok_or(Error::Evicted)?;
    if id.number < session.floor.max(id.floor) {
        return Err(Error::invalid("the request's number is below its session's floor"));
    }
    if let Some(answer) = rows.get(&answer_key)? {
        return Ok(answer);
    }
    if is_far_ahead(id) && !prepared.has_room {
        return Err(Error::NoSpace);
    }
    let answer = rows.atomically(change);
    if let Err(fault @ Error::Io(_)) = answer {
        return Err(fault);
    }
    rows.put(answer_key, &answer);
    if id.floor > session.floor {
        drop_answers(rows, id.session, session.floor..id.floor)?;
        rows.put(session_key, &SessionRow { floor: id.floor, ..session });
    }
    Ok(answer)
}

fn drop_answers(rows: &Rows, session: SessionId, numbers: std::ops::Range<u64>) -> Result<()> {
    let key = |number| Key::new(ANSWERS).u128(session.0).u64(number);
    rows.scan::<()>(key(numbers.start)..key(numbers.end), usize::MAX)?
        .into_iter()
        .for_each(|(key, ())| rows.remove(key));
    Ok(())
}

impl Call<'_> {
    fn change(&self, change: Change) -> Result<Attr> {
        match change {
            Change::Make { at, mode, umask, node } => self.make(&at, (mode, umask), node),
            Change::Link { fid, at } => self.link(fid, &at),
            Change::Unlink(at) => self.remove(&at, FileKind::File),
            Change::RemoveDir(at) => self.remove(&at, FileKind::Directory),
            Change::Rename { from, to, mode } => self.rename(&from, &to, mode),
            Change::SetAttr { fid, set, .. } => self.set_attr(fid, &set),
            Change::SetDefault { fid, stripe } => self.set_default(fid, stripe),
            Change::SetXattr { fid, name, value, mode } => self.set_xattr(fid, &name, value.as_deref(), mode),
        }
    }
}
