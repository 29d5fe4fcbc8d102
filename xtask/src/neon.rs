//! Checks in the aarch64 agent's disassembly that the kernels are vector code, which emulation cannot show by speed.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::cross::Toolchain;
use crate::tools::read;

/// NEON cannot multiply 64-bit integers.
const SCALAR_KERNELS: usize = 1;
const ARRANGEMENTS: [&str; 4] = [".16b", ".8h", ".4s", ".2d"];
const FUSED: [&str; 6] = ["fmla", "fmls", "fmadd", "fmsub", "fnmadd", "fnmsub"];

pub fn check() -> Result<()> {
    // The kernels are optimised in every profile.
    let agent = Toolchain::find(false)?.build()?.join("outboard-agent");
    let mut objdump = Command::new("aarch64-linux-gnu-objdump");
    let text = read(objdump.args(["--disassemble", "--demangle", "--no-show-raw-insn"]).arg(agent))?;
    let is_kernel = |function: &&str| function.lines().next().is_some_and(|name| name.contains("arm::neon"));
    let kernels: Vec<&str> = text.split("\n\n").filter(is_kernel).collect();
    let is_scalar = |kernel: &&&str| !ARRANGEMENTS.iter().any(|arrangement| kernel.contains(arrangement));
    let (all, scalar) = (kernels.len(), kernels.iter().filter(is_scalar).count());
    println!("{} of {all} NEON kernels compute in vector registers", all - scalar);
    ensure!(
        all > SCALAR_KERNELS && scalar <= SCALAR_KERNELS,
        "{scalar} of {all} kernels are not vector code"
    );
    let mut instructions =
        kernels.iter().flat_map(|kernel| kernel.lines()).filter_map(|line| line.split('\t').nth(1));
    ensure!(!instructions.any(|name| FUSED.contains(&name)), "a kernel has a fused multiply-add");
    Ok(())
}
