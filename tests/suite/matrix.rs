use rand::Rng;
use rankweave::ndarray::{Array2, ShapeBuilder};
use rankweave::{DistMatrix, ErrorKind, Grid, Layout};

use crate::data::{any_layout, assert_holds, assert_refused, rng, stamp};
use crate::ranks::{on_ranks, on_ranks_with};

#[test]
fn matrices_convert_to_and_from_arrays_of_any_strides() {
    on_ranks_with(
        4,
        |options| options.cut_at(200),
        |comm| {
            let mut rng = rng(4);
            for round in 0..12 {
                let [rows, cols] = [(); 2].map(|()| rng.random_range(0..70));
                let layout = any_layout(&mut rng, comm.size(), [rows, cols]);
                let whole =
                    Array2::from_shape_fn((rows, cols).set_f(round % 2 == 0), |(i, j)| stamp(round, i, j));
                let matrix = DistMatrix::from_global(comm, &layout, whole.view()).unwrap();
                assert_holds(&matrix, &whole);

                let mut tile = Array2::zeros(layout.tile_shape(comm.rank()).f());
                matrix.copy_to_local(tile.view_mut()).unwrap();
                let (again, root) = (DistMatrix::from_local(comm, &layout, tile.view()).unwrap(), round % 4);
                assert_eq!(again.gather(root).unwrap(), (comm.rank() == root).then_some(whole));
            }
        },
    );
}

#[test]
fn blocks_are_dealt_as_scalapack_deals_them() {
    on_ranks(6, |comm| {
        let layout = Layout::block_cyclic([11, 17], [2, 3], Grid::new(2, 3).unwrap()).unwrap();
        let tile = DistMatrix::from_fn(comm, &layout, |i, j| [i, j]).unwrap().to_local().unwrap();
        let rows: Vec<_> = (0..11).filter(|i| i / 2 % 2 == comm.rank() / 3).collect();
        let cols: Vec<_> = (0..17).filter(|j| j / 3 % 3 == comm.rank() % 3).collect();
        assert_eq!(tile, Array2::from_shape_fn((rows.len(), cols.len()), |(i, j)| [rows[i], cols[j]]));
    });
}

#[test]
fn a_layout_or_tile_that_does_not_fit_is_refused_on_all() {
    on_ranks(2, |comm| {
        let layout = |rows, ranks| Layout::blocked([rows, 4], Grid::new(ranks, 1).unwrap()).unwrap();
        assert_refused(DistMatrix::<f32>::zeros(comm, &layout(4, 3)), ErrorKind::Invalid, &["needs 3 ranks"]);
        assert_refused(
            DistMatrix::<f32>::zeros(comm, &layout(4 + comm.rank(), 2)),
            ErrorKind::Invalid,
            &["disagree"],
        );
        let tile = Array2::<f32>::zeros((2 + comm.rank(), 4));
        assert_refused(
            DistMatrix::from_local(comm, &layout(4, 2), tile.view()),
            ErrorKind::Invalid,
            &["rank 1", "3x4", "2x4"],
        );
    });
}
