//! Configuration errors, `sheen format`, and readiness.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use super::hosts::Loop;
use super::{DEADLINE, Lab, SMALL, available, is_root};

/// A lab with keys in `c`, and `c/node.toml` with these `ost` tables from its line 8 on.
fn node(tables: &[&str]) -> Lab {
    let lab = Lab::new();
    lab.up(&format!("{SMALL} --osts 1 --no-mount")).stop();
    describe(&lab, tables);
    lab
}

fn describe(lab: &Lab, tables: &[&str]) {
    let head = lab.run("grep -E '^(name|id|mgs|key_file|listen) ' c/oss0.toml");
    let rows: String = tables.iter().map(|table| format!("  {{ {table} }},\n")).collect();
    std::fs::write(lab.path("c/node.toml"), format!("{head}\nost = [\n{rows}]\n")).unwrap();
}

#[test]
fn a_fault_in_a_configuration_is_given_its_file_and_line() {
    let lab = node(&[]);
    lab.run("cd c; ln -s ost0.img soft; ln ost0.img hard; ln -s new dangling; ln -s . here");
    for (tables, cause) in [
        (["path = 'a'", "path = 'b', indx = 1"], "9: unknown field `indx`"),
        (["path = 'a', index = 4", "path = 'b', index = 4"], "9: OST0004 appears twice, first on line 8"),
        (["path = 'a'", "path = 'b'"], "9: OST0000 appears twice"),
        (["path = 'a', index = 9000", "path = 'b'"], "8: this `index` must be below 8192"),
        (["path = 'a'", "path = 'b', index = 1, replicas = 4"], "9: the `replicas` of OST0001"),
        (["path = 'a'", "path = './a', index = 1"], "9: c/./a is used twice: OST0000 has it on line 8"),
        (["path = 'ost0.img'", "path = 'soft', index = 1"], "9: c/soft is used twice"),
        (["path = 'hard'", "path = 'soft', index = 1"], "9: c/soft is used twice"),
        (["path = 'here/new'", "path = 'dangling', index = 1"], "9: c/dangling is used twice"),
    ] {
        describe(&lab, &tables);
        lab.refuses("sheen format c/node.toml", &format!("c/node.toml:{cause}"));
    }
    lab.refuses(
        "(cat c/oss0.toml; echo \"[[ost]]\npath = 'b'\") > c/two.toml; sheen serve c/two.toml",
        "appears twice",
    );
    lab.refuses(
        "sed '/^id/ s/\"$/0\"/' c/oss0.toml > c/id.toml; sheen serve c/id.toml",
        "c/id.toml:2: `id` must be",
    );
    let key = lab.run("tail -n 1 c/server.key");
    let (_, _, errors) = lab.attempt("sheen serve c/server.key");
    assert!(errors.contains("c/server.key:1: ") && !errors.contains(&key[..16]), "{errors}");
}

#[test]
fn format_destroys_nothing_unless_forced_and_nothing_in_use_at_all() {
    let lab = node(&[]);
    if !is_root() || !available("loop devices", lab.attempt("losetup -f").0 == Some(0)) {
        return;
    }
    let disk = Loop::attach(&lab, "disk", 512);
    let device = &disk.1;
    describe(&lab, &["index = 1, path = 'first', size = '32M'", &format!("index = 2, path = '{device}'")]);
    for (fill, cause) in [
        (format!("mkfs.ext4 -q {device}"), "not a Sheen target (ext4); to destroy that, add --force"),
        (format!("echo label: gpt | sfdisk -q --no-reread {device}"), "(a gpt partition table)"),
        // Where RAID's version 1.0 signs.
        (format!("echo md | dd of={device} bs=4k seek=16382 conv=fsync"), "holds data"),
    ] {
        lab.run(&format!("blkdiscard -fz {device}; {fill}; sha256sum {device} > sum"));
        lab.refuses("sheen format c/node.toml", cause);
        lab.run("sha256sum -c sum; test ! -e c/first");
    }
    lab.run(&format!("mkdir theirs; mkfs.ext4 -q {device}"));
    let mounted = |command: &str| format!("unshare --mount sh -ec 'mount {device} theirs; {command}'");
    lab.refuses(&mounted(&format!("sheen format c/node.toml {device} --force")), "it is in use");
    lab.run(&format!("sed 's|{device}|../disk|' c/node.toml > c/behind.toml"));
    lab.refuses(&mounted("sheen format c/behind.toml --force"), &format!("it is in use, by {device}"));

    lab.run(&format!("e2fsck -n {device}; echo label: gpt | sfdisk -q --no-reread {device}; sheen format c/node.toml --force"));
    assert_eq!(lab.run(&format!("wipefs {device}")), "");
    let server = lab.start("sheen serve c/node.toml", "serving");
    assert_eq!(lab.run("sheen format c/node.toml --force").matches("left alone").count(), 2);
    drop(server);

    // As if two disks had swapped names.
    lab.run("sed -i 's/index = 2/index = 3/' c/node.toml");
    lab.refuses("sheen format c/node.toml --force", "it holds OST0002; to destroy that, name the device");
    lab.refuses("sheen format c/node.toml /dev/null --force", "is not a device of");
    assert_eq!(
        lab.run(&format!("sheen format c/node.toml {device} --force")),
        format!("OST0003: {device} formatted\n")
    );

    describe(&lab, &[&format!("index = 0, replica = 1, joins = true, path = '{device}'")]);
    lab.run(&format!("sheen format c/node.toml; head -c 8 {device} | grep -q SHEENVOL"));
    lab.run(&format!("sheen format c/node.toml {device} --force; cmp -n 8M {device} /dev/zero"));
}

#[test]
fn a_format_that_is_killed_at_any_step_can_be_run_again() {
    let lab = node(&["index = 1, path = 'new', size = '32M'"]);
    if !available("strace", lab.attempt("strace -o /dev/null true").0 == Some(0)) {
        return;
    }
    for (call, time) in
        [("fallocate", 1), ("pwrite64", 1), ("pwrite64", 3), ("fdatasync", 3), ("fdatasync", 4)]
    {
        let killed =
            format!("strace -o /dev/null -e inject={call}:signal=KILL:when={time} sheen format c/node.toml");
        assert_eq!(
            lab.attempt(&format!("rm -f c/new; {killed} || exit $?")).0,
            Some(128 + 9),
            "{call} {time}"
        );
        assert_eq!(
            lab.run("sheen format c/node.toml; stat -c %s c/new"),
            "OST0001: c/new formatted\n33554432\n"
        );
    }
}

#[test]
fn a_server_reports_readiness_only_once_it_listens() {
    let lab = node(&[]);
    // A socket's path has only 108 bytes.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let mut message = [0; 256];
    let systemd = UnixDatagram::bind(&path).unwrap();
    let serve = format!("env NOTIFY_SOCKET={} sheen serve c/mgs0.toml", path.display());
    let taken = TcpListener::bind(lab.run(r"grep -o '127[0-9.:]*' c/client.toml").trim()).unwrap();
    lab.refuses(&serve, "in use");
    drop(taken);
    systemd.set_nonblocking(true).unwrap();
    assert!(systemd.recv(&mut message).is_err());

    let _server = lab.start(&serve, "serving");
    systemd.set_nonblocking(false).and_then(|()| systemd.set_read_timeout(Some(DEADLINE))).unwrap();
    let len = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..len], b"READY=1\nSTATUS=serving MGT\n");
}
