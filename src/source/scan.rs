//! Lists one directory, in several ranges of names at once when it is large.
//!
//! The ranges always cover every name, so a poor choice of where to split costs requests only.
//! Splits are earned by pages that came back full, which bounds that waste.

use super::{
    Backend, Cursor, Error, Kind, Listing, Page, Result, keyspace,
    retry::{Request, Retrier},
};
use parking_lot::Mutex;
use std::{collections::HashSet, hash::BuildHasher, sync::Arc};
use tokio::task::JoinSet;

const MAX_NAMES: usize = 50_000_000;
/// Stops a server that never ends a listing, even of empty pages.
const MAX_PAGES: u64 = 1_000_000;
const MAX_RANGES: usize = 32;
const FULL_PAGES_PER_SPLIT: u64 = 2;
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
            running: JoinSet::new(),
            full_pages: 0,
            splits_made: 0,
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

/// The names after `after` and up to `until`.
#[derive(Default)]
struct Span {
    after: Option<String>,
    until: Option<String>,
    /// The first name that was found here, and how many pages have been listed since.
    first: Option<String>,
    pages: u64,
}

struct Scan<'a> {
    backend: &'a Arc<dyn Backend>,
    retrier: &'a Arc<Retrier>,
    dir: Arc<[u8]>,
    splits: bool,
    running: JoinSet<(Span, Result<Page>)>,
    full_pages: u64,
    splits_made: u64,
}

impl Scan<'_> {
    /// Returns nothing if the server turns out not to keep the order that splitting relies on.
    async fn run(mut self) -> Result<Option<Listing>> {
        let (mut parts, mut names) = (Vec::new(), 0);
        self.start(Span::default(), Cursor::Start);
        while let Some(done) = self.running.join_next().await {
            let (mut span, page) = done.map_err(|error| Error::Failed(error.to_string()))?;
            let Page {
                mut entries,
                mut next,
                ..
            } = page?;
            if self.splits && !is_ordered(&entries, span.after.as_deref()) {
                return Ok(None);
            }
            if let Some(until) = &span.until {
                let listed = entries.len();
                entries.retain(|name| name <= until.as_bytes());
                next = next.filter(|_| entries.len() == listed);
            }
            entries.sort();
            names += entries.len();
            if names > MAX_NAMES || self.full_pages > MAX_PAGES {
                return Err(Error::Failed(format!(
                    "a directory may hold at most {MAX_NAMES} names, in {MAX_PAGES} pages"
                )));
            }
            if let Some(next) = next {
                self.full_pages += 1;
                if self.splits {
                    self.consider_split(&mut span, &entries);
                }
                self.start(span, next);
            }
            parts.push(entries);
        }
        Ok(Some(Listing::merge(parts)))
    }

    fn start(&mut self, span: Span, from: Cursor) {
        let (backend, retrier, dir) =
            (self.backend.clone(), self.retrier.clone(), self.dir.clone());
        self.running
            .spawn(async move { (span, fetch(&*backend, &retrier, &dir, &from).await) });
    }

    fn consider_split(&mut self, span: &mut Span, page: &Listing) {
        let mut names = page.names().filter_map(|name| str::from_utf8(name).ok());
        span.pages += 1;
        if span.first.is_none() {
            span.first = names.next().map(Into::into);
        }
        let earned = self.splits_made < self.full_pages / FULL_PAGES_PER_SPLIT;
        let room = self.running.len() + 1 < MAX_RANGES && self.retrier.has_room_for_a_list();
        let (true, Some(first)) = (earned && room, &span.first) else {
            return;
        };
        let progress = keyspace::Progress {
            first,
            pages: span.pages,
            latest: &names.collect::<Vec<_>>(),
        };
        // A directory that has proved large is likely to go on for as long again.
        let Some(point) = progress.split(2 * self.full_pages, span.until.as_deref()) else {
            return;
        };
        self.splits_made += 1;
        let upper = Span {
            after: Some(point.clone()),
            until: span.until.replace(point.clone()),
            ..Span::default()
        };
        self.start(upper, Cursor::After(point));
    }
}

/// Looks at files alone: servers differ on whether a directory sorts with its `/`.
fn is_ordered(page: &Listing, after: Option<&str>) -> bool {
    let files = page.heads().filter(|(_, kind)| *kind != Kind::Directory);
    let after = after.map(str::as_bytes);
    after
        .into_iter()
        .chain(files.map(|(name, _)| name))
        .is_sorted()
}

/// The names that cannot be shown. Each is counted and logged once, however often it is listed.
#[derive(Default)]
pub struct Skipped(Mutex<HashSet<u64>>);

impl Skipped {
    fn note(&self, dir: &[u8], names: &[String]) {
        for name in names {
            let hash = foldhash::quality::FixedState::default().hash_one((dir, name));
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
