//! Sleeps that are true to tens of microseconds. Tokio's own round up to whole milliseconds.

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

pub(super) struct Clock {
    /// Always set for the first sleeper.
    timer: TimerFd,
    sleepers: Mutex<BTreeMap<Instant, Vec<oneshot::Sender<()>>>>,
}

impl Clock {
    pub fn new() -> std::io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        Ok(Self {
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?,
            sleepers: Mutex::default(),
        })
    }

    pub async fn sleep_until(&self, time: Instant) {
        if time <= Instant::now() {
            return;
        }
        let (waker, woken) = oneshot::channel();
        {
            let mut sleepers = self.sleepers.lock();
            if sleepers
                .first_key_value()
                .is_none_or(|(first, _)| time < *first)
            {
                self.set_timer(time);
            }
            sleepers.entry(time).or_default().push(waker);
        }
        let _ = woken.await;
    }

    /// Wakes sleepers for as long as it is polled.
    pub async fn run(&self) -> std::io::Result<()> {
        let timer = crate::sys::watch::watch_readable(self.timer.as_fd().try_clone_to_owned()?)?;
        loop {
            timer.readable().await?.clear_ready();
            let now = Instant::now();
            let mut sleepers = self.sleepers.lock();
            while let Some(first) = sleepers.first_entry() {
                if *first.key() > now {
                    self.set_timer(*first.key());
                    break;
                }
                // Dropping a sender wakes its receiver.
                first.remove();
            }
        }
    }

    fn set_timer(&self, time: Instant) {
        // A delay of zero would stop the timer.
        let delay = time
            .saturating_duration_since(Instant::now())
            .max(Duration::from_nanos(1));
        self.timer
            .set(
                Expiration::OneShot(delay.into()),
                TimerSetTimeFlags::empty(),
            )
            .expect("the timer is open and the delay is positive");
    }
}
