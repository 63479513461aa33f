//! The serving process: it wires the source, the cache and the kernel together, on its
//! supervisor's orders.
//!
//! It never unwinds and never drops a request. Whatever goes wrong, it exits on the spot, and the
//! next process answers what it had taken. If the supervisor has gone there is no next process, and
//! the kernel is told to fail those requests.

use super::{
    kernel,
    link::{Link, Order, Report},
};
use crate::{
    cache::monitor::while_progressing,
    config::Settings,
    fuse::{self, Adapter, OverlayAdapter, session::Connection},
    metrics,
    source::{Access, Location, Source},
    sys::process,
    vfs::{Memory, Options, Ownership, Vfs, overlay::Overlay},
};
use anyhow::{Context, Result, bail};
use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal},
    },
    unistd::{getegid, geteuid},
};
use std::{
    convert::Infallible,
    fs::File,
    os::{fd::OwnedFd, unix::process::parent_id},
    sync::{Arc, OnceLock, mpsc},
    thread,
};
use tokio::runtime::Runtime;

/// Enough to fill 100 Gb/s. They sleep when a link needs fewer.
const MAX_RUNTIME_THREADS: usize = 48;
const PANICKED: i32 = 101;

/// What the process must put an end to if it outlives its supervisor.
struct Holdings {
    supervisor_pid: u32,
    connection: Connection,
    device_number: Option<String>,
    cache_lock: File,
}

static HOLDINGS: OnceLock<Holdings> = OnceLock::new();

/// Every exit comes through here. A thread that is stuck in the kernel keeps the descriptors of
/// its process open, so an exit alone would neither end the connection nor free the cache.
fn exit(code: i32) -> ! {
    if let Some(held) = HOLDINGS.get().filter(|it| it.supervisor_pid != parent_id()) {
        if let Some(number) = &held.device_number {
            kernel::abort(number, || !held.connection.has_ended());
        }
        let _ = held.cache_lock.unlock();
    }
    process::exit_now(code)
}

pub fn run(settings: &Settings) -> Result<Infallible> {
    let link = Arc::new(Link::to_parent()?);
    super::log::start()?;
    let Err(error) = serve(settings, &link);
    if link
        .send(&Report::Failed(format!("{error:#}")), &[])
        .is_err()
    {
        tracing::error!("{error:#}");
    }
    exit(1)
}

fn serve(settings: &Settings, link: &Arc<Link>) -> Result<Infallible> {
    let supervisor_pid = parent_id();
    let runtime = prepare_process()?;
    let version = env!("CARGO_PKG_VERSION").into();
    link.send(&Report::Started { version }, &[])?;

    let Some((Order::Reach { check }, _)) = link.receive() else {
        bail!("expected to be told to reach the source");
    };
    let location: Location = settings.source.as_deref().unwrap_or("").parse()?;
    let access = Access {
        allow_other: settings.allow_other,
        ..settings.reach.access()
    };
    let source = match settings.shared_cache()? {
        Some(cache) => runtime.block_on(Source::open_shared(&location, &access, &cache))?,
        None => runtime.block_on(Source::open(&location, &access))?,
    };
    if check {
        runtime.block_on(source.check())?;
    }
    link.send(&Report::Done, &[])?;

    let Some((Order::Open, mut descriptors)) = link.receive() else {
        bail!("expected to be told to open the cache");
    };
    let listener = settings.metrics.and_then(|_| descriptors.pop());
    let overlay =
        (settings.overlay.as_ref()).and_then(|_| descriptors.pop().zip(descriptors.pop()));
    let [catalog, plans, cache_lock, _marks] = files(descriptors)?;
    let memory = Memory { catalog, plans };
    let vfs = runtime.block_on(Vfs::open(source, options(settings, &location)?, memory))?;
    let open = |(memory, dir): (OwnedFd, OwnedFd)| {
        Overlay::open(vfs.catalog.clone(), dir.into(), memory.into())
    };
    let overlay = overlay
        .map(open)
        .transpose()
        .context("cannot read the overlay")?;
    if let Some(listener) = listener {
        let (vfs, _entered) = (vfs.clone(), runtime.enter());
        let point = settings.mountpoint.clone().unwrap_or_default();
        metrics::serve(listener.into(), point, move || vfs.stats())?;
    }
    link.send(&Report::Done, &[])?;

    let Some((
        Order::Serve {
            init,
            first,
            device_number,
        },
        descriptors,
    )) = link.receive()
    else {
        bail!("expected to be told to serve");
    };
    let [device, journal] = files(descriptors)?;
    let adapter = Adapter::new(vfs.clone(), runtime.handle().clone(), supervisor_pid);
    if !first {
        adapter.expect_resent_requests();
    }
    let connection = Connection {
        device,
        journal,
        init,
    };
    let holdings = HOLDINGS.get_or_init(|| Holdings {
        supervisor_pid,
        connection,
        device_number,
        cache_lock,
    });
    let connection = &holdings.connection;
    if let Some(line) = vfs.cache.dropped_at_start().filter(|_| first) {
        link.send(&Report::Warning(line.into()), &[])?;
    }
    match overlay {
        None => serve_to_the_end(connection.resume(adapter, first)?, link, &vfs, runtime)?,
        Some(overlay) => {
            let session = connection.resume(OverlayAdapter::new(adapter, overlay), first)?;
            serve_to_the_end(session, link, &vfs, runtime)?;
        }
    }
    save(&vfs, link, runtime)?;
    exit(0)
}

/// Saves the cache for as long as that makes progress, and tells the supervisor that it does.
fn save(vfs: &Arc<Vfs>, link: &Link, runtime: &'static Runtime) -> Result<()> {
    let report = || _ = link.send(&Report::Closing, &[]);
    report();
    let (closing, mut has_progressed) = (vfs.clone(), vfs.cache.progress_check());
    let saved = while_progressing(
        move || runtime.block_on(closing.close()),
        || has_progressed().then(report).is_some(),
    )?;
    if saved.is_none() {
        tracing::warn!("the cache disk does not answer, so the cache is not saved in full");
    }
    Ok(())
}

/// Serves until the mount has gone, the supervisor says to close, or SIGTERM comes.
fn serve_to_the_end(
    session: fuser::Session<impl fuser::Filesystem>,
    link: &Arc<Link>,
    vfs: &Arc<Vfs>,
    runtime: &'static Runtime,
) -> Result<()> {
    fuse::connect(vfs, session.notifier());
    link.send(&Report::Done, &[])?;
    let (unmounted, end) = mpsc::channel();
    let (terminated, told) = (unmounted.clone(), unmounted.clone());
    let named = |name: &str| thread::Builder::new().name(name.into());
    named("session")
        .spawn(move || unmounted.send(session.run().context("the kernel connection failed")))?;
    named("signals").spawn(move || {
        let _ = SigSet::from(Signal::SIGTERM).wait();
        terminated.send(Ok(()))
    })?;
    let (link, vfs) = (link.clone(), vfs.clone());
    named("orders").spawn(move || {
        while let Some((order, _)) = link.receive() {
            if let Order::Close = order {
                return drop(told.send(Ok(())));
            }
            let (link, vfs) = (link.clone(), vfs.clone());
            runtime.spawn(async move {
                vfs.stats();
                link.send(&Report::Alive, &[])
            });
        }
        tracing::error!(
            "the supervisor has gone; the mount goes on, but would not survive a crash"
        );
    })?;
    end.recv()?
}

/// The runtime is never dropped, because that would cancel requests and fail their readers.
fn prepare_process() -> Result<&'static Runtime> {
    process::bound_allocator();
    nix::sys::prctl::set_name(c"aicache")?;
    super::handled_signals().thread_block()?;
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("the serving process {panic}");
        // Not an abort: dumping the core of a full cache would keep every reader waiting.
        exit(PANICKED)
    }));
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if let Err(errno) = setrlimit(Resource::RLIMIT_NOFILE, most, most) {
        tracing::warn!("cannot raise the limit on open files: {errno}");
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.clamp(2, MAX_RUNTIME_THREADS))
        .enable_all()
        .build()?;
    Ok(Box::leak(Box::new(runtime)))
}

fn options(settings: &Settings, location: &Location) -> Result<Options> {
    let ownership = Ownership {
        uid: settings.uid.unwrap_or(geteuid().as_raw()),
        gid: settings.gid.unwrap_or(getegid().as_raw()),
        file_mode: settings.file_mode.unwrap_or(0o644),
        dir_mode: settings.dir_mode.unwrap_or(0o755),
    };
    let undecided = "the supervisor decides the cache's place and sizes";
    Ok(Options {
        ram_bytes: settings.ram_size.context(undecided)?,
        cache_dir: settings.cache_dir.clone().context(undecided)?,
        disk_bytes: settings.cache_size.context(undecided)?,
        metadata_ttl: settings.metadata_ttl.0,
        source_bandwidth: settings.source_bandwidth,
        snapshot: settings.snapshot.clone(),
        ownership: matches!(location, Location::Store(_)).then_some(ownership),
        allow_other: settings.allow_other,
    })
}

fn files<const N: usize>(descriptors: Vec<OwnedFd>) -> Result<[File; N]> {
    let descriptors: Option<[OwnedFd; N]> = descriptors.try_into().ok();
    Ok(descriptors
        .context("the supervisor sent too few descriptors")?
        .map(File::from))
}
