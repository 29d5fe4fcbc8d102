//! `outboard compare` on two fabrics.

use super::SETTINGS;
use super::cable::device_count;
use crate::compare::{WorkFolder, finish, verified_counts};

#[test]
#[ignore = "needs the lab"]
fn long_one_run_sets_tcp_against_verbs_and_says_that_it_is_emulated() {
    let (folder, before) = (WorkFolder::new(), device_count("rxe0", "rcvd_pkts"));
    let words = "compare allreduce --out r --fabric tcp,verbs,infiniband --progress host,offload --sizes 32K --iters 1 --repeats 1";
    let text =
        finish(folder.outboard(words).args(SETTINGS.iter().flat_map(|setting| ["--agent-set", setting])), 0);
    assert!(text.contains("verbs against tcp"), "{text}");
    let ran = ["host/tcp 1", "offload/tcp 1", "host/verbs 1", "offload/verbs 1"];
    assert_eq!(
        verified_counts(&folder.run("r")),
        [&ran[..], &["host/infiniband 0", "offload/infiniband 0"]].concat(),
        "{text}"
    );
    // Two variants run it eight times, and both ranks send eight packets or more each time.
    assert!(device_count("rxe0", "rcvd_pkts") - before >= 2 * 8 * 2 * 8);
    let page = folder.read("r/report.html");
    assert!(page.contains("<b>Emulated.</b>") && page.contains("RDMA is done in software"), "{text}");
}
