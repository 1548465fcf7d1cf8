//! The trace that `ROUNDEL_TRACE=FILE` asks for, in the JSON form of the Trace Event format.
//!
//! A trace point describes an [`Event`] in a closure, which is not called while tracing is off. The
//! process's [`Recorder`] gathers events as lines of text, and appends them to a [`file`] that the
//! processes of a host share. The first trace point that a process reaches reads the variable.

mod event;
mod file;
#[cfg(all(any(test, fuzzing), target_os = "linux", not(roundel_loom)))]
pub(crate) mod fuzz;
mod recorder;
mod settings;
mod span;
mod switch;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;

use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;

pub(crate) use event::Event;
use recorder::Recorder;
pub(crate) use span::Span;
#[cfg(not(roundel_loom))]
pub(crate) use span::Time;
pub(crate) use switch::may_be_on;

/// Begins a span of this thread's time. It must end on this thread, and before any that began earlier.
#[inline(always)]
pub(crate) fn span(describe: impl FnOnce() -> Event) -> Span {
    match may_be_on() {
        true => Span::on_this_thread(describe),
        false => Span::NONE,
    }
}

/// Begins a span that belongs to no thread, and may overlap any other. It is drawn on `track`.
#[inline(always)]
pub(crate) fn background(track: impl Display, describe: impl FnOnce() -> Event) -> Span {
    match may_be_on() {
        true => Span::on_its_own(&track, describe),
        false => Span::NONE,
    }
}

/// Records the present values of a set of counters. `id` tells sets of the same name apart.
#[cold]
pub(crate) fn count(id: usize, levels: &Event) {
    if let Some(recorder) = switch::recorder() {
        recorder.record('C', span::Track::Counters(id), levels);
    }
}

/// Starts the trace if need be, and labels this process by its rank, unless it has such a label.
#[cfg(not(roundel_loom))]
pub(crate) fn name_process(rank: usize) {
    if let Some(recorder) = switch::recorder() {
        recorder.name_by_rank(rank);
    }
}

/// Writes out what has been recorded, for when the process may be about to end without notice.
pub(crate) fn flush() {
    if let Some(recorder) = switch::started() {
        recorder.flush_patiently();
    }
}

/// Starts the trace that the environment asks for, if it can, and records nothing.
///
/// Gives its absolute path and the file. While the file is open, processes add to that trace and none replaces it. This starts no thread.
pub fn hold_trace() -> Option<(PathBuf, File)> {
    let settings = settings::Settings::from_env()?;
    let mut file = file::TraceFile::open(&settings, file::Opening::ReplaceIfUnused).ok()?;
    file.append("", recorder::PATIENCE).ok()?;
    Some((settings.path, file.into_inner()))
}

/// Tracing never fails the program, so its troubles go to standard error.
fn complain(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    // One write, so that the ranks' lines do not mix. If it fails there is nobody left to tell.
    let _ = std::io::stderr().write_all(format!("roundel: warning: {message}\n").as_bytes());
}
