//! Makes the image of a downloaded bento: by appending layers to its environment if the Dockerfile
//! allows that, and otherwise by building the whole Dockerfile.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use oci_spec::image::Descriptor;
use serde::{Deserialize, Serialize};
use serde_json::json;
use slipway_resources::bento::{self, annotation};

use super::cache::StepCache;
use super::context::Build;
use super::naming::RESERVED_PREFIX;
use crate::cluster_config::{ConfigReader, Defaults, Variables};
use crate::error::{ErrorContext, Result, likely_permanent, permanent};
use crate::layers::{EnvironmentInfo, Layer, LayerLimits, MAX_LAYERS};
use crate::pod::{self, BuildInputs, BuildPod, PodJob, PodOutput, StoredImage};
use crate::progress::{BuildMethod, BuildStage, PodNeed};
use crate::recipe::{Environment, Recipe};
use crate::reference::Reference;
use crate::registry::{Image, RegistryAccess, Repository};
use crate::secret_args::SecretArgs;
use crate::source::tree::FileTree;
use crate::streams::{self, Size};

const CONCURRENT_UPLOADS: usize = 4;

pub struct Assembly<'a> {
    build: Build<'a>,
    registry_access: &'a RegistryAccess<'a>,
    /// Holds environments and cached steps.
    cache: Repository,
    inputs: BuildInputs,
    base: Option<BaseImage>,
    /// The start of every cache key: a digest of the namespace, and of each input to the steps
    /// other than the bento.
    scope: String,
}

struct BaseImage {
    repository: Repository,
    digest: String,
}

/// An image whose contents are known, but which has not been pushed.
pub struct ImagePlan {
    /// A digest of everything that goes into the image.
    pub identity: String,
    pub source_digest: String,
    pub method: BuildMethod,
    pub remark: String,
    /// The environment and the layers to append to it. `None` for a full build.
    appended: Option<(Image, Vec<(Layer, Descriptor)>)>,
}

#[derive(Serialize, Deserialize)]
struct EnvironmentMetadata {
    run: String,
    #[serde(rename = "survey")]
    info: EnvironmentInfo,
}

impl<'a> Assembly<'a> {
    pub async fn prepare(
        build: Build<'a>,
        registry_access: &'a RegistryAccess<'a>,
        cache: &Reference,
        tree: Arc<FileTree>,
        defaults: Defaults,
        variables: Variables,
    ) -> Result<Self> {
        let Build { context, request, tracker } = build;
        tracker.begin(BuildStage::Preparing, "Reading the Dockerfile and finding its base image");
        let secret = defaults.secret_args.iter().map(|(name, value)| format!("{name}={value}"));
        let plain = defaults.build_args.iter().cloned();
        let arguments = Vec::from_iter(plain.chain(secret).chain(request.spec.build_args.clone()));
        let names = arguments.iter().filter_map(|it| it.split('=').next());
        let names = Vec::from_iter(names.map(str::to_owned));
        let files = tree.clone();
        let recipe = streams::blocking(move || Recipe::read(&files, &names)).await?;
        let mut base = None;
        if let Some(name) = &recipe.base {
            let found = BaseImage::find(registry_access, name).await;
            base = Some(found.context(format!("the base image {name}"))?);
        }
        let placement = pod::placement(&context.settings, request, &defaults)?;
        // The Secret's UID keeps its values from being guessed from a tag. It also changes the key
        // of steps that were cached without the Secret, whose values may not be masked.
        let salt = if defaults.secret_args.is_empty() { "1" } else { &defaults.secret_uid };
        let scope = json!([
            salt,
            request.namespace_uid,
            base.as_ref().map(|base| &base.digest),
            pod::architecture(&placement),
            arguments,
            context.network.ca_bundle.is_some(),
        ]);
        let scope = bento::hash(&scope.to_string());
        let cache = registry_access.for_pushing(cache).await?;
        let inputs = BuildInputs { tree, recipe, arguments, defaults, variables, placement };
        Ok(Self { build, registry_access, cache, inputs, base, scope })
    }

    /// Builds the environment if the fast path needs it and the registry lacks it.
    pub async fn plan(&self) -> Result<ImagePlan> {
        let obstacle = match &self.inputs.recipe.environment {
            _ if self.build.request.annotation(annotation::FAST_PATH) == Some("false") => {
                format!("the annotation {} is false", annotation::FAST_PATH)
            }
            Err(why) => why.clone(),
            Ok(environment) => match self.plan_fast_path(environment).await? {
                Ok(plan) => return Ok(plan),
                Err(why) => why,
            },
        };
        let source_digest =
            digest_of(&self.layers(&EnvironmentInfo::default(), false, LayerLimits::NONE).await?);
        Ok(ImagePlan {
            identity: bento::hash(&format!("{}{source_digest}", self.scope)),
            source_digest,
            method: BuildMethod::FullBuild,
            remark: format!("The fast path was not taken because {obstacle}."),
            appended: None,
        })
    }

    /// The inner error says why the fast path cannot be taken.
    async fn plan_fast_path(&self, environment: &Environment) -> Result<Result<ImagePlan, String>> {
        let Build { context, request, tracker } = self.build;
        let key = bento::hash(&format!("{}{}", self.scope, environment.digest));
        let tag = format!("{RESERVED_PREFIX}env-{key}");
        let mut method = BuildMethod::FastPath;
        let mut found = self.find_environment(&tag).await?;
        let lock = context.environment_lock(&key);
        let mut guard = None;
        if found.is_none() {
            if lock.try_lock().is_err() {
                let message = "Waiting for another request to build the same environment";
                tracker.begin(BuildStage::Waiting, message);
            }
            guard = Some(lock.lock().await);
            found = self.find_environment(&tag).await?;
        }
        let (image, info) = match found {
            Some(found) => found,
            None => {
                let base = self.base_image().await?;
                let config = base.as_ref().map(|it| it.image.configuration()).unwrap_or_default();
                if !config["config"]["OnBuild"][0].is_null() {
                    return Ok(Err("the base image has ONBUILD triggers".to_owned()));
                }
                let metadata = |info: &EnvironmentInfo| EnvironmentMetadata {
                    run: request.run_id(),
                    info: info.clone(),
                };
                let spec = pod::quota_fields(request, &self.inputs);
                self.build.wait_for_quota(spec, Some(&lock)).await?;
                let (built, _) =
                    self.build_in_pod(Some(environment), base, &self.cache, &tag, metadata).await?;
                method = BuildMethod::NewEnvironment;
                (built.image, built.info)
            }
        };
        drop(guard);
        if let Some(why) = info.fast_path_obstacle(&image.configuration(), &self.inputs.tree) {
            return Ok(Err(why));
        }
        tracker.begin(BuildStage::Pushing, "Adding the code and the models to the environment");
        let max_size = context.settings.max_layer_size;
        let limits =
            LayerLimits { max_size, max_count: MAX_LAYERS.saturating_sub(image.layers.len()) };
        let layers = self.layers(&info, environment.chmod_entrypoint, limits).await?;
        let largest = layers.iter().max_by_key(|(_, blob)| blob.size());
        let note = largest.and_then(|(layer, blob)| layer.oversize_note(blob.size(), max_size));
        let remark = note.unwrap_or_default();
        let source_digest = digest_of(&layers);
        let identity = bento::hash(&format!("{}{source_digest}", image.config));
        let appended = Some((image, layers));
        Ok(Ok(ImagePlan { identity, source_digest, method, remark, appended }))
    }

    async fn layers(
        &self,
        info: &EnvironmentInfo,
        chmod_entrypoint: bool,
        limits: LayerLimits,
    ) -> Result<Vec<(Layer, Descriptor)>> {
        let tree = self.inputs.tree.clone();
        let info = info.clone();
        let split = move || Ok(Layer::all(&tree, &info, chmod_entrypoint, limits));
        let layers = streams::blocking(split).await?;
        let descriptors = try_join_all(layers.iter().map(Layer::descriptor)).await?;
        Ok(layers.into_iter().zip(descriptors).collect())
    }

    async fn find_environment(&self, tag: &str) -> Result<Option<(Image, EnvironmentInfo)>> {
        let request = self.build.request;
        let Some(manifest) = self.cache.manifest(tag).await? else { return Ok(None) };
        match manifest.metadata::<EnvironmentMetadata>() {
            Some(metadata) if !request.is_forced() || metadata.run == request.run_id() => {
                Ok(Some((self.cache.image(&manifest).await?, metadata.info)))
            }
            _ => Ok(None),
        }
    }

    /// Returns the image's digest. The tag is written last, so it never names a partial image.
    pub async fn push(
        &self,
        plan: ImagePlan,
        target: &Repository,
        tag: &str,
        metadata: &(impl Serialize + Sync),
    ) -> Result<String> {
        let Some((environment, layers)) = plan.appended else {
            let base = self.base_image().await?;
            let spec = pod::quota_fields(self.build.request, &self.inputs);
            self.build.wait_for_quota(spec, None).await?;
            let (_, digest) = self.build_in_pod(None, base, target, tag, |_| metadata).await?;
            return Ok(digest);
        };
        let copies = environment.layers.iter().map(|blob| target.copy_blob(blob, &self.cache));
        upload(copies.collect()).await?;
        let uploads = layers.iter().map(|(layer, blob)| self.put_layer(layer, blob, target));
        upload(uploads.collect()).await?;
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
            let max_size = self.build.context.settings.max_layer_size;
            let mut error = error.context(format!("cannot push a layer of {}", Size(blob.size())));
            let note = layer.oversize_note(blob.size(), max_size);
            error.message.extend(note.map(|why| format!(". {why}")));
            error
        })
    }

    async fn base_image(&self) -> Result<Option<StoredImage<'_>>> {
        let Some(BaseImage { repository, digest }) = &self.base else { return Ok(None) };
        let architecture = pod::architecture(&self.inputs.placement);
        let absent = || likely_permanent!("the base image has no linux/{architecture} version");
        let mut found = repository.manifest(digest).await?.ok_or_else(absent)?;
        if found.config.is_none() {
            let digest = found.for_architecture(architecture).ok_or_else(absent)?;
            found = repository.manifest(&digest).await?.ok_or_else(absent)?;
        }
        Ok(Some(StoredImage { image: repository.image(&found).await?, repository }))
    }

    fn secret_args(&self, base: Option<&StoredImage>) -> SecretArgs {
        let BuildInputs { recipe, defaults, .. } = &self.inputs;
        let base = base.map(|base| &base.image.config);
        let plain = defaults.build_args.iter().chain(&self.build.request.spec.build_args);
        let public = [&recipe.dockerfile].into_iter().chain(base).chain(plain);
        let public = String::from_iter(public.flat_map(|text| [text.as_str(), "\n"]));
        SecretArgs::new(&defaults.secret_args, &public)
    }

    /// Builds the environment, or else the whole Dockerfile, in a pod. Pushes the image, and also
    /// returns its digest. The caller has waited for quota.
    async fn build_in_pod<N: Serialize>(
        &self,
        environment: Option<&Environment>,
        base: Option<StoredImage<'_>>,
        destination: &Repository,
        tag: &str,
        metadata: impl Fn(&EnvironmentInfo) -> N,
    ) -> Result<(PodOutput, String)> {
        let Build { context, request, tracker } = self.build;
        let message = "Waiting for a build pod to end (--max-build-pods)";
        let _permit = self.build.acquire(&context.pods.semaphore, message).await;
        let Self { cache: repository, inputs, scope, .. } = self;
        let preamble = pod::preamble(&context.network).len();
        let cache = StepCache { repository, recipe: &inputs.recipe, scope, preamble };
        let cached = if request.is_forced() { Vec::new() } else { cache.load().await? };
        let secret_args = self.secret_args(base.as_ref());
        let unmasked = |step| StoredImage { image: secret_args.unmask(step), repository };
        let config = ConfigReader { kube: &context.kube, request };
        let job = PodJob {
            settings: &context.settings,
            network: &context.network,
            scratch: &context.scratch,
            request,
            tracker,
            id: format!("{tag}{scope}"),
            inputs,
            environment,
            base,
            cached_steps: cached.iter().map(unmasked).collect(),
            secret_args,
            login: &self.registry_access.named,
            service_account: config.service_account(context.pods.namespace(&request.key)).await?,
        };
        let pod = BuildPod::start(&context.pods, &job).await?;
        let mut built = pod.build().await?;
        built.image = job.secret_args.redact(&built.image)?;
        built.steps = built.steps.iter().map(|step| job.secret_args.mask(step)).collect();

        tracker.begin(BuildStage::Pushing, "Pushing what the pod has built");
        let steps_to_cache = cache.steps_to_cache(&built.steps);
        let kept = steps_to_cache.last().map_or(&[][..], |image| &image.layers);
        upload(kept.iter().map(|blob| pod.push_layer(blob, &self.cache)).collect()).await?;
        cache.store(steps_to_cache, job.cached_steps.len()).await?;
        for blob in kept {
            destination.copy_blob(blob, &self.cache).await?;
        }
        let rest = &built.image.layers[kept.len()..];
        upload(rest.iter().map(|blob| pod.push_layer(blob, destination)).collect()).await?;
        let digest =
            destination.put_image(tag, &built.image, &json!(metadata(&built.info))).await?;
        pod.release().await;
        tracker.set_pod_need(PodNeed::Done);
        Ok((built, digest))
    }
}

impl BaseImage {
    async fn find(registry_access: &RegistryAccess<'_>, name: &str) -> Result<Self> {
        let image =
            Reference::parse(name).ok_or_else(|| permanent!("it is not an image's name"))?;
        let repository = registry_access.for_pulling(&image).await?;
        let digest = repository.digest(image.version()).await?;
        let digest = digest.ok_or_else(|| likely_permanent!("{repository} does not have it"))?;
        Ok(Self { repository, digest })
    }
}

/// A failed upload does not cancel the others, since their progress would be lost.
async fn upload(blobs: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let outcomes: Vec<_> = stream::iter(blobs).buffer_unordered(CONCURRENT_UPLOADS).collect().await;
    outcomes.into_iter().collect()
}

fn digest_of(layers: &[(Layer, Descriptor)]) -> String {
    let digests = String::from_iter(layers.iter().map(|(_, blob)| blob.digest().as_ref()));
    streams::digest(digests.as_bytes())
}
