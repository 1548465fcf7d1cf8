//! From an execution's operands to the typed parameters of its closure.

use super::PerArgument;
use crate::buffer::{Input, Output, access};
use crate::error::{Error, Result};
use crate::tensor::{DType, Element, Shape};
pub(super) use sealed::{Argument, Signature};

/// A type that a parameter of an execution's closure can have.
///
/// | operand | read | donation or output |
/// |---|---|---|
/// | an array of `T` | `&[T]` | `&mut [T]` |
/// | an array of one `T` | `&T` | `&mut T` |
/// | a tuple of up to 12 members | a tuple of these | a tuple of these |
/// | anything | [`Input`] | [`Output`] |
///
/// Slices hold the real elements of a dynamic array. `Input` and `Output` also give dimensions and
/// packed bytes, and an `Output` can set dynamic sizes.
///
/// A closure cannot keep what it borrows:
///
/// ```compile_fail
/// fn keep(buffer: &roundel::buffer::Buffer, kept: std::sync::mpsc::Sender<&'static [f32]>) {
///     let step = move |x: &'static [f32]| kept.send(x).unwrap();
///     let _ = buffer.device().execute("keep").read(buffer).run(step);
/// }
/// ```
pub trait Param {
    /// This type, borrowing for `'a`.
    #[doc(hidden)]
    type Borrowed<'a>;

    /// Whether this type fits an operand. It is asked when the execution is issued.
    #[doc(hidden)]
    fn check(shape: &Shape, written: bool) -> Result<()>;

    #[doc(hidden)]
    fn bind(argument: Argument<'_>) -> Result<Self::Borrowed<'_>>;
}

/// A closure or function that an execution can run: up to 12 [`Param`]s, giving an [`Outcome`].
#[diagnostic::on_unimplemented(
    note = "write out each parameter's type, as in `|x: &[f32], y: &mut [f32]|`",
    note = "the closure must be `Send + 'static`, and return `()` or `roundel::Result<()>`"
)]
pub trait Step<P>: Send + 'static {
    #[doc(hidden)]
    const SIGNATURE: Signature;

    #[doc(hidden)]
    fn call<'a>(self, arguments: &mut dyn Iterator<Item = Argument<'a>>) -> Result<()>;
}

/// What an execution's closure can return: `()` or `Result<()>`.
pub trait Outcome: sealed::Outcome {
    #[doc(hidden)]
    fn into_result(self) -> Result<()>;
}

impl Outcome for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl Outcome for Result<()> {
    fn into_result(self) -> Result<()> {
        self
    }
}

/// These cannot be named outside the crate, so neither can [`Param`] and [`Step`] be implemented there.
mod sealed {
    pub trait Outcome {}
    impl Outcome for () {}
    impl Outcome for crate::Result<()> {}

    use super::{Input, Output, Result, Shape};

    #[derive(Debug)]
    pub enum Argument<'a> {
        Read(Input<'a>),
        Write(Output<'a>),
    }

    /// The `check` of each parameter.
    pub(in crate::buffer::execute) type Signature = &'static [fn(&Shape, bool) -> Result<()>];
}

impl<'a> Argument<'a> {
    fn members(self) -> impl Iterator<Item = Self> {
        let members: PerArgument<Self> = match self {
            Self::Read(input) => input.members().map(Self::Read).collect(),
            Self::Write(output) => output.into_members().map(Self::Write).collect(),
        };
        members.into_iter()
    }
}

/// Parts the reads from the writes.
pub(super) fn sort(
    arguments: PerArgument<Argument<'_>>,
) -> (PerArgument<Input<'_>>, PerArgument<Output<'_>>) {
    let (mut inputs, mut outputs) = (PerArgument::new(), PerArgument::new());
    for argument in arguments {
        match argument {
            Argument::Read(input) => inputs.push(input),
            Argument::Write(output) => outputs.push(output),
        }
    }
    (inputs, outputs)
}

impl<'a> Output<'a> {
    /// The memory as a parameter of type `P` would have it.
    #[inline]
    pub(crate) fn into_param<P: Param>(self) -> Result<P::Borrowed<'a>> {
        P::check(self.shape(), true)?;
        P::bind(Argument::Write(self))
    }
}

fn wrong_direction(written: bool) -> Error {
    Error::invalid(match written {
        true => {
            "expected `&mut` or `Output` for a donation or an output, found a parameter that reads"
        }
        false => "expected `&` or `Input` for a read, found a parameter that writes",
    })
}

impl Param for Input<'_> {
    type Borrowed<'a> = Input<'a>;

    fn check(_: &Shape, written: bool) -> Result<()> {
        if written {
            Err(wrong_direction(written))
        } else {
            Ok(())
        }
    }

    fn bind(argument: Argument<'_>) -> Result<Input<'_>> {
        match argument {
            Argument::Read(input) => Ok(input),
            Argument::Write(_) => Err(wrong_direction(true)),
        }
    }
}

impl Param for Output<'_> {
    type Borrowed<'a> = Output<'a>;

    fn check(_: &Shape, written: bool) -> Result<()> {
        if written {
            Ok(())
        } else {
            Err(wrong_direction(written))
        }
    }

    #[inline]
    fn bind(argument: Argument<'_>) -> Result<Output<'_>> {
        match argument {
            Argument::Read(_) => Err(wrong_direction(false)),
            Argument::Write(output) => Ok(output),
        }
    }
}

#[inline]
fn check_slice(shape: &Shape, dtype: DType) -> Result<()> {
    access::check_in_place(access::array(shape)?, dtype)
}

fn check_scalar(shape: &Shape) -> Result<()> {
    if !shape.is_dynamic() && access::array(shape)?.element_count() == 1 {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "expected a slice for {shape}, found a single element"
    )))
}

impl<T: Element> Param for &[T] {
    type Borrowed<'a> = &'a [T];

    fn check(shape: &Shape, written: bool) -> Result<()> {
        Input::check(shape, written).and_then(|()| check_slice(shape, T::DTYPE))
    }

    fn bind(argument: Argument<'_>) -> Result<&[T]> {
        Input::bind(argument)?.elements()
    }
}

impl<T: Element> Param for &mut [T] {
    type Borrowed<'a> = &'a mut [T];

    fn check(shape: &Shape, written: bool) -> Result<()> {
        Output::check(shape, written).and_then(|()| check_slice(shape, T::DTYPE))
    }

    #[inline]
    fn bind(argument: Argument<'_>) -> Result<&mut [T]> {
        Output::bind(argument)?.into_elements()
    }
}

impl<T: Element> Param for &T {
    type Borrowed<'a> = &'a T;

    fn check(shape: &Shape, written: bool) -> Result<()> {
        <&[T]>::check(shape, written).and_then(|()| check_scalar(shape))
    }

    fn bind(argument: Argument<'_>) -> Result<&T> {
        Ok(&<&[T]>::bind(argument)?[0])
    }
}

impl<T: Element> Param for &mut T {
    type Borrowed<'a> = &'a mut T;

    fn check(shape: &Shape, written: bool) -> Result<()> {
        <&mut [T]>::check(shape, written).and_then(|()| check_scalar(shape))
    }

    fn bind(argument: Argument<'_>) -> Result<&mut T> {
        Ok(&mut <&mut [T]>::bind(argument)?[0])
    }
}

fn check_members(shape: &Shape, written: bool, signature: Signature) -> Result<()> {
    let members = shape
        .as_tuple()
        .filter(|members| members.len() == signature.len());
    let members = members.ok_or_else(|| {
        let count = signature.len();
        Error::invalid(format!(
            "expected a parameter for {shape}, found a tuple of {count}"
        ))
    })?;
    members
        .iter()
        .zip(signature)
        .try_for_each(|(member, check)| check(member, written))
}

fn bind_next<'a, P: Param>(
    arguments: &mut dyn Iterator<Item = Argument<'a>>,
) -> Result<P::Borrowed<'a>> {
    P::bind(
        arguments
            .next()
            .expect("the operands were counted when the execution was issued"),
    )
}

/// Implements [`Param`] for a tuple and [`Step`] for a closure, of these types and of each fewer.
macro_rules! arities {
    () => { arities!(@one); };
    ($first:ident $($rest:ident)*) => {
        arities!(@one $first $($rest)*);
        arities!($($rest)*);
    };
    (@one $($P:ident)*) => {
        #[doc(hidden)]
        #[allow(unused_variables, clippy::unused_unit, reason = "the empty tuple has no member")]
        impl<$($P: Param),*> Param for ($($P,)*) {
            type Borrowed<'a> = ($($P::Borrowed<'a>,)*);

            fn check(shape: &Shape, written: bool) -> Result<()> {
                check_members(shape, written, &[$($P::check),*])
            }

            fn bind(argument: Argument<'_>) -> Result<Self::Borrowed<'_>> {
                let members = &mut argument.members();
                Ok(($(bind_next::<$P>(members)?,)*))
            }
        }

        // The first bound lets the compiler infer the parameters' types from the closure. The second
        // demands that it accept borrows of any length, so that it cannot keep one.
        #[doc(hidden)]
        #[allow(unused_variables, non_snake_case, clippy::too_many_arguments, reason = "one body for every arity")]
        impl<Closure, O: Outcome, $($P: Param),*> Step<fn($($P),*) -> O> for Closure
        where
            Closure: FnOnce($($P),*) -> O + Send + 'static,
            Closure: for<'a> FnOnce($($P::Borrowed<'a>),*) -> O,
        {
            const SIGNATURE: Signature = &[$($P::check),*];

            fn call<'a>(self, arguments: &mut dyn Iterator<Item = Argument<'a>>) -> Result<()> {
                // Calling through a function with a single bound picks the second.
                fn apply<O, $($P),*>(closure: impl FnOnce($($P),*) -> O, $($P: $P),*) -> O {
                    closure($($P),*)
                }
                apply(self, $(bind_next::<$P>(arguments)?),*).into_result()
            }
        }
    };
}

arities!(A B C D E F G H I J K L);
