use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;

use super::*;
use crate::{Arena, BLOCK, Env, MAX_BUFFER, cores};

const SIZE: u64 = 8 << 20;

fn on_a_core(test: impl AsyncFnOnce(Env) + Send + 'static) {
    cores::spawn("test".into(), test).unwrap().join().unwrap().unwrap();
}

/// Scatters more blocks than the ring is deep, and gathers them again.
async fn conforms(disk: Rc<dyn Disk>, arena: &Arena) {
    let scattered = |lane: usize| -> Vec<Segment> {
        let place = |n: usize| ((255 - n) * 4 + lane) * BLOCK;
        (0..256)
            .map(|n| Segment { buffer: n * BLOCK..(n + 1) * BLOCK, disk_offset: place(n) as u64 })
            .collect()
    };
    let contents =
        |lane: usize| -> Vec<u8> { (0..MAX_BUFFER).map(|at| (at / 61 + lane).to_le_bytes()[0]).collect() };
    let writes = (0..4).map(|lane| {
        let mut buffer = arena.try_alloc(MAX_BUFFER).unwrap();
        buffer.copy_from_slice(&contents(lane));
        disk.write(buffer.freeze(), scattered(lane))
    });
    try_join_all(writes).await.unwrap();
    disk.flush().await.unwrap();
    for (lane, buffer) in [arena.alloc(MAX_BUFFER).await, IoBuf::zeroed(MAX_BUFFER)].into_iter().enumerate() {
        assert!(disk.read(buffer, scattered(lane)).await.unwrap()[..] == contents(lane));
    }
    assert!(disk.read_at(SIZE - BLOCK as u64, 2 * BLOCK).await.is_err(), "a read past the end");
    assert_eq!(arena.used_bytes(), 0);
}

#[test]
fn every_disk_conforms() {
    on_a_core(async |env| {
        let folder = tempfile::tempdir().unwrap();
        let arena = Arena::new(4 * MAX_BUFFER).unwrap();
        let file = |name| Arc::new(FileDevice::create(&folder.path().join(name), SIZE).unwrap());
        conforms(Ring::new(&env, Some(&arena)).unwrap().attach(file("fixed")).unwrap(), &arena).await;
        conforms(Ring::new(&env, None).unwrap().attach(file("plain")).unwrap(), &arena).await;
        conforms(Rc::new(ThreadedDisk::new(env.clone(), file("threads"))), &arena).await;
        conforms(Rc::new(ThreadedDisk::new(env.clone(), FakeDisk::new(&env, SIZE).attach())), &arena).await;
    });
}

#[test]
fn a_busy_device_is_asked_again_a_bounded_number_of_times() {
    on_a_core(async |env| {
        let folder = tempfile::tempdir().unwrap();
        let ring = Ring::new(&env, None).unwrap();
        let disk =
            ring.attach(Arc::new(FileDevice::create(&folder.path().join("disk"), SIZE).unwrap())).unwrap();
        let data: Vec<u8> = (0..8 * BLOCK).map(|at| (at / 61).to_le_bytes()[0] | 1).collect();
        let busy = [-libc::EAGAIN, 2 * 4096, -libc::EINTR, 4096, -libc::EAGAIN];
        ring.inject(busy);
        let whole = vec![Segment { buffer: 0..data.len(), disk_offset: 0 }];
        disk.write(IoBuf::padded(&data).freeze(), whole).await.unwrap();
        ring.inject(busy);
        assert!(disk.read_at(0, data.len()).await.unwrap()[..] == data);

        let errno = async || disk.read_at(0, BLOCK).await.err().and_then(|error| error.raw_os_error());
        ring.inject([-libc::EIO]);
        assert_eq!(errno().await, Some(libc::EIO));
        ring.inject([-libc::EAGAIN; 1000]);
        assert_eq!([errno().await, errno().await], [Some(libc::EAGAIN), None]);
    });
}

#[test]
fn a_cancelled_read_keeps_its_buffer_until_it_completes() {
    on_a_core(async |env| {
        let folder = tempfile::tempdir().unwrap();
        let arena = Arena::new(MAX_BUFFER).unwrap();
        let device = Arc::new(FileDevice::create(&folder.path().join("disk"), SIZE).unwrap());
        let disk = Ring::new(&env, Some(&arena)).unwrap().attach(device).unwrap();
        let whole = vec![Segment { buffer: 0..MAX_BUFFER, disk_offset: 0 }];
        assert!(disk.read(arena.alloc(MAX_BUFFER).await, whole).now_or_never().is_none());
        assert_eq!(arena.used_bytes(), MAX_BUFFER);
        tokio::time::timeout(std::time::Duration::from_secs(20), arena.alloc(MAX_BUFFER)).await.unwrap();
    });
}

#[test]
fn a_threads_flush_ends_while_the_reactor_is_held_up_in_its_own() {
    on_a_core(async |env| {
        let folder = tempfile::tempdir().unwrap();
        let (flushed, outcome) = std::sync::mpsc::channel();
        let device = Arc::new(FileDevice::create(&folder.path().join("disk"), SIZE).unwrap());
        let disk = Ring::new(&env, None).unwrap().attach(device.clone()).unwrap();
        let mut own = disk.flush();
        let early = (&mut own).now_or_never();
        std::thread::spawn(move || flushed.send(device.flush()));
        outcome.recv_timeout(std::time::Duration::from_secs(20)).unwrap().unwrap();
        match early {
            Some(outcome) => outcome.unwrap(),
            None => own.await.unwrap(),
        }
    });
}

#[test]
fn a_device_has_one_owner_and_a_failed_flush_stays_failed() {
    let folder = tempfile::tempdir().unwrap();
    let device = FileDevice::create(&folder.path().join("disk"), SIZE).unwrap();
    assert!(matches!(FileDevice::open(&folder.path().join("disk")), Err(OpenError::InUse)));
    device.flush().unwrap();
    device.flushes.judge(|| Err(io::Error::other("lost"))).unwrap_err();
    device.flush().unwrap_err();
}

#[tokio::test]
async fn a_power_cut_drops_tears_and_reorders_only_unflushed_writes() {
    let mut seen = BTreeSet::new();
    for seed in 0..200 {
        let disk = FakeDisk::new(&Env::simulated(seed), SIZE);
        let device = disk.attach();
        device.write_at(&IoBuf::padded(&[1; 2 * BLOCK]), 0).unwrap();
        device.flush().unwrap();
        device.write_at(&IoBuf::padded(&[2; BLOCK]), 0).unwrap();
        device.write_at(&IoBuf::padded(&[3; BLOCK]), 0).unwrap();
        disk.cut_power();
        assert!(device.flush().is_err());
        let mut after = IoBuf::zeroed(2 * BLOCK);
        disk.attach().read_at(&mut after, 0).unwrap();
        assert!(after[BLOCK..] == [1; BLOCK]);
        seen.insert(BTreeSet::from_iter(after[..BLOCK].iter().copied()));
    }
    for outcome in [&[1][..], &[2], &[3], &[1, 3], &[1, 2, 3]] {
        assert!(seen.contains(&outcome.iter().copied().collect()), "never saw {outcome:?}");
    }
}
