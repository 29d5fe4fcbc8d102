//! Which file goes where, in an installation and in each package.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempDir};

use super::VERSION;
use crate::tools::{read, run, workspace};

/// What Rust's standard library needs of a static link.
const SYSTEM_LIBS: &str = "-lgcc_s -lutil -lrt -lpthread -lm -ldl";

/// What a build has made.
pub struct Built<'a> {
    /// Has the programs and the libraries.
    pub folder: PathBuf,
    pub manual: &'a Manual,
}

/// The man pages, completions and licence notices of both programs, laid out as under `share`.
pub struct Manual(TempDir);

impl Manual {
    /// Has the `outboard` in `folder` write it.
    pub fn new(folder: &Path) -> Result<Self> {
        let share = TempDir::with_prefix("outboard-manual-")?;
        run(Command::new(folder.join("outboard")).arg("manual").arg(share.path()))?;
        let notices = super::notices::third_party_notices(&[])?;
        for documents in super::PACKAGES.map(|name| share.path().join("doc").join(name)) {
            fs::create_dir_all(&documents)?;
            fs::write(documents.join("third-party.txt"), &notices)?;
        }
        Ok(Self(share))
    }
}

/// Copies a file. It replaces one that is in use without harm, and the umask plays no part.
pub fn put(from: impl AsRef<Path>, to: impl AsRef<Path>, mode: &str) -> Result<()> {
    run(Command::new("install")
        .args(["-D", "-T", "--mode", mode])
        .arg(workspace().join(from))
        .arg(to.as_ref()))
}

/// Copies a file, with each `@NAME@` replaced.
pub fn fill(from: impl AsRef<Path>, to: impl AsRef<Path>, mode: &str, values: &[(&str, &str)]) -> Result<()> {
    let text = fs::read_to_string(workspace().join(from))?.replace("@VERSION@", VERSION);
    let filled = NamedTempFile::new()?;
    fs::write(
        &filled,
        values.iter().fold(text, |text, (name, value)| text.replace(&format!("@{name}@"), value)),
    )?;
    put(filled.path(), to, mode)
}

/// The files under a folder, by their paths from it.
pub fn files(folder: &Path) -> Result<Vec<String>> {
    let found = read(Command::new("find").arg(folder).args(["-type", "f", "-printf", "%P\\n"]))?;
    Ok(found.lines().map(Into::into).collect())
}

impl Built<'_> {
    /// A program with its manual and documents.
    pub fn program(&self, name: &str, prefix: &Path) -> Result<()> {
        put(self.folder.join(name), prefix.join("bin").join(name), "755")?;
        let is_its = |file: &&String| file.contains("outboard-agent") == (name == "outboard-agent");
        for file in files(self.manual.0.path())?.iter().filter(is_its) {
            put(self.manual.0.path().join(file), prefix.join("share").join(file), "644")?;
        }
        let documents = prefix.join("share/doc").join(name);
        put("LICENSE", documents.join("copyright"), "644")?;
        for (from, to) in [("docs", ""), ("deploy", "deploy"), ("host-lib/c/examples", "examples")] {
            for file in files(&workspace().join(from))? {
                put(Path::new(from).join(&file), documents.join(to).join(&file), "644")?;
            }
        }
        Ok(())
    }

    /// The MPI layer, and the C library with all that a build system needs. The tree can be moved afterwards.
    pub fn library(&self, prefix: &Path, libdir: &Path) -> Result<()> {
        let (shared, lib) = (self.folder.join("liboutboard.so"), prefix.join(libdir));
        let dynamic = read(Command::new("readelf").arg("--dynamic").arg(&shared).env("LC_ALL", "C"))?;
        let soname = dynamic.lines().find_map(|line| line.split_once("soname: [")?.1.strip_suffix(']'));
        let soname = soname.context("the library has no soname")?;
        let file = format!("{soname}.{VERSION}");
        put(&shared, lib.join(&file), "755")?;
        for (target, link) in [(&*file, soname), (soname, "liboutboard.so")] {
            run(Command::new("ln").args(["-sfn", target]).arg(lib.join(link)))?;
        }
        put(self.folder.join("liboutboard.a"), lib.join("liboutboard.a"), "644")?;
        put(self.folder.join("liboutboard_mpi.so"), lib.join("liboutboard_mpi.so"), "755")?;
        put("host-lib/c/include/outboard.h", prefix.join("include/outboard.h"), "644")?;

        let depth = libdir.components().filter(|part| matches!(part, Component::Normal(_))).count();
        let up = vec![".."; depth].join("/");
        let values = [("SONAME", soname), ("LIBDIR_TO_PREFIX", &up), ("STATIC_LIBS", SYSTEM_LIBS)];
        for (folder, name) in [
            ("pkgconfig", "outboard.pc"),
            ("cmake/outboard", "outboard-config.cmake"),
            ("cmake/outboard", "outboard-config-version.cmake"),
        ] {
            fill(format!("host-lib/c/install/{name}.in"), lib.join(folder).join(name), "644", &values)?;
        }
        Ok(())
    }

    /// The files of a package, as they lie under `/`.
    pub fn package(&self, name: &str, root: &Path, libdir: &str) -> Result<()> {
        run(Command::new("install").arg("--directory").arg(root))?;
        let usr = root.join("usr");
        self.program(name, &usr)?;
        if name == "outboard" {
            return self.library(&usr, libdir.as_ref());
        }
        put("deploy/agent.toml", root.join("etc/outboard/agent.toml"), "644")?;
        put("deploy/outboard-agent.service", usr.join("lib/systemd/system/outboard-agent.service"), "644")?;
        put("cross/outboard-agent/sysusers.conf", usr.join("lib/sysusers.d/outboard.conf"), "644")
    }
}
