//! One epoch, with threads for a data loader's workers and sleeps for its accelerators.
//!
//! Batches are dealt to the readers in turn, and an accelerator takes them in that order. So one
//! slow reader holds its accelerator up, as it does in PyTorch.

use super::{Compute, Epoch, Shape};
use crate::testbed::{Content, Series};
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

/// Longer samples are read in pieces of this size.
const BUFFER_BYTES: u64 = 4 << 20;

pub struct Job {
    pub shape: Shape,
    pub accelerators: usize,
    /// Takes each file out of the page cache once it is read.
    pub drop_pages: bool,
    /// Compares every byte with what `generate` wrote.
    pub verify: bool,
}

#[derive(Default)]
struct Batch {
    bytes: u64,
    /// One for each sample.
    latencies: Vec<Duration>,
}

/// A reader's way to its accelerator.
enum Queue {
    /// With the batch that its reader holds, this makes PyTorch's two batches ahead.
    Bounded(SyncSender<Result<Batch>>),
    /// With no compute to wait for, no reader waits for another.
    Free(Sender<Result<Batch>>),
}

impl Queue {
    /// False once the accelerator has stopped.
    fn send(&self, batch: Result<Batch>) -> bool {
        match self {
            Self::Bounded(sender) => sender.send(batch).is_ok(),
            Self::Free(sender) => sender.send(batch).is_ok(),
        }
    }
}

/// What one accelerator took in. Its times leave out the first step, as MLPerf Storage does.
#[derive(Default)]
struct Work {
    read: Batch,
    busy: Duration,
    elapsed: Duration,
}

impl Job {
    pub fn epoch(&self, root: &Path, order: &[&Path], progress: &ProgressBar) -> Result<Epoch> {
        let lanes = self.accelerators * self.shape.readers;
        // A file of many samples goes whole to one reader, which streams it.
        let deal = if self.shape.samples_per_file == 1 {
            self.shape.batch
        } else {
            1
        };
        let start = Instant::now();
        let works: Vec<Work> = thread::scope(|scope| {
            let mut accelerators = Vec::new();
            for accelerator in 0..self.accelerators {
                let mut queues = VecDeque::new();
                for lane in (accelerator..lanes).step_by(self.accelerators) {
                    let files = order
                        .chunks(deal)
                        .skip(lane)
                        .step_by(lanes)
                        .flatten()
                        .copied();
                    let (queue, batches) = self.queue();
                    let read = move || self.read_files(root, files, &queue);
                    thread::Builder::new()
                        .spawn_scoped(scope, read)
                        .context("cannot start a reader")?;
                    queues.push_back(batches);
                }
                let train =
                    thread::Builder::new().spawn_scoped(scope, || self.train(queues, progress));
                accelerators.push(train.context("cannot start an accelerator")?);
            }
            accelerators
                .into_iter()
                .map(|it| it.join().expect("an accelerator does not panic"))
                .collect::<Result<_>>()
        })?;
        let seconds = start.elapsed().as_secs_f64();
        let sum =
            |time: fn(&Work) -> Duration| works.iter().map(time).sum::<Duration>().as_secs_f64();
        let (busy, elapsed) = (sum(|work| work.busy), sum(|work| work.elapsed));
        let bytes = works.iter().map(|work| work.read.bytes).sum();
        let latencies = works
            .into_iter()
            .flat_map(|work| work.read.latencies)
            .collect();
        Ok(Epoch::new(
            seconds,
            bytes,
            latencies,
            (busy > 0.0).then(|| busy / elapsed),
        ))
    }

    fn queue(&self) -> (Queue, Receiver<Result<Batch>>) {
        if matches!(self.shape.compute, Compute::None) {
            let (sender, receiver) = mpsc::channel();
            (Queue::Free(sender), receiver)
        } else {
            let (sender, receiver) = mpsc::sync_channel(1);
            (Queue::Bounded(sender), receiver)
        }
    }

    fn train(
        &self,
        mut queues: VecDeque<Receiver<Result<Batch>>>,
        progress: &ProgressBar,
    ) -> Result<Work> {
        let mut work = Work::default();
        let mut last_end: Option<Instant> = None;
        while let Some(queue) = queues.pop_front() {
            // A batch that was ready starts when the last step ended, however long the sleep ran on.
            let (batch, start) = match (queue.try_recv(), last_end) {
                (Ok(batch), Some(end)) => (batch?, end),
                (ready, _) => match ready.or_else(|_| queue.recv()) {
                    Ok(batch) => (batch?, Instant::now()),
                    Err(_) => continue,
                },
            };
            queues.push_back(queue);
            let step = self.shape.step(batch.latencies.len(), batch.bytes);
            let end = start + step;
            if let Some(previous) = last_end.replace(end) {
                work.busy += step;
                work.elapsed += end - previous;
            }
            progress.inc(batch.latencies.len() as u64);
            work.read.bytes += batch.bytes;
            work.read.latencies.extend(batch.latencies);
            thread::sleep(end.saturating_duration_since(Instant::now()));
        }
        Ok(work)
    }

    fn read_files<'a>(&self, root: &Path, files: impl Iterator<Item = &'a Path>, queue: &Queue) {
        let (mut batch, mut buffer) = (Batch::default(), Vec::new());
        for file in files {
            let path = root.join(file);
            let read = self.read_file(&path, &mut buffer, |bytes, latency| {
                batch.bytes += bytes;
                batch.latencies.push(latency);
                batch.latencies.len() < self.shape.batch
                    || queue.send(Ok(std::mem::take(&mut batch)))
            });
            if let Err(error) = read {
                queue.send(Err(error.context(format!("cannot read {}", path.display()))));
                return;
            }
        }
        if !batch.latencies.is_empty() {
            queue.send(Ok(batch));
        }
    }

    /// Reports each sample's size and latency, and fails if the report is not taken.
    fn read_file(
        &self,
        path: &Path,
        buffer: &mut Vec<u8>,
        mut report: impl FnMut(u64, Duration) -> bool,
    ) -> Result<()> {
        let mut start = Instant::now();
        let mut file = File::open(path)?;
        // `File::metadata` also asks for the birth time, which no loader does and some mounts hang on.
        let size = nix::sys::stat::fstat(&file)?.st_size as u64;
        let expected = self.verify.then(|| generated(path, size)).transpose()?;
        let (samples, mut offset) = (self.shape.samples_per_file, 0);
        for left in (1..=samples).rev() {
            let bytes = (size - offset) / left;
            let end = offset + bytes;
            while offset < end {
                let length = (end - offset).min(BUFFER_BYTES) as usize;
                buffer.resize(buffer.len().max(length), 0);
                file.read_exact(&mut buffer[..length])?;
                let exact = expected
                    .as_ref()
                    .is_none_or(|it| it.matches_at(offset, &buffer[..length]));
                ensure!(
                    exact,
                    "the {length} bytes at {offset} are not those that --generate wrote"
                );
                offset += length as u64;
            }
            ensure!(
                report(bytes, start.elapsed()),
                "the accelerator has stopped"
            );
            start = Instant::now();
        }
        if self.drop_pages {
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        }
        Ok(())
    }
}

fn generated(path: &Path, size: u64) -> Result<Content> {
    let seed = path.to_str().and_then(Series::index_in);
    Ok(Content::Generated {
        seed: seed.context("--verify knows only files that --generate made")?,
        size,
    })
}
