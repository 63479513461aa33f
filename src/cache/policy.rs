//! Which block gives way to which. Pure: next uses come in as plain data.
//!
//! A newcomer only displaces a block that is wanted strictly later than itself. Among blocks that
//! are all wanted once an epoch that means none, so the resident share is stable, misses fall
//! evenly through a shuffled order, and the disk is not rewritten.
//!
//! The one exception is size. A miss costs a round trip however small the file, so among samples
//! that are wanted once an epoch, a much smaller one displaces a large one and never the reverse.

use crate::{catalog::FileId, extents::UNIT};

/// When a block will next be read, from last to soonest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NextUse {
    /// Its file has changed, and nobody has it open.
    Never,
    /// No predictor has heard of it.
    Unknown,
    /// It is in a subtree that is being read, but its pass has been leaving it out.
    Overdue,
    /// Its pass does not read all that was prefetched for it. See [`NextUse::given`].
    IfRead,
    /// It has been read in this epoch, and its pass is looking for a block to swap.
    NextEpoch,
    /// It belongs to a plan or a pass.
    ThisEpoch,
    /// A warm-up is gathering it.
    Kept,
    /// It is in a window just ahead of a reader.
    Soon,
}

impl NextUse {
    /// Settles `IfRead`: a block that was prefetched gives way until it has been read.
    pub fn given(self, is_unread: bool) -> Self {
        match self {
            Self::IfRead if is_unread => Self::Overdue,
            Self::IfRead => Self::ThisEpoch,
            known => known,
        }
    }
}

/// What the predictors tell the policy.
pub trait Oracle: Send {
    fn next_use(&self, file: FileId, block: u32) -> NextUse;

    /// The RAM to keep free of residents, for blocks that only pass through.
    fn window_bytes(&self) -> u64;
}

/// Who wants a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// A reader is waiting for it.
    Demand,
    /// A plan or a stream will reach it.
    Ahead,
    /// A pass has not read it yet.
    Guess,
    /// The same, in a pass that reads nearly everything.
    Swap,
    /// It must end up on disk.
    Warm,
    /// It may go to disk if there is room.
    Save,
}

impl Claim {
    fn displaces(self, resident: NextUse) -> bool {
        resident
            <= match self {
                Self::Save => NextUse::Never,
                Self::Guess => NextUse::Unknown,
                Self::Demand | Self::Ahead => NextUse::Overdue,
                Self::Swap => NextUse::NextEpoch,
                Self::Warm => NextUse::ThisEpoch,
            }
    }

    pub fn needs_disk(self) -> bool {
        matches!(self, Self::Warm | Self::Save)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub entry: u32,
    pub next_use: NextUse,
    pub len: u32,
    pub pinned: bool,
    /// It was prefetched, and has not been read since.
    pub unread: bool,
    /// How many blocks have come into the cache since this one was last read.
    pub idle: u32,
}

/// A block that needs a home.
#[derive(Clone, Copy, Debug)]
pub struct Newcomer {
    pub claim: Claim,
    /// None if the index is full, since there a small block takes as much as a large one.
    pub len: Option<u32>,
}

/// Blocks whose sizes differ by this factor are not of equal worth.
const SIZE_RATIO: u32 = 8;

impl Newcomer {
    fn displaces(self, resident: &Candidate) -> bool {
        let is_sample = matches!(resident.next_use, NextUse::NextEpoch | NextUse::ThisEpoch);
        let is_certain = matches!(self.claim, Claim::Demand | Claim::Ahead | Claim::Swap);
        let by_next_use = self.claim.displaces(resident.next_use);
        match self.len.filter(|_| is_sample && is_certain) {
            Some(len) if resident.len <= len / SIZE_RATIO => false,
            Some(len) if len.max(UNIT as u32 / 2) <= resident.len / SIZE_RATIO => {
                by_next_use || !resident.unread
            }
            _ => by_next_use,
        }
    }
}

/// Candidates compared for one eviction. More would come closer to the true last use.
const SAMPLE: usize = 8;

/// The one of the first few candidates that is wanted last, if `newcomer` may displace any.
pub fn victim(newcomer: Newcomer, candidates: impl Iterator<Item = Candidate>) -> Option<u32> {
    // A guess is worth nothing more than the block it replaces, so any that has been read will do.
    let sample = if newcomer.claim == Claim::Swap {
        1
    } else {
        SAMPLE
    };
    // The sample that was read last is the least likely to be read again in this epoch.
    let wanted_in = |c: &Candidate| match c.next_use {
        NextUse::ThisEpoch if newcomer.claim != Claim::Warm => u32::MAX - c.idle,
        _ => c.idle,
    };
    candidates
        .filter(|c| newcomer.displaces(c) && (!c.pinned || c.next_use == NextUse::Never))
        .take(sample)
        .min_by_key(|c| (c.next_use, std::cmp::Reverse(wanted_in(c))))
        .map(|c| c.entry)
}

/// The RAM that blocks passing through may take. Each byte of it is lost to residents and so
/// fetched again every epoch, which is why it is no larger than it takes to keep the link busy.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub bytes: u64,
    pub least: u64,
    pub most: u64,
    /// The most that streams have read ahead lately.
    stream_bytes: u64,
}

impl Window {
    pub fn new(ram_bytes: u64, disk_bytes: u64) -> Self {
        let share = |part: u64, floor: u64| {
            ((ram_bytes + disk_bytes) / part)
                .clamp(floor, 4 << 30)
                .min(ram_bytes / 2)
        };
        let (least, most) = (share(128, 5 << 20), share(32, 16 << 20));
        Self {
            bytes: least,
            least,
            most,
            stream_bytes: 0,
        }
    }

    /// The size with no plan, while streams read `stream_bytes` ahead. It shrinks slowly, since
    /// residents that fill it between two files are evicted again for the next.
    pub fn without_plans(&mut self, stream_bytes: u64) -> u64 {
        self.stream_bytes = self.stream_bytes.max(stream_bytes.min(self.most));
        (self.least * 3 / 8 + self.stream_bytes).min(self.most)
    }

    /// Grows while readers wait beside a link with room, and shrinks while the link is full.
    pub fn adapt(&mut self, readers_waited: bool, link_is_full: bool) {
        self.stream_bytes -= self.stream_bytes.div_ceil(48);
        self.bytes = match (link_is_full, readers_waited) {
            (true, _) => self.bytes - self.bytes / 16,
            (false, true) => self.bytes + self.bytes / 8,
            (false, false) => self.bytes,
        }
        .clamp(self.least, self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::{NextUse::*, *};

    const LARGE: u32 = 114_660;

    fn choose(claim: Claim, residents: &[(NextUse, u32, bool)]) -> Option<u32> {
        let candidates = (0..)
            .zip(residents)
            .map(|(entry, &(next_use, idle, pinned))| Candidate {
                entry,
                next_use,
                len: LARGE,
                pinned,
                unread: false,
                idle,
            });
        let len = Some(LARGE);
        victim(Newcomer { claim, len }, candidates)
    }

    #[test]
    fn a_small_sample_displaces_a_large_one_and_never_the_reverse() {
        let displaces = |claim, len, (next_use, resident_len, unread)| {
            let resident = Candidate {
                entry: 0,
                next_use,
                len: resident_len,
                pinned: false,
                unread,
                idle: 0,
            };
            Newcomer { claim, len }.displaces(&resident)
        };
        for claim in [Claim::Demand, Claim::Ahead, Claim::Swap] {
            assert!(displaces(claim, Some(200), (ThisEpoch, LARGE, false)));
            assert!(!displaces(claim, Some(200), (ThisEpoch, LARGE, true)));
            assert!(!displaces(claim, Some(200), (Soon, LARGE, false)));
            assert!(!displaces(claim, Some(200), (ThisEpoch, 4000, false)));
            assert!(!displaces(claim, None, (ThisEpoch, LARGE, false)));
            assert!(!displaces(claim, Some(LARGE), (NextEpoch, 200, false)));
            assert!(displaces(claim, Some(LARGE), (Unknown, 200, false)));
        }
        assert!(!displaces(
            Claim::Guess,
            Some(200),
            (ThisEpoch, LARGE, false)
        ));
    }

    #[test]
    fn the_block_wanted_last_goes_first_and_then_the_idlest() {
        let residents = [
            (Overdue, 9, false),
            (Unknown, 1, false),
            (Unknown, 5, false),
        ];
        assert_eq!(choose(Claim::Demand, &residents), Some(2));
    }

    #[test]
    fn only_a_swap_or_a_warm_up_displaces_a_block_of_the_epoch() {
        let residents = [(Soon, 9, false), (Kept, 9, false), (ThisEpoch, 9, false)];
        for claim in [Claim::Demand, Claim::Ahead, Claim::Guess, Claim::Swap] {
            assert_eq!(choose(claim, &residents), None);
        }
        assert_eq!(choose(Claim::Warm, &residents), Some(2));
        assert_eq!(choose(Claim::Ahead, &[(NextEpoch, 0, false)]), None);
        assert_eq!(choose(Claim::Swap, &[(NextEpoch, 0, false)]), Some(0));
    }

    #[test]
    fn a_pin_holds_until_its_file_changes() {
        assert_eq!(choose(Claim::Warm, &[(Unknown, 9, true)]), None);
        assert_eq!(choose(Claim::Guess, &[(Never, 0, true)]), Some(0));
    }
}
