//! Wraps a package's files as a .deb, an .rpm or a tarball.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::Result;
use tempfile::TempDir;

use super::tree::{Built, fill};
use super::{VERSION, symbols};
use crate::debian::Arch;
use crate::glibc;
use crate::tools::{run, workspace};

/// The folder in `cross` with the templates of the packages of debug information.
const DEBUG_TEMPLATES: &str = "debug";

/// One package of one architecture.
pub struct Bundle<'a> {
    pub name: &'a str,
    pub arch: Arch,
    pub revision: &'a str,
    pub built: &'a Built<'a>,
}

/// Whoever builds the .deb files, from the variables that Debian's own tools read. The default address is one that cannot
/// exist, because the project has none and the field must have one.
fn maintainer() -> String {
    let variable =
        |name, default: &str| env::var(name).ok().filter(|text| !text.is_empty()).unwrap_or(default.into());
    match variable("DEBEMAIL", "packages@outboard.invalid") {
        whole if whole.contains('<') => whole,
        address => format!("{} <{address}>", variable("DEBFULLNAME", "The outboard project")),
    }
}

impl Bundle<'_> {
    /// A scratch folder, and the package's files under `top` in it.
    fn stage(&self, top: &str, libdir: &str) -> Result<(TempDir, PathBuf)> {
        let scratch = TempDir::with_prefix("outboard-package-")?;
        let root = scratch.path().join(top);
        self.built.package(self.name, &root, libdir).map(|()| (scratch, root))
    }

    /// A scratch folder, and two trees in it: the package's, and that of its debug information.
    fn stage_apart(&self, libdir: &str) -> Result<(TempDir, PathBuf, PathBuf)> {
        let (scratch, root) = self.stage("root", libdir)?;
        let debug_root = scratch.path().join("debug");
        symbols::split(self.arch, &root, &debug_root).map(|()| (scratch, root, debug_root))
    }

    fn fill(&self, template: &Path, to: &Path) -> Result<()> {
        let glibc = format!("{}.{}", glibc::OLDEST.0, glibc::OLDEST.1);
        let values = [
            ("NAME", self.name),
            ("ARCH", self.arch.name()),
            ("REVISION", self.revision),
            ("GLIBC", &glibc),
            ("MAINTAINER", &maintainer()),
        ];
        let mode = if template.metadata()?.permissions().mode() & 0o100 == 0 { "644" } else { "755" };
        fill(template, to, mode, &values)
    }

    /// Writes the .deb, and the one with its debug information.
    pub fn debs(&self, folder: &Path) -> Result<[PathBuf; 2]> {
        let Self { name, arch, revision, .. } = *self;
        let (_scratch, root, debug_root) = self.stage_apart(&format!("lib/{}-linux-gnu", arch.machine()))?;
        let write = |templates: &str, root: &Path, suffix: &str| -> Result<PathBuf> {
            for entry in fs::read_dir(workspace().join("cross").join(templates).join("deb"))? {
                let entry = entry?;
                self.fill(&entry.path(), &root.join("DEBIAN").join(entry.file_name()))?;
            }
            let file = folder.join(format!("{name}{suffix}_{VERSION}-{revision}_{}.deb", arch.name()));
            let mut dpkg = Command::new("dpkg-deb");
            run(dpkg
                .args(["--root-owner-group", "-Zzstd", "--build"])
                .args([root, &file])
                .stdout(Stdio::null()))?;
            Ok(file)
        };
        Ok([write(name, &root, "")?, write(DEBUG_TEMPLATES, &debug_root, "-dbgsym")?])
    }

    /// Writes the .rpm, and the one with its debug information.
    pub fn rpms(&self, folder: &Path) -> Result<[PathBuf; 2]> {
        let Self { name, arch, revision, .. } = *self;
        let (scratch, root, debug_root) = self.stage_apart("lib64")?;
        let write = |templates: &str, root: &Path, suffix: &str| -> Result<PathBuf> {
            let spec = scratch.path().join("rpm.spec");
            self.fill(&workspace().join("cross").join(templates).join("rpm.spec"), &spec)?;
            let file = format!("{name}{suffix}-{VERSION}-{revision}.{}.rpm", arch.machine());
            let mut rpmbuild = Command::new("rpmbuild");
            for definition in [
                format!("stage {}", root.display()),
                format!("_topdir {}", scratch.path().display()),
                format!("_dbpath {}/database", scratch.path().display()),
                format!("_rpmdir {}", folder.display()),
                format!("_rpmfilename {file}"),
                // Not every rpm on a system with the oldest glibc can read zstd.
                "_binary_payload w3.gzdio".into(),
                // The files are already as they are to be installed.
                "__os_install_post %{nil}".into(),
                "debug_package %{nil}".into(),
                "_build_id_links none".into(),
            ] {
                rpmbuild.args(["--define", &definition]);
            }
            run(rpmbuild
                .args(["-bb", "--quiet", "--target", arch.machine()])
                .arg(spec)
                .stdout(Stdio::null()))?;
            Ok(folder.join(file))
        };
        Ok([write(name, &root, "")?, write(DEBUG_TEMPLATES, &debug_root, "-debuginfo")?])
    }

    /// Writes the tarball. It can be unpacked anywhere, so its files keep their debug information.
    pub fn tarball(&self, folder: &Path) -> Result<PathBuf> {
        let top = format!("{}-{VERSION}-{}", self.name, self.arch.machine());
        let (scratch, _) = self.stage(&top, "lib")?;
        let file = folder.join(format!("{top}.tar.gz"));
        let mut tar = Command::new("tar");
        tar.args([
            "--create",
            "--use-compress-program=gzip -3",
            "--owner=0",
            "--group=0",
            "--sort=name",
            "--file",
        ]);
        run(tar.arg(&file).arg("--directory").arg(scratch.path()).arg(top))?;
        Ok(file)
    }
}
