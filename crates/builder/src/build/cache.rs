//! The layer cache. A build pod starts empty and cannot reach the registry, so the builder stores
//! the image after each cacheable step, and sends the next pod those that still match.

use serde::{Deserialize, Serialize};
use slipway_resources::bento;

use super::naming::RESERVED_PREFIX;
use crate::error::Result;
use crate::recipe::Recipe;
use crate::registry::{Image, Repository};

/// The steps' configurations are stored in a manifest, which registries limit to 4 MiB.
const MAX_BYTES_OF_STEPS: usize = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
struct StepMetadata {
    /// The configuration after each step.
    steps: Vec<String>,
}

pub struct StepCache<'a> {
    pub repository: &'a Repository,
    pub recipe: &'a Recipe,
    /// A digest of the namespace, the base image and the arguments.
    pub scope: &'a str,
    /// How many steps the builder puts before the Dockerfile's own.
    pub preamble: usize,
}

impl StepCache<'_> {
    /// The tag of each step that is worth keeping, with the number of steps up to it.
    fn tags(&self) -> impl DoubleEndedIterator<Item = (usize, String)> {
        let run_steps = self.recipe.steps.iter().enumerate().filter(|(_, step)| step.is_run);
        run_steps.map(|(index, step)| {
            let key = bento::hash(&format!("{}{}", self.scope, step.digest));
            (self.preamble + index + 1, format!("{RESERVED_PREFIX}step-{key}"))
        })
    }

    /// The images of the longest sequence of leading steps that has been built before. buildah
    /// checks each one again before it uses it.
    pub async fn load(&self) -> Result<Vec<Image>> {
        for (count, tag) in Vec::from_iter(self.tags()).into_iter().rev() {
            let Some(manifest) = self.repository.manifest(&tag).await? else { continue };
            let StepMetadata { steps } = manifest.metadata().unwrap_or_default();
            let image = |config| Image::within(config, &manifest.layers);
            return Ok(steps.into_iter().take(count).filter_map(image).collect());
        }
        Ok(Vec::new())
    }

    /// The leading steps of a build that are worth caching. None of them holds code or models.
    pub fn steps_to_cache<'a>(&self, steps: &'a [Image]) -> &'a [Image] {
        let fits = |count: &usize| {
            let size = |steps: &[Image]| steps.iter().map(|step| step.config.len()).sum::<usize>();
            steps.get(..*count).is_some_and(|steps| size(steps) <= MAX_BYTES_OF_STEPS)
        };
        &steps[..self.tags().map(|(count, _)| count).rfind(fits).unwrap_or(0)]
    }

    /// Tags the steps, except the first `cached` of them. Their layers must be in the repository.
    pub async fn store(&self, steps_to_cache: &[Image], cached: usize) -> Result<()> {
        for (count, tag) in Vec::from_iter(self.tags()) {
            if count > cached
                && let Some(steps @ [.., last]) = steps_to_cache.get(..count)
            {
                let steps = steps.iter().map(|step| step.config.clone()).collect();
                self.repository.put_image(&tag, last, &StepMetadata { steps }).await?;
            }
        }
        Ok(())
    }
}
