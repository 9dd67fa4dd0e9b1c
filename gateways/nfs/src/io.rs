//! READ, WRITE and COMMIT, on gateways and data servers alike.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use sheen_client::File;
use sheen_client::gateway::{ClientExt, FileExt};

use crate::Role;
use crate::compound::Compound;
use crate::opens::check_regular;
use crate::protocol::{MAX_IO, MAX_MESSAGE, Result, Status};
use crate::seals::StateId;
use crate::shares::{READ, WRITE};

const FILE_SYNC: u32 = 2;
/// What a READ's result has besides its data, with the most padding.
const READ_OVERHEAD: usize = 12;

impl Compound<'_> {
    async fn file_for(&self, stateid: StateId, access: u32) -> Result<Arc<File>> {
        let server = self.server;
        let fid = self.fid()?;
        match (server.role, stateid) {
            (Role::Data, _) => server.seals.check_io(fid, stateid.other)?,
            (_, StateId::BYPASS) if access == READ => {}
            (_, StateId::ANONYMOUS | StateId::BYPASS) => server.shares.check(fid, access)?,
            // Whoever has a file open only for writing may read it to fill a page, if its mode allows that.
            _ => match self.opened_file(stateid, access) {
                Err(Status::Openmode) if access == READ => {}
                file => return file,
            },
        }
        server.transient.get(&server.client, &self.who, fid, access).await
    }

    pub(crate) async fn read(&mut self) -> Result<()> {
        let stateid = self.stateid()?;
        let offset = self.args.u64()?;
        let asked = self.args.size()?;
        let file = self.file_for(stateid, READ).await?;
        let len = asked.min(MAX_IO).min(self.room().saturating_sub(READ_OVERHEAD));
        self.too_big().unless(len > 0 || asked == 0)?;
        self.make_room(len).await;
        // A data server sees only its own stripes, so what lies ahead is another's.
        let parts = match self.server.role {
            Role::Data => file.read_no_further(len, offset).await?,
            Role::Metadata => file.read_parts(len, offset).await?,
        };
        let read: usize = parts.iter().map(Bytes::len).sum();
        self.server.client.meters().read_bytes.fetch_add(read as u64, Relaxed);
        let ends =
            read < len || file.known_size().is_some_and(|size| size <= offset.saturating_add(read as u64));
        self.out.bool(ends).spliced(parts);
        Ok(())
    }

    pub(crate) async fn write(&mut self) -> Result<()> {
        let stateid = self.stateid()?;
        let offset = self.args.u64()?;
        let _stability = self.args.below(3)?;
        let data = self.args.opaque(MAX_MESSAGE)?;
        self.fid_to_change()?;
        let ticket = self.current.and_then(|place| place.ticket);
        Status::Openmode.unless(ticket.is_none_or(|ticket| ticket.writable))?;
        let file = self.file_for(stateid, WRITE).await?;
        self.server.client.meters().written_bytes.fetch_add(data.len() as u64, Relaxed);
        if !data.is_empty() {
            file.drop_privileges(|| Some(self.who.clone()).filter(|who| who.uid != 0)).await?;
            // It may have waited long for the MDS.
            Status::Stale.unless(ticket.is_none_or(|ticket| self.server.now().secs < ticket.ends))?;
            file.write_durably(&data, offset).await?;
        }
        self.out.size(data.len()).u32(FILE_SYNC).u64(self.server.verifier);
        Ok(())
    }

    /// No write is ever left to commit.
    pub(crate) async fn commit(&mut self) -> Result<()> {
        let offset = self.args.u64()?;
        let len = self.args.u32()?;
        offset.checked_add(len.into()).ok_or(Status::Inval)?;
        check_regular(&self.attr().await?)?;
        self.out.u64(self.server.verifier);
        Ok(())
    }
}
