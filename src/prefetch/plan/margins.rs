//! How much the kernel reads before and after a planned byte range.
//!
//! A page fault reads around its page, and a long read starts the kernel's read-ahead. How far
//! depends on the range's length, on how the job reads and on the kernel's version, so it is
//! learned from the reads of the plan's first ranges, for each length, and kept up to date.

use crate::{cache::BLOCK_PAGES, prefetch::Item};
use std::ops::Range;

/// Reads further than this from a range are not taken to be for it.
pub const MAX_MARGIN: Margin = Margin {
    before: BLOCK_PAGES,
    after: 3 * BLOCK_PAGES,
};
/// Each length up to this many pages has a class. Longer ones differ only by their remainder, since
/// the kernel reads ahead in steps of a block.
const SHORT_PAGES: u32 = 2 * BLOCK_PAGES;
const CLASSES: usize = (SHORT_PAGES + BLOCK_PAGES) as usize;
const REMEMBERED: usize = 8;

/// In pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Margin {
    pub before: u32,
    pub after: u32,
}

impl Margin {
    pub fn around(self, item: Item) -> Item {
        if item.is_whole() || item.first == item.end {
            return item;
        }
        let end = item.end.saturating_add(self.after).min(u32::MAX - 1);
        Item::of_pages(item.file, item.first.saturating_sub(self.before)..end)
    }
}

#[derive(Clone, Default)]
struct Class {
    /// The latest first.
    seen: Vec<Margin>,
    expected: Option<Margin>,
}

#[derive(Clone, Default)]
pub struct Margins {
    /// Empty until a range has been read.
    classes: Vec<Class>,
    /// The largest that any class has had.
    pub widest: Margin,
    observations: u64,
    has_grown: bool,
}

fn class_of(item: &Item) -> usize {
    match (item.end - item.first).saturating_sub(1) {
        pages if pages < SHORT_PAGES => pages as usize,
        pages => (SHORT_PAGES + pages % BLOCK_PAGES) as usize,
    }
}

impl Margins {
    /// The pages that the kernel is expected to ask for. A length that has not been seen yet goes
    /// by the nearest that has.
    pub fn around(&self, item: Item) -> Item {
        if item.is_whole() || self.widest == Margin::default() {
            return item;
        }
        self.expected(class_of(&item)).around(item)
    }

    pub fn are_known(&self) -> bool {
        self.observations > 0
    }

    fn expected(&self, class: usize) -> Margin {
        let near = (0..CLASSES).flat_map(|by| [class.wrapping_sub(by), class + by]);
        let mut known = near.filter_map(|class| self.classes.get(class)?.expected);
        known.next().unwrap_or_default()
    }

    /// Notes which pages the kernel asked for while `item` was read. Returns whether the ranges
    /// that have been fetched already should be gone over again, which happens ever more rarely.
    pub fn observe(&mut self, item: Item, asked: Range<u32>) -> bool {
        let (index, before) = (class_of(&item), self.expected(class_of(&item)));
        self.classes.resize(CLASSES, Class::default());
        let class = &mut self.classes[index];
        class.seen.truncate(REMEMBERED - 1);
        class.seen.insert(
            0,
            Margin {
                before: item
                    .first
                    .saturating_sub(asked.start)
                    .min(MAX_MARGIN.before),
                after: asked.end.saturating_sub(item.end).min(MAX_MARGIN.after),
            },
        );
        // The page cache hides part of many reads, so the usual margin is near the largest.
        let usual = |side: fn(&Margin) -> u32| {
            let mut pages: Vec<u32> = class.seen.iter().map(side).collect();
            pages.sort_unstable();
            pages[pages.len() - 1 - usize::from(pages.len() > 2)]
        };
        let now = Margin {
            before: usual(|it| it.before),
            after: usual(|it| it.after),
        };
        class.expected = Some(now);
        self.widest.before = self.widest.before.max(now.before);
        self.widest.after = self.widest.after.max(now.after);
        self.has_grown |= now.before > before.before || now.after > before.after + 1;
        self.observations += 1;
        self.observations.is_power_of_two()
            && self.observations <= 1024
            && std::mem::take(&mut self.has_grown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::FileId;

    fn range(first: u32, pages: u32) -> Item {
        Item::of_pages(FileId(2), first..first + pages)
    }

    #[test]
    fn each_length_gets_the_margin_that_the_kernel_gives_it() {
        let mut margins = Margins::default();
        assert!(!margins.observe(range(100, 20), 100..120));
        assert!(margins.observe(range(200, 40), 200..296));
        assert_eq!(margins.around(range(1000, 21)), range(1000, 21));
        assert_eq!(margins.around(range(1000, 40)), range(1000, 96));
        assert_eq!(
            margins.around(Item::whole(FileId(2))),
            Item::whole(FileId(2))
        );
    }

    #[test]
    fn neither_hidden_reads_nor_one_long_read_change_a_margin() {
        let mut margins = Margins::default();
        for asked in [84..116, 100..104, 84..116, 84..180, 98..116, 100..101] {
            margins.observe(range(100, 1), asked);
        }
        assert_eq!(margins.around(range(1000, 1)), range(984, 32));
    }
}
