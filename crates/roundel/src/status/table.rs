//! The files of `key: value` lines that `/proc` has for a process.

use std::{fs, io};

use super::Process;

pub(super) struct Table(String);

impl Table {
    pub(super) fn read(pid: u32, file: &str) -> io::Result<Self> {
        Ok(Self::new(&fs::read(format!("/proc/{pid}/{file}"))?))
    }

    /// A process chooses its own name, which may hold any bytes but a line feed.
    pub(super) fn new(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into_owned())
    }

    fn text(&self, key: &str) -> &str {
        let mut lines = self.0.split('\n');
        (lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(":\t"))).unwrap_or("")
    }

    pub(super) fn numbers(&self, key: &str) -> impl Iterator<Item = u32> {
        (self.text(key).split_whitespace()).map_while(|word| word.parse().ok())
    }

    /// The process whose `status` this is.
    pub(super) fn process(&self, pid: u32) -> Process {
        Process {
            pid,
            name: self.text("Name").to_owned(),
            stopped: self.text("State").starts_with(['T', 't']),
            ..Process::default()
        }
    }
}
