//! The process that mounts, and keeps one serving process running until the mount has gone.
//!
//! It has no runtime, and once it has mounted it never touches the source or the cache's files, so
//! that there is little in it to fail. Every wait goes through [`Watch::next_event`], which also
//! takes the signals.

use super::{
    backoff::Backoff,
    cache_dir::CacheDir,
    link::{Order, Report},
    log,
    marks::{Mark, Marks},
    mount_point,
    mounted::{Mounted, shared_memory},
    overlay_dir::OverlayDir,
    probe::{Health, Probe},
    setup::Setup,
    sizes, systemd,
    worker::{self, Ended, Event, Program, Worker},
};
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use nix::sys::{
    signal::Signal,
    signalfd::{SfdFlags, SignalFd},
};
use std::{
    convert::Infallible,
    fs::File,
    net::TcpListener,
    os::fd::AsFd,
    path::Path,
    rc::Rc,
    time::{Duration, Instant},
};
use tracing::{error, info, warn};

const TICK: Duration = Duration::from_millis(50);
/// Enough to load the largest cache.
const OPEN_TIMEOUT: Duration = Duration::from_secs(600);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a closing process may be silent. It gives up on a hung disk sooner by itself.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Foreground,
    Background,
    /// In the background, for as long as any task of a job needs it.
    Job,
}

/// Fields drop in order: the mount goes, then the cache is freed, and then `umount` is told.
pub struct Supervisor {
    setup: Setup,
    program: Program,
    watch: Watch,
    catalog: File,
    plans: File,
    /// Held here so that the port stays open, and ours, between two serving processes.
    metrics: Option<TcpListener>,
    overlay: Option<OverlayDir>,
    cache: CacheDir,
    marks: Rc<Marks>,
}

/// What must be attended to whatever else is being waited for.
struct Watch {
    signals: SignalFd,
    /// What the first serving process has for the user who mounts.
    warnings: Vec<String>,
    watchdog: systemd::Watchdog,
    mounted: Option<Mounted>,
    stopping: bool,
    upgrade_wanted: bool,
}

/// Why a serving process is no longer to be left alone.
enum Outcome {
    Gone,
    /// It is saving the cache, of its own accord or because it was told to.
    Closing,
    /// As `Closing`, and another is ready to take over.
    Upgraded(Program, Worker),
}

/// Mounts, calls `ready` with a summary and any warnings for the user once reads work, and returns
/// after the unmount.
pub fn run(
    setup: Setup,
    mode: Mode,
    ready: impl FnOnce(&str, &[String]) -> Result<()>,
) -> Result<()> {
    let failure = setup.failure();
    let (mut supervisor, worker, summary) = Supervisor::mount(setup, mode).context(failure)?;
    supervisor.cache.keep();
    info!("{summary}; process {} serves it", worker.pid);
    ready(&summary, &supervisor.watch.warnings)?;
    systemd::notify("READY=1");
    supervisor.keep_serving(worker);
    info!("unmounted {}", supervisor.setup.point.display());
    let connection = supervisor.mounted().connection.clone();
    drop(supervisor);
    // Where the connection could not be aborted, a stuck thread of a serving process keeps it
    // open. That thread may itself be waiting for one of the requests.
    while !connection.has_ended() && worker::any_lingers() {
        connection.fail_waiting(libc::ENOTCONN)?;
        connection.wait_for_request(TICK);
    }
    Ok(())
}

impl Supervisor {
    fn mount(mut setup: Setup, mode: Mode) -> Result<(Self, Worker, String)> {
        setup.check()?;
        super::kernel::open_device()?;
        let marks = Rc::new(Marks::of(&setup.point)?);
        let turn = marks.take_turn(Mark::Mounting, START_TIMEOUT)?;
        ensure!(turn, "it is busy: another mount is being made there");
        mount_point::vacate(&setup.point, &marks)?;
        let listen = |address| {
            TcpListener::bind(address)
                .with_context(|| format!("--metrics cannot listen on {address}"))
        };
        let metrics = setup.settings.metrics.map(listen).transpose()?;
        let program = Program::current()?;
        std::env::set_current_dir("/")?;
        let cache = setup.lock_cache()?;
        let overlay = setup.lock_overlay()?;

        // The turn lasts until the serving process shows its sizes to the next mount.
        let host = Marks::of(Path::new("/"))?;
        let _ = host.take_turn(Mark::Sizing, Duration::from_secs(2));
        let sizes = sizes::choose(&setup.settings, &cache.path)?;
        setup.flags.set("cache-dir", &cache.path);
        setup.flags.set("ram-size", format!("{}B", sizes.ram_bytes));
        setup
            .flags
            .set("cache-size", format!("{}B", sizes.disk_bytes));
        let summary = format!(
            "mounted {} on {}, with {} of RAM and {} of disk in {}",
            setup.source,
            setup.point.display(),
            ByteSize(sizes.ram_bytes),
            ByteSize(sizes.disk_bytes),
            cache.path.display()
        );
        let mut this = Self {
            watch: Watch::new(&setup, mode, &cache)?,
            setup,
            program,
            catalog: shared_memory("aicache-catalog")?,
            plans: shared_memory("aicache-plans")?,
            metrics,
            overlay,
            cache,
            marks,
        };
        let mut worker = Worker::spawn(&this.program, &this.setup.flags)?;
        this.watch.reply(&mut worker, START_TIMEOUT)?;
        drop(host);

        let check = this.setup.settings.snapshot.is_none();
        worker.tell(&Order::Reach { check }, &[]);
        this.watch.reply(&mut worker, START_TIMEOUT)?;
        this.open_cache(&mut worker)?;
        this.watch.mounted = Some(Mounted::new(
            &this.setup,
            this.marks.clone(),
            mode == Mode::Job,
        )?);
        this.connect(&mut worker, true)?;
        this.marks.clear(Mark::Mounting);
        Ok((this, worker, summary))
    }

    fn keep_serving(&mut self, first: Worker) {
        let mut backoff = Backoff::default();
        let mut next = Ok(first);
        loop {
            let began = Instant::now();
            let Err(cause) = next.and_then(|worker| self.serve_with(worker));
            if self.watch.stopping {
                return;
            }
            let killed = cause.downcast_ref().is_some_and(Ended::was_killed);
            let delay = backoff.after(began.elapsed(), killed);
            if delay.is_zero() {
                warn!("{cause:#}; starting another");
            } else {
                let (crashes, delay) = (backoff.crashes, humantime::format_duration(delay));
                error!(
                    "{cause:#}; this is a crash loop, {crashes} in a row, so the next starts in {delay}"
                );
            }
            if backoff.failing > self.setup.settings.reach.source_timeout {
                backoff.failing = Duration::ZERO;
                self.fail_readers();
            }
            self.watch.pause(delay);
            next = self.restart();
        }
    }

    /// Keeps `worker`, and then each upgrade of it, until one ends. The error says how.
    fn serve_with(&mut self, mut worker: Worker) -> Result<Infallible> {
        loop {
            let outcome = self.attend(&worker);
            if !matches!(outcome, Outcome::Gone) {
                self.watch.wait_for_exit(&worker);
            }
            let ended = worker.end();
            match outcome {
                Outcome::Upgraded(program, successor) if !self.watch.stopping => {
                    worker = self.finish_upgrade(program, successor)?;
                }
                _ => return Err(ended.into()),
            }
        }
    }

    /// Watches over a process that is serving, until something must be done about it.
    fn attend(&mut self, worker: &Worker) -> Outcome {
        let mut probe = Probe::new();
        while !self.watch.stopping {
            match self.watch.next_event(worker) {
                Event::Gone => return Outcome::Gone,
                Event::Report(Report::Closing) => return Outcome::Closing,
                Event::Report(Report::Failed(why)) => error!("{why}"),
                Event::Report(_) => {
                    probe.note_answer(&self.mounted().connection, &self.setup.point)
                }
                Event::Nothing => {}
            }
            if std::mem::take(&mut self.watch.upgrade_wanted) {
                match self.begin_upgrade() {
                    Ok((program, successor)) => {
                        worker.close();
                        return Outcome::Upgraded(program, successor);
                    }
                    Err(error) => error!("not upgraded, the new binary fails: {error:#}"),
                }
            }
            match probe.step(worker, &self.mounted().connection) {
                Health::Good => self.watch.watchdog.feed(),
                Health::Unknown => {}
                Health::Stuck => {
                    error!("serving process {} has stopped answering", worker.pid);
                    return Outcome::Gone;
                }
            }
        }
        worker.close();
        Outcome::Closing
    }

    /// A reload during a crash loop is how a mended binary gets in.
    fn restart(&mut self) -> Result<Worker> {
        ensure!(!self.watch.stopping, "interrupted");
        if std::mem::take(&mut self.watch.upgrade_wanted) {
            let (program, successor) = self.begin_upgrade()?;
            return self.finish_upgrade(program, successor);
        }
        let worker = Worker::spawn(&self.program, &self.setup.flags)?;
        let worker = self.watch.prepare(worker)?;
        self.take_over(worker)
    }

    /// Gets the installed binary as far as it can go while the old one still serves.
    fn begin_upgrade(&mut self) -> Result<(Program, Worker)> {
        let program = self.program.installed()?;
        let successor = self
            .watch
            .prepare(Worker::spawn(&program, &self.setup.flags)?)?;
        Ok((program, successor))
    }

    /// If this fails, the next restart is of the old binary.
    fn finish_upgrade(&mut self, program: Program, successor: Worker) -> Result<Worker> {
        let worker = self.take_over(successor)?;
        self.program = program;
        info!("upgraded to the binary that is now installed");
        Ok(worker)
    }

    fn take_over(&mut self, mut worker: Worker) -> Result<Worker> {
        self.open_cache(&mut worker)?;
        self.connect(&mut worker, false)?;
        info!("process {} now serves the mount", worker.pid);
        Ok(worker)
    }

    /// The process holds the locks too, so that it can go on alone if the supervisor is killed.
    fn open_cache(&mut self, worker: &mut Worker) -> Result<()> {
        let memory = [self.catalog.as_fd(), self.plans.as_fd()];
        let locks = [self.cache.lock.as_fd(), self.marks.as_fd()];
        let mut with = [memory, locks].concat();
        with.extend(self.overlay.iter().flat_map(OverlayDir::descriptors));
        with.extend(self.metrics.as_ref().map(AsFd::as_fd));
        worker.tell(&Order::Open, &with);
        // Moving the pins of a large cache that has been made smaller can take hours.
        let mut written = worker.written_bytes();
        self.watch.reply_while(worker, OPEN_TIMEOUT, |worker| {
            std::mem::replace(&mut written, worker.written_bytes()) != written
        })
    }

    fn connect(&mut self, worker: &mut Worker, first: bool) -> Result<()> {
        let connection = &self.mounted().connection;
        let init = connection.init.clone();
        let with = [connection.device.as_fd(), connection.journal.as_fd()];
        let device_number = Some(self.mounted().device_number().into());
        worker.tell(
            &Order::Serve {
                init,
                first,
                device_number,
            },
            &with,
        );
        self.watch.reply(worker, START_TIMEOUT)
    }

    /// A reader waits for a process that keeps crashing as long as it would for the source.
    fn fail_readers(&self) {
        error!("no process has stayed up for --source-timeout, so the reads that wait now fail");
        if let Err(error) = self.mounted().connection.fail_waiting(libc::EIO) {
            error!("cannot answer them: {error}");
        }
    }

    fn mounted(&self) -> &Mounted {
        self.watch
            .mounted
            .as_ref()
            .expect("nothing is served before it is mounted")
    }
}

impl Watch {
    fn new(setup: &Setup, mode: Mode, cache: &CacheDir) -> Result<Self> {
        let signals = super::handled_signals();
        signals.thread_block()?;
        match (&setup.settings.log_file, mode) {
            (Some(path), _) => log::send_to(path)?,
            (None, Mode::Foreground) => {}
            // A cache disk that has failed must not stop the mount.
            (None, _) => _ = log::send_to(&cache.path.join("aicache.log")),
        }
        Ok(Self {
            signals: SignalFd::with_flags(
                &signals,
                SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
            )?,
            warnings: Vec::new(),
            watchdog: systemd::Watchdog::default(),
            mounted: None,
            stopping: false,
            upgrade_wanted: false,
        })
    }

    fn next_event(&mut self, worker: &Worker) -> Event {
        let event = worker.next_event(self.signals.as_fd(), TICK);
        self.look_around();
        event
    }

    fn look_around(&mut self) {
        let mut stop = self.mounted.as_mut().is_some_and(Mounted::is_over);
        while let Ok(Some(signal)) = self.signals.read_signal() {
            match Signal::try_from(signal.ssi_signo as i32) {
                Ok(Signal::SIGHUP) => self.upgrade_wanted = true,
                Ok(Signal::SIGTERM | Signal::SIGINT | Signal::SIGQUIT) => {
                    stop |= !self.mounted.as_ref().is_some_and(Mounted::has_tasks);
                }
                _ => {}
            }
        }
        if stop && !std::mem::replace(&mut self.stopping, true) {
            systemd::notify("STOPPING=1");
            self.mounted.iter_mut().for_each(Mounted::detach);
        }
    }

    fn pause(&mut self, duration: Duration) {
        let start = Instant::now();
        while start.elapsed() < duration && !self.stopping && !self.upgrade_wanted {
            std::thread::sleep(TICK.min(duration));
            self.look_around();
        }
    }

    /// Waits for a process that is starting to finish its present step.
    fn reply(&mut self, worker: &mut Worker, timeout: Duration) -> Result<()> {
        self.reply_while(worker, timeout, |_| false)
    }

    /// As `reply`, but the time starts again whenever the process `has_progressed`.
    fn reply_while(
        &mut self,
        worker: &mut Worker,
        timeout: Duration,
        mut has_progressed: impl FnMut(&Worker) -> bool,
    ) -> Result<()> {
        let mut start = Instant::now();
        while start.elapsed() < timeout {
            match self.next_event(worker) {
                Event::Report(Report::Warning(line)) => self.warnings.push(line),
                Event::Report(Report::Failed(why)) => bail!(why),
                Event::Report(Report::Started { version }) => {
                    tracing::debug!("process {} is aicache {version}", worker.pid);
                    return Ok(());
                }
                Event::Report(_) => return Ok(()),
                Event::Gone => return Err(worker.end().into()),
                Event::Nothing => self.watchdog.feed(),
            }
            ensure!(!self.stopping, "interrupted");
            if has_progressed(worker) {
                start = Instant::now();
            }
        }
        bail!("the serving process does not answer")
    }

    /// The steps of a restart that touch neither the source, the cache nor the connection.
    fn prepare(&mut self, mut worker: Worker) -> Result<Worker> {
        self.reply(&mut worker, START_TIMEOUT)?;
        worker.tell(&Order::Reach { check: false }, &[]);
        self.reply(&mut worker, START_TIMEOUT)?;
        Ok(worker)
    }

    /// Waits for a closing process for as long as it reports progress.
    fn wait_for_exit(&mut self, worker: &Worker) {
        let mut silent = Duration::ZERO;
        while silent < CLOSE_TIMEOUT {
            let start = Instant::now();
            match self.next_event(worker) {
                Event::Gone => return,
                Event::Report(Report::Closing) => silent = Duration::ZERO,
                // Time for which the whole job was suspended does not count.
                _ => silent += start.elapsed().min(4 * TICK),
            }
            self.watchdog.feed();
        }
        error!(
            "serving process {} is stuck, so the cache is not saved in full",
            worker.pid
        );
    }
}
