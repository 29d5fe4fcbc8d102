//! Finds the MPI layer's file, and preloads it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const FILE_NAME: &str = "liboutboard_mpi.so";

#[derive(clap::Args)]
pub struct LayerArgs {
    /// The MPI layer [default: the liboutboard_mpi.so that was built or installed with this program].
    #[arg(long, env = "OUTBOARD_MPI_LAYER", value_name = "FILE")]
    mpi_layer: Option<PathBuf>,
}

impl LayerArgs {
    /// Whether the user has named the file.
    pub fn is_given(&self) -> bool {
        self.mpi_layer.is_some()
    }

    /// The layer's absolute path.
    pub fn file(&self) -> Result<PathBuf> {
        let file = self.mpi_layer.clone().map_or_else(installed, Ok)?;
        let file = std::path::absolute(&file).with_context(|| format!("cannot use {}", file.display()))?;
        ensure!(
            file.is_file(),
            "cannot use {} as the MPI layer, since there is no such file",
            file.display()
        );
        ensure!(
            !file.to_string_lossy().contains([' ', ':']),
            "LD_PRELOAD cannot name {}, whose path has a space or a colon; make a link to it elsewhere, and give that \
             in --mpi-layer",
            file.display()
        );
        Ok(file)
    }
}

/// Looks in the build folder, and in the library folders of a wheel, an .rpm and a .deb.
fn installed() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let folders = [".", "../lib", "../lib64", &format!("../lib/{}-linux-gnu", env::consts::ARCH)];
    let mut files = folders.into_iter().map(|folder| program.with_file_name(folder).join(FILE_NAME));
    files.find_map(|file| file.canonicalize().ok()).with_context(|| {
        format!(
            "there is no {FILE_NAME} beside {} or in its library folder; build it with `cargo build --release`, and \
             name it in --mpi-layer",
            program.display()
        )
    })
}

/// The value of `LD_PRELOAD` that adds the layer to what is preloaded already.
pub fn preload_list(layer: &Path) -> OsString {
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(layer);
    list
}
