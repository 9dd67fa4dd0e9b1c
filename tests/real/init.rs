//! `sheen init`.

use serde_json::Value;

use super::Lab;

fn server(number: u8, more: &str) -> String {
    format!("\n[[server]]\nhost = 's{number}'\nnids = '10.0.0.{number}@tcp'\n{more}\n")
}

/// Server N is on the lines from 7N - 2 on.
fn three_servers() -> String {
    let devices = "mgt = '/dev/a'\nmdts = ['/dev/b']\nosts = ['/dev/c', '/dev/d']";
    let head =
        "name = 'scratch'\nreplicas = 2\nclient = [{ host = 'c1' }, { host = 's1', root_squash = true }]\n";
    (1..=3).fold(head.into(), |all, number| all + &server(number, devices))
}

/// Each device as `HOST REPLICA STATE`, and the hosts whose files have changed.
fn init(lab: &Lab, description: &str) -> (Vec<String>, Value) {
    std::fs::write(lab.path("cluster.toml"), description).unwrap();
    let report = lab.json("sheen init cluster.toml out --json");
    let row = |device: &Value| {
        ["host", "replica", "state"].map(|key| device[key].as_str().unwrap_or("-")).join(" ")
    };
    (report["devices"].as_array().unwrap().iter().map(row).collect(), report["changed"].clone())
}

#[test]
fn a_second_run_keeps_everything_and_only_adds() {
    let lab = Lab::new();
    let mut description = three_servers();
    let (first, _) = init(&lab, &description);
    let osts: Vec<_> =
        first.iter().filter_map(|row| row.strip_suffix(" new")).filter(|row| row.contains("OST")).collect();
    assert_eq!(
        osts,
        ["s1 OST0000.0", "s1 OST0001.1", "s2 OST0000.1", "s2 OST0002.0", "s3 OST0001.0", "s3 OST0002.1"]
    );
    assert_eq!(
        lab.run("stat -c %a out; find out -name '*.key' ! -perm 600; ls out/hosts/c1"),
        "700\nclient.key\nclient.toml\n"
    );
    let kind = |file: &str| lab.json(&format!("sheen key show --json out/{file}"));
    assert_eq!([&kind("admin.key")["kind"], &kind("hosts/c1/client.key")["name"]], ["admin", "c1"]);
    assert_eq!(
        [&kind("hosts/c1/client.key")["root_squash"], &kind("hosts/s1/client.key")["root_squash"]],
        [false, true]
    );
    lab.run("sha256sum out/*.key out/admin.toml out/hosts/*/* > sums");

    // Before the others, where it would change a placement that was made afresh.
    description = description.replacen("\n[[server]]", &(server(4, "osts = ['/dev/c']") + "\n[[server]]"), 1);
    let (rows, changed) = init(&lab, &description);
    assert_eq!((&*rows[0], changed), ("s4 - spare", serde_json::json!([])));
    assert_eq!(rows[1..], first.iter().map(|row| row.replace("new", "kept")).collect::<Vec<_>>());

    description += &server(
        5,
        "osts = ['/dev/c', { path = '/dev/d', takes = 'scratch-OST0000.1' }]\nmdts = [{ path = '/dev/b', joins = 'MDT0000' }]",
    );
    let (rows, changed) = init(&lab, &description);
    let news: Vec<_> = rows.iter().filter(|row| !row.ends_with("kept")).collect();
    assert_eq!(
        news,
        [
            "s4 OST0003.0 new",
            "s2 OST0000.1 leaving",
            "s5 MDT0000.3 joining",
            "s5 OST0003.1 new",
            "s5 OST0000.2 joining"
        ]
    );
    assert_eq!(changed, serde_json::json!(["s4", "s5"]));
    lab.run("sha256sum -c sums; cmp out/server.key out/hosts/s5/server.key; test $(grep -h '^id' out/hosts/*/node.toml | uniq | wc -l) = 1");

    let second = description.find("host = 's2'").unwrap();
    description.replace_range(
        second..,
        &description[second..].replacen("'/dev/c', ", "", 1).replacen("mdts = ['/dev/b']", "", 1),
    );
    let (rows, changed) = init(&lab, &format!("removed = ['MDT0000.1']\n{description}"));
    assert!(rows.iter().all(|row| row.ends_with("kept")) && changed == serde_json::json!(["s2"]), "{rows:?}");
}

#[test]
fn a_device_can_change_its_path_and_an_only_copy_can_gain_another() {
    let lab = Lab::new();
    let describe = |ost: &str| {
        let devices = format!("metrics = '0.0.0.0:7000'\nmgt = '/dev/a'\nmdts = ['/dev/b']\nosts = [{ost}]");
        format!("name = 'scratch'\nreplicas = 1\n{}", server(1, &devices))
    };
    init(&lab, &describe("'/dev/c'"));
    assert_eq!(lab.json("cat out/targets.json")[0]["targets"][0], "10.0.0.1:7000");
    std::fs::write(lab.path("bad.toml"), describe("{ path = '/dev/new', was = '/dev/d' }")).unwrap();
    lab.refuses("sheen init bad.toml out", "bad.toml:10: /dev/d of s1 holds nothing");

    let renamed = describe("{ path = '/dev/new', was = '/dev/c' }");
    let ost = || lab.run("sed '1,/^..ost/d' out/hosts/s1/node.toml | xargs");
    for _ in 0..2 {
        init(&lab, &renamed);
        assert_eq!(ost(), "index = 0 replica = 0 replicas = 1 path = /dev/new\n");
    }
    init(&lab, &(renamed + &server(2, "osts = [{ path = '/dev/c', joins = 'OST0000' }]")));
    assert_eq!(ost(), "index = 0 replica = 0 joins = true path = /dev/new\n");
}

#[test]
fn a_fault_in_a_description_is_given_its_line_and_changes_nothing() {
    let lab = Lab::new();
    let good = three_servers();
    let refuses = |description: String, cause: &str| {
        std::fs::write(lab.path("bad.toml"), description).unwrap();
        lab.refuses("sheen init bad.toml out", &format!("bad.toml:{cause}"));
    };
    for (old, new, cause) in [
        ("mdts", "mdt", "9: unknown field `mdt`"),
        ("'/dev/b'", "{ path = '/dev/b', sise = '1G' }", "9: unknown field `sise`"),
        ("'/dev/d'", "'/dev//b'", "10: /dev//b of s1 is used twice"),
        ("'/dev/d'", "'d'", "10: a device's path must start with /"),
        ("mdts", "metrics = '10.0.0.1:0'\nmdts", "9: `metrics` needs a fixed port"),
        ("'/dev/d'", "{ path = '/dev/d', nfs = '0.0.0.0:2049' }", "10: the `nfs` of an OST must be"),
        ("'s2'", "'S1'", "13: the server S1 appears twice, first on line 6"),
        ("'s2'", "'../s2'", "13: `host` must be"),
        ("0.0.3@", "0.0.1@", "21: 10.0.0.1:9880 is also the address of s1"),
        ("mgt = '/dev/a'", "", "22: 1, 3 or 5 servers must have an `mgt`, and 2 do"),
        ("mdts = ['/dev/b']", "", "1: an MDT is to have 3 replicas"),
        ("replicas = 2", "replicas = 4", "2: `replicas` must be"),
    ] {
        refuses(good.replacen(old, new, 1), cause);
    }
    assert_eq!(lab.run("ls -A out"), "");

    init(&lab, &format!("\u{feff}{}", good.replace('\n', "\r\n")));
    lab.run("cp -a out before");
    for (old, new, cause) in [
        ("'/dev/d'", "'/dev/e'", "5: /dev/d of s1 holds OST0001.1, and is no longer listed"),
        ("'scratch'", "'other'", "1: that folder is for the file system \"scratch\""),
        ("squash = true", "squash = false", "3: the key of s1 has another `root_squash`"),
        ("'/dev/d'", "'/dev/d', { path = '/dev/e', joins = 'OST0000' }", "10: s1 already has OST0000.0"),
        ("'/dev/d'", "'/dev/d', { path = '/dev/e', takes = 'OST0002' }", "10: there is no replica"),
        ("'/dev/d'", "{ path = '/dev/d', takes = 'OST0002.1' }", "10: /dev/d of s1 already holds OST0001.1"),
    ] {
        refuses(good.replacen(old, new, 1), cause);
    }
    refuses(good.clone() + &server(4, "mgt = '/dev/a'"), "29: the MGT exists");
    lab.run("diff -r before out");
    lab.refuses("rm out/server.key; sheen init cluster.toml out", "server.key");
    lab.refuses("rm out/placement.toml; sheen init cluster.toml out", "holds other data");
}
