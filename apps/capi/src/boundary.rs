//! Statuses and messages going out, and arguments coming in.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use weave::{Error, ErrorKind, Result};

use crate::header::*;

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// Defines functions of the header, whose bodies give a `Result<()>` and may use their pointers. It does not
/// compile unless their types are the header's.
macro_rules! exported {
    ($(fn $name:ident($($argument:ident: $Type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $Type),*) -> std::ffi::c_int {
            const _: unsafe extern "C" fn($($Type),*) -> std::ffi::c_int = $crate::header::$name;
            #[allow(unused_unsafe)]
            $crate::boundary::guarded(stringify!($name), || unsafe { $body })
        }
    )*};
}

/// Evaluates `$body` with `$T` as the element type that `$code` names.
macro_rules! with_type {
    (scalar $code:expr, $T:ident => $body:expr) => {
        with_type!(@ $code, $T => $body, "type of a matrix";)
    };
    ($code:expr, $T:ident => $body:expr) => {
        with_type!(@ $code, $T => $body, "type"; RANKWEAVE_I32: i32, RANKWEAVE_I64: i64, RANKWEAVE_BYTE: u8)
    };
    (@ $code:expr, $T:ident => $body:expr, $what:literal; $($NAME:ident: $Type:ty),*) => {
        with_type!(@@ $code, $T => $body, $what; RANKWEAVE_F32: f32, RANKWEAVE_F64: f64,
            RANKWEAVE_C64: weave::num_complex::Complex32, RANKWEAVE_C128: weave::num_complex::Complex64 $(, $NAME: $Type)*)
    };
    (@@ $code:expr, $T:ident => $body:expr, $what:literal; $($NAME:ident: $Type:ty),*) => {
        match $code {
            $($crate::header::$NAME => {
                type $T = $Type;
                $body
            })*
            other => Err($crate::boundary::invalid(format!("{other} is no {}", $what))),
        }
    };
}

pub(crate) use {exported, with_type};

pub fn guarded(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::new(ErrorKind::Internal, format!("panicked: {}", text.unwrap_or_default())))
    });
    let Err(failure) = outcome else { return RANKWEAVE_OK };
    let message = CString::new(format!("{name}: {failure}").replace('\0', " ")).unwrap_or_default();
    // A thread that is ending has nowhere to keep it.
    let _ = MESSAGE.try_with(|kept| kept.replace(message));
    match failure.kind() {
        ErrorKind::Invalid => RANKWEAVE_INVALID,
        ErrorKind::Unavailable => RANKWEAVE_UNAVAILABLE,
        ErrorKind::OutOfMemory => RANKWEAVE_OUT_OF_MEMORY,
        ErrorKind::Timeout => RANKWEAVE_TIMEOUT,
        ErrorKind::Cancelled => RANKWEAVE_CANCELLED,
        ErrorKind::Poisoned => RANKWEAVE_POISONED,
        ErrorKind::Io => RANKWEAVE_IO,
        ErrorKind::Verification => RANKWEAVE_VERIFICATION,
        _ => RANKWEAVE_INTERNAL,
    }
}

#[unsafe(no_mangle)]
extern "C" fn rankweave_error_message() -> *const c_char {
    const _: unsafe extern "C" fn() -> *const c_char = crate::header::rankweave_error_message;
    MESSAGE.try_with(|kept| kept.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn rankweave_version() -> *const c_char {
    const _: unsafe extern "C" fn() -> *const c_char = crate::header::rankweave_version;
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub fn natural<N: Copy + std::fmt::Display + TryInto<usize>>(name: &str, number: N) -> Result<usize> {
    number.try_into().map_err(|_| invalid(format!("`{name}` is {number}, and may not be negative")))
}

fn null(name: &str) -> Error {
    invalid(format!("`{name}` is null"))
}

pub unsafe fn output<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: see the crate's contract.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

pub unsafe fn array<'a, T>(name: &str, pointer: *const T, len: usize) -> Result<&'a [T]> {
    match (len, pointer.is_null() || !pointer.is_aligned()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(invalid(format!("`{name}` is null or not aligned"))),
        // SAFETY: see the crate's contract.
        (_, false) => Ok(unsafe { std::slice::from_raw_parts(pointer, len) }),
    }
}

pub unsafe fn optional_text<'a>(name: &str, pointer: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: see the crate's contract.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: see the crate's contract.
    unsafe { optional_text(name, pointer) }?.ok_or_else(|| null(name))
}
