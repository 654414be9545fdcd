//! Dividing the requests in flight between the jobs that have some to make.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

pub const MAX_IN_FLIGHT: usize = 64;
/// Half, so that a job which comes later finds room at once.
pub const LARGEST_SHARE: usize = MAX_IN_FLIGHT / 2;
/// A job of two replicas still needs only one round trip.
const SMALLEST_SHARE: usize = 4;

#[derive(Default)]
pub struct Shares {
    /// Each job that is at work holds a clone.
    token: Arc<()>,
}

impl Shares {
    /// Makes one job's requests, fewer at a time while other jobs are making theirs.
    pub async fn run<F: Future, C: Default + Extend<F::Output>>(
        &self,
        mut requests: impl Iterator<Item = F>,
    ) -> C {
        let (token, mut running) = (self.token.clone(), FuturesUnordered::new());
        let mut answers = C::default();
        loop {
            let jobs = Arc::strong_count(&token) - 1;
            let share = (MAX_IN_FLIGHT / jobs).clamp(SMALLEST_SHARE, LARGEST_SHARE);
            running.extend(requests.by_ref().take(share.saturating_sub(running.len())));
            let Some(answer) = running.next().await else { return answers };
            answers.extend([answer]);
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
    async fn a_large_job_gives_way_while_others_work_and_then_speeds_up_again() {
        let (shares, replies, begun) = (Shares::default(), Semaphore::new(0), Cell::new(0));
        let request = async |_| {
            begun.set(begun.get() + 1);
            replies.acquire().await.unwrap().forget();
        };
        let mut large = Box::pin(shares.run::<_, Vec<()>>((0..100).map(request)));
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

        let other = |_| Box::pin(shares.run::<_, ()>([std::future::pending::<()>()].into_iter()));
        let mut others = futures::future::join_all((0..7).map(other));
        assert!(poll!(&mut others).is_pending());
        assert_eq!(in_flight_after(30).await, 8);

        drop(others);
        assert_eq!(in_flight_after(1).await, 32);
        replies.add_permits(100);
        assert_eq!(large.await.len(), 100);
    }
}
