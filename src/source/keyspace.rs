//! Guesses the name at which a listing will be some pages from now.
//!
//! Names are read as numbers whose digits are the characters seen at each position, so that
//! `img_0000999.jpg` is followed by `img_0001000.jpg` however long the common prefix is.

use std::collections::BTreeSet;

/// How many characters count after the first one that varies.
const PRECISION: usize = 4;
/// A split costs up to two requests, so each side should have more pages than that.
const FEWEST_PAGES: u128 = 3;

/// How far the listing of one range has come.
pub struct Progress<'a> {
    pub first: &'a str,
    pub pages: u64,
    /// The names in the latest page, sorted.
    pub latest: &'a [&'a str],
}

impl Progress<'_> {
    /// A name about `pages_ahead` further on, but no more than half way to `until`.
    pub fn split(&self, pages_ahead: u64, until: Option<&str>) -> Option<String> {
        // After a jump from one family of names to the next, only the latest page shows the pace.
        let lately = Progress {
            first: self.latest.first()?,
            pages: 1,
            latest: self.latest,
        };
        self.at_this_pace(pages_ahead, until)
            .or_else(|| lately.at_this_pace(pages_ahead, until))
    }

    fn at_this_pace(&self, pages_ahead: u64, until: Option<&str>) -> Option<String> {
        let last = *self.latest.last()?;
        let scale = Scale::new(self, last, until);
        let (from, at) = (scale.value(self.first)?, scale.value(last)?);
        let end = until
            .and_then(|until| scale.value(until))
            .unwrap_or(scale.size - 1);
        let page = at.checked_sub(from)? / u128::from(self.pages.max(1));
        let step = (end.checked_sub(at)? / 2).min(page * u128::from(pages_ahead));
        let point = scale.name(at + step);
        let inside = last < &*point && until.is_none_or(|until| &*point < until);
        (inside && step >= page * FEWEST_PAGES).then_some(point)
    }
}

/// Numbers the names that begin with `prefix`, by the characters that follow it.
struct Scale {
    prefix: String,
    alphabets: Vec<Vec<char>>,
    size: u128,
}

impl Scale {
    fn new(progress: &Progress<'_>, last: &str, until: Option<&str>) -> Self {
        let pairs = progress.first.chars().zip(last.chars());
        let shared = pairs.take_while(|(a, b)| a == b).count();
        let mut seen = vec![BTreeSet::new(); shared + 1 + PRECISION];
        let sample = progress.latest.iter().step_by(7).copied();
        for name in sample.chain([progress.first, last]).chain(until) {
            for (alphabet, c) in seen.iter_mut().zip(name.chars()) {
                if alphabet.insert(c) && c.is_ascii_digit() {
                    alphabet.extend('0'..='9');
                }
            }
        }
        // Positions that have hardly moved yet are likely to run through what the next one does.
        let mut moving = seen[shared + 1].clone();
        moving.retain(|c| c.is_alphanumeric());
        for alphabet in &mut seen[..=shared] {
            alphabet.extend(&moving);
        }
        let (mut alphabets, mut size) = (Vec::new(), 1u128);
        while size < 1 << 80
            && let Some(alphabet) = seen.pop()
        {
            if !alphabet.is_empty() {
                size *= alphabet.len() as u128;
                alphabets.insert(0, Vec::from_iter(alphabet));
            }
        }
        Self {
            prefix: last.chars().take(seen.len()).collect(),
            alphabets,
            size,
        }
    }

    fn value(&self, name: &str) -> Option<u128> {
        let mut chars = name.strip_prefix(&self.prefix)?.chars();
        Some(self.alphabets.iter().fold(0, |value, alphabet| {
            let digit = chars.next().and_then(|c| alphabet.binary_search(&c).ok());
            value * alphabet.len() as u128 + digit.unwrap_or(0) as u128
        }))
    }

    fn name(&self, mut value: u128) -> String {
        let (mut name, mut weight) = (self.prefix.clone(), self.size);
        for alphabet in &self.alphabets {
            weight /= alphabet.len() as u128;
            name.push(alphabet[(value / weight) as usize]);
            value %= weight;
        }
        name
    }
}
