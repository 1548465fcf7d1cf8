//! The file that the processes of a host share: a JSON array with one event on each line.
//!
//! A process appends under a lock, by writing over the closing bracket and adding a new one, so the
//! file is whole JSON between writes. If it is killed in a write, the next writer cuts off the part
//! of a line that it left. Every process also holds a shared lock for as long as it lives, and one
//! that finds none held has found the trace of an earlier run.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::{Duration, Instant};

use super::event::MAX_TEXT;
use super::settings::Settings;
use super::span::Time;
use super::system;

/// The first line. Every other begins with a comma.
const HEAD: &str = concat!(
    r#"[{"ph":"M","pid":0,"tid":0,"cat":"__metadata","name":"roundel","args":{"version":""#,
    env!("CARGO_PKG_VERSION"),
    "\"}}\n"
);

/// How the last line of a full trace ends. In any other line these quotes would be escaped.
const FULL: &str = "\"s\":\"g\",\"cat\":\"trace\",\"name\":\"the trace is full\"}\n";

/// The room that is kept for the first line and the last.
const RESERVED: u64 = 512;

/// Two of the longest lines fit in this.
const TAIL_BYTES: u64 = 16 * MAX_TEXT as u64;

/// The bytes of the file whose locks stand for writing it, and for taking part in its trace.
const WRITING: u8 = 0;
const IN_USE: u8 = 1;

/// How long the first process of a run may take to discard the old trace.
const REPLACING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) enum Lock {
    Exclusive,
    Shared,
    Released,
}

#[derive(PartialEq, Eq)]
pub(super) enum Opening {
    ReplaceIfUnused,
    Join,
}

pub(super) enum Appended {
    All,
    /// The file has just reached its limit.
    UntilFull,
    WasFull,
}

pub(super) struct TraceFile {
    file: File,
    limit: u64,
}

impl TraceFile {
    pub(super) fn open(settings: &Settings, opening: Opening) -> io::Result<Self> {
        let Settings { path, limit } = settings;
        // Asked first, since merely opening a pipe or a device can have effects.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        if *limit < RESERVED {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(path)?;
        if opening == Opening::ReplaceIfUnused && system::try_lock(&file, IN_USE, Lock::Exclusive)?
        {
            file.set_len(0)?;
        }
        let limit = *limit;
        let this = Self { file, limit };
        this.lock(IN_USE, Lock::Shared, REPLACING)?;
        Ok(this)
    }

    pub(super) fn as_file(&self) -> &File {
        &self.file
    }

    pub(super) fn into_inner(self) -> File {
        self.file
    }

    /// Fails with `WouldBlock`, having written nothing, if another process's write outlasts `patience`.
    pub(super) fn append(&mut self, lines: &str, patience: Duration) -> io::Result<Appended> {
        self.lock(WRITING, Lock::Exclusive, patience)?;
        let appended = self.append_locked(lines.as_bytes());
        system::try_lock(&self.file, WRITING, Lock::Released)?;
        appended
    }

    fn lock(&self, byte: u8, lock: Lock, patience: Duration) -> io::Result<()> {
        let began = Instant::now();
        while !system::try_lock(&self.file, byte, lock)? {
            if began.elapsed() >= patience {
                let why = "another process keeps it locked";
                return Err(io::Error::new(io::ErrorKind::WouldBlock, why));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    fn append_locked(&mut self, lines: &[u8]) -> io::Result<Appended> {
        let (start, is_full) = self.find_end()?;
        if is_full {
            return Ok(Appended::WasFull);
        }
        let room = self.limit.saturating_sub(start + RESERVED);
        let (lines, last, appended) = match lines.len() as u64 <= room {
            true => (lines, "]".to_owned(), Appended::All),
            false => {
                let time = Time::now().0 / 1000;
                let last = format!(r#",{{"ph":"i","ts":{time},"pid":0,"tid":0,{FULL}]"#);
                let lines = whole_lines(&lines[..room as usize]);
                (lines, last, Appended::UntilFull)
            }
        };
        let head = if start == 0 { HEAD } else { "" };
        let text = [head.as_bytes(), lines, last.as_bytes()].concat();
        // Another process, which is allowed more, may have taken the file past this one's limit.
        if start + text.len() as u64 > system::file_size_limit() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // One write, so that a kill or a reader seldom finds the bracket missing.
        let written = self.write_at(start, &text);
        if written.is_err() && start > 0 {
            // With the disk full, what was there before can still be left whole.
            self.file.set_len(start + 1)?;
            self.write_at(start, b"]")?;
        }
        written.map(|()| appended)
    }

    fn write_at(&mut self, start: u64, text: &[u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(start))?;
        self.file.write_all(text)
    }

    /// Where the last whole line ends, and whether it says that the trace is full. No more than a
    /// bracket is left after it.
    fn find_end(&mut self) -> io::Result<(u64, bool)> {
        let len = self.file.metadata()?.len();
        let start = len.saturating_sub(TAIL_BYTES);
        let mut tail = vec![0; (len - start) as usize];
        self.file.seek(SeekFrom::Start(start))?;
        self.file.read_exact(&mut tail)?;
        let lines = whole_lines(&tail);
        if lines.is_empty() && start > 0 {
            return Err(io::Error::other("something else has written to it"));
        }
        let end = start + lines.len() as u64;
        if len > end + 1 {
            self.file.set_len(end)?;
        }
        Ok((end, lines.ends_with(FULL.as_bytes())))
    }
}

fn whole_lines(text: &[u8]) -> &[u8] {
    let last = text.iter().rposition(|&byte| byte == b'\n');
    &text[..last.map_or(0, |last| last + 1)]
}
