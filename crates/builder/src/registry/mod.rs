//! A client of the OCI distribution API. It is our own so that every request, redirect and token
//! service passes the address guard, and so that only a 404 ever means "absent".

mod access;
mod credentials;
mod image;
mod login;
mod names;

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, LOCATION, WWW_AUTHENTICATE,
};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Serialize;
use slipway_reconcile::journal;
use slipway_runtime::guard::Http;
use tokio::sync::Notify;

pub use self::access::Keyring;
use self::credentials::Credentials;
pub use self::credentials::DockerConfig;
pub use self::image::{DOCKER_MANIFEST, Descriptor, Image, Manifest};
use self::image::{INDEXES, OCI_MANIFEST};
use self::login::Login;
pub use self::names::{Reference, Server, hex, is_repository_name, is_tag};
use crate::fault::{Fault, Result};
use crate::network::{self, PATIENCE};
use crate::streams::{self, Chunks};

/// The limit that registries put on a manifest.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;

/// One repository, with the credentials for it.
pub struct Repository {
    http: Http,
    /// Ends with `/v2/NAME/`.
    root: Url,
    host: String,
    name: String,
    credentials: Option<Credentials>,
    pushes: bool,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Repository {
    pub async fn manifest(&self, version: &str) -> Result<Option<Manifest>> {
        let Some(response) = self.ask_for_manifest(Method::GET, version).await? else {
            return Ok(None);
        };
        let bytes = streams::collect(network::body(response), MAX_DOCUMENT_BYTES).await;
        let manifest = bytes.and_then(|bytes| Manifest::parse(bytes.into()));
        let manifest = manifest.map_err(|fault| self.blame(fault))?;
        if hex(version).is_some() && manifest.digest != version {
            return Err(self.blame(Fault::doubtful("a manifest does not match its digest")));
        }
        Ok(Some(manifest))
    }

    /// Asks with `HEAD`, which Docker Hub does not count as a pull.
    pub async fn digest(&self, version: &str) -> Result<Option<String>> {
        let Some(response) = self.ask_for_manifest(Method::HEAD, version).await? else {
            return Ok(None);
        };
        let stated = header(&response, "docker-content-digest");
        match [version, stated].into_iter().find(|digest| hex(digest).is_some()) {
            Some(digest) => Ok(Some(digest.to_owned())),
            None => Ok(self.manifest(version).await?.map(|manifest| manifest.digest)),
        }
    }

    async fn ask_for_manifest(&self, method: Method, version: &str) -> Result<Option<Response>> {
        let accepted = format!("{OCI_MANIFEST}, {DOCKER_MANIFEST}, {INDEXES}");
        let request = self.request(method, &format!("manifests/{version}"));
        self.found(self.send(request.header(ACCEPT, accepted)).await?).await
    }

    pub async fn image(&self, manifest: &Manifest) -> Result<Image> {
        let unusable = || self.blame(Fault::doubtful("the image has no valid configuration"));
        let descriptor = manifest.config.as_ref().ok_or_else(unusable)?;
        let bytes = streams::collect(self.blob(descriptor).await?, MAX_DOCUMENT_BYTES).await?;
        let config = String::from_utf8(bytes).map_err(|_| unusable())?;
        let image = Image { config, layers: manifest.layers.clone() };
        let is_sound = image.config_descriptor().digest == descriptor.digest
            && image.diff_ids().len() == image.layers.len();
        is_sound.then_some(image).ok_or_else(unusable)
    }

    pub async fn blob(&self, blob: &Descriptor) -> Result<Chunks> {
        let request = self.request(Method::GET, &format!("blobs/{}", blob.digest));
        let response = self.successful(self.send(request).await?).await?;
        let place = self.to_string();
        let chunks = streams::exactly(blob.size, network::body(response));
        Ok(chunks.map_err(move |fault| fault.context(&place)).boxed())
    }

    pub async fn has(&self, blob: &Descriptor) -> Result<bool> {
        let request = self.request(Method::HEAD, &format!("blobs/{}", blob.digest));
        Ok(self.found(self.send(request).await?).await?.is_some())
    }

    /// Calls for `content` only if the repository lacks the blob.
    pub async fn put_blob(
        &self,
        blob: &Descriptor,
        content: impl Future<Output = Result<Chunks>>,
    ) -> Result<()> {
        if self.has(blob).await? {
            return Ok(());
        }
        let begun = self.send(self.begin_upload()).await?;
        self.upload(self.successful(begun).await?, blob, content.await?).await
    }

    /// Within one registry, no bytes move.
    pub async fn copy_blob(&self, blob: &Descriptor, from: &Self) -> Result<()> {
        if from.root == self.root {
            return Ok(());
        }
        if from.host == self.host && !self.has(blob).await? {
            let mount = self.begin_upload().query(&[("mount", &blob.digest), ("from", &from.name)]);
            let response = self.send(mount).await?;
            match response.status() {
                StatusCode::CREATED => return Ok(()),
                StatusCode::ACCEPTED => {
                    return self.upload(response, blob, from.blob(blob).await?).await;
                }
                // These credentials may not read the other repository.
                _ => {}
            }
        }
        self.put_blob(blob, from.blob(blob)).await
    }

    fn begin_upload(&self) -> RequestBuilder {
        self.request(Method::POST, "blobs/uploads/").header(CONTENT_LENGTH, 0)
    }

    async fn upload(&self, begun: Response, blob: &Descriptor, content: Chunks) -> Result<()> {
        let url = begun.url().join(header(&begun, LOCATION.as_str()));
        let mut url = url.map_err(|_| self.blame(Fault::doubtful("it gave no upload address")))?;
        url.query_pairs_mut().append_pair("digest", &blob.digest);
        let is_own = url.origin() == self.root.origin();
        let authorization = self.authorization.lock().clone().filter(|_| is_own);

        let (moved, broke) = (Arc::new(Notify::new()), Arc::new(Mutex::new(None)));
        let (notify, cause) = (moved.clone(), broke.clone());
        let content = content.inspect(move |chunk| {
            *cause.lock() = chunk.as_ref().err().cloned();
            notify.notify_one();
        });
        let request = authorized(self.http.request(Method::PUT, url), authorization)
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, blob.size)
            .body(Body::wrap_stream(content));
        // A registry may read a large blob through again before it answers.
        let stalled =
            async { while tokio::time::timeout(5 * PATIENCE, moved.notified()).await.is_ok() {} };
        let sent = tokio::select! {
            sent = self.http.send(request) => sent.map_err(Fault::from),
            () = stalled => Err(Fault::passing("an upload stalled")),
        };
        let response =
            sent.map_err(|fault| broke.lock().take().unwrap_or_else(|| self.blame(fault)))?;
        self.successful(response).await.map(drop)
    }

    /// Tags an image whose layers are here already, and returns its digest.
    pub async fn put_image(
        &self,
        tag: &str,
        image: &Image,
        notes: &impl Serialize,
    ) -> Result<String> {
        let config = futures::stream::iter([Ok(Bytes::from(image.config.clone()))]).boxed();
        self.put_blob(&image.config_descriptor(), async { Ok(config) }).await?;
        let manifest = image.manifest(notes);
        let digest = streams::digest(manifest.as_bytes());
        let request = self.request(Method::PUT, &format!("manifests/{tag}"));
        let response = self.send(request.header(CONTENT_TYPE, OCI_MANIFEST).body(manifest)).await?;
        self.successful(response).await.map(|_| digest)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.root.clone();
        url.set_path(&format!("{}{path}", self.root.path()));
        self.http.request(method, url)
    }

    /// Logs in if the registry asks for it.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let exchange = async {
            let (again, known) = (request.try_clone(), self.authorization.lock().clone());
            let response = network::send(&self.http, authorized(request, known)).await?;
            // A host that the registry redirected to has no claim to its credentials.
            let is_challenge = response.status() == StatusCode::UNAUTHORIZED
                && response.url().origin() == self.root.origin();
            let Some(again) = again.filter(|_| is_challenge) else { return Ok(response) };
            let login = Login {
                http: &self.http,
                registry: &self.root,
                credentials: self.credentials.as_ref(),
                scope: format!(
                    "repository:{}:pull{}",
                    self.name,
                    if self.pushes { ",push" } else { "" }
                ),
            };
            let challenge = header(&response, WWW_AUTHENTICATE.as_str()).to_owned();
            let Some(answer) = login.answer(&challenge).await? else { return Ok(response) };
            *self.authorization.lock() = Some(answer.clone());
            network::send(&self.http, authorized(again, Some(answer))).await
        };
        exchange.await.map_err(|fault| self.blame(fault))
    }

    async fn found(&self, response: Response) -> Result<Option<Response>> {
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        self.successful(response).await.map(Some)
    }

    async fn successful(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let mut fault = Fault::answered(status);
        let body = network::json(response).await.unwrap_or_default();
        if let Some(reason) = body["errors"][0]["message"].as_str() {
            fault.message += &format!(" ({})", journal::head(reason, 200));
        }
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status) {
            fault.message += match self.credentials {
                Some(_) => "; it refuses the credentials",
                None => "; there are no credentials for it",
            };
            // A password gets renewed, but Docker Hub also says this of a mistyped base image.
            if self.pushes {
                fault = Fault::passing(fault.message);
            }
        }
        Err(self.blame(fault))
    }

    fn blame(&self, fault: Fault) -> Fault {
        fault.context(self)
    }
}

impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "registry {}/{}", self.host, self.name)
    }
}

fn authorized(request: RequestBuilder, authorization: Option<HeaderValue>) -> RequestBuilder {
    authorization.into_iter().fold(request, |request, value| request.header(AUTHORIZATION, value))
}

fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
