//! How work makes progress. Operations are futures that nothing wakes: whoever waits polls them, and advances all other
//! outstanding work of the process in between.

mod long_wait;
mod trace;
pub(crate) mod watchdog;

use std::cell::{Cell, RefCell};
use std::pin::{Pin, pin};
use std::rc::{self, Rc};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::MaybeDone;
use long_wait::LongWait;
pub use long_wait::set_long_wait_hook;
use parking_lot::{Mutex, RwLock};
pub(crate) use trace::{Monitor, Span, Trace, Track};
pub(crate) use watchdog::{CallCounter, StandingWatchdog, TICK, Watchdog};

/// The result of a round of progress, which decides how soon to poll again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pace {
    /// Nothing happened.
    #[default]
    Idle,
    /// MPI is moving data, and does so only while it is being called.
    KeepPolling,
    /// Something happened.
    Moved,
}

/// Work that every wait in the process advances.
pub(crate) trait Outstanding: Send + Sync {
    /// Must not wait for another thread that is doing the same.
    fn advance(&self) -> Pace;

    /// Whether a peer is waiting for a message that has not left this rank yet.
    fn owes_replies(&self) -> bool {
        false
    }
}

/// The registered work. It is copied on write, so that a wait can iterate over it with no lock held.
type Roster = Arc<[Weak<dyn Outstanding>]>;

static OUTSTANDING: RwLock<Option<Roster>> = RwLock::new(None);

static OVERSUBSCRIBED: AtomicBool = AtomicBool::new(false);

/// Has every wait advance `work` for as long as it lives.
pub(crate) fn register(work: Weak<dyn Outstanding>) {
    let mut all = OUTSTANDING.write();
    let alive = all.iter().flat_map(|all| all.iter()).filter(|other| other.strong_count() > 0);
    *all = Some(alive.cloned().chain([work]).collect());
}

/// Says that this node has more ranks than cores, so that a waiting rank never spins.
pub(crate) fn set_oversubscribed() {
    OVERSUBSCRIBED.store(true, Ordering::Relaxed);
}

static ENQUEUED_GROUPS: AtomicUsize = AtomicUsize::new(0);

/// Lives while a group that this process has enqueued on a stream is unfinished. That stream may be waiting for other ranks.
pub(crate) struct EnqueuedGroup(());

impl EnqueuedGroup {
    pub fn new() -> Self {
        ENQUEUED_GROUPS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }

    pub fn exists() -> bool {
        ENQUEUED_GROUPS.load(Ordering::Relaxed) > 0
    }
}

impl Drop for EnqueuedGroup {
    fn drop(&mut self) {
        ENQUEUED_GROUPS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// When this process was last seen to compute, read or write.
static LAST_WORK: Mutex<Option<Instant>> = Mutex::new(None);

/// Says that this process is computing, reading or writing, so that its peers go on waiting for it.
pub(crate) fn note_work() {
    *LAST_WORK.lock() = Some(Instant::now());
}

pub(crate) fn has_worked_within(span: Duration) -> bool {
    LAST_WORK.lock().is_some_and(|last| last.elapsed() < span)
}

/// As [`note_work`], and also makes progress, which answers peers that ask whether this rank is alive. Long work that
/// never waits calls it between its parts.
pub(crate) fn heartbeat() {
    note_work();
    // Helper threads must make no MPI call.
    if std::thread::current().name() != Some(HELPER_THREAD) {
        advance_all();
    }
}

/// Advances the process-wide work, which is the engines, but no [`ThreadWork`]. Their locks must not be held.
pub(crate) fn advance_engines() {
    if std::thread::current().name() != Some(HELPER_THREAD) {
        for_each(|work| _ = work.advance());
    }
}

pub(crate) const HELPER_THREAD: &str = "rankweave-io";

thread_local! {
    static SKIPS_SLEEP: Cell<bool> = const { Cell::new(false) };
}

/// Keeps this thread's wait from sleeping before its next poll, because other ranks are waiting for the result.
pub(crate) fn skip_next_sleep() {
    SKIPS_SLEEP.set(true);
}

fn for_each(visit: impl FnMut(Arc<dyn Outstanding>)) {
    let all = OUTSTANDING.read().clone();
    all.iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade).for_each(visit);
}

/// Work that only the thread that started it can advance.
pub(crate) trait ThreadWork {
    /// May be called from within itself, and must then do nothing.
    fn advance(&self) -> Pace;
}

thread_local! {
    static THREAD_WORK: RefCell<Vec<rc::Weak<dyn ThreadWork>>> = const { RefCell::new(Vec::new()) };
}

/// Has every wait of this thread advance `work` for as long as it lives.
pub(crate) fn register_on_thread(work: rc::Weak<dyn ThreadWork>) {
    // This fails only while the thread is exiting, when its only remaining waits are for this very work.
    let _ = THREAD_WORK.try_with(|all| {
        all.borrow_mut().retain(|other| other.strong_count() > 0);
        all.borrow_mut().push(work);
    });
}

/// A future that every wait of this thread polls. Dropping it stops that.
pub(crate) struct Background<T>(Rc<RefCell<MaybeDone<Boxed<T>>>>);

type Boxed<T> = Pin<Box<dyn Future<Output = T>>>;

impl<T> ThreadWork for RefCell<MaybeDone<Boxed<T>>> {
    fn advance(&self) -> Pace {
        if let Ok(mut future) = self.try_borrow_mut()
            && matches!(*future, MaybeDone::Future(_))
        {
            poll_once(&mut *future);
        }
        Pace::Idle
    }
}

impl<T: 'static> Background<T> {
    pub fn start(future: impl Future<Output = T> + 'static) -> Self {
        let work = Rc::new(RefCell::new(MaybeDone::Future(Box::pin(future) as Boxed<T>)));
        register_on_thread(Rc::downgrade(&work) as _);
        Self(work)
    }

    pub fn wait(self) -> T {
        wait_for(|| Pin::new(&mut *self.0.borrow_mut()).take_output())
    }
}

/// Has every wait of this thread advance `work`, which may borrow, while `body` runs.
pub(crate) fn alongside<'a, R>(work: &'a (dyn ThreadWork + 'a), body: impl FnOnce() -> R) -> R {
    struct Borrowed(&'static dyn ThreadWork);

    impl ThreadWork for Borrowed {
        fn advance(&self) -> Pace {
            self.0.advance()
        }
    }
    // SAFETY: the only lasting strong reference is this frame's, and the waits that take another
    // are calls inside `body`.
    let entry = Rc::new(Borrowed(unsafe {
        std::mem::transmute::<&'a dyn ThreadWork, &'static dyn ThreadWork>(work)
    }));
    register_on_thread(Rc::downgrade(&entry) as _);
    body()
}

pub(crate) fn advance_all() -> Pace {
    let mut pace = Pace::Idle;
    for_each(|work| pace = pace.max(work.advance()));
    let entries = (0..).map_while(|index| {
        THREAD_WORK.try_with(|all| all.borrow().get(index).map(rc::Weak::upgrade)).ok()?
    });
    entries.flatten().fold(pace, |pace, work| pace.max(work.advance()))
}

/// One round of progress for a caller that will not wait.
pub(crate) fn advance_once() {
    advance_all();
    send_replies();
}

/// For a wait that may end without a round of progress. It makes one now and then, so that a loop of such waits still
/// serves this rank's other work and its peers.
#[inline]
pub(crate) fn advance_if_due() {
    const INTERVAL: Duration = Duration::from_micros(50);
    thread_local!(static LATEST: Cell<Option<Instant>> = const { Cell::new(None) });
    let now = Instant::now();
    if LATEST.get().is_none_or(|latest| now > latest + INTERVAL) {
        LATEST.set(Some(now));
        advance_once();
    }
}

/// How many times to poll a flag in shared memory before entering the full progress loop.
pub(crate) fn quick_looks() -> u32 {
    if OVERSUBSCRIBED.load(Ordering::Relaxed) { 0 } else { 10 * Backoff::SPINS }
}

/// Backs off while nothing happens: it spins, then yields, then sleeps.
#[derive(Default)]
pub(crate) struct Backoff {
    rounds: u32,
    idle_since: Option<Instant>,
}

impl Backoff {
    const SPINS: u32 = 200;
    /// A sleep lasts at most the idle time so far divided by this, which bounds the latency that it adds.
    const SLEEP_SHARE: u32 = 64;
    const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
    const LONGEST_SLEEP: Duration = Duration::from_micros(500);

    pub fn pause(&mut self, pace: Pace) {
        if pace == Pace::Moved {
            return *self = Self::default();
        }
        if self.rounds < Self::SPINS && !OVERSUBSCRIBED.load(Ordering::Relaxed) {
            self.rounds += 1;
            return std::hint::spin_loop();
        }
        let sleep = self.idle_since.get_or_insert_with(Instant::now).elapsed() / Self::SLEEP_SHARE;
        if pace == Pace::KeepPolling || sleep < Self::SHORTEST_SLEEP {
            std::thread::yield_now();
        } else {
            std::thread::sleep(sleep.min(Self::LONGEST_SLEEP));
        }
    }
}

/// Advances everything until `check` has an answer.
pub(crate) fn wait_for<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let (mut backoff, mut long_wait) = (Backoff::default(), LongWait::default());
    let mut pace = Pace::Moved;
    let answer = loop {
        if let Some(answer) = check() {
            break answer;
        }
        backoff.pause(if SKIPS_SLEEP.take() { pace.max(Pace::KeepPolling) } else { pace });
        long_wait.count_round();
        pace = advance_all();
    };
    send_replies();
    answer
}

/// Makes progress, for up to a second, until the replies that peers wait for have been sent. The caller may go on to
/// compute for hours, and its peers must not wait that long. Nearly always there are none left.
pub(crate) fn send_replies() {
    const TIME_LIMIT: Duration = Duration::from_secs(1);
    let mut start = None;
    loop {
        let mut owed = false;
        for_each(|work| owed |= work.owes_replies());
        if !owed || start.get_or_insert_with(Instant::now).elapsed() > TIME_LIMIT {
            return;
        }
        advance_all();
        std::thread::yield_now();
    }
}

pub(crate) fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    wait_for(|| poll_once(&mut future))
}

/// A future that is ready once `check` has an answer.
pub(crate) fn until<T>(mut check: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
    std::future::poll_fn(move |context| {
        check().map_or_else(
            || {
                // Combinators poll only what has asked to be polled again.
                context.waker().wake_by_ref();
                Poll::Pending
            },
            Poll::Ready,
        )
    })
}

/// A future that is ready once `check` says yes or fails.
pub(crate) fn until_true<E>(
    mut check: impl FnMut() -> Result<bool, E>,
) -> impl Future<Output = Result<(), E>> {
    until(move || check().map(|done| done.then_some(())).transpose())
}

/// A future that yields once, so that the others that are polled with it can run.
pub(crate) fn pause() -> impl Future<Output = ()> {
    let mut has_paused = false;
    until(move || std::mem::replace(&mut has_paused, true).then_some(()))
}
