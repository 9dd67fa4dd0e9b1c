//! The numbered steps of `docs/guides/deploying.md`, run as they stand there on the hosts of `tests/site`.

use rustix::process::Signal;

use super::failover::Load;
use super::{Lab, PROGRAMS, Running, available, is_root, wait_until};

const MANUAL: &str = include_str!("../../docs/guides/deploying.md");
const HOSTS: &str =
    "s1:10.0.0.1:4 s2:10.0.0.2:3 s3:10.0.0.3:4 s4:10.0.0.4:2 c1:10.0.0.11:0 c2:10.0.0.12:0 watch:10.0.0.20:0";

struct Site<'a>(&'a Lab, Running);

impl Site<'_> {
    /// On the administrator's machine.
    fn command(&self, script: &str) -> String {
        let name = format!("{:x}.sh", rand::random::<u32>());
        std::fs::write(self.0.path("home").join(&name), script).unwrap();
        format!("./enter bash -euxo pipefail {name}")
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.0.run(&self.command(script))
    }

    #[track_caller]
    fn follow(&self, step: u8) -> String {
        let section =
            MANUAL.split("\n## ").find(|section| section.starts_with(&format!("{step}. "))).unwrap();
        let blocks: String = section.split("```").filter_map(|block| block.strip_prefix("sh\n")).collect();
        assert!(!blocks.is_empty());
        self.run(&blocks)
    }

    fn prometheus(&self, path: &str) -> serde_json::Value {
        let fetch = format!(
            "import urllib.request as web; print(web.urlopen('http://watch:9090/api/v1/{path}').read().decode())"
        );
        serde_json::from_str(&self.0.attempt(&self.command(&format!("python3 -c \"{fetch}\""))).1)
            .unwrap_or_default()
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.command("for host in s1 s2 s3 s4 c1 c2; do ssh $host journalctl -n 40; done");
            eprintln!("{}", self.0.attempt(&logs).1);
        }
        self.1.signal(Signal::TERM);
    }
}

#[test]
fn bare_hosts_become_a_cluster_that_grows_and_restarts_under_load() {
    let lab = Lab::new();
    let needs = "losetup -f; findmnt -t cgroup2; test -x /lib/systemd/systemd";
    if !is_root() || !available("loop devices, cgroup2 and systemd", lab.attempt(needs).0 == Some(0)) {
        return;
    }
    lab.run(&format!("DEB_COMPRESSION=none {PROGRAMS}/../../scripts/deb home $(command -v sheen)"));
    let site = Site(&lab, lab.start(&format!("{PROGRAMS}/../site . {HOSTS}"), "the site is up"));
    (1..=6).for_each(|step| drop(site.follow(step)));

    let mount = |host: &str| format!("/proc/$(</run/site/{host}.pid)/root/mnt/scratch");
    std::fs::copy(format!("{PROGRAMS}/../../benches/load.py"), lab.path("home/load.py")).unwrap();
    // Signals do not pass through `enter`.
    let load = format!("echo $$ > load.pid; exec python3 load.py 3300000 {} {}", mount("c1"), mount("c2"));
    let mut load = Load(lab.start(&site.command(&load), "round\n"));

    let holder = |replica: &str| {
        site.run(&format!("sheen status scratch/admin.toml | grep -c scratch-{replica} || true"))
    };
    assert_eq!([holder("OST0000.1"), holder("OST0000.2")], ["1\n", "0\n"]);
    site.run(&format!("head -c 9M /dev/urandom > kept; cp kept {}/kept", mount("c1")));
    site.follow(7);
    load.advance("after the move");
    assert_eq!([holder("OST0000.1"), holder("OST0000.2")], ["0\n", "1\n"]);

    let processes =
        || site.run("for host in s1 s2 s3 s4; do ssh $host systemctl show -P MainPID sheen@scratch; done");
    let before = processes();
    assert!(site.follow(8).contains("OST0003 is being added"));
    load.advance("after the restarts");
    let after = processes();
    assert!(before.lines().zip(after.lines()).all(|(old, new)| old != new && new != "0"), "{before}{after}");
    // The restarts have started the disks that step 7 added.
    assert_eq!(holder("OST0003"), "2\n");

    site.follow(9);
    load.advance("after the swap");
    site.run("ssh s4 'head -c 8 /dev/nvme2n1 | grep -q SHEENVOL && ! ls -l /proc/$(pgrep -x sheen)/fd | grep nvme1n1'");
    site.run("sheen status scratch/admin.toml; kill -INT $(<load.pid)");
    wait_until("the load ends", || load.0.child.try_wait().unwrap().is_some());
    assert!(load.0.child.wait().unwrap().success());
    site.run(&format!(
        "cmp kept {}/kept; sheen lfsck scratch/admin.toml; sheen scrub scratch/admin.toml",
        mount("c2")
    ));

    wait_until("Prometheus has scraped every server and mount", || {
        site.prometheus("query?query=sum(up)")["data"]["result"][0]["value"][1] == "6"
    });
    assert!(site.prometheus("rules").to_string().contains("SheenReplicaDown"));
    wait_until("no alert is pending", || {
        site.prometheus("alerts")["data"]["alerts"] == serde_json::json!([])
    });

    // What else the package promises.
    lab.refuses(&site.command("ssh c1 sheen snapshot create /mnt/scratch mine"), "administrator's key");
    site.run(
        r#"ssh c1 'set -ex; ls /mnt/scratch/shared; mount -a; mount -o remount,ro /mnt/scratch; test ! -w /mnt/scratch; umount /mnt/scratch
          mount /mnt/scratch; test -w /mnt/scratch; journalctl | grep "Sheen is mounted"; umount /mnt/scratch
          systemctl start sheen-mount@scratch; mount -o remount,ro /mnt/scratch; test ! -w /mnt/scratch
          ls /mnt/scratch/shared; systemctl stop sheen-mount@scratch; test ! -e /mnt/scratch/shared'
        ssh s1 systemd-analyze verify sheen@scratch.service sheen-mount@scratch.service
        for page in sheen sheen-replica-move lfs-setstripe mount.sheen; do man $page | grep -c SYNOPSIS; done
        . /usr/share/bash-completion/completions/lfs; COMP_WORDS=(lfs gets) COMP_CWORD=1; _lfs lfs gets lfs; test $COMPREPLY = getstripe
        ssh s4 'set -ex; dpkg --purge sheen; test -z "$(pgrep -x sheen)"; test ! -e /usr/bin/lfs; test -e /etc/sheen/scratch/server.key'"#,
    );
}
