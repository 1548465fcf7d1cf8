//! Random command lines, from a fixed seed. They are parsed and checked, and never run.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::{Arg, CommandFactory, Parser};
use fastrand::Rng;

use super::case::Case;
use super::options::parse_size;
use super::pattern::Recipe;
use crate::{Arguments, Command};

const NUMBERS: &str = "0 1 2 3 7 255 257 1024 4096 1099511627776 18446744073709551615";
const SNAGS: &str = "| |,|-|+|.5|e9|0|K|M|G|B|iB|k|nan|inf|=|é|\u{663}";

fn pick<'a>(random: &mut Rng, choices: impl Iterator<Item = &'a str>) -> &'a str {
    random.choice(choices.collect::<Vec<_>>()).unwrap()
}

fn number(random: &mut Rng) -> String {
    let mut text = pick(random, NUMBERS.split(' ')).to_owned();
    while random.u8(..3) == 0 {
        let at = if random.u8(..4) == 0 { 0 } else { text.len() };
        text.insert_str(at, pick(random, SNAGS.split('|')));
    }
    text
}

fn value(random: &mut Rng, argument: &Arg) -> OsString {
    match (
        random.u8(..20),
        random.choice(argument.get_possible_values()),
    ) {
        (0, _) => OsString::from_vec(vec![random.u8(..), random.u8(..)]),
        (2.., Some(value)) => value.get_name().into(),
        _ => number(random).into(),
    }
}

/// The flags come from the command's own description, so a new one is covered too.
fn words(random: &mut Rng, command: &clap::Command) -> Vec<OsString> {
    let mut all = vec![command.get_name().into()];
    if (command.is_subcommand_required_set() || random.u8(..4) == 0)
        && let Some(inner) = random.choice(command.get_subcommands().collect::<Vec<_>>())
    {
        all.extend(words(random, inner));
        return all;
    }
    for argument in command.get_arguments() {
        if argument.is_required_set() || random.u8(..5) == 0 {
            all.extend(argument.get_long().map(|flag| format!("--{flag}").into()));
            all.extend((argument.get_action().takes_values()).then(|| value(random, argument)));
        }
    }
    all
}

#[test]
fn a_command_line_is_refused_or_describes_calls_that_can_be_made() {
    let (mut random, command) = (Rng::with_seed(0), Arguments::command());
    let (mut refused, mut cases) = (0, 0);
    for _ in 0..4000 {
        let words = words(&mut random, &command);
        let options = match Arguments::try_parse_from(&words).map(|parsed| parsed.command) {
            Ok(Command::Bench(arguments)) => arguments.collective,
            Ok(_) => None,
            Err(error) => {
                assert_eq!(error.exit_code(), 2, "{words:?}");
                refused += 1;
                None
            }
        };
        let Some(options) = options.filter(|options| options.check().is_ok()) else {
            continue;
        };
        let size = *random.choice(options.sizes()).unwrap();
        let (dtype, reduce) = random.choice(options.variants()).unwrap();
        let rank = random.usize(..options.ranks);
        let case = Case::new(&options, Recipe { dtype, reduce }, rank, size);
        // A size is only ever rounded up to one element for each rank.
        let most = size.max(options.ranks * dtype.host_bytes());
        assert!(case.input_bytes() <= most, "{words:?}");
        assert!(options.calls(size) > 0, "{words:?}");
        cases += 1;
    }
    assert!(refused > 400 && cases > 50, "{refused} and {cases}");
}

#[test]
fn a_size_is_read_as_in_wide_arithmetic() {
    let units = [("", 0), ("b", 0), ("k", 10), ("m", 20), ("g", 30)];
    let units = [&units[..], &[("kib", 10), ("mib", 20), ("gib", 30)]].concat();
    let (mut random, mut accepted) = (Rng::with_seed(0), 0);
    for _ in 0..20_000 {
        let text = number(&mut random);
        let lower = text.trim().to_lowercase();
        let expected = units.iter().find_map(|&(unit, shift)| {
            let digits = lower.strip_suffix(unit).filter(|it| !it.starts_with('+'))?;
            digits.parse::<u128>().ok()?.checked_mul(1 << shift)
        });
        let expected = expected.filter(|&bytes| bytes <= 1 << 40);
        let found = parse_size(&text).ok().map(|bytes| bytes as u128);
        assert_eq!(found, expected, "{text:?}");
        accepted += usize::from(found.is_some());
    }
    assert!((2000..18_000).contains(&accepted), "{accepted}");
}
