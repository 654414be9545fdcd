//! Chooses the files of a snapshot. The Python SDK's `_snapshot.py` has the same rules.

use std::collections::HashMap;
use std::fs::{self, DirEntry};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

pub const IGNORE_FILE: &str = ".slipwayignore";
const MAX_ENTRIES: usize = 10_000;
/// Files that often hold credentials, which whoever may read ConfigMaps could then read.
const CREDENTIALS: &str = "\
    .env .env[.~-]* *.env !.env.example !.env.sample !.env.template .envrc .netrc .npmrc .pypirc \
    .git-credentials .aws/ .docker/ .kube/ .ssh/ kubeconfig credentials.json \
    kaggle.json .pgpass .s3cfg **/.dvc/config.local **/huggingface/token \
    id_rsa id_ecdsa id_ed25519 *.key *.p12 *.pem";

pub struct File {
    /// Within the folder.
    pub path: PathBuf,
    pub size: u64,
    pub is_executable: bool,
    /// If it is a symbolic link: its target, relative to it.
    pub link: Option<PathBuf>,
}

pub struct Selection {
    /// In the order of their paths.
    pub files: Vec<File>,
    /// What was left out that no ignore file names.
    pub warnings: Vec<String>,
}

/// `folder` must be canonical. The script is taken whatever the ignore files say.
pub fn select(folder: &Path, script: &Path) -> Result<Selection> {
    let mut walk = Walk {
        folder,
        script,
        credentials: rules(folder, CREDENTIALS.split_whitespace())?,
        git: Vec::new(),
        own: Vec::new(),
        entries: HashMap::new(),
        count: 0,
        selection: Selection { files: Vec::new(), warnings: Vec::new() },
    };
    // As for git, parents count only within a repository.
    let depth = folder.ancestors().position(|parent| parent.join(".git").exists());
    let parents = Vec::from_iter(folder.ancestors().skip(1).take(depth.unwrap_or(0)));
    parents.into_iter().rev().try_for_each(|parent| walk.push_rules(parent))?;
    walk.visit(folder)?;
    Ok(walk.selection)
}

struct Walk<'a> {
    folder: &'a Path,
    script: &'a Path,
    credentials: Gitignore,
    /// The rules of each folder down to the present one.
    git: Vec<Gitignore>,
    own: Vec<Gitignore>,
    /// How many files and folders were taken under each of the folder's own entries.
    entries: HashMap<PathBuf, usize>,
    count: usize,
    selection: Selection,
}

impl Walk<'_> {
    fn push_rules(&mut self, directory: &Path) -> Result<()> {
        for (name, stack) in [(".gitignore", &mut self.git), (IGNORE_FILE, &mut self.own)] {
            let file = directory.join(name);
            let bytes = match fs::read(&file) {
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                read => read.with_context(|| cannot_read(&file))?,
            };
            let text = String::from_utf8_lossy(&bytes);
            let found = rules(directory, text.trim_start_matches('\u{feff}').lines());
            stack.push(found.with_context(|| cannot_read(&file))?);
        }
        Ok(())
    }

    fn visit(&mut self, directory: &Path) -> Result<()> {
        self.push_rules(directory)?;
        let mut taken = Vec::new();
        for entry in directory.read_dir().with_context(|| cannot_read(directory))? {
            let entry = entry.with_context(|| cannot_read(directory))?;
            if self.takes(&entry)? {
                self.count(&entry.path())?;
                taken.push(entry.path());
            }
        }
        taken.sort();
        taken.iter().try_for_each(|path| self.add(path))?;
        self.git.pop();
        self.own.pop();
        Ok(())
    }

    fn takes(&mut self, entry: &DirEntry) -> Result<bool> {
        let (path, name) = (entry.path(), entry.file_name());
        let is_dir = entry.file_type().with_context(|| cannot_read(&path))?.is_dir();
        let innermost = |stack: &[Gitignore]| {
            let mut matches = stack.iter().rev().map(|rules| rules.matched(&path, is_dir));
            let found = matches.find(|found| !found.is_none()).unwrap_or(Match::None);
            // Whether the pattern spells out the name.
            found.map(|glob| {
                Path::new(glob.original().trim_start_matches('!')).file_name() == Some(&name)
            })
        };
        let is_environment =
            || ["pyvenv.cfg", "conda-meta"].iter().any(|it| path.join(it).exists());
        Ok(match innermost(&self.own) {
            _ if path == self.script => true,
            _ if name == ".git" || name == "__pycache__" || (is_dir && is_environment()) => false,
            Match::Ignore(_) => false,
            Match::Whitelist(true) => true,
            Match::None if innermost(&self.git).is_ignore() => false,
            _ if self.credentials.matched(&path, is_dir).is_ignore() => {
                let name = name.display();
                let why = format!("may hold credentials; `!{name}` in {IGNORE_FILE} takes it");
                self.leave_out(&path, &why);
                false
            }
            _ => true,
        })
    }

    /// Stops the walk early in a data set of millions of files.
    fn count(&mut self, path: &Path) -> Result<()> {
        let top = PathBuf::from_iter(self.relative(path).iter().take(1));
        *self.entries.entry(top).or_default() += 1;
        self.count += 1;
        ensure!(self.count <= MAX_ENTRIES, {
            let fullest = self.entries.iter().max_by_key(|(_, count)| **count);
            let fullest = fullest.filter(|(_, count)| **count > 1).map(|(name, _)| name.display());
            format!(
                "{} has more than {MAX_ENTRIES} files{}; name what the job does not need in \
                 {IGNORE_FILE}, and put data on a volume",
                self.folder.display(),
                fullest.map(|name| format!(", most of them in {name}")).unwrap_or_default(),
            )
        });
        Ok(())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let metadata = path.symlink_metadata().with_context(|| cannot_read(path))?;
        let mut file = File {
            path: self.relative(path).to_owned(),
            size: 0,
            is_executable: false,
            link: None,
        };
        if metadata.is_dir() {
            return self.visit(path);
        } else if metadata.is_file() {
            file.size = metadata.len();
            file.is_executable = metadata.permissions().mode() & 0o100 != 0;
        } else if !metadata.is_symlink() {
            self.leave_out(path, "is not a regular file");
            return Ok(());
        } else if let Ok(target) = path.canonicalize()
            && let Ok(target) = target.strip_prefix(self.folder)
        {
            // It stays a link, so it cannot bring in a file that is left out.
            let up = file.path.iter().skip(1).map(|_| "..".as_ref());
            let link = PathBuf::from_iter(up.chain(target));
            file.link = Some(if link.as_os_str().is_empty() { ".".into() } else { link });
        } else {
            self.leave_out(path, "links to nothing inside the folder");
            return Ok(());
        }
        self.selection.files.push(file);
        Ok(())
    }

    fn leave_out(&mut self, path: &Path, why: &str) {
        let warning = format!("{} is left out: it {why}", self.relative(path).display());
        self.selection.warnings.push(warning);
    }

    fn relative<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(self.folder).unwrap_or(path)
    }
}

/// As for git, a pattern that cannot be read matches nothing, and braces are plain characters.
fn rules<'a>(directory: &Path, lines: impl Iterator<Item = &'a str>) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(directory);
    for line in lines {
        let escape = |line: &str, brace: &str| {
            let escaped = format!(r"\{brace}");
            line.replace(&escaped, brace).replace(brace, &escaped)
        };
        let _ = builder.add_line(None, &escape(&escape(line, "{"), "}"));
    }
    Ok(builder.build()?)
}

pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
