//! Where `--trace` may write.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rankweave::{Comm, Error, ErrorKind, Result};

/// Refuses a trace that cannot be written, or would replace `output` or something else than an earlier trace.
/// Every rank must call it.
pub fn check(comm: &Comm, path: &Path, output: Option<&Path>, force: bool) -> Result<()> {
    let refusal =
        |why| Error::new(ErrorKind::Invalid, format!("cannot write the trace {}: {why}", path.display()));
    comm.agree(
        (comm.rank() == 0).then(|| obstacle(path, output, force)).flatten().map(refusal).map_or(Ok(()), Err),
    )
}

/// The file that `path` leads to, which need not exist yet.
fn place(path: &Path) -> Option<PathBuf> {
    let links = std::iter::successors(std::path::absolute(path).ok(), |link| {
        Some(link.parent()?.join(link.read_link().ok()?))
    });
    let last = links.take(40).last()?;
    Some(last.parent()?.canonicalize().ok()?.join(last.file_name()?))
}

fn obstacle(path: &Path, output: Option<&Path>, force: bool) -> Option<String> {
    let is_trace = || {
        let mut start = [0; 18];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"{\"rankweave_trace\""
    };
    let why = match std::fs::metadata(path) {
        _ if place(path).is_none() => "its folder does not exist",
        _ if place(path) == output.and_then(place) => "that is the job's output",
        Ok(existing) if !existing.is_file() => "it exists and is not a file",
        Ok(existing) if !force && existing.len() > 0 && !is_trace() => {
            if output.is_some() {
                "it exists and is not a trace; name another, or give --force"
            } else {
                "it exists and is not a trace"
            }
        }
        _ => {
            // The name under which the trace is written until it is whole.
            let mut draft = path.as_os_str().to_owned();
            draft.push(format!(".{}.part", std::process::id()));
            return File::create_new(&draft)
                .and_then(|_| std::fs::remove_file(draft))
                .err()
                .map(|cause| cause.to_string());
        }
    };
    Some(why.into())
}
