//! Arrays in any memory to files and back. `tests/jobs/test_array_files.py` compares such files with h5py's.

use rand::Rng;
use rankweave::half::bf16;
use rankweave::ndarray::{Array2, Axis, stack};
use rankweave::{Attribute, Comm, DistArray, DistArrayMut, ErrorKind, Hdf5};

use crate::data::{assert_refused, rng};
use crate::nd_data::{Cut, Stored, any_shape, noise};
use crate::ranks::{first_seed, on_ranks_with};

/// Calls `body` with the name of a file that does not exist, in a folder that all ranks share.
fn with_path(ranks: usize, body: impl Fn(&Comm, &std::path::Path)) {
    on_ranks_with(
        ranks,
        |options| options.cut_at(4000),
        |comm| {
            let mut id = [std::process::id()];
            comm.broadcast(0, &mut id).unwrap();
            let folder = std::env::temp_dir().join(format!("rankweave-arrays-{}", id[0]));
            std::fs::create_dir_all(&folder).unwrap();
            body(comm, &folder.join("out.h5"));
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                std::fs::remove_dir_all(folder).unwrap();
            }
            comm.barrier().unwrap();
        },
    );
}

#[test]
fn records_are_stacked_and_read_back_in_another_cut() {
    with_path(4, |comm, path| {
        for seed in first_seed()..first_seed() + 8 {
            let (mut shared, mut own, me) = (rng(seed), rng(seed << 8 | comm.rank() as u64), comm.rank());
            let (shape, name) = (any_shape(&mut shared), format!("series/{seed}"));
            let snapshots = [(); 2].map(|()| noise::<[u16; 3]>(&mut shared, &shape));
            for whole in &snapshots {
                let (cut, ghosts) =
                    (Cut::any(&mut shared, 4, &shape), vec![usize::from(shape.len() == 3); shape.len()]);
                let piece = cut.piece(&mut own, me, whole, &ghosts);
                let stored = Stored::new(comm, &mut own, &piece);
                let array = DistArray::with_ghosts(comm, &cut.decomposition, &ghosts, stored.view()).unwrap();
                let file = Hdf5::at(comm, path).stack(&name, array);
                if shared.random() { file.gzip(1) } else { file }.add().unwrap();
            }

            let (file, both) =
                (Hdf5::at(comm, path), stack(Axis(0), &snapshots.each_ref().map(|it| it.view())).unwrap());
            assert_eq!(file.dims(&name).unwrap(), both.shape());
            let cut = Cut::any(&mut shared, 4, both.shape());
            let expected = cut.piece(&mut own, me, &both, &vec![0; both.ndim()]);
            let before = noise::<[u16; 3]>(&mut own, expected.shape());
            let mut stored = Stored::new(comm, &mut own, &before);
            file.read_array(&name, DistArrayMut::new(comm, &cut.decomposition, stored.view_mut()).unwrap())
                .unwrap();
            stored.assert_holds(&expected, &format!("seed {seed}"));
        }
    });
}

#[test]
fn scalars_attributes_and_uneven_rows_come_back() {
    with_path(3, |comm, path| {
        let rows = Array2::from_shape_fn((comm.rank() * 2, 3), |(i, j)| 100 * comm.rank() + 10 * i + j);
        let attributes: [Attribute; 6] = [
            "température".into(),
            Attribute::Texts(vec!["x".into(), String::new()]),
            0.1.into(),
            vec![0.5].into(),
            i64::MIN.into(),
            Vec::<i64>::new().into(),
        ];
        let file = Hdf5::at(comm, path).with_array("ids", DistArray::join(comm, 0, &rows).unwrap());
        let file = file.with_scalar("first", comm.rank() as u8 + 7).with_scalar("brain", bf16::PI);
        let with_attributes = attributes
            .iter()
            .enumerate()
            .fold(file, |file, (index, value)| file.attribute("ids", &format!("key {index}"), value.clone()));
        with_attributes.write().unwrap();

        let file = Hdf5::at(comm, path);
        for (index, value) in attributes.iter().enumerate() {
            assert_eq!(&file.read_attribute("ids", &format!("key {index}")).unwrap(), value);
        }
        assert_eq!([file.dims("ids").unwrap(), file.dims("first").unwrap()], [vec![6, 3], vec![]]);
        assert_eq!(file.read_scalar::<f32>("first", "").unwrap(), 7.0);
        assert_eq!(file.read_scalar::<bf16>("brain", "").unwrap(), bf16::PI);
        assert_eq!(file.read_scalar::<u8>("ids", "-1, 2").unwrap(), 232);
        assert_refused(file.read_scalar::<i8>("ids", "-1, 2"), ErrorKind::Invalid, &["232", "no i8"]);
        assert_refused(file.read_scalar::<u8>("ids", "0"), ErrorKind::Invalid, &["[3]", "not one"]);
        assert_refused(file.read_scalar::<[u8; 8]>("ids", "0, 0"), ErrorKind::Invalid, &["8-byte elements"]);
        assert_refused(file.read_attribute("ids", "absent"), ErrorKind::Invalid, &["does not exist"]);
        assert_refused(file.gzip(4).with_scalar("late", 1).add(), ErrorKind::Invalid, &["listed before"]);
        let file = Hdf5::at(comm, path).with_scalar(["one", "other"][comm.rank() % 2], 1);
        assert_refused(file.add(), ErrorKind::Invalid, &["disagree"]);
    });
}
