//! What an OST remembers of each client: which writes it has had, and whether it is fenced. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sheen_proto::{Error, RequestId, Result, SessionId, Timestamp, capability};
use sheen_volume::stored::{decode, encode};
use sheen_volume::{Change, Key, Stored};

use super::rows::SESSIONS;

/// How far a request's number may run ahead of its session's floor.
const MAX_WINDOW: u64 = 1 << 20;
/// A session that ended unnoticed is forgotten after this long. The MDS fences all others.
const MEMORY: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Session {
    floor: u64,
    /// The numbers from the floor up that have been applied, each with where a punch began.
    applied: BTreeMap<u64, u64>,
    fenced: bool,
    forget_after: Timestamp,
}

impl Stored for Session {}

#[derive(Default)]
pub(super) struct Sessions {
    sessions: BTreeMap<SessionId, Session>,
    dirty: BTreeSet<SessionId>,
}

impl Sessions {
    pub(super) fn from_rows(rows: Vec<(Key, Vec<u8>)>) -> Result<Self> {
        let sessions = rows.iter().map(|(key, row)| Ok((SessionId(key.fields().u128()?), decode(row)?)));
        Ok(Self { sessions: sessions.collect::<Result<_>>()?, dirty: BTreeSet::new() })
    }

    pub(super) fn check_not_fenced(&self, session: SessionId) -> Result<()> {
        if self.sessions.get(&session).is_some_and(|session| session.fenced) {
            Err(Error::Evicted)
        } else {
            Ok(())
        }
    }

    /// Whether the request has yet to be applied.
    pub(super) fn is_new(&self, id: RequestId) -> Result<bool> {
        self.check_not_fenced(id.session)?;
        let session = self.sessions.get(&id.session);
        if id.number < session.map_or(0, |session| session.floor)
            || id.number.wrapping_sub(id.floor) > MAX_WINDOW
        {
            return Err(Error::invalid("the request's number is outside its session's window"));
        }
        Ok(session.is_none_or(|session| !session.applied.contains_key(&id.number)))
    }

    /// Takes in what `news` adds. News of different requests may come in any order.
    pub(super) fn merge(&mut self, id: SessionId, news: Session) {
        self.dirty.insert(id);
        let session = self.sessions.entry(id).or_default();
        if news.fenced {
            *session = news;
        } else if !session.fenced {
            session.floor = session.floor.max(news.floor);
            session.applied.extend(news.applied);
            while session.applied.first_key_value().is_some_and(|(number, _)| *number < session.floor) {
                session.applied.pop_first();
            }
            session.forget_after = session.forget_after.max(news.forget_after);
        }
    }

    pub(super) fn reach_of(&self, id: RequestId) -> Option<u64> {
        self.sessions.get(&id.session)?.applied.get(&id.number).copied()
    }

    pub(super) fn note_applied(&mut self, id: RequestId, reach: u64, now: Timestamp) {
        let applied = [(id.number, reach)].into();
        let forget_after = now.plus(MEMORY);
        self.merge(id.session, Session { floor: id.floor, applied, fenced: false, forget_after });
    }

    /// A fence has to outlast only the capabilities that the session already has.
    pub(super) fn fence(&mut self, id: SessionId, now: Timestamp) {
        self.merge(
            id,
            Session { fenced: true, forget_after: now.plus(3 * capability::LIFETIME), ..Session::default() },
        );
    }

    pub(super) fn clear(&mut self) {
        self.dirty.extend(std::mem::take(&mut self.sessions).into_keys());
    }

    /// Everything, as news of a few hundred bytes each.
    pub(super) fn export(&self) -> Vec<(SessionId, Session)> {
        let mut news = Vec::new();
        for (id, session) in &self.sessions {
            let numbers: Vec<_> = session.applied.clone().into_iter().collect();
            let parts = numbers.chunks(48).chain(numbers.is_empty().then_some(&[][..]));
            news.extend(
                parts.map(|part| (*id, Session { applied: part.iter().copied().collect(), ..*session })),
            );
        }
        news
    }

    pub(super) fn forget_old(&mut self, now: Timestamp) {
        self.dirty
            .extend(self.sessions.extract_if(.., |_, session| session.forget_after < now).map(|(id, _)| id));
    }

    pub(super) fn capture(&mut self, changes: &mut Vec<Change>) {
        let dirty = std::mem::take(&mut self.dirty).into_iter();
        changes.extend(dirty.map(|id| (Key::new(SESSIONS).u128(id.0), self.sessions.get(&id).map(encode))));
    }
}
