//! Writes a file striped over every OST, and reads it back:
//! `cargo run --example striped -- cluster/client.toml`

use sheen_client::{Client, Config, OpenOptions, StripeCount, StripeSpec};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = std::env::args_os().nth(1).ok_or("usage: striped CLIENT.toml")?;
    let client = Client::connect(&Config::load(config)?).await?;

    let mut stripe = StripeSpec::default();
    stripe.count = Some(StripeCount::All);
    let file =
        client.open("/example.dat", &OpenOptions::new().write(true).create_new(true).stripe(stripe)).await?;

    let data: Vec<u8> = (0..=250).cycle().take(16 << 20).collect();
    file.write_at(&data, 0).await?;
    // A write may wait in the client. Once `sync` or `close` has returned, it is durable.
    file.sync().await?;

    let mut copy = vec![0; data.len()];
    let len = file.read_at(&mut copy, 0).await?;
    assert!(copy == data);
    println!("read {len} bytes back from {} OSTs", file.layout().map_or(0, |layout| layout.stripe_count()));

    file.close().await?;
    client.remove_file("/example.dat").await?;
    client.shutdown().await?;
    Ok(())
}
