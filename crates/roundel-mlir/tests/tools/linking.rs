use std::collections::BTreeSet;

use super::*;

/// Compiles `sources` and links them with the library called `library`.
fn link(output: &Path, library: &str, sources: &[&dyn AsRef<std::ffi::OsStr>]) {
    run(Command::new("cc")
        .args(["-Wall", "-Werror", &format!("-I{CRATE}/include"), "-o"])
        .arg(output)
        .args(sources)
        .arg(built(library))
        .args(["-lpthread", "-ldl", "-lm"]));
}

fn c_source(name: &str) -> String {
    format!("{CRATE}/tests/tools/{name}.c")
}

/// Compiles an MLIR program ahead of time.
fn executable(name: &str, library: &str, folder: &Path) -> (Program, PathBuf) {
    let program = Program::lower(name, folder);
    let [ir, object, executable] = ["ll", "o", "run"].map(|it| program.lowered.with_extension(it));
    let mut translate = Command::new("mlir-translate-22");
    let text = run(translate.arg("-mlir-to-llvmir").arg(&program.lowered)).0;
    std::fs::write(&ir, text.replace("@main(", "@compiled_main(")).unwrap();
    run(Command::new("opt-22")
        .arg("-O2")
        .arg(&ir)
        .arg("-o")
        .arg(&ir));
    let flags = ["-filetype=obj", "-relocation-model=pic", "-o"];
    run(Command::new("llc-22").arg(&ir).args(flags).arg(&object));
    link(&executable, library, &[&c_source("start"), &object]);
    (program, executable)
}

#[test]
fn the_library_exports_what_the_header_declares_and_nothing_else() {
    if !installed(&["nm"]) {
        return;
    }
    let header = std::fs::read_to_string(format!("{CRATE}/include/roundel_mlir.h")).unwrap();
    let words = header.split(|it: char| !it.is_alphanumeric());
    let mut declared: BTreeSet<&str> = words.filter(|it| it.starts_with("mlirAsync")).collect();
    assert_eq!(declared.len(), 23);
    let table = roundel_mlir::abi::symbols();
    assert_eq!(declared, table.iter().map(|&(name, _)| name).collect());
    if cfg!(feature = "engine-hooks") {
        declared.extend([
            "__mlir_execution_engine_init",
            "__mlir_execution_engine_destroy",
        ]);
    }
    let flags = ["--dynamic", "--defined-only", "--format=just-symbols"];
    let (exported, _) = run(Command::new("nm")
        .args(flags)
        .arg(built("libroundel_mlir.so")));
    assert_eq!(declared, exported.lines().collect());
}

#[test]
fn executables_run_and_exit_cleanly_with_either_library() {
    if !installed(&MLIR) {
        return;
    }
    for library in ["libroundel_mlir.a", "libroundel_mlir.so"] {
        for name in ["nested_wait", "outlives_main", "blocked_at_exit"] {
            let (program, executable) = executable(name, library, &scratch(library));
            program.check(&mut limited(executable));
        }
    }
}

#[test]
fn programs_that_count_references_leak_nothing_under_valgrind() {
    if !installed(&MLIR) || !installed(&["valgrind"]) {
        return;
    }
    for name in [
        "nested_wait",
        "large_value",
        "empty_group",
        "errors",
        "async_func",
        "outlives_main",
    ] {
        let (program, executable) = executable(name, "libroundel_mlir.so", &scratch("valgrind"));
        let flags = [
            "--quiet",
            "--leak-check=full",
            "--error-exitcode=9",
            "--fair-sched=yes",
        ];
        program.check(limited("valgrind").args(flags).arg(executable));
    }
}

/// These count no references, and so leak.
#[test]
fn tasks_that_are_set_aside_touch_only_their_own_memory_under_valgrind() {
    if !installed(&MLIR) || !installed(&["valgrind"]) {
        return;
    }
    for name in ["early_group", "early_then_absent"] {
        let (program, executable) = executable(name, "libroundel_mlir.so", &scratch("valgrind"));
        let flags = ["--quiet", "--error-exitcode=9", "--fair-sched=yes"];
        program.check(limited("valgrind").args(flags).arg(executable));
    }
}

/// 20,000 levels need 156 GiB of addresses for their stacks.
#[test]
fn recursion_goes_on_with_a_warning_when_no_more_stacks_can_be_mapped() {
    if !installed(&MLIR) || !installed(&["prlimit"]) {
        return;
    }
    let (program, executable) = executable("recursion", "libroundel_mlir.so", &scratch("stacks"));
    let mut confined = limited("prlimit");
    confined
        .arg(format!("--as={}", 32u64 << 30))
        .arg(executable);
    let (printed, complaints) = run(confined.env("ROUNDEL_THREADS", "2"));
    assert_eq!(printed.trim(), program.expected);
    assert_eq!(
        complaints.matches("no more stacks").count(),
        1,
        "{complaints}"
    );
}

#[test]
fn a_task_survives_the_unloading_of_its_library() {
    if !installed(&["cc"]) {
        return;
    }
    let [plugin, host] = ["plugin.so", "host"].map(|it| scratch("unload").join(it));
    run(Command::new("cc")
        .arg(c_source("host"))
        .arg("-ldl")
        .arg("-o")
        .arg(&host));
    for library in ["libroundel_mlir.a", "libroundel_mlir.so"] {
        link(
            &plugin,
            library,
            &[&"-shared", &"-fPIC", &c_source("plugin")],
        );
        assert_eq!(run(limited(&host).arg(&plugin)).0, "unloaded\nfinished\n");
    }
}

#[test]
fn the_environment_sets_the_pools_size_and_a_bad_setting_is_reported() {
    if !installed(&["cc", "taskset"]) {
        return;
    }
    let report = scratch("report").join("report");
    link(&report, "libroundel_mlir.so", &[&c_source("report")]);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status
        .split("Cpus_allowed_list:")
        .nth(1)
        .unwrap()
        .trim_start();
    let core = allowed
        .split(|it: char| !it.is_ascii_digit())
        .next()
        .unwrap();
    for (setting, workers) in [
        ("5", 5),
        (" 3 ", 3),
        ("", 1),
        ("0", 1),
        ("many", 1),
        ("99999", 1),
    ] {
        let mut on_one_core = limited("taskset");
        on_one_core.args(["-c", core]).arg(&report);
        let (printed, complaint) = run(on_one_core.env("ROUNDEL_THREADS", setting));
        assert_eq!(printed, format!("{workers}\nCurrent thread id: 1\n"));
        let bad = workers == 1 && !setting.is_empty();
        assert_eq!(complaint.contains("ROUNDEL_THREADS"), bad, "{complaint}");
    }
}
