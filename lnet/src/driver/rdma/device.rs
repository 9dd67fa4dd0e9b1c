//! The task that takes one NIC's completions to their connections. It polls while they keep coming,
//! and sleeps on the NIC's interrupt when they stop.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use sheen_hw::rdma::Nic;
use sheen_hw::{Env, Task};

use super::link::RdmaLink;
use crate::driver::Link;

/// How long polling goes on after the last completion: a few round trips of a real fabric.
const POLL_TIME: Duration = Duration::from_micros(50);

/// By queue pair number.
type Links = Mutex<BTreeMap<u32, Weak<RdmaLink>>>;

pub(super) struct Device {
    pub(super) nic: Arc<Nic>,
    pub(super) links: Arc<Links>,
    poller: Task,
}

impl Device {
    pub(super) fn start(env: &Env, nic: Arc<Nic>) -> Arc<Self> {
        let links = Arc::<Links>::default();
        let polled = (nic.clone(), links.clone());
        let poller = env.task(async move {
            let (nic, links) = polled;
            let Err(error) = poll(&nic, &links).await;
            tracing::warn!("the RDMA device {} stopped working: {error}", nic.name());
            let open: Vec<_> = links.lock().values().filter_map(Weak::upgrade).collect();
            let failure = crate::Error::from(error);
            open.iter().for_each(|link| link.close(failure.clone()));
        });
        Arc::new(Self { nic, links, poller })
    }

    pub(super) fn works(&self) -> bool {
        !self.poller.is_finished()
    }
}

async fn poll(nic: &Nic, links: &Links) -> io::Result<Infallible> {
    let mut completions = Vec::new();
    let mut busy_at = Instant::now();
    let mut armed = false;
    loop {
        nic.poll(&mut completions)?;
        if !completions.is_empty() {
            for completion in completions.drain(..) {
                let link = links.lock().get(&completion.queue_pair()).and_then(Weak::upgrade);
                if let Some(link) = link {
                    link.complete(completion);
                }
            }
            busy_at = Instant::now();
            armed = false;
        } else if armed {
            nic.sleep().await?;
            armed = false;
            continue;
        } else if busy_at.elapsed() > POLL_TIME {
            nic.arm()?;
            armed = true;
            continue;
        }
        tokio::task::yield_now().await;
    }
}
