//! The short form: every target on bytes from a fixed seed.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

/// Only a hang takes this long, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(60);

fn check(target: &'static str, cases: u64) {
    let (sender, verdicts) = channel();
    std::thread::spawn(move || {
        for seed in 0..cases {
            let mut bytes = [0; 1024];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            _ = sender.send(super::run(target, &bytes));
        }
    });
    let verdict = |seed| match verdicts.recv_timeout(PATIENCE) {
        Ok(accepted) => u64::from(accepted),
        Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
        Err(RecvTimeoutError::Disconnected) => panic!("seed {seed} fails"),
    };
    let accepted: u64 = (0..cases).map(verdict).sum();
    println!("{accepted} of {cases} were accepted");
    // A target whose inputs all go one way has stopped testing the other.
    assert!(accepted.min(cases - accepted) >= cases / 20);
}

macro_rules! short_forms {
    ($($target:ident: $cases:literal,)*) => {
        $(#[test]
        fn $target() {
            check(stringify!($target), $cases);
        })*

        #[test]
        fn every_target_has_a_short_form() {
            assert_eq!(super::TARGETS.map(|target| target.0), [$(stringify!($target)),*]);
        }
    };
}

short_forms! {
    handshake: 300,
    notes: 300,
    control: 500,
    offsets: 300,
    boards: 500,
    processes: 1000,
    roster: 500,
    hosts: 150,
    shapes: 3000,
    arrays: 3000,
    launchers: 1000,
    settings: 1000,
    limits: 1000,
}
