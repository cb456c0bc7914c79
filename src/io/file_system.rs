//! What the type of a file system says about sharing its files between nodes.

use std::fs::File;

use super::raw;
use crate::comm::{Agreement, Comm};
use crate::error::Result;
use crate::progress;

// The types that statfs(2) gives.
const AFS: u32 = 0x5346_414f;
const BTRFS: u32 = 0x9123_683e;
const CIFS: u32 = 0xff53_4d42;
const EXT4: u32 = 0xef53;
const F2FS: u32 = 0xf2f5_2010;
const FUSE: u32 = 0x6573_5546;
const KERNEL_AFS: u32 = 0x6b41_4653;
const NFS: u32 = 0x6969;
const OVERLAY: u32 = 0x794c_7630;
const PLAN_9: u32 = 0x0102_1997;
const SMB2: u32 = 0xfe53_4d42;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const ZFS: u32 = 0x2fc1_2fc1;

/// Whether a file is on a file system that only one node mounts.
pub(super) fn is_local(file: &File) -> bool {
    matches!(raw::file_system_type(file), Ok(BTRFS | EXT4 | F2FS | OVERLAY | TMPFS | XFS | ZFS))
}

/// Whether a node's cache of a file follows what other nodes write while it is open, as POSIX requires.
///
/// NFS does not: a client sends a cached page back whole when part of it is written, and with it old bytes over another
/// node's new ones. The others named here do not promise it either.
fn is_coherent(file: &File) -> bool {
    !matches!(raw::file_system_type(file), Ok(AFS | CIFS | FUSE | KERNEL_AFS | NFS | PLAN_9 | SMB2) | Err(_))
}

/// Whether only rank 0 may write a file, because the ranks are on several nodes whose caches of it are not coherent.
///
/// Every rank must call it, with the file or with why it cannot open that. All have a say, since an NFS server sees its
/// own disk where the other nodes see NFS.
pub(super) fn needs_one_writer(comm: &Comm, file: Result<&File>) -> Result<bool> {
    let agreement = file.map(|file| Agreement { min: is_coherent(file).into(), ..Agreement::default() });
    let is_coherent = progress::block_on(comm.vote(comm.next_key(), "find the output", agreement))?.min == 1;
    let nodes = comm.nodes();
    Ok(!is_coherent && nodes.iter().any(|&node| node != nodes[0]))
}
