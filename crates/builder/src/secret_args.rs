//! Keeps the values of the operator's secret build arguments out of what a build leaves behind.
//!
//! buildah writes each argument into the history of every later step, and BentoML's Dockerfiles
//! copy arguments into the image's variables.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::{Result, permanent};
use crate::registry::Image;

pub const SECRET: &str = "yatai-image-builder-build-args";
/// The start of the placeholder that replaces a value in an image's configuration.
const PLACEHOLDER: &str = "(hidden:";
/// A shorter value could occur in a large layer by chance.
const SHORTEST_IN_LAYER: usize = 8;

/// The secret arguments that one build can see.
#[derive(Default)]
pub struct SecretArgs {
    /// Each secret text and its placeholder, longest first.
    masks: Vec<(String, String)>,
    /// By name, the values that occur nowhere in the build's public inputs.
    private: BTreeMap<String, String>,
}

impl SecretArgs {
    /// `public` is the text of everything else that goes into the image's configuration. A value
    /// that also occurs there, such as `1` or `true`, is masked only in `NAME=value`.
    pub fn new(all: &BTreeMap<String, String>, public: &str) -> Self {
        let mut args = Self::default();
        // buildah passes a step only the arguments that are declared, and the proxy variables.
        let is_passed =
            |name: &str| public.contains(name) || name.to_ascii_lowercase().ends_with("_proxy");
        for (name, value) in all {
            // A value that was read from a file often ends with a line break.
            let (trimmed, pair) = (value.trim(), format!("{name}={value}"));
            if trimmed.is_empty() || !is_passed(name) {
                continue;
            }
            if !public.contains(&pair) {
                args.masks.push((pair, format!("{name}={PLACEHOLDER}={name})")));
            }
            if !public.contains(trimmed) {
                args.masks.push((trimmed.to_owned(), format!("{PLACEHOLDER}{name})")));
                args.private.insert(name.clone(), trimmed.to_owned());
            }
        }
        args.masks.sort_by_key(|(text, _)| Reverse(text.len()));
        args
    }

    /// Replaces each value by its placeholder, before a step is cached.
    pub fn mask(&self, step: &Image) -> Image {
        rewrite(step, &Vec::from_iter(self.masks.iter().map(|(text, mask)| (&**text, &**mask))))
    }

    /// Restores the values in a cached step. buildah reuses a step only if it is unchanged.
    pub fn unmask(&self, step: &Image) -> Image {
        rewrite(step, &Vec::from_iter(self.masks.iter().map(|(text, mask)| (&**mask, &**text))))
    }

    /// Prepares an image for pushing: masks the values, and removes the variables that held one.
    pub fn redact(&self, image: &Image) -> Result<Image> {
        let masked = self.mask(image);
        if masked.config == image.config {
            return Ok(masked);
        }
        let mut config = masked.configuration();
        let is_masked = |value: &Value| value.to_string().contains(PLACEHOLDER);
        if let Some(Value::Array(variables)) = config.pointer_mut("/config/Env") {
            variables.retain(|variable| !is_masked(variable));
        }
        let mut fields = config["config"].as_object().into_iter().flatten();
        match fields.find(|(field, value)| *field != "Labels" && is_masked(value)) {
            Some((field, _)) => Err(permanent!(
                "the Dockerfile puts a value of the Secret {SECRET} in the image's {field:.40}"
            )),
            None => Ok(Image { config: config.to_string(), ..masked }),
        }
    }

    /// By name, the longest line of each value. `build.sh` fails if a layer contains one.
    pub fn search_patterns(&self) -> impl Iterator<Item = (&str, &str)> {
        self.private.iter().filter_map(|(name, value)| {
            let longest = value.lines().map(str::trim).max_by_key(|line| line.len())?;
            (longest.len() >= SHORTEST_IN_LAYER).then_some((&**name, longest))
        })
    }

    /// A script for `sed` that takes the values out of the build's output.
    pub fn log_filter(&self) -> String {
        let lines = self.private.values().flat_map(|value| value.lines()).map(str::trim);
        let mut lines = Vec::from_iter(lines.filter(|line| !line.is_empty()));
        lines.sort_by_key(|line| Reverse(line.len()));
        let escaped = |c: char| r"\/.*[]^$".contains(c).then_some('\\').into_iter().chain([c]);
        let pattern = |line: &str| String::from_iter(line.chars().flat_map(escaped));
        lines.into_iter().map(|line| format!("s/{}/(hidden)/g\n", pattern(line))).collect()
    }
}

/// Replaces texts in the parts of an image's configuration that a Dockerfile can set.
fn rewrite(image: &Image, replacements: &[(&str, &str)]) -> Image {
    let before = image.configuration();
    let mut config = before.clone();
    for (part, value) in config.as_object_mut().into_iter().flatten() {
        match (&**part, value) {
            ("history", Value::Array(steps)) => {
                let fields = steps.iter_mut().filter_map(Value::as_object_mut).flatten();
                let texts = fields.filter(|(field, _)| *field != "created");
                texts.for_each(|(_, text)| rewrite_all(text, replacements));
            }
            ("config" | "container_config", Value::Object(fields)) => {
                let generated = ["Hostname", "Image"];
                let texts =
                    fields.iter_mut().filter(|(field, _)| !generated.contains(&field.as_str()));
                texts.for_each(|(_, text)| rewrite_all(text, replacements));
            }
            ("author", author) => rewrite_all(author, replacements),
            _ => {}
        }
    }
    let config = if config == before { image.config.clone() } else { config.to_string() };
    Image { config, layers: image.layers.clone() }
}

fn rewrite_all(value: &mut Value, replacements: &[(&str, &str)]) {
    match value {
        Value::String(text) => *text = replace_each(text, replacements),
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite_all(item, replacements)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                rewrite_all(&mut field, replacements);
                fields.insert(replace_each(&key, replacements), field);
            }
        }
        _ => {}
    }
}

/// Replaces in a single pass, so that nothing is replaced inside a replacement.
fn replace_each(mut rest: &str, replacements: &[(&str, &str)]) -> String {
    let mut text = String::new();
    while !rest.is_empty() {
        let next = &rest[..rest.ceil_char_boundary(1)];
        let found = replacements.iter().copied().find(|(old, _)| rest.starts_with(old));
        let (old, new) = found.unwrap_or((next, next));
        text += new;
        rest = &rest[old.len()..];
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const DOCKERFILE: &str = "ARG TOKEN\nARG DEBUG\nENV TOKEN=$TOKEN WORKERS=1";

    fn args(token: &str) -> SecretArgs {
        let all = [("TOKEN", token), ("DEBUG", "1"), ("UNUSED", "bentoml-user")];
        SecretArgs::new(&all.map(|(name, value)| (name.into(), value.into())).into(), DOCKERFILE)
    }

    fn image(token: &str, user: &str) -> Image {
        let variables = [format!("TOKEN={token}"), format!("URL=a:{token}@b"), "WORKERS=1".into()];
        let config = json!({
            "config": {"Env": variables, "User": user, "Labels": {token: token}},
            "container_config": {"Env": variables},
            "history": [{"created_by": format!("|2 DEBUG=1 TOKEN={token} /bin/sh -c true")}],
        });
        Image { config: config.to_string(), layers: Vec::new() }
    }

    #[test]
    fn no_value_stays_in_an_image_or_a_step_and_a_step_can_be_restored() {
        for token in ["sesame", "sesame & \"é\" <a>", "sesame\n", "one\nsesame"] {
            let (args, built) = (args(token), image(token, "bentoml-user"));
            let (step, pushed) = (args.mask(&built), args.redact(&built).unwrap());
            for config in [&step.config, &pushed.config] {
                assert!(!config.contains("sesame") && !config.contains("DEBUG=1"), "{config}");
            }
            assert_eq!(args.unmask(&step).configuration(), built.configuration());
            let runtime = &pushed.configuration()["config"];
            assert_eq!(runtime["Env"], json!(["WORKERS=1"]));
            assert_eq!(runtime["User"], "bentoml-user");
        }
    }

    #[test]
    fn an_image_that_could_not_run_without_a_value_is_refused() {
        let refusal = args("sesame").redact(&image("sesame", "sesame")).err().unwrap();
        assert!(refusal.message.ends_with("in the image's User"), "{refusal}");
    }

    #[test]
    fn only_values_that_the_build_lacks_otherwise_are_looked_for() {
        let args = args("a/b.c*[d]\nxy");
        assert_eq!(Vec::from_iter(args.search_patterns()), [("TOKEN", "a/b.c*[d]")]);
        assert_eq!(args.log_filter(), "s/a\\/b\\.c\\*\\[d\\]/(hidden)/g\ns/xy/(hidden)/g\n");
    }
}
