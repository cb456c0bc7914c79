//! Memory and streams that are the host program's own.

use rankweave::{
    DeviceBuffer, DistMatrix, DistView, DistViewMut, ErrorKind, Gemm, Group, Hdf5, Op, Reduction, View,
    ViewMut,
};

use crate::data::{any_layout, assert_holds, assert_refused, product, rng, stamp, whole_matrix};
use crate::ranks::on_ranks;

#[test]
fn device_memory_that_is_not_the_librarys_takes_every_route() {
    on_ranks(3, |comm| {
        let (me, len) = (comm.rank(), 70_000);
        let values = Vec::from_iter((0..3 * len).map(|index| stamp(me, index / len, index % len)));
        let (send, mut recv) = (
            DeviceBuffer::from_slice(comm.device(), &values).unwrap(),
            DeviceBuffer::zeros(comm.device(), 3 * len).unwrap(),
        );
        let expected = Vec::from_iter((0..3 * len).map(|index| stamp(index / len, me, index % len)));
        comm.all_to_allv(send.view().foreign(), &[len; 3], recv.view_mut().foreign(), &[len; 3]).unwrap();
        assert!(recv.to_vec().unwrap() == expected);

        let mut back = DeviceBuffer::zeros(comm.device(), 3 * len).unwrap();
        comm.prepare(recv.view_mut().foreign(), &[len; 3], back.view_mut(), &[len; 3])
            .unwrap()
            .run()
            .unwrap();
        assert!(back.to_vec().unwrap() == values);

        let mut group = Group::new();
        group.send(comm, (me + 1) % 3, 0, send.view().foreign().matrix(3, len).block(.., ..5));
        group.recv(comm, (me + 2) % 3, 0, recv.view_mut().foreign().slice(..15));
        group.all_reduce(comm, back.view_mut().foreign().slice(..1), Reduction::Max);
        group.run().unwrap();
        assert!(
            (0..15)
                .eq((0..15).filter(|&at| recv.to_vec().unwrap()[at] == stamp((me + 2) % 3, at / 5, at % 5)))
        );
        assert_eq!(Some(back.to_vec().unwrap()[0]), (0..3).map(|rank| stamp(rank, 0, 0)).max());

        let mut rng = rng(4);
        for _ in 0..4 {
            let wholes = [(); 3].map(|()| whole_matrix::<f64>(&mut rng, [30, 30]));
            let layouts = [(); 3].map(|()| any_layout(&mut rng, 3, [30, 30]));
            let [a, b, mut c] = [0, 1, 2]
                .map(|index| DistMatrix::from_global(comm, &layouts[index], wholes[index].view()).unwrap());
            let [a, b] = [&a, &b]
                .map(|matrix| DistView::from_tile(comm, matrix.layout(), matrix.tile().foreign()).unwrap());
            Gemm::new()
                .run(a, b, DistViewMut::from_tile(comm, &layouts[2], c.tile_mut().foreign()).unwrap())
                .unwrap();
            assert_holds(&c, &product(&wholes[0], &wholes[1]));
        }
    });
}

#[test]
fn raw_pointers_and_streams_are_adopted() {
    on_ranks(1, |comm| {
        let (device, own) = (comm.device(), comm.device().stream().unwrap());
        let (a, mut c, mut host) = (
            DeviceBuffer::from_slice(device, &[1.0, 2.0, 9.0, 3.0, 4.0]).unwrap(),
            DeviceBuffer::<f64>::zeros(device, 4).unwrap(),
            [0.0; 4],
        );
        // SAFETY: all outlive their views, and `own` outlives the stream that stands for it.
        unsafe {
            let mut stream = device.adopt_stream(own.as_raw()).unwrap();
            let square = (View::from_raw_parts(device, a.view().as_ptr(), [2, 2], 3).unwrap(), Op::N);
            stream.scope(|queue| queue.gemm(1.0, square, square, 0.0, c.view_mut().matrix(2, 2))).unwrap();
            stream
                .scope(|queue| queue.copy(&c, ViewMut::from_raw_parts(device, host.as_mut_ptr(), [1, 4], 4)?))
                .unwrap();
            assert_refused(
                View::from_raw_parts(device, a.view().as_ptr(), [2, 3], 2),
                ErrorKind::Invalid,
                &["pitch"],
            );
            assert_refused(
                View::<f64>::from_raw_parts(device, std::ptr::null(), [1, 1], 1),
                ErrorKind::Invalid,
                &["null"],
            );
        }
        assert_eq!(host, [7.0, 10.0, 15.0, 22.0]);
    });
}

#[test]
fn matrices_in_any_layout_go_to_a_file_and_back() {
    on_ranks(4, |comm| {
        let mut process = [std::process::id()];
        comm.broadcast(0, &mut process).unwrap();
        let (path, mut rng) = (std::env::temp_dir().join(format!("rankweave-{}.h5", process[0])), rng(5));
        let whole = whole_matrix::<f32>(&mut rng, [23, 31]);
        let layout = any_layout(&mut rng, 4, [23, 31]).first_block([13, 1]).unwrap();
        let matrix = DistMatrix::from_global(comm, &layout, whole.view()).unwrap();
        Hdf5::at(comm, &path)
            .with("A", &matrix)
            .with("/part/t", matrix.view().block(2.., ..7).t())
            .write()
            .unwrap();
        let file = Hdf5::at(comm, &path);
        assert_eq!(file.shape("part/t").unwrap(), [7, 21]);
        let mut wide = DistMatrix::<f64>::zeros(comm, &any_layout(&mut rng, 4, [31, 23])).unwrap();
        file.read("/A", wide.view_mut().t()).unwrap();
        assert_holds(&wide, &whole.t().mapv(f64::from));
        wide.fill(|i, j| if i < 7 && j >= 2 { f64::NAN } else { whole[[j, i]].into() }).unwrap();
        file.read("/part/t", wide.view_mut().block(..7, 2..)).unwrap();
        assert_holds(&wide, &whole.t().mapv(f64::from));
        assert!(comm.rank() > 0 || std::fs::remove_file(&path).is_ok());
    });
}
