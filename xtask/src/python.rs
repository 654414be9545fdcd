//! Generates the SDK, and runs ruff and mypy on Python files and on the examples' inline scripts.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, cargo, command, step};
use crate::tools;

/// Ends the YAML line that opens a script.
const MARK: &str = "| # python";
const GENERATOR: &str = "sdk/python/generator/generate.py";

pub fn generate_sdk() -> Result<()> {
    step("build", &mut cargo("build --package slipway"))?;
    step("generating the Python SDK", &mut generator()?)
}

/// Needs `slipway` to have been built.
pub fn check_sdk_is_current() -> Result<()> {
    step("the Python SDK's generated files", generator()?.arg("--check"))
}

fn generator() -> Result<Command> {
    let mut generator = command(tools::python()?);
    generator.arg(GENERATOR).arg(shell::build_dir()?.join("slipway"));
    Ok(generator)
}

pub fn check() -> Result<()> {
    let python = tools::python()?;
    let (ruff, mypy) = (python.with_file_name("ruff"), python.with_file_name("mypy"));
    let work = shell::build_dir()?.join("python");
    let mut files = extract_scripts(work.join("examples"))?;
    let listed = shell::output(command(&ruff).args(["check", "--no-cache", "--show-files"]))?;
    files.extend(listed.lines().filter(|file| file.ends_with(".py")).map(PathBuf::from));

    for verb in [&["format", "--diff"][..], &["check"]] {
        let mut ruff = command(&ruff);
        ruff.args(verb).args(["--no-cache", "--config=ruff.toml"]).args(&files);
        step(&format!("ruff {}", verb[0]), &mut ruff)?;
    }
    step("mypy", command(mypy).arg("--cache-dir").arg(work.join("mypy")).args(&files))
}

fn extract_scripts(dir: PathBuf) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(&dir)?;
    let mut files = Vec::new();
    for entry in fs::read_dir(shell::root().join("examples"))? {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "yaml") {
            continue;
        }
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
        for (index, script) in scripts(&fs::read_to_string(&path)?).into_iter().enumerate() {
            let file = dir.join(format!("{stem}_{index}.py"));
            fs::write(&file, script)?;
            files.push(file);
        }
    }
    Ok(files)
}

/// The text of each marked block scalar.
fn scripts(manifest: &str) -> Vec<String> {
    let script = |after_mark: &str| {
        let mut lines = after_mark.lines().skip(1).peekable();
        let indent = lines.peek().map_or("", |line| &line[..line.len() - line.trim_start().len()]);
        let body =
            lines.map_while(|line| line.strip_prefix(indent).or(line.is_empty().then_some("")));
        format!("{}\n", body.collect::<Vec<_>>().join("\n").trim_end())
    };
    manifest.split(MARK).skip(1).map(script).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_ends_where_its_indentation_does() {
        let manifest = "command:\n  - | # python\n    if a:\n\n        b()\n\nargs: []\n";
        assert_eq!(super::scripts(manifest), ["if a:\n\n    b()\n"]);
    }
}
