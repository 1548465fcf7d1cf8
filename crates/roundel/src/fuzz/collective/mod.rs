//! The [fuzz targets](crate::fuzz) of what ranks, and their launchers, tell each other.

mod call;
mod handshake;
mod launchers;
mod memory;
mod network;
mod program;
#[cfg(test)]
mod regressions;
mod scribble;

pub(crate) use launchers::launchers;
use program::Program;

pub(crate) use handshake::handshake;
pub(crate) use memory::{limits, offsets};
pub(crate) use network::roster;

use crate::collective::JobId;
use crate::collective::api::processes::Member;
use crate::collective::op::note;
use crate::fuzz::Input;
use crate::{Error, ErrorKind};

/// Real calls over the transport between processes, with stray writes to their shared memory.
pub(crate) fn control(input: &mut Input) -> bool {
    let program = Program::new(input);
    let (size, job) = (1 + input.below(4), JobId::random().unwrap());
    let members = (0..size).map(|rank| Member::new(job, rank, size, |_| 0, None));
    let ranks = memory::host(members.collect(), &program.options);
    program.run(input, &ranks, true)
}

/// Real calls across hosts, over a network that damages their packets.
pub(crate) fn hosts(input: &mut Input) -> bool {
    let program = Program::new(input);
    let places: &[usize] = input.pick(&[&[0, 1][..], &[0, 1, 2], &[0, 0, 1], &[0, 1, 0, 1]]);
    let mishaps = match program.is_hostile {
        true => input.list(3, |input| network::Mishap::new(input, places.len())),
        false => Vec::new(),
    };
    let ranks = network::connect(places, mishaps, &program.options);
    let scribbles = input.one_in(4);
    program.run(input, &ranks, scribbles)
}

/// The errors that ranks pass on, in every transport.
pub(crate) fn notes(input: &mut Input) -> bool {
    let runs = input.list(5, |input| {
        let first = usize::from(input.word() as u16);
        first..=(first + input.below(4)).min(u16::MAX.into())
    });
    let kind = input.pick(&[ErrorKind::Other, ErrorKind::Timeout, ErrorKind::Device]);
    let text = input.misspell("é").repeat(input.pick(&[1, 0, 1023, 1024]));
    let error = Error::new(kind, &text).with_ranks(runs.into_iter().flatten());
    let mut bytes = note::encode_with_ranks(&error);
    assert!(bytes.len() <= note::MAX_BYTES_WITH_RANKS);
    let copy = note::decode_with_ranks(&bytes);
    assert_eq!((copy.kind(), copy.ranks()), (kind, error.ranks()));
    let kept = text.floor_char_boundary(note::MAX_BYTES - 1);
    assert_eq!(copy.to_string(), text[..kept]);

    // Whatever is read can be passed on, and then names the same ranks.
    input.damage(&mut bytes);
    let found = note::decode_with_ranks(&bytes);
    let passed_on = note::encode_with_ranks(&found);
    assert!(passed_on.len() <= note::MAX_BYTES_WITH_RANKS);
    assert_eq!(note::decode_with_ranks(&passed_on).ranks(), found.ranks());
    found.ranks() == error.ranks()
}
