//! A stable counting sort on the device. `kernels/sort.cu` has its kernels.

use bytemuck::{Pod, Zeroable};

use super::site::{array, blocks, function};
use crate::device::{Allocation, Binder, BoundKernel, BuiltIn, Device, Function, Launch, THREADS, View};
use crate::element::Index;
use crate::error::{Result, ensure, error};
use crate::memory::{Copies, Region, Space};

/// An entry with this key is left out.
pub(super) const NO_KEY: u32 = u32::MAX;

/// Signed integers of `size` bytes, which is 4 or 8.
#[derive(Clone, Copy)]
pub(crate) struct Numbers<'a> {
    pub region: Region<'a>,
    pub size: usize,
}

impl<'a> Numbers<'a> {
    pub fn of<I: Index>(view: View<'a, I>) -> Self {
        Self { region: view.region(), size: size_of::<I>() }
    }

    pub fn len(&self) -> usize {
        self.region.len() / self.size
    }
}

/// Addresses are as kernels see them.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sort {
    /// What the keys are made from, unless another kernel makes them. The last key stands for all numbers that are out of
    /// range. If `drops` is 1, the number −1 has [`NO_KEY`].
    numbers: usize,
    number_bytes: usize,
    drops: usize,
    pub entries: usize,
    /// The keys are below this.
    pub kinds: usize,
    /// A `u32` for each entry.
    pub keys: usize,
    histogram: usize,
    /// The results, all `u64`: the first place of each key and then the end, the place of each entry, and the entry in
    /// each place.
    starts: usize,
    places: usize,
    order: usize,
}

/// The results of a [`Sort`] on the host.
pub(super) struct Sorted<'s> {
    pub keys: &'s [u32],
    pub starts: &'s [usize],
    pub places: &'s [usize],
    pub order: &'s [usize],
}

impl Sort {
    /// Allocates all but the numbers. The last three allocations are the starts, the places and the order.
    pub fn new(binder: &mut Binder, entries: usize, kinds: usize) -> Result<Self> {
        ensure!(kinds < NO_KEY as usize, "there are too many keys to sort by");
        let mut allocate =
            |bytes| binder.allocate(Space::Device, bytes).and_then(|region| binder.address(region));
        Ok(Self {
            entries,
            kinds,
            keys: allocate(4 * entries)?,
            histogram: allocate((8 * kinds).saturating_mul(entries.div_ceil(THREADS as usize)))?,
            starts: allocate(8 * (kinds + 1))?,
            places: allocate(8 * entries)?,
            order: allocate(8 * entries)?,
            ..Self::default()
        })
    }

    /// The same, with its keys made from the numbers of `size` bytes at this address.
    pub fn of_numbers(self, numbers: usize, size: usize, drops: bool) -> Self {
        Self { numbers, number_bytes: size, drops: drops.into(), ..self }
    }

    /// One thread for each entry.
    pub fn covering(&self) -> Launch {
        blocks(self.entries.div_ceil(THREADS as usize))
    }

    pub fn bind(self, binder: &Binder) -> Result<Vec<BoundKernel>> {
        use Pass::{CountKeys, FindKeys, PlaceKeys, ScanChunks, ScanKeys};
        let passes = [FindKeys, CountKeys, ScanChunks, ScanKeys, PlaceKeys]
            .into_iter()
            .skip((self.number_bytes == 0).into());
        passes.map(|pass| binder.bind(SortPass { sort: self, pass })).collect()
    }

    /// # Safety
    /// The numbers must be in host memory.
    pub unsafe fn number(&self, entry: usize) -> i64 {
        // SAFETY: passed on to the caller.
        match self.number_bytes {
            4 => (unsafe { array::<i32>(self.numbers, self.entries) })[entry].into(),
            _ => (unsafe { array::<i64>(self.numbers, self.entries) })[entry],
        }
    }

    /// # Safety
    /// It must be in host memory, and not run while the result lives.
    pub unsafe fn on_host(&self) -> Sorted<'_> {
        // SAFETY: passed on to the caller.
        unsafe {
            Sorted {
                keys: array(self.keys, self.entries),
                starts: array(self.starts, if self.kinds == 0 { 0 } else { self.kinds + 1 }),
                places: array(self.places, self.entries),
                order: array(self.order, self.entries),
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Pass {
    FindKeys,
    CountKeys,
    ScanChunks,
    ScanKeys,
    PlaceKeys,
}

struct SortPass {
    sort: Sort,
    pass: Pass,
}

impl BuiltIn for SortPass {
    fn function(&self) -> Function {
        function(["find_keys", "count_keys", "scan_chunks", "scan_keys", "place_keys"][self.pass as usize])
    }

    fn launch(&self) -> Launch {
        match self.pass {
            Pass::FindKeys | Pass::CountKeys | Pass::PlaceKeys => self.sort.covering(),
            Pass::ScanChunks => blocks(self.sort.kinds),
            Pass::ScanKeys => blocks(1),
        }
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.sort).into()
    }

    /// The host needs no chunks, so its last pass does all the sorting.
    unsafe fn run_on_host(&self) {
        let sort @ Sort { entries, kinds, .. } = self.sort;
        // SAFETY, for all blocks: passed on to the caller.
        let keys = unsafe { array::<u32>(sort.keys, entries) };
        match self.pass {
            Pass::FindKeys => keys.iter_mut().enumerate().for_each(|(entry, key)| {
                *key = match unsafe { sort.number(entry) } {
                    -1 if sort.drops == 1 => NO_KEY,
                    number => (number as usize).min(kinds - 1) as u32,
                }
            }),
            Pass::CountKeys | Pass::ScanChunks | Pass::ScanKeys => {}
            Pass::PlaceKeys => {
                let starts = unsafe { array::<usize>(sort.starts, kinds + 1) };
                let [places, order] =
                    [sort.places, sort.order].map(|list| unsafe { array::<usize>(list, entries) });
                let kept = || keys.iter().enumerate().filter(|(_, key)| **key != NO_KEY);
                starts.fill(0);
                for (entry, &key) in kept() {
                    places[entry] = starts[key as usize + 1];
                    starts[key as usize + 1] += 1;
                }
                (0..kinds).for_each(|key| starts[key + 1] += starts[key]);
                for (entry, &key) in kept() {
                    places[entry] += starts[key as usize];
                    order[places[entry]] = entry;
                }
            }
        }
    }
}

/// Rows in the order of their destinations. Only the counts have come to the host.
pub(crate) struct SortedRows {
    pub counts: Vec<usize>,
    /// In device memory, as `u64`: the place of each row, and the row in each place.
    pub places: Allocation,
    pub order: Allocation,
}

impl SortedRows {
    /// Each row's destination is one of so many `ranks`. Those that are not on the device without gaps are copied there.
    pub fn new(device: &Device, destinations: Numbers<'_>, ranks: usize) -> Result<Self> {
        let (Numbers { region, size }, mut binder, mut stream) =
            (destinations, Binder::new(device), device.stream()?);
        device.check_owns(region)?;
        let is_usable = region.is_empty() || region.is_contiguous() && binder.reaches(&region);
        let copy = (!is_usable).then(|| Allocation::copy_of(device, region)).transpose()?;
        let region = copy.as_ref().map_or(region, Allocation::region);
        let sort = Sort::new(&mut binder, destinations.len(), ranks + 1)?;
        let kernels = sort.of_numbers(binder.address(region)?, size, false).bind(&binder)?;
        // SAFETY: the stream is waited for, whatever happens.
        let launched = kernels.iter().try_for_each(|kernel| unsafe { stream.launch_bound(kernel) });
        stream.synchronize().and(launched)?;
        let [order, places, starts] = [(); 3].map(|()| binder.memory.pop().expect("a sort has these"));
        let mut read = |from: Region<'_>, to: &mut [u8]| {
            stream.scope(|queue| queue.copies(&Copies::one(from, Region::of_mut(to))))
        };

        let mut bounds = vec![0usize; ranks + 2];
        read(starts.region(), bytemuck::cast_slice_mut(&mut bounds))?;
        if bounds[ranks] < destinations.len() {
            let (mut row, mut number) = (0usize, 0i64);
            read(
                order.region().bytes(8 * bounds[ranks]..8 * bounds[ranks] + 8),
                bytemuck::bytes_of_mut(&mut row),
            )?;
            read(
                region.bytes(size * row..size * (row + 1)),
                &mut bytemuck::bytes_of_mut(&mut number)[..size],
            )?;
            let rank = if size == 4 { (number as i32).into() } else { number };
            return Err(error!(
                Invalid,
                "row {row} is for rank {rank}, but the ranks are 0 to {}",
                ranks - 1
            ));
        }
        Ok(Self {
            counts: bounds[..=ranks].windows(2).map(|pair| pair[1] - pair[0]).collect(),
            places,
            order,
        })
    }
}
