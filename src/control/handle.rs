//! What each request does. None tells or does more than its caller could through the mount.

use super::{Info, Reply, Request, samples};
use crate::{
    catalog::{Caller, FileId},
    prefetch::wire,
    stats::LoaderStats,
    sys::process::status_field,
    vfs::Vfs,
};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde_json::{Value, json, to_value};
use std::sync::Arc;

const MAX_HEAD_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 256;

pub struct Call {
    pub vfs: Arc<Vfs>,
    pub supervisor_pid: u32,
    pub caller: Caller,
    /// The caller's thread, or 0 if the daemon cannot see it.
    pub thread: u32,
    /// The directory that got the request.
    pub dir: FileId,
}

pub async fn handle(call: Call, message: Bytes, progress: &(dyn Fn(Vec<u8>) + Sync)) -> Vec<u8> {
    let reply = match run(call, message, progress).await {
        Ok(value) => Reply::Ok(value),
        Err(error) => Reply::Error(format!("{error:#}")),
    };
    json!(reply).to_string().into()
}

async fn run(call: Call, message: Bytes, progress: &(dyn Fn(Vec<u8>) + Sync)) -> Result<Value> {
    let Call {
        vfs,
        supervisor_pid,
        caller,
        thread,
        dir,
    } = call;
    let head_len = memchr::memchr(b'\n', &message).unwrap_or(message.len());
    ensure!(
        head_len <= MAX_HEAD_BYTES,
        "a request's first line may have {MAX_HEAD_BYTES} bytes"
    );
    let request = serde_json::from_slice(&message[..head_len])
        .context("the daemon does not know this request")?;
    if let Request::Plan { name: Some(name) }
    | Request::Loader { name, .. }
    | Request::Record { dataset: name } = &request
    {
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "a name may have {MAX_NAME_BYTES} bytes"
        );
    }
    let body = message.slice((head_len + 1).min(message.len())..);
    let (catalog, prefetcher) = (&vfs.catalog, &vfs.prefetcher);
    let only_operator = |action: &str| {
        ensure!(
            caller.is_operator,
            "only root and the user who mounted may {action}"
        );
        Ok(())
    };
    let about = |path: &[u8]| format!("{:?}", String::from_utf8_lossy(path));
    Ok(match request {
        Request::Info => to_value(Info {
            pid: std::process::id(),
            supervisor_pid,
            version: env!("CARGO_PKG_VERSION").into(),
            source: catalog.source.backend().name().into(),
            path: String::from_utf8_lossy(&catalog.nodes.path(dir)).into(),
        })?,
        Request::Stats => to_value(vfs.stats_for(&caller))?,
        Request::Probe => {
            let fault = super::probe::source_of(catalog).await.err();
            json!(fault.map(|fault| format!("{fault:#}")))
        }
        Request::Plan { name } => to_value(prefetcher.plan(caller, dir, name, body).await?)?,
        Request::Position { name, position } => {
            ensure!(
                prefetcher.report_position(caller.uid, &name, position),
                "there is no plan {name:?}"
            );
            Value::Null
        }
        Request::Forget { name } => {
            prefetcher.forget_plan(caller.uid, &name);
            Value::Null
        }
        Request::Loader {
            name,
            method,
            reason,
        } => {
            let (uid, process) = (caller.uid, status_field(thread, "Tgid"));
            let loader = LoaderStats {
                name,
                uid,
                method,
                reason,
                ..LoaderStats::default()
            };
            prefetcher.describe_loader(loader, process.and_then(|it| it.parse().ok()));
            Value::Null
        }
        Request::Record { dataset } => {
            ensure!(
                thread != 0,
                "the daemon cannot see the job's threads from its pid namespace"
            );
            prefetcher.record((caller.uid, thread), dataset, &samples::starts(&body)?)?;
            Value::Null
        }
        Request::Recall { dataset } => {
            let recalled = prefetcher.recall(caller.uid, dataset, &samples::indices(&body)?);
            samples::describe(catalog, &caller, dir, &recalled)
        }
        // Process ids mean nothing here if the caller's own thread has another number.
        Request::Job {
            process,
            thread: own,
        } => {
            json!((own == thread).then(|| vfs.jobs.has_read(caller.uid, process)))
        }
        Request::Refresh => {
            ensure!(
                !catalog.is_frozen(),
                "this mount shows a snapshot, which never changes"
            );
            wire::epoch_ends(&body)?;
            for entry in wire::entries(&body) {
                tokio::select! {
                    biased;
                    done = catalog.refresh(&caller, dir, entry.path) => done.with_context(|| about(entry.path))?,
                    () = catalog.source.outage() => bail!("the source does not answer"),
                }
            }
            prefetcher.end_old_pins().await;
            Value::Null
        }
        Request::Warm(options) => {
            if !options.check {
                only_operator("warm the cache, which displaces what others read")?;
            }
            let report = |now: &_| progress(json!(now).to_string().into());
            let warmed = prefetcher
                .warm(&caller, dir, &body, options, &report)
                .await?;
            // Without its names, a warm cache could not be told from a cold one after a power cut.
            if !options.check {
                vfs.save_names().await;
            }
            to_value(warmed)?
        }
        Request::Evict => {
            only_operator("evict")?;
            wire::epoch_ends(&body)?;
            let mut ids = Vec::new();
            for entry in wire::entries(&body) {
                let id = catalog.resolve(&caller, dir, entry.path, false).await;
                ids.push(id.with_context(|| about(entry.path))?);
            }
            vfs.evict(ids).await?.into()
        }
    })
}
