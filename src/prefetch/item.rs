//! One entry of a plan or a recording: a file, or some of its pages.

use super::reads::Spot;
use crate::{
    cache::{PAGE_BYTES, blocks_of},
    catalog::FileId,
};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Some pages of whichever version of a file is the latest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    pub file: FileId,
    pub first: u32,
    /// `u32::MAX` for the whole file.
    pub end: u32,
}

impl Item {
    pub const MISSING: Self = Self::whole(FileId::NONE);

    pub const fn whole(file: FileId) -> Self {
        Self::of_pages(file, 0..u32::MAX)
    }

    pub const fn of_pages(file: FileId, pages: Range<u32>) -> Self {
        let (first, end) = (pages.start, pages.end);
        Self { file, first, end }
    }

    pub fn is_whole(&self) -> bool {
        (self.first, self.end) == (0, u32::MAX)
    }

    /// Its bytes in a file of this size. They are none if it starts past the end.
    pub fn bytes(&self, file_bytes: u64) -> Range<u64> {
        let offset = |page| (u64::from(page) * PAGE_BYTES).min(file_bytes);
        offset(self.first)..if self.is_whole() {
            file_bytes
        } else {
            offset(self.end)
        }
    }

    pub fn blocks(&self, file_bytes: u64) -> Range<u32> {
        Some(self.bytes(file_bytes))
            .filter(|bytes| !bytes.is_empty())
            .map_or(0..0, blocks_of)
    }

    pub fn covers(&self, spot: &Spot) -> bool {
        let read = Self::of_pages(spot.file, spot.pages.clone());
        self.overlaps(&read) || (self.file == spot.file && self.is_whole())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.file == other.file && self.first < other.end && other.first < self.end
    }

    /// Whether the two overlap or are adjacent.
    pub fn touches(&self, other: &Self) -> bool {
        self.file == other.file && self.first <= other.end && other.first <= self.end
    }

    /// Grows to hold `other`, which is of the same file.
    pub fn extend(&mut self, other: &Self) {
        (self.first, self.end) = (self.first.min(other.first), self.end.max(other.end));
    }
}
