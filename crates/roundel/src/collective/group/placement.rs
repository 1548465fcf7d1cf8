//! The members of a group, and which host each is on.

use foldhash::HashMap;

use crate::collective::op::{GroupRank, HostRank, JobRank};

/// Hosts are numbered in the order of their first ranks, which are their *leaders*.
pub(crate) struct Placement {
    members: Box<[JobRank]>,
    /// The host of each rank, and its number there.
    places: Box<[(u16, HostRank)]>,
    /// All ranks, host by host, and where those of each host begin.
    by_host: Box<[GroupRank]>,
    starts: Box<[u32]>,
    /// The most ranks on one host, and the fewest.
    pub(crate) fullest: usize,
    pub(crate) emptiest: usize,
}

impl Placement {
    /// `host` gives any number that stands for a rank's host.
    pub(crate) fn new(members: Box<[JobRank]>, host: impl Fn(JobRank) -> usize) -> Self {
        let (mut numbers, mut sizes) = (HashMap::default(), Vec::new());
        let place = |&member: &JobRank| {
            let number = *numbers.entry(host(member)).or_insert(sizes.len());
            sizes.resize(numbers.len(), 0);
            sizes[number] += 1;
            (number as u16, HostRank::new(sizes[number] - 1))
        };
        let places: Box<[_]> = members.iter().map(place).collect();
        let mut by_host: Box<[_]> = GroupRank::all(members.len()).collect();
        by_host.sort_by_key(|rank| places[rank.index()].0);
        let start = |sum: &mut usize, size| Some(std::mem::replace(sum, *sum + size) as u32);
        Self {
            members,
            places,
            by_host,
            starts: sizes.iter().copied().chain([0]).scan(0, start).collect(),
            fullest: sizes.iter().copied().max().unwrap_or(0),
            emptiest: sizes.iter().copied().min().unwrap_or(0),
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(crate) fn hosts(&self) -> usize {
        self.starts.len() - 1
    }

    pub(crate) fn members(&self) -> &[JobRank] {
        &self.members
    }

    #[inline]
    pub(crate) fn member(&self, rank: GroupRank) -> JobRank {
        self.members[rank.index()]
    }

    pub(crate) fn rank_of(&self, member: JobRank) -> Option<GroupRank> {
        self.members
            .iter()
            .position(|&rank| rank == member)
            .map(GroupRank::new)
    }

    #[inline]
    pub(crate) fn ranks_on(&self, host: usize) -> &[GroupRank] {
        &self.by_host[self.starts[host] as usize..self.starts[host + 1] as usize]
    }

    pub(crate) fn leader(&self, host: usize) -> GroupRank {
        self.ranks_on(host)[0]
    }

    #[inline]
    pub(crate) fn host_of(&self, rank: GroupRank) -> usize {
        self.places[rank.index()].0.into()
    }

    #[inline]
    pub(crate) fn index_of(&self, rank: GroupRank) -> HostRank {
        self.places[rank.index()].1
    }

    /// The place of `rank` when all are listed host by host.
    pub(crate) fn position_of(&self, rank: GroupRank) -> usize {
        self.starts[self.host_of(rank)] as usize + self.index_of(rank).index()
    }
}
