//! Going through a shard's entries: for a listing, for `find`, and ahead of a session's lookups.

use sheen_proto::find::{Filter, Hit, Sifted};
use sheen_proto::inode::{Credentials, DirEntry, FileKind, Listing};
use sheen_proto::mds::{Depth, MAY_EXECUTE, MAY_READ, Name};
use sheen_proto::{Fid, Result};

use super::Service;
use super::watchers::Teller;
use crate::mdt::inode::Inode;
use crate::plan::Item;

/// Entries in one answer to a listing, and entries that one request of `find` looks at.
const PAGE: usize = 1024;
/// Longer ACLs are not sent unasked, so that a page fits in a reply.
const LISTED_ACL_ENTRIES: usize = 64;
/// A session that misses a name in a shard that has had at most this many is told them all.
const FEW_NAMES: u64 = 256;
/// `find`'s answer takes no more hits once they have this many bytes.
const HIT_BYTES: usize = 56 << 10;

impl Service {
    /// A shard, once no intent is about to change it or its names.
    async fn sure_shard(&self, fid: Fid) -> Result<Inode> {
        self.until_sure(
            |item| matches!(item, Item::Inode(parent) | Item::Name(Name { parent, .. }) if *parent == fid),
        )
        .await;
        self.tables().inode(fid)
    }

    /// Tells an entry of a shard that the session watches, and returns its inode if that is at hand.
    fn tell_entry(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        (parent, entry): (Fid, &DirEntry),
        depth: Depth,
    ) -> Result<Option<Inode>> {
        teller.name(Name { parent, name: entry.name.clone() }, Some(entry.child()));
        let inode = if depth == Depth::Entry { None } else { self.at_hand(entry.fid)? };
        inode
            .iter()
            .filter(|inode| inode.acls.entries() <= LISTED_ACL_ENTRIES)
            .for_each(|inode| _ = teller.inode_to(inode, who, depth));
        Ok(inode)
    }

    pub(super) async fn read_dir(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        fid: Fid,
        cursor: u64,
    ) -> Result<Listing> {
        let shard = self.sure_shard(fid).await?;
        let newest = shard.directory()?.last_cursor;
        shard.check(who, MAY_READ)?;
        let mut entries = self.tables().listing(fid, cursor, PAGE)?;
        if shard.check(who, MAY_EXECUTE).is_ok() {
            let watched = teller.inode(&shard);
            for entry in &mut entries {
                let inode = if watched {
                    self.tell_entry(teller, who, (fid, entry), Depth::Inode)?
                } else {
                    self.at_hand(entry.fid)?
                };
                entry.attr = inode.filter(|inode| self.is_whole(inode)).map(|inode| inode.attr);
            }
        }
        Ok(Listing { entries, newest })
    }

    /// Spares a session that is about to fill a watched shard the lookup of each new name.
    pub(super) fn tell_all(&self, teller: &mut Teller<'_>, who: &Credentials, shard: &Inode) -> Result<()> {
        let fid = shard.attr.fid;
        if shard.directory()?.last_cursor <= FEW_NAMES && shard.check(who, MAY_READ).is_ok() {
            for entry in self.tables().listing(fid, 0, usize::MAX)? {
                self.tell_entry(teller, who, (fid, &entry), Depth::Entry)?;
            }
            if fid == Fid::ROOT {
                teller.name(
                    Name::snapshots(),
                    self.tables().entry(&Name::snapshots())?.map(|entry| entry.child),
                );
            }
            teller.facts.complete.push(fid);
        }
        Ok(())
    }

    /// The session has asked for the entry at `cursor` of a watched shard.
    pub(super) fn tell_ahead(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        (shard, cursor): (&Inode, u64),
        depth: Depth,
    ) -> Result<()> {
        let (fid, session) = (shard.attr.fid, teller.session);
        if shard.check(who, MAY_READ | MAY_EXECUTE).is_ok()
            && let Some((after, count)) =
                self.with_walks(session, |walks| walks.observe((fid, depth), cursor))?
        {
            for entry in
                self.tables().listing(fid, after, count)?.iter().filter(|entry| entry.cursor != cursor)
            {
                if teller.is_full() {
                    break;
                }
                self.tell_entry(teller, who, (fid, entry), depth)?;
                self.with_walks(session, |walks| walks.told(entry.cursor))?;
            }
        }
        Ok(())
    }

    /// As [`Service::tell_ahead`], for a session that knows the name and has asked for the data.
    pub(super) fn follow_link(&self, teller: &mut Teller<'_>, who: &Credentials, fid: Fid) -> Result<()> {
        if let Some(at) = self.tables().links(fid, None, 1)?.pop()
            && self.may_look_into(teller.session, at.parent)?
            && let (Some(shard), Some(entry)) = (self.at_hand(at.parent)?, self.tables().entry(&at)?)
            && teller.inode(&shard)
        {
            self.tell_ahead(teller, who, (&shard, entry.cursor), Depth::Contents)?;
        }
        Ok(())
    }

    pub(super) async fn find(
        &self,
        who: &Credentials,
        fid: Fid,
        cursor: u64,
        filter: &Filter,
    ) -> Result<Sifted> {
        let shard = self.sure_shard(fid).await?;
        let (mut sifted, mut bytes) =
            (Sifted { newest: shard.directory()?.last_cursor, ..Sifted::default() }, 0);
        shard.check(who, if filter.needs_inode() { MAY_READ | MAY_EXECUTE } else { MAY_READ })?;
        let entries = self.tables().listing(fid, cursor, PAGE)?;
        sifted.next = entries.get(PAGE - 1).map(|last| last.cursor);
        for entry in entries {
            let (child, cursor) = (entry.child(), entry.cursor);
            let passes = match filter.passes_entry(&entry.name, child, sheen_hw::fits_pattern) {
                true if filter.needs_inode() => {
                    let inode = self.at_hand(child.fid)?.filter(|inode| self.is_whole(inode));
                    inode.map(|inode| filter.passes_inode(&inode.attr, inode.layout()))
                }
                passes => Some(passes),
            };
            if passes != Some(false) || child.kind == FileKind::Directory {
                bytes += entry.name.len() + 32;
                sifted.hits.push(Hit { name: entry.name, child, passes });
            }
            if bytes >= HIT_BYTES {
                sifted.next = Some(cursor);
                break;
            }
        }
        Ok(sifted)
    }
}
