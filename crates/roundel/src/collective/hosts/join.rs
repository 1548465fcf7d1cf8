//! How the ranks of a job find out which of them share a host: by trying.
//!
//! Each rank binds a socket with a random name, in the namespace that the processes of a host join
//! by. The first rank whose socket it can reach leads its host.

use std::io::ErrorKind::ConnectionRefused;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::station::Station;
use super::{Hosts, Network, Port, Roster};
use crate::collective::join::check_place;
use crate::collective::{Communicator, CommunicatorBuilder, JobId};
use crate::error::name_ranks;
use crate::{Error, ErrorKind, Result};

/// Raise this with any change to the packets, or to the order in which a collective sends them.
const PROTOCOL_VERSION: u32 = 1;

type AllGather<'a> = &'a mut dyn FnMut(&[u8], &mut [u8]) -> Result<()>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    version: u32,
    rank: u32,
    name: [u8; 16],
}

impl CommunicatorBuilder {
    /// Makes this process `rank` of `size`, which may be on any hosts, and waits until the others
    /// have joined. Linux only. Under `mpiexec`, [`from_env`](Self::from_env) does this with MPI.
    ///
    /// `all_gather` takes the same few bytes from each rank, and fills its second argument with those
    /// of all, in rank order. It is called up to four times, and needs a time limit of its own.
    ///
    /// `connect` starts the engine. It is called on every rank if they turn out to be on several
    /// hosts. Otherwise it is called on none, and the group is as from [`join`](Self::join).
    pub(crate) fn join_hosts(
        &self,
        rank: usize,
        size: usize,
        mut all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
        connect: impl FnOnce(Port) -> Result<Box<dyn Network>>,
    ) -> Result<Communicator> {
        self.join_station(rank, size, &mut all_gather, || Station::open(connect))
    }

    pub(super) fn join_station(
        &self,
        rank: usize,
        size: usize,
        all_gather: AllGather,
        open: impl FnOnce() -> Result<Arc<Station>>,
    ) -> Result<Communicator> {
        check_place(rank, size, Communicator::MAX_ACROSS_HOSTS)?;
        let failed =
            |cause: Error| cause.context(format_args!("rank {rank} cannot join the hosts"));
        let (job, roster) = find_hosts(rank, size, self.host_label, all_gather).map_err(failed)?;
        if roster.hosts() == 1 {
            return self.join(job, rank, size);
        }
        // A rank's neighbours would wait for it in vain if it had no engine.
        let station = succeed_together(open(), size, all_gather).map_err(failed)?;
        let joined = self.join_neighbours(job, &Hosts::new(job, rank, roster, station));
        // No rank may send before all can receive.
        succeed_together(joined, size, all_gather).map_err(failed)
    }
}

/// Gives this rank's `outcome`, unless it is a success and that of another is not.
fn succeed_together<T>(outcome: Result<T>, size: usize, all_gather: AllGather) -> Result<T> {
    let verdicts = gather(u8::from(outcome.is_ok()), size, all_gather);
    let (value, verdicts) = (outcome?, verdicts?);
    let absent: Vec<usize> = (0..size).filter(|&rank| verdicts[rank] == 0).collect();
    if absent.is_empty() {
        return Ok(value);
    }
    let message = format!("{} could not", name_ranks(&absent));
    Err(Error::new(ErrorKind::Abandoned, message).with_ranks(absent))
}

fn gather<T: Pod>(own: T, size: usize, all_gather: AllGather) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); size];
    all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

/// Returns a name for the job too.
pub(super) fn find_hosts(
    rank: usize,
    size: usize,
    label: u64,
    all_gather: AllGather,
) -> Result<(JobId, Roster)> {
    let user = rustix::process::geteuid().as_raw();
    let address =
        |name: JobId| SocketAddr::from_abstract_name(format!("roundel-{name}-{user}-{label}"));
    let name = JobId::random()?;
    let _beacon = UnixDatagram::bind_addr(&address(name)?)?;
    let card = Card {
        version: PROTOCOL_VERSION,
        rank: rank as u32,
        name: name.to_bytes(),
    };
    let cards = gather(card, size, all_gather)?;
    let is_odd =
        |&rank: &usize| (cards[rank].version, cards[rank].rank) != (card.version, rank as u32);
    refuse(
        (0..size).filter(is_odd),
        "joined under another number, or with another version of Roundel",
    )?;

    let names: Vec<_> = (cards.iter().map(|card| JobId::from_bytes(card.name))).collect();
    let (probe, mut leader) = (UnixDatagram::unbound()?, 0);
    while leader < rank {
        match probe.connect_addr(&address(names[leader])?) {
            Err(cause) if cause.kind() == ConnectionRefused => leader += 1,
            Err(cause) => return Err(cause.into()),
            Ok(()) => break,
        }
    }
    let leaders = gather(leader as u32, size, all_gather)?;
    let is_odd = |&rank: &usize| leaders.get(leaders[rank] as usize) != Some(&leaders[rank]);
    refuse(
        (0..size).filter(is_odd),
        "saw only some of the ranks on its host",
    )?;
    let places = leaders
        .iter()
        .zip(0..)
        .map(|(&leader, rank)| (leader as usize, rank));
    Ok((names[0], Roster::new(places)))
}

fn refuse(ranks: impl Iterator<Item = usize>, fault: &str) -> Result<()> {
    let ranks: Vec<usize> = ranks.collect();
    if ranks.is_empty() {
        return Ok(());
    }
    let message = format!("{} {fault}", name_ranks(&ranks));
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks(ranks))
}
