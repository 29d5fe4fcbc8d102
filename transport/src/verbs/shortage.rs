//! Explains why a device refused to allocate a resource. The error number is the same for the limit on locked memory as
//! for the device's own limits, so the cause is worked out from what the process holds.

use std::io;

use outboard_proto::format_bytes;

/// What was refused.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RdmaResource {
    /// A registration of this many bytes.
    Memory(u64),
    /// A completion queue of about this many bytes.
    CompletionQueue(u64),
    /// A queue pair of about this many bytes.
    QueuePair(u64),
    /// A protection domain.
    ProtectionDomain,
}

/// What the process holds, and may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResourceUsage {
    pub locked_bytes: u64,
    /// `None` if there is no limit, or it does not bind this process.
    pub lock_limit: Option<u64>,
    pub queue_pairs: usize,
}

pub(crate) fn explain(
    error: io::Error,
    device: &str,
    wanted: RdmaResource,
    usage: ResourceUsage,
) -> io::Error {
    let (what, bytes) = match wanted {
        RdmaResource::Memory(bytes) => (format!("register {}", format_bytes(bytes)), bytes),
        RdmaResource::CompletionQueue(bytes) => ("make a completion queue".into(), bytes),
        RdmaResource::QueuePair(bytes) => ("make a queue pair".into(), bytes),
        RdmaResource::ProtectionDomain => ("make a protection domain".into(), 0),
    };
    let needed = (usage.locked_bytes + bytes).next_multiple_of(1024);
    let code = error.raw_os_error().unwrap_or(0);
    let advice = match (wanted, usage.lock_limit) {
        // With a limit of zero the kernel says EPERM.
        (_, Some(limit)) if needed > limit && matches!(code, libc::ENOMEM | libc::EPERM) => format!(
            "that needs {} of locked memory in all, and the limit is {}; raise it with `ulimit -l \
             unlimited` (memlock in /etc/security/limits.conf), LimitMEMLOCK=infinity for a service, or \
             `--ulimit memlock=-1` for a container",
            format_bytes(needed),
            format_bytes(limit)
        ),
        (RdmaResource::Memory(_), _) if code == libc::EFAULT => {
            "the range must be ordinary mapped memory, and writable if it is an output; GPU memory is not \
             supported"
                .into()
        }
        (RdmaResource::QueuePair(_), _) if matches!(code, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC) => {
            format!(
                "the device allows no more than the {} queue pairs that this process has, one for each client \
             and peer; raise the limit of its function or RDMA cgroup, or use an algorithm with fewer \
             peers, such as ring",
                usage.queue_pairs
            )
        }
        _ => "check the limits of the device and of the RDMA cgroup, and the kernel's log".into(),
    };
    io::Error::new(error.kind(), format!("{device} cannot {what} ({error}): {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_told_from_what_the_process_holds() {
        let (memory, pair) = (RdmaResource::Memory(1 << 20), RdmaResource::QueuePair(64 << 10));
        for (code, wanted, lock_limit, expected) in [
            (
                libc::ENOMEM,
                memory,
                Some(64 << 10),
                "needs 1056 KiB of locked memory in all, and the limit is 64 KiB",
            ),
            (libc::EPERM, memory, Some(0), "ulimit -l unlimited"),
            (libc::ENOMEM, pair, Some(64 << 10), "needs 96 KiB of locked memory"),
            (libc::ENOMEM, pair, Some(8 << 20), "no more than the 32 queue pairs"),
            (libc::ENOMEM, pair, None, "no more than the 32 queue pairs"),
            (libc::EFAULT, memory, Some(64 << 10), "GPU memory"),
            (libc::ENOMEM, memory, None, "limits of the device"),
            (libc::ENOMEM, RdmaResource::CompletionQueue(64 << 10), Some(64 << 10), "needs 96 KiB"),
            (libc::EAGAIN, RdmaResource::ProtectionDomain, None, "RDMA cgroup"),
        ] {
            let usage = ResourceUsage { locked_bytes: 32 << 10, lock_limit, queue_pairs: 32 };
            let error = explain(io::Error::from_raw_os_error(code), "mlx5_2", wanted, usage).to_string();
            assert!(error.starts_with("mlx5_2 cannot ") && error.contains(expected), "{error}");
        }
    }
}
