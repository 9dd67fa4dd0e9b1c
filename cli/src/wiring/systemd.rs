//! Telling systemd that a unit has started. Without `NOTIFY_SOCKET` nothing happens.

use sd_notify::NotifyState;

pub(crate) fn ready(status: &str) {
    if let Err(error) = sd_notify::notify(false, &[NotifyState::Ready, NotifyState::Status(status)]) {
        tracing::warn!("cannot tell systemd that this is ready: {error}");
    }
}
