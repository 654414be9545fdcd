//! Validates BentoRequests and Bentos. No message repeats a URL, since it may be signed.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar};
use serde::Deserialize;
use serde_json::Value;

use super::{BentoRequestSpec, BentoSpec, Open};
use crate::problem::{Path, Problems};
use crate::schema::{Checker, parse_spec};

const MAX_MODELS: usize = 100;
/// The limit on build arguments, on variables and on sources of variables. Each may cost an API
/// call.
const MAX_ENTRIES: usize = 200;
const MAX_NAME_BYTES: usize = 1024;
/// The limit on the fields that are copied to the Bento, as JSON. The request's status holds them
/// too.
pub const MAX_CONTENTS_BYTES: usize = 48 << 10;
const TAG_FORM: &str = "must be name:version, each of at most 63 letters, digits, '_', '-' or '.'";
const UNSUPPORTED_ANNOTATIONS: [(&str, &str); 2] = [
    (
        "yatai.ai/yatai-image-builder-separate-models",
        "models on separate volumes are not supported; each gets its own layer of the image",
    ),
    ("yatai.ai/image-stored-in-s3", "layers in S3 are not supported; images go to a registry"),
];

/// Splits `name:version`. Both parts are safe to use as path segments.
pub fn split_tag(tag: &str) -> Option<(&str, &str)> {
    let is_part = |part: &str| {
        part.len() <= 63
            && part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    };
    tag.split_once(':').filter(|(name, version)| is_part(name) && is_part(version))
}

pub fn check_bento(object: &Value) -> Problems {
    static CHECKER: LazyLock<Checker> = LazyLock::new(Checker::of::<BentoSpec>);
    let mut problems = CHECKER.check(object);
    let spec = &object["spec"];
    if spec.is_object() && spec["tag"].is_null() && spec["bentoTag"].is_null() {
        problems.error(Path::of(["spec", "tag"]), "is required");
    }
    problems
}

/// Returns the spec only if there are no errors.
pub fn check_request(object: &Value) -> (Option<BentoRequestSpec>, Problems) {
    static CHECKER: LazyLock<Checker> = LazyLock::new(Checker::of::<BentoRequestSpec>);
    let mut problems = CHECKER.check(object);
    for (name, why) in UNSUPPORTED_ANNOTATIONS {
        if object["metadata"]["annotations"][name] == "true" {
            problems.error(Path::of(["metadata", "annotations", name]), why);
        }
    }
    crate::after::check(object, &mut problems);
    let mut spec = object["spec"].clone();
    crate::json::drop_nulls(&mut spec);
    let spec = parse_spec(&spec, &mut problems).inspect(|spec| check_spec(spec, &mut problems));
    (spec.filter(|_| !problems.has_errors()), problems)
}

fn check_spec(spec: &BentoRequestSpec, problems: &mut Problems) {
    let at = |field| Path::of(["spec", field]);
    if split_tag(&spec.bento_tag).is_none() {
        problems.error(at("bentoTag"), TAG_FORM);
    }
    check_url(spec.download_url.as_deref(), at("downloadUrl"), problems);
    if spec.contents.models.len() > MAX_MODELS {
        problems.error(at("models"), format!("may have at most {MAX_MODELS} entries"));
    }
    check_sizes(spec, problems);
    for (index, model) in spec.contents.models.iter().enumerate() {
        let path = at("models").index(index);
        if split_tag(&model.tag).is_none() {
            problems.error(path.field("tag"), TAG_FORM);
        }
        check_url(model.download_url.as_deref(), path.field("downloadUrl"), problems);
    }
    for (index, argument) in spec.build_args.iter().enumerate() {
        if argument.split_once('=').is_none_or(|(name, _)| name.is_empty()) {
            problems.error(at("buildArgs").index(index), "must be NAME=value");
        }
    }
    match spec.image_build_timeout {
        Some(..=-1) => problems.error(at("imageBuildTimeout"), "must not be negative"),
        Some(1..1_000_000_000) => problems
            .warn(at("imageBuildTimeout"), "is in nanoseconds, so this is less than a second"),
        _ => {}
    }
    let sources = &spec.downloader_container_env_from;
    check_each::<EnvFromSource>(sources, &at("downloaderContainerEnvFrom"), problems);
    let variables = &spec.image_builder_extra_container_env;
    check_each::<EnvVar>(variables, &at("imageBuilderExtraContainerEnv"), problems);
}

fn check_sizes(spec: &BentoRequestSpec, problems: &mut Problems) {
    let at = |field| Path::of(["spec", field]);
    for (field, count) in [
        ("buildArgs", spec.build_args.len()),
        ("downloaderContainerEnvFrom", spec.downloader_container_env_from.len()),
        ("imageBuilderExtraContainerEnv", spec.image_builder_extra_container_env.len()),
    ] {
        if count > MAX_ENTRIES {
            problems.error(at(field), format!("may have at most {MAX_ENTRIES} entries"));
        }
    }
    let secret = &spec.docker_config_json_secret_name;
    for (field, name) in [("image", &spec.image), ("dockerConfigJsonSecretName", secret)] {
        if name.as_ref().is_some_and(|name| name.len() > MAX_NAME_BYTES) {
            problems.error(at(field), format!("is longer than {MAX_NAME_BYTES} bytes"));
        }
    }
    let mut contents = spec.contents.clone();
    contents.models.iter_mut().for_each(|model| model.download_url = None);
    if serde_json::json!(contents).to_string().len() > MAX_CONTENTS_BYTES {
        let message = format!(
            "serviceName, context, runners, models and manifest come to over {} KiB",
            MAX_CONTENTS_BYTES >> 10
        );
        problems.error(Path::of(["spec"]), message);
    }
}

fn check_url(url: Option<&str>, path: Path, problems: &mut Problems) {
    let known = |url: &str| {
        let parts = url.split_once("://").filter(|(_, rest)| !rest.is_empty());
        parts.is_some_and(|(scheme, _)| ["http", "https", "s3", "gs"].contains(&scheme))
    };
    if url.is_some_and(|url| !url.is_empty() && !known(url)) {
        problems.error(path, "must start with http://, https://, s3:// or gs://");
    }
}

fn check_each<'a, T: Deserialize<'a>>(items: &'a [Open], path: &Path, problems: &mut Problems) {
    for (index, item) in items.iter().enumerate() {
        if let Err(error) = T::deserialize(&item.0) {
            problems.error(path.index(index), error.to_string());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_error_of_a_request_is_named_by_its_field() {
        let (spec, problems) = check_request(&json!({
            "metadata": {"annotations": {"yatai.ai/image-stored-in-s3": "true"}},
            "spec": {
                "bentoTag": "iris",
                "downloadUrl": "ftp://host/a?signature=hush",
                "buildArgs": ["A=1", "B"],
                "models": [{"tag": "m:.."}],
                "runners": null,
            },
        }));
        let fields = Vec::from_iter(problems.errors().map(|problem| problem.path.to_string()));
        let expected = [
            "metadata.annotations[yatai.ai/image-stored-in-s3]",
            "spec.bentoTag",
            "spec.downloadUrl",
            "spec.models[0].tag",
            "spec.buildArgs[1]",
        ];
        assert_eq!(fields, expected);
        assert!(spec.is_none() && !problems.refusal().contains("hush"));
    }

    #[test]
    fn a_request_past_a_limit_is_refused() {
        for (field, value, words) in [
            ("image", json!("a".repeat(1025)), "spec.image: is longer than 1024"),
            ("buildArgs", json!(vec!["A=1"; 201]), "spec.buildArgs: may have at most 200"),
            ("runners", json!([{"name": "a".repeat(50_000)}]), "come to over 48 KiB"),
        ] {
            let request = json!({"spec": {"bentoTag": "a:1", field: value}});
            let refusal = check_request(&request).1.refusal();
            assert!(refusal.contains(words), "{refusal}");
        }
    }

    #[test]
    fn a_bento_takes_either_name_for_its_tag() {
        let is_valid = |spec| !check_bento(&json!({"spec": spec})).has_errors();
        assert!(is_valid(json!({"tag": "a:1", "image": "a"})));
        assert!(is_valid(json!({"bentoTag": "a:1", "image": "a"})));
        assert!(!is_valid(json!({"image": "a"})));
    }
}
