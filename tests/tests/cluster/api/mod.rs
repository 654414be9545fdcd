//! The routes for search, pods, rights, code and lineage.

mod code;
mod lineage;
mod ownership;
mod pods;
mod search;

use anyhow::ensure;
use serde_json::Value;
use slipway_tests::{Cluster, eventually, http};

use crate::history::account;

/// A server, and a token to call it with.
struct Caller {
    url: String,
    token: String,
}

impl Caller {
    fn administrator(cluster: &Cluster, url: &str) -> Self {
        Self { url: url.to_owned(), token: cluster.access.token.clone() }
    }

    /// A new account that may do `verbs` to `resources` in the cluster's namespace.
    async fn with_role(&self, cluster: &Cluster, name: &str, verbs: &str, resources: &str) -> Self {
        Self { url: self.url.clone(), token: account(cluster, name, verbs, resources).await }
    }

    fn request(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        http().request(method, format!("{}/api/v1/{path}", self.url)).bearer_auth(&self.token)
    }

    async fn get(&self, path: &str) -> (u16, Value) {
        let reply = self.request(reqwest::Method::GET, path).send().await.unwrap();
        (reply.status().as_u16(), reply.json().await.unwrap_or_default())
    }

    async fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let reply = self.request(reqwest::Method::POST, path).json(body).send().await.unwrap();
        (reply.status().as_u16(), reply.json().await.unwrap())
    }

    async fn ok(&self, path: &str) -> Value {
        let (status, body) = self.get(path).await;
        assert_eq!(status, 200, "{path}: {body}");
        body
    }

    /// Waits for a page whose items pass `check`.
    async fn page(&self, path: &str, check: impl Fn(&[Value]) -> bool) -> Value {
        eventually(path, async || {
            let (_, page) = self.get(path).await;
            ensure!(page["items"].as_array().is_some_and(|items| check(items)), "{page:#}");
            Ok(page)
        })
        .await
    }
}

/// The text at a JSON pointer in each element of a list.
fn each<'a>(list: &'a Value, pointer: &str) -> Vec<&'a str> {
    let text = |item: &'a Value| item.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    list.as_array().unwrap().iter().map(text).collect()
}

async fn uid_of(cluster: &Cluster, object: &str) -> String {
    cluster.get(object).await.unwrap()["metadata"]["uid"].as_str().unwrap().to_owned()
}
