//! READDIR. A cookie is an entry's cursor, which stays valid for good, so nothing is kept between calls.

use sheen_client::{Attr, DirEntry, Error, Timestamp};

use crate::attributes::{RDATTR_ERROR, Wanted, set};
use crate::compound::Compound;
use crate::protocol::{Result, Status};

/// The cookies 1 and 2 are reserved.
const RESERVED: u64 = 2;
/// The longest reply: about what the MDS lists at once.
const MAX_REPLY: usize = 256 << 10;
/// What follows the last entry.
const TRAILER: usize = 8;

impl Compound<'_> {
    /// The attributes of each entry, as far as they are wanted.
    async fn complete(&self, entries: &[DirEntry], wanted: Wanted) -> Result<Vec<Result<Attr, Error>>> {
        let lacks = |entry: &&DirEntry| entry.attr.is_none() && wanted.needs_inode();
        let names: Vec<_> = entries.iter().filter(lacks).map(|entry| entry.name.clone()).collect();
        let mut found = self.namespace().lookup_many(self.fid()?, &names).await?.into_iter();
        let bare = |entry: &DirEntry| {
            Attr::from(sheen_proto::inode::Attr::new(entry.fid, entry.kind, 0, 0, 0, Timestamp::default()))
        };
        let attr = |entry| match lacks(&entry) {
            true => found.next().expect("each name has an outcome"),
            false => Ok(entry.attr.clone().unwrap_or_else(|| bare(entry))),
        };
        Ok(entries.iter().map(attr).collect())
    }

    pub(crate) async fn list(&mut self) -> Result<()> {
        let args = &mut self.args;
        let cookie = args.u64()?;
        let _verifier = args.u64()?;
        let _name_bytes = args.u32()?;
        let limit = args.size()?;
        let bits = args.bitmap()?;
        Status::BadCookie.unless(cookie == 0 || cookie > RESERVED)?;
        let wanted = Wanted::new(self.server, bits).await?;
        // The error names the limit that leaves no room for an entry: the session's, or the call's own.
        let no_room = if self.room() < limit { self.too_big() } else { Status::Toosmall };
        let limit = limit.min(MAX_REPLY).min(self.room());
        no_room.unless(limit >= 8 + TRAILER)?;
        self.make_room(limit).await;
        let mut listing = self.namespace().read_dir(self.fid()?).await?;
        let mut cursor = cookie.saturating_sub(RESERVED);
        let end = self.out.byte_count() + limit - TRAILER;
        let mut any = false;
        self.out.u64(0);
        while let entries = listing.after(cursor).await?
            && let Some(last) = entries.last()
        {
            for (entry, attr) in entries.iter().zip(self.complete(&entries, wanted).await?) {
                if attr == Err(Error::NotFound) {
                    continue;
                }
                let start = self.out.mark();
                self.out.bool(true).u64(entry.cursor + RESERVED).opaque(&entry.name);
                match attr.map_err(Status::from) {
                    Ok(attr) => wanted.write(self.server, &attr, &mut self.out),
                    Err(error) if wanted.bits & set(&[RDATTR_ERROR]) == 0 => return Err(error),
                    Err(error) => {
                        _ = self.out.bitmap(set(&[RDATTR_ERROR])).nested(|out| _ = out.u32(error as u32))
                    }
                }
                if self.out.byte_count() > end {
                    self.out.rewind(start);
                    self.out.bool(false).bool(false);
                    return no_room.unless(any);
                }
                any = true;
            }
            cursor = last.cursor;
        }
        self.out.bool(false).bool(true);
        Ok(())
    }
}
