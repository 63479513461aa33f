//! A mount for as long as its supervisor has it. Dropping it unmounts, and fails every request.

use super::{
    kernel,
    marks::{Mark, Marks},
    setup::Setup,
    within,
};
use crate::fuse::session::Connection;
use crate::mount_table::{Entry, Table};
use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{fs::File, rc::Rc, time::Duration};

/// The last step of an unmount can wait for a request, which only the supervisor may be left to fail.
const DETACH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Mounted {
    pub connection: Rc<Connection>,
    entry: Entry,
    marks: Rc<Marks>,
    /// Not shared with the serving process, because it is the supervisor that ends a job's mount.
    job: Option<Marks>,
    detached: bool,
}

/// By system call, because glibc before 2.27 has no wrapper for it.
pub fn shared_memory(name: &str) -> Result<File> {
    let memory = memfd_create(name, MemfdFlags::CLOEXEC).context("cannot make shared memory")?;
    Ok(memory.into())
}

impl Mounted {
    pub fn new(setup: &Setup, marks: Rc<Marks>, for_job: bool) -> Result<Self> {
        let journal = shared_memory("aicache-journal")?;
        if !setup.point.exists() {
            std::fs::create_dir(&setup.point).context("it does not exist and cannot be made")?;
        }
        let source = setup.source.to_string();
        let writable = setup.settings.overlay.is_some();
        let device = kernel::attach(&source, &setup.point, setup.settings.allow_other, writable)?;
        let entry = Table::read()?.at(&setup.point).cloned();
        let mounted = Self {
            connection: Rc::new(Connection::accept(device, journal)?),
            entry: entry.context("it was unmounted at once")?,
            marks,
            job: for_job.then(|| Marks::of(&setup.point)).transpose()?,
            detached: false,
        };
        let device = &mounted.entry.device;
        mounted.marks.set(Mark::Connected(device))?;
        mounted.marks.set(Mark::Holding(device))?;
        mounted.marks.set(Mark::Serves(device, &setup.dataset()))?;
        if let Some(job) = &mounted.job {
            job.set(Mark::Job(device))?;
        }
        Ok(mounted)
    }

    pub fn device_number(&self) -> &str {
        &self.entry.device
    }

    /// Whether a job's task relies on the mount, which a signal to the whole job must then spare.
    pub fn has_tasks(&self) -> bool {
        self.job.is_some() && self.marks.seen(Mark::Task)
    }

    /// Whether the mount has gone, or has just been taken down after a job's last task.
    pub fn is_over(&mut self) -> bool {
        if !self.detached && self.connection.has_ended() {
            self.detach();
        }
        let turn = |job: &Marks| {
            job.take_turn(Mark::Joining, Duration::ZERO)
                .unwrap_or(false)
        };
        if !self.detached && !self.has_tasks() && self.job.as_ref().is_some_and(turn) {
            if !self.has_tasks() {
                self.detach();
            }
            self.job.iter().for_each(|job| job.clear(Mark::Joining));
        }
        self.detached
    }

    /// Takes the mount from its mount point, busy or not.
    pub fn detach(&mut self) {
        if std::mem::replace(&mut self.detached, true) {
            return;
        }
        let _ = self.marks.set(Mark::Saving);
        self.marks.clear(Mark::Connected(&self.entry.device));
        let point = &self.entry.point;
        // Once the connection has ended, its device number may be a newer mount's.
        let is_ours = !self.connection.has_ended()
            && Table::read().is_ok_and(|table| table.at(point) == Some(&self.entry));
        let owned = point.clone();
        let detach = move || kernel::detach(&owned, true);
        if is_ours && let Some(Err(error)) = within(DETACH_TIMEOUT, detach) {
            tracing::warn!("cannot unmount {}: {error:#}", point.display());
        }
    }
}

impl Drop for Mounted {
    /// Closing the device is not enough: a serving process that is stuck in the kernel has a copy.
    fn drop(&mut self) {
        self.detach();
        kernel::abort(&self.entry.device, || !self.connection.has_ended());
    }
}
