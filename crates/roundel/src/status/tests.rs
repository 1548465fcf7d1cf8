use std::time::Duration;

use super::Job;
use super::analysis::{Analysis, Sighting};
use crate::wait::record::layout::{self, SLOT_BYTES};
use crate::wait::record::{Kind, Place, Record};

const WORLD: u64 = 1;
const THREAD: u32 = 7;

fn place(rank: u32, size: u32) -> Place {
    Place {
        group: WORLD,
        job: WORLD,
        job_rank: rank,
        rank,
        size,
        between_processes: true,
        between_hosts: false,
    }
}

fn call(kind: Kind, awaited: &[usize]) -> Record {
    Record {
        thread: THREAD,
        ..Record::new(kind, format_args!("{kind:?}")).awaiting(awaited.iter().copied())
    }
}

fn barrier(round: u64, awaited: &[usize]) -> Record {
    Record {
        sequence: round,
        ..call(Kind::Collective, awaited)
    }
}

fn from_any(awaited: &[usize]) -> Record {
    Record {
        any: true,
        ..call(Kind::Receive, awaited)
    }
}

fn pending(record: Record) -> Record {
    Record {
        background: true,
        ..record
    }
}

/// A job with a process for each rank, which has these waits. They pass through the bytes.
fn job(waits: &[&[Record]], stopped: &[u32]) -> Job {
    let see = |(rank, own): (u32, &&[Record])| {
        let records = own.iter().cloned().chain([Record::new(Kind::Member, "")]);
        let records: Vec<_> = records
            .map(|it| it.at(place(rank, waits.len() as u32)))
            .collect();
        let mut sighting = Sighting::default();
        (sighting.process.pid, sighting.process.stopped) = (100 + rank, stopped.contains(&rank));
        sighting.add(layout::parse(&layout::compose(&records), true));
        assert_eq!(sighting.records, records);
        sighting
    };
    let sightings = (0..).zip(waits).map(see).collect();
    Analysis::new(sightings, Duration::ZERO)
        .status
        .jobs
        .remove(0)
}

/// The stragglers, and the ranks of each cycle.
fn verdict(waits: &[&[Record]], stopped: &[u32]) -> (Vec<usize>, Vec<Vec<usize>>) {
    let job = job(waits, stopped);
    let cycles = job
        .cycles
        .iter()
        .map(|it| it.steps.iter().map(|step| step.rank).collect());
    (job.stragglers.clone(), cycles.collect())
}

#[test]
fn a_rank_that_came_after_a_record_was_written_is_not_awaited() {
    let job = job(&[&[barrier(5, &[1, 2])], &[barrier(5, &[2])], &[]], &[]);
    assert_eq!(job.ranks[0].waits[0].ranks, [2]);
    assert_eq!((job.stragglers, job.cycles), (vec![2], vec![]));
}

#[test]
fn the_straggler_is_at_the_end_of_the_chain() {
    let waits: [&[_]; 3] = [&[barrier(1, &[1, 2])], &[call(Kind::Receive, &[2])], &[]];
    assert_eq!(verdict(&waits, &[]), (vec![2], vec![]));
}

#[test]
fn a_cycle_leaves_out_those_who_only_wait_for_it() {
    let from = |rank| [call(Kind::Receive, &[rank])];
    let waits: [&[_]; 4] = [&from(3), &from(3), &from(1), &from(2)];
    assert_eq!(verdict(&waits, &[]), (vec![], vec![vec![1, 3, 2]]));
}

#[test]
fn a_message_under_way_is_no_cycle_unless_the_tags_differ() {
    let (send, receive) = ([call(Kind::Send, &[1])], call(Kind::Receive, &[0]));
    let other_tag = [Record {
        sequence: 1,
        ..receive.clone()
    }];
    let receive = [receive];
    assert_eq!(verdict(&[&send, &receive], &[]), (vec![], vec![]));
    assert_eq!(verdict(&[&send, &[from_any(&[0])]], &[]), (vec![], vec![]));
    assert_eq!(verdict(&[&send, &receive], &[1]), (vec![1], vec![]));
    assert_eq!(
        verdict(&[&send, &other_tag], &[]),
        (vec![], vec![vec![0, 1]])
    );
}

#[test]
fn a_receive_from_any_rank_is_stuck_only_if_all_are() {
    let (any, back) = ([from_any(&[1, 2])], [call(Kind::Receive, &[0])]);
    assert_eq!(verdict(&[&any, &back, &[]], &[]), (vec![2], vec![]));
    assert_eq!(
        verdict(&[&any, &back, &back], &[]),
        (vec![], vec![vec![0, 1]])
    );
}

#[test]
fn a_stopped_rank_is_a_straggler_unless_the_whole_job_is_stopped() {
    let waits: [&[_]; 2] = [&[barrier(1, &[1])], &[call(Kind::Receive, &[0])]];
    assert_eq!(verdict(&waits, &[1]), (vec![1], vec![]));
    assert_eq!(verdict(&waits, &[0, 1]), (vec![], vec![vec![0, 1]]));
}

#[test]
fn an_asynchronous_call_blocks_its_rank_once_its_thread_waits() {
    let (first, receive) = ([barrier(1, &[1])], pending(call(Kind::Receive, &[0])));
    let busy = job(&[&first, std::slice::from_ref(&receive)], &[]);
    assert_eq!(busy.stragglers, [1]);
    assert!(!busy.cycles[0].steps[1].blocked);
    assert!(busy.cycles[0].to_string().ends_with("so it may yet go on)"));

    let blocked = job(&[&first, &[receive, call(Kind::Cell, &[])]], &[]);
    assert_eq!(blocked.stragglers, []);
    assert!(blocked.cycles[0].steps[1].blocked);
}

#[test]
fn a_record_of_scattered_ranks_leaves_none_out() {
    let record = Record::new(Kind::Collective, "").awaiting((0..1000).step_by(2));
    assert!(
        (0..1000)
            .step_by(2)
            .all(|rank| record.awaited.iter().any(|run| run.contains(&rank)))
    );
    let record = record.at(place(1, 1000));
    let contents = layout::parse(&layout::compose(std::slice::from_ref(&record)), true);
    assert_eq!(contents.unwrap().records, [record]);
}

#[test]
fn long_text_is_cut_between_characters() {
    let text = Record::new(Kind::Other, "é".repeat(1000)).text;
    assert_eq!(text, "é".repeat(126) + "...");
}

#[test]
fn any_changed_byte_of_a_record_is_noticed() {
    let whole = layout::compose(&[barrier(1, &[1]).at(place(0, 2))]);
    for index in SLOT_BYTES..whole.len() {
        let mut bytes = whole.clone();
        bytes[index] ^= 0x80;
        let contents = layout::parse(&bytes, true).unwrap();
        assert_eq!((contents.records.len(), contents.torn), (0, 1), "{index}");
    }
}

#[test]
fn another_version_is_reported_and_not_read() {
    let mut bytes = layout::compose(&[call(Kind::Cell, &[])]);
    bytes[8..12].copy_from_slice(&99u32.to_ne_bytes());
    let mut sighting = Sighting::default();
    sighting.add(layout::parse(&bytes, true));
    assert_eq!(sighting.records, []);
    assert!(sighting.process.problems[0].contains("has version 99"));
}
