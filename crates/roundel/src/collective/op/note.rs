//! An error as plain bytes, for telling another rank.

use crate::{Error, ErrorKind};

/// The longest note. A longer message is cut.
pub(crate) const MAX_BYTES: usize = 2048;

const KINDS: [ErrorKind; 14] = {
    use ErrorKind::*;
    [
        Other,
        InvalidArgument,
        InvalidState,
        Unsupported,
        Mismatch,
        Timeout,
        WouldBlock,
        Cancelled,
        Closed,
        Abandoned,
        Panicked,
        OutOfMemory,
        System,
        Device,
    ]
};

/// A byte for the kind, and then the message.
pub(crate) fn encode(error: &Error) -> Vec<u8> {
    let kind = KINDS.iter().position(|&kind| kind == error.kind());
    let message = error.to_string();
    let kept = &message[..message.floor_char_boundary(MAX_BYTES - 1)];
    [&[kind.unwrap_or(0) as u8], kept.as_bytes()].concat()
}

/// Takes any bytes.
pub(crate) fn decode(bytes: &[u8]) -> Error {
    let (&kind, message) = bytes.split_first().unwrap_or((&0, &[]));
    let kind = KINDS.get(usize::from(kind)).unwrap_or(&ErrorKind::Other);
    Error::new(*kind, String::from_utf8_lossy(message))
}

/// The most runs of consecutive ranks in a note: enough for any set of the ranks of one host.
const MAX_RUNS: usize = 256;
pub(crate) const MAX_BYTES_WITH_RANKS: usize = 2 + 4 * MAX_RUNS + MAX_BYTES;

/// The number of runs of ranks at fault, the first and last of each, and then the note.
pub(crate) fn encode_with_ranks(error: &Error) -> Vec<u8> {
    let ranks: Vec<u16> = (error.ranks().iter().map_while(|&rank| rank.try_into().ok())).collect();
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).take(MAX_RUNS);
    let ends: Vec<u16> = runs.flat_map(|run| [run[0], run[run.len() - 1]]).collect();
    let words = [ends.len() as u16 / 2].into_iter().chain(ends);
    words
        .flat_map(u16::to_le_bytes)
        .chain(encode(error))
        .collect()
}

/// Takes any bytes.
pub(crate) fn decode_with_ranks(bytes: &[u8]) -> Error {
    let mut words = (bytes.as_chunks().0.iter()).map(|&word| usize::from(u16::from_le_bytes(word)));
    let runs = words.next().unwrap_or(0).min(MAX_RUNS);
    let mut ranks = Vec::new();
    for _ in 0..runs {
        // Runs ascend, so that damaged ones cannot add up to more than all ranks.
        let least = ranks.last().map_or(0, |last| last + 1);
        if let (Some(first), Some(last)) = (words.next(), words.next()) {
            ranks.extend(first.max(least)..=last);
        }
    }
    decode(bytes.get(2 + 4 * runs..).unwrap_or_default()).with_ranks(ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let note = encode(&Error::new(ErrorKind::Timeout, "é".repeat(MAX_BYTES)));
        let error = decode(&note);
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert_eq!(error.to_string(), "é".repeat(MAX_BYTES / 2 - 1));
    }

    #[test]
    fn ranks_travel_with_a_note() {
        let ranks = [0, 2, 3, 4, 300].into_iter().chain(60_000..65_536);
        let error = Error::new(ErrorKind::Timeout, "late").with_ranks(ranks);
        let copy = decode_with_ranks(&encode_with_ranks(&error));
        assert_eq!(
            (copy.to_string(), copy.ranks()),
            ("late".to_owned(), error.ranks())
        );
        assert_eq!(decode_with_ranks(&[9, 0, 1]).ranks(), [0; 0]);
    }

    #[test]
    fn any_bytes_are_a_note() {
        assert_eq!(decode(&[]).kind(), ErrorKind::Other);
        assert_eq!(decode(&[200, 0xff, b'a']).to_string(), "\u{fffd}a");
    }
}
