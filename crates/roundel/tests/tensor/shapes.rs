use roundel::__private::prelude::*;
use roundel::tensor::{ArrayShape, DType, PackOrder, Shape, U4};
use roundel::{ErrorKind, Result};

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    error.to_string()
}

fn array(text: &str) -> ArrayShape {
    text.parse().unwrap()
}

#[test]
fn sizes_count_packing_and_dynamic_dimensions() {
    for (text, sizes) in [
        ("f32[]", [1, 4, 4, 4]),
        ("c128[2,0,3]", [0, 0, 0, 0]),
        ("i4[3]", [3, 3, 2, 2]),
        ("u1[3,3]", [9, 9, 2, 2]),
        ("f16[2,<=3]", [6, 12, 12, 20]),
        ("u8[1,2,3,4,5,6]", [720; 4]),
    ] {
        let shape = array(text);
        let found = [
            shape.element_count(),
            shape.host_bytes(),
            shape.data_bytes(),
            shape.stored_bytes(),
        ];
        assert_eq!(found, sizes, "{text}");
    }
}

#[test]
fn shapes_differ_by_type_dimensions_bounds_order_and_structure() {
    let texts = [
        "u4[2,3]",
        "i4[2,3]",
        "u4[3,2]",
        "u4[2,3,0]",
        "u4[2,<=3]",
        "u4[2,3]{high-first}",
        "u4[]",
        "(u4[2,3])",
        "((u4[2,3]))",
        "()",
        "(())",
        "(u4[2,3]{high-first}, (), (f32[1,1,1,1,<=1]))",
    ];
    for left in texts {
        let shape: Shape = left.parse().unwrap();
        assert_eq!(shape.to_string(), left);
        for right in texts {
            assert_eq!(
                shape == right.parse().unwrap(),
                left == right,
                "{left} and {right}"
            );
        }
    }
    assert_eq!(
        array("f32[2]").with_pack_order(PackOrder::HighFirst),
        array(" f32[ 2 ] ")
    );
}

#[test]
fn leaves_come_depth_first() -> Result<()> {
    let inner = Shape::tuple([
        Shape::of::<U4>([3])?,
        Shape::tuple([])?,
        Shape::of::<f64>([])?,
    ])?;
    let shape = Shape::tuple([
        inner.clone(),
        Shape::array(DType::I8, vec![5])?.with_dynamic([0])?,
    ])?;
    assert_eq!(shape.leaves(), ["u4[3]", "f64[]", "i8[<=5]"].map(array));
    assert_eq!(shape.stored_bytes(), 2 + 8 + 9);
    assert_eq!(shape.as_tuple().unwrap()[0], inner);
    assert!(shape.is_dynamic() && !inner.is_dynamic() && shape.as_array().is_none());
    Ok(())
}

#[test]
fn a_dynamic_shape_keeps_its_sizes_after_its_data() -> Result<()> {
    let shape = array("u4[3,<=3]{high-first}");
    let mut stored = vec![9; shape.stored_bytes()];
    shape.write_sizes(&mut stored, &[3, 1])?;
    assert_eq!(
        stored,
        [&[9; 5][..], &3u32.to_ne_bytes(), &1u32.to_ne_bytes()].concat()
    );
    assert_eq!(shape.logical(&stored)?, array("u4[3,1]{high-first}"));
    assert_eq!(array("u8[2]").logical(&[0, 0])?, array("u8[2]"));
    Ok(())
}

#[test]
fn sizes_that_break_the_bounds_are_refused() {
    let shape = array("u8[2,<=3]");
    let mut stored = [&[0; 6][..], &2u32.to_ne_bytes(), &4u32.to_ne_bytes()].concat();
    assert_eq!(
        refusal(shape.logical(&stored)),
        "the sizes [2, 4] do not fit the bounds of u8[2,<=3]"
    );
    assert_eq!(
        refusal(shape.logical(&stored[1..])),
        "u8[2,<=3] is stored in 14 bytes, found 13"
    );
    for sizes in [&[2, 4][..], &[1, 3], &[2], &[2, 3, 1]] {
        assert!(refusal(shape.write_sizes(&mut stored, sizes)).contains("do not fit"));
    }
    assert_eq!(
        refusal(shape.with_dynamic([2])),
        "u8[2,<=3] has no dimension 2"
    );
    assert!(refusal("u8[<=2,4294967296]".parse::<Shape>()).contains("32 bits"));
    assert!(refusal(Shape::tuple([]).unwrap().with_dynamic([0])).contains("only an array"));
}

#[test]
fn sizes_that_overflow_are_refused() -> Result<()> {
    for dims in [
        &[usize::MAX][..],
        &[usize::MAX / 8],
        &[1 << 31; 3],
        &[0, usize::MAX, 2],
    ] {
        assert!(refusal(Shape::of::<f32>(dims)).contains("past the limit"));
    }
    let largest = Shape::of::<u8>([ArrayShape::MAX_BYTES])?;
    assert!(refusal(Shape::tuple([largest.clone(), largest])).contains("bytes"));
    Ok(())
}

#[test]
fn rank_nesting_and_members_have_limits() -> Result<()> {
    Shape::of::<u8>([1; ArrayShape::MAX_DIMS])?.with_dynamic([ArrayShape::MAX_DIMS - 1])?;
    assert!(refusal(Shape::of::<u8>([1; ArrayShape::MAX_DIMS + 1])).contains("64 dimensions"));

    let nest = |depth| (0..depth).try_fold(Shape::of::<u8>([])?, |inner, _| Shape::tuple([inner]));
    let deepest = nest(Shape::MAX_DEPTH)?;
    assert_eq!(deepest.to_string().parse::<Shape>()?, deepest);
    assert!(refusal(nest(Shape::MAX_DEPTH + 1)).contains("64 levels"));
    assert!(refusal("(".repeat(1_000_000).parse::<Shape>()).contains("64 levels"));

    let empty = Shape::tuple([])?;
    Shape::tuple(std::iter::repeat_n(empty.clone(), Shape::MAX_MEMBERS))?;
    assert!(refusal(Shape::tuple(std::iter::repeat(empty.clone()))).contains("65536 members"));
    let doubled = (0..60).try_fold(empty, |half, _| Shape::tuple([half.clone(), half]));
    assert!(refusal(doubled).contains("65536 members"));
    Ok(())
}

#[test]
fn malformed_text_is_refused() {
    for text in [
        "",
        "f32",
        "f32[",
        "f32[-1]",
        "f32[1,,2]",
        "f32[,]",
        "f32[2]x",
        "f32[2], f32[2]",
        "(f32[2]",
        "(f32[2] f32[2])",
        "(,)",
        "())",
        "f32[99999999999999999999999]",
        "f32[é]",
    ] {
        assert!(
            refusal(text.parse::<Shape>()).starts_with("expected "),
            "{text}"
        );
    }
    assert!(refusal("float[2]".parse::<Shape>()).starts_with("unknown element type \"float\""));
}
