//! Sheen's committed bindings against `rdma-sys`, which makes its own from this host's headers.
#![cfg(test)]

#[allow(warnings, reason = "it is generated")]
#[path = "../../hw/src/rdma/sys.rs"]
mod ours;

use std::mem::offset_of;

use rdma_sys as theirs;

/// A field that the two name differently is written `ours => theirs`.
macro_rules! same_layout {
    ($($name:ident { $($($field:ident).+ $(=> $($other:ident).+)?),* })*) => {$(
        let shape = [size_of::<ours::$name>(), align_of::<ours::$name>()];
        assert_eq!(shape, [size_of::<theirs::$name>(), align_of::<theirs::$name>()], stringify!($name));
        $(assert_eq!(
            offset_of!(ours::$name, $($field).+),
            same_layout!(@theirs $name, $($field).+ $(=> $($other).+)?),
            stringify!($name $($field).+)
        );)*
    )*};
    (@theirs $name:ident, $($field:ident).+) => { offset_of!(theirs::$name, $($field).+) };
    (@theirs $name:ident, $($field:ident).+ => $($other:ident).+) => { offset_of!(theirs::$name, $($other).+) };
}

#[test]
fn every_field_in_use_lies_where_rdma_sys_has_it() {
    same_layout! {
        ibv_context { device, ops, num_comp_vectors }
        ibv_context_ops { alloc_mw, dealloc_mw, poll_cq, req_notify_cq, post_srq_recv, post_send }
        ibv_device_attr { vendor_id, device_cap_flags, max_qp_wr, max_cqe, max_srq, max_srq_wr, max_qp_rd_atom, max_qp_init_rd_atom }
        ibv_pd { context }
        ibv_mr { lkey, rkey }
        ibv_mw { rkey }
        ibv_mw_bind_info { mr, addr, length, mw_access_flags }
        ibv_comp_channel { fd }
        ibv_qp { qp_num }
        ibv_qp_attr { qp_state, min_rnr_timer }
        ibv_qp_init_attr { send_cq, recv_cq, srq, qp_type, cap.max_send_wr, cap.max_send_sge, cap.max_inline_data }
        ibv_srq_init_attr { attr.max_wr, attr.max_sge }
        ibv_sge { addr, length, lkey }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, wr.rdma.remote_addr, wr.rdma.rkey,
            __bindgen_anon_1.invalidate_rkey => imm_data_invalidated_rkey_union.invalidated_rkey,
            __bindgen_anon_2.bind_mw.mw => bind_mw_tso_union.bind_mw.mw,
            __bindgen_anon_2.bind_mw.rkey => bind_mw_tso_union.bind_mw.rkey,
            __bindgen_anon_2.bind_mw.bind_info => bind_mw_tso_union.bind_mw.bind_info
        }
        ibv_wc {
            wr_id, status, byte_len, qp_num, wc_flags,
            __bindgen_anon_1.invalidated_rkey => imm_data_invalidated_rkey_union.invalidated_rkey
        }
        rdma_event_channel { fd }
        rdma_cm_id {
            verbs, qp, port_num,
            route.addr.__bindgen_anon_1 => route.addr.src_addr_union,
            route.addr.__bindgen_anon_2 => route.addr.dst_addr_union
        }
        rdma_cm_event { id, event, status, param.conn }
        rdma_conn_param { private_data, private_data_len, responder_resources, initiator_depth, retry_count, rnr_retry_count }
    }
}

macro_rules! same_values {
    ($($group:path [$($name:ident),*];)*) => {$($({
        use $group as group;
        assert_eq!(ours::$name, group::$name, stringify!($name));
    })*)*};
}

/// `rdma-sys` wraps each flag in the type of its group.
macro_rules! same_flags {
    ($($group:ident [$($name:ident),*];)*) => {$($(
        assert_eq!(ours::$name, theirs::$group::$name.0, stringify!($name));
    )*)*};
}

/// `rdma-sys` lacks the `RDMA_OPTION_ID` constants.
#[test]
fn every_constant_in_use_has_the_value_of_rdma_sys() {
    same_values! {
        theirs::ibv_mw_type [IBV_MW_TYPE_2];
        theirs::ibv_qp_state [IBV_QPS_ERR];
        theirs::ibv_qp_type [IBV_QPT_RC];
        theirs::ibv_wc_status [IBV_WC_LOC_QP_OP_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS,
            IBV_WC_WR_FLUSH_ERR];
        theirs::ibv_wr_opcode [IBV_WR_BIND_MW, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND,
            IBV_WR_SEND_WITH_INV];
        theirs::rdma_cm_event_type [RDMA_CM_EVENT_ADDR_CHANGE, RDMA_CM_EVENT_ADDR_ERROR,
            RDMA_CM_EVENT_ADDR_RESOLVED, RDMA_CM_EVENT_CONNECT_REQUEST, RDMA_CM_EVENT_DEVICE_REMOVAL,
            RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_REJECTED,
            RDMA_CM_EVENT_ROUTE_ERROR, RDMA_CM_EVENT_ROUTE_RESOLVED, RDMA_CM_EVENT_TIMEWAIT_EXIT,
            RDMA_CM_EVENT_UNREACHABLE];
        theirs::rdma_port_space [RDMA_PS_TCP];
    }
    same_flags! {
        ibv_access_flags [IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND, IBV_ACCESS_REMOTE_READ,
            IBV_ACCESS_REMOTE_WRITE];
        ibv_device_cap_flags [IBV_DEVICE_MEM_WINDOW_TYPE_2A,
            IBV_DEVICE_MEM_WINDOW_TYPE_2B];
        ibv_qp_attr_mask [IBV_QP_MIN_RNR_TIMER, IBV_QP_STATE];
        ibv_send_flags [IBV_SEND_INLINE, IBV_SEND_SIGNALED];
        ibv_wc_flags [IBV_WC_IP_CSUM_OK, IBV_WC_WITH_INV];
    }
}
