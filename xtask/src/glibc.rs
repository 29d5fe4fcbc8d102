//! The oldest glibc that the packages and the wheels run on: a tree with it to link against, and the check of the result.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::debian::Arch;
use crate::tools::{cached, create_conda, read, run};

/// The glibc of EL8. Those of SLES 15 SP3 and of the BlueField images are newer.
pub const OLDEST: (u32, u32) = (2, 28);
/// The newest symbols in the `libgcc_s` of EL8.
const OLDEST_LIBGCC: (u32, u32) = (7, 0);

/// A tree with the headers and libraries of the oldest glibc, and a `libgcc_s` that works with it.
pub fn sysroot(arch: Arch) -> Result<PathBuf> {
    let platform = if arch == Arch::Amd64 { "linux-64" } else { "linux-aarch64" };
    let packages =
        [format!("sysroot_{platform}={}.{}", OLDEST.0, OLDEST.1), format!("libgcc-devel_{platform}")];
    let triple = format!("{}-conda-linux-gnu", arch.machine());
    let sysroot = Path::new(&triple).join("sysroot");
    let prefix = cached(&format!("glibc-{}", arch.name()), &packages, |prefix| {
        create_conda(prefix, &packages)?;
        let gcc =
            fs::read_dir(prefix.join("lib/gcc").join(&triple))?.next().context("there is no libgcc")??.path();
        let libraries = ["libgcc_s.so", "libgcc_s.so.1"].map(|name| gcc.join(name));
        run(Command::new("cp").args(libraries).arg(prefix.join(&sysroot).join("usr/lib64")))
    })?;
    Ok(prefix.join(sysroot))
}

/// Fails if a program or library, of any architecture, could not be loaded with the oldest glibc.
pub fn check(file: &Path) -> Result<()> {
    let symbols = read(Command::new("readelf").args(["--dyn-syms", "--wide"]).arg(file).env("LC_ALL", "C"))?;
    let too_new: Vec<&str> = symbols.lines().filter_map(too_new).collect();
    let (major, minor) = OLDEST;
    ensure!(
        too_new.is_empty(),
        "{} needs {}, which glibc {major}.{minor} lacks",
        file.display(),
        too_new.join(", ")
    );
    Ok(())
}

/// The symbol in a line of `readelf --dyn-syms`, if the file needs it and the oldest glibc lacks it.
fn too_new(line: &str) -> Option<&str> {
    let [_, _, _, _, binding, _, "UND", symbol, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    // The linker lets a library use a symbol that it has not found anywhere. Such a symbol has no version.
    let Some((_, version)) = symbol.split_once('@') else { return (binding != "WEAK").then_some(symbol) };
    let (library, number) = version.split_once('_')?;
    let mut numbers = number.split('.').map(|number| number.parse().unwrap_or(u32::MAX));
    let needed = (numbers.next()?, numbers.next()?);
    (needed > if library == "GCC" { OLDEST_LIBGCC } else { OLDEST }).then_some(symbol)
}

#[cfg(test)]
mod tests {
    #[test]
    fn symbols_that_the_oldest_glibc_lacks_are_found() {
        for (rest, is_too_new) in [
            ("GLOBAL DEFAULT UND pipe2@GLIBC_2.9 (4)", false),
            ("GLOBAL DEFAULT UND statx@GLIBC_2.28 (5)", false),
            ("GLOBAL DEFAULT UND dlsym@GLIBC_2.34 (2)", true),
            ("GLOBAL DEFAULT UND _Unwind_Resume@GCC_3.0 (3)", false),
            ("GLOBAL DEFAULT UND __truncsfhf2@GCC_12.0.0 (6)", true),
            ("GLOBAL DEFAULT UND gettid", true),
            ("WEAK DEFAULT UND gettid", false),
            ("GLOBAL DEFAULT 14 outboard_version", false),
        ] {
            let line = format!("     7: 0000000000000000     0 FUNC    {rest}");
            assert_eq!(super::too_new(&line).is_some(), is_too_new, "{rest}");
        }
    }
}
