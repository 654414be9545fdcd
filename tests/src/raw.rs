//! The Kubernetes API as paths and JSON, for checks that must be independent of the product's
//! types.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Instant;

use futures::{AsyncBufReadExt, StreamExt};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

#[derive(Clone)]
pub struct RawApi(pub kube::Client);

/// One change that a watch reported.
#[derive(Clone, Debug)]
pub struct WatchEvent {
    pub at: Instant,
    pub is_new: bool,
    pub is_gone: bool,
    pub object: Value,
}

impl RawApi {
    /// A `PATCH` is a merge patch.
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> kube::Result<String> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header("content-type", format!("application/{kind}"));
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.0.request_text(request.body(body).map_err(kube::Error::HttpError)?).await
    }

    pub async fn get(&self, path: &str) -> kube::Result<Value> {
        let text = self.send("GET", path, &Value::Null).await?;
        serde_json::from_str(&text).map_err(kube::Error::SerdeError)
    }

    /// The API server's own count of requests, under names such as `PATCH pods/status`. Watches are
    /// left out.
    pub async fn request_counts(&self) -> kube::Result<BTreeMap<String, f64>> {
        let metrics = self.send("GET", "/metrics", &Value::Null).await?;
        let mut counts = BTreeMap::new();
        for line in metrics.lines().filter(|line| line.starts_with("apiserver_request_total")) {
            let label = |name| line.split_once(&format!(",{name}=\""))?.1.split('"').next();
            let [verb, resource, part] =
                ["verb", "resource", "subresource"].map(|name| label(name).unwrap_or_default());
            if verb != "WATCH" && !resource.is_empty() {
                let what = format!("{verb} {resource}/{part}").trim_end_matches('/').to_owned();
                let count = line.rsplit(' ').next().and_then(|count| count.parse().ok());
                *counts.entry(what).or_default() += count.unwrap_or(f64::NAN);
            }
        }
        Ok(counts)
    }

    /// Every change to the objects at `path` from now on. The channel closes if one may be missed.
    pub async fn watch(&self, path: &str) -> UnboundedReceiver<WatchEvent> {
        self.watch_as("application/json", path).await
    }

    /// The same, with only the objects' metadata, which costs less.
    pub async fn watch_metadata(&self, path: &str) -> UnboundedReceiver<WatchEvent> {
        self.watch_as("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", path).await
    }

    async fn watch_as(&self, accept: &'static str, path: &str) -> UnboundedReceiver<WatchEvent> {
        let path = format!("{path}{}", if path.contains('?') { '&' } else { '?' });
        let mut list = self.get(&format!("{path}limit=1")).await.expect("the kind can be listed");
        let mut version = list["metadata"]["resourceVersion"].take();
        let client = self.0.clone();
        let (sender, receiver) = unbounded_channel();
        let follow = async move {
            // The API server closes a watch that falls behind, so resume from the last version.
            loop {
                let uri = format!("{path}watch=1&resourceVersion={}", version.as_str()?);
                let request = http::Request::get(uri).header("accept", accept).body(Vec::new());
                let mut lines = pin!(client.request_stream(request.ok()?).await.ok()?.lines());
                loop {
                    let line = tokio::select! {
                        line = lines.next() => line,
                        () = sender.closed() => return Some(()),
                    };
                    let Some(Ok(line)) = line else { break };
                    let at = Instant::now();
                    let mut event = line.parse::<Value>().ok()?;
                    let object = event["object"].take();
                    version = object["metadata"].get("resourceVersion")?.clone();
                    let is_new = event["type"] == "ADDED";
                    let is_gone = event["type"] == "DELETED";
                    sender.send(WatchEvent { at, is_new, is_gone, object }).ok()?;
                }
            }
        };
        tokio::spawn(follow);
        receiver
    }
}
