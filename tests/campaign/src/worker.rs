//! A process that runs one program after another, so that whatever they leak adds up in it.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use roundel::__private::prelude::*;
use roundel::collective::{Communicator, CommunicatorBuilder, JobId};
use roundel::task::Pool;
use roundel::{Result, WaitPolicy};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::census::{self, Census};
use crate::hosts;

use crate::plan::{Harm, Plan, Plant, Transport};
use crate::rank::{self, Kept, Planned};
use crate::report::{Order, Reply, Report, write_line};

/// Room for the tables that live as long as the process. It is for all its programs together.
const HEAP_SLACK_KIB: usize = 64;

/// How long threads that nobody joins may take to end.
const CLEARING: Duration = Duration::from_secs(10);

pub(crate) fn serve() -> std::io::Result<()> {
    // A stopped process would never see its input close.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // The first pool opens the file that `roundel status` reads, which stays.
    drop(Pool::builder().workers(1).build());
    let (at_start, mut kept) = (Census::take(), Kept::new());
    for line in std::io::stdin().lines() {
        let reply = match serde_json::from_str(&line?)? {
            Order::Run { plan, rank, jobs } => {
                let (reports, memory): (_, Vec<_>) = run(&plan, rank, jobs).into_iter().unzip();
                kept.extend(memory.into_iter().flatten());
                if plan.plant == Some(Plant::Leak) {
                    census::leak();
                }
                Reply::Ran(reports)
            }
            Order::Clear => Reply::Cleared(clear(std::mem::take(&mut kept), at_start)),
        };
        write_line(std::io::stdout(), &reply)?;
    }
    Ok(())
}

fn run(plan: &Plan, rank: usize, jobs: [[u8; 16]; 2]) -> Vec<(Report, Kept)> {
    let policy = WaitPolicy::default().warn_after(None);
    let mut options = Communicator::builder().wait_policy(policy.fail_after(plan.wait_limit));
    if let Some(bytes) = plan.staging_limit {
        options = options.staging_limit(bytes);
    }
    let pool = Pool::builder().workers(2).build().expect("a pool");
    let spawner = pool.spawner();
    if plan.transport == Transport::Processes {
        let groups = jobs.map(|job| options.join(JobId::from_bytes(job), rank, plan.ranks));
        return vec![rank::run(plan, rank, groups, spawner, None)];
    }
    let groups = connect(plan, &options)
        .into_iter()
        .zip(connect(plan, &options));
    std::thread::scope(|scope| {
        let (running, others) = mpsc::channel::<()>();
        let mut others = Some(others);
        let start = |(rank, groups): (usize, (_, _))| {
            let others = others.take_if(|_| plan.victim_of(Harm::Stop) == Some(rank));
            let running = others.is_none().then(|| running.clone());
            scope.spawn(move || {
                let _running = running;
                rank::run(plan, rank, groups.into(), spawner, others)
            })
        };
        let ranks: Vec<_> = groups.enumerate().map(start).collect();
        drop(running);
        let ended = ranks.into_iter().map(|rank| rank.join());
        let unplanned = ended.filter(|end| !end.as_ref().is_err_and(|it| it.is::<Planned>()));
        unplanned.map(|end| end.expect("a rank")).collect()
    })
}

fn connect(plan: &Plan, options: &CommunicatorBuilder) -> Vec<Result<Communicator>> {
    if plan.transport == Transport::Threads {
        let ranks = options.threads(plan.ranks).expect("a group of threads");
        return ranks.into_iter().map(Ok).collect();
    }
    hosts::connect(options, &plan.hosts())
}

fn clear(kept: Kept, at_start: Census) -> Result<(), String> {
    if kept
        .into_iter()
        .any(|(memory, held)| memory.as_ref() != held)
    {
        return Err("memory was written after its call had failed".to_owned());
    }
    let counts = |it: Census| [it.descriptors, it.threads, it.shared_mappings];
    let (deadline, mut pause) = (Instant::now() + CLEARING, Duration::from_micros(200));
    loop {
        let now = Census::take();
        // The pools also keep lists of their blocks.
        let lists = now.cells_kib / 4 + now.packets_kib / 256;
        let is_freed = now.heap_kib <= at_start.heap_kib + HEAP_SLACK_KIB + lists
            && now.cells_kib <= census::CELL_POOL_KIB
            && now.packets_kib <= census::PACKET_POOL_KIB;
        if is_freed
            && counts(now)
                .iter()
                .zip(counts(at_start))
                .all(|(&now, was)| now <= was)
        {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(format!(
                "something is left: it began with {at_start:?}, and has {now:?}"
            ));
        }
        std::thread::sleep(pause);
        pause *= 2;
    }
}
