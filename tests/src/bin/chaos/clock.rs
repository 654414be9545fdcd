//! The clock that schedules work and faults. It slows down with the API server, so that a busy
//! machine makes a run longer instead of overloading the services.

use std::time::Duration;

use slipway_tests::RawApi;
use tokio::sync::watch;
use tokio::time::sleep;

const STEP: Duration = Duration::from_millis(400);

pub struct Clock(watch::Receiver<Duration>);

impl Clock {
    /// Each step waits for an answer from that API server.
    pub fn start(api: RawApi) -> Self {
        let (clock, now) = watch::channel(Duration::ZERO);
        tokio::spawn(async move {
            while !clock.is_closed() {
                if api.get("/api/v1/namespaces/default").await.is_ok() {
                    clock.send_modify(|now| *now += STEP);
                }
                sleep(STEP).await;
            }
        });
        Self(now)
    }

    pub async fn sleep_until(&self, time: Duration) {
        self.0.clone().wait_for(|now| *now >= time).await.expect("it runs while it is held");
    }
}
