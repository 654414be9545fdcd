//! Uses the builder's AWS identity to get Amazon ECR passwords and to create missing repositories.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use object_store::aws::{
    AmazonS3Builder, AmazonS3ConfigKey as Key, AwsAuthorizer, AwsCredentialProvider,
};
use object_store::client::HttpRequest;
use object_store::{Certificate, ClientOptions, RetryConfig};
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Url};
use serde_json::{Value, json};
use slipway_reconcile::journal;
use slipway_runtime::guard::Http;

use crate::error::{BuildError, ErrorContext, Result, transient};
use crate::network::{self, Network};
use crate::settings::Settings;

pub struct Ecr {
    http: Http,
    /// Used only for its AWS credential chain, never to reach a bucket.
    identity: Option<AmazonS3Builder>,
    /// By host. Only hosts that the operator configured are added, which bounds the map.
    logins: Mutex<HashMap<String, Arc<EcrLogin>>>,
}

/// The login to one account's registry in one region.
pub struct EcrLogin {
    http: Http,
    ecr_host: EcrHost,
    api: Url,
    credentials: AwsCredentialProvider,
    password: Mutex<Option<Password>>,
}

#[derive(Clone)]
struct Password {
    header: HeaderValue,
    renew_at: Timestamp,
    expires_at: Timestamp,
}

/// The account and endpoints that an ECR host name implies.
#[derive(Debug, PartialEq, Eq)]
struct EcrHost {
    account: String,
    region: String,
    api_host: String,
    sts_host: String,
}

pub fn is_ecr(host: &str) -> bool {
    EcrHost::of(host).is_some()
}

impl EcrHost {
    fn of(host: &str) -> Option<Self> {
        let (account, rest) = host.split_once('.')?;
        let (kind, rest) = rest.strip_prefix("dkr")?.get(1..)?.split_once('.')?;
        let (region, domain) = rest.split_once('.')?;
        let (api_host, sts_domain) = match (kind, domain) {
            ("ecr", "amazonaws.com" | "amazonaws.com.cn") => {
                (format!("api.ecr.{region}.{domain}"), domain)
            }
            ("ecr-fips", "amazonaws.com") => (format!("ecr-fips.{region}.{domain}"), domain),
            ("ecr" | "ecr-fips", "on.aws") => (format!("{kind}.{region}.api.aws"), "amazonaws.com"),
            _ => return None,
        };
        let sts_host = format!("sts.{region}.{sts_domain}");
        let is_account = account.len() == 12 && account.bytes().all(|it| it.is_ascii_digit());
        is_account.then_some(Self {
            account: account.to_owned(),
            region: region.to_owned(),
            api_host,
            sts_host,
        })
    }
}

/// Whether the environment configures an AWS identity. Without one, the library would fall back to
/// the instance metadata service. That gives the node's role and not the pod's, so it is used only
/// if a variable names its address.
fn has_identity(builder: &AmazonS3Builder) -> bool {
    let sources: [&[Key]; 5] = [
        &[Key::AccessKeyId],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
        &[Key::MetadataEndpoint],
    ];
    sources.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some()))
}

impl Ecr {
    pub fn new(settings: &Settings, network: &Network) -> anyhow::Result<Self> {
        let mut builder = AmazonS3Builder::from_env();
        if let Ok(address) = std::env::var("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
            builder = builder.with_metadata_endpoint(address.trim_end_matches('/'));
        }
        let ca_bundle = Certificate::from_pem_bundle(network.ca_bundle.as_deref().unwrap_or(b""))?;
        let mut options =
            ca_bundle.into_iter().fold(ClientOptions::new(), ClientOptions::with_root_certificate);
        // STS is the only source of credentials that is off the node, and so may need the proxy.
        let uses_sts = builder.get_config_value(&Key::WebIdentityTokenFile).is_some();
        if let Some(proxy) = settings.build_proxy.as_ref().filter(|_| uses_sts) {
            options = options.with_proxy_url(proxy.expose());
            options = options.with_proxy_excludes(&settings.build_no_proxy);
        }
        // Fail fast: the build is retried anyway, and shows the error in its status.
        let retry = RetryConfig { max_retries: 1, ..RetryConfig::default() };
        let builder = builder.with_client_options(options).with_retry(retry);
        Ok(Self {
            http: network.trusted.clone(),
            identity: Some(builder.with_bucket_name("none")).filter(has_identity),
            logins: Mutex::default(),
        })
    }

    /// `None` unless the host is ECR's and the builder has an identity.
    pub fn login(&self, host: &str) -> Result<Option<Arc<EcrLogin>>> {
        let Some((ecr_host, identity)) = EcrHost::of(host).zip(self.identity.as_ref()) else {
            return Ok(None);
        };
        if let Some(login) = self.logins.lock().get(host) {
            return Ok(Some(login.clone()));
        }
        let sts = identity.get_config_value(&Key::StsEndpoint);
        let sts = sts.unwrap_or_else(|| format!("https://{}", ecr_host.sts_host));
        let store = identity.clone().with_config(Key::StsEndpoint, sts).build();
        let api = std::env::var("AWS_ENDPOINT_URL_ECR");
        let api = api.unwrap_or_else(|_| format!("https://{}", ecr_host.api_host));
        let login = Arc::new(EcrLogin {
            http: self.http.clone(),
            api: network::parse_url(&api).context("AWS_ENDPOINT_URL_ECR")?,
            credentials: store.map_err(credentials_error)?.credentials().clone(),
            password: Mutex::default(),
            ecr_host,
        });
        self.logins.lock().insert(host.to_owned(), login.clone());
        Ok(Some(login))
    }
}

impl EcrLogin {
    /// The `Authorization` header. It is renewed at half its lifetime, and the old one is used
    /// while renewal fails.
    pub async fn password(&self) -> Result<HeaderValue> {
        let cached = self.password.lock().clone();
        let now = Timestamp::now();
        if let Some(cached) = cached.as_ref().filter(|it| now < it.renew_at) {
            return Ok(cached.header.clone());
        }
        match self.new_password(now).await {
            Ok(new) => Ok(self.password.lock().insert(new).header.clone()),
            Err(error) => {
                let mut old = cached.filter(|it| now < it.expires_at).ok_or(error.clone())?;
                tracing::warn!(%error, "the password for ECR could not be renewed");
                old.renew_at = now + now.duration_until(old.expires_at) / 8;
                Ok(self.password.lock().insert(old).header.clone())
            }
        }
    }

    /// Drops a password that the registry has refused.
    pub fn forget(&self, refused: &HeaderValue) {
        self.password.lock().take_if(|it| it.header == refused);
    }

    /// Succeeds if the repository already exists.
    pub async fn create_repository(&self, name: &str) -> Result<()> {
        let input = json!({"registryId": self.ecr_host.account, "repositoryName": name});
        self.call("CreateRepository", input).await.map(drop)
    }

    async fn new_password(&self, now: Timestamp) -> Result<Password> {
        let answer = self.call("GetAuthorizationToken", json!({})).await?;
        let data = &answer["authorizationData"][0];
        let expires_at = data["expiresAt"].as_f64().map(|it| Timestamp::from_second(it as i64));
        let (Some(token), Some(Ok(expires_at))) = (data["authorizationToken"].as_str(), expires_at)
        else {
            return Err(transient!("ecr:GetAuthorizationToken gave no token"));
        };
        let header = network::secret_header(&format!("Basic {token}"))?;
        Ok(Password { header, renew_at: now + now.duration_until(expires_at) / 2, expires_at })
    }

    /// Every error is transient, since the operator can fix a role or a policy.
    async fn call(&self, action: &str, input: Value) -> Result<Value> {
        let credential = self.credentials.get_credential().await.map_err(credentials_error)?;
        let exchange = async {
            let mut signed = HttpRequest::new(input.to_string().into());
            *signed.method_mut() = Method::POST;
            *signed.uri_mut() =
                self.api.as_str().parse().map_err(|it| BuildError::caused_by(&it))?;
            let target = format!("AmazonEC2ContainerRegistry_V20150921.{action}");
            let headers = signed.headers_mut();
            headers
                .insert("x-amz-target", target.parse().map_err(|it| BuildError::caused_by(&it))?);
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.1"));
            // The library would panic on a token that no header can hold.
            credential.token.as_deref().map(network::secret_header).transpose()?;
            network::secret_header(&credential.key_id)?;
            let signer = AwsAuthorizer::new(&credential, "ecr", &self.ecr_host.region);
            signer.try_authorize(&mut signed, None).map_err(credentials_error)?;

            let request = self.http.request(Method::POST, self.api.clone());
            let request = request.headers(signed.headers().clone()).body(input.to_string());
            let response = network::send(&self.http, request).await?;
            let status = response.status();
            let answer = network::json(response).await;
            if status.is_success() {
                return answer;
            }
            let answer = answer.unwrap_or_default();
            // AWS may put a namespace before the error's type, or a URL after it.
            let error_type = answer["__type"].as_str().unwrap_or_default();
            if error_type.split(['#', ':']).any(|it| it == "RepositoryAlreadyExistsException") {
                return Ok(answer);
            }
            let detail = ["__type", "message", "Message"].map(|field| answer[field].as_str());
            let detail = Vec::from_iter(detail.into_iter().flatten()).join(": ");
            // After a bad signature, AWS goes on to quote the request with its session token.
            let detail = journal::head(detail.lines().next().unwrap_or_default(), 500);
            Err(transient!("AWS answered {status} ({detail})"))
        };
        exchange.await.map_err(|error: BuildError| transient!("ecr:{action}: {error}"))
    }
}

fn credentials_error(error: object_store::Error) -> BuildError {
    BuildError::caused_by(&error).context("cannot get credentials for the builder's AWS identity")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_amazons_own_hosts_are_ecr_and_each_names_its_api() {
        for (rest, api) in [
            ("dkr.ecr.eu-west-1.amazonaws.com", Some("api.ecr.eu-west-1.amazonaws.com")),
            ("dkr.ecr.cn-north-1.amazonaws.com.cn", Some("api.ecr.cn-north-1.amazonaws.com.cn")),
            ("dkr.ecr-fips.us-east-1.amazonaws.com", Some("ecr-fips.us-east-1.amazonaws.com")),
            ("dkr-ecr.us-east-1.on.aws", Some("ecr.us-east-1.api.aws")),
            ("dkr.ecr.eu-west-1.amazonaws.com.example", None),
            ("dkr.ecr.eu-west-1.amazonaws.com:5000", None),
            ("dkr", None),
        ] {
            let ecr_host = EcrHost::of(&format!("123456789012.{rest}"));
            assert_eq!(ecr_host.as_ref().map(|it| &*it.api_host), api, "{rest}");
        }
        assert!(!is_ecr("bucket.dkr.ecr.eu-west-1.amazonaws.com") && !is_ecr("public.ecr.aws"));
    }

    #[test]
    fn half_an_identity_does_not_lead_to_the_nodes_metadata() {
        let with = |keys: &[Key]| {
            has_identity(
                &keys.iter().fold(AmazonS3Builder::new(), |it, key| it.with_config(*key, "a")),
            )
        };
        assert!(with(&[Key::WebIdentityTokenFile, Key::RoleArn]));
        assert!(!with(&[]) && !with(&[Key::RoleArn, Key::ContainerCredentialsFullUri]));
    }
}
