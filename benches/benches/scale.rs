//! How the collectives' costs grow with ranks, posted receives and groups. Linux only.

use std::ffi::c_uint;
use std::thread;
use std::time::{Duration, Instant};

use roundel::collective::Route;
use roundel::{Communicator, Reduce, Result};
use roundel_benches::compare;
use rustix::time::{ClockId, clock_gettime};

struct PthreadBarrier(*mut libc::pthread_barrier_t);

// SAFETY: a barrier is made to be used by several threads.
unsafe impl Sync for PthreadBarrier {}

impl PthreadBarrier {
    fn new(threads: usize) -> Self {
        let barrier = Box::into_raw(Box::<libc::pthread_barrier_t>::new_uninit()).cast();
        // SAFETY: the memory has a barrier's layout, and is never freed.
        let code =
            unsafe { libc::pthread_barrier_init(barrier, std::ptr::null(), threads as c_uint) };
        assert_eq!(code, 0);
        Self(barrier)
    }

    fn wait(&self) {
        // SAFETY: the barrier is initialised.
        unsafe { libc::pthread_barrier_wait(self.0) };
    }
}

/// The processor time of all the threads' calls.
fn processor_time(
    ranks: &[Communicator],
    calls: usize,
    call: impl Fn(&Communicator) + Sync,
) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let rank = |comm| {
        call(comm);
        let start = now();
        (0..calls).for_each(|_| call(comm));
        now() - start
    };
    thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .iter()
            .map(|comm| scope.spawn(|| rank(comm)))
            .collect();
        threads.into_iter().map(|it| it.join().unwrap()).sum()
    })
}

fn many_ranks(size: usize) -> Result<()> {
    let (ranks, barrier, calls) = (
        Communicator::threads(size)?,
        PthreadBarrier::new(size),
        25_600 / size,
    );
    let sum = |comm: &Communicator| {
        let mut data = [1f32; 4];
        comm.all_reduce(&mut data, Reduce::Sum).unwrap();
        assert_eq!(data, [size as f32; 4]);
    };
    compare(
        &format!("{size} ranks, processor time for each rank's call"),
        calls * size,
        &mut [
            ("pthread_barrier_wait", &mut || {
                processor_time(&ranks, calls, |_| barrier.wait())
            }),
            ("barrier", &mut || {
                processor_time(&ranks, calls, |comm| comm.barrier().unwrap())
            }),
            ("all-reduce of 16 bytes", &mut || {
                processor_time(&ranks, calls, sum)
            }),
        ],
    );
    Ok(())
}

/// Posts so many receives, each with its own tag, and sends to them in the opposite order.
fn receive_among(ranks: &[Communicator], posted: u32, receives: u32) -> Duration {
    let start = Instant::now();
    for _ in 0..receives / posted {
        let post = |tag: u32| ranks[0].start_receive(Route::rank(1).tag(tag), [0u32]);
        let pending: Vec<_> = (0..posted).map(post).collect();
        for (tag, receive) in (0..posted).zip(pending).rev() {
            ranks[1].send(Route::rank(0).tag(tag), &[tag]).unwrap();
            assert_eq!(receive.wait().unwrap().0, [tag]);
        }
    }
    start.elapsed()
}

fn make_groups(
    ranks: &[Communicator],
    groups: usize,
    make: impl Fn(&Communicator) -> Communicator + Sync,
) -> Duration {
    let start = Instant::now();
    thread::scope(|scope| {
        for comm in ranks {
            scope.spawn(|| (0..groups).for_each(|_| make(comm).barrier().unwrap()));
        }
    });
    start.elapsed()
}

fn main() -> Result<()> {
    many_ranks(16)?;
    many_ranks(256)?;
    let ranks = Communicator::threads(2)?;
    compare(
        "a receive and its send",
        30_000,
        &mut [
            ("among 3,000 posted", &mut || {
                receive_among(&ranks, 3000, 30_000)
            }),
            ("among 30,000 posted", &mut || {
                receive_among(&ranks, 30_000, 30_000)
            }),
        ],
    );
    compare(
        "make a group of two, meet in it and drop it",
        500,
        &mut [
            ("group", &mut || {
                make_groups(&ranks, 500, |comm| comm.group(&[0, 1], "").unwrap())
            }),
            ("split", &mut || {
                make_groups(&ranks, 500, |comm| comm.split(Some(0), 0).unwrap().unwrap())
            }),
        ],
    );
    Ok(())
}
