//! Where a Notification posts, and one signed request to it.
//!
//! A URL may be a secret, so errors never include the URL or the response's body.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Method, StatusCode, Url};
use ring::hmac;
use slipway_reconcile::ApiError;
use slipway_resources::notification::{NotificationSpec, SECRET_LABEL, SecretKey};
use slipway_runtime::guard::GuardedClients;

use crate::message::Message;

pub struct Endpoint {
    url: Url,
    key: Option<hmac::Key>,
}

/// Why an event was not delivered.
pub struct DeliveryError {
    pub message: String,
    pub retry_after: Option<SignedDuration>,
    /// The endpoint rejected this particular event, and may accept the next.
    pub is_rejection: bool,
}

impl From<String> for DeliveryError {
    fn from(message: String) -> Self {
        Self { message, retry_after: None, is_rejection: false }
    }
}

/// Any other error status concerns the endpoint, its URL or the key, and so affects every event.
const REJECTIONS: [StatusCode; 4] = [
    StatusCode::BAD_REQUEST,
    StatusCode::CONFLICT,
    StatusCode::PAYLOAD_TOO_LARGE,
    StatusCode::UNPROCESSABLE_ENTITY,
];

impl Endpoint {
    pub async fn of(
        spec: &NotificationSpec,
        name: &str,
        secrets: &Api<Secret>,
    ) -> Result<Self, String> {
        let read = |inline, from| inline_or_secret(inline, from, name, secrets);
        let url = read(&spec.url, &spec.url_from).await?;
        let url = url.and_then(|url| Url::parse(url.trim()).ok());
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let key = read(&spec.signing_key, &spec.signing_key_from).await?;
        Ok(Self {
            url: url.ok_or("The URL is not like https://example.com/path.")?,
            key: key.as_deref().map(signing_key).transpose()?,
        })
    }

    pub async fn post(
        &self,
        clients: &GuardedClients,
        namespace: &str,
        message: &Message,
    ) -> Result<(), DeliveryError> {
        let Message { id, content_type, body, .. } = message;
        let unreachable = |error: anyhow::Error| {
            DeliveryError::from(format!("Cannot reach the endpoint: {}", error.root_cause()))
        };
        let http = clients.client(namespace).map_err(|error| unreachable(error.into()))?;
        let time = Timestamp::now().as_second();
        let mut request = http
            .request(Method::POST, self.url.clone())
            .header(CONTENT_TYPE, *content_type)
            .header("webhook-id", id)
            .header("webhook-timestamp", time);
        if let Some(key) = &self.key {
            request = request.header("webhook-signature", signature(key, id, time, body));
        }
        let response = http.send(request.body(body.clone())).await;
        let response = response.map_err(|error| unreachable(error.into()))?;
        if response.status().is_success() {
            return Ok(());
        }
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        Err(DeliveryError {
            message: format!("The endpoint answered {}.", response.status()),
            retry_after: retry_after.map(SignedDuration::from_secs),
            is_rejection: REJECTIONS.contains(&response.status()),
        })
    }
}

async fn inline_or_secret(
    inline: &Option<String>,
    from: &Option<SecretKey>,
    owner: &str,
    secrets: &Api<Secret>,
) -> Result<Option<String>, String> {
    let Some(SecretKey { name, key }) = from else { return Ok(inline.clone()) };
    let secret = secrets.get_opt(name).await.map_err(ApiError::from);
    let secret = secret.map_err(|error| format!("Cannot read the Secret {name}: {error}"))?;
    // A missing Secret and an unlabelled one get the same error, which reveals no other Secret.
    let secret = secret.filter(|it| it.labels().get(SECRET_LABEL).is_some_and(|it| it == owner));
    let missing = || format!("There is no Secret {name} with the label {SECRET_LABEL}={owner}.");
    let bytes = secret.ok_or_else(missing)?.data.and_then(|mut data| data.remove(key));
    let text = bytes.and_then(|bytes| String::from_utf8(bytes.0).ok());
    text.map(Some).ok_or_else(|| format!("The Secret {name} has no text under the key {key:?}."))
}

fn signing_key(text: &str) -> Result<hmac::Key, &'static str> {
    let bytes = BASE64_STANDARD.decode(text.trim().trim_start_matches("whsec_")).ok();
    let bytes = bytes.filter(|bytes| (24..=64).contains(&bytes.len())).ok_or(
        "The signing key is not 24 to 64 bytes in base64; `openssl rand -base64 32` makes one.",
    )?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

fn signature(key: &hmac::Key, id: &str, time: i64, body: &str) -> String {
    let tag = hmac::sign(key, format!("{id}.{time}.{body}").as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_people_save_it_and_a_weak_one_is_refused() {
        let sign = |key: &str| signing_key(key).map(|key| signature(&key, "id", 1, "{}"));
        let key = BASE64_STANDARD.encode([7; 32]);
        assert_eq!(sign(&format!("whsec_{key}\r\n")).unwrap(), sign(&key).unwrap());
        assert!(sign("whsec_c2hvcnQ=").is_err() && sign("not base64").is_err());
    }
}
