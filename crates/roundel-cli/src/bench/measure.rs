//! What each rank runs, whatever the transport.
//!
//! Before each call a rank rewrites its input, as it would a gradient, and waits at a barrier. The
//! call is timed on its own, the slowest rank counts, and the median of the calls is reported.

use super::case::Case;
use super::floor::Floor;
use super::memory::Memory;
use super::options::Options;
use super::pattern::Recipe;
use roundel::Result;
use roundel::collective::Communicator;
use roundel::tensor::{DType, Reduce};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// Contenders take up to this many turns, so that a change in the machine's load touches them all.
const MOST_TURNS: usize = 20;
const LEAST_CALLS_A_TURN: usize = 4;
const WARM_UP_CALLS: usize = 3;

/// The outcome for one size, element type and reduction. All ranks get the same.
pub(super) struct Row {
    pub(super) recipe: Recipe,
    pub(super) count: usize,
    pub(super) calls: usize,
    pub(super) median_us: f64,
    pub(super) floor_us: Option<f64>,
    /// Elements that were found wrong, over all ranks and calls.
    pub(super) wrong: u64,
}

/// Measures every variant in `options` at one size, and the `floor` beside them. The floor comes
/// with memory of its own if it cannot reach the others'.
pub(super) fn measure(
    group: &Communicator,
    options: &Options,
    size: usize,
    floor: Option<(Floor, Option<Memory>)>,
) -> Result<Vec<Row>> {
    let contender = |(dtype, reduce), floor| Contender {
        case: Case::new(options, Recipe { dtype, reduce }, group.rank(), size),
        floor,
        calls: 0,
        starts: Vec::new(),
        ends: Vec::new(),
        wrong: 0,
    };
    let mut all: Vec<_> = options
        .variants()
        .into_iter()
        .map(|variant| contender(variant, None))
        .collect();
    all.extend(floor.map(|floor| contender((DType::F32, Some(Reduce::Sum)), Some(floor))));

    let in_place = options.collective.is_in_place();
    let longest = |bytes: fn(&Case) -> usize| all.iter().map(|c| bytes(&c.case)).max().unwrap_or(0);
    let output_bytes = if in_place {
        0
    } else {
        longest(Case::result_bytes)
    };
    let mut memory = [
        Memory::new(group, options, longest(Case::input_bytes))?,
        Memory::new(group, options, output_bytes)?,
    ];
    let rank = Rank { group, options };

    let calls = options.calls(size);
    let turns = (calls / LEAST_CALLS_A_TURN).clamp(1, MOST_TURNS);
    for turn in 0..turns {
        let checked = if turn == 0 { WARM_UP_CALLS } else { 1 };
        for contender in &mut all {
            // All contenders use the same memory, so that none is luckier in its pages.
            memory = rank.take_turn(contender, memory, checked, (calls + turn) / turns)?;
        }
    }

    let mut rows = all
        .into_iter()
        .map(|contender| contender.into_row(group))
        .collect::<Result<Vec<_>>>()?;
    if let Some(floor) = rows.pop_if(|_| options.floor) {
        rows[0].wrong += floor.wrong;
        rows.iter_mut()
            .for_each(|row| row.floor_us = Some(floor.median_us));
    }
    Ok(rows)
}

struct Contender {
    case: Case,
    /// If there is one, it does the work in place of the communicator.
    floor: Option<(Floor, Option<Memory>)>,
    /// All calls so far, timed or not.
    calls: usize,
    /// Of the timed calls, in nanoseconds. Unless a rank is late, each counts from its own start.
    starts: Vec<u64>,
    ends: Vec<u64>,
    wrong: u64,
}

impl Contender {
    fn into_row(mut self, group: &Communicator) -> Result<Row> {
        group.all_reduce(&mut self.starts, Reduce::Max)?;
        group.all_reduce(&mut self.ends, Reduce::Max)?;
        group.all_reduce(std::slice::from_mut(&mut self.wrong), Reduce::Sum)?;
        let times = self.starts.iter().zip(&self.ends);
        let mut times: Vec<_> = times
            .map(|(start, end)| end.saturating_sub(*start))
            .collect();
        times.sort_unstable();
        let calls = times.len();
        Ok(Row {
            recipe: self.case.recipe,
            count: self.case.count,
            calls,
            median_us: times[calls / 2] as f64 / 1e3,
            floor_us: None,
            wrong: self.wrong,
        })
    }
}

struct Rank<'a> {
    group: &'a Communicator,
    options: &'a Options,
}

impl Rank<'_> {
    /// Makes `checked` calls whose whole result is checked, then `timed` ones, where only the last
    /// element is: a rank that checked more would take a core from those still being timed.
    fn take_turn(
        &self,
        contender: &mut Contender,
        mut memory: [Memory; 2],
        checked: usize,
        timed: usize,
    ) -> Result<[Memory; 2]> {
        let Contender { case, floor, .. } = contender;
        let (mut floor, mut own) = floor
            .as_mut()
            .map(|(floor, own)| (floor, own.as_mut()))
            .unzip();
        let mut swap = |memory: &mut Memory| {
            own.iter_mut()
                .flatten()
                .for_each(|own| std::mem::swap(*own, memory))
        };
        swap(&mut memory[0]);
        let in_place = self.options.collective.is_in_place();
        memory[0].limit(case.input_bytes());
        memory[1].limit(if in_place { 0 } else { case.result_bytes() });
        for step in 0..checked + timed {
            let (call, times) = (contender.calls + step, &mut [0; 2]);
            case.write_input(call, memory[0].as_mut());
            match &mut floor {
                Some(floor) => {
                    times[1] = floor
                        .time(bytemuck::cast_slice_mut(memory[0].as_mut()))?
                        .as_nanos() as u64
                }
                None => memory = self.time(case, memory, times)?,
            }
            let result = memory[usize::from(!in_place)].as_ref();
            contender.wrong += if step < checked {
                case.count_wrong(call, result)
            } else {
                contender.starts.push(times[0]);
                contender.ends.push(times[1]);
                case.count_last_wrong(call, result)
            } as u64;
        }
        swap(&mut memory[0]);
        contender.calls += checked + timed;
        Ok(memory)
    }

    /// Makes one call, and notes its start and its end.
    #[inline]
    fn time(
        &self,
        case: &Case,
        mut memory: [Memory; 2],
        times: &mut [u64; 2],
    ) -> Result<[Memory; 2]> {
        let (group, late) = (self.group, self.options.late);
        group.barrier()?;
        if let Some(late) = late.filter(|_| group.rank() + 1 == group.size()) {
            // It computes, as a late rank does. One that slept would come back to a cold core.
            let until = Instant::now() + Duration::from_micros(late as u64);
            while Instant::now() < until {}
        }
        let start;
        if self.options.started {
            start = SystemTime::now();
            memory = case.start(group, memory)?;
        } else {
            let [input, output] = memory.each_mut().map(Memory::as_mut);
            start = SystemTime::now();
            case.call(group, input, output)?;
        }
        // All the processes of a host share this clock.
        let (end, origin) = (
            SystemTime::now(),
            if late.is_some() { UNIX_EPOCH } else { start },
        );
        *times = [start, end]
            .map(|time| time.duration_since(origin).unwrap_or_default().as_nanos() as u64);
        Ok(memory)
    }
}
