//! Valid requests of every kind, mangled at random.

use super::*;
use crate::simulated::{MDT, seeds};

/// The arguments of a sound call of each operation.
fn samples(file: &Opened, session: &[u8; 16], client: u64) -> Vec<Vec<u8>> {
    let id = &file.stateid[..];
    let new = Writer::default;
    let attributes = new()
        .bitmap(1 << 4 | 1 << 33 | 1 << 36 | 1 << 54)
        .nested(|out| _ = out.u64(9).u32(0o644).opaque(b"0").u32(1).u64(5).u32(5))
        .to_vec();
    let channel = new().u32(0).u32(9000).u32(9000).u32(900).u32(8).u32(2).u32(0).to_vec();
    let everything = !(1u128 << 48 | 1 << 54);
    vec![
        new()
            .u32(op::ACCESS)
            .u32(0x3f)
            .u32(op::GETATTR)
            .bitmap(everything)
            .u32(op::GETFH)
            .u32(op::READLINK)
            .to_vec(),
        new()
            .u32(op::SETATTR)
            .fixed(id)
            .fixed(&attributes)
            .u32(op::NVERIFY)
            .bitmap(1 << 4)
            .opaque(&[0; 8])
            .to_vec(),
        new()
            .u32(op::WRITE)
            .fixed(id)
            .u64(70_000)
            .u32(0)
            .opaque(b"data")
            .u32(op::COMMIT)
            .u64(0)
            .u32(0)
            .u32(op::READ)
            .fixed(id)
            .u64(9)
            .u32(99_000)
            .to_vec(),
        new()
            .u32(op::LOCK)
            .u32(4)
            .bool(false)
            .u64(5)
            .u64(5)
            .bool(true)
            .u32(0)
            .fixed(id)
            .u32(0)
            .u64(0)
            .opaque(b"o")
            .u32(op::LOCKU)
            .u64(2 << 32)
            .u32(1)
            .fixed(&[0; 12])
            .u64(6)
            .u64(9)
            .to_vec(),
        new()
            .u32(op::LOCKT)
            .u32(1)
            .u64(0)
            .u64(u64::MAX)
            .u64(0)
            .opaque(b"p")
            .u32(op::TEST_STATEID)
            .u32(1)
            .fixed(id)
            .u32(op::FREE_STATEID)
            .fixed(id)
            .to_vec(),
        new()
            .u32(op::LAYOUTGET)
            .bool(false)
            .u32(1)
            .u32(2)
            .u64(0)
            .u64(u64::MAX)
            .u64(0)
            .fixed(id)
            .u32(999)
            .u32(op::LAYOUTCOMMIT)
            .u64(0)
            .u64(9)
            .bool(false)
            .u32(1)
            .fixed(&[0; 12])
            .bool(true)
            .u64(8)
            .bool(false)
            .u32(1)
            .opaque(&[])
            .u32(op::LAYOUTRETURN)
            .bool(false)
            .u32(1)
            .u32(3)
            .u32(1)
            .u64(0)
            .u64(u64::MAX)
            .u32(1)
            .fixed(&[0; 12])
            .opaque(&[])
            .to_vec(),
        new().u32(op::GETDEVICEINFO).fixed(id).u32(1).u32(99).bitmap(6).to_vec(),
        new()
            .u32(op::PUTROOTFH)
            .u32(op::OPEN)
            .u32(0)
            .u32(3)
            .u32(1)
            .u64(0)
            .opaque(b"q")
            .bool(true)
            .u32(0)
            .fixed(&attributes)
            .u32(0)
            .opaque(b"n")
            .u32(op::CLOSE)
            .u32(0)
            .u32(1)
            .fixed(&[0; 12])
            .to_vec(),
        new()
            .u32(op::OPEN)
            .u32(0)
            .u32(3)
            .u32(0)
            .u64(0)
            .opaque(b"r")
            .bool(false)
            .u32(4)
            .u32(op::OPEN_DOWNGRADE)
            .u32(1)
            .fixed(&[0; 12])
            .u32(0)
            .u32(1)
            .u32(0)
            .to_vec(),
        new()
            .u32(op::SAVEFH)
            .u32(op::PUTROOTFH)
            .u32(op::LINK)
            .opaque(b"l")
            .u32(op::SAVEFH)
            .u32(op::RENAME)
            .opaque(b"l")
            .opaque(b"m")
            .u32(op::REMOVE)
            .opaque(b"m")
            .to_vec(),
        new()
            .u32(op::PUTROOTFH)
            .u32(op::CREATE)
            .u32(5)
            .opaque(b"target")
            .opaque(b"s")
            .bitmap(0)
            .opaque(&[])
            .u32(op::LOOKUPP)
            .to_vec(),
        new()
            .u32(op::PUTROOTFH)
            .u32(op::READDIR)
            .u64(0)
            .u64(0)
            .u32(99)
            .u32(2000)
            .bitmap(everything)
            .u32(op::SECINFO)
            .opaque(b"f")
            .to_vec(),
        new()
            .u32(op::EXCHANGE_ID)
            .u64(1)
            .opaque(b"other")
            .u32(0)
            .u32(0)
            .u32(1)
            .opaque(b"a")
            .opaque(b"b")
            .fixed(&[0; 12])
            .u32(op::DESTROY_CLIENTID)
            .u64(client)
            .to_vec(),
        new()
            .u32(op::CREATE_SESSION)
            .u64(client)
            .u32(2)
            .u32(2)
            .fixed(&channel)
            .fixed(&channel)
            .u32(9)
            .u32(2)
            .u32(0)
            .u32(1)
            .u32(0)
            .opaque(b"m")
            .fixed(&[0; 12])
            .to_vec(),
        new()
            .u32(op::BACKCHANNEL_CTL)
            .u32(9)
            .u32(1)
            .u32(0)
            .u32(op::BIND_CONN_TO_SESSION)
            .fixed(session)
            .u32(3)
            .bool(false)
            .to_vec(),
    ]
}

/// `SHEEN_SEEDS` makes it longer.
#[test]
fn no_mangled_request_goes_unanswered_or_leaks() {
    for seed in seeds("0..4") {
        simulate(seed, async |world| {
            let gateway = Served::start(world, Role::Metadata, 1, OPEN).await;
            let mut statuses = std::collections::BTreeSet::new();
            let mut caller = gateway.connect();
            for round in 0..25 {
                let client = caller.start(&format!("client {round}")).await.unwrap();
                caller.settle().await.unwrap();
                let mut file = caller.open(&format!("f{round}"), true).await.unwrap();
                file.stateid[..4].fill(0);
                let samples = samples(&file, &caller.session, client);
                for _ in 0..200 {
                    let mut request = caller.request(7);
                    let sample = &samples[world.below(samples.len())];
                    let head = request.u32(op::PUTFH).opaque(&file.handle).byte_count();
                    let mut bytes = request.fixed(sample).to_vec();
                    // The xid and the type stay, since without them there is no one to answer.
                    let from = if world.below(10) == 0 { 8 } else { head };
                    for _ in 0..world.below(4) {
                        let at = from + world.below((bytes.len() - from) / 4 + 1) * 4;
                        let word =
                            [0, 1, 2, 3, 1 << 20, 1 << 31, u32::MAX, world.below(60).try_into().unwrap()]
                                [world.below(8)];
                        match world.below(8) {
                            0 => bytes.truncate(at),
                            1 => drop(bytes.splice(at..at, word.to_be_bytes())),
                            _ => drop(bytes.splice(at..bytes.len().min(at + 4), word.to_be_bytes())),
                        }
                    }
                    statuses.insert(format!(
                        "{:?}",
                        caller.send(Writer::default().fixed(&bytes)).await.map(|_: Reader| ())
                    ));
                }
            }
            assert!(statuses.len() > 30, "seed {seed}: {statuses:?}");
            sleep(Duration::from_secs(125)).await;
            let native = world.host().await;
            assert_eq!(native.count([MDT], "open_files").await, 0, "seed {seed}");
        });
    }
}
