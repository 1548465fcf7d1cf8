//! The text of shapes and element types.

use super::Input;
use crate::ErrorKind;
use crate::tensor::{ArrayShape, DType, Shape};

/// The bytes that such an array is stored in, unless it is past a limit.
pub(super) fn stored_bytes(dtype: DType, dims: &[usize], is_dynamic: bool) -> Option<u128> {
    let product = |least| {
        let sizes = dims.iter().map(|&dim| dim.max(least) as u128);
        sizes.fold(1, u128::saturating_mul)
    };
    let fits = dims.len() <= ArrayShape::MAX_DIMS
        && product(1).saturating_mul(dtype.host_bytes() as u128) <= ArrayShape::MAX_BYTES as u128
        && !(is_dynamic && dims.iter().any(|&dim| dim > u32::MAX as usize));
    let sizes = if is_dynamic { 4 * dims.len() } else { 0 };
    fits.then(|| (product(0) * dtype.bits() as u128).div_ceil(8) + sizes as u128)
}

/// The text of a shape inside `depth` tuples, and its bytes unless it is past a limit.
fn compose(input: &mut Input, depth: usize) -> (String, Option<u128>) {
    if depth <= Shape::MAX_DEPTH && input.one_in(3) {
        let wraps = input.pick(&[1, 1, 1, 1, 1, 2, 31, 63]);
        let members = input.list(3, |input| compose(input, depth + wraps));
        let (texts, bytes): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let fits = |&sum: &u128| sum <= isize::MAX as u128 && depth + wraps <= Shape::MAX_DEPTH;
        return (
            "(".repeat(wraps) + &texts.join(", ") + &")".repeat(wraps),
            bytes.into_iter().sum::<Option<u128>>().filter(fits),
        );
    }
    let dtype = input.pick(DType::ALL);
    let mut dims = input.list(5, |input| match input.one_in(4) {
        true => (input.word() as usize, input.one_in(8)),
        false => (input.below(5), input.one_in(8)),
    });
    if input.one_in(16) {
        dims.extend([(1, false); ArrayShape::MAX_DIMS - 2]);
    }
    let print = |&(dim, bound)| format!("{}{dim}", if bound { "<=" } else { "" });
    let list: Vec<_> = dims.iter().map(print).collect();
    let is_high_first = dtype.is_packed() && input.one_in(2);
    let order = if is_high_first { "{high-first}" } else { "" };
    let (dims, bounds): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
    (
        format!("{dtype}[{}]{order}", list.join(",")),
        stored_bytes(dtype, &dims, bounds.contains(&true)),
    )
}

pub(super) fn shapes(input: &mut Input) -> bool {
    let (whole, bytes) = compose(input, 0);
    let parsed = whole.parse::<Shape>().ok();
    let found = parsed.map(|shape| (shape.to_string(), shape.stored_bytes() as u128));
    assert_eq!(found, bytes.map(|bytes| (whole.clone(), bytes)), "{whole}");

    let text = input.misspell(whole);
    let shape = match text.parse::<Shape>() {
        Ok(shape) => shape,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{text}");
            assert!(text.parse::<ArrayShape>().is_err(), "{text}");
            return false;
        }
    };
    assert_eq!(shape.to_string().parse::<Shape>().unwrap(), shape);
    assert_eq!(text.parse::<ArrayShape>().ok().as_ref(), shape.as_array());
    let bytes = |leaf: &ArrayShape| stored_bytes(leaf.dtype(), leaf.dims(), leaf.is_dynamic());
    let sum: Option<u128> = shape.leaves().iter().map(bytes).sum();
    assert_eq!(sum, Some(shape.stored_bytes() as u128), "{text}");
    true
}
