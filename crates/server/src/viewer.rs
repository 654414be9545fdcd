//! `/api/v1/me`.

use std::collections::{BTreeSet, HashSet};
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
const MAX_EXTERNAL_KINDS: usize = 100;
const MAX_CONCURRENT_REVIEWS: usize = 16;

/// Who you are, and where you may list jobs.
#[utoipa::path(get, path = "/api/v1/me", tag = "access",
    responses((status = OK, description = "The caller", body = Viewer), Failure))]
pub async fn get_viewer(State(server): State<Arc<Server>>, caller: Caller) -> Result<Json<Viewer>> {
    let mut candidates = server.store.active_namespaces(MAX_NAMESPACES).await?;
    // A service account's own namespace is reviewed even if it has no job yet.
    let account = caller.name.strip_prefix("system:serviceaccount:");
    let home = account.and_then(|account| account.split(':').next());
    let names = |kind: Kind| (kind.api_version().to_owned(), kind.name().to_owned());
    candidates
        .extend(home.map(|namespace| (namespace.to_owned(), Kind::all().map(names).collect())));

    let caller = &caller;
    let reviews = stream::iter(candidates).map(|(namespace, seen)| async move {
        let kinds = seen.iter().map(|(api_version, kind)| Kind::of_work(api_version, kind));
        let kinds = Vec::from_iter(kinds.collect::<HashSet<_>>());
        let listable = listable(caller, &kinds, Some(&namespace)).await?;
        Result::Ok((namespace, seen, listable))
    });
    let reviews: Vec<_> = reviews.buffer_unordered(MAX_CONCURRENT_REVIEWS).try_collect().await?;
    let (mut namespaces, mut external) = (BTreeSet::new(), BTreeSet::new());
    for (namespace, seen, listable) in reviews {
        if listable.contains(&Kind::Workload) {
            external.extend(seen.into_iter().filter(|(a, kind)| Kind::find(a, kind).is_none()));
        }
        namespaces.extend((!listable.is_empty()).then_some(namespace));
    }
    let external = external.into_iter().take(MAX_EXTERNAL_KINDS);
    let external = external.map(|(api_version, kind)| KindName {
        api_version,
        kind,
        ..describe(Kind::Workload)
    });
    Ok(Json(Viewer {
        name: caller.name.clone(),
        cluster: server.context.cluster_name().to_owned(),
        all_namespaces: !listable(caller, &Vec::from_iter(Kind::all()), None).await?.is_empty(),
        namespaces: namespaces.into_iter().collect(),
        kinds: Kind::own().map(describe).chain(external).collect(),
    }))
}

fn describe(kind: Kind) -> KindName {
    KindName {
        api_version: kind.api_version().to_owned(),
        kind: kind.name().to_owned(),
        category: kind.properties().category,
        can_suspend: kind.can_suspend(),
        can_queue: kind.properties().can_queue,
        external: kind == Kind::Workload,
    }
}

async fn listable(caller: &Caller, kinds: &[Kind], namespace: Option<&str>) -> Result<Vec<Kind>> {
    match caller.visible("list", kinds, namespace).await {
        Err(failure) if failure.status() == StatusCode::FORBIDDEN => Ok(Vec::new()),
        answer => Ok(answer?.iter().map(|visible| visible.kind).collect()),
    }
}
