//! Failures that nobody reads. Each case runs in a process of its own, whose standard error is checked.

#![cfg(all(target_os = "linux", not(roundel_loom)))]

use std::process::Command;
use std::time::Instant;

use roundel::collective::Op;
use roundel::task::{self, AsyncCell, Token};
use roundel::{Buffer, Communicator, Error, Reduce, Result, Runtime, Shape};

/// Requires one report for each of `expected`, which has those words, and no other.
#[track_caller]
fn assert_reports(expected: &[&str], case: impl FnOnce(&Runtime)) {
    const CASE: &str = "ROUNDEL_TEST_CASE";
    let line = std::panic::Location::caller().line().to_string();
    match std::env::var(CASE) {
        Ok(chosen) if chosen == line => {
            return case(&Runtime::builder().workers(2).build().unwrap());
        }
        Ok(_) => return,
        Err(_) => {}
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    let output = command.env(CASE, line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(said.lines().count(), expected.len(), "{said}");
    for (line, words) in said.lines().zip(expected) {
        assert!(
            line.starts_with("roundel: warning: ") && line.contains(words),
            "{said}"
        );
    }
}

fn failing(runtime: &Runtime, why: &'static str) -> AsyncCell<u8> {
    runtime.spawner().spawn(move || Err(Error::other(why)))
}

fn until_resolved(token: &Token) {
    while !token.is_resolved() {
        std::thread::yield_now();
    }
}

fn failed_execution(runtime: &Runtime) -> Buffer {
    let fail = |_: &mut [u8]| -> Result<()> { Err(Error::other("bad batch")) };
    let execution = runtime.devices()[0].execute("step");
    execution
        .output(Shape::of::<u8>([1]).unwrap())
        .run(fail)
        .unwrap()
}

#[test]
fn a_task_is_reported_once_wherever_its_failure_has_gone() {
    const REPORT: &str = "a task failed, and nobody read its result: bad input";
    assert_reports(&[REPORT], |runtime| drop(failing(runtime, "bad input")));
    assert_reports(&[REPORT], |runtime| {
        let (first, spawner) = (failing(runtime, "bad input"), runtime.spawner());
        let branches = [first.then(spawner, |_| Ok(1)), first.map(|_| Ok(2))];
        until_resolved(&Token::all(branches.iter().map(AsyncCell::token)));
    });
    assert_reports(&[REPORT], |runtime| {
        let inner = || task::spawn(|| Err::<u8, _>(Error::other("bad input")));
        drop(runtime.spawner().spawn(move || inner().wait().copied()));
    });
    assert_reports(&[], |runtime| {
        let feed = runtime.infeeds()[0].clone();
        feed.close();
        drop(
            runtime
                .spawner()
                .spawn(move || feed.push_slice(&Shape::of::<u8>([1])?, &[1u8])),
        );
    });
    assert_reports(&["the receive was cancelled"], |runtime| {
        let comm = Communicator::threads(1).unwrap().remove(0);
        let receive = comm.start_receive(0, [0]);
        receive.cancel();
        drop(runtime.spawner().spawn(move || Ok(receive.wait()?)));
    });
    assert_reports(&["a cell's map failed"], |_| {
        drop(AsyncCell::ready(1).map(|_| Err::<u8, _>(Error::other("no"))));
    });
    assert_reports(&["its producer was dropped"], |runtime| {
        let (_resolver, cell) = AsyncCell::<u8>::pending();
        drop(cell.then(runtime.spawner(), |_| Ok(())));
    });
}

#[test]
fn a_handle_that_is_never_dropped_is_reported_at_exit() {
    assert_reports(&["bad input"], |runtime| {
        let (unread, read) = (failing(runtime, "bad input"), failing(runtime, "known"));
        let _error = read.wait().unwrap_err();
        until_resolved(unread.token());
        std::process::exit(0);
    });
}

#[test]
fn every_way_of_reading_counts() {
    assert_reports(&[], |runtime| {
        let cells = ["a", "b", "c", "d", "e", "f", "g", "h"].map(|why| failing(runtime, why));
        cells.iter().for_each(|cell| until_resolved(cell.token()));
        let [a, b, c, d, e, f, g, h] = cells;
        assert!(a.wait().is_err() && b.try_get().unwrap().is_err());
        assert!(c.token().wait_until(Instant::now()).is_err());
        assert!(futures_executor::block_on(d).is_err());
        e.on_ready(|outcome| assert!(outcome.is_err()));
        assert!(f.then(runtime.spawner(), |_| Ok(())).wait().is_err());
        assert!(Token::all([g.token(), h.token()]).wait().is_err());
    });
}

#[test]
fn an_execution_is_reported_unless_something_that_came_of_it_is_read() {
    let next = |runtime: &Runtime| {
        let (device, input) = (&runtime.devices()[0], failed_execution(runtime));
        let next = device.execute("next").donate(input).run(|_: &mut [u8]| ());
        let copy = next.unwrap().copy_to(device).unwrap();
        until_resolved(&copy.ready().unwrap());
        copy
    };
    const REPORT: &str = "execution \"step\" failed: bad batch";
    assert_reports(&[REPORT], |runtime| drop(next(runtime)));
    assert_reports(&[REPORT], |runtime| drop(next(runtime).start_read([0u8])));
    assert_reports(&[REPORT], |runtime| {
        runtime.outfeeds()[0].push(&next(runtime)).unwrap()
    });
    assert_reports(&[], |runtime| {
        assert!(next(runtime).to_vec::<u8>().is_err())
    });
    assert_reports(&[], |runtime| {
        assert!(next(runtime).start_read([0u8]).wait().is_err())
    });
}

#[test]
fn a_started_call_is_reported_unless_it_was_read_or_called_off() {
    let disagree = |ranks: &[Communicator]| {
        let calls = [0, 1].map(|rank| {
            ranks[rank].start_in_place(&Op::all_reduce(Reduce::Sum), vec![1; 4 + rank])
        });
        calls.iter().for_each(|call| until_resolved(call.token()));
        calls
    };
    let pair = || Communicator::threads(2).unwrap();
    assert_reports(&["the ranks disagree"], |_| drop(disagree(&pair())));
    assert_reports(&[], |_| {
        assert!(
            disagree(&pair())
                .into_iter()
                .all(|call| call.wait().is_err())
        )
    });
    assert_reports(&[], |_| {
        let ranks = pair();
        drop(ranks[0].start_receive(1, [0]));
        assert!(ranks[0].start_receive(1, [0]).cancel());
    });
    assert_reports(&[], |_| {
        let mut ranks = pair();
        let standing = ranks[0].start_receive(1, [0]);
        ranks.pop();
        until_resolved(standing.token());
    });
    assert_reports(&["rank 0 expects"], |_| {
        let ranks = pair();
        ranks[1].send(0, &[1, 2]).unwrap();
        drop(ranks[0].start_receive(1, [0]));
    });
    assert_reports(&["rank 1 has left"], |runtime| {
        let (rank, data) = (
            pair().remove(0),
            runtime.devices()[0].copy_from(&[1]).unwrap(),
        );
        let sum = rank.all_reduce_buffer(data, Reduce::Sum).unwrap();
        until_resolved(&sum.ready().unwrap());
    });
}
