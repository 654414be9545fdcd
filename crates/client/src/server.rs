//! History, through the Slipway server's REST API.

use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Method, StatusCode};
use jiff::Timestamp;
use reqwest::{RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use slipway_kinds::run::Run;
use slipway_messages::lineage::{BuildRun, Lineage};
use slipway_messages::progress::Progress;
use slipway_messages::replicas::Replica;
use slipway_messages::rest::{Log, Problem, Rights, Sort, Submitted};
use slipway_messages::stats::{Stats, StatsQuery};

use crate::{
    Attempt, BadNode, Credentials, Error, Event, Job, Page, Phase, Queue, Usage, UsageQuery,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Three intervals between the keep-alives that the server sends on an idle stream.
const READ_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_BODY_BYTES: usize = 256 << 20;
const MAX_PAGE_SIZE: &str = "1000";

/// The Slipway server. It shows a caller the jobs that Kubernetes' RBAC lets them read.
#[derive(Clone, Debug)]
pub struct Server {
    http: reqwest::Client,
    url: Url,
    credentials: Credentials,
}

/// Which jobs to list. The default is all of them.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct JobFilter {
    /// Needed unless the caller may list jobs in all namespaces.
    pub namespace: Option<String>,
    /// As kubectl takes it: `PyTorchJob`, or `pytorchjobs.kubeflow.org`.
    pub kind: Option<String>,
    /// The job's exact name.
    pub name: Option<String>,
    /// Any part of its name, in any case.
    pub search: Option<String>,
    /// The phase that the job is in now.
    pub phase: Option<Phase>,
    /// As kubectl's `-l` takes it.
    pub label_selector: Option<String>,
    /// The queue that the job is under.
    pub queue: Option<String>,
    /// Created at this time or later.
    pub created_after: Option<Timestamp>,
    /// Created before this time.
    pub created_before: Option<Timestamp>,
    /// The newest come first by default.
    pub sort: Option<Sort>,
    /// From 1 to 1,000; 100 by default.
    pub page_size: Option<u32>,
    /// The `next_page_token` of the page before.
    pub page_token: Option<String>,
}

/// Which of a job's logs to read. The default is all of them.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LogFilter {
    /// One role, such as `worker`, or one replica, such as `worker-1`.
    pub replica: Option<String>,
    /// The number of an attempt.
    pub attempt: Option<u32>,
    /// One pod, whose live log is read.
    pub pod: Option<String>,
    /// One container.
    pub container: Option<String>,
    #[serde(rename = "pageToken")]
    page_token: Option<String>,
}

impl Server {
    /// Makes no request. It installs ring as the process's TLS provider if there is none yet.
    pub fn new(url: &str, credentials: Credentials) -> Result<Self, Error> {
        let url = Url::parse(url).map_err(|_| Error::InvalidUrl)?;
        // The URL appears in errors, so it may hold no password.
        if !matches!(url.scheme(), "http" | "https") || url.password().is_some() {
            return Err(Error::InvalidUrl);
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but kube uses it")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut http = reqwest::Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        // A proxy cannot reach our loopback, and would only be shown the token.
        if matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            http = http.no_proxy();
        }
        let http = http.build().map_err(|error| unreachable(&url, error))?;
        Ok(Self { http, url, credentials })
    }

    /// One page of jobs, past and present.
    pub async fn jobs(&self, filter: &JobFilter) -> Result<Page<Job>, Error> {
        self.json(&["jobs"], filter).await
    }

    /// Counts, success rate and percentiles, by period and group.
    pub async fn stats(&self, query: &StatsQuery) -> Result<Stats, Error> {
        self.json(&["stats"], query).await
    }

    /// The start and the end of what a job's containers printed: what history kept, and what its pods hold.
    pub async fn logs(&self, uid: &str, filter: &LogFilter) -> Result<Vec<Log>, Error> {
        let (mut logs, mut filter) = (Vec::new(), filter.clone());
        loop {
            let page: Page<Log> = self.json(&["jobs", uid, "logs"], &filter).await?;
            logs.extend(page.items);
            filter.page_token = page.next_page_token;
            if filter.page_token.is_none() {
                return Ok(logs);
            }
        }
    }

    /// Creates a job from the manifest of another, which may be gone. Without a name it takes that
    /// one's, with a random ending if it is taken.
    pub async fn rerun(&self, uid: &str, name: Option<&str>) -> Result<Submitted, Error> {
        self.read(self.call(Method::POST, &["jobs", uid, "rerun"], &[("name", name)]).await?).await
    }

    /// Creates a job that runs a script from a snapshot of its folder.
    pub async fn run(&self, run: &Run) -> Result<Submitted, Error> {
        self.read(self.call_with(Method::POST, &["runs"], &(), Some(run)).await?).await
    }

    /// The snapshot that a job from `slipway run` ran, as a gzipped tar.
    pub async fn code(&self, uid: &str) -> Result<Vec<u8>, Error> {
        self.body(self.call(Method::GET, &["jobs", uid, "code"], &()).await?).await
    }

    /// The work itself, and then all that led to it.
    pub async fn lineage(&self, uid: &str) -> Result<Lineage, Error> {
        self.json(&["jobs", uid, "lineage"], &()).await
    }

    /// The build that made an image, and then all that led to it. `image` is a digest, or a name
    /// with a digest or a tag.
    pub async fn image_lineage(
        &self,
        image: &str,
        namespace: Option<&str>,
    ) -> Result<Lineage, Error> {
        self.json(&["lineage"], &[("image", Some(image)), ("namespace", namespace)]).await
    }

    /// A build's ended runs, newest first.
    pub async fn build_runs(&self, uid: &str) -> Result<Vec<BuildRun>, Error> {
        self.all_pages(&["jobs", uid, "runs"]).await
    }

    /// A job's pods as they are now, those in trouble first.
    pub async fn replicas(&self, uid: &str) -> Result<Vec<Replica>, Error> {
        self.all_pages(&["jobs", uid, "replicas"]).await
    }

    /// Up to 500 of a job's reports of its progress, oldest first.
    pub async fn progress(&self, uid: &str) -> Result<Vec<Progress>, Error> {
        Ok(self.json::<Page<Progress>>(&["jobs", uid, "progress"], &()).await?.items)
    }

    /// What the caller may do with a job.
    pub async fn rights(&self, uid: &str) -> Result<Rights, Error> {
        self.json(&["jobs", uid, "rights"], &()).await
    }

    /// Erases a job that is gone from history, for good. Usage and totals stay. It takes the right
    /// to `delete` `history.slipway.dev`.
    pub async fn erase(&self, uid: &str) -> Result<(), Error> {
        self.call(Method::DELETE, &["jobs", uid, "record"], &()).await.map(drop)
    }

    /// One job, if history has it and the caller may get it.
    pub async fn job(&self, uid: &str) -> Result<Option<Job>, Error> {
        match self.json(&["jobs", uid], &()).await {
            Err(Error::Refused { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// All of a job's events, oldest first.
    pub async fn job_events(&self, uid: &str) -> Result<Vec<Event>, Error> {
        self.all_pages(&["jobs", uid, "events"]).await
    }

    /// All the ended runs of a job's replicas, in the order that they ended.
    pub async fn attempts(&self, uid: &str) -> Result<Vec<Attempt>, Error> {
        let mut attempts: Vec<Attempt> = self.all_pages(&["jobs", uid, "attempts"]).await?;
        attempts.sort_by_key(|attempt| attempt.finished_at);
        Ok(attempts)
    }

    /// What was submitted, without its status. One too large to be kept whole is
    /// [`Error::Unreadable`].
    pub async fn manifest(&self, uid: &str) -> Result<serde_json::Value, Error> {
        self.json(&["jobs", uid, "manifest"], &()).await
    }

    /// The queues, with the waiting jobs of one namespace or of all.
    pub async fn queues(&self, namespace: Option<&str>) -> Result<Vec<Queue>, Error> {
        let query = [("namespace", namespace)];
        Ok(self.json::<Page<Queue>>(&["queues"], &query).await?.items)
    }

    /// The nodes with hardware faults, which name the jobs of one namespace or of all.
    pub async fn bad_nodes(&self, namespace: Option<&str>) -> Result<Vec<BadNode>, Error> {
        let query = [("namespace", namespace)];
        Ok(self.json::<Page<BadNode>>(&["nodes"], &query).await?.items)
    }

    /// The resource-hours that jobs have held.
    pub async fn usage(&self, query: &UsageQuery) -> Result<Vec<Usage>, Error> {
        Ok(self.json::<Page<Usage>>(&["usage"], query).await?.items)
    }

    async fn all_pages<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Vec<T>, Error> {
        let mut items = Vec::new();
        let mut token = None;
        loop {
            let mut query = vec![("pageSize", MAX_PAGE_SIZE)];
            query.extend(token.as_deref().map(|token| ("pageToken", token)));
            let page: Page<T> = self.json(path, &query).await?;
            items.extend(page.items);
            token = page.next_page_token;
            if token.is_none() {
                return Ok(items);
            }
        }
    }

    async fn json<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<T, Error> {
        self.read(self.call(Method::GET, path, query).await?).await
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T, Error> {
        let body = self.body(response).await?;
        serde_json::from_slice(&body).map_err(|error| Error::Unreadable(error.into()))
    }

    /// Sends a request to a path under `/api/v1`. Any status but success is an error.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<Response, Error> {
        self.call_with(method, path, query, None::<&()>).await
    }

    async fn call_with(
        &self,
        method: Method,
        path: &[&str],
        query: &impl Serialize,
        body: Option<&impl Serialize>,
    ) -> Result<Response, Error> {
        let mut url = self.url.clone();
        let segments = url.path_segments_mut().map_err(|()| Error::InvalidUrl);
        segments?.pop_if_empty().extend(["api", "v1"]).extend(path);
        let send = |token: Option<HeaderValue>| {
            let headers = token.into_iter().map(|token| (AUTHORIZATION, token)).collect();
            let request = self.http.request(method.clone(), url.clone()).query(query);
            body.into_iter().fold(request.headers(headers), RequestBuilder::json).send()
        };
        let token = self.credentials.header().await?;
        let mut response = send(token.clone()).await.map_err(|error| self.unreachable(error))?;
        if response.status() == StatusCode::UNAUTHORIZED && self.credentials.renew()? {
            let renewed = self.credentials.header().await?;
            response = send(renewed).await.map_err(|error| self.unreachable(error))?;
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED if token.is_none() => Err(Error::NoToken),
            status => Err(problem_error(status, &self.body(response).await?)),
        }
    }

    async fn body(&self, mut response: Response) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(error))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BODY_BYTES {
                return Err(Error::Unreadable("it is larger than 256 MiB".into()));
            }
        }
        Ok(body)
    }

    pub(crate) fn unreachable(&self, error: reqwest::Error) -> Error {
        unreachable(&self.url, error)
    }
}

/// Keeps the root cause alone; the layers above it only repeat that a request failed.
fn unreachable(url: &Url, error: reqwest::Error) -> Error {
    let mut cause: &dyn std::error::Error = &error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    Error::Unreachable { url: url.to_string(), source: cause.to_string().into() }
}

/// The error in an `application/problem+json` body. The status in the body takes precedence,
/// because the HTTP status of a stream is always 200.
pub(crate) fn problem_error(status: StatusCode, body: &[u8]) -> Error {
    let Ok(problem) = serde_json::from_slice::<Problem>(body) else {
        let detail = "it gave no reason, so a proxy or another service may have answered";
        return Error::Refused { status, detail: detail.to_owned() };
    };
    let status = StatusCode::from_u16(problem.status).unwrap_or(status);
    Error::Refused { status, detail: problem.detail }
}
