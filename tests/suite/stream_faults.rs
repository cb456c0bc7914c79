//! A stream that waits for a peer in vain must go on, and the next call must say why.

use std::time::{Duration, Instant};

use rankweave::{Comm, DeviceBuffer, ErrorKind, PreparedGroup, Reduction, Route, Runtime, Status, View};

use crate::data::assert_refused;
use crate::ranks::{Ending, launch, setups, without_mpis_shared_memory};
use crate::streams::{Way, read, ring};

/// The exit status that `timeout` gives at the deadline.
const HUNG: i32 = 124;
const TIMEOUT: Duration = Duration::from_secs(1);

/// Passes if `body` returns on all ranks, for every setup. It leaves the communicator poisoned, so the launch as a whole fails.
fn on_doomed_ranks(ranks: usize, body: impl Fn(&Comm, &dyn Fn())) {
    if let Some(Ending { status, text }) = launch(ranks, &[]) {
        return assert!(
            status != Some(HUNG) && text.matches("<all is as it should be>").count() == ranks,
            "{text}"
        );
    }
    let runtime = Runtime::start(&setups()[0]).unwrap();
    for options in setups() {
        let comm = runtime.world(&options.timeout(TIMEOUT)).unwrap();
        body(&comm, &|| runtime.agree(Ok(())).unwrap());
    }
    println!("<all is as it should be>");
    runtime.agree(Ok(())).unwrap();
}

/// An all_to_allv, and a sum of so many ones.
fn among_all(comm: &Comm) -> PreparedGroup<'static, [DeviceBuffer<u64>; 3]> {
    let buffers = [1, 0, 1]
        .map(|value| DeviceBuffer::from_slice(comm.device(), &vec![value; 1000 * comm.size()]).unwrap());
    let prepared = PreparedGroup::over(buffers, |group, [send, recv, sums]| {
        let counts = &vec![1000; comm.size()];
        group.all_to_allv(comm, View::from(send), counts, recv, counts);
        group.all_reduce(comm, sums, Reduction::Max);
        Ok(())
    });
    prepared.unwrap()
}

#[test]
fn a_peer_that_never_enqueues_is_named_and_its_memory_is_left_alone() {
    on_doomed_ranks(3, |comm, meet| {
        let mut prepared = among_all(comm);
        Way::Enqueued.run(comm, &mut prepared, 1).unwrap();
        let [_, recv, _] = prepared.buffers_mut().unwrap();
        crate::streams::write(comm, recv, &[7; 3000]);
        meet();
        if comm.rank() < 2 {
            let (mut stream, since) = (comm.device().stream().unwrap(), Instant::now());
            // SAFETY: nothing else uses the buffers until the stream has been waited for.
            (0..20).for_each(|_| unsafe { prepared.enqueue(&mut stream) }.unwrap());
            stream.synchronize().unwrap();
            assert!(since.elapsed() < 10 * TIMEOUT, "each run has waited anew");
            assert_refused(comm.barrier(), ErrorKind::Poisoned, &["timed out", "rank 2"]);
            assert_refused(prepared.wait(), ErrorKind::Timeout, &["rank 2"]);
            assert_refused(Way::Enqueued.run(comm, &mut prepared, 1), ErrorKind::Timeout, &["rank 2"]);
        }
        meet();
        if comm.rank() == 2 {
            let [_, recv, _] = prepared.buffers_mut().unwrap();
            assert!(read(comm, recv) == [7; 3000]);
            // Too late: the others' streams have gone on, and must not count as having sent anything.
            assert!(Way::Enqueued.run(comm, &mut prepared, 1).is_err());
        }
        meet();
    });
}

/// Rank 1 replays a graph that receives from rank 2, which never comes, and sends that on to rank 0 by another group.
#[test]
fn what_a_failed_run_was_to_receive_is_not_passed_on() {
    on_doomed_ranks(3, |comm, meet| {
        let me = comm.rank();
        let [mut first, mut second] = [2, 1].map(|sender| {
            let data = DeviceBuffer::from_slice(comm.device(), &[me as u64; 10]).unwrap();
            let mut hop = PreparedGroup::over(data, |group, data| {
                if me == sender {
                    group.send(comm, sender - 1, 0, View::from(data));
                } else if me == sender - 1 {
                    group.recv(comm, sender, 0, data);
                }
                Ok(())
            })
            .unwrap();
            Way::Enqueued.run(comm, &mut hop, 1).unwrap();
            hop
        });
        meet();
        if me == 1 {
            let outcome = comm.device().stream().unwrap().chain(|chain| {
                let ((first, arrived), (second, leaving)) =
                    (chain.group(&mut first)?, chain.group(&mut second)?);
                let graph = chain.capture(|chain| {
                    chain.enqueue(first)?;
                    chain.copy(arrived, leaving)?;
                    chain.enqueue(second)
                })?;
                chain.replay(graph)
            });
            assert_refused(outcome, ErrorKind::Timeout, &["rank 2"]);
            assert_refused(second.wait(), ErrorKind::Timeout, &["rank 2"]);
        } else if me == 0 {
            // It comes just before rank 1's stream goes on, and reads no message that would tell it of the failure.
            std::thread::sleep(TIMEOUT + Duration::from_millis(150));
            let mut stream = comm.device().stream().unwrap();
            // SAFETY: nothing else uses the buffer.
            let enqueued = unsafe { second.enqueue(&mut stream) };
            stream.synchronize().unwrap();
            assert_ne!(second.test(), Status::Success);
            let failure = enqueued.and_then(|()| second.wait()).unwrap_err().to_string();
            assert!(failure.contains("rank 1") || failure.contains("rank 2"), "{failure}");
        }
        meet();
    });
}

#[test]
fn a_peer_that_has_dropped_the_group_is_named() {
    on_doomed_ranks(2, |comm, meet| {
        let mut first = ring(comm, &[1.0, 0.0]);
        Way::Enqueued.run(comm, &mut first, 1).unwrap();
        if comm.rank() == 0 {
            let kind =
                if comm.route(1) == Some(Route::Ipc) { ErrorKind::Cancelled } else { ErrorKind::Timeout };
            assert_refused(Way::Replayed.run(comm, &mut first, 1), kind, &["rank 1"]);
        } else {
            drop(first);
        }
        meet();
    });
}

#[test]
fn a_rank_that_stops_during_a_replay_is_named() {
    for index in 0..setups().len() {
        let environment =
            [("SETUP", index.to_string()), ("DEADLINE", "90".into()), without_mpis_shared_memory()];
        if let Some(Ending { status, text }) = launch(3, &environment) {
            assert!(status.is_some_and(|status| status != 0 && status != HUNG), "status {status:?}\n{text}");
            let errors = Vec::from_iter(text.lines().filter(|line| line.starts_with("<error>")));
            assert!(
                errors.len() >= 2
                    && errors.iter().all(|line| line.contains("timed out") && line.contains("rank 1 ")),
                "{text}"
            );
            continue;
        }
        let options = setups().swap_remove(std::env::var("SETUP").unwrap().parse().unwrap());
        let comm = Comm::init(&options.timeout(2 * TIMEOUT)).unwrap();
        let mut prepared = among_all(&comm);
        Way::Enqueued.run(&comm, &mut prepared, 1).unwrap();
        if comm.rank() == 1 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                // SAFETY: it signals this process alone.
                unsafe { libc::kill(libc::getpid(), libc::SIGSTOP) }
            });
        }
        let failure = (0..).find_map(|_| Way::Replayed.run(&comm, &mut prepared, 100).err()).unwrap();
        println!("\n<error> {failure}");
        // The first rank to go ends the others.
        std::thread::sleep(TIMEOUT);
        std::process::exit(3);
    }
}
