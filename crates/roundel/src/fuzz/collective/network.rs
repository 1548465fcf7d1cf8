//! Fuzzing of what comes from other hosts: the cards of a join, and packets.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::memory::host;
use crate::collective::api::processes::Member;
use crate::collective::join::hosts::find_hosts;
use crate::collective::op::GroupRank;
use crate::collective::{Communicator, CommunicatorBuilder, JobId, group};
use crate::fuzz::Input;
use crate::network::{Endpoint, Head, Network, Packet, Port};
use crate::{ErrorKind, Result};

/// What happens to one packet.
pub(super) struct Mishap {
    pub(super) sender: usize,
    /// Its number among those of its sender.
    pub(super) number: usize,
    /// Gives what arrives in its place.
    pub(super) effect: Box<dyn Fn(Vec<u8>) -> Vec<Vec<u8>> + Send + Sync>,
}

impl Mishap {
    pub(super) fn new(input: &mut Input, size: usize) -> Self {
        let choices = input.bytes(24).to_vec();
        Self {
            sender: input.below(size),
            number: input.pick(&[0, 0, 0, 1, 1, 2, 3, 4, 5, 7]),
            effect: Box::new(move |packet| spoil(&mut Input::new(&choices), packet)),
        }
    }
}

fn spoil(input: &mut Input, mut packet: Vec<u8>) -> Vec<Vec<u8>> {
    const HEAD: usize = size_of::<Head>();
    let (width, place) = (input.pick(&[8, 4]), input.below(64));
    match input.below(16) {
        ..5 => input.spoil_at(&mut packet, place / width * width, width),
        5..11 => input.spoil_at(&mut packet, HEAD + place / 2 / width * width, width),
        11 | 12 => {
            let mut head: Head = bytemuck::pod_read_unaligned(&packet[..HEAD]);
            let mut payload = packet.split_off(HEAD);
            input.damage(&mut payload);
            (head.what, head.len) = (
                input.pick(&[head.what, place as u32 % 10]),
                payload.len() as u32,
            );
            packet = [bytemuck::bytes_of(&head), &payload].concat();
        }
        13 => _ = input.damage(&mut packet),
        _ => return vec![packet; input.pick(&[2, 0])],
    }
    vec![packet]
}

/// A network in memory, on which the sender's thread delivers.
struct Wire {
    rank: usize,
    sent: AtomicUsize,
    ports: Arc<[OnceLock<Port>]>,
    mishaps: Arc<[Mishap]>,
}

impl Network for Wire {
    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        let this = (self.rank, self.sent.fetch_add(1, Relaxed));
        let arrivals = match (self.mishaps.iter()).find(|it| (it.sender, it.number) == this) {
            Some(mishap) => (mishap.effect)(packet.to_vec()),
            None => vec![packet.to_vec()],
        };
        let port = self.ports[to].get().unwrap();
        for bytes in arrivals {
            let mut room = port.room(bytes.len().min(Port::MAX_PACKET));
            let len = room.len();
            room.copy_from_slice(&bytes[..len]);
            port.deliver(room);
        }
        Ok(())
    }

    /// Short, so that a call of modest size takes several steps.
    fn best_packet(&self) -> usize {
        64 << 10
    }
}

/// A group whose ranks are on the hosts that `places` gives.
pub(super) fn connect(
    places: &[usize],
    mishaps: Vec<Mishap>,
    options: &CommunicatorBuilder,
) -> Vec<Communicator> {
    let ports: Arc<[_]> = places.iter().map(|_| OnceLock::new()).collect();
    let mishaps: Arc<[_]> = mishaps.into();
    let job = JobId::random().unwrap();
    let member = |rank: usize| {
        let endpoint = Endpoint::open(|port| {
            ports[rank].get_or_init(|| port);
            Ok(Box::new(Wire {
                rank,
                sent: 0.into(),
                ports: ports.clone(),
                mishaps: mishaps.clone(),
            }))
        });
        let (endpoint, processes) = (endpoint.unwrap(), (0..places.len() as u32).collect());
        Member::new(
            job,
            rank,
            places.len(),
            |rank| places[rank],
            Some(group::Network {
                endpoint,
                processes,
            }),
        )
    };
    let of_host = |place| {
        host(
            (0..places.len())
                .filter(|&rank| places[rank] == place)
                .map(member)
                .collect(),
            options,
        )
    };
    let mut ranks: Vec<_> = (0..=*places.iter().max().unwrap())
        .flat_map(of_host)
        .collect();
    ranks.sort_by_key(Communicator::rank);
    ranks
}

/// What the other ranks say as they find their hosts. This is rank 0, which tries nobody's socket.
pub(crate) fn roster(input: &mut Input) -> bool {
    let size = 1 + input.below(6);
    let mut leaders = vec![0];
    for rank in 1..size as u32 {
        let neighbour = input.pick(&leaders);
        leaders.push(input.pick(&[rank, neighbour]));
    }
    let mut is_whole = true;
    let mut all_gather = |own: &[u8], all: &mut [u8]| {
        let is_leaders = own.len() == size_of::<u32>();
        for (rank, part) in (0u32..).zip(all.chunks_mut(own.len())) {
            part.copy_from_slice(own);
            match is_leaders {
                true => part.copy_from_slice(&leaders[rank as usize].to_ne_bytes()),
                false => part[4..8].copy_from_slice(&rank.to_ne_bytes()),
            }
            if input.one_in(8) {
                let at = if is_leaders { 0 } else { 4 * input.below(2) };
                input.spoil_at(part, at, 4);
                is_whole = false;
            }
        }
        if is_leaders {
            leaders = bytemuck::pod_collect_to_vec(all);
        }
        Ok(())
    };
    let roster = match find_hosts(0, size, 0, &mut all_gather) {
        Ok((job, found)) => Member::new(job, 0, size, |rank| found[rank] as usize, None).placement,
        Err(error) => {
            assert_eq!((error.kind(), is_whole), (ErrorKind::Mismatch, false));
            assert!(error.ranks().last().is_some_and(|&rank| rank < size));
            return false;
        }
    };
    let by_host = (0..roster.hosts()).flat_map(|host| roster.ranks_on(host));
    let by_host: Vec<_> = by_host.copied().collect();
    assert_eq!((roster.size(), by_host.len()), (size, size));
    for rank in GroupRank::all(size) {
        let fellows: Vec<_> = GroupRank::all(size)
            .filter(|it| leaders[it.index()] == leaders[rank.index()])
            .collect();
        assert_eq!(roster.ranks_on(roster.host_of(rank)), fellows);
        assert_eq!(fellows[roster.index_of(rank).index()], rank);
        assert_eq!(by_host[roster.position_of(rank)], rank);
    }
    true
}
