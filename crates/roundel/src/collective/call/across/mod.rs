//! One collective on one rank of a group that spans hosts.
//!
//! Every call begins with the [`agreement`], whose pattern of packets is the same whatever the ranks
//! asked for. A small call's data rides on it ([`small`]). A larger one then streams in pieces, so
//! that the work within a host overlaps that between hosts:
//!
//! - [`fold`]: a host reduces each piece, and its leader sends the result to the host that owns it.
//! - [`spread`]: data that every rank needs reaches each host once, through its leader.
//! - [`pairs`]: data that one rank needs goes straight to it.
//!
//! The steps within a host are ordinary [`Call`]s on its control block. The whole is written as a
//! future, only to have the compiler make the state machine: it has no waker, and is polled like any
//! other call.

mod agreement;
mod fold;
mod pairs;
mod small;
mod spread;

use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::plan::Plan;
use super::{Call, bad_news, counts};
use crate::collective::engine::Drive;
use crate::collective::header::{Content, Header};
use crate::collective::hosts::{Hosts, Packet, Room, garbled};
use crate::collective::link::{Link, Topic};
use crate::collective::op::{Kind, Op};
use crate::collective::span::{Operands, Span};
use crate::tensor::{DType, Partial};
use crate::{Error, Result};

/// About how much a leader sends in one step of a pipeline, to all hosts together.
const STEP_BYTES: usize = 16 << 20;
/// A message is cut into this many steps, if that leaves the pieces at least [`FAIR_PIECE`] long.
const STEPS: usize = 4;
/// A shorter piece loses more to the cost of a packet than it gains by overlapping.
const FAIR_PIECE: usize = 256 << 10;
/// The shortest piece, however many peers share a step.
const LEAST_PIECE: usize = 16 << 10;

pub(in crate::collective) struct Across {
    future: Pin<Box<dyn Future<Output = Result<Verdict>> + Send>>,
    bytes: usize,
}

/// The result of a call on which all ranks are still in step. Any other error ends the group.
type Verdict<T = ()> = Result<T>;

impl Across {
    /// # Safety
    /// As for [`Call::prepare`]. Each poll must be given this same `link`, which must span hosts.
    pub(in crate::collective) unsafe fn new(
        link: &Link,
        op: &Op,
        operands: Result<Operands>,
    ) -> Self {
        let mut plan = Plan::nothing();
        let prepared = operands.and_then(|operands| plan.prepare(link.seat, op, &operands));
        let (header, refusal) = match prepared {
            Ok(header) => (header, None),
            Err(reason) => {
                plan = Plan::nothing();
                (Header::new(op, None, 0), Some(reason))
            }
        };
        // SAFETY: the future runs only inside `poll`, whose caller then has the link borrowed.
        let link: &'static Link = unsafe { &*std::ptr::from_ref(link) };
        let rank = Rank {
            link,
            hosts: link.hosts.as_deref().expect("the group spans hosts"),
            op: op.clone(),
            header,
        };
        Self {
            bytes: plan.input.len.max(plan.output.len),
            future: Box::pin(async move { rank.run(plan, refusal).await }),
        }
    }

    /// Goes as far as it can without waiting. Returns the result once there is one.
    pub(in crate::collective) fn poll(
        &mut self,
        link: &Link,
        drive: &mut Drive,
    ) -> Option<Result<()>> {
        let hosts = link.hosts.as_deref().expect("the group spans hosts");
        if drive.defers(self.bytes) {
            return None;
        }
        let (moves, mut context) = (hosts.moves(), Context::from_waker(Waker::noop()));
        let mut polled = self.future.as_mut().poll(&mut context);
        if polled.is_pending()
            && let Some(rank) = link.anyone_gone().then(|| hosts.deserter()).flatten()
        {
            link.fail(link.departure_of(rank), drive);
            polled = self.future.as_mut().poll(&mut context);
        }
        drive.streamed |= hosts.moves() != moves;
        match polled {
            Poll::Pending => None,
            Poll::Ready(Ok(verdict)) => {
                hosts.complete(link, drive);
                Some(verdict)
            }
            Poll::Ready(Err(cause)) => Some(Err(link.fail(cause, drive))),
        }
    }
}

/// One rank, for the length of one call.
///
/// Its methods use the memory of the plans that they are given, which [`Across::new`] vouches for.
struct Rank {
    link: &'static Link,
    hosts: &'static Hosts,
    op: Op,
    header: Header,
}

impl Rank {
    async fn run(&self, mut plan: Plan, mut refusal: Option<Error>) -> Result<Verdict> {
        self.link.failure().map_or(Ok(()), Err)?;
        self.hosts.enter(self.header, self.link);
        if self.header.is_uneven() && refusal.is_none() {
            refusal = match self.exchange_counts(&mut plan).await? {
                Ok(refusal) => refusal,
                Err(discord) => return Ok(Err(discord)),
            };
            // Here every rank knows the longest block, so a damaged count cannot add steps.
            if matches!(plan.kind, Kind::AllGather | Kind::ReduceScatter) {
                plan.longest = plan.longest_here(self.size());
            }
        }
        if plan.kind != Kind::Permute || small::Layout::new(&plan, None, self.hosts).is_some() {
            let partial = self.op.reduce.filter(|_| plan.kernel.is_some());
            let partial = partial.map(|reduce| Partial::new(plan.dtype, reduce, self.size()));
            return Ok(self
                .collective(&plan, partial.transpose()?, refusal)
                .await?
                .map(drop));
        }
        // Only its receivers know where a rank's data goes.
        let own = [self.op.source.map_or(u64::MAX, |source| source as u64)];
        let mut sources = vec![0; self.size()];
        if let Err(discord) = self.exchange(Kind::AllGather, &own, &mut sources).await? {
            return Ok(Err(discord));
        }
        let wants = |&rank: &usize| sources[rank] == self.hosts.rank as u64;
        self.pairs(&plan, (0..self.size()).filter(wants).collect())
            .await?;
        self.close().await.map(Ok)
    }

    /// Agrees on the call's header, and does what `plan` says. Returns the greatest count in a header.
    async fn collective(
        &self,
        plan: &Plan,
        partial: Option<Partial>,
        refusal: Option<Error>,
    ) -> Result<Verdict<u64>> {
        let small = small::Layout::new(plan, partial, self.hosts).filter(|_| refusal.is_none());
        let verdict = self.agree(small.as_ref(), refusal).await?;
        if verdict.is_err() || small.is_some() {
            return Ok(verdict);
        }
        match (plan.kind, partial) {
            (_, Some(partial)) => self.fold(plan, partial).await?,
            (Kind::Broadcast, _) => self.broadcast(plan).await?,
            (Kind::AllGather | Kind::Split, _) => self.all_gather(plan).await?,
            _ => self.pairs(plan, plan.targets.clone().collect()).await?,
        }
        // An all-reduce ends with a broadcast from the leader, which serves as well.
        if plan.kind != Kind::AllReduce {
            self.close().await?;
        }
        Ok(verdict)
    }

    /// A collective of `kind` on words of the call's own.
    async fn exchange(
        &self,
        kind: Kind,
        input: &[u64],
        output: &mut [u64],
    ) -> Result<Verdict<u64>> {
        let (op, mut plan) = (Op::new(kind, None, self.op.root), Plan::nothing());
        plan.prepare(self.link.seat, &op, &Operands::apart(input, output))?;
        self.collective(&plan, None, None).await
    }

    /// Sends the length of each uneven block the way that the block will go. Returns this rank's
    /// reason to refuse, if one is not what it expects.
    async fn exchange_counts(&self, plan: &mut Plan) -> Result<Verdict<Option<Error>>> {
        let kind = match plan.kind {
            Kind::ReduceScatter => Kind::AllToAll,
            kind => kind,
        };
        let blocks = |divided| if divided { self.size() } else { 1 };
        let sent = (0..blocks(kind.scatters())).map(|rank| plan.sends.of(rank).len() as u64);
        let (sent, mut coming) = (sent.collect::<Vec<_>>(), vec![0; blocks(kind.gathers())]);
        let longest = self.exchange(kind, &sent, &mut coming).await?;
        let coming = |source: usize| coming[source.min(coming.len() - 1)];
        Ok(longest.map(|longest| counts::check(plan, longest, self.hosts.rank, coming).err()))
    }

    fn size(&self) -> usize {
        self.hosts.roster.size()
    }

    /// The bytes in a packet, when `total` go to each of `peers`.
    fn piece_bytes(&self, total: usize, peers: usize) -> usize {
        let most = (STEP_BYTES / peers).min(self.hosts.piece_bytes());
        let steps = total.div_ceil((total / STEPS).max(FAIR_PIECE).min(most));
        (total.div_ceil(steps.max(1)).max(LEAST_PIECE)).next_multiple_of(256)
    }

    /// Polls until there is a result, or the group ends.
    async fn until<T>(&self, mut poll: impl FnMut() -> Option<Result<T>>) -> Result<T> {
        let mut step = || {
            poll().or_else(|| {
                let cause = self.link.failure()?;
                poll().or(Some(Err(cause)))
            })
        };
        poll_fn(|_| step().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Posts a round on this host, whose payload has been written, and waits until it is complete.
    async fn round(&self, header: Header, content: Content, note_len: usize) -> Result<()> {
        let (link, mut arrived) = (self.link, 0);
        if link.post(header, content, note_len) {
            let wake = |drive: &mut Drive| {
                (link.peers()).for_each(|peer| link.wake(peer, Topic::Collectives, true, drive));
            };
            Drive::ringing(link, wake);
            return Ok(());
        }
        self.until(|| {
            let Some(missing) = link.first_missing(arrived) else {
                return Some(Ok(()));
            };
            arrived = missing;
            Drive::ringing(link, |drive| bad_news(link, drive));
            None
        })
        .await
    }

    /// Once any rank is past this, its host has sent all that it had to.
    async fn close(&self) -> Result<()> {
        self.round(self.header, Content::Data, 0).await
    }

    /// Runs a collective among the ranks of this host, on memory that outlives it.
    async fn locally(&self, op: Op, input: Span, output: Span) -> Result<()> {
        let (link, mut call) = (self.link, Call::new());
        // SAFETY: the memory is the plan's or the caller's own, and the call is polled to its end.
        unsafe { call.prepare(link, &op, Ok(&Operands::new(input, output, DType::U8))) };
        let mut step = || Drive::ringing(link, |drive| call.poll(link, drive));
        poll_fn(|_| step().map_or(Poll::Pending, Poll::Ready)).await
    }

    async fn send(&self, to: usize, packet: &Packet) -> Result<()> {
        self.until(|| self.hosts.send_data(to, packet)).await
    }

    /// Sends one packet to the leader of each of `hosts`, and returns it.
    async fn send_to_hosts(
        &self,
        hosts: impl IntoIterator<Item = usize>,
        room: Room,
    ) -> Result<Packet> {
        let packet = self.hosts.data(None, room);
        for host in hosts {
            self.send(self.hosts.roster.leader(host), &packet).await?;
        }
        Ok(packet)
    }

    async fn receive_any_length(&self, from: usize) -> Result<Room> {
        self.until(|| self.hosts.receive_data(from, self.link))
            .await
    }

    async fn receive(&self, from: usize, len: usize) -> Result<Room> {
        let room = self.receive_any_length(from).await?;
        match room.payload().len() {
            found if found == len => Ok(room),
            found => Err(garbled(format_args!(
                "{found} bytes from rank {from}, and not {len}"
            ))),
        }
    }

    async fn receive_from_host(&self, host: usize, len: usize) -> Result<Room> {
        self.receive(self.hosts.roster.leader(host), len).await
    }
}

/// The part of `block` that is piece `number`, when each has `len` bytes. It is empty past the end.
fn piece(block: Range<usize>, len: usize, number: usize) -> Range<usize> {
    let start = (block.start + number * len).min(block.end);
    start..(start + len).min(block.end)
}

/// The payload of a packet that only a leader has, to be read.
fn payload_of(packet: Option<&Packet>) -> Span {
    packet.map_or(Span::EMPTY, |packet| Span::of(packet.payload()))
}
