//! Going through a shard's entries: for a listing, for `find`, and ahead of a session's lookups.

use sheen_proto::copy::{self, Original, Xattrs};
use sheen_proto::find::{Filter, Hit, Sifted};
use sheen_proto::inode::{Credentials, DirEntry, FileKind, Listing};
use sheen_proto::mds::{Depth, MAY_EXECUTE, MAY_READ, Name};
use sheen_proto::small::Contents;
use sheen_proto::{Fid, Result, SessionId, xattr};

use crate::metadata::mds::grants::Grantor;
use crate::metadata::mds::service::Service;
use crate::metadata::mdt::inode::{Body, Inode};
use crate::metadata::plan::Item;

/// Entries in one answer to a listing, and entries that one request of `find` looks at.
const PAGE: usize = 1024;
/// Longer ACLs are not sent unasked, so that a page fits in a reply.
const LISTED_ACL_ENTRIES: usize = 64;
/// A session that misses a name in a shard that has had at most this many is told them all.
const FEW_NAMES: u64 = 256;
/// The most bytes of hits in one answer, and of the data and the extended attributes in one hit.
const HIT_BYTES: usize = 62 << 10;
const ORIGINAL_BYTES: usize = 48 << 10;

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
        grantor: &mut Grantor<'_>,
        who: &Credentials,
        parent: Fid,
        entry: &DirEntry,
        depth: Depth,
    ) -> Result<Option<Inode>> {
        grantor.name(Name { parent, name: entry.name.clone() }, Some(entry.child()));
        let inode = if depth == Depth::Entry { None } else { self.at_hand(entry.fid)? };
        inode
            .iter()
            .filter(|inode| inode.acls.entries() <= LISTED_ACL_ENTRIES)
            .for_each(|inode| _ = grantor.inode_to(inode, who, depth));
        Ok(inode)
    }

    pub(crate) async fn read_dir(
        &self,
        grantor: &mut Grantor<'_>,
        who: &Credentials,
        fid: Fid,
        cursor: u64,
    ) -> Result<Listing> {
        let shard = self.sure_shard(fid).await?;
        let newest = shard.directory()?.last_cursor;
        shard.check(who, MAY_READ)?;
        let mut entries = self.tables().listing(fid, cursor, PAGE)?;
        if shard.check(who, MAY_EXECUTE).is_ok() {
            let watched = grantor.inode(&shard);
            for entry in &mut entries {
                let inode = if watched {
                    self.tell_entry(grantor, who, fid, entry, Depth::Inode)?
                } else {
                    self.at_hand(entry.fid)?
                };
                entry.attr = inode.filter(|inode| self.is_whole(inode)).map(|inode| inode.attr);
            }
        }
        Ok(Listing { entries, newest })
    }

    /// Spares a session that is about to fill a watched shard the lookup of each new name.
    pub(crate) fn tell_all(&self, grantor: &mut Grantor<'_>, who: &Credentials, shard: &Inode) -> Result<()> {
        let fid = shard.attr.fid;
        if shard.directory()?.last_cursor <= FEW_NAMES && shard.check(who, MAY_READ).is_ok() {
            self.tell_names(grantor, fid, self.tables().listing(fid, 0, usize::MAX)?)?;
        }
        Ok(())
    }

    /// Tells `entries`, which are all that a watched shard has.
    pub(crate) fn tell_names(
        &self,
        grantor: &mut Grantor<'_>,
        shard: Fid,
        entries: Vec<DirEntry>,
    ) -> Result<()> {
        for entry in entries {
            let child = entry.child();
            grantor.name(Name { parent: shard, name: entry.name }, Some(child));
        }
        if shard == Fid::ROOT {
            grantor
                .name(Name::snapshots(), self.tables().entry(&Name::snapshots())?.map(|entry| entry.child));
        }
        grantor.cache_grants.complete.push(shard);
        Ok(())
    }

    /// The session has asked for the entry at `cursor` of a watched shard.
    pub(crate) fn tell_ahead(
        &self,
        grantor: &mut Grantor<'_>,
        who: &Credentials,
        shard: &Inode,
        cursor: u64,
        depth: Depth,
    ) -> Result<()> {
        let fid = shard.attr.fid;
        let session = grantor.session;
        if shard.check(who, MAY_READ | MAY_EXECUTE).is_ok()
            && let Some((after, count)) =
                self.sessions.with_walks(session, |walks| walks.observe((fid, depth), cursor))?
        {
            for entry in
                self.tables().listing(fid, after, count)?.iter().filter(|entry| entry.cursor != cursor)
            {
                if grantor.is_full() {
                    break;
                }
                self.tell_entry(grantor, who, fid, entry, depth)?;
                self.sessions.with_walks(session, |walks| walks.told(entry.cursor))?;
            }
        }
        Ok(())
    }

    /// As [`Service::tell_ahead`], for a session that knows the name and has asked for the data.
    pub(crate) fn follow_link(&self, grantor: &mut Grantor<'_>, who: &Credentials, fid: Fid) -> Result<()> {
        if let Some(at) = self.tables().links(fid, None, 1)?.pop()
            && self.may_look_into(grantor.session, at.parent)?
            && let (Some(shard), Some(entry)) = (self.at_hand(at.parent)?, self.tables().entry(&at)?)
            && grantor.inode(&shard)
        {
            self.tell_ahead(grantor, who, &shard, entry.cursor, Depth::Contents)?;
        }
        Ok(())
    }

    /// What a copy of `inode` needs, if `who` may read it and that is little enough.
    fn original(&self, who: &Credentials, inode: &Inode) -> Result<Option<Original>> {
        let stored = inode.xattr_bytes.0
            + inode.xattr_bytes.1
            + inode.small().map_or(0, |_| inode.attr.size.try_into().unwrap_or(ORIGINAL_BYTES));
        if stored > ORIGINAL_BYTES || inode.check(who, MAY_READ).is_err() {
            return Ok(None);
        }
        let mut original = match &inode.body {
            Body::File(_) => return Ok(None),
            // Whoever opens the file learns of damage.
            Body::Small(small) => match self.tables().contents(inode) {
                Ok(data) => Original { stripe: small.spec.clone(), data, ..Original::default() },
                Err(_) => return Ok(None),
            },
            Body::Directory(directory) => Original {
                stripe: directory.default.clone(),
                shard_default: directory.shard_default,
                ..Original::default()
            },
            Body::Symlink(target) => {
                Original { data: Contents::new(target.clone().into()), ..Original::default() }
            }
            Body::Special => Original::default(),
        };
        original.xattrs = self.xattrs(who, inode)?;
        Ok(Some(original)
            .filter(|original| copy::weight(&original.xattrs) + original.data.data().len() <= ORIGINAL_BYTES))
    }

    /// The extended attributes and the ACLs of an inode that `who` may read.
    fn xattrs(&self, who: &Credentials, inode: &Inode) -> Result<Xattrs> {
        let mut xattrs = Xattrs::new();
        for name in self.tables().xattr_names(inode)?.into_iter().filter(|name| xattr::is_listed(name, who)) {
            xattrs.extend(self.tables().xattr(inode, &name)?.map(|value| (name, value)));
        }
        if inode.acls.entries() > 0 {
            let view = inode.view(false);
            for name in view.acl_names() {
                xattrs.extend(view.xattr(who, &name)?.map(|value| (name, value)));
            }
        }
        Ok(xattrs)
    }

    pub(crate) async fn find(
        &self,
        session: SessionId,
        who: &Credentials,
        fid: Fid,
        cursor: u64,
        filter: &Filter,
        depth: Depth,
    ) -> Result<Sifted> {
        let shard = self.sure_shard(fid).await?;
        let mut sifted = Sifted { newest: shard.directory()?.last_cursor, ..Sifted::default() };
        let needs_inodes = filter.needs_inode() || depth > Depth::Entry;
        shard.check(who, if needs_inodes { MAY_READ | MAY_EXECUTE } else { MAY_READ })?;
        let mut bytes = 0;
        let mut seen = 0;
        let mut last = cursor;
        // Few files with their data fill an answer, so the listing is read in growing steps.
        let mut step = if depth == Depth::Contents { PAGE / 64 } else { PAGE / 4 };
        while seen < PAGE {
            let entries = self.tables().listing(fid, last, step)?;
            let is_end = entries.len() < step;
            seen += entries.len();
            step = (2 * step).min(PAGE / 4);
            for entry in entries {
                let child = entry.child();
                let cursor = entry.cursor;
                let mut hit =
                    Hit { name: entry.name, child, passes: Some(false), attr: None, original: None };
                if filter.passes_entry(&hit.name, child, sheen_hw::fits_pattern) {
                    let is_known = needs_inodes && !self.absences.borrow().may_have(session, child.fid);
                    let inode = if is_known { self.at_hand_for(Some(session), child.fid)? } else { None };
                    let inode = inode.filter(|inode| self.is_whole(inode));
                    hit.passes = match &inode {
                        _ if !filter.needs_inode() => Some(true),
                        inode => inode.as_ref().map(|inode| filter.passes_inode(&inode.attr, inode.layout())),
                    };
                    if let Some(inode) = inode.filter(|_| depth > Depth::Entry) {
                        hit.original =
                            if depth == Depth::Contents { self.original(who, &inode)? } else { None };
                        hit.attr = Some(inode.attr);
                    }
                }
                if hit.passes != Some(false) || child.kind == FileKind::Directory {
                    bytes += sheen_proto::encoded_len(&hit);
                    if bytes > HIT_BYTES {
                        return Ok(Sifted { next: Some(last), ..sifted });
                    }
                    sifted.hits.push(hit);
                }
                last = cursor;
            }
            if is_end {
                return Ok(sifted);
            }
        }
        Ok(Sifted { next: Some(last), ..sifted })
    }
}
