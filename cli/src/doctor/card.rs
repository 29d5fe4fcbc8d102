//! The checks that belong on the card.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use outboard_transport::link::doca::{self, DocaConfig};
use outboard_transport::verbs::MTU_REMEDY;

use super::report::Checklist;

/// The capabilities that a Comch server may need. NVIDIA's manuals run it as root, and name none.
const CAPABILITIES: &str = "CAP_NET_RAW CAP_NET_ADMIN CAP_SYS_RAWIO";
const UNIT: &str = "outboard-agent.service";

/// Compares the MTUs of the interfaces that a host's packets cross, by the names that a BlueField gives them.
pub fn check_mtus(report: &mut Checklist, root: &Path) {
    for port in 0..2 {
        let names = [
            format!("p{port}"),
            format!("pf{port}hpf"),
            format!("en3f{port}pf{port}sf0"),
            format!("enp3s0f{port}s0"),
            format!("ovsbr{}", port + 1),
        ];
        let mtu = |name: &String| fs::read_to_string(root.join("sys/class/net").join(name).join("mtu")).ok();
        let found: Vec<_> =
            names.iter().filter_map(|name| Some((name, mtu(name)?.trim().to_owned()))).collect();
        let detail = found.iter().map(|(name, mtu)| format!("{name} {mtu}")).collect::<Vec<_>>().join(", ");
        match found.first() {
            None => {}
            Some((_, first)) if found.iter().all(|(_, mtu)| mtu == first) => report.ok("mtu", detail),
            Some(_) => report.warn("mtu", format!("they differ: {detail}"), MTU_REMEDY),
        }
    }
}

/// Starts a Comch server as `user`, with the capabilities that the agent's unit gives it, or else with more.
pub fn check_comch_server(report: &mut Checklist, user: &str) {
    const CHECK: &str = "comch server";
    if !rustix::process::geteuid().is_root() {
        return report.note(CHECK, format!("only root can test it as the user {user}"));
    }
    let unit =
        Command::new("systemctl").args(["show", "--value", "--property=AmbientCapabilities", UNIT]).output();
    let granted = unit.map(|unit| String::from_utf8_lossy(&unit.stdout).into_owned()).unwrap_or_default();
    let Err(error) = serve_as(user, &granted) else {
        return report.ok(CHECK, format!("the user {user} can start one"));
    };
    let remedy = match serve_as(user, CAPABILITIES) {
        Ok(()) => format!(
            "run `systemctl edit {UNIT}`, and under [Service] set both CapabilityBoundingSet and AmbientCapabilities \
             to {CAPABILITIES}"
        ),
        Err(_) => "check OUTBOARD_DOCA_DEVICE, and that the user exists and may open /dev/infiniband; or use the rdma link".into(),
    };
    // The link is optional, and `link doca` on the host fails if the agent is meant to offer it.
    report.warn(CHECK, format!("the user {user} cannot start one: {error:#}"), &remedy);
}

/// Runs [`be_comch_server`] in a child. `capabilities` are written as in a unit file.
fn serve_as(user: &str, capabilities: &str) -> Result<()> {
    let added: String =
        capabilities.to_lowercase().split_whitespace().map(|name| name.replace("cap_", ",+")).collect();
    let mut command = Command::new("setpriv");
    command.args(["--reuid", user, "--regid", user, "--init-groups", "--no-new-privs"]);
    command.args(["--inh-caps", "--ambient-caps"].map(|set| format!("{set}=-all{added}")));
    let output = command.arg(env::current_exe()?).args(["doctor", "--comch-server"]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Starts a Comch server under a name that nobody calls, and stops it.
pub fn be_comch_server() -> Result<()> {
    Ok(doca::try_server(&DocaConfig::from_env(), &format!("outboard-doctor-{}", std::process::id()))?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::report::Severity;

    #[test]
    fn an_interface_that_was_left_at_a_small_mtu_is_named() {
        let (root, mut report) = (tempfile::tempdir().unwrap(), Checklist::new(true));
        for (name, mtu) in
            [("p0", 9000), ("pf0hpf", 1500), ("enp3s0f0s0", 9000), ("p1", 1500), ("ovsbr2", 1500)]
        {
            let folder = root.path().join("sys/class/net").join(name);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("mtu"), format!("{mtu}\n")).unwrap();
        }
        check_mtus(&mut report, root.path());
        let [first, second] = &report.findings[..] else { panic!("{:?}", report.findings) };
        assert!(first.status == Severity::Warning && first.detail.contains("pf0hpf 1500"), "{first:?}");
        assert_eq!(second.status, Severity::Ok);
    }
}
