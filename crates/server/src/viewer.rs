//! `/api/v1/me`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt, stream};
use slipway_kinds::Kind;
use slipway_messages::rest::{KindName, Viewer};

use crate::Server;
use crate::access::Caller;
use crate::problem::{Failure, Result};

const MAX_NAMESPACES: u32 = 200;
const MAX_CONCURRENT_REVIEWS: usize = 16;

/// Who you are, and where you may list jobs.
#[utoipa::path(get, path = "/api/v1/me", tag = "access",
    responses((status = OK, description = "The caller", body = Viewer), Failure))]
pub async fn get_viewer(State(server): State<Arc<Server>>, caller: Caller) -> Result<Json<Viewer>> {
    let mut candidates = Vec::new();
    for (namespace, kinds) in server.store.active_namespaces(MAX_NAMESPACES).await? {
        let kinds = kinds.iter().filter_map(|(api_version, kind)| Kind::find(api_version, kind));
        candidates.push((namespace, Vec::from_iter(kinds)));
    }
    // A service account's own namespace is reviewed even if it has no job yet.
    let account = caller.name.strip_prefix("system:serviceaccount:");
    let home = account.and_then(|account| account.split(':').next());
    candidates.extend(home.map(|namespace| (namespace.to_owned(), Kind::all().collect())));

    let caller = &caller;
    let reviews = stream::iter(candidates).map(|(namespace, kinds)| async move {
        may_list(caller, &kinds, Some(&namespace)).await.map(|may| may.then_some(namespace))
    });
    let allowed: Vec<_> = reviews.buffer_unordered(MAX_CONCURRENT_REVIEWS).try_collect().await?;
    let namespaces = std::collections::BTreeSet::from_iter(allowed.into_iter().flatten());
    Ok(Json(Viewer {
        name: caller.name.clone(),
        cluster: server.context.cluster_name().to_owned(),
        all_namespaces: may_list(caller, &Vec::from_iter(Kind::all()), None).await?,
        namespaces: namespaces.into_iter().collect(),
        kinds: Kind::all().map(describe).collect(),
    }))
}

fn describe(kind: Kind) -> KindName {
    KindName {
        api_version: kind.api_version().to_owned(),
        kind: kind.name().to_owned(),
        category: kind.properties().category,
        can_suspend: kind.can_suspend(),
        can_queue: kind.properties().can_queue,
    }
}

async fn may_list(caller: &Caller, kinds: &[Kind], namespace: Option<&str>) -> Result<bool> {
    match caller.visible("list", kinds, namespace).await {
        Err(failure) if failure.status() == StatusCode::FORBIDDEN => Ok(false),
        answer => answer.map(|_| true),
    }
}
