//! A handle is a number that is never used again, so a stale or a made-up one finds nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use weave::Result;

use crate::boundary::invalid;

pub struct Handles<T> {
    /// What an error says of a handle that is not here.
    refusal: &'static str,
    live: BTreeMap<usize, T>,
}

impl<T> Handles<T> {
    pub const fn new(refusal: &'static str) -> Self {
        Self { refusal, live: BTreeMap::new() }
    }

    pub fn insert<H>(&mut self, value: T) -> *mut H {
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 20);
        let number = NEXT.fetch_add(8, Ordering::Relaxed);
        self.live.insert(number, value);
        std::ptr::without_provenance_mut(number)
    }

    pub fn get<H>(&mut self, handle: *mut H) -> Result<&mut T> {
        self.live.get_mut(&handle.addr()).ok_or_else(|| invalid(self.refusal))
    }

    pub fn remove<H>(&mut self, handle: *mut H) -> Result<T> {
        self.live.remove(&handle.addr()).ok_or_else(|| invalid(self.refusal))
    }
}
