//! The GEMM of residues on NVIDIA's Hopper GPUs, in `kernels/hopper_gemm.cu`.
//!
//! It takes all planes in one call, and reduces each sum to a byte before it stores it. Its planes are in [`Packing::Bricks`].
//! The host's version serves the strict test device.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::encoding::Encoding;
use super::moduli::MOST_MODULI;
use super::packing::{BRICK, Packing, Planes, TILE};
use crate::device::{BuiltIn, Function, Launch, Queue};
use crate::error::Result;
use crate::linalg::roles::PerOperand;

const SOURCE: &str = include_str!("../../../kernels/hopper_gemm.cu");
/// The blocks in a cluster, which takes a tile at a time.
const CLUSTER: usize = 2;
const THREADS: u32 = 288;
/// Four stages of three bricks, their barriers, and room to align them.
const SHARED_BYTES: u32 = (4 * 3 * BRICK * BRICK + 64 + 1024) as u32;
/// A launch keeps the whole GPU, so each cluster takes only about this much of k in it: 2.5 ms on an H100. Then other streams
/// get their turn.
const DEPTH_PER_LAUNCH: usize = 1 << 19;

/// Queues the product of each plane of A with that of B.
pub(super) fn multiply_bricks<'a>(
    queue: &mut Queue<'_, 'a>,
    encoding: &Encoding,
    operands: PerOperand<Planes<'a>>,
    sums: Planes<'a>,
) -> Result<()> {
    let (PerOperand { a, b }, planes) = (operands, encoding.planes());
    let [last_a, last_b, last_sums] = [a, b, sums].map(|all| all.get(planes - 1));
    let (rows, cols, depth) = (last_a.rows, last_b.rows, last_a.width);
    assert!([last_b.width, last_sums.rows, last_sums.width] == [depth, rows, cols]);
    assert!(rows.is_multiple_of(TILE) && cols.is_multiple_of(TILE) && depth.is_multiple_of(BRICK));
    let mut parameter = Parameter {
        a: queue.rect(a.get(0))?.address,
        b: queue.rect(b.get(0))?.address,
        sums: queue.rect(sums.get(0))?.address,
        tiles_down: (rows / TILE) as u32,
        tiles_across: (cols / TILE) as u32,
        bricks_deep: (depth / BRICK) as u32,
        moduli: encoding.moduli as u32,
        ..Parameter::zeroed()
    };
    parameter.modulus.copy_from_slice(encoding.family.moduli());
    let tiles = planes * (rows / TILE) * (cols / TILE);
    let clusters = (queue.processors()? / CLUSTER).clamp(1, tiles);
    let at_once = clusters * DEPTH_PER_LAUNCH.div_ceil(depth);
    (0..tiles).step_by(at_once).try_for_each(|first| {
        [parameter.first_tile, parameter.end_tile] =
            [first, tiles.min(first + at_once)].map(|tile| tile as u32);
        // SAFETY: the sizes have been checked.
        unsafe { queue.built_in(HopperGemm { parameter, clusters }) }
    })
}

/// `HopperGemm` in the kernel's source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameter {
    a: usize,
    b: usize,
    sums: usize,
    tiles_down: u32,
    tiles_across: u32,
    bricks_deep: u32,
    moduli: u32,
    first_tile: u32,
    end_tile: u32,
    modulus: [u32; MOST_MODULI],
}

struct HopperGemm {
    parameter: Parameter,
    clusters: usize,
}

fn function() -> Function {
    Function { source: SOURCE, name: "hopper_gemm", options: Vec::new(), cuda_target: Some("sm_90a") }
}

impl BuiltIn for HopperGemm {
    fn function(&self) -> Function {
        function()
    }

    fn launch(&self) -> Launch {
        Launch::new([(CLUSTER * self.clusters) as u32, 1, 1], [THREADS, 1, 1]).shared_memory(SHARED_BYTES)
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.parameter).into()
    }

    unsafe fn run_on_host(&self) {
        let Parameter { a, b, sums, moduli, modulus, first_tile, end_tile, .. } = self.parameter;
        let [down, across] =
            [self.parameter.tiles_down, self.parameter.tiles_across].map(|count| count as usize);
        let depth = self.parameter.bricks_deep as usize * BRICK;
        // All planes together are in the same packing as one, with as many lines.
        let lines_of_tile = |start: usize, tile: usize| {
            let places = (tile * TILE..(tile + 1) * TILE)
                .flat_map(|line| (0..depth).map(move |index| Packing::place_in_bricks(line, index, depth)));
            // SAFETY, here and below: passed on to the caller. Each sum belongs to one tile.
            Vec::from_iter(places.map(|place| i16::from(unsafe { *(start as *const i8).add(place) })))
        };
        (first_tile as usize..end_tile as usize).into_par_iter().for_each(|tile| {
            let (plane, row, col) = (tile / (down * across), tile / across % down, tile % across);
            let (of_a, of_b) = (lines_of_tile(a, plane * down + row), lines_of_tile(b, plane * across + col));
            for (i, line_of_a) in of_a.chunks(depth).enumerate() {
                for (j, line_of_b) in of_b.chunks(depth).enumerate() {
                    let products =
                        line_of_a.iter().zip(line_of_b).map(|(&x, &y)| i32::from(x).wrapping_mul(y.into()));
                    let residue = products
                        .fold(0, i32::wrapping_add)
                        .rem_euclid(modulus[plane % moduli as usize] as i32);
                    let place = ((plane * down + row) * TILE + i) * across * TILE
                        + Packing::place_of_sum(col * TILE + j);
                    unsafe { *(sums as *mut u8).add(place) = residue as u8 };
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile_for_hopper() {
        super::function().assert_compiles();
    }
}
