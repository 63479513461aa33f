//! libFuzzer's entry to the target that `FUZZ_TARGET` names. `fuzz/run` builds and starts it.
#![no_main]

mod targets;

static TARGET: std::sync::LazyLock<targets::Target> = std::sync::LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = targets::ALL.iter().find(|(name, _)| *name == wanted);
    found.expect("FUZZ_TARGET names a target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
