//! Other people's test suites and programs, and ordinary system calls, on two mounts.

use super::{Lab, PROGRAMS, Running, SMALL, available, can_mount, is_root};

/// A cluster that is mounted at `c/mnt` and `m`, if it can be and the host has `tools`.
pub(super) fn two_mounts(tools: &[&str]) -> Option<(Running, Running, Lab)> {
    two_mounts_of(1, tools)
}

/// With several MDTs, every directory but the root is striped over them all.
fn two_mounts_of(mdts: u16, tools: &[&str]) -> Option<(Running, Running, Lab)> {
    let lab = Lab::new();
    let has = |tool: &&str| {
        available(&format!("{tool}; use tests/run"), lab.attempt(&format!("command -v {tool}")).0 == Some(0))
    };
    (can_mount() && tools.iter().all(has)).then(|| {
        let up = lab.up(&format!("{SMALL} --mdts {mdts}"));
        lab.run("sheen mkdir -D -c -1 c/mnt");
        (lab.mount(), up, lab)
    })
}

#[test]
fn faults_reported_against_other_file_systems_are_absent() {
    for mdts in [1, 4] {
        let Some((_second, _up, lab)) = &two_mounts_of(mdts, &["/usr/bin/python3"]) else { return };
        assert_eq!(
            lab.run(&format!("/usr/bin/python3 -B {PROGRAMS}/two_mounts.py c/mnt m")),
            "12 passed, 0 failed\n"
        );
        lab.run("XDG_STATE_HOME=. sheen lfsck m");
    }
}

#[test]
fn system_calls_behave_as_on_a_local_file_system() {
    for mdts in [1, 4] {
        let Some((_second, _up, lab)) =
            &two_mounts_of(mdts, &["/usr/bin/python3", "setfacl"]).filter(|_| is_root())
        else {
            return;
        };
        let report =
            lab.run(&format!("umask 022; /usr/bin/python3 -B {PROGRAMS}/system_calls.py $PWD/c/mnt $PWD/m"));
        assert_eq!(report, "19 passed, 0 failed\n");
        lab.run("XDG_STATE_HOME=. sheen lfsck m");
    }
}

/// Runs the cases of a program in `tests/programs`, on one MDT and on four. `SHEEN_ROUNDS` repeats that.
fn passes_as_root(program: &str, cases: usize) {
    let rounds: usize = std::env::var("SHEEN_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for mdts in [1, 4].repeat(rounds) {
        let Some((_second, _up, lab)) = &two_mounts_of(mdts, &["/usr/bin/python3"]).filter(|_| is_root())
        else {
            return;
        };
        let list = format!("import {program}; print(*(case.__name__ for case in {program}.CASES))");
        let names = lab.run(&format!("cd {PROGRAMS}; /usr/bin/python3 -B -c '{list}'"));
        assert_eq!(names.split_whitespace().count(), cases);
        for name in names.split_whitespace() {
            lab.run(&format!(
                "umask 022; /usr/bin/python3 -B {PROGRAMS}/{program}.py $PWD/c/mnt $PWD/m {name}"
            ));
        }
        lab.run("XDG_STATE_HOME=. sheen lfsck m");
    }
}

#[test]
fn ordinary_programs_get_no_wrong_answer() {
    passes_as_root("wrong_answers", 17);
}

#[test]
fn sizes_appends_mappings_and_removed_inodes_are_coherent() {
    passes_as_root("coherence", 19);
}

#[test]
fn what_one_kernel_has_cached_follows_each_change_on_another_mount() {
    passes_as_root("cached", 11);
}

#[test]
fn sqlite_lmdb_and_numpy_lose_nothing() {
    passes_as_root("databases", 6);
}

#[test]
fn pjdfstest_passes() {
    pjdfstest(1);
}

#[test]
fn pjdfstest_passes_in_striped_directories() {
    pjdfstest(4);
}

fn pjdfstest(mdts: u16) {
    let Some((_second, _up, lab)) = &two_mounts_of(mdts, &["pjdfstest"]).filter(|_| is_root()) else {
        return;
    };
    // Its other users must be able to reach the mount by its whole path. It remounts, which no helper must be asked to do.
    lab.run(r#"mkdir bin; printf '#!/bin/sh\nexec /bin/mount -i "$@"' > bin/mount; chmod +x bin/mount"#);
    let skipped_in = |remount: bool, cases: &str| -> Vec<String> {
        lab.run(&format!(
            "sed 's/^allow_remount.*/allow_remount = {remount}/' {PROGRAMS}/pjdfstest.toml > pjd.toml"
        ));
        let script = format!(
            "mount --bind m /mnt; mount -t tmpfs tmpfs /media; pjdfstest -c pjd.toml -p /mnt -s /media {cases}"
        );
        let report = lab.run(&format!("PATH=$PWD/bin:$PATH NO_COLOR=1 unshare --mount sh -ec '{script}'"));
        assert!(report.contains(" 0 failed") && !report.contains(" 0 passed"), "{report}");
        report
            .lines()
            .filter_map(|line| line.strip_suffix(" skipped"))
            .map(|name| name.trim().into())
            .collect()
    };
    // Some of its cases leave a file open, after which no file system can be made read-only.
    assert_eq!(skipped_in(true, "erofs"), [""; 0]);
    let skipped: Vec<_> = skipped_in(false, "").into_iter().filter(|name| !name.contains("erofs")).collect();
    // The C library knows no limit on links for FUSE.
    assert_eq!(skipped, ["link::link_count_max"]);
}

/// `SHEEN_FSX_OPERATIONS` makes it longer, in runs of 20,000 with a seed each.
/// `fsx` never unmaps what it has read through a mapping, so one long run would slow to a crawl.
#[test]
fn fsx_passes_on_four_layouts() {
    let operations: u32 = std::env::var("SHEEN_FSX_OPERATIONS").map_or(5000, |count| count.parse().unwrap());
    for run in 0..operations.div_ceil(20_000) {
        let Some((_second, _up, lab)) = &two_mounts(&["fsx"]) else { return };
        let fsx = format!("fsx -N {} -P .", operations.min(20_000));
        // With the third file open on another mount, its writer has no lease. The fourth fits in its inode.
        lab.run(&format!(
            "sheen setstripe -c 1 m/0; sheen setstripe -c 4 -S 64k m/1; sheen setstripe -c 3 -S 192k m/2; exec 3< c/mnt/2
            sed 's/^flen.*/flen = 65536/' {PROGRAMS}/fsx.toml > 3.toml; for n in 0 1 2; do cp {PROGRAMS}/fsx.toml $n.toml; done
            for n in 0 1 2 3; do {fsx} -f $n.toml -S $((4 * {run} + n)) m/$n & jobs[n]=$!; done
            for n in 0 1 2 3; do wait ${{jobs[n]}}; cmp m/$n c/mnt/$n; done"
        ));
    }
}

#[test]
fn mpi_io_and_parallel_hdf5_verify_across_two_mounts() {
    let Some((_second, _up, lab)) = &two_mounts(&["mpirun", "h5pcc"]) else { return };
    lab.run(&format!("h5pcc -shlib -o ranks {PROGRAMS}/ranks.c"));
    for (component, relaxed) in [("ompio", "off"), ("romio321", "off"), ("ompio", "on"), ("romio321", "on")] {
        let folder = format!("{component}.{relaxed}");
        let local = "--mca plm isolated --mca btl self,vader --mca pml ob1 --mca oob_tcp_if_include lo";
        let report = lab.run(&format!(
            "mkdir m/{folder}; sheen relaxed {relaxed} m/{folder}
            mpirun --allow-run-as-root --oversubscribe {local} --mca io {component} -n 4 ./ranks m/{folder} c/mnt/{folder}"
        ));
        assert_eq!(report, "verified\n".repeat(4));
    }
}

#[test]
fn cargo_builds_a_program_that_runs_from_the_other_mount() {
    let Some((_second, _up, lab)) = &two_mounts(&["cargo"]) else { return };
    let report = lab.run(
        r#"cd c/mnt; unset CARGO_TARGET_DIR; mkdir -p user/src; cd user
        printf '%s\n' '[workspace]' '[package]' 'name = "user"' 'edition = "2024"' '[dependencies]' 'libc = "0.2"' 'shlex = "1"' > Cargo.toml
        echo 'fn main() { println!("{:?} {}", shlex::split("a \"b c\"").unwrap(), libc::ENOENT) }' > src/main.rs
        cargo vendor -q --offline > vendored.toml; cargo build -q --offline --config vendored.toml
        ../../../m/user/target/debug/user"#,
    );
    assert_eq!(report, "[\"a\", \"b c\"] 2\n");
}

#[test]
fn bench_shared_verifies_and_costs_no_mds_request_per_write_and_no_read() {
    let Some((_second, _up, lab)) = &two_mounts(&[]) else { return };
    let count = |kind, counter: &str| -> u64 {
        lab.status(kind, &format!("/counters/{counter}")).iter().map(|count| count.as_u64().unwrap()).sum()
    };
    let counts =
        || [count("mdt", "requests"), count("ost", "data_read_bytes"), count("ost", "relocated_bytes")];
    assert_eq!(
        lab.run("mkdir m/r; sheen relaxed on m/r; mkdir m/r/sub; sheen relaxed show m c/mnt/r/sub"),
        "off m\non  c/mnt/r/sub\n"
    );
    for (clusters, relaxed) in [
        ("c/mnt m", false),
        ("c/mnt/r m/r", true),
        ("c/client.toml", false),
        ("c/client.toml --relaxed", true),
    ] {
        let before = counts();
        let report = lab.json(&format!("sheen bench shared {clusters} --size 64M --json"));
        assert_eq!((&report["verified"], &report["relaxed"]), (&true.into(), &relaxed.into()));
        let [requests, read, relocated] = std::array::from_fn(|at| counts()[at] - before[at]);
        // There are 1,427 records, and verifying reads each once.
        assert!(
            requests < 200 && report["bytes"] == read && relocated == 0,
            "{clusters}: {requests} {read} {relocated}"
        );
    }
    lab.refuses("sheen bench shared c/mnt m/r", "is not the same directory");
    lab.refuses("sheen bench shared m --record-size 0", "--record-size");
    lab.refuses("sheen relaxed on .", "not on a Sheen mount");
}
