//! The image builder, with real buildah in real pods and a real registry.

mod failures;
mod fast_path;
mod image;
mod lifecycle;
mod lineage;
mod slow;
mod waiting;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use slipway_tests::bento::{FileServer, Root, Sample, condition, request};
use slipway_tests::{Cluster, eventually, http, unique_name};

pub use self::waiting::PodBan;

/// A namespace, and a file server for its bentos.
struct BuildFixture<'a> {
    cluster: &'a Cluster,
    file_server: FileServer,
}

impl std::ops::Deref for BuildFixture<'_> {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

impl<'a> BuildFixture<'a> {
    async fn new(cluster: &'a Cluster) -> Self {
        cluster.provide_root(&Root::BUILDAH).await;
        Self { cluster, file_server: FileServer::start(cluster) }
    }

    async fn ask(&self, name: &str, spec: Value) {
        self.apply(&request(name, spec).to_string()).await;
    }

    /// Requests the bento under the name of its version, with more fields in the spec.
    async fn ask_for(&self, bento: &Sample, more: Value) {
        let mut spec = self.file_server.offer(bento);
        spec.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
        self.ask(bento.tag.split_once(':').unwrap().1, spec).await;
    }

    async fn build(&self, bento: &Sample, reason: &str) -> String {
        self.ask_for(bento, Value::Null).await;
        self.built(bento.tag.split_once(':').unwrap().1, reason).await
    }

    async fn annotate(&self, name: &str, annotations: &[&str]) {
        let command = [&["annotate", "--overwrite", "bentorequest", name], annotations].concat();
        self.kubectl(&command).await.success();
    }

    async fn put_secret(&self, name: &str, data: Value) {
        let metadata = json!({"name": name});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
        self.apply(&secret.to_string()).await;
    }

    /// Waits until the request has failed for this reason, with all these words and no Bento.
    async fn failed(&self, name: &str, reason: &str, words: &[&str]) -> Value {
        let request = self.ended_build(name).await;
        let available = condition(&request, "BentoAvailable");
        assert_eq!(available["status"], "False", "{name}: {available}");
        assert_has(available["message"].as_str().unwrap(), words);
        assert_eq!(request["status"]["slipway"]["reason"], reason, "{name}");
        assert!(!request["status"].to_string().contains("hush"), "{}", request["status"]);
        assert!(self.get(&format!("bento/{name}")).await.is_err());
        request
    }

    /// Waits until the request says all these words while it is still undecided.
    async fn waiting(&self, name: &str, words: &[&str]) {
        let available = eventually(&format!("{name} to say {words:?}"), async || {
            let request = self.get(&format!("bentorequest/{name}")).await?;
            let available = condition(&request, "BentoAvailable");
            let message = available["message"].as_str().context("it has no status")?;
            let is_over = available["status"] != "Unknown";
            ensure!(is_over || words.iter().all(|word| message.contains(word)), "{message}");
            Ok(available.clone())
        })
        .await;
        assert_eq!(available["status"], "Unknown", "{available}");
        assert!(!available.to_string().contains("hush"), "{available}");
    }

    async fn build_pods(&self) -> Vec<Value> {
        let query = ["get", "pods", "-l", "yatai.ai/is-bento-image-builder=true", "-o", "json"];
        let list: Value = serde_json::from_str(&self.kubectl(&query).await.success()).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// What the image prints when it runs.
    async fn output_of(&self, image: &str) -> String {
        let name = unique_name();
        self.kubectl(&["run", &name, "--restart=Never", "--image", image]).await.success();
        self.log_of_succeeded(&name).await.trim().to_owned()
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
