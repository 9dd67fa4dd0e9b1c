//! `sheen cp`, `rm`, `du` and `find`.

use super::{Lab, PROGRAMS, Running, is_root};

/// An MDT's rows may fill a tenth of it.
pub(super) const ROOMY: &str = "--ost-size 96M --mdt-size 256M";
pub(super) const CHECK: &str = "sheen lfsck c/mnt; sheen scrub c/mnt";
/// Gives the tree in the current directory every kind of layout.
pub(super) const LAYOUTS: &str = "sheen pool new . fast 0-1; sheen setstripe -c 2 -S 128k striped
    sheen setstripe -C 6 over-striped; sheen setstripe -p fast pooled; sheen mkdir -c 2 sharded; mkdir wide
    sheen setstripe -c 3 wide; sheen mkdir -D -c 2 wide; sheen relaxed on wide none large
    for name in striped over-striped pooled wide/file sharded/{1..9}; do head -c 200k large >$name; done";

/// `trees` is `tests/programs/trees.py`. `fails CAUSE COMMAND` needs the command to exit 1, and to name the cause.
pub(super) fn run(lab: &Lab, script: &str) -> String {
    lab.run(&format!(
        r#"set -E; trees() {{ python3 -B {PROGRAMS}/trees.py "$@"; }}
        fails() {{
            local errors code=0; errors=$("${{@:2}}" 2>&1) || code=$?
            [[ $code = 1 && $errors = *"$1"* ]] || {{ echo "${{*:2}}: exit $code, and no '$1' in: $errors" >&2; exit 1; }}
        }}
        {script}"#
    ))
}

/// The requests that the MDTs get while `script` runs.
pub(super) fn requests(lab: &Lab, script: &str) -> u64 {
    let count =
        || lab.status("mdt", "/counters/requests").iter().map(|each| each.as_u64().unwrap()).sum::<u64>();
    let before = count();
    run(lab, script);
    count() - before
}

/// A cluster with two mounts, unless this is not root.
pub(super) fn cluster(flags: &str) -> Option<(Running, Running, Lab)> {
    is_root().then(|| {
        let lab = Lab::new();
        let cluster = lab.up(&format!("{ROOMY} {flags}"));
        (lab.mount(), cluster, lab)
    })
}

#[test]
fn a_copy_into_within_and_out_of_sheen_loses_nothing() {
    let Some((_, _, lab)) = &cluster("--mdts 2") else { return };
    run(
        lab,
        &format!(
            r#"trees make src; mkdir c/mnt/acl; setfacl -m d:u:5:rwx c/mnt/acl
            test ! -e c/mnt/acl/in; sheen cp src c/mnt/acl/in | grep 'Copied 26 files and 6 directories'
            trees same src m/acl/in; trees same src c/mnt/acl/in
            getfacl -c m/acl/in/private | grep -x group::---
            (cd m/acl/in; {LAYOUTS}); trees layouts m/acl/in >wanted
            sheen cp m/acl/in m/within; trees same m/acl/in c/mnt/within; trees layouts c/mnt/within | diff wanted -
            sheen cp m/acl/in m/within | grep 'Copied 0 files'; trees same m/acl/in c/mnt/within
            sheen cp --save-layouts m/within out; trees same m/acl/in out
            sheen cp out second; sheen cp m/within out; sheen cp out second
            sheen cp second m/back; trees same m/acl/in c/mnt/back; trees layouts c/mnt/back | diff wanted -
            sheen cp --no-layouts m/back m/plain; trees same out m/plain; test $(sheen getstripe -c m/plain/striped) = 4

            # A layout that has been dropped goes from the backup too.
            sheen setstripe -d m/within/wide; sheen mkdir -d m/within/wide; sheen relaxed off m/within/wide
            sheen cp --save-layouts m/within out; sheen cp out second; sheen cp second m/dropped
            diff <(trees layouts m/within) <(trees layouts m/dropped)

            # Directories that follow the root's default go on following it.
            sheen setstripe -c 2 m; sheen cp m/back m/follows; sheen setstripe -c 1 m
            test "$(sheen getstripe -dc m/follows m/follows/{{sharded,sub,wide}} | xargs)" = '1 1 1 3'

            # One file, several, and a restore over what has been changed.
            sheen cp src/large m/one; sheen cp src/small src/sub m/acl; cmp src/large m/one; cmp src/small m/acl/small
            test m/acl/small -ef 'm/acl/sub/small again'
            sheen snapshot create m s; setfacl -b m/back/private; chown 5 m/back/large; rm -r m/back/sub
            ln m/back/over m/other-name; chmod 600 m/other-name
            sheen cp m/.snapshots/s/back m/back; trees same m/acl/in c/mnt/back; test $(stat -c %a m/other-name) = 600
            {CHECK}"#
        ),
    );
}

#[test]
fn the_likeliest_slips_with_cp_lose_nothing() {
    let Some((_, _, lab)) = &cluster("") else { return };
    run(
        lab,
        &format!(
            r#"cd m; mkdir proj home; echo old >proj/notes; echo mine >home/notes; echo mine >home/other
            touch -d 2020-01-01 proj/notes; touch -d 2019-01-01 home/notes; cp -a home ../home
            # The wrong folder, with a name in common.
            fails 'write home/ to copy into it, or proj/ to merge' sheen cp proj home; trees same ../home home
            sheen cp proj home/; cmp proj/notes home/proj/notes
            fails 'into itself' sheen cp proj proj/inside; fails 'into itself' sheen cp proj ../c/mnt/proj/inside
            fails 'same file' sheen cp proj/notes proj; fails 'earlier source' sheen cp proj/notes home/notes .
            fails 'need a directory' sheen cp proj/notes home/other home/notes

            # Swapped arguments, and an omitted flag.
            sheen cp proj backup; echo work >proj/notes; echo work >proj/new
            fails 'holds other files' sheen cp backup proj; fails 'is newer' sheen cp backup/ proj; grep work proj/notes
            sheen snapshot create . s; fails 'Read-only' sheen cp home/other .snapshots/s/proj
            sheen cp --force backup/ proj; grep old proj/notes; grep work proj/new
            fails 'not a directory' sheen cp proj home/other; grep mine home/other

            for place in . ..; do
                echo data >$place/file; ln -s file $place/link; mknod $place/device c 60 1; echo big >$place/big
                fails 'symbolic link to the destination' sheen cp --force $place/link $place/file; grep data $place/file
                fails 'another kind of file' sheen cp $place/big $place/device; test -c $place/device
                sheen cp --force $place/big $place/device; grep big $place/device
            done

            # Damage that leaves the size and the mtime.
            damage() {{ echo bad >proj/notes; touch -r backup/notes proj/notes; }}
            damage; sheen cp --force backup/notes proj/notes; grep old proj/notes
            damage; sheen cp --ignore-times backup/ proj; grep old proj/notes
            cd ..; {CHECK}"#
        ),
    );
}

#[test]
fn a_copy_shows_progress_goes_on_after_a_kill_and_follows_no_swapped_name() {
    let Some((_, _, lab)) = &cluster("--processes --osts 1") else { return };
    run(
        lab,
        &format!(
            r#"mkdir c/mnt/{{a,b,d}} out swapped elsewhere; head -c 12M /dev/urandom >big; cp big c/mnt/d/big
            echo linked >c/mnt/a/f; ln c/mnt/a/f c/mnt/b/f; chmod 666 c/mnt/d/big; sync c/mnt/d/big
            echo victim | tee victim >elsewhere/f; chmod 600 victim; ulimit -c 0
            # With the OSS stopped, each run waits in its first read until a checkpoint is due. The first is killed at 8 MiB.
            oss=$(cat c/oss0.pid); kill -STOP $oss; trap "kill -CONT $oss" EXIT
            script -qec 'prlimit --fsize=8388608 sheen cp m/d out' /dev/null >shown & killed=$!
            sheen cp m/a m/d m/b swapped 2>errors & swapped=$!
            timeout 60 sh -c 'until test -f out/.sheen-cp.* -a -f swapped/d/.sheen-cp.*; do sleep 0.05; done'
            fails 'another `sheen cp`' sheen cp m/d out
            ln -sf ../../victim swapped/d/.sheen-cp.*; mv swapped/a swapped/was; ln -s ../elsewhere swapped/a
            sleep 6; kill -CONT $oss
            if wait $swapped; then false; fi
            test "$(stat -c %a victim elsewhere/f | head -1) $(stat -c %h elsewhere/f)" = '600 1'; test ! -e swapped/d/big
            test $(grep -c 'taken the place' errors) = 2
            if wait $killed; then false; fi
            grep 'Copied 0 files' shown; test ! -e out/big

            # What it has left is not copied, whatever lies beside it.
            sheen cp out left; test -z "$(ls -A left)"
            sheen cp m/d out | grep -E 'Copied 1 files and 1 directories, ([4-9]|1[01])\.0M'; trees same m/d out

            trees files out 600
            if prlimit --fsize=1048576 sheen cp out m/in; then false; fi
            test ! -e m/in/big; sheen cp out m/in; trees same out c/mnt/in; cmp big c/mnt/in/big; {CHECK}"#
        ),
    );
}

#[test]
fn the_tree_commands_have_no_more_rights_than_system_calls() {
    let Some((_, _, lab)) = &cluster("") else { return };
    run(
        lab,
        "sheen key issue c/client.toml node node.key --node --root-squash; mkdir squashed
        sed s/client.key/node.key/ c/client.toml >node.toml",
    );
    let _squashed = lab.start("sheen mount node.toml squashed", "is mounted at");
    run(
        lab,
        &format!(
            r#"mkdir -m 777 m/open; mkdir src; echo data >src/small; chown 1234 src/small
            fails 'small: it is copied without its owner 1234:0' sheen cp src squashed/open/copy; cmp src/small m/open/copy/small

            mkdir m/d; echo secret >m/d/covered; echo cover up >cover; touch m/d/other
            unshare -m bash -euc 'mount --bind cover m/d/covered; sheen cp m/d seen; test -z "$(sheen find m/d -size 7c 2>/dev/null)"
                sheen rm -r m/d 2>&1 | grep busy'
            cmp cover seen/covered; grep secret c/mnt/d/covered; test ! -e m/d/other

            exec 9<$(which sheen); cd m; mkdir theirs; echo secret >theirs/secret; echo public >theirs/public
            chmod 600 theirs/secret; chown -R 1234 theirs; chmod 755 . theirs
            for who in '--bounding-set=-all --inh-caps=-all' '--reuid=77 --regid=77 --clear-groups'; do
                limited="setpriv $who /proc/self/fd/9"
                fails 'secret: Permission denied' $limited cp theirs open/copy2; test ! -e open/copy2/secret
                cmp theirs/public open/copy2/public; test $(stat -c %u open/copy2/public) != 1234
                fails 'Permission denied' $limited rm -r theirs; fails '' $limited cp open/copy/ theirs
                fails '' $limited setstripe -c 1 theirs/new; test "$(echo theirs/*)" = 'theirs/public theirs/secret'
                test "$($limited find theirs -name 'p*' -size 7c)" = theirs/public
                test "$($limited du theirs)" = "$(du theirs)"; $limited rm -r open/copy2; test ! -e open/copy2
            done
            cd ..; {CHECK}"#
        ),
    );
}

#[test]
fn du_agrees_with_gnu_and_rm_removes_only_what_is_named() {
    let Some((_, _, lab)) = &cluster("--mdts 2") else { return };
    run(
        lab,
        &format!(
            r#"trees make src; sheen cp src m/keep; sheen cp src m/go; (cd m/go; {LAYOUTS}); ln -s ../keep m/go/exit
            ln -s keep m/link; sheen snapshot create m s
            for flags in -s '-s --inodes' '-sc m/go/sub m/keep'; do diff <(du $flags m/go) <(sheen du $flags m/go); done
            test $(sheen du -sb m/go | cut -f1) = $(find m/go ! -type d -printf '%i %s\n' | sort -u | awk '{{ n += $2 }} END {{ print n }}')
            rm m/go/sub/*again; for flags in -k -d1; do diff <(du $flags m/go | sort) <(sheen du $flags m/go | sort); done

            fails '-r removes it' sheen rm m/keep
            for path in src src/small; do fails 'not on a Sheen mount' sheen rm -r $path; done
            for path in . .. ../keep/.; do (cd m/keep/sub; cd ..; fails 'by its own name' sheen rm -r $path); done
            fails 'mount point' sheen rm -r m; fails 'not a directory' sheen rm -r m/link/
            fails 'snapshots cannot be changed' sheen rm -r m/.snapshots/s/keep; if sheen rm -rf ''; then false; fi
            unshare -m bash -euc 'mount --bind m/keep m/go/empty; sheen rm -r m/go 2>&1 | grep "mount point"'
            test "$(ls -A m/go)" = empty; test ! -e m/go/large
            sheen rm -r m/go m/link; fails 'No such file' sheen rm -r m/go; sheen rm -rf m/go
            test "$(ls -A c/mnt)" = keep; trees same src c/mnt/keep; {CHECK}"#
        ),
    );
}

#[test]
fn many_files_take_few_requests_and_a_deep_tree_a_few_for_each_level() {
    let Some((_, _, lab)) = &cluster("") else { return };
    run(lab, "trees files src 3000");
    for script in ["sheen cp src m/one", "sheen cp m/one m/two", "sheen du c/mnt/two", "sheen rm -r m/one"] {
        let count = requests(lab, script);
        assert!(count < 600, "{script}: {count} requests");
    }
    // Its paths are longer than any system call takes.
    run(
        lab,
        r#"diff -r src c/mnt/two; python3 -c 'import os
os.chdir("c/mnt")
for _ in range(1000): os.mkdir("level"); os.chdir("level")
open("leaf", "w").write("data"); os.link("leaf", "again")'"#,
    );
    let count = requests(lab, "sheen find m/level -name leaf >found");
    assert!(count < 6000, "{count} requests");
    run(
        lab,
        &format!(
            r#"find m/level -name leaf | cmp - found; sheen cp m/level out
            test $(find out -links 2 -size 4c | wc -l) = 2; test $(sheen du -s --inodes m/level | cut -f1) = 1001
            rm -r out; sheen rm -r m/level; test "$(ls c/mnt)" = two; {CHECK}"#
        ),
    );
}
