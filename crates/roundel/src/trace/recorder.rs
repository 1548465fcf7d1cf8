//! A process's events, from the threads that record them to the file.
//!
//! A thread adds lines to one of a fixed number of pages. A writer thread empties them at short
//! intervals, and so does a thread that finds its page full, which bounds the memory and loses nothing.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::event::push_number;
use super::file::{Appended, TraceFile};
use super::settings::{LIMIT_VARIABLE, Settings, VARIABLE};
use super::span::{Time, Track};
use super::{Event, complain, switch, system};

const PAGES: usize = 32;
const PAGE_BYTES: usize = 128 << 10;

/// How often the writer runs, and so about how much a process loses if it ends without notice.
const PERIOD: Duration = Duration::from_millis(10);

/// The longest that a thread waits for another process, which may have been stopped, to finish a write.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// The most that is kept for a file that another process has locked.
const MAX_BACKLOG: usize = 16 << 20;

thread_local! {
    static AUTHOR: Cell<Author> = const { Cell::new(Author { process: 0, thread: 0, page: 0 }) };
}

/// A thread that has recorded.
#[derive(Clone, Copy)]
struct Author {
    process: u32,
    thread: u32,
    page: usize,
}

pub(super) struct Recorder {
    pub(super) settings: Settings,
    process: u32,
    pages: [CachePadded<Mutex<String>>; PAGES],
    authors: AtomicUsize,
    /// Locked before any page. `None` once the trace has ended.
    output: Mutex<Option<Output>>,
    /// The file's, for a forked child to close without that lock.
    descriptor: AtomicI32,
    exiting: AtomicBool,
    has_rank: AtomicBool,
}

struct Output {
    file: TraceFile,
    backlog: String,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn program() -> String {
    let path = std::env::args_os().next().unwrap_or_default();
    let name = Path::new(&path).file_name().unwrap_or("process".as_ref());
    name.to_string_lossy().into_owned()
}

impl Recorder {
    pub(super) fn start(settings: Settings, file: TraceFile) -> io::Result<&'static Self> {
        let recorder: &Self = Box::leak(Box::new(Self {
            settings,
            process: std::process::id(),
            pages: Default::default(),
            authors: AtomicUsize::new(0),
            descriptor: system::descriptor(file.as_file()).into(),
            output: Mutex::new(Some(Output {
                file,
                backlog: String::new(),
            })),
            exiting: false.into(),
            has_rank: false.into(),
        }));
        recorder.name("process_name", &program());
        recorder.flush(Duration::ZERO);
        let writer = std::thread::Builder::new().name("roundel-trace".to_owned());
        let _detached = writer.spawn(move || {
            while recorder.flush(Duration::ZERO) {
                std::thread::sleep(PERIOD);
            }
        })?;
        Ok(recorder)
    }

    #[cfg(not(roundel_loom))]
    pub(super) fn name_by_rank(&self, rank: usize) {
        if !self.has_rank.swap(true, Relaxed) {
            self.name("process_name", &format!("rank {rank}: {}", program()));
            let place = Event::new("__metadata", "process_sort_index").number("sort_index", rank);
            self.record('M', Track::Thread, &place);
        }
    }

    fn name(&self, what: &str, name: &str) {
        let event = Event::new("__metadata", what).text("name", name);
        self.record('M', Track::Thread, &event);
    }

    fn author(&self) -> Author {
        if AUTHOR.get().process != self.process {
            AUTHOR.set(Author {
                process: self.process,
                thread: crate::wait::record::this_thread(),
                page: self.authors.fetch_add(1, Relaxed) % PAGES,
            });
            self.name("thread_name", &system::thread_name());
        }
        AUTHOR.get()
    }

    pub(super) fn record(&self, phase: char, track: Track, event: &Event) {
        self.record_at(Time::now(), phase, track, event);
    }

    pub(super) fn record_at(&self, time: Time, phase: char, track: Track, event: &Event) {
        let author = self.author();
        let mut page = lock(&self.pages[author.page]);
        write_line(&mut page, author, time, phase, track, event);
        let is_full = page.len() >= PAGE_BYTES;
        drop(page);
        if self.exiting.load(SeqCst) {
            self.flush_patiently();
        } else if is_full {
            self.flush(Duration::ZERO);
        }
    }

    /// For an exit. The handlers that run after this one may still record, as tasks finish.
    pub(super) fn write_through(&self) {
        self.exiting.store(true, SeqCst);
        self.flush_patiently();
    }

    pub(super) fn flush_patiently(&self) {
        self.flush(PATIENCE);
    }

    /// Returns whether the trace goes on.
    fn flush(&self, patience: Duration) -> bool {
        let mut guard = lock(&self.output);
        let Some(Output { file, backlog }) = &mut *guard else {
            return false;
        };
        for page in &self.pages {
            let mut page = lock(page);
            backlog.push_str(&page);
            page.clear();
        }
        if backlog.is_empty() {
            return true;
        }
        let is_last_chance = backlog.len() > MAX_BACKLOG || self.exiting.load(SeqCst);
        let patience = if is_last_chance { PATIENCE } else { patience };
        let Settings { path, limit } = &self.settings;
        match file.append(backlog, patience) {
            Ok(Appended::All) => {
                backlog.clear();
                return true;
            }
            Ok(Appended::WasFull) => {}
            Ok(Appended::UntilFull) => complain(format_args!(
                "{VARIABLE}: {path:?} has reached its limit of {limit} bytes, so the trace ends \
                 here; {LIMIT_VARIABLE} sets the limit, in MiB"
            )),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_last_chance => {
                return true;
            }
            Err(error) => complain(format_args!(
                "{VARIABLE}: cannot write {path:?}: {error}; this process's trace ends here"
            )),
        }
        switch::stop();
        // The file stays open, so that a process that starts later does not replace the trace.
        std::mem::forget(guard.take().map(|output| output.file));
        false
    }

    /// In a forked child, closes its copy of the file, which would keep the parent's locks alive.
    /// The child uses nothing of this recorder afterwards but its settings.
    pub(super) fn disown(&self) {
        // SAFETY: a recorder is never dropped, and no thread of the child goes on using its file.
        unsafe { system::close(self.descriptor.swap(-1, Relaxed)) };
    }
}

fn write_line(
    line: &mut String,
    author: Author,
    time: Time,
    phase: char,
    track: Track,
    event: &Event,
) {
    line.push_str(",{\"ph\":\"");
    line.push(phase);
    line.push_str("\",\"ts\":");
    push_number(line, time.0 / 1000);
    line.push('.');
    line.extend([100, 10, 1].map(|unit| char::from(b'0' + (time.0 / unit % 10) as u8)));
    line.push_str(",\"pid\":");
    push_number(line, author.process.into());
    line.push_str(",\"tid\":");
    push_number(line, author.thread.into());
    match track {
        Track::Thread => line.push(','),
        Track::Background(id) => line.push_str(&format!(",\"id2\":{{\"local\":\"{id:#x}\"}},")),
        Track::Counters(id) => line.push_str(&format!(",\"id\":\"{id:#x}\",")),
    }
    event.write_members(line);
    line.push_str("}\n");
}
