//! Fuzz targets for all that the library parses.
//!
//! A target is a function of any bytes. From them it makes a valid input, damages that, and holds the
//! parser to a model, so even random bytes get past every magic number. `cargo test` runs each on
//! bytes from a fixed seed, and `tests/fuzz/run` runs one under libFuzzer.
//!
//! A target that needs a module's private parts lives in that module's `fuzz`.

mod arrays;
mod input;
mod shapes;
#[cfg(test)]
mod tests;

pub(crate) use input::Input;

use crate::{collective, status, trace};

/// Returns whether the library accepted the input, and panics if it did wrong.
type Target = fn(&mut Input) -> bool;

const TARGETS: [(&str, Target); 13] = [
    ("handshake", collective::fuzz::handshake),
    ("notes", collective::fuzz::notes),
    ("control", collective::fuzz::control),
    ("offsets", collective::fuzz::offsets),
    ("boards", status::fuzz::boards),
    ("processes", status::fuzz::processes),
    ("roster", collective::fuzz::roster),
    ("hosts", collective::fuzz::hosts),
    ("shapes", shapes::shapes),
    ("arrays", arrays::arrays),
    ("launchers", collective::fuzz::launchers),
    ("settings", trace::fuzz::settings),
    ("limits", collective::fuzz::limits),
];

/// Runs the target called `name`. Returns whether the library accepted the input.
pub fn run(name: &str, bytes: &[u8]) -> bool {
    let Some((_, target)) = TARGETS.iter().find(|target| target.0 == name) else {
        let names = TARGETS.map(|target| target.0).join(", ");
        panic!("expected one of the targets {names}, found {name:?}");
    };
    target(&mut Input::new(bytes))
}
