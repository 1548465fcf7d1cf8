//! The name by which the processes of a job find each other.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::str::FromStr;

use crate::collective::op;
use crate::{Error, Result};

/// Names one group of processes. One of them makes it, and passes it to the others by any means.
///
/// As text it is 32 hexadecimal digits. Make a new one for each group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct JobId(u128);

impl JobId {
    /// An id that no other job has.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        (File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes)))
            .map_err(|cause| Error::from(cause).context("cannot read /dev/urandom"))?;
        Ok(Self::from_bytes(bytes))
    }

    /// The id that [`Self::to_bytes`] gave these for.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(u128::from_be_bytes(bytes))
    }

    /// The id, for sending.
    pub fn to_bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }

    /// The id that every process gets from the same `description`.
    pub(crate) fn digest(description: &[u8]) -> Self {
        Self(op::digest_wide(description))
    }

    /// What the job is known by in packets and in the record of waits.
    pub(crate) fn short(self) -> u64 {
        op::digest(&self.to_bytes())
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JobId({self})")
    }
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let well_formed = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let id = u128::from_str_radix(text, 16).ok().filter(|_| well_formed);
        id.map(Self).ok_or_else(|| {
            Error::invalid(format!(
                "expected a job id of 32 hexadecimal digits, found {text:.80?}"
            ))
        })
    }
}
