//! Tables of the objects that the program knows by handles.
//!
//! A handle is a place in a table, below a serial number that is never used again in any table. So a lookup is an
//! index and a comparison, and a stale or a made-up handle finds nothing.

use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use weave::{Error, ErrorKind, Result};

use crate::boundary::invalid;

/// The bits of a handle that hold its place.
const PLACE: usize = (1 << 24) - 1;

fn new_handle(place: usize) -> usize {
    static SERIAL: AtomicUsize = AtomicUsize::new(PLACE + 1);
    SERIAL.fetch_add(PLACE + 1, Relaxed) | place
}

fn full() -> Error {
    Error::new(ErrorKind::OutOfMemory, "there are too many handles: destroy some")
}

/// A table for one thread at a time.
pub struct Handles<T> {
    /// What an error says of a handle that is not here.
    refusal: &'static str,
    /// Each value with its handle.
    places: Vec<Option<(usize, T)>>,
    vacant: Vec<usize>,
}

impl<T> Handles<T> {
    pub const fn new(refusal: &'static str) -> Self {
        Self { refusal, places: Vec::new(), vacant: Vec::new() }
    }

    pub fn insert<H>(&mut self, value: T) -> Result<*mut H> {
        let place = self.vacant.pop().unwrap_or(self.places.len());
        if place > PLACE {
            return Err(full());
        } else if place == self.places.len() {
            self.places.push(None);
        }
        let handle = new_handle(place);
        self.places[place] = Some((handle, value));
        Ok(std::ptr::without_provenance_mut(handle))
    }

    #[inline]
    pub fn get<H>(&mut self, handle: *mut H) -> Result<&mut T> {
        match self.places.get_mut(handle.addr() & PLACE) {
            Some(Some((own, value))) if *own == handle.addr() => Ok(value),
            _ => Err(invalid(self.refusal)),
        }
    }

    pub fn remove<H>(&mut self, handle: *mut H) -> Result<T> {
        let place = handle.addr() & PLACE;
        let entry =
            self.places.get_mut(place).and_then(|entry| entry.take_if(|(own, _)| *own == handle.addr()));
        let (_, value) = entry.ok_or_else(|| invalid(self.refusal))?;
        self.vacant.push(place);
        Ok(value)
    }
}

/// A table that all threads use without a lock. It counts the users of each value, and removes none that has any.
pub struct SharedHandles<T>([Slot<T>; SLOTS]);

/// As many as Open MPI has communicators. Those that are never used take no memory.
const SLOTS: usize = 1 << 16;

struct Slot<T> {
    /// 0 if the slot is vacant. Otherwise the handle, with the number of users in the bits of its place. The table
    /// itself is one of them.
    state: AtomicUsize,
    value: AtomicPtr<T>,
}

/// One use of a value of a [`SharedHandles`].
pub struct Held<T: 'static> {
    state: &'static AtomicUsize,
    value: NonNull<T>,
}

/// Why a value cannot be removed.
pub enum Kept {
    Unknown,
    InUse,
}

impl<T: Send + Sync> SharedHandles<T> {
    pub const fn new() -> Self {
        Self([const { Slot { state: AtomicUsize::new(0), value: AtomicPtr::new(null_mut()) } }; SLOTS])
    }

    pub fn insert<H>(&self, value: T) -> Result<*mut H> {
        let mut value = Box::new(value);
        let claim = |slot: &Slot<T>| {
            slot.value.compare_exchange(null_mut(), &raw mut *value, AcqRel, Relaxed).is_ok()
        };
        let place = self.0.iter().position(claim).ok_or_else(full)?;
        self.0[place].value.store(Box::into_raw(value), Relaxed);
        let handle = new_handle(place);
        self.0[place].state.store((handle & !PLACE) + 1, Release);
        Ok(std::ptr::without_provenance_mut(handle))
    }

    #[inline]
    pub fn hold<H>(&'static self, handle: *mut H) -> Option<Held<T>> {
        let slot = self.0.get(handle.addr() & PLACE)?;
        let unused = (handle.addr() & !PLACE) + 1;
        // The other half of the count is left to clones.
        let one_more = |state: usize| (state.wrapping_sub(unused) < PLACE / 2).then(|| state + 1);
        slot.state.fetch_update(Acquire, Relaxed, one_more).ok()?;
        Some(Held { state: &slot.state, value: NonNull::new(slot.value.load(Relaxed))? })
    }

    pub fn remove<H>(&self, handle: *mut H) -> Result<Box<T>, Kept> {
        let slot = self.0.get(handle.addr() & PLACE).ok_or(Kept::Unknown)?;
        let unused = (handle.addr() & !PLACE) + 1;
        match slot.state.compare_exchange(unused, 0, Acquire, Relaxed) {
            // SAFETY: `insert` made the pointer from a box, and nobody has it now or can get it.
            Ok(_) => Ok(unsafe { Box::from_raw(slot.value.swap(null_mut(), AcqRel)) }),
            Err(state) if state.wrapping_sub(unused) < PLACE => Err(Kept::InUse),
            Err(_) => Err(Kept::Unknown),
        }
    }
}

// SAFETY, for both: it is a shared reference.
unsafe impl<T: Sync> Send for Held<T> {}
unsafe impl<T: Sync> Sync for Held<T> {}

impl<T> Deref for Held<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a value that has a user is not removed.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Clone for Held<T> {
    fn clone(&self) -> Self {
        self.state.fetch_add(1, Relaxed);
        Self { state: self.state, value: self.value }
    }
}

impl<T> Drop for Held<T> {
    #[inline]
    fn drop(&mut self) {
        self.state.fetch_sub(1, Release);
    }
}
