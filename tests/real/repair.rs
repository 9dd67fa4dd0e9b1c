//! Scrubbing, replacing devices, and pools, through the commands.

use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::json;

use super::{Lab, SMALL, can_mount, wait_until};
use crate::noise;

/// Overwrites 300,000 bytes of `image`, from where it has the start of `data`.
fn scribble(lab: &Lab, image: &str, data: &[u8]) {
    let at =
        fs::read(lab.path(image)).unwrap().chunks(4096).position(|block| *block == data[..4096]).unwrap()
            * 4096;
    let file = fs::OpenOptions::new().write(true).open(lab.path(image)).unwrap();
    file.write_all_at(&noise(9, 300_000), at as u64 + 100).and_then(|()| file.sync_all()).unwrap();
}

#[test]
fn noise_on_one_replica_is_read_around_and_scrubbed_away() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let data = noise(1, 6 << 20);
    let _up = lab.up(&format!("{SMALL} --osts 1 --replicas 2 --processes"));
    fs::write(lab.path("c/mnt/f"), &data).unwrap();
    for mib in [0, 1] {
        scribble(&lab, "c/ost0.1.img", &data[mib << 20..]);
    }
    assert!(fs::read(lab.path("c/mnt/f")).unwrap() == data);
    let report = lab.json("sheen scrub --json c/mnt");
    assert_eq!(
        report,
        json!({ "checked_bytes": 12 << 20, "repaired_bytes": 2 * 74 * 4096, "lost": [], "faults": [] })
    );
    assert_eq!(lab.run("sheen scrub c/client.toml"), "Checked 12.0M, and repaired 0.0B.\n");
    lab.run("kill -9 $(cat c/oss0.pid)");
    assert!(fs::read(lab.path("c/mnt/f")).unwrap() == data);
    lab.refuses("sheen scrub c/mnt", "not every replica could be verified");
}

#[test]
fn noise_on_an_only_copy_is_an_error_and_scrub_names_the_file() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let data = noise(1, 2 << 20);
    let _up = lab.up(&format!("{SMALL} --osts 1"));
    lab.run("mkdir c/mnt/d; echo fine > c/mnt/fine");
    fs::write(lab.path("c/mnt/d/bad\n"), &data).unwrap();
    lab.run("ln c/mnt/d/bad* c/mnt/link");
    scribble(&lab, "c/ost0.img", &data);
    lab.refuses("cat c/mnt/link > /dev/null", "Input/output error");
    let (code, report, _) = lab.attempt("sheen scrub c/client.toml");
    assert!(
        code == Some(1) && report.ends_with("\nCannot repair /link\nCannot repair /d/bad\\x0a\n"),
        "{report}"
    );

    assert_eq!(lab.run("sheen scrub --schedule c/mnt"), "The MGS scrubs every 14days.\n");
    lab.refuses("sheen scrub c/mnt --every 0s", "from a second to ten years");
    lab.run("sheen scrub c/mnt --every 1s");
    wait_until("the MGS has scrubbed", || {
        lab.attempt("sheen scrub --schedule c/mnt").1.contains("/c/mnt/link")
    });
    lab.run("sheen scrub c/mnt --every never; rm c/mnt/link c/mnt/d/*");
    wait_until("nothing is damaged", || lab.attempt("sheen scrub c/mnt").0 == Some(0));
    lab.refuses("rm c/ost0.img; sheen replace c/oss0.toml", "it is the only copy");
    lab.refuses("sheen replace c/oss0.toml OST0000 --lose-data", "it is still being served");
}

#[test]
fn an_only_copy_is_replaced_on_request_and_its_files_never_read_as_holes() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 2 --processes"));
    lab.run("cd c/mnt; sheen setstripe -c 1 -i 0 kept; sheen setstripe -c 1 -i 1 lost also; echo kept > kept; echo lost | tee lost also");
    lab.run("kill -9 $(cat c/oss1.pid); rm c/ost1.img; sheen replace c/oss1.toml OST0001 --lose-data");
    let _returned = lab.start("sheen serve c/oss1.toml", "serving");
    lab.wait_until_in_sync("c/mnt");
    let refused = |name: &str| {
        lab.refuses(&format!("cat c/mnt/{name}"), "Input/output error");
        lab.refuses(&format!("echo more | dd of=c/mnt/{name} conv=notrunc,fsync"), "Input/output error");
    };
    refused("lost");
    // The refusal is no fault of a device, so a chain does not drop a replica for it.
    lab.run(
        r#"(sed '/^..ost/,$d; /^pid_file/d; /^listen/d' c/oss1.toml; echo "listen = '127.0.0.1:0@tcp'"
            echo "ost = [{ index = 1, replica = 1, joins = true, path = 'more.img', size = '96M' }]") > c/more.toml
           sheen replica add c/more.toml"#,
    );
    let _more = lab.start("sheen serve c/more.toml", "serving");
    lab.wait_until_in_sync("c/mnt");
    refused("also");
    lab.run("sheen status c/mnt");
    assert_eq!(
        lab.run("cd c/mnt; rm lost also; sheen setstripe -c 1 -i 1 new; echo new > new; cat kept new"),
        "kept\nnew\n"
    );
    wait_until("the lost file is freed", || lab.status("mdt", "/inodes") == [3]);
}

#[test]
fn wiped_stale_and_foreign_devices_are_named_and_replaced_by_one_command() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    lab.up(&format!("{SMALL} --osts 2 --replicas 2")).stop();
    lab.run("cp c/ost0.img stale.img; head -c 9M /dev/urandom > source");
    let up = lab.up("");
    lab.run("cp source c/mnt/f");
    lab.refuses("sheen replace c/oss0.toml", "no device of c/oss0.toml is missing or blank");
    lab.refuses("sheen replace c/oss0.toml OST0001.0", "no such replica, only OST0000.0, OST0001.1");
    lab.refuses("sheen replace c/oss0.toml sheen-OST0000.0", "it is in use");
    up.stop();

    lab.run("cp stale.img c/ost0.img; head -c 40M /dev/urandom > c/ost1.img");
    let up = lab.up("--processes");
    for refusal in
        ["OST0000.0 is a stale copy", "ost1.img as OST0001.0: it holds data that is not a Sheen target"]
    {
        assert!(up.log().contains(refusal));
    }
    lab.refuses("cmp source c/mnt/f && sheen status c/mnt", "2 of 10 replicas are down");
    lab.refuses("sheen replace c/oss1.toml OST0001.0", "is left untouched; if nothing on it is needed");
    assert!(lab.run("sheen replace c/oss0.toml OST0000.0").ends_with("OST0000.0: in sync\n"));
    // The last two are taken from under servers that are running.
    for (image, server) in [("ost1", "oss1"), ("mdt0", "mds0"), ("mgt0.1", "mgs1")] {
        assert!(
            lab.run(&format!("rm c/{image}.img; sheen replace c/{server}.toml")).ends_with(": in sync\n")
        );
        lab.wait_until_in_sync("c/mnt");
    }
    up.stop();

    // Only what was replaced, and one more member of each group.
    lab.run("rm c/ost?.1.img c/mdt0.1.img c/mgt0.img");
    let _up = lab.up("");
    lab.run("cmp source c/mnt/f");
}

#[test]
fn mirrored_and_scratch_osts_coexist_in_pools() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 2 --replicas 2"));
    lab.run("(sed '/^..ost/,$d; /^pid_file/d' c/oss0.toml; echo \"ost = [{ index = 10, path = 'scratch.img', size = '32M' }]\") > c/scratch.toml; sheen format c/scratch.toml");
    let _scratch = lab.start("sheen serve c/scratch.toml", "serving");
    lab.wait_for_targets(11);
    lab.run("sheen pool new c/mnt scratch OST000a; sheen pool new c/client.toml safe; sheen pool add c/mnt sheen.safe 0-1");
    assert_eq!(
        lab.json("sheen pool list c/mnt --json"),
        json!([{ "name": "safe", "osts": [0, 1] }, { "name": "scratch", "osts": [10] }])
    );
    assert_eq!(lab.run("sheen pool list c/mnt scratch"), "Pool: sheen.scratch\nsheen-OST000a_UUID\n");
    let made = "cd c/mnt; mkdir d; sheen setstripe -p scratch d; echo x > d/f; head -c 1M /dev/zero > plain; sheen getstripe -i d/f; sheen getstripe -p d/f; sheen getstripe -c plain";
    assert_eq!(lab.run(made), "10\nscratch\n2\n");
    assert_eq!(lab.run("sheen df -p scratch c/mnt | grep -c OST:"), "1\n");
    for (command, cause) in [
        ("pool new c/mnt safe", "already exists"),
        ("pool new c/mnt a/b", "letters, digits"),
        ("pool add c/mnt safe 7", "there is no OST 7"),
        ("pool add c/mnt safe 1-0", "is not an OST"),
        ("pool remove c/mnt safe 10", "not in the pool safe"),
        ("pool destroy c/mnt other", "there is no pool"),
        ("setstripe -p safe -i 10 c/mnt/g", "OST 10 is not in the pool safe"),
    ] {
        lab.refuses(&format!("sheen {command}"), cause);
    }
    assert_eq!(
        lab.run("sheen pool destroy c/mnt scratch; cat c/mnt/d/f; sheen pool list c/mnt | wc -l"),
        "x\n3\n"
    );
}
