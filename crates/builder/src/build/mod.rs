//! One build of a request, from its URLs to an image in a registry.
//!
//! A build keeps no state in the builder. Finished work is in the registry or in the build's pod,
//! where the next attempt or the next leader finds it.

mod assembly;
mod cache;
mod context;
mod naming;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use slipway_resources::after::Predecessor;
use slipway_resources::bento::{self, BentoSpec, Contents, SecretName, annotation};
use slipway_resources::time;
use slipway_runtime::Backoff;
use tokio::time::timeout;

use self::assembly::Assembly;
pub use self::context::{Build, BuilderContext};
use crate::cluster_config::ConfigReader;
use crate::error::{ErrorKind, Result, ScratchDemand, likely_permanent, permanent, transient};
use crate::progress::{BuildMethod, BuildOutput, BuildStage};
use crate::reference::Reference;
use crate::registry::{Manifest, RegistryAccess};
use crate::request::{BuildRequest, non_empty};
use crate::scratch::Reservation;
use crate::source::{self, Downloader, Source};
use crate::streams::Size;

const DEFAULT_REGISTRY_SECRET: &str = "yatai-regcred";
/// With back-off, these take about half a minute.
const MAX_LIKELY_PERMANENT_RETRIES: u32 = 5;
/// How long a build may hold scratch space while another namespace waits, until it is first
/// preempted.
const SCRATCH_HOLD_LIMIT: Duration = Duration::from_mins(10);
/// The limit on a Bento's spec: what the request may give, and as much again from `bento.yaml`.
const MAX_BENTO_BYTES: usize = 2 * bento::MAX_CONTENTS_BYTES;
const MAX_PREDECESSOR_BYTES: usize = 512;

/// How an image was made. It is stored in an annotation of the image's manifest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Provenance {
    /// See [`BuildRequest::run_id`].
    run: String,
    /// A digest of what the request asked for.
    inputs: String,
    /// A digest of all that went into the image.
    identity: String,
    source_digest: Option<String>,
    method: BuildMethod,
    remark: String,
    contents: Contents,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<Predecessor>,
}

impl Provenance {
    /// Whether the image is of the work that the request has waited for, if it has waited for any.
    fn follows_same_work(&self, request: &BuildRequest) -> bool {
        request.after.is_none() || self.after == request.after
    }
}

/// Whether the image that the registry already has can be used without downloading the bento.
fn is_reusable_unchecked(request: &BuildRequest, existing: Option<&Provenance>) -> bool {
    let names_image = non_empty(&request.spec.image).is_some();
    match existing {
        Some(existing) if existing.run == request.run_id() => true,
        _ if request.is_forced() => false,
        // Otherwise a model that is trained again would be served from the image of the last one.
        Some(existing) if !existing.follows_same_work(request) => false,
        // Any other named image is replaced only by an edit of the request that pushed it.
        Some(existing) => names_image && !existing.run.starts_with(&request.uid),
        None => names_image,
    }
}

/// The request's status holds a copy of the Bento's spec, which limits its size.
pub fn fits_in_status(bento: &BentoSpec) -> bool {
    json!(bento).to_string().len() <= MAX_BENTO_BYTES
}

fn check_size(output: BuildOutput) -> Result<BuildOutput> {
    let limit = MAX_BENTO_BYTES >> 10;
    let too_large = || permanent!("the runners and models come to over {limit} KiB");
    Some(output).filter(|output| fits_in_status(&output.bento)).ok_or_else(too_large)
}

impl Build<'_> {
    /// Retries until the build succeeds or fails permanently.
    pub async fn run(self) -> Result<BuildOutput> {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
        // Errors after the download back off further, because each retry downloads the bento again.
        let mut slow_backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(10));
        let mut likely_permanent_errors = 0;
        let mut preemptions = 0;
        loop {
            // The limit doubles, so that two slow builds do not preempt each other for ever.
            let hold_limit = time::backoff(SCRATCH_HOLD_LIMIT, Duration::MAX, preemptions + 1);
            let outcome = tokio::select! {
                outcome = self.attempt() => outcome,
                () = self.context.scratch.preempted(&self.request.key.namespace, hold_limit) => {
                    preemptions += 1;
                    Err(transient!("it gave up its scratch space to another namespace's build"))
                }
            };
            let error = match outcome.and_then(check_size) {
                Ok(output) => return Ok(output),
                Err(error) if error.kind == ErrorKind::Queued => {
                    self.tracker.wait_for_pod_permit().await;
                    continue;
                }
                Err(error) => error,
            };
            likely_permanent_errors += u32::from(error.kind == ErrorKind::LikelyPermanent);
            if error.kind == ErrorKind::Permanent
                || likely_permanent_errors > MAX_LIKELY_PERMANENT_RETRIES
            {
                return Err(error);
            }
            tracing::info!(request = %self.request.key, %error, "a build will be tried again");
            self.tracker.record_error(error);
            let has_downloaded = self.tracker.progress().stage > BuildStage::Downloading;
            if has_downloaded { &mut slow_backoff } else { &mut backoff }.wait().await;
        }
    }

    async fn attempt(self) -> Result<BuildOutput> {
        let Self { context, request, tracker } = self;
        let BuilderContext { settings, network, cluster, .. } = context;
        let namespace = &*request.key.namespace;
        tracker.begin(BuildStage::Checking, "Checking image exists");
        let name = naming::image(settings, request)?;
        let config = ConfigReader { kube: &context.kube, request };
        let (registry_access, pull_secret) = self.registry_access(&config, &name).await?;
        let target = registry_access.for_pushing(&name).await?;
        let existing = target.manifest(name.version()).await?;
        let existing = existing.map(|manifest| (manifest.metadata::<Provenance>(), manifest));
        tracker.set_image(&name);

        let output = |digest: &str, provenance: Provenance| BuildOutput {
            bento: BentoSpec {
                tag: Some(request.spec.bento_tag.clone()),
                bento_tag: None,
                image: name.pinned(digest).to_string(),
                contents: source::merge_contents(&request.spec.contents, provenance.contents),
                image_pull_secrets: Vec::from_iter(pull_secret.clone()),
            },
            method: provenance.method,
            remark: provenance.remark,
            source_digest: provenance.source_digest,
            // Whoever may push to the registry can write it, and the request's status will hold it.
            after: provenance
                .after
                .filter(|it| json!(it).to_string().len() <= MAX_PREDECESSOR_BYTES),
        };
        let reuse = |(found, manifest): &(Option<Provenance>, Manifest), remark: String| {
            let found = found.clone().unwrap_or_default();
            if found.run == request.run_id() {
                return output(&manifest.digest, found);
            }
            output(&manifest.digest, Provenance { method: BuildMethod::Existing, remark, ..found })
        };
        let is_pinned = name.digest.is_some();
        match &existing {
            Some(image) if is_pinned || is_reusable_unchecked(request, image.0.as_ref()) => {
                return Ok(reuse(image, String::new()));
            }
            None if is_pinned => {
                return Err(likely_permanent!(
                    "{name} does not exist, and a digest cannot be built"
                ));
            }
            _ => {}
        }
        let reusable = |is_same: &dyn Fn(&Provenance) -> bool| {
            let fits = |found: &Provenance| found.follows_same_work(request) && is_same(found);
            existing
                .as_ref()
                .filter(|(found, _)| !request.is_forced() && found.as_ref().is_some_and(fits))
        };

        let _permit =
            self.acquire(&context.bento_semaphore, "Waiting for other builds to end").await;
        tracker.begin(BuildStage::Downloading, "Downloading the bento");
        let (variables, defaults) = tokio::try_join!(config.variables(), config.defaults())?;
        let downloader =
            Downloader { settings, network, cluster, namespace, variables: &variables.values };
        let source = match self.download(&downloader).await {
            Ok(source) => source,
            // A signed URL has often expired by the time that its request is applied again.
            Err(error) => {
                let image = reusable(&|found| found.inputs == request.inputs());
                let is_gone = error.kind == ErrorKind::LikelyPermanent;
                let image = image.filter(|_| is_gone).ok_or(error.clone())?;
                return Ok(reuse(image, format!("It was not compared with its source: {error}")));
            }
        };

        let cache = naming::cache(settings, namespace).unwrap_or_else(|| name.clone());
        let assembly =
            Assembly::prepare(self, &registry_access, &cache, source.tree, defaults, variables)
                .await?;
        let plan = assembly.plan().await?;
        if let Some(image) = reusable(&|found| found.identity == plan.identity) {
            return Ok(reuse(image, String::new()));
        }
        let provenance = Provenance {
            run: request.run_id(),
            inputs: request.inputs(),
            identity: plan.identity.clone(),
            source_digest: Some(plan.source_digest.clone()),
            method: plan.method,
            remark: plan.remark.clone(),
            contents: source.contents,
            after: request.after.clone(),
        };
        let digest = assembly.push(plan, &target, name.version(), &provenance).await?;
        Ok(output(&digest, provenance))
    }

    /// Restarts with a larger reservation whenever the scratch space runs out.
    async fn download(&self, downloader: &Downloader<'_>) -> Result<Source> {
        let mut demand = ScratchDemand::default();
        loop {
            let preferred = self.reserve_scratch(demand.preferred);
            let reservation = match timeout(SCRATCH_HOLD_LIMIT / 2, preferred).await {
                Ok(reservation) => reservation,
                Err(_) => self.reserve_scratch(demand.needed).await,
            };
            self.tracker.begin(BuildStage::Downloading, "Downloading the bento");
            let source = downloader.download(&self.request.spec, reservation).await;
            match source.as_ref().map_err(|error| error.kind) {
                Err(ErrorKind::ScratchFull(more)) => demand = more,
                _ => return source,
            }
        }
    }

    async fn reserve_scratch(&self, size: u64) -> Arc<Reservation> {
        let scratch = &self.context.scratch;
        let namespace = &self.request.key.namespace;
        if let Some(reservation) = scratch.try_reserve(namespace, size) {
            return reservation;
        }
        let waiting = format!(
            "Waiting for other builds to free {} of the builder's {} of scratch space \
             (--max-scratch-size)",
            Size(size),
            Size(scratch.capacity)
        );
        self.tracker.begin(BuildStage::Waiting, waiting);
        scratch.reserve(namespace, size).await
    }

    /// Also returns the name of the Secret that pulls the image, if there is one.
    async fn registry_access(
        &self,
        config: &ConfigReader<'_>,
        image: &Reference,
    ) -> Result<(RegistryAccess<'_>, Option<SecretName>)> {
        let Self { context, request, .. } = *self;
        let named = non_empty(&request.spec.docker_config_json_secret_name);
        let (named_config, fallback) = tokio::try_join!(
            config.registry_login(named, false),
            config.registry_login(Some(DEFAULT_REGISTRY_SECRET), true)
        )?;
        let pull_secret = named.or(fallback.as_ref().map(|_| DEFAULT_REGISTRY_SECRET));
        let is_annotated = request.annotation(annotation::INSECURE) == Some("true");
        let is_insecure = request.spec.oci_registry_insecure.unwrap_or(is_annotated);
        let registry_access = RegistryAccess {
            settings: &context.settings,
            network: &context.network,
            ecr: &context.ecr,
            namespace: &request.key.namespace,
            named: named_config.unwrap_or_default(),
            fallback: fallback.unwrap_or_default(),
            insecure_host: is_insecure.then(|| image.host.clone()),
        };
        Ok((registry_access, pull_secret.map(|name| SecretName { name: name.to_owned() })))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn an_existing_image_is_reused_unchecked_only_if_this_revision_or_someone_else_pushed_it() {
        let pushed = |run: &str| Some(Provenance { run: run.into(), ..Provenance::default() });
        let found = [None, pushed("other/1"), pushed("u/1"), pushed("u/2")];
        let accepted = |request: BuildRequest| {
            found.each_ref().map(|found| is_reusable_unchecked(&request, found.as_ref()))
        };
        let (derived, named) =
            (json!({"bentoTag": "a:1"}), json!({"bentoTag": "a:1", "image": "b"}));
        let plain = |spec: &Value| BuildRequest::of(spec.clone(), Value::Null);
        assert_eq!(accepted(plain(&derived)), [false, false, false, true]);
        assert_eq!(accepted(plain(&named)), [true, true, false, true]);
        let forced = BuildRequest::of(named, json!({annotation::FORCE: "true"}));
        assert_eq!(accepted(forced), [false, false, false, true]);
    }

    #[test]
    fn a_named_image_of_an_earlier_training_is_not_reused() {
        let job = |uid: &str| Some(Predecessor { uid: uid.into(), ..Predecessor::default() });
        let spec = json!({"bentoTag": "a:1", "image": "b"});
        let request = BuildRequest { after: job("2"), ..BuildRequest::of(spec, Value::Null) };
        let accepted = [job("1"), job("2"), None].map(|after| {
            let found = Provenance { run: "other/1".into(), after, ..Provenance::default() };
            is_reusable_unchecked(&request, Some(&found))
        });
        assert_eq!(accepted, [false, true, false]);
    }
}
