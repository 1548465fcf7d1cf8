//! The four loops that are timed, and the checks of their results.
//!
//! An item is its number, and then words that are all [`FILLER`].

use roundel::{Buffer, Device, Feed, Result, Shape};
use std::thread;
use std::time::{Duration, Instant};

const FILLER: u32 = 0x9e37_79b9;
/// The timed rounds of each loop.
const ROUNDS: usize = 5;
/// A step is made at least this many times as long as a bare copy.
const STEP_OVER_COPY: f64 = 2.0;
const MAX_PASSES: u32 = 1 << 16;

/// What differs between the kinds of device.
pub(super) trait Target: Sync {
    fn device(&self) -> &Device;

    /// Times getting `items` of `words` to the device with no feed, through a ring of `slots`.
    fn bare(&self, words: usize, slots: usize, items: usize) -> Result<Duration>;

    /// Issues a step, which adds the words of `batch` to `total`, `passes` times over.
    fn step(&self, total: Buffer, batch: &Buffer, passes: u32) -> Result<Buffer>;
}

/// The times are medians, for one item.
pub(super) struct Row {
    pub(super) bare_us: f64,
    pub(super) infeed_us: f64,
    pub(super) resident_us: f64,
    pub(super) fed_us: f64,
    pub(super) passes: u32,
    pub(super) wrong: usize,
}

/// How many items the feed has room for: what fits in its default budget, within reason.
pub(super) fn slots(size: usize) -> usize {
    ((64 << 20) / size).clamp(4, 64)
}

/// Writes all of an item.
pub(super) fn write(item: &mut [u32], number: usize) {
    item[0] = number as u32;
    item[1..].fill(FILLER);
}

pub(super) fn measure(target: &dyn Target, size: usize, items: usize) -> Result<Row> {
    let (words, slots) = (size / 4, slots(size));
    let mut loops = Loops {
        target,
        shape: Shape::of::<u32>([words])?,
        words,
        infeed: Feed::infeed(target.device())
            .budget(slots * size.max(64))
            .build()?
            .without_zeroing(),
        wrong: 0,
    };
    let mut first = vec![0; words];
    write(&mut first, 0);
    // As many as there are slots, so that both loops have as much to keep in the caches.
    let resident = (0..slots).map(|_| target.device().copy_from(&first));
    let resident = resident.collect::<Result<Vec<_>>>()?;
    loops.warm_up(slots)?;

    let trial = items.min(8);
    let copy = target.bare(words, slots, trial)?;
    let mut passes = 1;
    loops.resident(&resident, passes, 1)?;
    while passes < MAX_PASSES
        && loops.resident(&resident, passes, trial)? < copy.mul_f64(STEP_OVER_COPY)
    {
        passes *= 2;
    }

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([
            target.bare(words, slots, items)?,
            loops.transfer(items)?,
            loops.resident(&resident, passes, items)?,
            loops.fed(passes, items)?,
        ]);
    }
    let [bare_us, infeed_us, resident_us, fed_us] = std::array::from_fn(|index| {
        rounds.sort_by_key(|round| round[index]);
        rounds[ROUNDS / 2][index].as_secs_f64() * 1e6 / items as f64
    });
    Ok(Row {
        bare_us,
        infeed_us,
        resident_us,
        fed_us,
        passes,
        wrong: loops.wrong,
    })
}

struct Loops<'a> {
    target: &'a dyn Target,
    shape: Shape,
    words: usize,
    infeed: Feed,
    wrong: usize,
}

impl Loops<'_> {
    fn send(&self, number: usize) -> Result<()> {
        let mut slot = self.infeed.reserve(&self.shape)?;
        let item = slot.view::<&mut [u32]>()?;
        // One core writes more slowly than a GPU's bus copies, and the bare copy writes nothing.
        match self.target.device().cuda_ordinal() {
            Some(_) if item[self.words - 1] == FILLER => item[0] = number as u32,
            _ => write(item, number),
        }
        slot.push()
    }

    fn pop(&self) -> Result<Buffer> {
        Ok(self.infeed.pop()?.expect("only an error closes the feed"))
    }

    /// Has every slot in use at once, so that no timed round allocates one.
    fn warm_up(&mut self, slots: usize) -> Result<()> {
        (0..slots).try_for_each(|number| self.send(number))?;
        (0..slots).try_for_each(|number| self.check_item(&self.pop()?, number))
    }

    /// Times `consume`, and the wait for its result, while another thread sends `items`.
    fn feeding(
        &self,
        items: usize,
        consume: impl FnOnce() -> Result<Buffer>,
    ) -> Result<(Duration, Buffer)> {
        let close = |error: &roundel::Error| self.infeed.close_with(error.clone());
        thread::scope(|scope| {
            let load = || {
                (0..items)
                    .try_for_each(|number| self.send(number))
                    .inspect_err(close)
            };
            thread::Builder::new().spawn_scoped(scope, load)?;
            time(consume).inspect_err(close)
        })
    }

    fn transfer(&mut self, items: usize) -> Result<Duration> {
        let (time, last) = self.feeding(items, || {
            (1..items).try_for_each(|_| self.pop().map(drop))?;
            self.pop()
        })?;
        self.check_item(&last, items - 1).map(|()| time)
    }

    fn resident(&mut self, batches: &[Buffer], passes: u32, items: usize) -> Result<Duration> {
        let zero = self.target.device().copy_from(&[0u32])?;
        let step = |total, batch| self.target.step(total, batch, passes);
        let (time, total) = time(|| batches.iter().cycle().take(items).try_fold(zero, step))?;
        self.check_total(&total, passes, std::iter::repeat_n(0, items))
            .map(|()| time)
    }

    fn fed(&mut self, passes: u32, items: usize) -> Result<Duration> {
        let zero = self.target.device().copy_from(&[0u32])?;
        let step = |total, _| self.target.step(total, &self.pop()?, passes);
        let (time, total) = self.feeding(items, || (0..items).try_fold(zero, step))?;
        self.check_total(&total, passes, 0..items).map(|()| time)
    }

    fn check_item(&mut self, item: &Buffer, number: usize) -> Result<()> {
        let words = item.to_vec::<u32>()?;
        let right = words[0] == number as u32 && words[1..].iter().all(|&word| word == FILLER);
        self.wrong += usize::from(!right);
        Ok(())
    }

    fn check_total(
        &mut self,
        total: &Buffer,
        passes: u32,
        numbers: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let filler = FILLER.wrapping_mul((self.words - 1) as u32);
        let once = numbers.fold(0u32, |sum, number| {
            sum.wrapping_add(number as u32).wrapping_add(filler)
        });
        self.wrong += usize::from(total.to_vec::<u32>()? != [once.wrapping_mul(passes)]);
        Ok(())
    }
}

/// Times `issue` and the wait for the buffer that it gives.
fn time(issue: impl FnOnce() -> Result<Buffer>) -> Result<(Duration, Buffer)> {
    let start = Instant::now();
    let last = issue()?;
    last.ready()?.wait()?;
    Ok((start.elapsed(), last))
}
