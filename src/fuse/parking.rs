//! Lets a request wait for a long time without the kernel's lock on its directory.
//!
//! The kernel holds that lock during a lookup and during a change of names. Behind one that
//! stalls, a second lookup of the name cannot be killed, and a create or an invalidation queues for
//! the lock and blocks the lookups of cached files. So such a request is answered with `ESTALE`,
//! at which the kernel lets go and walks the path once more. That walk is made to ask for the
//! directory's attributes, which takes no lock, and the thread is parked in that request instead.
//!
//! The kernel repeats a walk only once, so a thread is never parked twice in a row. A request that
//! cannot be parked keeps the lock rather than fail its job.

use crate::{
    catalog::{Catalog, FileId, Unleased},
    source::{Error, Kind, Result},
};
use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

/// How long a request may hold the lock.
pub const HOLD: Duration = Duration::from_millis(1000);
pub const POLL: Duration = Duration::from_millis(100);
/// A thread that does not come back within this time has been killed.
const RETURN: Duration = Duration::from_secs(30);
/// A thread's requests count as the same system call until it has paused for this long.
const SAME_CALL: Duration = Duration::from_millis(500);

pub struct Parking {
    catalog: Arc<Catalog>,
    threads: Mutex<HashMap<u32, Thread>>,
}

struct Thread {
    since: Instant,
    /// None once it has been parked, and is on its second walk.
    expected: Option<Expected>,
}

struct Expected {
    dir: FileId,
    until: BoxFuture<'static, Result<()>>,
    _unleased: Unleased,
}

impl Parking {
    pub fn new(catalog: Arc<Catalog>) -> Arc<Self> {
        let threads = Mutex::default();
        Arc::new(Self { catalog, threads })
    }

    /// Whether a request that has just arrived may be parked. A thread of a process namespace that
    /// the daemon cannot see has the number 0, and could not be told from the others.
    pub fn may_park(&self, thread: u32) -> bool {
        let is_repeating = |it: &Thread| it.expected.is_none() && it.since.elapsed() < SAME_CALL;
        thread != 0 && !self.threads.lock().get(&thread).is_some_and(is_repeating)
    }

    /// Has `thread` wait `until` it can go on in `dir`. Its request must get the error returned.
    pub fn park(
        self: &Arc<Self>,
        thread: u32,
        dir: FileId,
        until: BoxFuture<'static, Result<()>>,
    ) -> Error {
        let _unleased = self.catalog.end_lease(dir);
        self.set(
            thread,
            Some(Expected {
                dir,
                until,
                _unleased,
            }),
        );
        Error::Changed
    }

    /// What a request for the attributes of `dir` must wait for, if its thread is to be parked.
    pub fn arrive(
        self: &Arc<Self>,
        thread: u32,
        dir: FileId,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        let mut threads = self.threads.lock();
        let expected = threads
            .get_mut(&thread)?
            .expected
            .take_if(|it| it.dir == dir)?;
        let (this, until) = (self.clone(), expected.until);
        Some(until.inspect(move |_| this.still_repeating(thread)).boxed())
    }

    /// Notes that a thread on its second walk has only now been answered.
    pub fn still_repeating(self: &Arc<Self>, thread: u32) {
        if thread != 0 {
            self.set(thread, None);
        }
    }

    fn set(self: &Arc<Self>, thread: u32, expected: Option<Expected>) {
        let (this, since) = (self.clone(), Instant::now());
        self.threads
            .lock()
            .insert(thread, Thread { since, expected });
        tokio::spawn(async move {
            sleep(RETURN).await;
            let mut threads = this.threads.lock();
            if threads.get(&thread).is_some_and(|it| it.since == since) {
                threads.remove(&thread);
            }
        });
    }

    /// Awaits the `lookup` of `name` for `thread`, or parks the thread.
    pub async fn look_up(
        self: Arc<Self>,
        thread: u32,
        (dir, name): (FileId, &[u8]),
        mut lookup: BoxFuture<'static, Result<FileId>>,
    ) -> Result<FileId> {
        let may_park = self.may_park(thread);
        let must_let_go = async {
            self.is_slow(if may_park { HOLD } else { POLL }).await;
            // A name that is cached is answered in time, and the kernel may be revalidating it.
            if self
                .catalog
                .known(dir, name, crate::catalog::NEVER)
                .is_some()
            {
                return std::future::pending().await;
            }
            if !may_park {
                self.until_lock_is_wanted(dir, None).await;
            }
        };
        tokio::select! {
            biased;
            found = &mut lookup => {
                // A walk ends at a file or an error, and the thread's next call may be parked again.
                let goes_on = |&id: &FileId| self.catalog.nodes.kind(id) != Kind::File;
                if !may_park && found.as_ref().is_ok_and(goes_on) {
                    self.still_repeating(thread);
                } else if !may_park {
                    self.threads.lock().remove(&thread);
                }
                return found;
            }
            () = must_let_go => {}
        }
        let until = lookup.map(|found| match found {
            Ok(_) | Err(Error::NotFound | Error::Changed) => Ok(()),
            Err(error) => Err(error),
        });
        Err(if may_park {
            self.park(thread, dir, until.boxed())
        } else {
            Error::Changed
        })
    }

    /// Returns once a request has waited for `time`, or sooner if the source is known not to answer.
    pub async fn is_slow(&self, time: Duration) {
        let _ = tokio::time::timeout(time, self.catalog.source.stalled()).await;
    }

    /// Keeps invalidations from queueing for the lock of `dir`. Returns if one is there already, or
    /// once the lock has been held for `longest`.
    pub async fn until_lock_is_wanted(&self, dir: FileId, longest: Option<Duration>) {
        let lock = self.catalog.note_lock(dir);
        let wanted = async {
            sleep(POLL).await;
            while !lock.is_wanted() {
                sleep(POLL).await;
            }
        };
        let _ = tokio::time::timeout(longest.unwrap_or(Duration::MAX), wanted).await;
    }
}
