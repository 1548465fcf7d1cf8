//! The variables that launchers set, and the text of a job's id.

use crate::ErrorKind::{InvalidArgument, InvalidState, Unsupported};
use crate::collective::JobId;
use crate::collective::join::launcher::{Launch, Variables};
use crate::fuzz::Input;

/// Each launcher's mark, rank, size and one name for its job, the first to win first.
const LAUNCHERS: [[&str; 4]; 8] = [
    ["ROUNDEL_JOB", "RANK", "WORLD_SIZE", "ROUNDEL_JOB"],
    ["TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "MASTER_PORT"],
    [OPEN_MPI, OPEN_MPI, "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
    [SLURM, "SLURM_PROCID", SLURM, "SLURM_STEP_ID"],
    ["PMI_RANK", "PMI_RANK", "PMI_SIZE", ""],
    ["PMI_ID", "PMI_ID", "PMI_SIZE", ""],
    [PMIX, PMIX, "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
    ["WORLD_SIZE", "RANK", "WORLD_SIZE", "MASTER_PORT"],
];
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK";
const PMIX: &str = "PMIX_RANK";
const SLURM: &str = "SLURM_STEP_NUM_TASKS";
const OTHERS: [&str; 6] = [
    "PMI_FD",
    "MASTER_ADDR",
    "LOCAL_WORLD_SIZE",
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_NUM_NODES",
];

pub(crate) fn launchers(input: &mut Input) -> bool {
    job_id(input);
    let mut names = input.list(2, |input| input.pick(&LAUNCHERS)).concat();
    names.extend(input.list(2, |input| input.pick(&OTHERS)));
    let mut variables = Variables::new();
    for name in names {
        let value = match input.below(8) {
            ..5 => input.below(3).to_string(),
            5 => input.word().to_string(),
            _ => input.misspell(2),
        };
        variables.extend((!value.is_empty()).then_some((name.to_owned(), value)));
    }
    let outcome = Launch::read(&variables, &[]);

    let is_marked = |launcher: &[&str; 4]| variables.contains_key(launcher[0]);
    let marked: Vec<_> = LAUNCHERS.into_iter().filter(is_marked).collect();
    let Some(&[_, rank, size, name]) = marked.first() else {
        assert_eq!(outcome.err().unwrap().kind(), InvalidState);
        return false;
    };
    let number = |name: &str| variables.get(name)?.parse::<usize>().ok();
    let agreed = |column: usize| {
        let mut stated = marked.iter().filter_map(|it| number(it[column]));
        number(marked[0][column]).filter(|&first| stated.all(|it| it == first))
    };
    let place = agreed(1).zip(agreed(2));
    let launch = match outcome {
        Ok(launch) => launch,
        Err(error) => {
            let has = |name: &&str| variables.contains_key(*name);
            match (error.kind(), error.to_string()) {
                (InvalidArgument, text) if place.is_none() => {
                    assert!(text.contains(rank) || text.contains(size));
                }
                (Unsupported, _) => assert!(place.is_some() && OTHERS[1..].iter().any(has)),
                (InvalidState, _) => assert!(place.is_some() && (name.is_empty() || !has(&name))),
                _ => panic!("{error}"),
            }
            return false;
        }
    };
    assert_eq!(Some((launch.rank, launch.size)), place);

    // Another rank of this job gets its name, and no rank of another job does.
    variables.extend(marked.iter().map(|it| (it[1].to_owned(), "7".to_owned())));
    assert_eq!(Launch::read(&variables, &[]).unwrap().job, launch.job);
    if !name.is_empty() && launch.job.is_some() {
        variables.entry(name.to_owned()).or_default().push('x');
        assert_ne!(Launch::read(&variables, &[]).unwrap().job, launch.job);
    }
    true
}

fn job_id(input: &mut Input) {
    let id = JobId::from_bytes(bytemuck::cast([input.word(), input.word()]));
    let text = input.misspell(id);
    match text.parse::<JobId>() {
        Ok(found) => assert_eq!(found.to_string(), text.to_lowercase()),
        Err(_) => assert_ne!(text, id.to_string()),
    }
}
