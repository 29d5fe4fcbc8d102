//! A reliable-connected queue pair.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use outboard_verbs_sys as sys;
use tracing::debug;

use super::completion::RECEIVE;
use super::device::{LOCKED_BYTES, QUEUE_PAIRS};
use super::memory::RegisteredMapping;
use super::{Buffer, CompletionQueue, Local, ProtectionDomain, Remote, created, status};
use crate::Span;
use crate::verbs::path::{RETRIES, path, timeout_code};
use crate::verbs::send_queue::SendId;
use crate::verbs::shortage::RdmaResource;
use crate::verbs::{Choice, Endpoint};

/// The most work requests in one call to the provider, which rings the doorbell once for all of them.
pub(crate) const CHAIN: usize = 32;

/// Inline sizes to ask for, in turn, since no query gives the limit. The first fills a 256-byte entry.
const INLINE_BYTES: [u32; 3] = [216, 48, 0];

/// How many RDMA READs may be outstanding. With fewer, the link idles for a round trip between them.
const READS: i32 = 16;

/// If the peer has no receive posted (RNR), retry every 0.64 ms without limit. Credits keep that from happening.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;

/// How many work requests a queue pair's two queues hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueCapacity {
    pub sends: u32,
    pub receives: u32,
}

impl QueueCapacity {
    /// The most completions that it can produce at once. A failure flushes every work request of both queues.
    pub const fn completions(self) -> u32 {
        self.sends + self.receives
    }

    /// About how much locked memory its queues take.
    fn bytes(self) -> u64 {
        u64::from(self.sends * 256 + self.receives * 16)
    }
}

/// What a work request does with its local bytes.
#[derive(Clone, Copy)]
pub(crate) enum SendOperation {
    /// Sends them to the peer's oldest receive.
    Send,
    Write(Remote),
    /// Writes them, and then completes the peer's oldest receive with an immediate value and a solicited event.
    WriteWithImmediate(Remote, u32),
    Read(Remote),
    /// A WRITE and a READ whose local bytes have this lkey, and need not be mapped in this process.
    WriteWithKey(Remote, u32),
    ReadWithKey(Remote, u32),
}

/// One work request of the send queue.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub operation: SendOperation,
    pub local: Span,
    /// `None` if the request is unsignalled.
    pub id: Option<SendId>,
}

/// A reliable-connected queue pair. Once it is dropped, the adapter touches no memory on its behalf.
///
/// Its work requests can name only the buffers that it was made with, and it keeps those alive. That makes posting
/// safe. A request with an lkey of its own reaches only memory that has been registered for the adapter to use.
pub(crate) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    /// What the other end needs to know.
    pub endpoint: Endpoint,
    pub capacity: QueueCapacity,
    choice: Choice,
    tag: u64,
    inline_bytes: usize,
    buffers: Vec<Arc<RegisteredMapping>>,
    pub domain: Arc<ProtectionDomain>,
    _completions: Arc<CompletionQueue>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair that can take receives. Its completions carry `tag`, which has 31 bits. Its address
    /// suits `peer`, if that is known.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        capacity: QueueCapacity,
        buffers: &[&Buffer],
        tag: u32,
        peer: Option<&Endpoint>,
    ) -> io::Result<Self> {
        let (adapter, limits) = (&domain.adapter, &domain.adapter.device.limits);
        let choice = adapter.address(peer.and_then(Endpoint::gid))?;
        let first_packet = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?;
        let create = |inline_bytes| {
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: completions.raw.as_ptr(),
                recv_cq: completions.raw.as_ptr(),
                qp_type: sys::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: capacity.sends,
                    max_recv_wr: capacity.receives,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline_bytes,
                },
                ..Default::default()
            };
            // SAFETY: the domain and the completion queue are alive, and the queue pair will hold them.
            created(unsafe { sys::ibv_create_qp(domain.raw.as_ptr(), &mut wanted) })
                .map(|raw| (raw, inline_bytes))
        };
        let (raw, inline_bytes) = INLINE_BYTES[1..]
            .iter()
            .fold(create(INLINE_BYTES[0]), |made, &smaller| made.or_else(|_| create(smaller)))
            .map_err(|error| adapter.device.refused(error, RdmaResource::QueuePair(capacity.bytes())))?;
        QUEUE_PAIRS.fetch_add(1, Relaxed);
        LOCKED_BYTES.fetch_add(capacity.bytes(), Relaxed);

        // SAFETY: the queue pair was just made.
        let number = unsafe { (*raw.as_ptr()).qp_num };
        let reads = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, READS) as u8;
        let pair = Self {
            raw,
            endpoint: Endpoint::new(&choice, number, first_packet, reads),
            capacity,
            choice,
            tag: u64::from(tag) << 32,
            inline_bytes: inline_bytes as usize,
            buffers: buffers.iter().map(|buffer| buffer.0.clone()).collect(),
            domain: domain.clone(),
            _completions: completions.clone(),
        };
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            pkey_index: pair.choice.pkey_index,
            port_num: adapter.port,
            // The keys of the domain's registrations decide what the peer really reaches.
            qp_access_flags: sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        pair.modify(attributes, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    /// Makes it ready to receive from `peer` and to send. It must not send until the peer has done the same. It
    /// retries for `retry_ms` in all, unless the settings give a time. Returns the path's MTU.
    pub fn connect(&self, peer: &Endpoint, retry_ms: u32) -> io::Result<u16> {
        let config = &self.domain.adapter.config;
        let path = path(&self.endpoint, peer, config).map_err(io::Error::other)?;
        let route = |destination: std::net::Ipv6Addr| sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: destination.octets() },
            flow_label: 0,
            sgid_index: self.choice.gid.index,
            hop_limit: u8::MAX,
            traffic_class: path.traffic_class,
        };
        let receiving = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            path_mtu: (path.mtu_bytes / 128).ilog2(),
            dest_qp_num: peer.queue_pair,
            rq_psn: peer.first_packet,
            max_dest_rd_atomic: path.reads,
            min_rnr_timer: RNR_TIMER,
            ah_attr: sys::ibv_ah_attr {
                grh: path.global.map(route).unwrap_or_default(),
                is_global: path.global.is_some().into(),
                dlid: path.lid,
                sl: path.service_level,
                port_num: self.choice.port.number,
                ..Default::default()
            },
            ..Default::default()
        };
        let mask = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        let mask = mask | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        self.modify(receiving, mask).map_err(|error| {
            let to = path.global.map_or(format!("LID {}", path.lid), |gid| gid.to_canonical().to_string());
            let advice = "check that the two can reach each other, or set `device` and `subnet`";
            io::Error::new(error.kind(), format!("no path from {} to {to} ({error}): {advice}", self.choice))
        })?;
        let sending = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTS,
            sq_psn: self.endpoint.first_packet,
            max_rd_atomic: path.reads,
            retry_cnt: RETRIES,
            rnr_retry: RNR_RETRIES,
            timeout: timeout_code(config.timeout_ms.map_or(retry_ms, Into::into)),
            ..Default::default()
        };
        let mask = sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC | sys::IBV_QP_TIMEOUT;
        self.modify(sending, mask | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY)?;
        debug!(from = %self.choice, ?path, "queue pair connected");
        Ok(path.mtu_bytes)
    }

    /// Finds the lkey of `span`.
    #[inline]
    fn locate(&self, span: Span) -> io::Result<Local> {
        if span.is_empty() {
            return Ok(Local::EMPTY);
        }
        let local = self.buffers.iter().find_map(|buffer| buffer.registration.local(span));
        local.ok_or_else(|| io::Error::other("a work request names memory that is not registered"))
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: u32) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and the attributes are plain values.
        status(unsafe {
            sys::ibv_modify_qp(self.raw.as_ptr(), &mut attributes, (mask | sys::IBV_QP_STATE) as i32)
        })
    }

    /// Posts at most [`CHAIN`] requests, for which the send queue has room. The provider's barrier orders
    /// earlier stores before the adapter's reads.
    pub fn post_sends(&mut self, requests: impl Iterator<Item = Request>) -> io::Result<()> {
        let post = self.domain.adapter.device.ops().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let mut chain = ArrayVec::<(sys::ibv_send_wr, sys::ibv_sge), CHAIN>::new();
        for Request { operation, local, id } in requests {
            let local = match operation {
                SendOperation::WriteWithKey(_, key) | SendOperation::ReadWithKey(_, key) => {
                    Local { span: local, key }
                }
                _ => self.locate(local)?,
            };
            let inline = if local.span.len() <= self.inline_bytes { sys::IBV_SEND_INLINE } else { 0 };
            let (opcode, flags, remote, immediate) = match operation {
                SendOperation::Send => (sys::IBV_WR_SEND, inline, Remote::default(), 0),
                SendOperation::Write(to) => (sys::IBV_WR_RDMA_WRITE, inline, to, 0),
                SendOperation::WriteWithImmediate(to, value) => {
                    (sys::IBV_WR_RDMA_WRITE_WITH_IMM, inline | sys::IBV_SEND_SOLICITED, to, value)
                }
                // The processor would read inline bytes.
                SendOperation::WriteWithKey(to, _) => (sys::IBV_WR_RDMA_WRITE, 0, to, 0),
                SendOperation::Read(from) | SendOperation::ReadWithKey(from, _) => {
                    (sys::IBV_WR_RDMA_READ, 0, from, 0)
                }
            };
            let request = sys::ibv_send_wr {
                wr_id: self.tag | id.map_or(0, |id| u64::from(id.0)),
                // To some adapters an element of length 0 means 2 GiB.
                num_sge: (!local.span.is_empty()).into(),
                opcode,
                send_flags: flags | id.map_or(0, |_| sys::IBV_SEND_SIGNALED),
                imm_data: immediate.to_be(),
                remote_addr: remote.address,
                rkey: remote.key,
                ..Default::default()
            };
            chain.push((request, element(local)));
        }
        let mut next = ptr::null_mut();
        for (request, element) in chain.iter_mut().rev() {
            (request.next, request.sg_list) = (next, element);
            next = request;
        }
        // SAFETY: the chain lives through the call, and the bytes that it names lie in `self.buffers`, or are
        // reached only by the adapter, which checks their key.
        status(unsafe { post(self.raw.as_ptr(), next, &mut ptr::null_mut()) })
    }

    /// Posts receives without a buffer, which suit only [`SendOperation::WriteWithImmediate`].
    pub fn post_empty_receives(&mut self, count: u32) -> io::Result<()> {
        self.post_receives((0..count).map(|_| Span::EMPTY))
    }

    /// Posts a receive into each of `spans`, for which the receive queue has room.
    pub fn post_receives(&mut self, mut spans: impl Iterator<Item = Span>) -> io::Result<()> {
        let post = self.domain.adapter.device.ops().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        loop {
            let mut chain = ArrayVec::<(sys::ibv_recv_wr, sys::ibv_sge), CHAIN>::new();
            for span in spans.by_ref().take(CHAIN) {
                let num_sge = (!span.is_empty()).into();
                let request = sys::ibv_recv_wr { wr_id: RECEIVE | self.tag, num_sge, ..Default::default() };
                chain.push((request, element(self.locate(span)?)));
            }
            let mut next = ptr::null_mut();
            for (request, element) in chain.iter_mut().rev() {
                (request.next, request.sg_list) = (next, element);
                next = request;
            }
            if next.is_null() {
                return Ok(());
            }
            // SAFETY: the chain lives through the call, and the bytes that it names lie in `self.buffers`.
            status(unsafe { post(self.raw.as_ptr(), next, &mut ptr::null_mut()) })?;
        }
    }
}

fn element(local: Local) -> sys::ibv_sge {
    sys::ibv_sge { addr: local.span.start() as u64, length: local.span.len() as u32, lkey: local.key }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.domain.adapter.device.is_inherited() {
            // SAFETY: the queue pair is this value's own, and each of its events has been acknowledged
            // or is about to be. The kernel returns once the adapter has stopped working for it.
            if unsafe { sys::ibv_destroy_qp(self.raw.as_ptr()) } != 0 {
                // It still exists. In the error state it takes no more writes, and a device that refuses that has failed.
                let broken = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
                let _ = self.modify(broken, sys::IBV_QP_STATE);
            }
            QUEUE_PAIRS.fetch_sub(1, Relaxed);
            LOCKED_BYTES.fetch_sub(self.capacity.bytes(), Relaxed);
        }
    }
}
