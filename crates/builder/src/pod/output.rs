//! Parses a pod's report of what it built. It is untrusted, since a Dockerfile's steps could have
//! written any of it.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

use super::job::PodJob;
use crate::error::{Result, likely_permanent};
use crate::layers::EnvironmentInfo;
use crate::registry::{Image, Manifest};

pub const MAX_BYTES: usize = 64 << 20;

pub struct PodOutput {
    pub image: Image,
    /// The image after each step, in order.
    pub steps: Vec<Image>,
    pub info: EnvironmentInfo,
}

impl PodOutput {
    pub fn read(report: &[u8], job: &PodJob) -> Result<Self> {
        let built = read_files(report).ok().and_then(|files| Self::assemble(files, job));
        built.ok_or_else(|| likely_permanent!("the build pod did not leave a whole image"))
    }

    fn assemble(mut files: BTreeMap<String, String>, job: &PodJob) -> Option<Self> {
        let listed = Manifest::parse(files.remove("./manifest")?.as_bytes()).ok()?.layers;
        let mut image = Image::within(files.remove("./config")?, &listed)?;
        let given =
            job.input_images().flat_map(|it| it.image.diff_ids().into_iter().zip(&it.image.layers));
        let given = HashMap::<_, _>::from_iter(given);
        let diff_ids = image.diff_ids();
        for (layer, diff_id) in image.layers.iter_mut().zip(diff_ids) {
            *layer =
                given.get(&diff_id).copied().or((layer.size() > 0).then_some(&*layer))?.clone();
        }

        let info = EnvironmentInfo::parse(&files.remove("./survey").unwrap_or_default());
        let history = |image: &Image| {
            image.configuration()["history"].as_array().cloned().unwrap_or_default()
        };
        let full_history = history(&image);
        let candidates =
            files.into_values().filter_map(|config| Image::within(config, &image.layers));
        // buildah also lists the cached steps that it did not use.
        let steps = candidates.filter_map(|step| {
            let step_history = history(&step);
            (!step_history.is_empty() && full_history.starts_with(&step_history))
                .then_some((step_history.len(), step))
        });
        let steps = BTreeMap::from_iter(steps).into_values().collect();
        Some(Self { image, steps, info })
    }
}

fn read_files(archive: &[u8]) -> io::Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let mut bytes = Vec::new();
        if entry.header().entry_type() == tar::EntryType::Regular {
            entry.read_to_end(&mut bytes)?;
            let text = String::from_utf8_lossy(&bytes).into_owned();
            files.insert(entry.path()?.display().to_string(), text);
        }
    }
    Ok(files)
}
