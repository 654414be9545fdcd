//! The layers that put a bento on top of its environment: each model, then the rest, split by size.
//!
//! They are plain tar, since weights barely shrink, and the same files always give the same bytes.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use oci_spec::image::{Descriptor, MediaType};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;
use crate::recipe::{BENTO_PATH, ENTRYPOINT};
use crate::registry::descriptor;
use crate::source::tree::{self, Entry, Tree};
use crate::streams::{self, Hasher, Size};

const BENTOML: (u32, u32) = (1034, 1034);
const PARENTS: [&str; 3] = ["home", "home/bentoml", "home/bentoml/bento"];
/// The most that every runtime can stack.
pub const MAX_LAYERS: usize = 125;
/// Further models go with the rest.
const MAX_MODEL_LAYERS: usize = 32;
const BLOCK: u64 = 512;
/// The headers of [`PARENTS`], and the end mark.
const EMPTY_LAYER_BYTES: u64 = 5 * BLOCK;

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
    /// In order, each after the directories above it.
    paths: Arc<[String]>,
    /// The directory of the model that it holds, or a part of.
    pub model: Option<String>,
}

/// How a bento is cut into layers.
#[derive(Clone, Copy)]
pub struct Split {
    pub max_size: u64,
    /// If there would be more, they are made larger.
    pub max_count: usize,
}

impl Split {
    pub const NONE: Self = Self { max_size: u64::MAX, max_count: usize::MAX };
}

/// The paths of a layer that is being filled.
#[derive(Default)]
struct Part<'a> {
    paths: Vec<&'a str>,
    listed: HashSet<&'a str>,
    size: u64,
}

impl<'a> Part<'a> {
    fn missing(&self, path: &'a str) -> Vec<&'a str> {
        let upwards = std::iter::once(path).chain(tree::ancestors(path).rev());
        Vec::from_iter(upwards.take_while(|path| !self.listed.contains(path)))
    }

    fn size_with(&self, tree: &Tree, path: &'a str) -> u64 {
        let more = self.missing(path).into_iter().map(|path| tar_size(tree, path));
        self.size.max(EMPTY_LAYER_BYTES) + more.sum::<u64>()
    }

    fn add(&mut self, tree: &Tree, path: &'a str) {
        self.size = self.size_with(tree, path);
        for path in self.missing(path).into_iter().rev() {
            self.paths.push(path);
            self.listed.insert(path);
        }
    }
}

/// The most that an entry adds to a tar file.
fn tar_size(tree: &Tree, path: &str) -> u64 {
    let blocks = |bytes: u64| BLOCK + bytes.next_multiple_of(BLOCK);
    let if_long = |bytes: usize| if bytes < 100 { 0 } else { blocks(bytes as u64 + 1) };
    if_long(PARENTS[2].len() + 1 + path.len())
        + match tree.get(path) {
            Some(Entry::File { size, .. }) => blocks(*size),
            Some(Entry::Symlink { target }) => BLOCK + if_long(target.len()),
            _ => BLOCK,
        }
}

/// Paths that do not fit in one part are split. A large file then has a part to itself, which stays
/// the same when its neighbours change.
fn parts<'a>(tree: &Tree, paths: &[&'a str], max_size: u64) -> Vec<Part<'a>> {
    let mut whole = Part::default();
    paths.iter().for_each(|path| whole.add(tree, path));
    if whole.size <= max_size {
        return vec![whole];
    }
    let (mut parts, mut open) = (Vec::new(), Part::default());
    for path in paths {
        if tar_size(tree, path) > max_size / 2 {
            parts.push_mut(Part::default()).add(tree, path);
            continue;
        }
        if !open.paths.is_empty() && open.size_with(tree, path) > max_size {
            parts.push(std::mem::take(&mut open));
        }
        open.add(tree, path);
    }
    parts.extend(Some(open).filter(|part| !part.paths.is_empty()));
    parts
}

impl Layer {
    pub fn all(
        tree: &Arc<Tree>,
        survey: &Survey,
        marks_entrypoint: bool,
        split: Split,
    ) -> Vec<Self> {
        let models = tree.subtree("models").filter(|(path, entry)| {
            path.matches('/').count() == 2 && matches!(entry, Entry::Directory { .. })
        });
        let models = Vec::from_iter(models.map(|(path, _)| path.as_str()).take(MAX_MODEL_LAYERS));
        let mut groups = vec![Vec::new(); models.len() + 1];
        for (path, _) in tree.iter() {
            let directory = tree::ancestors(path).nth(2).unwrap_or(path);
            let group = models.iter().position(|model| *model == directory);
            groups[group.unwrap_or(models.len())].push(path.as_str());
        }
        let mut max_size = split.max_size;
        loop {
            let mut layers = Vec::new();
            for (index, paths) in groups.iter().enumerate() {
                layers.extend(parts(tree, paths, max_size).into_iter().map(|part| Self {
                    tree: tree.clone(),
                    parents: survey.parents.clone(),
                    marks_entrypoint,
                    paths: part.paths.into_iter().map(str::to_owned).collect(),
                    model: models.get(index).map(|path| (*path).to_owned()),
                }));
            }
            if layers.len() <= split.max_count.max(groups.len()) {
                return layers;
            }
            max_size = max_size.saturating_mul(2);
        }
    }

    /// Why it is larger than the operator's limit, if it is.
    pub fn excess(&self, size: u64, max_size: u64) -> Option<String> {
        let limit = format!("--max-layer-size of {}", Size(max_size));
        let mut files = self.paths.iter().filter(|path| self.tree.is_file(path));
        Some(match (files.next(), files.next()) {
            _ if size <= max_size => return None,
            (Some(file), None) => format!(
                "The file {file} has a layer of {}, over the {limit}, since a file cannot be split.",
                Size(size)
            ),
            _ => format!(
                "A layer has {}, over the {limit}, since an image can have only {MAX_LAYERS}.",
                Size(size)
            ),
        })
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (tree, mut archive) = (&*self.tree, tar::Builder::new(out));
        // Some runtimes give a parent that is not listed to root.
        for (path, &(mode, user, group)) in PARENTS.iter().zip(&self.parents) {
            tree.append(&mut archive, path, &Entry::Directory { mode }, (user, group))?;
        }
        for path in self.paths.iter() {
            let Some(mut entry) = tree.get(path).cloned() else { continue };
            if let (Entry::File { mode, .. }, ENTRYPOINT, true) =
                (&mut entry, path.as_str(), self.marks_entrypoint)
            {
                *mode |= 0o111;
            }
            tree.append(&mut archive, &format!("{}/{path}", PARENTS[2]), &entry, BENTOML)?;
        }
        archive.finish()
    }

    pub async fn describe(&self) -> Result<Descriptor> {
        let layer = self.clone();
        streams::blocking(move || {
            let mut hasher = Hasher::new();
            layer.write(&mut hasher)?;
            Ok(descriptor(MediaType::ImageLayer, hasher.size, hasher.finish()))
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
        split_layers(files, Split::NONE)
    }

    fn split_layers(files: &[(&str, &str)], split: Split) -> Vec<Vec<u8>> {
        let bytes = |layer: &Layer| {
            let mut bytes = Vec::new();
            layer.write(&mut bytes).map(|()| bytes).unwrap()
        };
        Layer::all(&Arc::new(Tree::of(files)), &Survey::parse(SURVEY), true, split)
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

    /// Each entry's path and size.
    fn listing(layer: &[u8]) -> Vec<(String, u64)> {
        let mut archive = tar::Archive::new(layer);
        let entries = archive.entries().unwrap().map(Result::unwrap);
        entries.map(|it| (it.path().unwrap().display().to_string(), it.size())).collect()
    }

    #[test]
    fn split_layers_hold_every_file_once_with_its_parents_and_only_a_lone_file_passes_the_limit() {
        let split = Split { max_size: 16 << 10, max_count: MAX_LAYERS };
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let long = format!("src/{}", "d".repeat(random.usize(70..200)));
            let files = Vec::from_iter((0..random.usize(1..40)).map(|index| {
                let directory =
                    ["models/m/1", "models/m/1/a", "models/m/2", &long][random.usize(..4)];
                let most = [10, 5000, 25_000][random.usize(..3)];
                (format!("{directory}/{index}"), "x".repeat(random.usize(1..most)))
            }));
            let files = Vec::from_iter(files.iter().map(|(path, text)| (&**path, &**text)));
            let mut found = Vec::new();
            for layer in split_layers(&files, split) {
                let listed = listing(&layer);
                for (index, (path, _)) in listed.iter().enumerate() {
                    let is_listed = |parent| listed[..index].iter().any(|(it, _)| it == parent);
                    assert!(tree::ancestors(path).all(is_listed), "seed {seed}: {path}");
                }
                let own = Vec::from_iter(listed.into_iter().filter(|(_, size)| *size > 0));
                assert!(layer.len() as u64 <= split.max_size || own.len() == 1, "seed {seed}");
                found.extend(own);
            }
            let mut whole = Vec::from_iter(layers(&files).iter().flat_map(|it| listing(it)));
            whole.retain(|(_, size)| *size > 0);
            found.sort();
            whole.sort();
            assert!(found == whole && found.len() == files.len(), "seed {seed}");
        }
    }

    #[test]
    fn a_large_file_keeps_its_layer_and_too_many_layers_become_fewer() {
        let large = "x".repeat(10 << 10);
        let files = |code| [("src/a", code), ("src/b", &*large), ("src/c", &*large)];
        let split =
            |code, max_count| split_layers(&files(code), Split { max_size: 16 << 10, max_count });
        let (old, new) = (split("", 3), split("new", 3));
        assert!(old.len() == 3 && old[..2] == new[..2] && old[2] != new[2]);
        assert_eq!(split("", 2), layers(&files("")));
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
