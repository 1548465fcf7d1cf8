//! Moving elements between the host's form and a buffer's, in which sub-byte elements are packed.

use super::ArrayShape;

/// Which end of a byte holds the first of the elements packed into it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PackOrder {
    /// The 4-bit `[1, 2, 3]` is `21 03`, as in DLPack, ONNX and newer XLA.
    #[default]
    LowFirst,
    /// The 4-bit `[1, 2, 3]` is `12 30`, as in older XLA.
    HighFirst,
}

impl ArrayShape {
    /// Stores the `host_bytes()` of `host` in the first `data_bytes()` of `stored`. Packing ignores
    /// each element's upper bits and zeroes the padding; wider elements are just copied.
    /// Panics if a slice has the wrong length.
    pub(crate) fn pack(&self, host: &[u8], stored: &mut [u8]) {
        assert_eq!(host.len(), self.host_bytes());
        let stored = &mut stored[..self.data_bytes()];
        match self.codec() {
            Some([pack, _]) => pack(host, stored),
            None => stored.copy_from_slice(host),
        }
    }

    /// The reverse of [`pack`](Self::pack). Sub-byte elements are zero-extended, signed ones too.
    pub(crate) fn unpack(&self, stored: &[u8], host: &mut [u8]) {
        assert_eq!(host.len(), self.host_bytes());
        let stored = &stored[..self.data_bytes()];
        match self.codec() {
            Some([_, unpack]) => unpack(stored, host),
            None => host.copy_from_slice(stored),
        }
    }

    /// Each width and order has its own loops, which vectorise because their shifts are constant.
    fn codec(&self) -> Option<Codec> {
        Some(match (self.dtype().bits(), self.pack_order()) {
            (1, PackOrder::LowFirst) => Fields::<8, false>::CODEC,
            (2, PackOrder::LowFirst) => Fields::<4, false>::CODEC,
            (4, PackOrder::LowFirst) => Fields::<2, false>::CODEC,
            (1, PackOrder::HighFirst) => Fields::<8, true>::CODEC,
            (2, PackOrder::HighFirst) => Fields::<4, true>::CODEC,
            (4, PackOrder::HighFirst) => Fields::<2, true>::CODEC,
            _ => return None,
        })
    }
}

/// The functions that pack and that unpack.
type Codec = [fn(&[u8], &mut [u8]); 2];

/// The layout of `N` elements in a byte.
struct Fields<const N: usize, const HIGH_FIRST: bool>;

impl<const N: usize, const HIGH_FIRST: bool> Fields<N, HIGH_FIRST> {
    const CODEC: Codec = [Self::pack, Self::unpack];
    const MASK: u8 = (1 << (8 / N)) - 1;

    fn shift(index: usize) -> usize {
        8 / N * if HIGH_FIRST { N - 1 - index } else { index }
    }

    /// Works on one word, since loading the elements one by one would keep it from vectorising.
    fn join(elements: &[u8]) -> u8 {
        let mut bytes = [0; 8];
        bytes[..elements.len()].copy_from_slice(elements);
        let word = u64::from_le_bytes(bytes);
        let field = |index| ((word >> (8 * index)) as u8 & Self::MASK) << Self::shift(index);
        (0..N).fold(0, |byte, index| byte | field(index))
    }

    fn split(byte: u8) -> [u8; N] {
        std::array::from_fn(|index| (byte >> Self::shift(index)) & Self::MASK)
    }

    fn pack(host: &[u8], stored: &mut [u8]) {
        let (groups, rest) = host.as_chunks::<N>();
        for (byte, group) in stored.iter_mut().zip(groups) {
            *byte = Self::join(group);
        }
        if let Some(last) = stored.get_mut(groups.len()) {
            *last = Self::join(rest);
        }
    }

    fn unpack(stored: &[u8], host: &mut [u8]) {
        let (groups, rest) = host.as_chunks_mut::<N>();
        for (group, &byte) in groups.iter_mut().zip(stored) {
            *group = Self::split(byte);
        }
        if let Some(&last) = stored.get(groups.len()) {
            rest.copy_from_slice(&Self::split(last)[..rest.len()]);
        }
    }
}

#[cfg(all(test, not(roundel_loom)))]
mod tests {
    use super::PackOrder::{HighFirst, LowFirst};
    use super::*;
    use crate::tensor::DType::{self, I1, I2, I4, U1, U2, U4};

    fn shape(dtype: DType, order: PackOrder, count: usize) -> ArrayShape {
        ArrayShape::new(dtype, [count])
            .unwrap()
            .with_pack_order(order)
    }

    fn packed(dtype: DType, order: PackOrder, host: &[u8]) -> Vec<u8> {
        let shape = shape(dtype, order, host.len());
        let mut stored = vec![0xff; shape.stored_bytes()];
        shape.pack(host, &mut stored);
        stored
    }

    #[test]
    fn the_packing_order_is_explicit() {
        assert_eq!(packed(U4, HighFirst, &[1, 2, 3]), [0x12, 0x30]);
        assert_eq!(packed(U4, LowFirst, &[1, 2, 3]), [0x21, 0x03]);
        assert_eq!(packed(U2, HighFirst, &[0, 1, 2, 3]), [0x1b]);
        assert_eq!(packed(U2, LowFirst, &[0, 1, 2, 3]), [0xe4]);
        assert_eq!(packed(U1, HighFirst, &[1, 1, 0]), [0xc0]);
        assert_eq!(packed(U1, PackOrder::default(), &[1, 1, 0]), [0x03]);
    }

    #[test]
    fn unpacking_ignores_padding_and_zero_extends() {
        let mut host = [0xaa; 3];
        shape(I4, LowFirst, 3).unpack(&[0x8f, 0xf9], &mut host);
        assert_eq!(host, [0x0f, 0x08, 0x09]);
    }

    #[test]
    fn a_round_trip_keeps_only_the_low_bits() {
        for dtype in [I1, I2, I4, U1, U2, U4, DType::U8] {
            for (order, count) in (0..150).flat_map(|count| [(LowFirst, count), (HighFirst, count)])
            {
                let host: Vec<u8> = (0..count)
                    .map(|index| (index * index * 37 / 5) as u8)
                    .collect();
                let stored = packed(dtype, order, &host);
                assert_eq!(stored.len(), (count * dtype.bits()).div_ceil(8));
                let mut back = vec![0xff; count];
                shape(dtype, order, count).unpack(&stored, &mut back);
                let low = host.iter().map(|byte| byte & (0xff >> (8 - dtype.bits())));
                assert_eq!(back, low.collect::<Vec<u8>>(), "{dtype} {order:?} {count}");
            }
        }
    }
}
