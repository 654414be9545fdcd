//! Ray's job API and the submitters, for the stand-in. It records each run of an entrypoint.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use super::stand_in::Head;

/// An entrypoint that takes this long, and exits with 3 the first so many times that it gets there.
pub fn entrypoint(name: &str, duration: Duration, failures: u32) -> String {
    format!("work {name} {} {failures}", duration.as_millis())
}

#[derive(Clone, Debug, Serialize)]
pub struct EntrypointRun {
    /// The name that [`entrypoint`] was given.
    pub name: String,
    pub id: String,
    pub cluster: String,
    pub since: Timestamp,
    pub end: Option<(Timestamp, RunEnd)>,
    /// The start of Ray that took it.
    session: String,
    due: Timestamp,
    failures: usize,
}

/// Why an entrypoint really ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RunEnd {
    Finished,
    Crashed,
    Stopped,
    /// It crashed because a worker went.
    LostWorker,
    LostHead,
}

/// Every run on any head, oldest first.
#[derive(Clone, Default)]
pub(super) struct Runs(Arc<Mutex<Vec<EntrypointRun>>>);

impl EntrypointRun {
    pub fn ended(&self, cause: RunEnd) -> bool {
        self.end.is_some_and(|(_, how)| how == cause)
    }
}

impl Runs {
    /// Ends the runs that are due, and then lends them all.
    pub fn with<T>(&self, use_them: impl FnOnce(&mut Vec<EntrypointRun>) -> T) -> T {
        let mut runs = self.0.lock();
        for position in 0..runs.len() {
            let run = &runs[position];
            if run.end.is_none() && run.due <= Timestamp::now() {
                let crashes =
                    runs.iter().filter(|it| it.name == run.name && it.ended(RunEnd::Crashed));
                let cause =
                    if crashes.count() < run.failures { RunEnd::Crashed } else { RunEnd::Finished };
                runs[position].end = Some((runs[position].due, cause));
            }
        }
        use_them(&mut runs)
    }

    pub fn end(&self, cause: RunEnd, matches: impl Fn(&EntrypointRun) -> bool) {
        self.with(|runs| {
            let running = runs.iter_mut().filter(|run| run.end.is_none() && matches(run));
            running.for_each(|run| run.end = Some((Timestamp::now(), cause)));
        });
    }
}

impl Head {
    /// Like Ray, it refuses an id that it has.
    pub(super) fn submit(&self, id: &str, entrypoint: &str) -> Result<(), String> {
        let session = self.session.lock().clone().ok_or("the head is down")?;
        let ["work", name, millis, failures] = Vec::from_iter(entrypoint.split(' '))[..] else {
            return Err(format!("ValueError: cannot run {entrypoint}"));
        };
        self.runs.with(|runs| {
            if runs.iter().any(|run| run.session == session && run.id == id) {
                return Err(format!("ValueError: Job with submission_id {id} already exists."));
            }
            let since = Timestamp::now();
            runs.push(EntrypointRun {
                name: name.to_owned(),
                id: id.to_owned(),
                cluster: self.cluster.clone(),
                since,
                end: None,
                session,
                due: since + SignedDuration::from_millis(millis.parse().expect("a number")),
                failures: failures.parse().expect("a number"),
            });
            Ok(())
        })
    }

    pub(super) fn run(&self, id: &str) -> Option<EntrypointRun> {
        let session = self.session.lock().clone()?;
        self.runs.with(|runs| runs.iter().find(|it| it.session == session && it.id == id).cloned())
    }

    /// Ends this start of Ray, with all that it runs and remembers.
    pub(super) fn replace_session(&self, next: Option<String>) {
        let last = std::mem::replace(&mut *self.session.lock(), next);
        self.runs.end(RunEnd::LostHead, |run| Some(&run.session) == last.as_ref());
    }

    /// Does what a submitter's script says, and returns its exit code.
    pub(super) async fn run_script(&self, id: &str, script: &str) -> i32 {
        let submission = script.lines().find(|line| line.starts_with("ray job submit"));
        let entrypoint = submission.and_then(|line| line.split_once(" -- "));
        if entrypoint.is_some_and(|(_, entrypoint)| self.submit(id, entrypoint).is_err()) {
            return 1;
        }
        loop {
            match self.run(id) {
                None => return 1,
                Some(run) if run.end.is_some() => return 0,
                Some(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn admit(&self, headers: &HeaderMap) -> Result<String, Refusal> {
        self.authorize(headers).map_err(|status| (status, String::new()))?;
        self.until_not_hung().await;
        self.session.lock().clone().ok_or((StatusCode::SERVICE_UNAVAILABLE, String::new()))
    }

    fn found(&self, id: &str) -> Result<EntrypointRun, Refusal> {
        self.run(id).ok_or_else(|| (StatusCode::NOT_FOUND, format!("Job {id} does not exist")))
    }
}

type Refusal = (StatusCode, String);
type Answer = Result<Json<Value>, Refusal>;

pub(super) fn routes() -> Router<Arc<Head>> {
    Router::new()
        .route("/api/version", get(version))
        .route("/api/jobs/", post(submit))
        .route("/api/jobs/{id}", get(details))
        .route("/api/jobs/{id}/stop", post(stop))
        .route("/api/v0/logs/file", get(log))
}

async fn version(State(head): State<Arc<Head>>, headers: HeaderMap) -> Answer {
    Ok(Json(json!({"session_name": head.admit(&headers).await?})))
}

async fn submit(
    State(head): State<Arc<Head>>,
    headers: HeaderMap,
    Json(job): Json<Value>,
) -> Answer {
    head.admit(&headers).await?;
    let [id, entrypoint] =
        ["submission_id", "entrypoint"].map(|it| job[it].as_str().unwrap_or_default());
    head.submit(id, entrypoint).map_err(|why| (StatusCode::BAD_REQUEST, why))?;
    Ok(Json(json!({"submission_id": id})))
}

async fn details(
    State(head): State<Arc<Head>>,
    headers: HeaderMap,
    Path(id): Path<String>,
) -> Answer {
    head.admit(&headers).await?;
    let run = head.found(&id)?;
    let (status, code) = match run.end.map(|(_, cause)| cause) {
        None => ("RUNNING", None),
        Some(RunEnd::Finished) => ("SUCCEEDED", Some(0)),
        Some(RunEnd::Stopped) => ("STOPPED", None),
        Some(RunEnd::Crashed) => ("FAILED", Some(3)),
        Some(RunEnd::LostWorker | RunEnd::LostHead) => ("FAILED", Some(1)),
    };
    Ok(Json(json!({
        "status": status,
        "message": format!("Job entrypoint command failed, last available logs:\n{}", output(&run)),
        "driver_exit_code": code,
        "driver_node_id": "0a",
        "start_time": run.since.as_millisecond(),
        "end_time": run.end.map(|(at, _)| at.as_millisecond()),
    })))
}

async fn stop(State(head): State<Arc<Head>>, headers: HeaderMap, Path(id): Path<String>) -> Answer {
    head.admit(&headers).await?;
    let session = head.found(&id)?.session;
    head.runs.end(RunEnd::Stopped, |run| run.session == session && run.id == id);
    Ok(Json(json!({"stopped": true})))
}

async fn log(
    State(head): State<Arc<Head>>,
    headers: HeaderMap,
    Query(query): Query<HashMap<String, String>>,
) -> Result<String, Refusal> {
    head.admit(&headers).await?;
    Ok(output(&head.found(&query["submission_id"])?))
}

fn output(run: &EntrypointRun) -> String {
    format!("{} printed this: {:?}\n", run.name, run.end.map(|(_, cause)| cause))
}
