//! The reply to a request that waits for the overlay's disk, which may hang.
//!
//! The thread that does the work sends it, unless the caller is killed first, or has been made to
//! let go of a directory that holds the source's files too.

use super::OverlayAdapter;
use crate::{
    catalog::FileId,
    fuse::{attr::errno, parking::HOLD},
};
use fuser::{Errno, Request};
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::oneshot;

pub struct Pending<R> {
    state: Arc<Mutex<State<R>>>,
    _done: oneshot::Sender<()>,
}

struct State<R> {
    reply: Option<R>,
    /// The work has had an effect, so the request can no longer be made a second time.
    has_begun: bool,
}

impl<R> State<R> {
    fn withdraw(&mut self) -> Option<R> {
        self.reply.take_if(|_| !self.has_begun)
    }
}

impl<R> Pending<R> {
    /// False if the request has been answered, and so must have no effect.
    pub fn begin(&self) -> bool {
        let mut state = self.state.lock();
        state.has_begun = true;
        state.reply.is_some()
    }

    /// Says whether the caller may be made to let go, or something else is seeing to that.
    pub fn set_repeatable(&self, is_repeatable: bool) {
        self.state.lock().has_begun = !is_repeatable;
    }

    /// Calls `send` with the reply, and says whether there still was one.
    pub fn send(self, send: impl FnOnce(R)) -> bool {
        let reply = self.state.lock().reply.take();
        reply.map(send).is_some()
    }
}

impl OverlayAdapter {
    /// `locked` is the directory of the source that the kernel has locked for this request, if any.
    pub(super) fn pending<R: Send + 'static>(
        &self,
        request: &Request,
        locked: Option<FileId>,
        reply: R,
        fail: fn(R, Errno),
    ) -> Pending<R> {
        let (reply, has_begun) = (Some(reply), false);
        let state = Arc::new(Mutex::new(State { reply, has_begun }));
        let (_done, mut done) = oneshot::channel();
        let (parking, thread) = (self.source.parking.clone(), request.pid());
        let (watched, failed) = (state.clone(), state.clone());
        let watch = async move {
            if let Some(dir) = locked.filter(|_| parking.may_park(thread)) {
                if tokio::time::timeout(HOLD, &mut done).await.is_ok() {
                    return Ok(());
                }
                if let Some(reply) = watched.lock().withdraw() {
                    let error = parking.park(thread, dir, done.map(|_| Ok(())).boxed());
                    fail(reply, errno(&error));
                    return Ok(());
                }
            }
            let _ = done.await;
            Ok(())
        };
        self.source.later(request, watch, move |outcome| {
            if let Err(errno) = outcome
                && let Some(reply) = failed.lock().reply.take()
            {
                fail(reply, errno);
            }
        });
        Pending { state, _done }
    }
}
