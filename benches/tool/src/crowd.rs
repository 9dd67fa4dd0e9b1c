//! Many clients in one process, each with its own session and connections.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sheen_client::{Client, Config, File, OpenOptions};

use crate::Race;

const BLOCK: usize = 128 << 10;
const SECONDS: u64 = 3;

async fn read_block(file: &File, blocks: u64) -> Result<usize> {
    let parts = file.read_parts(BLOCK, rand::random_range(1..blocks) * BLOCK as u64).await?;
    ensure!(parts.iter().map(|part| part.len()).sum::<usize>() == BLOCK, "a read was short");
    Ok(BLOCK)
}

pub(crate) fn run(config: &Path, path: &Path, clients: usize, depth: usize) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let config = Config::load(config)?;
        let mut crowd = Vec::new();
        for _ in 0..clients {
            let client = Client::connect(&config).await?;
            let file = Arc::new(client.open(path, &OpenOptions::new()).await?);
            let blocks = file.metadata().await?.size / BLOCK as u64;
            read_block(&file, blocks).await?;
            crowd.push((client, file, blocks));
        }
        println!("idle");
        std::io::stdin().read_line(&mut String::new())?;
        let race = Race::start(SECONDS);
        let readers =
            crowd.iter().flat_map(|client| std::iter::repeat_n(client, depth)).map(|(_, file, blocks)| {
                let file = file.clone();
                let blocks = *blocks;
                let mut bytes = 0;
                tokio::spawn(async move {
                    while race.is_on() {
                        bytes += read_block(&file, blocks).await?;
                    }
                    Ok(bytes)
                })
            });
        race.report(try_join_all(readers).await?.into_iter().collect::<Result<Vec<_>>>()?);
        try_join_all(crowd.iter().map(|(client, ..)| client.shutdown())).await?;
        Ok(())
    })
}
