//! Parses `bento.yaml` and `model.yaml`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use slipway_resources::bento::{self, BentoContext, Contents};

use super::tree::FileTree;
use crate::error::{Result, permanent};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Description {
    name: String,
    version: String,
    bentoml_version: Option<String>,
    models: Option<Vec<Model>>,
    services: Option<Vec<Service>>,
    runners: Option<Vec<Runner>>,
}

#[derive(Debug, Deserialize)]
struct Model {
    tag: String,
    registry: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Service {
    models: Option<Vec<Model>>,
}

#[derive(Debug, Deserialize)]
struct Runner {
    name: String,
    runnable_type: Option<String>,
    models: Option<Vec<String>>,
}

impl Description {
    /// Reads the file, which must describe `tag`.
    pub fn read(tree: &FileTree, path: &str, tag: &str) -> Result<Self> {
        let description: Self = serde_saphyr::from_str(&tree.text(path)?).map_err(|error| {
            let error = error.to_string();
            permanent!("{path}: {}", error.lines().next().unwrap_or_default())
        })?;
        let found = format!("{}:{}", description.name, description.version);
        if !found.eq_ignore_ascii_case(tag) {
            return Err(permanent!("the archive holds {found}, not {tag}"));
        }
        Ok(description)
    }

    /// The models that the image must hold. Hugging Face's are fetched when the service starts.
    pub fn models(&self) -> BTreeSet<&str> {
        let of_services = self.services.iter().flatten().flat_map(|service| &service.models);
        let all = self.models.iter().chain(of_services).flatten();
        let stored = all.filter(|model| model.registry.as_deref() != Some("huggingface"));
        stored.map(|model| model.tag.as_str()).collect()
    }

    pub fn contents(&self) -> Contents {
        let runner = |runner: &Runner| bento::Runner {
            name: runner.name.clone(),
            runnable_type: runner.runnable_type.clone(),
            model_tags: runner.models.clone().unwrap_or_default(),
            manifest: None,
        };
        let model = |tag: &str| bento::Model { tag: tag.to_owned(), ..bento::Model::default() };
        Contents {
            context: Some(BentoContext { bentoml_version: self.bentoml_version.clone() }),
            runners: self.runners.iter().flatten().map(runner).collect(),
            models: self.models().into_iter().map(model).collect(),
            ..Contents::default()
        }
    }
}

/// Fills the gaps in a request's contents from those `found` in its bento, and removes the download
/// URLs.
pub fn merge_contents(requested: &Contents, found: Contents) -> Contents {
    let mut all = requested.clone();
    all.context = all.context.filter(|it| it.bentoml_version.is_some()).or(found.context);
    let indexes: BTreeMap<_, _> = requested.runners.iter().map(|it| &it.name).zip(0..).collect();
    for runner in found.runners {
        match indexes.get(&runner.name) {
            Some(&index) => {
                let given: &mut bento::Runner = &mut all.runners[index];
                given.runnable_type = given.runnable_type.take().or(runner.runnable_type);
                if given.model_tags.is_empty() {
                    given.model_tags = runner.model_tags;
                }
            }
            None => all.runners.push(runner),
        }
    }
    let is_new = |model: &bento::Model| requested.models.iter().all(|given| given.tag != model.tag);
    all.models.extend(found.models.into_iter().filter(is_new));
    all.models.iter_mut().for_each(|model| model.download_url = None);
    all
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TEXT: &str = "\u{feff}name: iris\r\nversion: 1e5\r\nbentoml_version: 1.1.11\r\nlabels: {}\r\n\
        models: [{tag: 'a:1'}]\r\nrunners: [{name: r, runnable_type: T, models: ['a:1']}]\r\n\
        services: [{models: [{tag: 'b:2'}, {tag: 'org/c:3', registry: huggingface}]}, {models: }]\r\n";

    #[test]
    fn a_request_is_filled_in_from_the_bento_and_loses_its_urls() {
        let found =
            Description::read(&FileTree::of(&[("b", TEXT)]), "b", "iris:1e5").unwrap().contents();
        let requested = json!({
            "runners": [{"name": "r", "manifest": {"livezEndpoint": "/up"}}],
            "models": [{"tag": "b:2", "downloadUrl": "https://store/b?signature=1"}],
        });
        let expected = json!({
            "context": {"bentomlVersion": "1.1.11"},
            "runners": [{"name": "r", "runnableType": "T", "modelTags": ["a:1"], "manifest": {"livezEndpoint": "/up"}}],
            "models": [{"tag": "b:2"}, {"tag": "a:1"}],
        });
        assert_eq!(
            json!(merge_contents(&serde_json::from_value(requested).unwrap(), found)),
            expected
        );
    }

    #[test]
    fn another_bento_is_refused() {
        let error = Description::read(&FileTree::of(&[("b", TEXT)]), "b", "iris:v2").unwrap_err();
        assert_eq!(error.message, "the archive holds iris:1e5, not iris:v2");
    }
}
