//! The files in `deploy/`, with a real Prometheus. `cargo xtask ci prometheus` runs these.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::{NAME, get, items, monitored, printed, with_a_slow_rank};
use crate::harness::{TestProcess, eventually};

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(source(path)).unwrap()
}

fn metrics_in(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("outboard_"))
        .collect()
}

#[test]
#[ignore = "needs Prometheus"]
fn every_alert_has_a_test_that_passes() {
    let promtool = |args: [&str; 3]| {
        printed(Command::new("promtool").args(args).current_dir(source("deploy/prometheus")))
    };
    promtool(["check", "config", "prometheus.yml"]);
    promtool(["test", "rules", "alerts.test.yml"]);
    let (rules, tests) = (read("deploy/prometheus/alerts.yml"), read("deploy/prometheus/alerts.test.yml"));
    let alerts: Vec<&str> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(alerts.len() > 5);
    for alert in alerts {
        assert!(tests.contains(&format!("alertname: {alert}\n")), "{alert} has no test");
        assert!(read("docs/monitoring.md").contains(alert), "{alert} is not documented");
    }
}

/// Stands in for the kernel's files of an RDMA port.
fn lay_out_a_port(sysfs: &Path) {
    for (file, text) in [
        ("hw_counters/local_ack_timeout_err", "3\n"),
        ("hw_counters/rp_cnp_handled", "70\n"),
        ("hw_counters/lifespan", "12\n"),
        ("counters/port_xmit_data", "1000\n"),
        ("counters/symbol_error", "N/A (no PMA)\n"),
    ] {
        let file = sysfs.join("class/infiniband/mlx5_0/ports/1").join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
}

/// Runs with the shipped config, but for its pace and its targets. Returns the server and its address.
fn start(folder: &Path, targets: &[String]) -> (TestProcess, String) {
    let config = read("deploy/prometheus/prometheus.yml").replace("15s", "1s").replace("10s", "1s");
    fs::write(folder.join("prometheus.yml"), config).unwrap();
    fs::write(folder.join("alerts.yml"), read("deploy/prometheus/alerts.yml")).unwrap();
    fs::write(folder.join("agents.yml"), json!([{ "targets": targets }]).to_string()).unwrap();
    let script = "exec prometheus --config.file=prometheus.yml --storage.tsdb.path=data \
                  --web.listen-address=127.0.0.1:0 2>&1";
    let server =
        TestProcess::start("prometheus".into(), Command::new("sh").args(["-c", script]).current_dir(folder));
    let line =
        std::iter::repeat_with(|| server.read_line()).find(|line| line.contains("\"Listening on\"")).unwrap();
    let address = line.split_once("address=").unwrap().1.split(' ').next().unwrap().to_string();
    eventually("Prometheus is ready", || get(&address, "/-/ready").0 == 200);
    (server, address)
}

#[test]
#[ignore = "needs Prometheus"]
fn every_query_of_the_dashboard_has_data_and_finds_the_slow_rank() {
    let folder = tempfile::tempdir().unwrap();
    lay_out_a_port(folder.path());
    let (agents, targets) = monitored(3, &["--set", &format!("metrics.sysfs={}", folder.path().display())]);
    let _job = with_a_slow_rank(&agents, 5, 4);
    let (_server, address) = start(folder.path(), &targets);
    let api = |path: &str| {
        let (status, body) = get(&address, &format!("/api/v1/{path}"));
        assert_eq!(status, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    };
    let query = |expression: &str| {
        let expression = expression.replace("$__rate_interval", "1m").replace("$instance", ".*");
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        items(&api(&format!("query?query={encoded}"))["result"]).to_vec()
    };
    eventually("each agent has been scraped a few times", || {
        query("count_over_time(outboard_operations_total{collective='allreduce'}[5m]) >= 4").len() == 3
    });

    let dashboard: Value = serde_json::from_str(&read("deploy/grafana/outboard.json")).unwrap();
    let panels = items(&dashboard["panels"]).iter().filter(|panel| panel["type"] != "row");
    for (panel, target) in
        panels.flat_map(|panel| items(&panel["targets"]).iter().map(move |target| (panel, target)))
    {
        let value = |series: &Value| series["value"][1].as_str().unwrap().parse::<f64>().unwrap();
        let mut series = Vec::new();
        // A scrape that times out leaves no data until the next.
        eventually(&format!("{} has data", panel["title"]), || {
            series = query(target["expr"].as_str().unwrap());
            series.retain(|series| value(series).is_finite());
            !series.is_empty() && query("up == 0").is_empty()
        });
        series.sort_by(|a, b| value(b).total_cmp(&value(a)));
        for label in target["legendFormat"].as_str().unwrap().split("{{").skip(1) {
            let label = label.split_once("}}").unwrap().0;
            assert!(series[0]["metric"][label].is_string(), "{} has no label {label}", panel["title"]);
        }
        let worst = &series[0]["metric"];
        match panel["title"].as_str().unwrap() {
            "Late ranks" => assert_eq!(json!([worst["rank"], worst["job_name"]]), json!(["4", NAME])),
            "Late nodes" => assert_eq!(worst["instance"], targets[1]),
            _ => {}
        }
    }
    assert_eq!(
        items(&dashboard["panels"])
            .iter()
            .filter(|p| p["title"] == "Late ranks" || p["title"] == "Late nodes")
            .count(),
        2
    );
    eventually("the port has events", || {
        query("count by (event) (outboard_rdma_port_events_total)").len() == 3
    });

    let page = get(&targets[1], "/metrics").1;
    fs::write(folder.path().join("page"), &page).unwrap();
    printed(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(File::open(folder.path().join("page")).unwrap()),
    );
    let published: BTreeSet<&str> =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    assert!(metrics_in(&read("deploy/prometheus/alerts.yml")).is_subset(&published));
    assert_eq!(published.difference(&metrics_in(&read("docs/monitoring.md"))).next(), None);
    eventually("every rule has been evaluated", || {
        items(&api("rules")["groups"][0]["rules"]).iter().all(|rule| rule["health"] == "ok")
    });

    drop(agents);
    eventually("every agent is down", || query("up == 0").len() == 3);
    for tile in items(&dashboard["panels"]).iter().filter(|panel| panel["type"] == "stat") {
        let (title, target, style) = (&tile["title"], &tile["targets"][0], &tile["fieldConfig"]["defaults"]);
        // With a range query, a tile would show the last value from before the agents went down.
        assert_eq!(target["instant"], true, "{title}");
        assert_eq!(
            style["mappings"][0]["options"]["result"]["color"], "text",
            "{title} is green without data"
        );
        if title == "Agents working" || title == "Agents down" {
            let value: f64 =
                query(target["expr"].as_str().unwrap())[0]["value"][1].as_str().unwrap().parse().unwrap();
            let is_reached = |step: &&Value| step["value"].as_f64().is_none_or(|from| from <= value);
            assert_eq!(
                items(&style["thresholds"]["steps"]).iter().rfind(is_reached).unwrap()["color"],
                "red",
                "{title}"
            );
        }
    }
}
