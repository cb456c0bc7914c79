//! Has the kernel send a dataset to the disk while it is being written. Left to itself, it would start only with the `fsync`
//! that follows. This is only a hint, and the `fsync` reports any failure.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::progress;

const INTERVAL: Duration = Duration::from_millis(10);
/// The bytes that one call sends. A call blocks while the disk's queue is full, so this bounds how long a thread outlives its write.
const WINDOW: usize = 4 << 20;

/// The threads that do this for one file.
#[derive(Default)]
pub(super) struct EarlyWriteback {
    threads: RefCell<Vec<JoinHandle<()>>>,
}

impl EarlyWriteback {
    /// Calls `write`, which fills these `bytes` of the file. It does not wait for the thread, which may be blocked on the disk.
    pub fn during<T>(&self, path: &Path, bytes: Range<u64>, write: impl FnOnce() -> T) -> T {
        let (_writing, has_ended) = mpsc::channel();
        let thread = File::open(path).and_then(|file| {
            let builder = std::thread::Builder::new().name(progress::HELPER_THREAD.into());
            builder.spawn(move || send_until(&has_ended, &file, bytes))
        });
        self.threads.borrow_mut().retain(|earlier| !earlier.is_finished());
        self.threads.borrow_mut().extend(thread);
        write()
    }

    /// Waits until no thread has the file open. NFS cannot remove it before that.
    pub fn finish(&self) {
        self.threads.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

/// Passes over the `bytes` again and again, until the channel is closed.
fn send_until(has_ended: &Receiver<()>, file: &File, bytes: Range<u64>) {
    while has_ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let windows = bytes.clone().step_by(WINDOW);
        for start in windows.take_while(|_| has_ended.try_recv() == Err(TryRecvError::Empty)) {
            let (start, len) = (start as libc::off64_t, WINDOW as libc::off64_t);
            // SAFETY: the file is open.
            unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
        }
    }
}
