//! `roundel bench`: starts the ranks, and prints what they measured.

mod case;
mod floor;
#[cfg(all(test, unix))]
mod fuzz;
mod infeed;
mod measure;
mod memory;
mod options;
mod pattern;
#[cfg(target_os = "linux")]
mod processes;
mod report;

use crate::Invocation;
use clap::{Args, Subcommand};
use floor::Floor;
use measure::{Row, measure};
use options::{Options, Transport};
use report::Report;
use roundel::collective::Communicator;
use roundel::{Error, ErrorKind, Result};
use std::io::Write;
use std::thread;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    other: Option<Other>,

    #[command(flatten)]
    collective: Option<Options>,
}

/// What can be timed besides a collective.
#[derive(Subcommand)]
enum Other {
    /// Time an infeed beside a bare copy, and a fed loop beside one on resident data
    Infeed(infeed::Options),
}

pub(crate) fn run(
    arguments: &Arguments,
    invocation: &Invocation,
    out: &mut impl Write,
) -> Result<()> {
    match (&arguments.other, &arguments.collective) {
        (Some(Other::Infeed(options)), _) => infeed::run(options, out),
        (None, Some(options)) => collective(options, invocation, out),
        (None, None) => unreachable!("without a subcommand, the collective is required"),
    }
}

fn collective(options: &Options, invocation: &Invocation, out: &mut impl Write) -> Result<()> {
    options.check()?;
    let mut report = Report::new(out, options);
    match options.transport {
        Transport::Threads => {
            for &size in options.sizes() {
                report.add(&on_threads(options, size)?)?;
            }
        }
        #[cfg(target_os = "linux")]
        Transport::Processes => processes::run(options, invocation, &mut report)?,
        #[cfg(not(target_os = "linux"))]
        Transport::Processes => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "--transport processes needs Linux",
            ));
        }
    }
    report.verdict()
}

/// Measures one size, with this thread as rank 0.
fn on_threads(options: &Options, size: usize) -> Result<Vec<Row>> {
    let mut floors = options.floor.then(Floor::pair).into_iter().flatten();
    let group = Communicator::threads(options.ranks)?;
    thread::scope(|scope| {
        // Each rank owns its communicator, so that one which fails or never starts frees the rest.
        let mut ranks = group.into_iter().map(|communicator| {
            let floor = floors.next().map(|floor| (floor, None));
            move || measure(&communicator, options, size, floor)
        });
        let first = ranks.next().expect("a group has a rank");
        let mut others = Vec::new();
        for (rank, work) in (1..).zip(ranks) {
            let thread = thread::Builder::new().name(format!("rank-{rank}"));
            let unstarted = |error| Error::from(error).context(format!("cannot start rank {rank}"));
            others.push(thread.spawn_scoped(scope, work).map_err(unstarted)?);
        }
        let mut rows = first();
        for thread in others {
            let outcome = thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            // That a rank left is only a consequence; its own error is the cause.
            let explained = rows
                .as_ref()
                .is_err_and(|error| error.kind() != ErrorKind::Abandoned);
            if outcome.is_err() && !explained {
                rows = outcome;
            }
        }
        rows
    })
}
