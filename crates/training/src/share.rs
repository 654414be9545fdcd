//! Divides the limit on concurrent API requests among the jobs that are making requests.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

pub const MAX_IN_FLIGHT: usize = 64;
/// Half of the limit, so that another job can start its requests at once.
pub const LARGEST_SHARE: usize = MAX_IN_FLIGHT / 2;
/// Enough to create a two-replica job's pods and Services in one round trip.
const SMALLEST_SHARE: usize = 4;

#[derive(Default)]
pub struct Shares {
    /// Each job that is making requests holds a clone, so the reference count is their number.
    token: Arc<()>,
}

impl Shares {
    /// Makes one job's requests, fewer at a time while other jobs are making theirs.
    pub async fn run<F: Future>(&self, mut requests: impl Iterator<Item = F>) -> Vec<F::Output> {
        let token = self.token.clone();
        let mut running = FuturesUnordered::new();
        let mut answers = Vec::new();
        loop {
            let jobs = Arc::strong_count(&token) - 1;
            let share = (MAX_IN_FLIGHT / jobs).clamp(SMALLEST_SHARE, LARGEST_SHARE);
            running.extend(requests.by_ref().take(share.saturating_sub(running.len())));
            let Some(answer) = running.next().await else { return answers };
            answers.push(answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::poll;
    use tokio::sync::Semaphore;

    use super::*;

    #[tokio::test]
    async fn a_large_job_slows_down_while_others_work_and_then_speeds_up_again() {
        let shares = Shares::default();
        let replies = Semaphore::new(0);
        let begun = Cell::new(0);
        let request = async |_| {
            begun.set(begun.get() + 1);
            replies.acquire().await.unwrap().forget();
        };
        let mut large = Box::pin(shares.run((0..100).map(request)));
        let mut answered = 0;
        let mut in_flight_after = async |answers: usize| {
            replies.add_permits(answers);
            answered += answers;
            for _ in 0..=answers {
                assert!(poll!(&mut large).is_pending());
                tokio::task::yield_now().await;
            }
            begun.get() - answered
        };
        assert_eq!(in_flight_after(0).await, 32);

        let other = |_| Box::pin(shares.run([std::future::pending::<()>()].into_iter()));
        let mut others = futures::future::join_all((0..7).map(other));
        assert!(poll!(&mut others).is_pending());
        assert_eq!(in_flight_after(30).await, 8);

        drop(others);
        assert_eq!(in_flight_after(1).await, 32);
        replies.add_permits(100);
        assert_eq!(large.await.len(), 100);
    }
}
