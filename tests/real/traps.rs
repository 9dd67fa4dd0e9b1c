//! Commands that once destroyed data unasked, and reports that misled. `operations.rs` has the documented procedures.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Lab, Running, SMALL, available, can_mount, is_root, wait_until};

const MIB: u64 = 1 << 20;

impl Lab {
    /// Copies a small tree into `mount`, for [`Lab::check_sample`].
    pub(super) fn put_sample(&self, mount: &str) {
        self.run(&format!(
            "mkdir -p sample/sub; head -c 5000001 /dev/urandom > sample/large; echo small > sample/sub/small
             cp -r sample {mount}/; sync -f {mount}; diff -r sample {mount}/sample"
        ));
    }

    /// That tree is intact, `lfsck` is clean, and a scrub has nothing to repair.
    #[track_caller]
    pub(super) fn check_sample(&self, mount: &str, admin: &str) {
        self.run(&format!("diff -r sample {mount}/sample; sheen lfsck {admin}"));
        assert_eq!(self.json(&format!("sheen scrub --json {admin}"))["repaired_bytes"], 0);
    }

    /// Writes `cluster.toml`, with servers `s1`, `s2` and so on at loopback addresses. `@` stands for this folder.
    pub(super) fn describe_servers(&self, head: &str, servers: &[&str]) {
        // The same each time in one lab, and another in any other.
        let [high, low, ..] =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(self.path("")).to_le_bytes();
        let network = format!("127.{}.{low}", high.max(1));
        let mut text = format!("name = 'scratch'\n{head}\n");
        for (number, devices) in (1..).zip(servers) {
            let devices = devices.replace('@', self.path("").to_str().unwrap());
            text += &format!("[[server]]\nhost = 's{number}'\nnids = '{network}.{number}@tcp'\n{devices}\n");
        }
        std::fs::write(self.path("cluster.toml"), text).unwrap();
    }

    /// Serves a host of the folder `out`, after formatting what it lacks.
    pub(super) fn serve_host(&self, host: &str) -> Running {
        self.run(&format!("sheen format out/hosts/{host}/node.toml"));
        self.start(&format!("sheen serve out/hosts/{host}/node.toml"), "serving")
    }

    /// Mounts the file system of `out` at `m`, once all its targets are up.
    pub(super) fn mount_hosts(&self) -> Running {
        self.run("mkdir -p m; sheen status out/admin.toml --wait=1m");
        self.start("sheen mount out/admin.toml m", "is mounted at")
    }
}

pub(super) const METADATA: &str =
    "mgt = { path = '@mgt.img', size = '32M' }\nmdts = [{ path = '@mdt.img', size = '64M' }]";

#[test]
fn a_purge_by_an_ambiguous_age_finds_nothing_and_a_drives_label_is_decimal() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up("--ost-size 0.1GB --mdt-size 64MiB --osts 2");
    assert_eq!(lab.run("stat -c %s c/ost0.img c/mdt0.img"), "100000000\n67108864\n");
    lab.put_sample("c/mnt");
    lab.run(
        "cd c/mnt; touch -d '10 minutes ago' sample/large; touch -d '70 minutes ago' hour
         touch -d '2 hours ago' hours; touch -d '70 days ago' months",
    );
    for command in [
        "find c/mnt -type f -mtime +1M -print0 | xargs -0r rm",
        "scrub c/mnt --every 1M",
        "snapshot schedule c/mnt --every 1M --last 1",
        "status c/mnt --wait=1M",
        "top c/mnt --interval 1M",
    ] {
        lab.refuses(&format!("sheen {command}"), "M could be minutes or months");
    }
    let older = |age: &str| lab.run(&format!("cd c/mnt; sheen find . -type f -mtime +{age} | sort | xargs"));
    assert_eq!([older("1h30m"), older("1month")], ["./hours ./months\n", "./months\n"]);
    lab.run("sheen scrub c/mnt --every 1h30m");
    assert_eq!(lab.json("sheen scrub c/mnt --schedule --json")["every_seconds"], 5400);
    lab.check_sample("c/mnt", "c/mnt");
}

#[test]
fn a_schedule_keeps_the_counts_that_are_not_named_and_deletes_only_by_force() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 2"));
    lab.put_sample("c/mnt");
    let names = || lab.run("ls c/mnt/.snapshots").lines().map(String::from).collect::<Vec<_>>();
    let counts = || {
        let shown = lab.json("sheen snapshot schedule --json c/mnt");
        json!(["every_seconds", "last", "hourly", "daily"].map(|key| &shown[key]))
    };
    lab.run("sheen snapshot schedule c/mnt --every 1s --last 200 --daily 1");
    wait_until("there are six snapshots", || names().len() >= 6);
    let before = names();
    lab.run("sheen snapshot schedule c/mnt --every 1h --hourly 24");
    assert_eq!(counts(), json!([3600.0, 200, 24, 1]));

    let (code, listed, errors) = lab.attempt("sheen snapshot schedule c/mnt --last 1 --hourly 0");
    assert!(code == Some(1) && errors.contains("--force deletes them"), "{errors}");
    assert!(before[..5].iter().all(|name| listed.contains(name)), "{listed}");
    assert_eq!(counts(), json!([3600.0, 200, 24, 1]));
    // Nor does ending the schedule open a way round.
    lab.run("sheen snapshot schedule c/mnt --every never");
    lab.refuses("sheen snapshot schedule c/mnt --every 1h --last 1", "--force deletes them");
    for name in &before {
        lab.run(&format!("diff -r sample 'c/mnt/.snapshots/{name}/sample'"));
    }

    lab.run("sheen snapshot schedule c/mnt --every 1h --last 1 --force");
    wait_until("one is left", || names().len() == 1);
    lab.check_sample("c/mnt", "c/mnt");
}

#[test]
fn format_after_init_in_another_folder_lists_every_device_and_wipes_only_one_that_is_named() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let osts = "osts = [{ path = '@a.img', size = '48M' }, { path = '@b.img', size = '48M' }]";
    lab.describe_servers("replicas = 1", &[&format!("{METADATA}\n{osts}")]);
    lab.run("sheen init cluster.toml out");
    let running = [lab.serve_host("s1"), lab.mount_hosts()];
    lab.put_sample("m");
    running.into_iter().rev().for_each(Running::stop);

    lab.run("cksum *.img > sums; mkdir elsewhere; cd elsewhere; sheen init ../cluster.toml out");
    let format = "sheen format elsewhere/out/hosts/s1/node.toml";
    for flags in ["", "--force", "a.img b.img mdt.img mgt.img"] {
        let (code, _, errors) = lab.attempt(&format!("{format} {flags}"));
        assert_eq!(code, Some(1), "{flags}: {errors}");
        for image in ["mgt.img", "mdt.img", "a.img", "b.img"] {
            let line = errors.lines().find(|line| line.contains(&format!("/{image} "))).expect(image);
            assert!(line.contains("folder has been lost") && line.contains("name the device"), "{line}");
        }
    }
    lab.refuses("sheen serve elsewhere/out/hosts/s1/node.toml", "folder has been lost");
    lab.run("cksum *.img | cmp - sums");
    let running = [lab.serve_host("s1"), lab.mount_hosts()];
    lab.check_sample("m", "m");
    running.into_iter().rev().for_each(Running::stop);

    lab.run(&format!("cksum *.img > sums; {format} b.img --force"));
    assert_eq!(lab.run("cksum *.img | grep -vxFf sums | cut -d' ' -f3"), "b.img\n");
}

#[test]
fn a_lost_mgt_is_not_formatted_anew_and_a_revoked_key_stays_revoked() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let up = lab.up(&format!("{SMALL} --osts 2 --replicas 2"));
    lab.run(
        "sheen key issue c/client.toml thief thief.key --admin; sed s/client.key/thief.key/ c/client.toml > thief.toml
         sheen key revoke c/client.toml thief",
    );
    lab.put_sample("c/mnt");
    lab.check_sample("c/mnt", "c/mnt");
    up.stop();

    lab.run("rm c/mgt*.img");
    for arguments in ["c/mgs0.toml", "c/mgs1.toml --force", "c/mgs2.toml c/mgt0.2.img --force"] {
        lab.refuses(&format!("sheen format {arguments}"), "`sheen recover NODE.toml MGT`");
    }
    assert_eq!(lab.run("find c -name 'mgt*'"), "");

    // Hosts that have nothing but the MGT cannot tell, so the others must.
    lab.run("mkdir apart; cp -p c/mgs?.toml c/server.key apart; for n in 0 1 2; do sheen format apart/mgs$n.toml; done");
    let servers = ["apart/mgs0", "apart/mgs1", "apart/mgs2", "c/oss0"]
        .map(|name| lab.start(&format!("sheen serve {name}.toml"), "serving"));
    wait_until("the OSS says what to do", || servers[3].log().contains("is intact, and waits"));
    assert!(!servers[3].log().contains("sheen replace"));
    wait_until("the new MGT has a leader", || {
        let (code, notes, errors) = lab.attempt("sheen status c/client.toml --wait=1s");
        assert_eq!(code, Some(1));
        errors.contains("has no MDT") && notes.contains("sheen recover")
    });
    servers.into_iter().rev().for_each(Running::stop);

    lab.run("sheen recover c/mgs0.toml MGT --force");
    let _up = lab.up("");
    lab.refuses("sheen status thief.toml", "revoked");
    lab.check_sample("c/mnt", "c/mnt");
}

/// The summary of `sheen df`, which `statfs(2)` must agree with: the bytes and the inodes that are available.
fn free(lab: &Lab) -> [u64; 2] {
    let mut figures = [0; 2];
    // Deleted files give their space back in the background.
    wait_until("`df` and `sheen df` agree", || {
        let report = &lab.json("sheen df --json c/mnt")[0];
        figures = ["bytes", "inodes"].map(|unit| report[unit]["available"].as_u64().unwrap());
        lab.run("stat -f -c '%a %d' c/mnt") == format!("{} {}\n", figures[0] / 4096, figures[1])
    });
    figures
}

#[test]
fn default_files_avoid_full_osts_and_get_what_df_shows() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    let ost = |index: usize| lab.json("sheen df --json c/mnt")[0]["targets"][1 + index].clone();
    let room = |index: usize, unit: &str| ost(index)[unit]["available"].as_u64().unwrap();
    let size = room(0, "bytes") / MIB;
    lab.put_sample("c/mnt");
    lab.run(&format!("head -c {}M /dev/urandom > source", 2 * size));
    let write = |name: &str, mib: u64| format!("dd if=source of=c/mnt/{name} bs=1M count={mib} conv=fsync");
    let fill = |index: usize| {
        let mib = room(index, "bytes") / MIB - size * 15 / 100;
        format!("sheen setstripe -o {index} c/mnt/fill{index}; {}", write(&format!("fill{index}"), mib))
    };

    // In one script, so that the MDS has just placed a file by the figures of empty OSTs.
    lab.run(&format!("{}; {}; {}", write("first", 1), fill(0), write("large", 2 * size)));
    assert_eq!(lab.run("cmp source c/mnt/large; sheen getstripe -c c/mnt/large; rm c/mnt/large"), "3\n");
    wait_until("its space is back", || (1..4).all(|index| room(index, "bytes") / MIB > size * 9 / 10));

    // Four full OSTs, and two new ones, are 57% full.
    (1..4).for_each(|index| drop(lab.run(&fill(index))));
    lab.run(
        r#"(sed '/^..ost/,$d; /^pid_file/d' c/oss0.toml
            echo "ost = [{ index = 4, path = '4.img', size = '96M' }, { index = 5, path = '5.img', size = '96M' }]") > c/more.toml
           sheen format c/more.toml"#,
    );
    let _more = lab.start("sheen serve c/more.toml", "serving");
    lab.wait_for_targets(8);

    let sum = |indexes: &[usize]| indexes.iter().map(|index| room(*index, "bytes")).sum::<u64>();
    assert_eq!(free(&lab)[0], sum(&[0, 1, 2, 3, 4, 5]));
    lab.run("sheen ost close c/mnt 4");
    assert_eq!((free(&lab)[0], &ost(4)["usable"]), (sum(&[0, 1, 2, 3, 5]), &Value::Bool(false)));
    lab.run("sheen ost open c/mnt 4; sheen pool new c/mnt new 4-5; sheen setstripe -p new -C 8 c/mnt");
    assert_eq!(free(&lab), [sum(&[4, 5]), (room(4, "inodes") + room(5, "inodes")) / 8]);
    assert!(lab.run("sheen df c/mnt").contains("leaves out what is free on 4 OSTs"));
    lab.run("sheen setstripe -d c/mnt");

    // No old OST has room for a quarter of either file. Together they leave the file system 87% full.
    let job = size * 9 / 10;
    for name in ["job1", "job2"] {
        lab.run(&format!("{}; cmp -n {job}M source c/mnt/{name}", write(name, job)));
    }
    lab.check_sample("c/mnt", "c/mnt");
}

#[test]
fn init_pairs_by_size_says_what_is_wasted_and_df_leaves_out_an_ost_with_fewer_replicas() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let describe = |replicas: u8, more: [&str; 2]| {
        let first = "{ path = '@a1', size = '144M' }, { path = '@a2', size = '48M' }";
        let second = "{ path = '@b1', size = '48M' }, { path = '@b2', size = '144M' }";
        lab.describe_servers(
            &format!("replicas = {replicas}"),
            &[&format!("{METADATA}\nosts = [{first}{}]", more[0]), &format!("osts = [{second}{}]", more[1])],
        );
        lab.json("sheen init cluster.toml out --json")["wasted_bytes"].clone()
    };
    assert_eq!(describe(2, ["", ""]), json!({}));
    let uneven = [", { path = '@a3', size = '96M' }", ", { path = '@b3', size = '32M' }"];
    assert_eq!(describe(2, uneven), json!({ "OST0002": 64 * MIB }));
    let said = lab.run("sheen init cluster.toml out");
    assert!(said.contains("The devices of OST0002 differ in size") && said.contains("64.0M is wasted"));
    describe(1, [uneven[0], &format!("{}, {{ path = '@b4', size = '48M' }}", uneven[1])]);

    let _running = [lab.serve_host("s1"), lab.serve_host("s2"), lab.mount_hosts()];
    let report = lab.json("sheen df --json m")[0].clone();
    let osts = &report["targets"].as_array().unwrap()[1..];
    let total = |row: &Value| row["bytes"]["total"].as_u64().unwrap();
    assert!(total(&osts[0]) > 96 * MIB && total(&osts[2]) < 32 * MIB, "{report}");
    assert_eq!((total(&report), osts.len()), (osts[..3].iter().map(total).sum(), 4));
    lab.put_sample("m");
    lab.check_sample("m", "m");
}

#[test]
fn a_last_copy_serves_and_says_so_unless_min_replicas_makes_writes_wait() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let describe = |head: &str| {
        let [a, b, c] = ["a", "b", "c"].map(|name| format!("osts = [{{ path = '@{name}', size = '64M' }}]"));
        lab.describe_servers(head, &[METADATA, &a, &b, &c]);
        lab.run("sheen init cluster.toml out");
    };
    let wait_for_note = |note: &str| {
        wait_until(note, || {
            let (code, report, _) = lab.attempt("sheen status --json m");
            code == Some(1)
                && serde_json::from_str::<Value>(&report).unwrap()["notes"].to_string().contains(note)
        })
    };
    describe("replicas = 3");
    let [_metadata, last, second, third] = ["s1", "s2", "s3", "s4"].map(|host| lab.serve_host(host));
    let _mount = lab.mount_hosts();
    lab.put_sample("m");
    let copy = |name: &str| format!("dd if=sample/large of=m/{name} bs=1M conv=fsync");

    drop(third);
    lab.run(&copy("two"));
    assert!(!lab.attempt("sheen status m").1.contains("no redundancy"));
    drop(second);
    lab.run(&copy("one"));
    wait_for_note("OST0000 has no redundancy: only OST0000.0 is in sync. Start");

    describe("replicas = 3\nmin_replicas = 2");
    last.stop();
    let _last = lab.serve_host("s2");
    wait_for_note("Writes to it wait, since `min_replicas` is 2");
    let mut writer = lab.start(&format!("sh -c 'echo begun; exec {}'", copy("held")), "begun");
    lab.run("cmp sample/large m/one");
    std::thread::sleep(Duration::from_secs(3));
    assert!(writer.child.try_wait().unwrap().is_none(), "the write did not wait");

    let _second = lab.serve_host("s3");
    wait_until("the write ends", || writer.child.try_wait().unwrap().is_some());
    assert!(writer.child.wait().unwrap().success());
    let _third = lab.serve_host("s4");
    lab.run("sheen status m --wait=1m; for name in two one held; do cmp sample/large m/$name; done");
    lab.check_sample("m", "m");
}

/// A file system of the test's own on the folder `c`.
struct HostDisk<'a>(&'a Lab);

impl Drop for HostDisk<'_> {
    fn drop(&mut self) {
        self.0.attempt("umount --lazy c");
    }
}

#[test]
fn up_restarts_on_a_host_disk_that_is_full() {
    let lab = Lab::new();
    if !is_root() || !available("loop devices", lab.attempt("losetup -f").0 == Some(0)) {
        return;
    }
    lab.run("mkdir c; truncate -s 192M disk; mkfs.ext4 -q -m 0 -b 4096 disk; mount -o loop disk c");
    let _disk = HostDisk(&lab);
    let first = super::monitoring::free_ports(7).start;
    let flags = format!("--processes --nfs {first} --metrics {}", first + 2);
    let up = lab.up(&format!("--ost-size 48M --mdt-size 48M --osts 1 {flags}"));
    lab.put_sample("c/mnt");
    up.stop();

    lab.refuses("cat /dev/zero > c/filler", "No space left");
    lab.refuses("sync -f c; for n in $(seq 9999); do echo > c/crumb$n; done", "No space left");
    let up = lab.up(&flags);
    assert!(up.log().contains("oss0.pid: No space left"));
    lab.run("dd if=sample/large of=c/mnt/more bs=1M conv=fsync; cmp sample/large c/mnt/more");
    lab.check_sample("c/mnt", "c/mnt");
    up.stop();
}
