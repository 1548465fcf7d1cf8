//! Prints the public items of the crate that a file of rustdoc's JSON describes, one a line.

use std::error::Error;

/// Auto traits that follow from private fields, and that are no part of the promise.
const UNPROMISED: [&str; 4] = [
    "marker::Freeze for ",
    "marker::StructuralPartialEq for ",
    "unwind_safe::RefUnwindSafe for ",
    "unwind_safe::UnwindSafe for ",
];

fn main() -> Result<(), Box<dyn Error>> {
    let json = std::env::args_os().nth(1).ok_or("usage: surface FILE")?;
    let api = public_api::Builder::from_rustdoc_json(json)
        .omit_blanket_impls(true)
        .build()?;
    for item in api.items().map(ToString::to_string) {
        if !UNPROMISED.iter().any(|name| item.contains(name)) {
            println!("{item}");
        }
    }
    Ok(())
}
