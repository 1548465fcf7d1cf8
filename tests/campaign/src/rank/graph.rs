//! A buffer that lives from step to step, through feeds, donations, reductions and sends.
//!
//! Nothing here waits for the step before it, so only the library's tracking keeps them in order.

use std::rc::Rc;
use std::thread::JoinHandle;

use fastrand::Rng;
use roundel::collective::Route;
use roundel::task::Spawner;
use roundel::{Buffer, Device, Feed, Reduce, Result, Shape};

use super::collective::check_buffer;
use super::{Finish, Group, Outcome, Rank, Slot};
use crate::model::{PERIOD, draw_count, pick, repeat, stream};

/// Small enough that the loader keeps finding the infeed full.
const INFEED_BYTES: usize = 32 << 10;
const SHIFT_TAG: u32 = 7;

type Period = [u32; PERIOD];

#[derive(Clone, Copy, Debug)]
enum Action {
    /// A new buffer, of a new length.
    Import,
    /// An execution that is donated the buffer, and mixes the infeed's next item into it.
    Infeed,
    /// An execution that reads it, and may still be waiting when the next donation is issued.
    Read,
    Copy,
    Outfeed,
    /// An all-reduce in its memory.
    ChainedAllReduce,
    /// Each rank passes it to the next.
    ChainedShift,
}

pub(super) struct Graph {
    pub(super) device: Device,
    infeed: Feed,
    outfeed: Feed,
    loader: Option<JoinHandle<()>>,
    seed: u64,
    popped: usize,
    buffer: Buffer,
    len: usize,
    /// The model of every rank's buffer.
    model: Vec<Period>,
}

fn period(seed: u64, rank: usize) -> Period {
    let mut rng = stream(seed, rank);
    std::array::from_fn(|_| rng.u32(..))
}

/// The seed and the length of each rank's item at `index`.
fn item(seed: u64, index: usize) -> (u64, usize) {
    let mut rng = stream(seed, index);
    let most = pick(&mut rng, &[PERIOD, 256, 1024, INFEED_BYTES / 4]);
    (rng.u64(..), rng.usize(PERIOD..=most))
}

fn mix(state: &mut [u32], item: &[u32]) {
    for chunk in state.chunks_mut(PERIOD) {
        for (word, new) in chunk.iter_mut().zip(item) {
            *word = word.rotate_left(5).wrapping_add(*new);
        }
    }
}

fn load(infeed: &Feed, seed: u64, rank: usize) -> Result<()> {
    (0..).try_for_each(|index| {
        let (seed, len) = item(seed, index);
        let (shape, words) = (Shape::of::<u32>([len])?, repeat(&period(seed, rank), len));
        match index % 3 {
            0 => infeed.push_slice(&shape, &words),
            1 => infeed.push(&infeed.device().copy_from(&words)?),
            _ => {
                let mut slot = infeed.reserve(&shape)?;
                slot.view::<&mut [u32]>()?.copy_from_slice(&words);
                slot.push()
            }
        }
    })
}

fn check_words(buffer: &Buffer, period: &Period, len: usize) -> Outcome {
    check_buffer(buffer, bytemuck::cast_slice(&repeat(period, len)))
}

impl Graph {
    pub(super) fn new(spawner: &Spawner, seed: u64, rank: usize, ranks: usize) -> Result<Self> {
        let device = Device::cpu(spawner).build();
        let infeed = Feed::infeed(&device).budget(INFEED_BYTES).build()?;
        let feed = infeed.clone();
        let loader = move || drop(feed.close_after(|| load(&feed, seed, rank)));
        Ok(Self {
            outfeed: Feed::outfeed(&device).budget(1 << 30).build()?,
            buffer: device.copy_from(&[0u32; PERIOD])?,
            loader: Some(std::thread::spawn(loader)),
            device,
            infeed,
            seed,
            popped: 0,
            len: PERIOD,
            model: vec![[0; PERIOD]; ranks],
        })
    }

    /// Frees what is kept for reuse, which would hide a leak or pass for one.
    pub(super) fn trim(&mut self) -> Result<()> {
        self.buffer = self.device.copy_from(&[0u32; PERIOD])?;
        self.len = PERIOD;
        self.model.fill([0; PERIOD]);
        self.outfeed = Feed::outfeed(&self.device).budget(1 << 30).build()?;
        self.device.trim_memory();
        Ok(())
    }

    fn act_alone(&mut self, action: Action, me: usize, rng: &mut Rng) -> Outcome<Finish> {
        let (now, len, ranks) = (self.model[me], self.len, self.model.len());
        let result = match action {
            Action::Import => {
                let seed = rng.u64(..);
                self.len = draw_count(rng, 4, ranks, 8 * ranks);
                self.model = (0..ranks).map(|rank| period(seed, rank)).collect();
                self.buffer = self.device.copy_from(&repeat(&self.model[me], self.len))?;
                return Ok(Box::new(|| Ok(())));
            }
            Action::Infeed => {
                let (seed, len) = item(self.seed, self.popped);
                self.popped += 1;
                for (rank, state) in self.model.iter_mut().enumerate() {
                    mix(state, &period(seed, rank));
                }
                let item = self.infeed.pop()?.expect("an endless infeed");
                let execution = self.device.execute("mix").donate(&self.buffer).read(&item);
                self.buffer = execution.run(|state: &mut [u32], item: &[u32]| mix(state, item))?;
                check_words(&item, &period(seed, me), len)?;
                return Ok(Box::new(|| Ok(())));
            }
            Action::Read => (self.device.execute("read").read(&self.buffer))
                .output(self.buffer.shape())
                .run(|state: &[u32], copy: &mut [u32]| copy.copy_from_slice(state))?,
            Action::Copy => self.buffer.copy_to(&self.device)?,
            _ => {
                let outfeed = self.outfeed.clone();
                outfeed.push(&self.buffer)?;
                let pop = move || check_words(&outfeed.pop()?.expect("an open outfeed"), &now, len);
                return Ok(Box::new(pop));
            }
        };
        Ok(Box::new(move || check_words(&result, &now, len)))
    }

    /// The model follows every group of the slot, as ranks carry its results into other groups.
    fn model_together(&mut self, action: Action, slot: &Slot) {
        for members in &slot.parts {
            let mut states: Vec<Period> = members.iter().map(|&rank| self.model[rank]).collect();
            if let Action::ChainedShift = action {
                states.rotate_right(1);
            } else {
                let sum = |at| states.iter().fold(0u32, |sum, it| sum.wrapping_add(it[at]));
                states = vec![std::array::from_fn(sum); members.len()];
            }
            for (&rank, state) in members.iter().zip(states) {
                self.model[rank] = state;
            }
        }
    }

    fn act_together(&mut self, action: Action, Group { comm, .. }: &Group) -> Outcome<Finish> {
        let mut sent = roundel::task::Token::ready();
        self.buffer = if let Action::ChainedShift = action {
            let route = |ahead| Route::rank((comm.rank() + ahead) % comm.size()).tag(SHIFT_TAG);
            sent = comm.send_buffer(route(1), &self.buffer)?;
            comm.receive_buffer(route(comm.size() - 1), &self.device, self.buffer.shape())?
        } else {
            let spare = self.device.copy_from::<u32>(&[])?;
            comm.all_reduce_buffer(std::mem::replace(&mut self.buffer, spare), Reduce::Sum)?
        };
        let ready = self.buffer.ready()?;
        Ok(Box::new(move || Ok(ready.wait().and(sent.wait())?)))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.infeed.close();
        let loader = self.loader.take().expect("one drop");
        loader.join().expect("the loader");
    }
}

impl Rank<'_> {
    pub(super) fn graph_step(&mut self, slot: usize, rng: &mut Rng) {
        use Action::{ChainedAllReduce, ChainedShift, Copy, Import, Infeed, Outfeed, Read};
        let (reduce, shift) = (ChainedAllReduce, ChainedShift);
        let actions = [
            Import, Infeed, Infeed, Infeed, Read, Read, Copy, Outfeed, Outfeed,
        ];
        let action = match rng.u8(..4) {
            0 => pick(rng, &[reduce, reduce, shift]),
            _ => pick(rng, &actions),
        };
        if self.me == 0 {
            self.report
                .tally
                .add("operations", format_args!("{action:?}"), 1);
        }
        if !matches!(action, ChainedAllReduce | ChainedShift) {
            let finish = self.graph.act_alone(action, self.me, rng);
            return self.follow_chained(Rc::new(action), None, finish);
        }
        self.graph.model_together(action, &self.slots[slot]);
        if let Some(group) = self.slots[slot].group.clone() {
            let finish = self.graph.act_together(action, &group);
            self.follow_chained(Rc::new(action), Some(&group), finish);
        }
    }
}
