//! The real engine, between network namespaces that each test makes.

use std::ffi::c_int;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use libloading::Library;
use roundel::ErrorKind::{Abandoned, Closed, InvalidState, Timeout, Unsupported};
use roundel::collective::Op;
use roundel::{Communicator, Reduce, Runtime, WaitPolicy};
use rustix::process::{Pid, Signal, kill_process};

use crate::conformance::{self, World, assert_error, pattern, pattern_sum};
use crate::processes::harness::{Child, Stage, patient, say, scene};
use crate::processes::tools::eventually;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/hosts");

/// Says why the test cannot run, unless it can. That is a failure in CI.
pub(super) fn is_possible() -> bool {
    let refusal = |command: &mut Command| match command.output() {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(String::from_utf8_lossy(&output.stderr).into_owned()),
        Err(cause) => Some(format!("cannot run {command:?}: {cause}")),
    };
    let reason = refusal(Command::new("mpiexec").arg("--version")).or_else(|| {
        refusal(Command::new(Path::new(SCRIPTS).join("netns")).args(["0", "--", "true"]))
    });
    if let Some(reason) = &reason {
        assert!(std::env::var_os("CI").is_none(), "{reason}");
        eprintln!("skipped: {reason}");
    }
    reason.is_none()
}

/// Starts the scene's ranks under `launcher`, with `before` in front of each one's command.
pub(super) fn start(stage: &Stage, launcher: Command, before: &[&str]) -> Child {
    let rank = stage.command(0, 0);
    // A test that fails kills its child. That one's child is then asked to end, and can clean up.
    let mut guard = Command::new("sh");
    guard.args(["-c", r#"setpriv --pdeathsig TERM "$@"; exit"#, "sh"]);
    guard.arg(launcher.get_program()).args(launcher.get_args());
    guard
        .args(before)
        .arg(rank.get_program())
        .args(rank.get_args());
    guard.envs((rank.get_envs()).filter_map(|(name, value)| Some((name, value?))));
    Child::start(&mut guard)
}

/// `placement` has a digit for each rank, which is its host.
pub(super) fn across(placement: &str) -> Command {
    let hosts = placement.bytes().max().unwrap() - b'0' + 1;
    let mut command = Command::new(Path::new(SCRIPTS).join("netns"));
    command.args([
        &hosts.to_string(),
        "--",
        &format!("{SCRIPTS}/mpiexec"),
        placement,
    ]);
    command.arg("--");
    command
}

/// Checks that `ranks` play to their end, and that the launcher has no complaint.
pub(super) fn finish(job: Child, ranks: usize) {
    (1..ranks).for_each(|_| job.expect("done"));
    job.finish();
}

pub(super) fn job(placement: &str, before: &[&str], play: impl FnOnce()) {
    scene(
        |_| play(),
        |stage| {
            if is_possible() {
                finish(start(stage, across(placement), before), placement.len());
            }
        },
    );
}

pub(super) fn join() -> Communicator {
    let options = Communicator::builder().wait_policy(patient());
    options.from_env().unwrap()
}

fn bytes_on_link() -> [usize; 2] {
    let read = |name| std::fs::read_to_string(format!("/sys/class/net/eth0/statistics/{name}"));
    ["tx_bytes", "rx_bytes"].map(|name| read(name).unwrap().trim().parse().unwrap())
}

/// The first ranks of the job. A run that needs more than it has is left out.
struct Job;

impl World for Job {
    fn run_with(&self, size: usize, policy: WaitPolicy, body: &(dyn Fn(Communicator) + Sync)) {
        let all = Communicator::builder()
            .wait_policy(policy)
            .from_env()
            .unwrap();
        let color = (all.rank() < size && size <= all.size()).then_some(0);
        all.split(color, 0).unwrap().map(body);
    }
}

#[test]
fn the_suite_passes_on_three_unequal_hosts() {
    use conformance::{asynchronous, buffers, failures, groups, messages, refusals, results};
    job("012101", &[], || {
        let tests: &[fn(&dyn World)] = &[
            results::every_collective_matches_a_serial_model,
            results::uneven_blocks_match_a_serial_model,
            results::heavy_calls_match_a_serial_model,
            results::floats_fold_in_rank_order_at_every_size,
            results::narrow_floats_round_once,
            results::every_reduction_follows_its_rules_at_the_edges,
            refusals::ranks_that_disagree_all_learn_who_asked_for_what,
            refusals::bad_arguments_on_one_rank_fail_all,
            failures::a_dropped_rank_fails_its_waiters_by_name,
            failures::an_abort_reaches_every_kind_of_wait,
            asynchronous::started_calls_finish_without_their_caller,
            asynchronous::groups_can_be_started_in_different_orders,
            messages::messages_of_every_size_arrive_whole,
            messages::small_sends_do_not_wait_for_their_receives,
            messages::a_receive_from_any_rank_names_the_source,
            buffers::a_received_buffer_has_the_senders_data_or_error,
            groups::a_split_orders_ranks_by_key,
        ];
        tests.iter().for_each(|test| test(&Job));
    });
}

#[test]
fn one_copy_of_an_all_reduce_crosses_the_link() {
    const COUNT: usize = 2 << 20;
    job("0110", &[], || {
        let comm = join();
        assert_eq!(
            [0, 1, 2, 3].map(|rank| comm.host_of(rank)),
            [0, 1, 1, 0].map(Some)
        );
        assert_eq!(comm.host_of(4), None);
        let mut data = vec![comm.rank() as f32; COUNT];
        let before = bytes_on_link();
        comm.all_reduce(&mut data, Reduce::Sum).unwrap();
        comm.barrier().unwrap();
        assert!(data.iter().all(|&sum| sum == 6.0));
        for (after, before) in bytes_on_link().into_iter().zip(before) {
            let copies = (after - before) as f64 / size_of_val(&data[..]) as f64;
            assert!((1.0..=1.05).contains(&copies), "{copies} copies");
        }
        // The process exits with its communicator alive.
        std::mem::forget(comm);
    });
}

#[test]
fn counts_can_be_past_two_to_the_31() {
    const COUNT: usize = (1 << 31) + 5;
    job("01", &[], || {
        let (comm, mut data) = (join(), vec![0u8; COUNT]);
        let marks = || {
            (0..COUNT)
                .step_by(9_999_991)
                .chain([COUNT - 1])
                .zip(1..=u8::MAX)
        };
        if comm.rank() == 1 {
            marks().for_each(|(at, mark)| data[at] = mark);
        }
        comm.broadcast(&mut data, 1).unwrap();
        assert!(marks().all(|(at, mark)| data[at] == mark));
    });
}

/// Only the leaders have sent anything when the link goes, so the others have yet to connect.
#[test]
fn a_cut_link_is_a_timeout_that_names_the_ranks_beyond_it() {
    let play = |_| {
        let comm = join();
        let mut data = pattern(comm.rank(), 1 << 20);
        comm.all_reduce(&mut data, Reduce::Sum).unwrap();
        assert!(data == pattern_sum(5, 1 << 20));
        let host = comm.host_of(comm.rank()).unwrap();
        let neighbours = comm.split(Some(host as u32), 0).unwrap().unwrap();
        neighbours.barrier().unwrap();
        match comm.rank() {
            0 | 2 => comm.send::<u8>(4, &[]).unwrap(),
            4 => {
                // The other hosts need nothing more of the split.
                for rank in [0, 2] {
                    comm.receive::<u8>(rank, &mut []).unwrap();
                }
                let cut = Command::new("ip")
                    .args(["link", "set", "eth0", "down"])
                    .status();
                assert!(cut.unwrap().success());
            }
            _ => {}
        }
        let soon = Instant::now() + Duration::from_secs(3);
        let op = Op::all_reduce(Reduce::Sum).deadline(soon);
        let error = comm.run_in_place(&op, &mut data).unwrap_err();
        let beyond: &[usize] = if host == 2 { &[0, 1, 2, 3] } else { &[4] };
        assert_error(&error, Timeout, beyond, "or the link is cut");
        neighbours.barrier().unwrap();
    };
    scene(play, |stage| {
        if is_possible() {
            let job = start(stage, across("00112"), &[]);
            (0..5).for_each(|_| job.expect("done"));
            job.wait_for_end();
        }
    });
}

#[test]
fn a_runtime_numbers_the_devices_of_all_hosts() {
    job("010", &[], || {
        let process: usize = std::env::var("PMI_RANK").unwrap().parse().unwrap();
        let runtime = Runtime::builder()
            .cpu_devices(process + 1)
            .join_job()
            .build()
            .unwrap();
        let sums = runtime.spmd(|replica| {
            let rank = replica.device().copy_from(&[replica.rank() as i32])?;
            replica.all_reduce(rank, Reduce::Sum)?.to_vec::<i32>()
        });
        assert_eq!(sums.unwrap(), vec![[15]; process + 1]);
    });
}

#[test]
fn a_rank_that_exits_fails_those_who_wait_for_it() {
    job("01", &[], || {
        let comm = join();
        if comm.rank() == 1 {
            return std::mem::forget(comm);
        }
        let text = "rank 1 has left: its process exited";
        assert_error(&comm.barrier().unwrap_err(), Abandoned, &[1], text);
    });
}

#[test]
fn a_join_names_a_rank_that_has_exited() {
    job("011", &[], || {
        if join().rank() != 2 {
            let error = Communicator::from_env().unwrap_err();
            assert_error(&error, Abandoned, &[2], "rank 2 has exited");
        }
    });
}

#[test]
fn a_forked_child_cannot_join_with_its_parents_mpi() {
    job("01", &[], || {
        let (comm, mut status) = (join(), 0);
        // SAFETY: the child only reads its environment and allocates, and runs no exit handler.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let refused = Communicator::from_env().is_err_and(|it| it.kind() == InvalidState);
                libc::_exit((!refused).into());
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        comm.barrier().unwrap();
    });
}

/// Its exchanges would pair with the wrong ones of the late rank.
#[test]
fn no_join_follows_one_that_timed_out() {
    let play = |_| {
        let comm = join();
        if comm.rank() == 0 {
            let brief = WaitPolicy::default().fail_after(Duration::from_millis(20));
            let again = || Communicator::builder().wait_policy(brief.clone());
            assert_eq!(again().from_env().unwrap_err().kind(), Timeout);
            let error = again().from_env().unwrap_err();
            assert_error(&error, InvalidState, &[], "an earlier join was given up");
        }
        comm.barrier().unwrap();
        say("checked");
        comm.barrier().unwrap();
    };
    scene(play, |stage| {
        if is_possible() {
            let job = start(stage, across("01"), &[]);
            // The launcher may pass on one host's last line before the other's first.
            (0..2).for_each(|_| while job.hear() != "checked" {});
            job.wait_for_end();
        }
    });
}

/// Ranks 0 and 1 exit without rank 2, which is in no group that timed out.
#[test]
fn no_exit_waits_for_ranks_that_left_in_haste() {
    let play = |_| {
        let comm = join();
        let mut ids = [0; 3];
        comm.all_gather(&[std::process::id()], &mut ids).unwrap();
        match comm.split((comm.rank() != 2).then_some(0), 0).unwrap() {
            Some(pair) => {
                let outcome = match pair.rank() {
                    0 => pair.run_in_place::<u8>(&Op::barrier().deadline(Instant::now()), &mut []),
                    _ => pair.receive(0, &mut [0]).map(drop),
                };
                assert_eq!(outcome.unwrap_err().kind(), Timeout);
            }
            None => {
                let has_ended = |id| {
                    let status = std::fs::read_to_string(format!("/proc/{id}/status"));
                    status.ok().is_none_or(|status| status.contains("zombie"))
                };
                eventually(|| ids[..2].iter().all(has_ended));
            }
        }
    };
    scene(play, |stage| {
        if is_possible() {
            let job = start(stage, across("012"), &[]);
            (0..3).for_each(|_| job.expect("done"));
            job.wait_for_end();
        }
    });
}

/// This provider fetches a long packet only after matching it, so each that the stopped rank has
/// announced holds a receive.
#[test]
fn a_host_lost_in_a_long_message_does_not_cut_off_the_others() {
    const BYTES: usize = 1 << 20;
    let play = |_| {
        let comm = join();
        let others = comm.split((comm.rank() != 2).then_some(0), 0).unwrap();
        let mut ids = [0; 3];
        comm.all_gather(&[std::process::id() as i32], &mut ids)
            .unwrap();
        let signal =
            |rank: usize, signal| kill_process(Pid::from_raw(ids[rank]).unwrap(), signal).unwrap();
        let wait_until_stopped = |rank: usize| {
            let status = format!("/proc/{}/status", ids[rank]);
            eventually(|| {
                std::fs::read_to_string(&status)
                    .unwrap()
                    .contains("stopped")
            });
        };
        match others {
            None => {
                let messages = vec![vec![1u8; BYTES]; 16];
                comm.send(0, &messages[0]).unwrap();
                comm.receive::<u8>(0, &mut []).unwrap();
                signal(0, Signal::STOP);
                wait_until_stopped(0);
                let sends: Vec<_> = messages
                    .into_iter()
                    .map(|it| comm.start_send(0, it))
                    .collect();
                std::thread::sleep(Duration::from_millis(300));
                signal(2, Signal::STOP);
                sends.into_iter().for_each(|send| drop(send.wait()));
            }
            Some(others) => {
                if comm.rank() == 0 {
                    comm.receive(2, &mut vec![0u8; BYTES]).unwrap();
                    comm.send::<u8>(2, &[]).unwrap();
                } else {
                    wait_until_stopped(2);
                    signal(0, Signal::CONT);
                }
                let op = Op::barrier().deadline(Instant::now() + Duration::from_secs(30));
                let outcome = (0..20).try_for_each(|_| others.run::<u8>(&op, &[], &mut []));
                if comm.rank() == 0 {
                    signal(2, Signal::CONT);
                }
                outcome.unwrap();
            }
        }
    };
    scene(play, |stage| {
        if is_possible() {
            let provider = ["env", "FI_PROVIDER=tcp;ofi_rxm"];
            finish(start(stage, across("012"), &provider), 3);
        }
    });
}

/// Loads MPI as a program that is linked to it would, and initialises it at `level`.
pub(super) fn initialise_mpi(level: c_int) -> Library {
    let path = std::env::var_os("PATH").unwrap();
    let mut libraries = std::env::split_paths(&path).map(|it| it.join("../lib/libmpi_abi.so.1"));
    type Init = unsafe extern "C" fn(usize, usize, c_int, &mut c_int) -> c_int;
    // SAFETY: that is the type of the call, whose first two arguments may be null.
    unsafe {
        let library = Library::new(libraries.find(|it| it.exists()).unwrap()).unwrap();
        assert_eq!(
            library.get::<Init>("MPI_Init_thread").unwrap()(0, 0, level, &mut 0),
            0
        );
        library
    }
}

fn finalise_mpi(library: Library) {
    const WORLD: usize = 0x101;
    // SAFETY: those are the types of the calls, and MPI is running.
    unsafe {
        let barrier = library.get::<unsafe extern "C" fn(usize) -> c_int>("MPI_Barrier");
        assert_eq!(barrier.unwrap()(WORLD), 0);
        let finalize = library.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize");
        assert_eq!(finalize.unwrap()(), 0);
    }
}

#[test]
fn a_program_can_start_and_finalise_mpi_itself() {
    const THREAD_SINGLE: c_int = 0;
    const THREAD_MULTIPLE: c_int = 4096;
    job("010", &[], || {
        let library = initialise_mpi(THREAD_MULTIPLE);
        let (comm, mut data) = (join(), [1]);
        comm.all_reduce(&mut data, Reduce::Sum).unwrap();
        assert_eq!((data, comm.host_count()), ([3], 2));
        finalise_mpi(library);
        assert_eq!(comm.barrier().unwrap_err().kind(), Closed);
    });
    job("01", &[], || {
        let library = initialise_mpi(THREAD_SINGLE);
        let error = Communicator::from_env().unwrap_err();
        assert_error(&error, Unsupported, &[], "without MPI_THREAD_MULTIPLE");
        finalise_mpi(library);
    });
}

#[test]
fn a_missing_or_older_library_is_an_error_that_says_what_to_install() {
    for (library, text) in [
        ("/nowhere.so", "cannot be loaded"),
        ("libc.so.6", "not have version 1"),
    ] {
        let choice = format!("ROUNDEL_MPI_LIBRARY={library}");
        job("01", &["env", &choice], || {
            let error = Communicator::from_env().unwrap_err();
            assert_error(&error, Unsupported, &[], "pip install mpich");
            assert_error(&error, Unsupported, &[], text);
        });
    }
}
