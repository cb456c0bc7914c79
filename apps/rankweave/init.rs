//! `rankweave init`.

use std::io::Write;
use std::path::Path;

use crate::launch::{BAD_INPUT, DONE, complain, say};

const JOB: &str = include_str!("../../jobs/starter.toml");

pub fn main(dir: &Path) -> u8 {
    let path = dir.join("job.toml");
    let written = std::fs::create_dir_all(dir).and_then(|()| {
        std::fs::File::create_new(&path)?
            .write_all(JOB.as_bytes())
            .inspect_err(|_| drop(std::fs::remove_file(&path)))
    });
    match written {
        Ok(()) => {
            say(format_args!("Wrote {0}. Run it with:\n  mpirun -n 2 rankweave run {0}", path.display()));
            DONE
        }
        Err(cause) => {
            complain(format_args!("cannot write {}: {cause}", path.display()));
            BAD_INPUT
        }
    }
}
