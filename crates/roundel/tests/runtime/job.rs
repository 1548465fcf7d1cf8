//! One runtime in each of several real processes.

use std::process::{Command, ExitStatus};
use std::{env, process, thread};

use roundel::collective::JobId;
use roundel::{Error, ErrorKind, Reduce, Result, Runtime, Shape};

/// Runs the calling test again in a process for each count of `devices`, where this calls `rank`.
fn launch(devices: &[usize], rank: impl FnOnce(Runtime)) -> Vec<ExitStatus> {
    if let Ok(count) = env::var("TEST_DEVICES") {
        let options = Runtime::builder().cpu_devices(count.parse().unwrap());
        rank(options.join_job().build().unwrap());
        process::exit(PASSED);
    }
    let job = JobId::random().unwrap();
    let start = |(rank, count): (usize, &usize)| {
        Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env("TEST_DEVICES", count.to_string())
            .env("ROUNDEL_JOB", job.to_string())
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", devices.len().to_string())
            .stdout(process::Stdio::null())
            .spawn()
            .unwrap()
    };
    let ranks: Vec<_> = devices.iter().enumerate().map(start).collect();
    (ranks.into_iter().map(|mut rank| rank.wait().unwrap())).collect()
}

/// Not 0, which a process that ran no test would also give.
const PASSED: i32 = 42;

fn pass(devices: &[usize], rank: impl FnOnce(Runtime)) {
    for status in launch(devices, rank) {
        assert_eq!(status.code(), Some(PASSED));
    }
}

fn sum_of_ranks(runtime: &Runtime) -> Result<Vec<(usize, u32)>> {
    runtime.spmd(|replica| {
        let own = replica.device().copy_from(&[replica.rank() as u32])?;
        let sum = replica.all_reduce(own, Reduce::Sum)?.to_vec::<u32>()?;
        Ok((replica.rank(), sum[0]))
    })
}

#[test]
fn with_no_launcher_all_replicas_are_local() {
    let runtime = Runtime::builder()
        .cpu_devices(3)
        .join_job()
        .build()
        .unwrap();
    assert_eq!((runtime.replica_count(), runtime.local_ranks()), (3, 0..3));
}

#[test]
fn replicas_are_numbered_through_the_processes() {
    pass(&[2, 1, 3], |runtime| {
        let process: usize = env::var("RANK").unwrap().parse().unwrap();
        let ranks = [0..2, 2..3, 3..6][process].clone();
        assert_eq!(
            (runtime.replica_count(), runtime.local_ranks()),
            (6, ranks.clone())
        );
        let expected: Vec<_> = ranks.map(|rank| (rank, 15)).collect();
        assert_eq!(sum_of_ranks(&runtime).unwrap(), expected);
    });
}

#[test]
fn a_cause_reaches_every_process_and_the_next_run_works() {
    pass(&[1; 4], |runtime| {
        let outcome = runtime.spmd(|replica| match replica.rank() {
            0 => replica.communicator().receive(1, &mut [0u8]).map(drop),
            1 => Err(Error::new(ErrorKind::InvalidArgument, "a bad batch")),
            2 => replica.infeed().pop().map(drop),
            _ => Ok(()),
        });
        let error = outcome.unwrap_err();
        assert_eq!(error.to_string(), "replica 1: a bad batch");
        assert_eq!(
            (error.kind(), error.ranks()),
            (ErrorKind::InvalidArgument, &[1][..])
        );
        assert_eq!(sum_of_ranks(&runtime).unwrap()[0].1, 6);
    });
}

#[test]
fn a_replica_that_waits_on_a_feed_hears_that_a_process_died() {
    let ends = launch(&[1, 1], |runtime| {
        let outcome = runtime.spmd(|replica| match replica.rank() {
            0 => replica.infeed().pop().map(drop),
            _ => {
                Command::new("sh")
                    .args(["-c", "kill -KILL $PPID"])
                    .status()?;
                replica.infeed().pop().map(drop)
            }
        });
        assert_eq!(outcome.unwrap_err().ranks(), [1]);
    });
    assert_eq!([ends[0].code(), ends[1].code()], [Some(PASSED), None]);
}

#[test]
fn issued_collectives_complete_though_their_process_exits_at_once() {
    const LEN: usize = 1 << 20;
    pass(&[1, 1], |runtime| {
        let sums = runtime.spmd(|replica| {
            let shape = Shape::of::<u8>([LEN])?;
            let fill = replica.execute("fill").outputs([shape]);
            let [mut data] = fill.run(|data: &mut [u8]| data.fill(1))?;
            for _ in 0..5 {
                data = replica.all_reduce(data, Reduce::Sum)?;
            }
            Ok(data)
        });
        let sum = sums.unwrap().remove(0);
        if runtime.local_ranks() == (0..1) {
            process::exit(PASSED);
        }
        assert!(sum.to_vec::<u8>().unwrap() == [32; LEN]);
    });
}
