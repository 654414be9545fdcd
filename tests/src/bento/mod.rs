//! What the image builder's tests and its benchmark share.

mod bentoml;
mod file_server;
mod sample;

use anyhow::ensure;
pub use bentoml::BentoMl;
pub use file_server::{FileServer, serve_inside};
pub use sample::{DOCKERFILE, Sample};
use serde_json::{Value, json};
pub use slipway_sandbox::Root;

use crate::{Cluster, eventually_within};

/// A real environment takes minutes on a busy machine.
pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(900);

pub fn request(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": slipway_resources::bento::API_VERSION,
        "kind": "BentoRequest",
        "metadata": {"name": name},
        "spec": spec,
    })
}

pub fn condition<'a>(request: &'a Value, name: &str) -> &'a Value {
    let mut all = request["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
}

impl Cluster {
    pub fn registry(&self) -> &str {
        self.access.registry.as_ref().expect("the sandbox has a node")
    }

    pub async fn provide_root(&self, root: &Root) {
        root.provide(self.registry()).await.expect("the image can be made");
    }

    /// Waits until the request's latest edit has ended, and returns the request.
    pub async fn ended_build(&self, name: &str) -> Value {
        eventually_within(TIMEOUT, &format!("the build {name} to end"), async || {
            let request = self.get(&format!("bentorequest/{name}")).await?;
            let metadata = &request["metadata"];
            let record = &request["status"]["slipway"];
            let generation = metadata["generation"].as_i64().unwrap_or_default();
            let revision = slipway_resources::bento::revision(generation, &metadata["annotations"]);
            ensure!(record["revision"] == revision && record["finishedAt"].is_string(), "{record}");
            Ok(request)
        })
        .await
    }

    /// Waits until the request has succeeded for this reason, and returns its Bento's image.
    pub async fn built(&self, name: &str, reason: &str) -> String {
        let request = self.ended_build(name).await;
        let record = &request["status"]["slipway"];
        assert!(record["phase"] == "Succeeded" && record["reason"] == reason, "{name}: {record:#}");
        assert_eq!(condition(&request, "BentoAvailable")["status"], "True");
        let bento = self.get(&format!("bento/{name}")).await.expect("the Bento exists");
        assert_eq!(bento["status"]["ready"], true);
        bento["spec"]["image"].as_str().expect("it has an image").to_owned()
    }
}
