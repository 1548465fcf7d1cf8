//! Runs a test in child processes, since a process has one driver and a fault lasts as long as it does.

use std::env;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use cudarc::driver::sys;

use crate::machine::VARIABLE;

/// Tells a child which of its test's runs it is.
const CHILD: &str = "CUDA_STAND_IN_CHILD";
/// How many seeds a test runs on, in place of [`DEFAULT_SEEDS`].
const SEEDS: &str = "CUDA_STAND_IN_SEEDS";
const DEFAULT_SEEDS: u64 = 4;
/// A child that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs the body of a `#[test]` on the stand-in, with two GPUs, once for each of several seeds.
pub fn run(test: impl FnOnce()) {
    Setup::stand_in().run(|_| test());
}

/// Whether this machine has a driver library of its own.
pub fn has_real_driver() -> bool {
    // SAFETY: loading the driver runs its initialisers, which ask nothing of the caller.
    unsafe { sys::is_culib_present() }
}

/// The driver that child processes get.
#[derive(Clone)]
pub struct Setup {
    /// The stand-in's first commands, or `None` for the machine's own driver.
    commands: Option<String>,
    runs: u64,
}

impl Setup {
    /// The stand-in, with two GPUs of 256 MiB and as much pinned memory.
    pub fn stand_in() -> Self {
        Self {
            commands: Some(String::new()),
            runs: env::var(SEEDS).map_or(DEFAULT_SEEDS, |count| count.parse().expect(SEEDS)),
        }
    }

    /// Whatever driver this machine has, or none, for one run.
    pub fn real() -> Self {
        Self {
            commands: None,
            runs: 1,
        }
    }

    /// Adds a command: `devices N`, `device-memory BYTES`, `pinned-memory BYTES`, or
    /// `fail FUNCTION SKIP COUNT ERROR` as in [`control::fail`](crate::control::fail).
    pub fn with(mut self, command: &str) -> Self {
        let commands = self
            .commands
            .as_mut()
            .expect("a real driver takes no commands");
        *commands += &format!("; {command}");
        self
    }

    /// Sets how many runs there are. Each has its number for a seed.
    pub fn runs(mut self, runs: u64) -> Self {
        self.runs = runs;
        self
    }

    /// Makes `command` load this driver.
    pub fn apply<'a>(&self, command: &'a mut Command, seed: u64) -> &'a mut Command {
        let Some(commands) = &self.commands else {
            // Streams that share a hardware queue hold each other up, and tests block one on purpose.
            return command.env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
        };
        let paths = [library_folder().clone()].into_iter().chain(library_path());
        command
            .env("LD_LIBRARY_PATH", env::join_paths(paths).unwrap())
            .env(VARIABLE, format!("seed {seed}{commands}"))
    }

    /// Runs the body of a `#[test]`, which gets the number of its run, in a process for each run.
    /// A test can make only one such call, and what comes before it runs in every process.
    pub fn run(&self, test: impl FnOnce(u64)) {
        self.each_child(test, |run, passed, output| {
            assert!(passed, "run {run} failed:\n{output}")
        });
    }

    /// As [`run`](Self::run), but the stand-in has to end every run with a message that starts so.
    pub fn catches(&self, violation: &str, test: impl FnOnce(u64)) {
        self.each_child(test, |run, _, output| {
            let caught = output.contains(&format!("CUDA stand-in: {violation}"));
            assert!(
                caught,
                "run {run} did not end with `{violation}`:\n{output}"
            );
        });
    }

    /// As [`run`](Self::run), for a test that [fails](crate::control::fail) a later call in each run.
    /// The runs end with the first in which that call is never made.
    pub fn sweep(&self, test: impl FnOnce(u64)) {
        const FIRED: &str = "a failure was injected";
        if let Some(run) = this_run() {
            test(run);
            if crate::control::count("injected") > 0 {
                println!("{FIRED}");
            }
            return;
        }
        let fired = (0..).take_while(|&run| {
            let (passed, output) = self.child(run);
            assert!(passed, "run {run} failed:\n{output}");
            output.contains(FIRED)
        });
        assert!(fired.count() > 0, "no failure was ever injected");
    }

    /// As [`run`](Self::run), but `judge` gets each run's number, whether it passed, and what it printed.
    pub fn each_child(&self, test: impl FnOnce(u64), mut judge: impl FnMut(u64, bool, &str)) {
        if let Some(run) = this_run() {
            return test(run);
        }
        for run in 0..self.runs {
            let (passed, output) = self.child(run);
            judge(run, passed, &output);
        }
    }

    /// Runs this thread's test in a child, and gives whether it passed and what it printed.
    fn child(&self, run: u64) -> (bool, String) {
        let thread = std::thread::current();
        let name = thread.name().expect("a test's thread has its name");
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([name, "--exact", "--nocapture", "--include-ignored"]);
        self.apply(command.env(CHILD, run.to_string()), run);
        let (succeeded, output) = complete(command);
        (succeeded && output.contains(" 1 passed"), output)
    }
}

/// The number of the run, if this process is a child.
fn this_run() -> Option<u64> {
    env::var(CHILD).ok().map(|run| run.parse().unwrap())
}

/// Runs a command to its end or for [`PATIENCE`], and gives whether it succeeded and all that it printed.
fn complete(mut command: Command) -> (bool, String) {
    let (mut reader, writer) = std::io::pipe().unwrap();
    command.stdout(writer.try_clone().unwrap()).stderr(writer);
    let mut child = command.spawn().unwrap();
    drop(command);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    let output = receiver.recv_timeout(PATIENCE).unwrap_or_else(|_| {
        child.kill().unwrap();
        receiver.recv().unwrap() + "\nit hung"
    });
    let status = child.wait().unwrap();
    (status.success(), format!("{output}\n{status}"))
}

fn library_path() -> Vec<PathBuf> {
    env::var_os("LD_LIBRARY_PATH").map_or(Vec::new(), |paths| env::split_paths(&paths).collect())
}

/// A folder in which `libcuda.so.1` is the stand-in, as Cargo built it for this test.
fn library_folder() -> &'static PathBuf {
    const BUILT: &str = "libcuda_stand_in.so";
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let test = env::current_exe().unwrap();
        // Cargo keeps the freshest copy in `deps`, beside the tests and near the examples.
        let mut folders = [test.parent().unwrap().join("../deps")]
            .into_iter()
            .chain(library_path());
        let built = folders
            .find(|folder| folder.join(BUILT).exists())
            .expect("the stand-in is built");
        let folder = built.join("cuda-stand-in");
        std::fs::create_dir_all(&folder).unwrap();
        // The tests make their own calls through cudarc, which looks for the second name first.
        for name in ["libcuda.so.1", "libcuda.so"] {
            match std::os::unix::fs::symlink(format!("../{BUILT}"), folder.join(name)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => panic!("{error}"),
                _ => {}
            }
        }
        folder
    })
}
