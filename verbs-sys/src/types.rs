//! The structs and constants of the libibverbs ABI on 64-bit Linux.
//!
//! A field whose name starts with an underscore stands for fields that outboard does not use. A struct that libibverbs
//! allocates is declared only as far as the last field that outboard reads.

use std::ffi::{c_int, c_void};

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// Declares structs. `whole` marks one that outboard allocates, and `prefix` one that it only reads. A string after a
/// field is the field's path in C, where that is not its name.
macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident: $type:ty $(= $path:literal)?,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is made of integers, raw pointers and optional function pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) fn layouts() -> Vec<crate::header::Layout> {
            vec![$(crate::header::Layout {
                name: stringify!($name),
                bytes: (stringify!($extent) == "whole").then_some(size_of::<$name>()),
                fields: vec![$((
                    [$($path,)? stringify!($field)][0],
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                )),*],
            }),*]
        }
    };
}

#[repr(C)]
pub struct ibv_device([u8; 0]);
#[repr(C)]
pub struct ibv_cq([u8; 0]);

/// In C this is a union, whose other member gives it the alignment of 8.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

structs! {
    prefix ibv_context {
        _device: usize,
        ops: ibv_context_ops,
        _cmd_fd: c_int,
        async_fd: c_int,
    }
    whole ibv_context_ops {
        _before_polling: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_posting: [usize; 12],
        post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
        _rest: [usize; 5],
    }
    whole ibv_device_attr {
        fw_ver: [u8; 64],
        _identity_and_sizes: [u64; 4],
        _vendor: [u32; 3],
        max_qp: c_int,
        max_qp_wr: c_int,
        _scatter_limits: [c_int; 4],
        max_cqe: c_int,
        _memory_limits: [c_int; 2],
        max_qp_rd_atom: c_int,
        _other_read_limits: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _other_limits: [c_int; 16],
        _pkeys_and_delay: [u8; 3],
        phys_port_cnt: u8,
    }
    // Releases of rdma-core lengthen this struct. The exported `ibv_query_port` fills no more than is declared here.
    prefix ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        _capabilities: u32,
        max_msg_sz: u32,
        _violations: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        _subnet: [u8; 7],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        _more_capabilities: u16,
    }
    whole ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    whole ibv_async_event {
        _element: usize,
        event_type: u32,
    }
    prefix ibv_pd {
        context: *mut ibv_context,
    }
    prefix ibv_mr {
        _owners_and_range: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }
    prefix ibv_comp_channel {
        _context: usize,
        fd: c_int,
    }
    whole ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        _datagram_source: [u8; 6],
    }
    prefix ibv_qp {
        _owners: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }
    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    whole ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        _path_bits_and_rate: [u8; 2],
        is_global: u8,
        port_num: u8,
    }
    whole ibv_qp_attr {
        qp_state: u32,
        _current_state: u32,
        path_mtu: u32,
        _migration_and_qkey: [u32; 2],
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        _alternate_path: ibv_ah_attr,
        pkey_index: u16,
        _alternate_pkey_and_draining: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate_port_and_timeout: [u8; 2],
        rate_limit: u32,
    }
    whole ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        remote_addr: u64 = "wr.rdma.remote_addr",
        rkey: u32 = "wr.rdma.rkey",
        _other_operations: [u32; 19],
    }
    whole ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
}

constants! {
    IBV_FORK_DISABLED = 0,
    IBV_PORT_ACTIVE = 4,
    IBV_LINK_LAYER_ETHERNET = 2,
    IBV_QPF_GRH_REQUIRED = 1,

    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_COMM_EST = 4,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_PORT_ERR = 10,

    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_WRITE = 1 << 1,
    IBV_ACCESS_REMOTE_READ = 1 << 2,
    IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

    IBV_WC_SUCCESS = 0,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_RETRY_EXC_ERR = 12,
    IBV_WC_WITH_IMM = 1 << 1,

    IBV_QPT_RC = 2,
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPS_ERR = 6,

    IBV_QP_STATE = 1,
    IBV_QP_ACCESS_FLAGS = 1 << 3,
    IBV_QP_PKEY_INDEX = 1 << 4,
    IBV_QP_PORT = 1 << 5,
    IBV_QP_AV = 1 << 7,
    IBV_QP_PATH_MTU = 1 << 8,
    IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11,
    IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    IBV_QP_MIN_RNR_TIMER = 1 << 15,
    IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    IBV_QP_DEST_QPN = 1 << 20,

    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    IBV_WR_SEND = 2,
    IBV_WR_RDMA_READ = 4,

    IBV_SEND_SIGNALED = 1 << 1,
    IBV_SEND_SOLICITED = 1 << 2,
    IBV_SEND_INLINE = 1 << 3,
}
