//! Putting a question together from its pieces. Each piece says where it belongs, as `TOKEN.OFFSET`, so that the rest of
//! a question whose start has been dropped is refused: it may hold a file's data, which must never be taken for an order.

use std::collections::BTreeMap;

use rustix_futex_sync::Mutex;
use sheen_client::{Error, Fid, Result};
use sheen_proto::decode;

use super::{Asker, Get, unknown};

/// The longest question, and how many may be unfinished at once.
const MAX_QUESTION: usize = 256 << 10;
const MAX_UNFINISHED: usize = 256;

/// A user, and the random token of one of their questions.
type Key = (Option<u32>, String);

#[derive(Default)]
pub(crate) struct Questions(Mutex<Table>);

#[derive(Default)]
struct Table {
    unfinished: BTreeMap<Key, Unfinished>,
    pieces: u64,
}

#[derive(Default)]
struct Unfinished {
    bytes: Vec<u8>,
    /// The inode that it has been set on, through a mount that may change it.
    set_on: Option<Fid>,
    /// The count of pieces at its latest one.
    touched: u64,
}

impl Table {
    /// Drops the oldest question of the user who has the most, so that nobody can crowd out another.
    fn evict(&mut self) {
        let mut counts = BTreeMap::<_, usize>::new();
        for (uid, _) in self.unfinished.keys() {
            *counts.entry(*uid).or_default() += 1;
        }
        let all = self.unfinished.iter();
        let victim =
            all.max_by_key(|((uid, _), question)| (counts[uid], std::cmp::Reverse(question.touched)));
        if let Some(key) = victim.map(|(key, _)| key.clone()) {
            self.unfinished.remove(&key);
        }
    }
}

impl Questions {
    fn keep(&self, key: Key, question: Unfinished) {
        let mut table = self.0.lock();
        if table.unfinished.len() >= MAX_UNFINISHED {
            table.evict();
        }
        table.pieces += 1;
        let touched = table.pieces;
        table.unfinished.insert(key, Unfinished { touched, ..question });
    }

    /// Takes the question out of the table, and adds `piece` to it.
    fn extend(&self, asker: Asker, place: &str, piece: &[u8]) -> Result<(Key, Unfinished)> {
        let (token, offset) = place.split_once('.').ok_or_else(unknown)?;
        let key = (asker.uid, token.to_owned());
        let mut question = self.0.lock().unfinished.remove(&key).unwrap_or_default();
        if offset.parse() != Ok(question.bytes.len()) {
            return Err(Error::invalid("the start of the question is missing"));
        }
        if question.bytes.len() + piece.len() > MAX_QUESTION {
            return Err(Error::XattrTooLarge);
        }
        question.bytes.extend(piece);
        Ok((key, question))
    }

    /// Takes a piece that has been set on `fid`.
    pub(crate) fn put(&self, asker: Asker, fid: Fid, place: &str, piece: &[u8]) -> Result<()> {
        let (key, question) = self.extend(asker, place, piece)?;
        self.keep(key, Unfinished { set_on: Some(fid), ..question });
        Ok(())
    }

    /// Takes a piece that is asked of `fid`: `PLACE+HEX`, or for the last one `PLACE=HEX`, which gives the question.
    pub(crate) fn take(&self, asker: Asker, fid: Fid, piece: &str) -> Result<Option<Get>> {
        let (place, digits) = piece.split_once(['+', '=']).ok_or_else(unknown)?;
        let (key, question) = self.extend(asker, place, &hex::decode(digits).map_err(|_| unknown())?)?;
        if !piece.contains('=') {
            self.keep(key, question);
            return Ok(None);
        }
        let asked: Get = decode(&question.bytes).map_err(|_| unknown())?;
        if asked.changes() && question.set_on != Some(fid) {
            Err(Error::NotPermitted)
        } else {
            Ok(Some(asked))
        }
    }
}

#[test]
fn a_full_table_drops_the_oldest_of_its_greediest_user_and_refuses_the_rest_of_that() {
    let questions = Questions::default();
    let order = sheen_proto::encode(&Get::Unlink(super::get::Unlink { names: vec![b"x".into()] }));
    let user = |uid| Asker { uid: Some(uid), thread: 0 };
    let put = |uid, place: &str, piece: &[u8]| questions.put(user(uid), Fid::ROOT, place, piece);
    let is_whole = |uid, token: &str, len: usize| {
        matches!(questions.take(user(uid), Fid::ROOT, &format!("{token}.{len}=")), Ok(Some(_)))
    };
    put(1, "0.0", &order).unwrap();
    put(2, "oldest.0", b"start").unwrap();
    for stale in 0..MAX_UNFINISHED {
        put(2, &format!("z{stale}.0"), b"stale").unwrap();
    }
    assert!(put(2, "oldest.5", &order).is_err());
    assert!(!is_whole(2, "oldest", order.len()));

    put(2, "1.0", &order).unwrap();
    put(2, "2.0", &order).unwrap();
    assert!(is_whole(2, "1", order.len()), "stale questions must make room for new ones");
    assert!(!is_whole(2, "0", order.len()), "it is another user's");
    assert!(is_whole(1, "0", order.len()));
}
