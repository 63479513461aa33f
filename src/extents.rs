//! Best-fit allocation of ranges in an address space. Both tiers place their blocks with it.
//!
//! No two ranges that have been handed out and not freed ever overlap.

use std::collections::{BTreeMap, BTreeSet};

/// Every range starts and ends on a multiple of this, as direct I/O needs on any device.
pub const UNIT: u64 = 4096;

/// The space that `len` bytes take.
pub fn padded(len: u64) -> u64 {
    len.next_multiple_of(UNIT)
}

pub struct Extents {
    by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
    size: u64,
    span: u64,
    free_bytes: u64,
}

impl Extents {
    /// An empty space of `size` bytes in which no range crosses a multiple of `span`.
    pub fn new(size: u64, span: u64) -> Self {
        let size = size / UNIT * UNIT;
        let mut extents = Self {
            by_start: BTreeMap::new(),
            by_len: BTreeSet::new(),
            size,
            span,
            free_bytes: 0,
        };
        for start in (0..size.div_ceil(span)).map(|index| index * span) {
            extents.insert(start, span.min(size - start));
        }
        extents
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub fn allocate(&mut self, len: u64) -> Option<u64> {
        // The end of the space is used last, so that a slightly smaller space loses nothing.
        let fitting = self.by_len.range((padded(len), 0)..).take(2);
        let &(_, start) = fitting.min_by_key(|(len, start)| start + len == self.size)?;
        self.take(start, len).then_some(start)
    }

    /// Allocates exactly this range, if all of it is free.
    pub fn take(&mut self, start: u64, len: u64) -> bool {
        let Some((&hole, &hole_len)) = self.by_start.range(..=start).next_back() else {
            return false;
        };
        let end = start.saturating_add(padded(len));
        if len == 0 || !start.is_multiple_of(UNIT) || end > hole + hole_len {
            return false;
        }
        self.remove(hole, hole_len);
        self.insert(hole, start - hole);
        self.insert(end, hole + hole_len - end);
        true
    }

    pub fn free(&mut self, mut start: u64, len: u64) {
        let mut end = start + padded(len);
        if let Some((&before, &before_len)) = self.by_start.range(..start).next_back()
            && before + before_len == start
            && !start.is_multiple_of(self.span)
        {
            self.remove(before, before_len);
            start = before;
        }
        if let Some(&after_len) = self.by_start.get(&end)
            && !end.is_multiple_of(self.span)
        {
            self.remove(end, after_len);
            end += after_len;
        }
        self.insert(start, end - start);
    }

    fn insert(&mut self, start: u64, len: u64) {
        if len > 0 {
            self.by_start.insert(start, len);
            self.by_len.insert((len, start));
            self.free_bytes += len;
        }
    }

    fn remove(&mut self, start: u64, len: u64) {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
        self.free_bytes -= len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_fills_from_its_start() {
        let mut extents = Extents::new(9 * UNIT, 4 * UNIT);
        let starts: Vec<_> = std::iter::from_fn(|| extents.allocate(1)).collect();
        assert_eq!(starts, (0..9).map(|unit| unit * UNIT).collect::<Vec<_>>());
    }

    #[test]
    fn ranges_never_overlap_or_cross_a_span_and_all_space_comes_back() {
        let (size, span) = (1000 * UNIT, 256 * UNIT);
        let mut extents = Extents::new(size, span);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut held: Vec<(u64, u64)> = Vec::new();
        for _ in 0..20_000 {
            let len = rng.u64(1..=32 * UNIT);
            if let Some(start) = extents.allocate(len) {
                let end = start + len;
                assert!(end <= size && start / span == (end - 1) / span);
                assert!(held.iter().all(|&(s, l)| s + l <= start || end <= s));
                held.push((start, len));
            } else {
                let (start, len) = held.swap_remove(rng.usize(..held.len()));
                assert!(!extents.take(start, len));
                extents.free(start, len);
            }
        }
        for (start, len) in held {
            extents.free(start, len);
        }
        assert_eq!((extents.free_bytes(), extents.by_start.len()), (size, 4));
    }
}
