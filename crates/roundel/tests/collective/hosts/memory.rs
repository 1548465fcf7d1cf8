//! Hosts that are sets of threads, joined by a network in memory that can be watched and cut.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex, OnceLock};

use roundel::__private::network::{Activity, Network, Packet, Port};
use roundel::__private::prelude::*;
use roundel::collective::{Communicator, CommunicatorBuilder};
use roundel::{Result, WaitPolicy};

use crate::conformance::World;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// The sender's thread delivers, into memory longer than the packet.
    Immediate,
    /// Each poll delivers one packet, and the peers take turns, so that some overtake others.
    Polled,
}

#[derive(Default)]
pub(super) struct Process {
    pub(super) port: OnceLock<Port>,
    /// From each peer.
    queues: Mutex<VecDeque<(usize, VecDeque<Packet>)>>,
    polling: Mutex<()>,
    /// While set, what it sends and is sent is lost.
    pub(super) cut: AtomicBool,
    pub(super) bytes_sent: AtomicUsize,
    pub(super) packets_sent: AtomicUsize,
}

/// Gives any number that stands for a rank's host.
pub(super) type Placement = fn(usize) -> usize;

pub(super) struct Hosts {
    place: Placement,
    mode: Mode,
    pub(super) options: CommunicatorBuilder,
}

/// Where the ranks exchange a few bytes as they join.
pub(super) struct Meeting(Mutex<Vec<Vec<u8>>>, Barrier);

impl Meeting {
    pub(super) fn new(size: usize) -> Self {
        Self(Mutex::new(vec![Vec::new(); size]), Barrier::new(size))
    }

    pub(super) fn all_gather(&self, rank: usize, own: &[u8], all: &mut [u8]) -> Result<()> {
        let Self(board, barrier) = self;
        board.lock().unwrap()[rank] = own.to_vec();
        barrier.wait();
        all.copy_from_slice(&board.lock().unwrap().concat());
        barrier.wait();
        Ok(())
    }
}

struct Wire {
    rank: usize,
    mode: Mode,
    processes: Arc<[Process]>,
}

fn deliver(process: &Process, packet: &Packet, room: usize) {
    let port = process.port.get().unwrap();
    let mut room = port.room(room);
    room[..packet.len()].copy_from_slice(packet);
    port.deliver(room);
}

impl Network for Wire {
    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        let (own, peer) = (&self.processes[self.rank], &self.processes[to]);
        own.bytes_sent.fetch_add(packet.len(), SeqCst);
        own.packets_sent.fetch_add(1, SeqCst);
        if own.cut.load(SeqCst) || peer.cut.load(SeqCst) {
            return Ok(());
        }
        if self.mode == Mode::Immediate {
            deliver(peer, &packet, Port::MAX_PACKET);
            return Ok(());
        }
        let mut queues = peer.queues.lock().unwrap();
        match queues.iter_mut().find(|(from, _)| *from == self.rank) {
            Some((_, queue)) => queue.push_back(packet),
            None => queues.push_front((self.rank, [packet].into())),
        }
        Ok(())
    }

    /// Short ones make small calls take every rail.
    fn best_packet(&self) -> usize {
        32 << 10
    }

    fn poll(&self) -> Activity {
        if self.mode == Mode::Immediate {
            return Activity::Automatic;
        }
        let own = &self.processes[self.rank];
        let Ok(_turn) = own.polling.try_lock() else {
            return Activity::Idle;
        };
        let mut queues = own.queues.lock().unwrap();
        let Some((from, mut queue)) = queues.pop_front() else {
            return Activity::Idle;
        };
        let packet = queue.pop_front().unwrap();
        queues.extend((!queue.is_empty()).then_some((from, queue)));
        drop(queues);
        deliver(own, &packet, packet.len());
        Activity::Moved
    }
}

impl Hosts {
    pub(super) fn new(place: Placement, mode: Mode) -> Self {
        Self {
            place,
            mode,
            options: Communicator::builder(),
        }
    }

    /// As [`World::run_with`], with every rank's end of the network at hand.
    pub(super) fn watch(
        &self,
        size: usize,
        policy: WaitPolicy,
        body: impl Fn(Communicator, &[Process]) + Sync,
    ) {
        let processes: Arc<[Process]> = (0..size).map(|_| Process::default()).collect();
        let meeting = Meeting::new(size);
        let rank = |rank: usize| {
            let all_gather = |own: &[u8], all: &mut [u8]| meeting.all_gather(rank, own, all);
            let connect = |port| {
                processes[rank].port.set(port).unwrap();
                let (mode, processes) = (self.mode, processes.clone());
                Ok(Box::new(Wire {
                    rank,
                    mode,
                    processes,
                }) as Box<dyn Network>)
            };
            let options = self.options.clone().wait_policy(policy.clone());
            let options = options.host_label((self.place)(rank) as u64);
            body(
                options.join_hosts(rank, size, all_gather, connect).unwrap(),
                &processes,
            );
        };
        std::thread::scope(|scope| {
            for number in 0..size {
                scope.spawn(move || rank(number));
            }
        });
    }
}

impl World for Hosts {
    fn run_with(&self, size: usize, policy: WaitPolicy, body: &(dyn Fn(Communicator) + Sync)) {
        self.watch(size, policy, |comm, _| body(comm));
    }
}
