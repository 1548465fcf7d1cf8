//! Runs parts of a test in processes of their own.
//!
//! Forking a program that has threads is not safe, so a child is this program again, told to run
//! the same test. It skips the scenes before its own, plays its part, and exits.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use std::{env, thread};

use roundel::collective::{Communicator, JobId};
use roundel::{Result, WaitPolicy};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::tools::{descriptors, eventually};

const PART: &str = "ROUNDEL_TEST_PART";
/// Sets what a child says apart from the output of the test runner.
const CUE: &str = "cue: ";
/// Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// What a child is to be.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) job: JobId,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Part {
    pub(crate) fn try_join(self, policy: WaitPolicy) -> Result<Communicator> {
        let options = Communicator::builder().wait_policy(policy);
        options.join(self.job, self.rank, self.size)
    }

    pub(crate) fn join(self) -> Communicator {
        self.try_join(patient()).unwrap()
    }
}

pub(crate) fn patient() -> WaitPolicy {
    WaitPolicy::default().fail_after(PATIENCE)
}

/// In a child, gives the director a line.
pub(crate) fn say(line: impl std::fmt::Display) {
    println!("{CUE}{line}");
}

/// In a child, waits for [`Child::resume`]. Exits if the director has gone.
pub(crate) fn pause() {
    if std::io::stdin().read_line(&mut String::new()).unwrap() == 0 {
        process::exit(1);
    }
}

/// Runs `direct` here, and `play` in each child that it starts.
pub(crate) fn scene(play: impl FnOnce(Part), direct: impl FnOnce(&Stage)) {
    thread_local!(static SCENES: Cell<usize> = const { Cell::new(0) });
    let scene = SCENES.replace(SCENES.get() + 1);
    let Ok(part) = env::var(PART) else {
        let job = JobId::random().unwrap();
        return direct(&Stage { scene, job });
    };
    let [own_scene, job, rank, size] = part.split(' ').collect::<Vec<_>>()[..] else {
        panic!("bad {PART}: {part}");
    };
    if own_scene == scene.to_string() {
        play(Part {
            job: job.parse().unwrap(),
            rank: rank.parse().unwrap(),
            size: size.parse().unwrap(),
        });
        say("done");
        process::exit(0);
    }
}

/// A scene in which `size` ranks run to their end.
pub(crate) fn ensemble(size: usize, play: impl FnOnce(Part)) {
    scene(play, |stage| finish(stage.start_all(size)));
}

pub(crate) fn finish(children: impl IntoIterator<Item = Child>) {
    children.into_iter().for_each(Child::finish);
}

/// An emulated program can start itself only through the emulator.
fn this_program() -> Command {
    let program = env::current_exe().unwrap();
    match env::var_os("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER") {
        Some(emulator) if cfg!(target_arch = "aarch64") => {
            let mut command = Command::new(emulator);
            command.arg(program);
            command
        }
        _ => Command::new(program),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Stage {
    scene: usize,
    pub(crate) job: JobId,
}

impl Stage {
    pub(crate) fn with_new_job(self) -> Self {
        let job = JobId::random().unwrap();
        Self { job, ..self }
    }

    pub(crate) fn command(&self, rank: usize, size: usize) -> Command {
        let test = thread::current().name().unwrap().to_owned();
        let mut command = this_program();
        command.args(["--exact", &test, "--nocapture", "--include-ignored"]);
        command.env(PART, format!("{} {} {rank} {size}", self.scene, self.job));
        command
    }

    pub(crate) fn start(&self, rank: usize, size: usize) -> Child {
        Child::start(&mut self.command(rank, size))
    }

    pub(crate) fn start_all(&self, size: usize) -> Vec<Child> {
        (0..size).map(|rank| self.start(rank, size)).collect()
    }
}

/// Killed when dropped.
pub(crate) struct Child {
    process: process::Child,
    lines: Receiver<String>,
}

impl Child {
    pub(crate) fn start(command: &mut Command) -> Self {
        let die_with_parent = || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                Signal::KILL,
            ))?)
        };
        // SAFETY: that is one system call.
        unsafe { command.pre_exec(die_with_parent) };
        let mut process = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap();
        let (output, (heard, lines)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                match line.split_once(CUE) {
                    Some((_, cue)) => drop(heard.send(cue.to_owned())),
                    // The test's runner shows this if the test fails. A launcher reports a crash here.
                    None => println!("child: {line}"),
                }
            }
        });
        Self { process, lines }
    }

    /// The next line that it says.
    #[track_caller]
    pub(crate) fn hear(&self) -> String {
        (self.lines.recv_timeout(2 * PATIENCE)).expect("the child said no more")
    }

    #[track_caller]
    pub(crate) fn expect(&self, line: &str) {
        assert_eq!(self.hear(), line);
    }

    pub(crate) fn resume(&self) {
        writeln!(self.process.stdin.as_ref().unwrap()).unwrap();
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    /// Waits until rank 0 has let it in, or if it is rank 0, until it is listening.
    pub(crate) fn wait_until_admitted(&self) {
        eventually(|| !descriptors(self.id(), "roundel-heap").is_empty());
    }

    fn signal(&self, signal: Signal, outcome: WaitIdOptions) {
        let pid = Pid::from_child(&self.process);
        kill_process(pid, signal).unwrap();
        waitid(WaitId::Pid(pid), outcome | WaitIdOptions::NOWAIT).unwrap();
    }

    /// Returns once it is dead, and leaves its pipes open.
    pub(crate) fn kill(&self) {
        self.signal(Signal::KILL, WaitIdOptions::EXITED);
    }

    pub(crate) fn stop(&self) {
        self.signal(Signal::STOP, WaitIdOptions::STOPPED);
    }

    pub(crate) fn wake(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// Waits until it has ended, however that is.
    pub(crate) fn wait_for_end(mut self) {
        eventually(|| self.process.try_wait().unwrap().is_some());
    }

    /// Checks that it plays its part to the end.
    #[track_caller]
    pub(crate) fn finish(mut self) {
        while self.hear() != "done" {}
        // `wait` would close it, and MPICH's mpiexec can die of SIGPIPE as it passes that on.
        let _input = self.process.stdin.take();
        let status = self.process.wait().unwrap();
        if !status.success() {
            // Its last words come first.
            while self.lines.recv_timeout(PATIENCE).is_ok() {}
            panic!("the child ended with {status}");
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
