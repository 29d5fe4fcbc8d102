//! One throw-away QEMU machine with a Soft-RoCE device. It has no way out: at most one wire to another.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::image::Image;
use crate::debian::Arch;
use crate::tools::{require, run, workspace};

/// One end of the wire between two guests, which is a Unix socket.
#[derive(Clone, Copy)]
pub enum Wire<'a> {
    Listen(&'a Path),
    Connect(&'a Path),
}

/// What to boot.
pub struct Plan<'a> {
    pub arch: Arch,
    /// The guest's addresses are 192.0.2.N and 2001:db8::N.
    pub node: u8,
    pub wire: Option<Wire<'a>>,
    /// Shared for reading and writing under its own name. The script starts in it.
    pub folder: &'a Path,
    /// For `sh`, as root.
    pub script: &'a str,
    /// Whether the script may read the terminal.
    pub interactive: bool,
}

/// A running guest, which is switched off when this is dropped.
pub struct Guest {
    qemu: Child,
    job: TempDir,
}

impl Guest {
    /// Checks that this machine has what a guest of `arch` needs, and makes its image.
    pub fn prepare(arch: Arch) -> Result<Image> {
        let mut needs = vec![(emulator(arch)[0], emulator(arch)[1]), ("cpio", "cpio")];
        if arch == Arch::NATIVE {
            needs.extend([("rdma", "iproute2"), ("/etc/libibverbs.d/rxe.driver", "ibverbs-providers")]);
        }
        require(&needs)?;
        Image::get(arch)
    }

    /// Starts the guest. Its console is this process's output.
    pub fn boot(plan: &Plan<'_>) -> Result<Self> {
        Self::start(plan, None)
    }

    /// Starts a guest that has `root` for its files and systemd for its first process. The script runs as a service.
    pub fn boot_systemd(plan: &Plan<'_>, root: &Path) -> Result<Self> {
        Self::start(plan, Some(root))
    }

    fn start(plan: &Plan<'_>, systemd_root: Option<&Path>) -> Result<Self> {
        let mut image = Self::prepare(plan.arch)?;
        let job = TempDir::with_prefix("outboard-lab-")?;
        if let Some(root) = systemd_root {
            image.root = root.into();
            fs::copy(workspace().join("tests/lab/lab.service"), job.path().join("lab.service"))?;
        }
        let folder = plan.folder.to_str().context("the folder's name is not UTF-8")?;
        fs::write(job.path().join("folder"), folder)?;
        fs::write(job.path().join("node"), plan.node.to_string())?;
        fs::write(
            job.path().join("command"),
            format!("cd {}\n{}\n", shlex::try_quote(folder)?, plan.script),
        )?;

        // The kernel unpacks archives that lie end to end.
        let initrd = File::create(job.path().join("initrd"))?;
        for (files, under) in [("find .", image.initrd), ("echo init", workspace().join("tests/lab"))] {
            let pack = format!("{files} | cpio --quiet --create --format newc --owner 0:0");
            run(Command::new("sh").args(["-c", &pack]).current_dir(under).stdout(initrd.try_clone()?))?;
        }

        let (machine, console) = match plan.arch {
            Arch::Amd64 => (["-machine", "pc", "-cpu", "max"], "ttyS0"),
            // The core of BlueField-1 and -2, which traps anything newer than Armv8.0.
            Arch::Arm64 => (["-machine", "virt", "-cpu", "cortex-a72"], "ttyAMA0"),
        };
        let mut qemu = Command::new(emulator(plan.arch)[0]);
        // Not KVM: it needs rights, and where it is nested it can be present and still hang.
        qemu.args(machine).args(["-accel", "tcg,thread=multi", "-smp", "2", "-m", "3G", "-nodefaults"]);
        qemu.args(["-no-reboot", "-display", "none", "-serial", "stdio"]);
        qemu.arg("-kernel").arg(image.kernel).arg("-initrd").arg(job.path().join("initrd"));
        // The kernel distrusts an emulated TSC, and would make every reading of the clock a system call.
        let options = "loglevel=1 panic=-1 mitigations=off tsc=reliable init_on_alloc=0";
        qemu.args(["-append", &format!("console={console} {options}")]);
        for (tag, path, access) in
            [("root", &*image.root, "on"), ("folder", plan.folder, "off"), ("job", job.path(), "off")]
        {
            let options = format!("mount_tag={tag},readonly={access},security_model=none,multidevs=remap");
            qemu.args(["-virtfs", &format!("local,path={},{options}", option_value(path))]);
        }
        if let Some(wire @ (Wire::Listen(socket) | Wire::Connect(socket))) = plan.wire {
            let server = if matches!(wire, Wire::Listen(_)) { "on" } else { "off" };
            let socket = option_value(socket);
            qemu.args([
                "-netdev",
                &format!("stream,id=wire,server={server},addr.type=unix,addr.path={socket}"),
            ]);
            let mac = format!("52:54:00:00:00:{:02x}", plan.node);
            qemu.args(["-device", &format!("virtio-net-pci,netdev=wire,romfile=,mac={mac}")]);
        }
        if !(plan.interactive && io::stdin().is_terminal()) {
            qemu.stdin(Stdio::null());
        }
        let mut guest = Self { qemu: qemu.spawn().context("cannot start QEMU")?, job };
        if let Some(Wire::Listen(socket)) = plan.wire {
            while !socket.exists() {
                ensure!(guest.qemu.try_wait()?.is_none(), "QEMU ended before it made the wire");
                sleep(Duration::from_millis(50));
            }
        }
        Ok(guest)
    }

    /// Waits for the script's exit status.
    pub fn wait(mut self, limit: Duration) -> Result<u8> {
        let start = Instant::now();
        while self.qemu.try_wait()?.is_none() {
            ensure!(start.elapsed() < limit, "the guest was still running after {} s", limit.as_secs());
            sleep(Duration::from_millis(100));
        }
        let status = fs::read_to_string(self.job.path().join("status"));
        Ok(status.context("the guest stopped before its command ended")?.trim().parse()?)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

/// The emulator, and its Debian package.
fn emulator(arch: Arch) -> [&'static str; 2] {
    match arch {
        Arch::Amd64 => ["qemu-system-x86_64", "qemu-system-x86"],
        Arch::Arm64 => ["qemu-system-aarch64", "qemu-system-arm"],
    }
}

/// In QEMU's options a comma is written twice.
fn option_value(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}
