//! A rank that dies or stops must end the job.

use std::time::Duration;

use rankweave::{Comm, DeviceBuffer, ErrorKind, Group, Kernel, Launch, Runtime, Status};

use crate::data::assert_refused;
use crate::ranks::{Ending, has_gpu, launch, setups, without_mpis_shared_memory};
use crate::skip::skip;

/// The exit status that `timeout` gives at the deadline.
const HUNG: i32 = 124;

/// Exchanges for ever, until rank 1 gets `signal` in the middle of it. Checks how each setup ends.
fn exchange_until(signal: i32, is_prepared: bool, check: impl Fn(&str)) {
    for index in 0..setups().len() {
        let mut environment = vec![("SETUP", index.to_string()), ("DEADLINE", "90".into())];
        environment.extend((signal == libc::SIGSTOP).then(without_mpis_shared_memory));
        if let Some(Ending { status, text }) = launch(3, &environment) {
            assert!(status.is_some_and(|status| status != 0 && status != HUNG), "status {status:?}\n{text}");
            check(&text);
            continue;
        }
        let options = setups().swap_remove(std::env::var("SETUP").unwrap().parse().unwrap());
        let comm = Comm::init(&options.timeout(Duration::from_secs(3))).unwrap();
        let [mut send, mut recv] =
            [(); 2].map(|()| DeviceBuffer::<u8>::zeros(comm.device(), 3 << 22).unwrap());
        let counts = &[1 << 22; 3];
        let mut exchange: Box<dyn FnMut() -> rankweave::Result<()>> = if is_prepared {
            let mut exchange = comm.prepare(&mut send, counts, &mut recv, counts).unwrap();
            Box::new(move || exchange.run())
        } else {
            Box::new(|| comm.all_to_allv(&send, counts, &mut recv, counts))
        };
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
    exchange_until(libc::SIGKILL, false, |text| assert!(text.to_lowercase().contains("signal"), "{text}"));
}

fn names_rank_1(text: &str) {
    assert!(text.contains("no answer from rank 1 "), "{text}");
}

#[test]
fn a_stopped_rank_is_named() {
    exchange_until(libc::SIGSTOP, false, names_rank_1);
}

#[test]
fn a_rank_that_stops_in_a_prepared_exchange_is_named() {
    exchange_until(libc::SIGSTOP, true, names_rank_1);
}

#[test]
fn after_a_poisoning_failure_every_call_says_so() {
    // MPI is not finalised after such a failure, so the launch as a whole fails.
    if let Some(Ending { status, text }) = launch(2, &[]) {
        return assert!(status != Some(HUNG) && text.matches("<all said so>").count() == 2, "{text}");
    }
    let runtime = Runtime::start(&setups()[0]).unwrap();
    for options in setups() {
        let comm = runtime.world(&options.timeout(Duration::from_secs(1))).unwrap();
        // Each waits for the other, on different communicators.
        let other = comm.split(0, 0).unwrap();
        assert_refused([&comm, &other][comm.rank()].barrier(), ErrorKind::Timeout, &["join barrier"]);
        assert_refused(comm.barrier(), ErrorKind::Poisoned, &["earlier failure", "timed out"]);
        let mut group = Group::new();
        let (sent, reached) = (group.send(&other, 0, 0, &[0u8]), group.barrier(&comm));
        assert_refused(group.run(), ErrorKind::Poisoned, &["timed out"]);
        assert_eq!([sent.test(), reached.test()], [Status::Failed; 2]);
    }
    println!("<all said so>");
    runtime.agree(Ok(())).unwrap();
}

#[test]
fn a_failed_kernel_is_an_error_on_all_ranks() {
    const SOURCE: &str = r#"extern "C" __global__ void fail() {
        #ifdef __CUDA_ARCH__
            __trap();
        #else
            __builtin_trap();
        #endif
    }"#;
    if !has_gpu() {
        return skip("a failed kernel needs a GPU");
    }
    for index in 0..setups().len() {
        let environment = [("SETUP", index.to_string()), ("DEADLINE", "60".into())];
        if let Some(Ending { status, text }) = launch(2, &environment) {
            assert!(
                status != Some(HUNG) && text.matches("<got the error>").count() == 2,
                "{status:?}\n{text}"
            );
            continue;
        }
        let options = setups().swap_remove(std::env::var("SETUP").unwrap().parse().unwrap());
        let comm = Comm::init(&options.timeout(Duration::from_secs(20))).unwrap();
        let [send, mut recv] = [(); 2].map(|()| DeviceBuffer::<u8>::zeros(comm.device(), 2 << 20).unwrap());
        let counts = &[1 << 20; 2];
        comm.all_to_allv(&send, counts, &mut recv, counts).unwrap();
        if comm.rank() == 1 {
            let kernel = Kernel::compile(comm.device(), SOURCE, "fail", &[]).unwrap();
            let mut stream = comm.device().stream().unwrap();
            // SAFETY: the kernel has no arguments.
            assert!(
                stream.scope(|queue| unsafe { queue.launch(&kernel, Launch::covering(1), &[]) }).is_err()
            );
        }
        let failure = comm.all_to_allv(&send, counts, &mut recv, counts).unwrap_err();
        assert!(failure.kind() != ErrorKind::Timeout && failure.to_string().contains("rank 1"), "{failure}");
        println!("<got the error>");
        // The first rank to go ends the other.
        return std::thread::sleep(Duration::from_secs(1));
    }
}
