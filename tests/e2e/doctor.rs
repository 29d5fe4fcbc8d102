//! `outboard doctor` finds what is wrong, and gives a remedy.

use std::process::Command;

use serde_json::Value;

use crate::harness::{Agent, OUTBOARD, agents, unique_address};
use crate::security::CredentialSet;

pub struct Report(Vec<Value>);

impl Report {
    #[track_caller]
    pub fn of(agent: &str, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        Self::by(Command::new(OUTBOARD), agent, flags, variables)
    }

    /// `command` runs `outboard`.
    #[track_caller]
    pub fn by(mut command: Command, agent: &str, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        command.args(["doctor", "--json", "--bytes", "1m", "--agent", agent]).args(flags);
        let output = command.envs(variables.iter().copied()).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let findings = report["findings"].as_array().unwrap().clone();
        let passed = findings.iter().all(|finding| finding["status"] != "failed");
        assert_eq!((output.status.success(), &report["passed"]), (passed, &passed.into()));
        for finding in &findings {
            let needs_remedy = finding["status"] == "failed" || finding["status"] == "warning";
            assert_eq!(finding["remedy"].is_string(), needs_remedy, "{finding}");
        }
        assert!(!report.to_string().contains("PRIVATE KEY"));
        Self(findings)
    }

    #[track_caller]
    pub fn has(&self, check: &str, status: &str, words: &str) -> &Self {
        let is_it = |finding: &Value| {
            finding["check"] == check && finding["status"] == status && finding.to_string().contains(words)
        };
        assert!(self.0.iter().any(is_it), "no {check} is {status} with {words:?}: {:#?}", self.0);
        self
    }

    /// Checks that each test of what only hardware can confirm has run on `link`, and has not failed.
    #[cfg(any(feature = "doca", feature = "verbs"))]
    #[track_caller]
    pub fn has_tested_the_hardware(&self, link: &str) -> &Self {
        // On a busy machine the exit may be late, which is a warning.
        let exit = self.0.iter().find(|finding| finding["check"] == format!("exit {link}"));
        assert!(exit.is_some_and(|exit| exit["status"] != "failed"), "{:#?}", self.0);
        self.has(&format!("ordering {link}"), "ok", "results were whole")
            .has(&format!("threads {link}"), "ok", "came and went")
            .has(&format!("wake {link}"), "ok", "a barrier after")
            .has(&format!("revocation {link}"), "ok", "could not write")
    }
}

#[test]
fn one_file_holds_the_findings_of_the_host_and_of_its_card() {
    let (agent, folder) = (Agent::start("a0", &[]), tempfile::tempdir().unwrap());
    let [card, both] =
        ["card.json", "both.json"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    Report::of(&unique_address(), &["--output", &card], &[]);
    let printed = Report::of(&agent.address, &["--card-report", &card, "--output", &both], &[]);
    printed.has("card agent", "failed", "systemctl status").has("link shm", "ok", "verified");
    let written = std::fs::read(&both).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&written).unwrap()["findings"], Value::from(printed.0));

    for bad in ["/dev/zero", "/dev/null", "/no/such.json"] {
        let output = Command::new(OUTBOARD)
            .args(["doctor", "--card-report", bad, "--output", &both])
            .output()
            .unwrap();
        assert!(
            !output.status.success() && String::from_utf8(output.stderr).unwrap().contains("is not a report")
        );
    }
    assert_eq!(std::fs::read(&both).unwrap(), written);
}

#[test]
fn a_sound_set_up_passes_with_real_transfers() {
    let agents = agents(2, &["--fabric", "first=tcp,second=tcp"]);
    Report::of(&agents[0].address, &["--peer", &agents[1].address], &[])
        .has("system", "ok", "pages of")
        .has("agent", "ok", "a0 at @")
        .has("link shm", "ok", "8 B to 1 MiB verified")
        .has("fabric first", "ok", "with a1")
        .has("fabric second", "ok", "1 MiB took");
    assert!(agents.iter().all(|agent| agent.figures().bytes_received >= 4 << 20));

    let mut text = Command::new(OUTBOARD);
    let output =
        text.args(["doctor", "--bytes", "8"]).env("OUTBOARD_AGENT", &agents[1].address).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && text.contains("ok      link shm") && text.contains("failures: 0"),
        "{text}"
    );
}

#[test]
fn each_failure_is_named() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "\nwrokers = 2\n").unwrap();
    let variables = [("OUTBOARD_CREDENTIALS", "/no/such.pem"), ("OUTBOARD_RDMA_PORT", "first")];
    Report::of(&unique_address(), &["--config", config.path().to_str().unwrap()], &variables)
        .has("agent", "failed", "systemctl status")
        .has("config", "failed", "wrokers")
        .has("credentials", "failed", "/no/such.pem")
        .has("rdma", "failed", "OUTBOARD_RDMA_PORT");

    let (own, stopped) = (Agent::start("own", &[]), Agent::start("stopped", &[]));
    let (other, keyed) = (Agent::start("other", &["--fabric", "other=tcp"]), CredentialSet::new());
    let keyed = Agent::start("keyed", &["--set", &format!("credentials={}", keyed.file("agent"))]);
    let peers = [&own, &other, &keyed].map(|peer| ["--peer", peer.address.as_str()]).concat();
    Report::of(&own.address, &peers, &[])
        .has("peer", "failed", "own agent")
        .has("peer", "failed", "no fabric is common with other")
        .has("fabric tcp", "failed", "same agent.pem");
    stopped.stop();
    Report::of(&stopped.address, &["--timeout", "50ms"], &[]).has("agent", "failed", "no answer in 50ms");

    let small = Agent::start("small", &["--set", "quota.memory=1M"]);
    Report::of(&small.address, &[], &[]).has("link shm", "failed", "an allreduce of 1 MiB failed");
}

#[test]
fn a_secured_agent_needs_credentials() {
    let cluster = CredentialSet::new();
    let agent = cluster.agent("a0");
    Report::of(&agent.address, &[], &[]).has("agent", "failed", "OUTBOARD_CREDENTIALS");
    Report::of(&agent.address, &[], &[("OUTBOARD_CREDENTIALS", &cluster.file("client"))])
        .has("credentials", "ok", "client")
        .has("link shm", "ok", "verified");
}

#[test]
fn a_slow_way_for_plain_memory_is_explained() {
    let agent = Agent::start("a0", &["--set", "cross_process_copy=false"]);
    Report::of(&agent.address, &[], &[]).has("memory shm", "warning", "cross_process_copy setting");
}
