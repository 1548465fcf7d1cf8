//! The variables that launchers set, and the text of a job's id.

use std::collections::BTreeMap;

use crate::ErrorKind;
use crate::collective::JobId;
use crate::collective::join::launcher::Launch;
use crate::fuzz::Input;

/// Each launcher's mark, rank, size and one name for its job, the first to win first.
const LAUNCHERS: [[&str; 4]; 5] = [
    ["ROUNDEL_JOB", "RANK", "WORLD_SIZE", "ROUNDEL_JOB"],
    ["TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "MASTER_PORT"],
    [OPEN_MPI, OPEN_MPI, "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
    ["PMI_RANK", "PMI_RANK", "PMI_SIZE", ""],
    [SLURM, "SLURM_PROCID", SLURM, "SLURM_STEP_ID"],
];
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK";
const SLURM: &str = "SLURM_STEP_NUM_TASKS";
const OTHERS: [&str; 6] = [
    "WORLD_SIZE",
    "PMI_FD",
    "PMIX_RANK",
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_NUM_NODES",
];

pub(crate) fn launchers(input: &mut Input) -> bool {
    job_id(input);
    let mut names = input.list(2, |input| input.pick(&LAUNCHERS)).concat();
    names.extend(input.list(2, |input| input.pick(&OTHERS)));
    let mut variables = BTreeMap::new();
    for name in names {
        let value = match input.below(8) {
            ..5 => input.below(3).to_string(),
            5 => input.word().to_string(),
            _ => input.misspell(2),
        };
        variables.extend((!value.is_empty()).then_some((name, value)));
    }
    let read = |variables: &BTreeMap<_, String>| Launch::read(&|name| variables.get(name).cloned());
    let outcome = read(&variables);

    let is_marked = |launcher: &&[&str; 4]| variables.contains_key(launcher[0]);
    let Some(&[_, rank, size, name]) = LAUNCHERS.iter().find(is_marked) else {
        assert_eq!(outcome.err().unwrap().kind(), ErrorKind::InvalidState);
        return false;
    };
    let number = |name| variables.get(name)?.parse::<usize>().ok();
    let is_contradicted = number("WORLD_SIZE").is_some_and(|it| Some(it) != number(size));
    let place = number(rank).zip(number(size)).filter(|_| !is_contradicted);
    let launch = match outcome {
        Ok(launch) => launch,
        // With no name for the job it looks for the launcher in `/proc`, where there may be none.
        Err(error) if error.kind() == ErrorKind::System && place.is_some() => return false,
        Err(error) => {
            assert_eq!((error.kind(), place), (ErrorKind::InvalidArgument, None));
            let message = error.to_string();
            assert!(message.contains(rank) || message.contains(size));
            return false;
        }
    };
    assert_eq!(Some((launch.rank, launch.size)), place);

    // Another rank of this job gets its name, and no rank of another job does.
    variables.insert(rank, "7".to_owned());
    assert_eq!(read(&variables).unwrap().job, launch.job);
    if !name.is_empty() {
        variables.entry(name).or_default().push('x');
        assert_ne!(read(&variables).unwrap().job, launch.job);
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
