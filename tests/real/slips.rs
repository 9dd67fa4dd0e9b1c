//! The likeliest slip with each command that deletes or overwrites: the wrong folder, a repeated run, an omitted flag,
//! a swapped device. Nothing is lost unasked. `traps.rs` has more for `format` and `snapshot schedule`.

use super::traps::METADATA;
use super::{Lab, SMALL, can_mount, is_root, wait_until};

#[test]
fn init_up_and_the_server_key_leave_the_wrong_folder_as_it_is() {
    let lab = Lab::new();
    let devices = |ost: &str| format!("{METADATA}\nosts = [{ost}]");
    lab.describe_servers("replicas = 1", &[&devices("'@old'")]);
    lab.up("--ost-size 32M --mdt-size 32M --osts 1 --no-mount").stop();
    let sums = || lab.run("find c out -type f | sort | xargs cksum");
    lab.run("sheen init cluster.toml out; sheen key server add out/server.key; sheen init cluster.toml out");
    let before = sums();
    for (command, cause) in [
        ("sheen init cluster.toml c", "holds other data"),
        ("sheen init cluster.toml out/hosts/s1", "holds other data"),
        ("sheen init out/placement.toml out", "unknown field"),
        ("sheen up out --no-mount", "holds other data"),
        ("mv c/up.toml .; trap 'mv up.toml c' EXIT; sheen up c --no-mount", "holds other data"),
        ("sheen key server new out/server.key", "exists, and is left alone"),
        ("sheen key server add out/server.key", "a rotation is under way"),
        ("sheen key server drop out/server.key", "the old secret is still in use"),
        ("sheen key server add out/admin.key", "not the server key"),
    ] {
        lab.refuses(command, cause);
    }
    lab.describe_servers("replicas = 1", &[&devices("{ path = '@new', takes = 'OST0000' }")]);
    lab.refuses("sheen init cluster.toml out", "that is the only copy");
    lab.describe_servers("replicas = 1", &[&devices("'@old'")]);
    assert_eq!(sums(), before);
    lab.run("sheen man out; rm out/*.[18]");
    assert_eq!(sums(), before);

    // The host's copy follows the original to the end of its rotation, but is not lost if it was rotated instead.
    let copy = "out/hosts/s1/server.key";
    lab.run(&format!(
        "sheen key server use out/server.key; sheen key server drop out/server.key; sheen init cluster.toml out
         cmp out/server.key {copy}; sheen key server add {copy}; cp {copy} rotated"
    ));
    lab.refuses("sheen init cluster.toml out", "has a secret that out/server.key lacks");
    lab.run(&format!("cp {copy} out/server.key; sheen init cluster.toml out; cmp rotated {copy}"));
}

#[test]
fn slips_with_keys_snapshots_pools_checks_and_benchmarks_lose_nothing() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 2 --processes"));
    lab.run("sheen pool new c/mnt fast 1; sheen setstripe -p fast c/mnt");
    lab.put_sample("c/mnt");
    lab.describe_servers("replicas = 1", &[&format!("{METADATA}\nosts = ['@ost']")]);
    lab.run(
        "sheen init cluster.toml out; sheen snapshot create c/mnt monday; sheen snapshot create c/mnt mon
         sheen snapshot delete c/mnt mon; echo mine > notes.json; cksum out/admin.key notes.json c/*.key c/*.pid > sums",
    );
    for (command, cause) in [
        ("key rotate c/client.toml admin out/admin.key", "which this file system does not use"),
        ("key rotate c/client.toml admin notes.json", "notes.json"),
        ("key revoke c/client.toml admin", "that this command runs with"),
        ("snapshot delete c/mnt mon", "no snapshot named mon"),
        ("snapshot delete c/mnt", "<NAME>"),
        ("snapshot create c/mnt monday", "already a snapshot"),
        ("pool new c/mnt fast 0", "already exists"),
        ("pool remove c/mnt fast", "name at least one OST"),
        ("setstripe -c 1 c/mnt/sample/large", "the file exists"),
        ("setstripe -d c/mnt/sample/large", "-d needs a directory"),
        ("evict c/client.toml ''", "no client has"),
        ("serve c/oss0.toml", "it is in use"),
        ("bench snapshot c/mnt --seconds 1 --size 4M --windows none --output notes", "notes.json exists"),
    ] {
        lab.refuses(&format!("sheen {command}"), cause);
    }
    lab.run("cksum out/admin.key notes.json c/*.key c/*.pid | cmp - sums");

    // Each of these is carried out, on a directory or a pool that is in use.
    for command in [
        "pool remove c/mnt fast 1",
        "pool destroy c/mnt fast",
        "ost close c/mnt 1",
        "doctor c/mnt/sample || true",
        "bench io c/mnt/sample --size 2M --jobs 1",
        "bench shared c/mnt/sample --size 1M",
        "bench meta c/mnt/sample --files 5",
        "bench snapshot c/mnt/sample --seconds 1 --size 4M --jobs 1 --workloads read --windows one",
    ] {
        lab.run(&format!("sheen {command}; diff -r sample c/mnt/sample"));
    }
    // A file that is open and has no name, and one that only a snapshot has, pass for orphans.
    lab.run(
        "cp sample/large c/mnt/open; exec 3< c/mnt/open; rm c/mnt/open c/mnt/sample/large
         for run in 1 2; do sheen lfsck c/mnt --repair | grep ' 0 repairs'; done
         cmp sample/large - <&3; cp c/mnt/.snapshots/monday/sample/large c/mnt/sample/",
    );
    assert_eq!(lab.run("ls c/mnt/.snapshots"), "monday\n");

    // So do the files of an OST that is only stopped.
    lab.run("kill $(cat c/oss1.pid)");
    wait_until("the OSS has ended", || lab.attempt("flock -n c/ost1.img true").0 == Some(0));
    lab.refuses("sheen lfsck c/mnt --repair", "OST0001 must be up");
    lab.refuses("sheen replace c/oss1.toml OST0001", "add --lose-data");
    lab.refuses("sheen replace c/oss1.toml --lose-data", "<REPLICA>");
    lab.refuses("sheen replace c/oss1.toml OST0001 --lose-data", "that device still holds it");
    let _returned = lab.start("sheen serve c/oss1.toml", "serving");
    lab.wait_until_in_sync("c/mnt");
    lab.check_sample("c/mnt", "c/mnt");
}

#[test]
fn the_nfs_benchmark_leaves_a_file_system_as_it_is_when_repeated_or_cut_short() {
    if !can_mount() || !is_root() {
        return;
    }
    let lab = Lab::new();
    let net = lab.start("unshare --net sh -c 'ip link set lo up; echo made; exec sleep infinity'", "made");
    let inside = format!("nsenter -t {} -n sheen", net.child.id());
    let _up = lab.start(&format!("{inside} up c {SMALL} --nfs 2049"), "Ctrl-C");
    lab.put_sample("c/mnt");
    let names = lab.run("ls -A c/mnt");
    let bench = format!("{inside} bench nfs 127.0.0.1:2049");
    lab.run(&format!("{bench} --size 2M; {bench} --size 2M"));
    // The unit is a slip, so that the OSTs fill.
    lab.refuses(&format!("{bench} --size 2G"), "a data server failed");
    lab.refuses(&format!("{inside} bench nfs c/mnt/sample"), "invalid socket address");
    assert_eq!(lab.run("diff -r sample c/mnt/sample; ls -A c/mnt"), names);
}

#[test]
fn no_slip_with_replicas_or_swapped_disks_takes_the_last_good_copy() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 2 --replicas 2 --processes"));
    let kill = |name: &str, image: &str| {
        lab.run(&format!("kill -9 $(cat c/{name}.pid); flock c/{image} true"));
    };
    // From here on, only the replicas of `oss0` have the data.
    kill("oss1", "ost1.img");
    lab.put_sample("c/mnt");
    lab.refuses("sheen replica remove c/mnt OST0000.0", "cannot remove OST0000.0");
    kill("oss0", "ost0.img");
    let before = lab.run("cksum c/ost*.img");
    for arguments in ["OST0000.0", "OST0000.0 --lose-data"] {
        lab.refuses(&format!("sheen replace c/oss0.toml {arguments}"), "cannot replace OST0000.0");
    }
    lab.refuses("sheen replace c/oss0.toml", "no device of c/oss0.toml is missing or blank");

    let swap = "mv c/ost0.img c/other; mv c/ost1.1.img c/ost0.img; mv c/other c/ost1.1.img";
    lab.run(swap);
    for command in [
        "replace c/oss0.toml",
        "replace c/oss0.toml OST0000.0",
        "format c/oss0.toml --force",
        "serve c/oss0.toml",
    ] {
        lab.refuses(&format!("sheen {command}"), "it holds OST0001.1");
    }
    lab.run(swap);
    lab.run(
        r#"(sed '/^..ost/,$d; /^pid_file/d' c/oss0.toml
            echo "ost = [{ index = 0, replica = 2, joins = true, path = 'ost1.1.img' }]") > c/new.toml"#,
    );
    for command in
        ["replica move c/new.toml OST0000.1", "replica add c/new.toml", "format c/new.toml --force"]
    {
        lab.refuses(&format!("sheen {command}"), "it holds OST0001.1");
    }
    assert_eq!(lab.run("cksum c/ost*.img"), before);

    let _returned = ["oss0", "oss1"].map(|name| lab.start(&format!("sheen serve c/{name}.toml"), "serving"));
    lab.run("sheen status c/mnt --wait=1m");
    lab.refuses("sheen replica remove c/mnt OST0000.0 OST0000.1", "is the only complete copy");
    lab.refuses("sheen replica remove c/mnt OST0000.0", "there is no OST0000.0");
    lab.run("sheen status c/mnt --wait=1m | grep OST0000.1");
    lab.check_sample("c/mnt", "c/mnt");
}
