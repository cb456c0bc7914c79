//! Containers with a value for each matrix of a product, or for each of its operands.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::layout::{Role, Side};

/// A value for each of A, B and C.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PerMatrix<T> {
    pub a: T,
    pub b: T,
    pub c: T,
}

impl<T> PerMatrix<T> {
    pub fn from_fn(mut value: impl FnMut(Role) -> T) -> Self {
        Self { a: value(Role::A), b: value(Role::B), c: value(Role::C) }
    }

    pub fn try_from_fn<E>(mut value: impl FnMut(Role) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self { a: value(Role::A)?, b: value(Role::B)?, c: value(Role::C)? })
    }

    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> PerMatrix<U> {
        PerMatrix { a: change(self.a), b: change(self.b), c: change(self.c) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.a, &self.b, &self.c].into_iter()
    }
}

impl<T> Index<Role> for PerMatrix<T> {
    type Output = T;

    fn index(&self, role: Role) -> &T {
        match role {
            Role::A => &self.a,
            Role::B => &self.b,
            Role::C => &self.c,
        }
    }
}

impl<T> IndexMut<Role> for PerMatrix<T> {
    fn index_mut(&mut self, role: Role) -> &mut T {
        match role {
            Role::A => &mut self.a,
            Role::B => &mut self.b,
            Role::C => &mut self.c,
        }
    }
}

/// A value for each of A and B.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PerOperand<T> {
    pub a: T,
    pub b: T,
}

impl<T> PerOperand<T> {
    pub fn from_fn(mut value: impl FnMut(Side) -> T) -> Self {
        Self { a: value(Side::A), b: value(Side::B) }
    }

    pub fn swapped(self) -> Self {
        Self { a: self.b, b: self.a }
    }
}

impl<T> Index<Side> for PerOperand<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::A => &self.a,
            Side::B => &self.b,
        }
    }
}

impl<T> IndexMut<Side> for PerOperand<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::A => &mut self.a,
            Side::B => &mut self.b,
        }
    }
}
