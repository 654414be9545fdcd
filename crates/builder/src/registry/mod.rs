//! A client of the OCI distribution API. It is our own so that every request, redirect and token
//! service passes the address guard, and so that only a 404 ever means "absent".

mod access;
mod credentials;
mod ecr;
mod error_response;
mod image;
mod login;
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

pub use self::access::{RegistryAccess, find_hub_account};
use self::credentials::Credentials;
pub use self::credentials::DockerConfig;
pub use self::ecr::Ecr;
use self::ecr::EcrLogin;
use self::error_response::{AuthState, ErrorResponse};
pub use self::image::{Image, Manifest, descriptor, docker_media_type, with_media_type};
use self::login::LoginResult;
use self::upload::Upload;
use crate::error::{BuildError, ErrorContext, Result, likely_permanent};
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
    /// If set, it is used instead of `credentials`.
    ecr: Option<Arc<EcrLogin>>,
    is_ecr: bool,
    pushes: bool,
    /// The upload chunk size, which is adjusted when the registry refuses it.
    chunk_size: AtomicU64,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Repository {
    pub async fn manifest(&self, version: &str) -> Result<Option<Manifest>> {
        let response = self.request_manifest(Method::GET, version).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let response = self.successful(response).await?;
        let bytes = streams::collect(network::body(response), MAX_DOCUMENT_BYTES).await;
        let manifest = bytes.and_then(|bytes| Manifest::parse(&bytes)).context(self)?;
        if parse_sha256(version).is_some() && manifest.digest != version {
            return Err(likely_permanent!("a manifest does not match its digest").context(self));
        }
        Ok(Some(manifest))
    }

    /// Uses `HEAD`, which Docker Hub does not count as a pull.
    pub async fn digest(&self, version: &str) -> Result<Option<String>> {
        let response = self.request_manifest(Method::HEAD, version).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        // On an error, fall back to `GET`, whose response has a body that explains it.
        let is_valid =
            |digest: &&str| response.status().is_success() && parse_sha256(digest).is_some();
        match [version, header(&response, "docker-content-digest")].into_iter().find(is_valid) {
            Some(digest) => Ok(Some(digest.to_owned())),
            None => Ok(self.manifest(version).await?.map(|manifest| manifest.digest)),
        }
    }

    async fn request_manifest(&self, method: Method, version: &str) -> Result<Response> {
        let types = [MediaType::ImageManifest, MediaType::ImageIndex];
        let accepted = types.map(|oci| format!("{oci}, {}", docker_media_type(&oci))).join(", ");
        let request = self.request(method, &format!("manifests/{version}"));
        self.send(request.header(ACCEPT, accepted)).await
    }

    pub async fn image(&self, manifest: &Manifest) -> Result<Image> {
        let unusable = || likely_permanent!("the image has no valid configuration").context(self);
        let descriptor = manifest.config.as_ref().ok_or_else(unusable)?;
        let bytes = streams::collect(self.blob(descriptor).await?, MAX_DOCUMENT_BYTES).await?;
        let config = String::from_utf8(bytes).map_err(|_| unusable())?;
        let image = Image { config, layers: manifest.layers.clone() };
        let is_valid = image.config_descriptor().digest() == descriptor.digest()
            && image.diff_ids().len() == image.layers.len();
        is_valid.then_some(image).ok_or_else(unusable)
    }

    pub async fn blob(&self, blob: &Descriptor) -> Result<Chunks> {
        let request = self.request(Method::GET, &format!("blobs/{}", blob.digest()));
        let response = self.successful(self.send(request).await?).await?;
        let repository = self.to_string();
        let chunks = streams::exactly(blob.size(), network::body(response));
        Ok(chunks.map_err(move |error| error.context(&repository)).boxed())
    }

    /// Any 4xx counts as absent. If it is a real error, the upload fails with a better message.
    async fn has(&self, blob: &Descriptor) -> Result<bool> {
        let request = self.request(Method::HEAD, &format!("blobs/{}", blob.digest()));
        match self.send(request).await? {
            response if response.status().is_client_error() => Ok(false),
            response => self.successful(response).await.map(|_| true),
        }
    }

    /// Calls `open` only if the repository lacks the blob, and again if an upload is interrupted.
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

    /// Mounts the blob if both repositories are in one registry, and otherwise streams it.
    pub async fn copy_blob(&self, blob: &Descriptor, from: &Self) -> Result<()> {
        if from.root == self.root {
            return Ok(());
        }
        if from.host == self.host && !self.has(blob).await? {
            let mount = [("mount", blob.digest().as_ref()), ("from", from.name.as_str())];
            let response = self.send(self.upload_request().query(&mount)).await?;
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

    /// ECR does not create a repository on a push, so a missing one is created through its API.
    async fn begin_upload(&self) -> Result<Response> {
        let mut started = self.send(self.upload_request()).await?;
        if let Some(ecr) = self.ecr.as_ref().filter(|_| started.status() == StatusCode::NOT_FOUND) {
            let absent = "the repository does not exist, and the builder cannot create it";
            ecr.create_repository(&self.name).await.context(absent).context(self)?;
            started = self.send(self.upload_request()).await?;
        }
        self.successful(started).await
    }

    /// Tags an image whose layers are already in the repository, and returns its digest.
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
        let request = request.header(CONTENT_TYPE, MediaType::ImageManifest.as_ref());
        self.successful(self.send(request.body(manifest)).await?).await.map(|_| digest)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.root.clone();
        url.set_path(&format!("{}{path}", self.root.path()));
        self.http.request(method, url)
    }

    /// Credentials are never sent to another host that the registry redirects to.
    async fn authorization_for(&self, url: &Url) -> Result<Option<HeaderValue>> {
        match &self.ecr {
            _ if url.origin() != self.root.origin() => Ok(None),
            Some(ecr) => ecr.password().await.map(Some),
            None => Ok(self.authorization.lock().clone()),
        }
    }

    /// Sends a request, and logs in and repeats it if the registry asks for that.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let exchange = async {
            let retry = request.try_clone();
            let authorization = self.authorization_for(&self.root).await?;
            let response =
                network::send(&self.http, authorized(request, authorization.clone())).await?;
            // ECR answers an expired password with 403.
            let is_challenge = response.status() == StatusCode::UNAUTHORIZED
                || (response.status() == StatusCode::FORBIDDEN && self.ecr.is_some());
            let is_own = response.url().origin() == self.root.origin();
            let Some(retry) = retry.filter(|_| is_challenge && is_own) else { return Ok(response) };
            if let Some((ecr, refused)) = self.ecr.as_ref().zip(authorization) {
                ecr.forget(&refused);
                let retry = authorized(retry, Some(ecr.password().await?));
                return network::send(&self.http, retry).await;
            }
            let challenge = header(&response, WWW_AUTHENTICATE.as_str()).to_owned();
            let (answer, rejection) = match self.log_in(&challenge).await? {
                LoginResult::Try(answer) => (answer, response),
                LoginResult::Refused(rejection) => (None, rejection),
            };
            self.authorization.lock().clone_from(&answer);
            match answer {
                Some(_) => network::send(&self.http, authorized(retry, answer)).await,
                None => Ok(rejection),
            }
        };
        exchange.await.context(self)
    }

    async fn successful(&self, response: Response) -> Result<Response> {
        if response.status().is_success() {
            return Ok(response);
        }
        Err(self.error_from(response).await)
    }

    async fn error_from(&self, response: Response) -> BuildError {
        let is_token = |header: &HeaderValue| header.as_bytes().starts_with(b"Bearer ");
        let has_token = self.authorization.lock().as_ref().is_some_and(is_token);
        let auth_state = match &self.credentials {
            _ if self.ecr.is_some() => AuthState::TokenIssued,
            None => AuthState::NoCredentials,
            Some(_) if has_token => AuthState::TokenIssued,
            Some(_) => AuthState::CredentialsSent,
        };
        let Self { pushes, is_ecr, .. } = *self;
        let status = response.status();
        let body = streams::collect(network::body(response), 64 << 10).await.unwrap_or_default();
        ErrorResponse { status, body: &body, auth_state, pushes, is_ecr }.error().context(self)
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
