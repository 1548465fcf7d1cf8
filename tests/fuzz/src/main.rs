//! libFuzzer on the target that `FUZZ_TARGET` names. The targets are in `crates/roundel/src/fuzz`.
#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<String> =
    LazyLock::new(|| std::env::var("FUZZ_TARGET").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    roundel::fuzz::run(&TARGET, bytes);
});
