//! Where the webhook's certificate comes from: files that others renew, or a Secret of its own.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use prometheus_client::metrics::gauge::Gauge;
use slipway_runtime::Backoff;
use tokio::sync::watch;

use super::rotation::Generations;
use super::tls::Identity;

const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const ROUND_TIMEOUT: Duration = Duration::from_secs(20);

pub enum Source {
    Directory(PathBuf),
    /// The Secret, the Service and the ValidatingWebhookConfiguration all have this name.
    Own {
        client: kube::Client,
        name: String,
        lifetime: SignedDuration,
    },
}

impl Source {
    /// Keeps `current` up to date, for ever. After a failure, the last certificate stays in use.
    pub async fn follow(&self, current: &watch::Sender<Option<Identity>>, expiry: &Gauge) {
        let pause = match self {
            Self::Directory(_) => Duration::from_secs(2),
            Self::Own { lifetime, .. } => LONGEST_PAUSE.min(lifetime.unsigned_abs() / 30),
        };
        let mut backoff = Backoff::new(Duration::from_millis(100), pause);
        loop {
            match tokio::time::timeout(ROUND_TIMEOUT, self.load())
                .await
                .unwrap_or_else(|e| Err(e.into()))
            {
                Ok(identity) => {
                    if expiry.set(identity.expires.as_second()) != identity.expires.as_second() {
                        tracing::info!(expires = %identity.expires, "serving a new certificate");
                    }
                    current.send_replace(Some(identity));
                    backoff.reset();
                    tokio::time::sleep(pause).await;
                }
                Err(error) => {
                    let is_race = matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409);
                    if !is_race {
                        tracing::warn!("cannot refresh the webhook's certificate: {error:#}");
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    pub async fn load(&self) -> Result<Identity> {
        match self {
            Self::Directory(directory) => read(directory),
            Self::Own { client, name, lifetime } => rotate(client, name, *lifetime).await,
        }
    }
}

fn read(directory: &Path) -> Result<Identity> {
    let read = |name| {
        let path = directory.join(name);
        std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    Identity::new(&[read("tls.crt")?, read("tls.key")?])
        .with_context(|| format!("cannot use the certificate in {}", directory.display()))
}

/// Every replica does this. Both writes are conditional, so the loser of a race only tries again.
async fn rotate(client: &kube::Client, name: &str, lifetime: SignedDuration) -> Result<Identity> {
    let configurations = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    // In this order, so that a bundle from an older Secret cannot replace one from a newer.
    let mut configuration = configurations.get(name).await?;
    let mut secret = secrets.get(name).await?;

    let (data, now) = (secret.data.take().unwrap_or_default(), Timestamp::now());
    let mut generations = Generations::read(&data);
    generations.advance(&format!("{name}.{}.svc", client.default_namespace()), lifetime, now)?;
    secret.data = Some(generations.data());
    if secret.data != Some(data) {
        secrets.replace(name, &PostParams::default(), &secret).await?;
    }

    let (bundle, mut is_stale) = (Some(ByteString(generations.authorities())), false);
    for webhook in configuration.webhooks.iter_mut().flatten() {
        is_stale |=
            std::mem::replace(&mut webhook.client_config.ca_bundle, bundle.clone()) != bundle;
    }
    if is_stale {
        configurations.replace(name, &PostParams::default(), &configuration).await?;
    }
    Identity::new(generations.serving(now).context("no certificate is fresh")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_counts_once_both_files_have_changed() {
        slipway_runtime::install_crypto();
        let directory = tempfile::tempdir().unwrap();
        let write = |name, pem| std::fs::write(directory.path().join(name), pem).unwrap();
        let [first, second] =
            [(); 2].map(|()| rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap());
        write("tls.crt", second.cert.pem());
        write("tls.key", first.signing_key.serialize_pem());
        assert!(read(directory.path()).is_err());
        write("tls.key", second.signing_key.serialize_pem());
        assert!(read(directory.path()).unwrap().expires > Timestamp::now());
    }
}
