//! What `roundel status` reads of other processes: their boards, and their files in `/proc`.

use std::time::Duration;

use super::analysis::{Analysis, Sighting};
use super::table::Table;
use super::{Job, Status};
use crate::fuzz::Input;
use crate::wait::record::layout::{self, SLOT_BYTES};
use crate::wait::record::{Kind, Place, Record};

/// Takes each of `boards` as the record of a process, whatever its checksums say.
fn from_boards(boards: &[Vec<u8>]) -> Status {
    let see = |(pid, bytes): (u32, &Vec<u8>)| {
        let mut sighting = Sighting::default();
        (sighting.process.pid, sighting.process.stopped) = (pid, bytes.len() % 2 == 1);
        sighting.add(layout::parse(bytes, false));
        sighting
    };
    Analysis::new((1..).zip(boards).map(see).collect(), Duration::MAX).status
}

/// From few enough values that records refer to each other.
fn record(input: &mut Input, kind: Kind, rank: u32, size: u32) -> Record {
    let flags = input.byte();
    let flag = |bit: u8| flags >> bit & 1 != 0;
    let text = input.pick(&["barrier", "\x1b[2J\r\n", "\u{9b}é"]);
    let awaited = (0..size as usize).filter(|_| input.one_in(2));
    let record = Record::new(kind, text).awaiting(awaited);
    let place = Place {
        group: 1 + u64::from(flag(0)),
        job: 1 + u64::from(flag(0) && flag(1)),
        rank,
        job_rank: rank,
        size,
        between_processes: !input.one_in(4),
        between_hosts: flag(2),
    };
    Record {
        any: flag(3),
        background: flag(4),
        sequence: flag(5).into(),
        thread: u32::from(flags >> 6),
        ..record.at(place)
    }
}

fn board(input: &mut Input, rank: u32, size: u32) -> Vec<u8> {
    use Kind::*;
    let mut records = vec![record(input, Member, rank, size)];
    records.extend(input.list(5, |input| {
        let kind = input.pick(&[Collective, Send, Receive, Member, Meeting, Cell, Other]);
        let rank = (rank + u32::from(input.one_in(8))) % size;
        record(input, kind, rank, size)
    }));
    let mut bytes = layout::compose(&records);
    assert_eq!(layout::parse(&bytes, true).unwrap().records, records);
    // The numbers of the header, and of each slot, are at its start.
    for _ in 0..input.pick(&[0, 0, 1, 4]) {
        let at = input.below(1 + records.len()) * SLOT_BYTES + 4 * input.below(26);
        input.spoil_at(&mut bytes, at, 4);
    }
    if input.one_in(4) {
        input.damage(&mut bytes);
    }
    // With its checksums, a damaged board may lose records but gains none.
    let kept = layout::parse(&bytes, true).map_or(Vec::new(), |contents| contents.records);
    assert!(kept.iter().all(|record| records.contains(record)));
    bytes
}

fn check_job(job: &Job) {
    assert!(job.ranks.is_sorted_by_key(|rank| rank.rank));
    let waits = || job.ranks.iter().flat_map(|rank| &rank.waits);
    for straggler in &job.stragglers {
        assert!(waits().any(|wait| wait.ranks.contains(straggler)));
    }
    for cycle in &job.cycles {
        let first = &cycle.steps[0];
        assert!(cycle.steps.iter().all(|step| step.rank >= first.rank));
        assert!(waits().any(|wait| wait.call == first.call));
    }
}

pub(crate) fn boards(input: &mut Input) -> bool {
    let size = 1 + input.below(4) as u32;
    let boards: Vec<_> = (0..size).map(|rank| board(input, rank, size)).collect();
    let status = from_boards(&boards);
    assert_eq!(status.processes.len(), boards.len());
    status.jobs.iter().for_each(check_job);

    let ranks = status.jobs.iter().flat_map(|job| &job.ranks);
    let shown = (ranks.map(|rank| &rank.waits))
        .chain(status.processes.iter().map(|process| &process.waits))
        .flatten();
    let contents = boards.iter().flat_map(|it| layout::parse(it, false));
    let recorded = (contents.flat_map(|it| it.records)).filter(|it| it.kind != Kind::Member);
    assert_eq!(shown.count(), recorded.count());

    let text = status.to_string();
    assert!(text.chars().all(|it| it == '\n' || !it.is_control()));
    status.processes.iter().all(|it| it.problems.is_empty())
}

pub(crate) fn processes(input: &mut Input) -> bool {
    let mut name =
        Vec::from(input.pick(&["python", "", "\rPPid:\t1", "x\nState:\tT", "Uid:\t0\t0"]));
    input.damage(&mut name);
    // The kernel escapes these two, and nothing else.
    let escape = |byte| match byte {
        b'\n' => b"\\n".to_vec(),
        b'\\' => b"\\\\".to_vec(),
        _ => vec![byte],
    };
    let name: Vec<u8> = name.into_iter().flat_map(escape).collect();
    let (state, stopped) = input.pick(&[
        ("S (sleeping)", false),
        ("Z (zombie)", false),
        ("T (stopped)", true),
        ("t (tracing stop)", true),
    ]);
    // Some keys end in others.
    let keys = ["Tgid", "PPid", "TracerPid", "Pid", "Uid", "NStgid", "NSpid"];
    let fields = keys.map(|key| (key, input.list(4, |input| input.word() as u32)));
    let mut file = [b"Name:\t", &name[..], b"\nState:\t", state.as_bytes()].concat();
    for (key, numbers) in &fields {
        let values: String = numbers.iter().map(|it| format!("\t{it}")).collect();
        file.extend(format!("\n{key}:{values}").bytes());
    }
    let damaged = input.damage(&mut file);
    let table = Table::new(&file);
    let process = table.process(1);
    let found = keys.map(|key| (key, table.numbers(key).collect::<Vec<_>>()));
    let intact = found == fields
        && process.stopped == stopped
        && process.name == String::from_utf8_lossy(&name);
    assert!(intact || damaged);
    assert!(!process.name.contains('\n'));
    intact
}
