//! Gives an interpreter a turn during a long wait, so that it can act on Ctrl-C.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(50);
/// The clock is read only once in so many rounds, each of which takes at most a millisecond when nothing happens.
const ROUNDS: u32 = 32;

static HOOK: OnceLock<fn()> = OnceLock::new();

/// Has every wait call `hook` about 20 times a second, with no lock of the engine's held. Only the first call counts.
pub fn set_long_wait_hook(hook: fn()) {
    HOOK.get_or_init(|| hook);
}

#[derive(Default)]
pub(super) struct LongWait {
    rounds: u32,
    since: Option<Instant>,
}

impl LongWait {
    #[inline]
    pub fn count_round(&mut self) {
        self.rounds = (self.rounds + 1) % ROUNDS;
        if self.rounds == 0
            && let Some(hook) = HOOK.get()
            && self.since.get_or_insert_with(Instant::now).elapsed() >= INTERVAL
        {
            self.since = None;
            hook();
        }
    }
}
