//! Times each kind of read, over HTTP.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use slipway_tests::bench::{Scorecard, percentile};
use sqlx::PgPool;

use crate::TEAM;

const WARM_UPS: usize = 3;

/// A name, and the paths that are requested together.
pub type Case = (String, Vec<String>);

pub struct Readers {
    http: reqwest::Client,
    url: String,
    administrator: String,
    tenant: String,
}

pub struct Timing {
    name: String,
    median: Duration,
    p95: Duration,
}

impl Readers {
    pub fn new(url: &str, administrator: &str, tenant: &str) -> Result<Self> {
        let http = slipway_tests::http();
        Ok(Self {
            http,
            url: url.into(),
            administrator: administrator.into(),
            tenant: tenant.into(),
        })
    }

    pub async fn cases(&self, database: &PgPool) -> Result<Vec<Case>> {
        let ago = |days: i64| Timestamp::now() - SignedDuration::from_hours(24 * days);
        let failed = "SELECT uid FROM jobs WHERE phase = 'Failed' ORDER BY created_at LIMIT 1";
        let uid: String = sqlx::query_scalar(failed).fetch_one(database).await?;
        let deep = self.get(&format!("jobs?createdBefore={}&pageSize=1", ago(80))).await?;
        let deep: Value = serde_json::from_slice(&deep)?;
        let deep = deep["nextPageToken"].as_str().context("there is no deep page")?;
        let own = format!("namespace={TEAM}");

        let lists = [
            "sort=newest",
            "sort=oldest",
            "sort=name",
            "sort=finished",
            "kind=MPIJob",
            "phase=Failed",
            "phase=Running",
            "queue=queue-1",
            "name=model-7-2",
            "labelSelector=app=app-4",
            "labelSelector=sweep=sweep-2",
            "labelSelector=sweep",
            "labelSelector=app in (app-1,app-2)",
            "labelSelector=app=app-4,sweep=sweep-2",
            "labelSelector=absent",
            &own,
            &format!("{own}&phase=Failed"),
            &format!("{own}&kind=MPIJob"),
            &format!("{own}&sort=name"),
            &format!("{own}&labelSelector=app=app-4"),
        ];
        let mut cases = Vec::from_iter(
            lists.map(|query| (format!("jobs?{query}"), vec![format!("jobs?{query}")])),
        );
        let overview = |scope: &str, period: &str, days| {
            // As the dashboard asks: from the start of a period.
            let step = if period == "hour" { 3600 } else { 86_400 };
            let from = Timestamp::UNIX_EPOCH
                + SignedDuration::from_secs((ago(days).as_second() / step + 1) * step);
            vec![
                format!("stats?{scope}&period={period}&from={from}"),
                format!("usage?{scope}&groupBy=namespace&period=day&from={from}"),
                format!("jobs?{scope}&phase=Running&pageSize=6"),
                format!("jobs?{scope}&phase=Failed&sort=finished&pageSize=6"),
            ]
        };
        let named = [
            (
                "a week, two months ago",
                vec![format!("jobs?createdAfter={}&createdBefore={}", ago(67), ago(60))],
            ),
            ("a page 80 days deep", vec![format!("jobs?pageToken={deep}")]),
            (
                "one job",
                ["", "/events", "/attempts"].map(|part| format!("jobs/{uid}{part}")).to_vec(),
            ),
            ("the overview of a day", overview("", "hour", 1)),
            ("the overview of a month", overview("", "day", 30)),
            ("a tenant's overview of a month", overview(&own, "day", 30)),
            ("a month's totals by namespace", vec!["stats?groupBy=namespace".to_owned()]),
        ];
        cases.extend(named.map(|(name, paths)| (name.to_owned(), paths)));
        Ok(cases)
    }

    pub async fn time(&self, cases: Vec<Case>, samples: usize) -> Result<Vec<Timing>> {
        // Interleaved, so that a busy moment affects all cases alike.
        let mut taken = vec![Vec::new(); cases.len()];
        for _ in 0..WARM_UPS + samples {
            for ((_, paths), taken) in cases.iter().zip(&mut taken) {
                let started = Instant::now();
                try_join_all(paths.iter().map(|path| self.get(path))).await?;
                taken.push(started.elapsed());
            }
        }
        let timing = |((name, _), taken): ((String, _), Vec<Duration>)| {
            let [median, p95] = [50, 95].map(|percent| percentile(&taken[WARM_UPS..], percent));
            Timing { name, median, p95 }
        };
        Ok(cases.into_iter().zip(taken).map(timing).collect())
    }

    /// Paths that name the tenant's namespace are requested as the tenant.
    async fn get(&self, path: &str) -> Result<Vec<u8>> {
        let token = if path.contains(TEAM) { &self.tenant } else { &self.administrator };
        let request = self.http.get(format!("{}/api/v1/{path}", self.url)).bearer_auth(token);
        let reply = request.send().await?;
        let status = reply.status();
        let body = reply.bytes().await?;
        ensure!(status.is_success(), "{path}: {}", String::from_utf8_lossy(&body));
        let is_empty = body.starts_with(br#"{"items":[]"#);
        ensure!(
            !is_empty
                || path.ends_with("absent")
                || path.contains("search=")
                || slipway_tests::bench::is_quick(),
            "{path} finds nothing"
        );
        Ok(body.into())
    }
}

pub fn compare(small: &[Timing], large: &[Timing], card: &mut Scorecard) {
    let milliseconds = |time: Duration| time.as_secs_f64() * 1000.0;
    for (small, large) in small.iter().zip(large) {
        let [before, after, p95] = [small.median, large.median, large.p95].map(milliseconds);
        let what = format!(
            "{}: median {before:.1} then {after:.1} ms, p95 {p95:.1} ms; ratio",
            large.name
        );
        card.at_most(&what, after / before, 2.0);
        if large.name.contains("overview") || large.name.contains("totals") {
            card.at_most(&format!("{}: milliseconds at p95", large.name), p95, 50.0);
        }
    }
}
