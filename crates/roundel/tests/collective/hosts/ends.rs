//! The real engine, when a process is killed, stopped or exiting.

use std::ffi::c_int;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use libloading::Library;
use roundel::ErrorKind::{Abandoned, Closed, System, Timeout};
use roundel::collective::Route;
use roundel::status::Status;
use roundel::{Communicator, Reduce, WaitPolicy};
use rustix::process::{Pid, Signal, kill_process};

use super::mpi::{across, initialise_mpi, is_possible, job, join, start};
use crate::conformance::assert_error;
use crate::processes::harness::{Child, Stage, scene};
use crate::processes::tools::eventually;

/// The settings for each way that MPICH can use TCP. The last is its default.
const PROVIDERS: [&str; 4] = [
    "-u FI_PROVIDER",
    "FI_PROVIDER=sockets",
    "FI_PROVIDER=tcp",
    "-u MPIR_CVAR_CH4_NETMOD UCX_TLS=tcp,self UCX_NET_DEVICES=eth0",
];

/// Each rank is under a script that says how it ended and lives on, so the launcher ends no other.
fn start_wrapped(stage: &Stage, placement: &str, settings: &str) -> Child {
    let script = format!(r#"env {settings} "$@"; echo "cue: status $?"; exec sleep 600"#);
    start(stage, across(placement), &["sh", "-c", &script, "sh"])
}

/// The statuses of the first `count` ranks to end, in ascending order.
fn statuses(job: &Child, count: usize) -> Vec<u8> {
    let status = |line: String| line.strip_prefix("status ")?.parse().ok();
    let lines = std::iter::repeat_with(|| job.hear());
    let mut statuses: Vec<_> = lines.filter_map(status).take(count).collect();
    statuses.sort_unstable();
    statuses
}

/// Checks that every rank exits well, or is one of those `killed`.
fn on_every_provider(placement: &str, killed: usize, play: impl FnOnce()) {
    let direct = |stage: &Stage| {
        let jobs = PROVIDERS.map(|settings| start_wrapped(stage, placement, settings));
        let mut expected = vec![0; placement.len() - killed];
        expected.resize(placement.len(), 128 + 9);
        for (job, settings) in jobs.iter().zip(PROVIDERS) {
            assert_eq!(statuses(job, placement.len()), expected, "{settings}");
        }
    };
    scene(|_| play(), |stage| _ = is_possible().then(|| direct(stage)));
}

/// Unlike one for the whole process, it takes effect before this thread goes on.
fn signal_self(signal: Signal) {
    // SAFETY: the signals that are used have no handler.
    assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
}

/// Rank 2 is killed at any point of a loop of all-reduces.
fn kill_in_a_loop(placement: &str, count: usize) {
    on_every_provider(placement, 1, || {
        let (comm, mut data) = (join(), vec![0f32; count]);
        comm.all_reduce(&mut data, Reduce::Sum).unwrap_or_default();
        if comm.rank() == 2 {
            spawn(|| {
                sleep(Duration::from_millis((std::process::id() % 200).into()));
                signal_self(Signal::KILL);
            });
        }
        let error = std::iter::repeat_with(|| comm.all_reduce(&mut data, Reduce::Sum))
            .find_map(Result::err);
        assert_error(&error.unwrap(), Abandoned, &[2], "rank 2");
    });
}

#[test]
fn every_rank_is_told_of_a_killed_one_and_exits() {
    kill_in_a_loop("0011", 1 << 20);
}

/// Only the engine can tell, and after a small call no send to it is left to fail.
#[test]
fn a_killed_rank_is_named_with_no_neighbour_to_see_it() {
    kill_in_a_loop("012", 1 << 20);
    kill_in_a_loop("012", 1);
}

/// So many packets would fill the library's queue, and the next send would block. Later they come faster
/// than receives are posted.
#[test]
fn a_stopped_rank_holds_up_no_deadline_or_report_and_loses_nothing() {
    const COUNT: u32 = 4200;
    on_every_provider("01", 0, || {
        let (comm, mut ids) = (join(), [0; 2]);
        comm.all_gather(&[std::process::id() as i32], &mut ids)
            .unwrap();
        if comm.rank() == 1 {
            comm.receive::<u8>(0, &mut []).unwrap();
            signal_self(Signal::STOP);
            for turn in 0..COUNT {
                let mut data = [0];
                comm.receive(0, &mut data).unwrap();
                assert_eq!(data, [turn]);
            }
            return comm.send::<u8>(0, &[]).unwrap();
        }
        comm.send::<u8>(1, &[]).unwrap();
        let state = || std::fs::read_to_string(format!("/proc/{}/status", ids[1])).unwrap();
        eventually(|| state().contains("stopped"));
        (0..COUNT).for_each(|turn| comm.send(1, &[turn]).unwrap());
        let waits = || {
            (Status::of_this_process()
                .jobs
                .iter()
                .flat_map(|job| &job.ranks))
            .any(|rank| !rank.waits.is_empty())
        };
        let report = spawn(move || eventually(waits));
        let soon = Route::rank(1).deadline(Instant::now() + Duration::from_secs(2));
        let error = comm.receive::<u8>(soon, &mut []).unwrap_err();
        assert_error(&error, Timeout, &[1], "did not answer");
        report.join().unwrap();
        kill_process(Pid::from_raw(ids[1]).unwrap(), Signal::CONT).unwrap();
        comm.receive::<u8>(1, &mut []).unwrap();
    });
}

/// It has left every group, so no call fails.
#[test]
fn no_exit_waits_for_a_rank_that_was_killed_after_its_last_call() {
    on_every_provider("01", 1, || {
        let comm = join();
        let rank = comm.rank();
        if rank == 0 {
            assert_eq!(comm.barrier().unwrap_err().kind(), Abandoned);
        }
        drop(comm);
        if rank == 1 {
            sleep(Duration::from_secs(1));
            signal_self(Signal::KILL);
        }
    });
}

#[test]
fn a_library_that_cannot_start_is_an_error() {
    let play = |_| {
        assert_error(
            &Communicator::from_env().unwrap_err(),
            System,
            &[],
            "MPI_Init_thread failed",
        )
    };
    scene(play, |stage| {
        if is_possible() {
            assert_eq!(
                statuses(&start_wrapped(stage, "01", "FI_PROVIDER=none"), 2),
                [0, 0]
            );
        }
    });
}

/// Starts MPI as a program that is linked to it would. Returns its call of `MPI_Finalize`.
fn link_mpi() -> (Library, impl FnOnce() -> c_int) {
    const THREAD_MULTIPLE: c_int = 4096;
    let path = format!(
        "{}/finalise-{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let (source, built) = (format!("{path}.c"), format!("{path}.so"));
    let text = "int MPI_Finalize(void); int finalise(void) { return MPI_Finalize(); }";
    std::fs::write(&source, text).unwrap();
    let arguments = ["-shared", "-fPIC", "-Wl,-z,now", &source, "-o", &built];
    assert!(
        Command::new("mpicc_abi")
            .args(arguments)
            .status()
            .unwrap()
            .success()
    );
    let mpi = initialise_mpi(THREAD_MULTIPLE);
    // SAFETY: it has no initialiser.
    let program = unsafe { Library::new(&built) }.unwrap();
    for file in [source, built] {
        std::fs::remove_file(file).unwrap();
    }
    // SAFETY: that is its type, and MPI is running.
    (mpi, move || unsafe {
        program.get::<extern "C" fn() -> c_int>("finalise").unwrap()()
    })
}

/// MPICH has stopped locking when it runs the callbacks of `MPI_COMM_SELF`, of which the last comes first.
#[test]
fn roundel_has_left_mpi_before_the_programs_finalize_begins() {
    const SELF: usize = 0x102;
    type Callback = extern "C" fn(usize, c_int, usize, usize) -> c_int;
    static COMM: OnceLock<Communicator> = OnceLock::new();
    static HAD_LEFT: AtomicBool = AtomicBool::new(false);
    extern "C" fn look(_: usize, _: c_int, _: usize, _: usize) -> c_int {
        let sent = COMM.get().map(|comm| comm.send::<u8>(comm.rank(), &[]));
        HAD_LEFT.store(matches!(sent, Some(Err(it)) if it.kind() == Closed), SeqCst);
        0
    }
    let play = |is_linked: bool| {
        let ((mpi, finalise), mut key) = (link_mpi(), 0);
        COMM.get_or_init(join).barrier().unwrap();
        // SAFETY: those are the types of the calls, and MPI is running.
        unsafe {
            let create = mpi
                .get::<unsafe extern "C" fn(usize, Callback, &mut c_int, usize) -> c_int>(
                    "MPI_Comm_create_keyval",
                );
            assert_eq!(create.unwrap()(0, look, &mut key, 0), 0);
            let set =
                mpi.get::<unsafe extern "C" fn(usize, c_int, usize) -> c_int>("MPI_Comm_set_attr");
            assert_eq!(set.unwrap()(SELF, key, 0), 0);
            let found = mpi.get::<extern "C" fn() -> c_int>("MPI_Finalize").unwrap();
            assert_eq!(if is_linked { finalise() } else { found() }, 0);
        }
        assert!(HAD_LEFT.load(SeqCst));
    };
    job("01", &[], || play(true));
    job("01", &[], || play(false));
}

#[test]
fn the_end_waits_for_a_rank_at_work_and_not_for_a_silent_one() {
    const LIMIT: Duration = Duration::from_secs(8);
    let play = |_| {
        let (_mpi, finalise) = link_mpi();
        let options = Communicator::builder().wait_policy(WaitPolicy::default().fail_after(LIMIT));
        let (comm, stops) = (
            options.from_env().unwrap(),
            std::env::var_os("STOPS").is_some(),
        );
        comm.barrier().unwrap();
        match (comm.rank(), stops) {
            (0, _) => {}
            (_, false) => sleep(LIMIT + Duration::from_secs(6)),
            (_, true) => {
                assert_eq!(comm.barrier().unwrap_err().kind(), Abandoned);
                signal_self(Signal::STOP);
            }
        }
        assert_eq!(finalise() != 0, stops);
    };
    scene(play, |stage| {
        if is_possible() {
            let jobs = ["", "STOPS=1"].map(|settings| start_wrapped(stage, "01", settings));
            assert_eq!(
                [statuses(&jobs[0], 2), statuses(&jobs[1], 1)],
                [vec![0, 0], vec![0]]
            );
        }
    });
}
