//! The bucket: described series, with single writes and deletions laid over them.
//!
//! Keys come out in the order of their UTF-8 bytes, as from S3.

use super::{Content, Series};
use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::{Duration, SystemTime};

/// When every sample of a series was written.
pub(super) fn series_time() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000)
}

/// One version of one key.
#[derive(Clone, Debug)]
pub(super) struct Object {
    /// None for a deletion marker.
    pub content: Option<Content>,
    /// Differs between any two versions.
    pub id: u64,
    pub modified: SystemTime,
}

impl Object {
    pub fn size(&self) -> u64 {
        self.content.as_ref().map_or(0, Content::size)
    }

    /// As long and as random as an MD5 sum, so that it costs a client what a real one does.
    pub fn etag(&self) -> String {
        format!("{:032x}", fastrand::Rng::with_seed(self.id).u128(..))
    }

    pub fn version_id(&self) -> String {
        format!("v{:031x}", self.id)
    }
}

/// One row of a listing.
pub(super) enum Row {
    Object {
        key: String,
        object: Object,
        latest: bool,
    },
    Prefix(String),
}

impl Row {
    pub fn name(&self) -> &str {
        let (Self::Object { key, .. } | Self::Prefix(key)) = self;
        key
    }
}

#[derive(Default)]
pub(super) struct Query<'a> {
    pub prefix: &'a str,
    /// Empty for none.
    pub delimiter: &'a str,
    pub after: &'a str,
    pub limit: usize,
    /// Lists old versions and deletion markers too.
    pub all_versions: bool,
    /// The version of `after` at which the last page ended.
    pub after_version: Option<&'a str>,
}

#[derive(Default)]
pub(super) struct Store {
    pub versioning: bool,
    /// Each with the id of its first sample.
    series: Vec<(Series, u64)>,
    /// Newest first.
    written: BTreeMap<String, Vec<Object>>,
    next_id: u64,
}

impl Store {
    pub fn generate(&mut self, series: Series) {
        let first_id = self.next_id;
        self.next_id += series.count;
        self.series.retain(|(old, _)| old.prefix != series.prefix);
        self.series.push((series, first_id));
    }

    /// Writes a new version of `key`, or deletes it.
    pub fn write(&mut self, key: &str, content: Option<Content>) -> Object {
        let object = Object {
            content,
            id: self.next_id,
            modified: SystemTime::now(),
        };
        self.next_id += 1;
        let mut versions = vec![object.clone()];
        if self.versioning {
            versions.extend(self.versions(key));
        }
        self.written.insert(key.into(), versions);
        object
    }

    /// The named version of `key`, or the newest.
    pub fn get(&self, key: &str, version_id: Option<&str>) -> Option<Object> {
        let mut versions = self.versions(key).into_iter();
        let object = versions.find(|it| version_id.is_none_or(|id| it.version_id() == id))?;
        object.content.is_some().then_some(object)
    }

    fn versions(&self, key: &str) -> Vec<Object> {
        if let Some(versions) = self.written.get(key) {
            return versions.clone();
        }
        let sample_of =
            |(series, id): &(Series, u64)| Some(sample(series, *id, series.index_of(key)?));
        self.series.iter().filter_map(sample_of).collect()
    }

    /// Up to `query.limit` rows, and whether more follow.
    pub fn list(&self, query: &Query) -> (Vec<Row>, bool) {
        let mut rows = Vec::new();
        let mut keys = self.scan(query.prefix.max(query.after));
        while rows.len() <= query.limit {
            let Some((key, mut versions)) = keys.next() else {
                break;
            };
            let Some(rest) = key.strip_prefix(query.prefix) else {
                break;
            };
            if !(query.all_versions && self.versioning) {
                versions.truncate(usize::from(versions[0].content.is_some()));
            }
            let Some(newest) = versions.first().map(|it| it.id) else {
                continue;
            };
            if let Some(at) = rest
                .find(query.delimiter)
                .filter(|_| !query.delimiter.is_empty())
            {
                let group = &key[..query.prefix.len() + at + query.delimiter.len()];
                if group > query.after {
                    rows.push(Row::Prefix(group.into()));
                }
                keys = self.scan(&format!("{group}{0}{0}", char::MAX));
                continue;
            }
            if key == query.after {
                let last = versions
                    .iter()
                    .position(|it| Some(&*it.version_id()) == query.after_version);
                versions.drain(..last.map_or(versions.len(), |at| at + 1));
            }
            rows.extend(versions.into_iter().map(|object| Row::Object {
                key: key.clone(),
                latest: object.id == newest,
                object,
            }));
        }
        let more = rows.len() > query.limit;
        rows.truncate(query.limit);
        (rows, more && query.limit > 0)
    }

    /// Each key from `from` on, with its versions.
    fn scan(&self, from: &str) -> impl Iterator<Item = (String, Vec<Object>)> + use<'_> {
        type Run<'a> = Box<dyn Iterator<Item = (String, Vec<Object>)> + 'a>;
        let written = self
            .written
            .range::<str, _>((Bound::Included(from), Bound::Unbounded));
        let written: Run = Box::new(written.map(|(key, versions)| (key.clone(), versions.clone())));
        let mut runs = vec![written.peekable()];
        for (series, id) in &self.series {
            let samples = (series.seek(from)..series.count)
                .map(|index| (series.key(index), vec![sample(series, *id, index)]))
                .filter(|(key, _)| !self.written.contains_key(key));
            runs.push((Box::new(samples) as Run).peekable());
        }
        std::iter::from_fn(move || {
            let heads = runs.iter_mut().enumerate();
            let (_, first) = heads
                .filter_map(|(at, run)| Some((&run.peek()?.0, at)))
                .min()?;
            runs[first].next()
        })
    }
}

fn sample(series: &Series, first_id: u64, index: u64) -> Object {
    Object {
        content: Some(series.content(index)),
        id: first_id + index,
        modified: series_time(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(store: &Store, query: Query) -> Vec<String> {
        store
            .list(&query)
            .0
            .iter()
            .map(|row| row.name().into())
            .collect()
    }

    #[test]
    fn pages_follow_the_order_of_s3_and_repeat_no_prefix() {
        let mut store = Store::default();
        for key in ["a/1", "a/2", "a-/1", "a", "a-", "b/gone"] {
            store.write(key, Some("x".into()));
        }
        store.write("b/gone", None);
        let mut seen: Vec<String> = Vec::new();
        loop {
            let after = seen.last().map_or("", String::as_str);
            match names(
                &store,
                Query {
                    delimiter: "/",
                    after,
                    limit: 1,
                    ..Query::default()
                },
            )
            .pop()
            {
                Some(name) => seen.push(name),
                None => break,
            }
        }
        assert_eq!(seen, ["a", "a-", "a-/", "a/"]);
    }

    #[test]
    fn writes_and_deletions_cover_a_series_of_ten_million() {
        let (mut store, series) = (Store::default(), Series::new(10_000_000, 1));
        store.generate(series.clone());
        store.write(&series.key(5_000_001), None);
        store.write(&series.key(5_000_002), Some("new".into()));
        let page = names(
            &store,
            Query {
                prefix: "class0005/",
                limit: 3,
                ..Query::default()
            },
        );
        assert_eq!(
            page,
            [5_000_000, 5_000_002, 5_000_003].map(|index| series.key(index))
        );
        assert_eq!(store.get(&series.key(5_000_002), None).unwrap().size(), 3);
        assert_eq!(
            names(
                &store,
                Query {
                    delimiter: "/",
                    limit: 99,
                    ..Query::default()
                }
            )
            .len(),
            10
        );
    }

    #[test]
    fn a_page_of_versions_resumes_within_a_key() {
        let mut store = Store {
            versioning: true,
            ..Store::default()
        };
        let old = store.write("k", Some("old".into())).version_id();
        let marker = store.write("k", None).version_id();
        assert!(store.get("k", None).is_none() && store.get("k", Some(&old)).is_some());
        let (after, after_version) = ("k", Some(&*marker));
        let query = Query {
            after,
            after_version,
            all_versions: true,
            limit: 9,
            ..Query::default()
        };
        let (rows, _) = store.list(&query);
        assert!(
            matches!(&rows[..], [Row::Object { latest: false, object, .. }] if object.size() == 3)
        );
    }
}
