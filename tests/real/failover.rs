//! Losing each server in turn, under a load on two mounts that checks every result.

use std::time::Duration;

use super::{Lab, PROGRAMS, Running, SMALL, available, can_mount, in_guest, is_root, wait_until};

/// Longer than it takes to drop a replica or to elect a leader.
const ABSENCE: Duration = Duration::from_secs(3);

/// The verified load on the mounts `c/mnt` and `m`.
pub(super) struct Load(pub(super) Running);

impl Load {
    pub(super) fn start(lab: &Lab) -> Self {
        let file_bytes = if in_guest() { 70_000 } else { 3_300_000 };
        Self(lab.start(
            &format!("/usr/bin/python3 -B {PROGRAMS}/../../benches/load.py {file_bytes} c/mnt m"),
            "round",
        ))
    }

    /// Waits until every worker has got on.
    pub(super) fn advance(&mut self, when: &str) {
        let rounds = self.0.log().lines().count();
        wait_until(&format!("the load goes on {when}"), || {
            assert!(self.0.child.try_wait().unwrap().is_none(), "the load failed {when}");
            self.0.log().lines().count() >= rounds + 2
        });
    }

    /// Has the load go on through a fault, which lasts until `heal`.
    fn inject_faults(&mut self, lab: &Lab, fault: &str, heal: impl FnOnce()) {
        lab.run(fault);
        std::thread::sleep(ABSENCE);
        self.advance(&format!("after `{fault}`"));
        heal();
        lab.wait_until_in_sync("c/mnt");
    }

    /// Kills each of `servers` in turn, and then stops each. Returns the processes that took their places.
    pub(super) fn lose_each(&mut self, lab: &Lab, servers: &[&str]) -> Vec<Running> {
        let mut returned = Vec::new();
        for name in servers {
            let serve = || {
                if !in_guest() {
                    lab.refuses("sheen status c/mnt", "replicas are down");
                }
                returned.push(lab.start(&format!("sheen serve c/{name}.toml"), "serving"));
            };
            self.inject_faults(lab, &format!("kill -9 $(cat c/{name}.pid)"), serve);
        }
        for name in servers {
            let signal = |signal| format!("kill -{signal} $(cat c/{name}.pid)");
            self.inject_faults(lab, &signal("STOP"), || drop(lab.run(&signal("CONT"))));
        }
        returned
    }

    pub(super) fn finish(mut self) {
        self.advance("at the end");
        self.0.stop();
    }
}

const SERVERS: [&str; 9] = ["mgs0", "mgs1", "mgs2", "mds0", "mds1", "mds2", "oss0", "oss1", "oss2"];

#[test]
fn no_call_fails_while_each_server_is_killed_and_stopped_in_turn() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 3 --replicas 3 --processes"));
    let _second = lab.mount();
    let mut load = Load::start(&lab);
    let _returned = load.lose_each(&lab, &SERVERS);
    load.finish();
}

#[test]
fn no_call_fails_through_partitions_and_packet_loss_between_three_machines() {
    let lab = Lab::new();
    if !is_root() || !available("nftables", lab.attempt("unshare --net nft add table ip t").0 == Some(0)) {
        return;
    }
    lab.up(&format!("{SMALL} --osts 3 --replicas 3 --no-mount")).stop();
    // Machine N is 10.0.0.N+1, and runs the servers numbered N. The clients are on the switch.
    let [switch, machines @ ..] = [(); 4].map(|()| {
        lab.start("unshare --net sh -c 'ip link set lo up; echo made; exec sleep infinity'", "made")
    });
    let inside =
        |namespace: &Running, command: &str| format!("nsenter -t {} -n {command}", namespace.child.id());
    let configure =
        |namespace: &Running, script: String| lab.run(&inside(namespace, &format!("sh -ec '{script}'")));
    configure(&switch, "ip link add switch up type bridge; ip address add 10.0.0.9/24 dev switch".into());
    for (number, machine) in machines.iter().enumerate() {
        let address = format!("10.0.0.{}", number + 1);
        let pid = machine.child.id();
        configure(
            &switch,
            format!("ip link add port{number} up master switch type veth peer wire netns {pid}"),
        );
        configure(machine, format!("ip link set wire up; ip address add {address}/24 dev wire"));
        lab.run(&format!("sed -i '/^mgs/ s/127.0.0.1/{address}/' c/*.toml; sed -i '/^listen/ s/127.0.0.1/{address}/' c/*s{number}.toml"));
    }
    let serve = |(name, machine): (&&str, _)| {
        lab.start(&inside(machine, &format!("sheen serve c/{name}.toml")), "serving")
    };
    let _servers: Vec<_> = SERVERS.iter().zip(machines.iter().cycle()).map(serve).collect();
    let _mounts = ["c/mnt", "m"].map(|path| {
        std::fs::create_dir_all(lab.path(path)).unwrap();
        lab.start(&inside(&switch, &format!("sheen mount c/client.toml {path}")), "is mounted at")
    });
    lab.wait_until_in_sync("c/mnt");

    let mut load = Load::start(&lab);
    let lose = |percent| format!("iif wire numgen random mod 100 lt {percent} drop");
    let faults = [
        (0, "iif wire drop".into(), "oif wire drop"),
        (1, "iif wire drop".into(), "oif wire drop"),
        (2, "iif wire drop".into(), "oif wire drop"),
        (0, "iif wire drop".into(), "accept"),
        (1, "accept".into(), "oif wire drop"),
        // The clients still reach it, and its peers do not.
        (2, "ip saddr { 10.0.0.1, 10.0.0.2 } drop".into(), "accept"),
        (0, "ip saddr 10.0.0.2 drop".into(), "accept"),
        (1, lose(2), "accept"),
        (2, lose(10), "accept"),
    ];
    for (number, (machine, incoming, outgoing)) in faults.into_iter().enumerate() {
        let chain =
            |hook, rule: &str| format!("chain {hook}s {{\ntype filter hook {hook} priority 0\n{rule}\n}}\n");
        std::fs::write(
            lab.path(&format!("fault{number}")),
            format!("table ip fault {{\n{}{}}}\n", chain("input", &incoming), chain("output", outgoing)),
        )
        .unwrap();
        let nft = |arguments: &str| inside(&machines[machine], &format!("nft {arguments}"));
        load.inject_faults(&lab, &nft(&format!("-f fault{number}")), || {
            drop(lab.run(&nft("delete table ip fault")))
        });
    }
    load.finish();
}

#[test]
fn a_wait_for_an_absent_ost_can_be_interrupted_and_else_resumes() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --osts 2 --processes"));
    lab.run("head -c 3M /dev/urandom > source; for n in 0 1; do sheen setstripe -c 1 -i $n c/mnt/on$n; cp source c/mnt/on$n; done");
    lab.run("kill -9 $(cat c/oss1.pid)");
    let handled = "import os, signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); os.read(os.open('c/mnt/on1', 0), 9)";
    let writer = "dd if=source of=c/mnt/on1 bs=1M conv=notrunc,fsync";
    for (command, code) in
        [("cat c/mnt/on1", 128 + 15), (writer, 128 + 15), (&format!("/usr/bin/python3 -c \"{handled}\""), 7)]
    {
        assert_eq!(lab.attempt(&format!("timeout --preserve-status 1 {command}")).0, Some(code), "{command}");
    }
    assert_eq!(
        lab.run(
            "cmp source c/mnt/on0; cp source c/mnt/new; cmp source c/mnt/new; sheen getstripe -c c/mnt/new"
        ),
        "1\n"
    );
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| lab.run("cmp source c/mnt/on1"));
        std::thread::sleep(Duration::from_secs(1));
        let _returned = lab.start("sheen serve c/oss1.toml", "serving");
        waiting.join().unwrap();
    });
}
