//! Analyses a bento's Dockerfile: which steps make the environment, and whether they can be built
//! without the code.

mod dockerfile;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io::Write;

use self::dockerfile::Instruction;
use crate::error::Result;
use crate::source::tree::{self, FileTree, TreeEntry};
use crate::streams::{self, Hasher};

pub const DOCKERFILE: &str = "env/docker/Dockerfile";
pub const ENTRYPOINT: &str = "env/docker/entrypoint.sh";
pub const BENTO_PATH: &str = "/home/bentoml/bento";
/// Limits the work of hashing the files that steps copy.
const MAX_INSTRUCTIONS: usize = 500;
/// A Dockerfile whose steps together copy more than this many times the bento's size gets a full
/// build.
const MAX_HASHED_COPIES: u64 = 8;
const METADATA_KEYWORDS: [&str; 6] = ["EXPOSE", "USER", "ENTRYPOINT", "CMD", "ENV", "LABEL"];
const STANDARD_CLEAN_UPS: [&str; 3] =
    ["rm -rf /var/lib/{apt,cache,log}", "rm -rf /var/cache/yum", "rm -rf /var/cache/apk/*"];

pub struct Recipe {
    pub dockerfile: String,
    /// The first stage's base image, if `FROM` names it literally and has no flags.
    pub base: Option<String>,
    /// The IDs of the Dockerfile's secret mounts.
    pub secrets: BTreeSet<String>,
    /// The Dockerfile may use images other than `base`, which the pod must pull itself.
    pub pulls_other_images: bool,
    /// The steps before the first one that may read any file of the bento.
    pub steps: Vec<CacheableStep>,
    /// The environment, or the reason why a full build is needed.
    pub environment: Result<Environment, String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct CacheableStep {
    /// A digest of the instruction, the files that it copies, and all earlier steps.
    pub digest: String,
    /// Whether it is a `RUN`, and so may be slow enough to be worth caching.
    pub is_run: bool,
}

#[derive(Debug)]
pub struct Environment {
    /// The Dockerfile without the steps that need the code.
    pub dockerfile: String,
    /// The paths that those steps copy.
    pub paths: Vec<String>,
    /// A digest of the Dockerfile and of those files.
    pub digest: String,
    /// One of the removed steps made the entrypoint executable.
    pub chmod_entrypoint: bool,
}

impl Recipe {
    pub fn read(tree: &FileTree, argument_names: &[String]) -> Result<Self> {
        let text = tree.text(DOCKERFILE)?;
        let all = dockerfile::parse(&text);
        let from = all.iter().position(|it| it.keyword == "FROM");
        let first_stage = from.map(|from| &all[from]).filter(|from| from.flags.is_empty());
        let base = first_stage.and_then(|from| from.words().into_iter().next());
        let base = base.filter(|name| name != "scratch" && !name.contains(['$', '"', '\'']));
        let is_simple = all.iter().filter(|it| it.keyword == "FROM").count() == 1
            && all.len() <= MAX_INSTRUCTIONS
            && !dockerfile::has_unsupported_syntax(&text);
        let body =
            from.filter(|_| is_simple && base.is_some()).map_or(&[][..], |from| &all[from + 1..]);

        let mut steps = Vec::<CacheableStep>::new();
        let mut paths = Vec::new();
        let mut bytes_left =
            MAX_HASHED_COPIES * tree.iter().map(|(_, it)| hashed_bytes(it)).sum::<u64>();
        for instruction in body {
            let Some(sources) = sources(instruction, tree) else { break };
            let mut entries = sources.iter().flat_map(|source| tree.subtree(source));
            match entries.try_fold(bytes_left, |left, (_, it)| left.checked_sub(hashed_bytes(it))) {
                Some(left) => bytes_left = left,
                None => break,
            }
            let digest =
                step_digest(steps.last().map(|it| &it.digest), instruction, &sources, tree)?;
            steps.push(CacheableStep { digest, is_run: instruction.keyword == "RUN" });
            paths.extend(sources);
        }
        let environment = if !is_simple {
            Err("the Dockerfile has several stages, a here-document, its own escape or over 500 steps".to_owned())
        } else if base.is_none() {
            Err("the Dockerfile does not name its base image plainly".to_owned())
        } else {
            check_context_and_arguments(tree, argument_names)
                .and_then(|()| replaced_steps(body, steps.len(), tree))
        };
        let environment = environment.map(|late| {
            let lines = text.lines().enumerate();
            let kept = lines.filter(|(number, _)| !late.iter().any(|it| it.lines.contains(number)));
            let dockerfile = String::from_iter(kept.flat_map(|(_, line)| [line, "\n"]));
            let last_step = steps.last().map(|it| &it.digest);
            let digest = streams::digest(format!("{last_step:?}{text}").as_bytes());
            Environment { dockerfile, paths, digest, chmod_entrypoint: late.len() > 1 }
        });
        let secrets =
            all.iter().flat_map(Instruction::mounts).filter_map(|it| secret_id(&it)).collect();
        let pulls_other_images = !is_simple
            || base.is_none()
            || all.iter().flat_map(|it| &it.flags).any(|flag| flag.contains("from="));
        Ok(Self { dockerfile: text, base, pulls_other_images, secrets, steps, environment })
    }
}

/// Inserts `preamble` at the start of each stage.
pub fn with_preamble(text: &str, preamble: &[String]) -> String {
    // A line of a here-document may look like the start of a stage.
    let stages = if dockerfile::has_unsupported_syntax(text) { 1 } else { usize::MAX };
    let starts = dockerfile::parse(text).into_iter().filter(|it| it.keyword == "FROM");
    let ends = BTreeSet::from_iter(starts.take(stages).map(|it| it.lines.end));
    let lines = text.lines().zip(1..).flat_map(|(line, count)| {
        let added = if ends.contains(&count) { preamble } else { &[] };
        [line].into_iter().chain(added.iter().map(String::as_str))
    });
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// The paths of the bento that an instruction reads, or `None` if it may read any.
fn sources(instruction: &Instruction, tree: &FileTree) -> Option<Vec<String>> {
    if !["COPY", "ADD"].contains(&&*instruction.keyword) {
        let cannot_read_context = |mount: Vec<(&str, &str)>| {
            let kinds =
                Vec::from_iter(mount.iter().filter(|(name, _)| ["type", "from"].contains(name)));
            matches!(kinds[..], [("type", "cache" | "secret")])
        };
        return instruction.mounts().all(cannot_read_context).then(Vec::new);
    }
    let only_sets_permissions =
        |flag: &String| flag.starts_with("--chown=") || flag.starts_with("--chmod=");
    let literal = |word: &String| {
        let path = tree::normalize_path(word.as_bytes()).ok()?;
        // buildah would follow a symbolic link, to files that were not hashed.
        let is_real =
            matches!(tree.get(&path)?, TreeEntry::File { .. } | TreeEntry::Directory { .. });
        (is_real && !word.contains(['*', '?', '[', '$', '\\', '"', '\'', ':'])).then_some(path)
    };
    let words = instruction.words();
    let (_, sources) =
        words.split_last().filter(|_| instruction.flags.iter().all(only_sets_permissions))?;
    sources.iter().map(literal).collect()
}

/// Roughly how many bytes are hashed for the entry.
fn hashed_bytes(entry: &TreeEntry) -> u64 {
    512 + if let TreeEntry::File { size, .. } = entry { *size } else { 0 }
}

fn step_digest(
    previous: Option<&String>,
    instruction: &Instruction,
    sources: &[String],
    tree: &FileTree,
) -> Result<String> {
    let mut hasher = Hasher::new();
    let Instruction { keyword, flags, arguments, .. } = instruction;
    writeln!(hasher, "{previous:?} {keyword} {flags:?} {arguments:?}")?;
    let mut archive = tar::Builder::new(hasher);
    let sources = BTreeSet::from_iter(sources);
    for (path, entry) in sources.into_iter().flat_map(|source| tree.subtree(source)) {
        tree.append(&mut archive, path, entry, (0, 0))?;
    }
    Ok(archive.into_inner()?.finish())
}

fn check_context_and_arguments(tree: &FileTree, argument_names: &[String]) -> Result<(), String> {
    let ignore_files = ["", DOCKERFILE, "env/docker/"].into_iter();
    let mut ignore_files =
        ignore_files.flat_map(|at| [format!("{at}.dockerignore"), format!("{at}.containerignore")]);
    if let Some(file) = ignore_files.find(|file| tree.get(file).is_some()) {
        return Err(format!("the bento has the ignore file {file}"));
    }
    match argument_names.iter().find(|name| *name == "BENTO_PATH" || name.starts_with("BENTO_USER"))
    {
        Some(name) => Err(format!("a build argument sets {name}")),
        None => Ok(()),
    }
}

/// Finds the steps that appended layers replace: the copy of the whole bento, and the entrypoint's
/// `chmod`. Fails if any other step needs the code.
fn replaced_steps<'a>(
    body: &'a [Instruction],
    cacheable_steps: usize,
    tree: &FileTree,
) -> Result<Vec<&'a Instruction>, String> {
    let (early, late) = body.split_at(cacheable_steps);
    let (copy, rest) = late.split_first().ok_or("the Dockerfile never copies the whole bento")?;
    let workdir = early.iter().rfind(|it| it.keyword == "WORKDIR").map(|it| it.arguments.as_str());
    let is_standard = copy.keyword == "COPY"
        && copy.flags == ["--chown=bentoml:bentoml"]
        && copy.words().len() == 2
        && copy.words().iter().all(|word| word == "." || word == "./")
        && matches!(workdir, Some("$BENTO_PATH" | "${BENTO_PATH}" | BENTO_PATH));
    let refuse =
        |step: &Instruction, why| Err(format!("{} of the Dockerfile {why}", step.location()));
    if !is_standard {
        return refuse(copy, "may read any file of the bento");
    }
    let chmod = format!("chmod +x {BENTO_PATH}/{ENTRYPOINT}");
    let mut replaced = vec![copy];
    for step in rest.iter().filter(|step| !METADATA_KEYWORDS.contains(&&*step.keyword)) {
        let command = (step.keyword == "RUN" && step.flags.is_empty()).then_some(&*step.arguments);
        match command {
            Some(command) if command == chmod && tree.is_file(ENTRYPOINT) => replaced.push(step),
            Some(command) if STANDARD_CLEAN_UPS.contains(&command) => {}
            _ => return refuse(step, "comes after the code is copied"),
        }
    }
    Ok(replaced)
}

fn secret_id(mount: &[(&str, &str)]) -> Option<String> {
    let option =
        |names: &[&str]| mount.iter().find(|(name, _)| names.contains(name)).map(|it| it.1);
    let id =
        option(&["id"]).or_else(|| option(&["target", "dst", "destination"])?.rsplit('/').next());
    id.filter(|_| option(&["type"]) == Some("secret")).map(str::to_owned)
}
