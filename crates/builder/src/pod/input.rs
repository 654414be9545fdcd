//! Makes the tar stream that a pod unpacks to `/work/in`, for `build.sh` to read.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use oci_spec::image::{Descriptor, MediaType};
use serde_json::json;
use tar::EntryType;

use super::exec::Input;
use super::job::{BuildInputs, PodJob};
use super::manifest;
use crate::error::Result;
use crate::network::Network;
use crate::recipe::{DOCKERFILE, with_preamble};
use crate::reference::parse_sha256;
use crate::registry::{Image, Repository, docker_media_type, with_media_type};
use crate::settings::Settings;
use crate::source::tree::{self, FileTree, TreeEntry};
use crate::streams;

/// Where a Dockerfile's steps find the certificates of `--build-ca-file`.
const CA_DIRECTORY: &str = "/run/slipway";
const CA_VARIABLES: &str =
    "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO";

/// `ARG` lines that point tools to the CA bundle. Unlike `ENV`, they do not stay in the image.
pub fn preamble(network: &Network) -> Vec<String> {
    let bundles = CA_VARIABLES.split(' ').map(|name| format!("ARG {name}={CA_DIRECTORY}/ca.pem"));
    let all = bundles.chain([format!("ARG APT_CONFIG={CA_DIRECTORY}/apt.conf")]);
    all.filter(|_| network.ca_bundle.is_some()).collect()
}

#[derive(Default)]
struct Files {
    texts: BTreeMap<String, Vec<u8>>,
    links: BTreeMap<String, String>,
}

pub fn archive<'a>(job: &'a PodJob<'a>) -> Input<'a> {
    let mut files = Files::default();
    files.add_instructions(job);
    job.base.iter().for_each(|base| files.add_image("base", &base.image));
    for (index, step) in job.cached_steps.iter().enumerate() {
        files.add_image(&format!("steps/{index:04}"), &step.image);
    }
    let mut sent = HashSet::new();
    let mut layers = Vec::new();
    for input in job.input_images() {
        let unsent = input.image.layers.iter().filter(|blob| sent.insert(blob.digest()));
        layers.extend(unsent.map(|blob| layer(blob, input.repository)));
    }

    let tree = job.inputs.tree.clone();
    let only = job.environment.map(|it| it.paths.clone());
    let rest = async move { streams::produce(move |out| files.write(&tree, only.as_deref(), out)) };
    stream::iter(layers).flatten().chain(stream::once(rest).flatten()).boxed()
}

/// One entry of the archive, streamed from a registry.
fn layer<'a>(blob: &'a Descriptor, from: &'a Repository) -> Input<'a> {
    let entry = async move {
        let mut header = tree::header(EntryType::Regular, 0o644, blob.size());
        header.set_path(format!("blobs/{}", blob.digest().digest()))?;
        header.set_cksum();
        let once = |bytes: Vec<u8>| stream::iter([Result::Ok(Bytes::from(bytes))]);
        let padding = vec![0; (blob.size().wrapping_neg() % 512) as usize];
        let content = from.blob(blob).await?;
        Result::<_>::Ok(once(header.as_bytes().to_vec()).chain(content).chain(once(padding)))
    };
    stream::once(entry).try_flatten().boxed()
}

impl Files {
    fn add(&mut self, path: impl Into<String>, content: impl Into<Vec<u8>>) {
        self.texts.insert(path.into(), content.into());
    }

    fn add_instructions(&mut self, job: &PodJob) {
        let PodJob { settings, network, request, .. } = job;
        let BuildInputs { tree, recipe, arguments, defaults, variables, .. } = job.inputs;
        let dockerfile = job.environment.map_or(&recipe.dockerfile, |it| &it.dockerfile);
        let login = if recipe.pulls_other_images { json!(job.login) } else { json!({}) };
        self.add("build.sh", include_str!("build.sh"));
        self.add("Dockerfile", with_preamble(dockerfile, &preamble(network)));
        self.add("auth.json", login.to_string());
        self.add("registries.conf", registries_conf(settings));

        let mut flags = vec!["--file=/work/in/Dockerfile".to_owned()];
        flags.extend(arguments.iter().map(|argument| format!("--build-arg={argument}")));
        self.add("hide.sed", job.secret_args.log_filter());
        for (name, line) in job.secret_args.search_patterns() {
            self.add(format!("secret-lines/name-{name}"), line);
        }
        let env = manifest::variables(request, defaults);
        let is_plain = |id: &str| id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_set = |id: &str| env.iter().any(|variable| variable["name"] == id);
        if settings.build_namespace.is_some() {
            let requested = request.spec.image_builder_extra_container_env.iter();
            let names = requested.filter_map(|variable| variable.0["name"].as_str());
            let is_name =
                |name: &&str| is_plain(name) && name.starts_with(|c: char| !c.is_numeric());
            let found = names.filter(is_name).filter_map(|it| variables.values.get_key_value(it));
            for (name, value) in found {
                self.add(format!("variables/{name}"), &**value);
            }
        }
        for id in recipe.secrets.iter().filter(|id| is_plain(id) && is_set(id)) {
            self.add(format!("secrets/{id}"), "");
            // With no type, buildah prefers a variable of that name to the file.
            flags.push(format!("--secret=id={id},type=file,src=/work/in/secrets/{id}"));
        }
        let ignore_files =
            ["containerignore", "dockerignore"].map(|it| format!("{DOCKERFILE}.{it}"));
        let ignore_file = ignore_files.iter().find(|path| tree.is_file(path));
        flags.extend(ignore_file.map(|path| format!("--ignorefile=/work/in/context/{path}")));
        if let Some(ca_bundle) = &network.ca_bundle {
            self.add("trust/ca.pem", [ca_bundle, &b"\n"[..]].concat());
            let apt_conf = format!("Acquire::https::CAInfo \"{CA_DIRECTORY}/ca.pem\";\n");
            self.add("trust/apt.conf", apt_conf);
            flags.push(format!("--volume=/work/in/trust:{CA_DIRECTORY}:ro"));
        }
        for (index, flag) in flags.into_iter().enumerate() {
            self.add(format!("flags/{index:06}"), flag);
        }
        if let Some(proxy) = &settings.build_proxy {
            let proxy = proxy.expose();
            let exempt = &*settings.build_no_proxy;
            for (name, value) in
                [("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", exempt)]
            {
                self.add(format!("environment/{name}"), value);
                self.add(format!("environment/{}", name.to_uppercase()), value);
            }
        }
        if job.environment.is_some() {
            self.add("survey", "");
        }
    }

    /// Writes an image in buildah's `dir:` format. buildah reuses a cached step only if it has
    /// Docker's media types.
    fn add_image(&mut self, directory: &str, image: &Image) {
        let config =
            with_media_type(&image.config_descriptor(), docker_media_type(&MediaType::ImageConfig));
        let as_docker = |blob| with_media_type(blob, docker_media_type(&MediaType::ImageLayerGzip));
        let layers = Vec::from_iter(image.layers.iter().map(as_docker));
        let media_type = docker_media_type(&MediaType::ImageManifest);
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers});
        self.add(format!("{directory}/manifest.json"), manifest.to_string());
        self.add(format!("{directory}/{}", config.digest().digest()), &*image.config);
        for hex in layers.iter().map(|blob| blob.digest().digest()) {
            self.links.insert(format!("{directory}/{hex}"), format!("/work/in/blobs/{hex}"));
        }
        for diff_id in image.diff_ids().iter().filter_map(|digest| parse_sha256(digest)) {
            self.add(format!("layout/blobs/sha256/{}", diff_id.digest()), "");
        }
    }

    fn write(self, tree: &FileTree, only: Option<&[String]>, out: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(out);
        let header = |size: usize| tree::header(EntryType::Regular, 0o644, size as u64);
        for (path, content) in &self.texts {
            archive.append_data(&mut header(content.len()), path, &content[..])?;
        }
        for (path, target) in self.links {
            tree.append(&mut archive, &path, &TreeEntry::Symlink { target }, (0, 0))?;
        }
        tree.append(&mut archive, "context", &TreeEntry::Directory { mode: 0o755 }, (0, 0))?;
        let entries: BTreeMap<_, _> = match only {
            Some(paths) => paths.iter().flat_map(|path| tree.subtree(path)).collect(),
            None => tree.iter().collect(),
        };
        for (path, entry) in entries {
            tree.append(&mut archive, &format!("context/{path}"), entry, (0, 0))?;
        }
        // A marker file comes last, because tar does not notice a stream that is cut between
        // entries.
        archive.append_data(&mut header(0), "whole", io::empty())?;
        archive.finish()
    }
}

fn registries_conf(settings: &Settings) -> String {
    let mirrors = settings.registry_mirror.iter().map(|(host, mirror)| {
        let location = format!("{}/{}", mirror.host, mirror.path);
        let location = location.trim_end_matches('/');
        let is_insecure = mirror.is_plain_http;
        format!(
            "[[registry]]\nprefix = {host:?}\nlocation = {location:?}\ninsecure = {is_insecure}\n"
        )
    });
    format!("unqualified-search-registries = [\"docker.io\"]\n{}", String::from_iter(mirrors))
}
