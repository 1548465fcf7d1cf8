//! The meetings of all processes: those of a join, and that of their end.
//!
//! They are made of packets, since MPICH's own collectives abort once a process is lost. One process may
//! exit while another joins, so each is the same all-gather, in which a process says if it is exiting.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::network::{Endpoint, What, garbled};
use crate::{Error, ErrorKind, Result};

/// What a process brings. The last byte says that it is exiting.
pub(super) type Word = [u8; 32];
pub(super) const EXITING: Word = [1; 32];

/// It stays set if a meeting is given up, as the next would pair with the wrong one elsewhere.
pub(super) static UNDER_WAY: AtomicBool = AtomicBool::new(false);

/// Returns the word of each process. `wait` must call its argument until that gives true, or fail.
///
/// At each step a process doubles the words that it has, which are those of the ranks from its own on.
pub(super) fn hold(
    endpoint: &Endpoint,
    (rank, size): (usize, usize),
    own: Word,
    wait: impl FnOnce(&mut dyn FnMut() -> Result<bool>) -> Result<()>,
) -> Result<Vec<Word>> {
    if UNDER_WAY.swap(true, SeqCst) {
        let message = "an earlier join was given up, and cannot be called off";
        return Err(Error::new(ErrorKind::InvalidState, message));
    }
    let (mut words, mut has_sent) = (vec![own], false);
    wait(&mut || {
        while words.len() < size {
            let (step, count) = (words.len(), words.len().min(size - words.len()));
            if !std::mem::replace(&mut has_sent, true) {
                let to = (rank + size - step) % size;
                endpoint.tell(rank, to, What::Meeting, words[..count].as_flattened())?;
            }
            let Some(packet) = endpoint.take_meeting((rank + step) % size) else {
                return Ok(false);
            };
            let theirs = packet.payload().as_chunks().0.get(..count);
            words.extend(theirs.ok_or_else(|| garbled("a meeting that was cut short"))?);
            has_sent = false;
        }
        Ok(true)
    })?;
    UNDER_WAY.store(false, SeqCst);
    words.rotate_right(rank);
    Ok(words)
}
