//! Says which way plain memory takes to the agent, and why that is a slow way if it is.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use outboard_proto::{Access, format_bytes};

use super::userfaultfd::Userfaultfd;
use crate::session::Session;
use crate::{Context, lock};

/// How a context's plain memory reaches its agent, for `outboard doctor` and the MPI layer's report.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The way that the memory takes and, if a faster one is closed, the cause.
    pub route: String,
    /// What would make it faster, if it takes a slow way.
    pub remedy: Option<&'static str>,
    /// The buffers that found a registration in the cache.
    pub hits: u64,
    /// The buffers that were registered with a device.
    pub registrations: u64,
    /// The buffers that came back, but for whose pages the kernel could not vouch.
    pub unwatchable: u64,
    /// How often a range that came back was given huge pages, or had them already.
    pub huge_page_ranges: u64,
    /// The bytes that idle cached registrations pin.
    pub cached_bytes: u64,
}

impl Context {
    /// Describes how plain memory reaches the agent. In the `host` and `thread` modes it is `None` until a team has
    /// formed.
    #[doc(hidden)]
    pub fn memory_report(&self) -> Option<MemoryReport> {
        let session = self.0.first_session().ok()??;
        let (counters, (route, remedy)) = (&session.cache.counters, route(&session));
        Some(MemoryReport {
            route,
            remedy,
            hits: counters.hits.load(Relaxed),
            registrations: counters.registrations.load(Relaxed),
            unwatchable: counters.unwatchable.load(Relaxed),
            huge_page_ranges: counters.huge_page_ranges.load(Relaxed),
            cached_bytes: lock(&session.cache.state).idle_bytes(),
        })
    }
}

fn route(session: &Session) -> (String, Option<&'static str>) {
    let (cache, turn_on) = (&session.cache, Some("set OUTBOARD_MEMORY_CACHE=1"));
    let (by_kernel, each_call) = ("copied by the agent through the kernel", "registered for each call");
    match (session.link.plain_access(), cache.limit_bytes) {
        (Err(cause), _) => (
            format!("copied by the rank through library buffers, because {cause}"),
            Some("keep large data in library buffers, or set OUTBOARD_MPI_HEAP=1 for an MPI program"),
        ),
        (Ok(Access::Device), None) => (format!("{each_call}, because the memory cache is off"), turn_on),
        (Ok(Access::Device), Some(limit_bytes)) => {
            let refusal = match cache.monitor.get() {
                Some(monitor) => monitor.as_ref().err().cloned(),
                None => Userfaultfd::open().err(),
            };
            match refusal {
                Some(cause) => (
                    format!("{each_call}, because {cause}"),
                    Some(
                        "allow userfaultfd in the container's seccomp profile, on Linux 5.15 or later (6.10 on Arm)",
                    ),
                ),
                None => {
                    let limit = format_bytes(limit_bytes);
                    (
                        format!("registered with the device, and kept registered when reused, up to {limit}"),
                        None,
                    )
                }
            }
        }
        (Ok(_), None) => {
            (format!("{by_kernel}, with no huge pages, because the memory cache is off"), turn_on)
        }
        (Ok(_), Some(_)) => (format!("{by_kernel}, and given huge pages when reused"), None),
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plain memory is {}", self.route)?;
        let counts = [
            (self.registrations, "registrations"),
            (self.hits, "reuses of a registration"),
            (self.unwatchable, "not kept, being a file, shared memory or watched by another library"),
            (self.huge_page_ranges, "given huge pages"),
        ];
        let counts: Vec<String> = counts
            .iter()
            .filter(|(count, _)| *count != 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect();
        if !counts.is_empty() {
            write!(f, " ({})", counts.join("; "))?;
        }
        self.remedy.map_or(Ok(()), |remedy| write!(f, "; to make it faster, {remedy}"))
    }
}
