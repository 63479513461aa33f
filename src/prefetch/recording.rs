//! Learns what each sample of a dataset reads by watching it being loaded.
//!
//! A loading thread has its reads logged with their times. After each batch it says when each
//! sample began, and the logged reads go to the sample in whose time they fell. Recordings belong
//! to a user and a dataset's name, so the ranks of a job share one, and so does the job's next run.

use super::{reads::Read, sweep::Item};
use crate::cache::{BLOCK_BYTES, pages_of};
use anyhow::{Result, ensure};
use foldhash::HashMap;
use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};
use tokio::time::Instant;

const MAX_LOGS: usize = 1024;
/// The least and the most that one log holds.
const LOGGED_READS: (usize, usize) = (256, 16_384);
const LOG_LIFETIME: Duration = Duration::from_secs(120);
const MAX_RECORDINGS_OF_USER: usize = 4096;
const RECORDING_LIFETIME: Duration = Duration::from_secs(6 * 3600);
/// A recording that has not been used for this long makes way for one that is being made.
const IDLE: Duration = Duration::from_secs(120);
const MAX_PLACES_OF_SAMPLE: u8 = 64;
/// A place with its key and its share of a B-tree node.
const PLACE_BYTES: u64 = 40;
const RECORDING_BYTES: u64 = 512;
/// A file of up to this size is recorded whole.
const SMALL_FILE_BYTES: u64 = BLOCK_BYTES;
/// A read that continues the last one this soon is the kernel's read-ahead for the same sample.
const READ_AHEAD_NANOS: u64 = 300_000;
/// A logged read of this many pages takes in all that continues it, which keeps the log short.
const LONG_READ_PAGES: u32 = 256;
/// The index of a time in which no sample of the dataset was being loaded.
const NO_SAMPLE: u64 = u64::MAX;

/// When a thread began to load a sample, in nanoseconds of Unix time.
#[derive(Clone, Copy)]
pub struct Start {
    pub nanos: u64,
    pub index: u64,
}

struct Log {
    reads: VecDeque<(u64, Item)>,
    reported_at: Instant,
}

#[derive(Clone, Copy)]
struct Place {
    item: Item,
    /// Where the last load of its sample ended in it, or 0 if there has been only one.
    last_end: u32,
}

impl Place {
    /// Whether more than one load of its sample has read it.
    fn repeats(&self) -> bool {
        self.last_end != 0
    }

    /// The kernel sometimes reads on past a sample, and the page cache sometimes hides its end. So
    /// the place ends where the middle one of three loads did. A page less is only its neighbour's.
    fn read_again(self, mut item: Item) -> Self {
        let (last_end, mut ends) = (item.end, [self.item.end, self.last_end, item.end]);
        ends.sort_unstable();
        item.end = if ends[2] - ends[1] <= 1 {
            ends[2]
        } else {
            ends[1]
        };
        item.first = item.first.min(self.item.first);
        Self { item, last_end }
    }
}

struct Recording {
    /// By the sample's index, and then in the order in which they were first read.
    places: BTreeMap<(u32, u8), Place>,
    /// Of the places that had been seen once, how many the next load read again, less the others.
    repeat_balance: i64,
    used_at: Instant,
}

pub struct Recorder {
    /// By user and thread.
    logs: HashMap<(u32, u32), Log>,
    /// By user and name.
    recordings: HashMap<(u32, String), Recording>,
    max_bytes: u64,
}

impl Log {
    fn add(&mut self, item: Item, nanos: u64, max_reads: usize) {
        if let Some((at, last)) = self.reads.back_mut()
            && last.touches(&item)
            && (item.is_whole()
                || nanos.saturating_sub(*at) < READ_AHEAD_NANOS
                || last.end - last.first >= LONG_READ_PAGES)
        {
            return last.extend(&item);
        }
        if self.reads.len() >= max_reads {
            self.reads.pop_front();
        }
        self.reads.push_back((nanos, item));
    }

    /// Removes the reads from `start` until `end`, and joins those that touch.
    fn take(&mut self, start: u64, end: u64) -> Vec<Item> {
        let first = self.reads.partition_point(|read| read.0 < start);
        let end = self.reads.partition_point(|read| read.0 < end).max(first);
        let mut items: Vec<Item> = Vec::new();
        for (_, item) in self.reads.drain(first..end) {
            let mut latest = items.iter_mut().rev().take(MAX_PLACES_OF_SAMPLE.into());
            match latest.find(|known| known.touches(&item)) {
                Some(known) => known.extend(&item),
                None => items.push(item),
            }
        }
        items
    }
}

impl Recording {
    fn bytes(&self) -> u64 {
        RECORDING_BYTES + self.places.len() as u64 * PLACE_BYTES
    }

    /// Notes what one load of a sample read. A place that is not read again is dropped, unless it
    /// has repeated before, since the page cache may be hiding it.
    fn learn(&mut self, index: u32, items: &[Item]) {
        let known = self
            .places
            .extract_if((index, 0)..=(index, u8::MAX), |_, _| true);
        let mut known: Vec<Place> = known.map(|(_, place)| place).collect();
        let mut places = Vec::new();
        for &item in items {
            let mut place = Place { item, last_end: 0 };
            for old in known.extract_if(.., |old| old.item.overlaps(&item)) {
                self.repeat_balance += i64::from(!old.repeats());
                place = old.read_again(place.item);
            }
            places.push(place);
        }
        // A miss counts double: with a random second sample, half of the places repeat.
        self.repeat_balance -= 2 * known.iter().filter(|old| !old.repeats()).count() as i64;
        places.extend(known.iter().filter(|old| old.repeats()));
        let numbered = (0..MAX_PLACES_OF_SAMPLE).zip(places);
        self.places
            .extend(numbered.map(|(number, place)| ((index, number), place)));
    }

    /// Where most places do not repeat, a sample is expected to read those that have, or else its first.
    fn recall(&self, index: u32) -> Vec<Item> {
        let places = self.places.range((index, 0)..=(index, u8::MAX));
        let places = places.map(|(_, place)| place);
        let likely = places
            .clone()
            .filter(|place| place.repeats() || self.repeat_balance >= 0);
        match likely.map(|place| place.item).collect::<Vec<_>>() {
            items if items.is_empty() => places.take(1).map(|place| place.item).collect(),
            items => items,
        }
    }
}

impl Recorder {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            logs: HashMap::default(),
            recordings: HashMap::default(),
            max_bytes,
        }
    }

    pub fn is_logging(&self) -> bool {
        !self.logs.is_empty()
    }

    /// Logs a read by `uid`, if its thread has asked for that. An open counts for a small file.
    pub fn log(&mut self, uid: u32, read: &Read, file_bytes: impl FnOnce() -> u64, nanos: u64) {
        let affordable =
            self.max_bytes as usize / 4 / size_of::<(u64, Item)>() / self.logs.len().max(1);
        let max_reads = affordable.clamp(LOGGED_READS.0, LOGGED_READS.1);
        let Some(log) = self.logs.get_mut(&(uid, read.thread)) else {
            return;
        };
        if file_bytes() <= SMALL_FILE_BYTES {
            log.add(Item::whole(read.file), nanos, max_reads);
        } else if !read.bytes.is_empty() {
            log.add(
                Item::of_pages(read.file, pages_of(read.bytes.clone())),
                nanos,
                max_reads,
            );
        }
    }

    /// Gives a thread's logged reads to the samples in `starts`, and goes on logging.
    pub fn record(
        &mut self,
        (uid, thread): (u32, u32),
        name: String,
        starts: &[Start],
        now: Instant,
    ) -> Result<()> {
        ensure!(
            self.logs.len() < MAX_LOGS
                || self.logs.contains_key(&(uid, thread))
                || self.drop_oldest_log(now),
            "the mount records {MAX_LOGS} threads at most"
        );
        let reads = VecDeque::new();
        let log = self.logs.entry((uid, thread));
        log.or_insert(Log {
            reads,
            reported_at: now,
        })
        .reported_at = now;
        if starts.is_empty() {
            return Ok(());
        }
        let key = (uid, name);
        if !self.recordings.contains_key(&key) {
            let own = self.recordings.keys().filter(|other| other.0 == uid);
            ensure!(
                own.count() < MAX_RECORDINGS_OF_USER,
                "a user may have {MAX_RECORDINGS_OF_USER} recordings"
            );
        }
        let has_space = self.make_space(&key, now);
        let Some(log) = self.logs.get_mut(&(uid, thread)) else {
            return Ok(());
        };
        let recording = self.recordings.entry(key).or_insert(Recording {
            places: BTreeMap::new(),
            repeat_balance: 0,
            used_at: now,
        });
        recording.used_at = now;
        let mut groups = starts.chunk_by(|a, b| a.nanos == b.nanos).peekable();
        while let Some(group) = groups.next() {
            let indices = group.iter().map(|start| start.index);
            let indices: Vec<_> = indices.filter(|&index| index != NO_SAMPLE).collect();
            if indices.is_empty() {
                continue;
            }
            let end = groups.peek().map_or(u64::MAX, |next| next[0].nanos);
            let items = log.take(group[0].nanos, end);
            if has_space && !items.is_empty() && items.len().is_multiple_of(indices.len()) {
                for (&index, items) in indices
                    .iter()
                    .zip(items.chunks(items.len() / indices.len()))
                {
                    if let Ok(index) = u32::try_from(index) {
                        recording.learn(index, items);
                    }
                }
            }
        }
        Ok(())
    }

    /// What each of these samples is expected to read.
    pub fn recall(
        &mut self,
        uid: u32,
        name: String,
        indices: &[u64],
        now: Instant,
    ) -> Vec<Vec<Item>> {
        let Some(recording) = self.recordings.get_mut(&(uid, name)) else {
            return vec![Vec::new(); indices.len()];
        };
        recording.used_at = now;
        let recall = |&index| u32::try_from(index).map_or(Vec::new(), |it| recording.recall(it));
        indices.iter().map(recall).collect()
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        self.logs
            .retain(|_, log| now - log.reported_at < LOG_LIFETIME);
        self.recordings
            .retain(|_, it| now - it.used_at < RECORDING_LIFETIME);
    }

    pub fn bytes(&self) -> u64 {
        let logged: usize = self.logs.values().map(|log| log.reads.capacity()).sum();
        self.recorded_bytes() + (logged * size_of::<(u64, Item)>()) as u64
    }

    fn recorded_bytes(&self) -> u64 {
        self.recordings.values().map(Recording::bytes).sum()
    }

    /// Workers that last one short epoch leave their logs behind.
    fn drop_oldest_log(&mut self, now: Instant) -> bool {
        let oldest = self.logs.iter().min_by_key(|(_, log)| log.reported_at);
        let silent = oldest.filter(|(_, log)| now - log.reported_at > super::reads::SILENCE);
        let key = silent.map(|(key, _)| *key);
        key.is_some_and(|key| self.logs.remove(&key).is_some())
    }

    /// Drops idle recordings, oldest first, until the one at `key` can grow. False if it cannot.
    fn make_space(&mut self, key: &(u32, String), now: Instant) -> bool {
        while self.recorded_bytes() >= self.max_bytes {
            let others = self
                .recordings
                .iter()
                .filter(|(other, it)| *other != key && now - it.used_at > IDLE);
            let Some(oldest) = others
                .min_by_key(|(_, it)| it.used_at)
                .map(|(key, _)| key.clone())
            else {
                return false;
            };
            self.recordings.remove(&oldest);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cache::PAGE_BYTES, catalog::FileId};
    use std::ops::Range;

    const FILE: FileId = FileId(2);
    const READER: (u32, u32) = (1000, 7);
    const MILLISECOND: u64 = 1_000_000;

    struct Loader {
        recorder: Recorder,
        nanos: u64,
    }

    impl Loader {
        fn new(max_bytes: u64) -> Self {
            let mut loader = Self {
                recorder: Recorder::new(max_bytes),
                nanos: 0,
            };
            loader.report(&[]);
            loader
        }

        fn read(&mut self, uid: u32, pages: &Range<u32>) {
            self.nanos += MILLISECOND;
            let read = Read {
                id: FILE,
                file: FILE,
                bytes: u64::from(pages.start) * PAGE_BYTES..u64::from(pages.end) * PAGE_BYTES,
                file_bytes: 1 << 30,
                thread: READER.1,
                fetched_bytes: 0,
                waits_for_source: false,
            };
            self.recorder
                .log(uid, &read, || read.file_bytes, self.nanos);
        }

        fn start(&mut self, index: u64) -> Start {
            self.nanos += MILLISECOND;
            Start {
                nanos: self.nanos,
                index,
            }
        }

        fn report(&mut self, starts: &[Start]) {
            self.recorder
                .record(READER, "train".into(), starts, Instant::now())
                .unwrap();
        }

        /// Loads a sample that reads ten pages at each of these places.
        fn load(&mut self, index: u64, places: &[u32]) {
            let start = self.start(index);
            places
                .iter()
                .for_each(|&at| self.read(READER.0, &(at..at + 10)));
            self.report(&[start]);
        }

        fn recall(&mut self, uid: u32, index: u64) -> Vec<(u32, u32)> {
            let items = self
                .recorder
                .recall(uid, "train".into(), &[index], Instant::now());
            items[0].iter().map(|item| (item.first, item.end)).collect()
        }
    }

    #[test]
    fn reads_go_to_the_sample_in_whose_time_they_fell_and_to_their_own_user_alone() {
        let mut loader = Loader::new(1 << 20);
        let first = loader.start(5);
        loader.read(READER.0, &(0..32));
        loader.read(READER.0, &(32..40));
        loader.read(0, &(900..910));
        let second = loader.start(6);
        loader.read(READER.0, &(40..50));
        let collation = loader.start(NO_SAMPLE);
        loader.read(READER.0, &(70..80));
        loader.report(&[first, second, collation]);
        assert_eq!(loader.recall(READER.0, 5), [(0, 40)]);
        assert_eq!(loader.recall(READER.0, 6), [(40, 50)]);
        assert_eq!(loader.recall(0, 5), []);
    }

    #[test]
    fn a_group_of_samples_shares_its_reads_only_if_their_number_fits() {
        let mut loader = Loader::new(1 << 20);
        for (indices, places) in [([1, 2], &[0, 100][..]), ([3, 4], &[200, 300, 400])] {
            let nanos = loader.start(0).nanos;
            places
                .iter()
                .for_each(|&at| loader.read(READER.0, &(at..at + 1)));
            loader.report(&indices.map(|index| Start { nanos, index }));
        }
        let recalled = [1, 2, 3].map(|index| loader.recall(READER.0, index));
        assert_eq!(recalled, [vec![(0, 1)], vec![(100, 101)], vec![]]);
    }

    #[test]
    fn a_random_read_is_left_out_and_a_hidden_one_is_kept() {
        let mut loader = Loader::new(1 << 20);
        loader.load(1, &[0, 100]);
        loader.load(2, &[20, 300]);
        loader.load(1, &[0, 200]);
        assert_eq!(loader.recall(READER.0, 1), [(0, 10)]);
        assert_eq!(loader.recall(READER.0, 2), [(20, 30)]);
        loader.load(1, &[400]);
        loader.load(1, &[]);
        assert_eq!(loader.recall(READER.0, 1), [(0, 10)]);
    }

    #[test]
    fn a_place_ends_where_most_loads_did() {
        let mut loader = Loader::new(1 << 20);
        for (end, expected) in [
            (40, 40),
            (20, 20),
            (19, 20),
            (50, 20),
            (20, 20),
            (30, 20),
            (30, 30),
        ] {
            let start = loader.start(1);
            loader.read(READER.0, &(5..end));
            loader.report(&[start]);
            assert_eq!(loader.recall(READER.0, 1), [(5, expected)]);
        }
    }

    #[test]
    fn a_full_recorder_keeps_what_it_has() {
        let mut loader = Loader::new(RECORDING_BYTES + 10 * PLACE_BYTES);
        (0..100).for_each(|index| loader.load(index, &[index as u32 * 20]));
        let known = (0..100).filter(|&index| !loader.recall(READER.0, index).is_empty());
        assert_eq!(known.collect::<Vec<_>>(), (0..10).collect::<Vec<_>>());
    }
}
