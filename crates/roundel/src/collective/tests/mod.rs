//! What the public API cannot reach, or cannot show.

mod counts;
#[cfg(target_os = "linux")]
mod handshake;
mod layers;

use std::sync::Arc;

pub(super) use counts::{note_read, uncounted};

use super::{Communicator, Op, Route};
use crate::Error;
use crate::tensor::Reduce;

#[test]
fn leaving_follows_started_calls_and_reaches_sub_groups_and_receives() {
    let [leaver, other]: [_; 2] = Communicator::threads(2).unwrap().try_into().unwrap();
    let split = |comm: &Communicator| comm.split(Some(0), 0).unwrap().unwrap();
    let (kept, sub_group) = std::thread::scope(|scope| {
        let kept = scope.spawn(|| split(&split(&leaver)));
        let sub_group = split(&split(&other));
        (kept.join().unwrap(), sub_group)
    });
    let receive = sub_group.start_receive(Route::any(), [0]);
    let started = leaver.start_in_place(&Op::all_reduce(Reduce::Sum), [1]);
    leaver.leave(Error::other("bad batch"));
    leaver.leave(Error::other("too late"));

    let mut data = [2];
    other.all_reduce(&mut data, Reduce::Sum).unwrap();
    assert_eq!((data, started.wait().unwrap()), ([3], [3]));
    let errors = [
        leaver.barrier().unwrap_err(),
        other.barrier().unwrap_err(),
        receive.wait().unwrap_err().error,
        kept.barrier().unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.to_string(), "rank 0 has left: bad batch");
        assert_eq!(error.ranks(), [0]);
    }
}

#[test]
fn a_rank_that_has_left_is_freed_with_its_progress_thread() {
    let [first, second]: [_; 2] = Communicator::threads(2).unwrap().try_into().unwrap();
    let engine = Arc::downgrade(&first.stream.engine);
    let barrier = first.start_in_place(&Op::barrier(), [0u8; 0]);
    drop(first);
    second.barrier().unwrap();
    barrier.wait().unwrap();
    while engine.strong_count() != 0 {
        std::thread::yield_now();
    }
}

#[test]
fn a_rank_that_is_leaving_is_not_gone_before_its_last_receive_is_admitted() {
    let [sender, leaver]: [_; 2] = Communicator::threads(2).unwrap().try_into().unwrap();
    let (stream, cause) = (&leaver.stream, Error::other("done"));
    sender.send(Route::rank(1).tag(1), &[1]).unwrap();
    // Another thread's step can fall between the start of leaving and the request that follows the calls.
    stream
        .group
        .leave(&cause, || _ = stream.engine.advance(true));
    sender.send(1, &[2]).unwrap();
    drop(leaver);
    assert_eq!(sender.send(1, &[3]).unwrap_err().ranks(), [1]);
}
