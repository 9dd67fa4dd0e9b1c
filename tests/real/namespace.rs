//! Several MDTs and small files, through mounts and the commands.

use serde_json::json;

use super::{Lab, Running, SMALL, can_mount, is_root};

fn four_mdts(flags: &str) -> Option<(Running, Lab)> {
    let lab = Lab::new();
    can_mount().then(|| (lab.up(&format!("{SMALL} --mdts 4 {flags}")), lab))
}

#[test]
fn directories_and_files_are_placed_as_lfs_asks() {
    let Some((_up, lab)) = &four_mdts("") else { return };
    let script = r#"ln -s "$(command -v sheen)" lfs; PATH=$PWD:$PATH; cd c/mnt
        mkdir t{0..3}; lfs getdirstripe -i t? | sort | xargs
        lfs mkdir -i 2 one; lfs setdirstripe -c 3 -i 3 -o 750 wide; stat -c %a wide
        lfs getdirstripe one wide | sed 's/\[0x.*/FID/'
        lfs mkdir -D -c -1 one; mkdir -p one/a/b; lfs getdirstripe -c one/a/b; lfs getdirstripe -D one
        lfs mkdir -d one; mkdir one/plain; lfs getdirstripe -c one/plain; lfs getstripe -d -m one/plain
        echo small > one/small; lfs getstripe one/small
        osts() { lfs getstripe -y "$1" | sed -n 's/.*l_ost_idx: //p; s/lmm_pattern: *//p' | xargs; }
        lfs setstripe -C 6 -i 1 over; osts over; lfs setstripe -o 3,0-1 list; osts list
        head -c 9M /dev/urandom > ../../source; cp ../../source over; cmp ../../source over
        lfs setstripe -E 4k -L mdt -E -1 -o 2,1 t0; head -c 4096 over > t0/in; head -c 4097 over > t0/out; osts t0/in; osts t0/out
        lfs setstripe -E 0 -L mdt t1; touch t1/empty; lfs getstripe -c t1/empty"#;
    let expected = [
        "0 1 2 3\n750\nlmv_stripe_count: 0 lmv_stripe_offset: 2 lmv_hash_type: none",
        "lmv_stripe_count: 3 lmv_stripe_offset: 3 lmv_hash_type: blake3\nmdtidx\t\t FID[seq:oid:ver]",
        "     3\t\t FID\n     0\t\t FID\n     1\t\t FID",
        "4\nlmv_stripe_count: -1 lmv_stripe_offset: -1 lmv_hash_type: blake3\n0\n2",
        "one/small\nlmm_stripe_count:  0\nlmm_stripe_size:   65536\nlmm_pattern:       mdt",
        "lmm_layout_gen:    0\nlmm_stripe_offset: -1\n",
        "raid0,overstriped 1 2 3 0 1 2\nraid0 3 0 1\nmdt\nraid0 2 1\n4\n",
    ];
    assert_eq!(lab.run(script), expected.join("\n"));
    for (command, cause) in [
        ("mkdir -i 4 c/mnt/x", "there is no MDT 4"),
        ("mkdir -D -i 9 c/mnt", "there is no MDT 9"),
        ("mkdir -c 257 c/mnt/x", "--mdt-count"),
        ("mkdir -H crush c/mnt/x", "-H"),
        ("mkdir c/mnt/one", "File exists"),
        ("getdirstripe c/mnt/over", "Not a directory"),
        ("up c2 --mdts 0", "--mdts"),
    ] {
        lab.refuses(&format!("sheen {command}"), cause);
    }
}

#[test]
fn find_agrees_with_gnu_find_and_fids_lead_to_every_link() {
    let Some((_up, lab)) = &four_mdts("").filter(|_| is_root()) else { return };
    lab.run(
        r#"cd c/mnt; sheen mkdir -c 4 w; mkdir -p a/b/c; (cd w; seq 5000 | xargs touch; mkdir sub; ln -s 1 symlink; mkfifo pipe)
        odd=$'w/sp ace\nline\xff'; echo odd > "$odd"; ln "$odd" a/b/link; ln "$odd" w/sub/link
        head -c 2M /dev/zero > a/big; sheen setstripe -o 3 -S 128k a/b/placed; mv a/big w/moved
        touch -d '3 days ago' w/7; chown 5:6 w/8
        exec 3> w/open; head -c 3000 /dev/zero >&3
        same() { cmp <(sheen find . "$@" -print0 | sort -z) <(find . "$@" -print0 | sort -z); }
        same; same -type d; same ! -type f; same -name '*[0-3]9'; same -name '*line*'; same -name "$(printf '*%.0s' {1..400})k"
        same -size +1M; same -size 3k; same -size -1 ! -name '*1*'; same -mtime +1; same -mtime -1 -type d; same -uid 5 -gid 6; same -uid +4
        same -maxdepth 0; same -maxdepth 2 -type d"#,
    );
    let found = |tests: &str| lab.run(&format!("cd c/mnt; sheen find . {tests} | sort | xargs"));
    assert_eq!(found("--ost 3"), "./a/b/placed ./w/moved\n");
    assert_eq!(found("--stripe-count +0 ! --stripe-size 1M"), "./a/b/placed\n");
    assert_eq!(found("--pool=absent"), "\n");
    let counts = lab.run("cd c/mnt; for n in 0 1 2 3; do sheen find w --mdt $n -name '[0-9]*' | wc -l; done");
    assert!(counts.lines().all(|count| count.parse::<u32>().unwrap().abs_diff(1250) < 120), "{counts}");
    assert_eq!(lab.json("cd c/mnt; sheen find w -name 'sp*' --json"), json!([r"w/sp ace\x0aline\xff"]));
    assert_eq!(lab.json("sheen find c/mnt -name none --json"), json!([]));

    lab.run(
        r#"cd c/mnt; fid=$(sheen path2fid a/b/link)
        cmp <(sheen fid2path -0 . "$fid" | sort -z) <(find "$(pwd -P)" -samefile a/b/link -print0 | sort -z)
        sheen path2fid --parents a/b/link | grep -aqF "$(sheen path2fid w)/sp ace"
        test "$(sheen fid2path ../client.toml "$(sheen path2fid w/symlink | tr -d '[]')")" = /w/symlink
        python3 -c "import os; [os.link('w/1', f'w/sub/{n:0200}') for n in range(700)]"
        test "$(sheen fid2path . "$(sheen path2fid w/1)" | sort -u | wc -l)" = 701
        sheen path2fid w/2 > ../../stale; rm w/2"#,
    );
    assert_eq!(lab.run("sheen path2fid c/mnt"), "[0x200000007:0x1:0x0]\n");
    for (command, cause) in [
        ("fid2path c/mnt $(cat stale)", "no such file"),
        ("fid2path c/mnt 0x200900400:1:0", "no such file"),
        ("fid2path c/mnt [0x1:0x2]", "is not a FID"),
        ("path2fid stale", "not on a Sheen mount"),
        ("find c/mnt -newer x", "-newer is not supported"),
        ("find c/mnt -size 1x", "is no unit"),
        ("find c/mnt ! -print0", "cannot be negated"),
        ("find c/mnt/absent", "No such file"),
    ] {
        lab.refuses(&format!("sheen {command}"), cause);
    }
    let user = r#"cp "$(command -v sheen)" c/mnt/sheen; chmod 700 c c/mnt/a/b; cd c/mnt; setpriv --reuid 7 --regid 7 --clear-groups ./sheen"#;
    lab.refuses(&format!("{user} find a"), "a/b: Permission denied");
}

#[test]
fn a_cold_small_file_is_one_request_through_a_mount() {
    let Some((_up, lab)) = &four_mdts("") else { return };
    let _second = lab.mount();
    let count = |kind, counter: &str| -> u64 {
        lab.status(kind, &format!("/counters/{counter}")).iter().map(|count| count.as_u64().unwrap()).sum()
    };
    let counts = || [count("mdt", "requests"), count("mdt", "commits"), count("ost", "data_read_bytes")];
    lab.run("sheen mkdir -i 1 c/mnt/d; head -c 60000 /dev/urandom > source; cp source c/mnt/d/f; sleep 1; test -d m/d");
    let [requests, commits, _] = counts();
    lab.run("cmp source m/d/f");
    assert_eq!(counts(), [requests + 1, commits, 0]);
}

#[test]
fn lfsck_resumes_and_finds_nothing_under_the_load_of_bench_meta() {
    let Some((_up, lab)) = &four_mdts("--processes") else { return };
    let _second = lab.mount();
    let inodes = || lab.status("mdt", "/inodes");
    let empty = inodes();
    lab.run(
        r"export XDG_STATE_HOME=$PWD/state
        sheen bench meta c/mnt m --files 150 --json > mount.json & first=$!
        sheen bench meta c/client.toml --files 400 --rounds 2 --json > library.json & second=$!
        while kill -0 $first 2> /dev/null; do sheen lfsck --repair m | grep 'and 0 repairs. The file system is clean'; done
        wait $first; wait $second; test -z $(ls -A m)",
    );
    for (file, rounds) in [("mount.json", 2), ("library.json", 4)] {
        let report = lab.json(&format!("cat {file}"));
        let rows = report["rounds"].as_array().unwrap();
        assert!(
            rows.len() == rounds && rows.iter().all(|row| row["deletes_per_second"].as_f64().unwrap() > 0.0)
        );
    }

    super::wait_until("the deleted files are freed", || inodes() == empty);
    lab.run("sheen bench meta c/client.toml --files 4000 --size 0 --directories shared --keep");
    let whole = lab.json("XDG_STATE_HOME=state sheen lfsck --json c/client.toml");
    let resumed = lab.json(
        r"export XDG_STATE_HOME=$PWD/state; mkfifo log
        sheen lfsck m 2> log & check=$!
        { read -r _; kill -TERM $check; cat; } < log | grep -q 'goes on from here'; wait $check && exit 1
        sheen lfsck --json c/client.toml 2> log.2; grep -q 'resuming at pass [2-8]' log.2; test -z $(ls state/sheen)",
    );
    assert!(whole["checked"].as_u64().unwrap() > 16_000 && resumed == whole, "{resumed} {whole}");
    lab.run("kill -9 $(cat c/mds2.pid)");
    lab.refuses("sheen lfsck m", "MDT0002 must be up");
}
