use rankweave::{DeviceBuffer, ErrorKind, Op};

use crate::data::{Buffer, PLACES, assert_refused, product, rng, stamp, whole_matrix};
use crate::ranks::{on_ranks, on_ranks_with};

#[test]
fn copies_join_any_two_places_at_any_alignment() {
    on_ranks(1, |comm| {
        let values: Vec<u8> = (0..700 * 900).map(|index| stamp(0, 0, index) as u8).collect();
        for (from, to) in PLACES.into_iter().flat_map(|from| PLACES.map(|to| (from, to))) {
            for (left, width) in [(0, 900), (1, 3), (4, 64), (16, 800), (7, 601)] {
                let (source, mut target) =
                    (Buffer::new(comm, from, &values), Buffer::new(comm, to, &vec![0u8; 700 * width]));
                let block = source.view().matrix(700, 900).block(.., left..left + width);
                comm.device().stream().unwrap().scope(|queue| queue.copy(block, target.view_mut())).unwrap();
                let expected: Vec<_> =
                    values.chunks(900).flat_map(|row| &row[left..left + width]).copied().collect();
                assert!(target.to_vec() == expected, "{from:?} to {to:?}, columns {left} + {width}");
            }
        }
    });
}

#[test]
fn an_event_completes_with_the_work_before_it() {
    on_ranks(1, |comm| {
        let (device, mut rng) = (comm.device(), rng(3));
        let [a, b] = [[200, 300], [300, 100]].map(|shape| whole_matrix::<f64>(&mut rng, shape));
        let [on_a, on_b] =
            [&a, &b].map(|matrix| DeviceBuffer::from_slice(device, matrix.as_slice().unwrap()).unwrap());
        let mut on_c = DeviceBuffer::<f64>::zeros(device, 200 * 100).unwrap();
        let [mut one, mut other] = [(); 2].map(|()| device.stream().unwrap());
        one.scope(|queue| {
            let (a, b) = ((on_a.view().matrix(200, 300), Op::N), (on_b.view().matrix(300, 100), Op::N));
            queue.gemm(1.0, a, b, 0.0, on_c.view_mut().matrix(200, 100))?;
            let done = queue.record()?;
            other.scope(|queue| queue.wait(&done))?;
            assert!(done.is_complete()?);
            Ok(())
        })
        .unwrap();
        assert_eq!(on_c.to_vec().unwrap(), product(&a, &b).as_slice().unwrap());
    });
}

#[test]
fn the_memory_cap_holds_and_freed_memory_returns() {
    on_ranks_with(
        1,
        |options| options.device_memory(1 << 20),
        |comm| {
            let take = |bytes| DeviceBuffer::<u8>::zeros(comm.device(), bytes);
            let held = take(700_000).unwrap();
            assert_refused(take(700_000), ErrorKind::OutOfMemory, &["under the cap of 1.0 MiB"]);
            assert_refused(
                DeviceBuffer::<u64>::zeros(comm.device(), usize::MAX / 2),
                ErrorKind::OutOfMemory,
                &["overflow"],
            );
            drop(held);
            assert!(take(1 << 20).unwrap().to_vec().unwrap().iter().all(|&byte| byte == 0));
        },
    );
}
