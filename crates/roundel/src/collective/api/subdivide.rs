//! A job with several ranks for each process of another, such as one for each of its devices.

use std::ops::Range;

use super::Communicator;
use crate::collective::JobId;
use crate::{Error, Result};

/// What the processes of a group have agreed on, before their new ranks join.
pub(crate) struct Subdivision<'a> {
    parent: &'a Communicator,
    job: JobId,
    /// For each new rank, the rank of its process in the parent.
    processes: Vec<usize>,
}

impl Communicator {
    /// Agrees on a group in which this process has `count` ranks, after those of the processes before
    /// it. This is a collective.
    pub(crate) fn subdivide(&self, count: usize) -> Result<Subdivision<'_>> {
        let mut counts = vec![0; self.size()];
        self.all_gather(&[count as u32], &mut counts)?;
        let mut on_host = vec![0; self.host_count()];
        for (rank, &count) in counts.iter().enumerate() {
            on_host[self.host_of(rank).unwrap_or(0)] += count as usize;
        }
        let limits = [
            (
                on_host.iter().copied().max(),
                Self::MAX_PROCESSES,
                "the processes of a host",
            ),
            (
                Some(on_host.iter().sum()),
                Self::MAX_ACROSS_HOSTS,
                "the hosts",
            ),
        ];
        for (found, most, place) in limits {
            if let Some(found) = found.filter(|&found| found > most) {
                return Err(Error::invalid(format!(
                    "expected at most {most} devices in all {place}, found {found}"
                )));
            }
        }
        let mut job = JobId::random()?.to_bytes();
        self.broadcast(&mut job, 0)?;
        let ranks = |(process, count)| std::iter::repeat_n(process, count as usize);
        Ok(Subdivision {
            parent: self,
            job: JobId::from_bytes(job),
            processes: counts.into_iter().enumerate().flat_map(ranks).collect(),
        })
    }
}

impl Subdivision<'_> {
    /// The new ranks of this process.
    pub(crate) fn ranks(&self) -> Range<usize> {
        let before = |rank| self.processes.partition_point(|&process| process < rank);
        before(self.parent.rank())..before(self.parent.rank() + 1)
    }

    pub(crate) fn size(&self) -> usize {
        self.processes.len()
    }

    /// Waits for the other ranks of this host. A barrier on the parent must follow, before any rank
    /// is used.
    pub(crate) fn join(&self, rank: usize) -> Result<Communicator> {
        let options = Communicator::builder().wait_policy(self.parent.policy().clone());
        #[cfg(target_os = "linux")]
        if let Some(network) = &self.parent.stream.group.job.network {
            let processes = self
                .processes
                .iter()
                .map(|&process| process as u32)
                .collect();
            let network = crate::collective::group::Network {
                processes,
                ..network.clone()
            };
            let host = |rank: usize| self.parent.host_of(self.processes[rank]).unwrap_or(0);
            return options.join_neighbours(&super::processes::Member::new(
                self.job,
                rank,
                self.size(),
                host,
                Some(network),
            ));
        }
        options.join(self.job, rank, self.size())
    }
}
