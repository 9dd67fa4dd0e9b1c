//! Who is let in at a listener, and how many.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sheen_proto::key::{Claim, Rank};
use tokio::time::{Instant, sleep_until};

use crate::Error;
use crate::driver::Link;

/// A pending connection keeps its place at least this long, so that a crowd of honest ones gets through.
const PENDING_TIME: Duration = Duration::from_millis(250);

/// Who is at the other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The key that it has proved.
    pub claim: Claim,
    /// Its address, without a port.
    pub host: String,
    /// What it says all its connections have in common.
    pub id: [u8; 16],
    /// What has become of this connection.
    pub connection: Cell<ConnectionState>,
}

/// Whether a connection is still there. It tells a process that has been stopped from one that has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConnectionState {
    /// The other host answers, although its process may not.
    #[default]
    Open,
    /// The other end has closed it.
    Closed,
    /// It has failed in another way, as when the other host is down or cut off.
    Lost,
}

/// How many connections one listener takes.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionLimits {
    /// Those that are still in the handshake. Beyond that, the oldest is closed.
    pub pending: usize,
    /// Those of one key's name from one address.
    pub per_host: usize,
    /// Those of all clients. Servers and administrators get in beyond that.
    pub in_all: usize,
}

impl Default for ConnectionLimits {
    fn default() -> Self {
        Self { pending: 1024, per_host: 8192, in_all: 1 << 17 }
    }
}

type Arrival = (Instant, Arc<dyn Link>);

pub(crate) struct Admission {
    pub(crate) limits: ConnectionLimits,
    pub(crate) is_revoked: Box<dyn Fn(&Claim) -> bool>,
    /// In the order of their arrival.
    pending: RefCell<BTreeMap<u64, Arrival>>,
    arrivals: Cell<u64>,
    authenticated: RefCell<BTreeMap<(String, String), usize>>,
    authenticated_count: Cell<usize>,
}

/// A place among those who have proved nothing yet.
pub(crate) struct PendingConnection(Rc<Admission>, u64);

/// A place among those who have.
pub(crate) struct AuthenticatedConnection(Rc<Admission>, (String, String));

impl Admission {
    pub(crate) fn new() -> Self {
        Self {
            limits: Default::default(),
            is_revoked: Box::new(|_| false),
            pending: Default::default(),
            arrivals: Default::default(),
            authenticated: Default::default(),
            authenticated_count: Default::default(),
        }
    }

    /// Waits, at most [`PENDING_TIME`] for each that has to go, until there is a place for another pending connection.
    pub(crate) async fn make_room(&self) {
        while self.pending.borrow().len() >= self.limits.pending {
            let oldest = self.pending.borrow().first_key_value().map(|(number, (came, _))| (*number, *came));
            let Some((number, came)) = oldest else { return };
            sleep_until(came + PENDING_TIME).await;
            let still_there = self.pending.borrow_mut().remove(&number);
            still_there.into_iter().for_each(|(_, link)| link.close(Error::TimedOut));
        }
    }

    pub(crate) fn arrive(self: &Rc<Self>, link: Arc<dyn Link>) -> PendingConnection {
        let number = self.arrivals.replace(self.arrivals.get() + 1);
        self.pending.borrow_mut().insert(number, (Instant::now(), link));
        PendingConnection(self.clone(), number)
    }

    pub(crate) fn admit(
        self: &Rc<Self>,
        Caller { claim, host, .. }: &Caller,
    ) -> Result<AuthenticatedConnection, Error> {
        if (self.is_revoked)(claim) {
            return Err(Error::Revoked);
        }
        let who = (claim.name.clone(), host.clone());
        let mut authenticated = self.authenticated.borrow_mut();
        let full = match claim.power.rank() {
            Rank::Server => false,
            _ if authenticated.get(&who).is_some_and(|count| *count >= self.limits.per_host) => true,
            rank => rank < Rank::Admin && self.authenticated_count.get() >= self.limits.in_all,
        };
        if full {
            return Err(Error::Crowded);
        }
        *authenticated.entry(who.clone()).or_default() += 1;
        self.authenticated_count.update(|count| count + 1);
        Ok(AuthenticatedConnection(self.clone(), who))
    }
}

impl Drop for PendingConnection {
    fn drop(&mut self) {
        self.0.pending.borrow_mut().remove(&self.1);
    }
}

impl Drop for AuthenticatedConnection {
    fn drop(&mut self) {
        self.0.authenticated_count.update(|count| count - 1);
        if let Entry::Occupied(mut count) =
            self.0.authenticated.borrow_mut().entry(std::mem::take(&mut self.1))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
