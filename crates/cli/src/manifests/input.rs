//! Reads and checks the files named with `-f`.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{Path as FilePath, PathBuf};

use anyhow::{Context, anyhow, bail};
use serde_json::Value;
use slipway_frameworks::{Options, trainer};
use slipway_kinds::Kind;
use slipway_resources::manifest::{self, Document, MAX_FILE_BYTES};
use slipway_resources::problem::{Path, Problem, Problems, Severity};
use slipway_resources::schedulers::refuse_topology;

use super::runtimes::{self, Elsewhere};
use super::unserved;
use crate::terminal;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(clap::Args)]
pub struct Files {
    /// A YAML or JSON file, a directory of them, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    pub files: Vec<PathBuf>,
    /// Read subdirectories too
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

/// One object, and where it came from.
pub struct Input {
    file: String,
    pub document: Document,
    /// None for an object that is not Slipway's to run.
    pub kind: Option<Kind>,
    /// A TrainJob's runtime, if it was found.
    pub runtime: Option<String>,
}

impl Input {
    /// The string at a JSON pointer, or an empty one.
    pub fn text(&self, pointer: &str) -> &str {
        self.document.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    /// Its name, or the prefix of the one that the API server would make.
    pub fn name(&self) -> &str {
        let names = [self.text("/metadata/name"), self.text("/metadata/generateName")];
        names.into_iter().find(|name| !name.is_empty()).unwrap_or_default()
    }

    /// Such as `job.yaml:12`.
    pub fn location(&self, path: &Path) -> String {
        format!("{}:{}", self.file, self.document.line_of(path))
    }

    /// Prints problems as a compiler does, and counts the errors.
    pub fn report<'a>(&self, problems: impl IntoIterator<Item = &'a Problem>) -> usize {
        let mut problems = Vec::from_iter(problems);
        problems.sort_by_key(|problem| self.document.line_of(&problem.path));
        for problem in &problems {
            let severity = match problem.severity {
                Severity::Error => "error",
                Severity::Warning => "warning",
            };
            let text = problem.to_string().replace('\n', " ");
            terminal::note(&format!("{}: {severity}: {text}", self.location(&problem.path)));
        }
        problems.iter().filter(|problem| problem.severity == Severity::Error).count()
    }

    pub fn new(file: String, document: Document) -> Self {
        let text = |field: &str| document.object[field].as_str().unwrap_or_default();
        let kind = Kind::find(text("apiVersion"), text("kind"));
        let kind = kind.map(|kind| kind.as_created(&document.object["spec"]));
        let mut input = Self { file, document, kind, runtime: None };
        if kind.is_some() {
            slipway_resources::json::drop_nulls(&mut input.document.object);
        }
        input
    }

    /// The object as its reconciler reads it.
    pub fn with_runtime(&self) -> Cow<'_, Value> {
        let mut object = Cow::Borrowed(&self.document.object);
        self.runtime.iter().for_each(|runtime| trainer::attach_runtime(object.to_mut(), runtime));
        object
    }

    /// `None` for a kind that is not Slipway's.
    pub fn validate(&self) -> Option<Problems> {
        slipway_kinds::validate(&self.with_runtime(), None, &Options::default())
    }

    fn check(&self) -> Problems {
        if let Some(mut problems) = self.validate() {
            if self.name().is_empty() && !problems.has_errors() {
                problems.error(Path::of(["metadata", "name"]), "is required");
            }
            if self.kind == Some(Kind::Workload) {
                problems.error(Path::of(["kind"]), slipway_kinds::external::NOT_SUBMITTED);
            }
            return problems;
        }
        let mut problems = Problems::default();
        for field in ["apiVersion", "kind"] {
            let text = self.text(&format!("/{field}"));
            if text.is_empty() {
                problems.error(Path::of([field]), "is required, and must be a string");
            } else if !text.is_ascii() {
                problems.error(Path::of([field]), format!("{text:?} has characters outside ASCII"));
            }
        }
        if !problems.has_errors() {
            unserved::check(self.text("/apiVersion"), self.text("/kind"), &mut problems);
        }
        problems
    }
}

impl Files {
    /// Every object in the files, unchecked. It prints why any file cannot be parsed, and counts those.
    pub fn read(&self) -> anyhow::Result<(Vec<Input>, usize)> {
        let mut paths = Vec::new();
        for path in &self.files {
            if path.is_dir() {
                self.list(path, &mut paths)
                    .with_context(|| format!("cannot read {}", path.display()))?;
            } else {
                paths.push(path.clone());
            }
        }
        let mut inputs = Vec::new();
        let mut errors = 0;
        for path in paths {
            let (file, bytes) = read(&path)?;
            let documents = manifest::read(&bytes).unwrap_or_else(|error| {
                terminal::note(&format!("{file}:{}: error: {}", error.line, error.message));
                errors += 1;
                Vec::new()
            });
            inputs.extend(documents.into_iter().map(|document| Input::new(file.clone(), document)));
        }
        Ok((inputs, errors))
    }

    /// Every object in the files. It prints all their problems, and fails if any is an error.
    pub fn load(&self, elsewhere: Elsewhere) -> anyhow::Result<Vec<Input>> {
        let (mut inputs, mut errors) = self.read()?;
        let given = Vec::from_iter(inputs.iter().filter(|input| runtimes::is_runtime(input)));
        let found = Vec::from_iter(inputs.iter().map(|job| runtimes::find(job, &given, elsewhere)));
        for (input, runtime) in inputs.iter_mut().zip(found) {
            input.runtime = runtime.clone().and_then(Result::ok);
            let mut problems = input.check();
            // Where there is a cluster its webhook decides, since Kueue may run there.
            if !matches!(elsewhere, Elsewhere::InCluster) {
                problems = refuse_topology(problems, Problems::default);
            }
            if let Some(Err(missing)) = runtime {
                let path = Path::of(["spec", "runtimeRef"]);
                let message =
                    format!("{missing} is not in the input, and is not one that Slipway ships");
                match elsewhere {
                    Elsewhere::InCluster => {}
                    Elsewhere::Shipped => {
                        problems.warn(path, message + ", so only the job's own fields were checked")
                    }
                    Elsewhere::ShippedOrFail => {
                        problems.error(path, message + ": add its file with -f")
                    }
                }
            }
            errors += input.report(input.document.warnings().iter().chain(problems.iter()));
        }
        if errors > 0 {
            return Err(invalid_input(errors));
        }
        let objects = Vec::from_iter(inputs.iter().map(|input| &input.document.object));
        if let Some(cycle) = slipway_resources::after::cycle_in(&objects) {
            bail!(cycle);
        }
        if inputs.is_empty() {
            bail!("there are no objects in the input");
        }
        Ok(inputs)
    }

    fn list(&self, directory: &FilePath, paths: &mut Vec<PathBuf>) -> std::io::Result<()> {
        let mut entries = directory.read_dir()?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(std::fs::DirEntry::file_name);
        // Hidden files are editors' and other systems' copies, not manifests.
        entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        for entry in entries {
            let path = entry.path();
            let extension = path.extension().unwrap_or_default();
            if entry.file_type()?.is_dir() {
                if self.recursive {
                    self.list(&path, paths)?;
                }
            } else if EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
                paths.push(path);
            }
        }
        Ok(())
    }
}

pub fn invalid_input(errors: usize) -> anyhow::Error {
    anyhow!("the input has {errors} {}", if errors == 1 { "error" } else { "errors" })
}

/// A file's name for messages, and its content up to one byte past the size limit.
fn read(path: &FilePath) -> anyhow::Result<(String, Vec<u8>)> {
    let limit = MAX_FILE_BYTES as u64 + 1;
    let mut bytes = Vec::new();
    let (name, outcome) = if path == "-" {
        ("<stdin>".to_owned(), std::io::stdin().take(limit).read_to_end(&mut bytes))
    } else {
        let outcome = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
        (path.display().to_string(), outcome)
    };
    outcome.with_context(|| format!("cannot read {name}"))?;
    Ok((name, bytes))
}
