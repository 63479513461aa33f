//! Puts requests together from frames, runs them, and hands out their replies.
//!
//! A frame may come twice, or for an exchange that an earlier serving process began. Every frame is
//! answered promptly, since the kernel keeps its sender waiting even through `SIGKILL`.

use super::{
    MAX_MESSAGE_BYTES,
    frame::{Frame, Kind},
    handle::{Call, handle},
};
use crate::{
    catalog::{FileId, Requester},
    vfs::Vfs,
};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{runtime::Handle, sync::watch, task::AbortHandle, time::Instant};

const ANSWER_WITHIN: Duration = Duration::from_millis(150);
const ABANDONED_AFTER: Duration = Duration::from_secs(30);
const MAX_EXCHANGES_OF_USER: usize = 256;

enum Status {
    /// With the progress so far.
    Running(Vec<u8>),
    Done(Vec<u8>),
}

enum Stage {
    Receiving(Vec<u8>),
    Started(watch::Receiver<Status>, AbortHandle),
}

struct Exchange {
    stage: Stage,
    total: u32,
    last_frame: Instant,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Stage::Started(_, task) = &self.stage {
            task.abort();
        }
    }
}

pub struct Server {
    vfs: Arc<Vfs>,
    runtime: Handle,
    supervisor_pid: u32,
    /// By user, so that nobody can read or disturb another's.
    exchanges: Mutex<HashMap<(u32, u64), Exchange>>,
}

impl Server {
    pub fn new(vfs: Arc<Vfs>, runtime: Handle, supervisor_pid: u32) -> Arc<Self> {
        let exchanges = Mutex::default();
        let server = Arc::new(Self {
            vfs,
            runtime,
            supervisor_pid,
            exchanges,
        });
        server.runtime.spawn(server.clone().drop_abandoned());
        server
    }

    async fn drop_abandoned(self: Arc<Self>) {
        loop {
            tokio::time::sleep(ABANDONED_AFTER / 6).await;
            let is_live = |exchange: &Exchange| exchange.last_frame.elapsed() < ABANDONED_AFTER;
            self.exchanges
                .lock()
                .retain(|_, exchange| is_live(exchange));
        }
    }

    /// Takes a frame that `sender` sent to `dir`, and gives `answer` the frame that goes back.
    pub fn receive(
        self: &Arc<Self>,
        dir: FileId,
        sender: Requester,
        frame: &[u8],
        answer: impl FnOnce(Vec<u8>) + Send + 'static,
    ) {
        let frame = match Frame::decode(frame) {
            Ok(frame) => frame,
            Err(reason) => {
                return answer(Frame::of(Kind::Refused, 0, reason.as_bytes(), 0).encode());
            }
        };
        let key = (sender.uid, frame.exchange);
        let mut status = match self.accept(key, dir, sender, &frame) {
            Ok(status) => status,
            Err((kind, text)) => {
                return answer(Frame::of(kind, key.1, text.as_bytes(), 0).encode());
            }
        };
        let (server, offset) = (
            self.clone(),
            if frame.kind == Kind::Poll {
                frame.offset
            } else {
                0
            },
        );
        self.runtime.spawn(async move {
            let done = status.wait_for(|status| matches!(status, Status::Done(_)));
            let _ = tokio::time::timeout(ANSWER_WITHIN, done).await;
            let (frame, is_last) = match &*status.borrow() {
                Status::Running(progress) => {
                    (Frame::of(Kind::Pending, key.1, progress, 0).encode(), false)
                }
                Status::Done(reply) => {
                    let frame = Frame::of(Kind::Reply, key.1, reply, offset);
                    (
                        frame.encode(),
                        offset as usize + frame.payload.len() >= reply.len(),
                    )
                }
            };
            if is_last {
                server.exchanges.lock().remove(&key);
            }
            answer(frame);
        });
    }

    /// The status of the frame's request if that has started, and otherwise what to answer.
    fn accept(
        &self,
        key: (u32, u64),
        dir: FileId,
        sender: Requester,
        frame: &Frame<'_>,
    ) -> Result<watch::Receiver<Status>, (Kind, String)> {
        let mut exchanges = self.exchanges.lock();
        if !exchanges.contains_key(&key) && frame.kind == Kind::Send && frame.offset == 0 {
            let own = exchanges.iter().filter(|(other, _)| other.0 == key.0);
            let (count, bytes) = own
                .fold((1, u64::from(frame.total)), |(count, bytes), (_, other)| {
                    (count + 1, bytes + u64::from(other.total))
                });
            if count > MAX_EXCHANGES_OF_USER || bytes > MAX_MESSAGE_BYTES.into() {
                let limits = format!(
                    "a user may have {MAX_EXCHANGES_OF_USER} requests under way, of {} GiB in all",
                    MAX_MESSAGE_BYTES >> 30
                );
                return Err((Kind::Refused, limits));
            }
            let (stage, total, last_frame) =
                (Stage::Receiving(Vec::new()), frame.total, Instant::now());
            exchanges.insert(
                key,
                Exchange {
                    stage,
                    total,
                    last_frame,
                },
            );
        }
        let exchange = exchanges
            .get_mut(&key)
            .ok_or((Kind::Unknown, String::new()))?;
        exchange.last_frame = Instant::now();
        let message = match &mut exchange.stage {
            Stage::Started(status, _) => return Ok(status.clone()),
            Stage::Receiving(message) => message,
        };
        let (offset, total) = (frame.offset as usize, exchange.total as usize);
        if frame.kind != Kind::Send
            || offset > message.len()
            || offset + frame.payload.len() > total
        {
            exchanges.remove(&key);
            return Err((Kind::Refused, "a frame is out of place".into()));
        }
        message.truncate(offset);
        message.extend(frame.payload);
        if message.len() < total {
            return Err((Kind::More, String::new()));
        }
        let (report, status) = watch::channel(Status::Running(Vec::new()));
        let call = Call {
            vfs: self.vfs.clone(),
            supervisor_pid: self.supervisor_pid,
            caller: sender.caller(),
            thread: sender.thread,
            dir,
        };
        let message = std::mem::take(message).into();
        let task = self.runtime.spawn(async move {
            let progress = |progress| drop(report.send_replace(Status::Running(progress)));
            let reply = handle(call, message, &progress).await;
            report.send_replace(Status::Done(reply));
        });
        exchange.stage = Stage::Started(status.clone(), task.abort_handle());
        Ok(status)
    }
}
