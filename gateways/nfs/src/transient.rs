//! Files that are open only for I/O that comes with no open state here: all of a data server's, and that with a special
//! stateid. Each user has a file of its own, so that Sheen checks the permissions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_client::gateway::{Credentials, FileExt};
use sheen_client::{Client, Fid, File};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::opens::{Owners, open_file};
use crate::protocol::{Result, Status};

/// Until a writer has closed a file, Sheen has to ask the OSTs for its size, and lets no reader cache it.
const IDLE: Duration = Duration::from_secs(1);
const MAX_FILES: usize = 1 << 16;

/// The file, the access, and the user's ids.
type Key = (Fid, u32, u32, u32, Vec<u32>);
type Place = Arc<OnceCell<Arc<File>>>;

#[derive(Default)]
pub(crate) struct Transient(Mutex<BTreeMap<Key, (Place, Instant)>>);

impl Transient {
    pub(crate) async fn get(
        &self,
        client: &Client,
        who: &Credentials,
        fid: Fid,
        access: u32,
    ) -> Result<Arc<File>> {
        let place = {
            let mut files = self.0.lock();
            let key = (fid, access, who.uid, who.gid, who.groups.clone());
            Status::Delay.unless(files.len() < MAX_FILES || files.contains_key(&key))?;
            let (place, used) = files.entry(key).or_insert_with(|| (Place::default(), Instant::now()));
            if place.get().is_some_and(|file| file.check_session().is_err()) {
                *place = Place::default();
            }
            *used = Instant::now();
            place.clone()
        };
        let open =
            || Box::pin(async { open_file(client, who, fid, access, Owners::AreLetIn).await.map(Arc::new) });
        place.get_or_try_init(open).await.cloned()
    }

    pub(crate) fn sweep(&self) {
        self.0.lock().retain(|_, (place, used)| used.elapsed() < IDLE || Arc::strong_count(place) > 1);
    }
}
