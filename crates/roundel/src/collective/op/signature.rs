//! What a caller knows about its data beyond their type and count, and the digests of that.

use std::fmt;

use smallvec::SmallVec;

/// The most bytes of a label that a message shows.
const SHOWN_BYTES: usize = 200;

/// The same in every process. This is FNV-1a, because the standard library's hash may differ between
/// two builds.
pub(crate) fn digest_wide(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62272e07bb014262b821756295c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    let mix = |hash: u128, &byte: &u8| (hash ^ u128::from(byte)).wrapping_mul(PRIME);
    bytes.iter().fold(BASIS, mix)
}

pub(crate) fn digest(bytes: &[u8]) -> u64 {
    let wide = digest_wide(bytes);
    scramble(scramble((wide >> 64) as u64) ^ wide as u64)
}

#[inline]
fn scramble(word: u64) -> u64 {
    let word = (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    word ^ word >> 29
}

/// Zero stands for no label.
pub(crate) fn digest_label(text: &str) -> u32 {
    (digest(text.as_bytes()) as u32).max(1)
}

#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub(crate) digest: u32,
    shown: String,
}

impl Label {
    pub(crate) fn new(text: &str) -> Self {
        let digest = digest_label(text);
        // Two long labels may differ only in what is cut off.
        let shown = match text.floor_char_boundary(SHOWN_BYTES) {
            end if end < text.len() => format!("{}... (digest {digest:08x})", &text[..end]),
            _ => text.to_owned(),
        };
        Self { digest, shown }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

/// The dimensions of an input. There are none if it is flat.
#[derive(Debug, Default)]
pub(crate) struct Dims(SmallVec<[usize; 4]>);

impl Clone for Dims {
    /// The derived one would copy element by element.
    #[inline]
    fn clone(&self) -> Self {
        match self.0.is_empty() {
            true => Self::default(),
            false => Self::new(&self.0),
        }
    }
}

impl Dims {
    #[inline]
    pub(crate) fn new(dims: &[usize]) -> Self {
        Self(SmallVec::from_slice(if dims.len() > 1 {
            dims
        } else {
            &[]
        }))
    }

    /// Zero matches any other. Of `uneven` blocks only the shape of a row counts.
    #[inline]
    pub(crate) fn digest(&self, uneven: bool) -> u64 {
        if self.0.is_empty() {
            return 0;
        }
        let (mut hash, mut counted) = (0u64, usize::from(uneven));
        for &dim in self.0[counted..].iter().filter(|&&dim| dim != 1) {
            (hash, counted) = (scramble(hash.wrapping_add(!(dim as u64))), counted + 1);
        }
        if counted > 1 { hash.max(1) } else { 0 }
    }
}

impl fmt::Display for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.0.iter().take(32).map(usize::to_string).collect();
        write!(f, "({})", dims.join(", "))
    }
}
