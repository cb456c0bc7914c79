//! A `rankweave.DistArray` as Rankweave's own, and the product of two.

use pyo3::prelude::*;
use rankweave::half::{bf16, f16};
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{
    Decomposition, DistArray, DistArrayMut, DistView, DistViewMut, Element, Gemm, GemmReport, Multiplicand,
    Op, Reduction, Scalar, Side, Triangle,
};

use crate::array::Array;
use crate::call::{Access, Call};
use crate::comm::Comm;
use crate::dtype::Class;
use crate::errors::{Result, ensure, invalid};

/// The fields of `_array.py`'s `Distributed`.
#[derive(FromPyObject)]
pub struct Distributed<'py> {
    piece: Bound<'py, PyAny>,
    /// The lengths of the parts of each axis.
    lengths: Vec<Vec<usize>>,
    /// The axes, from the one along which the ranks' numbers change slowest to the fastest.
    order: Vec<usize>,
    ghosts: Vec<usize>,
}

pub struct Piece {
    pub array: Array,
    cut: Decomposition,
    ghosts: Vec<usize>,
}

impl Piece {
    pub fn new(call: &mut Call<'_>, given: &Distributed<'_>, access: Access) -> Result<Self> {
        let Distributed { piece, lengths, order, ghosts } = given;
        let place = |axis| order.iter().position(|&other| other == axis);
        let places = (0..lengths.len())
            .map(place)
            .collect::<Option<Vec<_>>>()
            .filter(|places| places.len() == order.len());
        let places = places.ok_or_else(|| invalid("the order does not have each axis once"))?;
        let in_order = Vec::from_iter(order.iter().map(|&axis| &lengths[axis]));
        let cut = Decomposition::of_lengths(&in_order)?.permuted_axes(&places)?;
        Ok(Self { array: call.array(piece, access)?, cut, ghosts: ghosts.clone() })
    }

    /// Every rank must call it.
    ///
    /// # Safety
    /// As for the views of an [`Array`].
    pub unsafe fn whole<T: Element>(
        &self,
        comm: &rankweave::Comm,
    ) -> rankweave::Result<DistArray<'static, T>> {
        let view =
            unsafe { self.array.strided(comm.device()) }.or_else(|refusal| comm.agree(Err(refusal)))?;
        DistArray::with_ghosts(comm, &self.cut, &self.ghosts, view)
    }

    /// # Safety
    /// As for [`whole`](Self::whole).
    pub unsafe fn whole_mut<T: Element>(
        &self,
        comm: &rankweave::Comm,
    ) -> rankweave::Result<DistArrayMut<'static, T>> {
        let view =
            unsafe { self.array.strided_mut(comm.device()) }.or_else(|refusal| comm.agree(Err(refusal)))?;
        DistArrayMut::with_ghosts(comm, &self.cut, &self.ghosts, view)
    }
}

/// The fields of `_matmul.py`'s `Product`.
#[derive(FromPyObject)]
pub struct Product {
    alpha: (f64, f64),
    beta: (f64, f64),
    transa: String,
    transb: String,
    options: String,
    verify: bool,
    symmetric: Option<Symmetric>,
}

/// The fields of `_matmul.py`'s `Symmetric`.
#[derive(FromPyObject)]
struct Symmetric {
    is_lower: bool,
    is_hermitian: bool,
    /// Whether the symmetric factor is the left one. `None` for a rank-k update.
    is_left: Option<bool>,
}

impl Symmetric {
    fn run<'a, T: Scalar>(
        &self,
        gemm: Gemm<T>,
        left: DistView<'a, T>,
        right: DistView<'a, T>,
        c: DistViewMut<'a, T>,
    ) -> rankweave::Result<GemmReport> {
        let triangle = if self.is_lower { Triangle::Lower } else { Triangle::Upper };
        let (side, a, b) =
            if self.is_left == Some(false) { (Side::Right, right, left) } else { (Side::Left, left, right) };
        match (self.is_left, self.is_hermitian) {
            (None, false) => gemm.op_b(Op::N).syrk(triangle, a, c),
            (None, true) => gemm.op_b(Op::N).herk(triangle, a, c),
            (Some(_), false) => gemm.symm(side, triangle, a, b, c),
            (Some(_), true) => gemm.hemm(side, triangle, a, b, c),
        }
    }
}

fn op(name: &str) -> rankweave::Result<Op> {
    match name {
        "N" => Ok(Op::N),
        "T" => Ok(Op::T),
        "C" => Ok(Op::C),
        _ => Err(invalid(format_args!("`transa` and `transb` are \"N\", \"T\" or \"C\", not \"{name}\""))),
    }
}

/// An operand that BLAS can take: the rows of all its pieces are contiguous, or else the columns. Any other is packed.
fn operand(call: &mut Call<'_>, given: &Distributed<'_>) -> Result<Piece> {
    let mut piece = Piece::new(call, given, Access::Read)?;
    let own_rows = piece.array.has_dense_rows();
    let mut all_have = [own_rows, piece.array.transposed().has_dense_rows()].map(u8::from);
    call.work(|comm| comm.all_reduce(&mut all_have, Reduction::Min))?;
    if all_have == [0, 0] && !own_rows {
        piece.array = call.pack(piece.array, Access::Read)?;
    }
    Ok(piece)
}

fn multiply<T: Scalar, M: Multiplicand<T>>(
    call: Call<'_>,
    [a, b, c]: [Piece; 3],
    product: &Product,
) -> Result<String> {
    let factor = |(re, im)| {
        let (given, rounded) = (Complex64::new(re, im), T::narrow(Complex64::new(re, im)));
        ensure!(im == 0.0 || T::TYPE.is_complex(), "a factor is complex, and the product is {}", T::TYPE);
        let is_kept = rounded.widen().is_finite() && rounded.is_zero() == (given == Complex64::ZERO);
        ensure!(is_kept, "the factor {given} is out of the range of {}", T::TYPE);
        Ok::<_, rankweave::Error>(rounded)
    };
    let gemm =
        Gemm::<T>::new().options(&product.options)?.alpha(factor(product.alpha)?).beta(factor(product.beta)?);
    let gemm = gemm.op_a(op(&product.transa)?).op_b(op(&product.transb)?);
    let report = call.finish(|comm| {
        // SAFETY, for both blocks: the call keeps all three, and C is new.
        if let Some(symmetric) = &product.symmetric {
            let (a, b, mut c) =
                unsafe { (a.whole::<T>(comm)?, b.whole::<T>(comm)?, c.whole_mut::<T>(comm)?) };
            return symmetric.run(gemm, a.matrix()?, b.matrix()?, c.matrix_mut()?);
        }
        let (a, b, mut c) = unsafe { (a.whole::<M>(comm)?, b.whole::<M>(comm)?, c.whole_mut::<T>(comm)?) };
        gemm.run_reported(a.matrix()?, b.matrix()?, c.matrix_mut()?, product.verify)
    })?;
    let mut json = serde_json::json!(report);
    // A job's report has these two beside it.
    (json["schedule"], json["residual"]) = (serde_json::json!(report.schedule), report.residual.into());
    Ok(json.to_string())
}

/// Overwrites `c`, which is row-major and apart from the operands. Returns the report as JSON.
#[pyfunction]
pub fn matmul(
    py: Python<'_>,
    comm: &Comm,
    a: Distributed<'_>,
    b: Distributed<'_>,
    c: Distributed<'_>,
    product: Product,
) -> Result<String> {
    let mut call = Call::blocking(py, comm)?;
    let pieces =
        [operand(&mut call, &a)?, operand(&mut call, &b)?, Piece::new(&mut call, &c, Access::Write)?];
    let [a, b, c] = pieces.each_ref().map(|piece| piece.array.dtype);
    ensure!(a == b && c.size == a.size.max(4), "cannot multiply {a} and {b} into {c}");
    ensure!(a == c || product.symmetric.is_none(), "a symmetric product takes no {a}");
    ensure!(!product.verify || product.symmetric.is_none(), "a symmetric product cannot be verified");
    match (a.class, a.size) {
        (Class::Float, 2) => multiply::<f32, f16>(call, pieces, &product),
        (Class::BrainFloat, 2) => multiply::<f32, bf16>(call, pieces, &product),
        (Class::Float, 4) => multiply::<f32, f32>(call, pieces, &product),
        (Class::Float, 8) => multiply::<f64, f64>(call, pieces, &product),
        (Class::Complex, 8) => multiply::<Complex32, Complex32>(call, pieces, &product),
        (Class::Complex, 16) => multiply::<Complex64, Complex64>(call, pieces, &product),
        _ => Err(invalid(format_args!("a product needs floating-point or complex numbers, not {a}")).into()),
    }
}
