//! Random reads on one thread, through an OST or through `tokio-uring`.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use sheen_dataplane::Engine;
use sheen_hw::disk::{Device, FileDevice, Ring};
use sheen_hw::{Arena, BLOCK, Env, cores};
use sheen_proto::checksum_block::{CHUNK, Span};
use sheen_proto::map::DeviceId;
use sheen_proto::{OstIndex, ReplicaIndex, Target};
use sheen_volume::{Label, Superblock};
use tokio_uring::buf::BoundedBuf;

use crate::Race;

const DEPTH: usize = 32;

/// Has a task for each read in flight, as a server does.
async fn race<F>(seconds: u64, reader: impl Fn(Race) -> F) -> Result<()>
where
    F: Future<Output = Result<usize>> + 'static,
{
    let race = Race::start(seconds);
    let counts = try_join_all((0..DEPTH).map(|_| tokio::task::spawn_local(reader(race)))).await?;
    race.report(counts.into_iter().collect::<Result<Vec<_>>>()?);
    Ok(())
}

/// `work` is also told how many chunks the object has.
fn with_engine(
    image: PathBuf,
    work: impl AsyncFnOnce(Rc<Engine>, Arena, u64) -> Result<()> + Send + 'static,
) -> Result<()> {
    let core = cores::spawn("engine".into(), async move |env: Env| {
        let device = Arc::new(FileDevice::open(&image)?);
        let arena = Arena::new(DEPTH * CHUNK)?;
        let superblock = Superblock::read(&*device)?;
        let engine = Engine::open(&env, Ring::new(&env, Some(&arena))?.attach(device)?, &superblock).await?;
        let data = superblock.geometry.data;
        work(Rc::new(engine), arena, (data.end - data.start) / CHUNK as u64 * 98 / 100).await
    });
    core?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?
}

pub(crate) fn fill(image: PathBuf) -> Result<()> {
    let device =
        DeviceId { target: Target::Ost(OstIndex(0)), replica: ReplicaIndex(0), replicas: 1, volume: 1 };
    let label =
        Label { cluster: 1, name: "engine".into(), device, lost_below: Vec::new(), salt: rand::random() };
    sheen_volume::format(&(Arc::new(FileDevice::open(&image)?) as Arc<dyn Device>), label)?;
    with_engine(image, async |engine, arena, chunks| {
        for chunk in 0..chunks {
            let mut data = arena.alloc(CHUNK).await;
            rand::fill(&mut data[..]);
            engine.write(chunk, data).await?;
        }
        Ok(())
    })
}

pub(crate) fn read_ost(image: PathBuf, block: usize, seconds: u64) -> Result<()> {
    with_engine(image, async move |engine, arena, chunks| {
        let reader = |race: Race| {
            let engine = engine.clone();
            let arena = arena.clone();
            let mut bytes = 0;
            async move {
                while race.is_on() {
                    let offset = rand::random_range(0..chunks * (CHUNK / block) as u64) * block as u64;
                    let span = Span::starting_at(offset, block as u64);
                    let (data, reply) = engine.read(&span, arena.alloc(block).await).await?;
                    // Verifying is the client's work, so only a reader's first is checked.
                    let intact = bytes > 0 || reply.checksums.verify(span.bytes.start, &data);
                    ensure!(reply.len == block && intact, "a read was wrong");
                    bytes += block;
                }
                Ok(bytes)
            }
        };
        race(seconds, reader).await
    })
}

pub(crate) fn read_plainly(image: &Path, block: usize, seconds: u64) -> Result<()> {
    let direct = rustix::fs::OFlags::DIRECT.bits().cast_signed();
    let file = std::fs::File::options().read(true).custom_flags(direct).open(image)?;
    let blocks = file.metadata()?.len() / block as u64;
    tokio_uring::start(async {
        let file = Rc::new(tokio_uring::fs::File::from_std(file));
        let reader = |race: Race| {
            let file = file.clone();
            let memory = vec![1; block + BLOCK];
            let mut bytes = 0;
            let aligned = memory.as_ptr().align_offset(BLOCK);
            let mut buffer = memory.slice(aligned..aligned + block);
            async move {
                while race.is_on() {
                    let read;
                    (read, buffer) = file.read_at(buffer, rand::random_range(0..blocks) * block as u64).await;
                    bytes += read?;
                }
                Ok(bytes)
            }
        };
        race(seconds, reader).await
    })
}
