//! Yatai's two kinds: a BentoRequest asks for an image, and a Bento names one that is ready.

mod check;
mod crd;
mod spec;
mod status;

use kube::core::ApiResource;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub use check::{MAX_CONTENTS_BYTES, check_bento, check_request, split_tag};
pub use crd::{bento_crd, request_crd};
pub use spec::*;
pub use status::*;

pub const GROUP: &str = "resources.yatai.ai";
pub const API_VERSION: &str = "resources.yatai.ai/v1alpha1";

pub fn request_resource() -> ApiResource {
    ApiResource::erase::<BentoRequest>(&())
}

pub fn bento_resource() -> ApiResource {
    ApiResource::erase::<Bento>(&())
}

/// Annotations on a request.
pub mod annotation {
    pub const FORCE: &str = "yatai.ai/force-build-image";
    /// The misspelling is yatai-image-builder's.
    pub const TAG_PREFIX: &str = "yatai.ai/bento-storage-namepsace";
    pub const AWS_SECRET: &str = "yatai.ai/aws-access-key-secret-name";
    pub const INSECURE: &str = "yatai.ai/docker-registry-insecure";
    /// `"false"` builds in full even where the fast path would do.
    pub const FAST_PATH: &str = "slipway.dev/fast-path";
    /// Any new value makes a request run again.
    pub const RETRY: &str = "slipway.dev/retry";
    pub(super) const AFFECTING_BUILDS: &[&str] =
        &[FORCE, TAG_PREFIX, AWS_SECRET, INSECURE, FAST_PATH, RETRY];
}

/// What a pod in the build namespace has in place of an owner reference, which cannot cross
/// namespaces. Anyone can write these, so they count only on pods of that namespace.
pub mod origin {
    pub const NAMESPACE_LABEL: &str = "slipway.dev/request-namespace";
    /// The request, as `NAMESPACE/NAME`.
    pub const REQUEST_ANNOTATION: &str = "slipway.dev/request";
    pub const UID_ANNOTATION: &str = "slipway.dev/request-uid";
}

/// Labels on a build pod.
pub mod label {
    pub const IS_BUILDER: &str = "yatai.ai/is-bento-image-builder";
    pub const REPOSITORY: &str = "yatai.ai/bento-repository";
    pub const VERSION: &str = "yatai.ai/bento";
    pub const REQUEST: &str = "yatai.ai/bento-request";
}

/// The SHA-256 of a text, in hexadecimal.
pub fn hash(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Identifies the edit of a request that a build is for. It includes the annotations that affect a
/// build, since changing those does not raise the generation.
pub fn revision(generation: i64, annotations: &Value) -> String {
    let values = annotation::AFFECTING_BUILDS.iter().map(|name| &annotations[name]);
    // Only where it is set, since stored revisions were made without it.
    let values = Vec::from_iter(values.chain(annotations.get(crate::after::AFTER)));
    hash(&json!([generation, values]).to_string())[..16].to_owned()
}

/// A URL without the parts that may hold credentials.
pub fn public_url(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let host_end = rest.find('/').unwrap_or(rest.len());
    format!("{scheme}://{}", &rest[rest[..host_end].rfind('@').map_or(0, |at| at + 1)..])
}

/// The text itself if it is a valid label value, and otherwise a prefix of it and a hash.
pub fn label_value(text: &str) -> String {
    if !text.is_empty() && crate::labels::is_label_value(text) {
        return text.to_owned();
    }
    let start = text.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-');
    start.skip_while(|c| *c == '-').take(52).chain(hash(text).chars().take(11)).collect()
}
