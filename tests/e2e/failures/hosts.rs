//! Hosts for a test, which are network namespaces on a bridge. Moving some to another bridge drops their packets
//! silently.

use std::ffi::OsStr;
use std::process::Command;

use crate::harness::{Agent, OUTBOARD, TestProcess};

/// A network namespace, which ends with the process that holds it.
pub struct Namespace(TestProcess);

impl Namespace {
    fn new() -> Self {
        let mut holder = Command::new("unshare");
        let holder =
            TestProcess::start("namespace".into(), holder.args(["--net", "sh", "-c", "echo; exec cat"]));
        holder.read_line();
        Self(holder)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.0.pid())).arg(program);
        command
    }

    fn ip(&self, arguments: &str) {
        assert!(self.command("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
    }
}

pub struct BridgedHosts {
    pub agents: Vec<Agent>,
    pub hosts: Vec<Namespace>,
    switch: Namespace,
    pub folder: tempfile::TempDir,
    settings: &'static [&'static str],
}

impl BridgedHosts {
    /// Each host has an agent with these settings.
    pub fn new(size: usize, settings: &'static [&'static str]) -> Self {
        let (switch, folder) = (Namespace::new(), tempfile::tempdir().unwrap());
        switch.ip("link add main up type bridge");
        switch.ip("link add island up type bridge");
        let hosts: Vec<Namespace> = (0..size).map(|_| Namespace::new()).collect();
        for (index, host) in hosts.iter().enumerate() {
            switch.ip(&format!("link add port{index} type veth peer name eth0 netns {}", host.0.pid()));
            switch.ip(&format!("link set port{index} up master main"));
            host.ip(&format!("address add 10.0.0.{}/24 dev eth0", index + 1));
            host.ip("link set eth0 up");
            host.ip("link set lo up");
        }
        let mut cluster = Self { agents: Vec::new(), hosts, switch, folder, settings };
        cluster.agents = (0..size).map(|host| cluster.start_agent(host)).collect();
        cluster
    }

    pub fn start_agent(&self, host: usize) -> Agent {
        let fabric = format!("tcp@10.0.0.{}:7471", host + 1);
        let socket = format!("{}/a{host}", self.folder.path().display());
        let mut flags = vec!["--listen", &socket, "--fabric", &fabric, "--set", "insecure=true"];
        flags.extend(self.settings.iter().flat_map(|setting| ["--set", setting]));
        Agent::start_with(self.hosts[host].command(OUTBOARD), &format!("a{host}"), &flags)
    }

    pub fn connect(&self, hosts: &[usize], bridge: &str) {
        hosts.iter().for_each(|host| self.switch.ip(&format!("link set port{host} master {bridge}")));
    }
}
