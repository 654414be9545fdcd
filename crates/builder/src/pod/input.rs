//! The tar stream that becomes `/work/in`, which `build.sh` reads.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use oci_spec::image::{Descriptor, MediaType};
use serde_json::json;
use tar::EntryType;

use super::exec::Input;
use super::job::PodJob;
use super::manifest;
use crate::error::{BuildError, Result};
use crate::network::Network;
use crate::recipe::DOCKERFILE;
use crate::reference::parse_sha256;
use crate::registry::{Image, Repository, docker_media_type, with_media_type};
use crate::settings::Settings;
use crate::source::tree::{self, Entry, Tree};
use crate::streams;

/// Where the steps of a Dockerfile find the private authority.
const TRUST: &str = "/run/slipway";
const TRUST_VARIABLES: &str =
    "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO";

/// Arguments are the one way to give steps a variable that the image does not keep.
pub fn preamble(network: &Network) -> Vec<String> {
    let bundles = TRUST_VARIABLES.split(' ').map(|name| format!("ARG {name}={TRUST}/ca.pem"));
    let all = bundles.chain([format!("ARG APT_CONFIG={TRUST}/apt.conf")]);
    all.filter(|_| network.authority.is_some()).collect()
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
    let layers = job
        .input_images()
        .flat_map(|it| it.image.layers.iter().map(move |blob| (blob, it.repository)));
    let mut seen = BTreeSet::new();
    let layers = Vec::from_iter(
        layers
            .filter(|(blob, _)| seen.insert(blob.digest().as_ref()))
            .map(|(blob, from)| layer(blob, from)),
    );

    let tree = job.tree.clone();
    let only = job.environment_paths.clone();
    let rest = async move { streams::produce(move |out| files.write(&tree, only.as_deref(), out)) };
    stream::iter(layers).flatten().chain(stream::once(rest).flatten()).boxed()
}

/// One entry of the archive, straight from a registry.
fn layer<'a>(blob: &'a Descriptor, from: &'a Repository) -> Input<'a> {
    let entry = async move {
        let mut header = tree::header(EntryType::Regular, 0o644, blob.size());
        header.set_path(format!("blobs/{}", blob.digest().digest()))?;
        header.set_cksum();
        let once = |bytes: Vec<u8>| stream::iter([Result::Ok(Bytes::from(bytes))]);
        let padding = vec![0; (blob.size().wrapping_neg() % 512) as usize];
        Ok::<_, BuildError>(
            once(header.as_bytes().to_vec()).chain(from.blob(blob).await?).chain(once(padding)),
        )
    };
    stream::once(entry).try_flatten().boxed()
}

impl Files {
    fn add(&mut self, path: impl Into<String>, content: impl Into<Vec<u8>>) {
        self.texts.insert(path.into(), content.into());
    }

    fn add_instructions(&mut self, job: &PodJob) {
        let PodJob { settings, network, request, .. } = job;
        self.add("build.sh", include_str!("build.sh"));
        self.add("Dockerfile", &*job.dockerfile);
        self.add("auth.json", job.login.map_or(json!({}), |login| json!(login)).to_string());
        self.add("registries.conf", registries(settings));

        let mut flags = vec!["--file=/work/in/Dockerfile".to_owned()];
        flags.extend(job.arguments.iter().map(|argument| format!("--build-arg={argument}")));
        self.add("hide.sed", job.secret_args.log_filter());
        for (name, line) in job.secret_args.telltales() {
            self.add(format!("telltales/name-{name}"), line);
        }
        let variables = manifest::variables(request, job.defaults);
        let is_plain = |id: &str| id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_set = |id: &str| variables.iter().any(|variable| variable["name"] == id);
        if settings.build_namespace.is_some() {
            let asked = request.spec.image_builder_extra_container_env.iter();
            let names = asked.filter_map(|variable| variable.0["name"].as_str());
            let is_name =
                |name: &&str| is_plain(name) && name.starts_with(|c: char| !c.is_numeric());
            for (name, value) in
                names.filter(is_name).filter_map(|it| job.variables.get_key_value(it))
            {
                self.add(format!("variables/{name}"), &**value);
            }
        }
        for id in job.secret_ids.iter().filter(|id| is_plain(id) && is_set(id)) {
            self.add(format!("secrets/{id}"), "");
            // With no type, buildah prefers a variable of that name to the file.
            flags.push(format!("--secret=id={id},type=file,src=/work/in/secrets/{id}"));
        }
        let ignore_files =
            ["containerignore", "dockerignore"].map(|it| format!("{DOCKERFILE}.{it}"));
        let ignore_file = ignore_files.iter().find(|path| job.tree.is_file(path));
        flags.extend(ignore_file.map(|path| format!("--ignorefile=/work/in/context/{path}")));
        if let Some(authority) = &network.authority {
            self.add("trust/ca.pem", [authority, &b"\n"[..]].concat());
            self.add("trust/apt.conf", format!("Acquire::https::CAInfo \"{TRUST}/ca.pem\";\n"));
            flags.push(format!("--volume=/work/in/trust:{TRUST}:ro"));
        }
        for (index, flag) in flags.into_iter().enumerate() {
            self.add(format!("flags/{index:06}"), flag);
        }
        if let Some(proxy) = &settings.build_proxy {
            let (proxy, exempt) = (proxy.expose(), &*settings.build_no_proxy);
            for (name, value) in
                [("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", exempt)]
            {
                self.add(format!("environment/{name}"), value);
                self.add(format!("environment/{}", name.to_uppercase()), value);
            }
        }
        if job.environment_paths.is_some() {
            self.add("survey", "");
        }
    }

    /// In the form of buildah's `dir:`. It reuses a step only if it has Docker's media types.
    fn add_image(&mut self, directory: &str, image: &Image) {
        let config =
            with_media_type(&image.config_descriptor(), docker_media_type(&MediaType::ImageConfig));
        let as_docker = |blob| with_media_type(blob, docker_media_type(&MediaType::ImageLayerGzip));
        let layers = Vec::from_iter(image.layers.iter().map(as_docker));
        let media_type = docker_media_type(&MediaType::ImageManifest);
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers});
        self.add(format!("{directory}/manifest.json"), manifest.to_string());
        self.add(format!("{directory}/{}", config.digest().digest()), &*image.config);
        for blob in &layers {
            self.links.insert(
                format!("{directory}/{}", blob.digest().digest()),
                format!("/work/in/blobs/{}", blob.digest().digest()),
            );
        }
        for diff_id in image.diff_ids().iter().filter_map(|digest| parse_sha256(digest)) {
            self.add(format!("layout/blobs/sha256/{}", diff_id.digest()), "");
        }
    }

    fn write(self, tree: &Tree, only: Option<&[String]>, out: &mut dyn Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(out);
        let header = |size: usize| tree::header(EntryType::Regular, 0o644, size as u64);
        for (path, content) in &self.texts {
            archive.append_data(&mut header(content.len()), path, &content[..])?;
        }
        for (path, target) in self.links {
            tree.append(&mut archive, &path, &Entry::Symlink { target }, (0, 0))?;
        }
        tree.append(&mut archive, "context", &Entry::Directory { mode: 0o755 }, (0, 0))?;
        let entries: BTreeMap<_, _> = match only {
            Some(paths) => paths.iter().flat_map(|path| tree.subtree(path)).collect(),
            None => tree.iter().collect(),
        };
        for (path, entry) in entries {
            tree.append(&mut archive, &format!("context/{path}"), entry, (0, 0))?;
        }
        // tar takes a stream that ends between two entries for a whole one.
        archive.append_data(&mut header(0), "whole", io::empty())?;
        archive.finish()
    }
}

fn registries(settings: &Settings) -> String {
    let mirrors = settings.registry_mirror.iter().map(|(host, mirror)| {
        let location = format!("{}/{}", mirror.host, mirror.path);
        let (location, is_insecure) = (location.trim_end_matches('/'), mirror.is_plain_http);
        format!(
            "[[registry]]\nprefix = {host:?}\nlocation = {location:?}\ninsecure = {is_insecure}\n"
        )
    });
    format!("unqualified-search-registries = [\"docker.io\"]\n{}", String::from_iter(mirrors))
}
