//! The source of the webhook's certificate: files that others renew, or a Secret that it manages.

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
use super::tls::ServingCertificate;

const MAX_INTERVAL: Duration = Duration::from_secs(15);
const LOAD_TIMEOUT: Duration = Duration::from_secs(20);

pub enum Source {
    Directory(PathBuf),
    /// The Secret, the Service and the ValidatingWebhookConfiguration all have this name.
    SelfManaged {
        client: kube::Client,
        name: String,
        lifetime: SignedDuration,
    },
}

impl Source {
    /// Keeps `current` up to date, for ever. After a failure, the last certificate stays in use.
    pub async fn follow(
        &self,
        current: &watch::Sender<Option<ServingCertificate>>,
        expiry: &Gauge,
    ) {
        let interval = match self {
            Self::Directory(_) => Duration::from_secs(2),
            Self::SelfManaged { lifetime, .. } => MAX_INTERVAL.min(lifetime.unsigned_abs() / 30),
        };
        let mut backoff = Backoff::new(Duration::from_millis(100), interval);
        loop {
            let loaded = tokio::time::timeout(LOAD_TIMEOUT, self.load()).await;
            match loaded.unwrap_or_else(|late| Err(late.into())) {
                Ok(certificate) => {
                    let second = certificate.expires.as_second();
                    if expiry.set(second) != second {
                        tracing::info!(expires = %certificate.expires, "serving a new certificate");
                    }
                    current.send_replace(Some(certificate));
                    backoff.reset();
                    tokio::time::sleep(interval).await;
                }
                Err(error) => {
                    let is_conflict = matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409);
                    if !is_conflict {
                        tracing::warn!("cannot refresh the webhook's certificate: {error:#}");
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    pub async fn load(&self) -> Result<ServingCertificate> {
        match self {
            Self::Directory(directory) => read(directory),
            Self::SelfManaged { client, name, lifetime } => rotate(client, name, *lifetime).await,
        }
    }
}

fn read(directory: &Path) -> Result<ServingCertificate> {
    let read = |name| {
        let path = directory.join(name);
        std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    ServingCertificate::new(&[read("tls.crt")?, read("tls.key")?])
        .with_context(|| format!("cannot use the certificate in {}", directory.display()))
}

/// Every replica runs this. Both writes are conditional, so a conflict only causes a retry.
async fn rotate(
    client: &kube::Client,
    name: &str,
    lifetime: SignedDuration,
) -> Result<ServingCertificate> {
    let configurations = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    // Read in this order, so that an older Secret's CA bundle cannot replace a newer one's.
    let mut configuration = configurations.get(name).await?;
    let mut secret = secrets.get(name).await?;

    let data = secret.data.take().unwrap_or_default();
    let now = Timestamp::now();
    let mut generations = Generations::read(&data);
    generations.advance(&format!("{name}.{}.svc", client.default_namespace()), lifetime, now)?;
    secret.data = Some(generations.data());
    if secret.data != Some(data) {
        secrets.replace(name, &PostParams::default(), &secret).await?;
    }

    let bundle = Some(ByteString(generations.ca_bundle()));
    let mut is_stale = false;
    for webhook in configuration.webhooks.iter_mut().flatten() {
        is_stale |=
            std::mem::replace(&mut webhook.client_config.ca_bundle, bundle.clone()) != bundle;
    }
    if is_stale {
        configurations.replace(name, &PostParams::default(), &configuration).await?;
    }
    ServingCertificate::new(generations.serving(now).context("no certificate is fresh")?)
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
