//! Sizes past 32 bits. Each takes up to 20 GB, so they run one at a time, through `make test-slow`.
//! Their quick twins are the tests that use `cut_at`.

use rankweave::{Comm, DeviceBuffer, DistMatrix, Gemm, Grid, Layout, Parts, View};

use crate::data::stamp;
use crate::ranks::{has_gpu, on_ranks, on_ranks_with};
use crate::skip::skip;

const CHUNK: usize = 1 << 22;

fn stamped(comm: &Comm, len: usize) -> DeviceBuffer<u64> {
    let mut buffer = DeviceBuffer::zeros(comm.device(), len).unwrap();
    for start in (0..len).step_by(CHUNK) {
        let values: Vec<_> =
            (start..len.min(start + CHUNK)).map(|index| stamp(comm.rank(), 0, index)).collect();
        let part = buffer.view_mut().slice(start..start + values.len());
        comm.device().stream().unwrap().scope(|queue| queue.copy(&values, part)).unwrap();
    }
    buffer
}

fn assert_each<T: rankweave::Element + PartialEq>(
    comm: &Comm,
    data: View<'_, T>,
    expected: impl Fn(usize) -> T,
) {
    for start in (0..data.len()).step_by(CHUNK) {
        let mut values = vec![T::zeroed(); CHUNK.min(data.len() - start)];
        let part = data.slice(start..start + values.len());
        comm.device().stream().unwrap().scope(|queue| queue.copy(part, &mut values)).unwrap();
        assert!(
            values.into_iter().zip(start..).all(|(value, index)| value == expected(index)),
            "from {start}"
        );
    }
}

#[test]
#[ignore = "needs 9 GB: make test-slow"]
fn a_message_over_4_gib_and_a_displacement_behind_it() {
    on_ranks(2, |comm| {
        let len = (1 << 29) + 3;
        let (big, small) = (Parts::counts(&[len, 5]), Parts::counts(&[0, 5]));
        let (send_parts, recv_parts) =
            if comm.rank() == 0 { (Parts::counts(&[0, len]), Parts::counts(&[0, 0])) } else { (small, big) };
        let mut send = stamped(comm, send_parts.total());
        for is_prepared in [false, true] {
            let mut recv = DeviceBuffer::zeros(comm.device(), recv_parts.total()).unwrap();
            match is_prepared {
                true => comm
                    .prepare(&mut send, &send_parts, &mut recv, &recv_parts)
                    .and_then(|mut exchange| exchange.run()),
                false => comm.all_to_allv(&send, &send_parts, &mut recv, &recv_parts),
            }
            .unwrap();
            assert_each(comm, recv.view(), |index| stamp(index / len, 0, index % len));
        }
    });
}

#[test]
#[ignore = "needs 7 GB: make test-slow"]
fn a_broadcast_over_2_gib() {
    on_ranks(3, |comm| {
        let mut data = stamped(comm, (1 << 28) + 1);
        comm.broadcast(1, &mut data).unwrap();
        assert_each(comm, data.view(), |index| stamp(1, 0, index));
    });
}

#[test]
#[ignore = "needs 9 GB: make test-slow"]
fn a_tile_of_more_than_2_to_the_31_elements() {
    on_ranks(1, |comm| {
        let (n, layout) = (46_400, |shape| Layout::blocked(shape, Grid::new(1, 1).unwrap()).unwrap());
        let value = |i, l| (stamp(l, 0, i) % 9) as f32;
        let a = DistMatrix::from_fn(comm, &layout([n, 2]), value).unwrap();
        let b = DistMatrix::from_fn(comm, &layout([2, n]), |l, j| value(j, l + 2)).unwrap();
        let mut c = DistMatrix::zeros(comm, &layout([n, n])).unwrap();
        Gemm::new().run_checked(&a, &b, &mut c).unwrap();
        // Indexing an ndarray this often would take minutes in a debug build.
        let [a0, a1, b0, b1] = [0, 1, 2, 3].map(|l| Vec::from_iter((0..n).map(|i| value(i, l))));
        assert_each(comm, c.tile(), |index| {
            let (i, j) = (index / n, index % n);
            a0[i] * b0[j] + a1[i] * b1[j]
        });
    });
}

#[test]
#[ignore = "needs a whole GPU: make test-cuda"]
fn an_allocation_waits_for_peers_to_unmap_what_was_dropped() {
    if !has_gpu() {
        return skip("only a GPU runs out of memory");
    }
    on_ranks_with(
        2,
        |options| options.device_memory(usize::MAX),
        |comm| {
            let most = comm.device().available_memory() / 10 * 6;
            for round in 0..3 {
                let len = if comm.rank() == 0 { most + (round << 20) } else { 2 << 20 };
                let send = DeviceBuffer::<u8>::zeros(comm.device(), len).unwrap();
                let received = comm.all_to_allv_discover(&send, &[1 << 20; 2]).unwrap();
                assert!(received.data.to_vec().unwrap() == vec![0; 2 << 20]);
            }
        },
    );
}
