//! Decides whether the store is worth asking. Pure: it is told what happened, and when.
//!
//! Bad answers add to a score and good ones take from it, so a store that has lost one node and
//! says so at once stays in use, while one that makes readers wait soon steps aside.

use std::time::Duration;
use tokio::time::Instant;

const LIMIT: u32 = 32;
/// What an answer adds that cost a reader time, against one for a prompt failure.
const SLOW: u32 = 8;
/// No answer that is quicker than this is slow, whatever the source does.
const PROMPT: Duration = Duration::from_millis(50);
/// A lookup is given up after this long with no answer to it or any other, or after `LONGEST`.
const SILENCE: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(3);
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// With more lookups than this at once, their time is our own queue and says little of the store.
const FEW: usize = 16;

pub struct Gate {
    score: u32,
    /// While the store stands aside: when it may next be probed.
    aside: Option<Instant>,
    answered: Instant,
    /// When the last slow answer was counted. Those that waited alongside it are the same hiccup.
    slowed: Instant,
    /// How long the source usually takes to start answering.
    source_takes: Duration,
}

pub enum Outcome {
    /// A hit or a miss, and how many lookups were under way beside it.
    Answered {
        took: Duration,
        others: usize,
    },
    Failed {
        took: Duration,
    },
}

impl Gate {
    pub fn new(now: Instant) -> Self {
        Self {
            score: 0,
            aside: None,
            answered: now,
            slowed: now,
            source_takes: Duration::ZERO,
        }
    }

    pub fn is_open(&self) -> bool {
        self.aside.is_none()
    }

    /// Whether to try the store again now, with a request that no reader waits for.
    pub fn take_probe(&mut self, now: Instant) -> bool {
        let due = self.aside.as_mut().filter(|at| **at <= now);
        due.map(|at| *at = now + PROBE_EVERY).is_some()
    }

    pub fn has_waited_enough(&self, started: Instant, now: Instant) -> bool {
        now - started >= LONGEST || now - started.max(self.answered) >= SILENCE
    }

    pub fn source_answered(&mut self, took: Duration) {
        self.source_takes = (self.source_takes * 7 + took) / 8;
    }

    pub fn record(&mut self, outcome: Outcome, is_probe: bool, now: Instant) {
        let is_slow = |took| took > PROMPT.max(self.source_takes * 2);
        let penalty = match outcome {
            Outcome::Failed { took } if took > PROMPT => SLOW,
            Outcome::Failed { .. } => 1,
            Outcome::Answered { took, others } => {
                self.answered = now;
                if others >= FEW || !is_slow(took) {
                    0
                } else if took > now - self.slowed {
                    return;
                } else {
                    self.slowed = now;
                    SLOW
                }
            }
        };
        match self.aside {
            // It comes back on probation: one more slow answer sends it away again.
            Some(_) if is_probe && penalty == 0 => (self.aside, self.score) = (None, LIMIT - SLOW),
            Some(_) => {}
            None if penalty == 0 => self.score = self.score.saturating_sub(1),
            None => {
                self.score += penalty;
                self.aside = (self.score >= LIMIT).then_some(now + PROBE_EVERY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answered(ms: u64, others: usize) -> Outcome {
        Outcome::Answered {
            took: Duration::from_millis(ms),
            others,
        }
    }

    fn stays_open(outcome: impl Fn(u32) -> Outcome) -> bool {
        let now = Instant::now();
        let mut gate = Gate::new(now);
        (0..1000).for_each(|n| gate.record(outcome(n), false, now + SILENCE * n));
        gate.is_open()
    }

    #[test]
    fn the_store_steps_aside_when_it_costs_readers_time() {
        let one_in_three = |took| {
            move |n| {
                if n % 3 == 0 {
                    Outcome::Failed { took }
                } else {
                    answered(1, 0)
                }
            }
        };
        assert!(stays_open(one_in_three(Duration::ZERO)));
        assert!(stays_open(|_| answered(300, 200)));
        assert!(!stays_open(one_in_three(LONGEST)));
        assert!(!stays_open(|_| answered(300, 3)));
        assert!(!stays_open(|_| Outcome::Failed {
            took: Duration::ZERO
        }));
    }

    #[test]
    fn one_hiccup_counts_once() {
        let now = Instant::now();
        let mut gate = Gate::new(now);
        (0..10).for_each(|_| gate.record(answered(300, 9), false, now + SILENCE));
        assert!(gate.is_open());
    }

    #[test]
    fn only_a_prompt_probe_brings_it_back() {
        let now = Instant::now();
        let mut gate = Gate::new(now);
        (0..4).for_each(|_| gate.record(Outcome::Failed { took: SILENCE }, false, now));
        gate.record(answered(1, 0), false, now);
        assert!(!gate.is_open() && !gate.take_probe(now));
        assert!(gate.take_probe(now + PROBE_EVERY) && !gate.take_probe(now + PROBE_EVERY));
        gate.record(answered(300, 0), true, now);
        assert!(!gate.is_open());
        gate.record(answered(1, 0), true, now);
        assert!(gate.is_open());
    }
}
