//! What a release has stored or sent, against today's program.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crc_fast::crc32_iscsi;

use super::{DEADLINE, Lab, SMALL, is_root};

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/released");

fn unpack() -> Lab {
    let lab = Lab::new();
    lab.run(&format!("tar --extract --xattrs --acls --file {RELEASED}/cluster-0.1.0.tar.xz"));
    lab
}

#[test]
fn a_stored_cluster_opens_whole() {
    if !is_root() {
        return;
    }
    let lab = unpack();
    // Its ports are stored too, and may be taken here.
    let up = lab.start("unshare --net sh -c 'ip link set lo up; exec sheen up c'", "Ctrl-C stops it");
    for (expected, found) in [("now", "c/mnt/tree"), ("then", "c/mnt/.snapshots/then/tree")] {
        assert_eq!(
            lab.run(&format!("rsync -rlpgoDHAX --dry-run -i --checksum --delete {expected}/ {found}/")),
            ""
        );
    }
    let layouts =
        "cd c/mnt/tree; sheen getstripe -c striped; sheen getstripe -S striped; sheen getstripe -p pooled
        sheen getdirstripe -c sharded; sheen getdirstripe -i far";
    assert_eq!(lab.run(layouts), "3\n65536\npair\n2\n1\n");
    assert_eq!(lab.json("sheen getstripe --json c/mnt/tree/inline")[0]["pattern"], "mdt");
    let inside = format!("nsenter --net --target {}", up.child.id());
    lab.run("sed s/client.key/..\\\\/former.key/ c/client.toml >c/former.toml");
    lab.refuses(&format!("{inside} sheen status c/former.toml"), "revoked");
    lab.wait_until_in_sync("c/mnt");
    assert_eq!(lab.json("sheen scrub --json c/mnt")["repaired_bytes"], 0);
    lab.run(
        "sheen lfsck c/mnt; sheen snapshot delete c/mnt then; cp now/striped c/mnt/tree/new
        cmp now/striped c/mnt/tree/new; rm -r c/mnt/tree; sheen lfsck c/mnt",
    );
    up.stop();
    // Release 0.1.0 refuses it from now on.
    for image in lab.run("ls c/*.img").lines() {
        assert_eq!(lab.run(&format!("od -An -j8 -N4 -tu4 {image}")).trim(), "2", "{image}");
    }
}

/// Gives both superblocks of `image` the next version, and the checksum that goes with it.
fn make_newer(image: &Path) {
    let file = std::fs::File::options().read(true).write(true).open(image).unwrap();
    for offset in [0u64, 1020 << 10] {
        let mut frame = [0; 4096];
        file.read_exact_at(&mut frame, offset).unwrap();
        frame[8] += 1;
        let payload = &frame[20..][..usize::from(u16::from_le_bytes([frame[12], frame[13]]))];
        let sum = crc32_iscsi(&[&[0; 16], &offset.to_le_bytes()[..], &frame[..12], payload].concat());
        frame[16..20].copy_from_slice(&sum.to_le_bytes());
        file.write_all_at(&frame, offset).unwrap();
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let lab = Lab::new();
    lab.up("--no-mount --osts 1 --ost-size 32M --mdt-size 32M").stop();
    ["mgt0", "mdt0", "ost0"].iter().for_each(|name| make_newer(&lab.path(&format!("c/{name}.img"))));
    let refuses = |command: &str, cause| {
        let before = lab.run("cksum c/*.*");
        lab.refuses(command, cause);
        assert_eq!(lab.run("cksum c/*.*"), before, "{command}");
    };
    for command in ["up c --no-mount", "serve c/mds0.toml", "serve c/oss0.toml", "format c/oss0.toml"] {
        refuses(&format!("sheen {command}"), "it has format version 3");
    }
    lab.run("sed -i '1s/1/2/' c/server.key");
    refuses("sheen serve c/oss0.toml", "a version that this program does not read");
    lab.run("sed -i 's/^version = 1/version = 2\\nnovelty = true/' c/up.toml");
    refuses("sheen up c --no-mount", "has version 2");
}

/// One end of a connection, written from `docs/internals/formats.md` with none of Sheen's code.
struct Wire(TcpStream);

impl Wire {
    fn send(&mut self, kind: u8, window: u64, data: &[u8]) {
        let len = u32::try_from(data.len()).unwrap().to_le_bytes();
        self.0.write_all(&[&[kind], &len[..], &window.to_le_bytes(), data].concat()).unwrap();
    }

    /// The length that the next frame gives, which must be of `kind` and for `window`.
    fn frame(&mut self, kind: u8, window: u64) -> usize {
        let mut frame = [0; 13];
        self.0.read_exact(&mut frame).unwrap();
        assert_eq!((frame[0], &frame[5..]), (kind, &window.to_le_bytes()[..]));
        u32::from_le_bytes(frame[1..5].try_into().unwrap()) as usize
    }

    fn receive(&mut self, kind: u8, window: u64) -> Vec<u8> {
        let mut data = vec![0; self.frame(kind, window)];
        self.0.read_exact(&mut data).unwrap();
        data
    }

    /// It lends a window of `len` bytes at address 9.
    fn ask(&mut self, kind: u8, len: u32, body: &[u8]) {
        let rest =
            [&[kind][..], &7u64.to_le_bytes(), &9u64.to_le_bytes(), &[0; 4], &len.to_le_bytes(), &[0], body];
        self.send(1, 0, &[&crc32_iscsi(&rest.concat()).to_le_bytes()[..], &rest.concat()].concat());
    }

    fn reply(&mut self) -> Vec<u8> {
        let packet = self.receive(1, 0);
        assert_eq!(packet[..4], crc32_iscsi(&packet[4..]).to_le_bytes());
        assert_eq!(packet[4..30], [&[2, 7][..], &[0; 24]].concat());
        packet[30..].into()
    }
}

#[test]
fn a_caller_of_protocol_2_is_understood() {
    let lab = Lab::new();
    let up = lab.up(&format!("--no-mount {SMALL}"));
    let address = lab.run(r"grep -o '127[0-9.:]*' c/client.toml");
    let mut wire = Wire(TcpStream::connect(address.trim()).unwrap());
    wire.0.set_read_timeout(Some(DEADLINE)).unwrap();
    // The claim, the secret, two empty fields and a checksum.
    let key = hex::decode(lab.run("tail -n 1 c/client.key").trim()).unwrap();
    let (claim, secret) = key[..key.len() - 6].split_last_chunk::<32>().unwrap();
    assert!(claim.starts_with(b"\x05admin\x01\x02"));

    let ours = [&b"SHEENNET\x02\x00"[..], &[1; 16], &[2; 32]].concat();
    wire.send(1, 0, &ours);
    let theirs = wire.receive(1, 0);
    assert_eq!((&theirs[..26], theirs.len()), (&[&ours[..10], &[0; 16]].concat()[..], 58));
    let proof = |side, verdict: &[u8]| {
        let said = [&ours, &theirs, claim, verdict].concat();
        *blake3::keyed_hash(&blake3::derive_key(side, secret), &said).as_bytes()
    };
    wire.send(1, 0, &[&proof("sheen 1 client proof", &[])[..], claim].concat());
    let welcome = [0, 128, 0, 0, 0];
    assert_eq!(wire.receive(1, 0), [&welcome[..], &proof("sheen 1 server proof", &welcome)].concat());

    wire.ask(5, 5, b"d");
    assert_eq!((wire.receive(4, 9), wire.reply()), (vec![0, 1, 2, 3, 4], vec![]));
    wire.ask(5, 5, b"f");
    assert_eq!(wire.frame(2, 9), 5);
    wire.send(3, 9, b"bytes");
    assert_eq!(wire.reply(), b"");

    // Epoch 0 and its proof, the MGT, the target as a whole, the client and the job.
    let mut call = |request: &[u8]| {
        wire.ask(1, 0, &[&[0; 11][..], b"\x04host\x03job", request].concat());
        let reply = wire.reply();
        reply[..reply.len() - 20].to_vec()
    };
    // `Map` gives `Ok(Some(_))`, and the name follows the version.
    let map = call(b"\x00\x00\x00");
    assert_eq!((&map[..2], &map[3..9]), (&[0, 1][..], &b"\x05sheen"[..]));
    // `SetSchedule` with a nonce of 300 and 86,400 s, and then `Schedule`.
    assert_eq!(call(b"\x03\xac\x02\x01\x80\xa3\x05\x00"), [0]);
    assert!(call(b"\x02").starts_with(b"\x00\x01\x80\xa3\x05\x00"));
    up.stop();
}

/// Each type of `source` that `postcard` encodes, and each alias of plain data beside one, on a line with no comments.
fn declarations(source: &str) -> Vec<String> {
    let mut found = Vec::new();
    let mut lines = source.lines();
    while let Some(first) = lines.next() {
        // A table of requests has its attribute further in.
        let is_table = first == "requests! {";
        let alias = first.trim_start_matches("pub(crate) ").trim_start_matches("pub(super) ");
        let encoded = is_table || first.starts_with("#[derive(") && first.contains("erialize");
        if !encoded && !alias.trim_start_matches("pub ").starts_with("type ") {
            continue;
        }
        let mut words = Vec::new();
        for line in (!encoded).then_some(first).into_iter().chain(&mut lines) {
            let code = line.trim();
            if !code.starts_with("//") && (!code.starts_with("#[") || code.starts_with("#[serde")) {
                words.extend(code.split(' ').filter(|word| word.split('(').next() != Some("pub")));
            }
            if line == "}" || !is_table && code.ends_with(';') && !code.starts_with("//") {
                break;
            }
        }
        found.push(words.join(" ").replace(", }", " }"));
    }
    let is_local = |line: &String| ["Rc<", "RefCell<", "Held<", "&"].iter().any(|sign| line.contains(sign));
    found.retain(|line| !(line.starts_with("type ") && is_local(line)));
    let uses_serde = !found.is_empty() && source.contains("erialize");
    if uses_serde { found } else { Vec::new() }
}

/// The [`declarations`] of the files under `place`.
fn declared_in(place: &str) -> Vec<String> {
    let files = walkdir::WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(place));
    let files = files.into_iter().map(Result::unwrap).filter(|file| file.file_type().is_file());
    files.flat_map(|file| declarations(&std::fs::read_to_string(file.path()).unwrap())).collect()
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// Without the fields that are stored in a form of their own, and the names of the types that forms stand for.
fn stored_plainly(declaration: &str) -> String {
    let mut parts = declaration.split("#[serde(");
    let mut plain = parts.next().unwrap().to_owned();
    for part in parts {
        let (attribute, mut rest) = part.split_once(")]").unwrap();
        if attribute.starts_with("with") {
            let mut depth = 0;
            let ends_field = |letter| {
                depth += i32::from("<(".contains(letter)) - i32::from(">)}".contains(letter));
                depth < 0 || (depth == 0 && letter == ',')
            };
            rest = &rest[rest.find(ends_field).unwrap()..];
        }
        plain += rest;
    }
    plain
}

#[test]
fn stored_types_share_only_frozen_values_with_messages() {
    let frozen = "Acls Checksums Child Claim Contents Cursor DeviceId Epoch Error Fid FileKind Layout MdtIndex Name ObjectStat \
                  OstIndex Parent Power ReplicaIndex RequestId Result SessionId StripeCount Target Timestamp";
    let names = |all: &[String]| {
        let name = |line| words(line).skip_while(|word| !["struct", "enum", "type"].contains(word)).nth(1);
        all.iter().filter_map(|line| name(line).map(String::from)).collect::<BTreeSet<_>>()
    };
    let sent = names(&declared_in("proto/src"));
    let stores = [
        "volume/src",
        "dataplane/src/store",
        "controlplane/src/raft/stored.rs",
        "controlplane/src/metadata/mdt",
        "controlplane/src/metadata/plan/items.rs",
        "controlplane/src/management/mgt",
    ];
    for store in stores {
        let stored = declared_in(store);
        let own = names(&stored);
        for declaration in &stored {
            // The name of a variant is no type.
            let plain = stored_plainly(declaration);
            let mut depth = 0;
            let is_within_variant = |letter: &char| {
                depth += i32::from("({".contains(*letter)) - i32::from(")}".contains(*letter));
                depth != 1 || !plain.contains("enum ") || ")}".contains(*letter)
            };
            let types: String = plain.chars().filter(is_within_variant).collect();
            let is_shared = |word: &&str| sent.contains(*word) && !own.contains(*word);
            let thawed =
                words(&types).filter(is_shared).find(|word| !words(frozen).any(|name| name == *word));
            assert_eq!(thawed, None, "{store} needs a form of its own for that, in {declaration}");
        }
    }
}

/// The order and the types of fields and variants are the format of every message, record and row.
#[test]
fn no_encoded_type_has_changed() {
    let mut found = BTreeSet::new();
    for name in ["proto", "lnet", "rpc", "volume", "dataplane", "controlplane", "gateways/fuse"] {
        found.extend(declared_in(&format!("{name}/src")).into_iter().map(|line| format!("{name}: {line}\n")));
    }
    let lab = Lab::new();
    let found = found.into_iter().collect::<String>();
    std::fs::write(lab.path("types.txt"), found).unwrap();
    let (code, difference, _) = lab.attempt(&format!("diff {RELEASED}/types.txt types.txt"));
    assert!(
        code == Some(0),
        "docs/internals/formats.md, under Versions, says which changes are allowed:\n{difference}"
    );
}
