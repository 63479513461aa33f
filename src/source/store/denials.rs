//! Tells a passing denial from a lasting one.
//!
//! A store denies good credentials for a moment while a policy or a key propagates. So a denial is
//! believed only once it has lasted, either for one object or for every request of its kind.

use super::client::Action;
use parking_lot::Mutex;
use std::{hash::BuildHasher, time::Duration};
use tokio::time::Instant;

/// Denials that are further apart than this are separate events.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);
const MAX_STREAKS: usize = 16 << 10;

/// Denials in a row, with no success between them.
struct Streak {
    first: Instant,
    latest: Instant,
}

#[derive(Default)]
pub struct Denials(Mutex<State>);

#[derive(Default)]
struct State {
    streaks: foldhash::HashMap<u64, Streak>,
    /// One bit for each action that has ever succeeded.
    allowed: u8,
}

impl Denials {
    /// `subject` is an object's key or a listing's prefix.
    pub fn succeeded(&self, action: Action, subject: &[u8]) {
        let mut state = self.0.lock();
        state.allowed |= 1 << action as u8;
        if !state.streaks.is_empty() {
            for id in streak_ids(action, subject) {
                state.streaks.remove(&id);
            }
        }
    }

    pub fn has_succeeded(&self, action: Action) -> bool {
        self.0.lock().allowed & (1 << action as u8) != 0
    }

    /// Records a denial, and returns whether it is worth trying again because it has lasted for
    /// less than `grace`.
    pub fn may_pass(&self, action: Action, subject: &[u8], grace: Duration) -> bool {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let is_expected = match action {
            Action::List | Action::Read => false,
            // A listing answers in place of a HEAD, and the shared cache tries nothing twice.
            Action::Stat | Action::Write => true,
            // Few users have these rights.
            Action::ListVersions | Action::ReadVersion => state.allowed & (1 << action as u8) == 0,
        };
        if is_expected {
            return false;
        }
        let is_current = |streak: &Streak| now - streak.latest < FORGOTTEN_AFTER;
        if state.streaks.len() >= MAX_STREAKS {
            state.streaks.retain(|_, streak| is_current(streak));
        }
        if state.streaks.len() >= MAX_STREAKS {
            return false;
        }
        let ages = streak_ids(action, subject).map(|id| {
            let earlier = state.streaks.get(&id).filter(|streak| is_current(streak));
            let first = earlier.map_or(now, |streak| streak.first);
            state.streaks.insert(id, Streak { first, latest: now });
            now - first
        });
        ages.iter().all(|age| *age < grace)
    }
}

/// The streak of this subject, and the streak of the action as a whole.
fn streak_ids(action: Action, subject: &[u8]) -> [u64; 2] {
    let hasher = foldhash::quality::FixedState::default();
    [Some(subject), None].map(|subject| hasher.hash_one((action as u8, subject)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::time::sleep;

    const GRACE: Duration = Duration::from_secs(5);

    #[tokio::test(start_paused = true)]
    async fn a_denial_is_believed_once_it_has_lasted_for_one_object_or_for_all() {
        let denials = Denials::default();
        let may_pass = |key| denials.may_pass(Action::Read, key, GRACE);
        assert!(may_pass(b"secret"));
        sleep(GRACE).await;
        assert!(!may_pass(b"secret") && !may_pass(b"other"));

        denials.succeeded(Action::Read, b"other");
        assert!(!may_pass(b"secret") && may_pass(b"other"));

        sleep(FORGOTTEN_AFTER).await;
        assert!(may_pass(b"secret"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_right_that_few_have_is_not_waited_for_until_it_has_worked() {
        let denials = Denials::default();
        assert!(!denials.may_pass(Action::ListVersions, b"a", GRACE));
        denials.succeeded(Action::ListVersions, b"b");
        assert!(denials.may_pass(Action::ListVersions, b"a", GRACE));
    }
}
