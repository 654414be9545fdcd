//! Ray Serve's REST API.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_reconcile::journal;
use slipway_resources::ray::{ApplicationStatus, DeploymentStatus, serve_config};

use super::transport::{HeadClient, HeadError, Request};
use crate::observe::{ServeState, config_id};

const APPLICATIONS: &str = "/api/serve/applications/";
/// Long, because the first config also starts Serve.
const DEPLOY_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_MESSAGE_BYTES: usize = 2048;
/// The bytes of a service's status that one cluster's deployments and messages may take.
const STATUS_BYTES: usize = 40 * 1024;
/// The bytes that its applications' names and statuses may take: about 300 applications.
const APPLICATIONS_BYTES: usize = 20 * 1024;
const MAX_NAME_BYTES: usize = 256;

pub struct ServeConfig<'a> {
    pub id: String,
    text: &'a str,
}

pub struct DashboardClient<'a> {
    pub head: HeadClient<'a>,
    pub port: u16,
    pub token: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct ServeDetails {
    applications: BTreeMap<String, Application>,
    /// Absent before Ray 2.61.
    applied_config_id: Option<String>,
}

#[derive(Deserialize)]
struct Application {
    status: String,
    message: Option<String>,
    #[serde(default)]
    deployments: BTreeMap<String, Deployment>,
}

#[derive(Deserialize)]
struct Deployment {
    status: String,
    message: Option<String>,
    #[serde(default)]
    target_num_replicas: i64,
    #[serde(default)]
    replicas: Vec<Replica>,
}

#[derive(Deserialize)]
struct Replica {
    state: String,
}

impl<'a> ServeConfig<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { id: config_id(text), text }
    }

    /// The config as JSON. It gets our id as `config_id`, unless the user has set one.
    fn body(&self) -> Result<Value, String> {
        let mut body = serve_config::parse(self.text).map_err(|error| error.to_string())?;
        if body["config_id"].is_null() {
            body["config_id"] = self.id.as_str().into();
        }
        Ok(body)
    }
}

impl ServeDetails {
    pub fn is_empty(&self) -> bool {
        self.applications.is_empty()
    }

    /// False if Ray has no applications, or reports the id of another config.
    pub fn may_run(&self, config: &ServeConfig) -> bool {
        let is_config_id =
            |id: &String| *id == config.id || config.body().is_ok_and(|it| it["config_id"] == **id);
        !self.is_empty() && self.applied_config_id.as_ref().is_none_or(is_config_id)
    }

    /// The state, given that these applications are those of the desired config.
    pub fn state(&self) -> ServeState {
        let state = if self.is_empty() { ServeState::Outdated } else { ServeState::Current };
        self.deployment_without_replicas().map_or(state, ServeState::NoReplicas)
    }

    /// Describes a deployment that has no running replica. Ray reports such a deployment as healthy
    /// while it replaces the replicas of a lost worker.
    fn deployment_without_replicas(&self) -> Option<String> {
        let is_not_running =
            |it: &Replica| ["STARTING", "STOPPING", "STOPPED"].contains(&&*it.state);
        let lacks_replicas = |it: &Deployment| {
            it.status == "HEALTHY"
                && it.target_num_replicas > 0
                && it.replicas.iter().all(is_not_running)
        };
        self.applications.iter().find_map(|(application, Application { deployments, .. })| {
            let (name, _) = deployments.iter().find(|(_, it)| lacks_replicas(it))?;
            Some(format!(
                "Deployment {name:.256} of application {application:.256} has no running replica."
            ))
        })
    }

    /// The statuses, truncated to the two size limits. Failed applications come first and running
    /// ones last, so truncation never hides a failure behind a healthy application.
    pub fn into_statuses(self) -> BTreeMap<String, ApplicationStatus> {
        let shorten = |text: &str| journal::head(text, MAX_NAME_BYTES);
        let size = |parts: [&str; 3]| json!(parts).to_string().len() + 32;
        let mut name_bytes = 0;
        let mut bytes = 0;
        let mut fit_message = |name: &str, status: &str, message: Option<String>| {
            let message = journal::tail(&message.unwrap_or_default(), MAX_MESSAGE_BYTES);
            bytes += size([name, status, &message]);
            (bytes <= STATUS_BYTES).then_some(message)
        };
        let mut applications = Vec::from_iter(self.applications);
        applications.sort_by_key(|(_, it)| match &*it.status {
            "DEPLOY_FAILED" | "UNHEALTHY" => 0,
            "RUNNING" => 2,
            _ => 1,
        });
        let mut statuses = BTreeMap::new();
        for (name, Application { status, message, deployments }) in applications {
            let name = if name.is_empty() { "default".into() } else { shorten(&name) };
            let status = shorten(&status);
            name_bytes += size([&name, &status, ""]);
            if name_bytes > APPLICATIONS_BYTES {
                break;
            }
            let message = fit_message("", "", message).unwrap_or_default();
            let deployments = deployments.into_iter().filter_map(|(name, deployment)| {
                let name = shorten(&name);
                let status = shorten(&deployment.status);
                let message = fit_message(&name, &status, deployment.message)?;
                Some((name, DeploymentStatus { status, message }))
            });
            let serve_deployment_statuses = deployments.collect();
            let application = ApplicationStatus { status, message, serve_deployment_statuses };
            statuses.entry(name).or_insert(application);
        }
        statuses
    }
}

impl DashboardClient<'_> {
    pub async fn details(&self) -> Result<ServeDetails, HeadError> {
        let path = format!("{APPLICATIONS}?api_type=declarative");
        let request = Request::get(self.port, &path, self.token.as_deref());
        self.parse(&request, &self.head.fetch(&request).await?)
    }

    /// Returns Ray's message if it rejects the config.
    pub async fn deploy(&self, config: &ServeConfig<'_>) -> Result<Option<String>, HeadError> {
        let body = match config.body() {
            Ok(body) => body.to_string(),
            Err(why) => return Ok(Some(why)),
        };
        let get = Request::get(self.port, APPLICATIONS, self.token.as_deref());
        let request = Request { method: Method::PUT, body, timeout: DEPLOY_TIMEOUT, ..get };
        match self.head.send(&request).await? {
            (status, _) if status.is_success() => Ok(None),
            (StatusCode::BAD_REQUEST, why) => {
                Ok(Some(journal::head(&String::from_utf8_lossy(&why), MAX_MESSAGE_BYTES)))
            }
            (status, why) => Err(self.head.status_error(&request, status, &why)),
        }
    }
}

pub async fn check_proxy(head: HeadClient<'_>, port: u16) -> Result<(), HeadError> {
    head.fetch(&Request::get(port, "/-/healthz", None)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn details(applications: Value, id: Option<&str>) -> ServeDetails {
        serde_json::from_value(json!({"applications": applications, "applied_config_id": id}))
            .unwrap()
    }

    #[test]
    fn ray_shows_that_it_lacks_a_config_by_another_id_or_by_no_applications() {
        let ours = ServeConfig::new("applications: [{import_path: 'a:b'}]");
        let running = json!({"": {"status": "RUNNING"}});
        assert!(details(running.clone(), Some(&ours.id)).may_run(&ours));
        assert!(details(running.clone(), None).may_run(&ours));
        assert!(!details(running.clone(), Some("earlier")).may_run(&ours));
        assert!(!details(json!({}), Some(&ours.id)).may_run(&ours));
        let named = ServeConfig::new("config_id: v7\napplications: [{import_path: 'a:b'}]");
        assert!(details(running, Some("v7")).may_run(&named));
    }

    #[test]
    fn a_deployment_lacks_replicas_only_if_it_should_have_a_replica_by_now() {
        for (status, target, states, lacks_replicas) in [
            ("HEALTHY", 2, &["STOPPING", "STARTING"][..], true),
            ("HEALTHY", 1, &[], true),
            ("HEALTHY", 2, &["STARTING", "PENDING_MIGRATION"], false),
            ("HEALTHY", 0, &[], false),
            ("UPSCALING", 1, &["STARTING"], false),
        ] {
            let replicas = Vec::from_iter(states.iter().map(|state| json!({"state": state})));
            let one =
                json!({"status": status, "target_num_replicas": target, "replicas": replicas});
            let observed =
                details(json!({"a": {"status": "RUNNING", "deployments": {"d": one}}}), None);
            assert_eq!(
                observed.deployment_without_replicas().is_some(),
                lacks_replicas,
                "{status} {target} {states:?}"
            );
        }
    }

    #[test]
    fn long_messages_cannot_swell_the_status_or_hide_an_application() {
        let failed = json!({"status": "DEPLOY_FAILED", "message": "traceback ".repeat(5000)});
        let application =
            json!({"status": "DEPLOY_FAILED", "deployments": {"a": failed, "b": failed}});
        let statuses =
            details((0..200).map(|n| (n.to_string(), application.clone())).collect(), None)
                .into_statuses();
        assert_eq!(statuses.len(), 200);
        assert!(json!(statuses).to_string().len() < 64 * 1024);
    }

    #[test]
    fn countless_applications_cannot_swell_the_status_or_hide_one_that_has_failed() {
        let named =
            |n: usize| (format!("{n}{}", "\"".repeat(n % 900)), json!({"status": "RUNNING"}));
        let mut all = Value::from_iter((0..5000).map(named));
        all["z"] = json!({"status": "UNHEALTHY"});
        let statuses = details(all, None).into_statuses();
        assert_eq!(statuses["z"].status, "UNHEALTHY");
        assert!(json!(statuses).to_string().len() < 64 * 1024);
    }
}
