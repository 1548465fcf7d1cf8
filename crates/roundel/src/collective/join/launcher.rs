//! What launchers tell a process through its environment.

use std::fs;

use crate::{Error, ErrorKind, Result};

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Launcher {
    /// Set by this launcher and by no other.
    mark: &'static str,
    rank: &'static str,
    size: &'static str,
    /// Those that are set tell its jobs apart, and each job's restarts.
    identity: &'static [&'static str],
}

/// Either of the two that set `RANK` may be started by the other, so both go by all of these.
const ELASTIC_IDENTITY: &[&str] = &[
    "ROUNDEL_JOB",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    // The run id is "none" unless the user gives one. The agent listens on this port.
    "MASTER_PORT",
];

/// A launcher comes before those that usually start it, whose variables it passes on.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        mark: "ROUNDEL_JOB",
        rank: "RANK",
        size: "WORLD_SIZE",
        identity: ELASTIC_IDENTITY,
    },
    Launcher {
        mark: "TORCHELASTIC_RUN_ID",
        rank: "RANK",
        size: "WORLD_SIZE",
        identity: ELASTIC_IDENTITY,
    },
    Launcher {
        mark: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        identity: &[
            "PMIX_NAMESPACE",
            "PMIX_SERVER_TMPDIR",
            "OMPI_MCA_orte_precondition_transports",
        ],
    },
    // Hydra, which starts MPICH and Intel MPI, puts no name for the job in the environment.
    Launcher {
        mark: "PMI_RANK",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        identity: &[],
    },
    // A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is not a step.
    Launcher {
        mark: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
];

/// One of these tells an MPI library how to reach its launcher.
const MPI_SERVICES: [&str; 3] = ["PMI_FD", "PMI_PORT", "PMIX_RANK"];

/// This process's place in its job.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) struct Launch {
    /// The same for all its ranks, and different for any other job on this host.
    pub(crate) job: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Whether an MPI library could join the same ranks.
    pub(crate) serves_mpi: bool,
    /// Whether the launcher says that it started them on several machines.
    pub(crate) is_spread: bool,
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn launcher(variables: Variables) -> Option<&'static Launcher> {
    (LAUNCHERS.iter()).find(|launcher| variables(launcher.mark).is_some())
}

pub(crate) fn is_launched() -> bool {
    launcher(&variable).is_some()
}

impl Launch {
    pub(crate) fn of_this_process() -> Result<Self> {
        let launch = Self::read(&variable)?;
        // Two users' launchers may give their jobs the same name.
        #[cfg(target_os = "linux")]
        let launch = Self {
            job: format!(
                "{} user {}",
                launch.job,
                rustix::process::geteuid().as_raw()
            ),
            ..launch
        };
        Ok(launch)
    }

    pub(crate) fn read(variables: Variables) -> Result<Self> {
        let launcher = launcher(variables).ok_or_else(not_launched)?;
        let number = |name: &str| {
            let value = variables(name);
            (value.as_ref().and_then(|value| value.parse().ok())).ok_or_else(|| {
                let found = value.map_or("nothing".to_owned(), |value| format!("{value:?}"));
                let mark = launcher.mark;
                Error::invalid(format!(
                    "{mark} is set, so expected a number in {name}, found {found}"
                ))
            })
        };
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        // Some launcher that is not known here has started several processes in the place of one.
        if let Some(stated) = number("WORLD_SIZE").ok().filter(|&stated| stated != size) {
            return Err(Error::invalid(format!(
                "WORLD_SIZE is {stated} but {} is {size}: unset WORLD_SIZE, or set ROUNDEL_JOB to \
                 a name for the job to go by RANK and WORLD_SIZE",
                launcher.size
            )));
        }
        let setting = |name: &&str| Some(format!("{name}={:?} ", variables(name)?));
        let mut job: String = launcher.identity.iter().filter_map(setting).collect();
        if job.is_empty() {
            job = starter(launcher.rank)?;
        }
        let is_set = |name: &&str| variables(name).is_some();
        let ranks_here = ["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"].map(number);
        Ok(Self {
            job,
            rank,
            size,
            serves_mpi: launcher.rank != "RANK" && MPI_SERVICES.iter().any(is_set),
            is_spread: ranks_here.into_iter().flatten().any(|here| here < size)
                || number("SLURM_STEP_NUM_NODES").is_ok_and(|machines| machines > 1),
        })
    }
}

fn not_launched() -> Error {
    let marks = LAUNCHERS.map(|launcher| launcher.mark).join(", ");
    let message = format!(
        "no launcher started this process: none of {marks} is set. Start it with \
         `roundel launch -n N -- PROGRAM`, torchrun, mpiexec or srun"
    );
    Error::new(ErrorKind::InvalidState, message)
}

/// Describes the process that started the ranks: the nearest ancestor that is not part of a rank,
/// as a wrapper script is.
fn starter(rank_variable: &str) -> Result<String> {
    // Places in /proc/PID/stat, counted from the field after the program's name.
    const PARENT: usize = 1;
    const START_TIME: usize = 19;
    let status = |pid: &str, index: usize| {
        let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let line = String::from_utf8_lossy(&line);
        let (_, fields) = line.rsplit_once(')')?;
        Some(fields.split_whitespace().nth(index)?.to_owned())
    };
    let setting = format!("{rank_variable}=");
    let is_in_rank = |pid: &str| {
        let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let sets_rank = |entry: &[u8]| entry.starts_with(setting.as_bytes());
        !read("comm").starts_with(b"hydra_") && read("environ").split(|&b| b == 0).any(sets_rank)
    };
    let mut ancestors = std::iter::successors(status("self", PARENT), |pid| status(pid, PARENT));
    let starter = ancestors.find(|pid| !is_in_rank(pid));
    let description = starter.and_then(|pid| Some(format!("{pid} {}", status(&pid, START_TIME)?)));
    description.ok_or_else(|| {
        let message = "cannot find the launcher in /proc, to tell this job from others: \
                       set ROUNDEL_JOB, RANK and WORLD_SIZE";
        Error::new(ErrorKind::System, message)
    })
}
