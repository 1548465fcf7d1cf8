//! Fuzz targets for all that the library parses.
//!
//! A target is a function of any bytes. From them it makes a valid input, damages that, and holds the
//! parser to a model, so even random bytes get past every magic number. `cargo test` runs each on
//! bytes from a fixed seed, and `tests/fuzz/run` runs one under libFuzzer.
//!
//! A target of `status` or `trace` needs that module's private parts, and lives in that module's `fuzz`.

mod arrays;
mod collective;
mod input;
mod shapes;
#[cfg(test)]
mod tests;

pub(crate) use input::Input;

use crate::{status, trace};

/// Returns whether the library accepted the input, and panics if it did wrong.
type Target = fn(&mut Input) -> bool;

const TARGETS: [(&str, Target); 13] = [
    ("handshake", collective::handshake),
    ("notes", collective::notes),
    ("control", collective::control),
    ("offsets", collective::offsets),
    ("boards", status::fuzz::boards),
    ("processes", status::fuzz::processes),
    ("roster", collective::roster),
    ("hosts", collective::hosts),
    ("shapes", shapes::shapes),
    ("arrays", arrays::arrays),
    ("launchers", collective::launchers),
    ("settings", trace::fuzz::settings),
    ("limits", collective::limits),
];

/// Runs the target called `name`. Returns whether the library accepted the input.
pub fn run(name: &str, bytes: &[u8]) -> bool {
    let Some((_, target)) = TARGETS.iter().find(|target| target.0 == name) else {
        let names = TARGETS.map(|target| target.0).join(", ");
        panic!("expected one of the targets {names}, found {name:?}");
    };
    target(&mut Input::new(bytes))
}
