//! Ray's REST API for jobs.

use std::time::Duration;

use http::{Method, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use slipway_messages::rest::Log;
use slipway_reconcile::journal;
use slipway_resources::ray::{RayJobState, label};

use super::serve::DashboardClient;
use super::transport::{HeadError, Request};
use crate::observe::{NodeLiveness, RayJobDetails};

const JOBS: &str = "/api/jobs/";
/// Ray waits up to ten seconds for an agent to take the job.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_NAME_BYTES: usize = 128;
/// More than a [`Log`] keeps, so that it shows the cut.
const MAX_OUTPUT_BYTES: usize = 2 * Log::MAX_BYTES;

#[derive(Deserialize)]
struct Job {
    status: RayJobState,
    message: Option<String>,
    error_type: Option<String>,
    start_time: Option<i64>,
    end_time: Option<i64>,
    driver_exit_code: Option<i32>,
    driver_node_id: Option<String>,
    #[serde(default)]
    metadata: Value,
}

#[derive(Deserialize)]
struct Version {
    session_name: Option<String>,
}

impl DashboardClient<'_> {
    /// `None` if Ray says that it has no such job.
    pub async fn job(&self, id: &str) -> Result<Option<RayJobDetails>, HeadError> {
        let path = format!("{JOBS}{id}");
        let request = Request::get(self.port, &path, self.token.as_deref());
        let job: Job = match self.head.send(&request).await? {
            (status, body) if status.is_success() => self.parse(&request, &body)?,
            // The API server's proxy and Ray's own router answer 404 too, in other words.
            (StatusCode::NOT_FOUND, body) if body.ends_with(b"does not exist") => return Ok(None),
            (status, body) => return Err(self.head.status_error(&request, status, &body)),
        };
        let time = |millis: Option<i64>| Timestamp::from_millisecond(millis?).ok();
        let node = job.driver_node_id.filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        // A log that cannot be read must not hide the outcome.
        let log = match node.filter(|_| job.status.has_ended()) {
            Some(node) => self.log(id, &node).await.ok().filter(|log| !log.trim().is_empty()),
            None => None,
        };
        let message = job.message.filter(|_| job.status == RayJobState::Failed);
        Ok(Some(RayJobDetails {
            state: job.status,
            job_uid: job.metadata[label::JOB_UID]
                .as_str()
                .map(|uid| journal::head(uid, MAX_NAME_BYTES)),
            submitted_at: time(job.start_time).unwrap_or_default(),
            ended_at: time(job.end_time),
            exit_code: job.driver_exit_code,
            error_type: journal::head(&job.error_type.unwrap_or_default(), MAX_NAME_BYTES),
            output: journal::tail(&log.or(message).unwrap_or_default(), MAX_OUTPUT_BYTES),
            nodes: NodeLiveness::Alive,
        }))
    }

    /// The name of this start of Ray, which a head with GCS fault tolerance passes on to the next.
    /// An old Ray gives none, and its container's run stands in.
    pub async fn session(&self) -> Result<String, HeadError> {
        let request = Request::get(self.port, "/api/version", self.token.as_deref());
        let version: Version = self.parse(&request, &self.head.fetch(&request).await?)?;
        let pod = self.head.pod;
        let name = version.session_name.map(|name| journal::head(&name, MAX_NAME_BYTES));
        Ok(name.unwrap_or_else(|| format!("{}/{}", pod.meta.uid, pod.restarts)))
    }

    /// Returns Ray's reason if it refuses the job.
    pub async fn submit(&self, submission: &Value) -> Result<Option<String>, HeadError> {
        let get = Request::get(self.port, JOBS, self.token.as_deref());
        let body = submission.to_string();
        let request = Request { method: Method::POST, body, timeout: SUBMIT_TIMEOUT, ..get };
        let (status, body) = self.head.send(&request).await?;
        let text = String::from_utf8_lossy(&body);
        // The dashboard passes on its agent's refusal as a failure of its own.
        if status == StatusCode::BAD_REQUEST || text.contains("failed with status code 400") {
            let last_line = text.lines().rfind(|line| line.contains(char::is_alphabetic));
            return Ok(Some(journal::head(last_line.unwrap_or_default().trim(), 1024)));
        }
        match status.is_success() {
            true => Ok(None),
            false => Err(self.head.status_error(&request, status, &body)),
        }
    }

    pub async fn stop(&self, id: &str) -> Result<(), HeadError> {
        let path = format!("{JOBS}{id}/stop");
        let get = Request::get(self.port, &path, self.token.as_deref());
        self.head.fetch(&Request { method: Method::POST, ..get }).await.map(drop)
    }

    /// The end of the entrypoint's log. The job's own route would have Ray read all of it.
    async fn log(&self, id: &str, node: &str) -> Result<String, HeadError> {
        let lines = Log::MAX_LINES + 1;
        let path = format!("/api/v0/logs/file?submission_id={id}&node_id={node}&lines={lines}");
        let body = self.head.fetch(&Request::get(self.port, &path, self.token.as_deref())).await?;
        Ok(String::from_utf8_lossy(&body[body.len().saturating_sub(MAX_OUTPUT_BYTES)..]).into())
    }

    pub(super) fn parse<'a, T: Deserialize<'a>>(
        &self,
        request: &Request,
        body: &'a [u8],
    ) -> Result<T, HeadError> {
        serde_json::from_slice(body)
            .map_err(|error| self.head.error(request, &format!("its answer is not Ray's: {error}")))
    }
}
