//! One call, repeated on one thread with nothing to wait for, so that its instructions can be counted.
//!
//! ```text
//! valgrind --tool=callgrind --toggle-collect=measured target/release/examples/instructions CASE
//! ```
//!
//! Divide the count by 2,000. Run alone, it gives the median time of a call.

use std::hint::black_box;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use roundel::__private::prelude::*;
use roundel::collective::Op;
use roundel::meet::Rendezvous;
use roundel::task::{Pool, Spawner};
use roundel::{Communicator, Device, Error, Feed, Reduce, Result, Shape};

const CALLS: usize = 2000;

#[unsafe(no_mangle)]
#[inline(never)]
fn measured(call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    call()
}

fn repeat(call: impl FnMut() -> Result<()>) -> Result<Duration> {
    repeat_after(|| {}, call)
}

fn repeat_after(prepare: impl Fn(), mut call: impl FnMut() -> Result<()>) -> Result<Duration> {
    prepare();
    call()?;
    let time = |_| {
        prepare();
        let start = Instant::now();
        measured(&mut call).map(|()| start.elapsed())
    };
    let mut times = (0..CALLS).map(time).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[CALLS / 2])
}

/// The call of the rank that arrives last, which never waits.
fn all_reduce() -> Result<Duration> {
    let reduce = |comm: &Communicator| comm.all_reduce(&mut [1f32], Reduce::Sum);
    let mut ranks = Communicator::threads(2)?;
    let (first, (arriving, arrivals)) = (Arc::new(ranks.remove(0)), mpsc::channel());
    let early = Arc::clone(&first);
    thread::spawn(move || while arriving.send(()).is_ok() && reduce(&early).is_ok() {});
    let let_it_park = || {
        arrivals.recv().expect("the other rank goes on");
        while first.missing_ranks().is_empty() {
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(2));
    };
    repeat_after(let_it_park, || reduce(&ranks[0]))
}

fn run(case: &str, spawner: &Spawner) -> Result<Duration> {
    let (device, ranks) = (Device::cpu(spawner).build(), Communicator::threads(2)?);
    match case {
        "task" => repeat(|| spawner.spawn(|| Ok(black_box(1))).wait().map(drop)),
        "all-reduce" => all_reduce(),
        "async-all-reduce" => repeat(|| {
            let op = Op::all_reduce(Reduce::Sum);
            for call in [0, 1].map(|rank| ranks[rank].start_in_place(&op, [1f32])) {
                assert_eq!(call.wait()?, [2.0]);
            }
            Ok(())
        }),
        "send-receive" => repeat(|| {
            ranks[0].send(1, &[1u64])?;
            ranks[1].receive(0, &mut [0u64]).map(drop)
        }),
        "rendezvous" => {
            let table = Rendezvous::new("alone");
            repeat(|| (table.round(&1, 0, 1).meet(&1, |all| Ok(*all[0]))).map(drop))
        }
        "feed" => {
            let (feed, shape) = (
                Feed::infeed(&device)
                    .budget(1024)
                    .build()?
                    .without_zeroing(),
                Shape::of::<u64>([8])?,
            );
            repeat(|| {
                let mut slot = feed.reserve(&shape)?;
                slot.view::<&mut [u64]>()?.fill(1);
                slot.push()?;
                feed.pop().map(drop)
            })
        }
        "execute" => {
            let mut counter = Some(device.copy_from(&[0u32])?);
            repeat(|| {
                let step = device
                    .execute("increment")
                    .donate(counter.take().expect("put back"));
                let next = counter.insert(step.run(|count: &mut u32| *count += 1)?);
                next.view::<u32>().map(drop)
            })
        }
        "copy" => repeat(|| device.copy_from(&[1u8; 64]).map(drop)),
        _ => Err(Error::other(
            "expected task, all-reduce, async-all-reduce, send-receive, rendezvous, feed, execute or copy",
        )),
    }
}

fn main() -> Result<()> {
    let case = std::env::args().nth(1).unwrap_or_default();
    let pool = Pool::builder().workers(1).build()?;
    let spawner = pool.spawner().clone();
    let time = pool.spawner().spawn(move || run(&case, &spawner));
    // A wait with a deadline leaves the task to the only worker, so nobody steals from it.
    let time = time.wait_until(Instant::now() + Duration::from_secs(600))?;
    println!("{time:?}");
    Ok(())
}
