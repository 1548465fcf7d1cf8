//! Rank 0's side of a join.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::door::{Caller, Door};
use super::file::File;
use super::handshake::{Joiner, Parts, Stage, died};
use super::limits::core_quota;
use super::wire::{Cpus, MAX_DESCRIPTORS, Message, Socket, out_of_turn};
use crate::{Error, Result};

struct Listener<'a, 'b, T> {
    joiner: &'a mut Joiner<'b, T>,
    files: [Arc<File>; 2],
    guests: BTreeMap<usize, Socket>,
    /// Those that any rank may run on. A launcher binds each rank to a few.
    cpus: Cpus,
}

pub(crate) fn join<T>(joiner: &mut Joiner<T>, mut door: Door, process: OwnedFd) -> Result<T> {
    let size = joiner.hello.size();
    let mut listener = Listener {
        files: [Stage::new_file()?, File::new("roundel-heap")?],
        guests: BTreeMap::new(),
        cpus: joiner.hello.cpus,
        joiner,
    };
    match listener.gather(&mut door, process) {
        Ok(processes) => {
            (listener.start(door, processes)).inspect_err(|cause| listener.call_off(cause))
        }
        Err(cause) => {
            listener.call_off(&cause);
            let (for_others, absent) = (
                listener.joiner.for_others(&cause),
                size - 1 - listener.guests.len(),
            );
            // The door may need the descriptors that this frees.
            drop(listener);
            door.tell_latecomers(&for_others, absent);
            Err(cause)
        }
    }
}

impl<T> Listener<'_, '_, T> {
    fn call_off(&self, cause: &Error) {
        let cause = self.joiner.for_others(cause);
        (self.guests.values()).for_each(|guest| guest.send_failure(&cause));
    }

    /// Takes every rank from its admission to the start of the job.
    fn start(&mut self, door: Door, processes: Arc<[OwnedFd]>) -> Result<T> {
        let cpus = self
            .cpus
            .iter()
            .map(|bits| bits.count_ones() as usize)
            .sum();
        let shares_cores = processes.len() > core_quota().unwrap_or(usize::MAX).min(cpus);

        let entered = (self.joiner.enter)(Parts {
            files: self.files.clone(),
            processes: processes.clone(),
            shares_cores,
            door: Some(door),
        })?;
        let roster: Vec<_> = processes.iter().map(AsFd::as_fd).collect();
        for (rank, guest) in &self.guests {
            for part in roster.chunks(MAX_DESCRIPTORS) {
                guest.send(&Message::Roster { shares_cores }, part)?;
            }
            while !Stage::Ready.ranks_in(&self.files[0]).contains(rank) {
                let sockets = self.guests.values().map(AsFd::as_fd);
                let watched = sockets.chain(roster[1..].iter().copied());
                let ready = self.joiner.wait(watched, None, Some(&self.files[0]))?;
                self.hear_guests(&ready)?;
            }
        }
        (self.guests.values()).try_for_each(|guest| guest.send(&Message::Go, &[]))?;
        Ok(entered)
    }

    /// Admits every rank, and returns their pidfds.
    fn gather(&mut self, door: &mut Door, own: OwnedFd) -> Result<Arc<[OwnedFd]>> {
        let mut processes = BTreeMap::<usize, OwnedFd>::new();
        while 1 + self.guests.len() < self.joiner.hello.size() {
            let sockets = self.guests.values().map(AsFd::as_fd);
            let watched =
                (sockets.chain(processes.values().map(AsFd::as_fd))).chain(door.descriptors());
            let ready = self.joiner.wait(watched, None, Some(&self.files[0]))?;
            self.hear_guests(&ready)?;
            for caller in door.answer()? {
                let rank = caller.hello.rank();
                if rank == 0 || self.guests.contains_key(&rank) {
                    caller.refuse_as_duplicate();
                } else {
                    processes.insert(rank, self.admit(caller, &own)?);
                }
            }
        }
        Ok([own].into_iter().chain(processes.into_values()).collect())
    }

    fn admit(&mut self, caller: Caller, own: &OwnedFd) -> Result<OwnedFd> {
        let rank = caller.hello.rank();
        for (all, more) in self.cpus.iter_mut().zip(caller.hello.cpus) {
            *all |= more;
        }
        Stage::Admitted.set(rank, &self.files[0])?;
        let gifts = [self.files[0].as_fd(), self.files[1].as_fd(), own.as_fd()];
        let guest = self.guests.entry(rank).or_insert(caller.socket);
        guest.send(&Message::Welcome, &gifts)?;
        Ok(caller.process)
    }

    /// `ready` has a flag for each guest's socket, and then one for each guest's pidfd.
    fn hear_guests(&self, ready: &[bool]) -> Result<()> {
        let (spoke, ended) = ready.split_at(self.guests.len());
        for (index, (&rank, guest)) in self.guests.iter().enumerate() {
            if !spoke[index] && !ended[index] {
                continue;
            }
            match guest.receive()? {
                Some((Message::Ready, _)) => Stage::Ready.set(rank, &self.files[0])?,
                Some((Message::Failed(cause), _)) => return Err(cause),
                Some((Message::Closed, _)) | None => return Err(died(rank)),
                Some(_) => return Err(out_of_turn().with_ranks([rank])),
            }
        }
        Ok(())
    }
}
