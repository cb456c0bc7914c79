//! Copies between strided arrays, bound to the processor that has their memory. `kernels/strided.cu` is the GPU's side.

use bytemuck::{Pod, Zeroable};

use super::Device;
use super::bound_work::Binder;
use super::built_in::{BoundKernel, BuiltIn, Function};
use super::launch::Launch;
use super::tables::{BLOCKS, THREADS};
use crate::error::Result;
use crate::memory::{Loop, Nest, Strided, StridedCopy};

const LOOPS: usize = 5;
/// As many as fit the 4 KiB of a kernel's parameters. So a launch needs no table in device memory.
const NESTS: usize = 31;
/// A thread block moves a *tile* at a time: a square of this side, or as many consecutive words.
const SIDE: usize = 32;
/// It keeps a nest's words, and a launch's tiles, in 32 bits.
const MOST_WORDS: usize = 1 << 30;
/// With a shorter loop, most of a square's threads would be idle.
const LEAST_SIDE: usize = 8;

/// Copies that do not depend on each other, ready to run any number of times.
#[derive(Default)]
pub(crate) struct BoundCopies {
    pub on_host: Vec<Nest>,
    pub kernels: Vec<BoundKernel>,
}

impl BoundCopies {
    /// Each copy must be within host memory, or within device memory.
    pub fn new(device: &Device, copies: Vec<StridedCopy<'_>>) -> Result<Self> {
        let (mut bound, mut on_device, binder) = (Self::default(), Vec::new(), Binder::new(device));
        for mut copy in copies.into_iter().filter(|copy| !copy.to.is_empty()) {
            assert_eq!(
                copy.from.on_device(),
                copy.to.on_device(),
                "a strided copy stays on its side of the bus"
            );
            if copy.to.on_device() {
                copy.from.address = seen_from_kernels(&binder, &copy.from)?;
                copy.to.address = seen_from_kernels(&binder, &copy.to)?;
                Nest::of(&copy).into_iter().for_each(|nest| KernelNest::cut(nest, &mut on_device));
            } else {
                bound.on_host.extend(Nest::of(&copy));
            }
        }
        for nests in on_device.chunks(NESTS) {
            bound.kernels.push(binder.bind(CopyArguments::new(nests))?);
        }
        Ok(bound)
    }

    /// Makes the copies, and waits for them.
    ///
    /// # Safety
    /// The memory must be valid, and nothing else may be writing the sources or using the targets.
    pub unsafe fn run(&self, device: &Device) -> Result<()> {
        // SAFETY, for both blocks: passed on to the caller.
        self.on_host.iter().for_each(|nest| unsafe { nest.run_on_host() });
        if self.kernels.is_empty() {
            return Ok(());
        }
        let mut stream = device.urgent_stream()?;
        self.kernels.iter().try_for_each(|kernel| unsafe { stream.launch_bound(kernel) })?;
        stream.synchronize()
    }
}

fn seen_from_kernels(binder: &Binder, array: &Strided<'_>) -> Result<usize> {
    Ok(binder.address(array.home)?.wrapping_add(array.address.wrapping_sub(array.home.address)))
}

/// The kernel's `Nest`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelNest {
    from: usize,
    to: usize,
    from_steps: [isize; LOOPS],
    to_steps: [isize; LOOPS],
    lens: [u32; LOOPS],
    word: u32,
    transposes: u32,
    end: u32,
}

impl KernelNest {
    /// Appends nests that do what `nest` does.
    fn cut(nest: Nest, all: &mut Vec<Self>) {
        let steps = nest.loops.iter().fold(0, |bits, step| bits | step.from | step.to);
        let word = 1 << (16 | nest.from | nest.to | nest.run | steps as usize).trailing_zeros();
        let across = nest.across().filter(|&index| {
            let is_wide = |step: &Loop| step.len >= LEAST_SIDE;
            nest.run == word && is_wide(&nest.loops[index]) && nest.loops.last().is_some_and(is_wide)
        });
        let mut loops = nest.loops;
        if let Some(index) = across {
            let step = loops.remove(index);
            loops.insert(loops.len() - 1, step);
        } else if nest.run > word {
            loops.push(Loop { len: nest.run / word, from: word as isize, to: word as isize });
        }
        loops.reverse();
        let first = Self { word: word as u32, transposes: across.is_some().into(), ..Self::zeroed() };
        Self { from: nest.from, to: nest.to, ..first }.split(loops, all);
    }

    /// Halves `loops`, of which the fastest is first, until they are within the kernel's limits.
    fn split(mut self, mut loops: Vec<Loop>, all: &mut Vec<Self>) {
        let words: usize = loops.iter().map(|step| step.len).product();
        let longest = || (0..loops.len()).max_by_key(|&index| loops[index].len);
        let shortest_outer = || (2..loops.len()).min_by_key(|&index| loops[index].len);
        let too_much =
            if loops.len() > LOOPS { shortest_outer() } else { longest().filter(|_| words > MOST_WORDS) };
        let Some(index) = too_much else {
            loops.resize(LOOPS, Loop::ONCE);
            self.lens = std::array::from_fn(|index| loops[index].len as u32);
            self.from_steps = std::array::from_fn(|index| loops[index].from);
            self.to_steps = std::array::from_fn(|index| loops[index].to);
            return all.push(self);
        };
        let whole = loops[index];
        for half in [0..whole.len / 2, whole.len / 2..whole.len] {
            let (mut loops, (from, to)) = (loops.clone(), whole.advance(half.start, self.from, self.to));
            loops[index].len = half.len();
            loops.retain(|step| step.len > 1);
            Self { from, to, ..self }.split(loops, all);
        }
    }

    fn tiles(&self) -> usize {
        let [x, y, outer @ ..] = self.lens.map(|len| len as usize);
        let planes: usize = outer.iter().product();
        match self.transposes {
            0 => (x * y * planes).div_ceil(SIDE * SIDE),
            _ => x.div_ceil(SIDE) * y.div_ceil(SIDE) * planes,
        }
    }
}

/// The kernel's `CopyArguments`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CopyArguments {
    nests: [KernelNest; NESTS],
    count: usize,
}

impl CopyArguments {
    fn new(nests: &[KernelNest]) -> Self {
        let (mut call, mut end) = (Self { count: nests.len(), ..Self::zeroed() }, 0);
        for (slot, nest) in call.nests.iter_mut().zip(nests) {
            end += nest.tiles() as u32;
            *slot = KernelNest { end, ..*nest };
        }
        call
    }
}

impl BuiltIn for CopyArguments {
    fn function(&self) -> Function {
        let source = include_str!("../../kernels/strided.cu");
        Function { source, options: Vec::new(), name: "strided_copy", cuda_target: None }
    }

    fn launch(&self) -> Launch {
        Launch::new([self.nests[self.count - 1].end.min(BLOCKS as u32), 1, 1], [THREADS, 1, 1])
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(self).into()
    }

    unsafe fn run_on_host(&self) {
        for nest in &self.nests[..self.count] {
            let step = |index: usize| Loop {
                len: nest.lens[index] as usize,
                from: nest.from_steps[index],
                to: nest.to_steps[index],
            };
            let loops = (0..LOOPS).rev().map(step).collect();
            // SAFETY: passed on to the caller.
            unsafe { Nest { from: nest.from, to: nest.to, loops, run: nest.word as usize }.run_on_host() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_compile() {
        CopyArguments::zeroed().function().assert_compiles();
    }

    #[test]
    fn a_huge_nest_is_cut_to_the_kernels_limits() {
        let loops =
            Vec::from_iter((0..7).rev().map(|at| Loop { len: 37, from: 1 << (6 * at), to: 2 << (6 * at) }));
        let mut nests = Vec::new();
        KernelNest::cut(Nest { from: 0, to: 0, loops, run: 1 }, &mut nests);
        let words = Vec::from_iter(
            nests.iter().map(|nest| nest.lens.iter().map(|&len| len as usize).product::<usize>()),
        );
        assert!(words.iter().all(|&words| words <= MOST_WORDS));
        assert_eq!(words.iter().sum::<usize>(), 37usize.pow(7));

        nests.clear();
        KernelNest::cut(Nest { from: 0, to: 1, loops: Vec::new(), run: 3 << 31 }, &mut nests);
        let ends = Vec::from_iter(nests.iter().map(|nest| nest.from + nest.lens[0] as usize));
        assert!(nests[1..].iter().zip(&ends).all(|(next, &end)| next.from == end && next.to == end + 1));
        assert_eq!(ends.last(), Some(&(3 << 31)));
    }
}
