//! Prepared groups on streams and in graphs. `tests/embed/random_groups.c` also checks random ones against a model.

use std::time::Duration;

use rand::{Rng, rngs::SmallRng};
use rankweave::testing::{ForeignBuffer, ForeignKind};
use rankweave::{
    Algorithm, Backend, Comm, Custom, DeviceBuffer, ErrorKind, Group, Op, Parts, Plan, PreparedGroup,
    Reduction, Route, Status, View, ViewMut,
};

use crate::data::{Buffer, PLACES, assert_refused, rng, stamp};
use crate::ranks::{first_seed, on_ranks, on_ranks_with};

/// The elements in each kind of memory.
const ARENA: usize = 400_000;
const KINDS: usize = 5;

struct Arenas {
    library: [Buffer<u64>; 3],
    own: [ForeignBuffer<u64>; 2],
}

impl Arenas {
    fn new(comm: &Comm) -> Self {
        let zeros = vec![0; ARENA];
        let own = |kind| ForeignBuffer::from_slice(comm.device(), kind, &zeros).unwrap();
        Self {
            library: PLACES.map(|place| Buffer::new(comm, place, &zeros)),
            own: [ForeignKind::Malloc, ForeignKind::MallocAsync].map(own),
        }
    }

    fn views(&mut self) -> [ViewMut<'_, u64>; KINDS] {
        let ([a, b, c], [d, e]) = (self.library.each_mut().map(Buffer::view_mut), &mut self.own);
        [a, b, c, d.view_mut(), e.view_mut()]
    }
}

/// Cuts an operation's buffers from the arenas, in a way that is each rank's own.
struct Dealer<'g> {
    rest: [Option<ViewMut<'g, u64>>; KINDS],
    /// The kinds of memory that it draws from start here.
    first_kind: usize,
    own: SmallRng,
}

impl<'g> Dealer<'g> {
    fn line(&mut self, len: usize) -> ViewMut<'g, u64> {
        let rest = &mut self.rest[self.own.random_range(self.first_kind..KINDS)];
        let (taken, later) = rest.take().unwrap().split_at(len + 1);
        *rest = Some(later);
        taken.slice(..len)
    }

    /// Six elements a unit, perhaps with gaps.
    fn strided(&mut self, units: usize) -> ViewMut<'g, u64> {
        let (rows, gap) = (self.own.random_range(1..4), self.own.random_range(0..3));
        let width = 6 * units / rows;
        self.line(rows * (width + gap)).matrix(rows, width + gap).block(.., ..width)
    }
}

/// Records the operations of this seed. All ranks draw the same.
fn record<'g>(comms: &[Comm; 2], seed: u64, group: &mut Group<'g>, arenas: [ViewMut<'g, u64>; KINDS]) {
    let shared = &mut rng(seed);
    let first_kind = if shared.random() { 0 } else { 2 };
    let mut dealer =
        Dealer { rest: arenas.map(Some), first_kind, own: rng(seed << 8 | comms[0].rank() as u64) };
    for _ in 0..shared.random_range(0..8) {
        let (comm, most) =
            (&comms[shared.random_range(0..2usize)], [3, 100, 1500][shared.random_range(0..3usize)]);
        let (me, size, units) = (comm.rank(), comm.size(), shared.random_range(0..most));
        let [root, peer] = [(); 2].map(|()| shared.random_range(0..size));
        match shared.random_range(0..9) {
            0 => drop(group.barrier(comm)),
            1 => drop(group.broadcast(comm, root, dealer.strided(units))),
            2 => drop(group.all_reduce(comm, dealer.line(6 * units), Reduction::Sum)),
            3 => drop(group.all_gather(comm, View::from(dealer.line(units)), dealer.line(size * units))),
            kind @ (4 | 5) => {
                let counts = Vec::from_iter((0..size * size).map(|_| shared.random_range(0..=units)));
                let (sent, due) = (
                    &counts[me * size..][..size],
                    Vec::from_iter(counts.iter().copied().skip(me).step_by(size)),
                );
                let (send, recv) =
                    (View::from(dealer.line(sent.iter().sum())), dealer.line(due.iter().sum()));
                let (sent, due) = (Parts::counts(sent), Parts::counts(&due));
                match kind {
                    4 => drop(group.all_to_allv(comm, send, sent, recv, due)),
                    _ => drop(group.all_to_allv_with(
                        comm,
                        &Plan::builtin(Algorithm::Bruck),
                        send,
                        sent,
                        recv,
                        due,
                    )),
                }
            }
            _ => {
                (me == root).then(|| group.send(comm, peer, 0, View::from(dealer.strided(units))));
                (me == peer).then(|| group.recv(comm, root, 0, dealer.strided(units)));
            }
        }
    }
}

pub fn write<T: rankweave::Element>(comm: &Comm, to: ViewMut<'_, T>, values: &[T]) {
    comm.device().stream().unwrap().scope(|queue| queue.copy(values, to.slice(..values.len()))).unwrap();
}

pub fn read<T: rankweave::Element>(comm: &Comm, from: ViewMut<'_, T>) -> Vec<T> {
    let mut found = vec![T::zeroed(); from.len()];
    comm.device().stream().unwrap().scope(|queue| queue.copy(from, &mut found)).unwrap();
    found
}

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Blocking,
    Enqueued,
    Replayed,
}

pub const WAYS: [Way; 3] = [Way::Blocking, Way::Enqueued, Way::Replayed];

impl Way {
    /// So many runs, back to back.
    pub fn run<B: rankweave::Buffers>(
        self,
        comm: &Comm,
        group: &mut PreparedGroup<'_, B>,
        times: usize,
    ) -> rankweave::Result<()> {
        if matches!(self, Self::Blocking) {
            return (0..times).try_for_each(|_| group.run());
        }
        comm.device().stream()?.chain(|chain| {
            let (group, _) = chain.group(group)?;
            if matches!(self, Self::Enqueued) {
                return (0..times).try_for_each(|_| chain.enqueue(group));
            }
            let graph = chain.capture(|chain| chain.enqueue(group))?;
            (0..times).try_for_each(|_| chain.replay(graph))
        })
    }
}

#[test]
fn random_groups_give_the_same_results_blocking_enqueued_and_replayed() {
    on_ranks(4, |comm| {
        let comms = [comm.clone(), comm.split(0, comm.size() - comm.rank()).unwrap()];
        let (mut arenas, mut twins) = (Arenas::new(comm), Arenas::new(comm));
        for seed in first_seed()..first_seed() + 12 {
            let mut prepared = PreparedGroup::over(arenas.views(), |group, views| {
                record(&comms, seed, group, views);
                Ok(())
            })
            .unwrap();
            for turn in 0..4 {
                let (way, times) = (WAYS[(seed as usize + turn) % 3], 1 + turn % 3);
                let values = Vec::from_iter((0..ARENA).map(|index| stamp(comm.rank(), turn, index)));
                prepared
                    .buffers_mut()
                    .unwrap()
                    .into_iter()
                    .chain(twins.views())
                    .for_each(|view| write(comm, view, &values));
                way.run(comm, &mut prepared, times).unwrap();
                for _ in 0..times {
                    let mut once = Group::new();
                    record(&comms, seed, &mut once, twins.views());
                    once.run().unwrap();
                }
                let [found, expected] = [prepared.buffers_mut().unwrap(), twins.views()]
                    .map(|all| all.map(|view| read(comm, view)));
                assert!(found == expected, "seed {seed}, turn {turn}, {way:?}");
            }
        }
        comm.barrier().unwrap();
    });
}

/// Each rank sends the first half of a buffer to its right, and receives the second from its left.
pub fn ring(comm: &Comm, values: &[f64]) -> PreparedGroup<'static, DeviceBuffer<f64>> {
    let (me, size) = (comm.rank(), comm.size());
    let prepared =
        PreparedGroup::over(DeviceBuffer::from_slice(comm.device(), values).unwrap(), |group, data| {
            let (send, recv) = data.split_at(values.len() / 2);
            group.send(comm, (me + 1) % size, 0, View::from(send));
            group.recv(comm, (me + size - 1) % size, 0, recv);
            Ok(())
        });
    prepared.unwrap()
}

#[test]
fn kernels_and_exchanges_take_turns_on_one_buffer() {
    const LEN: usize = 3000;
    const STEPS: usize = 20;
    on_ranks(3, |comm| {
        let first =
            |rank: usize| Vec::from_iter((0..2 * LEN).map(|index| (stamp(rank, 0, index) % 1000) as f64));
        let (mut ring, mut minus_two) =
            (ring(comm, &first(comm.rank())), DeviceBuffer::from_slice(comm.device(), &[-2.0]).unwrap());
        let found = comm.device().stream().unwrap().chain(|chain| {
            let ((ring, data), factor) = (chain.group(&mut ring)?, chain.buffer(&mut minus_two)?);
            let (send, recv) = (data.slice(..LEN), data.slice(LEN..));
            let graph = chain.capture(|chain| {
                chain.enqueue(ring)?;
                chain.gemm(1.0, (factor, Op::N), (recv, Op::N), 0.0, send)
            })?;
            for _ in 0..STEPS / 2 {
                chain.replay(graph)?;
                chain.enqueue(ring)?;
                chain.gemm(1.0, (factor, Op::N), (recv, Op::N), 0.0, send)?;
            }
            chain.to_vec(send)
        });
        let origin = first((comm.rank() + 3 * STEPS - STEPS) % 3);
        assert!(
            found.unwrap()
                == Vec::from_iter(origin[..LEN].iter().map(|value| value * (-2f64).powi(STEPS as i32)))
        );
    });
}

#[test]
fn the_host_goes_on_while_its_stream_waits_for_a_peer() {
    on_ranks(2, |comm| {
        let (me, mut stream) = (comm.rank(), comm.device().stream().unwrap());
        let mut ring = ring(comm, &[me as f64, -1.0]);
        // Over NCCL, the first one waits for the peers.
        Way::Enqueued.run(comm, &mut ring, 1).unwrap();
        write(comm, ring.buffers_mut().unwrap(), &[10.0 + me as f64]);
        let mut other = comm.device().stream().unwrap();
        for turn in 0..2 {
            if me == turn {
                // SAFETY: nothing else uses the buffer until the wait below.
                unsafe { ring.enqueue(&mut stream).and_then(|()| ring.enqueue(&mut other)) }.unwrap();
            }
            if me == 0 && turn == 0 {
                assert_eq!(ring.wait_timeout(Duration::from_millis(20)), Status::InProgress);
                assert_refused(ring.buffers_mut(), ErrorKind::Invalid, &["in use"]);
            }
            comm.barrier().unwrap();
        }
        // A plain run comes after those that are enqueued.
        ring.run().unwrap();
        assert_eq!(read(comm, ring.buffers_mut().unwrap()), [10.0 + me as f64, 11.0 - me as f64]);
    });
}

#[test]
fn within_a_node_a_run_needs_no_host() {
    on_ranks_with(
        3,
        |options| options.transport(rankweave::Transport::Ipc).pretend_nodes(1),
        |comm| {
            assert_eq!(comm.route((comm.rank() + 1) % 3), Some(Route::Ipc));
            let sums = DeviceBuffer::from_slice(comm.device(), &[1_u64; 3000]).unwrap();
            let mut prepared = PreparedGroup::over(sums, |group, sums| {
                group.all_reduce(comm, sums, Reduction::Sum);
                group.barrier(comm);
                Ok(())
            })
            .unwrap();
            // While this thread has MPI's lock, no other can call MPI.
            let _mpi = rankweave::testing::lock_mpi();
            let mut stream = comm.device().stream().unwrap();
            // SAFETY: nothing else uses the buffer until the stream has been waited for.
            (0..4).for_each(|_| unsafe { prepared.enqueue(&mut stream) }.unwrap());
            stream.synchronize().unwrap();
            assert!(read(comm, prepared.buffers_mut().unwrap()) == [81; 3000]);
        },
    );
}

#[test]
fn a_group_with_an_operation_of_the_host_is_refused_on_all_ranks() {
    on_ranks(3, |comm| {
        let mut group = Group::new();
        group.barrier(comm);
        if comm.rank() == 1 {
            group.custom_each_run(comm, || Custom::new(|| Ok(()), |()| Ok(true)));
        }
        let mut prepared = group.prepare().unwrap();
        assert_refused(
            Way::Enqueued.run(comm, &mut prepared, 1),
            ErrorKind::Invalid,
            &["cannot be enqueued", "custom"],
        );
        prepared.run().unwrap();
        Way::Replayed.run(comm, &mut Group::new().prepare().unwrap(), 2).unwrap();
    });
}

#[test]
fn a_chain_refuses_what_would_race() {
    on_ranks(1, |comm| {
        let mut data =
            DeviceBuffer::from_slice(comm.device(), &Vec::from_iter((0..12).map(f64::from))).unwrap();
        let mut stream = comm.device().stream().unwrap();
        let found = stream.chain(|chain| {
            let all = chain.buffer(&mut data)?.matrix(3, 4);
            let invalid = ErrorKind::Invalid;
            assert_refused(chain.copy(all.block(.., ..2), all.block(.., 1..3)), invalid, &["overlap"]);
            assert_refused(chain.copy(all.block(..1, ..3), all.block(.., 2..3)), invalid, &["overlap"]);
            let square = all.block(.., ..3);
            assert_refused(
                chain.gemm(1.0, (square, Op::N), (square, Op::N), 0.0, square),
                invalid,
                &["overlaps"],
            );
            assert_refused(chain.capture(|chain| chain.wait()), invalid, &["during a capture"]);
            chain.copy(all.block(.., ..2), all.block(.., 2..))?;
            chain.to_vec(all)
        });
        assert_eq!(found.unwrap(), [0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9].map(f64::from));

        let aliasing = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            stream.chain(|chain| {
                let all = chain.buffer(&mut data)?;
                chain.run_on_cpu(move |memory| {
                    memory.write(all.slice(..5))[0] = memory.read(all.slice(4..))[0]
                })
            })
        }));
        match comm.device().info().backend {
            Backend::Cuda | Backend::Hip => {
                assert_refused(aliasing.unwrap(), ErrorKind::Unavailable, &["no host code"])
            }
            _ => assert!(aliasing.unwrap_err().downcast_ref::<&str>().unwrap().contains("borrowed twice")),
        }
    });
}
