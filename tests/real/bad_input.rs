//! Bad input gets a message that names the cause, a non-zero exit, and does no damage.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;

use super::{DEADLINE, Lab, SMALL, can_mount, wait_until};
use crate::noise;

/// A lab with a cluster that is formatted and stopped.
fn formatted() -> Lab {
    let lab = Lab::new();
    lab.up(&format!("{SMALL} --osts 2 --no-mount")).stop();
    lab
}

#[test]
fn a_bad_layout_makes_no_file() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    lab.run("echo kept > c/mnt/old");
    for (arguments, cause) in [
        ("-S 100k c/mnt/f", "stripe size 102400 is not a multiple of 64 KiB"),
        ("-S 100k c/mnt", "not a multiple of 64 KiB"),
        ("-S 4g c/mnt/f", "not below 4 GiB"),
        ("-S lots c/mnt/f", "\"lots\" is not a size"),
        ("-i 4 c/mnt/f", "there is no OST 4"),
        ("-c 2001 c/mnt/f", "--stripe-count"),
        ("-p flash c/mnt/f", "there is no pool \"flash\""),
        ("-o 1,4 c/mnt/f", "there is no OST 4"),
        ("-o 3-1 c/mnt/f", "is not an OST"),
        ("-o 1,2 -c 3 c/mnt/f", "does not fit the 2 OSTs"),
        ("-C 2001 c/mnt/f", "--overstripe-count"),
        ("-E 1M -L mdt c/mnt", "at most 64 KiB"),
        ("-E 1M -c 1 -E -1 -c 4 c/mnt", "the only layout with -E"),
        ("-E 64k -L mdt -c 2 c/mnt", "go after `-E -1`"),
        ("-E 64k -L mdt -S 64k -E -1 -c 4 c/mnt", "go after it"),
        ("-E 64k -E -1 -L mdt c/mnt", "goes before `-E -1`"),
        ("-c 1 c/mnt/old", "the file exists"),
        ("-c 1 c/mnt/no/f", "No such file"),
        ("-c 1 c/mnt/new/", "no such directory"),
        ("-c 1 elsewhere", "not on a Sheen mount"),
    ] {
        lab.refuses(&format!("sheen setstripe {arguments}"), cause);
    }
    assert_eq!(lab.run("ls c/mnt; cat c/mnt/old; sheen getstripe -d -S c/mnt"), "old\nkept\n1048576\n");
}

#[test]
fn someone_elses_data_is_never_formatted() {
    let lab = formatted();
    lab.run("mkdir theirs; echo mine > theirs/ost0.img");
    lab.refuses(&format!("sheen up theirs --no-mount {SMALL}"), "holds other data (ost0.img)");
    assert_eq!(lab.run("ls theirs; cat theirs/*"), "ost0.img\nmine\n");

    lab.run("mv c/ost1.img good.img; head -c 40M /dev/urandom > c/ost1.img; sha256sum c/ost1.img > sum");
    for command in
        ["up c --no-mount", "up c --no-mount --processes", "serve c/oss1.toml", "format c/oss1.toml"]
    {
        lab.refuses(&format!("sheen {command}"), "holds data that is not a Sheen target");
    }
    lab.run("sha256sum -c sum; cp c/ost0.img c/ost1.img");
    lab.refuses("sheen up c --no-mount", "as OST0001: it holds OST0000");

    // A lost disk must not come back as an empty one, whose files would read as holes.
    lab.run("rm c/ost1.img");
    lab.refuses("sheen up c --no-mount", "ost1.img as OST0001: No such file");
    lab.run("sheen format c/oss1.toml");
    lab.refuses("sheen up c --no-mount", "OST0001 already lives on another device");
    lab.run("mv good.img c/ost1.img");
    lab.up("--no-mount").stop();
}

#[test]
fn a_folder_in_use_or_of_another_shape_is_refused() {
    let lab = formatted();
    lab.refuses("sheen up c --no-mount --osts 3", "formatted with --osts 2");
    let _up = lab.up("--no-mount");
    lab.refuses("sheen up c --no-mount", "in use by another `sheen up`");
    lab.refuses("sheen serve c/oss0.toml", "it is in use");
    lab.run("sheen status c/client.toml");
}

#[test]
fn too_little_space_leaves_the_folder_empty_and_an_interrupted_format_is_begun_again() {
    let lab = Lab::new();
    lab.refuses("sheen up c --no-mount --ost-size 100P", "too little space in c");
    lab.refuses("sheen up c --no-mount --ost-size 1M", "a target needs 32M");
    assert_eq!(lab.run("ls -A c"), "");
    lab.up(&format!("{SMALL} --no-mount")).stop();
    lab.run("mv c/up.toml c/up.toml.new; : > c/ost3.img");
    lab.up(&format!("{SMALL} --no-mount")).stop();
}

#[test]
fn a_configuration_reads_as_people_save_it_or_names_its_fault() {
    let lab = formatted();
    for (edit, cause) in [
        ("s/key_file/keyfile/", "unknown field `keyfile`"),
        ("s/^size/sise/", "unknown field `sise`"),
        ("s/96M/96 furlongs/", "is not a size"),
        ("s/:0@tcp/:0/", "is not a NID"),
        ("s/server.key/up.toml/", "is not a Sheen key"),
    ] {
        lab.refuses(&format!("sed '{edit}' c/oss0.toml > c/bad.toml; sheen serve c/bad.toml"), cause);
    }
    lab.refuses("sed s/mgs/mds/ c/client.toml > c/bad.toml; sheen status c/bad.toml", "unknown field `mds`");
    lab.run(r"sed -i 's/96M/96 MiB/' c/oss0.toml; sed -i 's/96M/96m/' c/oss1.toml; sed -i -e '1s/^/\xef\xbb\xbf/' -e 's/$/\r/' c/*.toml c/*.key");
    let _up = lab.up("--no-mount");
    lab.run("sheen status c/client.toml");
}

#[test]
fn a_wrong_key_and_garbage_on_a_port_are_named() {
    let lab = formatted();
    let up = lab.up("--no-mount");
    lab.run("mkdir other; cp c/client.toml other; sheen key server new other/client.key");
    lab.refuses("sheen status other/client.toml", "wrong key");

    let address = lab.run(r"grep -o '127[0-9.:]*' c/client.toml");
    let babble = |seed: u64| {
        let mut socket = TcpStream::connect(address.trim()).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(&[&[u8::try_from(seed % 6).unwrap()][..], &noise(seed, 500)].concat()).unwrap();
        let hung_up = socket.read_to_end(&mut Vec::new());
        assert!(hung_up.err().is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset));
    };
    (0..20).for_each(babble);
    // A server leaves out a complaint that comes right after another.
    wait_until("the server logs it", || {
        babble(0);
        up.log().contains("does not speak Sheen's protocol")
    });
    lab.run("sheen status c/client.toml");

    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    lab.run(&format!("sed -i 's/127[0-9.:]*/{}/' other/client.toml", stranger.local_addr().unwrap()));
    let talker = std::thread::spawn(move || {
        stranger.accept().and_then(|(mut socket, _)| socket.write_all(b"SSH-2.0-other\r\n").map(|()| socket))
    });
    lab.refuses("sheen status other/client.toml", "does not speak Sheen's protocol");
    drop(talker.join().unwrap());
    lab.refuses("sheen status other/client.toml", "Connection refused");
}

#[test]
fn a_stale_mount_is_cleared_and_a_live_one_is_not() {
    if !can_mount() {
        return;
    }
    let lab = formatted();
    let _up = lab.up("--no-mount");
    let mut first = lab.mount();
    lab.run("echo kept > m/f");
    lab.refuses("sheen mount c/client.toml m", "already mounted");
    lab.refuses("sheen mount c/client.toml nowhere", "cannot mount on nowhere");
    first.signal(Signal::KILL);
    lab.refuses("cat m/f", "not connected");
    let second = lab.start("sheen mount c/client.toml m/", "is mounted at");
    assert_eq!(lab.run("cat m/f"), "kept\n");
    second.stop();
    assert!(lab.mounts().is_empty());
}
