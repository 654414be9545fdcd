//! The endpoint at which a TrainJob's pods report their progress, in Kubeflow Trainer's protocol.
//!
//! It shares the webhook's listener and certificate. Every replica serves it, and it needs neither
//! NATS nor Postgres.

mod body;
mod caller;
mod rate;
mod refusal;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, header};
use axum::routing::post;
use axum::{Json, Router};
use kube::core::ApiResource;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_frameworks::trainer::progress;
use slipway_reconcile::{Key, Kube, Meta, Objects, RawObject};
use slipway_resources::kinds::{Framework, Group, JobKind};
use slipway_resources::training::trainer::TrainerStatus;
use slipway_runtime::{Context, bearer_token};
use tokio::sync::Semaphore;

use self::rate::RateLimiter;
use self::refusal::Refusal;

/// How many reports may have a request at the API server at once. Anyone can cause a TokenReview.
const MAX_IN_FLIGHT: usize = 8;
/// The SDK gives up after five seconds.
const TIMEOUT: Duration = Duration::from_secs(5);

struct Endpoint {
    kube: Kube,
    train_jobs: ApiResource,
    turns: Semaphore,
    limiter: RateLimiter,
}

pub async fn router(context: &Context) -> anyhow::Result<Router> {
    let kind = JobKind { group: Group::Trainer, framework: Framework::FromRuntime };
    let endpoint = Endpoint {
        kube: Kube::for_service(context, MAX_IN_FLIGHT).await?,
        train_jobs: kind.api_resource(),
        turns: Semaphore::new(MAX_IN_FLIGHT),
        limiter: RateLimiter::default(),
    };
    let route = progress::path("{namespace}", "{name}");
    Ok(Router::new().route(&route, post(report)).with_state(Arc::new(endpoint)))
}

/// Answers with what was stored.
async fn report(
    State(endpoint): State<Arc<Endpoint>>,
    Path((namespace, name)): Path<(String, String)>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>, Refusal> {
    let key = Key { namespace, name };
    let authorization = headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let token = authorization.and_then(bearer_token).filter(|token| !token.is_empty());
    let token = token.ok_or(Refusal::NoToken)?;
    let store = async {
        // The SDK sends a refused report again at once, so this check, which is free, comes first.
        let status = body::read(body).await?;
        endpoint.store(&key, token, &status).await?;
        Ok(Json(json!({"trainerStatus": status})))
    };
    tokio::time::timeout(TIMEOUT, store).await.unwrap_or(Err(Refusal::TimedOut))
}

impl Endpoint {
    async fn store(&self, key: &Key, token: &str, status: &TrainerStatus) -> Result<(), Refusal> {
        if !self.serves(key) {
            return Err(Refusal::NotServed);
        }
        let _turn = self.turns.acquire().await;
        self.limiter.check(key, Instant::now())?;
        let owner = caller::owner_of_pod(&self.kube, key, token).await?;
        let jobs = self.kube.objects(&self.train_jobs, &key.namespace);
        let mut job = Job::read(&jobs, key, &owner).await?;
        // Only now, so that nobody else can use up the job's allowance.
        self.limiter.take(key, Instant::now())?;
        loop {
            if job.has_ended {
                return Err(Refusal::Ended);
            }
            match jobs.merge_status(&job.meta, json!({"trainerStatus": patch(status)})).await {
                Err(error) if error.is_stale() => job = Job::read(&jobs, key, &owner).await?,
                written => return Ok(written?),
            }
        }
    }

    /// Both names go into the paths of our own requests.
    fn serves(&self, Key { namespace, name }: &Key) -> bool {
        let is_name = |text: &str| {
            text.len() <= 253
                && text.starts_with(|first: char| first.is_ascii_alphanumeric())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        };
        let is_in_scope = |scope: &String| scope.is_empty() || scope == namespace;
        is_name(namespace) && is_name(name) && self.kube.scopes().iter().any(is_in_scope)
    }
}

/// A merge patch that also removes what the last report had and this one lacks.
fn patch(status: &TrainerStatus) -> Value {
    json!({
        "lastUpdatedTime": status.last_updated_time,
        "progressPercentage": status.progress_percentage,
        "estimatedRemainingSeconds": status.estimated_remaining_seconds,
        "metrics": Some(&status.metrics).filter(|metrics| !metrics.is_empty()),
    })
}

struct Job {
    meta: Meta,
    has_ended: bool,
}

#[derive(Default, Deserialize)]
struct Conditions {
    #[serde(default)]
    conditions: Vec<Value>,
}

impl Job {
    /// Reads the job afresh, if it is the one with the UID `owner`.
    async fn read(jobs: &Objects<'_>, key: &Key, owner: &str) -> Result<Self, Refusal> {
        let job = jobs.get::<RawObject<IgnoredAny, Conditions>>(&key.name).await?;
        let job = job.filter(|job| job.meta().uid == owner).ok_or(Refusal::NotItsPod)?;
        let is_end = |it: &Value| {
            matches!(it["type"].as_str(), Some("Complete" | "Failed")) && it["status"] == "True"
        };
        let meta = job.meta();
        Ok(Self { has_ended: meta.deleting || job.status.conditions.iter().any(is_end), meta })
    }
}
