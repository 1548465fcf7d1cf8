use super::*;

fn runner(program: &Program) -> Command {
    let (utilities, ours) = (runner_utilities(), built("libroundel_mlir.so"));
    let mut command = limited("mlir-runner-22");
    command
        .arg(&program.lowered)
        .args(["-O3", "-e", "main", "-entry-point-result=void"])
        .arg(format!(
            "-shared-libs={},{}",
            utilities.display(),
            ours.display()
        ));
    command
}

fn runs_with_1_2_and_8_workers(name: &str) {
    if !installed(&MLIR) {
        return;
    }
    let program = Program::lower(name, &scratch("runner"));
    for workers in ["1", "2", "8"] {
        program.check(runner(&program).env("ROUNDEL_THREADS", workers));
    }
}

/// Its one task is still running when `main` returns.
#[test]
#[cfg(feature = "engine-hooks")]
fn the_trace_has_a_task_that_outlives_main() {
    if !installed(&MLIR) {
        return;
    }
    let folder = scratch("trace");
    let (program, path) = (
        Program::lower("outlives_main", &folder),
        folder.join("trace.json"),
    );
    let _ = std::fs::remove_file(&path);
    program.check(runner(&program).env("ROUNDEL_TRACE", &path));
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let tasks: Vec<_> = events
        .iter()
        .filter(|event| event["cat"] == "task")
        .collect();
    assert_eq!(
        tasks.iter().map(|it| &it["ph"]).collect::<Vec<_>>(),
        ["B", "E"]
    );
    let [start, end] = [0, 1].map(|index| tasks[index]["ts"].as_f64().unwrap());
    assert!(end - start >= 200_000.0, "it sleeps for 0.2 s: {tasks:?}");
}

macro_rules! programs {
    ($($(#[$attribute:meta])* $name:ident)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            runs_with_1_2_and_8_workers(stringify!($name));
        }
    )*};
}

programs! {
    async_func compute_bound deep_chain empty_group errors fanout large_value nested_wait
    parallel_for recursion recursion_async_func recursion_suspended roundtrip stacked_wait
    early_token early_value early_group early_from_below early_then_busy early_then_absent
    wrong_token
    #[cfg(feature = "engine-hooks")] blocked_at_exit
    #[cfg(feature = "engine-hooks")] outlives_main
}
