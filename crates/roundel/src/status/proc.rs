//! Finds boards among the open files of processes, and copies them.
//!
//! That takes the right to read `/proc/PID/fd`, which a user has for their own processes even where
//! debuggers are restricted. The process takes no part, and may end at any moment.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use super::analysis::Sighting;
use super::table::Table;
use crate::wait::record::FILE_NAME;
use crate::wait::record::layout::{self, Contents, Header, SLOT_BYTES};
use crate::{Error, Result};

/// How often a board is read before a torn record is taken to stay so.
const ATTEMPTS: usize = 3;

fn all_processes() -> Result<impl Iterator<Item = (u32, Table)>> {
    let entries =
        fs::read_dir("/proc").map_err(|it| Error::from(it).context("cannot list /proc"))?;
    Ok(entries.flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        Some((pid, Table::read(pid, "status").ok()?))
    }))
}

pub(super) fn of_user() -> Result<Vec<Sighting>> {
    let user = rustix::process::geteuid().as_raw();
    let own = all_processes()?.filter(|(_, status)| status.numbers("Uid").nth(1) == Some(user));
    Ok(own.filter_map(|(pid, _)| look(pid, None).ok()?).collect())
}

pub(super) fn of_family(pid: u32) -> Result<Vec<Sighting>> {
    let refused = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => Error::invalid(format!("there is no process {pid}")),
        _ => Error::from(cause).context(format_args!("cannot look at process {pid}")),
    };
    // A thread's id stands for its process.
    let status = Table::read(pid, "status").map_err(refused)?;
    let pid = status.numbers("Tgid").next().unwrap_or(pid);
    look(pid, None).map_err(refused)?;

    let mut children = HashMap::<u32, Vec<u32>>::new();
    for (child, status) in all_processes()? {
        let parent = status.numbers("PPid").next().unwrap_or(0);
        children.entry(parent).or_default().push(child);
    }
    let (mut family, mut unvisited) = (BTreeSet::new(), vec![pid]);
    while let Some(pid) = unvisited.pop() {
        family.insert(pid);
        unvisited.extend(children.remove(&pid).unwrap_or_default());
    }
    Ok(with_peers(&family))
}

pub(super) fn of_self() -> Vec<Sighting> {
    with_peers(&own_id().into_iter().collect())
}

/// As `/proc` numbers it, which may be mounted from another namespace.
pub(super) fn own_id() -> Option<u32> {
    fs::read_link("/proc/self").ok()?.to_str()?.parse().ok()
}

/// A rank holds a pidfd for each process of its job.
fn with_peers(pids: &BTreeSet<u32>) -> Vec<Sighting> {
    let mut peers = BTreeSet::new();
    let see = |&pid: &u32| look(pid, Some(&mut peers)).ok()?;
    let mut sightings: Vec<_> = pids.iter().filter_map(see).collect();
    sightings.extend((peers.difference(pids)).filter_map(|&pid| look(pid, None).ok()?));
    sightings
}

/// Gives nothing for a process that has no board of its own. One that has adds to `peers`.
fn look(pid: u32, peers: Option<&mut BTreeSet<u32>>) -> io::Result<Option<Sighting>> {
    let status = Table::read(pid, "status")?;
    let inner_id = status.numbers("NSpid").last().unwrap_or(pid);
    let mut sighting = Sighting {
        process: status.process(pid),
        records: Vec::new(),
    };
    let (mut files, mut pidfds, mut uses_roundel) = (HashSet::new(), Vec::new(), false);
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))?.flatten() {
        let target = match fs::read_link(entry.path()) {
            Ok(target) => target,
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => return Err(cause),
            Err(_) => continue,
        };
        if target.is_relative() && target.to_string_lossy().contains("pidfd") {
            pidfds.push(entry.file_name());
        } else if is_board(&target)
            && let Some(file) = open_board(&entry.path(), &mut files)
            && let Some(contents) = read_board(&file, inner_id)
        {
            sighting.add(contents);
            uses_roundel = true;
        }
    }
    if let Some(peers) = peers.filter(|_| uses_roundel) {
        let info =
            |name: &std::ffi::OsString| Table::read(pid, &format!("fdinfo/{}", name.display()));
        peers.extend(
            pidfds
                .iter()
                .filter_map(|it| info(it).ok()?.numbers("Pid").next()),
        );
    }
    Ok(uses_roundel.then_some(sighting))
}

fn is_board(target: &Path) -> bool {
    let name = target.to_str().and_then(|it| it.strip_prefix("/memfd:"));
    name.and_then(|it| it.strip_suffix(" (deleted)")) == Some(FILE_NAME)
}

/// The descriptor may stand for something else by now, such as a device or a pipe, which must not be
/// opened. So it is pinned first, and checked again. A file that has been `seen` is passed over.
fn open_board(descriptor: &Path, seen: &mut HashSet<u64>) -> Option<File> {
    let pinned = (File::options().read(true).custom_flags(libc::O_PATH))
        .open(descriptor)
        .ok()?;
    let (path, kind) = (
        format!("/proc/self/fd/{}", pinned.as_raw_fd()),
        pinned.metadata().ok()?,
    );
    let is_new = kind.is_file() && is_board(&fs::read_link(&path).ok()?) && seen.insert(kind.ino());
    is_new.then(|| File::open(path).ok())?
}

/// Gives nothing for a board that is still being made, or that `pid` has only inherited.
fn read_board(file: &File, pid: u32) -> Option<Result<Contents, String>> {
    let read = |len| {
        let mut bytes = vec![0; len];
        let len = file.read_at(&mut bytes, 0).ok()?;
        bytes.truncate(len);
        Some(bytes)
    };
    let start = read(SLOT_BYTES).filter(|bytes| bytes.iter().any(|&byte| byte != 0))?;
    let extent = match Header::parse(&start) {
        Ok(header) => (header.pid == pid).then(|| header.extent())?,
        Err(why) => return Some(Err(why)),
    };
    for _ in 1..ATTEMPTS {
        match layout::parse(&read(extent)?, true) {
            Ok(contents) if contents.torn != 0 => std::thread::sleep(Duration::from_micros(200)),
            outcome => return Some(outcome),
        }
    }
    Some(layout::parse(&read(extent)?, true))
}
