//! Where rank 0 hears from processes that want to join, for as long as the job lasts.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net;

use super::file::cannot;
use super::handshake::{has_ended, readable};
use super::wire::{Hello, Message, SOCKET_FLAGS, Socket};
use crate::collective::op::rank::MAX_PROCESSES;
use crate::{Error, ErrorKind, Result};

/// The most connections that may be open without having spoken. A guest that is dropped to make
/// room comes again.
const MAX_SILENT: usize = 64;

/// How long the door of a join that has failed stays open. Every guest that is already trying comes
/// several times in this.
const LINGER: Duration = Duration::from_millis(300);

pub(crate) struct Door {
    listener: Socket,
    host: Hello,
    silent: VecDeque<Socket>,
}

/// A process of the right user, version and job.
pub(crate) struct Caller {
    pub(crate) socket: Socket,
    pub(crate) hello: Hello,
    pub(crate) process: OwnedFd,
}

impl Caller {
    pub(crate) fn refuse_as_duplicate(self) {
        let rank = self.hello.rank();
        let message = format!("refused: another process has joined as rank {rank}");
        (self.socket)
            .send_failure(&Error::new(ErrorKind::InvalidState, message).with_ranks([rank]));
    }
}

impl Door {
    /// `None` if another process has the door of this job.
    pub(crate) fn open(host: &Hello) -> Result<Option<Self>> {
        let (listener, failed) = (Socket::new()?, cannot("listen for the other ranks"));
        match net::bind(&listener, &host.address()) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound.map_err(&failed)?,
        }
        net::listen(&listener, MAX_PROCESSES as i32).map_err(&failed)?;
        Ok(Some(Self {
            listener,
            host: *host,
            silent: VecDeque::new(),
        }))
    }

    /// One of these is readable when there is something to [answer](Self::answer).
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.silent.iter().chain([&self.listener]).map(AsFd::as_fd)
    }

    /// Takes one new connection and any greetings that have come. Refuses those that do not belong.
    pub(crate) fn answer(&mut self) -> Result<Vec<Caller>> {
        self.accept()?;
        let mut callers = Vec::new();
        for socket in std::mem::take(&mut self.silent) {
            match socket.receive() {
                Ok(None) => self.silent.push_back(socket),
                Ok(Some((Message::Hello(hello), mut descriptors))) => {
                    match (self.check(&hello), descriptors.pop()) {
                        (Err(reason), _) => socket.send_failure(&reason),
                        (Ok(()), Some(process)) => callers.push(Caller {
                            socket,
                            hello,
                            process,
                        }),
                        (Ok(()), None) => {}
                    }
                }
                // This process is short of something, which is no fault of the caller's.
                Err(cause) if cause.kind() != ErrorKind::InvalidState => {
                    socket.send_failure(&cause.clone().context("rank 0 failed").with_ranks([0]));
                    return Err(cause);
                }
                _ => {}
            }
        }
        Ok(callers)
    }

    fn accept(&mut self) -> Result<()> {
        let socket = match net::accept_with(&self.listener, SOCKET_FLAGS) {
            Ok(socket) => Socket(socket),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Ok(()),
            Err(errno) => return Err(cannot("accept another rank")(errno)),
        };
        match socket.check_user() {
            Ok(()) => self.silent.push_back(socket),
            Err(reason) => socket.send_failure(&reason),
        }
        if self.silent.len() > MAX_SILENT {
            self.silent.pop_front();
        }
        Ok(())
    }

    fn check(&self, caller: &Hello) -> Result<()> {
        let host = &self.host;
        let reason = if caller.version != host.version {
            let (ours, theirs) = (host.version, caller.version);
            format!(
                "the job has layout version {ours} and this process {theirs}: use one build of Roundel"
            )
        } else if caller.job != host.job {
            "another job is at the address of this one".to_owned()
        } else if caller.size() != host.size() || caller.rank() >= host.size() {
            format!(
                "the job has {} ranks, and this process expects {}",
                host.size(),
                caller.size()
            )
        } else {
            return Ok(());
        };
        Err(Error::new(
            ErrorKind::Mismatch,
            format!("refused: {reason}"),
        ))
    }

    /// Gives `cause` to the `absent` ranks if they come soon, to spare them a wait for a timeout.
    pub(crate) fn tell_latecomers(mut self, cause: &Error, mut absent: usize) {
        let limit = Instant::now() + LINGER;
        while absent != 0 && Instant::now() < limit {
            let Ok(callers) = readable(self.descriptors(), Some(limit)).and_then(|_| self.answer())
            else {
                return;
            };
            for caller in callers {
                caller.socket.send_failure(cause);
                absent = absent.saturating_sub(1);
            }
        }
    }

    /// Answers once every rank is taken, by one of `processes`.
    pub(crate) fn turn_away(&mut self, processes: &[OwnedFd]) -> Result<()> {
        for caller in self.answer()? {
            // The next program of a rank's script has the same job id. With no answer it goes on
            // trying, until rank 0 has moved on too.
            if !has_ended(&processes[caller.hello.rank()])? {
                caller.refuse_as_duplicate();
            }
        }
        Ok(())
    }
}
