//! Executions: closures over buffers, which a device runs when their events have passed.
//!
//! [`Execution`] checks a call and commits its donations. `Launch` then waits for the events,
//! holding neither a thread nor the device, takes the device's turn, and publishes the results.

mod gpu;
mod launch;
mod results;
mod step;

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use smallvec::SmallVec;

use super::{Buffer, Donation, Input, Output, Usage, Writer};
use crate::device::{Device, cuda};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::task::Token;
use crate::tensor::Shape;
use launch::{Body, Hold, Launch};
pub use results::{Append, Results};
use step::{Argument, Signature};
pub use step::{Outcome, Param, Step};

/// One item for each argument of an execution.
type PerArgument<T> = SmallVec<[T; 4]>;

/// A call being put together, from [`Device::execute`]. The [module](super) has an example.
///
/// Each [`read`](Self::read), [`donate`](Self::donate) and [`output`](Self::output) adds a parameter
/// to the closure, in order. Each donation and output also adds a result, and `R` follows them:
///
/// | results | `R` |
/// |---|---|
/// | none | a [`Token`] that resolves when the closure has run |
/// | one `donate` or `output` | a [`Buffer`] |
/// | several, or [`outputs`](Self::outputs) | `[Buffer; N]` |
/// | any number, after [`variadic`](Self::variadic) | `(Vec<Buffer>, Token)` |
#[must_use = "nothing happens until `run`"]
pub struct Execution<'a, R = Token> {
    call: Call<'a>,
    results: PhantomData<fn() -> R>,
}

/// The part of an [`Execution`] that does not depend on its type.
struct Call<'a> {
    device: &'a Device,
    name: Cow<'static, str>,
    operands: PerArgument<Operand<'a>>,
}

enum Operand<'a> {
    Read(&'a Buffer),
    Donate(Donor<'a>),
    Output(Shape),
}

/// An operand that is reserved, but not yet committed: dropping it changes nothing.
enum Reserved {
    Read(Usage),
    Donate(Donation),
    Output(Shape),
}

/// A buffer for [`Execution::donate`], made from a `Buffer` or a `&Buffer`.
#[derive(Debug)]
pub struct Donor<'a>(Given<'a>);

#[derive(Debug)]
enum Given<'a> {
    Owned(Buffer),
    Borrowed(&'a Buffer),
}

impl From<Buffer> for Donor<'_> {
    fn from(buffer: Buffer) -> Self {
        Self(Given::Owned(buffer))
    }
}

impl<'a> From<&'a Buffer> for Donor<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self(Given::Borrowed(buffer))
    }
}

impl Donor<'_> {
    fn buffer(&self) -> &Buffer {
        match &self.0 {
            Given::Owned(buffer) => buffer,
            Given::Borrowed(buffer) => buffer,
        }
    }
}

impl Device {
    /// Starts putting together an execution. Errors that pass through it carry `name`.
    pub fn execute(&self, name: impl Into<Cow<'static, str>>) -> Execution<'_> {
        let call = Call {
            device: self,
            name: name.into(),
            operands: PerArgument::new(),
        };
        Execution {
            call,
            results: PhantomData,
        }
    }
}

impl<'a, R: Results> Execution<'a, R> {
    fn with<Next>(
        mut self,
        operands: impl IntoIterator<Item = Operand<'a>>,
    ) -> Execution<'a, Next> {
        self.call.operands.extend(operands);
        Execution {
            call: self.call,
            results: PhantomData,
        }
    }

    /// Adds a buffer to read, once it is defined.
    pub fn read(self, buffer: &'a Buffer) -> Self {
        self.with([Operand::Read(buffer)])
    }

    /// Adds a buffer to update in place, once it is defined and its earlier readers have finished.
    ///
    /// The old handle becomes invalid, and the new contents are a result.
    pub fn donate(self, buffer: impl Into<Donor<'a>>) -> Execution<'a, R::WithOne>
    where
        R: Append<1>,
    {
        self.with([Operand::Donate(buffer.into())])
    }

    /// Adds a new buffer to write. It is allocated, and zeroed, when the execution starts.
    pub fn output(self, shape: impl Into<Shape>) -> Execution<'a, R::WithOne>
    where
        R: Append<1>,
    {
        self.with([Operand::Output(shape.into())])
    }

    /// Adds an [`output`](Self::output) for each shape.
    pub fn outputs<const N: usize>(self, shapes: [impl Into<Shape>; N]) -> Execution<'a, R::WithAll>
    where
        R: Append<N>,
    {
        self.with(shapes.map(|shape| Operand::Output(shape.into())))
    }

    /// Stops counting results in the type, so that operands can be added in a loop.
    pub fn variadic(self) -> Execution<'a, (Vec<Buffer>, Token)> {
        self.with([])
    }

    /// Issues the execution and returns its results at once, to be defined when `step` has run.
    ///
    /// `step` has a [`Param`] for each operand, with its type written out, and returns `()` or
    /// `Result<()>`. If it fails or panics, or if an operand has failed, every result fails.
    ///
    /// The call is refused if the parameters do not fit the operands, or if a buffer is gone, is on
    /// another device, or cannot be donated. That changes no buffer, and hands back those donated by value.
    pub fn run<P, F: Step<P>>(self, step: F) -> Result<R, Returned<Vec<Buffer>>> {
        let body =
            Box::new(|arguments: PerArgument<Argument<'_>>| step.call(&mut arguments.into_iter()));
        self.call
            .issue(Some(F::SIGNATURE), Body::Host(body), R::WITH_TOKEN)
            .map(R::collect)
    }

    /// As [`run`](Self::run), for operands whose number or types are known only at run time.
    ///
    /// `step` gets the reads, and then the donations and outputs, each in the order they were added.
    pub fn run_untyped<O: Outcome>(
        self,
        step: impl FnOnce(&[Input<'_>], &mut [Output<'_>]) -> O + Send + 'static,
    ) -> Result<R, Returned<Vec<Buffer>>> {
        let body = Box::new(|arguments: PerArgument<Argument<'_>>| {
            let (inputs, mut outputs) = step::sort(arguments);
            step(&inputs, &mut outputs).into_result()
        });
        self.call
            .issue(None, Body::Host(body), R::WITH_TOKEN)
            .map(R::collect)
    }

    /// As [`run`](Self::run), on a GPU: `step` puts its kernels on the stream that it is given.
    ///
    /// It is called as soon as the work that it depends on has been enqueued, and the stream does the
    /// waiting. The results are defined, and a token resolves, when the GPU has run the kernels.
    pub fn launch<O: Outcome>(
        self,
        step: impl FnOnce(&cuda::Launch<'_>) -> O + Send + 'static,
    ) -> Result<R, Returned<Vec<Buffer>>> {
        let kernels = Box::new(|launch: &cuda::Launch<'_>| step(launch).into_result());
        let body = Body::Gpu(self.call.device.clone(), kernels);
        self.call.issue(None, body, R::WITH_TOKEN).map(R::collect)
    }
}

impl Call<'_> {
    /// Gives the results, and a token for the end of the execution if `with_token` asks for one.
    fn issue(
        self,
        signature: Option<Signature>,
        body: Body,
        with_token: bool,
    ) -> Result<(Vec<Buffer>, Token), Returned<Vec<Buffer>>> {
        let checked = (self.check_device(&body))
            .and_then(|()| signature.map_or(Ok(()), |signature| self.check(signature)));
        let reserved = match checked.and_then(|()| self.reserve()) {
            Ok(reserved) => reserved,
            Err(error) => return Err(self.refuse(error)),
        };
        let mut results = Vec::new();
        let mut write = |(buffer, writer): (Buffer, Writer)| {
            writer.needs_turn();
            results.push(buffer);
            Hold::Write(writer)
        };
        let holds = reserved.into_iter().map(|operand| match operand {
            Reserved::Read(usage) => Hold::Read(usage),
            Reserved::Donate(donation) => write(donation.commit()),
            Reserved::Output(shape) => write(self.device.promise(shape)),
        });
        let (done, token) = with_token.then(Token::pending).unzip();
        Launch::new(self.name, holds.collect(), body, done).start(self.device);
        Ok((results, token.unwrap_or_else(Token::ready)))
    }

    fn check_device(&self, body: &Body) -> Result<()> {
        let advice = match (body, self.device.is_gpu()) {
            (Body::Host(_), true) => "has no slices for a closure: use `launch`",
            (Body::Gpu(..), false) => "has no stream to launch on: use `run`",
            _ => return Ok(()),
        };
        let message = format!("{} {advice}", self.device);
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn check(&self, signature: Signature) -> Result<()> {
        let (operands, parameters) = (self.operands.len(), signature.len());
        if operands != parameters {
            return Err(Error::invalid(format!(
                "expected a closure with {operands} parameters, one for each operand, found {parameters}"
            )));
        }
        for (index, (operand, check)) in self.operands.iter().zip(signature).enumerate() {
            let checked = match operand {
                Operand::Read(buffer) => check(buffer.shape(), false),
                Operand::Donate(donor) => check(donor.buffer().shape(), true),
                Operand::Output(shape) => check(shape, true),
            };
            checked.map_err(|error| at_operand(index, error))?;
        }
        Ok(())
    }

    /// Opens every donation before it starts any usage. In any other order, two racing calls could
    /// each read what the other donates, and then wait for each other.
    fn reserve(&self) -> Result<PerArgument<Reserved>> {
        self.check_donors_are_not_read()?;
        let mut donations = PerArgument::new();
        for (index, operand) in self.operands.iter().enumerate() {
            if let Operand::Donate(donor) = operand {
                let donation = self.device.own(donor.buffer()).and_then(Buffer::donate);
                donations.push(donation.map_err(|error| at_operand(index, error))?);
            }
        }
        let mut donations = donations.into_iter().map(Reserved::Donate);
        let mut reserve = |operand: &Operand<'_>| match operand {
            Operand::Read(buffer) => self.device.own(buffer)?.own_usage().map(Reserved::Read),
            Operand::Donate(_) => Ok(donations.next().expect("each donor has its donation")),
            Operand::Output(shape) => Ok(Reserved::Output(shape.clone())),
        };
        let operands = self.operands.iter().enumerate();
        operands
            .map(|(index, operand)| reserve(operand).map_err(|error| at_operand(index, error)))
            .collect()
    }

    /// An execution that read a buffer and donated it would wait for itself.
    fn check_donors_are_not_read(&self) -> Result<()> {
        // Handles are not cloned, so only a borrowed donor can be named twice, and its address tells.
        let mut donors: PerArgument<*const Buffer> = (self.operands.iter())
            .filter_map(|operand| match operand {
                Operand::Donate(Donor(Given::Borrowed(buffer))) => Some(&raw const **buffer),
                _ => None,
            })
            .collect();
        donors.sort_unstable();
        let both = self.operands.iter().position(|operand| {
            matches!(operand, Operand::Read(buffer) if donors.binary_search(&(&raw const **buffer)).is_ok())
        });
        both.map_or(Ok(()), |index| {
            Err(at_operand(
                index,
                Error::invalid("one buffer cannot be both read and donated"),
            ))
        })
    }

    #[cold]
    fn refuse(self, error: Error) -> Returned<Vec<Buffer>> {
        let error = error.context(format_args!("execution \"{}\" was refused", self.name));
        let owned = self
            .operands
            .into_iter()
            .filter_map(|operand| match operand {
                Operand::Donate(Donor(Given::Owned(buffer))) => Some(buffer),
                _ => None,
            });
        Returned::new(error, owned.collect())
    }
}

fn at_operand(index: usize, error: Error) -> Error {
    error.context(format_args!("operand {index}"))
}

impl<R> fmt::Debug for Execution<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Call {
            device,
            name,
            operands,
        } = &self.call;
        write!(
            f,
            "Execution({name:?} on {device}, {} operands)",
            operands.len()
        )
    }
}
