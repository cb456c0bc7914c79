//! Makes the buffers of a call available to the kernels that use them, and lists a run around those kernels.
//!
//! A rank's kernels read the rows of *near* ranks where they lie, and those of *far* ranks from an inbox that MPI fills. If
//! all ranks share one GPU, the first runs the kernels for all, as the GPU is slow to turn to another process.

use serde::{Deserialize, Serialize};

use super::fault::FaultRecord;
use super::site::{Party, Site, Span};
use crate::comm::Comm;
use crate::device::{Binder, BoundKernel, SharedWords};
use crate::error::{Result, ensure};
use crate::memory::{Copies, Region, ShmSegmentName, Space};
use crate::transport::{Action, CountedExchange, ExportedRegion, Keep, Message, Script, Tag};

/// Stands for the address of an empty buffer.
const NOWHERE: usize = 4096;

/// Something for each buffer of a call. One that the call does not have is empty.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Buffers<T> {
    /// The counts or the expert numbers, which all ranks gather.
    pub list: T,
    /// The rows that leave.
    pub source: T,
    pub weights: T,
    pub target: T,
    pub counts: T,
}

impl<T> Buffers<T> {
    fn map<U>(self, mut each: impl FnMut(T) -> U) -> Buffers<U> {
        let [list, source, weights, target, counts] = self.into_array().map(&mut each);
        Buffers { list, source, weights, target, counts }
    }

    fn into_array(self) -> [T; 5] {
        [self.list, self.source, self.weights, self.target, self.counts]
    }
}

/// A rank's buffer, as it describes it to the others.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Described {
    len: usize,
    shared: Option<ExportedRegion>,
}

#[derive(Serialize, Deserialize)]
struct Description {
    buffers: Buffers<Described>,
    fault: ShmSegmentName,
}

/// The kernels of one run, in order.
pub(super) struct Kernels {
    /// They work out the moves, and then fill the outbox if there are far ranks.
    pub before_mpi: Vec<BoundKernel>,
    pub delivery: BoundKernel,
}

/// What a call asks for. All ranks must have the same `name` and `arguments`.
pub(super) struct Request<'a> {
    pub name: &'static str,
    pub arguments: String,
    /// This rank's buffers, or why its arguments are wrong.
    pub buffers: Result<Buffers<Region<'a>>>,
    pub guard: Result<usize>,
    /// The bytes in a row, and in the list for each token.
    pub row_bytes: usize,
    pub token_bytes: usize,
}

pub(super) struct Sharing<'a, 'c> {
    pub binder: Binder,
    /// The bytes in each buffer of each rank.
    pub lens: Vec<Buffers<usize>>,
    /// What this rank's kernels use of each rank's buffers.
    mapped: Vec<Buffers<Option<Region<'a>>>>,
    /// The records of the ranks that it serves, apart from its own.
    others_faults: Vec<SharedWords>,
    fault: FaultRecord,
    mappings: Vec<Keep>,
    bounces: Copies<'a>,
    has_leader: bool,
    guard: usize,
    row_bytes: usize,
    token_bytes: usize,
    comm: &'c Comm,
}

fn check(comm: &Comm, buffers: Buffers<Region<'_>>) -> Result<()> {
    let all = buffers.into_array();
    for (index, buffer) in all.iter().enumerate().filter(|(_, buffer)| !buffer.is_empty()) {
        comm.device().check_owns(*buffer)?;
        ensure!(buffer.on_device() || comm.device().is_cpu(), "all its buffers must be in device memory");
        ensure!(buffer.is_contiguous(), "its buffers cannot have gaps");
        // The last two are written.
        ensure!(
            index < 3 || !all[..index].iter().any(|other| other.overlaps(buffer)),
            "a buffer that it writes overlaps another"
        );
    }
    Ok(())
}

impl<'a, 'c> Sharing<'a, 'c> {
    /// Every rank must call it.
    pub fn new(comm: &'c Comm, request: Request<'a>) -> Result<Self> {
        let Request { name, arguments, buffers, guard, row_bytes, token_bytes } = request;
        let own = buffers.and_then(|buffers| {
            check(comm, buffers)?;
            let fault = FaultRecord { words: SharedWords::new(comm.device(), 4096)?, call: name };
            let mut sharing = Self {
                binder: Binder::new(comm.device()),
                lens: Vec::new(),
                mapped: vec![buffers.map(|_| None); comm.size()],
                others_faults: Vec::new(),
                fault,
                mappings: Vec::new(),
                bounces: Copies::default(),
                has_leader: false,
                guard: guard?,
                row_bytes,
                token_bytes,
                comm,
            };
            sharing.export(buffers).map(|description| (sharing, description))
        });
        let (sharing, description) = match own.map_err(|why| why.within(name)) {
            Ok((sharing, description)) => (Ok(sharing), Ok(Some(description))),
            Err(why) => (Err(why.clone()), Err(why)),
        };
        let call = format!("{name}({arguments})");
        let all = comm.share(&call, description)?;
        let mut sharing = sharing?;
        sharing.lens = all.iter().map(|rank| rank.buffers.map(|buffer| buffer.len)).collect();
        let is_whole = |rank: &Description| {
            rank.buffers.into_array().iter().all(|one| one.len == 0 || one.shared.is_some())
        };
        sharing.has_leader = comm.team().len() == comm.size() && all.iter().all(is_whole);
        // The driver may refuse a mapping. Then MPI carries all.
        if !comm.share(&call, sharing.map(&all).map(|has_all| (!has_all).then_some(true)))?.is_empty() {
            let others = sharing.mapped.iter_mut().enumerate().filter(|(rank, _)| *rank != comm.rank());
            others.for_each(|(_, mapped)| *mapped = mapped.map(|_| None));
            sharing.has_leader = false;
        }
        Ok(sharing)
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.comm.rank();
        (0..self.comm.size()).filter(move |&rank| rank != me)
    }

    fn can_map(&self, rank: usize) -> bool {
        self.comm.engine().setup().can_map(self.comm.member(rank), !self.comm.device().is_cpu())
    }

    /// The list and the source are replaced by copies if peers cannot map them.
    fn export(&mut self, mut buffers: Buffers<Region<'a>>) -> Result<Description> {
        let (comm, near) = (self.comm, Vec::from_iter(self.others().filter(|&rank| self.can_map(rank))));
        let export = |ranks: &[usize], buffer: Region<'_>| {
            let exported = ranks.iter().map(|&rank| comm.engine().export(comm.member(rank), buffer));
            if buffer.is_empty() { None } else { exported.collect::<Option<Vec<_>>>()?.pop() }
        };
        for input in [&mut buffers.list, &mut buffers.source] {
            if !near.is_empty() && !input.is_empty() && export(&near, *input).is_none() {
                let copy = self.binder.allocate(Space::Device, input.len())?;
                self.bounces.push(std::mem::replace(input, copy), copy);
            }
        }
        self.mapped[comm.rank()] = buffers.map(Some);
        let may_have_leader = comm.team().len() == comm.size();
        let describe = |ranks: &[usize], buffer: Region<'_>| Described {
            len: buffer.len(),
            shared: export(ranks, buffer),
        };
        let for_leader =
            buffers.map(|buffer| describe(if may_have_leader { &near[..1] } else { &[] }, buffer));
        let (list, source) = (describe(&near, buffers.list), describe(&near, buffers.source));
        Ok(Description { buffers: Buffers { list, source, ..for_leader }, fault: self.fault.words.name })
    }

    /// Maps what this rank's kernels use. False if some of it cannot be.
    fn map(&mut self, all: &[Description]) -> Result<bool> {
        let (comm, mut has_all) = (self.comm, true);
        for rank in self.others() {
            if !self.can_map(rank) || !self.runs_kernels() {
                continue;
            }
            let mut wanted = all[rank].buffers.map(Some);
            if self.has_leader {
                self.others_faults.push(SharedWords::join(comm.device(), all[rank].fault)?);
            } else {
                (wanted.weights, wanted.target, wanted.counts) = (None, None, None);
            }
            let mut outcome = Ok(());
            self.mapped[rank] = wanted.map(|buffer| {
                let Described { len, shared } = buffer?;
                if len == 0 {
                    return Some(Region::of(&[]));
                }
                let imported =
                    shared.map_or(Ok(None), |shared| comm.engine().import(comm.member(rank), &shared));
                let imported = imported.unwrap_or_else(|failure| {
                    outcome = Err(failure);
                    None
                });
                has_all &= imported.is_some();
                imported.map(|(region, mapping)| {
                    self.mappings.push(mapping);
                    region
                })
            });
            outcome?;
        }
        Ok(has_all)
    }

    fn runs_kernels(&self) -> bool {
        !self.has_leader || self.comm.rank() == 0
    }

    pub fn far_ranks(&self) -> Vec<usize> {
        self.others().filter(|&rank| !self.has_leader && self.mapped[rank].source.is_none()).collect()
    }

    /// The tokens of all ranks.
    pub fn tokens(&self) -> usize {
        self.lens.iter().map(|lens| lens.list / self.token_bytes).sum()
    }

    fn parties(&self) -> Result<Vec<Party>> {
        let address = |buffer: Option<Region<'_>>| match buffer {
            Some(buffer) if !buffer.is_empty() => self.binder.address(buffer),
            other => Ok(other.map_or(0, |_| NOWHERE)),
        };
        let (mut parties, mut first) = (Vec::new(), 0);
        for (rank, (lens, mapped)) in self.lens.iter().zip(&self.mapped).enumerate() {
            let words = match rank {
                _ if rank == self.comm.rank() => Some(&self.fault.words),
                _ if self.has_leader => Some(&self.others_faults[rank - 1]),
                _ => None,
            };
            parties.push(Party {
                first,
                source_rows: lens.source / self.row_bytes,
                target_rows: lens.target / self.row_bytes,
                source: address(mapped.source)?,
                weights: address(mapped.weights)?,
                target: address(mapped.target)?,
                counts: address(mapped.counts)?,
                fault: words.map_or(Ok(0), |words| words.on_device(0))?,
            });
            first += lens.list / self.token_bytes;
        }
        parties.push(Party { first, ..Party::default() });
        Ok(parties)
    }

    /// Device memory for so many bytes, as kernels see it.
    pub fn scratch(&mut self, bytes: usize) -> Result<usize> {
        let region = self.binder.allocate(Space::Device, bytes)?;
        self.binder.address(region)
    }

    /// The bytes, up to 16, that all rows are aligned to.
    pub fn alignment(&self) -> usize {
        let buffers = self.mapped.iter().flat_map(|mapped| [mapped.source, mapped.target]).flatten();
        let bits = buffers
            .filter(|buffer| !buffer.is_empty())
            .fold(16 | self.row_bytes, |bits, buffer| bits | buffer.address());
        1 << bits.trailing_zeros()
    }

    /// Lists a run around the kernels that `bind` makes. Up to `sent_rows` go to far ranks, and up to `due_rows` come from
    /// them. Every rank must call it.
    pub fn finish(
        mut self,
        [sent_rows, due_rows]: [usize; 2],
        bind: impl FnOnce(&mut Self, Site) -> Result<Kernels>,
    ) -> Result<(Script<'a>, FaultRecord)> {
        let actions = self.actions(sent_rows, due_rows, bind);
        let actions = self.comm.agree_on(self.fault.call, actions)?;
        self.mappings.extend(self.others_faults.into_iter().map(|words| std::sync::Arc::new(words) as Keep));
        Ok((Script { actions, mappings: self.mappings, memory: self.binder.memory }, self.fault))
    }

    fn actions(
        &mut self,
        sent_rows: usize,
        due_rows: usize,
        bind: impl FnOnce(&mut Self, Site) -> Result<Kernels>,
    ) -> Result<Vec<Action<'a>>> {
        let (comm, far, bounces) =
            (self.comm, self.far_ranks(), Action::Copy(std::mem::take(&mut self.bounces)));
        if !self.runs_kernels() {
            return Ok(vec![
                bounces,
                Action::Lend(vec![comm.member(0)]),
                Action::Reclaim(vec![comm.member(0)]),
            ]);
        }
        let lenders = Vec::from_iter(
            self.others().filter(|rank| far.binary_search(rank).is_err()).map(|rank| comm.member(rank)),
        );
        let borrowers = if self.has_leader { Vec::new() } else { lenders.clone() };

        let lists = self.binder.allocate(Space::Device, self.lens.iter().map(|lens| lens.list).sum())?;
        let (own_list, key) =
            (self.mapped[comm.rank()].list.expect("a rank has its own"), comm.key(Tag::Prepared));
        let (mut from_near, mut by_mpi, mut start) = (Copies::default(), Vec::<Message<'a>>::new(), 0);
        for (rank, (lens, mapped)) in self.lens.iter().zip(&self.mapped).enumerate() {
            let place = lists.bytes(start..start + lens.list);
            start += lens.list;
            match mapped.list {
                Some(list) => from_near.push(list, place),
                None => by_mpi.extend([
                    comm.sending(rank, key, own_list).into(),
                    comm.receiving(rank, key, place).into(),
                ]),
            }
        }

        let mut pinned =
            |bytes: usize| self.binder.allocate(Space::Host, if far.is_empty() { 0 } else { bytes });
        let exchange = CountedExchange {
            outbox: pinned(sent_rows * self.row_bytes)?,
            inbox: pinned(due_rows * self.row_bytes)?,
            spans: pinned(comm.size() * size_of::<Span>())?,
            peers: far.iter().map(|&rank| (rank, comm.member(rank))).collect(),
        };
        let parties = self.parties()?;
        let site = Site {
            parties: self.binder.upload(&parties)?,
            ranks: comm.size(),
            me: comm.rank(),
            first_served: comm.rank(),
            served: if self.has_leader { comm.size() } else { 1 },
            lists: self.binder.address(lists)?,
            row_bytes: self.row_bytes,
            guard: self.guard,
            spans: self.binder.address(exchange.spans)?,
            outbox: self.binder.address(exchange.outbox)?,
            inbox: self.binder.address(exchange.inbox)?,
        };
        let Kernels { before_mpi, delivery } = bind(self, site)?;

        let mut actions = vec![
            bounces,
            Action::Lend(borrowers.clone()),
            Action::StartMpi(by_mpi),
            Action::Borrow(lenders.clone()),
            Action::Copy(from_near),
            Action::FinishMpi,
        ];
        actions.extend(before_mpi.into_iter().map(Action::Kernel));
        actions.extend((!far.is_empty()).then_some(Action::StartCountedMpi(exchange)));
        actions.extend([
            Action::FinishMpi,
            Action::Kernel(delivery),
            Action::Release(lenders),
            Action::Reclaim(borrowers),
        ]);
        Ok(actions)
    }
}
