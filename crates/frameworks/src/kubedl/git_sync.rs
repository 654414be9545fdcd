//! git-sync: an init container clones the job's code into every pod.

use std::fmt;

use serde::Deserialize;
use serde_json::{Value, json};
use slipway_resources::changes::REDACTED;
use slipway_resources::problem::Problems;

use super::json_annotation;
use crate::pod::{Container, Pod};
use crate::read::Field;

const VOLUME: &str = "git-sync";

#[rustfmt::skip]
const KEYS: [&str; 13] = [
    "source", "image", "rootPath", "destPath", "envs", "maxFailures", "branch", "revision",
    "depth", "ssh", "sshFile", "user", "password",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct GitSync {
    source: String,
    image: String,
    root_path: String,
    dest_path: String,
    envs: Vec<serde_json::Map<String, Value>>,
    max_failures: i32,
    branch: String,
    revision: String,
    depth: String,
    ssh: bool,
    ssh_file: String,
    user: String,
    password: String,
}

/// Shows nothing, since the source and the variables may hold a password too.
impl fmt::Debug for GitSync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GitSync").finish_non_exhaustive()
    }
}

pub(super) fn read(field: &Field, problems: &mut Problems) -> Option<GitSync> {
    let config: GitSync = json_annotation(field, &KEYS, problems)?;
    if config.source.is_empty() {
        field.refuse(problems, "needs a \"source\": the repository to clone");
    }
    Some(config)
}

fn or<'a>(value: &'a str, default: &'a str) -> &'a str {
    if value.is_empty() { default } else { value }
}

impl GitSync {
    pub fn configure(&self, pod: &mut Pod) {
        let root = or(&self.root_path, "/code");
        let repository = self.source.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or("");
        let destination = or(&self.dest_path, repository.trim_end_matches(".git"));
        let mut init = json!({
            "name": "git-sync-code",
            "image": or(&self.image, "kubedl/git-sync:v1"),
            "imagePullPolicy": "IfNotPresent",
            "env": self.envs,
            "volumeMounts": [{"name": VOLUME, "mountPath": root}],
        });
        if let Some(resources) = pod.spec()["containers"][0].get("resources") {
            init["resources"] = resources.clone();
        }
        let max_failures = if self.max_failures == 0 { 3 } else { self.max_failures };
        let variables = [
            ("GIT_SYNC_ONE_TIME", "true"),
            ("GIT_SYNC_REPO", &self.source),
            ("GIT_SYNC_ROOT", root),
            ("GIT_SYNC_DEST", destination),
            ("GIT_SYNC_MAX_SYNC_FAILURES", &max_failures.to_string()),
            ("GIT_SYNC_BRANCH", &self.branch),
            ("GIT_SYNC_REV", &self.revision),
            ("GIT_SYNC_DEPTH", &self.depth),
            ("GIT_SYNC_SSH", if self.ssh { "true" } else { "" }),
            ("GIT_SSH_KEY_FILE", if self.ssh { &self.ssh_file } else { "" }),
            ("GIT_SYNC_USERNAME", &self.user),
            ("GIT_SYNC_PASSWORD", &self.password),
        ];
        for (name, value) in variables.into_iter().filter(|(_, value)| !value.is_empty()) {
            Container(&mut init).env(name, value);
        }
        pod.init_container(init);
        pod.volume(json!({"name": VOLUME, "emptyDir": {}}));
        for mut container in pod.containers() {
            let directory = container.0["workingDir"].as_str().unwrap_or("").trim_end_matches('/');
            let path = format!("{directory}/{destination}");
            container.add_mount(json!({"name": VOLUME, "mountPath": path, "subPath": destination}));
        }
    }
}

/// The annotation without the password, wherever git-sync would read one from.
pub(super) fn redacted(annotation: &str) -> String {
    let Ok(Value::Object(mut config)) = serde_json::from_str(annotation) else {
        return REDACTED.to_owned();
    };
    for (key, value) in &mut config {
        match (key.to_ascii_lowercase().as_str(), value) {
            ("password", value) => *value = REDACTED.into(),
            ("source", Value::String(url)) => {
                if let Some((scheme, rest)) = url.split_once("://")
                    && let Some((_, host)) = rest.rsplit_once('@')
                {
                    *url = format!("{scheme}://{REDACTED}@{host}");
                }
            }
            ("envs", Value::Array(variables)) => {
                let secret =
                    |v: &Value| v["name"].as_str().is_some_and(|n| n.ends_with("PASSWORD"));
                for variable in variables.iter_mut().filter(|v| secret(v) && v["value"].is_string())
                {
                    variable["value"] = REDACTED.into();
                }
            }
            _ => {}
        }
    }
    Value::Object(config).to_string()
}
