//! What the host and this process's control groups allow.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, ErrorKind, Result};

type Files<'a> = &'a dyn Fn(&Path) -> Option<String>;

fn read_file(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok()
}

/// The directories of this process's control group and of its ancestors, for `controller`.
fn control_groups(files: Files, controller: &str) -> Vec<PathBuf> {
    let memberships = files("/proc/self/cgroup".as_ref()).unwrap_or_default();
    let mut directories = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        // Version 2 has one tree, which names no controller.
        if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
            let root = Path::new("/sys/fs/cgroup").join(controllers);
            let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
            directories.extend(ancestors.map(|path| root.join(path)));
        }
    }
    directories
}

/// The word at `index` in a file, if it is a number.
fn number(files: Files, file: PathBuf, index: usize) -> Option<u64> {
    files(&file)?.split_whitespace().nth(index)?.parse().ok()
}

/// The number that follows `key` in a table.
fn entry(table: &str, key: &str) -> Option<u64> {
    let mut words = table.split_whitespace().skip_while(|&word| word != key);
    words.nth(1)?.parse().ok()
}

/// How many cores' worth of time this process and those beside it may use, if that is limited.
pub(crate) fn core_quota() -> Option<f64> {
    quota_in(&read_file)
}

pub(crate) fn quota_in(files: Files) -> Option<f64> {
    let quota = |group: PathBuf| {
        let read = |file, index| number(files, group.join(file), index);
        let time = read("cpu.max", 0).or_else(|| read("cpu.cfs_quota_us", 0))?;
        let period = read("cpu.max", 1).or_else(|| read("cpu.cfs_period_us", 0))?;
        (period != 0).then(|| time as f64 / period as f64)
    };
    control_groups(files, "cpu")
        .into_iter()
        .filter_map(quota)
        .reduce(f64::min)
}

/// How many cores every rank can use without taking any from another, given the processors that each may
/// run on and the `quota` of all. It is none only if the ranks outnumber the cores.
pub(super) fn cores_of_each<const N: usize>(masks: &[[u8; N]], quota: Option<f64>) -> u8 {
    let allows = |mask: &[u8; N], cpu: usize| mask[cpu / 8] >> (cpu % 8) & 1 != 0;
    let count_users = |cpu| masks.iter().filter(|mask| allows(mask, cpu)).count();
    let users: Vec<_> = (0..8 * N)
        .map(|cpu| (cpu, count_users(cpu)))
        .filter(|it| it.1 != 0)
        .collect();
    let share = |mask| {
        let own = users.iter().filter(|it| allows(mask, it.0));
        // Thirds must add up to a whole.
        (own.map(|it| 1.0 / it.1 as f64).sum::<f64>() + 1e-6) as usize
    };
    let in_all = quota
        .map_or(usize::MAX, |cores| (cores as usize).max(1))
        .min(users.len());
    let least = masks.iter().map(share).min().unwrap_or(0);
    least.max(1).min(in_all / masks.len()).min(u8::MAX.into()) as u8
}

/// The most memory that could still be had, counting swap and what the kernel can reclaim.
pub(crate) fn memory_in(files: Files) -> Option<u64> {
    let host = files("/proc/meminfo".as_ref())?;
    let bytes = |key| Some(entry(&host, key)?.saturating_mul(1 << 10));
    let headroom = |group: PathBuf| {
        let read = |file| number(files, group.join(file), 0);
        let limit = read("memory.max").or_else(|| read("memory.limit_in_bytes"))?;
        let usage = files(&group.join("memory.stat"))?;
        let private = entry(&usage, "anon").or_else(|| entry(&usage, "total_rss"))?;
        let shared = entry(&usage, "total_shmem").or_else(|| entry(&usage, "shmem"))?;
        Some(limit.saturating_sub(private).saturating_sub(shared))
    };
    let in_groups = control_groups(files, "memory")
        .into_iter()
        .filter_map(headroom);
    let least = in_groups.fold(bytes("MemAvailable:")?, u64::min);
    Some(least.saturating_add(bytes("SwapFree:")?))
}

/// Refuses a large request that cannot be met. The kernel would kill a process to meet it.
pub(crate) fn check_memory(bytes: u64) -> Result<()> {
    /// Below this, looking would cost more than reserving does.
    const LARGE: u64 = 256 << 10;
    match (bytes >= LARGE).then(|| memory_in(&read_file)).flatten() {
        Some(available) if bytes > available => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!("{bytes} bytes of shared memory are needed, and {available} are available"),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rank_counts_another_ranks_cores() {
        let cases: [(&[u16], _, _); 7] = [
            (&[0x00ff, 0xff00], None, 8),
            (&[0x3f; 3], None, 2),
            (&[0xffff; 2], Some(4.5), 2),
            (&[0x1, 0xfe], None, 1),
            (&[0x3, 0xff], None, 1),
            (&[0x3; 3], None, 0),
            (&[0xff; 2], Some(0.5), 0),
        ];
        for (masks, quota, expected) in cases {
            let masks: Vec<_> = masks.iter().map(|mask| mask.to_le_bytes()).collect();
            assert_eq!(cores_of_each(&masks, quota), expected, "{masks:x?}");
        }
    }

    #[test]
    fn a_huge_amount_of_memory_does_not_wrap_round_to_a_small_one() {
        let files = |_: &Path| Some(format!("MemAvailable: {} kB SwapFree: 1 kB", 1u64 << 54));
        assert_eq!(memory_in(&files), Some(u64::MAX));
    }
}
