//! `sheen key`, `sheen clients` and `sheen evict`.

use super::{Lab, SMALL, is_root, wait_until};

/// Issues a key, and writes a `NAME.toml` for it.
fn issue(lab: &Lab, name: &str, kind: &str) {
    lab.run(&format!(
        "sheen key issue c/client.toml {name} {name}.key {kind}; sed s/client.key/{name}.key/ c/client.toml > {name}.toml"
    ));
}

#[test]
fn keys_are_issued_rotated_and_revoked_under_a_running_mount() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let up = lab.start(&format!("env SHEEN_LOG=trace,openraft=off sheen up c {SMALL}"), "Ctrl-C stops it");
    issue(&lab, "node", "--node --root-squash");
    issue(&lab, "someone", "--user 1234:99,7");
    issue(&lab, "named", "--user daemon");
    let shown = lab.json("sheen key show --json someone.key");
    assert_eq!((&shown["uid"], &shown["groups"][0]), (&1234.into(), &7.into()));
    assert_eq!(lab.run("stat -c %a node.key"), "600\n");
    for (command, cause) in [
        ("sheen key issue c/client.toml node other.key --node", "exists; rotate it"),
        ("sheen key issue c/client.toml other node.key --node", "exists, and is left alone"),
        ("sheen key issue c/client.toml 'a b' other.key --node", "the name of a key"),
        ("sheen key issue c/client.toml r other.key --user root", "cannot be for root"),
        ("sheen key issue node.toml boss other.key --admin", "an administrator's key"),
        ("sheen key rotate c/client.toml node c/server.key", "holds the server key"),
        ("sheen key revoke c/client.toml admin", "that this command runs with"),
        ("sheen snapshot create node.toml s", "an administrator's key"),
        ("sheen lfsck node.toml", "an administrator's key"),
        ("sheen top node.toml -i 100ms", "an administrator's key"),
        ("sheen scrub node.toml >&2", "an administrator's key"),
        ("sheen clients someone.toml", "an administrator's key"),
        (
            "sed s/server.key/client.key/ c/oss0.toml > c/bad.toml; sheen serve c/bad.toml",
            "and not the server key",
        ),
        ("cp node.key open.key; chmod 644 open.key; sheen key show open.key", "others can read"),
        ("head -c 60 node.key > open.key; sheen key show open.key", "cut short"),
    ] {
        lab.refuses(command, cause);
    }

    lab.run("mkdir m; mkdir -m 777 c/mnt/tmp; echo secret > c/mnt/closed; chmod 600 c/mnt/closed");
    let mount = lab.start("env SHEEN_LOG=trace sheen mount node.toml m", "is mounted at");
    lab.refuses("cat m/closed", "Permission denied");
    lab.refuses("sheen snapshot create m s", "an administrator's key");
    // One descriptor is written to before and after its key is replaced.
    lab.run(
        "sheen setstripe -c -1 m/tmp/f; exec 3> m/tmp/f; head -c 5M /dev/urandom | tee expected >&3; sync m/tmp/f
         cp -p node.key old.key; sheen key rotate c/client.toml node node.key
         sheen key list c/client.toml | grep '^node .* rotating'; sheen key revoke c/client.toml node --old; sleep 0.5
         head -c 5M /dev/urandom | tee -a expected >&3; sync m/tmp/f; exec 3>&-; cmp expected c/mnt/tmp/f",
    );
    assert_eq!(lab.run("stat -c %u c/mnt/tmp/f"), "65534\n");
    lab.refuses("sed s/node.key/old.key/ node.toml > old.toml; sheen status old.toml", "revoked");

    lab.run(
        r#"exec 3>> m/tmp/f; flock 3; if flock -n c/mnt/tmp/f true; then exit 1; fi
           id=$(sheen clients c/client.toml | awk '$6 == "node" && $4 == 1 && $5 == 1 { print $1 }')
           sheen evict c/client.toml "$id"; flock -n c/mnt/tmp/f true
           if echo late >&3 && sync m/tmp/f && ! cmp expected c/mnt/tmp/f; then exit 1; fi; cmp expected m/tmp/f"#,
    );
    lab.refuses("sheen evict c/client.toml nobody", "no client has");
    lab.run(
        r#"exec 3< m/tmp/f; flock 3; process=$(sheen clients c/client.toml | awk '$6 == "node" && $5 == 1 { print $7 }')
           grep -aq node.toml "/proc/${process#"$(uname -n)":}/cmdline"
           sheen evict c/client.toml "$process"; flock -n c/mnt/tmp/f true"#,
    );

    lab.run("sheen key revoke c/client.toml node");
    wait_until("the mount is refused", || {
        lab.attempt("mkdir -p m/tmp/d$RANDOM").2.contains("Key has been revoked")
    });
    let states = lab.json("sheen key list --json c/client.toml");
    let states: Vec<_> =
        states.as_array().unwrap().iter().map(|key| format!("{} {}", key["name"], key["state"])).collect();
    assert_eq!(states.join(",").replace('"', ""), "admin valid,named valid,node revoked,someone valid");

    // A key file that is taken for a configuration is not quoted either.
    let said = [
        up.log(),
        mount.log(),
        lab.attempt("sheen status c/server.key; true").2,
        lab.attempt("sheen serve node.key").2,
    ]
    .concat();
    for file in ["c/server.key", "c/client.key", "node.key", "old.key"] {
        let digits = lab.run(&format!("tail -n 1 {file}"));
        assert!(
            (24..digits.len()).all(|end| !said.contains(&digits[end - 24..end])),
            "{file} has been shown"
        );
    }
    // It was refused, but has lost nothing.
    mount.stop();
}
