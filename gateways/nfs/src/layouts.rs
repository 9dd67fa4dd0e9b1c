//! Layouts: sparse, of the whole file, and with its own striping.
//!
//! Nothing tells a data server that a layout has ended, so the handle in it ends by itself, before the lease of a client
//! that has gone silent can. That fences the client before its locks go to another, also if the gateway dies, whose locks the MDS
//! keeps for as long. A layout is recalled shortly before,
//! so that a client that is still at work gets a new one in good order.

use std::sync::Arc;
use std::time::Duration;

use sheen_client::Fid;
use sheen_client::gateway::FileExt;
use tokio::time::Instant;

use crate::Server;
use crate::compound::Compound;
use crate::peers::{Entry, Held, Key, Owner, Peer, State};
use crate::protocol::{FILES_LAYOUT, MAX_MESSAGE, Result, Status};
use crate::reply_size::LAYOUTGET_BYTES;
use crate::seals::{Other, StateId, Ticket};
use crate::shares::WRITE;
use crate::xdr::Writer;

/// The lease, less what the servers' clocks may differ by.
const LIFETIME: Duration = Duration::from_secs(60);
const RECALL_AFTER: Duration = Duration::from_secs(45);
const CB_LAYOUTRECALL: u32 = 5;
/// The I/O modes, which are also bits.
const READ_WRITE: u32 = 2;
const ANY: u32 = 3;

/// A client's layouts of one file.
pub(crate) struct Grant {
    modes: u32,
    /// When the oldest was given.
    given: Instant,
    recall: Recall,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Recall {
    NotDue,
    /// The client has not had it.
    Due,
    Sent,
}

impl Entry {
    fn grant(&mut self) -> Option<&mut Grant> {
        if let Held::Layout(grant) = &mut self.held { Some(grant) } else { None }
    }
}

impl State {
    /// A layout's stateid may be an old one, since the calls that change it cross.
    fn layout(&mut self, stateid: StateId, fid: Fid) -> Result<&mut Entry> {
        self.named(stateid, Some(fid))
            .map(drop)
            .or_else(|error| error.unless(error == Status::OldStateid))?;
        self.get(stateid.other).filter(|entry| entry.key.1 == Owner::Layout).ok_or(Status::BadStateid)
    }

    /// Checks that the client may be given a layout, and returns whether it asks with one that it holds.
    fn may_get(&mut self, stateid: StateId, fid: Fid) -> Result<bool> {
        match self.layout(stateid, fid).ok().and_then(Entry::grant) {
            Some(grant) => Status::Recallconflict.unless(grant.recall == Recall::NotDue).map(|()| true),
            None => self.open_of(StateId { seqid: 0, ..stateid }, fid).map(|_| false),
        }
    }
}

impl Server {
    pub(crate) fn recall_old_layouts(self: &Arc<Self>, peer: &Arc<Peer>) {
        let mut state = peer.state.lock();
        let mut due = Vec::new();
        let mut ended = Vec::new();
        for entry in state.entries() {
            let fid = entry.key.0;
            let other = entry.stateid.other;
            let Some(grant) = entry.grant().filter(|grant| grant.given.elapsed() >= RECALL_AFTER) else {
                continue;
            };
            // The client may still commit a layout whose handle has just ended.
            if grant.given.elapsed() >= crate::server::LEASE {
                ended.push(other);
                continue;
            }
            match std::mem::replace(&mut grant.recall, Recall::Sent) {
                Recall::NotDue => due.push((fid, entry.advance())),
                Recall::Due => due.push((fid, entry.stateid)),
                Recall::Sent => {}
            }
        }
        ended.into_iter().for_each(|other| drop(state.remove(other)));
        if !due.is_empty() {
            let server = self.clone();
            let client = peer.id;
            self.env.spawn(async move {
                for (fid, stateid) in due {
                    server.recall(client, fid, stateid).await;
                }
            });
        }
    }

    /// Has `work` done to a client's state, without keeping a client that has gone.
    fn with_grant<T>(&self, client: u64, other: Other, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        let peer = self.peers.lock().with_id(client).ok()?;
        let mut state = peer.state.lock();
        state.get(other).is_some().then(|| work(&mut state))
    }

    async fn recall(&self, client: u64, fid: Fid, stateid: StateId) {
        if self.with_grant(client, stateid.other, |_| ()).is_none() {
            return;
        }
        let mut recall = Writer::default();
        recall.u32(CB_LAYOUTRECALL).u32(FILES_LAYOUT).u32(ANY).bool(false).u32(1);
        stateid.write(recall.opaque(&self.seals.handle(fid)).u64(0).u64(u64::MAX));
        let answer = self.call_back(client, &recall).await;
        tracing::debug!("recalled the layout of {fid}, with the answer {answer:?}");
        self.with_grant(client, stateid.other, |state| match answer {
            Some(0) => {}
            Some(status) if status == Status::NomatchingLayout as u32 => drop(state.remove(stateid.other)),
            _ => state
                .get(stateid.other)
                .and_then(Entry::grant)
                .into_iter()
                .for_each(|grant| grant.recall = Recall::Due),
        });
    }
}

impl Compound<'_> {
    pub(crate) async fn get_layout(&mut self) -> Result<()> {
        let args = &mut self.args;
        let _signal = args.bool()?;
        let kind = args.u32()?;
        let mode = args.u32()?;
        let offset = args.u64()?;
        let len = args.u64()?;
        let least = args.u64()?;
        let stateid = self.stateid()?;
        let limit = self.args.size()?;
        let fid = self.fid()?;
        let peer = self.peer()?;
        Status::UnknownLayouttype.unless(kind == FILES_LAYOUT)?;
        Status::Badiomode.unless((1..ANY).contains(&mode))?;
        Status::Inval.unless(
            least <= len
                && [len, least].iter().all(|len| *len == u64::MAX || offset.checked_add(*len).is_some()),
        )?;
        Status::Toosmall.unless(limit >= LAYOUTGET_BYTES)?;
        let writable = mode == READ_WRITE;
        let given = Instant::now();
        let file = {
            let mut state = peer.state.lock();
            state.may_get(stateid, fid)?;
            let open = state.opens_of(fid).find(|open| !writable || open.share.mode().access & WRITE != 0);
            open.ok_or(Status::Badiomode)?.file.clone()
        };
        if writable {
            self.fid_to_change()?;
        }
        // Linux asks with every OPEN, and minds no refusal there. Otherwise it would not ask again for two minutes.
        if file.layout().is_none() {
            Status::Layoutunavailable.unless(!self.has_opened)?;
            match writable {
                true => file.move_to_objects().await?,
                // Another client may have moved it.
                false => drop(file.read_no_further(0, 0).await?),
            }
        }
        let layout = file.layout().ok_or(Status::Layoutunavailable)?;
        let (device, first) = self.server.device_for(layout).await.ok_or(Status::Layoutunavailable)?;

        let mut state = peer.state.lock();
        let adds = state.may_get(stateid, fid)?;
        let key = Key(fid, Owner::Layout);
        // A client that asks with an open has forgotten any layout, or is asking twice at once.
        let recalled = state
            .keyed(&key)
            .and_then(|entry| (entry.grant()?.recall != Recall::NotDue).then_some(entry.stateid.other));
        recalled.filter(|_| !adds).map(|other| state.remove(other));
        if state.keyed(&key).is_none() {
            state.add(
                self.server,
                key.clone(),
                Held::Layout(Grant { modes: 0, given, recall: Recall::NotDue }),
            )?;
        }
        let entry = state.keyed(&key).expect("it has just been made");
        entry.grant().into_iter().for_each(|grant| grant.modes |= mode);

        // The lease was renewed no earlier than this call began.
        let ends = self.server.now().plus(LIFETIME.saturating_sub(given.elapsed())).secs;
        let handle = self.server.seals.data_handle(&Ticket { fid, writable, ends });
        self.out.bool(true);
        self.give(entry.advance());
        self.out.u32(1).u64(0).u64(u64::MAX).u32(mode).u32(FILES_LAYOUT).nested(|out| {
            out.fixed(&device).u32(layout.stripe_size()).size(first).u64(0).u32(1).opaque(&handle);
        });
        Ok(())
    }

    /// Sheen has the size and the mtime already.
    pub(crate) fn commit_layout(&mut self) -> Result<()> {
        let _offset = self.args.u64()?;
        let _len = self.args.u64()?;
        let reclaims = self.args.bool()?;
        let stateid = self.stateid()?;
        let args = &mut self.args;
        let _last_byte = args.bool()?.then(|| args.u64()).transpose()?;
        let _mtime = args.bool()?.then(|| args.fixed::<12>()).transpose()?;
        let kind = args.u32()?;
        let _update = args.opaque(MAX_MESSAGE)?;
        let fid = self.fid_to_change()?;
        let peer = self.peer()?;
        Status::UnknownLayouttype.unless(kind == FILES_LAYOUT)?;
        if reclaims {
            self.check_phase(true)?;
        }
        let modes =
            peer.state.lock().layout(stateid, fid).ok().and_then(Entry::grant).map(|grant| grant.modes);
        Status::Badlayout.unless(reclaims || modes.is_some_and(|modes| modes & READ_WRITE != 0))?;
        self.out.bool(false);
        Ok(())
    }

    pub(crate) fn return_layout(&mut self) -> Result<()> {
        let reclaims = self.args.bool()?;
        let kind = self.args.u32()?;
        let mode = self.args.u32()?;
        let scope = self.args.below(4)?;
        let peer = self.peer()?;
        Status::UnknownLayouttype.unless(kind == FILES_LAYOUT)?;
        Status::Inval.unless((1..=ANY).contains(&mode) && scope > 0)?;
        let one = match scope {
            1 => Some((self.args.u64()?, self.args.u64()?, self.stateid()?, self.args.opaque(MAX_MESSAGE)?)),
            _ => None,
        };
        let fid = if scope == 3 { Fid::ROOT } else { self.fid()? };
        if reclaims {
            return self.check_phase(true).map(|()| _ = self.out.bool(false));
        }
        let mut state = peer.state.lock();
        let give_back = |entry: &mut Entry| {
            let grant = entry.grant()?;
            grant.modes &= !mode;
            (grant.modes == 0).then_some(entry.stateid.other)
        };
        let (emptied, left): (Vec<_>, _) = match one {
            // Part of a layout is of no use to anyone else, so its holder keeps the whole.
            Some((offset, len, stateid, _)) => {
                let entry = state.layout(stateid, fid)?;
                let emptied = if (offset, len) == (0, u64::MAX) { give_back(entry) } else { None };
                (emptied.into_iter().collect(), emptied.is_none().then(|| entry.advance()))
            }
            None => (
                state
                    .entries()
                    .filter(|entry| scope == 3 || entry.key.0.ver == fid.ver)
                    .filter_map(give_back)
                    .collect(),
                None,
            ),
        };
        emptied.into_iter().for_each(|other| drop(state.remove(other)));
        self.out.bool(left.is_some());
        left.into_iter().for_each(|stateid| self.give(stateid));
        Ok(())
    }
}
