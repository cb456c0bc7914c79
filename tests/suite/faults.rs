//! A rank that dies or stops must end the job.

use std::time::Duration;

use rankweave::{Comm, DeviceBuffer};

use crate::ranks::{Ending, launch, setups};

/// The exit status that `timeout` gives at the deadline.
const HUNG: i32 = 124;

/// Exchanges for ever, until rank 1 gets `signal` in the middle of it. Checks how each setup ends.
fn exchange_until(signal: i32, check: impl Fn(&str)) {
    for index in 0..setups().len() {
        let environment = [("SETUP", index.to_string()), ("DEADLINE", "90".into())];
        if let Some(Ending { status, text }) = launch(3, &environment) {
            assert!(status.is_some_and(|status| status != 0 && status != HUNG), "status {status:?}\n{text}");
            check(&text);
            continue;
        }
        let options = setups().swap_remove(std::env::var("SETUP").unwrap().parse().unwrap());
        let comm = Comm::init(&options.timeout(Duration::from_secs(3))).unwrap();
        let send = DeviceBuffer::<u8>::zeros(comm.device(), 3 << 22).unwrap();
        let mut recv = DeviceBuffer::zeros(comm.device(), 3 << 22).unwrap();
        let mut exchange = || comm.all_to_allv(&send, &[1 << 22; 3], &mut recv, &[1 << 22; 3]);
        exchange().unwrap();
        if comm.rank() == 1 {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(50));
                // SAFETY: it signals this process alone.
                unsafe { libc::kill(libc::getpid(), signal) }
            });
        }
        loop {
            exchange().unwrap();
        }
    }
}

#[test]
fn a_killed_rank_ends_the_job() {
    exchange_until(libc::SIGKILL, |text| assert!(text.to_lowercase().contains("signal"), "{text}"));
}

#[test]
fn a_stopped_rank_is_named() {
    exchange_until(libc::SIGSTOP, |text| assert!(text.contains("no answer from rank 1 "), "{text}"));
}
