//! Work that begins on the calling thread, and becomes a task of the runtime only when it is first woken.
//!
//! Spawning it as soon as it has to wait would wake one of the runtime's threads, just to have it wait there.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use rustix_futex_sync::Mutex;
use tokio::runtime::Handle;

struct Handover {
    runtime: Handle,
    stage: Mutex<Stage>,
}

enum Stage {
    Starting,
    /// The work owns its wakers' registrations, and they own it.
    Waiting(Pin<Box<dyn Future<Output = ()> + Send>>),
    Woken,
}

impl Wake for Handover {
    fn wake(self: Arc<Self>) {
        let stage = std::mem::replace(&mut *self.stage.lock(), Stage::Woken);
        if let Stage::Waiting(work) = stage {
            self.runtime.spawn(work);
        }
    }
}

pub(crate) fn start(runtime: &Handle, work: impl Future<Output = ()> + Send + 'static) {
    let _inside = runtime.enter();
    let mut work = Box::pin(work);
    let handover = Arc::new(Handover { runtime: runtime.clone(), stage: Mutex::new(Stage::Starting) });
    if work.as_mut().poll(&mut Context::from_waker(&Waker::from(handover.clone()))).is_pending() {
        let earlier = std::mem::replace(&mut *handover.stage.lock(), Stage::Waiting(work));
        if let Stage::Woken = earlier {
            handover.wake();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn work_ends_whether_it_is_woken_early_late_or_never_waits() {
    use std::task::Poll;
    use std::time::Duration;

    for (wakes_itself, millis) in [(false, 0), (true, 0), (false, 5), (true, 5)] {
        let (done, ended) = tokio::sync::oneshot::channel();
        let mut first = wakes_itself;
        start(&Handle::current(), async move {
            let once = |context: &mut Context<'_>| {
                if !std::mem::take(&mut first) {
                    return Poll::Ready(());
                }
                context.waker().wake_by_ref();
                Poll::Pending
            };
            std::future::poll_fn(once).await;
            if millis > 0 {
                tokio::time::sleep(Duration::from_millis(millis)).await;
            }
            done.send(()).unwrap();
        });
        tokio::time::timeout(Duration::from_secs(1), ended).await.unwrap().unwrap();
    }
}
