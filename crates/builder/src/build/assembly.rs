//! Makes the image of a downloaded bento: by appending layers to its environment where the
//! Dockerfile allows that, and otherwise in full.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use oci_spec::image::Descriptor;
use serde::{Deserialize, Serialize};
use serde_json::json;
use slipway_resources::bento::{self, annotation};

use super::cache::StepCache;
use super::context::Build;
use super::naming::RESERVED;
use crate::cluster_config::{ConfigReader, Defaults, Variables};
use crate::error::{BuildError, Result};
use crate::layers::{Layer, MAX_LAYERS, Split, Survey};
use crate::pod::{self, BuildPod, PodJob, StoredImage};
use crate::progress::{BuildMethod, BuildStage};
use crate::recipe::{Environment, Recipe};
use crate::reference::Reference;
use crate::registry::{Image, Keyring, Repository};
use crate::secret_args::SecretArgs;
use crate::source::tree::Tree;
use crate::streams::{self, Size};

const UPLOADS_AT_ONCE: usize = 4;

pub struct Assembly<'a> {
    build: Build<'a>,
    keyring: &'a Keyring<'a>,
    /// Holds environments and cached steps.
    cache: Repository,
    tree: Arc<Tree>,
    recipe: Recipe,
    base: Option<Base>,
    arguments: Vec<String>,
    defaults: Defaults,
    variables: Variables,
    architecture: String,
    /// A digest of all but the bento that decides what a step does, and of who may share it.
    scope: String,
}

struct Base {
    repository: Repository,
    digest: String,
}

/// An image that is decided, and not yet pushed.
pub struct Draft {
    pub identity: String,
    pub source_digest: String,
    pub method: BuildMethod,
    pub remark: String,
    /// `None` for a full build.
    appended: Option<(Image, Vec<(Layer, Descriptor)>)>,
}

#[derive(Serialize, Deserialize)]
struct EnvironmentMetadata {
    run: String,
    survey: Survey,
}

impl<'a> Assembly<'a> {
    pub async fn prepare(
        build: Build<'a>,
        keyring: &'a Keyring<'a>,
        cache: &Reference,
        tree: Arc<Tree>,
        defaults: Defaults,
        variables: Variables,
    ) -> Result<Self> {
        let Build { context, request, tracker } = build;
        tracker.begin(BuildStage::Preparing, "Reading the Dockerfile and finding its base image");
        let secret = defaults.secret_args.iter().map(|(name, value)| format!("{name}={value}"));
        let plain = defaults.build_args.iter().cloned();
        let arguments = Vec::from_iter(plain.chain(secret).chain(request.spec.build_args.clone()));
        let names = arguments.iter().filter_map(|it| it.split('=').next().map(str::to_owned));
        let (files, names) = (tree.clone(), Vec::from_iter(names));
        let recipe = streams::blocking(move || Recipe::read(&files, &names)).await?;
        let base = match &recipe.base {
            Some(name) => Some(
                Base::find(keyring, name)
                    .await
                    .map_err(|it| it.context(format!("the base image {name}")))?,
            ),
            None => None,
        };
        let architecture = pod::architecture(&context.settings, request, &defaults)?;
        // The Secret's UID keeps its values from being guessed from a tag. Steps that were cached
        // under the plain scheme may show such values, and so are never found again.
        let scheme = if defaults.secret_args.is_empty() { "1" } else { &defaults.secret_uid };
        let scope = json!([
            scheme,
            request.namespace_uid,
            base.as_ref().map(|base| &base.digest),
            architecture,
            arguments,
            context.network.authority.is_some(),
        ]);
        let (scope, cache) = (bento::hash(&scope.to_string()), keyring.for_pushing(cache).await?);
        Ok(Self {
            build,
            keyring,
            cache,
            tree,
            recipe,
            base,
            arguments,
            defaults,
            variables,
            architecture,
            scope,
        })
    }

    /// Builds the environment if that is needed.
    pub async fn draft(&self) -> Result<Draft> {
        let why_not = match &self.recipe.environment {
            _ if self.build.request.annotation(annotation::FAST_PATH) == Some("false") => {
                format!("the annotation {} is false", annotation::FAST_PATH)
            }
            Err(why) => why.clone(),
            Ok(environment) => match self.appended(environment).await? {
                Ok(draft) => return Ok(draft),
                Err(why) => why,
            },
        };
        let source_digest = digest_of(&self.layers(&Survey::default(), false, Split::NONE).await?);
        Ok(Draft {
            identity: bento::hash(&format!("{}{source_digest}", self.scope)),
            source_digest,
            method: BuildMethod::FullBuild,
            remark: format!("The fast path was not taken because {why_not}."),
            appended: None,
        })
    }

    async fn appended(&self, environment: &Environment) -> Result<Result<Draft, String>> {
        let Build { context, tracker, .. } = self.build;
        let key = bento::hash(&format!("{}{}", self.scope, environment.digest));
        let tag = format!("{RESERVED}env-{key}");
        let mut method = BuildMethod::FastPath;
        let mut found = self.find_environment(&tag).await?;
        if found.is_none() {
            let lock = context.environment_lock(&key);
            if lock.try_lock().is_err() {
                tracker.begin(
                    BuildStage::Waiting,
                    "Waiting for another request to build the same environment",
                );
            }
            let _building = lock.lock().await;
            found = self.find_environment(&tag).await?;
            if found.is_none() {
                let base = self.base_image().await?;
                let triggers = base
                    .as_ref()
                    .map(|base| base.image.configuration()["config"]["OnBuild"][0].clone());
                if triggers.is_some_and(|first| !first.is_null()) {
                    return Ok(Err("the base image has ONBUILD triggers".to_owned()));
                }
                let metadata = |survey: &Survey| EnvironmentMetadata {
                    run: self.build.request.run_id(),
                    survey: survey.clone(),
                };
                let (image, survey, _) =
                    self.build_in_pod(Some(environment), base, &self.cache, &tag, metadata).await?;
                (found, method) = (Some((image, survey)), BuildMethod::NewEnvironment);
            }
        }
        let (image, survey) =
            found.ok_or_else(|| BuildError::transient("the environment has vanished"))?;
        if let Some(why) = survey.objection(&image.configuration(), &self.tree) {
            return Ok(Err(why));
        }
        tracker.begin(BuildStage::Pushing, "Adding the code and the models to the environment");
        let max_size = context.settings.max_layer_size;
        let split = Split { max_size, max_count: MAX_LAYERS.saturating_sub(image.layers.len()) };
        let layers = self.layers(&survey, environment.marks_entrypoint, split).await?;
        let largest = layers.iter().max_by_key(|(_, blob)| blob.size());
        let remark = largest.and_then(|(layer, blob)| layer.excess(blob.size(), max_size));
        let source_digest = digest_of(&layers);
        let identity = bento::hash(&format!("{}{source_digest}", image.config));
        Ok(Ok(Draft {
            identity,
            source_digest,
            method,
            remark: remark.unwrap_or_default(),
            appended: Some((image, layers)),
        }))
    }

    async fn layers(
        &self,
        survey: &Survey,
        marks_entrypoint: bool,
        split: Split,
    ) -> Result<Vec<(Layer, Descriptor)>> {
        let (tree, survey) = (self.tree.clone(), survey.clone());
        let layers =
            streams::blocking(move || Ok(Layer::all(&tree, &survey, marks_entrypoint, split)))
                .await?;
        let descriptors = try_join_all(layers.iter().map(Layer::describe)).await?;
        Ok(layers.into_iter().zip(descriptors).collect())
    }

    async fn find_environment(&self, tag: &str) -> Result<Option<(Image, Survey)>> {
        let request = self.build.request;
        let Some(manifest) = self.cache.manifest(tag).await? else { return Ok(None) };
        match manifest.metadata::<EnvironmentMetadata>() {
            Some(metadata) if !request.is_forced() || metadata.run == request.run_id() => {
                Ok(Some((self.cache.image(&manifest).await?, metadata.survey)))
            }
            _ => Ok(None),
        }
    }

    /// Returns the digest of the image. Its tag is written last.
    pub async fn push(
        &self,
        draft: Draft,
        target: &Repository,
        tag: &str,
        metadata: &(impl Serialize + Sync),
    ) -> Result<String> {
        let Some((environment, layers)) = draft.appended else {
            return Ok(self
                .build_in_pod(None, self.base_image().await?, target, tag, |_| metadata)
                .await?
                .2);
        };
        let copies = environment.layers.iter().map(|blob| target.copy_blob(blob, &self.cache));
        upload(copies.collect()).await?;
        upload(layers.iter().map(|(layer, blob)| self.put_layer(layer, blob, target)).collect())
            .await?;
        let described = layers.into_iter().map(|(layer, blob)| {
            (blob, format!("slipway: add {}", layer.model.as_deref().unwrap_or("the bento")))
        });
        target.put_image(tag, &environment.extended(described), metadata).await
    }

    async fn put_layer(&self, layer: &Layer, blob: &Descriptor, to: &Repository) -> Result<()> {
        let open = || {
            let layer = layer.clone();
            async { Ok(streams::produce(move |out| layer.write(out))) }
        };
        to.put_blob(blob, open).await.map_err(|error| {
            let doing = format!("cannot push a layer of {}", Size(blob.size()));
            let excess = layer.excess(blob.size(), self.build.context.settings.max_layer_size);
            let mut error = error.context(doing);
            error.message.extend(excess.map(|why| format!(". {why}")));
            error
        })
    }

    async fn base_image(&self) -> Result<Option<StoredImage<'_>>> {
        let Some(Base { repository, digest }) = &self.base else { return Ok(None) };
        let manifest = async |digest: Option<&str>| {
            let absent = || {
                BuildError::likely_permanent(format!(
                    "the base image has no linux/{} version",
                    self.architecture
                ))
            };
            repository.manifest(digest.ok_or_else(absent)?).await?.ok_or_else(absent)
        };
        let mut found = manifest(Some(digest)).await?;
        if found.config.is_none() {
            found = manifest(found.for_architecture(&self.architecture).as_deref()).await?;
        }
        Ok(Some(StoredImage { image: repository.image(&found).await?, repository }))
    }

    fn secret_args(&self, base: Option<&StoredImage>) -> SecretArgs {
        let base = base.map(|base| &base.image.config);
        let plain = self.defaults.build_args.iter().chain(&self.build.request.spec.build_args);
        let public = [&self.recipe.dockerfile].into_iter().chain(base).chain(plain);
        let public = String::from_iter(public.flat_map(|text| [text.as_str(), "\n"]));
        SecretArgs::new(&self.defaults.secret_args, &public)
    }

    /// Builds the environment, or else the whole Dockerfile, in a pod, and pushes the result.
    async fn build_in_pod<N: Serialize>(
        &self,
        environment: Option<&Environment>,
        base: Option<StoredImage<'_>>,
        destination: &Repository,
        tag: &str,
        metadata: impl Fn(&Survey) -> N,
    ) -> Result<(Image, Survey, String)> {
        let Build { context, request, tracker } = self.build;
        let _permit = self
            .build
            .acquire(&context.pods.semaphore, "Waiting for a build pod to end (--max-build-pods)")
            .await;
        let preamble = pod::preamble(&context.network);
        let cache = StepCache {
            repository: &self.cache,
            recipe: &self.recipe,
            scope: &self.scope,
            preamble: preamble.len(),
        };
        let cached = if request.is_forced() { Vec::new() } else { cache.load().await? };
        let dockerfile = environment.map_or(&self.recipe.dockerfile, |it| &it.dockerfile);
        let secret_args = self.secret_args(base.as_ref());
        let job = PodJob {
            settings: &context.settings,
            network: &context.network,
            scratch: &context.scratch,
            request,
            tracker,
            id: format!("{tag}{}", self.scope),
            dockerfile: crate::recipe::with_preamble(dockerfile, &preamble),
            tree: self.tree.clone(),
            environment_paths: environment.map(|it| it.paths.clone()),
            base,
            cached_steps: cached
                .iter()
                .map(|step| StoredImage {
                    image: secret_args.unmask(step),
                    repository: &self.cache,
                })
                .collect(),
            arguments: &self.arguments,
            secret_args: &secret_args,
            secret_ids: &self.recipe.secrets,
            login: self.recipe.pulls.then_some(&self.keyring.named),
            defaults: &self.defaults,
            variables: &self.variables.values,
            secret_values: self
                .variables
                .secrets
                .iter()
                .chain(self.defaults.secret_args.values())
                .cloned()
                .collect(),
            service_account: ConfigReader { kube: &context.kube, request }
                .service_account(context.pods.namespace(&request.key))
                .await?,
        };
        let pod = BuildPod::start(&context.pods, &job).await?;
        let mut built = pod.build().await?;
        built.image = secret_args.conceal(&built.image)?;
        built.steps = built.steps.iter().map(|step| secret_args.mask(step)).collect();

        tracker.begin(BuildStage::Pushing, "Pushing what the pod has built");
        let keepers = cache.keepers(&built.steps);
        let kept = keepers.last().map_or(&[][..], |image| &image.layers);
        upload(kept.iter().map(|blob| pod.deliver(blob, &self.cache)).collect()).await?;
        cache.store(keepers, job.cached_steps.len()).await?;
        for blob in kept {
            destination.copy_blob(blob, &self.cache).await?;
        }
        let rest = &built.image.layers[kept.len()..];
        upload(rest.iter().map(|blob| pod.deliver(blob, destination)).collect()).await?;
        let digest =
            destination.put_image(tag, &built.image, &json!(metadata(&built.survey))).await?;
        pod.release().await;
        Ok((built.image, built.survey, digest))
    }
}

impl Base {
    async fn find(keyring: &Keyring<'_>, name: &str) -> Result<Self> {
        let image = Reference::parse(name)
            .ok_or_else(|| BuildError::permanent("it is not an image's name"))?;
        let repository = keyring.for_pulling(&image).await?;
        let digest = repository.digest(image.version()).await?;
        let digest = digest.ok_or_else(|| {
            BuildError::likely_permanent(format!("{repository} does not have it"))
        })?;
        Ok(Self { repository, digest })
    }
}

/// One that fails does not end the others, since what they have sent would be lost.
async fn upload(blobs: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let outcomes: Vec<_> = stream::iter(blobs).buffer_unordered(UPLOADS_AT_ONCE).collect().await;
    outcomes.into_iter().collect()
}

fn digest_of(layers: &[(Layer, Descriptor)]) -> String {
    streams::digest(
        String::from_iter(layers.iter().map(|(_, blob)| blob.digest().as_ref())).as_bytes(),
    )
}
