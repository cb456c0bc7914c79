//! The kernels of dispatch and combine. `kernels/experts.cu` has the same for GPUs.
//!
//! An *entry* is one choice of one token, counted over all ranks. A token's *owner* is the rank that it comes from, and an
//! entry's *host* is the rank of its expert.

use std::ops::{Add, Mul};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::fault::{Fault, FaultKind};
use super::site::{Site, Span, array, blocks, copy_bytes, function};
use super::sort::{NO_KEY, Sort, Sorted};
use crate::device::{BuiltIn, Function, Launch};
use crate::element::ElementType;

/// A block has a thread for each choice.
pub(super) const MOST_CHOICES: usize = 256;
/// The kernels that move rows have at most so many blocks, each of which takes a row at a time.
const MOST_BLOCKS: usize = 1 << 15;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Routing {
    pub site: Site,
    /// All entries. The last key is for numbers that name no expert.
    pub by_expert: Sort,
    /// The entries whose rows travel between this rank and a far one, which gives their places in the boxes. The key of one
    /// that this rank owns is its host, and that of one that it hosts is the number of ranks plus its owner. In a dispatch,
    /// only a token's first entry for each host has a key. Without far ranks it is empty.
    pub by_far_rank: Sort,
    pub choices: usize,
    pub local_experts: usize,
    pub is_dispatch: usize,
    pub element: usize,
    pub alignment: usize,
    /// A word that says whether this run moves any rows.
    pub is_sound: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Pass {
    FindFarKeys,
    /// Checks the expert numbers and the room, and writes the counts and the spans.
    Settle,
    /// Fills the outbox.
    Pack,
    /// The last pass of a dispatch, and that of a combine.
    Deliver,
    Sum(ElementType),
}

pub(super) struct RoutingPass {
    pub routing: Routing,
    pub pass: Pass,
}

impl BuiltIn for RoutingPass {
    fn function(&self) -> Function {
        function(match self.pass {
            Pass::FindFarKeys => "find_far_keys",
            Pass::Settle => "settle_routing",
            Pass::Pack => "pack_rows",
            Pass::Deliver => "deliver_rows",
            Pass::Sum(_) => "sum_rows",
        })
    }

    fn launch(&self) -> Launch {
        let Routing { by_expert, choices, .. } = self.routing;
        match self.pass {
            Pass::FindFarKeys => by_expert.covering(),
            Pass::Settle => blocks(1),
            Pass::Pack | Pass::Deliver | Pass::Sum(_) => {
                blocks((by_expert.entries / choices).min(MOST_BLOCKS))
            }
        }
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.routing).into()
    }

    unsafe fn run_on_host(&self) {
        let call = &self.routing;
        // SAFETY, here and in the rest of this file: passed on to the caller.
        let host = OnHost { call, site: &call.site, by_expert: unsafe { call.by_expert.on_host() } };
        let is_sound = &mut unsafe { array::<usize>(call.is_sound, 1) }[0];
        match self.pass {
            Pass::FindFarKeys => host.find_far_keys(),
            Pass::Settle => *is_sound = host.settle().into(),
            _ if *is_sound == 0 => {}
            Pass::Pack => host.pack(),
            Pass::Deliver => host.deliver(),
            Pass::Sum(ElementType::F16) => host.sum(f16::to_f32, f16::from_f32),
            Pass::Sum(ElementType::Bf16) => host.sum(bf16::to_f32, bf16::from_f32),
            Pass::Sum(ElementType::F32) => host.sum::<f32, f32>(|value| value, |sum| sum),
            Pass::Sum(_) => host.sum::<f64, f64>(|value| value, |sum| sum),
        }
    }
}

struct OnHost<'c> {
    call: &'c Routing,
    site: &'c Site,
    by_expert: Sorted<'c>,
}

impl OnHost<'_> {
    /// Each token of these owners, with its owner and its position there.
    fn tokens(&self, owners: std::ops::Range<usize>) -> impl Iterator<Item = Token> {
        owners.flat_map(move |owner| {
            let (first, choices) = (self.site.party(owner).first, self.call.choices);
            let token = move |token| Token {
                owner,
                index: token - first,
                entries: token * choices..(token + 1) * choices,
            };
            (first..self.site.party(owner + 1).first).map(token)
        })
    }

    fn host_of(&self, entry: usize) -> Option<usize> {
        Some(self.by_expert.keys[entry] as usize / self.call.local_experts)
            .filter(|&host| host < self.site.ranks)
    }

    fn first_place(&self, rank: usize) -> usize {
        self.by_expert.starts[rank * self.call.local_experts]
    }

    /// Where the entry's row is among those of its `host`, in bytes.
    fn row_offset(&self, entry: usize, host: usize) -> usize {
        (self.by_expert.places[entry] - self.first_place(host)) * self.site.row_bytes
    }

    fn by_far_rank(&self) -> Sorted<'_> {
        unsafe { self.call.by_far_rank.on_host() }
    }

    /// Where a place of `by_far_rank`, which has this key, is in its box, in bytes.
    fn box_offset(&self, key: usize, place: usize) -> usize {
        (place - self.by_far_rank().starts[key - key % self.site.ranks]) * self.site.row_bytes
    }

    /// The same for an entry, if its row is in a box.
    fn box_place(&self, entry: usize) -> Option<usize> {
        let Sorted { keys, places, .. } = self.by_far_rank();
        (keys[entry] != NO_KEY).then(|| self.box_offset(keys[entry] as usize, places[entry]))
    }

    fn find_far_keys(&self) {
        let (site, keys) =
            (self.site, unsafe { array::<u32>(self.call.by_far_rank.keys, self.call.by_expert.entries) });
        for Token { owner, entries, .. } in self.tokens(0..site.ranks) {
            for entry in entries.clone() {
                let is_repeat =
                    (entries.start..entry).any(|earlier| self.host_of(earlier) == self.host_of(entry));
                keys[entry] = match self.host_of(entry) {
                    _ if is_repeat && self.call.is_dispatch == 1 => NO_KEY,
                    Some(host) if owner == site.me && site.is_far(host) => host as u32,
                    Some(host) if host == site.me && site.is_far(owner) => (site.ranks + owner) as u32,
                    _ => NO_KEY,
                };
            }
        }
    }

    fn check(&self) -> Option<Fault> {
        let (site, [.., first_bad, end]) = (self.site, self.by_expert.starts) else { return None };
        if let Some(&entry) = self.by_expert.order[*first_bad..*end].first() {
            let Token { owner, index, .. } = self.tokens(0..site.ranks).nth(entry / self.call.choices)?;
            let value = unsafe { self.call.by_expert.number(entry) } as usize;
            return Some(Fault { kind: FaultKind::NoSuchExpert, rank: owner, value, limit: index });
        }
        (0..site.ranks).find_map(|rank| {
            let (kind, limit) = match self.call.is_dispatch {
                1 => (FaultKind::ReceivesTooMuch, site.party(rank).target_rows),
                _ => (FaultKind::SendsTooMuch, site.party(rank).source_rows),
            };
            let value = self.first_place(rank + 1) - self.first_place(rank);
            (value > limit).then_some(Fault { kind, rank, value, limit })
        })
    }

    /// Whether the run moves any rows.
    fn settle(&self) -> bool {
        let (site, &Routing { local_experts, is_dispatch, .. }) = (self.site, self.call);
        let (fault, is_live) = (self.check(), site.is_live());
        let is_sound = is_live && fault.inspect(|&fault| site.report(fault)).is_none();
        for rank in site.served().filter(|_| is_live && is_dispatch == 1) {
            let bounds = self.by_expert.starts[rank * local_experts..].windows(2);
            for (count, bounds) in
                unsafe { array::<i64>(site.party(rank).counts, local_experts) }.iter_mut().zip(bounds)
            {
                *count = if is_sound { (bounds[1] - bounds[0]) as i64 } else { 0 };
            }
        }
        let part = |key: usize| {
            let [start, end] =
                [key, key + 1].map(|bound| self.box_offset(key, self.by_far_rank().starts[bound]));
            if is_sound { (start, end - start) } else { (0, 0) }
        };
        for rank in (0..site.ranks).filter(|&rank| site.is_far(rank)) {
            let (owned, hosted) = (part(rank), part(site.ranks + rank));
            let ((sent_at, sent), (due_at, due)) =
                if is_dispatch == 1 { (owned, hosted) } else { (hosted, owned) };
            site.set_span(rank, Span { sent_at, sent, due_at, due });
        }
        is_sound
    }

    fn pack(&self) {
        let (site, is_dispatch, Sorted { starts, order, .. }) =
            (self.site, self.call.is_dispatch == 1, self.by_far_rank());
        let (own, first_key) = (site.party(site.me), if is_dispatch { 0 } else { site.ranks });
        for (row, &entry) in order[starts[first_key]..starts[first_key + site.ranks]].iter().enumerate() {
            let offset = match is_dispatch {
                true => (entry / self.call.choices - own.first) * site.row_bytes,
                false => self.row_offset(entry, site.me),
            };
            unsafe { copy_bytes(own.source + offset, site.outbox + row * site.row_bytes, site.row_bytes) };
        }
    }

    fn deliver(&self) {
        let site = self.site;
        for Token { owner, index, entries } in self.tokens(0..site.ranks) {
            let source = match site.is_far(owner) {
                true => {
                    entries.clone().find_map(|entry| self.box_place(entry)).map(|place| site.inbox + place)
                }
                false => Some(site.party(owner).source + index * site.row_bytes),
            };
            for entry in entries {
                if let Some((source, host)) =
                    source.zip(self.host_of(entry).filter(|host| site.served().contains(host)))
                {
                    unsafe {
                        copy_bytes(
                            source,
                            site.party(host).target + self.row_offset(entry, host),
                            site.row_bytes,
                        )
                    };
                }
            }
        }
    }

    /// Rows are of `T`, and weights and sums of `S`.
    fn sum<T: Copy, S: Copy + Default + Add<Output = S> + Mul<Output = S>>(
        &self,
        load: impl Fn(T) -> S,
        store: impl Fn(S) -> T,
    ) {
        let (site, choices) = (self.site, self.call.choices);
        let mut sums = Vec::new();
        for Token { owner, index, entries } in self.tokens(site.served()) {
            let (party, width) = (site.party(owner), site.row_bytes / size_of::<T>());
            let weights = unsafe { array::<S>(party.weights + index * choices * size_of::<S>(), choices) };
            sums.clear();
            sums.resize(width, S::default());
            for (entry, &weight) in entries.zip(&*weights) {
                let source = match self.host_of(entry) {
                    Some(host) if site.is_far(host) => self.box_place(entry).map(|place| site.inbox + place),
                    host => host.map(|host| site.party(host).source + self.row_offset(entry, host)),
                };
                let answer = source.map_or(&[][..], |source| unsafe { array::<T>(source, width) });
                sums.iter_mut().zip(answer).for_each(|(sum, &value)| *sum = *sum + weight * load(value));
            }
            let target = unsafe { array::<T>(party.target + index * site.row_bytes, width) };
            target.iter_mut().zip(&sums).for_each(|(value, &sum)| *value = store(sum));
        }
    }
}

struct Token {
    owner: usize,
    /// Among its owner's.
    index: usize,
    entries: std::ops::Range<usize>,
}
