//! What the public API cannot reach: leaving with a cause, and transports unlike that of threads.

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use super::engine::Engine;
use super::span::Span;
use super::transport::{Control, Ending, Layout, Membership, Transport};
use super::{Communicator, Op, Route};
use crate::tensor::Reduce;
use crate::{Error, ErrorKind, Result, WaitPolicy};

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
    let engine = Arc::downgrade(&first.engine);
    let barrier = first.start_in_place(&Op::barrier(), [0u8; 0]);
    drop(first);
    second.barrier().unwrap();
    barrier.wait().unwrap();
    while engine.strong_count() != 0 {
        std::thread::yield_now();
    }
}

#[derive(Clone, Copy)]
#[repr(align(128))]
struct Lines(#[expect(dead_code)] [u8; Layout::ALIGN]);

struct Shared {
    memory: Span,
    _owner: Vec<Lines>,
    layout: Layout,
    causes: [[OnceLock<Error>; 2]; 3],
}

/// Three ranks that cannot advance each other, of which only some can expose their memory.
struct Distant {
    shared: Arc<Shared>,
    rank: usize,
    exposes: bool,
}

// SAFETY: `shared` owns the block. No address is ever resolved.
unsafe impl Transport for Distant {
    fn control(&self) -> Control {
        let start = NonNull::new(self.shared.memory.start).unwrap();
        // SAFETY: the memory is aligned, long enough, and lives as long as this transport.
        unsafe { Control::new(start, self.shared.layout) }
    }

    fn staging_limit(&self) -> usize {
        0
    }

    fn expose(&self, memory: Span) -> Option<u64> {
        (self.exposes).then(|| memory.start.expose_provenance() as u64)
    }

    fn resolve(&self, _: usize, _: u64, _: usize) -> Result<Span> {
        Err(Error::other("out of reach"))
    }

    fn waits_for_borrower(&self, _: usize) -> bool {
        false
    }

    fn record(&self, ending: Ending, cause: &Error) {
        self.shared.causes[self.rank][ending as usize].get_or_init(|| cause.clone());
    }

    fn cause(&self, rank: usize, ending: Ending) -> Error {
        let cause = self.shared.causes[rank][ending as usize].get().cloned();
        cause.unwrap_or_else(|| Error::other("no cause"))
    }

    fn neighbour(&self, _: usize) -> Option<Arc<Engine>> {
        None
    }

    fn split(&self, _: &Communicator, _: Option<Membership>) -> Result<Option<Arc<Engine>>> {
        Err(Error::new(ErrorKind::Unsupported, "no sub-groups"))
    }
}

fn distant(exposes: [bool; 3]) -> [Communicator; 3] {
    let layout = Layout::new(3, 0);
    let mut owner = vec![Lines([0; Layout::ALIGN]); layout.bytes() / Layout::ALIGN];
    let (start, len) = (owner.as_mut_ptr().cast(), layout.bytes());
    let shared = Arc::new(Shared {
        memory: Span { start, len },
        _owner: owner,
        layout,
        causes: Default::default(),
    });
    [0, 1, 2].map(|rank| {
        let transport = Box::new(Distant {
            shared: shared.clone(),
            rank,
            exposes: exposes[rank],
        });
        Communicator::new(
            Engine::new(transport, rank, None, WaitPolicy::default()),
            None,
            super::presence::Origin::new_threads(),
        )
    })
}

#[test]
fn ranks_stage_their_data_unless_all_can_expose_it() {
    let ranks = distant([true, false, true]);
    for count in [1, 30_000] {
        let data: Vec<i32> = (0..count).collect();
        let sum =
            |comm: &Communicator| comm.start_in_place(&Op::all_reduce(Reduce::Sum), data.clone());
        for pending in ranks.each_ref().map(sum) {
            assert!(
                pending
                    .wait()
                    .unwrap()
                    .into_iter()
                    .eq((0..count).map(|i| 3 * i))
            );
        }
    }
}

#[test]
fn an_address_that_cannot_be_resolved_ends_the_group() {
    let ranks = distant([true; 3]);
    let broadcast = |comm: &Communicator| comm.start_in_place(&Op::broadcast(0), [1]);
    for pending in ranks.each_ref().map(broadcast) {
        assert_eq!(pending.wait().unwrap_err().to_string(), "out of reach");
    }
}
