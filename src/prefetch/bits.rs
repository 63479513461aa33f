//! A set of small numbers, one bit each.

#[derive(Clone, Default)]
pub struct Bits(Vec<u64>);

impl Bits {
    pub fn contains(&self, index: u32) -> bool {
        let word = self.0.get(index as usize / 64);
        word.is_some_and(|word| word >> (index % 64) & 1 != 0)
    }

    /// Whether it is new.
    pub fn insert(&mut self, index: u32) -> bool {
        let is_new = !self.contains(index);
        self.0.resize(self.0.len().max(index as usize / 64 + 1), 0);
        self.0[index as usize / 64] |= 1 << (index % 64);
        is_new
    }

    /// Removes `first` and everything above it.
    pub fn truncate(&mut self, first: u32) {
        self.0.truncate(first as usize / 64 + 1);
        if let Some(word) = self.0.get_mut(first as usize / 64) {
            *word &= (1 << (first % 64)) - 1;
        }
    }

    pub fn bytes(&self) -> u64 {
        size_of_val(&self.0[..]) as u64
    }
}
