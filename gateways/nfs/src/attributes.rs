//! Attributes, to and from their encoding, and the operations on them.

use sheen_client::gateway::{AttrExt, NamespaceExt};
use sheen_client::{Attr, Fid, FileKind, SetAttr, SetTime, Space, Timestamp};
use sheen_proto::inode::{MAX_FILE_SIZE, MAX_LINKS, MAX_NAME};
use sheen_proto::mds::{MAY_EXECUTE, MAY_READ, MAY_WRITE};
use sheen_proto::small::MAX_SMALL;

use crate::Server;
use crate::compound::Compound;
use crate::protocol::{FILES_LAYOUT, MAX_IO, MAX_MESSAGE, OPAQUE_LIMIT, Result, Status};
use crate::seals::StateId;
use crate::server::LEASE;
use crate::shares::WRITE;
use crate::xdr::{Reader, Writer};

/// Defines each attribute's number, and the set of them all.
macro_rules! attributes {
    ($($name:ident = $number:literal),* $(,)?) => {
        $(pub(crate) const $name: u32 = $number;)*
        const SUPPORTED: u128 = set(&[$($name),*]);
    };
}

attributes! {
    SUPPORTED_ATTRS = 0, TYPE = 1, FH_EXPIRE_TYPE = 2, CHANGE = 3, SIZE = 4, LINK_SUPPORT = 5, SYMLINK_SUPPORT = 6,
    NAMED_ATTR = 7, FSID = 8, UNIQUE_HANDLES = 9, LEASE_TIME = 10, RDATTR_ERROR = 11, CANSETTIME = 15,
    CASE_INSENSITIVE = 16, CASE_PRESERVING = 17, CHOWN_RESTRICTED = 18, FILEHANDLE = 19, FILEID = 20,
    FILES_AVAIL = 21, FILES_FREE = 22, FILES_TOTAL = 23, HOMOGENEOUS = 26, MAXFILESIZE = 27, MAXLINK = 28,
    MAXNAME = 29, MAXREAD = 30, MAXWRITE = 31, MODE = 33, NO_TRUNC = 34, NUMLINKS = 35, OWNER = 36,
    OWNER_GROUP = 37, RAWDEV = 41, SPACE_AVAIL = 42, SPACE_FREE = 43, SPACE_TOTAL = 44, SPACE_USED = 45,
    TIME_ACCESS = 47, TIME_ACCESS_SET = 48, TIME_CREATE = 50, TIME_DELTA = 51, TIME_METADATA = 52,
    TIME_MODIFY = 53, TIME_MODIFY_SET = 54, MOUNTED_ON_FILEID = 55, FS_LAYOUT_TYPES = 62, MDSTHRESHOLD = 68,
    SUPPATTR_EXCLCREAT = 75,
}

const WRITE_ONLY: u128 = set(&[TIME_ACCESS_SET, TIME_MODIFY_SET]);
const WRITABLE: u128 = WRITE_ONLY | set(&[SIZE, MODE, OWNER, OWNER_GROUP]);
const OF_SPACE: u128 = set(&[FILES_AVAIL, FILES_FREE, FILES_TOTAL, SPACE_AVAIL, SPACE_FREE, SPACE_TOTAL]);
/// What a name tells without its inode.
const OF_ENTRY: u128 = set(&[TYPE, FSID, RDATTR_ERROR, FILEHANDLE, FILEID, MOUNTED_ON_FILEID]);

pub(crate) const fn set(mut numbers: &[u32]) -> u128 {
    let mut bits = 0;
    while let [first, rest @ ..] = numbers {
        bits = bits | 1 << *first;
        numbers = rest;
    }
    bits
}

fn members(bits: u128) -> impl Iterator<Item = u32> {
    (0..128 - bits.leading_zeros()).filter(move |number| bits >> number & 1 == 1)
}

impl Server {
    /// The change attribute. A file that is being written never has the same one twice.
    pub(crate) fn change(&self, attr: &Attr) -> u64 {
        if attr.is_being_written() {
            return self.env.random();
        }
        // An odd factor keeps an mtime that is set back from making up for the ctime.
        let mtime = attr.mtime.wrapping_nanos().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        [attr.ctime.wrapping_nanos(), attr.shard_times(), attr.size.rotate_left(32)]
            .into_iter()
            .fold(mtime, u64::wrapping_add)
    }
}

/// The attributes that have been asked for and can be given.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) bits: u128,
    space: Space,
}

impl Wanted {
    pub(crate) async fn new(server: &Server, bits: u128) -> Result<Self> {
        Status::Inval.unless(bits & WRITE_ONLY == 0)?;
        let space = if bits & OF_SPACE == 0 { Space::default() } else { server.client.space().await };
        Ok(Self { bits: bits & SUPPORTED, space })
    }

    pub(crate) fn needs_inode(self) -> bool {
        self.bits & !OF_ENTRY != 0
    }

    pub(crate) fn write(self, server: &Server, attr: &Attr, out: &mut Writer) {
        out.bitmap(self.bits)
            .nested(|out| members(self.bits).for_each(|number| _ = self.value(server, attr, number, out)));
    }

    fn value<'a>(self, server: &Server, attr: &Attr, number: u32, out: &'a mut Writer) -> &'a mut Writer {
        let fid = attr.fid;
        let space = self.space;
        let time = |out: &'a mut Writer, time: Timestamp| out.u64(time.secs.cast_unsigned()).u32(time.nanos);
        match number {
            SUPPORTED_ATTRS => out.bitmap(SUPPORTED),
            SUPPATTR_EXCLCREAT => out.bitmap(WRITABLE),
            TYPE => out.u32(match attr.kind {
                FileKind::File => 1,
                FileKind::Directory => 2,
                FileKind::BlockDevice => 3,
                FileKind::CharDevice => 4,
                FileKind::Symlink => 5,
                FileKind::Socket => 6,
                FileKind::Fifo => 7,
            }),
            FH_EXPIRE_TYPE | NAMED_ATTR | RDATTR_ERROR | CASE_INSENSITIVE => out.u32(0),
            LINK_SUPPORT | SYMLINK_SUPPORT | UNIQUE_HANDLES | CANSETTIME | CASE_PRESERVING
            | CHOWN_RESTRICTED | HOMOGENEOUS | NO_TRUNC => out.bool(true),
            CHANGE => out.u64(server.change(attr)),
            SIZE => out.u64(attr.size),
            // A snapshot has the live files' ids, and so is a file system of its own.
            FSID => out.u64(server.fsid).u64(fid.ver.into()),
            MOUNTED_ON_FILEID if fid.ver > 0 && fid.live() == Fid::ROOT => {
                out.u64(u64::MAX - u64::from(fid.ver))
            }
            FILEID | MOUNTED_ON_FILEID => out.u64(fid.inode_number()),
            FILEHANDLE => out.opaque(&server.seals.handle(fid)),
            LEASE_TIME => out.u32(LEASE.as_secs().try_into().expect("it is short")),
            FILES_AVAIL | FILES_FREE => out.u64(space.free_inodes),
            FILES_TOTAL => out.u64(space.total_inodes),
            SPACE_AVAIL | SPACE_FREE => out.u64(space.free_bytes),
            SPACE_TOTAL => out.u64(space.total_bytes),
            SPACE_USED => out.u64(attr.allocated),
            MAXFILESIZE => out.u64(MAX_FILE_SIZE),
            MAXLINK => out.u32(MAX_LINKS),
            MAXNAME => out.size(MAX_NAME),
            MAXREAD | MAXWRITE => out.u64(MAX_IO as u64),
            MODE => out.u32(attr.mode.into()),
            NUMLINKS => out.u32(attr.nlink),
            OWNER => out.opaque(attr.uid.to_string().as_bytes()),
            OWNER_GROUP => out.opaque(attr.gid.to_string().as_bytes()),
            RAWDEV => out.u32(rustix::fs::major(attr.rdev.into())).u32(rustix::fs::minor(attr.rdev.into())),
            TIME_ACCESS => time(out, attr.atime),
            TIME_CREATE => time(out, attr.btime),
            TIME_METADATA => time(out, attr.ctime),
            TIME_MODIFY => time(out, attr.mtime),
            TIME_DELTA => time(out, Timestamp { secs: 0, nanos: 1 }),
            FS_LAYOUT_TYPES => out.u32(1).u32(FILES_LAYOUT),
            // A file that can live in its inode is read and written here, with no layout.
            MDSTHRESHOLD => out.u32(1).u32(FILES_LAYOUT).bitmap(0b11).nested(|sizes| {
                sizes.u64(u64::from(MAX_SMALL) + 1).u64(u64::from(MAX_SMALL) + 1);
            }),
            _ => unreachable!("only what can be given is wanted"),
        }
    }
}

/// Reads the attributes that a client sets, and which those are.
pub(crate) fn changes(args: &mut Reader) -> Result<(SetAttr, u128)> {
    let bits = args.bitmap()?;
    let mut values = Reader(args.opaque(MAX_MESSAGE)?);
    let mut set = SetAttr::default();
    Status::Attrnotsupp.unless(bits & !SUPPORTED == 0)?;
    Status::Inval.unless(bits & !WRITABLE == 0)?;
    let id = |values: &mut Reader| {
        let number = str::from_utf8(&values.opaque(OPAQUE_LIMIT)?).ok().and_then(|text| text.parse().ok());
        number.filter(|id| *id != u32::MAX).ok_or(Status::Badowner)
    };
    let time = |values: &mut Reader| match values.bool()? {
        true => Result::<_>::Ok(SetTime::To(Timestamp {
            secs: values.u64()?.cast_signed(),
            nanos: values.u32()?,
        })),
        false => Ok(SetTime::Now),
    };
    for number in members(bits) {
        match number {
            SIZE => set.size = Some(values.u64()?),
            MODE => {
                set.mode =
                    Some(values.u32()?.try_into().ok().filter(|mode| *mode <= 0o7777).ok_or(Status::Inval)?)
            }
            OWNER => set.uid = Some(id(&mut values)?),
            OWNER_GROUP => set.gid = Some(id(&mut values)?),
            TIME_ACCESS_SET => set.atime = Some(time(&mut values)?),
            _ => set.mtime = Some(time(&mut values)?),
        }
    }
    Status::Badxdr.unless(values.0.is_empty()).map(|()| (set, bits))
}

impl Compound<'_> {
    pub(crate) async fn attr(&self) -> Result<Attr> {
        Ok(self.namespace().attr(self.fid()?).await?)
    }

    pub(crate) async fn get_attributes(&mut self) -> Result<()> {
        let wanted = Wanted::new(self.server, self.args.bitmap()?).await?;
        wanted.write(self.server, &self.attr().await?, &mut self.out);
        Ok(())
    }

    pub(crate) async fn attributes_match(&mut self) -> Result<bool> {
        let bits = self.args.bitmap()?;
        let values = self.args.opaque(MAX_MESSAGE)?;
        let mut ours = Writer::default();
        Status::Attrnotsupp.unless(bits & !SUPPORTED == 0)?;
        Status::Inval.unless(bits & set(&[RDATTR_ERROR]) == 0)?;
        Wanted::new(self.server, bits).await?.write(self.server, &self.attr().await?, &mut ours);
        Ok(ours.to_vec() == Writer::default().bitmap(bits).opaque(&values).to_vec())
    }

    pub(crate) async fn set_attributes(&mut self) -> Result<()> {
        let stateid = self.stateid()?;
        let (set, bits) = changes(&mut self.args)?;
        let fid = self.fid_to_change()?;
        let through = match set.size {
            Some(_) if ![StateId::ANONYMOUS, StateId::BYPASS].contains(&stateid) => {
                Some(self.opened_file(stateid, WRITE)?)
            }
            Some(_) => self.server.shares.check(fid, WRITE).map(|()| None)?,
            None => None,
        };
        if bits != 0 {
            self.namespace().set_attr(fid, set, through.as_deref()).await?;
        }
        self.out.bitmap(bits);
        Ok(())
    }

    pub(crate) async fn access(&mut self) -> Result<()> {
        let asked = self.args.u32()?;
        let fid = self.fid()?;
        let namespace = self.namespace();
        let (kind, mut may) = namespace.permissions(fid).await?;
        if self.fid_to_change().is_err()
            && matches!(kind, FileKind::File | FileKind::Directory | FileKind::Symlink)
        {
            may &= !MAY_WRITE;
        }
        // Each set of the bits for reading, looking up, modifying, extending, deleting and executing, with what it takes.
        let meanings = match kind {
            FileKind::Directory => [(0x01, MAY_READ), (0x02, MAY_EXECUTE), (0x1c, MAY_WRITE | MAY_EXECUTE)],
            _ => [(0x01, MAY_READ), (0x0c, MAY_WRITE), (0x20, MAY_EXECUTE)],
        };
        let given = |may: u16| {
            meanings.iter().filter(|(_, needs)| may & needs == *needs).map(|(bits, _)| bits).sum::<u32>()
                & asked
        };
        self.out.u32(given(u16::MAX)).u32(given(may));
        Ok(())
    }
}
