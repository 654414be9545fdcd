//! Decides from a bento's Dockerfile what in it is environment, and whether that can be built alone.

mod dockerfile;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io::Write;

use self::dockerfile::Instruction;
use crate::error::Result;
use crate::source::tree::{self, Entry, Tree};
use crate::streams::{self, Hasher};

pub const DOCKERFILE: &str = "env/docker/Dockerfile";
pub const ENTRYPOINT: &str = "env/docker/entrypoint.sh";
pub const BENTO_PATH: &str = "/home/bentoml/bento";
/// Bounds the work of hashing what the steps copy.
const MAX_INSTRUCTIONS: usize = 500;
/// Steps that copy the bento more times than this in all are left to a full build.
const MAX_HASHINGS: u64 = 8;
const CONFIGURATION: [&str; 6] = ["EXPOSE", "USER", "ENTRYPOINT", "CMD", "ENV", "LABEL"];
const STOCK_CLEAN_UPS: [&str; 3] =
    ["rm -rf /var/lib/{apt,cache,log}", "rm -rf /var/cache/yum", "rm -rf /var/cache/apk/*"];

pub struct Recipe {
    pub dockerfile: String,
    /// The first stage's image, if it is named plainly.
    pub base: Option<String>,
    /// The ids of its secret mounts.
    pub secrets: BTreeSet<String>,
    /// It may use an image beside `base`, which the pod must pull for itself.
    pub pulls: bool,
    /// The leading steps that cannot see the code.
    pub steps: Vec<BlindStep>,
    /// The environment, or why only a full build will do.
    pub environment: Result<Environment, String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct BlindStep {
    /// Of the step, its files and all before it.
    pub digest: String,
    /// It runs a command, which may take long.
    pub runs: bool,
}

#[derive(Debug)]
pub struct Environment {
    /// The Dockerfile without the steps that need the code.
    pub dockerfile: String,
    /// All that its steps copy.
    pub paths: Vec<String>,
    /// Of both.
    pub digest: String,
    /// A step that was taken out made the entrypoint executable.
    pub marks_entrypoint: bool,
}

impl Recipe {
    pub fn read(tree: &Tree, argument_names: &[String]) -> Result<Self> {
        let text = tree.text(DOCKERFILE)?;
        let all = dockerfile::parse(&text);
        let from = all.iter().position(|it| it.keyword == "FROM");
        let base = from
            .filter(|from| all[*from].flags.is_empty())
            .and_then(|from| all[from].words().into_iter().next());
        let base = base.filter(|name| name != "scratch" && !name.contains(['$', '"', '\'']));
        let is_simple = all.iter().filter(|it| it.keyword == "FROM").count() == 1
            && all.len() <= MAX_INSTRUCTIONS
            && !dockerfile::is_exotic(&text);
        let body =
            from.filter(|_| is_simple && base.is_some()).map_or(&[][..], |from| &all[from + 1..]);

        let (mut steps, mut paths) = (Vec::<BlindStep>::new(), Vec::new());
        let mut allowance = MAX_HASHINGS * tree.iter().map(|(_, it)| weight(it)).sum::<u64>();
        for instruction in body {
            let Some(sources) = sources(instruction, tree) else { break };
            let mut entries = sources.iter().flat_map(|source| tree.subtree(source));
            match entries.try_fold(allowance, |left, (_, it)| left.checked_sub(weight(it))) {
                Some(left) => allowance = left,
                None => break,
            }
            let digest =
                step_digest(steps.last().map(|it| &it.digest), instruction, &sources, tree)?;
            steps.push(BlindStep { digest, runs: instruction.keyword == "RUN" });
            paths.extend(sources);
        }
        let environment = if !is_simple {
            Err("the Dockerfile has several stages, a here-document, its own escape or over 500 steps".to_owned())
        } else if base.is_none() {
            Err("the Dockerfile does not name its base image plainly".to_owned())
        } else {
            check_surroundings(tree, argument_names)
                .and_then(|()| late_steps(body, steps.len(), tree))
        };
        let environment = environment.map(|late| {
            let lines = text.lines().enumerate();
            let kept = lines.filter(|(number, _)| !late.iter().any(|it| it.lines.contains(number)));
            let dockerfile = String::from_iter(kept.flat_map(|(_, line)| [line, "\n"]));
            let digest = streams::digest(
                format!("{:?}{text}", steps.last().map(|it| &it.digest)).as_bytes(),
            );
            Environment { dockerfile, paths, digest, marks_entrypoint: late.len() > 1 }
        });
        let secrets =
            all.iter().flat_map(Instruction::mounts).filter_map(|it| secret_id(&it)).collect();
        let pulls = !is_simple
            || base.is_none()
            || all.iter().flat_map(|it| &it.flags).any(|flag| flag.contains("from="));
        Ok(Self { dockerfile: text, base, pulls, secrets, steps, environment })
    }
}

/// The Dockerfile with more lines at the start of each stage.
pub fn with_preamble(text: &str, preamble: &[String]) -> String {
    // A line of a here-document may look like the start of a stage.
    let stages = if dockerfile::is_exotic(text) { 1 } else { usize::MAX };
    let starts = dockerfile::parse(text).into_iter().filter(|it| it.keyword == "FROM");
    let ends = BTreeSet::from_iter(starts.take(stages).map(|it| it.lines.end));
    let lines = text.lines().zip(1..).flat_map(|(line, count)| {
        let added = if ends.contains(&count) { preamble } else { &[] };
        [line].into_iter().chain(added.iter().map(String::as_str))
    });
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// The paths that an instruction reads, or `None` if it may read any.
fn sources(instruction: &Instruction, tree: &Tree) -> Option<Vec<String>> {
    if !["COPY", "ADD"].contains(&&*instruction.keyword) {
        let is_blind = |mount: Vec<(&str, &str)>| {
            let kinds =
                Vec::from_iter(mount.iter().filter(|(name, _)| ["type", "from"].contains(name)));
            matches!(kinds[..], [("type", "cache" | "secret")])
        };
        return instruction.mounts().all(is_blind).then(Vec::new);
    }
    let is_harmless = |flag: &String| flag.starts_with("--chown=") || flag.starts_with("--chmod=");
    let literal = |word: &String| {
        let path = tree::clean(word.as_bytes()).ok()?;
        // A link would be followed, to files that were not hashed.
        let is_real = matches!(tree.get(&path)?, Entry::File { .. } | Entry::Directory { .. });
        (is_real && !word.contains(['*', '?', '[', '$', '\\', '"', '\'', ':'])).then_some(path)
    };
    let words = instruction.words();
    let (_, sources) = words.split_last().filter(|_| instruction.flags.iter().all(is_harmless))?;
    sources.iter().map(literal).collect()
}

/// About how many bytes are hashed for it.
fn weight(entry: &Entry) -> u64 {
    512 + if let Entry::File { size, .. } = entry { *size } else { 0 }
}

fn step_digest(
    previous: Option<&String>,
    instruction: &Instruction,
    sources: &[String],
    tree: &Tree,
) -> Result<String> {
    let mut hasher = Hasher::new();
    let Instruction { keyword, flags, arguments, .. } = instruction;
    writeln!(hasher, "{previous:?} {keyword} {flags:?} {arguments:?}")?;
    let mut archive = tar::Builder::new(hasher);
    for (path, entry) in
        BTreeSet::from_iter(sources).into_iter().flat_map(|source| tree.subtree(source))
    {
        tree.append(&mut archive, path, entry, (0, 0))?;
    }
    Ok(archive.into_inner()?.finish())
}

fn check_surroundings(tree: &Tree, argument_names: &[String]) -> Result<(), String> {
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

/// The copy of the whole bento and the entrypoint's `chmod`, which appended layers stand in for.
fn late_steps<'a>(
    body: &'a [Instruction],
    blind_steps: usize,
    tree: &Tree,
) -> Result<Vec<&'a Instruction>, String> {
    let (early, late) = body.split_at(blind_steps);
    let (copy, rest) = late.split_first().ok_or("the Dockerfile never copies the whole bento")?;
    let workdir = early.iter().rfind(|it| it.keyword == "WORKDIR").map(|it| it.arguments.as_str());
    let is_stock = copy.keyword == "COPY"
        && copy.flags == ["--chown=bentoml:bentoml"]
        && copy.words().len() == 2
        && copy.words().iter().all(|word| word == "." || word == "./")
        && matches!(workdir, Some("$BENTO_PATH" | "${BENTO_PATH}" | BENTO_PATH));
    if !is_stock {
        return Err(format!("{} of the Dockerfile may read any file of the bento", copy.place()));
    }
    let chmod = format!("chmod +x {BENTO_PATH}/{ENTRYPOINT}");
    let mut taken_out = vec![copy];
    for step in rest.iter().filter(|step| !CONFIGURATION.contains(&&*step.keyword)) {
        let command = (step.keyword == "RUN" && step.flags.is_empty()).then_some(&*step.arguments);
        match command {
            Some(command) if command == chmod && tree.is_file(ENTRYPOINT) => taken_out.push(step),
            Some(command) if STOCK_CLEAN_UPS.contains(&command) => {}
            _ => {
                return Err(format!(
                    "{} of the Dockerfile comes after the code is copied",
                    step.place()
                ));
            }
        }
    }
    Ok(taken_out)
}

fn secret_id(mount: &[(&str, &str)]) -> Option<String> {
    let option =
        |names: &[&str]| mount.iter().find(|(name, _)| names.contains(name)).map(|it| it.1);
    let id =
        option(&["id"]).or_else(|| option(&["target", "dst", "destination"])?.rsplit('/').next());
    id.filter(|_| option(&["type"]) == Some("secret")).map(str::to_owned)
}
