//! Fuzzing of the offsets that processes give each other, and of the kernel's text.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::ErrorKind;
use crate::collective::api::processes::Member;
use crate::collective::join::file::File;
use crate::collective::join::handshake::Parts;
use crate::collective::join::limits::{memory_in, quota_in};
use crate::collective::memory::heap::Heap;
use crate::collective::memory::{Ending, Host, Settings};
use crate::collective::op::{HostRank, JobRank, LocalRank};
use crate::collective::{Communicator, CommunicatorBuilder};
use crate::fuzz::Input;

pub(super) fn this_process() -> OwnedFd {
    pidfd_open(getpid(), PidfdFlags::empty()).unwrap()
}

fn new_files() -> [Arc<File>; 2] {
    [(); 2].map(|()| File::new("fuzz").unwrap())
}

/// The ranks of one host as a join leaves them, each with mappings of its own, but in this process.
pub(super) fn host(members: Vec<Member>, options: &CommunicatorBuilder) -> Vec<Communicator> {
    let (files, processes): (_, Arc<[_]>) = (
        new_files(),
        members.iter().map(|_| this_process()).collect(),
    );
    let enter = |member| {
        let parts = Parts {
            files: files.clone(),
            processes: processes.clone(),
            cores: u8::from(members.len() <= 2),
            door: None,
        };
        options.enter_process(member, parts).unwrap()
    };
    members.iter().map(enter).collect()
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
    let [lender, borrower] = [1, 0].map(|rank| Heap::for_slices(file.clone(), rank, 3));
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
    for at in [0, len - 1].into_iter().filter(|_| fits) {
        let offset = process as u64 * base + address - base + at;
        rustix::io::pwrite(&file, &[7], offset).unwrap();
    }
    let found = borrower
        .ends(process, address, len as usize)
        .map_err(|error| error.kind());
    assert_eq!(
        found,
        if fits {
            Ok([7; 2])
        } else {
            Err(ErrorKind::InvalidState)
        }
    );
    fits
}

fn block(input: &mut Input) -> bool {
    let (files, size) = (new_files(), 1 + input.below(2));
    let open = |rank| {
        Host::of_process(
            files.clone(),
            rank,
            JobRank::all(2).collect(),
            1,
            Settings::default(),
        )
        .unwrap()
        .0
    };
    let [creator, guest] = [0, 1].map(LocalRank::new).map(open);
    let (made, first) = creator.create_block(size).unwrap();
    let address = if input.one_in(2) {
        input.spoil(first)
    } else {
        first
    };
    // That has made the file hold the creator's first segment, which is far longer than a block.
    let is_in_segment = (1 << 20..2 << 20).contains(&address)
        && address.is_multiple_of(rustix::param::page_size() as u64);
    let Ok(block) = guest.open_block(creator.rank, address, size) else {
        assert!(
            !is_in_segment || address > (2 << 20) - (128 << 10),
            "{address}"
        );
        return false;
    };
    assert!(is_in_segment, "{address}");
    // Whatever lies where the causes are, they can be read.
    let (end, junk) = (
        files[0].len().unwrap(),
        [input.word().to_le_bytes(), input.word().to_le_bytes()].concat(),
    );
    rustix::io::pwrite(&files[0], &junk.repeat(6 << 10), end - (1 << 20)).unwrap();
    let causes = [&made, &block].map(|block| block.cause(HostRank::new(size - 1), Ending::Failure));
    assert!(causes.iter().all(|cause| cause.ranks().len() <= 1 << 16));
    assert!(junk[..4] == [0; 4] || causes[0].to_string() != "its process exited");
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
