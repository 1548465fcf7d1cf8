//! The side of a join of every rank but 0.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net;

use super::file::{File, cannot};
use super::handshake::{Joiner, Parts, died};
use super::wire::{Message, Socket, out_of_turn};
use crate::Result;

/// Nothing announces a new socket, so a guest tries again and again, at most this far apart.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(crate) fn join<T>(joiner: &mut Joiner<T>, process: &OwnedFd) -> Result<T> {
    let (socket, gifts) = loop {
        if let Some(welcome) = knock(joiner, process)? {
            break welcome;
        }
    };
    stay(joiner, &socket, gifts).inspect_err(|cause| socket.send_failure(&joiner.for_others(cause)))
}

/// Asks once to be let in. Returns what came with the welcome, or after a pause, that nobody answered.
pub(crate) fn knock<T>(
    joiner: &mut Joiner<T>,
    process: &OwnedFd,
) -> Result<Option<(Socket, Vec<OwnedFd>)>> {
    let socket = Socket::new()?;
    match net::connect(&socket, &joiner.hello.address()) {
        Ok(()) => {
            let answer = greet(joiner, &socket, process);
            // The host may have admitted this process already, and must not think that it died.
            let tell = |cause: &_| socket.send_failure(&joiner.for_others(cause));
            if let Some(gifts) = answer.inspect_err(tell)? {
                return Ok(Some((socket, gifts)));
            }
        }
        Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => {}
        Err(errno) => return Err(cannot("connect to rank 0")(errno)),
    }
    let pause = (joiner.began.elapsed() / 4).clamp(Duration::from_micros(200), LONGEST_PAUSE);
    joiner.wait(std::iter::empty(), Some(Instant::now() + pause), None)?;
    Ok(None)
}

fn greet<T>(
    joiner: &mut Joiner<T>,
    socket: &Socket,
    process: &OwnedFd,
) -> Result<Option<Vec<OwnedFd>>> {
    socket.check_user()?;
    socket.send(&Message::Hello(joiner.hello), &[process.as_fd()])?;
    loop {
        match socket.receive()? {
            Some((Message::Welcome, gifts)) => return Ok(Some(gifts)),
            Some((Message::Failed(reason), _)) => return Err(reason),
            Some((Message::Closed, _)) => return Ok(None),
            Some(_) => return Err(out_of_turn()),
            None => joiner.wait([socket.as_fd()].into_iter(), None, None)?,
        };
    }
}

/// All that follows the welcome.
fn stay<T>(joiner: &mut Joiner<T>, socket: &Socket, gifts: Vec<OwnedFd>) -> Result<T> {
    let size = joiner.hello.size();
    let [file, heap, host] = <[_; 3]>::try_from(gifts).map_err(|_| out_of_turn())?;
    let files = [File::adopt(file)?, File::adopt(heap)?];
    let next = |joiner: &mut Joiner<T>| {
        let mut host_ended = false;
        loop {
            match socket.receive()? {
                Some((Message::Failed(cause), _)) => return Err(cause),
                Some((Message::Closed, _)) => return Err(died(0)),
                Some(message) => return Ok(message),
                None if host_ended => return Err(died(0)),
                None => {
                    let watched = [host.as_fd(), socket.as_fd()].into_iter();
                    host_ended = joiner.wait(watched, None, Some(&files[0]))?[0];
                }
            }
        }
    };

    let mut processes = Vec::new();
    let shares_cores = loop {
        let (Message::Roster { shares_cores }, more) = next(joiner)? else {
            return Err(out_of_turn());
        };
        processes.extend(more);
        if processes.len() >= size {
            break shares_cores;
        }
    };
    let entered = (joiner.enter)(Parts {
        files: files.clone(),
        processes: processes.drain(..size).collect(),
        shares_cores,
        door: None,
    })?;
    socket.send(&Message::Ready, &[])?;
    let outcome = next(joiner).and_then(|(message, _)| match message {
        Message::Go => Ok(()),
        _ => Err(out_of_turn()),
    });
    // The host may have stopped listening, and be starting the job with this rank in it.
    outcome.inspect_err(|cause| (joiner.call_off)(&entered, joiner.for_others(cause)))?;
    Ok(entered)
}
