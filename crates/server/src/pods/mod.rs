//! A job's present pods, read from Kubernetes and remembered for a moment.

mod list;
mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slipway_kinds::Kind;
use slipway_runtime::Context;
use tokio::sync::OnceCell;

use self::list::PodLister;
pub use self::view::{ContainerRun, JobPod};
use crate::caller_client::fits_namespace_name;
use crate::jobs::JobRequest;
use crate::problem::{Failure, Result};

/// A list is remembered for this long, and for longer the more pods it took. So however many pages
/// show a job, it costs the API server about 200 pods a second.
const MIN_LIFETIME: Duration = Duration::from_millis(500);
const LIFETIME_PER_POD: Duration = Duration::from_millis(5);
const MAX_LIFETIME: Duration = Duration::from_secs(30);

struct Listed {
    pods: Arc<[JobPod]>,
    expires_at: Instant,
}

pub struct PodFinder {
    context: Context,
    build_namespace: Option<String>,
    /// By the job's UID. Concurrent readers of one job share one list.
    lists: Mutex<HashMap<String, Arc<OnceCell<Listed>>>>,
}

pub struct FoundPods {
    pub pods: Arc<[JobPod]>,
    pub namespace: String,
    /// It may read their logs if the caller may read the job's.
    pub client: kube::Client,
}

impl PodFinder {
    pub fn new(context: &Context, build_namespace: Option<String>) -> Self {
        Self { context: context.clone(), build_namespace, lists: Mutex::default() }
    }

    /// The namespace in which the job's pods run.
    pub fn namespace<'a>(&'a self, request: &'a JobRequest) -> &'a str {
        self.build_namespace_of(request).unwrap_or(&request.job().namespace)
    }

    fn build_namespace_of(&self, request: &JobRequest) -> Option<&str> {
        self.build_namespace.as_deref().filter(|_| Kind::of(request.job()) == Kind::BentoRequest)
    }

    /// Fails with 403 unless the caller may list pods in the job's namespace.
    pub async fn find(&self, request: &JobRequest) -> Result<FoundPods> {
        let JobRequest { caller, record, .. } = request;
        let detail = "Authentication is off, so this server has no token to read pods with.";
        let callers = caller.client()?.ok_or_else(|| Failure::forbidden(detail))?;
        // The list may be one that another reader's token fetched.
        if !caller.may_list_pods(record).await? {
            let detail = format!("{} may not list pods in {}.", caller.name, record.job.namespace);
            return Err(Failure::forbidden(detail));
        }
        // Tenants have no rights in the build namespace, so there the server reads for them.
        let in_build_namespace = self.build_namespace_of(request).is_some();
        let client = match in_build_namespace {
            true => self.context.kube().await.map_err(Failure::unavailable)?,
            false => callers.0,
        };
        let namespace = self.namespace(request);
        let load = async || {
            let lister = PodLister { request, client: &client, namespace, in_build_namespace };
            let (pods, read) = match fits_namespace_name(namespace) {
                true => lister.list().await?,
                false => Default::default(),
            };
            let lifetime = (MIN_LIFETIME + LIFETIME_PER_POD * read).min(MAX_LIFETIME);
            Result::Ok(Listed { pods: pods.into(), expires_at: Instant::now() + lifetime })
        };
        let pods = self.slot(&record.job.uid).get_or_try_init(load).await?.pods.clone();
        Ok(FoundPods { pods, namespace: namespace.to_owned(), client })
    }

    fn slot(&self, uid: &str) -> Arc<OnceCell<Listed>> {
        let now = Instant::now();
        let mut lists = self.lists.lock();
        lists.retain(|_, slot| match slot.get() {
            Some(listed) => now < listed.expires_at,
            None => Arc::strong_count(slot) > 1,
        });
        lists.entry(uid.to_owned()).or_default().clone()
    }
}
