//! The `sheen` binary, with real processes, devices and mounts.

mod backups;
mod bad_input;
mod deployment;
mod durability;
mod everyday;
mod failover;
mod growth;
mod guest;
mod hosts;
mod init;
mod keys;
mod manual;
mod monitoring;
mod mounts;
mod namespace;
mod network;
mod nfs;
mod operations;
mod pauses;
mod posix;
mod recovery;
mod released;
mod repair;
mod slips;
mod snapshots;
mod traps;
mod trees;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs");
const SMALL: &str = "--ost-size 96M --mdt-size 64M";
const DEADLINE: Duration = Duration::from_secs(60);
/// A process that lives longer is killed, which also frees any call that hangs in its mount.
const LIFETIME: Duration = Duration::from_secs(600);

/// Whether the facility is there. If not, the test is skipped loudly, or in CI fails.
fn available(what: &str, present: bool) -> bool {
    assert!(present || std::env::var_os("CI").is_none(), "CI needs {what}");
    if !present {
        // Straight to the descriptor, past the test harness's capture.
        let _ = writeln!(
            std::io::stderr(),
            "SKIPPED {}: it needs {what}",
            std::thread::current().name().unwrap()
        );
    }
    present
}

/// Whether this is the QEMU guest of `tests/guest`, where the host's files are read-only.
fn in_guest() -> bool {
    std::env::var_os("SHEEN_GUEST").is_some()
}

/// What deadlines are multiplied by. Emulation is slow, and more so on busy cores.
fn slowness() -> u32 {
    if in_guest() { 3 } else { 1 }
}

fn is_root() -> bool {
    available("root", rustix::process::geteuid().is_root()) && can_mount()
}

fn can_mount() -> bool {
    let host = sheen_fuse::check_host();
    available(&format!("FUSE ({host:?})"), host.is_ok())
}

fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE * slowness();
    while !done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A scratch folder in which scripts run, with `sheen` on their path.
struct Lab(tempfile::TempDir);

/// A foreground command that is running in the background.
struct Running {
    child: Child,
    log: PathBuf,
    _watchdog: mpsc::Sender<()>,
}

impl Lab {
    fn new() -> Self {
        Self(tempfile::tempdir_in(if in_guest() { "/tmp" } else { env!("CARGO_TARGET_TMPDIR") }).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let programs = Path::new(env!("CARGO_BIN_EXE_sheen")).parent().unwrap().display();
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
        command.env("LC_ALL", "C").stdin(Stdio::null());
        command
    }

    /// The script's exit code, its output and its errors.
    fn attempt(&self, script: &str) -> (Option<i32>, String, String) {
        let output = self
            .command("timeout")
            .args(["-k5", "120", "bash", "-euo", "pipefail", "-c", script])
            .output()
            .unwrap();
        (
            output.status.code(),
            String::from_utf8_lossy(&output.stdout).into(),
            String::from_utf8_lossy(&output.stderr).into(),
        )
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let (code, output, errors) =
            self.attempt(&format!(r#"trap 'echo "failed: $BASH_COMMAND" >&2' ERR; {script}"#));
        assert_eq!(code, Some(0), "{script}\n{output}{errors}");
        output
    }

    #[track_caller]
    fn refuses(&self, script: &str, cause: &str) {
        let (code, _, errors) = self.attempt(script);
        assert!(
            matches!(code, Some(1 | 2)) && errors.contains(cause),
            "{script}: exit {code:?}, and no {cause:?} in: {errors}"
        );
    }

    fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.run(script)).unwrap()
    }

    /// One field of each target of `kind`, from `sheen status`.
    fn status(&self, kind: &str, pointer: &str) -> Vec<Value> {
        let status = self.json("sheen status --json c/client.toml");
        let targets = status["targets"].as_array().unwrap().iter().filter(|target| target["kind"] == kind);
        targets.map(|target| target.pointer(pointer).unwrap().clone()).collect()
    }

    /// Starts `command`, and waits until it prints `ready`.
    fn start(&self, command: &str, ready: &str) -> Running {
        let log = self.path(&format!("{:x}.log", rand::random::<u32>()));
        let file = File::create(&log).unwrap();
        let child = self
            .command("bash")
            .args(["-c", &format!("exec {command}")])
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        let pid = Pid::from_child(&child);
        let (_watchdog, dropped) = mpsc::channel();
        std::thread::spawn(move || {
            (dropped.recv_timeout(LIFETIME * slowness()) == Err(mpsc::RecvTimeoutError::Timeout))
                .then(|| kill_process(pid, Signal::KILL))
        });
        let mut running = Running { child, log, _watchdog };
        wait_until(&format!("`{command}` is ready"), || {
            assert!(running.child.try_wait().unwrap().is_none(), "`{command}` ended");
            running.log().contains(ready)
        });
        running
    }

    /// Runs a cluster in the folder `c`.
    fn up(&self, flags: &str) -> Running {
        self.start(&format!("sheen up c {flags}"), "Ctrl-C stops it")
    }

    /// Mounts that cluster a second time, at `m`.
    fn mount(&self) -> Running {
        let _ = std::fs::create_dir(self.path("m"));
        self.start("sheen mount c/client.toml m", "is mounted at")
    }

    fn wait_until_in_sync(&self, cluster: &str) {
        wait_until("all replicas are in sync", || {
            self.attempt(&format!("sheen status {cluster}")).0 == Some(0)
        });
    }

    fn wait_for_targets(&self, count: usize) {
        wait_until("every target is up", || {
            self.attempt("sheen status c/client.toml").1.matches(" up ").count() == count
        });
    }

    /// The bulk bytes that the mount at `path` has moved over each rail, in the order of the servers' NIDs.
    fn rail_bytes<const RAILS: usize>(&self, path: &str) -> [u64; RAILS] {
        let shown = self.json(&format!("sheen net show --json {path}"));
        let servers = shown["servers"].as_array().unwrap();
        std::array::from_fn(|rail| {
            servers.iter().map(|server| server["paths"][rail]["bulk_bytes"].as_u64().unwrap()).sum()
        })
    }

    fn mounts(&self) -> Vec<PathBuf> {
        sheen_fuse::mount_points()
            .unwrap()
            .into_iter()
            .filter(|mount| mount.starts_with(self.0.path().canonicalize().unwrap()))
            .collect()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.mounts()
            .iter()
            .for_each(|mount| drop(self.command("fusermount3").arg("-uz").arg(mount).status()));
        if in_guest() {
            self.attempt("umount -l c");
        }
    }
}

impl Running {
    fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into()
    }

    fn signal(&mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        wait_until("the process ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    fn stop(mut self) {
        assert!(self.signal(Signal::INT).success());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("the log of process {}:\n{}", self.child.id(), self.log());
        }
    }
}
