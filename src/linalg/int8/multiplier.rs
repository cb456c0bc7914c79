//! Multiplies a panel of A by one of B exactly: splits both into residues, runs a GEMM for each modulus, and rebuilds.

use std::collections::VecDeque;
use std::ops::Range;

use super::encoding::Encoding;
use super::hopper::multiply_bricks;
use super::packing::{Packing, Planes};
use super::rebuild::{Addends, Destination, ResidueSums, Rounding, rebuild};
use super::scaling::Scaling;
use super::split::split;
use crate::device::{GemmInput, GemmOutput, LocalGemm, Queue};
use crate::element::{Op, ScalarType};
use crate::error::Result;
use crate::layout::{Mnk, Side};
use crate::linalg::engine::PanelGemm;
use crate::linalg::lines::Lines;
use crate::linalg::roles::PerOperand;
use crate::linalg::schedule::Schedule;
use crate::memory::{Copies, Region};

/// The engine's device memory, cut into its buffers.
pub(super) struct Multiplier<'a> {
    scalar: ScalarType,
    packing: Packing,
    strip_rows: usize,
    residues_of_a: Region<'a>,
    /// The one that was filled longest ago is at the front.
    residues_of_b: VecDeque<KeptPanel<'a>>,
    sums: Region<'a>,
    shifts: PerOperand<Region<'a>>,
    pub exact: Region<'a>,
    pub summaries: Region<'a>,
}

struct KeptPanel<'a> {
    memory: Region<'a>,
    /// The panel of the present block whose residues it holds.
    index: Option<usize>,
}

/// Where the product of two panels goes. The regions have the rows of the panel of A.
pub(super) struct Target<'a> {
    /// The exact sums so far. It may be absent if there is one digit, one panel, and a result to round.
    pub exact: Option<Region<'a>>,
    /// Whether `exact` holds nothing yet.
    pub is_first: bool,
    /// Whether to round the total into the GEMM's C. Otherwise it stays in `exact`.
    pub rounds: bool,
}

impl<'a> Multiplier<'a> {
    pub fn new(memory: Region<'a>, schedule: &Schedule, scalar: ScalarType) -> Self {
        let (setup, bytes) =
            (schedule.int8.expect("the schedule is for this engine"), schedule.engine_bytes());
        let mut used = 0;
        let mut take = |bytes: usize| {
            used += bytes;
            memory.bytes(used - bytes..used)
        };
        Self {
            scalar,
            packing: setup.packing(schedule.panel_shape()),
            strip_rows: setup.strip_rows(schedule.panel_shape()),
            residues_of_a: take(bytes.residues.a),
            residues_of_b: (0..bytes.kept_panels)
                .map(|_| KeptPanel { memory: take(bytes.residues.b), index: None })
                .collect(),
            sums: take(bytes.sums),
            shifts: PerOperand::from_fn(|side| take(bytes.shifts[side])),
            exact: take(bytes.exact),
            summaries: take(bytes.summaries),
        }
    }

    pub fn begin_block(&mut self) {
        self.residues_of_b.iter_mut().for_each(|kept| kept.index = None);
    }

    /// Queues it all. The panels' lines start at `first_lines` among those of `scaling`.
    pub fn multiply(
        &mut self,
        queue: &mut Queue<'_, 'a>,
        panel: &PanelGemm<'a>,
        (scaling, first_lines): (&'a Scaling, PerOperand<usize>),
        target: &Target<'a>,
    ) -> Result<()> {
        let Mnk { m, n, k } = panel.shape;
        if m == 0 || n == 0 {
            return Ok(());
        }
        let lines =
            PerOperand::from_fn(|side| first_lines[side]..first_lines[side] + panel.shape.outer(side));
        let shifts = upload_shifts(queue, scaling, lines, self.shifts)?;
        let b = (k > 0).then(|| self.split_b(queue, panel, scaling, shifts.b)).transpose()?;
        for top in (0..m).step_by(self.strip_rows) {
            let rows = top..m.min(top + self.strip_rows);
            let of_strip = |region: Region<'a>| region.part(rows.clone(), 0..region.width);
            let shifts = PerOperand { a: shifts.a.bytes(4 * rows.start..4 * rows.end), ..shifts };
            let LocalGemm { alpha, beta, a, c, .. } = panel.gemm;
            let strip = Strip {
                a: Lines::of(a.part(rows.clone(), 0..k), Side::A),
                shifts,
                exact: target.exact.map(of_strip),
                is_first: target.is_first,
                rounding: target.rounds.then(|| Rounding { c: of_strip(c.region), shifts, alpha, beta }),
            };
            match b {
                Some(b) => self.multiply_strip(queue, scaling, &strip, b)?,
                None => rebuild(
                    queue,
                    (self.scalar, &scaling.encoding),
                    None,
                    strip.addends(true),
                    strip.destination(true),
                )?,
            }
        }
        Ok(())
    }

    /// The residues of the panel of B, which are made unless they have been kept.
    fn split_b(
        &mut self,
        queue: &mut Queue<'_, 'a>,
        panel: &PanelGemm<'a>,
        Scaling { encoding, .. }: &Scaling,
        shifts: Region<'a>,
    ) -> Result<Planes<'a>> {
        let Mnk { n, k, .. } = panel.shape;
        let packing = self.packing;
        let planes_in =
            |memory| Planes::new(memory, packing, [packing.rows(n), packing.width(k, encoding.family)]);
        if let Some(kept) = self.residues_of_b.iter().find(|kept| kept.index == Some(panel.index)) {
            return Ok(planes_in(kept.memory));
        }
        let oldest = &mut self.residues_of_b[0];
        oldest.index = Some(panel.index);
        let planes = planes_in(oldest.memory);
        self.residues_of_b.rotate_left(1);
        split(queue, Lines::of(panel.gemm.b, Side::B), shifts, (encoding, encoding.digits.b), planes)
            .map(|()| planes)
    }

    fn multiply_strip(
        &self,
        queue: &mut Queue<'_, 'a>,
        Scaling { encoding, weights, .. }: &Scaling,
        strip: &Strip<'a>,
        b: Planes<'a>,
    ) -> Result<()> {
        let (packing, digits) = (self.packing, encoding.digits);
        let a = Planes::new(self.residues_of_a, packing, [packing.rows(strip.a.count()), b.width]);
        let sums = Planes::new(self.sums, packing, [a.rows, b.rows * packing.sum_bytes(encoding.family)]);
        split(queue, strip.a, strip.shifts.a, (encoding, digits.a), a)?;
        for pair in 0..encoding.digit_pairs() {
            let digit = PerOperand { a: pair / digits.b.count, b: pair % digits.b.count };
            let operands =
                PerOperand { a: a.skip(digit.a * encoding.planes()), b: b.skip(digit.b * encoding.planes()) };
            match packing {
                Packing::Rows => multiply_rows(queue, encoding, operands, sums),
                Packing::Bricks => multiply_bricks(queue, encoding, operands, sums),
            }?;
            let offset = digit.a * digits.a.bits + digit.b * digits.b.bits;
            let (addends, destination) =
                (strip.addends(pair == 0), strip.destination(pair + 1 == encoding.digit_pairs()));
            rebuild(
                queue,
                (self.scalar, encoding),
                Some(ResidueSums { planes: sums, weights, offset }),
                addends,
                destination,
            )?;
        }
        Ok(())
    }
}

/// Queues the device's own GEMM for each plane.
fn multiply_rows<'a>(
    queue: &mut Queue<'_, 'a>,
    encoding: &Encoding,
    PerOperand { a, b }: PerOperand<Planes<'a>>,
    sums: Planes<'a>,
) -> Result<()> {
    let family = encoding.family;
    (0..encoding.planes()).try_for_each(|plane| {
        queue.local_gemm(&LocalGemm {
            alpha: 1.0.into(),
            a: GemmInput { region: a.get(plane), element: family.residue(), op: Op::N },
            b: GemmInput { region: b.get(plane), element: family.residue(), op: Op::T },
            beta: 0.0.into(),
            c: GemmOutput { region: sums.get(plane), element: family.sum() },
            allows_tf32: false,
        })
    })
}

/// Queues the copy of these lines' shifts to the starts of two buffers on the device, and returns the copies.
pub(super) fn upload_shifts<'a>(
    queue: &mut Queue<'_, 'a>,
    scaling: &'a Scaling,
    lines: PerOperand<Range<usize>>,
    buffers: PerOperand<Region<'a>>,
) -> Result<PerOperand<Region<'a>>> {
    // As one batch they go by a kernel. On a copy engine they would wait behind the uploads of later panels.
    let mut copies = Copies::default();
    let uploaded = PerOperand::from_fn(|side| {
        let from = scaling.shifts(side, lines[side].clone());
        copies.push(from, buffers[side].bytes(0..from.len()));
        buffers[side].bytes(0..from.len())
    });
    queue.copies(&copies).map(|()| uploaded)
}

/// Some rows of a panel of A, and of its [`Target`].
struct Strip<'a> {
    a: Lines<'a>,
    shifts: PerOperand<Region<'a>>,
    exact: Option<Region<'a>>,
    is_first: bool,
    rounding: Option<Rounding<'a>>,
}

impl<'a> Strip<'a> {
    fn exact(&self) -> Region<'a> {
        self.exact.expect("a sum of several terms has memory")
    }

    fn addends(&self, is_first_pair: bool) -> Option<Addends<'a>> {
        (!(self.is_first && is_first_pair)).then(|| Addends { first: self.exact(), count: 1, stride: 0 })
    }

    fn destination(&self, is_last_pair: bool) -> Destination<'a> {
        self.rounding
            .filter(|_| is_last_pair)
            .map_or_else(|| Destination::Exact(self.exact()), Destination::Rounded)
    }
}
