//! What the agent does differently on a BlueField, and about its adapters.

use std::fs;
use std::path::Path;
use std::time::Duration;

use outboard_transport::verbs;

/// How often the RDMA devices are checked, since nothing else reads the events of an idle one.
const DEVICE_CHECK_PERIOD: Duration = Duration::from_millis(500);

/// The product and the image, if the files under `root` are those of a BlueField's Arm side.
pub fn identify(root: &Path) -> Option<String> {
    let read = |file: &str| fs::read_to_string(root.join(file)).unwrap_or_default().trim().to_owned();
    let [product, image] = ["sys/class/dmi/id/product_name", "etc/mlnx-release"].map(read);
    (product.contains("BlueField") || !image.is_empty()).then(|| [product, image].join(" ").trim().into())
}

/// The number of workers if the config gives none. A card's cores have no other work, so each gets a thread, whereas a
/// host's belong to the ranks. `pinned` is the length of the config's `cores`, and `available` the cores of the process.
pub(crate) fn default_workers(root: &Path, pinned: usize, available: usize) -> usize {
    let cores = if pinned == 0 { available } else { pinned };
    identify(root).map_or(0, |_| cores.saturating_sub(1))
}

/// Ends when an RDMA device has failed, as after a restart of its driver. Every key and queue pair has gone with it, so
/// the agent exits, and its service manager starts one that opens the device anew.
pub(crate) async fn device_failure() -> anyhow::Error {
    if verbs::ports_in_use().is_empty() {
        return std::future::pending().await;
    }
    loop {
        tokio::time::sleep(DEVICE_CHECK_PERIOD).await;
        if let Err(error) = verbs::check_devices() {
            return anyhow::anyhow!("{error}; start the agent again once the device is back");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_s_agent_uses_its_cores_and_a_host_s_does_not() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(default_workers(root.path(), 0, 64), 0);
        fs::create_dir(root.path().join("etc")).unwrap();
        fs::write(root.path().join("etc/mlnx-release"), "bf-bundle-2.9.1\n").unwrap();
        let cases = [(0, 8), (0, 16), (0, 1), (3, 16)];
        assert_eq!(
            cases.map(|(pinned, available)| default_workers(root.path(), pinned, available)),
            [7, 15, 0, 2]
        );
    }
}
