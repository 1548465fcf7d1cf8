//! A few calls on all the ranks of a group, with damage between them and during them.
//!
//! Without damage every result must be exact. With it a call may fail or give other data, as there are
//! no checksums. But it must end, and touch no private memory except its output.

use std::time::Duration;

use super::call::{Call, block, length};
use super::scribble::{Topic, scribble};
use crate::collective::{Communicator, CommunicatorBuilder, Route};
use crate::fuzz::Input;
use crate::{Result, Returned, WaitPolicy};

/// The elements on each side of an operand, and what they hold.
const MARGIN: [u32; 16] = [0xa5a5_a5a5; 16];

struct Operand {
    memory: Box<dyn Memory>,
    /// A damaged address can lead anywhere in the shared heap.
    is_private: bool,
}

trait Memory: AsRef<[u32]> + AsMut<[u32]> + Send {}

impl<T: AsRef<[u32]> + AsMut<[u32]> + Send> Memory for T {}

impl Operand {
    fn new(comm: &Communicator, data: &[u32], wants_heap: bool) -> Self {
        let whole = [&MARGIN, data, &MARGIN].concat();
        let shared = wants_heap
            .then(|| comm.allocate(whole.len()).ok())
            .flatten();
        let is_private = shared.is_none();
        let memory: Box<dyn Memory> = match shared {
            Some(mut shared) => {
                shared.copy_from_slice(&whole);
                Box::new(shared)
            }
            None => Box::new(whole),
        };
        Self { memory, is_private }
    }

    /// Checks its margins, and its elements if they are known.
    #[track_caller]
    fn check(&self, expected: Option<&[u32]>, is_hostile: bool) {
        if self.is_private || !is_hostile {
            let whole = (*self.memory).as_ref();
            assert!(whole.starts_with(&MARGIN) && whole.ends_with(&MARGIN));
            assert!(expected.is_none_or(|expected| expected == self.as_ref()));
        }
    }
}

impl AsRef<[u32]> for Operand {
    fn as_ref(&self) -> &[u32] {
        let whole = (*self.memory).as_ref();
        &whole[MARGIN.len()..whole.len() - MARGIN.len()]
    }
}

impl AsMut<[u32]> for Operand {
    fn as_mut(&mut self) -> &mut [u32] {
        let end = MARGIN.len() + self.as_ref().len();
        &mut (*self.memory).as_mut()[MARGIN.len()..end]
    }
}

fn handed_back<M>(outcome: Result<M, Returned<M>>) -> (M, bool) {
    outcome.map_or_else(|returned| (returned.value, false), |memory| (memory, true))
}

pub(super) struct Program {
    pub(super) options: CommunicatorBuilder,
    pub(super) is_hostile: bool,
}

impl Program {
    pub(super) fn new(input: &mut Input) -> Self {
        let is_hostile = !input.one_in(8);
        let limit = Duration::from_millis(if is_hostile { 15 } else { 30_000 });
        let policy = WaitPolicy::default().warn_after(None).fail_after(limit);
        let mut options = Communicator::builder().wait_policy(policy);
        options.settings.staging_limit = input.pick(&[Some(0), Some(0), Some(512), None]);
        options.settings.fan_in = input.one_in(6).then_some(2);
        Self {
            options,
            is_hostile,
        }
    }

    /// Returns whether every call succeeded.
    pub(super) fn run(&self, input: &mut Input, ranks: &[Communicator], scribbles: bool) -> bool {
        let mut run = Run {
            input,
            ranks,
            is_hostile: self.is_hostile,
            scribbles: scribbles && self.is_hostile,
        };
        let mut succeeded = true;
        for _ in 0..=run.input.below(3) {
            succeeded &= match run.input.below(8) {
                ..4 => run.collective(),
                4..7 => run.message(),
                _ => run.split(),
            };
        }
        for comm in ranks {
            run.disturb(comm.rank(), Topic::Messages);
            comm.close();
        }
        succeeded
    }
}

struct Run<'a, 'b> {
    input: &'a mut Input<'b>,
    ranks: &'a [Communicator],
    is_hostile: bool,
    scribbles: bool,
}

impl Run<'_, '_> {
    /// Lets the ranks' threads go a little further, and then perhaps writes to the words of `rank` or
    /// of another.
    fn disturb(&mut self, rank: usize, topic: Topic) {
        for _ in 0..usize::from(self.scribbles) * self.input.pick(&[0, 0, 1, 2]) {
            (0..self.input.below(4)).for_each(|_| std::thread::yield_now());
            let victim = (rank + self.input.pick(&[0, 0, 0, 0, 0, 1, 2, 3])) % self.ranks.len();
            scribble(self.input, &self.ranks[victim].stream.group.team, topic);
        }
    }

    fn collective(&mut self) -> bool {
        let (size, is_hostile) = (self.ranks.len(), self.is_hostile);
        let call = Call::new(self.input, size);
        let (heaps, first) = (self.input.pick(&[!0, !0, 0, 1]), self.input.below(size));
        let blocks = self.input.one_in(2);
        let (mut started, mut ended) = (Vec::new(), Vec::new());
        for turn in 0..size {
            let rank = (first + turn) % size;
            let (comm, wants_heap) = (&self.ranks[rank], heaps >> rank & 1 != 0);
            let data = (call.input(rank), call.output(rank));
            let input = Operand::new(comm, &data.0, wants_heap);
            let mut output = Operand::new(comm, &vec![0; data.1.len()], wants_heap);
            if blocks && turn == size - 1 {
                let outcome = comm.run(&call.op(comm), input.as_ref(), output.as_mut());
                ended.push((data, ((input, output), outcome.is_ok())));
            } else {
                started.push((data, comm.start(&call.op(comm), input, output)));
            }
            self.disturb(rank, Topic::Collectives);
        }
        ended.extend((started.into_iter()).map(|(data, call)| (data, handed_back(call.wait()))));
        let mut succeeded = true;
        for (data, ((input, output), is_ok)) in &ended {
            assert!(is_hostile || *is_ok == call.dissenter.is_none());
            input.check(Some(&data.0), is_hostile);
            output.check((*is_ok && !is_hostile).then_some(&data.1), is_hostile);
            succeeded &= is_ok;
        }
        succeeded
    }

    fn message(&mut self) -> bool {
        let [from, to] = [(); 2].map(|()| self.input.below(self.ranks.len()));
        let (sender, receiver) = (&self.ranks[from], &self.ranks[to]);
        let data = block(from, to, length(self.input));
        let room = (data.len() + 1).saturating_sub(self.input.pick(&[1, 1, 0, 2]));
        let route = self.input.pick(&[Route::rank(from), Route::any()]);
        let message = Operand::new(sender, &data, !self.input.one_in(3));
        let mut output = Operand::new(receiver, &vec![0; room], self.input.one_in(2));

        let (sending, received);
        if self.input.one_in(3) {
            let receiving = receiver.start_receive(route, output);
            self.disturb(to, Topic::Messages);
            sending = sender.start_send(to, message);
            self.disturb(to, Topic::Messages);
            let ((memory, report), is_ok) = handed_back(receiving.wait());
            (output, received) = (memory, is_ok.then_some(report));
        } else {
            sending = sender.start_send(to, message);
            self.disturb(to, Topic::Messages);
            self.disturb(to, Topic::Messages);
            received = receiver.receive(route, output.as_mut()).ok();
        }
        handed_back(sending.wait())
            .0
            .check(Some(&data), self.is_hostile);
        output.check(None, self.is_hostile);
        assert!(self.is_hostile || received.is_some() == (data.len() <= room));
        if let Some(report) = received {
            assert!(report.source < self.ranks.len() && report.count <= room);
            let arrived = &output.as_ref()[..report.count];
            assert!(self.is_hostile || (report.source, arrived) == (from, &data));
        }
        received.is_some()
    }

    /// The ranks tell each other where the blocks of their new groups are.
    fn split(&mut self) -> bool {
        let (ranks, colors) = (self.ranks, self.input.byte());
        let color = |rank: usize| u32::from(colors >> rank & 1);
        let split = |comm: &Communicator| {
            let part = comm.split(Some(color(comm.rank())), 0).ok()??;
            part.barrier().ok().map(|()| part.size())
        };
        let sizes: Vec<_> = std::thread::scope(|scope| {
            let start = |rank: usize| {
                let thread = scope.spawn(move || split(&ranks[rank]));
                self.disturb(rank, Topic::Collectives);
                thread
            };
            let threads: Vec<_> = (0..ranks.len()).map(start).collect();
            self.disturb(0, Topic::Collectives);
            threads.into_iter().map(|it| it.join().unwrap()).collect()
        });
        for (rank, &size) in sizes.iter().enumerate() {
            let fellows = (0..ranks.len()).filter(|&other| color(other) == color(rank));
            assert!(self.is_hostile || size == Some(fellows.count()));
        }
        !sizes.contains(&None)
    }
}
