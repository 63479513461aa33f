//! Ages what a pass reads where its epochs say too little, as with a rank's part or random reads.
//!
//! A generation ends when its files or blocks have been read three times on average. Uniform reads
//! have by then reached 94% of theirs, so what a whole generation leaves out is unlikely to be read.
//! The first one also ends after a long run of repeats, which shows the same of a fixed selection.

const READS_OF_EACH: u64 = 3;
/// A few things that are read over and over do not end a generation at once.
const MIN_READS: u64 = 256;
const LONG_RUN: u64 = 64;

#[derive(Default)]
pub struct Generation {
    /// Counted from 0.
    pub number: u64,
    reads: u64,
    first_reads: u64,
    repeats_in_a_row: u64,
}

impl Generation {
    /// Counts a read, which may be its generation's first of that file or block. Returns whether it
    /// ended the generation.
    pub fn count(&mut self, is_first: bool) -> bool {
        self.reads += 1;
        self.first_reads += u64::from(is_first);
        self.repeats_in_a_row = if is_first {
            0
        } else {
            self.repeats_in_a_row + 1
        };
        let only_repeats = self.number == 0 && self.repeats_in_a_row >= LONG_RUN;
        let has_ended = self.reads >= MIN_READS
            && (only_repeats || self.reads >= self.first_reads * READS_OF_EACH);
        if has_ended {
            (self.number, self.reads, self.first_reads) = (self.number + 1, 0, 0);
        }
        has_ended
    }
}
