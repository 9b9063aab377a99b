//! Work that nobody waits for, and that is too slow for the timer's thread or a connection's lock.

use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};

use super::timer::Alarm;
use super::{deferred_drop, lock};

/// Long enough for a connection that is being dropped to have gone.
pub(crate) const SOON: Duration = Duration::from_millis(2);

struct Job<F>(Mutex<Option<F>>);

impl<F: FnOnce() + Send + 'static> Wake for Job<F> {
    fn wake(self: Arc<Self>) {
        if let Some(job) = lock(&self.0).take() {
            deferred_drop::run_user_code(job);
        }
    }
}

/// Runs `job` once `wait` has passed. A child that is forked meanwhile does not run it.
pub(crate) fn after(wait: Duration, job: impl FnOnce() + Send + 'static) {
    let mut alarm = Alarm::default();
    let job = Arc::new(Job(Mutex::new(Some(job))));
    alarm.set(Instant::now() + wait, job.into());
    // It owns nothing but its place in the queue, which ends when it rings.
    std::mem::forget(alarm);
}
