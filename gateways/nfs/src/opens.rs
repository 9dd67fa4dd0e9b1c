//! Open files, and their stateids. Each is a file that the gateway has open in Sheen.

use std::sync::Arc;

use sheen_client::gateway::{ClientExt, Credentials, FileExt, OpenOptionsExt};
use sheen_client::{Attr, Client, Error, Fid, File, FileKind, OpenOptions, SetAttr};

use crate::attributes::{self, SIZE, set};
use crate::compound::Compound;
use crate::peers::{Entry, Held, Key, Owner, State};
use crate::protocol::{OPAQUE_LIMIT, Result, Status};
use crate::seals::{Other, StateId};
use crate::shares::{Mode, READ, Share, WRITE};

const LOCKTYPE_POSIX: u32 = 0x04;
const MAY_NOTIFY_LOCK: u32 = 0x20;
/// The bits of `share_access` that ask for delegations, of which none is given.
const WANTS: u32 = 0x3_ff00;
const WANT_NO_DELEG: u32 = 0x400;
const WANT_CANCEL: u32 = 0x500;

pub(crate) struct Open {
    pub(crate) file: Arc<File>,
    pub(crate) share: Share,
}

/// How an OPEN makes its file.
struct Making {
    set: SetAttr,
    bits: u128,
    must_be_new: bool,
    /// The hash of an exclusive create's verifier, which the file gets as the nanoseconds of its atime.
    mark: Option<u32>,
}

/// Whether the owner of a file may open it whatever its mode, as for I/O to a file that it made read-only.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owners {
    AreChecked,
    AreLetIn,
}

pub(crate) async fn open_file(
    client: &Client,
    who: &Credentials,
    fid: Fid,
    access: u32,
    owners: Owners,
) -> Result<File> {
    let namespace = client.namespace_for(who.clone());
    let options = OpenOptions::new().read(access & READ != 0).write(access & WRITE != 0);
    let mut opened = namespace.open(fid, &options).await;
    // A client has to read a program to run it.
    if access == READ && matches!(opened, Err(Error::Access)) {
        opened = namespace.open(fid, &options.clone().execute(true)).await;
    }
    let Err(error) = opened else { return Ok(opened?.1) };
    let attr = namespace.attr(fid).await?;
    check_regular(&attr)?;
    if error == Error::Access && owners == Owners::AreLetIn && attr.uid == who.uid {
        return Ok(client.namespace_for(Credentials::default()).open(fid, &options).await?.1);
    }
    Err(error.into())
}

pub(crate) fn check_regular(attr: &Attr) -> Result<()> {
    match attr.kind {
        FileKind::File => Ok(()),
        FileKind::Directory => Err(Status::Isdir),
        FileKind::Symlink => Err(Status::Symlink),
        _ => Err(Status::WrongType),
    }
}

impl State {
    /// The open that a stateid names, itself or by a lock.
    pub(crate) fn open_of(&mut self, stateid: StateId, fid: Fid) -> Result<&mut Open> {
        let other = match &self.named(stateid, Some(fid))?.held {
            Held::Lock(locker) => locker.open,
            _ => stateid.other,
        };
        self.get(other).ok_or(Status::BadStateid)?.open()
    }

    pub(crate) fn opens_of(&self, fid: Fid) -> impl Iterator<Item = &Open> {
        self.of_file(fid)
            .filter_map(|entry| if let Held::Open(open) = &entry.held { Some(open) } else { None })
    }

    /// Removes an open with its locks, and with the last one the layout.
    fn close(&mut self, fid: Fid, open: Other) -> Vec<Held> {
        let last = self.opens_of(fid).count() == 1;
        let goes = |entry: &&Entry| match &entry.held {
            Held::Open(_) => entry.stateid.other == open,
            Held::Lock(locker) => locker.open == open,
            Held::Layout(_) => last,
        };
        let going: Vec<_> = self.of_file(fid).filter(goes).map(|entry| entry.stateid.other).collect();
        going.into_iter().filter_map(|other| self.remove(other)).collect()
    }
}

impl Entry {
    pub(crate) fn open(&mut self) -> Result<&mut Open> {
        if let Held::Open(open) = &mut self.held { Ok(open) } else { Err(Status::BadStateid) }
    }
}

impl Compound<'_> {
    /// The file of an open or a lock, for `access`.
    pub(crate) fn opened_file(&self, stateid: StateId, access: u32) -> Result<Arc<File>> {
        let peer = self.peer()?;
        let mut state = peer.state.lock();
        let open = state.open_of(stateid, self.fid()?)?;
        Status::Openmode.unless(open.share.mode().access & access != 0)?;
        open.file.check_session()?;
        Ok(open.file.clone())
    }

    /// The mode, and the kind of delegation that is wanted.
    fn share_mode(&mut self) -> Result<(Mode, u32)> {
        let access = self.args.u32()?;
        let deny = self.args.u32()?;
        Status::Inval.unless((1..=3).contains(&(access & !WANTS)) && deny <= 3)?;
        Ok((Mode { access: access & !WANTS, deny }, access & 0xff00))
    }

    fn making(&mut self) -> Result<Making> {
        let how = self.args.below(4)?;
        let verifier = (how >= 2).then(|| self.args.u64()).transpose()?;
        let peer = self.peer()?;
        let mark = verifier.map(|verifier| {
            (peer.name_for(&verifier.to_be_bytes()) % 1_000_000_000).try_into().expect("it fits")
        });
        let (set, bits) = if how == 2 { Default::default() } else { attributes::changes(&mut self.args)? };
        Ok(Making { set, bits, must_be_new: how > 0, mark })
    }

    /// Opens or makes a name in the current directory. Returns the file, and its attributes if it is new.
    async fn open_name(
        &self,
        name: &[u8],
        access: u32,
        making: Option<&Making>,
    ) -> Result<(File, Option<Attr>)> {
        let directory = self.fid()?;
        let namespace = self.namespace();
        loop {
            let refusal = match making.map(|making| (making, self.fid_to_change())) {
                Some((making, Ok(_))) => {
                    let options = OpenOptions::new()
                        .read(access & READ != 0)
                        .write(access & WRITE != 0)
                        .create_new(true);
                    let options = options.mode(making.set.mode.unwrap_or(0o600)).atime_nanos(making.mark);
                    match namespace.open_at(directory, name, &options).await {
                        Ok((attr, file)) => return Ok((file, Some(attr))),
                        Err(error) => error.into(),
                    }
                }
                Some((_, Err(refusal))) => refusal,
                None => Status::Noent,
            };
            let attr = match namespace.lookup(directory, name).await {
                Err(Error::NotFound) if refusal == Status::Exist => continue,
                Err(Error::NotFound) => return Err(refusal),
                found => found?,
            };
            let repeated = making.is_some_and(|making| making.mark == Some(attr.atime.nanos))
                && attr.uid == self.who.uid;
            Status::Exist.unless(repeated || making.is_none_or(|making| !making.must_be_new))?;
            return match self
                .open_fid(attr.fid, access, if repeated { Owners::AreLetIn } else { Owners::AreChecked })
                .await
            {
                // Another client has replaced it meanwhile.
                Err(Status::Stale) => Err(Status::Delay),
                // Linux knows no such error. With this one it looks the name up, and opens a pipe or a device by itself.
                Err(Status::WrongType) => Err(Status::Symlink),
                opened => Ok((opened?, repeated.then_some(attr))),
            };
        }
    }

    async fn open_fid(&self, fid: Fid, access: u32, owners: Owners) -> Result<File> {
        if access & WRITE != 0 && self.link.export.read_only {
            return check_regular(&self.namespace().attr(fid).await?).and(Err(Status::Rofs));
        }
        open_file(&self.server.client, &self.who, fid, access, owners).await
    }

    /// Adds to what the owner has open of the file.
    fn note_open(&self, owner: &[u8], file: &Arc<File>, mode: Mode) -> Result<StateId> {
        let peer = self.peer()?;
        let key = Key(file.fid(), Owner::Open(owner.to_vec()));
        let mut state = peer.state.lock();
        if let Some(entry) = state.keyed(&key) {
            let open = entry.open()?;
            open.share.change(open.share.mode().or(mode))?;
            if file.is_writable() && !open.file.is_writable() {
                open.file = file.clone();
            }
            return Ok(entry.advance());
        }
        let open = Open { share: Share::take(&self.server.shares, file.fid(), mode)?, file: file.clone() };
        Ok(state.add(self.server, key, Held::Open(open))?.advance())
    }

    pub(crate) async fn open(&mut self) -> Result<()> {
        let _seqid = self.args.u32()?;
        let (mode, wanted) = self.share_mode()?;
        let _client = self.args.u64()?;
        let owner = self.args.opaque(OPAQUE_LIMIT)?;
        let making = self.args.bool()?.then(|| self.making()).transpose()?;
        let (name, reclaims) = match self.args.below(7)? {
            0 => (Some(self.name()?), false),
            1 => self.args.u32().map(|_delegation| (None, true))?,
            4 => (None, false),
            // The others claim delegations.
            2 | 5 => return Err(Status::BadStateid),
            _ => return Err(Status::Notsupp),
        };
        self.check_phase(reclaims)?;
        let start = self.fid()?;
        let making = making.filter(|_| !reclaims);
        Status::Inval.unless(name.is_some() || making.is_none())?;
        let (before, (file, made)) = match &name {
            Some(name) => {
                (self.version(start).await?, self.open_name(name, mode.access, making.as_ref()).await?)
            }
            None => (
                0,
                (
                    self.open_fid(
                        start,
                        mode.access,
                        if reclaims { Owners::AreLetIn } else { Owners::AreChecked },
                    )
                    .await?,
                    None,
                ),
            ),
        };
        let file = Arc::new(file);
        let bits = match (making, &made) {
            (Some(Making { set, bits, .. }), Some(made)) => {
                self.finish_making(made, set, Some(&file)).await.map(|()| bits)?
            }
            // Of a file that was there, only the size is set, and only to 0.
            (Some(Making { set: SetAttr { size: Some(0), .. }, must_be_new: false, .. }), None) => {
                Status::Inval.unless(file.is_writable())?;
                Share::take(&self.server.shares, file.fid(), mode)?;
                let mut empty = SetAttr::default();
                empty.size = Some(0);
                self.namespace().set_attr(file.fid(), empty, Some(&file)).await.map(|_| set(&[SIZE]))?
            }
            _ => 0,
        };
        let stateid = self.note_open(&owner, &file, mode)?;
        self.go_to(file.fid());
        self.give(stateid);
        match made {
            Some(_) => self.report_change(start, before).await,
            None => _ = self.out.bool(true).u64(before).u64(before),
        }
        self.out.u32(LOCKTYPE_POSIX | MAY_NOTIFY_LOCK).bitmap(bits);
        // No delegation, and for a client that has said what it wants, why not.
        match wanted {
            0 => self.out.u32(0),
            WANT_NO_DELEG => self.out.u32(3).u32(0),
            WANT_CANCEL => self.out.u32(3).u32(7),
            _ => self.out.u32(3).u32(3),
        };
        self.has_opened = true;
        Ok(())
    }

    pub(crate) fn downgrade(&mut self) -> Result<()> {
        let stateid = self.stateid()?;
        let _seqid = self.args.u32()?;
        let (mode, _) = self.share_mode()?;
        let peer = self.peer()?;
        let mut state = peer.state.lock();
        let entry = state.named(stateid, Some(self.fid()?))?;
        let share = &mut entry.open()?.share;
        Status::Inval
            .unless(mode.access & !share.mode().access == 0 && mode.deny & !share.mode().deny == 0)?;
        share.change(mode)?;
        self.give(entry.advance());
        Ok(())
    }

    pub(crate) async fn close(&mut self) -> Result<()> {
        let _seqid = self.args.u32()?;
        let stateid = self.stateid()?;
        let fid = self.fid()?;
        let peer = self.peer()?;
        let held = {
            let mut state = peer.state.lock();
            state.named(stateid, Some(fid))?.open()?;
            state.close(fid, stateid.other)
        };
        let file = |held| match held {
            Held::Open(open) => Some(open.file),
            Held::Lock(locker) => Some(locker.file.clone()),
            Held::Layout(_) => None,
        };
        for file in held.into_iter().filter_map(file).collect::<Vec<_>>() {
            // Every write has had its own answer. A call that still has the file closes it by dropping it.
            if let Some(file) = Arc::into_inner(file) {
                let _ = file.close().await;
            }
        }
        self.give(StateId::INVALID);
        Ok(())
    }

    pub(crate) fn test_stateids(&mut self) -> Result<()> {
        let count = self.args.u32()?;
        let peer = self.peer()?;
        self.too_big().unless(count < 1024)?;
        self.out.u32(count);
        for _ in 0..count {
            let found = peer.state.lock().named(StateId::read(&mut self.args)?, None).map(drop);
            self.out.u32(found.err().map_or(0, |error| error as u32));
        }
        Ok(())
    }

    pub(crate) fn free_stateid(&mut self) -> Result<()> {
        let stateid = self.stateid()?;
        let peer = self.peer()?;
        let mut state = peer.state.lock();
        Status::LocksHeld
            .unless(matches!(&state.named(stateid, None)?.held, Held::Lock(locker) if locker.is_idle()))?;
        state.remove(stateid.other);
        Ok(())
    }
}
