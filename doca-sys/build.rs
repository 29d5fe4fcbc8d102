//! Binds `include/doca.h`: its types once, and a table of functions for each library.

use std::error::Error;
use std::path::PathBuf;

const HEADER: &str = "include/doca.h";
const EXPERIMENTAL: &str = "doca_pe_set_event_mode|doca_log_.*|doca_rdma_bridge_.*|doca_mmap_get_memrange";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={HEADER}");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    // The header needs only the compiler's own headers, so any target builds without a sysroot.
    let header = || bindgen::builder().header(HEADER).clang_arg("-ffreestanding").prepend_enum_name(false);
    header()
        .allowlist_type("doca_.*|ibv_pd")
        .ignore_functions()
        .generate()?
        .write_to_file(out.join("types.rs"))?;
    let common = "doca_(buf|ctx|dev|devinfo|error|mmap|pe|task)_.*";
    for (name, functions) in [("Common", common), ("Comch", "doca_comch_.*"), ("Dma", "doca_dma_.*")] {
        let table = header()
            .allowlist_function(functions)
            .blocklist_function(EXPERIMENTAL)
            .allowlist_recursively(false);
        let table = table.dynamic_library_name(name).dynamic_link_require_all(true);
        table.generate()?.write_to_file(out.join(format!("{name}.rs")))?;
    }
    let table = header().allowlist_function(EXPERIMENTAL).allowlist_recursively(false);
    table.dynamic_library_name("Experimental").generate()?.write_to_file(out.join("Experimental.rs"))?;
    Ok(())
}
