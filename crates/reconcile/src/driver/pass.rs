//! One pass: observe, plan, confirm, report, act.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use slipway_resources::lifecycle::Attempt;

use super::plan::Plan;
use super::reconciler::{Pass, Reconciler, Work};
use crate::{ApiError, KubeEvent, View};

/// When to try again if the cache is stale. The watch normally enqueues the object sooner.
const STALE_CACHE_RETRY: Duration = Duration::from_secs(1);

type Status<R> = <<R as Reconciler>::Object as View>::Status;

/// What a pass needs of the API server, the bus and the clock. Simulations supply their own.
pub trait Backend<R: Reconciler>: Sync {
    fn now(&self) -> Timestamp;

    /// The object's `resourceVersion` from an uncached read, unless it is gone.
    fn latest_version(
        &self,
        pass: &Pass<R>,
    ) -> impl Future<Output = Result<Option<u64>, ApiError>> + Send;

    /// Returns the written object, or `None` if the pass's object has changed or gone.
    fn write_status(
        &self,
        pass: &Pass<R>,
        status: &Status<R>,
    ) -> impl Future<Output = Result<Option<Arc<R::Object>>, ApiError>> + Send;

    /// Sets the `SetAside` condition, or removes it if there is no reason for it.
    fn set_aside(
        &self,
        pass: &Pass<R>,
        why: Option<&str>,
    ) -> impl Future<Output = Result<(), ApiError>> + Send;

    fn record(&self, pass: &Pass<R>, event: KubeEvent);

    fn report(&self, pass: &Pass<R>, observation: &R::Observation, ended: &[Attempt]);
}

/// Returns how soon to run another pass, which is zero if this one has acted.
pub async fn reconcile<R: Reconciler>(
    reconciler: &R,
    backend: &impl Backend<R>,
    pass: &mut Pass<'_, R>,
) -> anyhow::Result<Option<Duration>> {
    // A deletion must finish whatever the object holds.
    let may_set_aside = !pass.object.meta().deleting;
    if may_set_aside && let Some(why) = pass.object.meta().unreadable.clone() {
        return set_aside(backend, pass, Some(&why)).await;
    }
    let observation = reconciler.observe(pass).await?;
    let unreadable = reconciler.unreadable(pass, &observation);
    if may_set_aside && (unreadable.is_some() || pass.object.is_set_aside()) {
        return set_aside(backend, pass, unreadable.as_deref()).await;
    }

    let mut plan = reconciler.plan(pass, &observation, backend.now());
    let Some(confirmed) = confirm(reconciler, backend, pass, &mut plan).await? else {
        return Ok(Some(STALE_CACHE_RETRY));
    };
    let before = std::mem::replace(&mut pass.object, confirmed);
    if R::Object::has_record(&plan.status) && !R::Object::has_record(pass.object.status()) {
        reconciler.on_record_pruned(pass, &mut plan)?;
    }
    plan.events.drain(..).for_each(|event| backend.record(pass, event));
    reconciler.on_confirmed(pass, &before, &observation, &mut plan);
    if pass.object.meta().unreadable.is_none() {
        backend.report(pass, &observation, &plan.ended);
    }

    let has_actions = !plan.actions.is_empty();
    if has_actions {
        reconciler.act(pass, &observation, plan.actions).await?;
    }
    let until = |time: Timestamp| time.duration_since(backend.now()).try_into().unwrap_or_default();
    Ok(if has_actions { Some(Duration::ZERO) } else { plan.requeue.map(until) })
}

async fn set_aside<R: Reconciler>(
    backend: &impl Backend<R>,
    pass: &mut Pass<'_, R>,
    why: Option<&str>,
) -> anyhow::Result<Option<Duration>> {
    *pass.state = R::State::default();
    backend.set_aside(pass, why).await?;
    Ok(None)
}

/// Proves that the plan was made from the latest version of the object: by writing its status on
/// that condition, or else by an uncached read. Returns `None` if the plan is out of date.
async fn confirm<R: Reconciler>(
    reconciler: &R,
    backend: &impl Backend<R>,
    pass: &Pass<'_, R>,
    plan: &mut Plan<Status<R>, R::Action>,
) -> anyhow::Result<Option<Arc<R::Object>>> {
    if plan.status == *pass.object.status() {
        plan.events.clear();
        let is_confirmed = plan.actions.iter().all(R::is_safe_when_stale)
            || backend.latest_version(pass).await? == Some(pass.object.meta().version);
        return Ok(is_confirmed.then(|| pass.object.clone()));
    }
    // A pod that the cache lacks may still exist, and its quota must not be released.
    if let Some(max) = plan.max_unfinished_pods
        && reconciler.unfinished_pods(pass).await? > max
    {
        return Ok(None);
    }
    let written = backend.write_status(pass, &plan.status).await;
    // The object is too large for etcd, or an admission policy denies the write.
    if let Err(error) = &written
        && matches!(error.code(), Some(400 | 403 | 413 | 422 | 500))
    {
        let message = format!("The job waits, as its status cannot be written: {error}");
        backend.record(pass, KubeEvent::warning("StatusRefused", message));
    }
    Ok(written?)
}
