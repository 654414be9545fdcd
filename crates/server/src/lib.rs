//! The server: history over REST and the live stream of events, behind Kubernetes RBAC.

mod access;
mod api;
mod caller_client;
mod changes;
mod code;
mod dashboard;
mod erasure;
mod feed;
mod filter;
mod jobs;
mod lineage;
mod log_url;
mod logs;
mod manifests;
mod nodes;
mod paging;
mod pods;
mod problem;
mod queues;
mod ray;
mod replicas;
mod rights;
mod selector;
mod sse;
mod stats;
mod stream;
mod viewer;

use std::sync::Arc;

use slipway_runtime::Context;
use slipway_store::Store;

use crate::access::Reviews;
pub use crate::api::{document, event_schema};
use crate::caller_client::AnonymousClient;
use crate::feed::Feed;
use crate::log_url::LogUrlTemplate;
use crate::pods::PodFinder;

/// The settings that only the server has.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "server")]
pub struct Settings {
    /// Let anyone who reaches the port read all history and change Ray services, with no token
    #[arg(long, env = "SLIPWAY_INSECURE_NO_AUTH")]
    pub insecure_no_auth: bool,

    /// A link to your log store, with any of {cluster}, {namespace}, {job}, {uid}, {pod},
    /// {container}, {node}, {from}, {to}, {fromMillis} and {toMillis}
    #[arg(long, env = "SLIPWAY_LOG_URL_TEMPLATE", value_name = "URL")]
    log_url_template: Option<LogUrlTemplate>,

    /// The builder's `--build-namespace`.
    #[arg(skip)]
    pub build_namespace: Option<String>,

    #[command(flatten)]
    ray_api: slipway_ray_api::Settings,
}

/// What every route shares.
struct Server {
    context: Context,
    store: Store,
    /// `None` when authentication is off.
    reviews: Option<Arc<Reviews>>,
    feed: Feed,
    pods: PodFinder,
    log_url: LogUrlTemplate,
}

pub async fn run(
    context: Context,
    database: slipway_store::Settings,
    settings: Settings,
) -> anyhow::Result<()> {
    let store = Store::for_reader(&context, &database)?;
    let reviews = if settings.insecure_no_auth {
        tracing::warn!("authentication is off: anyone who reaches the port can read all history");
        None
    } else {
        Some(Arc::new(Reviews::new(context.kube().await?, AnonymousClient::connect().await?)))
    };
    let feed = Feed::new(context.new_metric("event_streams", "Open streams of events"));
    let pods = PodFinder::new(&context, settings.build_namespace);
    let log_url = settings.log_url_template.unwrap_or_default();
    let server = Arc::new(Server { context: context.clone(), store, reviews, feed, pods, log_url });
    let (ray_routes, follow_ray) = ray::start(&server, settings.ray_api).await?;
    context.mount(api::router(server.clone()).merge(ray_routes))?;
    let work = async {
        server.store.migrate_when_up().await?;
        server.feed.follow(&server.store, context.bus()).await
    };
    tokio::select! {
        ended = context.shutdown().run_until_cancelled(work) => ended.unwrap_or(Ok(())),
        () = follow_ray => Ok(()),
    }
}
