//! `sheen snapshot diff`, and the backups and restores of `docs/guides/backups.md`, run as they stand there.

use super::trees::{CHECK, LAYOUTS, ROOMY, cluster, requests, run};

const MANUAL: &str = include_str!("../../docs/guides/backups.md");

/// The commands under a heading of the manual, with its variables set.
fn documented(heading: &str, variables: &str) -> String {
    let (_, section) = MANUAL.split_once(&format!("# {heading}\n")).unwrap();
    let block = section.split("```").find_map(|block| block.strip_prefix("sh\n")).unwrap();
    format!("ADMIN=c/client.toml; {variables}\n{block}")
}

#[test]
fn a_diff_names_each_change_and_its_work_follows_them() {
    let Some((_, _, lab)) = &cluster("") else { return };
    run(
        lab,
        r"trees files src 8000; sheen cp src m/many; cd m; mkdir -p d/moves gone; touch d/{same,grows,mode,moves/f} gone/f
        sheen snapshot create . old; echo more >d/grows; chmod 600 d/mode; sheen snapshot create . between
        mv d/moves d/moved; rm -r gone; touch d/$'new\n' d/brief; rm d/brief; sheen snapshot create . new
        rm d/same; sheen snapshot create . later",
    );
    let count = requests(lab, "sheen snapshot diff m old new >listed");
    // An MDT looks at 128 rows for a request, so the names alone would take 63.
    assert!(count < 40, "{count} requests");
    let wanted = "M\t.\nM\td\nM\td/grows\nM\td/mode\nR\td/moves -> d/moved\n+\td/new\n\n-\tgone\n-\tgone/f\n";
    assert_eq!([lab.run("cat listed"), lab.run("sheen snapshot diff c/client.toml old new")], [wanted; 2]);
    assert_eq!(lab.run("sheen snapshot diff m old new --removed"), "d/moves\0gone\0");
    assert_eq!(lab.json("sheen snapshot diff m old new --json")[4]["from"], "d/moves");
    assert_eq!(lab.run("sheen snapshot delete m between; sheen snapshot diff m old new"), wanted);
    assert_eq!(lab.run("sheen snapshot diff m new new"), "");
    lab.refuses("sheen snapshot diff m new old --removed", "name the earlier one first");
    lab.refuses("sheen snapshot diff m old between --removed", "no snapshot named between");
    lab.refuses("sheen snapshot diff m/d old new --removed", "the paths start at the mount point");
    lab.refuses(
        "sheen key issue c/client.toml node node.key --node; sed s/client.key/node.key/ c/client.toml >node.toml
        sheen snapshot diff node.toml old new",
        "an administrator's key",
    );
    lab.run(CHECK);
}

#[test]
fn an_incremental_backup_is_restored_into_a_new_cluster() {
    let Some((second, first, lab)) = cluster("--mdts 2") else { return };
    let back_up = |old: u8, new: u8| {
        let commands = documented("Each later backup", &format!("MNT=m BACKUP=backup OLD=s{old} NEW=s{new}"));
        let check = format!("trees same m/.snapshots/s{new} backup; grep kept elsewhere/x");
        run(&lab, &format!("{commands}\n{check}"));
        // A run that has failed is made again.
        let again = commands.lines().filter(|line| !line.contains("snapshot create")).collect::<Vec<_>>();
        run(&lab, &format!("{}\n{check}", again.join("\n")));
    };
    run(
        &lab,
        &format!(
            "trees make src; sheen cp src m/p; mkdir elsewhere m/{{z,a,b,to-file}}; echo kept >elsewhere/x
            cd m; touch z/x a/1 b/2 to-file/3 to-directory; sheen setstripe -c 2 .; cd p; {LAYOUTS}
            ln sharded/1 ../outside"
        ),
    );
    run(&lab, &(documented("The first backup", "MNT=m BACKUP=backup NEW=s0") + "trees same m backup"));
    run(
        &lab,
        r#"cd m; rm z/x; mv z zz; ln -s "$OLDPWD/elsewhere" z; mv a c; mv b a; mv c b
        rm -r to-file to-directory; echo file >to-file; mkdir to-directory; mv p/sub p/sharded to-directory
        cd p; cp -p over ../was; printf changed | dd of=over conv=notrunc; touch -r ../was over
        setfacl -m u:9:r private; chown 7 fifo; ln -sfn other symlink; mv ./-rf $'new\nname'; truncate -s 20M sparse"#,
    );
    back_up(0, 1);
    run(
        &lab,
        "cd m; mv to-directory p/shared/; rm -r a p/odd*; sheen setstripe -d p/wide; sheen relaxed off p/none
        mv p/edge p/renamed; ln p/setuid linked; chmod 750 .; echo more >>p/wide/file",
    );
    back_up(1, 2);
    run(
        &lab,
        "cd m; echo more >>outside; mkdir -p new/er; mv p/closed new/er; echo new >p/n; mv p/n p/small",
    );
    back_up(2, 3);
    run(&lab, &format!("trees layouts m >wanted; {CHECK}"));
    second.stop();
    first.stop();

    lab.run("rm -r c");
    let _cluster = lab.up(&format!("{ROOMY} --mdts 2"));
    lab.run("sheen pool new c/mnt fast 0-1");
    run(&lab, &documented("Restoring into a new cluster", "MNT=c/mnt BACKUP=backup"));
    run(&lab, &format!("trees same backup c/mnt; trees layouts c/mnt | diff wanted -; {CHECK}"));

    // Without the pool, the files still come back.
    run(
        &lab,
        "sheen pool destroy c/mnt fast; sheen cp backup/p/pooled c/mnt/again 2>&1 | grep 'the destination lacks'
        cmp backup/p/pooled c/mnt/again; sheen snapshot create c/mnt monday
        sheen rm -r c/mnt/p; mkdir c/mnt/p; echo newer >c/mnt/p/private",
    );
    let restore = documented("Restoring", "MNT=c/mnt").replace("project", "p");
    run(&lab, &format!("{restore}\ntrees same c/mnt/.snapshots/monday/p c/mnt/p"));
}

#[test]
fn a_mount_of_a_subdirectory_backs_up_only_that() {
    let Some((_, _, lab)) = &cluster("") else { return };
    lab.run(
        "mkdir -p part m/part/{data,leaves} m/{data,comes}; touch m/{part/,}data/f m/part/leaves/f m/comes/f",
    );
    let _part = lab.start("sheen mount c/client.toml part --subdir part", "is mounted at");
    run(lab, &documented("The first backup", "ADMIN=part MNT=part BACKUP=backup NEW=old"));
    lab.run("cd m; rm -r data; mv comes part; mv part/leaves .; ln part/comes/f link; echo new >part/new; mv part renamed");
    run(lab, &documented("Each later backup", "ADMIN=part MNT=part BACKUP=backup OLD=old NEW=new"));
    assert_eq!(
        lab.run("sheen snapshot diff part old new"),
        "M\t.\nR\t.. -> comes\nM\tcomes/f\n-\tleaves\n+\tnew\n"
    );
    run(lab, &format!("trees same part backup; test -f backup/data/f; {CHECK}"));
}
