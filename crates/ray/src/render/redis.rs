//! GCS fault tolerance: the head's Redis settings, and the pod that removes a cluster's keys.

use serde_json::{Value, json};
use slipway_resources::ray::{annotation, label};

use super::pod::{INHERITED, guaranteed, ray, set_default};
use super::start::{self, Params};
use super::{ParsedCluster, ray_container};
use crate::json::{extend, items, pick, push, remove};

const STORAGE_VARIABLE: &str = "RAY_external_storage_namespace";
const CREDENTIALS: [(&str, &str); 2] =
    [("redis-username", "REDIS_USERNAME"), ("redis-password", "REDIS_PASSWORD")];

impl ParsedCluster<'_> {
    pub fn is_fault_tolerant(&self) -> bool {
        let asked = self.object.annotation(annotation::FAULT_TOLERANT);
        self.spec.gcs_fault_tolerance_options.is_some()
            || asked.is_some_and(|asked| asked.eq_ignore_ascii_case("true"))
    }

    /// Whether its keys are to be removed from Redis once it is deleted.
    pub fn removes_keys(&self) -> bool {
        self.is_fault_tolerant()
            && self.object.annotation(annotation::KEEP_REDIS_KEYS) != Some("true")
    }

    /// The cluster's storage namespace. Two clusters with the same one share their keys in Redis.
    pub fn storage(&self) -> Option<Value> {
        let variables = items(&self.head_container()["env"]);
        let own = variables.iter().rfind(|it| it["name"] == STORAGE_VARIABLE);
        let own = own.map(|it| it.get("value").unwrap_or(&it["valueFrom"]).clone());
        self.is_fault_tolerant().then(|| own.unwrap_or(self.storage_name().into()))
    }

    /// The pod runs the head's container with another command, so it reaches Redis as the head did.
    pub fn cleanup_pod(&self) -> Value {
        let head = &self.spec.head_group_spec;
        let mut pod = self.base_pod(&head.template, None, &head.labels);
        let mut params = head.ray_start_params.clone();
        self.add_redis(&mut pod, &mut params);

        let mut container = pick(ray_container(&pod), &[&["name"], INHERITED].concat());
        // The values are not quoted, so that the shell expands them as it does for `ray start`.
        let export = |(flag, name)| Some(format!("export {name}={}\n", params.get(flag)?));
        let exports = String::from_iter(CREDENTIALS.into_iter().filter_map(export));
        extend(&mut container, start::bash(&format!("{exports}exec python -c \"$0\"")));
        push(&mut container["args"], include_str!("cleanup.py").into());
        container["resources"] = guaranteed("500m", "512Mi");
        container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        // The retries last one minute in total.
        set_default(&mut container, "RAY_redis_db_connect_retries", 120);
        set_default(&mut container, "RAY_redis_db_connect_wait_milliseconds", 500);

        let mounts = items(&container["volumeMounts"]);
        let is_mounted = |volume: &&Value| mounts.iter().any(|it| it["name"] == volume["name"]);
        let volumes = items(&pod["spec"]["volumes"]).iter().filter(is_mounted).cloned();
        let volumes = Value::from_iter(volumes);
        let own = json!({"containers": [container], "volumes": volumes, "restartPolicy": "Never"});
        extend(&mut pod["spec"], own);
        for field in ["initContainers", "resources", "resourceClaims"] {
            remove(&mut pod["spec"], field);
        }
        remove(&mut pod["metadata"], "finalizers");
        pod["metadata"]["generateName"] = format!("{:.43}-redis-cleanup-", self.name()).into();
        pod["metadata"]["labels"][label::NODE_TYPE] = label::CLEANUP.into();
        pod
    }

    pub(super) fn add_redis(&self, pod: &mut Value, params: &mut Params) {
        pod["metadata"]["annotations"][annotation::STORAGE_NAMESPACE] = self.storage_name().into();
        let ray = ray(pod);
        set_default(ray, STORAGE_VARIABLE, self.storage_name());
        let Some(options) = &self.spec.gcs_fault_tolerance_options else { return };
        set_default(ray, "RAY_REDIS_ADDRESS", options.redis_address.as_deref().unwrap_or_default());
        let given = [&options.redis_username, &options.redis_password];
        for ((flag, name), credential) in CREDENTIALS.into_iter().zip(given) {
            let Some(credential) = credential else { continue };
            let mut variable = json!(credential);
            variable["name"] = name.into();
            push(&mut ray["env"], variable);
            params.insert(flag.into(), format!("\"${name}\""));
        }
    }

    fn storage_name(&self) -> &str {
        let options = self.spec.gcs_fault_tolerance_options.as_ref();
        let chosen = options.and_then(|it| it.external_storage_namespace.as_deref());
        let chosen = chosen.filter(|name| !name.is_empty());
        let chosen = chosen.or(self.object.annotation(annotation::STORAGE_NAMESPACE));
        chosen.unwrap_or(&self.object.meta.uid)
    }
}
