//! Nodes that share a cache: one copy leaves the source, and the store can cost time only.

use super::*;
use crate::harness::{Mount, fail, succeed, testbed_with, wait_until};
use aicache::source::{SharedCache, SharedStats};
use aicache::testbed::{Faults, Series, Testbed};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

async fn try_node(
    source: &str,
    endpoint: &str,
    cache: &str,
    store: Option<&Testbed>,
) -> Result<Source> {
    let cache = SharedCache {
        location: cache.parse()?,
        endpoint_url: store.map(Testbed::endpoint),
        profile: None,
    };
    Source::open_shared(&source.parse()?, &anonymous(endpoint), &cache).await
}

async fn node(source: &Testbed, store: &Testbed) -> Source {
    try_node(
        "s3://data",
        &source.endpoint(),
        "s3://data/cache",
        Some(store),
    )
    .await
    .unwrap()
}

fn shared(node: &Source) -> SharedStats {
    node.stats().shared.unwrap()
}

async fn read_all(node: &Source, series: &Series) {
    for index in 0..series.count {
        assert!(
            series
                .content(index)
                .matches(&read_whole(node, &series.key(index)).await)
        );
    }
}

async fn fill(node: &Source, series: &Series) {
    read_all(node, series).await;
    wait_until("all is written", || {
        shared(node).written_bytes == series.total_bytes()
    });
}

/// The key of every entry.
async fn entries(store: &Testbed) -> Vec<String> {
    let (store, mut keys) = (open_s3(&store.endpoint()).await, Vec::new());
    for dir in names(&store, "cache/v1").await {
        let dir = format!("cache/v1/{}", dir.trim_end_matches('/'));
        keys.extend(
            names(&store, &dir)
                .await
                .iter()
                .map(|name| format!("{dir}/{name}")),
        );
    }
    keys
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn nodes_that_read_other_ranges_share_one_copy() {
    let (source, store) = (Testbed::start().unwrap(), Testbed::start().unwrap());
    let bytes = noise(1, 11_000_001);
    source.put("shard", bytes.clone());
    source.set_faults(Faults {
        cut_share: 0.3,
        ..Faults::default()
    });
    for step in [3 << 17, 1_000_003, 11_000_001] {
        let node = node(&source, &store).await;
        let attrs = stat(&node, "shard").await;
        for start in (0..bytes.len()).step_by(step).rev() {
            let end = bytes.len().min(start + step);
            assert!(
                read(&node, "shard", &attrs, start as u64..end as u64)
                    .await
                    .unwrap()
                    == bytes[start..end]
            );
        }
        let fetched = if step == 3 << 17 { attrs.size } else { 0 };
        assert_eq!(node.stats().fetched_bytes, fetched);
        wait_until("all is written", || shared(&node).written_bytes == fetched);
    }
    assert_eq!(source.counters().writes, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn damaged_entries_are_read_from_the_source_and_mended() {
    let series = Series::new(4, 2_828_486);
    let (source, store) = (testbed_with(&series), Testbed::start().unwrap());
    fill(&node(&source, &store).await, &series).await;
    let keys = entries(&store).await;
    let entry = |index: usize| store.content(&keys[index]).unwrap().to_vec();
    let mut flipped = entry(1);
    flipped[300_000] ^= 1;
    store.put(&keys[1], flipped);
    store.put(&keys[3], entry(3)[..1000].to_vec());
    store.put(&keys[5], "");
    store.put(&keys[6], entry(7));
    store.delete(&keys[10]);

    let second = node(&source, &store).await;
    read_all(&second, &series).await;
    assert_eq!((shared(&second).damaged, shared(&second).misses), (4, 1));
    wait_until("all is mended", || {
        shared(&second).written_bytes == second.stats().fetched_bytes
    });
    let third = node(&source, &store).await;
    read_all(&third, &series).await;
    assert_eq!(third.stats().fetched_bytes, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_replaced_file_is_not_read_from_its_old_entry() {
    let series = Series::new(1, 5);
    let (source, store) = (testbed_with(&series), Testbed::start().unwrap());
    fill(&node(&source, &store).await, &series).await;
    source.put(&series.key(0), "other");
    assert_eq!(
        read_whole(&node(&source, &store).await, &series.key(0)).await,
        b"other"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_lost_store_steps_aside_and_comes_back() {
    let series = Series::new(100, 1000);
    let (source, store) = (testbed_with(&series), Testbed::start().unwrap());
    let node = node(&source, &store).await;
    fill(&node, &series).await;
    for hang in [true, false] {
        store.set_faults(Faults {
            hang,
            down: !hang,
            ..Faults::default()
        });
        store.take_counters();
        read_all(&node, &series).await;
        assert!(!shared(&node).usable && node.stats().reachable);
        assert!(store.counters().requests() < series.count);

        store.set_faults(Faults::default());
        let (hits, start) = (shared(&node).hits, std::time::Instant::now());
        while shared(&node).hits == hits {
            assert!(start.elapsed().as_secs() < 90, "the store never came back");
            read_all(&node, &series).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn from_a_directory_only_what_everyone_may_read_is_shared() {
    // Under /tmp whatever TMPDIR says, since every directory above the source counts.
    let (dir, store) = (
        tempfile::tempdir_in("/tmp").unwrap(),
        Testbed::start().unwrap(),
    );
    let chmod = |path: &str, mode| {
        fs::set_permissions(dir.path().join(path), Permissions::from_mode(mode)).unwrap()
    };
    chmod("", 0o755);
    for (name, mode) in [("open", 0o755), ("closed", 0o750), ("unlisted", 0o711)] {
        fs::create_dir(dir.path().join(name)).unwrap();
        chmod(name, mode);
    }
    let files = [
        ("open/own", 0o600),
        ("open/group", 0o640),
        ("open/acl", 0o644),
        ("closed/file", 0o644),
        ("unlisted/file", 0o644),
        ("open/public", 0o644),
    ];
    for (name, mode) in files {
        fs::write(dir.path().join(name), name).unwrap();
        chmod(name, mode);
    }
    directory::deny_one_user(&dir.path().join("open/acl"));
    let node = try_node(
        dir.path().to_str().unwrap(),
        &store.endpoint(),
        "s3://data/cache",
        None,
    )
    .await
    .unwrap();
    for (name, _) in files {
        assert_eq!(read_whole(&node, name).await, name.as_bytes());
        let version = stat(&node, name).await.version;
        assert!(
            !node
                .backend()
                .is_public(name.as_bytes(), &Default::default())
                .await
        );
        assert_eq!(
            node.backend().is_public(name.as_bytes(), &version).await,
            name == "open/public"
        );
    }
    wait_until("the public file is written", || {
        shared(&node).written_bytes > 0
    });
    let keys = entries(&store).await;
    assert_eq!(keys.len(), 1);
    assert!(
        store
            .content(&keys[0])
            .unwrap()
            .to_vec()
            .starts_with(b"open/public")
    );
}

#[tokio::test]
async fn a_shared_cache_within_the_source_is_refused() {
    let endpoint = Testbed::start().unwrap().endpoint();
    for (source, cache, allowed) in [
        ("s3://data", "s3://data/cache", false),
        ("s3://data/v1", "s3://data", false),
        ("s3://data/set", "s3://data/set/", false),
        ("s3://data/set", "/tmp", false),
        ("s3://data/set", "s3://data/set-cache", true),
    ] {
        assert_eq!(
            try_node(source, &endpoint, cache, None).await.is_ok(),
            allowed,
            "{source} and {cache}"
        );
    }
}

#[test]
fn daemons_share_one_copy_with_the_stores_own_credentials_and_outlive_it() {
    let series = Series::new(60, 114_660);
    let (source, store) = (testbed_with(&series), Testbed::start().unwrap());
    store.issue_key("STOREKEY", "s");
    store.require_access_key("STOREKEY");
    let mount = |_| {
        let mut mount = Mount::prepare_s3(&source, "", &["--shared-cache-profile", "store"]);
        mount.set_flag("--shared-cache-endpoint-url", &store.endpoint());
        assert!(fail(&mut mount.command()).contains("need --shared-cache"));
        mount.set_flag("--shared-cache", "s3://data/cache");
        let keys = mount.scratch_file(
            "keys",
            "[store]\naws_access_key_id = STOREKEY\naws_secret_access_key = s\n",
        );
        succeed(mount.command().env("AWS_SHARED_CREDENTIALS_FILE", keys));
        mount
    };
    let [first, second, third] = [0, 1, 2].map(mount);
    first.read_samples(&series, &series.shuffled(0), 2);
    wait_until("all is written", || {
        first.stat("/source/shared/written_bytes") == series.total_bytes()
    });
    second.read_samples(&series, &series.shuffled(1), 2);
    assert_eq!(source.counters().body_bytes, series.total_bytes());

    store.set_faults(Faults {
        down: true,
        ..Faults::default()
    });
    third.read_samples(&series, &series.shuffled(2), 2);
    assert_eq!(third.stat("/reads/errors"), 0);
}

#[test]
fn shards_of_a_warm_up_fill_the_store_for_every_node() {
    let series = Series::new(4, 7_000_001);
    let (source, store) = (testbed_with(&series), Testbed::start().unwrap());
    let endpoint = store.endpoint();
    let flags = [
        "--shared-cache",
        "s3://data/cache",
        "--shared-cache-endpoint-url",
        &endpoint,
    ];
    let [first, second, reader] = [(); 3].map(|()| Mount::s3(&source, &flags));
    succeed(first.subcommand("warm").args(["--shard", "0/2"]));
    succeed(second.subcommand("warm").args(["--shard", "1/2"]));
    let written = |node: &Mount| node.stat("/source/shared/written_bytes");
    wait_until("all is written", || {
        written(&first) + written(&second) == series.total_bytes()
    });
    reader.read_samples(&series, &series.shuffled(0), 2);
    assert_eq!(reader.stat("/source/fetched_bytes"), 0);
}
