//! A file as HDF5 sees it during an addition. What HDF5 writes past the file's old end goes to the file, where nothing
//! old points to it. What it writes before that is held back in memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use hdf5_sys::h5f::H5F_mem_t as Kind;

use crate::io::redo::Patch;

/// A write that is held back.
struct Held {
    kind: Kind,
    address: u64,
    bytes: Vec<u8>,
}

/// A chunk that HDF5 is finding a place for. Its bytes are written later, by the rank that has them.
pub(super) struct Placing {
    pub len: usize,
    /// Where HDF5 has tried to write raw data of that length.
    pub addresses: Vec<u64>,
}

pub(super) struct Overlay {
    pub file: File,
    /// The bytes at the start of the file that must not change yet.
    pub kept: u64,
    /// The end of the space that HDF5 has allocated.
    pub end: u64,
    /// Where they overlap, they have the same bytes.
    held: Vec<Held>,
    pub placing: Option<Placing>,
    /// The first failure of a write. HDF5 is not told, since it cannot close a file whose writes fail.
    pub failure: Option<io::Error>,
}

/// Copies the bytes that two parts of a file have in common.
fn copy_overlap(from: &[u8], from_address: u64, to: &mut [u8], to_address: u64) {
    let start = from_address.max(to_address);
    let end = (from_address + from.len() as u64).min(to_address + to.len() as u64);
    let within = |address: u64| (start - address) as usize..(end - address) as usize;
    if start < end {
        to[within(to_address)].copy_from_slice(&from[within(from_address)]);
    }
}

/// As `read_exact_at`, with zeros for what lies past the end.
pub(super) fn read_padded(file: &File, address: u64, bytes: &mut [u8]) -> io::Result<()> {
    let present = file.metadata()?.len().saturating_sub(address).min(bytes.len() as u64);
    let (present, rest) = bytes.split_at_mut(present as usize);
    rest.fill(0);
    file.read_exact_at(present, address)
}

impl Overlay {
    pub fn new(file: File, kept: u64) -> Self {
        Self { file, kept, end: 0, held: Vec::new(), placing: None, failure: None }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.file, address, bytes)?;
        self.held.iter().for_each(|held| copy_overlap(&held.bytes, held.address, bytes, address));
        Ok(())
    }

    pub fn write(&mut self, kind: Kind, address: u64, bytes: &[u8]) {
        if let Some(placing) = &mut self.placing
            && kind == Kind::H5FD_MEM_DRAW
            && placing.len == bytes.len()
        {
            placing.addresses.push(address);
            // HDF5 may have filled the chunk as the dataset grew.
            return self.forget(address..address + bytes.len() as u64);
        }
        self.held.iter_mut().for_each(|held| copy_overlap(bytes, address, &mut held.bytes, held.address));
        if address >= self.kept {
            let outcome = self.file.write_all_at(bytes, address);
            self.note(outcome);
        } else if !self.held.iter().any(|held| held.address == address && held.bytes.len() == bytes.len()) {
            self.held.push(Held { kind, address, bytes: bytes.into() });
        }
    }

    /// Drops what is held back for these addresses.
    fn forget(&mut self, range: std::ops::Range<u64>) {
        let meets = |held: &mut Held| {
            held.address < range.end && range.start < held.address + held.bytes.len() as u64
        };
        for Held { kind, address, bytes } in Vec::from_iter(self.held.extract_if(.., meets)) {
            let before =
                bytes.get(..range.start.saturating_sub(address) as usize).map(|bytes| (address, bytes));
            let after = bytes.get((range.end - address) as usize..).map(|bytes| (range.end, bytes));
            let rest = before.into_iter().chain(after).filter(|(_, bytes)| !bytes.is_empty());
            self.held.extend(rest.map(|(address, bytes)| Held { kind, address, bytes: bytes.into() }));
        }
    }

    /// The address and the bytes of each old block of an object header that HDF5 has written.
    pub fn held_headers(&self) -> Vec<(u64, Vec<u8>)> {
        let headers = self.held.iter().filter(|held| held.kind == Kind::H5FD_MEM_OHDR);
        headers.map(|held| (held.address, held.bytes.clone())).collect()
    }

    /// Gives the file the length that HDF5 has allocated.
    pub fn truncate(&mut self) {
        let outcome = self.file.set_len(self.end.max(self.kept));
        self.note(outcome);
    }

    fn note(&mut self, outcome: io::Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    /// The writes that were held back, in an order in which the file is sound after each of them. `length_size` is the
    /// file's "size of lengths".
    pub fn take_patches(&mut self, length_size: usize) -> io::Result<Vec<Patch>> {
        let (mut held, mut patches) = (std::mem::take(&mut self.held), Vec::new());
        held.sort_by_key(|held| (held.stage(), held.address));
        for write in held {
            let mut old = vec![0; write.bytes.len()];
            read_padded(&self.file, write.address, &mut old)?;
            if old == write.bytes {
                continue;
            }
            if write.stage() == Stage::HeapHeader {
                // A heap's list of free blocks starts in its header and goes on in its data, so it is broken between the
                // two writes. It is emptied first: the offset of its head follows the heap's size, and 1 ends a list.
                let mut new = old.clone();
                new[8 + length_size..8 + 2 * length_size].fill(0);
                new[8 + length_size] = 1;
                patches.insert(0, Patch { address: write.address, old: old.clone(), new });
            }
            patches.push(Patch { address: write.address, old, new: write.bytes });
        }
        Ok(patches)
    }
}

/// The order of patches. The structures are those of HDF5's file format specification.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// It has the file's length, beyond which nothing may point.
    Superblock,
    /// Names and values come before what refers to them.
    HeapData,
    HeapHeader,
    /// A parent comes before its children, so a node that has split keeps all its entries until the new half is linked.
    TreeNode(std::cmp::Reverse<u8>),
    Leaf,
    /// A dataset grows once its index has the new chunks.
    ObjectHeader,
}

impl Held {
    fn stage(&self) -> Stage {
        match (self.kind, &self.bytes[..]) {
            (Kind::H5FD_MEM_SUPER, _) => Stage::Superblock,
            (Kind::H5FD_MEM_LHEAP, [b'H', b'E', b'A', b'P', 0, 0, 0, 0, ..]) => Stage::HeapHeader,
            (Kind::H5FD_MEM_BTREE, [b'T', b'R', b'E', b'E', _, level, ..]) => {
                Stage::TreeNode(std::cmp::Reverse(*level))
            }
            (Kind::H5FD_MEM_BTREE, _) => Stage::Leaf,
            (Kind::H5FD_MEM_OHDR, _) => Stage::ObjectHeader,
            _ => Stage::HeapData,
        }
    }
}
