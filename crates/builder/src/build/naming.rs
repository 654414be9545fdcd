//! Chooses the repository and the tag of a request's image.

use slipway_resources::bento::{self, annotation};

use crate::error::{Result, permanent, transient};
use crate::reference::{Reference, is_tag};
use crate::request::{BuildRequest, non_empty};
use crate::settings::Settings;

/// The tag prefix of environments and cached steps. A request's image may not use it.
pub const RESERVED_PREFIX: &str = "slipway-";
const MAX_TAG_BYTES: usize = 128;

pub fn image(settings: &Settings, request: &BuildRequest) -> Result<Reference> {
    if let Some(text) = non_empty(&request.spec.image) {
        let image =
            Reference::parse(text).filter(|image| !image.version().starts_with(RESERVED_PREFIX));
        return image.ok_or_else(|| {
            permanent!(
                "spec.image is not an image's name, or its tag starts with {RESERVED_PREFIX}"
            )
        });
    }
    let namespace = &*request.key.namespace;
    let missing = || transient!("the request names no image, and the builder has no --registry");
    let repository = cache(settings, namespace).ok_or_else(missing)?;
    let own_prefix = settings.registry_tag_namespace.then_some(namespace);
    let prefix = request.annotation(annotation::TAG_PREFIX).or(own_prefix);
    let start = prefix.map_or("yatai.".to_owned(), |prefix| format!("yatai.{prefix}."));
    let mut tag = format!("{start}{}", request.spec.bento_tag.replace(':', "."));
    if tag.len() > MAX_TAG_BYTES {
        tag = format!("{start}{}", &bento::hash(&request.spec.bento_tag)[..32]);
    }
    if !is_tag(&tag) {
        let name = annotation::TAG_PREFIX;
        return Err(permanent!("the annotation {name} does not fit in an image's tag"));
    }
    Ok(Reference { tag: Some(tag), ..repository })
}

/// The namespace's own repository, which also holds its environments.
pub fn cache(settings: &Settings, namespace: &str) -> Option<Reference> {
    let host = settings.registry.as_ref()?.host.clone();
    let repository = settings.repository_of(namespace);
    Some(Reference { host, repository, tag: None, digest: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn name(flags: &str, spec: Value, annotations: Value) -> Result<String> {
        let settings = Settings::from_flags(&format!("--registry=https://r.test/v2/ {flags}"));
        image(&settings, &BuildRequest::of(spec, annotations)).map(|image| image.to_string())
    }

    #[test]
    fn each_namespace_has_a_repository_unless_upstreams_names_are_chosen() {
        let iris = |flags, annotations| name(flags, json!({"bentoTag": "iris:v1"}), annotations);
        assert_eq!(iris("", Value::Null).unwrap(), "r.test/yatai-bentos/team:yatai.iris.v1");
        let shared = "--registry-repository=yatai-bentos --registry-tag-namespace";
        assert_eq!(iris(shared, Value::Null).unwrap(), "r.test/yatai-bentos:yatai.team.iris.v1");
        let prefixed = |prefix| iris(shared, json!({annotation::TAG_PREFIX: prefix}));
        assert_eq!(prefixed("x").unwrap(), "r.test/yatai-bentos:yatai.x.iris.v1");
        assert!(prefixed("../a").is_err());
    }

    #[test]
    fn a_long_tag_is_shortened_and_a_reserved_one_refused() {
        let long = format!("{0}:{0}", "a".repeat(63));
        let shortened = name("", json!({"bentoTag": long}), Value::Null).unwrap();
        assert_eq!(shortened.split_once(":yatai.").unwrap().1.len(), 32);
        let reserved = json!({"bentoTag": "a:1", "image": "r.test/a:slipway-env-1"});
        assert!(name("", reserved, Value::Null).is_err());
    }
}
