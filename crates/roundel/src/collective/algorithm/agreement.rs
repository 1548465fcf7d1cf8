//! The opening of every collective across hosts, in which all ranks learn whether all agree.
//!
//! 1. The ranks of each host agree among themselves, in an exchange that ends at their leader.
//! 2. The leaders merge what they found, by [doubling](super::schedule).
//! 3. Each leader tells its ranks, in a second exchange.
//!
//! The pattern of packets is the same whatever the ranks asked for. The data of a [`Small`] call rides
//! on them, so it costs no packet beyond those of a barrier.

use bytemuck::{Pod, Zeroable};

use super::Rank;
use super::schedule::{fan_out, levels};
use crate::Result;
use crate::collective::group::Group;
use crate::collective::memory::Operands;
use crate::collective::op::{Blocks, GroupRank, Header, Kind, Plan};
use crate::network::{Room, garbled};
use crate::tensor::Partial;

/// The most that a leader may send, or have to fold or pass on, if every host needs all of it.
const MOST_BYTES: usize = 128 << 10;
/// The same if much of it is needed by only one host.
const MOST_WASTEFUL_BYTES: usize = 16 << 10;

/// The start of a leader's packet, about all the hosts that it has heard from. Their data follows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Statement {
    header: Header,
    agreed: u64,
}

const STATEMENT: usize = size_of::<Statement>();

/// Each rank that sends has a *record*: its input, with every block padded to the longest. Records are
/// folded or joined, first within each host and then over all, and every rank takes what is its own
/// from the result.
pub(super) struct Small<'a> {
    plan: &'a Plan,
    partial: Option<Partial>,
    /// The only rank that sends, if there is just one.
    root: Option<GroupRank>,
    blocks: usize,
    /// The bytes of a block in a record.
    stride: usize,
    /// The bytes in the result.
    total: usize,
}

impl<'a> Small<'a> {
    /// `None` unless the call is small. Ranks that agree on the call all find the same.
    pub(super) fn new(plan: &'a Plan, partial: Option<Partial>, group: &Group) -> Option<Self> {
        let (kind, placement) = (plan.kind, &group.placement);
        let most = match kind {
            Kind::AllReduce | Kind::AllGather | Kind::Split | Kind::Broadcast => MOST_BYTES,
            _ => MOST_WASTEFUL_BYTES,
        };
        let longest = Some(plan.longest).filter(|&longest| longest <= most)?;
        let root = matches!(kind, Kind::Broadcast | Kind::Scatter)
            .then(|| GroupRank::new(plan.sources.start));
        let blocks = if kind.scatters() { group.size() } else { 1 };
        let stride = partial.map_or(longest, |partial| partial.wide_bytes(longest));
        let (record, packets) = (blocks * stride, fan_out(placement.hosts()));
        let (cost, total) = match (partial, root) {
            (Some(_), _) => (
                record * packets.max(placement.fullest / 2),
                blocks * longest,
            ),
            (None, Some(_)) => (record * packets, record),
            (None, None) => (
                record * group.size().max(placement.fullest * packets),
                record * group.size(),
            ),
        };
        (cost <= most).then_some(Self {
            plan,
            partial,
            root,
            blocks,
            stride,
            total,
        })
    }

    fn record_bytes(&self, rank: GroupRank) -> usize {
        self.blocks * self.stride * usize::from(self.root.is_none_or(|root| root == rank))
    }

    fn record(&self, group: &Group, operands: &Operands) -> Room {
        let mut record = Room::scratch(self.record_bytes(group.rank));
        for (block, into) in record.chunks_mut(self.stride.max(1)).enumerate() {
            let from = operands.input(self.plan.sends.of(block));
            let (into, padding) = into.split_at_mut(
                self.partial
                    .map_or(from.len(), |it| it.wide_bytes(from.len())),
            );
            padding.fill(0);
            match self.partial {
                Some(partial) => partial.widen(from, into),
                None => into.copy_from_slice(from),
            }
        }
        record
    }

    /// The step that brings the records of a host to its leader, and the bytes that it gives that.
    fn collection(&self, group: &Group, place: (usize, usize)) -> (Plan, usize) {
        let (own, lens) = (
            0..self.record_bytes(group.rank),
            group
                .neighbours()
                .iter()
                .map(|&rank| self.record_bytes(rank)),
        );
        if let Some(partial) = self.partial {
            let sides =
                [own.clone(), if place.0 == 0 { own.clone() } else { 0..0 }].map(Blocks::Same);
            return (
                Plan::step(Kind::Reduce, place, Some(0), sides, own.len())
                    .folding(partial.kernel()),
                own.len(),
            );
        }
        let (longest, sides) = (
            lens.clone().max().unwrap_or(0),
            [Blocks::Same(own), Blocks::packed(lens.clone())],
        );
        (
            Plan::step(Kind::Gather, place, Some(0), sides, longest),
            lens.sum(),
        )
    }

    fn fill_output(&self, group: &Group, result: &[u8], operands: &mut Operands) {
        let (plan, is_single) = (self.plan, self.partial.is_some() || self.root.is_some());
        let block = group.rank.index().min(self.blocks - 1) * plan.longest;
        for source in plan
            .sources
            .clone()
            .take(if is_single { 1 } else { usize::MAX })
        {
            let record = if is_single {
                0
            } else {
                group.placement.position_of(GroupRank::new(source))
            };
            let into = operands.output(plan.receives.of(source));
            into.copy_from_slice(
                &result[record * self.blocks * self.stride + block..][..into.len()],
            );
        }
        if let Some(zeros) = plan.unsourced() {
            operands.output(zeros).fill(0);
        }
    }
}

impl Rank<'_> {
    /// Agrees on the header, and does the whole of a `small` call. Returns what all have asked for.
    pub(super) async fn agree(
        &mut self,
        small: Option<&Small<'_>>,
        operands: &mut Operands<'_>,
    ) -> Result<Option<Header>> {
        let (group, place) = (self.group, self.place());
        let record = small.map_or(Room::scratch(0), |small| small.record(group, operands));
        let (plan, len) =
            small.map_or((Plan::nothing(), 0), |small| small.collection(group, place));
        let mut data = Room::scratch(STATEMENT + len * usize::from(self.leads()));
        let here = self
            .try_exchange(
                self.header,
                plan,
                Operands::apart(&record, &mut data[STATEMENT..]),
            )
            .await?;

        let (mut agreed, total) = (here, small.map_or(0, |small| small.total));
        match self.leads() {
            true => {
                (agreed, data) = self
                    .merge_hosts(here, data, small.and_then(|small| small.partial))
                    .await?
            }
            false => data = Room::scratch(STATEMENT + total),
        }
        let (Some(header), result) = (agreed, &mut data[STATEMENT..]) else {
            if here.is_some() {
                self.post_note(&[]).await?;
            }
            return Ok(None);
        };
        if result.len() != total {
            return Err(garbled(format_args!(
                "{} bytes of data, and not {total}",
                result.len()
            )));
        }
        let plan = Plan::step(
            Kind::Broadcast,
            place,
            Some(0),
            [0..total, 0..total].map(Blocks::Same),
            total,
        );
        let agreed = self
            .try_exchange(header, plan, Operands::in_place(result))
            .await?;
        if let (Some(_), Some(small)) = (agreed, small) {
            small.fill_output(group, result, operands);
        }
        Ok(agreed)
    }

    /// Takes part in the agreement only to break it.
    pub(super) async fn dissent(&mut self) -> Result<()> {
        self.post_note(&[]).await?;
        if self.leads() {
            self.merge_hosts(None, Room::scratch(STATEMENT), None)
                .await?;
        }
        Ok(())
    }

    /// Has every leader end with what `merge` makes of the values of all, in the order of their hosts.
    /// That is also told whether it is making the last.
    pub(super) async fn double<T: std::ops::Deref<Target = [u8]>>(
        &self,
        mut own: T,
        mut merge: impl FnMut(&[&[u8]], bool) -> Result<T>,
    ) -> Result<T> {
        let (placement, here) = (&self.group.placement, self.group.here());
        let levels = levels(placement.hosts(), here);
        for (number, level) in levels.iter().enumerate() {
            for host in level.targets(here) {
                self.send(placement.leader(host), &own).await?;
            }
            let mut packets = Vec::new();
            for host in level.sources(here).filter(|&host| host != here) {
                packets.push(self.receive(placement.leader(host), None).await?);
            }
            let mut values: Vec<_> = packets.iter().map(|packet| packet.payload()).collect();
            values.insert(level.own, &own);
            own = merge(&values, number + 1 == levels.len())?;
        }
        Ok(own)
    }

    /// `data` begins with room for a statement, and so does the result.
    async fn merge_hosts(
        &self,
        here: Option<Header>,
        mut data: Room,
        partial: Option<Partial>,
    ) -> Result<(Option<Header>, Room)> {
        let state = |header: Option<Header>, data: &mut [u8]| {
            let statement = Statement {
                header: header.unwrap_or_default(),
                agreed: header.is_some().into(),
            };
            data[..STATEMENT].copy_from_slice(bytemuck::bytes_of(&statement));
        };
        let read = |data: &[u8]| {
            let statement: Statement = bytemuck::pod_read_unaligned(&data[..STATEMENT]);
            (statement.agreed != 0).then_some(statement.header)
        };
        let merge = |values: &[&[u8]], is_last: bool| {
            let parts: Option<Vec<_>> = values.iter().map(|value| value.get(STATEMENT..)).collect();
            let parts = parts.ok_or_else(|| garbled("a header that was cut short"))?;
            let agreed = values
                .iter()
                .map(|value| read(value))
                .reduce(|one, other| one?.merge(other?))
                .flatten();
            let len = parts[0].len();
            let mut merged = match (agreed, partial) {
                (None, _) => Room::scratch(STATEMENT),
                (_, None) if parts.iter().map(|part| part.len()).sum::<usize>() <= MOST_BYTES => {
                    Room::joining([&values[0][..STATEMENT]].into_iter().chain(parts))
                }
                (_, Some(partial)) if parts.iter().all(|part| part.len() == len) => {
                    let len = if is_last {
                        partial.narrow_bytes(len)
                    } else {
                        len
                    };
                    let mut merged = Room::scratch(STATEMENT + len);
                    match is_last {
                        true => partial.finish(&parts, &mut merged[STATEMENT..]),
                        false => partial.combine(&parts, &mut merged[STATEMENT..]),
                    }
                    merged
                }
                _ => return Err(garbled("data of the wrong length")),
            };
            state(agreed, &mut merged);
            Ok(merged)
        };
        state(here, &mut data);
        let merged = self.double(data, merge).await?;
        Ok((read(&merged), merged))
    }
}
