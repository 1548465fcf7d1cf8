//! The file, whatever happens to the processes that write it.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fmt, fs, thread};

use roundel::meet::Rendezvous;
use roundel::task::Pool;
use roundel::{Communicator, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::{Child, mark, own_trace, pause, stage, until_written};

fn mark_many(name: &str, times: usize) -> Result<()> {
    let table = Rendezvous::new(name);
    (0..times).try_for_each(|step| table.round(&step, 0, 1).barrier())
}

/// Records, waits for the director, and records again.
fn two_marks(part: usize) -> Result<()> {
    mark(&format!("first of {part}"))?;
    pause();
    mark(&format!("second of {part}"))
}

#[test]
fn nothing_is_written_unless_asked_for() {
    let stage = stage(|_| {
        mark("unseen")?;
        for thread in fs::read_dir("/proc/self/task")? {
            assert_ne!(fs::read(thread?.path().join("comm"))?, b"roundel-trace\n");
        }
        Ok(())
    });
    let folder = stage.path.parent().unwrap();
    let mut command = stage.command(0);
    command.current_dir(folder);
    assert_eq!(Child::start(command.env("ROUNDEL_TRACE", "")).finish(), "");
    assert_eq!(
        Child::start(command.env_remove("ROUNDEL_TRACE")).finish(),
        ""
    );
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}

#[test]
fn a_process_joins_a_trace_in_use_and_replaces_any_other() {
    let stage = stage(two_marks);
    fs::write(&stage.path, "not a trace\n".repeat(1000)).unwrap();
    let first = stage.start(0).paused();
    assert_eq!(stage.start(1).finish() + &first.finish(), "");
    let trace = stage.trace();
    let order = ["first of 0", "first of 1", "second of 1", "second of 0"];
    assert!(order.map(|name| trace.only(name).start).is_sorted());

    let rerun = stage.run(2);
    assert!(rerun.named("first of 0").is_empty());
    rerun.only("second of 2");
}

#[test]
fn busy_threads_and_processes_lose_nothing() {
    let stage = stage(|part| {
        mark("ready")?;
        pause();
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| mark_many(&part.to_string(), 1000).unwrap());
            }
        });
        Ok(())
    });
    let children = [0, 1, 2].map(|part| stage.start(part).paused());
    thread::scope(|scope| {
        for child in children {
            scope.spawn(|| assert_eq!(child.finish(), ""));
        }
    });
    let trace = stage.trace();
    assert_eq!(["0", "1", "2"].map(|it| trace.named(it).len()), [2000; 3]);
    assert!(trace.unended().is_empty());
}

#[test]
fn a_process_that_hangs_and_is_killed_shows_where_it_was() {
    let stage = stage(|_| Communicator::threads(4)?[0].barrier());
    let child = stage.start(0);
    until_written(&stage.path, "wait for ranks 1-3\"}\n]", 1);
    assert_eq!(stage.trace().unended(), ["barrier", "wait for ranks 1-3"]);
    drop(child);
    assert_eq!(stage.trace().unended(), ["barrier", "wait for ranks 1-3"]);
}

#[test]
fn a_rank_that_leaves_its_group_loses_nothing_to_an_abrupt_exit() {
    let stage = stage(|_| {
        Communicator::threads(1)?[0].barrier()?;
        // SAFETY: it ends the process.
        unsafe { libc::_exit(0) }
    });
    assert!(stage.run(0).only("barrier").end.is_some());
}

#[test]
fn the_next_writer_mends_a_write_that_was_cut_short() {
    let stage = stage(two_marks);
    for left in ["", ",", ",{\"ph\":\"B\",\"name\":\"cut"] {
        let survivor = stage.start(0).paused();
        until_written(&stage.path, "\"first of 0\"}\n]", 1);
        let mut file = fs::File::options().append(true).open(&stage.path).unwrap();
        file.set_len(file.metadata().unwrap().len() - 1).unwrap();
        file.write_all(left.as_bytes()).unwrap();
        assert_eq!(survivor.finish(), "");
        assert_eq!(
            ["first of 0", "second of 0"].map(|it| stage.trace().named(it).len()),
            [1, 1]
        );
        fs::remove_file(&stage.path).unwrap();
    }
}

#[test]
fn a_writer_that_is_stopped_does_not_hang_the_others() {
    let stage = stage(two_marks);
    let child = stage.start(0).paused();
    until_written(&stage.path, "\"first of 0\"}\n]", 1);
    let file = fs::File::options().write(true).open(&stage.path).unwrap();
    // SAFETY: zeros are a valid request, and the file is open.
    unsafe {
        let mut request: libc::flock = std::mem::zeroed();
        (request.l_type, request.l_len) = (libc::F_WRLCK as _, 1);
        assert_eq!(libc::fcntl(file.as_raw_fd(), libc::F_SETLKW, &request), 0);
    }
    assert!(child.finish().contains("another process keeps it locked"));
    stage.trace().only("first of 0");
}

#[test]
fn a_forked_child_is_a_process_of_its_own() {
    let stage = stage(|_| {
        let table = Rendezvous::new("around the fork");
        // SAFETY: the other threads hold no lock that the child takes.
        let child = *table.round(&0, 0, 1).run(|| Ok(unsafe { libc::fork() }))?;
        if child == 0 {
            return mark("child");
        }
        let mut status = -1;
        // SAFETY: the status is this function's own.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!(status, 0);
        mark("parent")
    });
    let trace = stage.run(0);
    let parent = trace.only("parent").process;
    assert_eq!(trace.only("around the fork").process, parent);
    assert_ne!(trace.only("child").process, parent);
    assert!(trace.unended().is_empty());
}

#[test]
fn the_trace_ends_at_its_limit_and_the_program_goes_on() {
    let stage = stage(|_| {
        mark("ready")?;
        pause();
        mark_many("round", 8000)
    });
    let start = || Child::start(stage.command(0).env("ROUNDEL_TRACE_LIMIT", "1")).paused();
    let [first, second] = [start(), start()].map(Child::finish);
    assert_eq!(
        first.matches("reached its limit of 1048576 bytes").count(),
        1,
        "{first}"
    );
    assert_eq!(second, "");
    let len = fs::metadata(&stage.path).unwrap().len();
    assert!(((1 << 20) - 2000..=1 << 20).contains(&len), "{len}");
    assert_eq!(
        stage.trace().events.pop().unwrap()["name"],
        "the trace is full"
    );
}

#[test]
fn a_process_that_finds_the_trace_full_records_nothing() {
    #[derive(Hash, PartialEq, Eq)]
    struct Unrecorded;

    impl fmt::Debug for Unrecorded {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            panic!("an event is kept that will never be written")
        }
    }

    let stage = stage(|part| match part {
        0 => mark_many("round", 8000).map(|()| pause()),
        _ => Rendezvous::new("late").round(&Unrecorded, 0, 1).barrier(),
    });
    let _first = Child::start(stage.command(0).env("ROUNDEL_TRACE_LIMIT", "1")).paused();
    until_written(&stage.path, "the trace is full", 1);
    assert_eq!(stage.start(1).finish(), "");
}

/// Runs `command` under `ulimit -f`, where a write beyond `bytes` is fatal. Gives its standard error.
fn run_with_files_limited_to(bytes: u64, command: &mut Command) -> String {
    let (current, maximum) = (Some(bytes), Some(bytes));
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(move || Ok(setrlimit(Resource::Fsize, Rlimit { current, maximum })?));
    }
    Child::start(command).finish()
}

#[test]
fn the_limit_on_file_sizes_does_not_kill_the_program() {
    let stage = stage(|_| mark_many("round", 1000));
    let said = run_with_files_limited_to(10_000, &mut stage.command(0));
    assert!(said.contains("limit of 10000 bytes"), "{said}");
    assert!(!stage.trace().named("round").is_empty());
}

#[test]
fn nor_does_a_limit_that_the_trace_has_already_passed() {
    let stage = stage(|part| mark_many(&part.to_string(), 100).map(|()| pause()));
    let first = stage.start(0).paused();
    until_written(&stage.path, "rendezvous", 200);
    let said = run_with_files_limited_to(10_000, &mut stage.command(1));
    assert!(said.contains("file too large"), "{said}");
    assert_eq!(first.finish(), "");
    assert_eq!(stage.trace().named("0").len(), 100);
}

/// A pool makes the file that `roundel status` reads, whether or not there is a trace.
#[test]
fn nor_does_a_limit_of_zero() {
    let stage = stage(|_| Pool::builder().workers(1).build().map(drop));
    let said = run_with_files_limited_to(0, stage.command(0).env_remove("ROUNDEL_TRACE"));
    assert_eq!(said, "");
}

#[test]
fn bad_settings_are_reported_once_and_the_program_goes_on() {
    let stage = stage(|_| mark_many("round", 3));
    let folder = stage.path.parent().unwrap();
    for (path, why) in [
        (folder.join("absent/trace.json"), "No such file"),
        (folder.to_owned(), "not a regular file"),
    ] {
        let said = Child::start(stage.command(0).env("ROUNDEL_TRACE", &path)).finish();
        let expected = format!("roundel: warning: ROUNDEL_TRACE: cannot write {path:?}");
        assert!(said.starts_with(&expected) && said.contains(why), "{said}");
        assert_eq!(said.lines().count(), 1);
    }
    for limit in ["0", "-1", "much", "99999999999999999999999"] {
        let said = Child::start(stage.command(0).env("ROUNDEL_TRACE_LIMIT", limit)).finish();
        assert!(
            said.contains(&format!("found {limit:?}; using 256")),
            "{said}"
        );
        assert_eq!(stage.trace().named("round").len(), 3);
    }
}

#[test]
fn the_path_can_name_the_host() {
    let mut stage = stage(|_| {
        assert!(!own_trace().exists());
        mark("here")
    });
    stage.path.set_file_name("%h.json");
    assert_eq!(stage.start(0).finish(), "");
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    stage.path.set_file_name(format!("{}.json", host.trim()));
    stage.trace().only("here");
}
