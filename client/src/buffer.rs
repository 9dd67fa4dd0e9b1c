//! A caller's own memory, which the network can fill directly.

use std::ops::{Deref, DerefMut};

use sheen_hw::IoBuf;

/// Memory that [`Client::register`](crate::Client::register) has prepared for
/// [`File::read_into`](crate::File::read_into). Between reads it is an ordinary slice of bytes.
#[derive(Debug)]
pub struct Buffer(pub(crate) IoBuf);

impl Buffer {
    pub(crate) fn adopt(memory: impl AsMut<[u8]> + Send + 'static) -> Self {
        Self(IoBuf::adopt(memory).0)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
