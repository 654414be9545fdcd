//! Downloads a bento and its models.

mod buckets;
mod description;
pub mod tree;
mod unpack;
pub mod yatai;

use std::collections::BTreeMap;
use std::sync::Arc;

use reqwest::{Method, Response};
use slipway_resources::bento::{BentoRequestSpec, Contents, public_url, split_tag};

use self::description::Description;
pub use self::description::merge_contents;
use self::tree::FileTree;
use self::yatai::ArtifactKind;
use crate::error::{ErrorContext, ErrorKind, Result, permanent};
use crate::network::{self, Network};
use crate::request::non_empty;
use crate::scratch::Reservation;
use crate::settings::Settings;
use crate::streams;

pub struct Source {
    pub tree: Arc<FileTree>,
    /// The runners and models that `bento.yaml` lists.
    pub contents: Contents,
}

/// Downloads on behalf of one namespace.
pub struct Downloader<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub cluster: &'a str,
    pub namespace: &'a str,
    /// The request's environment variables, which hold its credentials and endpoints.
    pub variables: &'a BTreeMap<String, String>,
}

impl Downloader<'_> {
    pub async fn download(
        &self,
        spec: &BentoRequestSpec,
        reservation: Arc<Reservation>,
    ) -> Result<Source> {
        let url = non_empty(&spec.download_url);
        let tree = FileTree::new(self.settings.max_bento_size, &reservation)?;
        let (mut tree, description) =
            self.add(tree, ArtifactKind::Bento, &spec.bento_tag, url).await?;

        let mut models =
            BTreeMap::from_iter(description.models().into_iter().map(|tag| (tag, None)));
        models
            .extend(spec.contents.models.iter().map(|it| (&*it.tag, non_empty(&it.download_url))));
        for (tag, model_url) in models {
            let Some((name, version)) = split_tag(tag) else {
                return Err(permanent!("bento.yaml names the invalid model {tag:?}"));
            };
            let is_included = tree.is_file(&format!("models/{name}/{version}/model.yaml"));
            let fetches = model_url.is_some() || (!is_included && url.is_none());
            if fetches {
                (tree, _) = self.add(tree, ArtifactKind::Model, tag, model_url).await?;
            } else if !is_included {
                return Err(permanent!(
                    "the archive lacks the model {tag}; give it a downloadUrl in spec.models"
                ));
            }
            // Without this file, the service writes one when it starts.
            let latest = format!("models/{name}/latest");
            if fetches || !tree.is_file(&latest) {
                tree.add_file(&latest, 0o644, version.len() as u64, version.as_bytes())?;
            }
        }
        reservation.trim();
        Ok(Source { tree: Arc::new(tree), contents: description.contents() })
    }

    /// Downloads a bento or a model from its URL, or else from Yatai, and unpacks it into `tree`.
    async fn add(
        &self,
        mut tree: FileTree,
        artifact: ArtifactKind,
        tag: &str,
        url: Option<&str>,
    ) -> Result<(FileTree, Description)> {
        let root = match artifact {
            ArtifactKind::Bento => String::new(),
            ArtifactKind::Model => format!("models/{}/", tag.replace(':', "/")),
        };
        tree.remove(root.trim_end_matches('/'));
        let fetch = async {
            let response = match url {
                Some(url) => self.open(url).await?,
                None => self.open_in_yatai(artifact, tag).await?,
            };
            // The compressed size is only an estimate, so it never fails the build permanently.
            let estimate = response.content_length().filter(|size| *size <= tree.max_size);
            match tree.reservation().ensure_room(estimate.unwrap_or(0)) {
                Err(error) if error.kind != ErrorKind::Permanent => return Err(error),
                _ => {}
            }
            let tag = tag.to_owned();
            streams::consume(network::body(response), move |input| {
                unpack::unpack(input, &root, &mut tree)?;
                let description =
                    Description::read(&tree, &format!("{root}{artifact}.yaml"), &tag)?;
                Ok((tree, description))
            })
            .await
        };
        let from = url.map_or("Yatai".to_owned(), public_url);
        let action = format!("cannot download the {artifact} {tag} from {from}");
        fetch.await.context(action)
    }

    async fn open(&self, url: &str) -> Result<Response> {
        network::successful(match url.split_once("://") {
            Some(("s3", path)) => self.open_in_s3(path).await?,
            Some(("gs", path)) => self.open_in_gcs(path).await?,
            _ => self.get(network::parse_url(url)?, false).await?,
        })
    }

    async fn get(&self, url: reqwest::Url, trusted: bool) -> Result<Response> {
        let http = &self.network.client(trusted, self.namespace)?;
        network::send(http, http.request(Method::GET, url)).await
    }

    /// The first of these variables that the request sets.
    fn variable(&self, names: &[&str]) -> Option<&str> {
        let values = names.iter().filter_map(|name| self.variables.get(*name));
        values.map(|value| value.trim()).find(|value| !value.is_empty())
    }
}
