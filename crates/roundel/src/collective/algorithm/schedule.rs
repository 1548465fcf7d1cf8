//! Which host sends what to which, in a logarithmic number of hops.
//!
//! The hosts are the leaves of a balanced tree, whose nodes are runs of hosts with up to [`RADIX`]
//! *parts* each. A hop is at one level, among the parts of a node. Values are always folded part by
//! part, in order, so every schedule gives the same bits.
//!
//! - *Doubling*: each host gets the whole value of every other part. It takes the fewest hops.
//! - *Up*: a vector that is shared out among the hosts of each part comes to be shared out among those
//!   of the node. This is a reduce-scatter, or with one source a scatter.
//! - *Down*: the reverse, which is an all-gather, or with one target a gather.

use std::ops::Range;

/// More would save hops, and cost packets in each.
const RADIX: usize = 8;

/// A node that a host is in.
pub(super) struct Level {
    node: Range<usize>,
    pub(super) parts: Vec<Range<usize>>,
    /// The index of the part that the host is in.
    pub(super) own: usize,
}

/// The nodes above `host`, from the bottom up. Every host has equally many.
pub(super) fn levels(hosts: usize, host: usize) -> Vec<Level> {
    let (mut node, mut levels) = (0..hosts, Vec::new());
    while node.len() > 1 {
        let count = node.len().div_ceil(RADIX.pow((node.len() - 1).ilog(RADIX)));
        let edge = |part| node.start + node.len() * part / count;
        let parts: Vec<_> = (0..count).map(|part| edge(part)..edge(part + 1)).collect();
        let own = parts.partition_point(|part| part.end <= host);
        let node = std::mem::replace(&mut node, parts[own].clone());
        levels.insert(0, Level { node, parts, own });
    }
    levels
}

/// About how many packets a host sends in all the hops of a doubling.
pub(super) fn fan_out(hosts: usize) -> usize {
    levels(hosts, 0)
        .iter()
        .map(|level| level.parts.len() - 1)
        .sum()
}

impl Level {
    /// In a doubling, the hosts that `host` sends to.
    pub(super) fn targets(&self, host: usize) -> impl Iterator<Item = usize> {
        let own = &self.parts[self.own];
        let others = self.parts[self.own + 1..]
            .iter()
            .chain(&self.parts[..self.own]);
        others.flat_map(move |part| part.clone().skip(host - own.start).step_by(own.len()))
    }

    /// In a doubling, the host of each part that `host` gets its value from. In its own that is itself.
    pub(super) fn sources(&self, host: usize) -> impl Iterator<Item = usize> {
        let offset = host - self.parts[self.own].start;
        self.parts
            .iter()
            .map(move |part| part.start + offset % part.len())
    }
}

/// The hops of one collective, as `here` takes part in them.
pub(super) struct Schedule {
    pub(super) here: usize,
    pub(super) levels: Vec<Level>,
    pub(super) doubles: bool,
    pub(super) goes_up: bool,
    pub(super) goes_down: bool,
    /// The only host that has the vector at first. It takes no share, and so sends each byte once.
    pub(super) source: Option<usize>,
    /// The only host that needs it at the end.
    pub(super) target: Option<usize>,
}

/// The elements of a vector, and how they are shared out among all hosts if that is not evenly.
pub(super) struct Vector {
    pub(super) len: usize,
    /// Where each host's share begins, and then the end.
    pub(super) edges: Option<Vec<usize>>,
}

/// A host, and some elements.
pub(super) type Leg = (usize, Range<usize>);

pub(super) struct Hop {
    /// It does not include the host itself.
    pub(super) sends: Vec<Leg>,
    /// In the order in which those that overlap are folded. It may include the host itself.
    pub(super) receives: Vec<Leg>,
    /// What the host holds afterwards, if it receives anything.
    pub(super) holds: Range<usize>,
}

impl Schedule {
    /// How many of the hops, which come first, are up or doubling.
    pub(super) fn rising_hops(&self) -> usize {
        self.levels.len() * usize::from(self.goes_up || self.doubles)
    }

    pub(super) fn hops(&self) -> usize {
        self.rising_hops() + self.levels.len() * usize::from(self.goes_down)
    }

    /// Where the share of `host` begins when `vector` is shared out among `hosts`.
    fn edge(&self, vector: &Vector, hosts: &Range<usize>, host: usize) -> usize {
        let is_all = self.levels.last().is_some_and(|top| top.node == *hosts);
        if let Some(edges) = vector.edges.as_ref().filter(|_| is_all) {
            return edges[host];
        }
        let source = self
            .source
            .filter(|source| hosts.len() > 1 && hosts.contains(source));
        let before = host - hosts.start - usize::from(source.is_some_and(|source| source < host));
        vector.len * before / (hosts.len() - usize::from(source.is_some()))
    }

    fn share(&self, vector: &Vector, hosts: &Range<usize>, host: usize) -> Range<usize> {
        self.edge(vector, hosts, host)..self.edge(vector, hosts, host + 1)
    }

    /// Those of `hosts` whose shares overlap `range`, each with the overlap.
    fn holders(&self, vector: &Vector, hosts: &Range<usize>, range: &Range<usize>) -> Vec<Leg> {
        let (mut first, mut end) = (hosts.start, hosts.end);
        while first < end {
            match first.midpoint(end) {
                middle if self.edge(vector, hosts, middle + 1) <= range.start => first = middle + 1,
                middle => end = middle,
            }
        }
        let shares = (first..hosts.end).map(|host| (host, self.share(vector, hosts, host)));
        let overlap =
            |(host, share): Leg| (host, share.start.max(range.start)..share.end.min(range.end));
        (shares
            .take_while(|(_, share)| share.start < range.end)
            .map(overlap))
        .filter(|leg| !leg.1.is_empty())
        .collect()
    }

    pub(super) fn hop(&self, number: usize, vector: &Vector) -> Hop {
        let (here, is_rising) = (self.here, number < self.rising_hops());
        let level = &self.levels[if is_rising {
            number
        } else {
            self.hops() - 1 - number
        }];
        if self.doubles {
            let whole = |host| (vector.len != 0).then_some((host, 0..vector.len));
            let (sends, receives) = (
                level.targets(here).filter_map(whole),
                level.sources(here).filter_map(whole),
            );
            return Hop {
                sends: sends.collect(),
                receives: receives.collect(),
                holds: 0..vector.len,
            };
        }
        let takes_part = |part: &&Range<usize>| match (is_rising, self.source, self.target) {
            (true, Some(only), _) | (false, _, Some(only)) => part.contains(&only),
            (false, Some(source), _) => **part != (source..source + 1),
            _ => true,
        };
        let own = &level.parts[level.own];
        let (lower, upper) = (
            self.share(vector, own, here),
            self.share(vector, &level.node, here),
        );
        let above = Some(own)
            .filter(takes_part)
            .map_or(Vec::new(), |_| self.holders(vector, &level.node, &lower));
        let below = (level.parts.iter().filter(takes_part))
            .flat_map(|part| self.holders(vector, part, &upper));
        let (mut sends, receives, holds) = match is_rising {
            true => (above, below.collect(), upper),
            false => (below.collect(), above, lower),
        };
        sends.retain(|leg| leg.0 != here);
        // Not all begin with the same host.
        let earlier = sends.partition_point(|leg| leg.0 < here);
        sends.rotate_left(earlier);
        Hop {
            sends,
            receives,
            holds,
        }
    }
}
