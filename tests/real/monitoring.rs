//! The metrics with Debian's Prometheus, and `sheen top`.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Range;

use serde_json::Value;

use super::{DEADLINE, Lab, PROGRAMS, Running, SMALL, available, can_mount, wait_until};

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/monitoring");

/// Consecutive ports that are free now, below those that `up` and the kernel choose from.
pub(super) fn free_ports(count: u16) -> Range<u16> {
    let ranges = (0..100).map(|_| rand::random_range(12_000..19_000)).map(|first| first..first + count);
    let mut free = ranges
        .filter(|ports| ports.clone().all(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()));
    free.next().unwrap()
}

fn ask(port: u16, request: &[u8]) -> String {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    let mut reply = String::new();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(request).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

pub(super) fn scrape(port: u16) -> String {
    let reply = ask(port, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert!(reply.starts_with("HTTP/1.1 200 "), "{reply}");
    reply.split_once("\r\n\r\n").unwrap().1.into()
}

struct Prometheus<'a> {
    lab: &'a Lab,
    port: u16,
    _running: Running,
}

impl<'a> Prometheus<'a> {
    fn start(lab: &'a Lab, port: u16, scraped: Range<u16>) -> Self {
        let targets: Vec<_> = scraped.map(|port| format!("127.0.0.1:{port}")).collect();
        let config = serde_json::json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [format!("{SHIPPED}/alerts.yml")],
            "scrape_configs": [{ "job_name": "sheen", "static_configs": [{ "targets": targets }] }],
        });
        std::fs::write(lab.path("prometheus.yml"), config.to_string()).unwrap();
        let command = format!(
            "prometheus --config.file=prometheus.yml --storage.tsdb.path=tsdb --web.listen-address=127.0.0.1:{port}"
        );
        Self { lab, port, _running: lab.start(&command, "Server is ready") }
    }

    /// The labels and the value of each series.
    fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let port = self.port;
        let query = shlex::try_quote(query).unwrap();
        let found = self.lab.json(&format!("promtool query instant -o json http://127.0.0.1:{port} {query}"));
        let series =
            |one: &Value| (one["metric"].clone(), one["value"][1].as_str().unwrap().parse().unwrap());
        found.as_array().unwrap().iter().map(series).collect()
    }

    fn wait_for(&self, query: &str) {
        wait_until(&format!("`{query}` has data"), || {
            self.query(query).iter().any(|(_, value)| value.is_finite())
        });
    }

    fn firing(&self) -> Vec<String> {
        let name = |(labels, _): (Value, f64)| {
            let subject = labels["target"].as_str().or(labels["instance"].as_str());
            format!("{} {}", labels["alertname"].as_str().unwrap(), subject.unwrap())
        };
        let mut names: Vec<_> = self.query("ALERTS{alertstate='firing'}").into_iter().map(name).collect();
        names.sort();
        names
    }
}

fn has_prometheus(lab: &Lab) -> bool {
    available("Prometheus", lab.attempt("command -v prometheus promtool").0 == Some(0))
}

#[test]
fn each_alert_fires_on_its_fault_and_not_on_a_near_miss() {
    let lab = Lab::new();
    if has_prometheus(&lab) {
        lab.run(&format!("promtool check rules --lint-fatal {SHIPPED}/alerts.yml"));
        lab.run(&format!("promtool test rules {PROGRAMS}/alerts.yml"));
    }
}

#[test]
fn prometheus_fills_the_dashboard_and_alerts_when_an_oss_is_killed() {
    let lab = Lab::new();
    if !can_mount() || !has_prometheus(&lab) {
        return;
    }
    // Two mounts, the MGS, the MDS, two OSSs, and Prometheus.
    let first = free_ports(7).start;
    let scraped = first..first + 6;
    let last_oss = first + 5;
    let _up = lab.up(&format!("{SMALL} --osts 2 --processes --metrics {}", first + 1));
    lab.run("mkdir m");
    let _second =
        lab.start(&format!("sheen mount c/client.toml m --metrics 127.0.0.1:{first}"), "is mounted at");
    let prometheus = Prometheus::start(&lab, first + 6, scraped.clone());
    lab.run(
        "sheen setstripe -c 2 c/mnt/f; head -c 8M /dev/urandom > c/mnt/f
         exec 3>>c/mnt/f; cat m/f > /dev/null; exec 3>&-
         sheen snapshot create c/mnt s; head -c 8M /dev/urandom | dd of=c/mnt/f bs=1M iflag=fullblock conv=notrunc,fsync",
    );
    for exact in [
        "sum(up) == 6",
        "sum(sheen_ost_written_bytes_total) == 16 * 2^20",
        "sum(sheen_client_written_bytes_total) == 16 * 2^20",
        "sum(sheen_client_read_bytes_total) == 8 * 2^20",
        "sum(sheen_target_snapshot_bytes{kind='ost'}) == 8 * 2^20",
        "sum(sheen_target_request_seconds_count{kind='mdt', op='create'}) == 1",
        "sum(sheen_client_recalls_total) > 0 and sum(sheen_mdt_recalls_total) > 0",
    ] {
        prometheus.wait_for(exact);
    }
    lab.run("sheen snapshot delete c/mnt s");
    prometheus.wait_for("sum(sheen_ost_pruned_bytes_total) == 8 * 2^20");

    let pages: Vec<_> = scraped.map(scrape).collect();
    for page in &pages {
        std::fs::write(lab.path("page"), page).unwrap();
        lab.run("promtool check metrics < page");
    }
    // The rules' own test makes up its series.
    let rules = std::fs::read_to_string(format!("{SHIPPED}/alerts.yml")).unwrap();
    let pages = pages.concat();
    for name in rules.split(|letter: char| !letter.is_alphanumeric() && letter != '_') {
        assert!(
            !name.starts_with("sheen_") || pages.contains(&format!("\n{name}{{")),
            "no {name} is reported"
        );
    }
    assert_eq!(prometheus.query("ALERTS{alertstate='firing'} or ALERTS{severity='critical'}"), []);

    lab.run("sheen setstripe -c 1 -i 0 c/mnt/g; kill -9 $(cat c/oss1.pid)");
    let dashboard: Value = serde_json::from_str(&lab.run(&format!("cat {SHIPPED}/dashboard.json"))).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let mut queries = 0;
    for query in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        if queries % 10 == 0 {
            lab.run("head -c 1M /dev/urandom > c/mnt/g; cat m/g > /dev/null");
        }
        prometheus.wait_for(
            &query["expr"].as_str().unwrap().replace("$fs", "sheen").replace("$__rate_interval", "5m"),
        );
        queries += 1;
    }
    assert!(queries > 30);

    let expected = [
        &format!("SheenEndpointDown 127.0.0.1:{last_oss}"),
        "SheenReplicaDown OST0001",
        "SheenTargetDown OST0001",
    ];
    wait_until("the alerts fire", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        prometheus.firing() == expected
    });
    let _returned = lab.start("sheen serve c/oss1.toml", "serving");
    wait_until("the alerts end", || prometheus.firing().is_empty());
}

#[test]
fn every_server_of_up_has_an_endpoint_that_withstands_bad_callers() {
    let lab = Lab::new();
    // NFS takes five ports. As threads, the servers are a gateway, three MGSs, three MDSs and two OSSs.
    let nfs = free_ports(14).start;
    let first = nfs + 5;
    let shape = format!("{SMALL} --osts 2 --replicas 2 --no-mount");
    lab.refuses(&format!("sheen up c {shape} --metrics 65530"), "up to 65535");
    let up = lab.up(&format!("{shape} --nfs {nfs} --metrics {first}"));
    assert!(up.log().contains(&format!("on each port up to {}.", first + 8)));
    lab.run(&format!("sheen bench nfs 127.0.0.1:{nfs} --size 4M"));
    let pages: String = (first..first + 9).map(scrape).collect();
    let sum = |start: &str| -> f64 {
        let lines = pages.lines().filter(|line| line.starts_with(start));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    assert_eq!([sum("sheen_target_up{"), sum("sheen_target_leads{")], [10.0, 4.0]);
    assert_eq!(sum("sheen_client_written_bytes_total{fs=\"sheen\",gateway=\"nfs\"}"), f64::from(4 << 20));
    assert!(pages.contains("kind=\"ost\",target=\"OST0000\",replica=\"1\",op=\"replicate\""));

    let long = format!("GET /metrics HTTP/1.1\r\nX: {}", "x".repeat(20_000));
    for (request, status) in [
        ("GET / HTTP/1.0\r\n\r\n", 404),
        ("PUT /metrics HTTP/1.0\r\n\r\n", 501),
        ("\0\x01", 400),
        (&long, 431),
    ] {
        assert!(ask(first, request.as_bytes()).starts_with(&format!("HTTP/1.1 {status} ")));
    }
    let idle: Vec<_> = (0..100).map(|_| TcpStream::connect((Ipv4Addr::LOCALHOST, first)).unwrap()).collect();
    scrape(first);
    // Well before their time is up, the oldest have made room.
    idle[0].set_read_timeout(Some(std::time::Duration::from_secs(3))).unwrap();
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);

    lab.refuses(
        &format!("sheen mount c/client.toml . --metrics 127.0.0.1:{first}"),
        "cannot listen for metrics",
    );
    lab.refuses("sheen mount c/client.toml . --metrics 127.0.0.1:0", "fixed port");
    lab.refuses(
        "sed 's/^metrics.*/metrics = \"127.0.0.1:0\"/' c/oss0.toml > c/bad; sheen serve c/bad",
        "fixed port",
    );
    lab.refuses("sheen top c/client.toml --interval 5m", "from 100ms to 1m");
    let top = lab.json("sheen top c/client.toml --json --interval 100ms");
    assert_eq!((&top["answered"], top["targets"].as_array().unwrap().len()), (&10.into(), 10));
    up.stop();
    let _up = lab.up("--no-mount");
    assert!(!lab.run("cat c/*.toml").contains("metrics"));
}

impl Lab {
    /// Repeats `script` in the background.
    fn repeat(&self, job: &str, script: &str) -> Running {
        let script = format!("echo started; while {script}; do :; done");
        self.start(
            &format!("env SLURM_JOB_ID={job} bash -c {}", shlex::try_quote(&script).unwrap()),
            "started",
        )
    }

    /// Waits for a report that `wanted` accepts.
    fn top(&self, arguments: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let mut report = Value::Null;
        wait_until("`top` shows it", || {
            report = self.json(&format!("sheen top --json --interval 1s {arguments}"));
            eprintln!("{report}");
            wanted(&report)
        });
        report
    }
}

#[test]
fn top_picks_out_a_noisy_job_and_a_slow_target() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let up = lab.up(&format!("{SMALL} --osts 2 --processes"));
    let number = |value: &Value| value.as_f64().unwrap_or(0.0);
    let leads = |report: &Value, job: &str| {
        report["jobs"][0]["name"] == job && number(&report["jobs"][0]["share"]) > 0.7
    };

    // Every process of these jobs is short-lived, and all use one mount.
    let _quiet = lab.repeat("100", "touch c/mnt/quiet && sleep 0.4");
    let noisy = lab.repeat("200", "mkdir c/mnt/d{1..20} && rmdir c/mnt/d{1..20}");
    let report =
        lab.top("c/mnt", |report| leads(report, "200") && report["jobs"].to_string().contains("\"100\""));
    assert_eq!(report["jobs"][0]["busiest_target"], "MDT0000");
    assert!(report["clients"][0]["name"].as_str().unwrap().ends_with(&format!(":{}", up.child.id())));
    let table = lab.run("sheen top c/mnt --rows 1");
    assert!(table.contains("MOSTLY ON\n200 ") && table.contains("\nand 3 more"), "{table}");
    // `script` gives it a terminal.
    let live = lab.attempt("script -qc 'stty rows 24 cols 80; timeout --foreground -sINT 5 sheen top c/mnt -i 500ms' /dev/null").1;
    assert!(live.matches("\x1b[Hsheen, over").count() > 1 && live.ends_with("\x1b[?1049l"), "{live:?}");
    drop(noisy);

    lab.run("sheen setstripe -c 1 -i 0 c/mnt/0; sheen setstripe -c 1 -i 1 c/mnt/1");
    let writer =
        lab.repeat("$'3\\e[2J'", "dd if=/dev/zero of=c/mnt/1 bs=100k count=205 conv=notrunc status=none");
    let report = lab.top("c/client.toml", |report| leads(report, "3?[2J"));
    assert_eq!(report["jobs"][0]["busiest_target"], "OST0001");
    drop(writer);

    let write =
        |ost| format!("dd if=/dev/zero of=c/mnt/{ost} bs=4k count=500 oflag=dsync conv=notrunc status=none");
    let _writers = [0, 1].map(|ost| lab.repeat("400", &write(ost)));
    let stutter =
        lab.repeat("0", "kill -STOP $(<c/oss1.pid) && sleep 0.3 && kill -CONT $(<c/oss1.pid) && sleep 0.02");
    lab.top("c/mnt", |report| {
        let targets = report["targets"].as_array().unwrap();
        let healthy =
            number(&targets.iter().find(|target| target["name"] == "OST0000").unwrap()["mean_seconds"]);
        targets[0]["name"] == "OST0001"
            && healthy > 0.0
            && number(&targets[0]["mean_seconds"]) > 3.0 * healthy
    });
    drop(stutter);
    lab.run("kill -9 $(cat c/oss1.pid)");
    let report = lab.top("c/mnt", |report| report["answered"] == 3);
    assert_eq!([&report["targets"][0]["name"], &report["targets"][0]["state"]], ["OST0001", "down"]);
}
