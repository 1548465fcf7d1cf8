use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::harness::{json, output, roundel};

#[test]
fn it_follows_the_affinity_and_names_the_simd_path() {
    let mut one = CpuSet::new();
    one.set(sched_getcpu().unwrap()).unwrap();
    let mut command = roundel(&["info"]);
    // SAFETY: the closure makes only a system call.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &one)?)) };
    assert!(output(&mut command).contains("cores    1 usable (affinity 1, quota "));
    let info = json(&mut command);
    assert_eq!(
        [&info["cores"]["usable"], &info["cores"]["allowed"]],
        [1, 1]
    );
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        assert!(info["simd"].as_str().unwrap().starts_with("AVX"));
    }
}

#[test]
fn it_says_why_there_is_no_mpi() {
    let info = json(roundel(&["info"]).env("ROUNDEL_MPI_LIBRARY", "/dev/null/libmpi.so"));
    let why = info["mpi"]["error"].as_str().unwrap();
    assert!(
        why.contains("ROUNDEL_MPI_LIBRARY is /dev/null/libmpi.so"),
        "{why}"
    );
}

/// The folder of the libraries beside the first `mpiexec` on the path, which CI must have.
fn mpi_folder() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap();
    let mut folders = std::env::split_paths(&path).filter(|it| it.join("mpiexec").exists());
    let folder = folders.next().map(|it| it.join("../lib"));
    assert!(folder.is_some() || std::env::var_os("CI").is_none());
    folder.filter(|it| it.join("libmpi_abi.so.1").exists() && cfg!(target_arch = "x86_64"))
}

#[test]
fn it_finds_the_library_under_the_name_that_mpich_5_0_1_gives_it() {
    let Some(real) = mpi_folder() else {
        return eprintln!("skipped: there is no MPICH");
    };
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpich-5.0.1");
    let _ = fs::remove_dir_all(&home);
    for (name, target) in [
        ("lib/libmpi_abi.so.0", "libmpi_abi.so.1"),
        ("lib/mpich", "mpich"),
    ] {
        fs::create_dir_all(home.join("lib")).unwrap();
        std::os::unix::fs::symlink(real.join(target), home.join(name)).unwrap();
    }
    fs::create_dir(home.join("bin")).unwrap();
    fs::write(home.join("bin/mpiexec"), "").unwrap();
    let mpi = &json(roundel(&["info"]).env("PATH", home.join("bin")))["mpi"];
    assert!(
        mpi["error"].is_null() && mpi.to_string().contains("libmpi_abi.so.0"),
        "{mpi}"
    );
}

#[test]
fn it_does_not_take_mpich_for_a_job_of_open_mpi() {
    if mpi_folder().is_none() {
        return eprintln!("skipped: there is no MPICH");
    }
    let mpi = &json(roundel(&["info"]).env("OMPI_COMM_WORLD_RANK", "0"))["mpi"];
    let why = mpi["error"].as_str().unwrap();
    assert!(why.contains("Open MPI started the job, but it is"), "{why}");
}

#[test]
fn it_counts_the_gpus() {
    cuda_stand_in::run(|| assert_eq!(json(&mut roundel(&["info"]))["cuda"]["devices"], 2));
}
