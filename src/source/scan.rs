//! Lists one directory, in several runs of pages at once when it is large.
//!
//! A run follows the server's own tokens. It ends when it lists the entry at which another run
//! began, never because of how names compare, so the runs leave no gap however the server sorts or
//! seeks. A poor choice of where to split costs requests only, and splits are earned by pages that
//! came back full, which bounds that waste.

use super::{
    Backend, Cursor, Error, Kind, Listing, Page, Result, keyspace,
    retry::{Request, Retrier},
};
use parking_lot::Mutex;
use std::{collections::HashSet, hash::BuildHasher, sync::Arc};
use tokio::task::JoinSet;

const MAX_NAMES: usize = 50_000_000;
/// Stops a server that never ends a listing, even of empty pages.
const MAX_PAGES: usize = 1_000_000;
const MAX_RUNS: usize = 32;
const MAX_FAILURES_LOGGED: usize = 1000;
const MAX_SKIPPED_LOGGED: usize = 100;
const MAX_SKIPPED_COUNTED: usize = 100_000;

pub async fn one_page(
    backend: &dyn Backend,
    retrier: &Retrier,
    dir: &[u8],
) -> Result<Option<Listing>> {
    let mut page = fetch(backend, retrier, dir, &Cursor::Start).await?;
    Ok(page.next.is_none().then(|| {
        page.entries.sort();
        page.entries
    }))
}

pub async fn whole(
    backend: &Arc<dyn Backend>,
    retrier: &Arc<Retrier>,
    dir: &[u8],
) -> Result<Listing> {
    let mut splits = backend.seeks();
    loop {
        let scan = Scan {
            backend,
            retrier,
            dir: dir.into(),
            splits,
            runs: vec![Run::default()],
            starts: foldhash::HashMap::default(),
            running: JoinSet::new(),
            names: 0,
            full_pages: 0,
        };
        match scan.run().await? {
            Some(listing) => return Ok(listing),
            None => splits = false,
        }
    }
}

async fn fetch(
    backend: &dyn Backend,
    retrier: &Retrier,
    dir: &[u8],
    from: &Cursor,
) -> Result<Page> {
    let attempt = || backend.list(dir, from.clone());
    let page = retrier.ask(Request::List, attempt).await?;
    retrier.skipped.note(dir, &page.skipped);
    Ok(page)
}

/// The tokens that one sequence of pages has followed.
#[derive(Default)]
pub struct Tokens(HashSet<u64>);

impl Tokens {
    /// Fails if following `token` would go round in a circle, or on for ever.
    pub fn follow(&mut self, token: &str) -> Result<()> {
        if !self.0.insert(hash(token)) {
            return Err(Error::Failed(
                "the server repeats a page of a listing".into(),
            ));
        }
        if self.0.len() > MAX_PAGES {
            return Err(Error::Failed(format!(
                "a listing may have at most {MAX_PAGES} pages"
            )));
        }
        Ok(())
    }
}

/// Consecutive pages of the directory.
#[derive(Default)]
struct Run {
    /// Each is sorted.
    pages: Vec<Listing>,
    tokens: Tokens,
    end: Option<End>,
    /// The run that this one was split from, until the seek that starts it has been answered.
    split_from: Option<usize>,
    /// The first name that was listed. This and the next two only guide splits.
    first: Option<String>,
    /// The name that the run was told to start after, and then the greatest file that it listed.
    reached: Vec<u8>,
    /// The name that the following run was told to start after.
    until: Option<String>,
}

#[derive(Clone, Copy)]
enum End {
    Directory,
    /// The run has listed the entry that this other run continues from.
    Joins(usize),
}

struct Scan<'a> {
    backend: &'a Arc<dyn Backend>,
    retrier: &'a Arc<Retrier>,
    dir: Arc<[u8]>,
    splits: bool,
    /// The first starts where the directory does.
    runs: Vec<Run>,
    /// The entry that each later run continues from: its name, its kind and the run's index.
    starts: foldhash::HashMap<Vec<u8>, (Kind, usize)>,
    running: JoinSet<(usize, Result<Page>)>,
    names: usize,
    full_pages: u64,
}

impl Scan<'_> {
    /// Returns nothing if the directory has to be listed again without splits.
    async fn run(mut self) -> Result<Option<Listing>> {
        self.request(0, Cursor::Start)?;
        // The runs that are known to follow each other from the start of the directory.
        let mut chain = vec![0];
        let mut last = 0;
        while let Some(done) = self.running.join_next().await {
            let (index, page) = done.map_err(|error| Error::Failed(error.to_string()))?;
            if let Some(parent) = self.runs[index].split_from.take() {
                self.begin_run(index, parent, page)?;
                continue;
            }
            let page = page?;
            if self.splits && !self.runs[index].advance(&page.entries) {
                // The server's tokens may not mean the same after a seek.
                if !self.starts.is_empty() {
                    return Ok(None);
                }
                self.splits = false;
            }
            self.extend_run(index, page)?;
            while let Some(end) = self.runs[last].end {
                match end {
                    End::Directory => return Ok(Some(self.merge(&chain))),
                    End::Joins(_) if chain.len() > self.runs.len() => return Ok(None),
                    End::Joins(next) => last = next,
                }
                chain.push(last);
            }
        }
        Ok(None)
    }

    fn request(&mut self, index: usize, from: Cursor) -> Result<()> {
        if let Cursor::Token(token) = &from {
            self.runs[index].tokens.follow(token)?;
        }
        let (backend, retrier, dir) =
            (self.backend.clone(), self.retrier.clone(), self.dir.clone());
        self.running
            .spawn(async move { (index, fetch(&*backend, &retrier, &dir, &from).await) });
        Ok(())
    }

    /// Takes the answer to a seek, which supplies only a token and the entry that it follows. If the
    /// answer is of no use, the run is dropped and its parent lists those names.
    fn begin_run(&mut self, index: usize, parent: usize, page: Result<Page>) -> Result<()> {
        let Ok(Page { entries, next, .. }) = page else {
            self.splits = false;
            return Ok(());
        };
        let (Some((name, kind)), Some(next)) = (entries.heads().last(), next) else {
            return Ok(());
        };
        if kind != Kind::Directory && *name <= *self.runs[index].reached {
            self.splits = false;
        }
        if !self.splits || *name <= *self.runs[parent].reached || self.starts.contains_key(name) {
            return Ok(());
        }
        self.starts.insert(name.into(), (kind, index));
        self.runs[index].advance(&entries);
        self.keep(index, entries)?;
        self.request(index, next)
    }

    fn extend_run(&mut self, index: usize, page: Page) -> Result<()> {
        let met = page.entries.heads().filter_map(|(name, kind)| {
            let &(start_kind, other) = self.starts.get(name)?;
            (start_kind == kind && other != index).then_some(other)
        });
        let met = met.last();
        self.keep(index, page.entries)?;
        match (page.next, met) {
            (None, _) => self.runs[index].end = Some(End::Directory),
            (Some(_), Some(other)) => self.runs[index].end = Some(End::Joins(other)),
            (Some(next), None) => {
                self.full_pages += 1;
                if self.splits {
                    self.consider_split(index)?;
                }
                self.request(index, next)?;
            }
        }
        Ok(())
    }

    fn keep(&mut self, index: usize, mut entries: Listing) -> Result<()> {
        entries.sort();
        self.names += entries.len();
        if self.names > MAX_NAMES {
            return Err(Error::Failed(format!(
                "a directory may hold at most {MAX_NAMES} names"
            )));
        }
        self.runs[index].pages.push(entries);
        Ok(())
    }

    fn consider_split(&mut self, index: usize) -> Result<()> {
        let earned = self.runs.len() as u64 <= splits_earned(self.full_pages);
        let allowed = self.running.len() + 1 < MAX_RUNS && self.retrier.has_room_for_a_list();
        let run = &mut self.runs[index];
        let latest = run.pages.last().into_iter().flat_map(Listing::names);
        let mut names = latest.filter_map(|name| str::from_utf8(name).ok());
        if run.first.is_none() {
            run.first = names.next().map(Into::into);
        }
        let (true, Some(first)) = (earned && allowed, &run.first) else {
            return Ok(());
        };
        let progress = keyspace::Progress {
            first,
            // A seek's answer is no measure of the pace.
            pages: (run.pages.len() - usize::from(index > 0)) as u64,
            latest: &names.collect::<Vec<_>>(),
        };
        // A directory that has proved large is likely to go on for as long again.
        let Some(point) = progress.split(2 * self.full_pages, run.until.as_deref()) else {
            return Ok(());
        };
        let upper = Run {
            split_from: Some(index),
            reached: point.clone().into(),
            until: run.until.replace(point.clone()),
            ..Run::default()
        };
        self.runs.push(upper);
        self.request(self.runs.len() - 1, Cursor::After(point))
    }

    /// Joins the runs of `chain`. Where two overlap, dropping one copy spares sorting the whole.
    fn merge(&mut self, chain: &[usize]) -> Listing {
        let mut pages: Vec<Listing> = Vec::new();
        for &index in chain {
            let run = std::mem::take(&mut self.runs[index].pages);
            if let Some(overlapping) = pages.last_mut() {
                let repeated = run.iter().take(2).flat_map(Listing::heads);
                let repeated: foldhash::HashMap<_, _> = repeated.collect();
                overlapping.retain(|name, kind| repeated.get(name) != Some(&kind));
            }
            pages.extend(run);
        }
        Listing::merge(pages)
    }
}

impl Run {
    /// Moves past `page`, and returns whether its files went on in byte order. Directories do not
    /// count, because servers differ on whether one sorts with its `/`.
    fn advance(&mut self, page: &Listing) -> bool {
        let files = page.heads().filter(|(_, kind)| *kind != Kind::Directory);
        let (mut reached, mut ordered) = (&self.reached[..], true);
        for (name, _) in files {
            ordered &= reached <= name;
            reached = name;
        }
        self.reached = reached.to_vec();
        ordered
    }
}

/// A split costs up to two requests. The first ones come quickly, to get many runs going, and later
/// ones only replace runs that have ended.
fn splits_earned(full_pages: u64) -> u64 {
    (full_pages / 2).min(24 + full_pages / 5)
}

fn hash(value: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

/// The listings that have failed for good. A reader sees only `EIO`, so each cause is logged once.
#[derive(Default)]
pub struct Failures(Mutex<HashSet<u64>>);

impl Failures {
    pub fn note(&self, dir: &[u8], error: &Error) {
        let Error::Failed(cause) = error else { return };
        let mut seen = self.0.lock();
        if seen.len() < MAX_FAILURES_LOGGED && seen.insert(hash((dir, cause))) {
            drop(seen);
            tracing::warn!("cannot list {:?}: {cause}", String::from_utf8_lossy(dir));
        }
    }
}

/// The names that cannot be shown. Each is counted and logged once, however often it is listed.
#[derive(Default)]
pub struct Skipped(Mutex<HashSet<u64>>);

impl Skipped {
    fn note(&self, dir: &[u8], names: &[String]) {
        for name in names {
            let hash = hash((dir, name));
            let mut seen = self.0.lock();
            let is_new = seen.len() < MAX_SKIPPED_COUNTED && seen.insert(hash);
            if is_new && seen.len() <= MAX_SKIPPED_LOGGED {
                drop(seen);
                let directory = String::from_utf8_lossy(dir);
                tracing::warn!(
                    ?directory,
                    ?name,
                    "skipped a name that the mount cannot show"
                );
            }
        }
    }

    pub fn count(&self) -> u64 {
        self.0.lock().len() as u64
    }
}
