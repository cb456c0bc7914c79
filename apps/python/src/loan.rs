//! What the borrower of an array has to know and to keep.

use std::cell::RefCell;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::array::Array;

/// The library that an array is from, where that matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Numpy,
    Cupy,
    Torch,
    Jax,
    Other,
}

impl Source {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        // Most programs use one class, and looking through its bases takes as long as a small exchange.
        thread_local!(static LAST: RefCell<Option<(Py<PyType>, Source)>> = const { RefCell::new(None) });
        let class = object.get_type();
        let last =
            LAST.with_borrow(|last| last.as_ref().filter(|(last, _)| last.is(&class)).map(|last| last.1));
        if let Some(source) = last {
            return Ok(source);
        }
        let source = Self::of_class(&class)?;
        LAST.replace(Some((class.unbind(), source)));
        Ok(source)
    }

    fn of_class(class: &Bound<'_, PyType>) -> PyResult<Self> {
        const PACKAGES: [(&str, Source); 5] = [
            ("numpy", Source::Numpy),
            ("cupy", Source::Cupy),
            ("torch", Source::Torch),
            ("jax", Source::Jax),
            ("jaxlib", Source::Jax),
        ];
        for class in class.mro() {
            let module = class.getattr(intern!(class.py(), "__module__"))?;
            let package = module.extract::<&str>()?.split('.').next();
            if let Some(&(_, source)) = PACKAGES.iter().find(|(name, _)| package == Some(name)) {
                return Ok(source);
            }
        }
        Ok(Self::Other)
    }
}

pub struct Loan {
    pub array: Array,
    pub is_read_only: bool,
    /// For memory on a GPU: a stream that is ordered after all the producer's work on the array.
    pub stream: Option<usize>,
    /// Keeps the memory alive. It must be dropped with the GIL.
    pub owner: Box<dyn Send>,
}

impl Loan {
    /// A loan of memory that no stream is working on.
    pub fn settled(array: Array, is_read_only: bool, owner: impl Send + 'static) -> Self {
        Self { array, is_read_only, stream: None, owner: Box::new(owner) }
    }
}
