//! The routes `/api/v1/queues` and `/api/v1/usage`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use slipway_kinds::Kind;
use slipway_messages::queues::{Queue, Usage, UsageQuery, Waiter, csv};
use slipway_messages::rest::Page;
use slipway_resources::queue::{self, Period};
use slipway_store::{Filter, GroupBy, UsageReport};
use utoipa::IntoParams;

use crate::Server;
use crate::access::Caller;
use crate::filter::{JobSelection, listable_jobs, shows};
use crate::problem::{Failure, Query, Result};

const MAX_ROWS: u32 = 100_000;
const MAX_TERMS: usize = 8;
const MAX_SPAN: SignedDuration = SignedDuration::from_hours(24 * 366 * 5);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct QueuesQuery {
    /// Shows only this namespace's waiting jobs. Needed unless you may list Queues, or jobs in all
    /// namespaces.
    namespace: Option<String>,
}

/// Every queue if you may list Queues, and otherwise those that cover the namespace.
#[utoipa::path(get, path = "/api/v1/queues", tag = "queues", params(QueuesQuery),
    responses((status = OK, description = "The queues, in one page", body = Page<Queue>), Failure))]
pub async fn list_queues(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<QueuesQuery>,
) -> Result<Json<Page<Queue>>> {
    let reads_queues = caller.may_list(&queue::api_resource()).await?;
    let jobs = listable_jobs(&caller, query.namespace, reads_queues).await?;
    let mut items = server.store.queues().await?;
    items.iter_mut().for_each(|queue| queue.waiters.retain(|waiter| is_shown(&jobs, waiter)));
    // With no namespace, the caller has proved a right to list jobs in all of them.
    if let (false, Some(name), Some(reviews)) = (reads_queues, &jobs.namespace, &server.reviews) {
        let labels = reviews.namespace_metadata(name).await?.and_then(|it| it.labels);
        let labels = labels.unwrap_or_default();
        items.retain(|queue| queue.covers(name, &labels) || !queue.waiters.is_empty());
    }
    items.iter_mut().for_each(|queue| queue.coverage = None);
    Ok(Json(Page { items, next_page_token: None }))
}

fn is_shown(jobs: &Filter, waiter: &Waiter) -> bool {
    let kind = Kind::of_work(&waiter.api_version, &waiter.kind);
    shows(jobs, kind, &waiter.namespace, &waiter.namespace_uid)
}

/// The resource-hours of the jobs that you may list. `Accept: text/csv` gives CSV.
#[utoipa::path(get, path = "/api/v1/usage", tag = "queues", params(UsageQuery),
    responses((status = OK, description = "The rows, in one page",
        content((Page<Usage> = "application/json"), (String = "text/csv"))), Failure))]
pub async fn get_usage(
    State(server): State<Arc<Server>>,
    caller: Caller,
    headers: HeaderMap,
    Query(query): Query<UsageQuery>,
) -> Result<Response> {
    // Rows show it, and Postgres reads no finer.
    let now = Timestamp::from_microsecond(Timestamp::now().as_microsecond()).unwrap_or_default();
    let to = query.to.map_or(now, |to| to.min(now));
    let from = query.from.unwrap_or(Period::Month.around(now).start);
    if from > to || to.duration_since(from) > MAX_SPAN {
        let detail = "from must be before both to and now, by at most five years.";
        return Err(Failure::bad_request(detail));
    }
    let group_by = terms(query.group_by.as_deref().unwrap_or("queue,namespace,flavor"))?;
    let UsageQuery { namespace, label_selector, period, .. } = query;
    let selection = JobSelection { namespace, label_selector, ..JobSelection::default() };
    let mut jobs = selection.filter(&caller, "list").await?;
    jobs.queue = query.queue.filter(|queue| !queue.is_empty());
    let until_now = to == now;
    let report = UsageReport { jobs: &jobs, group_by: &group_by, period, from, to, until_now };
    let items = server.store.usage(&report, MAX_ROWS + 1).await?;
    if items.len() > MAX_ROWS as usize {
        let detail = format!("The report has over {MAX_ROWS} rows; ask for less at a time.");
        return Err(Failure::bad_request(detail));
    }
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    Ok(match accepted.is_some_and(|types| types.contains("text/csv")) {
        true => ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], csv(&items)).into_response(),
        false => Json(Page { items, next_page_token: None }).into_response(),
    })
}

fn terms(text: &str) -> Result<Vec<GroupBy>> {
    let term = |term: &str| match (term, term.strip_prefix("label:")) {
        ("queue", _) => Ok(GroupBy::Queue),
        ("namespace", _) => Ok(GroupBy::Namespace),
        ("flavor", _) => Ok(GroupBy::Flavor),
        ("user", _) => Ok(GroupBy::User),
        ("job", _) => Ok(GroupBy::Job),
        ("time", _) => Ok(GroupBy::Time),
        (_, Some(key)) if !key.is_empty() => Ok(GroupBy::Label(key.to_owned())),
        _ => Err(Failure::bad_request(format!(
            "groupBy: {term:?} is not one of queue, namespace, flavor, user, job, time and label:KEY."
        ))),
    };
    let terms = text.split(',').map(str::trim).filter(|term| !term.is_empty());
    if terms.clone().count() > MAX_TERMS {
        return Err(Failure::bad_request(format!("groupBy takes at most {MAX_TERMS} terms.")));
    }
    terms.map(term).collect()
}
