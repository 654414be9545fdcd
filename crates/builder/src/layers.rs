//! The layers that put a bento on top of its environment: one for each model, then the rest.
//!
//! They are plain tar, since weights barely shrink, and the same files always give the same bytes.

use std::io::{self, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::fault::Result;
use crate::recipe::{BENTO_PATH, ENTRYPOINT};
use crate::registry::Descriptor;
use crate::source::tree::{self, Entry, Tree};
use crate::streams::{self, Hasher};

const BENTOML: (u32, u32) = (1034, 1034);
const PARENTS: [&str; 3] = ["home", "home/bentoml", "home/bentoml/bento"];
/// With a base's own, more would pass the 127 layers that runtimes can stack.
const MAX_MODEL_LAYERS: usize = 32;

/// What must be known of a built environment before layers can go on top of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    /// The mode, user and group of each of [`PARENTS`].
    parents: Vec<(u32, u32, u32)>,
    /// The symbolic links below the bento's directory.
    links: Vec<String>,
    has_stock_user: bool,
}

impl Survey {
    /// Reads what `build.sh` wrote. A survey that is cut short allows nothing.
    pub fn parse(text: &str) -> Self {
        let parent = |line: &str| {
            let mut fields = line.strip_prefix("directory ")?.split(' ');
            let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
            Some((mode, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        let lines = || text.lines().filter(|_| text.ends_with("\nend\n"));
        Self {
            parents: lines().filter_map(parent).collect(),
            links: lines()
                .filter_map(|line| Some(line.strip_prefix("link ./")?.to_owned()))
                .collect(),
            has_stock_user: lines().any(|line| line == "user 1034 1034"),
        }
    }

    /// Why appended layers would differ from a `COPY`, if they would.
    pub fn objection(&self, config: &Value, tree: &Tree) -> Option<String> {
        let is_directory = |link: &&String| matches!(tree.get(link), Some(Entry::Directory { .. }));
        if self.parents.len() != PARENTS.len() || config["config"]["WorkingDir"] != BENTO_PATH {
            Some(format!("the environment does not have the usual directory {BENTO_PATH}"))
        } else if !self.has_stock_user {
            Some("the environment's user bentoml is not 1034:1034".to_owned())
        } else {
            let link = self.links.iter().find(is_directory)?;
            Some(format!("the environment has a link where the bento has the directory {link}"))
        }
    }
}

#[derive(Clone)]
pub struct Layer {
    tree: Arc<Tree>,
    parents: Vec<(u32, u32, u32)>,
    marks_entrypoint: bool,
    /// The directories that have a layer each.
    models: Arc<[String]>,
    /// The one of them that this layer holds, if any.
    pub model: Option<String>,
}

impl Layer {
    pub fn all(tree: &Arc<Tree>, survey: &Survey, marks_entrypoint: bool) -> Vec<Self> {
        let models = tree.subtree("models").filter(|(path, entry)| {
            path.matches('/').count() == 2 && matches!(entry, Entry::Directory { .. })
        });
        let models: Arc<[String]> =
            models.map(|(path, _)| path.clone()).take(MAX_MODEL_LAYERS).collect();
        let (tree, parents) = (tree.clone(), survey.parents.clone());
        let rest = Self { tree, parents, marks_entrypoint, models: models.clone(), model: None };
        let each = models.iter().map(|path| Self { model: Some(path.clone()), ..rest.clone() });
        each.chain([rest.clone()]).collect()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (tree, mut archive) = (&*self.tree, tar::Builder::new(out));
        // Some runtimes give a parent that is not listed to root.
        for (path, &(mode, user, group)) in PARENTS.iter().zip(&self.parents) {
            tree.append(&mut archive, path, &Entry::Directory { mode }, (user, group))?;
        }
        let mut append = |(path, entry): (&str, &Entry)| {
            let mut entry = entry.clone();
            if let (Entry::File { mode, .. }, ENTRYPOINT, true) =
                (&mut entry, path, self.marks_entrypoint)
            {
                *mode |= 0o111;
            }
            tree.append(&mut archive, &format!("{}/{path}", PARENTS[2]), &entry, BENTOML)
        };
        if let Some(model) = &self.model {
            tree::ancestors(model)
                .filter_map(|path| Some((path, tree.get(path)?)))
                .try_for_each(&mut append)?;
            tree.subtree(model).try_for_each(|(path, entry)| append((path, entry)))?;
        } else {
            let is_of_model = |path: &str| {
                let directory = tree::ancestors(path).nth(2).unwrap_or(path);
                self.models.iter().any(|model| model == directory)
            };
            tree.iter()
                .filter(|(path, _)| !is_of_model(path))
                .try_for_each(|(path, entry)| append((path, entry)))?;
        }
        archive.finish()
    }

    pub async fn describe(&self) -> Result<Descriptor> {
        let layer = self.clone();
        streams::blocking(move || {
            let mut hasher = Hasher::new();
            layer.write(&mut hasher)?;
            Ok(Descriptor::plain_layer(hasher.size, hasher.finish()))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SURVEY: &str = "directory 755 0 0\ndirectory 700 1034 1034\ndirectory 755 1034 1034\n\
                          user 1034 1034\nlink ./data\nend\n";

    fn layers(files: &[(&str, &str)]) -> Vec<Vec<u8>> {
        let bytes = |layer: &Layer| {
            let mut bytes = Vec::new();
            layer.write(&mut bytes).map(|()| bytes).unwrap()
        };
        Layer::all(&Arc::new(Tree::of(files)), &Survey::parse(SURVEY), true)
            .iter()
            .map(bytes)
            .collect()
    }

    #[test]
    fn a_models_layer_depends_on_that_model_alone() {
        let old = layers(&[("models/m/1/w", "weights"), ("models/m/latest", "1"), ("src/a", "")]);
        let new = layers(&[
            ("src/a", "new"),
            ("models/m/2/w", ""),
            ("models/m/latest", "2"),
            ("models/m/1/w", "weights"),
        ]);
        assert_eq!((old.len(), new.len()), (2, 3));
        assert!(old[0] == new[0] && old[1] != new[2]);
    }

    #[test]
    fn parents_keep_their_owners_and_the_entrypoint_becomes_executable() {
        let layers = layers(&[(ENTRYPOINT, ""), ("models/m/1/w", "")]);
        let mut archive = tar::Archive::new(&layers[1][..]);
        let listed = Vec::from_iter(archive.entries().unwrap().map(|entry| {
            let header = entry.unwrap().header().clone();
            let name = header.path().unwrap().file_name().unwrap().display().to_string();
            format!("{name} {:o} {}", header.mode().unwrap(), header.uid().unwrap())
        }));
        let expected = "home 755 0, bentoml 700 1034, bento 755 1034, env 755 1034, docker 755 1034, \
                        entrypoint.sh 755 1034, models 755 1034, m 755 1034";
        assert_eq!(listed.join(", "), expected);
    }

    #[test]
    fn an_unusual_environment_is_objected_to() {
        let config = json!({"config": {"WorkingDir": BENTO_PATH}});
        let objects = |survey: &str, file| {
            Survey::parse(survey).objection(&config, &Tree::of(&[(file, "")])).is_some()
        };
        assert!(!objects(SURVEY, "src/a"));
        assert!(objects(SURVEY, "data/a"));
        assert!(objects(&SURVEY.replace("user 1034", "user 1000"), "src/a"));
        assert!(objects(&SURVEY.replace("end\n", ""), "src/a"));
    }
}
