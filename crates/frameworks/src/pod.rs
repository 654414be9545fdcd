//! Edits to a pod that is kept as JSON, so that fields newer than our types pass through.

use serde_json::{Map, Value, json};
use slipway_resources::kinds::JOB_UID_VARIABLE;

const NOBODY: u32 = 65534;

pub(crate) struct Pod {
    json: Value,
    main: String,
}

/// One container of a [`Pod`].
pub(crate) struct Container<'a>(pub &'a mut Value);

impl Pod {
    /// Keeps what upstream keeps of a template: its spec, labels, annotations and finalizers.
    pub fn from_template(template: &Value, main: &str) -> Self {
        let mut metadata = Map::new();
        for field in ["labels", "annotations", "finalizers"] {
            if let Some(value) = template["metadata"].get(field).filter(|value| !value.is_null()) {
                metadata.insert(field.to_owned(), value.clone());
            }
        }
        let spec = &template["spec"];
        let json = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        Self { json, main: main.to_owned() }
    }

    pub fn into_json(self) -> Value {
        self.json
    }

    pub fn metadata(&mut self) -> &mut Value {
        &mut self.json["metadata"]
    }

    pub fn spec(&mut self) -> &mut Value {
        &mut self.json["spec"]
    }

    pub fn label(&mut self, key: &str, value: &str) {
        self.metadata()["labels"][key] = value.into();
    }

    pub fn annotate(&mut self, key: &str, value: &str) {
        self.metadata()["annotations"][key] = value.into();
    }

    /// Istio reads the label or, in its absence, the older annotation.
    pub fn disable_istio_sidecar(&mut self) {
        const INJECT: &str = "sidecar.istio.io/inject";
        let metadata = &*self.metadata();
        if metadata["labels"][INJECT].is_null() && metadata["annotations"][INJECT].is_null() {
            self.label(INJECT, "false");
        }
    }

    pub fn containers(&mut self) -> impl Iterator<Item = Container<'_>> {
        list(self.spec(), "containers").iter_mut().map(Container)
    }

    /// The containers and the init containers.
    pub fn all_containers(&mut self) -> impl Iterator<Item = Container<'_>> {
        let fields = self.spec().as_object_mut().into_iter().flatten();
        let lists =
            fields.filter(|(name, _)| ["containers", "initContainers"].contains(&name.as_str()));
        lists.filter_map(|(_, list)| list.as_array_mut()).flatten().map(Container)
    }

    pub fn main(&mut self) -> Container<'_> {
        let main = self.main.clone();
        let found = self.containers().find(|container| container.0["name"] == *main);
        found.expect("validation found the main container")
    }

    /// Sets a variable in every ordinary container.
    pub fn env(&mut self, name: &str, value: impl ToString) {
        let value = value.to_string();
        self.containers().for_each(|mut container| container.env(name, &value));
    }

    /// Adds a volume, unless the user already has one of that name.
    pub fn volume(&mut self, volume: Value) {
        add_unless_present(list(self.spec(), "volumes"), "name", volume);
    }

    /// Mounts a volume in every ordinary container.
    pub fn mount(&mut self, volume: &str, path: &str) {
        self.containers().for_each(|mut container| container.mount(volume, path));
    }

    /// Adds an init container after the user's. It copies the main container's restrictions, so
    /// that the pod still meets its namespace's Pod Security level.
    pub fn init_container(&mut self, mut container: Value) {
        if let Some(mut security) = self.main().0["securityContext"].as_object().cloned() {
            security.remove("privileged");
            if let Some(Value::Object(capabilities)) = security.get_mut("capabilities") {
                capabilities.remove("add");
            }
            container["securityContext"] = security.into();
        }
        // The main image may name a user of its own, but ours would run as root and be refused.
        let spec = &self.json["spec"];
        if security(spec, &container, "runAsNonRoot") == true
            && security(spec, &container, "runAsUser").is_null()
        {
            container["securityContext"]["runAsUser"] = NOBODY.into();
        }
        add_unless_present(list(self.spec(), "initContainers"), "name", container);
    }
}

impl Container<'_> {
    /// Appends after the user's variables, so that this value overrides one of the same name.
    pub fn env(&mut self, name: &str, value: impl ToString) {
        list(self.0, "env").push(json!({"name": name, "value": value.to_string()}));
    }

    /// It comes first, so that the user's variables can refer to it. A manifest that has not been
    /// submitted has no UID.
    pub fn job_uid(&mut self, uid: &str) {
        if !uid.is_empty() {
            self.unset_env(JOB_UID_VARIABLE);
            list(self.0, "env").insert(0, json!({"name": JOB_UID_VARIABLE, "value": uid}));
        }
    }

    pub fn env_unless_set(&mut self, name: &str, value: impl ToString) {
        let variable = json!({"name": name, "value": value.to_string()});
        add_unless_present(list(self.0, "env"), "name", variable);
    }

    pub fn env_from_field(&mut self, name: &str, field: &str) {
        let source = json!({"fieldRef": {"apiVersion": "v1", "fieldPath": field}});
        list(self.0, "env").push(json!({"name": name, "valueFrom": source}));
    }

    /// NVIDIA's runtime shows every GPU of the node to a container whose image asks for them.
    pub fn hide_gpus(&mut self) {
        self.env("NVIDIA_VISIBLE_DEVICES", "");
        self.env("NVIDIA_DRIVER_CAPABILITIES", "");
    }

    pub fn unset_env(&mut self, name: &str) {
        list(self.0, "env").retain(|variable| variable["name"] != name);
    }

    pub fn mount(&mut self, volume: &str, path: &str) {
        self.add_mount(json!({"name": volume, "mountPath": path}));
    }

    pub fn add_mount(&mut self, mount: Value) {
        add_unless_present(list(self.0, "volumeMounts"), "mountPath", mount);
    }
}

/// A container's security setting, or else its pod's.
pub(crate) fn security<'a>(pod: &'a Value, container: &'a Value, name: &str) -> &'a Value {
    let own = &container["securityContext"][name];
    if own.is_null() { &pod["securityContext"][name] } else { own }
}

/// The list under `field`, made if it is missing.
pub(crate) fn list<'a>(object: &'a mut Value, field: &str) -> &'a mut Vec<Value> {
    let value = &mut object[field];
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("it was just made a list")
}

fn add_unless_present(list: &mut Vec<Value>, key: &str, item: Value) {
    if !list.iter().any(|present| present[key] == item[key]) {
        list.push(item);
    }
}
