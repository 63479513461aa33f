//! Retries, outages and listings, against a scripted backend on a paused clock.

use super::*;
use futures_util::{FutureExt, future::join_all, stream};
use parking_lot::Mutex;
use std::{collections::VecDeque, future::pending};

const LATENCY: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(600);
const PAGE: usize = 1000;
const SIZE: u64 = 200;

/// What becomes of one request.
#[derive(Clone)]
enum Fate {
    After(Duration),
    Fail(Error),
    Hang,
    CutAfter(u64),
    StallAfter(u64),
}

#[derive(Default)]
struct Scripted {
    /// For the next requests, and then for all others.
    next: Mutex<VecDeque<Fate>>,
    usual: Mutex<Option<Fate>>,
    names: Vec<String>,
    ignores_after: bool,
    seek: Seek,
    /// The token of the page at this index leads back to the first page.
    loops_at: Option<usize>,
}

/// How a server finds the first name after another.
#[derive(Clone, Copy, Default)]
enum Seek {
    #[default]
    ByBytes,
    /// It compares names as if each ended in this character.
    Ending(char),
    /// It lands at a place that has nothing to do with the name.
    Anywhere,
    Refused,
}

impl Scripted {
    fn position_after(&self, after: &str) -> Result<usize> {
        let names = &self.names;
        Ok(match self.seek {
            Seek::ByBytes => names.partition_point(|name| **name <= *after),
            Seek::Ending(end) => {
                names.partition_point(|name| format!("{name}{end}") <= format!("{after}{end}"))
            }
            Seek::Anywhere => {
                let seed = after
                    .bytes()
                    .fold(0, |seed: u64, byte| seed.rotate_left(7) ^ u64::from(byte));
                fastrand::Rng::with_seed(seed).usize(..names.len())
            }
            Seek::Refused => return Err(Error::Failed("not implemented".into())),
        })
    }

    async fn answer(&self) -> Result<Fate> {
        let fate = self.next.lock().pop_front().or(self.usual.lock().clone());
        let fate = fate.unwrap_or(Fate::After(LATENCY));
        match &fate {
            Fate::After(delay) => sleep(*delay).await,
            Fate::Fail(error) => return Err(error.clone()),
            Fate::Hang => pending().await,
            Fate::CutAfter(_) | Fate::StallAfter(_) => {}
        }
        Ok(fate)
    }
}

#[async_trait::async_trait]
impl Backend for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }

    fn lists_attrs(&self) -> bool {
        false
    }

    fn seeks(&self) -> bool {
        true
    }

    async fn list(&self, _: &[u8], from: Cursor) -> Result<Page> {
        self.answer().await?;
        let (start, length) = match from {
            Cursor::Token(index) => (index.parse().unwrap(), PAGE),
            Cursor::After(after) if !self.ignores_after => (self.position_after(&after)?, 1),
            _ => (0, PAGE),
        };
        let mut page = Page::default();
        for name in self.names[start..].iter().take(length) {
            page.entries.push(&Entry {
                name: name.as_bytes(),
                kind: Kind::File,
                attrs: None,
            });
        }
        let next = if self.loops_at == Some(start) {
            0
        } else {
            start + length
        };
        page.next = (next < self.names.len()).then(|| Cursor::Token(next.to_string()));
        Ok(page)
    }

    async fn stat(&self, _: &[u8]) -> Result<Attrs> {
        self.answer().await.map(|_| Attrs::default())
    }

    async fn read(
        &self,
        _: &[u8],
        _: &Attrs,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let bytes = |count| {
            stream::iter(
                range
                    .clone()
                    .take(count as usize)
                    .map(|at| Ok(vec![at as u8].into())),
            )
        };
        Ok(match self.answer().await? {
            Fate::CutAfter(count) => bytes(count).boxed(),
            Fate::StallAfter(count) => bytes(count).chain(stream::pending()).boxed(),
            _ => bytes(SIZE).boxed(),
        })
    }
}

fn source_of(backend: Scripted) -> (Arc<Scripted>, Arc<Source>) {
    let backend = Arc::new(backend);
    (backend.clone(), Arc::new(Source::new(backend, TIMEOUT)))
}

fn down() -> Fate {
    Fate::Fail(Error::Unavailable("connection refused".into()))
}

async fn read(source: &Source) -> Result<()> {
    let (attrs, mut bytes) = (
        Attrs {
            size: SIZE,
            ..Attrs::default()
        },
        Vec::new(),
    );
    source
        .read(b"f", &attrs, 0..SIZE, &mut |chunk| {
            bytes.extend_from_slice(chunk)
        })
        .await?;
    assert_eq!(bytes, Vec::from_iter(0..SIZE as u8));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_read_resumes_where_it_broke_and_gives_each_byte_once() {
    let (backend, source) = source_of(Scripted::default());
    let throttled = Fate::Fail(Error::Throttled("slow down".into()));
    let fates = [
        Fate::CutAfter(0),
        Fate::CutAfter(7),
        throttled,
        Fate::StallAfter(50),
        down(),
        Fate::Hang,
    ];
    backend.next.lock().extend(fates);
    read(&source).await.unwrap();
    let stats = source.stats();
    assert_eq!(
        (stats.fetched_bytes, stats.read_requests, stats.throttled),
        (SIZE, 7, 1)
    );
    assert!(stats.reachable);
}

#[tokio::test(start_paused = true)]
async fn the_timeout_counts_from_the_last_progress_and_names_the_cause() {
    let (backend, source) = source_of(Scripted::default());
    let start = Instant::now();
    *backend.usual.lock() = Some(Fate::StallAfter(1));
    read(&source).await.unwrap();
    assert!(start.elapsed() > TIMEOUT);

    for (fate, cause) in [(down(), "connection refused"), (Fate::Hang, "no answer")] {
        let start = Instant::now();
        *backend.usual.lock() = Some(fate);
        let error = read(&source).await.unwrap_err().to_string();
        assert!(error.ends_with(cause), "{error}");
        assert_eq!(start.elapsed().as_secs(), TIMEOUT.as_secs());
        assert!(!source.stats().reachable);
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_succeed_is_not_retried() {
    let (backend, source) = source_of(Scripted::default());
    backend.next.lock().push_back(Fate::Fail(Error::Changed));
    assert!(matches!(read(&source).await, Err(Error::Changed)));
    assert_eq!(source.stats().read_requests, 1);
}

#[tokio::test(start_paused = true)]
async fn waiting_reads_finish_soon_after_the_source_returns() {
    for (fate, within_seconds) in [(Fate::Hang, 11), (down(), 3)] {
        let (backend, source) = source_of(Scripted::default());
        *backend.usual.lock() = Some(fate);
        let recover = async {
            sleep(Duration::from_secs(300)).await;
            *backend.usual.lock() = None;
            Instant::now()
        };
        let (reads, recovered) = tokio::join!(join_all((0..50).map(|_| read(&source))), recover);
        assert!(reads.iter().all(Result::is_ok));
        assert!(recovered.elapsed().as_secs() < within_seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_always_slower_than_a_stall_is_still_heard() {
    let (backend, source) = source_of(Scripted::default());
    *backend.usual.lock() = Some(Fate::After(Duration::from_secs(45)));
    read(&source).await.unwrap();
    source.stat(b"f").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_slow_read_is_hedged_and_a_full_link_is_not() {
    let (backend, source) = source_of(Scripted::default());
    join_all((0..500).map(|_| read(&source))).await;
    backend.next.lock().push_back(Fate::Hang);
    let start = Instant::now();
    read(&source).await.unwrap();
    assert!(start.elapsed() < Duration::from_secs(1));
    assert_eq!(source.stats().hedged, 1);

    // Three seconds' worth of requests wait their turn.
    let turns = (1..=500).map(|turn| Fate::After(Duration::from_millis(6 * turn)));
    backend.next.lock().extend(turns);
    join_all((0..500).map(|_| read(&source))).await;
    assert!(source.stats().hedged <= 1 + 500 / 32);
}

#[tokio::test(start_paused = true)]
async fn an_outage_lasts_from_unanswered_metadata_to_the_next_answer() {
    for (fate, noticed_ms) in [(down(), 500..1300), (Fate::Hang, 2750..3250)] {
        let (backend, source) = source_of(Scripted::default());
        *backend.usual.lock() = Some(fate);
        let (start, asker) = (Instant::now(), source.clone());
        let waiting = tokio::spawn(async move { asker.stat(b"f").await });
        source.outage().await;
        assert!(noticed_ms.contains(&start.elapsed().as_millis()));
        sleep(Duration::from_secs(100)).await;
        assert!(source.outage().now_or_never().is_some() && !source.stats().reachable);
        *backend.usual.lock() = None;
        waiting.await.unwrap().unwrap();
        assert!(source.outage().now_or_never().is_none() && source.stats().reachable);
    }
}

#[tokio::test(start_paused = true)]
async fn failing_reads_or_one_lost_request_are_no_outage() {
    let (backend, source) = source_of(Scripted::default());
    let trouble = async {
        backend.next.lock().extend(vec![down(); 20]);
        read(&source).await.unwrap();
        backend.next.lock().extend([down(), Fate::Hang]);
        let others = async {
            for _ in 0..20 {
                sleep(Duration::from_secs(1)).await;
                source.stat(b"g").await.unwrap();
            }
        };
        tokio::join!(source.stat(b"f"), others).0.unwrap();
    };
    tokio::select! {
        () = source.outage() => panic!("an outage was declared"),
        () = trouble => {}
    }
}

/// Lists `backend`, checks every name, and returns the round trips and the requests that it took.
async fn list(mut backend: Scripted) -> (u128, u64) {
    backend.names.sort();
    backend.names.dedup();
    list_in_its_order(backend).await
}

async fn list_in_its_order(backend: Scripted) -> (u128, u64) {
    let mut sorted = backend.names.clone();
    sorted.sort();
    let (_, source) = source_of(backend);
    let start = Instant::now();
    let listing = source.list(b"").await.unwrap();
    assert!(listing.names().eq(sorted.iter().map(String::as_bytes)));
    (
        start.elapsed().as_millis() / LATENCY.as_millis(),
        source.stats().list_requests,
    )
}

/// Directories of `count` names, as datasets have them.
fn directories(count: usize) -> impl Iterator<Item = Scripted> {
    let styles: [fn(usize, &mut fastrand::Rng) -> String; 8] = [
        |n, _| format!("img_{n:07}.jpg"),
        |n, _| format!("{n}.png"),
        |n, rng| {
            format!(
                "n{:08}_{}.JPEG",
                1_440_764 + (n / 1300).pow(2) * 13,
                rng.u32(..200_000)
            )
        },
        |_, rng| format!("{:032x}", rng.u128(..)),
        |_, rng| (0..11).map(|_| rng.alphanumeric()).collect(),
        |n, _| {
            format!(
                "{}_{n:012}.jpg",
                ["COCO_test2014", "COCO_train2014", "val"][n % 3]
            )
        },
        |n, _| format!("{}-{n:09}.npy", "2024010112".repeat(12)),
        |n, _| format!("{}画像{n:06}", ["犬", "猫"][n % 2]),
    ];
    styles.into_iter().map(move |style| {
        let mut rng = fastrand::Rng::with_seed(1);
        let names = (0..count).map(|n| style(n, &mut rng)).collect();
        Scripted {
            names,
            ..Scripted::default()
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_huge_directory_is_listed_in_parallel_with_few_wasted_requests() {
    for directory in directories(320_000) {
        let example = directory.names[0].clone();
        let (round_trips, requests) = list(directory).await;
        assert!(
            round_trips <= 100 && requests <= 480,
            "{example}: {round_trips}, {requests}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_modest_directory_takes_few_requests() {
    for directory in directories(4000) {
        assert!(list(directory).await.1 <= 7);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_page_is_the_only_one_asked_for_again() {
    let directory = || directories(20_000).next().unwrap();
    let (_, healthy) = list(directory()).await;
    let failing = directory();
    failing
        .next
        .lock()
        .extend([Fate::After(LATENCY), down(), down()]);
    assert_eq!(list(failing).await.1, healthy + 2);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_cannot_seek_still_lists_every_name() {
    let directory = directories(20_000).next().unwrap();
    let (_, requests) = list(Scripted {
        ignores_after: true,
        ..directory
    })
    .await;
    assert!(requests < 30);
}

#[tokio::test(start_paused = true)]
async fn a_listing_is_complete_however_the_server_sorts_and_seeks() {
    let styles: [fn(usize) -> String; 3] = [
        |n| format!("{:04}_{:05}.jpg", n / 200, n % 200),
        |n| format!("{n}"),
        |n| format!("{}{n:05}", ["a", "B", "c", "D"][n * 4 / 30_000]),
    ];
    for style in styles {
        let names = Vec::from_iter((0..30_000).map(style));
        let sorted_by = |key: fn(&String) -> String| {
            let mut names = names.clone();
            names.sort_by_cached_key(key);
            names
        };
        for (names, seek) in [
            (sorted_by(|name| format!("{name}:")), Seek::Ending(':')),
            (sorted_by(|name| format!("{name}~")), Seek::Ending('~')),
            (sorted_by(|name| name.to_lowercase()), Seek::ByBytes),
            (
                sorted_by(|name| name.chars().rev().collect()),
                Seek::Anywhere,
            ),
            (sorted_by(String::clone), Seek::Anywhere),
            (sorted_by(String::clone), Seek::Refused),
        ] {
            let (_, requests) = list_in_its_order(Scripted {
                names,
                seek,
                ..Scripted::default()
            })
            .await;
            assert!(requests < 120, "{requests}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_goes_round_in_a_circle_is_an_error() {
    let (_, source) = source_of(Scripted {
        loops_at: Some(2 * PAGE),
        ignores_after: true,
        ..directories(20_000).next().unwrap()
    });
    let error = source.list(b"").await.unwrap_err().to_string();
    assert!(error.contains("repeats"), "{error}");
    assert!(source.stats().list_requests < 10);
}
