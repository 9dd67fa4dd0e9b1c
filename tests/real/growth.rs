//! The commands that grow a cluster, under a load on two mounts that checks every result.

use serde_json::json;

use super::failover::Load;
use super::{Lab, SMALL, can_mount, wait_until};

#[test]
fn every_kind_of_target_moves_to_a_new_server_by_command_and_no_call_fails() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let up = lab.up(&format!("{SMALL} --osts 2 --processes"));
    let _second = lab.mount();
    let mut load = Load::start(&lab);
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    for (name, port, entry) in [
        ("a", port, "mgt = { replica = 1, joins = true, path = 'a.img', size = '32M' }"),
        (
            "b",
            0,
            "mdt = [{ replica = 2, joins = true, path = 'b.img', size = '64M' }]\nost = [{ index = 1, replica = 3, joins = true, path = 'c.img', size = '96M' }]",
        ),
    ] {
        let head = lab.run("sed '/^..ost/,$d; /^pid_file/d; /^listen/d' c/oss0.toml");
        std::fs::write(
            lab.path(&format!("c/{name}.toml")),
            format!("{head}listen = '127.0.0.1:{port}@tcp'\n{entry}\n"),
        )
        .unwrap();
    }
    assert!(lab.run("sheen format c/b.toml; test ! -e c/b.img").contains("is left for `sheen replica add`"));
    for (command, cause) in [
        ("replica add c/oss0.toml", "no entry of c/oss0.toml has `joins = true`"),
        ("replica move c/b.toml OST0000", "has no entry for OST0000"),
        ("replica move c/b.toml OST0001.2", "there is no OST0001.2"),
        ("replica move c/b.toml OST0001.3", "needs a new number"),
        ("replica move c/b.toml disk", "write a name such as"),
        ("replica remove c/mnt OST0001.0", "is the only complete copy"),
        ("replica remove c/mnt MDT0000", "name a replica of MDT0000"),
        ("ost close c/mnt 7", "there is no OST0007"),
    ] {
        lab.refuses(&format!("sheen {command}"), cause);
    }

    lab.run("truncate -s 32M c/a.img; echo kept | dd of=c/a.img bs=1M seek=16 conv=notrunc");
    lab.refuses("sheen replica add c/a.toml", "the file holds data");
    lab.run("grep -q kept c/a.img; sheen format --force c/a.toml");

    let shift = "sheen replica move c/b.toml MDT0000 sheen-OST0001";
    let add = "sheen replica add c/a.toml";
    let begun = lab.run(&format!("{shift} & {add}; wait $!"));
    assert_eq!(
        (begun.matches("formatted").count(), begun.matches("no server has taken it up").count()),
        (3, 3)
    );
    lab.refuses("sheen status c/mnt --wait=1s", "3 of 7 replicas are down");
    let _a = lab.start("sheen serve c/a.toml", "serving");
    let b = lab.start("sheen serve c/b.toml", "serving");
    let again = lab.run(&format!("{shift}; {add}; sheen status c/mnt --wait=1m"));
    assert_eq!((again.matches("formatted").count(), again.matches(": in sync").count()), (0, 3));
    assert_eq!(lab.run("sheen replica remove c/client.toml MGT.0"), "MGT.0: removed\n");
    load.advance("after the moves");
    for name in ["MGT", "MDT0000", "OST0001"] {
        wait_until("the old server says so", || {
            up.log().contains(&format!("{name} has been moved or removed"))
        });
    }

    b.stop();
    let _b = lab.start("sheen serve c/b.toml", "serving");
    // Its `mgs` still names only the old server.
    lab.run("sheen status c/client.toml --wait=1m");
    let names = ["mgt", "mdt", "ost"].map(|kind| lab.status(kind, "/name")).concat();
    assert_eq!(names, ["sheen-MGT.1", "sheen-MDT0000.2", "sheen-OST0000", "sheen-OST0001.3"]);
    load.finish();

    lab.run("sheen ost close c/mnt 0");
    assert_eq!(lab.status("ost", "/closed"), [json!(true), json!(false)]);
    assert_eq!(
        lab.run(
            "(sheen status c/mnt; sheen osts c/mnt; sheen df c/mnt) | grep -cE 'OST0000.*(closed to new| N$)'"
        ),
        "3\n"
    );
    let stripes =
        |name| lab.run(&format!("sheen setstripe -c -1 c/mnt/{name}; sheen getstripe -c c/mnt/{name}"));
    assert_eq!(stripes("closed"), "1\n");
    lab.run("sheen ost open c/client.toml OST0000; sheen status c/mnt --wait");
    assert_eq!(stripes("open"), "2\n");
}
