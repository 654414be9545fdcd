//! A client of the OCI distribution API. It is our own so that every request, redirect and token
//! service passes the address guard, and so that only a 404 ever means "absent".

mod access;
mod credentials;
mod ecr;
mod image;
mod login;

mod refusal;
mod upload;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use oci_spec::image::{Descriptor, MediaType};
use parking_lot::Mutex;
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE,
};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Serialize;
use slipway_runtime::guard::Http;

pub use self::access::{Keyring, find_hub_account};
use self::credentials::Credentials;
pub use self::credentials::DockerConfig;
pub use self::ecr::Ecr;
use self::ecr::EcrLogin;
pub use self::image::{Image, Manifest, descriptor, docker_media_type, with_media_type};
use self::login::{Answer, Login};
use self::refusal::{Refusal, Standing};
use self::upload::Upload;
use crate::error::{BuildError, Result};
use crate::network;
use crate::reference::parse_sha256;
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
    /// In place of `credentials`.
    ecr: Option<Arc<EcrLogin>>,
    is_ecr: bool,
    pushes: bool,
    /// What the registry is thought to take.
    chunk_size: AtomicU64,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Repository {
    pub async fn manifest(&self, version: &str) -> Result<Option<Manifest>> {
        let Some(response) = self.found(self.ask_for_manifest(Method::GET, version).await?).await?
        else {
            return Ok(None);
        };
        let bytes = streams::collect(network::body(response), MAX_DOCUMENT_BYTES).await;
        let manifest = bytes.and_then(|bytes| Manifest::parse(&bytes));
        let manifest = manifest.map_err(|error| self.blame(error))?;
        if parse_sha256(version).is_some() && manifest.digest != version {
            return Err(
                self.blame(BuildError::likely_permanent("a manifest does not match its digest"))
            );
        }
        Ok(Some(manifest))
    }

    /// Asks with `HEAD`, which Docker Hub does not count as a pull.
    pub async fn digest(&self, version: &str) -> Result<Option<String>> {
        let response = self.ask_for_manifest(Method::HEAD, version).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        // Only the answer to a `GET` says why it refuses.
        let is_sound =
            |digest: &&str| response.status().is_success() && parse_sha256(digest).is_some();
        match [version, header(&response, "docker-content-digest")].into_iter().find(is_sound) {
            Some(digest) => Ok(Some(digest.to_owned())),
            None => Ok(self.manifest(version).await?.map(|manifest| manifest.digest)),
        }
    }

    async fn ask_for_manifest(&self, method: Method, version: &str) -> Result<Response> {
        let types = [MediaType::ImageManifest, MediaType::ImageIndex];
        let accepted = types.map(|oci| format!("{oci}, {}", docker_media_type(&oci))).join(", ");
        let request = self.request(method, &format!("manifests/{version}"));
        self.send(request.header(ACCEPT, accepted)).await
    }

    pub async fn image(&self, manifest: &Manifest) -> Result<Image> {
        let unusable =
            || self.blame(BuildError::likely_permanent("the image has no valid configuration"));
        let descriptor = manifest.config.as_ref().ok_or_else(unusable)?;
        let bytes = streams::collect(self.blob(descriptor).await?, MAX_DOCUMENT_BYTES).await?;
        let config = String::from_utf8(bytes).map_err(|_| unusable())?;
        let image = Image { config, layers: manifest.layers.clone() };
        let is_sound = image.config_descriptor().digest() == descriptor.digest()
            && image.diff_ids().len() == image.layers.len();
        is_sound.then_some(image).ok_or_else(unusable)
    }

    pub async fn blob(&self, blob: &Descriptor) -> Result<Chunks> {
        let request = self.request(Method::GET, &format!("blobs/{}", blob.digest()));
        let response = self.successful(self.send(request).await?).await?;
        let place = self.to_string();
        let chunks = streams::exactly(blob.size(), network::body(response));
        Ok(chunks.map_err(move |error| error.context(&place)).boxed())
    }

    /// A refusal counts as a no, since only the upload's own will say why.
    async fn has(&self, blob: &Descriptor) -> Result<bool> {
        let request = self.request(Method::HEAD, &format!("blobs/{}", blob.digest()));
        match self.send(request).await? {
            response if response.status().is_client_error() => Ok(false),
            response => self.successful(response).await.map(|_| true),
        }
    }

    /// Calls `open` only if the repository lacks the blob, and again if an upload is cut.
    pub async fn put_blob<Opening: Future<Output = Result<Chunks>>>(
        &self,
        blob: &Descriptor,
        open: impl Fn() -> Opening,
    ) -> Result<()> {
        if self.has(blob).await? {
            return Ok(());
        }
        Upload::new(self, blob, open).run(self.begin_upload().await?).await
    }

    /// Within one registry, no bytes move.
    pub async fn copy_blob(&self, blob: &Descriptor, from: &Self) -> Result<()> {
        if from.root == self.root {
            return Ok(());
        }
        if from.host == self.host && !self.has(blob).await? {
            let mount = self
                .upload_request()
                .query(&[("mount", blob.digest().as_ref()), ("from", from.name.as_str())]);
            let response = self.send(mount).await?;
            match response.status() {
                StatusCode::CREATED => return Ok(()),
                StatusCode::ACCEPTED => {
                    return Upload::new(self, blob, || from.blob(blob)).run(response).await;
                }
                // These credentials may not read the other repository.
                _ => {}
            }
        }
        self.put_blob(blob, || from.blob(blob)).await
    }

    fn upload_request(&self) -> RequestBuilder {
        self.request(Method::POST, "blobs/uploads/").header(CONTENT_LENGTH, 0)
    }

    /// ECR makes no repository on a push, so it is asked to.
    async fn begin_upload(&self) -> Result<Response> {
        let mut begun = self.send(self.upload_request()).await?;
        if let Some(ecr) = self.ecr.as_ref().filter(|_| begun.status() == StatusCode::NOT_FOUND) {
            let absent = "the repository does not exist, and the builder cannot create it";
            ecr.create_repository(&self.name).await.map_err(|it| self.blame(it.context(absent)))?;
            begun = self.send(self.upload_request()).await?;
        }
        self.successful(begun).await
    }

    /// Tags an image whose layers are here already, and returns its digest.
    pub async fn put_image(
        &self,
        tag: &str,
        image: &Image,
        metadata: &impl Serialize,
    ) -> Result<String> {
        let config = || futures::stream::iter([Ok(Bytes::from(image.config.clone()))]).boxed();
        self.put_blob(&image.config_descriptor(), || async { Ok(config()) }).await?;
        let manifest = image.manifest(metadata);
        let digest = streams::digest(manifest.as_bytes());
        let request = self.request(Method::PUT, &format!("manifests/{tag}"));
        let response = self
            .send(request.header(CONTENT_TYPE, MediaType::ImageManifest.as_ref()).body(manifest))
            .await?;
        self.successful(response).await.map(|_| digest)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.root.clone();
        url.set_path(&format!("{}{path}", self.root.path()));
        self.http.request(method, url)
    }

    /// A host that the registry points to has no claim to its credentials.
    async fn authorization_for(&self, url: &Url) -> Result<Option<HeaderValue>> {
        match &self.ecr {
            _ if url.origin() != self.root.origin() => Ok(None),
            Some(ecr) => ecr.password().await.map(Some),
            None => Ok(self.authorization.lock().clone()),
        }
    }

    /// Logs in if the registry asks for it.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let exchange = async {
            let (again, known) = (request.try_clone(), self.authorization_for(&self.root).await?);
            let response = network::send(&self.http, authorized(request, known.clone())).await?;
            // ECR answers an expired password with 403.
            let is_challenge = response.status() == StatusCode::UNAUTHORIZED
                || (response.status() == StatusCode::FORBIDDEN && self.ecr.is_some());
            let is_own = response.url().origin() == self.root.origin();
            let Some(again) = again.filter(|_| is_challenge && is_own) else { return Ok(response) };
            if let Some((ecr, refused)) = self.ecr.as_ref().zip(known) {
                ecr.forget(&refused);
                let again = authorized(again, Some(ecr.password().await?));
                return network::send(&self.http, again).await;
            }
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
            let (answer, refusal) = match login.answer(&challenge).await? {
                Answer::Try(answer) => (answer, response),
                Answer::Refused(refusal) => (None, refusal),
            };
            self.authorization.lock().clone_from(&answer);
            match answer {
                Some(_) => network::send(&self.http, authorized(again, answer)).await,
                None => Ok(refusal),
            }
        };
        exchange.await.map_err(|error| self.blame(error))
    }

    async fn found(&self, response: Response) -> Result<Option<Response>> {
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        self.successful(response).await.map(Some)
    }

    async fn successful(&self, response: Response) -> Result<Response> {
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.refusal(response).await)
        }
    }

    async fn refusal(&self, response: Response) -> BuildError {
        let is_token = |header: &HeaderValue| header.as_bytes().starts_with(b"Bearer ");
        let has_token = self.authorization.lock().as_ref().is_some_and(is_token);
        let standing = match &self.credentials {
            _ if self.ecr.is_some() => Standing::Accepted,
            None => Standing::NoCredentials,
            Some(_) if has_token => Standing::Accepted,
            Some(_) => Standing::Offered,
        };
        let Self { pushes, is_ecr, .. } = *self;
        let status = response.status();
        let body = streams::collect(network::body(response), 64 << 10).await.unwrap_or_default();
        self.blame(Refusal { status, body: &body, standing, pushes, is_ecr }.error())
    }

    fn blame(&self, error: BuildError) -> BuildError {
        error.context(self)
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
