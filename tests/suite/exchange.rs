//! Prepared exchanges.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rand::Rng;
use rankweave::{Backend, Comm, DeviceBuffer, ErrorKind, Group, Parts, ViewMut};

use crate::data::{Buffer, PLACES, assert_refused, rng, stamp};
use crate::ranks::{on_ranks, on_ranks_with};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn copy<T: rankweave::Element>(comm: &Comm, from: rankweave::View<'_, T>, to: ViewMut<'_, T>) {
    comm.device().stream().unwrap().scope(|queue| queue.copy(from, to)).unwrap();
}

fn read<T: rankweave::Element>(comm: &Comm, from: rankweave::View<'_, T>) -> Vec<T> {
    let mut values = vec![T::zeroed(); from.len()];
    copy(comm, from, (&mut values).into());
    values
}

fn random_exchanges(comm: &Comm, rounds: usize, most: usize) {
    let (mut rng, me, size) = (rng(11), comm.rank(), comm.size());
    for round in 0..rounds {
        let (scale, width) = ([4, 300, most][round % 3], rng.random_range(1..4));
        let mut count = || if rng.random_bool(0.25) { 0 } else { rng.random_range(0..scale) };
        let counts: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(|_| count()).collect()).collect();
        // All on the device, all in the caller's memory, or each rank as it likes and with gaps.
        let choices: Vec<_> = (0..size)
            .map(|_| [(); 2].map(|()| (rng.random_range(0..3), usize::from(rng.random_bool(0.2)))))
            .collect();
        let [(from, send_gap), (to, recv_gap)] =
            [[(2, 0); 2], [(0, 0); 2], choices[me], choices[me]][round % 4];
        let send_parts = Parts::counts(&counts[me]).of_rows();
        let recv_parts = comm.discover(&send_parts).unwrap();
        let rows = [send_parts.total(), recv_parts.total()];
        let mut send = Buffer::new(comm, PLACES[from], &vec![0u32; rows[0] * (width + send_gap)]);
        let mut recv = Buffer::new(comm, PLACES[to], &vec![0u32; rows[1] * (width + recv_gap)]);
        let send = send.view_mut().matrix(rows[0], width + send_gap).block(.., ..width);
        let recv = recv.view_mut().matrix(rows[1], width + recv_gap).block(.., ..width);
        let mut exchange = comm.prepare(send, &send_parts, recv, &recv_parts).unwrap();
        let part = |from: usize, to: usize, run| {
            (0..counts[from][to] * width).map(move |index| stamp(from, to, run + index) as u32)
        };
        for run in 0..5 {
            let values: Vec<_> = (0..size).flat_map(|to| part(me, to, run)).collect();
            copy(comm, (&values).into(), exchange.send_mut());
            if (run + me) % 3 == 0 {
                Group::scope(|group| Ok(group.exchange(&mut exchange))).map(drop)
            } else {
                exchange.run()
            }
            .unwrap();
            let expected: Vec<_> = (0..size).flat_map(|from| part(from, me, run)).collect();
            assert!(read(comm, exchange.recv()) == expected, "round {round}, run {run}");
        }

        // One wider number goes back for each row.
        let mut answers: Vec<_> =
            read(comm, exchange.recv()).chunks(width).map(|row| u64::from(row[0]) << 8).collect();
        let mut returned = Buffer::new(comm, PLACES[from], &vec![0; rows[0]]);
        let (answers, room) =
            (ViewMut::from(&mut answers).matrix(rows[1], 1), returned.view_mut().matrix(rows[0], 1));
        exchange.reversed(answers, room).unwrap().run().unwrap();
        assert!(
            returned.to_vec().into_iter().eq((0..size)
                .flat_map(|to| part(me, to, 4).step_by(width))
                .map(|first| u64::from(first) << 8))
        );
    }
}

#[test]
fn random_counts_repeat_and_reverse() {
    on_ranks(4, |comm| random_exchanges(comm, 24, 30_000));
}

#[test]
fn pieces_past_the_limit_of_one_call_are_cut() {
    on_ranks_with(3, |options| options.cut_at(1000), |comm| random_exchanges(comm, 12, 5000));
}

#[test]
fn one_rank_exchanges_with_itself() {
    on_ranks(1, |comm| random_exchanges(comm, 8, 5000));
}

#[test]
fn a_rank_that_only_sends_cannot_overrun_its_receiver() {
    on_ranks(2, |comm| {
        let parts = |rank| Parts::sparse((comm.rank() == rank).then_some((1 - rank, 0..3)));
        let mut exchange = comm.prepare(vec![0; 3], parts(0), vec![0; 3], parts(1)).unwrap();
        for run in 0..3000 {
            exchange.send_mut().into_slice().unwrap().fill(run);
            exchange.run().unwrap();
            assert!(comm.rank() == 0 || exchange.recv().into_slice().unwrap() == [run; 3]);
        }
    });
}

#[test]
fn two_exchanges_fly_at_once() {
    on_ranks(3, |comm| {
        let mut group = Group::new();
        let pending = [10, 40_000].map(|len| {
            let buffer = |value| DeviceBuffer::from_slice(comm.device(), &vec![value; 3 * len]).unwrap();
            (
                len,
                group.exchange_owned(
                    comm.prepare(buffer(len + comm.rank()), &[len; 3], buffer(0), &[len; 3]).unwrap(),
                ),
            )
        });
        let flight = group.launch();
        for (len, mut pending) in pending {
            assert!(
                read(comm, pending.wait().unwrap().recv())
                    == [0, 1, 2].map(|from| vec![len + from; len]).concat()
            );
        }
        flight.wait().unwrap();
    });
}

#[test]
fn a_run_allocates_nothing_and_asks_nothing() {
    on_ranks(2, |comm| {
        for (len, gap) in [(10, 0), (100_000, 0), (5_000_000, 3)] {
            let [mut send, mut recv] = [(); 2]
                .map(|()| DeviceBuffer::<u8>::zeros(comm.device(), 2 * len / 10 * (10 + gap)).unwrap());
            let [send, recv] = [&mut send, &mut recv]
                .map(|buffer| buffer.view_mut().matrix(4, len * (10 + gap) / 20).block(.., ..len / 2));
            let parts = Parts::counts(&[2; 2]).of_rows();
            let mut exchange = comm.prepare(send, &parts, recv, &parts).unwrap();
            // A wait may also meet other messages, so the quietest run counts.
            let runs = [(); 20].map(|()| {
                let (allocations, counters) = (ALLOCATIONS.get(), comm.counters());
                exchange.run().unwrap();
                (ALLOCATIONS.get() - allocations, comm.counters() - counters)
            });
            assert_eq!(
                runs.iter().map(|(_, done)| (done.control_messages, done.operations, done.bytes_sent)).min(),
                Some((0, 4, len as u64))
            );
            // The strict device keeps a list of its work.
            if comm.topology().backend() != Backend::Strict {
                assert_eq!(runs.iter().map(|(allocations, _)| *allocations).min(), Some(0));
            }
        }
    });
}

#[test]
fn a_wrong_count_is_refused_when_it_is_prepared() {
    on_ranks(2, |comm| {
        let outcome = comm.prepare(vec![0u8; 2], &[1, 1], vec![0; 3], &[1 + comm.rank(), 1]);
        assert_refused(
            outcome,
            ErrorKind::Invalid,
            &["rank 0 sends 1 byte to rank 1, which expects 2 bytes"],
        );
        random_exchanges(comm, 1, 10);
    });
}
