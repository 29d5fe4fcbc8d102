//! The PyTorch part of `cargo xtask peers`: the backend beside gloo.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::programs::Programs;
use super::table::{Point, Rows, Target};
use super::{OURS, Plan};
use crate::python::{Environment, Profile};
use crate::tools::workspace;

const GLOO: &str = "gloo";
const LINEAR: &str = "linear:ddp:30";
const MODELS: &str = "resnet18:ddp:10 resnet18:fsdp2:10 distilgpt2:ddp:5 distilgpt2:fsdp2:5";
/// Two backends add in different orders, and may differ in the last bits of a loss.
const LOSS_TOLERANCE: f64 = 1e-4;

pub fn plan(plan: &mut Plan) -> Result<()> {
    let environment = Environment::conda_forge()?.with(Profile::Release)?;
    // The ranks have no network, so the model is fetched first.
    let fetch = "from outboard.torch.demo.models import distilgpt2; distilgpt2(1)";
    crate::tools::run(std::process::Command::new(environment.python()).args(["-c", fetch]))?;
    let mut add = |backend: &str, setting: &str, launch: &str, cases: &str| {
        let mut command = Programs::command(&environment.program("outboard"), &format!("run -n 2 {launch}"));
        command.arg(environment.python()).arg(workspace().join("host-lib/python/benches/beside_gloo.py"));
        command
            .arg(backend)
            .args(cases.split(' '))
            .env("GLOO_SOCKET_IFNAME", "lo")
            .env("HF_HUB_OFFLINE", "1");
        plan.add(backend, setting, command);
    };
    for cases in [LINEAR, MODELS, "collectives cpu"] {
        add(GLOO, "torch", "--", cases);
        add(OURS, "torch", "--", cases);
        if cases == LINEAR {
            add(OURS, "torch over tcp", "--agents 2 --", cases);
            for backend in [GLOO, OURS, "none"] {
                let setting = if backend == "none" { "torch alone" } else { "torch with a card" };
                add(backend, setting, "--agents 2 --agent-set cores=[1] -- taskset -c 0", cases);
            }
        }
    }
    Ok(())
}

/// Fails unless every run of a model has the loss curve of gloo's first.
pub fn check_losses(rows: &[Value]) -> Result<()> {
    let curve = |row: &Value| serde_json::from_value::<Vec<f64>>(row["losses"].clone()).ok();
    let curves = || rows.iter().filter(|row| row["who"] != "none").filter_map(|row| Some((row, curve(row)?)));
    for (row, losses) in curves() {
        let (_, first) =
            curves().find(|(other, _)| other["collective"] == row["collective"]).expect("it finds `row`");
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= LOSS_TOLERANCE * a.abs();
        ensure!(
            first.len() == losses.len() && first.iter().zip(&losses).all(is_close),
            "{row} differs from {first:?}"
        );
    }
    Ok(())
}

pub fn print(rows: &Rows<'_>) {
    let contest = |case: &str, settings, point, times| {
        rows.contest(case, settings, point, "time_us", Target::Times(times))
    };
    let linear = Point("linear ddp", 0);
    contest("DDP step, one agent", ["torch"; 2], linear, 1.6);
    contest("DDP step, two agents over TCP", ["torch", "torch over tcp"], linear, 1.3);
    contest("DDP step, agents on a core of their own", ["torch with a card"; 2], linear, 1.0);
    contest("The same, beside no communication", ["torch alone", "torch with a card"], linear, 1.0 / 1.1);
    let [overlapped, blocking] = ["cpu", "blocking cpu"].map(|name| Point(name, 25 << 20));
    contest("A rank's CPU time, overlapped allreduce 25 MiB", ["torch"; 2], overlapped, 100.0);
    contest("The same, blocking", ["torch"; 2], blocking, 100.0);
    let mut listed = vec![linear, overlapped, blocking];
    for row in rows.0.iter().filter(|row| row["setting"] == "torch") {
        let point = Point(row["collective"].as_str().unwrap_or_default(), row["bytes"].as_u64().unwrap_or(0));
        if !listed.contains(&point) {
            listed.push(point);
            let size = if point.1 == 0 { "step".into() } else { format!("{} B", point.1) };
            contest(&format!("torch, {} {size}", point.0), ["torch"; 2], point, 1.0);
        }
    }
}
