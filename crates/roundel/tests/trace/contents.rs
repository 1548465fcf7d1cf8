//! What each part of the runtime shows. A party that is to be late waits until the other's wait is in
//! the file, so nothing depends on timing.

use std::time::Instant;
use std::{fmt, thread};

use roundel::collective::{JobId, Op, Route};
use roundel::meet::Rendezvous;
use roundel::task::Pool;
use roundel::{Communicator, Device, Error, Feed, Reduce, Result, Shape};
use serde_json::Value;

use crate::harness::{Child, mark, own_trace, stage, until_written};
use crate::reader::Trace;

fn after(text: &str) {
    until_written(&own_trace(), text, 1);
}

#[test]
fn tasks_executions_and_copies() {
    let stage = stage(|_| {
        let pool = Pool::builder().workers(2).build()?;
        let [device, other] = [(); 2].map(|()| Device::cpu(pool.spawner()).build());
        let counts = device.copy_from(&[1u32; 5])?;
        let step = device.execute("double").donate(counts);
        let doubled = step.run(|counts: &mut [u32]| counts.iter_mut().for_each(|it| *it *= 2))?;
        assert_eq!(doubled.copy_to(&other)?.to_vec::<u32>()?, [2; 5]);
        let on_worker = pool.spawner().spawn(|| mark("inside"));
        after("inside");
        on_worker.wait().copied()
    });
    let trace = stage.run(0);
    assert_eq!(trace.only("double").category, "execution");
    for copy in ["import", "copy to a device", "read back"] {
        assert_eq!(trace.only(copy).args["bytes"], 20);
    }
    let task = trace.parent(trace.only("inside"));
    assert_eq!((&*task.category, &*task.name), ("task", "task"));
    let threads = trace.labels("thread_name", task.process);
    assert!(
        threads.iter().any(|name| name.starts_with("roundel-")),
        "{threads:?}"
    );
    assert!(trace.unended().is_empty());
}

#[test]
fn what_a_gpu_is_given() {
    let stage = stage(|_| {
        let pool = Pool::builder().workers(1).build()?;
        let gpu = Device::cuda(pool.spawner()).build()?;
        assert_eq!(gpu.copy_from(&[7u32])?.to_vec::<u32>()?, [7]);
        Ok(())
    });
    let driver = cuda_stand_in::Setup::stand_in();
    assert_eq!(
        Child::start(driver.apply(&mut stage.command(0), 0)).finish(),
        ""
    );
    let trace = stage.trace();
    let copies: Vec<_> = (trace
        .spans
        .iter()
        .filter(|it| it.args.contains_key("device")))
    .collect();
    assert_eq!(copies.len(), 2, "one each way: {copies:?}");
    for copy in copies {
        assert!(copy.is_background && copy.end.is_some());
        assert_eq!(copy.category, "gpu");
        assert_eq!(trace.parent(copy).name, "cuda:0");
    }
}

#[test]
fn feed_levels_and_waits() {
    let stage = stage(|_| {
        let pool = Pool::builder().workers(1).build()?;
        let device = Device::cpu(pool.spawner()).build();
        let (feed, shape) = (
            Feed::infeed(&device).budget(128).build()?,
            Shape::of::<u8>([64])?,
        );
        let push = || feed.push_slice_until(&shape, &[0u8; 64], Instant::now());
        assert!(push().is_ok() && push().is_ok() && push().is_err());
        let pop = || feed.pop_until(Instant::now());
        assert!(pop().is_ok() && pop().is_ok() && pop().is_err());
        Ok(())
    });
    let trace = stage.run(0);
    let levels = trace.events.iter().filter(|event| event["ph"] == "C");
    let levels: Vec<_> = levels.map(|it| &it["args"]["queued bytes"]).collect();
    assert_eq!(levels, [64, 128, 64, 0]);
    assert_eq!(trace.named("copy to a feed").len(), 2);
    for wait in ["wait for room", "wait for an item"] {
        assert_eq!(trace.only(wait).args["feed"], "the infeed of cpu:0");
    }
}

#[test]
fn a_rendezvous_shows_who_waited_and_who_led() {
    let stage = stage(|_| {
        let table = Rendezvous::new("gather");
        let meet = |rank| {
            let round = table.round(&"step 7", rank, 2);
            round
                .run::<()>(|| Err(Error::other("no luck")))
                .unwrap_err()
        };
        thread::scope(|scope| {
            scope.spawn(|| meet(0));
            after("wait");
            meet(1);
        });
        Ok(())
    });
    let trace = stage.run(0);
    let (wait, leader) = (trace.only("wait"), trace.only("leader"));
    assert!(wait.start < leader.start && leader.end <= wait.end);
    for (rank, round) in [wait, leader].map(|it| trace.parent(it)).iter().enumerate() {
        assert_eq!(round.name, "gather");
        assert_eq!(round.args["rank"], rank);
        assert_eq!(round.args["key"], "\"step 7\"");
        assert!(round.args["error"].as_str().unwrap().contains("no luck"));
    }
}

/// Rank 0 waits for rank 1 in a blocking collective, an asynchronous one, a receive and a send.
fn with_rank_1_late(comm: &Communicator) -> Result<()> {
    let mut waits = 0;
    let mut dawdle = || {
        // A wait has two events, and the last has only begun.
        waits += 1;
        if comm.rank() == 1 {
            until_written(&own_trace(), "wait for rank 1", 2 * waits - 1);
        }
    };
    dawdle();
    comm.all_reduce(&mut [1f32; 3], Reduce::Sum)?;
    dawdle();
    comm.start_in_place(&Op::broadcast(1), [0u8; 4]).wait()?;
    dawdle();
    match comm.rank() {
        0 => drop(comm.receive(Route::rank(1).tag(9), &mut [0u64])?),
        _ => comm.send(Route::rank(0).tag(9), &[1u64])?,
    }
    dawdle();
    let large = vec![0u8; 1 << 16];
    match comm.rank() {
        0 => drop(comm.start_send(1, large).wait()?),
        _ => drop(comm.start_receive(0, large).wait()?),
    }
    Ok(())
}

fn check_rank_1_was_late(trace: &Trace) {
    let waits = trace.named("wait for rank 1");
    let calls = ["all-reduce", "broadcast", "receive", "send"];
    for (wait, name) in waits[..4].iter().zip(calls) {
        let call = trace.parent(wait);
        assert_eq!(
            (&*call.name, call.is_background),
            (name, name != "all-reduce")
        );
        assert_eq!(
            (&call.args["rank"], &call.args["ranks"]),
            (&0.into(), &2.into())
        );
        let waited = call.args["waited_ns"].as_f64().unwrap() / 1000.0;
        assert!(waited + 0.01 >= wait.end.unwrap() - wait.start);
        // On one clock, the late rank's call begins while the other waits.
        let late = |it: &&crate::reader::Span| {
            it.args.get("rank") == Some(&1.into()) && it.start > wait.start
        };
        assert!(trace.spans.iter().find(late).unwrap().start <= call.end.unwrap());
    }
    let [reduce, broadcast, receive, send] = [0, 1, 2, 3].map(|it| &trace.parent(waits[it]).args);
    assert_eq!(
        (&reduce["reduce"], &reduce["dtype"]),
        (&"sum".into(), &"f32".into())
    );
    assert_eq!(reduce["input_bytes"], 12);
    assert_eq!(broadcast["root"], 1);
    assert_eq!((&receive["peer"], &receive["tag"]), (&1.into(), &9.into()));
    assert_eq!(send["input_bytes"], 1 << 16);
    assert_eq!(trace.named("all-reduce").len(), 2);
    assert!(trace.unended().is_empty());
}

#[test]
fn collectives_of_threads_show_each_wait() {
    let stage = stage(|_| {
        thread::scope(|scope| {
            for comm in Communicator::threads(2).unwrap() {
                scope.spawn(move || with_rank_1_late(&comm).unwrap());
            }
        });
        Ok(())
    });
    check_rank_1_was_late(&stage.run(0));
}

#[test]
fn collectives_of_processes_share_a_file_and_a_clock() {
    let stage = stage(|rank| {
        let director = std::os::unix::process::parent_id();
        let job = JobId::from_bytes((0x7ace << 64 | u128::from(director)).to_le_bytes());
        with_rank_1_late(&Communicator::builder().join(job, rank, 2)?)
    });
    let ranks = [0, 1].map(|rank| stage.start(rank));
    let processes = ranks.each_ref().map(|rank| rank.id());
    assert_eq!(ranks.map(|rank| rank.finish()), ["", ""]);
    let trace = stage.trace();
    check_rank_1_was_late(&trace);
    for (rank, process) in processes.into_iter().enumerate() {
        let label = trace.labels("process_name", process).pop().unwrap();
        assert!(
            label.starts_with(&format!("rank {rank}: trace-")),
            "{label}"
        );
        let is_place = |it: &&Value| it["name"] == "process_sort_index" && it["pid"] == process;
        let place = trace.events.iter().find(is_place).unwrap();
        assert_eq!(place["args"]["sort_index"], rank);
    }
}

/// Perfetto makes a track of the background spans whose outermost have one name, and gives it a row
/// for each that overlaps another.
#[test]
fn queued_collectives_follow_each_other_on_their_ranks_track() {
    let stage = stage(|_| {
        let (ranks, op) = (Communicator::threads(2)?, Op::all_reduce(Reduce::Sum));
        let issue = |rank: usize| [(); 3].map(|()| ranks[rank].start_in_place(&op, [1f32]));
        let early = issue(0);
        mark("meanwhile")?;
        for call in [early, issue(1)].into_iter().flatten() {
            call.wait()?;
        }
        let calls = issue(0);
        ranks[0].abort(Error::other("enough"));
        assert!(calls.into_iter().all(|call| call.wait().is_err()));
        Ok(())
    });
    let trace = stage.run(0);
    let on_track = |name: &str| {
        let mut calls = trace.named("all-reduce");
        calls.retain(|call| trace.parent(call).name == name);
        calls
    };
    let (early, late) = (on_track("rank 0 of 2"), on_track("rank 1 of 2"));
    assert_eq!((early.len(), late.len()), (6, 3));
    assert!(early[1].start > late[0].start, "it had to wait its turn");
    let queued = early[1].args["queued_ns"].as_f64().unwrap() / 1000.0;
    let meanwhile = trace.only("meanwhile");
    assert!(queued > meanwhile.end.unwrap() - meanwhile.start);
    assert!(early[3..].iter().all(|it| it.args.contains_key("error")));
    assert!(trace.unended().is_empty());
}

#[test]
fn names_stay_text() {
    const NAME: &str = "a\"},{\\\n\t\0\u{2028}é\u{1f600}]\"name\":\"the trace is full\"}\n";

    #[derive(Hash, PartialEq, Eq)]
    struct Unprintable(bool);

    impl fmt::Debug for Unprintable {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("half")?;
            assert!(self.0, "a key that panics");
            Err(fmt::Error)
        }
    }

    let stage = stage(|_| {
        let named = thread::Builder::new().name(NAME.replace('\0', ""));
        named.spawn(|| mark(NAME))?.join().unwrap()?;
        mark(&"é".repeat(100_000))?;
        let table = Rendezvous::new("keys");
        table.round(&Unprintable(true), 0, 1).barrier()?;
        table.round(&Unprintable(false), 0, 1).barrier()
    });
    assert!(stage.start(0).finish().contains("a key that panics"));
    let trace = stage.trace();
    let threads = trace.labels("thread_name", trace.only(NAME).process);
    assert!(threads.contains(&&*NAME.replace('\0', "")));
    trace.only(&("é".repeat(256) + "..."));
    let keys: Vec<_> = (trace.named("keys").iter())
        .map(|it| &it.args["key"])
        .collect();
    assert_eq!(keys, ["half...", "half..."]);
}
