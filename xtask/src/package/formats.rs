//! Wraps a package's files as a .deb, an .rpm or a tarball.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use super::VERSION;
use super::tree::{Built, fill};
use crate::cross::needed_glibc;
use crate::debian::Arch;
use crate::tools::{run, workspace};

/// One package of one architecture.
pub struct Bundle<'a> {
    pub name: &'a str,
    pub arch: Arch,
    pub revision: &'a str,
    pub built: &'a Built<'a>,
}

impl Bundle<'_> {
    /// The kernel's name for the architecture.
    fn machine(&self) -> &'static str {
        match self.arch {
            Arch::Amd64 => "x86_64",
            Arch::Arm64 => "aarch64",
        }
    }

    /// A scratch folder, and the package's files under `top` in it.
    fn stage(&self, top: &str, libdir: &str) -> Result<(TempDir, PathBuf)> {
        let scratch = TempDir::with_prefix("outboard-package-")?;
        let root = scratch.path().join(top);
        self.built.package(self.name, &root, libdir).map(|()| (scratch, root))
    }

    pub fn deb(&self, folder: &Path) -> Result<PathBuf> {
        let Self { name, arch, revision, .. } = *self;
        let (_scratch, root) = self.stage("root", &format!("lib/{}-linux-gnu", self.machine()))?;
        let glibc = [name, "liboutboard.so"].map(|file| needed_glibc(&self.built.folder.join(file)));
        let (major, minor) =
            glibc.into_iter().try_fold((0, 0), |newest, one| one.map(|one| one.max(newest)))?;
        let values = [("ARCH", arch.name()), ("REVISION", revision), ("GLIBC", &format!("{major}.{minor}"))];
        for entry in fs::read_dir(workspace().join("cross").join(name).join("deb"))? {
            let entry = entry?;
            let mode = if entry.metadata()?.permissions().mode() & 0o100 == 0 { "644" } else { "755" };
            fill(entry.path(), root.join("DEBIAN").join(entry.file_name()), mode, &values)?;
        }
        let file = folder.join(format!("{name}_{VERSION}-{revision}_{}.deb", arch.name()));
        let mut dpkg = Command::new("dpkg-deb");
        run(dpkg
            .args(["--root-owner-group", "-Zzstd", "--build"])
            .args([&root, &file])
            .stdout(Stdio::null()))?;
        Ok(file)
    }

    pub fn rpm(&self, folder: &Path) -> Result<PathBuf> {
        let Self { name, revision, .. } = *self;
        let (scratch, root) = self.stage("root", "lib64")?;
        let spec = scratch.path().join("rpm.spec");
        fill(format!("cross/{name}/rpm.spec"), &spec, "644", &[("REVISION", revision)])?;
        let file = format!("{name}-{VERSION}-{revision}.{}.rpm", self.machine());
        let mut rpmbuild = Command::new("rpmbuild");
        for definition in [
            format!("stage {}", root.display()),
            format!("_topdir {}", scratch.path().display()),
            format!("_dbpath {}/database", scratch.path().display()),
            format!("_rpmdir {}", folder.display()),
            format!("_rpmfilename {file}"),
            "_binary_payload w3.zstdio".into(),
            // The programs keep their symbols.
            "__os_install_post %{nil}".into(),
            "debug_package %{nil}".into(),
            "_build_id_links none".into(),
        ] {
            rpmbuild.args(["--define", &definition]);
        }
        run(rpmbuild.args(["-bb", "--quiet", "--target", self.machine()]).arg(spec).stdout(Stdio::null()))?;
        Ok(folder.join(file))
    }

    pub fn tarball(&self, folder: &Path) -> Result<PathBuf> {
        let top = format!("{}-{VERSION}-{}", self.name, self.machine());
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
