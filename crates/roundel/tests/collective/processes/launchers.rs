//! Joining by the variables that launchers set.

use std::process::Command;
use std::time::Duration;

use roundel::Communicator;
use roundel::ErrorKind::{
    Abandoned, InvalidArgument, InvalidState, Mismatch, Timeout, Unsupported,
};

use super::harness::{Child, Part, Stage, finish, patient, pause, say, scene};
use super::tools::{assert_works, become_nobody};
use crate::conformance::assert_error;

/// A program that stays as the parent of the one that it runs.
const PARENT: [&str; 4] = ["sh", "-c", r#""$@"; exit"#, "sh"];

/// The scene's program after the words `before`, with no launcher's variables from this process.
fn command<'a>(stage: &Stage, rank: usize, before: impl IntoIterator<Item = &'a str>) -> Command {
    let (program, mut command) = (stage.command(rank, 2), Command::new("env"));
    command
        .args(before)
        .arg(program.get_program())
        .args(program.get_args());
    command.envs((program.get_envs()).filter_map(|(name, value)| Some((name, value?))));
    let prefixes = "ROUNDEL_JOB RANK WORLD_SIZE LOCAL_ MASTER_ TORCHELASTIC_ OMPI_ PMI SLURM_ MPI_";
    for (name, _) in std::env::vars_os() {
        if (prefixes.split(' ')).any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// Starts a child with `variables`, in which `$rank` and `$job` are replaced. Those before a `>` are
/// set for a parent, which passes them on.
fn launch(stage: &Stage, rank: usize, variables: &str) -> Child {
    let variables =
        (variables.replace("$rank", &rank.to_string())).replace("$job", &stage.job.to_string());
    let words = variables.split_whitespace().flat_map(|word| match word {
        ">" => [&PARENT[..], &["env"]].concat(),
        _ => vec![word],
    });
    Child::start(&mut command(stage, rank, words))
}

/// Runs two ranks under the real `mpiexec`, if there is one. CI must have one.
fn mpiexec(stage: &Stage, before: &str, options: &str, wrapper: &[&str]) {
    if Command::new("mpiexec").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "there is no mpiexec");
        return eprintln!("skipped: there is no mpiexec");
    }
    let words = format!("{before} mpiexec -localhost 127.0.0.1 {options} -n 2");
    let words = words.split_whitespace().chain(wrapper.iter().copied());
    let job = Child::start(&mut command(stage, 0, words));
    job.expect("done");
    job.finish();
}

fn number(variable: &str) -> usize {
    std::env::var(variable).unwrap().parse().unwrap()
}

fn assert_no_mpi() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("libmpi"));
}

fn from_env() -> Communicator {
    assert!(Communicator::is_launched());
    Communicator::builder()
        .wait_policy(patient())
        .from_env()
        .unwrap()
}

/// Checks that `comm` has the ranks of this part's job.
fn assert_is_of(part: Part, comm: &Communicator) {
    assert_eq!((comm.rank(), comm.size()), (part.rank, 2));
    let mut job = part.job.to_bytes();
    comm.broadcast(&mut job, 0).unwrap();
    assert_eq!(job, part.job.to_bytes());
}

/// In each, two jobs differ only in `$job`.
#[test]
fn two_jobs_of_the_innermost_launcher_never_meet() {
    let torchrun = "RANK=$rank WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none";
    let srun = "SLURM_PROCID=$rank SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=8 SLURM_STEP_NUM_NODES=1";
    let open_mpi = "OMPI_COMM_WORLD_RANK=$rank OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=$rank";
    let outer_srun = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=4 SLURM_STEP_ID=0";
    let launchers = [
        "RANK=$rank WORLD_SIZE=2 ROUNDEL_JOB=$job".to_owned(),
        "RANK=$rank WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$job".to_owned(),
        format!("{outer_srun} > {torchrun} MASTER_PORT=$job"),
        format!("{torchrun} MASTER_PORT=29500 TORCHELASTIC_RESTART_COUNT=$job"),
        format!("{outer_srun} > {open_mpi} PMIX_NAMESPACE=$job"),
        format!("RANK=0 WORLD_SIZE=2 ROUNDEL_JOB=outer > {open_mpi} PMIX_NAMESPACE=$job >"),
        format!("RANK=3 WORLD_SIZE=4 MASTER_ADDR=far > {open_mpi} PMIX_NAMESPACE=$job"),
        format!("{srun} SLURM_JOB_ID=$job SLURM_STEP_ID=0 PMI_RANK=$rank PMI_SIZE=2 PMI_FD=9"),
        format!("{srun} SLURM_JOB_ID=7 SLURM_STEP_ID=$job > RANK=$rank WORLD_SIZE=2"),
    ];
    let play = |part: Part| {
        let policy = patient().warn_after(Duration::ZERO);
        let options = Communicator::builder().wait_policy(policy.on_warning(|_| say("waiting")));
        assert_is_of(part, &options.from_env().unwrap());
        assert_is_of(part, &from_env());
    };
    scene(play, |stage| {
        for variables in launchers {
            let jobs = [(); 2].map(|()| stage.with_new_job());
            let hosts = jobs.each_ref().map(|job| launch(job, 0, &variables));
            hosts.iter().for_each(|host| host.expect("waiting"));
            finish([1, 0].map(|index| launch(&jobs[index], 1, &variables)));
            finish(hosts);
        }
    });
}

#[test]
fn mpiexec_inside_another_launcher_or_around_a_wrapper_runs_its_own_job_without_mpi() {
    let play = |part| {
        let rank = number("MPI_LOCALRANKID");
        assert_is_of(Part { rank, ..part }, &from_env());
        assert_no_mpi();
    };
    // As with Apptainer, the rank's parent has other variables, and none of the launcher's. Rank 0 is
    // late behind it, and must not be taken for dead.
    let scrub = r#"exec env -i A=1 sh -c 'eval "$0"; [ $PMI_RANK = 0 ] && sleep 0.2; "$@"; exit' \
        "$(export -p)" "$@""#;
    scene(play, |stage| {
        for outer in [
            "ROUNDEL_JOB=outer RANK=0 WORLD_SIZE=1",
            "ROUNDEL_JOB=outer RANK=0 WORLD_SIZE=2",
            "",
        ] {
            mpiexec(stage, outer, "", &[]);
            mpiexec(stage, outer, "", &["sh", "-c", scrub, "sh"]);
        }
        mpiexec(stage, "", "-pmi-port -genv PMI_SIZE 2", &[]);
    });
}

#[test]
fn a_rank_that_is_absent_under_mpiexec_is_named_and_mpi_is_not_started() {
    let play = |_| {
        if number("PMI_RANK") == 0 {
            let policy = patient().fail_after(Duration::from_millis(3500));
            let error = Communicator::builder().wait_policy(policy).from_env();
            assert_error(&error.unwrap_err(), Timeout, &[1], "not started");
            assert_no_mpi();
        }
    };
    scene(play, |stage| mpiexec(stage, "", "", &[]));
}

#[test]
fn a_rank_0_that_ends_under_mpiexec_before_it_listens_is_named_at_once() {
    let play = |_| {
        if number("PMI_RANK") != 0 {
            let error = Communicator::builder().wait_policy(patient()).from_env();
            assert_error(&error.unwrap_err(), Abandoned, &[0], "rank 0 has died");
        }
    };
    scene(play, |stage| mpiexec(stage, "", "", &[]));
}

#[test]
fn no_rank_runs_alone_under_an_mpiexec_that_gives_no_size() {
    let play = |_| {
        assert!(Communicator::is_launched());
        let error = Communicator::from_env().unwrap_err();
        assert_error(&error, InvalidArgument, &[], "a number in PMI_SIZE");
    };
    scene(play, |stage| mpiexec(stage, "", "-pmi-port", &[]));
}

#[test]
fn a_launched_rank_of_another_user_fails_the_join_at_once() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can start a process as another user");
    }
    let play = |part: Part| {
        if part.rank == 1 {
            become_nobody();
        }
        let error = Communicator::builder().wait_policy(patient()).from_env();
        assert_error(&error.unwrap_err(), Mismatch, &[1], "users, 0 and 65534");
    };
    let variables = "RANK=$rank WORLD_SIZE=2 ROUNDEL_JOB=$job";
    scene(play, |stage| {
        finish([0, 1].map(|rank| launch(stage, rank, variables)))
    });
}

/// A shell stands for Hydra's proxy, and rank 1 is started through a wrapper script.
#[test]
fn two_jobs_of_hydra_are_told_apart_by_the_process_that_started_them() {
    let play = |part| {
        let rank = number("PMI_RANK");
        say("started");
        assert_is_of(Part { rank, ..part }, &from_env());
    };
    scene(play, |stage| {
        let script = r#"printf hydra_pmi_proxy >/proc/$$/comm; PMI_RANK=0 "$@" &
            read go; PMI_RANK=1 sh -c '"$@"; exit' sh "$@" && wait $!"#;
        let proxy = ["PMI_SIZE=2", "sh", "-c", script, "sh"];
        let proxies = [(); 2].map(|()| Child::start(&mut command(&stage.with_new_job(), 0, proxy)));
        proxies.iter().for_each(|proxy| proxy.expect("started"));
        for proxy in proxies.into_iter().rev() {
            proxy.resume();
            proxy.expect("started");
            proxy.expect("done");
            proxy.finish();
        }
    });
}

#[test]
fn a_ranks_next_program_waits_until_rank_0_has_moved_on() {
    let play = |_| {
        let policy = patient().warn_after(Duration::from_millis(200));
        let policy = policy.on_warning(|_| say("waiting"));
        let comm = Communicator::builder()
            .wait_policy(policy)
            .from_env()
            .unwrap();
        assert_works(&comm);
        if comm.rank() == 0 {
            pause();
        }
    };
    scene(play, |stage| {
        let variables = "RANK=$rank WORLD_SIZE=2 ROUNDEL_JOB=$job";
        let start = |rank| launch(stage, rank, variables);
        let (first_host, first_guest) = (start(0), start(1));
        first_guest.finish();
        let second_guest = start(1);
        second_guest.expect("waiting");
        for host in std::iter::once(first_host).chain(std::iter::once_with(|| start(0))) {
            host.resume();
            host.finish();
        }
        second_guest.finish();
    });
}

#[test]
fn variables_that_name_no_job_that_can_be_joined_are_an_error_at_once() {
    let (none, far) = ("no launcher started", "may be on several machines");
    #[rustfmt::skip]
    let cases = [
        ("", InvalidState, none),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", InvalidState, none),
        ("RANK=0 WORLD_SIZE=2", InvalidState, "ROUNDEL_JOB to a name"),
        ("ROUNDEL_JOB=a RANK=0", InvalidArgument, "in WORLD_SIZE, found nothing"),
        ("PMI_RANK=-1 PMI_SIZE=2", InvalidArgument, "in PMI_RANK, found \"-1\""),
        ("PMIX_RANK=0", InvalidArgument, "PMIX_RANK is set"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 > RANK=3 WORLD_SIZE=4", InvalidArgument, "WORLD_SIZE is 4 but"),
        ("ROUNDEL_JOB=a RANK=0 WORLD_SIZE=1 PMI_RANK=0 PMI_SIZE=2", InvalidArgument, "PMI_SIZE is 2 but"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=job-master-0 MASTER_PORT=23456", Unsupported, far),
        ("TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", Unsupported, far),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", Unsupported, far),
    ];
    for (variables, kind, text) in cases {
        let play = |_| {
            assert_eq!(Communicator::is_launched(), text != none);
            assert_error(&Communicator::from_env().unwrap_err(), kind, &[], text);
        };
        scene(play, |stage| launch(stage, 0, variables).finish());
    }
}
