//! Large calls across hosts that fold, or that give every rank the same bytes.
//!
//! The data is divided among *rails*, and on each host one rank carries each rail. For a fold, the ranks
//! of a host first reduce-scatter, so that each has its own rails. The carriers of a rail then follow a
//! [`Schedule`], all rails side by side, and last the ranks of each host all-gather what they hold.
//!
//! A long call goes in steps. Each step begins a new piece and takes every earlier one a hop further,
//! so that the work within a host overlaps that between hosts.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::SmallVec;

use super::Rank;
use super::schedule::{Hop, Schedule, Vector, fan_out, levels};
use crate::Result;
use crate::collective::group::Group;
use crate::collective::memory::Operands;
use crate::collective::op::{Blocks, GroupRank, Kind, Plan, piece};
use crate::network::{MAX_PAYLOAD, Room};
use crate::tensor::Partial;

/// A rail is cut into this many steps, if that leaves the pieces at least [`FAIR_PIECE`] long.
const STEPS: usize = 4;
/// A shorter piece loses more to the cost of a packet than it gains by overlapping.
const FAIR_PIECE: usize = 256 << 10;
/// An all-reduce doubles if a carrier then sends no more than this.
const MOST_DOUBLED: usize = 128 << 10;

/// The bytes in a piece, when `total` are to go in pieces of up to `most`.
pub(super) fn piece_bytes(total: usize, most: usize) -> usize {
    let steps = total.div_ceil((total / STEPS).max(FAIR_PIECE).min(most));
    total
        .div_ceil(steps.max(1))
        .next_multiple_of(256)
        .clamp(256, most.max(256))
}

/// How a call is cut up. All ranks work out the same, but for the schedule's point of view.
struct Rails<'a> {
    group: &'a Group,
    plan: &'a Plan,
    partial: Option<Partial>,
    schedule: Schedule,
    count: usize,
    /// Whether each rank has a block of its own, which goes on a rail of its own.
    has_blocks: bool,
    /// The most bytes of the caller's memory that a step takes for a rail, or from a block.
    piece_bytes: usize,
    /// The bytes of an element.
    width: usize,
}

/// What this rank has of one rail in one step.
struct Load {
    rail: usize,
    vector: Vector,
    /// The elements in `bytes`.
    holds: Range<usize>,
    bytes: Room,
    /// That whose packets have been sent, and not received.
    hop: Option<Hop>,
}

impl<'a> Rails<'a> {
    fn new(
        group: &'a Group,
        plan: &'a Plan,
        partial: Option<Partial>,
        root: Option<usize>,
    ) -> Self {
        let (placement, here) = (&group.placement, group.here());
        let (hosts, root) = (
            placement.hosts(),
            root.map(|root| placement.host_of(GroupRank::new(root))),
        );
        let has_blocks = plan.kind.scatters() || plan.kind.gathers();
        let wide = partial.map_or(plan.longest, |partial| partial.wide_bytes(plan.longest));
        let count = if has_blocks {
            placement.fullest
        } else {
            // A rail with less than a packet costs more in packets than it saves.
            (wide / group.job.packet_bytes()).clamp(1, placement.fullest)
        };
        let (per_rail, parts) = if has_blocks {
            (wide * hosts, hosts)
        } else {
            (wide.div_ceil(count), 1)
        };
        // Two hosts send as many bytes either way, unless the values that they fold are wider.
        let is_free = hosts == 2 && partial.is_some_and(|partial| !partial.widens());
        let doubles =
            plan.kind == Kind::AllReduce && (is_free || per_rail * fan_out(hosts) <= MOST_DOUBLED);
        let schedule = Schedule {
            here,
            levels: levels(hosts, here),
            doubles,
            goes_up: !doubles && !plan.kind.gathers(),
            goes_down: !doubles && !plan.kind.scatters(),
            source: root.filter(|_| partial.is_none()),
            target: root.filter(|_| partial.is_some()),
        };
        // A piece is cut among the hosts of a node. What one rank has in flight is limited as well.
        let cuts = if doubles {
            1
        } else {
            (hosts - usize::from(schedule.source.is_some())).min(4)
        };
        let most =
            (group.job.packet_bytes() * cuts).min(MAX_PAYLOAD / count.div_ceil(placement.emptiest));
        let width = partial.map_or(1, |_| plan.dtype.host_bytes());
        let bytes = piece_bytes(per_rail, most).div_ceil(parts);
        let piece_bytes = partial
            .map_or(bytes, |partial| partial.narrow_bytes(bytes))
            .max(width);
        Self {
            group,
            plan,
            partial,
            schedule,
            count,
            has_blocks,
            piece_bytes,
            width,
        }
    }

    fn steps(&self) -> usize {
        let rails = if self.has_blocks { 1 } else { self.count };
        self.plan.longest.div_ceil(self.piece_bytes * rails)
    }

    fn wide(&self, bytes: usize) -> usize {
        self.partial
            .map_or(bytes, |partial| partial.wide_bytes(bytes))
    }

    fn carrier(&self, host: usize, rail: usize) -> GroupRank {
        let ranks = self.group.placement.ranks_on(host);
        ranks[rail * ranks.len() / self.count]
    }

    /// The rails that `rank` carries. Its own block, if it has one, is on the first.
    fn of(&self, rank: GroupRank) -> Range<usize> {
        let placement = &self.group.placement;
        let (index, ranks) = (
            placement.index_of(rank).index(),
            placement.ranks_on(placement.host_of(rank)).len(),
        );
        (index * self.count).div_ceil(ranks)..((index + 1) * self.count).div_ceil(ranks)
    }

    /// All that `step` takes of memory that has no blocks.
    fn span(&self, step: usize) -> Range<usize> {
        piece(0..self.plan.longest, self.piece_bytes * self.count, step)
    }

    /// The bytes of the caller's memory that are on `rail` in `step`: one run, or one for each host.
    fn parts(&self, step: usize, rail: usize) -> Vec<Range<usize>> {
        if !self.has_blocks {
            return vec![piece(self.span(step), self.piece_bytes, rail)];
        }
        let blocks = if self.plan.kind.scatters() {
            &self.plan.sends
        } else {
            &self.plan.receives
        };
        let part = |host| match self.carrier(host, rail) {
            rank if self.of(rank).start == rail => {
                piece(blocks.of(rank.index()), self.piece_bytes, step)
            }
            _ => 0..0,
        };
        (0..self.group.placement.hosts()).map(part).collect()
    }

    /// The bytes that each rank of this host carries in `step`.
    fn lens(&self, step: usize) -> Vec<usize> {
        let len = |&rank| {
            self.of(rank)
                .flat_map(|rail| self.parts(step, rail))
                .map(|part| part.len())
                .sum()
        };
        self.group.neighbours().iter().map(len).collect()
    }

    /// An empty load.
    fn load(&self, step: usize, rail: usize) -> Load {
        let parts = self.parts(step, rail);
        let edge = |end: &mut usize, part: &Range<usize>| {
            Some(std::mem::replace(end, *end + part.len() / self.width))
        };
        let edges: Vec<_> = parts.iter().chain([&(0..0)]).scan(0, edge).collect();
        let vector = Vector {
            len: edges[parts.len()],
            edges: self.has_blocks.then_some(edges),
        };
        Load {
            rail,
            holds: 0..vector.len,
            vector,
            bytes: Room::scratch(0),
            hop: None,
        }
    }

    /// The bytes of an element before hop `number`.
    fn width_before(&self, number: usize) -> usize {
        if number < self.schedule.rising_hops() {
            self.wide(self.width)
        } else {
            self.width
        }
    }
}

impl Load {
    fn elements(&self, range: &Range<usize>, width: usize) -> &[u8] {
        &self.bytes[(range.start - self.holds.start) * width..][..range.len() * width]
    }
}

impl Rank<'_> {
    pub(super) async fn rails(
        &mut self,
        plan: &Plan,
        partial: Option<Partial>,
        operands: &mut Operands<'_>,
    ) -> Result<()> {
        let rails = Rails::new(self.group, plan, partial, self.op.root);
        let (steps, hops) = (rails.steps(), rails.schedule.hops());
        // The pieces that are under way, newest first, each with its step.
        let mut flying = VecDeque::<(usize, Vec<Load>)>::new();
        for now in 0..steps + hops {
            if now < steps {
                flying.push_front((now, self.begin_piece(&rails, now, operands).await?));
            }
            for (step, loads) in &mut flying {
                for load in loads {
                    if let Some(hop) = load.hop.take() {
                        self.end_hop(&rails, now - *step - 1, hop, load).await?;
                    }
                    if now - *step < hops {
                        self.begin_hop(&rails, now - *step, load).await?;
                    }
                }
            }
            if let Some((step, loads)) = flying.pop_back_if(|(step, _)| now - *step == hops) {
                self.end_piece(&rails, step, loads, operands).await?;
            }
        }
        Ok(())
    }

    /// Gives this rank its host's value of the rails that it carries.
    async fn begin_piece(
        &mut self,
        rails: &Rails<'_>,
        step: usize,
        operands: &mut Operands<'_>,
    ) -> Result<Vec<Load>> {
        let (group, place) = (self.group, self.place());
        let mut loads: Vec<_> = rails
            .of(group.rank)
            .map(|rail| rails.load(step, rail))
            .collect();
        let copy = |bytes: &[u8]| Room::joining([bytes]);
        let Some(partial) = rails.partial else {
            if let Some(root) = self
                .op
                .root
                .and_then(|root| group.on_this_host(GroupRank::new(root)))
            {
                let (span, sides) = (
                    rails.span(step),
                    [rails.span(step), rails.span(step)].map(Blocks::Same),
                );
                self.exchange(
                    Plan::step(
                        Kind::Broadcast,
                        place,
                        Some(root.index()),
                        sides,
                        span.len(),
                    ),
                    operands.reborrow(),
                )
                .await?;
                for load in &mut loads {
                    load.bytes = copy(operands.output(rails.parts(step, load.rail).remove(0)));
                }
            } else if let Some(Load {
                vector: Vector {
                    edges: Some(edges), ..
                },
                holds,
                bytes,
                ..
            }) = loads.first_mut()
            {
                *holds = edges[group.here()]..edges[group.here() + 1];
                *bytes =
                    copy(operands.input(piece(rails.plan.sends.of(0), rails.piece_bytes, step)));
            }
            return Ok(loads);
        };
        let lens: Vec<_> = rails
            .lens(step)
            .into_iter()
            .map(|len| rails.wide(len))
            .collect();
        // The input is used where it lies, if it is in order and in the type that is folded.
        let is_packed = rails.has_blocks || partial.widens() || place.1 == 1;
        let mut own = Room::scratch(if is_packed { lens.iter().sum() } else { 0 });
        let mut rest = &mut own[..];
        for part in (0..rails.count)
            .filter(|_| is_packed)
            .flat_map(|rail| rails.parts(step, rail))
        {
            let into = rest
                .split_off_mut(..rails.wide(part.len()))
                .expect("it was counted");
            partial.widen(operands.input(part), into);
        }
        if place.1 > 1 {
            let (len, longest) = (lens[place.0], lens.iter().copied().max().unwrap_or(0));
            let packed = std::mem::replace(&mut own, Room::scratch(len));
            let input = if is_packed {
                &packed
            } else {
                operands.input(rails.span(step))
            };
            let plan = Plan::step(
                Kind::ReduceScatter,
                place,
                None,
                [Blocks::packed(lens.into_iter()), Blocks::Same(0..len)],
                longest,
            );
            self.exchange(
                plan.folding(partial.kernel()),
                Operands::apart(input, &mut own),
            )
            .await?;
        }
        if let [only] = &mut loads[..] {
            only.bytes = own;
            return Ok(loads);
        }
        let mut rest = &own[..];
        for load in &mut loads {
            load.bytes = copy(
                rest.split_off(..rails.wide(load.vector.len * rails.width))
                    .expect("it was counted"),
            );
        }
        Ok(loads)
    }

    async fn begin_hop(&self, rails: &Rails<'_>, number: usize, load: &mut Load) -> Result<()> {
        let hop = rails.schedule.hop(number, &load.vector);
        for (host, range) in &hop.sends {
            self.send(
                rails.carrier(*host, load.rail),
                load.elements(range, rails.width_before(number)),
            )
            .await?;
        }
        load.hop = Some(hop);
        Ok(())
    }

    /// Puts together what the hop brings. Where that overlaps, it is folded.
    async fn end_hop(
        &self,
        rails: &Rails<'_>,
        number: usize,
        hop: Hop,
        load: &mut Load,
    ) -> Result<()> {
        let (before, after) = (rails.width_before(number), rails.width_before(number + 1));
        let mut packets = Vec::new();
        for (host, range) in &hop.receives {
            packets.push(match *host == rails.schedule.here {
                true => None,
                false => Some(
                    self.receive(rails.carrier(*host, load.rail), Some(range.len() * before))
                        .await?,
                ),
            });
        }
        let holds = if hop.receives.is_empty() {
            0..0
        } else {
            hop.holds
        };
        let (mut bytes, mut at) = (Room::scratch(holds.len() * after), holds.start);
        while at < holds.end {
            let legs = || {
                (hop.receives.iter().zip(&packets)).filter(|((_, range), _)| range.contains(&at))
            };
            let end = legs()
                .map(|((_, range), _)| range.end)
                .min()
                .expect("the legs cover what is held");
            let sources: SmallVec<[_; 8]> = legs()
                .map(|((_, range), packet)| match packet {
                    Some(packet) => {
                        &packet.payload()[(at - range.start) * before..(end - range.start) * before]
                    }
                    None => load.elements(&(at..end), before),
                })
                .collect();
            let into = &mut bytes[(at - holds.start) * after..(end - holds.start) * after];
            match (
                rails.partial,
                rails.schedule.rising_hops().saturating_sub(number),
            ) {
                (None, _) | (_, 0) => into.copy_from_slice(sources[0]),
                (Some(partial), 1) => partial.finish(&sources, into),
                (Some(partial), _) => partial.combine(&sources, into),
            }
            at = end;
        }
        (load.bytes, load.holds) = (bytes, holds);
        Ok(())
    }

    /// Takes what the carriers of this host hold to the ranks that need it.
    async fn end_piece(
        &mut self,
        rails: &Rails<'_>,
        step: usize,
        loads: Vec<Load>,
        operands: &mut Operands<'_>,
    ) -> Result<()> {
        let (group, place, plan) = (self.group, self.place(), rails.plan);
        let own = match <[Load; 1]>::try_from(loads) {
            Ok([only]) => only.bytes,
            Err(loads) => Room::joining(loads.iter().map(|load| &load.bytes[..])),
        };
        let root = self
            .op
            .root
            .map(|root| group.on_this_host(GroupRank::new(root)));
        let (kind, root) = match (plan.kind, root) {
            (Kind::ReduceScatter, _) => {
                operands
                    .output(piece(plan.receives.of(0), rails.piece_bytes, step))
                    .copy_from_slice(&own);
                return Ok(());
            }
            (Kind::Broadcast, Some(Some(_))) | (Kind::Reduce, Some(None)) => return Ok(()),
            (Kind::Reduce, Some(root)) => (Kind::Gather, root.map(|root| root.index())),
            _ => (Kind::AllGather, None),
        };
        let lens = rails.lens(step);
        let mut packed = Room::scratch(if rails.has_blocks {
            lens.iter().sum()
        } else {
            0
        });
        let (longest, sends) = (
            lens.iter().copied().max().unwrap_or(0),
            Blocks::Same(0..own.len()),
        );
        let output = match plan.has_output && !rails.has_blocks {
            true => operands.output(rails.span(step)),
            false => &mut packed,
        };
        let gathering = Plan::step(
            kind,
            place,
            root,
            [sends, Blocks::packed(lens.into_iter())],
            longest,
        );
        match place.1 {
            1 => output.copy_from_slice(&own),
            _ => {
                self.exchange(gathering, Operands::apart(&own, output))
                    .await?
            }
        }
        let mut rest = &packed[..];
        for part in (0..rails.count)
            .filter(|_| rails.has_blocks)
            .flat_map(|rail| rails.parts(step, rail))
        {
            let from = rest.split_off(..part.len()).expect("it was counted");
            operands.output(part).copy_from_slice(from);
        }
        Ok(())
    }
}
