//! The capability for a file's objects, and the layout generation, which never falls.

use sheen_proto::capability::{Access, Capability, LIFETIME};
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct HeldCapability {
    /// With the time to renew it.
    held: Option<(Capability, Instant)>,
    /// The layout generation of the newest one.
    generation: u32,
    /// How many have been refused since a write last ended.
    setbacks: u8,
}

impl HeldCapability {
    pub(crate) fn generation(&self) -> u32 {
        self.generation
    }

    pub(crate) fn set(&mut self, capability: Capability, now: Instant) {
        self.generation = self.generation.max(capability.rights.generation);
        self.held = Some((capability, now + LIFETIME / 2));
    }

    /// The capability, if it allows `access`, is not due for renewal, and is not the one `refused`.
    pub(crate) fn usable(
        &self,
        access: Access,
        refused: Option<&Capability>,
        now: Instant,
    ) -> Option<Capability> {
        let (held, renew) = self.held.as_ref()?;
        (held.rights.access >= access && now < *renew && Some(held) != refused).then(|| held.clone())
    }

    /// A write has had one refused. Returns how often that has happened in a row.
    pub(crate) fn note_setback(&mut self) -> u8 {
        self.setbacks = self.setbacks.saturating_add(1);
        self.setbacks
    }

    pub(crate) fn note_write(&mut self) {
        self.setbacks = 0;
    }

    pub(crate) fn forget(&mut self) {
        self.held = None;
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::capability::Signer;
    use sheen_proto::layout::Layout;
    use sheen_proto::{Fid, OstIndex, SessionId, Timestamp};

    use super::*;

    fn for_reading(generation: u32) -> Capability {
        let layout = Layout::new(1 << 20, vec![OstIndex(0)], Fid::ROOT).unwrap().in_generation(generation);
        Signer::new(vec![(0, [0; 32])]).issue(
            SessionId(1),
            Fid::ROOT,
            &layout,
            1,
            Access::Read,
            Timestamp::default(),
        )
    }

    #[test]
    fn a_weak_old_or_refused_capability_is_not_offered() {
        let mut held = HeldCapability::default();
        let now = Instant::now();
        held.set(for_reading(3), now);
        assert_eq!(held.usable(Access::Read, None, now), Some(for_reading(3)));
        assert_eq!(held.usable(Access::Write, None, now), None);
        assert_eq!(held.usable(Access::Read, None, now + LIFETIME / 2), None);
        assert_eq!(held.usable(Access::Read, Some(&for_reading(3)), now), None);
        held.set(for_reading(2), now);
        assert_eq!(held.generation(), 3);
    }
}
