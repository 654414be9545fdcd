//! A tiny bento on busybox. Its Dockerfile has the shape of BentoML's and builds in seconds.

use std::collections::BTreeMap;

use tar::{EntryType, Header};

pub const DOCKERFILE: &str = "env/docker/Dockerfile";
const STEPS: &str = "FROM busybox AS base
ARG BENTO_PATH=/home/bentoml/bento
RUN echo bentoml:x:1034:1034::/home/bentoml:/bin/sh >>/etc/passwd && \\
    echo bentoml:x:1034: >>/etc/group && mkdir -p $BENTO_PATH && chown -R 1034:1034 /home/bentoml
WORKDIR $BENTO_PATH
COPY --chown=bentoml:bentoml ./env/python ./env/python/
RUN cp env/python/requirements.txt /installed
COPY --chown=bentoml:bentoml . ./
EXPOSE 3000
RUN chmod +x /home/bentoml/bento/env/docker/entrypoint.sh
USER bentoml
ENTRYPOINT [\"/home/bentoml/bento/env/docker/entrypoint.sh\"]
";
const ENTRYPOINT: &str = "#!/bin/sh
echo $(id -u) $(cat /installed src/service.py models/m/$(cat models/m/latest)/weights)
";

#[derive(Clone)]
pub struct Sample {
    pub tag: String,
    pub files: BTreeMap<String, String>,
}

impl Sample {
    /// The bento `iris:VERSION`. Its image prints `1034 numpy code weights`.
    pub fn new(version: &str) -> Self {
        let description = format!(
            "name: iris\nversion: {version}\nbentoml_version: 1.4.40\n\
             services: [{{models: [{{tag: 'm:1'}}]}}]\n"
        );
        Self { tag: format!("iris:{version}"), files: BTreeMap::new() }
            .with("bento.yaml", &description)
            .with(DOCKERFILE, STEPS)
            .with("env/docker/entrypoint.sh", ENTRYPOINT)
            .with("env/python/requirements.txt", "numpy")
            .with("src/service.py", " code ")
            .with("models/m/1/model.yaml", "name: m\nversion: '1'\n")
            .with("models/m/1/weights", "weights")
    }

    /// The bento without its model, and the model as an export of its own.
    pub fn split(mut self) -> (Self, Self) {
        let model = self.files.extract_if(.., |path, _| path.starts_with("models/"));
        let files = model.map(|(path, text)| (path.replace("models/m/1/", ""), text)).collect();
        (self, Self { tag: "m:1".into(), files })
    }

    pub fn with(mut self, path: &str, text: &str) -> Self {
        self.files.insert(path.to_owned(), text.to_owned());
        self
    }

    pub fn replacing(self, path: &str, from: &str, to: &str) -> Self {
        assert!(self.files[path].contains(from), "{path} lacks {from}");
        let text = self.files[path].replace(from, to);
        self.with(path, &text)
    }

    /// Adds a step to the environment.
    pub fn running(self, command: &str) -> Self {
        self.replacing(DOCKERFILE, "/installed\n", &format!("/installed\nRUN {command}\n"))
    }

    /// As BentoML exports it: a model's directory is private to the user who made it.
    pub fn tar(&self) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        let header = |kind, mode, size: usize| {
            let mut header = Header::new_ustar();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(size as u64);
            header.set_uid(501);
            header
        };
        let mut write = || {
            for (path, text) in &self.files {
                if let Some(model) = path.strip_suffix("/model.yaml") {
                    archive.append_data(
                        &mut header(EntryType::Directory, 0o700, 0),
                        model,
                        &[][..],
                    )?;
                }
                let mut file = header(EntryType::Regular, 0o644, text.len());
                // The library refuses a name that leads out of the archive.
                file.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
                file.set_cksum();
                archive.append(&file, text.as_bytes())?;
            }
            archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), "code", "src")
        };
        write().and_then(|()| archive.into_inner()).expect("memory can be written")
    }
}
