//! A view of a device whose writes go no further than memory.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use sheen_hw::BLOCK;
use sheen_hw::disk::Device;

#[derive(Debug)]
pub(crate) struct Overlay {
    below: Arc<dyn Device>,
    written: Mutex<BTreeMap<u64, Vec<u8>>>,
}

impl Overlay {
    pub(crate) fn new(below: Arc<dyn Device>) -> Self {
        Self { below, written: Mutex::default() }
    }
}

impl Device for Overlay {
    fn size(&self) -> u64 {
        self.below.size()
    }

    fn sector_size(&self) -> u32 {
        self.below.sector_size()
    }

    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.below.read_at(into, offset)?;
        let written = self.written.lock();
        for (offset, block) in (offset..).step_by(BLOCK).zip(into.chunks_mut(BLOCK)) {
            written.get(&offset).inspect(|newer| block.copy_from_slice(newer));
        }
        Ok(())
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.written.lock().extend((offset..).step_by(BLOCK).zip(data.chunks(BLOCK).map(<[u8]>::to_vec)));
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}
