//! Loads, broadcasts and recycles the panels of one operand, ahead of the code that multiplies them.
//!
//! The pipeline is given a sequence of [`PanelRequest`]s, and has a ring of buffers on the device, its *slots*.
//! Panel i goes through these steps:
//!
//! 1. It waits until slot i mod `slots` is free. Its owner then copies it there from its tile, unless it can be
//!    used in place.
//! 2. Once that copy is complete, the owner broadcasts it. Several broadcasts may be in flight.
//! 3. [`next`](PanelPipeline::next) hands it to the consumer, in order.
//! 4. The consumer calls [`release`](PanelPipeline::release) with an event that frees the slot.
//!
//! So up to `slots` − 1 panels travel while one is multiplied.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Instant;

use futures_util::future::try_join;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::channel::{Channel, copies_done, event_done};
use crate::collective::{BroadcastGroup, broadcast};
use crate::comm::Comm;
use crate::device::{Event, Mark, Patch, StagedCopier};
use crate::error::Result;
use crate::layout::LocalRange;
use crate::memory::Region;
use crate::progress::{self, Track};
use crate::transport::Key;

/// This rank's tile of an operand, and the ranks that it shares panels with.
///
/// An operand has an *inner* dimension, k, which panels divide, and an *outer* one, m or n.
pub(super) struct PanelSource<'a> {
    pub tile: Region<'a>,
    /// The bytes in an element.
    pub element: usize,
    /// Whether the rows in memory are the outer dimension. Panels are stored the same way as the tile.
    pub rows_are_outer: bool,
    /// Whether the tile is in host memory that the device cannot multiply from.
    pub is_streamed: bool,
    /// Whether memory was set aside for slots. If not, panels are used in place.
    pub has_slots: bool,
    /// How many products of the sequence must be complete before the tile is read, because one of them writes it.
    pub after_products: usize,
    /// The ranks that take part in each broadcast.
    pub group: Vec<usize>,
    /// This rank's index in `group`.
    pub own_index: usize,
}

impl PanelSource<'_> {
    /// A rectangle of the tile, or of a panel.
    pub fn cut<'r>(&self, region: Region<'r>, outer: Range<usize>, inner: Range<usize>) -> Region<'r> {
        region.cells(if self.rows_are_outer { [outer, inner] } else { [inner, outer] }, self.element)
    }

    /// Whole rows or columns of the tile, which go into a panel from its inner index `start` on.
    fn patch<'r>(&self, data: Region<'r>, start: usize) -> Patch<'r> {
        if self.rows_are_outer {
            Patch { data, top: 0, left: start * self.element }
        } else {
            Patch { data, top: start, left: 0 }
        }
    }

    /// The start of a slot, shaped as a panel.
    fn shaped<'r>(&self, slot: Region<'r>, outer: usize, inner: usize) -> Region<'r> {
        let [rows, cols] = if self.rows_are_outer { [outer, inner] } else { [inner, outer] };
        slot.shaped(rows, cols * self.element)
    }
}

/// A panel that the consumer will need. All ranks of the source's group request it, in the same order.
pub(super) struct PanelRequest<'a> {
    pub source: &'a PanelSource<'a>,
    /// The index in the source's group of the rank that owns the panel.
    pub root: usize,
    /// Its outer indices in the owner's tile.
    pub outer: Range<usize>,
    /// Its inner indices in the owner's tile. The ranges are packed side by side.
    pub inner: &'a [LocalRange],
    /// The number of inner indices.
    pub width: usize,
    /// Matches the messages of its broadcast.
    pub key: Key,
    /// Its number in a trace.
    pub index: usize,
}

impl<'a> PanelRequest<'a> {
    /// The inner indices that this rank supplies: all if it is the owner, and otherwise none.
    fn own_ranges(&self) -> &'a [LocalRange] {
        if self.root == self.source.own_index { self.inner } else { &[] }
    }

    fn in_tile(&self, inner: &LocalRange) -> Region<'a> {
        self.source.cut(self.source.tile, self.outer.clone(), inner.get())
    }
}

/// The names of a pipeline's two rows in a trace.
pub(super) struct TrackNames {
    pub load: &'static str,
    pub broadcast: &'static str,
}

/// A panel that has a buffer to be broadcast from or received into.
struct Loaded<'a> {
    data: Region<'a>,
    /// The copy into the buffer, if this rank has queued one.
    copy: Option<QueuedCopy>,
}

struct QueuedCopy {
    started: Instant,
    done: Mark,
    /// The number of rectangles that the device copies, for the trace.
    rectangles: usize,
}

pub(super) struct PanelPipeline<'a> {
    comm: &'a Comm,
    slots: Vec<Region<'a>>,
    /// The most panels whose load has started and whose broadcast has not finished.
    load_ahead: usize,
    load_track: Track<'a>,
    broadcast_track: Track<'a>,
    /// From step 1 to step 2.
    loaded: Channel<Loaded<'a>>,
    /// From step 2 to step 3.
    arrived: Channel<Region<'a>>,
    /// How many panels have been sent on `arrived`.
    arrivals: Cell<usize>,
    /// From step 4 to step 1: for each panel, the end of the last work that reads it.
    released: Channel<Event>,
}

impl<'a> PanelPipeline<'a> {
    pub fn new(comm: &'a Comm, slots: Vec<Region<'a>>, load_ahead: usize, names: TrackNames) -> Self {
        Self {
            comm,
            slots,
            load_ahead,
            load_track: comm.track(names.load),
            broadcast_track: comm.track(names.broadcast),
            loaded: Channel::new(),
            arrived: Channel::new(),
            arrivals: Cell::new(0),
            released: Channel::new(),
        }
    }

    /// Loads and broadcasts all the panels. It must be polled together with the consumer.
    ///
    /// `copier` makes the copies, and the caller must advance it. `products_done` counts the products whose results are complete.
    pub async fn run(
        &self,
        requests: impl Iterator<Item = PanelRequest<'a>> + Clone,
        copier: &RefCell<StagedCopier<'a>>,
        products_done: &Cell<usize>,
    ) -> Result<()> {
        let loading = self.load_all(requests.clone(), copier, products_done);
        try_join(loading, self.broadcast_all(requests, copier)).await.map(drop)
    }

    /// The next panel, once its data is on this rank's device.
    pub async fn next(&self) -> Region<'a> {
        self.arrived.recv().await
    }

    /// Gives back the oldest panel that the consumer holds. Its slot is reused once `last_read` is complete.
    pub fn release(&self, last_read: Event) {
        self.released.send(last_read);
    }

    async fn load_all(
        &self,
        requests: impl Iterator<Item = PanelRequest<'a>>,
        copier: &RefCell<StagedCopier<'a>>,
        products_done: &Cell<usize>,
    ) -> Result<()> {
        for (number, request) in requests.enumerate() {
            if number >= self.slots.len() {
                event_done(&self.released.recv().await).await?;
            }
            let may_load = || {
                products_done.get() >= request.source.after_products
                    && number < self.arrivals.get() + self.load_ahead
            };
            progress::until(|| may_load().then_some(())).await;
            if let Some(data) = self.in_place(&request) {
                self.loaded.send(Loaded { data, copy: None });
                continue;
            }
            let slot = self.slots[number % self.slots.len()];
            self.loaded.send(load(&request, slot, &mut copier.borrow_mut())?);
            // Another pipeline on the same copier gets to queue a panel before this one's next.
            progress::pause().await;
        }
        Ok(())
    }

    /// The panel where it lies in this rank's tile, if it can be sent and multiplied from there.
    fn in_place(&self, request: &PanelRequest<'a>) -> Option<Region<'a>> {
        let [inner] = request.own_ranges() else { return None };
        let source = request.source;
        let data = request.in_tile(inner);
        // Peers that read host memory in place would end up with the whole tile mapped. Routes other than IPC
        // would pack a strided panel again for each peer.
        let can_send = data.on_device() && (data.is_contiguous() || self.comm.is_all_ipc());
        let is_usable = !source.is_streamed && (can_send || source.group.len() == 1);
        (is_usable || !source.has_slots).then_some(data)
    }

    async fn broadcast_all(
        &self,
        requests: impl Iterator<Item = PanelRequest<'a>>,
        copier: &RefCell<StagedCopier<'a>>,
    ) -> Result<()> {
        stream::iter(requests)
            .then(|request| async move { (request, self.loaded.recv().await) })
            .map(|(request, loaded)| self.broadcast_one(request, loaded, copier))
            // Runs a broadcast for each slot at once, and yields the panels in order.
            .buffered(self.slots.len())
            .map_ok(|data| {
                self.arrivals.set(self.arrivals.get() + 1);
                self.arrived.send(data);
            })
            .try_collect()
            .await
    }

    async fn broadcast_one(
        &self,
        request: PanelRequest<'a>,
        loaded: Loaded<'a>,
        copier: &RefCell<StagedCopier<'a>>,
    ) -> Result<Region<'a>> {
        let PanelRequest { source, root, width, key, index, .. } = request;
        let name = || format!("panel {index}, {width} wide");
        if let Some(copy) = loaded.copy {
            copies_done(copier, &copy.done).await?;
            self.load_track.ended(copy.started, || format!("{}, copies: {}", name(), copy.rectangles));
        }
        if source.group.len() > 1 {
            let started = Instant::now();
            let group = BroadcastGroup { ranks: &source.group, own: source.own_index, root };
            broadcast(self.comm, key, group, loaded.data).await?;
            self.broadcast_track.ended(started, name);
        }
        Ok(loaded.data)
    }
}

/// Gives a panel its slot, and on its owner queues the copies that pack it there.
fn load<'a>(
    request: &PanelRequest<'a>,
    slot: Region<'a>,
    copier: &mut StagedCopier<'a>,
) -> Result<Loaded<'a>> {
    let source = request.source;
    let data = source.shaped(slot, request.outer.len(), request.width);
    let started = Instant::now();
    let mut patches = Vec::new();
    let mut packed = 0;
    for inner in request.own_ranges() {
        patches.push(source.patch(request.in_tile(inner), packed));
        packed += inner.len();
    }
    if packed == 0 {
        return Ok(Loaded { data, copy: None });
    }
    let rectangles = copier.push_gather(&patches, data);
    Ok(Loaded { data, copy: Some(QueuedCopy { started, done: copier.mark()?, rectangles }) })
}
