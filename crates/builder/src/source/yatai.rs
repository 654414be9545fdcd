//! A client of Yatai's API, for requests with no `downloadUrl`.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response, Url};
use serde_json::json;
use slipway_resources::bento::split_tag;
use slipway_runtime::guard::Http;

use super::Downloader;
use crate::error::{Result, permanent};
use crate::network::{self, Network};
use crate::settings::Settings;

const HEARTBEAT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ArtifactKind {
    Bento,
    Model,
}

struct Yatai<'a> {
    http: &'a Http,
    url: &'a Url,
    cluster: &'a str,
    token: &'a str,
}

impl Yatai<'_> {
    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let url = format!("{}/api/v1/{path}", self.url.as_str().trim_end_matches('/'));
        let token = format!("yatai-image-builder:{}:{}", self.cluster, self.token);
        let request = self.http.request(method, network::parse_url(&url)?);
        Ok(request.header("X-YATAI-API-TOKEN", network::secret_header(&token)?))
    }

    async fn call(&self, method: Method, path: &str) -> Result<Response> {
        network::successful(network::send(self.http, self.request(method, path)?).await?)
    }
}

impl Downloader<'_> {
    pub(super) async fn open_in_yatai(&self, kind: ArtifactKind, tag: &str) -> Result<Response> {
        let (name, version) = split_tag(tag).unwrap_or_default();
        let Some(url) = &self.settings.yatai_url else {
            return Err(permanent!("there is no downloadUrl, and the builder has no --yatai-url"));
        };
        let is_granted = self.settings.grants(self.namespace, &format!("yatai://{name}"));
        let shared = self.settings.yatai_token.as_ref().filter(|_| is_granted);
        let Some(token) = self.variable(&["YATAI_API_TOKEN"]).or(shared.map(|it| it.expose()))
        else {
            return Err(permanent!(
                "the namespace has no token for it: set YATAI_API_TOKEN through \
                 downloaderContainerEnvFrom, or have an operator add --build-grant {}=yatai://{name}",
                self.namespace
            ));
        };
        let yatai = Yatai { http: &self.network.trusted, url, cluster: self.cluster, token };
        let path = format!("{kind}_repositories/{name}/{kind}s/{version}");
        let info = network::json(yatai.call(Method::GET, &path).await?).await?;
        if info["transmission_strategy"] != "presigned_url" {
            return yatai.call(Method::GET, &format!("{path}/download")).await;
        }
        let signed = yatai.call(Method::PATCH, &format!("{path}/presign_download_url")).await?;
        let signed = network::json(signed).await?;
        let url =
            network::parse_url(signed["presigned_download_url"].as_str().unwrap_or_default())?;
        network::successful(self.get(url, true).await?)
    }
}

/// Keeps the builder in Yatai's list of the cluster's components. It never returns.
pub async fn register(
    settings: &Settings,
    network: &Network,
    cluster: &str,
    namespace: &str,
    is_active: impl Fn() -> bool,
) {
    let http = &network.trusted;
    let Some((url, token)) = settings.yatai_url.as_ref().zip(settings.yatai_token.as_ref()) else {
        return std::future::pending().await;
    };
    let yatai = Yatai { http, url, cluster, token: token.expose() };
    let labels = json!({"app.kubernetes.io/name": "slipway"});
    let component = json!({
        "name": "image-builder",
        "version": env!("CARGO_PKG_VERSION"),
        "kube_namespace": namespace,
        "selector_labels": labels,
        "manifest": {"selector_labels": labels, "latest_crd_version": "v1alpha1"},
    });
    loop {
        let post = async {
            let request =
                yatai.request(Method::POST, &format!("clusters/{cluster}/yatai_components"))?;
            network::successful(network::send(http, request.json(&component)).await?)
        };
        if is_active()
            && let Err(error) = post.await
        {
            tracing::warn!(%error, "cannot register with Yatai");
        }
        tokio::time::sleep(HEARTBEAT).await;
    }
}
