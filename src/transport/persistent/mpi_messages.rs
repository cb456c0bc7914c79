//! The sends and receives of a prepared exchange whose memory MPI takes as it lies.

use crate::error::Result;
use crate::transport::carriers::{Library, MpiComm, Request};
use crate::transport::transfer::{Direction, Transfer};

struct Message<'a> {
    transfer: Transfer<'a>,
    tag: i32,
    /// Present from its start until it has been seen to end.
    request: Option<Request>,
}

/// They are started together and tested together, each time under one turn of MPI's lock.
#[derive(Default)]
pub(super) struct MpiMessages<'a>(Vec<Message<'a>>);

impl<'a> MpiMessages<'a> {
    pub fn push(&mut self, transfer: Transfer<'a>, tag: i32) {
        self.0.push(Message { transfer, tag, request: None });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// # Safety
    /// Their memory must be left alone until [`test`](Self::test) returns true, or they have been abandoned.
    #[inline]
    pub unsafe fn start(&mut self, mpi: &MpiComm) -> Result<()> {
        let _mpi = Library::lock();
        for Message { transfer: Transfer { direction, peer, region, .. }, tag, request } in &mut self.0 {
            // SAFETY: passed on to the caller.
            *request = Some(match direction {
                Direction::Send => unsafe { mpi.send(*region, *peer, *tag) }?,
                Direction::Receive => unsafe { mpi.receive(*region, *peer, *tag) }?,
            });
        }
        Ok(())
    }

    /// Whether all have ended.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let (_mpi, mut all_ended) = (Library::lock(), true);
        for Message { request, .. } in &mut self.0 {
            if request.as_mut().map_or(Ok(true), Request::test)? {
                *request = None;
            } else {
                all_ended = false;
            }
        }
        Ok(all_ended)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Transfer<'a>> {
        self.0.iter().filter(|message| message.request.is_some()).map(|message| &message.transfer)
    }

    /// Stops what can be stopped. Returns the transfers whose memory MPI may still touch.
    pub fn abandon(&mut self) -> Vec<Transfer<'a>> {
        let still_held = |message: &mut Message<'a>| {
            let mut request = message.request.take()?;
            let is_held = match message.transfer.direction {
                Direction::Send => request.test() == Ok(false),
                Direction::Receive => !request.cancel(),
            };
            is_held.then_some(message.transfer)
        };
        self.0.iter_mut().filter_map(still_held).collect()
    }
}
