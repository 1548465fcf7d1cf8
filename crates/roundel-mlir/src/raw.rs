//! The pointers that compiled code has for its objects, and their conversion to and from cells.

use std::ffi::c_void;

use roundel::__private::foreign::Object;
use roundel::task::{AsyncCell, Token, Value};
use roundel::{Error, ErrorKind};

use crate::complain;

macro_rules! raw_pointers {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// Copying it counts no reference.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub(crate) *mut c_void);

        // SAFETY: the object may be used from any thread, and only unsafe calls reach it.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl $name {
            /// The pointer, for the calls that count references.
            pub fn as_ptr(self) -> *mut c_void {
                self.0
            }
        }
    )*};
}

raw_pointers! {
    /// An `!async.token` as compiled code passes it.
    RawToken;
    /// An `!async.value` as compiled code passes it.
    RawValue;
    /// An `!async.group` as compiled code passes it.
    RawGroup;
}

/// The object at `pointer`. A null one is reported.
#[inline]
pub(crate) fn object(pointer: *mut c_void) -> Option<Object> {
    let object = Object::from_ptr(pointer);
    if object.is_none() {
        complain("expected a token, a value or a group, found a null pointer");
    }
    object
}

/// Converts the object at `pointer`, and drops one reference to it.
///
/// # Safety
/// `pointer` is null, or an object to which the caller has that reference.
unsafe fn consume<T>(pointer: *mut c_void, convert: unsafe fn(Object) -> T) -> Option<T> {
    let object = Object::from_ptr(pointer)?;
    // SAFETY: the caller's reference lasts until it is dropped here.
    unsafe {
        let converted = convert(object);
        object.drop_references(1);
        Some(converted)
    }
}

fn not_an_object(expected: &str) -> Error {
    let message = format!("expected the pointer of {expected} from compiled code");
    Error::new(ErrorKind::InvalidArgument, message)
}

impl RawToken {
    /// `token` for compiled code to await, with one reference, which a compiled function consumes.
    pub fn new(token: &Token) -> Self {
        Self(Object::from_token(token).as_ptr())
    }

    /// Takes over one reference, such as the one that a compiled function returns.
    ///
    /// # Safety
    /// The caller has that reference.
    pub unsafe fn into_token(self) -> Token {
        // SAFETY: the caller's promise.
        let token = unsafe { consume(self.0, Object::to_token) };
        token.unwrap_or_else(|| Token::failed(not_an_object("a token")))
    }
}

impl RawValue {
    /// `cell` for compiled code to await and read, with one reference, which a compiled function
    /// consumes. Nothing is copied.
    pub fn new(cell: &AsyncCell<Value>) -> Self {
        Self(Object::from_cell(cell).as_ptr())
    }

    /// Takes over one reference, such as the one that a compiled function returns.
    ///
    /// # Safety
    /// The caller has that reference, and nothing writes the value's bytes after it has resolved.
    pub unsafe fn into_cell(self) -> AsyncCell<Value> {
        // SAFETY: the caller's promise.
        let cell = unsafe { consume(self.0, Object::to_cell) }.flatten();
        cell.unwrap_or_else(|| AsyncCell::failed(not_an_object("a value")))
    }
}

impl RawGroup {
    /// Takes over one reference, and gives the token that resolves when the group completes.
    ///
    /// # Safety
    /// The caller has that reference.
    pub unsafe fn into_token(self) -> Token {
        // SAFETY: the caller's promise; a group is a token too.
        unsafe { RawToken(self.0).into_token() }
    }
}
