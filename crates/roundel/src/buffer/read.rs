//! Bringing a buffer's data back to the host.

use super::copy::Part;
use super::{Buffer, Input, Usage, View, access};
use crate::device::Share;
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Pending, Token, together};
use crate::tensor::{ArrayShape, DType, Element, Shape};
use crate::trace::{self, Event};

/// Below this many bytes, copying on the calling thread costs less than handing the copy to the pool.
const INLINE_COPY_LIMIT: usize = 100 << 10;

/// One array of a buffer, from [`Buffer::leaf`]. Reading it does not wait for the others.
#[derive(Clone, Copy, Debug)]
pub struct Leaf<'a> {
    buffer: &'a Buffer,
    index: usize,
}

impl<'a> Leaf<'a> {
    /// The leaf's shape as declared.
    pub fn shape(&self) -> &'a ArrayShape {
        &self.buffer.shape().leaves()[self.index]
    }

    /// The event that resolves when this leaf has been written, or with its writer's error.
    pub fn ready(&self) -> Result<Token> {
        Ok(self.buffer.own_usage()?.0.leaf_ready(self.index))
    }

    /// As [`Buffer::view`].
    #[inline]
    pub fn view<T: Element>(&self) -> Result<View<T>> {
        View::new(self.buffer, self.index)
    }

    /// As [`Buffer::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        access::check_dtype(self.shape(), T::DTYPE)?;
        let usage = self.buffer.own_usage()?;
        if let Some(gpu) = usage.0.gpu() {
            usage.0.check_can_be_defined()?;
            // A download that has to wait would queue behind others, which may wait for longer.
            usage.0.leaf_ready(self.index).wait()?;
            let pinned = gpu.staging().clone();
            let staged = usage.copy(Part::Leaf(self.index), self.shape().clone().into(), &pinned);
            return staged.to_vec();
        }
        let stored = usage.0.wait_for_leaf(self.index)?;
        let logical = self.shape().logical(stored)?;
        let _span = trace::span(|| Event::copy("read back", logical.host_bytes()));
        let mut elements = host_vec(logical.element_count())?;
        if T::DTYPE.is_packed() {
            elements.resize(logical.element_count(), T::zeroed());
            logical.unpack(stored, bytemuck::cast_slice_mut(&mut elements));
        } else {
            elements.extend_from_slice(bytemuck::cast_slice(&stored[..logical.data_bytes()]));
        }
        Ok(elements)
    }
}

/// An empty vector with room for `len` items, or an error where `Vec` would abort.
pub(super) fn host_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| {
        let message = format!("the host has no room for {len} elements");
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    Ok(items)
}

/// What a read-back puts into its destination.
#[derive(Clone, Copy)]
enum Form {
    /// The real elements of an array of this type.
    Elements(DType),
    /// The real elements of every leaf, one after the other.
    Bytes,
    /// Part of an array's stored form.
    Raw { offset: usize },
}

impl Buffer {
    /// Leaf `index`, counting depth first. An array is its own only leaf.
    #[inline]
    pub fn leaf(&self, index: usize) -> Result<Leaf<'_>> {
        let shape = self.shape();
        if index >= shape.leaves().len() {
            return Err(Error::invalid(format!("{shape} has no leaf {index}")));
        }
        Ok(Leaf {
            buffer: self,
            index,
        })
    }

    /// Blocks until the array is defined, and gives its real elements without copying them.
    ///
    /// While the view lives, the buffer cannot be donated or released. Sub-byte elements have no view,
    /// nor has a buffer on a GPU.
    #[inline]
    pub fn view<T: Element>(&self) -> Result<View<T>> {
        self.as_array()?;
        View::new(self, 0)
    }

    /// Blocks until the array is defined, and copies out its real elements, unpacking sub-byte ones.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.as_array()?;
        self.leaf(0)?.to_vec()
    }

    /// The shape with every dynamic dimension at its real size.
    ///
    /// A static shape answers at once. A dynamic one blocks until the buffer is defined.
    pub fn logical_shape(&self) -> Result<Shape> {
        match self.shape().is_dynamic() {
            true => {
                let usage = self.own_usage()?;
                usage.0.wait()?;
                logical_shape(usage.on_host()?.input()?)
            }
            false => Ok(self.shape().clone()),
        }
    }

    /// Starts copying the array's real elements into `destination`, which must hold exactly that many.
    ///
    /// This never waits for the data. The result hands `destination` back, with any error.
    pub fn start_read<T: Element, M: AsMut<[T]> + Send + 'static>(
        &self,
        destination: M,
    ) -> Pending<M> {
        self.read_in_background(destination, Form::Elements(T::DTYPE))
    }

    /// As [`start_read`](Self::start_read), for any element type, and for tuples, whose leaves follow
    /// one another without padding.
    pub fn start_read_bytes<M: AsMut<[u8]> + Send + 'static>(&self, destination: M) -> Pending<M> {
        self.read_in_background(destination, Form::Bytes)
    }

    /// Starts filling `destination` from the array's stored form, beginning `offset` bytes in.
    pub fn start_read_raw<M: AsMut<[u8]> + Send + 'static>(
        &self,
        offset: usize,
        destination: M,
    ) -> Pending<M> {
        self.read_in_background(destination, Form::Raw { offset })
    }

    fn read_in_background<T: Element, M: AsMut<[T]> + Send + 'static>(
        &self,
        destination: M,
        form: Form,
    ) -> Pending<M> {
        let (loan, pending) = Pending::new(destination);
        self.schedule_read(Share::writable(loan), form);
        pending
    }

    fn schedule_read(&self, destination: Share, form: Form) {
        let len = destination.bytes().len();
        let source = self.own_usage().and_then(|usage| {
            self.check_read(form, len)?;
            match form {
                Form::Raw { offset } if self.device().is_gpu() => {
                    let (part, shape) = (Part::Bytes(offset), Shape::of::<u8>([len])?);
                    let staged = usage.copy(part, shape, self.device().staging());
                    Ok((staged.own_usage()?, Form::Raw { offset: 0 }))
                }
                _ => Ok((usage.on_host()?, form)),
            }
        });
        let (usage, form) = match source {
            Ok(source) => source,
            Err(error) => return destination.finish(Err(error)),
        };
        let defined = usage.token().clone();
        if defined.is_resolved() && len < INLINE_COPY_LIMIT {
            return together(|| read(usage, form, destination));
        }
        self.device()
            .in_background(&defined, move || read(usage, form, destination));
    }

    /// Refuses what can be seen to be wrong before the data has come.
    fn check_read(&self, form: Form, len: usize) -> Result<()> {
        let shape = self.shape();
        match form {
            Form::Raw { offset } => return check_range(self.as_array()?, offset, len),
            Form::Elements(dtype) => access::check_dtype(self.as_array()?, dtype)?,
            Form::Bytes => {}
        }
        match shape.is_dynamic() {
            true => Ok(()),
            false => check_host_len(shape, len),
        }
    }
}

fn check_range(array: &ArrayShape, offset: usize, len: usize) -> Result<()> {
    let stored = array.stored_bytes();
    if offset.checked_add(len).is_some_and(|end| end <= stored) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{len} bytes at offset {offset} do not lie in {array}, which is stored in {stored} bytes"
    )))
}

fn check_host_len(shape: &Shape, len: usize) -> Result<()> {
    let sizes = shape.leaves().iter().map(ArrayShape::host_bytes);
    access::check_len(shape, sizes.fold(0, usize::saturating_add), len)
}

fn logical_shape(input: Input<'_>) -> Result<Shape> {
    match input.shape().as_array() {
        Some(_) => input.logical().map(Shape::from),
        None => Shape::tuple(
            input
                .members()
                .map(logical_shape)
                .collect::<Result<Vec<_>>>()?,
        ),
    }
}

fn read(usage: Usage, form: Form, mut destination: Share) {
    let target = destination.bytes_mut().expect("a destination is writable");
    let span = trace::span(|| Event::copy("read back", target.len()));
    let outcome = usage.input().and_then(|input| match form {
        Form::Raw { offset } => {
            target.copy_from_slice(&input.bytes()?[offset..][..target.len()]);
            Ok(())
        }
        Form::Elements(_) | Form::Bytes => unpack_leaves(input, target),
    });
    drop((span, usage));
    destination.finish(outcome);
}

fn unpack_leaves(input: Input<'_>, mut target: &mut [u8]) -> Result<()> {
    let logical = logical_shape(input)?;
    check_host_len(&logical, target.len())?;
    for (array, leaf) in logical.leaves().iter().zip(input.leaves()) {
        let part;
        (part, target) = target.split_at_mut(array.host_bytes());
        array.unpack(leaf.bytes()?, part);
    }
    Ok(())
}
