//! A source to test and measure against: one bucket behind a slow link, reached as a loopback S3
//! endpoint or as a directory that behaves like an NFS mount.
//!
//! It shares a machine with what it measures, so it runs on one thread and copies no object bytes.

mod clock;
mod content;
mod counters;
mod directory;
mod faults;
mod link;
mod listing;
mod remote;
mod s3;
mod series;
mod server;
mod signature;
mod store;

pub use content::Content;
pub use counters::Counters;
pub use directory::SlowDirectory;
pub use faults::Faults;
pub use link::Link;
pub use series::Series;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::{Mutex, RwLock};
use std::net::{Ipv4Addr, SocketAddr};
use std::{collections::HashMap, io, path::Path, process::Command, sync::Arc, time::Instant};
use tokio::{net::TcpSocket, runtime, sync::watch};

/// The only bucket.
pub const BUCKET: &str = "data";
/// Its other name, under which it keeps the rules of an S3 Express directory bucket.
pub const DIRECTORY_BUCKET: &str = "data--use1-az4--x-s3";
pub const REGION: &str = "us-east-1";
/// The access key that [`isolate`] gives a client.
pub const ACCESS_KEY: &str = "testbed";
const SECRET_KEY: &str = "testbed-secret";

/// Gives `command` dummy credentials and hides the user's own, so that it asks no cloud for any.
pub fn isolate(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy().to_ascii_uppercase();
        if text.starts_with("AWS_") || text.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.envs([
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
        ("AWS_REGION", REGION),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ])
}

/// Starts empty, healthy and with no delay. Stops when dropped.
pub struct Testbed {
    state: Arc<State>,
    address: SocketAddr,
    runtime: runtime::Handle,
    _stop: tokio::sync::oneshot::Sender<()>,
}

struct State {
    store: RwLock<store::Store>,
    clock: clock::Clock,
    schedule: Mutex<link::Schedule>,
    faults: watch::Sender<Faults>,
    dice: Mutex<fastrand::Rng>,
    counters: Mutex<Counters>,
    access_key: Mutex<Option<String>>,
    /// The secret of each access key id.
    secrets: Mutex<HashMap<String, String>>,
}

impl Testbed {
    pub fn start() -> io::Result<Self> {
        // Each hung request holds a connection.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let state = Arc::new(State {
            store: RwLock::default(),
            clock: clock::Clock::new()?,
            schedule: Mutex::new(link::Schedule::new()),
            faults: watch::Sender::default(),
            dice: Mutex::new(fastrand::Rng::with_seed(0)),
            counters: Mutex::default(),
            access_key: Mutex::default(),
            secrets: Mutex::new([(ACCESS_KEY.into(), SECRET_KEY.into())].into()),
        });
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let listener = {
            let _context = handle.enter();
            let socket = TcpSocket::new_v4()?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            socket.listen(4096)?
        };
        let address = listener.local_addr()?;
        runtime.spawn(server::accept(state.clone(), listener));
        let timed = state.clone();
        runtime.spawn(async move { timed.clock.run().await });
        let (stop, stopped) = tokio::sync::oneshot::channel();
        std::thread::Builder::new()
            .name("testbed".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self {
            state,
            address,
            runtime: handle,
            _stop: stop,
        })
    }

    /// What `--endpoint-url` takes.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Shows the bucket at `mountpoint` as well.
    pub fn mount_directory(&self, mountpoint: &Path) -> io::Result<SlowDirectory> {
        SlowDirectory::mount(self.state.clone(), self.runtime.clone(), mountpoint)
    }

    /// Adds `series`, in place of any with the same prefix.
    pub fn generate(&self, series: &Series) {
        self.state.store.write().generate(series.clone());
    }

    pub fn put(&self, key: &str, content: impl Into<Content>) {
        self.state.store.write().write(key, Some(content.into()));
    }

    pub fn delete(&self, key: &str) {
        self.state.store.write().write(key, None);
    }

    pub fn content(&self, key: &str) -> Option<Content> {
        self.state.store.read().get(key, None)?.content
    }

    /// Keeps what later writes replace, and tells clients the version ids.
    pub fn enable_versioning(&self) {
        self.state.store.write().versioning = true;
    }

    /// Verifies every signature that is made with this key, as it always does for [`ACCESS_KEY`].
    pub fn issue_key(&self, id: &str, secret: &str) {
        self.state.secrets.lock().insert(id.into(), secret.into());
    }

    /// Refuses requests that do not carry this access key id.
    pub fn require_access_key(&self, id: &str) {
        *self.state.access_key.lock() = Some(id.into());
    }

    pub fn set_link(&self, link: Link) {
        self.state.schedule.lock().link = link;
    }

    /// Replaces all faults. The default is none.
    pub fn set_faults(&self, faults: Faults) {
        self.state.faults.send_replace(faults);
    }

    pub fn counters(&self) -> Counters {
        self.state.counters.lock().clone()
    }

    /// Returns the counters and starts them again from zero.
    pub fn take_counters(&self) -> Counters {
        std::mem::take(&mut self.state.counters.lock())
    }
}

impl State {
    fn link(&self) -> Link {
        self.schedule.lock().link
    }

    fn happens(&self, share: f64) -> bool {
        share > 0.0 && self.dice.lock().f64() < share
    }

    /// Waits out the latency of a request that came at `arrived`, and says when that ended.
    async fn round_trip(&self, arrived: Instant) -> Instant {
        let ready = arrived + self.link().latency();
        self.clock.sleep_until(ready).await;
        ready
    }

    /// Waits until the link has carried `bytes`, which were ready at `ready`, and says when it had.
    async fn carry(&self, bytes: u64, ready: Instant) -> Instant {
        let done = self.schedule.lock().book(bytes, ready, Instant::now());
        self.clock.sleep_until(done).await;
        done
    }
}
