//! Turns a fuzzer's bytes into choices.

/// Past its end it reads zeros, which choose the plainest thing and no damage.
pub(crate) struct Input<'a>(&'a [u8]);

/// What a parser of text is likely to trip on.
const SNAGS: [&str; 16] = [
    " ",
    "\n",
    "\0",
    "-",
    "+",
    "0",
    ",",
    ":",
    "(",
    ")",
    "[",
    "]",
    "é",
    "\u{2003}",
    "4294967296",
    "18446744073709551615",
];

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// The next `len` bytes, or all that are left.
    pub(crate) fn bytes(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    fn number(&mut self, bytes: u32) -> u64 {
        (0..bytes).fold(0, |number, at| number | u64::from(self.byte()) << (8 * at))
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        let bits = limit.next_power_of_two().ilog2();
        self.number(bits.div_ceil(8)) as usize % limit
    }

    pub(crate) fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == chances - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Up to `most` things.
    pub(crate) fn list<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    /// Any word, and most often one near zero or a power of two.
    pub(crate) fn word(&mut self) -> u64 {
        match self.below(8) {
            0 | 1 => self.below(20) as u64,
            2 => 1 << self.below(64),
            3 => (1 << self.below(64)) - 1,
            4 => u64::MAX - self.below(20) as u64,
            5 => self.number(2),
            6 => self.number(4),
            _ => self.number(8),
        }
    }

    /// What a `word` becomes when it is damaged.
    pub(crate) fn spoil(&mut self, word: u64) -> u64 {
        match self.below(6) {
            0 => word.wrapping_add(1 + self.below(8) as u64),
            1 => word.wrapping_sub(1 + self.below(8) as u64),
            2 => word ^ 1 << self.below(64),
            3 => word ^ (self.below(8) as u64) << (8 * self.below(8)),
            _ => self.word(),
        }
    }

    /// Changes a few places in `bytes`, or none. Returns whether they now differ.
    pub(crate) fn damage(&mut self, bytes: &mut Vec<u8>) -> bool {
        let before = bytes.clone();
        for _ in 0..self.pick(&[0, 0, 0, 1, 1, 1, 2, 5]) {
            let at = self.below(bytes.len() + 1);
            let end = bytes.len().min(at + 1 + self.below(8));
            match self.below(8) {
                0 | 1 => bytes[at..end]
                    .iter_mut()
                    .take(1)
                    .for_each(|it| *it = self.byte()),
                2 => self.spoil_at(bytes, at / 4 * 4, 4),
                3 => self.spoil_at(bytes, at / 8 * 8, 8),
                4 => bytes.truncate(at),
                5 => drop(bytes.drain(at..end)),
                6 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
                _ => drop(bytes.splice(at..at, self.pick(&SNAGS).bytes())),
            }
        }
        *bytes != before
    }

    /// Damages the number of `width` bytes that starts `at`, if all of it is there.
    pub(crate) fn spoil_at(&mut self, bytes: &mut [u8], at: usize, width: usize) {
        if let Some(field) = bytes.get_mut(at..at + width) {
            let word = self.spoil(Input(field).number(8));
            field.copy_from_slice(&word.to_le_bytes()[..width]);
        }
    }

    /// `text`, perhaps damaged.
    pub(crate) fn misspell(&mut self, text: impl ToString) -> String {
        let mut bytes = text.to_string().into_bytes();
        self.damage(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
