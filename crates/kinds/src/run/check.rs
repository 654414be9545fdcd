//! Checks a run's options, so that an error names the option and not a field of the job.

use std::collections::HashSet;
use std::path::{Component, Path};

use slipway_resources::labels::{is_label_key, is_label_value};
use slipway_resources::quantity::Quantity;
use slipway_resources::queue;
use slipway_resources::ray::is_object_name;

use super::{CODE_DIRECTORY, ClaimMount, Run, SHARED_MEMORY};

const MAX_WORKERS: u32 = 10_000;
const MAX_GPUS: u32 = 1024;
const MAX_VOLUMES: usize = 32;
/// Each role's template has a copy, and history keeps a job's manifest only up to a size.
const MAX_TEXT_BYTES: usize = 64 << 10;

pub(super) fn options(run: &Run) -> Result<(), String> {
    let pairs = run.env.iter().chain(&run.labels).flat_map(|(name, value)| [name, value]);
    let volumes = run.volumes.iter().flat_map(|volume| [&volume.claim, &volume.path]);
    let optional = [&run.name, &run.cpu, &run.memory, &run.image, &run.queue, &run.after];
    let texts = pairs.chain(volumes).chain(optional.into_iter().flatten()).chain(&run.args);
    let size: usize = texts.chain([&run.script]).map(|text| text.len() + 1).sum();
    require(size <= MAX_TEXT_BYTES, || {
        format!("args, env and the other options may have {} KiB in all", MAX_TEXT_BYTES >> 10)
    })?;
    require(!run.script.starts_with('-'), || "script: may not start with '-'".to_owned())?;
    require(run.workers.is_none_or(|workers| (1..=MAX_WORKERS).contains(&workers)), || {
        format!("workers: must be from 1 to {MAX_WORKERS}")
    })?;
    require(run.gpus.unwrap_or(0) <= MAX_GPUS, || {
        format!("gpus: is for each worker, and must be at most {MAX_GPUS}")
    })?;
    for (field, amount, example) in [("cpu", &run.cpu, "4"), ("memory", &run.memory, "32Gi")] {
        let is_positive = |text: &str| Quantity::parse(text).is_ok_and(|it| it.nanos() > 0);
        require(amount.as_deref().is_none_or(is_positive), || {
            format!("{field}: must be a positive quantity, such as {example}")
        })?;
    }
    let is_word = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
    require(run.image.as_deref().is_none_or(is_word), || "image: is not an image's name".into())?;
    require(run.queue.as_deref().is_none_or(is_object_name), || {
        "queue: is not a queue's name".to_owned()
    })?;
    require(run.queue.is_none() || !run.labels.contains_key(queue::LABEL), || {
        format!("queue: is also given as the label {}", queue::LABEL)
    })?;
    require(!run.args.iter().any(|arg| arg.contains('\0')), || "args: may not hold NUL".into())?;
    for (key, value) in &run.labels {
        require(is_label_key(key) && is_label_value(value), || {
            format!(
                "labels: {key:?}={value:?} is not a label; a name or a value has up to 63 letters, \
                 digits, '-', '_' and '.', and starts and ends with a letter or a digit"
            )
        })?;
    }
    for (name, value) in &run.env {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        require(is_plain && name.starts_with(|c: char| !c.is_ascii_digit()), || {
            format!("env: {name:?} is not a variable's name")
        })?;
        require(!value.contains('\0'), || format!("env: {name} may not hold NUL"))?;
    }
    mounts(&run.volumes)
}

fn mounts(volumes: &[ClaimMount]) -> Result<(), String> {
    require(volumes.len() <= MAX_VOLUMES, || format!("volumes: may be at most {MAX_VOLUMES}"))?;
    let mut taken = HashSet::from(["/", CODE_DIRECTORY, SHARED_MEMORY].map(Path::new));
    for ClaimMount { claim, path: text } in volumes {
        require(is_object_name(claim), || format!("volumes: {claim:?} is not a claim's name"))?;
        let path = Path::new(text);
        let is_plain = !text.contains([':', '\0'])
            && path.components().all(|part| part != Component::ParentDir);
        require(path.has_root() && is_plain, || {
            format!("volumes: {text:?} must be an absolute path, with no ':' or '..'")
        })?;
        require(taken.insert(path), || format!("volumes: something else is mounted at {text}"))?;
    }
    Ok(())
}

fn require(holds: bool, refusal: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(refusal()) }
}
