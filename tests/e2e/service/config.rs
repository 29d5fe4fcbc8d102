//! `--check-config` gives the verdict that the start would give.

use std::fs;
use std::process::Command;

use crate::deploy::check_config;
use crate::harness::{Agent, OUTBOARD, unique_address};
use crate::operators::complaint;
use crate::security::CredentialSet;

#[test]
fn the_check_refuses_what_the_start_refuses() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, words) in [
        ("pool = \"1000TiB\"\nchunk = \"16M\"", "set a smaller `pool`"),
        ("cores = [1000]", "core 1000"),
        ("listen = [\"/no/such/folder/agent.sock\"]", "folder"),
        ("handover_file = \"/no/such/folder/handover.json\"", "folder"),
        ("listen = [\"/proc/version\"]", "no socket"),
        ("metrics.listen = \"192.0.2.1:9747\"", "192.0.2.1"),
        ("links = [\"rdma\"]\nrdma.device = \"no_such_device\"", "host link rdma"),
        ("[[fabric]]\nkind = \"verbs\"\nrdma.device = \"no_such_device\"", "fabric verbs"),
        ("[fabric]\nkind = \"tcp\"", "[[fabric]]"),
    ] {
        let listen = if text.starts_with("listen") {
            String::new()
        } else {
            format!("listen = [{:?}]", unique_address())
        };
        fs::write(&file, format!("{listen}\n{text}")).unwrap();
        for flag in ["--check-config", "--config"] {
            let error =
                complaint(Command::new(OUTBOARD).args(["agent", "--exit-with-stdin", flag]).arg(file.path()));
            assert!(error.contains(words), "{flag} of {text}: {error}");
        }
    }
}

#[test]
fn the_check_leaves_a_running_agent_alone_and_finds_credentials_beside_the_config() {
    let keys = CredentialSet::new();
    let file = keys.0.path().join("agent.toml");
    fs::write(&file, "credentials = \"agent.pem\"\nlog = \"Warning\"").unwrap();
    let agent = Agent::start("a0", &["--config", file.to_str().unwrap(), "--listen", "tcp://localhost:0"]);
    assert!(agent.address.starts_with("127.0.0.1:"), "{}", agent.address);
    let verdict = check_config(Command::new(OUTBOARD).args(["agent", "--listen", &agent.address]), &file);
    assert!(verdict.ends_with("is valid\n"), "{verdict}");
}
