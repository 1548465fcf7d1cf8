//! The supervisor's workers. Ranks never run in the supervisor, so it outlives a hang or a crash.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use roundel::collective::JobId;
use rustix::process::{Pid, Signal, kill_process};

use crate::census::Census;
use crate::plan::{Harm, PATIENCE, Plan, Transport};
use crate::report::{Order, Reply, Report, write_line};

/// A worker that is silent for this long has hung.
const HANG: Duration = PATIENCE.saturating_mul(3);

struct Worker {
    child: Child,
    replies: Receiver<Reply>,
}

/// An emulated program can start itself only through the emulator.
fn this_program() -> std::io::Result<Command> {
    match std::env::var_os("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER") {
        Some(emulator) if cfg!(target_arch = "aarch64") => {
            let mut command = Command::new(emulator);
            command.arg(std::env::current_exe()?);
            Ok(command)
        }
        _ => Ok(Command::new("/proc/self/exe")),
    }
}

impl Worker {
    fn start(is_soak: bool) -> std::io::Result<Self> {
        let mut command = this_program()?;
        command
            .arg("worker")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        if is_soak {
            // Otherwise glibc keeps as much in each arena as the largest call so far has needed.
            command.env("MALLOC_TRIM_THRESHOLD_", "1048576");
        }
        let mut child = command.spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("a pipe")).lines();
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || {
            let mut replies = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            replies.try_for_each(|reply| sender.send(reply))
        });
        Ok(Self { child, replies })
    }

    fn tell(&mut self, order: &Order) -> Result<(), String> {
        let pipe = self.child.stdin.as_mut().expect("a pipe");
        write_line(pipe, order).map_err(|error| format!("a worker has gone: {error}"))
    }

    /// The next reply, or none if the worker has died.
    fn hear(&self, limit: Duration) -> Result<Option<Reply>, String> {
        match self.replies.recv_timeout(limit) {
            Ok(reply) => Ok(Some(reply)),
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => Err(format!("a hang: no word for {limit:?}")),
        }
    }

    fn clear(&mut self) -> Result<(), String> {
        self.tell(&Order::Clear)?;
        match self.hear(HANG)? {
            Some(Reply::Cleared(outcome)) => outcome,
            _ => Err("a worker crashed after its program".to_owned()),
        }
    }

    /// Waits until it has stopped itself, and lets it go on.
    fn resume(&self) -> Result<(), String> {
        let (path, deadline) = (
            format!("/proc/{}/stat", self.child.id()),
            Instant::now() + HANG,
        );
        while !std::fs::read_to_string(&path).is_ok_and(|stat| stat.contains(") T ")) {
            if Instant::now() > deadline {
                return Err("a hang: the victim never came to its fault".to_owned());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        kill_process(Pid::from_child(&self.child), Signal::CONT).map_err(|error| error.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail only if it has been reaped.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[derive(Default)]
pub(crate) struct Crew(Vec<Worker>);

impl Crew {
    /// Runs a program, and checks that it ends and leaves nothing. A soak's samples, one from each
    /// process, go to `watch`.
    pub(crate) fn run(
        &mut self,
        plan: &Plan,
        mut watch: impl FnMut(&[Census]),
    ) -> Result<Vec<Report>, String> {
        let count = plan.processes();
        while self.0.len() < count {
            let mut worker = Worker::start(plan.soak.is_some())
                .map_err(|error| format!("no worker: {error}"))?;
            // Its start must not count against a short wait limit.
            worker.clear()?;
            self.0.push(worker);
        }
        let job = || JobId::random().expect("random bytes").to_bytes();
        let jobs = [job(), job()];
        for (rank, worker) in self.0[..count].iter_mut().enumerate() {
            let plan = *plan;
            worker.tell(&Order::Run { plan, rank, jobs })?;
        }

        let victim = |harm| {
            plan.victim_of(harm)
                .filter(|_| plan.transport == Transport::Processes)
        };
        let (stopped, killed) = (victim(Harm::Stop), victim(Harm::Kill));
        let limit = HANG + plan.soak.map_or(Duration::ZERO, |(_, interval)| interval);
        let mut running: Vec<usize> = (0..count).filter(|&rank| Some(rank) != stopped).collect();
        let (mut asleep, mut reports) = (stopped, Vec::new());
        while !running.is_empty() {
            let mut samples = Vec::new();
            for rank in std::mem::take(&mut running) {
                match self.0[rank].hear(limit)? {
                    Some(Reply::Sample(census)) => {
                        samples.push(census);
                        running.push(rank);
                    }
                    Some(Reply::Ran(more)) => reports.extend(more),
                    None if Some(rank) == killed => {}
                    _ => {
                        return Err(format!(
                            "worker {rank} crashed: {:?}",
                            self.0[rank].child.wait()
                        ));
                    }
                }
            }
            if samples.len() == count {
                watch(&samples);
            }
            if let Some(rank) = asleep.take_if(|_| running.is_empty()) {
                self.0[rank].resume()?;
                running.push(rank);
            }
        }

        killed.map(|rank| self.0.remove(rank));
        for worker in &mut self.0[..count - usize::from(killed.is_some())] {
            worker.clear()?;
        }
        Ok(reports)
    }
}
