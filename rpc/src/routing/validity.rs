//! The holder's side of a lease.

use std::time::Duration;

use sheen_hw::Env;
use tokio::time::Instant;

/// When a lease ends. The monotonic clock stops while the machine is suspended, and the wall clock
/// may be set back, so a lease is good only while both say so.
#[derive(Clone, Copy, Debug)]
pub struct Validity {
    monotonic: Instant,
    wall: Duration,
}

impl Validity {
    /// A lease of `length` that is about to be asked for.
    pub fn from_now(env: &Env, length: Duration) -> Self {
        Self { monotonic: env.lease_clock() + length, wall: env.wall_clock() + length }
    }

    /// How long it has left.
    pub fn remaining(&self, env: &Env) -> Duration {
        self.monotonic
            .saturating_duration_since(env.lease_clock())
            .min(self.wall.saturating_sub(env.wall_clock()))
    }

    /// Whether it has yet to end.
    pub fn holds(&self, env: &Env) -> bool {
        env.lease_clock() < self.monotonic && env.wall_clock() < self.wall
    }
}
