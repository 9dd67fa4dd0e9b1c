//! The kind that each operation counts as in the metrics.

use sheen_proto::activity::Op;

use crate::protocol::op;

/// Those that only move handles or keep up the session do not count.
pub(crate) fn kind(operation: u32) -> Option<Op> {
    Some(match operation {
        op::READ => Op::Read,
        op::WRITE => Op::Write,
        op::LOOKUP | op::LOOKUPP => Op::Lookup,
        op::GETATTR | op::ACCESS | op::VERIFY | op::NVERIFY | op::READLINK => Op::GetAttr,
        op::SETATTR => Op::SetAttr,
        op::READDIR => Op::ReadDir,
        op::CREATE => Op::Create,
        op::LINK => Op::Link,
        op::REMOVE => Op::Remove,
        op::RENAME => Op::Rename,
        op::OPEN | op::LAYOUTGET => Op::Open,
        op::CLOSE => Op::Close,
        op::COMMIT => Op::Sync,
        op::LOCK | op::LOCKT | op::LOCKU => Op::Lock,
        _ => return None,
    })
}
