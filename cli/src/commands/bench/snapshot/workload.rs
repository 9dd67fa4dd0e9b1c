//! The calls that the jobs make. Each job's come from a fixed seed, so every window replays the same ones.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::Workload;
use crate::commands::bench::files::{Open, Place};

/// The files are written, and backed up, in blocks of this size.
pub(super) const BLOCK: usize = 1 << 20;
const PAGE: usize = 4096;
const READ_BYTES: usize = 64 << 10;
const TEMPORARY_BYTES: usize = 3901;

/// One thing that an application waits for.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) during: Range<Instant>,
    pub(super) writes: bool,
}

pub(super) struct Job {
    place: Arc<Place>,
    number: u64,
    file: Open,
    size: u64,
    noise: Vec<u8>,
}

fn name(job: u64) -> String {
    format!("data.{job}")
}

fn blocks(size: u64) -> impl Iterator<Item = u64> {
    (0..size / BLOCK as u64).map(|number| number * BLOCK as u64)
}

impl Job {
    pub(super) fn prepare(place: Arc<Place>, number: u64, size: u64, stop: &AtomicBool) -> Result<Self> {
        let file = place.open(&name(number), true)?;
        let mut noise = vec![0; BLOCK];
        rand::fill(&mut noise[..]);
        blocks(size)
            .take_while(|_| !stop.load(Ordering::Relaxed))
            .try_for_each(|offset| file.write(&noise, offset))?;
        file.sync().map(|()| Self { place, number, file, size: size - size % BLOCK as u64, noise })
    }

    fn offset(&self, len: usize, random: &mut SmallRng) -> u64 {
        random.random_range(0..=(self.size - len as u64) / PAGE as u64) * PAGE as u64
    }

    /// Up to four overwrites of 4 to 64 KiB, and an fsync.
    fn overwrite(&self, random: &mut SmallRng) -> Result<()> {
        for _ in 0..random.random_range(1..=4) {
            let len = PAGE << random.random_range(0..=4);
            self.file.write(&self.noise[..len], self.offset(len, random))?;
        }
        self.file.sync()
    }

    fn temporary_file(&self) -> Result<()> {
        let name = format!("temporary.{}", self.number);
        let file = self.place.open(&name, true)?;
        file.write(&self.noise[..TEMPORARY_BYTES], 0).and_then(|()| file.sync())?;
        drop(file);
        self.place.remove(&name)
    }

    pub(super) fn run(&self, workload: Workload, stop: &AtomicBool) -> Result<Vec<Call>> {
        let mut random = SmallRng::seed_from_u64(self.number);
        let mut calls = Vec::new();
        let mut buffer = vec![0; READ_BYTES];
        while !stop.load(Ordering::Relaxed) {
            let kind = if workload == Workload::Read { 0 } else { random.random_range(0..4) };
            let began = Instant::now();
            match kind {
                0 => self.file.read(&mut buffer, self.offset(READ_BYTES, &mut random)),
                1 => self.temporary_file(),
                _ => self.overwrite(&mut random),
            }?;
            calls.push(Call { during: began..Instant::now(), writes: kind > 0 });
        }
        Ok(calls)
    }
}

/// Reads the jobs' files in `place` until it is stopped, and returns how many bytes that was.
pub(super) fn back_up(
    place: &Place,
    jobs: u64,
    size: u64,
    bytes_per_second: u64,
    stop: &AtomicBool,
) -> Result<u64> {
    let began = Instant::now();
    let mut buffer = vec![0; BLOCK];
    let mut bytes = 0;
    let running = || !stop.load(Ordering::Relaxed);
    for job in (0..jobs).cycle().take_while(|_| running()) {
        let file = place.open(&name(job), false)?;
        for offset in blocks(size).take_while(|_| running()) {
            file.read(&mut buffer, offset)?;
            bytes += BLOCK as u64;
            std::thread::sleep(
                Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64)
                    .saturating_sub(began.elapsed()),
            );
        }
    }
    Ok(bytes)
}
