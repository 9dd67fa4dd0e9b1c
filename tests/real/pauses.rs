//! Mounts that are frozen, stopped or killed under a job.

use rustix::process::{Pid, Signal, kill_process};

use super::posix::two_mounts;
use super::{Lab, Running, SMALL, available, can_mount, is_root, wait_until};

/// Runs `script`, in which `$frozen` is the process of `mount`.
fn with_frozen(lab: &Lab, mount: &Running, script: &str) -> String {
    let frozen = Pid::from_child(&mount.child);
    let (code, output, errors) = lab.attempt(&format!("frozen={}\n{script}", frozen.as_raw_pid()));
    kill_process(frozen, Signal::CONT).unwrap();
    assert_eq!(code, Some(0), "{output}{errors}");
    output
}

#[test]
fn a_frozen_mount_delays_others_by_its_lease_and_then_overwrites_nothing() {
    let Some((second, _up, lab)) = &two_mounts(&["flock"]) else { return };
    // It stops the mount while a write is buffered, a lock is held and a name is known to be absent.
    let script = r#"mkfifo ready go
        (exec 3<> m/f; flock 3; test ! -e m/later; printf 'old old old' >&3; echo > ready; read -r < go; ! printf more >&3) &
        read -r < ready; kill -STOP $frozen; began=$SECONDS
        flock c/mnt/f true; printf new > c/mnt/f; touch c/mnt/later; echo $((SECONDS - began <= 12))
        kill -CONT $frozen; echo > go; wait $!; test -e m/later; cat m/f c/mnt/f"#;
    assert_eq!(with_frozen(lab, second, script), "1\nnewnew");
}

#[test]
fn a_frozen_mounts_kernel_answers_alone_but_not_once_another_has_changed_anything() {
    let Some((second, _up, lab)) = &two_mounts(&["stat"]).filter(|_| is_root()) else { return };
    // The last `stat` waits for the mount, or else it has answered with the old mode.
    let script = r#"mkdir c/mnt/d; cd m/d; sleep 0.5; stat . > /dev/null; kill -STOP $frozen; stat -c %a .
        chmod 700 "$OLDPWD/c/mnt/d"; stat -c %a . & sleep 0.5; kill -CONT $frozen; wait $!"#;
    assert_eq!(with_frozen(lab, second, &format!("umask 022; {script}")), "755\n700\n");
}

#[test]
fn a_job_on_a_frozen_mount_sees_a_pause_and_loses_only_what_another_has_changed() {
    let Some((second, _up, lab)) = &two_mounts(&["/usr/bin/python3"]) else { return };
    let job = r#"
import errno, fcntl, mmap, os, signal, subprocess, sys, time
large = os.urandom(3 << 20)
files = dict(read=large, followed=b"old", changed=b"old", locked=b"", scratch=large, out=b"", mapped=large)
for name, data in files.items():
    with open("c/mnt/" + name, "wb") as file:
        file.write(data)
read, followed = (os.open("m/" + name, os.O_RDONLY) for name in ("read", "followed"))
changed, locked, scratch, out, mapped = (os.open("m/" + name, os.O_RDWR) for name in list(files)[2:])
mapping = mmap.mmap(mapped, 0)
mapping[:6] = b"stored"
os.unlink("m/scratch")
fcntl.flock(locked, fcntl.LOCK_EX)
os.read(followed, 9), os.listdir("m"), os.write(changed, b"early"), os.write(out, large + b"buffered")
os.kill(int(sys.argv[1]), signal.SIGSTOP)
began = time.monotonic()
os.mkdir("c/mnt/unrelated")
for name in ("changed", "followed"):
    with open("c/mnt/" + name, "wb") as file:
        file.write(b"later")
time.sleep(max(0, began + 15 - time.monotonic()))
os.kill(int(sys.argv[1]), signal.SIGCONT)

os.write(out, b" and more"), os.close(out), mapping.flush()
assert os.pread(read, 4 << 20, 0) == os.pread(scratch, 4 << 20, 0) == large
assert os.pread(followed, 9, 0) == b"later"
assert open("c/mnt/out", "rb").read() == large + b"buffered and more"
assert open("c/mnt/mapped", "rb").read() == b"stored" + large[6:]
assert subprocess.run(["flock", "--nonblock", "c/mnt/locked", "true"]).returncode == 1
try:
    os.write(changed, b"too late")
except OSError as error:
    print(errno.errorcode[error.errno], open("m/changed").read())
"#;
    std::fs::write(lab.path("job.py"), job).unwrap();
    assert_eq!(with_frozen(lab, second, "/usr/bin/python3 job.py $frozen"), "EIO later\n");
}

#[test]
fn a_job_on_a_stopped_mount_never_reaches_the_directory_beneath() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    let mut mount = lab.mount();
    let save =
        "exec 3> $PWD/m/log; echo buffered >&3; echo ready; while :; do echo > $PWD/m/checkpoint; done";
    let job = lab.start(&format!("bash -c '{save}' 2> /dev/null"), "ready");
    assert!(mount.signal(Signal::TERM).success());
    assert!(mount.log().contains("stays mounted"));
    lab.refuses("echo > m/checkpoint", "not connected");
    assert_eq!(lab.run("cat c/mnt/log; rm -f c/mnt/checkpoint"), "buffered\n");

    if rustix::process::geteuid().is_root() {
        let next = lab.mount();
        wait_until("the job saves again", || lab.path("c/mnt/checkpoint").exists());
        drop(job);
        next.stop();
    } else {
        drop(job);
        lab.mount().stop();
    }
    assert_eq!((lab.mounts().len(), lab.run("ls m")), (1, String::new()));
}

#[test]
fn each_mount_option_keeps_its_promise_when_the_mount_is_killed() {
    let Some((_second, _up, lab)) = &two_mounts(&["/usr/bin/python3"]) else { return };
    let write = "file = open('f', 'w'); file.write('data'); file.close()";
    let cases = [
        ("", format!("os.mkdir('a'); {write}"), "a f data"),
        ("", "os.mkdir('a'); os.fsync(os.open('.', os.O_RDONLY))".into(), "a"),
        ("--dirsync", "os.mkdir('a')".into(), "a"),
        ("--lazy-close", format!("{write}; os.rename('f', 'g')"), "g data"),
    ];
    let mut mounts = Vec::new();
    for (number, (flag, calls, _)) in cases.iter().enumerate() {
        lab.run(&format!("mkdir m{number} c/mnt/{number}"));
        let mount = lab.start(&format!("sheen mount c/client.toml m{number} {flag}"), "is mounted at");
        let job =
            format!("import os; os.chdir('m{number}/{number}'); {calls}; os.kill({}, 9)", mount.child.id());
        mounts.push((mount, job));
    }
    for (_, job) in &mounts {
        lab.run(&format!("/usr/bin/python3 -c \"{job}\""));
    }
    for (number, (.., left)) in cases.iter().enumerate() {
        let listing = lab.run(&format!("cd c/mnt/{number}; echo * $(find . -type f -exec cat {{}} +)"));
        assert_eq!(listing.trim(), *left);
    }
}

#[test]
fn what_syncfs_has_covered_survives_the_mount() {
    let Some((second, _up, lab)) = &two_mounts(&["/usr/bin/python3"]).filter(|_| is_root()) else { return };
    let release = lab.run("printf '%s\n' 6.18 $(uname -r) | sort --version-sort | head -n 1");
    if !available("Linux 6.18 or later", release == "6.18\n") {
        return;
    }
    let job = r#"
import ctypes, os, signal, sys
for name, size in [("small", 100), ("large", 2_500_000)] * 2:
    os.write(fd := os.open("m/" + name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), b"x" * size)
assert ctypes.CDLL(None).syncfs(fd) == 0
os.kill(int(sys.argv[1]), signal.SIGKILL)
"#;
    std::fs::write(lab.path("job.py"), job).unwrap();
    let script = format!("/usr/bin/python3 job.py {}; stat -c %s c/mnt/small c/mnt/large", second.child.id());
    assert_eq!(lab.run(&script), "200\n5000000\n");
}
