//! Downloads from `s3://` and `gs://`. The cloud libraries only supply credentials. The download
//! uses our own client, so that it goes through the address guard and the proxy.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::signer::Signer;
use reqwest::header::AUTHORIZATION;
use reqwest::{Method, Response, Url};

use super::Downloader;
use crate::error::{BuildError, ErrorContext, Result, likely_permanent, permanent};
use crate::network;

const S3_ENDPOINT: [&str; 4] =
    ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL"];
const GCS_ENDPOINT: &str = "STORAGE_EMULATOR_HOST";

impl Downloader<'_> {
    pub(super) async fn open_in_s3(&self, path: &str) -> Result<Response> {
        let (bucket, key) = split_bucket(path)?;
        let own_endpoint = self.variable(&S3_ENDPOINT);
        let own_keys =
            self.variable(&["AWS_ACCESS_KEY_ID"]).zip(self.variable(&["AWS_SECRET_ACCESS_KEY"]));
        let is_granted =
            own_endpoint.is_none() && self.settings.grants(self.namespace, &format!("s3://{path}"));
        let builder_identity = AmazonS3Builder::from_env().with_virtual_hosted_style_request(false);
        let endpoint = own_endpoint.map(str::to_owned).or_else(|| builder_variable(&S3_ENDPOINT));
        let region = self.variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]).map(str::to_owned);
        let region =
            region.or_else(|| builder_identity.get_config_value(&AmazonS3ConfigKey::Region));
        let own_identity = own_keys.map(|(id, secret)| {
            let own = AmazonS3Builder::new().with_access_key_id(id).with_secret_access_key(secret);
            self.variable(&["AWS_SESSION_TOKEN"]).into_iter().fold(own, AmazonS3Builder::with_token)
        });
        let signer = own_identity.or(is_granted.then_some(builder_identity));

        let get = async |region: &str| {
            if !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
                return Err(permanent!("{region:?} is not a region"));
            }
            let root =
                endpoint.clone().unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
            let mut url = object_url(&root, bucket, &key)?;
            if let Some(signer) = signer.clone() {
                let store = signer.with_endpoint(root.trim_end_matches('/')).with_region(region);
                let store = store.with_bucket_name(bucket).build().map_err(credentials_error)?;
                let signed = store.signed_url(Method::GET, &key, 15 * network::TIMEOUT).await;
                url = signed.map_err(credentials_error)?;
            }
            self.get(url, own_endpoint.is_none()).await
        };
        let mut response = get(region.as_deref().unwrap_or("us-east-1")).await?;
        let actual = response.headers().get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        if let Some(region) = actual.filter(|_| !response.status().is_success()).map(str::to_owned)
        {
            response = get(&region).await?;
        }
        explain_missing_credentials(response, signer.is_some())
    }

    pub(super) async fn open_in_gcs(&self, path: &str) -> Result<Response> {
        let (bucket, key) = split_bucket(path)?;
        let own_endpoint = self.variable(&[GCS_ENDPOINT]);
        let is_granted =
            own_endpoint.is_none() && self.settings.grants(self.namespace, &format!("gs://{path}"));
        let account = match self.variable(&["GOOGLE_SERVICE_ACCOUNT_KEY"]) {
            Some(key) => Some(GoogleCloudStorageBuilder::new().with_service_account_key(key)),
            None => is_granted.then(GoogleCloudStorageBuilder::from_env),
        };
        let root = own_endpoint.map(str::to_owned).or_else(|| builder_variable(&[GCS_ENDPOINT]));
        let url =
            object_url(root.as_deref().unwrap_or("https://storage.googleapis.com"), bucket, &key)?;
        let http = &self.network.client(own_endpoint.is_none(), self.namespace)?;
        let mut request = http.request(Method::GET, url);
        let is_signed = account.is_some();
        if let Some(account) = account {
            let store = account.with_bucket_name(bucket).build().map_err(credentials_error)?;
            let token = store.credentials().get_credential().await.map_err(credentials_error)?;
            let bearer = network::secret_header(&format!("Bearer {}", token.bearer))?;
            request = request.header(AUTHORIZATION, bearer);
        }
        explain_missing_credentials(network::send(http, request).await?, is_signed)
    }
}

fn builder_variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok())
}

fn split_bucket(path: &str) -> Result<(&str, Path)> {
    let is_bucket = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let parts = path.split_once('/').filter(|(bucket, key)| is_bucket(bucket) && !key.is_empty());
    let parts = parts.and_then(|(bucket, key)| Some((bucket, Path::parse(key).ok()?)));
    parts.ok_or_else(|| permanent!("expected a bucket and a key with no empty, . or .. part"))
}

fn object_url(root: &str, bucket: &str, key: &Path) -> Result<Url> {
    let mut url = network::parse_url(root).context("the store's endpoint")?;
    let segments = url.path_segments_mut();
    let schemeless = |()| permanent!("the store's endpoint must start with https:// or http://");
    segments.map_err(schemeless)?.pop_if_empty().push(bucket).extend(key.as_ref().split('/'));
    Ok(url)
}

fn credentials_error(error: object_store::Error) -> BuildError {
    BuildError::caused_by(&error).context("cannot get credentials for the bucket")
}

fn explain_missing_credentials(response: Response, is_signed: bool) -> Result<Response> {
    if is_signed || ![401, 403].contains(&response.status().as_u16()) {
        return Ok(response);
    }
    Err(likely_permanent!(
        "the server answered {}, and no credentials were sent: name a Secret in \
         downloaderContainerEnvFrom, or have an operator add --build-grant",
        response.status()
    ))
}
