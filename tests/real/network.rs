//! The network commands, and TCP rails, on a host without RDMA.

use super::{Lab, SMALL, available, is_root};

#[test]
fn selftest_and_ping_reach_a_bare_listener_and_a_cluster() {
    let lab = Lab::new();
    let listener = lab.start("sheen net selftest --listen 127.0.0.1:0@tcp,127.0.0.2:0@tcp1", "Listening");
    let nids = listener.log().trim().rsplit(' ').next().unwrap().to_owned();
    let report = lab.json(&format!("sheen net selftest {nids} --seconds 1 --block-size 47008 --json"));
    for (test, op) in report[0]["tests"].as_array().unwrap().iter().zip(["read", "write", "ping"]) {
        let [p50, p99] = ["p50", "p99"].map(|name| test["latency_us"][name].as_f64().unwrap());
        assert!(
            test["op"] == op && 0.0 < p50 && p50 <= p99 && test["paths"].as_array().unwrap().len() == 2,
            "{test}"
        );
    }
    let first = nids.split(',').next().unwrap();
    assert_eq!(lab.run(&format!("sheen net ping {first}")).matches("up ").count(), 2);
    lab.refuses(&format!("sheen net selftest {nids} --rdma-only"), "TCP is forbidden");
    listener.stop();
    lab.refuses(&format!("sheen net ping {first}"), "Connection refused");

    let up = lab.up(&format!("{SMALL} --no-mount"));
    assert!(lab.json("sheen net ping c/client.toml --json").as_array().unwrap().len() >= 3);
    let mgs = r#""$(grep -o '127[^"]*' c/client.toml)""#;
    lab.refuses(&format!("sheen net ping {mgs}"), "--key-file");
    lab.run(&format!("sheen net selftest {mgs} --key-file c/client.key --op write --seconds 1"));
    lab.refuses("mkdir m; sheen mount --rdma-only c/client.toml m", "TCP is forbidden");
    for (nid, cause) in [
        ("10.0.0.1", "it has no @"),
        ("node1@o2ib", "numeric address"),
        ("10.0.0.1@ib0", "o2ib for InfiniBand"),
    ] {
        lab.refuses(&format!("sheen net ping {nid}"), cause);
    }
    up.stop();
}

#[test]
fn a_host_without_the_rdma_library_or_a_device_is_told_so_and_runs_on_tcp() {
    let lab = Lab::new();
    if !is_root() {
        return;
    }
    assert!(!lab.run("ldd \"$(command -v sheen)\"").contains("rdma"));
    let hide_library = "for library in $(ldconfig -p | awk '/librdmacm|libibverbs/ { print $NF }'); do mount --bind /dev/null $library; done";
    let hide_devices = "[ ! -d /sys/class/infiniband ] || mount -t tmpfs none /sys/class/infiniband";
    let without = |name: &str, hide: &str| {
        std::fs::write(lab.path(name), format!("{hide}\nexec sheen \"$@\"")).unwrap();
        format!("unshare --mount bash {name}")
    };
    let no_library = without("no-library", hide_library);
    let no_device = without("no-device", hide_devices);
    lab.refuses(&format!("{no_library} up c --net o2ib"), "install librdmacm1");
    lab.refuses(&format!("{no_library} net ping 127.0.0.1@o2ib"), "install librdmacm1");
    if available("librdmacm", sheen_hw::rdma::check_library().is_ok()) {
        lab.refuses(&format!("{no_device} up c --net o2ib"), "has no RDMA device");
    }
    assert!(!lab.path("c").exists());

    let up = lab.start(&format!("{no_library} up c {SMALL} --no-mount"), "Ctrl-C stops it");
    lab.run("sed -i 's/^mgs = ../&127.0.0.1@o2ib,/' c/client.toml");
    let (_, shown, log) = lab.attempt(&format!("{no_library} status c/client.toml"));
    assert!(shown.contains("fallback to TCP") && log.contains("install librdmacm1"), "{shown}{log}");
    lab.run(&format!("{no_library} bench io c/client.toml --size 4M"));
    let checks = lab.run(&format!("{no_library} doctor"));
    assert!(checks.contains("warning  RDMA") && checks.contains("ok       O_DIRECT"), "{checks}");
    lab.refuses("sheen doctor /proc", "this host has a problem");
    up.stop();
}

#[test]
fn a_tcp_rail_that_goes_silent_is_left_and_taken_up_again() {
    let lab = Lab::new();
    if !is_root() {
        return;
    }
    lab.up(&format!("{SMALL} --no-mount")).stop();
    lab.run(r#"sed -i -E '/^listen/ s/"127.0.0.1(:[0-9]+)@tcp"/&, "127.0.0.2\1@tcp1"/' c/*s?.toml; head -c 24M /dev/urandom > source"#);
    let up = lab.start("unshare --net sh -c 'ip link set lo up; exec sheen up c'", "Ctrl-C stops it");
    let ip = |command: &str| lab.run(&format!("nsenter -t {} -n ip {command}", up.child.id()));
    let copy = || {
        let before = lab.rail_bytes::<2>("c/mnt");
        lab.run("cp source c/mnt/f; cmp source c/mnt/f");
        let after = lab.rail_bytes::<2>("c/mnt");
        [0, 1].map(|rail| after[rail] - before[rail] > 8 << 20)
    };
    assert_eq!(copy(), [true, true]);
    // The rule for local addresses has to come after the black hole.
    for rule in ["add pref 9 lookup local", "del pref 0", "add pref 1 to 127.0.0.2 blackhole"] {
        ip(&format!("rule {rule}"));
    }
    assert_eq!(copy(), [true, false]);
    assert!(up.log().contains("@tcp1 is down"));
    ip("rule del pref 1");
    super::wait_until("both rails carry data", || copy() == [true, true]);
    up.stop();
}
