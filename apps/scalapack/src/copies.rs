//! `p?gemr2d`, which copies a matrix to another grid.
//!
//! All ranks of a third context make the call, and that has the ranks of both grids. One that is not in a matrix's grid gives -1
//! as its context, and knows nothing more of it. So the ranks first gather each other's arguments.

use std::ffi::c_int;

use rankweave::binding::{self, OnGrid};
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Device, Element, Layout, NdViewMut, Result};

use crate::blacs::{Context, Place};
use crate::descriptor::{Given, Local, Side, layout, length};
use crate::export::{Family, exported};
use crate::kept;
use crate::model::Work;

/// What a rank tells the others of a matrix: its rank in the grid or -1, and then what all ranks of the grid must have alike.
/// That is the grid's shape, the sub-matrix's start, and the descriptor without its context and leading dimension.
type Told = [c_int; 16];

/// A matrix as one rank has it.
struct Own {
    told: Told,
    /// `None` if the rank is not in its grid.
    local: Option<Local>,
}

impl Own {
    /// `None` if the arguments are wrong.
    unsafe fn new<T>(given: &Given<T>, shape: [usize; 2]) -> Option<Self> {
        // SAFETY, for both: see the crate's contract. Unlike the PBLAS, `p?gemr2d` does not look at a descriptor's first entry.
        let Some(place) = Place::in_context(unsafe { given.context() }) else {
            return Some(Self { told: [-1; 16], local: None });
        };
        let [_, _, m, n, mb, nb, rsrc, csrc, lead] = unsafe { *given.descriptor.cast::<[c_int; 9]>() };
        let (entries, [p, q], [row, column]) =
            ([0, 0, m, n, mb, nb, mb, nb, rsrc, csrc, 0], place.grid, given.start);
        let sides =
            Side::both(&entries, given.start, shape, place.grid).filter(|_| rsrc >= 0 && csrc >= 0)?;
        let told = [&[place.rank() as c_int, p as c_int, q as c_int, row, column], &entries[..]]
            .concat()
            .try_into()
            .ok()?;
        Some(Self {
            told,
            local: Some(Local::new(given.data, sides, lead, place))
                .filter(|local| local.is_sound)
                .map(Some)?,
        })
    }

    /// The transpose of its elements, which is row-major.
    unsafe fn tile<T: Element>(&self, device: &Device) -> Result<NdViewMut<'static, T>> {
        let (address, [rows, cols], pitch) =
            self.local.as_ref().map_or((0, [0; 2], 0), |local| (local.address, local.shape, local.pitch));
        // SAFETY: see the crate's contract.
        unsafe {
            NdViewMut::from_raw_parts(
                device,
                address as _,
                &[cols, rows],
                &[pitch as isize, size_of::<T>() as isize],
            )
        }
    }
}

/// The layout of a sub-matrix's transpose and the ranks of its grid, from what each rank has told. `None` unless they fit.
fn assemble<'a>(all: impl Iterator<Item = &'a [c_int]>, shape: [usize; 2]) -> Option<(Layout, Vec<usize>)> {
    let mut members = Vec::from_iter(all.enumerate().filter(|(_, told)| told[0] >= 0));
    members.sort_by_key(|(_, told)| told[0]);
    let (_, first) = *members.first()?;
    let ([_, p, q, row, column], entries) = first.split_first_chunk()?;
    let (grid, is_alike) = ([length(p)?, length(q)?], |(place, (_, told)): (usize, &(usize, &[c_int]))| {
        told[0] as usize == place && told[1..] == first[1..]
    });
    let sides = Side::both(entries.try_into().ok()?, [*row, *column], shape, grid)?;
    let whole = layout(sides.map(|side| Side { whole: side.offset + side.len, ..side })).ok()?;
    let part = binding::sub_layout(&whole, sides.map(|side| side.offset)).transposed();
    let fits = members.len() == grid[0] * grid[1] && members.iter().enumerate().all(is_alike);
    fits.then(|| (part, members.iter().map(|(rank, _)| *rank).collect()))
}

/// `None` if the call is invalid, or is not taken.
unsafe fn copy<T: Element>(m: c_int, n: c_int, a: Given<T>, b: Given<T>, context: c_int) -> Option<()> {
    let shape @ [m, n] = [length(&m)?, length(&n)?];
    let work = Work::movement::<T>(m, n);
    let context = Context::find(work.may_gain().then_some(context)?)?;
    // ScaLAPACK returns at once, and so a program may leave out ranks or arguments.
    if shape.contains(&0) {
        return Some(());
    }
    // SAFETY, here and below: see the crate's contract.
    let own = unsafe { Own::new(&a, shape).zip(Own::new(&b, shape)) };
    let overlap =
        |(a, b): &(Own, Own)| a.local.as_ref().zip(b.local.as_ref()).is_some_and(|(a, b)| a.overlaps(b));
    let comm = kept::comm_for(&context, &work, || own.as_ref().is_some_and(|own| !overlap(own)))?;
    let (a, b) = own?;
    let all = context.gather(&[a.told, b.told].concat());
    let (layout, ranks) = assemble(all.iter().map(|told| &told[..a.told.len()]), shape)?;
    let (new_layout, new_ranks) = assemble(all.iter().map(|told| &told[a.told.len()..]), shape)?;
    let tiles =
        comm.agree(unsafe { a.tile::<T>(comm.device()).and_then(|from| Ok((from, b.tile(comm.device())?))) });
    let copied = tiles.and_then(|(from, to)| {
        let from = OnGrid { layout, ranks, tile: from.into() };
        binding::copy_matrix(&comm, from, OnGrid { layout: new_layout, ranks: new_ranks, tile: to })
    });
    match copied {
        // A has not changed, so ScaLAPACK can start again.
        Err(obstacle) if obstacle.is_agreed() => kept::warn(&context, obstacle),
        outcome => Family::Gemr2d.conclude(outcome),
    }
}

macro_rules! gemr2d {
    ($($for_fortran:ident, $for_c:ident: $T:ty);*) => {$(
        exported!(Family::Gemr2d, fn $for_fortran(
            m: &c_int, n: &c_int, a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int,
            b: *mut $T, ib: &c_int, jb: &c_int, descb: *const c_int, context: &c_int,
        ) {
            copy(*m, *n, Given::new(a, ia, ja, desca), Given::new(b, ib, jb, descb), *context)
        });

        exported!(Family::Gemr2d, fn $for_c(
            m: c_int, n: c_int, a: *mut $T, ia: c_int, ja: c_int, desca: *const c_int,
            b: *mut $T, ib: c_int, jb: c_int, descb: *const c_int, context: c_int,
        ) {
            copy(m, n, Given::new(a, &ia, &ja, desca), Given::new(b, &ib, &jb, descb), context)
        });
    )*};
}

gemr2d!(pigemr2d_, Cpigemr2d: c_int; psgemr2d_, Cpsgemr2d: f32; pdgemr2d_, Cpdgemr2d: f64;
    pcgemr2d_, Cpcgemr2d: Complex32; pzgemr2d_, Cpzgemr2d: Complex64);
