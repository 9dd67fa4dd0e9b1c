//! The programs behind `benches/engine.py` and `benches/crowd.py`. A reader prints its MiB/s.

mod crowd;
mod engine;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Format a file as an OST, and fill it with one object
    Fill { image: PathBuf },
    /// Read that object at random
    Ost { image: PathBuf, block: usize, seconds: u64 },
    /// Read the file at random
    TokioUring { image: PathBuf, block: usize, seconds: u64 },
    /// Connect clients, print a line, wait for one, and have them read a file at random
    Crowd { config: PathBuf, file: PathBuf, clients: usize, depth: usize },
}

/// A stretch of time in which readers count their bytes.
#[derive(Clone, Copy)]
struct Race {
    began: Instant,
    length: Duration,
}

impl Race {
    fn start(seconds: u64) -> Self {
        Self { began: Instant::now(), length: Duration::from_secs(seconds) }
    }

    fn is_on(self) -> bool {
        self.began.elapsed() < self.length
    }

    fn report(self, bytes: impl IntoIterator<Item = usize>) {
        let mib = bytes.into_iter().sum::<usize>() as f64 / f64::from(1 << 20);
        println!("{}", mib / self.began.elapsed().as_secs_f64());
    }
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Fill { image } => engine::fill(image),
        Command::Ost { image, block, seconds } => engine::read_ost(image, block, seconds),
        Command::TokioUring { image, block, seconds } => engine::read_plainly(&image, block, seconds),
        Command::Crowd { config, file, clients, depth } => crowd::run(&config, &file, clients, depth),
    }
}
