//! Threads that count as several hosts, so that the algorithms between hosts run on one machine.

use std::sync::{Arc, Barrier, Mutex, OnceLock};

use roundel::__private::network::{Network, Packet, Port};
use roundel::__private::prelude::*;
use roundel::Result;
use roundel::collective::{Communicator, CommunicatorBuilder};

/// Delivers on the sender's thread.
#[derive(Clone)]
struct Ports(Arc<[OnceLock<Port>]>);

impl Network for Ports {
    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        if let Some(port) = self.0[to].get() {
            let mut room = port.room(packet.len());
            room[..packet.len()].copy_from_slice(&packet);
            port.deliver(room);
        }
        Ok(())
    }
}

/// Makes a group whose rank r is on the host `labels[r]`.
pub(crate) fn connect(options: &CommunicatorBuilder, labels: &[u8]) -> Vec<Result<Communicator>> {
    let size = labels.len();
    let ports = Ports(labels.iter().map(|_| OnceLock::new()).collect());
    let (posts, meeting) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
    let join = |rank: usize| {
        let exchange = |own: &[u8], all: &mut [u8]| {
            posts.lock().expect("no panic")[rank] = own.to_vec();
            meeting.wait();
            all.copy_from_slice(&posts.lock().expect("no panic").concat());
            meeting.wait();
            Ok(())
        };
        let plug = |port| {
            ports.0[rank].get_or_init(|| port);
            Ok(Box::new(ports.clone()) as Box<dyn Network>)
        };
        (options.clone().host_label(labels[rank].into())).join_hosts(rank, size, exchange, plug)
    };
    std::thread::scope(|scope| {
        let joins: Vec<_> = (0..size)
            .map(|rank| scope.spawn(move || join(rank)))
            .collect();
        (joins.into_iter().map(|it| it.join().expect("no panic"))).collect()
    })
}
