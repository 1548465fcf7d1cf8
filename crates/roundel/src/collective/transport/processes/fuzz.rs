//! Fuzzing of the offsets that processes give each other, and of the kernel's text.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::Processes;
use super::block::Block;
use super::heap::Heap;
use super::job::{Commons, Job, Parts};
pub(crate) use super::join::fuzz::handshake;
use super::limits::{memory_in, quota_in};
use super::memory::File;
use super::watch::Group;
use crate::ErrorKind;
use crate::collective::hosts::Hosts;
use crate::collective::presence::Origin;
use crate::collective::protocol::Ring;
use crate::collective::transport::Ending;
use crate::collective::{Communicator, CommunicatorBuilder};
use crate::fuzz::Input;

pub(super) fn this_process() -> OwnedFd {
    pidfd_open(getpid(), PidfdFlags::empty()).unwrap()
}

fn reopen(file: &File) -> File {
    File::adopt(file.as_fd().try_clone_to_owned().unwrap()).unwrap()
}

/// The ranks of one host as a join leaves them, each with mappings of its own, but in this process.
pub(in crate::collective) fn group(
    hosts: &[Option<Arc<Hosts>>],
    options: &CommunicatorBuilder,
) -> Vec<Communicator> {
    let (size, origin) = (hosts.len(), Origin::new_threads());
    let (commons, heap) = (Commons::create().unwrap(), File::new("fuzz").unwrap());
    let offset = commons.place(Block::bytes(size)).unwrap();
    let processes: Arc<[_]> = (0..size).map(|_| this_process()).collect();
    let enter = |(rank, hosts)| {
        let parts = Parts {
            commons: commons.clone(),
            heap: Heap::new(reopen(&heap), rank, size),
            processes: processes.clone(),
            shares_cores: size > 2,
            door: None,
        };
        let job = Job::start(parts, rank, options.staging_limit).unwrap();
        let everyone = Group::new(0..size);
        let engine = Processes::enter(&job, offset, everyone, rank, hosts, &options.policy);
        Communicator::new(engine.unwrap(), None, origin)
    };
    hosts.iter().cloned().enumerate().map(enter).collect()
}

/// Addresses in the heap, the places of blocks, and the causes in those.
pub(crate) fn offsets(input: &mut Input) -> bool {
    match input.one_in(8) {
        true => block(input),
        false => address(input),
    }
}

fn address(input: &mut Input) -> bool {
    let file = File::new("fuzz").unwrap();
    let [lender, borrower] = [1, 0].map(|rank| Heap::new(reopen(&file), rank, 3));
    let _lease = lender.allocate(1).unwrap();
    // That has made the file hold the first segments of two ranks.
    let (base, process) = (1 << 24, input.below(3));
    let (mut address, mut len) = (input.pick(&[base, 2 * base - 64]), 64);
    for word in [&mut address, &mut len] {
        if input.one_in(2) {
            *word = input.spoil(*word);
        }
    }
    let len = len.max(1);
    let fits = process < 2 && address >= base && address.saturating_add(len) <= 2 * base;
    let span = match borrower.resolve(process, address, len as usize) {
        Ok(span) => span,
        Err(error) => {
            assert_eq!((error.kind(), fits), (ErrorKind::InvalidState, false));
            return false;
        }
    };
    assert!(fits && span.len as u64 == len);
    for at in [0, len - 1] {
        let offset = process as u64 * base + address - base + at;
        rustix::io::pwrite(&file, &[7], offset).unwrap();
        // SAFETY: a span that was resolved is mapped, which is what this tests.
        assert_eq!(unsafe { span.start.add(at as usize).read() }, 7);
    }
    true
}

fn block(input: &mut Input) -> bool {
    let (commons, size) = (Commons::create().unwrap(), 1 + input.below(2));
    let first = commons.place(Block::bytes(size)).unwrap();
    let end = commons.place(Block::bytes(1)).unwrap() + Block::bytes(1) as u64;
    let offset = match input.one_in(2) {
        true => input.spoil(first),
        false => first,
    };
    let fits = offset.is_multiple_of(rustix::param::page_size() as u64)
        && offset.saturating_add(Block::bytes(size) as u64) <= end;
    let block = Block::open(&commons, offset, input.below(size), size);
    assert_eq!(block.is_ok(), fits, "{offset}");
    let Ok(block) = block else { return false };
    // The first cause follows the header, and begins with its length.
    let junk = [&input.word().to_le_bytes()[..4], input.bytes(32)].concat();
    rustix::io::pwrite(&commons.file, &junk, offset + 128).unwrap();
    let cause = block.cause(0, Ending::Failure);
    let is_absent = cause.to_string() == "its process exited";
    assert!(is_absent || junk[..4] != [0; 4]);
    assert!(cause.ranks().len() <= 1 << 16);
    assert!(block.control().inbox(size - 1).is_drained());
    true
}

/// The files of two nested control groups, of either version, and `/proc/meminfo`.
pub(crate) fn limits(input: &mut Input) -> bool {
    let (is_unified, free, swap) = (input.one_in(2), input.word(), input.word());
    let memberships = match is_unified {
        true => "0::/job\n",
        false => "5:cpuset:/other\n4:cpu,cpuacct:/job\n3:memory:/job\n",
    };
    let host = format!("MemTotal: 1 kB\nMemAvailable: {free} kB\nSwapFree: {swap} kB\n");
    let mut files = vec![
        ("/proc/self/cgroup".to_owned(), memberships.to_owned()),
        ("/proc/meminfo".to_owned(), host),
    ];
    let (mut cores, mut bytes) = (None::<f64>, u128::from(free) << 10);
    for group in ["", "job/"] {
        let [time, period, limit, private, shared] = [(); 5].map(|()| input.word());
        let mut add = |tree: &str, name: &str, text| {
            files.push((format!("/sys/fs/cgroup/{tree}{group}{name}"), text));
        };
        if is_unified {
            add("", "cpu.max", format!("{time} {period}\n"));
            add("", "memory.max", format!("{limit}\n"));
            add("", "memory.stat", format!("anon {private}\nshmem {shared}"));
        } else {
            add("cpu,cpuacct/", "cpu.cfs_quota_us", format!("{time}\n"));
            add("cpu,cpuacct/", "cpu.cfs_period_us", format!("{period}\n"));
            add("memory/", "memory.limit_in_bytes", format!("{limit}\n"));
            let usage = format!("shmem 0\ntotal_rss {private}\ntotal_shmem {shared}\n");
            add("memory/", "memory.stat", usage);
        }
        let quota = (period != 0).then(|| time as f64 / period as f64);
        cores = cores.into_iter().chain(quota).reduce(f64::min);
        bytes = bytes.min(u128::from(limit).saturating_sub(private as u128 + shared as u128));
    }
    let index = input.below(files.len());
    let text = input.misspell(&files[index].1);
    let is_whole = std::mem::replace(&mut files[index].1, text.clone()) == text;

    let read = |path: &Path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.clone())
    };
    let (quota, memory) = (quota_in(&read), memory_in(&read));
    assert!(quota.is_none_or(|cores| cores.is_finite() && cores >= 0.0));
    let bytes = u64::try_from(bytes + (u128::from(swap) << 10)).unwrap_or(u64::MAX);
    let is_as_written = (quota, memory) == (cores, Some(bytes));
    assert!(is_as_written || !is_whole, "{quota:?} {memory:?} {files:?}");
    is_as_written
}
