//! A rank of the same node in a prepared exchange: when a run lends it memory, and when it releases that rank's.

use crate::memory::{Segment, ShmSegment};
use crate::transport::carriers::Link;

pub(super) struct Neighbour<S = ShmSegment> {
    pub link: Link<S>,
    /// Whether it copies from or to this rank's memory.
    pub is_borrower: bool,
    /// Whether it copies to it, as the leader of a shared GPU does.
    pub is_writer: bool,
    /// Whether the link becomes two-way, once all ranks have prepared.
    pub is_two_way: bool,
    /// The operations of this rank that use its memory in a run, and how many of them have ended.
    pub tasks: usize,
    tasks_done: usize,
}

/// The rank of a neighbour that has stopped waiting for a run, and so may have changed its memory.
#[derive(Debug)]
pub(super) struct GaveUp(pub usize);

impl<S: Segment> Neighbour<S> {
    pub fn new(link: Link<S>) -> Self {
        Self { link, is_borrower: false, is_writer: false, is_two_way: false, tasks: 0, tasks_done: 0 }
    }

    #[inline]
    pub fn lend(&self, run: u64) {
        if self.is_borrower {
            self.link.lend(run);
        }
    }

    /// Whether it has finished with this rank's memory.
    #[inline]
    pub fn has_finished(&self, run: u64) -> bool {
        !self.is_borrower || self.link.peer_has_released(run)
    }

    /// Keeps it from ever writing this rank's memory again. False if it has begun to, and has not stopped yet.
    pub fn stop_writing(&self, run: u64) -> bool {
        !self.is_writer || self.link.withdraw(run) || self.has_finished(run) || self.link.peer_has_revoked()
    }
}

/// Claims the memory of the `lenders` for a task that may write it.
pub(super) fn claim_all<S: Segment>(
    neighbours: &[Neighbour<S>],
    lenders: &[usize],
    run: u64,
) -> Result<(), GaveUp> {
    let mut links = lenders.iter().map(|&lender| &neighbours[lender].link);
    links.find(|link| !link.claim(run)).map_or(Ok(()), |link| Err(GaveUp(link.peer)))
}

/// Ends a task that has used the memory of the `lenders`, which are positions in `neighbours`.
///
/// It fails if one has given up meanwhile, since its memory may have changed. Then none is released: what the task
/// wrote for one may have come from another.
#[inline(always)]
pub(super) fn end_task<S: Segment>(
    neighbours: &mut [Neighbour<S>],
    lenders: &[usize],
    run: u64,
) -> Result<(), GaveUp> {
    if let Some(&gone) = lenders.iter().find(|&&lender| !neighbours[lender].link.loan_still_holds(run)) {
        return Err(GaveUp(neighbours[gone].link.peer));
    }
    for &lender in lenders {
        let lender = &mut neighbours[lender];
        lender.tasks_done += 1;
        if lender.tasks_done == lender.tasks {
            lender.tasks_done = 0;
            lender.link.release(run);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use loom::thread::spawn;

    use super::*;
    use crate::memory::model::{ModelSegment, check, wait_until};

    fn pair() -> [Neighbour<ModelSegment>; 2] {
        Link::model().map(Neighbour::new)
    }

    #[test]
    fn a_peer_reads_memory_only_during_its_run() {
        check(|| {
            let ([mut owner, mut reader], memory) = (pair(), ModelSegment::new([0]));
            (owner.is_borrower, reader.tasks) = (true, 1);
            let own = memory.clone();
            let owning = spawn(move || {
                for run in 1..=2 {
                    own.flag(0).store(10 * run, Relaxed);
                    owner.lend(run);
                    wait_until(|| owner.has_finished(run));
                }
            });
            for run in 1..=2 {
                wait_until(|| reader.link.peer_has_lent(run));
                assert_eq!(memory.flag(0).load(Relaxed), 10 * run);
                end_task(std::slice::from_mut(&mut reader), &[0], run).unwrap();
            }
            owning.join().unwrap();
        });
    }

    #[test]
    fn a_leader_never_writes_memory_that_its_owner_has_taken_back() {
        check(|| {
            let ([mut owner, mut leader], memory) = (pair(), ModelSegment::new([0]));
            (owner.is_borrower, owner.is_writer, leader.tasks) = (true, true, 1);
            owner.lend(1);
            let shared = memory.clone();
            let leading = spawn(move || {
                let leader = std::slice::from_mut(&mut leader);
                if claim_all(leader, &[0], 1).is_ok() {
                    shared.flag(0).store(10, Relaxed);
                    end_task(leader, &[0], 1).unwrap();
                }
            });
            wait_until(|| owner.stop_writing(1));
            owner.link.revoke();
            memory.flag(0).store(11, Relaxed);
            leading.join().unwrap();
            assert_eq!(memory.flag(0).load(Relaxed), 11);
        });
    }

    /// A leader copies a word from one rank to another, while the first gives up and writes it again.
    #[test]
    fn nobody_has_finished_from_memory_that_was_given_up() {
        const SOURCE: usize = 0;
        const TARGET: usize = 8;
        check(|| {
            let ([mut source, to_source], [mut target, to_target]) = (pair(), pair());
            let (mut leader, memory) = ([to_target, to_source], ModelSegment::new([SOURCE, TARGET]));
            memory.flag(SOURCE).store(10, Relaxed);
            for lender in [&mut source, &mut target] {
                lender.is_borrower = true;
                lender.lend(1);
            }
            for neighbour in &mut leader {
                neighbour.tasks = 1;
            }
            let own = memory.clone();
            let failing = spawn(move || {
                source.link.revoke();
                own.flag(SOURCE).store(11, Relaxed);
            });
            let shared = memory.clone();
            let leading = spawn(move || {
                if leader.iter().all(|neighbour| neighbour.link.peer_has_lent(1)) {
                    shared.flag(TARGET).store(shared.flag(SOURCE).load(Relaxed), Relaxed);
                    let _ = end_task(&mut leader, &[0, 1], 1);
                }
            });
            leading.join().unwrap();
            assert!(!target.has_finished(1) || memory.flag(TARGET).load(Relaxed) == 10);
            failing.join().unwrap();
        });
    }
}
