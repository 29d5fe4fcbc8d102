//! The bytes that a fuzzer supplies, read as a series of choices.

use std::ops::RangeInclusive;

use arbitrary::Unstructured;
use arbitrary::unstructured::Int;

/// One fuzzer input. Once its bytes run out, every choice is the first one, which never corrupts anything.
pub struct Input {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Input {
    pub fn new(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), consumed: 0 }
    }

    /// A random input for `cargo test`, where no fuzzer supplies one. Many of its bytes are small, because encoded
    /// messages are mostly small numbers.
    pub fn from_seed(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let bytes = (0..1024).map(|_| if rng.u8(..4) == 0 { rng.u8(..4) } else { rng.u8(..) });
        Self { bytes: bytes.collect(), consumed: 0 }
    }

    /// Moves the unread bytes to a new input.
    pub fn take_rest(&mut self) -> Self {
        Self { bytes: self.bytes.split_off(self.consumed), consumed: 0 }
    }

    fn read<T>(&mut self, read: impl FnOnce(&mut Unstructured) -> arbitrary::Result<T>) -> T {
        let mut unread = Unstructured::new(&self.bytes[self.consumed..]);
        let value = read(&mut unread).expect("there is something to choose from");
        self.consumed = self.bytes.len() - unread.len();
        value
    }

    pub fn in_range<T: Int>(&mut self, range: RangeInclusive<T>) -> T {
        self.read(|unread| unread.int_in_range(range))
    }

    pub fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        self.read(|unread| unread.choose(choices).cloned())
    }

    /// True for one in `count` random inputs.
    pub fn one_in(&mut self, count: u8) -> bool {
        self.in_range(1..=count) == count
    }

    /// A number of any order of magnitude.
    pub fn number(&mut self) -> u32 {
        self.in_range(0..=u32::MAX) >> self.in_range(0..=31)
    }

    pub fn fill(&mut self, bytes: &mut [u8]) {
        self.read(|unread| unread.fill_buffer(bytes));
    }

    /// Replaces one to three aligned fields of a valid record with the fuzzer's bytes. They are copied as they are, so
    /// that libFuzzer can find in its input the values that the code compares.
    pub fn corrupt(&mut self, record: &mut [u8]) {
        for _ in 0..self.choose(&[1, 1, 2, 3]) {
            let width = self.choose(&[1, 1, 4, 8]);
            let index = self.in_range(0..=record.len().saturating_sub(1) / width);
            if let Some(field) = record.chunks_mut(width).nth(index) {
                self.fill(field);
            }
        }
    }
}
