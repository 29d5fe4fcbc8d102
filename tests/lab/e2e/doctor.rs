//! `outboard doctor` on a real verbs device.

use crate::doctor::Report;

#[test]
#[ignore = "needs the lab"]
fn it_shows_the_port_and_tests_the_link_and_the_fabric() {
    let agents = super::agents(2, &[]);
    Report::of(&agents[0].address, &["--peer", &agents[1].address, "--timeout", "5min"], &[])
        .has("rdma port", "note", "rxe0 port 1: RoCE, active")
        .has("link rdma", "ok", "1 MiB verified")
        .has("memory rdma", "ok", "kept registered")
        .has_tested_the_hardware("rdma")
        .has("fabric verbs", "ok", "with a1");
    Report::of(&agents[0].address, &[], &[("OUTBOARD_RDMA_DEVICE", "mlx5_7")])
        .has("rdma", "warning", "mlx5_7")
        .has("link rdma", "failed", "mlx5_7");
}
