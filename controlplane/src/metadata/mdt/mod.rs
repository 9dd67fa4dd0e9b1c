//! The MDT's state machine. A command carries everything that is not in the rows (the time, the
//! effects that the MDS has decided on, what the objects said), so that every member, and every replay, does the same.

mod diff;
pub(crate) mod effects;
mod history;
pub(crate) mod inode;
pub(crate) mod rows;
mod stored;
pub(crate) mod survivor;
pub(crate) mod tables;

use std::iter::repeat;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_with::{As, Same};
use sheen_proto::inode::{Attr, FileKind};
use sheen_proto::layout::{Layout, StripeSpec};
use sheen_proto::mds::{Name, Outcomes, Owner};
use sheen_proto::oss::ObjectStat;
use sheen_proto::recovery::Missed;
use sheen_proto::{
    Epoch, Error, Fid, FidSequences, MdtIndex, OstIndex, RequestId, Result, SessionId, Timestamp, encode,
};
use sheen_volume::stored::decode;
use sheen_volume::{Key, Stored};

use self::effects::Effect;
use self::history::Clock;
use self::inode::{Body, Directory, Inode, WriteState};
use self::rows::{
    Answer, Counters, Forfeit, MissedRow, Presence, Quiescence, RootDefault, SessionRow, Spare, Suspensions,
};
use self::stored::{StoredMissed, StoredOutcomes, StoredOwner, StoredStripeSpec};
use self::tables::{
    DECISIONS, FENCES, FID_RANGES, INTENTS, OPEN_ORPHANS, QUIESCENCE, ROOT_DEFAULT, SPARES, TRUNCATES,
    Tables, UNSETTLED_AFTER, answer_key, data_identity, forfeit_key, missed_of, session_key, suspensions_key,
};
use crate::metadata::plan::Locks;
use crate::raft::Rows;

/// An entry of the MDT's log.
#[derive(Serialize, Deserialize)]
pub(crate) struct LogEntry {
    pub(crate) epoch: Epoch,
    pub(crate) command: Command,
}

impl Stored for LogEntry {}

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
        #[serde(with = "As::<Option<StoredOwner>>")]
        owner: Option<Owner>,
        key: String,
    },
    Evict(SessionId),
    /// Drops an evicted session that no OST will listen to any more.
    Forget(SessionId),
    /// Applies `effects`, and remembers the answer to a client's request and the decision on a transaction.
    /// It does none of that if the request is refused as late, or as an evicted session's.
    Change {
        effects: Vec<Effect>,
        #[serde(with = "As::<Option<(Same, StoredOutcomes)>>")]
        answer: Option<(RequestId, Outcomes)>,
        decision: Option<(u64, Decision)>,
        now: Timestamp,
    },
    /// Someone is about to be allowed to write.
    OpenForWriting(Fid),
    /// The last writer has left, or a truncate has reached every object: the size is as given.
    Settle {
        fid: Fid,
        written: ObjectStat,
        write_state: WriteState,
        made: u16,
    },
    /// These orphans' objects are gone.
    Reap(Vec<Fid>),
    /// A small file is about to be copied to these objects.
    Spare(Fid, Layout),
    /// The objects of the spare layout that starts with this one are gone.
    DropSpare(Fid),
    /// Prepares this MDT's part of a transaction.
    Prepare(u64, TransactionIntent),
    /// Ends an intent. With a time and the epoch of the decision, it commits.
    Resolve(u64, Option<(Timestamp, Epoch)>),
    /// Every participant has committed.
    DropDecision(u64),
    /// The root's default layout, unless a higher version is known.
    RootDefault(u64, #[serde(with = "As::<StoredStripeSpec>")] StripeSpec),
    /// Only brings its epoch.
    Seal,
    /// One step of freeing a deleted snapshot.
    Prune(Epoch),
    /// A lapsed session loses its leases and locks, and the identity that its capabilities name.
    Suspend(SessionId),
    /// No OST will listen to this identity any more.
    Fenced(SessionId),
    /// Adds to what absent sessions have forfeited of a file.
    Forfeit(Fid, Vec<(SessionId, Forfeit)>),
    /// The session has come further, unless it has been suspended again.
    Resume(SessionId, Suspensions),
    /// These orphans are open.
    KeepOrphans(Vec<Fid>),
    /// Adds to what replicas may have missed of these objects.
    Miss(#[serde(with = "As::<Vec<(Same, Same, StoredMissed)>>")] Vec<(OstIndex, Fid, Missed)>),
    /// Drops what was missed of these objects, unless that is newer than this version of the map.
    ForgetMissed(OstIndex, Vec<Fid>, u64),
    /// Every file that a recovery left in doubt has been compared with its objects.
    Rechecked,
    /// Gives a session `fids`, if it has none yet, or if its last ones ended at `spent`.
    Reserve {
        session: SessionId,
        spent: Fid,
        fids: Range<Fid>,
    },
    /// As [`Command::Change`], for records of a session's log. Each has a time of its own. They leave the session `fids`.
    Log {
        id: RequestId,
        #[serde(with = "As::<StoredOutcomes>")]
        answer: Outcomes,
        records: Vec<(Timestamp, Vec<Effect>)>,
        fids: Option<Range<Fid>>,
    },
    /// Nothing is delegated in this epoch, before this time.
    Quiesce(Timestamp),
}

/// Names a transaction: its coordinator, and a serial of that MDT.
pub(crate) type Transaction = (MdtIndex, u64);

/// What a participant has prepared.
#[derive(Serialize, Deserialize)]
pub(crate) struct TransactionIntent {
    pub(crate) transaction: Transaction,
    pub(crate) locks: Locks,
    pub(crate) effects: Vec<Effect>,
}

impl Stored for TransactionIntent {}

/// A transaction that has committed, and that some participant may not know of.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// The client's request that it carries out.
    pub(crate) request: Option<(SessionId, u64)>,
    /// Each participant, and the serial of its intent.
    pub(crate) intents: Vec<(MdtIndex, u64)>,
    /// The epoch of the whole transaction, which it gets as it is applied. No intent has a higher one.
    pub(crate) epoch: Epoch,
}

impl Stored for Decision {}

pub(crate) fn apply(rows: &Rows, entry: &[u8]) -> Result<Vec<u8>> {
    let tables = Tables(rows);
    let LogEntry { epoch, command } = decode(entry)?;
    let clock = tables.enter(epoch)?;
    let outcome = carry_out(tables, command, &clock)?;
    tables.preserve(clock.newest).map(|()| outcome)
}

fn carry_out(tables @ Tables(rows): Tables<'_>, command: Command, clock: &Clock) -> Result<Vec<u8>> {
    match command {
        Command::Start { index, root_owner, now } => {
            return Ok(encode(&start(tables, index, root_owner, now)?));
        }
        Command::Change { effects, answer, decision, now } => {
            answer.map_or(Ok(()), |(id, answer)| remember(tables, id, answer))?;
            tables.apply_all(effects.into_iter().zip(repeat(now)))?;
            if let Some((serial, decision)) = decision {
                rows.put(Key::new(DECISIONS).u64(serial), &Decision { epoch: clock.epoch, ..decision });
            }
        }
        Command::Log { id, answer, records, fids } => {
            remember(tables, id, answer)?;
            tables.apply_all(
                records.into_iter().flat_map(|(now, effects)| effects.into_iter().zip(repeat(now))),
            )?;
            fids.into_iter().for_each(|fids| tables.put_fid_range(id.session, fids));
        }
        Command::Reserve { session, spent, fids } => {
            let is_live = rows.get::<SessionRow>(&session_key(session))?.is_some_and(|row| !row.evicted);
            if is_live && tables.fid_range(session)?.is_none_or(|last| last.end == spent) {
                tables.count(|counters| counters.next_file = counters.next_file.max(fids.end))?;
                tables.put_fid_range(session, fids);
            }
        }
        Command::Quiesce(until) => rows.put(Key::new(QUIESCENCE), &Quiescence { epoch: clock.epoch, until }),
        Command::Connect { session, owner, key } => {
            if rows.get::<SessionRow>(&session_key(session))?.is_none() {
                rows.put(session_key(session), &SessionRow { owner, key, evicted: false, floor: 0 });
            }
        }
        Command::Evict(session) => rows.put(session_key(session), &SessionRow::EVICTED),
        Command::Miss(objects) => {
            for (ost, object, more) in objects {
                let key = missed_of(ost).fid(object);
                let Missed { written, destroyed, .. } =
                    rows.get(&key)?.map_or(more, |MissedRow(known)| known);
                let written = written.max(more.written);
                let destroyed = destroyed.max(more.destroyed);
                rows.put(key, &MissedRow(Missed { written, destroyed, ..more }));
            }
        }
        Command::ForgetMissed(ost, objects, version) => {
            for key in objects.into_iter().map(|object| missed_of(ost).fid(object)) {
                if rows
                    .get(&key)?
                    .is_some_and(|MissedRow(missed)| missed.written.max(missed.destroyed) <= version)
                {
                    rows.remove(key);
                }
            }
        }
        Command::Forget(session) => {
            drop_answers(rows, session, 0..u64::MAX)?;
            drop_forfeits(tables, session)?;
            rows.remove(suspensions_key(session));
            rows.remove(Key::new(FID_RANGES).u128(session.0));
            rows.remove(session_key(session));
        }
        Command::Suspend(session) => {
            let count = tables.suspensions(session)?.count;
            rows.put(Key::new(FENCES).u128(data_identity(session, count).0), &());
            rows.put(
                suspensions_key(session),
                &Suspensions { count: count.wrapping_add(1), presence: Presence::Away },
            );
        }
        Command::KeepOrphans(fids) => {
            for fid in fids {
                if tables.find(fid)?.is_some_and(|inode| inode.attr.nlink == 0) {
                    rows.put(Key::new(OPEN_ORPHANS).fid(fid), &());
                }
            }
        }
        Command::Fenced(identity) => rows.remove(Key::new(FENCES).u128(identity.0)),
        Command::Forfeit(fid, forfeits) => {
            for (session, more) in forfeits {
                if tables.suspensions(session)?.presence < Presence::Present {
                    rows.put(forfeit_key(session, fid), &tables.forfeit(session, fid)?.and(more));
                }
            }
        }
        Command::Resume(session, new) => {
            let old = tables.suspensions(session)?;
            if old.count == new.count && old.presence < new.presence {
                rows.put(suspensions_key(session), &new);
                if new.presence == Presence::Present {
                    drop_forfeits(tables, session)?;
                }
            }
        }
        Command::OpenForWriting(fid) => {
            let mut inode = tables.inode(fid)?;
            let file = inode.file()?;
            file.write_state = WriteState::Open;
            file.has_objects = true;
            tables.put_inode(&inode);
        }
        Command::Settle { fid, written, write_state, made } => {
            let mut inode = tables.inode(fid)?;
            let file = inode.file()?;
            file.made = file.made.max(made).min(file.layout.stripe_count());
            if std::mem::replace(&mut file.write_state, write_state) == WriteState::Truncating {
                // The truncate set the mtime, and the writes before it must not move that again.
                file.stamp = file.stamp.max(written.stamp);
                rows.remove(Key::new(TRUNCATES).fid(fid));
            }
            inode.absorb(written);
            tables.put_inode(&inode);
        }
        Command::Reap(fids) => fids.into_iter().try_for_each(|fid| tables.remove_inode(fid))?,
        Command::Spare(file, layout) => {
            tables.take_objects(&layout)?;
            rows.put(Key::new(SPARES).fid(layout.object(0).1), &Spare { file, layout });
        }
        Command::DropSpare(first) => rows.remove(Key::new(SPARES).fid(first)),
        Command::Prepare(serial, intent) => {
            // A new FID must not be given out again while this is in doubt.
            for effect in intent.effects.iter().filter(|effect| matches!(effect, Effect::Make(_))) {
                let after = Fid { oid: effect.fid().oid + 1, ..effect.fid() };
                tables.count(|counters| counters.next_file = counters.next_file.max(after))?;
            }
            rows.put(Key::new(INTENTS).u64(serial), &intent);
        }
        Command::Resolve(serial, commit) => resolve(tables, serial, commit, clock.newest)?,
        Command::Seal => {}
        Command::Rechecked => survivor::end_doubt(rows, clock.epoch)?,
        Command::Prune(snapshot) => tables.prune(snapshot)?,
        Command::DropDecision(serial) => rows.remove(Key::new(DECISIONS).u64(serial)),
        Command::RootDefault(version, spec) => {
            if rows.get::<RootDefault>(&Key::new(ROOT_DEFAULT))?.is_none_or(|known| known.version < version) {
                rows.put(Key::new(ROOT_DEFAULT), &RootDefault { version, spec });
            }
        }
    }
    Ok(encode(&()))
}

fn start(tables: Tables<'_>, index: MdtIndex, root_owner: (u32, u32), now: Timestamp) -> Result<u64> {
    if tables.counters()?.is_none() {
        let next_file = Fid::first_file(index);
        let next_object = Fid::first_object(index);
        let holds_root = Fid::ROOT.mdt() == index;
        tables.put_counters(&Counters { incarnation: 0, inodes: holds_root.into(), next_file, next_object });
        if holds_root {
            let (uid, gid) = root_owner;
            let attr = Attr::new(Fid::ROOT, FileKind::Directory, 0o755, uid, gid, now);
            let folder = Attr::new(Fid::SNAPSHOTS, FileKind::Directory, 0o555, uid, gid, now);
            for attr in [attr, folder] {
                tables.put_inode(&Inode::new(attr, Body::Directory(Directory::under(Fid::ROOT))));
            }
            tables.apply(Effect::Link { fid: Fid::SNAPSHOTS, at: Name::snapshots(), present: true }, now)?;
        }
    }
    if tables.0.get::<Epoch>(&Key::new(UNSETTLED_AFTER))?.is_none() {
        tables.0.put(Key::new(UNSETTLED_AFTER), &tables.clock()?.epoch);
    }
    tables.count(|counters| {
        counters.incarnation += 1;
        counters.incarnation
    })
}

fn resolve(tables: Tables<'_>, serial: u64, commit: Option<(Timestamp, Epoch)>, newest: Epoch) -> Result<()> {
    let key = Key::new(INTENTS).u64(serial);
    if let (Some(intent), Some((now, epoch))) = (tables.0.get::<TransactionIntent>(&key)?, commit) {
        let change = || {
            for effect in &intent.effects {
                // The others have committed, so damage that stops one effect must not keep the locks held.
                match tables.0.atomically(|| tables.apply(effect.clone(), now)) {
                    Ok(()) => {}
                    Err(fault @ Error::Io(_)) => return Err(fault),
                    Err(damage) => tracing::error!(
                        "a change that other MDTs have made cannot be made to {}: {damage}; run `sheen lfsck`",
                        effect.fid()
                    ),
                }
            }
            Ok(())
        };
        // A snapshot that has the coordinator's part must have this one too.
        if epoch < newest { tables.backdate(epoch, newest, change) } else { change() }?;
    }
    tables.0.remove(key);
    Ok(())
}

/// Remembers the answer to request `id`, a refusal too, and drops those below its floor.
fn remember(tables: Tables<'_>, id: RequestId, answer: Outcomes) -> Result<()> {
    let (session, None) = tables.answer(id)? else { return Err(Error::NotReady) };
    tables.0.put(answer_key(id.session, id.number), &Answer(answer));
    if id.floor > session.floor {
        drop_answers(tables.0, id.session, session.floor..id.floor)?;
        tables.0.put(session_key(id.session), &SessionRow { floor: id.floor, ..session });
    }
    Ok(())
}

fn drop_forfeits(tables: Tables<'_>, session: SessionId) -> Result<()> {
    tables.forfeit_keys(session)?.into_iter().for_each(|key| tables.0.remove(key));
    Ok(())
}

fn drop_answers(rows: &Rows, session: SessionId, numbers: std::ops::Range<u64>) -> Result<()> {
    let keys = answer_key(session, numbers.start)..answer_key(session, numbers.end);
    rows.scan::<()>(keys, usize::MAX)?.into_iter().for_each(|(key, ())| rows.remove(key));
    Ok(())
}
