//! Two threads that count as two hosts.

use std::sync::{Barrier, Mutex, OnceLock};
use std::thread;

use roundel::__private::network::{Network, Packet, Port};
use roundel::__private::prelude::*;
use roundel::{Communicator, Reduce, Result};

use crate::harness::{own_trace, stage, until_written};

static PORTS: [OnceLock<Port>; 2] = [const { OnceLock::new() }; 2];

struct Direct;

impl Network for Direct {
    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        let port = PORTS[to].wait();
        let mut room = port.room(packet.len());
        room[..packet.len()].copy_from_slice(&packet);
        port.deliver(room);
        Ok(())
    }
}

fn join(rank: usize) -> Result<Communicator> {
    static BOARD: Mutex<[Vec<u8>; 2]> = Mutex::new([Vec::new(), Vec::new()]);
    static MEETING: Barrier = Barrier::new(2);
    let all_gather = |own: &[u8], all: &mut [u8]| {
        BOARD.lock().unwrap()[rank] = own.to_vec();
        MEETING.wait();
        all.copy_from_slice(&BOARD.lock().unwrap().concat());
        MEETING.wait();
        Ok(())
    };
    let connect = |port| {
        PORTS[rank].get_or_init(|| port);
        Ok(Box::new(Direct) as Box<dyn Network>)
    };
    (Communicator::builder().host_label(rank as u64)).join_hosts(rank, 2, all_gather, connect)
}

#[test]
fn a_collective_shows_its_wait_for_other_hosts() {
    let stage = stage(|_| {
        let reduce = |comm: Communicator| comm.all_reduce(&mut [1u8], Reduce::Max);
        let early = thread::spawn(move || reduce(join(0)?));
        let late = join(1)?;
        until_written(&own_trace(), "wait for other hosts", 1);
        reduce(late).and(early.join().unwrap())
    });
    let trace = stage.run(0);
    let wait = trace.named("wait for other hosts")[0];
    assert_eq!(wait.args["rank"], 0);
    assert_eq!(trace.parent(wait).name, "all-reduce");
    assert!(trace.unended().is_empty());
}
