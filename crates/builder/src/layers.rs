//! The layers that add a bento to its environment: one for each model, then one for the rest, each
//! split further by size.
//!
//! They are uncompressed tar, since model weights barely compress. The same files always give the
//! same bytes.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use oci_spec::image::{Descriptor, MediaType};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;
use crate::recipe::{BENTO_PATH, ENTRYPOINT};
use crate::registry::descriptor;
use crate::source::tree::{self, FileTree, TreeEntry};
use crate::streams::{self, Hasher, Size};

/// The user and group IDs of `bentoml` in BentoML's images.
const BENTOML_OWNER: (u32, u32) = (1034, 1034);
/// The bento's directory in the image, and the directories above it.
const PARENTS: [&str; 3] = ["home", "home/bentoml", "home/bentoml/bento"];
/// The most layers that every container runtime can mount.
pub const MAX_LAYERS: usize = 125;
/// Any further models share the last layer with the code.
const MAX_MODEL_LAYERS: usize = 32;
const BLOCK: u64 = 512;
/// The tar headers of [`PARENTS`], and the two blocks that end an archive.
const EMPTY_LAYER_BYTES: u64 = 5 * BLOCK;

/// The facts about a built environment that appending layers depends on. They are stored in an
/// annotation of the environment's manifest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvironmentInfo {
    /// The mode, user and group of each of [`PARENTS`].
    parents: Vec<(u32, u32, u32)>,
    /// The symbolic links below the bento's directory.
    links: Vec<String>,
    /// Whether the user `bentoml` has the IDs in [`BENTOML_OWNER`].
    has_stock_user: bool,
}

impl EnvironmentInfo {
    /// Parses the report that `build.sh` wrote. A truncated one rules out the fast path.
    pub fn parse(text: &str) -> Self {
        let parent = |line: &str| {
            let mut fields = line.strip_prefix("directory ")?.split(' ');
            let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
            Some((mode, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        let lines = || text.lines().filter(|_| text.ends_with("\nend\n"));
        let link = |line: &str| Some(line.strip_prefix("link ./")?.to_owned());
        Self {
            parents: lines().filter_map(parent).collect(),
            links: lines().filter_map(link).collect(),
            has_stock_user: lines().any(|line| line == "user 1034 1034"),
        }
    }

    /// Why appending layers would not give the same result as the Dockerfile's `COPY`, if so.
    pub fn fast_path_obstacle(&self, config: &Value, tree: &FileTree) -> Option<String> {
        let is_directory =
            |link: &&String| matches!(tree.get(link), Some(TreeEntry::Directory { .. }));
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
    tree: Arc<FileTree>,
    parents: Vec<(u32, u32, u32)>,
    chmod_entrypoint: bool,
    /// Sorted so that each path follows the directories above it.
    paths: Arc<[String]>,
    /// The directory of the model that the layer holds, wholly or in part.
    pub model: Option<String>,
}

#[derive(Clone, Copy)]
pub struct LayerLimits {
    pub max_size: u64,
    /// `max_size` is raised if it would take more layers than this.
    pub max_count: usize,
}

impl LayerLimits {
    pub const NONE: Self = Self { max_size: u64::MAX, max_count: usize::MAX };
}

/// A layer that is being filled.
#[derive(Default)]
struct PendingLayer<'a> {
    paths: Vec<&'a str>,
    listed: HashSet<&'a str>,
    size: u64,
}

impl<'a> PendingLayer<'a> {
    /// The path and its ancestors, as far as they are not in the layer yet.
    fn missing(&self, path: &'a str) -> Vec<&'a str> {
        let upwards = std::iter::once(path).chain(tree::ancestors(path).rev());
        Vec::from_iter(upwards.take_while(|path| !self.listed.contains(path)))
    }

    fn size_with(&self, tree: &FileTree, path: &'a str) -> u64 {
        let more = self.missing(path).into_iter().map(|path| tar_size(tree, path));
        self.size.max(EMPTY_LAYER_BYTES) + more.sum::<u64>()
    }

    fn add(&mut self, tree: &FileTree, path: &'a str) {
        self.size = self.size_with(tree, path);
        for path in self.missing(path).into_iter().rev() {
            self.paths.push(path);
            self.listed.insert(path);
        }
    }
}

/// An upper bound on the bytes that an entry adds to a tar file.
fn tar_size(tree: &FileTree, path: &str) -> u64 {
    let blocks = |bytes: u64| BLOCK + bytes.next_multiple_of(BLOCK);
    let if_long = |bytes: usize| if bytes < 100 { 0 } else { blocks(bytes as u64 + 1) };
    if_long(PARENTS[2].len() + 1 + path.len())
        + match tree.get(path) {
            Some(TreeEntry::File { size, .. }) => blocks(*size),
            Some(TreeEntry::Symlink { target }) => BLOCK + if_long(target.len()),
            _ => BLOCK,
        }
}

/// Splits the paths into layers of at most `max_size`. If they need several, each large file gets
/// its own, so that its digest stays the same when other files change.
fn parts<'a>(tree: &FileTree, paths: &[&'a str], max_size: u64) -> Vec<PendingLayer<'a>> {
    let mut whole = PendingLayer::default();
    paths.iter().for_each(|path| whole.add(tree, path));
    if whole.size <= max_size {
        return vec![whole];
    }
    let mut parts = Vec::new();
    let mut current = PendingLayer::default();
    for path in paths {
        if tar_size(tree, path) > max_size / 2 {
            parts.push_mut(PendingLayer::default()).add(tree, path);
            continue;
        }
        if !current.paths.is_empty() && current.size_with(tree, path) > max_size {
            parts.push(std::mem::take(&mut current));
        }
        current.add(tree, path);
    }
    parts.extend(Some(current).filter(|part| !part.paths.is_empty()));
    parts
}

impl Layer {
    pub fn all(
        tree: &Arc<FileTree>,
        info: &EnvironmentInfo,
        chmod_entrypoint: bool,
        limits: LayerLimits,
    ) -> Vec<Self> {
        let models = tree.subtree("models").filter(|(path, entry)| {
            path.matches('/').count() == 2 && matches!(entry, TreeEntry::Directory { .. })
        });
        let models = Vec::from_iter(models.map(|(path, _)| path.as_str()).take(MAX_MODEL_LAYERS));
        let mut groups = vec![Vec::new(); models.len() + 1];
        for (path, _) in tree.iter() {
            let directory = tree::ancestors(path).nth(2).unwrap_or(path);
            let group = models.iter().position(|model| *model == directory);
            groups[group.unwrap_or(models.len())].push(path.as_str());
        }
        let mut max_size = limits.max_size;
        loop {
            let mut layers = Vec::new();
            for (index, paths) in groups.iter().enumerate() {
                layers.extend(parts(tree, paths, max_size).into_iter().map(|part| Self {
                    tree: tree.clone(),
                    parents: info.parents.clone(),
                    chmod_entrypoint,
                    paths: part.paths.into_iter().map(str::to_owned).collect(),
                    model: models.get(index).map(|path| (*path).to_owned()),
                }));
            }
            if layers.len() <= limits.max_count.max(groups.len()) {
                return layers;
            }
            max_size = max_size.saturating_mul(2);
        }
    }

    /// Explains why the layer is over `--max-layer-size`, if it is.
    pub fn oversize_note(&self, size: u64, max_size: u64) -> Option<String> {
        if size <= max_size {
            return None;
        }
        let excess = format!("{}, over the --max-layer-size of {}", Size(size), Size(max_size));
        let mut files = self.paths.iter().filter(|path| self.tree.is_file(path));
        Some(match (files.next(), files.next()) {
            (Some(file), None) => {
                format!("The file {file} has a layer of {excess}, since a file cannot be split.")
            }
            _ => format!("A layer has {excess}, since an image can have only {MAX_LAYERS}."),
        })
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let tree = &*self.tree;
        let mut archive = tar::Builder::new(out);
        // Some runtimes make root the owner of a parent directory that a layer does not list.
        for (path, &(mode, user, group)) in PARENTS.iter().zip(&self.parents) {
            tree.append(&mut archive, path, &TreeEntry::Directory { mode }, (user, group))?;
        }
        for path in self.paths.iter() {
            let Some(mut entry) = tree.get(path).cloned() else { continue };
            if let (TreeEntry::File { mode, .. }, ENTRYPOINT, true) =
                (&mut entry, path.as_str(), self.chmod_entrypoint)
            {
                *mode |= 0o111;
            }
            tree.append(&mut archive, &format!("{}/{path}", PARENTS[2]), &entry, BENTOML_OWNER)?;
        }
        archive.finish()
    }

    pub async fn descriptor(&self) -> Result<Descriptor> {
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

    const INFO: &str = "directory 755 0 0\ndirectory 700 1034 1034\ndirectory 755 1034 1034\n\
                          user 1034 1034\nlink ./data\nend\n";

    fn layers(files: &[(&str, &str)]) -> Vec<Vec<u8>> {
        split_layers(files, LayerLimits::NONE)
    }

    fn split_layers(files: &[(&str, &str)], limits: LayerLimits) -> Vec<Vec<u8>> {
        let bytes = |layer: &Layer| {
            let mut bytes = Vec::new();
            layer.write(&mut bytes).map(|()| bytes).unwrap()
        };
        Layer::all(&Arc::new(FileTree::of(files)), &EnvironmentInfo::parse(INFO), true, limits)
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
        let limits = LayerLimits { max_size: 16 << 10, max_count: MAX_LAYERS };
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
            for layer in split_layers(&files, limits) {
                let listed = listing(&layer);
                for (index, (path, _)) in listed.iter().enumerate() {
                    let is_listed = |parent| listed[..index].iter().any(|(it, _)| it == parent);
                    assert!(tree::ancestors(path).all(is_listed), "seed {seed}: {path}");
                }
                let own = Vec::from_iter(listed.into_iter().filter(|(_, size)| *size > 0));
                assert!(layer.len() as u64 <= limits.max_size || own.len() == 1, "seed {seed}");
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
        let split = |code, max_count| {
            split_layers(&files(code), LayerLimits { max_size: 16 << 10, max_count })
        };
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
    fn an_unusual_environment_rules_out_the_fast_path() {
        let config = json!({"config": {"WorkingDir": BENTO_PATH}});
        let has_obstacle = |info: &str, file| {
            EnvironmentInfo::parse(info)
                .fast_path_obstacle(&config, &FileTree::of(&[(file, "")]))
                .is_some()
        };
        assert!(!has_obstacle(INFO, "src/a"));
        assert!(has_obstacle(INFO, "data/a"));
        assert!(has_obstacle(&INFO.replace("user 1034", "user 1000"), "src/a"));
        assert!(has_obstacle(&INFO.replace("end\n", ""), "src/a"));
    }
}
