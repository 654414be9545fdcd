use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// One continuous period of holding a Lease.
#[derive(Clone, Debug)]
pub struct Term {
    epoch: i32,
    safe_until: Arc<Mutex<Instant>>,
    over: CancellationToken,
}

impl Term {
    pub(super) fn new(epoch: i32, safe_until: Instant) -> Self {
        Self { epoch, safe_until: Arc::new(Mutex::new(safe_until)), over: CancellationToken::new() }
    }

    /// Greater than that of every earlier term, as long as nobody deletes the Lease.
    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    /// Reads the clock, so it is correct even just after the process was frozen. Once false, it
    /// stays false.
    pub fn is_held(&self) -> bool {
        !self.over.is_cancelled() && Instant::now() < *self.safe_until.lock()
    }

    /// Completes when the term is over, for whatever reason.
    pub async fn ended(&self) {
        while self.is_held() {
            let deadline = *self.safe_until.lock();
            self.over.run_until_cancelled(sleep_until(deadline)).await;
        }
    }

    pub(super) fn extend(&self, until: Instant) {
        let mut safe_until = self.safe_until.lock();
        if Instant::now() < *safe_until {
            *safe_until = until;
        }
    }

    pub(super) fn end(&self) {
        self.over.cancel();
    }

    /// Polls `work` only while the term lasts, and ends the term with it.
    pub(super) async fn run_while_held<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let _end_with_work = self.over.drop_guard_ref();
        let mut work = pin!(work);
        // After the process was frozen, a socket can wake this task before the timer does.
        let checked = poll_fn(|cx| match self.is_held() {
            true => work.as_mut().poll(cx).map(Some),
            false => Poll::Ready(None),
        });
        tokio::select! {
            outcome = checked => outcome,
            () = self.ended() => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_lapsed_term_runs_nothing_and_cannot_be_revived() {
        let term = Term::new(1, Instant::now());
        term.extend(Instant::now() + Duration::from_secs(60));
        assert_eq!(term.run_while_held(async { "ran" }).await, None);
    }

    #[tokio::test]
    async fn waiting_work_is_dropped_when_the_term_lapses() {
        let term = Term::new(1, Instant::now() + Duration::from_millis(5));
        assert_eq!(term.run_while_held(std::future::pending::<()>()).await, None);
    }
}
