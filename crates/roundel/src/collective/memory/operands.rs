//! The memory of one call.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::collective::op::Extents;
use crate::tensor::{DType, Element};

/// An address and a length in bytes, whose use is ordered by a protocol and not by the borrow
/// checker. Making or cutting one is safe; using it is not.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

// SAFETY: a span is only a description. Each access to the bytes states why it does not race.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    pub(super) const EMPTY: Self = Self {
        start: NonNull::dangling().as_ptr(),
        len: 0,
    };

    /// A span that must only be read.
    #[inline]
    pub(super) fn of<T: Element>(data: &[T]) -> Self {
        Self {
            start: data.as_ptr().cast_mut().cast(),
            len: size_of_val(data),
        }
    }

    #[inline]
    pub(super) fn of_mut<T: Element>(data: &mut [T]) -> Self {
        Self {
            len: size_of_val(data),
            start: data.as_mut_ptr().cast(),
        }
    }

    #[inline]
    pub(super) fn cut(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            start: self.start.wrapping_add(range.start),
            len: range.end - range.start,
        }
    }

    /// Copies `source` to the start of this span, unless it is there already.
    ///
    /// # Safety
    /// Both must be live and must not partly overlap. Nobody else may use this span, or write `source`.
    #[inline]
    pub(super) unsafe fn copy_from(self, source: Self) {
        assert!(source.len <= self.len);
        if source.len != 0 && source.start != self.start {
            // SAFETY: the length was checked, and the rest is the caller's promise.
            unsafe {
                self.start
                    .copy_from_nonoverlapping(source.start, source.len)
            }
        }
    }

    /// # Safety
    /// For `'a` the span must be live, and nobody may write it.
    #[inline]
    pub(super) unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// For `'a` the span must be live and writable, and nobody else may use it.
    #[inline]
    pub(super) unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

pub(super) const INPUT: usize = 0;
pub(super) const OUTPUT: usize = 1;

/// Separate slices that count as if they lay one after another, each with where it would end.
type List = Box<[(usize, Span)]>;

/// A borrowed input and output. The input is only ever read.
pub(crate) struct Operands<'a> {
    /// With `lists`, only their lengths mean anything.
    sides: [Span; 2],
    lists: Option<Arc<[List; 2]>>,
    in_place: bool,
    held_as: DType,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Operands<'a> {
    #[inline]
    fn new(sides: [Span; 2], in_place: bool, held_as: DType) -> Self {
        Self {
            sides,
            lists: None,
            in_place,
            held_as,
            borrow: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn apart<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::new([Span::of(input), Span::of_mut(output)], false, T::DTYPE)
    }

    #[inline]
    pub(crate) fn in_place<T: Element>(data: &'a mut [T]) -> Self {
        Self::new([Span::of_mut(data); 2], true, T::DTYPE)
    }

    /// With a slice for each block. Such memory is never lent, as no one address reaches all of it.
    pub(crate) fn lists<T: Element>(inputs: Vec<&'a [T]>, outputs: Vec<&'a mut [T]>) -> Self {
        let place = |end: &mut usize, span: Span| {
            *end += span.len;
            Some((*end, span))
        };
        let lists: [List; 2] = [
            inputs.into_iter().map(Span::of).scan(0, place).collect(),
            outputs
                .into_iter()
                .map(Span::of_mut)
                .scan(0, place)
                .collect(),
        ];
        let whole = |list: &List| Span {
            len: list.last().map_or(0, |last| last.0),
            ..Span::EMPTY
        };
        let sides = lists.each_ref().map(whole);
        Self {
            lists: Some(Arc::new(lists)),
            ..Self::new(sides, false, T::DTYPE)
        }
    }

    /// For bytes that are elements of `held_as`.
    pub(crate) fn holding(self, held_as: DType) -> Self {
        Self { held_as, ..self }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> Operands<'_> {
        Operands {
            lists: self.lists.clone(),
            ..*self
        }
    }

    /// # Safety
    /// The memory must stay borrowed for as long as the result, or anything made from it, is used.
    pub(super) unsafe fn unbound(self) -> Operands<'static> {
        Operands {
            lists: self.lists,
            ..Operands::new(self.sides, self.in_place, self.held_as)
        }
    }

    #[inline]
    pub(crate) fn extents(&self) -> Extents {
        let [input, output] = self.sides.map(|side| side.len);
        Extents {
            input,
            output,
            in_place: self.in_place,
            held_as: self.held_as,
        }
    }

    /// The input and the output, unless they are lists.
    #[inline]
    pub(super) fn wholes(&self) -> Option<[Span; 2]> {
        self.lists.is_none().then_some(self.sides)
    }

    /// Some bytes of one side. In a list they must be within one slice.
    #[inline(always)]
    pub(super) fn cut(&self, side: usize, range: Range<usize>) -> Span {
        match &self.lists {
            None => self.sides[side].cut(range),
            Some(lists) => cut_list(&lists[side], range),
        }
    }

    #[inline]
    pub(crate) fn input(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: it is borrowed, and is written only through `&mut self`.
        unsafe { self.cut(INPUT, range).bytes() }
    }

    #[inline]
    pub(crate) fn output(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: it is borrowed mutably, and any bytes are elements.
        unsafe { self.cut(OUTPUT, range).bytes_mut() }
    }
}

#[inline(never)]
fn cut_list(list: &List, range: Range<usize>) -> Span {
    if range.is_empty() {
        return Span::EMPTY;
    }
    let (end, span) = list[list.partition_point(|&(end, _)| end <= range.start)];
    span.cut(range.start - (end - span.len)..range.end - (end - span.len))
}
