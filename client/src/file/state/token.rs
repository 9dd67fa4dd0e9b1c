//! Whether this client holds a file's page token, and how far it has got in giving that back.
//!
//! The token goes only after an attempt to empty the kernel during which the kernel was given no page.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(crate) struct Token {
    held: bool,
    /// A grant with a lower serial has been taken back.
    void_below: u64,
    yielding: Option<Yielding>,
    /// Held while the MDS is asked.
    asking: Arc<tokio::sync::Mutex<()>>,
}

/// One attempt to empty the kernel.
struct Yielding {
    ended: CancellationToken,
    /// How long a page that the kernel asks for meanwhile is held back.
    patience: Duration,
    /// One has been given all the same.
    spoilt: bool,
}

/// What to do about a page that the kernel asks for.
pub(crate) enum Permit {
    AskForToken,
    Give,
    /// Hold it back until the token has gone, or for `patience`.
    HoldBack {
        ended: CancellationToken,
        patience: Duration,
    },
}

impl Token {
    pub(crate) fn is_held(&self) -> bool {
        self.held
    }

    /// The lock under which the MDS is asked for the token.
    pub(crate) fn asking(&self) -> Arc<tokio::sync::Mutex<()>> {
        self.asking.clone()
    }

    pub(crate) fn permit(&self) -> Permit {
        match &self.yielding {
            _ if !self.held => Permit::AskForToken,
            None => Permit::Give,
            Some(attempt) => Permit::HoldBack { ended: attempt.ended.clone(), patience: attempt.patience },
        }
    }

    pub(crate) fn granted(&mut self, serial: u64) {
        self.held = serial > self.void_below;
    }

    pub(crate) fn recalled(&mut self, serial: u64) {
        self.void_below = serial;
    }

    pub(crate) fn begin_yielding(&mut self, ended: CancellationToken, patience: Duration) {
        self.yielding = Some(Yielding { ended, patience, spoilt: false });
    }

    /// Lets a page through an attempt that is under way, which then does not count. Returns whether there is one.
    pub(crate) fn spoil(&mut self) -> bool {
        let Some(attempt) = &mut self.yielding else { return false };
        attempt.spoilt = true;
        true
    }

    pub(crate) fn end_yielding(&mut self) {
        self.held &= self.yielding.take().is_none_or(|attempt| attempt.spoilt);
    }

    /// The MDS has taken it with the open file.
    pub(crate) fn forfeit(&mut self) {
        self.held = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_that_its_recall_has_overtaken_is_void() {
        let mut token = Token::default();
        token.recalled(5);
        token.granted(4);
        assert!(matches!(token.permit(), Permit::AskForToken));
        token.granted(6);
        assert!(matches!(token.permit(), Permit::Give));
    }

    #[test]
    fn the_token_stays_until_an_attempt_lets_no_page_through() {
        let mut token = Token::default();
        token.granted(1);
        token.begin_yielding(CancellationToken::new(), Duration::ZERO);
        assert!(matches!(token.permit(), Permit::HoldBack { .. }) && token.spoil());
        token.end_yielding();
        assert!(token.is_held() && !token.spoil());
        token.begin_yielding(CancellationToken::new(), Duration::ZERO);
        token.end_yielding();
        assert!(!token.is_held());
    }
}
