//! The warning for a job whose ranks on several machines all use one agent.
//!
//! Such a job gets right results, but one card does the work of all, and every rank's data crosses the network to reach
//! it. The usual cause is that the launcher has copied one machine's `OUTBOARD_AGENT` to the others.

use std::collections::HashMap;
use std::sync::Once;

use crate::form::DriverInfo;

/// Warns, at most once in a process, if an agent serves ranks on two machines. `ranks` has each rank's number, machine
/// and agent.
pub(crate) fn warn_if_shared<'a>(mut ranks: impl Iterator<Item = (usize, u64, &'a DriverInfo)>) {
    static WARNED: Once = Once::new();
    let mut first_users = HashMap::new();
    let shared = ranks.find_map(|(rank, machine, agent)| {
        let (first_rank, first_machine) = *first_users.entry(agent.agent).or_insert((rank, machine));
        (machine != first_machine).then_some((first_rank, rank, &agent.name))
    });
    if let Some((first, second, name)) = shared {
        WARNED.call_once(|| {
            crate::warn(format_args!(
                "ranks {first} and {second} are on different machines but both use agent {name}, which is slow; \
                 set OUTBOARD_AGENT on each machine to that machine's own agent"
            ));
        });
    }
}
