//! The same from inside. Each test has a process to itself, as a status covers all of one.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use roundel::collective::{Op, Route};
use roundel::meet::{HandOff, Side};
use roundel::status::Status;
use roundel::task::Token;
use roundel::{Communicator, Runtime, Shape, WaitPolicy};

use crate::harness::{eventually, start};

fn alone(test: impl FnOnce()) {
    let mut process = start(1, |_| {
        test();
        eprintln!("passed");
    });
    let lines: Vec<_> = (0..40).map(|_| process[0].line()).collect();
    assert_eq!(lines[0], "passed", "{}", lines.join("\n"));
}

#[test]
fn a_cycle_is_in_the_warning_and_the_error_of_a_rank_that_waits_behind_it() {
    alone(|| {
        let (warn, warnings) = mpsc::channel();
        let policy = WaitPolicy::default()
            .warn_after(Duration::from_millis(100))
            .on_warning(move |it| warn.send(it.message.clone()).unwrap());
        let ranks = Communicator::builder()
            .wait_policy(policy)
            .threads(3)
            .unwrap();
        let error = thread::scope(|scope| {
            scope.spawn(|| ranks[1].barrier());
            scope.spawn(|| ranks[2].receive(1, &mut [0u8]));
            eventually(Status::of_this_process, |it| !it.jobs[0].cycles.is_empty());
            let route = Route::rank(2).deadline(Instant::now() + Duration::from_secs(1));
            let error = ranks[0].start_receive(route, vec![0u8]).wait().unwrap_err();
            ranks[2].abort(roundel::Error::other("the cycle has been seen"));
            error.to_string()
        });
        let warning = warnings.try_iter().find(|it| it.contains("on rank 0 of 3"));
        for message in [warning.unwrap(), error] {
            assert!(
                message.contains("the ranks wait for each other in a cycle: "),
                "{message}"
            );
            assert!(message.contains("rank 1 waits for rank "), "{message}");
            assert!(
                message.contains("rank 2 waits for rank 1 in receive"),
                "{message}"
            );
        }
    });
}

#[test]
fn a_late_rank_is_no_cycle_and_a_wait_that_has_ended_leaves_no_record() {
    alone(|| {
        let ranks = Communicator::threads(2).unwrap();
        let pending = ranks[0].start(&Op::barrier(), [0u8; 0], [0u8; 0]);
        let status = eventually(Status::of_this_process, |it| it.jobs[0].stragglers == [1]);
        assert_eq!(status.jobs[0].cycles, []);
        ranks[1].barrier().unwrap();
        pending.wait().unwrap();
        let job = Status::of_this_process().jobs.remove(0);
        assert!(job.ranks.iter().all(|rank| rank.waits.is_empty()), "{job}");
        drop(ranks);
        eventually(Status::of_this_process, |it| it.jobs.is_empty());
    });
}

#[test]
fn a_short_wait_opens_no_file() {
    alone(|| {
        let (_resolver, token) = Token::pending();
        // The deadline is past by the time that the thread would park.
        token.wait_until(Instant::now()).unwrap_err();
        assert_eq!(Status::of_this_process(), Status::default());
    });
}

#[test]
fn more_ranks_than_a_record_holds_still_work_and_are_reported() {
    alone(|| {
        let groups: Vec<_> = (0..1 << 14)
            .map(|_| Communicator::threads(1).unwrap())
            .collect();
        groups.last().unwrap()[0].barrier().unwrap();
        let status = Status::of_this_process();
        assert_eq!(status.jobs.len(), groups.len() - 1);
        assert!(status.processes[0].problems[0].contains("more waits and ranks"));
    });
}

#[test]
fn a_runtime_gives_hand_offs_feed_levels_and_memory() {
    alone(|| {
        let runtime = Runtime::builder().cpu_devices(2).build().unwrap();
        let _buffer = runtime.devices()[1].copy_from(&[0u8; 4096]).unwrap();
        let shape = Shape::of::<u8>([1024]).unwrap();
        runtime.infeeds()[0]
            .push_slice(&shape, &[0u8; 1024])
            .unwrap();
        let table = HandOff::<_, Vec<u8>>::new(7);
        let claim = table.key("weights").claim();

        let status = runtime.status();
        assert_eq!(status.waits.processes[0].pid, std::process::id());
        assert_eq!(status.hand_offs[0].step, 7);
        assert_eq!(
            status.hand_offs[0].waiting,
            [("\"weights\"".to_owned(), Side::Consumer)]
        );
        assert!(status.infeeds[0].queued >= 1024);
        assert_eq!(
            (status.infeeds[1].queued, status.outfeeds[0].queued),
            (0, 0)
        );
        assert_eq!(
            (status.memory[0].in_use, status.memory[1].in_use),
            (0, 4096)
        );
        drop(claim);
        assert_eq!(runtime.status().hand_offs, []);
    });
}
