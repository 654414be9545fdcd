//! Stands in for ECR's API, which checks signatures, and for EKS's Pod Identity agent.

use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;
use ring::{digest, hmac};
use serde_json::{Value, json};
use slipway_tests::bento::serve_inside;
use slipway_tests::{Cluster, unique_name};

use super::hosted::Hosted;

pub const REGISTRY: &str = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";
pub const SECRET: &str = "hush";

pub struct Aws {
    pub url: String,
    pub account: Arc<Mutex<Account>>,
}

#[derive(Default)]
pub struct Account {
    pub may_create: bool,
    /// A password's stated lifetime. The test decides its real one.
    pub password_seconds: i64,
    /// The key that asked for each password.
    pub logins: Vec<String>,
}

impl Aws {
    pub fn start(cluster: &Cluster, registry: &Hosted) -> Self {
        let account = Account { password_seconds: 12 * 3600, ..Account::default() };
        let (account, registry) = (Arc::new(Mutex::new(account)), registry.clone());
        let shared = account.clone();
        let api = async move |headers: HeaderMap, body: String| {
            let (status, answer) = match signer(&headers, &body) {
                Some(key) => shared.lock().answer(&registry, key, &headers, &body),
                None => (StatusCode::BAD_REQUEST, json!({"__type": "InvalidSignatureException"})),
            };
            (status, answer.to_string())
        };
        let agent = async |headers: HeaderMap| {
            let keys = json!({
                "AccessKeyId": "POD", "SecretAccessKey": SECRET, "Token": "session",
                "Expiration": "2999-01-01T00:00:00Z",
            });
            let is_known = headers["authorization"] == "hush-token";
            is_known.then(|| keys.to_string()).ok_or(StatusCode::FORBIDDEN)
        };
        let routes = Router::new().route("/", post(api)).route("/agent", get(agent));
        Self { url: format!("http://{}", serve_inside(cluster, routes)), account }
    }

    /// What STS answers for a web identity.
    pub fn assumed_role() -> String {
        format!(
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
             <AccessKeyId>WEB</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
             <SessionToken>session</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>\
             </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
        )
    }
}

impl Account {
    fn answer(
        &mut self,
        registry: &Hosted,
        key: String,
        headers: &HeaderMap,
        body: &str,
    ) -> (StatusCode, Value) {
        let input: Value = serde_json::from_str(body).unwrap();
        let refused = |kind| (StatusCode::BAD_REQUEST, json!({"__type": kind}));
        let target = headers["x-amz-target"].to_str().unwrap();
        match target.strip_prefix("AmazonEC2ContainerRegistry_V20150921.") {
            Some("GetAuthorizationToken") => {
                let token = BASE64_STANDARD.encode(format!("AWS:{}", unique_name()));
                registry.state().logins.insert(format!("Basic {token}"));
                self.logins.push(key);
                let end = (Timestamp::now().as_second() + self.password_seconds) as f64;
                let data = json!({"authorizationToken": token, "expiresAt": end});
                (StatusCode::OK, json!({"authorizationData": [data]}))
            }
            Some("CreateRepository")
                if self.may_create && input["registryId"] == REGISTRY[..12] =>
            {
                let name = input["repositoryName"].as_str().unwrap().to_owned();
                match registry.state().repositories.insert(name) {
                    true => (StatusCode::OK, json!({})),
                    false => refused("RepositoryAlreadyExistsException"),
                }
            }
            _ => refused("AccessDeniedException"),
        }
    }
}

/// The key whose Signature Version 4 the request bears, for ECR in the registry's region.
fn signer(headers: &HeaderMap, body: &str) -> Option<String> {
    let header = |name: &str| headers.get(name).map_or("", |it| it.to_str().unwrap());
    let field = |name| header("authorization").split_once(name)?.1.split(',').next();
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let hash = |text: &str| hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref());
    let (key, names) = (field("Credential=")?.split_once('/')?.0, field("SignedHeaders=")?);
    let lines = String::from_iter(names.split(';').map(|it| format!("{it}:{}\n", header(it))));
    let request = hash(&format!("POST\n/\n\n{lines}\n{names}\n{}", hash(body)));
    let time = header("x-amz-date");
    let scope = [&time[..8], "eu-west-1", "ecr", "aws4_request"];
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{}\n{request}", scope.join("/"));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let signature = sign(scope.into_iter().fold(format!("AWS4{SECRET}").into_bytes(), sign), &text);
    let has_session = key == "KEYS" || header("x-amz-security-token") == "session";
    (has_session && hex(&signature) == field("Signature=")?).then(|| key.to_owned())
}
