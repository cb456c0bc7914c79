//! Dispatch and combine for a mixture of experts.
//!
//! Both sort the choices of all ranks' tokens by expert, which gives each choice its row on the expert's rank. Combine does
//! that again, from the same expert numbers, so nothing is kept between the two.

use super::expert_kernels::{MOST_CHOICES, Pass, Routing, RoutingPass};
use super::fault::FaultRecord;
use super::sharing::{Buffers, Kernels, Request, Sharing};
use super::sort::{Numbers, Sort};
use crate::comm::Comm;
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::memory::Region;
use crate::transport::Script;

/// The sizes of a mixture of experts, for [`Group::dispatch`](crate::Group::dispatch) and
/// [`Group::combine`](crate::Group::combine).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertLayer {
    experts: usize,
    choices: usize,
    width: usize,
}

impl ExpertLayer {
    /// So many `experts` on all ranks together, of which each token has so many `choices`. A row has `width` elements.
    ///
    /// The experts must divide evenly among the ranks, and expert `e` is on rank `e / (experts / ranks)`. There may be up to
    /// 256 choices.
    pub fn new(experts: usize, choices: usize, width: usize) -> Self {
        Self { experts, choices, width }
    }

    /// The number of tokens that these expert numbers are for. `per_token` has a row for each, and `per_choice` has rows.
    fn check(
        self,
        ranks: usize,
        ids: Numbers<'_>,
        size: usize,
        per_token: Region<'_>,
        per_choice: Region<'_>,
    ) -> Result<usize> {
        let Self { experts, choices, width } = self;
        ensure!(
            experts > 0 && experts.is_multiple_of(ranks),
            "{experts} experts do not divide evenly among {ranks} ranks"
        );
        ensure!(
            (1..=MOST_CHOICES).contains(&choices),
            "a token has {choices} choices, and must have 1 to {MOST_CHOICES}"
        );
        ensure!(width > 0, "a row needs at least one element");
        ensure!(
            ids.len().is_multiple_of(choices),
            "{} expert numbers are not {choices} for each token",
            ids.len()
        );
        let (tokens, [own, experts_own]) =
            (ids.len() / choices, [per_token, per_choice].map(|rows| rows.len() / size));
        ensure!(
            tokens.checked_mul(width) == Some(own),
            "{own} elements are not a row of {width} for each of {tokens} tokens"
        );
        ensure!(
            experts_own.is_multiple_of(width),
            "the experts' {experts_own} elements are not rows of {width}"
        );
        Ok(tokens)
    }

    /// `element` is that of a combine.
    fn set_up<'a>(
        self,
        comm: &Comm,
        (ids, size, element): (Numbers<'a>, usize, Option<ElementType>),
        buffers: Result<Buffers<Region<'a>>>,
        guard: Result<usize>,
    ) -> Result<(Script<'a>, FaultRecord)> {
        let (Self { experts, choices, width }, is_dispatch) = (self, element.is_none());
        let (row_bytes, kind) =
            (width.saturating_mul(size), element.map_or(format!("{size} bytes"), |known| known.to_string()));
        let request = Request {
            name: if is_dispatch { "dispatch" } else { "combine" },
            arguments: format!(
                "{experts} experts, {choices} choices of {} bytes, rows of {width} x {kind}",
                ids.size
            ),
            buffers,
            guard,
            row_bytes,
            token_bytes: choices.saturating_mul(ids.size),
        };
        let sharing = Sharing::new(comm, request)?;
        let (own, far, entries) =
            (sharing.lens[comm.rank()], sharing.far_ranks().len(), sharing.tokens() * choices);
        let box_rows = match is_dispatch {
            true => [ids.len() / choices * choices.min(far), (own.target / row_bytes).min(sharing.tokens())],
            false => [(own.source / row_bytes).min(entries), ids.len()],
        };
        sharing.finish(box_rows, |sharing, site| {
            let by_expert = Sort::new(&mut sharing.binder, entries, experts.saturating_add(1))?;
            let by_far_rank = if far > 0 {
                Sort::new(&mut sharing.binder, entries, 2 * site.ranks)?
            } else {
                Sort::default()
            };
            let routing = Routing {
                site,
                by_expert: by_expert.of_numbers(site.lists, ids.size, true),
                by_far_rank,
                choices,
                local_experts: experts / site.ranks,
                is_dispatch: is_dispatch.into(),
                element: element.map_or(0, |element| element as usize),
                alignment: sharing.alignment(),
                is_sound: sharing.scratch(8)?,
            };
            let bind = |pass| sharing.binder.bind(RoutingPass { routing, pass });
            let mut before_mpi = routing.by_expert.bind(&sharing.binder)?;
            if far > 0 {
                before_mpi.push(bind(Pass::FindFarKeys)?);
                before_mpi.extend(by_far_rank.bind(&sharing.binder)?);
            }
            before_mpi.push(bind(Pass::Settle)?);
            before_mpi.extend((far > 0).then(|| bind(Pass::Pack)).transpose()?);
            Ok(Kernels { before_mpi, delivery: bind(element.map_or(Pass::Deliver, Pass::Sum))? })
        })
    }
}

pub(crate) struct DispatchCall<'a> {
    pub layer: ExpertLayer,
    /// The bytes in an element.
    pub size: usize,
    pub tokens: Region<'a>,
    pub ids: Numbers<'a>,
    pub rows: Region<'a>,
    /// An `i64` for each of this rank's experts.
    pub counts: Region<'a>,
}

impl<'a> DispatchCall<'a> {
    pub(super) fn set_up(self, comm: &Comm, guard: Result<usize>) -> Result<(Script<'a>, FaultRecord)> {
        let Self { layer, size, tokens, ids, rows, counts } = self;
        let buffers = layer.check(comm.size(), ids, size, tokens, rows).and_then(|_| {
            let (given, local) = (counts.len() / 8, layer.experts / comm.size());
            ensure!(given == local, "there are {given} counts for the {local} experts of a rank");
            Ok(Buffers { list: ids.region, source: tokens, weights: Region::of(&[]), target: rows, counts })
        });
        layer.set_up(comm, (ids, size, None), buffers, guard)
    }
}

pub(crate) struct CombineCall<'a> {
    pub layer: ExpertLayer,
    /// A real floating-point type.
    pub element: ElementType,
    pub answers: Region<'a>,
    pub ids: Numbers<'a>,
    /// Of f64 if the answers are, and otherwise of f32.
    pub weights: Region<'a>,
    pub sums: Region<'a>,
}

impl<'a> CombineCall<'a> {
    pub(super) fn set_up(self, comm: &Comm, guard: Result<usize>) -> Result<(Script<'a>, FaultRecord)> {
        let Self { layer, element, answers, ids, weights, sums } = self;
        let buffers = layer.check(comm.size(), ids, element.size(), sums, answers).and_then(|_| {
            let given = weights.len() / element.size().max(4);
            ensure!(given == ids.len(), "there are {given} weights for {} expert numbers", ids.len());
            Ok(Buffers { list: ids.region, source: answers, weights, target: sums, counts: Region::of(&[]) })
        });
        layer.set_up(comm, (ids, element.size(), Some(element)), buffers, guard)
    }
}
