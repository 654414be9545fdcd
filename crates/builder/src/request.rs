//! The revision of a BentoRequest that a build works on.

use serde_json::{Value, json};
use slipway_reconcile::Key;
use slipway_resources::after::Predecessor;
use slipway_resources::bento::{self, BentoRequestSpec, annotation, public_url};

pub struct BuildRequest {
    pub key: Key,
    pub uid: String,
    pub namespace_uid: String,
    pub revision: String,
    /// The work that it has waited for.
    pub after: Option<Predecessor>,
    pub spec: BentoRequestSpec,
    pub annotations: Value,
}

impl BuildRequest {
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations[name].as_str().filter(|value| !value.is_empty())
    }

    pub fn is_forced(&self) -> bool {
        self.annotation(annotation::FORCE) == Some("true")
    }

    /// Identifies this revision in the images that it pushes.
    pub fn run_id(&self) -> String {
        format!("{}/{}", self.uid, self.revision)
    }

    /// A digest of what the request asks for. It leaves out the signatures of URLs, which change
    /// while the file stays the same.
    pub fn inputs(&self) -> String {
        let Self { spec, key, .. } = self;
        let url = |url| non_empty(url).map(without_signature);
        let models = spec.contents.models.iter().map(|it| (&it.tag, url(&it.download_url)));
        let sources = (&spec.bento_tag, url(&spec.download_url), Vec::from_iter(models));
        let method = self.annotation(annotation::FAST_PATH);
        let nodes = &json!(spec.image_builder_extra_pod_spec)["nodeSelector"];
        bento::hash(&json!([key.namespace, sources, spec.build_args, method, nodes]).to_string())
    }
}

/// Splits a URL into its location and the query parameters that may select a file.
fn without_signature(url: &str) -> (String, Vec<&str>) {
    const SIGNING: [&str; 8] =
        ["x-amz-", "x-goog-", "signature=", "expires=", "sig=", "se=", "st=", "token="];
    let signs = |pair: &str| SIGNING.iter().any(|it| pair.to_ascii_lowercase().starts_with(it));
    let query = url.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
    (public_url(url), query.filter(|pair| !signs(pair)).collect())
}

/// Clients written in Go send an empty string for a field that is not set.
pub fn non_empty(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

/// The owner reference that makes a BentoRequest an object's controller.
pub fn owner_reference(name: &str, uid: &str) -> Value {
    json!({"apiVersion": bento::API_VERSION, "kind": "BentoRequest", "name": name, "uid": uid, "controller": true})
}

#[cfg(test)]
impl BuildRequest {
    pub fn of(spec: Value, annotations: Value) -> Self {
        Self {
            key: Key::new("team", "iris"),
            uid: "u".into(),
            namespace_uid: "n".into(),
            revision: "2".into(),
            after: None,
            spec: serde_json::from_value(spec).unwrap(),
            annotations,
        }
    }
}

#[test]
fn a_new_signature_is_the_same_input_and_another_file_is_not() {
    let inputs = |query: &str| {
        let spec = json!({"bentoTag": "a:1", "downloadUrl": format!("https://a/b?{query}")});
        BuildRequest::of(spec, Value::Null).inputs()
    };
    assert_eq!(inputs("id=1&X-Amz-Signature=a"), inputs("X-Amz-Signature=b&id=1"));
    assert_ne!(inputs("id=1"), inputs("id=2"));
}
