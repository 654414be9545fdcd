//! What led to an image or a service, and the runs of a build.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::{SignedDuration, Timestamp};
use slipway_kinds::Kind;
use slipway_messages::lineage::{BuildRun, IMAGE, Lineage, LineageQuery, LineageStep, Predecessor};
use slipway_messages::rest::Page;
use slipway_store::{Filter, ImageRef, Record, RowPage, Store, Visible};

use crate::Server;
use crate::access::Caller;
use crate::filter::JobSelection;
use crate::jobs::{JobPath, JobRequest, withhold_output_unless};
use crate::paging::{Paging, page};
use crate::problem::{Failure, Query, Result};

const MAX_STEPS: usize = 32;
const MAX_RUNS_SEARCHED: u32 = 100;

/// Work, and for a build the run that made the image.
type Step = (Record, Option<BuildRun>);

enum Link {
    /// Nothing came before.
    Origin,
    /// To work that the reader may not see, or that history no longer has.
    Hidden,
    To(Box<Step>),
}

/// What led to a job, a build or a service. The first step is the work itself.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/lineage", tag = "lineage", params(JobPath),
    responses((status = OK, description = "The chain", body = Lineage), Failure))]
pub async fn get_lineage(request: JobRequest) -> Result<Json<Lineage>> {
    let JobRequest { server, caller, record } = request;
    let tracer = Tracer { store: &server.store, caller: &caller };
    Ok(Json(tracer.trace(tracer.with_run(record, None).await?).await?))
}

/// What led to an image. The first step is the build that made it, of those that you may list.
#[utoipa::path(get, path = "/api/v1/lineage", tag = "lineage", params(LineageQuery),
    responses((status = OK, description = "The chain", body = Lineage), Failure))]
pub async fn get_image_lineage(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(LineageQuery { image, namespace }): Query<LineageQuery>,
) -> Result<Json<Lineage>> {
    let image: ImageRef =
        image.parse().map_err(|error| Failure::bad_request(format!("image: {error}.")))?;
    let kind = Some(Kind::BentoRequest.crd_name());
    let builds = JobSelection { namespace, kind, ..JobSelection::default() };
    let builds = builds.filter(&caller, "list").await?;
    let (build, run) =
        server.store.image_origin(&image, &builds, None).await?.ok_or_else(|| {
            Failure::not_found("History has no build of this image that you may list.")
        })?;
    let tracer = Tracer { store: &server.store, caller: &caller };
    Ok(Json(tracer.trace((build, Some(run))).await?))
}

/// The ended runs of a build, newest first. Other kinds have none.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/runs", tag = "lineage", params(JobPath, Paging),
    responses((status = OK, description = "A page of runs", body = Page<BuildRun>), Failure))]
pub async fn list_build_runs(
    request: JobRequest,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<BuildRun>>> {
    let JobRequest { server, caller, record } = &request;
    let RowPage { items, has_more } =
        server.store.build_runs(&record.job.uid, paging.after()?, paging.size()?).await?;
    let items = items.into_iter().map(|run| (run.finished_at, Some(run))).collect();
    let mut runs = page(RowPage { items, has_more });

    // An image that was already in the registry may name anyone's work.
    let tracer = Tracer { store: &server.store, caller };
    let mut shown = HashMap::new();
    for run in &mut runs.items {
        let Some(after) = run.after.as_ref().filter(|_| run.after != record.job.after) else {
            continue;
        };
        let key = (after.uid.clone(), after.kind.clone(), after.name.clone());
        if !shown.contains_key(&key) {
            shown.insert(key.clone(), tracer.predecessor(record, after).await?.is_some());
        }
        run.after.take_if(|_| !shown[&key]);
    }
    Ok(Json(runs))
}

/// Follows links for one reader.
struct Tracer<'a> {
    store: &'a Store,
    caller: &'a Caller,
}

impl Tracer<'_> {
    async fn trace(&self, mut step: Step) -> Result<Lineage> {
        let mut steps: Vec<LineageStep> = Vec::new();
        loop {
            let link = self.link(&step).await?;
            steps.push(self.show(step, &link).await?);
            let is_new = |(next, _): &Step| steps.iter().all(|it| it.job.uid != next.job.uid);
            step = match link {
                Link::Origin => return Ok(Lineage { steps, incomplete: false }),
                Link::To(next) if steps.len() < MAX_STEPS && is_new(&next) => *next,
                _ => return Ok(Lineage { steps, incomplete: true }),
            };
        }
    }

    /// The step without output that the reader may not read, or the name of work that is hidden.
    async fn show(&self, (record, mut run): Step, link: &Link) -> Result<LineageStep> {
        let mut job = record.job.clone();
        let may_read_logs = self.caller.may_read_logs(&record);
        withhold_output_unless(std::slice::from_mut(&mut job), may_read_logs).await?;
        let next = match link {
            Link::To(next) => Some(&next.0.job.uid),
            _ => None,
        };
        if let Some(run) = &mut run {
            run.after.take_if(|after| Some(&after.uid) != next);
        }
        if let Some(after) = job.after.as_ref().filter(|after| Some(&after.uid) != next)
            && self.predecessor(&record, after).await?.is_none()
        {
            job.after = None;
        }
        Ok(LineageStep { job, run })
    }

    async fn link(&self, (record, run): &Step) -> Result<Link> {
        if Kind::of(&record.job) != Kind::BentoRequest
            && let Some(image) = record.job.details.get(IMAGE)
            && let Some(link) = self.build_of(image, record).await?
        {
            return Ok(link);
        }
        // A request may have been edited since, so what its image names counts.
        let after = run.as_ref().map_or(&record.job.after, |run| &run.after);
        let Some(after) = after else { return Ok(Link::Origin) };
        let Some(earlier) = self.predecessor(record, after).await? else { return Ok(Link::Hidden) };
        let started_at = match run {
            Some(run) => run.started_at,
            None => self.store.first_start(&record.job.uid).await?,
        };
        Ok(Link::To(self.with_run(earlier, started_at).await?.into()))
    }

    /// The build of a service's image. A hidden one counts only in the service's own namespace, so
    /// that nobody can ask which images other tenants have built.
    async fn build_of(&self, image: &str, service: &Record) -> Result<Option<Link>> {
        let Ok(reference) = image.parse() else { return Ok(None) };
        // A tag may have moved since the service pulled it.
        let pulled_at = match image.contains("sha256:") {
            true => None,
            false => self.store.first_start(&service.job.uid).await?.or(service.job.deleted_at),
        };
        let home = &service.namespace_uid;
        for namespace_uid in [None, Some(home.clone())] {
            let visible = vec![Visible { kind: Kind::BentoRequest, namespace_uid }];
            let builds = Filter { visible, ..Filter::default() };
            let found = self.store.image_origin(&reference, &builds, Some(home)).await?;
            let Some((build, mut run)) = found else { break };
            if let Some(time) = pulled_at {
                let runs = self.runs_as_of(&build, time).await?;
                let earlier = runs.into_iter().find(|it| tag(it).is_some() && tag(it) == tag(&run));
                let Some(earlier) = earlier else { continue };
                run = earlier;
            }
            if self.caller.may_get(&build).await? {
                return Ok(Some(Link::To(Box::new((build, Some(run))))));
            }
            if build.namespace_uid == *home {
                return Ok(Some(Link::Hidden));
            }
        }
        Ok(None)
    }

    /// `None` unless history has it and the reader may get it.
    async fn predecessor(&self, of: &Record, after: &Predecessor) -> Result<Option<Record>> {
        let Some(found) = self.store.predecessor(of, after).await? else { return Ok(None) };
        Ok(self.caller.may_get(&found).await?.then_some(found))
    }

    /// Adds a build's last successful run, as of a time if one is given.
    async fn with_run(&self, record: Record, as_of: Option<Timestamp>) -> Result<Step> {
        let run = match as_of {
            _ if Kind::of(&record.job) != Kind::BentoRequest => None,
            None => self.store.latest_image_run(&record.job.uid).await?,
            Some(time) => {
                self.runs_as_of(&record, time).await?.into_iter().find(|run| run.image.is_some())
            }
        };
        Ok((record, run))
    }

    /// The last runs that had ended by then, newest first.
    async fn runs_as_of(&self, build: &Record, time: Timestamp) -> Result<Vec<BuildRun>> {
        // A start time may have been rounded down to the second.
        let before = time.checked_add(SignedDuration::from_secs(1)).ok();
        Ok(self.store.build_runs(&build.job.uid, before, MAX_RUNS_SEARCHED).await?.items)
    }
}

/// The run's image without its digest.
fn tag(run: &BuildRun) -> Option<&str> {
    run.image.as_deref()?.split('@').next()
}
