//! Each disaster, and the way back from it that `sheen status` and `sheen recover` give.

use super::{Lab, Running, SMALL, can_mount, wait_until};

/// Three replicas of everything, with a process for each server. The folder `data` is also in the cluster.
fn replicated(lab: &Lab) -> Running {
    let up = lab.up(&format!("{SMALL} --osts 1 --replicas 3 --processes"));
    lab.run(
        "mkdir -p data/d; echo small > data/d/small; for f in kept changed; do head -c 3M /dev/urandom > data/$f; done
         cp -r data c/mnt/; sync c/mnt/data/*; sheen snapshot create c/client.toml before",
    );
    up
}

fn kill(lab: &Lab, servers: &str) {
    lab.run(&format!(
        "for s in {servers}; do p=$(cat c/$s.pid); kill -9 $p; while grep -qs '^State:.[^Z]' /proc/$p/task/*/status; do sleep .01; done; done"
    ));
}

fn serve(lab: &Lab, server: &str) -> Running {
    lab.start(&format!("sheen serve c/{server}.toml"), "serving")
}

fn wait_for_status(lab: &Lab, phrases: &[&str]) {
    wait_until(&format!("status says {phrases:?}"), || {
        let (code, output, _) = lab.attempt("sheen status c/client.toml");
        code == Some(1) && phrases.iter().all(|phrase| output.contains(phrase))
    });
}

/// Without `--force`, it says `phrase`. The run with it, which follows, shows that all is still to be done.
fn rehearse(lab: &Lab, arguments: &str, phrase: &str) -> String {
    let (code, output, errors) = lab.attempt(&format!("sheen recover {arguments}"));
    assert!(
        code == Some(1) && errors.contains("nothing has been changed") && output.contains(phrase),
        "{output}{errors}"
    );
    output
}

fn assert_intact(lab: &Lab) {
    lab.wait_until_in_sync("c/client.toml");
    let mount = lab.mount();
    lab.run("diff -r data m/data; sheen lfsck c/client.toml; sheen scrub c/client.toml");
    mount.stop();
}

/// Has a server that was given up return, be refused, and then take a new replica of `target`.
fn bring_back(lab: &Lab, server: &str, target: &str) -> Running {
    drop(lab.start(
        &format!("bash -c 'sheen serve c/{server}.toml & echo $! > old.pid; wait; exec sleep 600'"),
        "has been moved or removed",
    ));
    lab.run("p=$(cat old.pid); kill -9 $p 2>&- || true; while grep -qs '^State:.[^Z]' /proc/$p/task/*/status; do sleep .01; done");
    lab.refuses(&format!("sheen replica add c/{server}.toml {target}"), "add --force` wipes it");
    lab.run(&format!("sed 's/^replicas = 3/joins = true/' c/{server}.toml > c/joins"));
    lab.refuses("sheen replica add c/joins", "add --force` wipes it");
    lab.run(&format!("sheen replica add c/{server}.toml {target} --force"));
    serve(lab, server)
}

#[test]
fn two_of_three_mgts_are_lost_and_then_two_of_three_members_of_an_mdt() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = replicated(&lab);
    let mut running = Vec::new();
    for (server, image, target) in [("mgs", "mgt0", "MGT"), ("mds", "mdt0", "MDT0000")] {
        let arguments = format!("c/{server}2.toml {target}");
        lab.refuses(&format!("sheen recover {arguments} --force"), "is in use; stop the server");
        lab.refuses(&format!("sheen recover c/oss0.toml {target} --force"), "has no such replica");
        kill(&lab, &format!("{server}2"));
        lab.refuses(&format!("sheen recover {arguments} --force"), "has a majority");
        let survivor = serve(&lab, &format!("{server}2"));
        lab.wait_until_in_sync("c/client.toml");

        kill(&lab, &format!("{server}0 {server}1"));
        lab.run(&format!("rm c/{image}.img"));
        let missing = format!("The device of {target}.0 is missing");
        let command = format!("sheen recover NODE.toml {target}");
        wait_for_status(
            &lab,
            &[
                &format!("{target} has no majority: of its 3 members this reached {target}.2"),
                &missing,
                &command,
            ],
        );
        drop(survivor);
        rehearse(&lab, &arguments, &format!("refused if they return: {target}.0, {target}.1"));
        lab.run(&format!("sheen recover {arguments} --force"));
        lab.refuses(&format!("sheen recover {arguments} --force"), "nothing to recover");
        running.push(serve(&lab, &format!("{server}2")));
        assert_intact(&lab);

        lab.run(&format!("sheen replica add c/{server}0.toml {target}"));
        running.push(serve(&lab, &format!("{server}0")));
        lab.wait_until_in_sync("c/client.toml");
        running.push(bring_back(&lab, &format!("{server}1"), target));
        assert_intact(&lab);
        assert_eq!(lab.status(&image[..3], "/role").len(), 3);
    }
    lab.run("diff -r data c/mnt/data; diff -r data c/mnt/.snapshots/before/data");
}

#[test]
fn every_replica_in_sync_is_lost_and_a_stale_one_names_what_it_lacks() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = replicated(&lab);
    kill(&lab, "oss2");
    lab.run("cp data/changed old; echo new | dd of=c/mnt/data/changed conv=notrunc,fsync");
    lab.refuses("sheen recover c/oss2.toml OST0000 --force", "is in sync and running");
    kill(&lab, "oss0 oss1");
    wait_for_status(
        &lab,
        &["No replica of OST0000 that is in sync answers", "sheen recover NODE.toml OST0000"],
    );
    let plan = rehearse(&lab, "c/oss2.toml OST0000", "/data/changed");
    assert!(!plan.contains("/data/kept"), "{plan}");
    assert!(lab.run("sheen recover c/oss2.toml OST0000 --force").contains("/data/changed"));
    lab.refuses("sheen recover c/oss2.toml OST0000 --force", "nothing to recover");
    let _promoted = serve(&lab, "oss2");

    lab.refuses("cat c/mnt/data/changed > /dev/null", "Input/output error");
    let (code, report, _) = lab.attempt("sheen lfsck c/client.toml");
    assert!(code != Some(0) && report.contains("/data/changed"), "{report}");
    lab.run("rm c/mnt/data/changed; sheen cp c/mnt/.snapshots/before/data/changed c/mnt/data/changed");
    let _returned = bring_back(&lab, "oss0", "OST0000");
    assert_intact(&lab);
}

#[test]
fn with_no_mgt_left_it_is_rebuilt_with_pools_snapshots_and_revocations() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let up = replicated(&lab);
    lab.run(
        "sheen pool new c/client.toml fast 0; sheen key issue c/client.toml node node.key --node
         sed 's/client.key/..\\/node.key/' c/client.toml > c/node.toml; sheen df c/node.toml; sheen key revoke c/client.toml node
         sheen snapshot create c/client.toml last",
    );
    let facts = || {
        lab.run("sheen pool list c/client.toml; sheen snapshot list c/client.toml | awk '{print $1, $NF}'; sheen key list c/client.toml")
    };
    let before = facts();
    up.stop();
    lab.run("rm c/mgt0*.img");
    wait_for_status(
        &lab,
        &["No member of the MGT answers", "The device of MGT.1 is missing", "sheen recover NODE.toml MGT"],
    );
    lab.refuses("sheen format c/mgs0.toml", "sheen recover");
    // The likeliest swap: the path of the new MGT is that of another target.
    lab.run("sed 's/mgt0.img/mdt0.img/' c/mgs0.toml > c/swapped.toml; cksum c/mdt0.img > sum");
    lab.refuses("sheen recover c/swapped.toml MGT --force", "MDT0000");
    lab.run("cksum c/mdt0.img | cmp - sum; rm c/swapped.toml");

    rehearse(&lab, "c/mgs0.toml MGT", "1 pools, 2 snapshots and 1 revoked keys");
    lab.run("test ! -e c/mgt0.img; sheen recover c/mgs0.toml MGT --force");
    let _servers = ["mgs0", "mds0", "mds1", "mds2", "oss0", "oss1", "oss2"]
        .map(|server| lab.start(&format!("sheen serve c/{server}.toml"), ""));
    assert_intact(&lab);
    assert_eq!(facts(), before);
    lab.refuses("sheen df c/node.toml", "revoked");
    let _mount = lab.mount();
    lab.run("diff -r data m/.snapshots/before/data; diff -r data m/.snapshots/last/data");
}
