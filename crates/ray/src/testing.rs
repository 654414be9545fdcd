//! A simulated namespace with one service or job, in which tests run the plans.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_messages::internal::{Decision, Verdict};
use slipway_reconcile::claim::QueueSnapshot;
use slipway_reconcile::{Coverage, Meta, QueueView, View};
use slipway_resources::claim::Claim;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{ApplicationStatus, RayRecord, label};

use crate::json::without_nulls;
use crate::memory::{LastWarning, Memory};
use crate::observe::{
    ChildKind, ClusterView, JobView, PodView, RayObject, ServeObservation, ServeState, ServiceView,
    config_id, current_head, own_annotation,
};
use crate::plan::{Action, Children, Plan};
use crate::queue::{self, Share};
use crate::service::OwnedCluster;
use crate::{cluster, service};

pub const CONFIG: &str = "applications: [{import_path: 'a:b'}]";
pub const HEAD: &str = "/spec/rayClusterConfig/headGroupSpec/template/spec/containers/0";
pub const GROUP: &str = "/spec/rayClusterConfig/workerGroupSpecs/0";

pub fn cluster_spec() -> Value {
    let limits = json!({"cpu": "1", "memory": "2Gi"});
    let container = json!({"name": "ray", "image": "ray:1", "resources": {"limits": limits}});
    let template = json!({"spec": {"containers": [container]}});
    json!({
        "rayVersion": "2.61.0",
        "headGroupSpec": {"template": template},
        "workerGroupSpecs": [{"groupName": "small", "replicas": 1, "maxReplicas": 5, "template": template}],
    })
}

pub fn service_manifest() -> Value {
    json!({
        "kind": "RayService",
        "metadata": {"name": "a", "namespace": "ns", "generation": 1},
        "spec": {"serveConfigV2": CONFIG, "rayClusterConfig": cluster_spec()},
    })
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

pub fn view<T: View>(object: &Value) -> Arc<T> {
    Arc::new(T::read(Deserialize::deserialize(object).unwrap()).unwrap().1)
}

pub struct World {
    pub objects: Vec<Value>,
    /// By UID. A restart of the reconciler loses these, and the observations.
    memories: HashMap<String, Memory>,
    /// By cluster.
    pub observations: HashMap<String, Arc<ServeObservation>>,
    pub now: Timestamp,
    pub shares_storage: bool,
    /// The pods that were given no time to drain.
    pub skip_drain: Vec<String>,
    pub version: u64,
    /// A pod that a plan deletes stays, until the test deletes it too.
    pub pods_linger: bool,
    coverage: Coverage,
    /// By UID.
    decisions: HashMap<String, Decision>,
}

impl World {
    pub fn with(manifest: Value) -> Self {
        let mut world = Self::unsettled(manifest);
        world.settle();
        world
    }

    pub fn unsettled(manifest: Value) -> Self {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        let mut world = Self {
            objects: Vec::new(),
            memories: HashMap::new(),
            observations: HashMap::new(),
            now,
            shares_storage: false,
            skip_drain: Vec::new(),
            version: 0,
            pods_linger: false,
            coverage: Coverage::default(),
            decisions: HashMap::new(),
        };
        world.create(manifest, Value::Null);
        world
    }

    /// A service that has started, and serves.
    pub fn serving(manifest: Value) -> Self {
        let mut world = Self::with(manifest);
        world.run_everything();
        assert_eq!(world.record().phase, Phase::Running, "{:#?}", world.record());
        world
    }

    /// `bypass` are the UIDs of the objects that do not wait.
    pub fn cover_with_queue(&mut self, bypass: &[Value]) {
        let spec = json!({"namespaces": ["ns"], "bypass": bypass});
        let queue = view::<QueueView>(&json!({"metadata": {"name": "q"}, "spec": spec}));
        self.coverage = Coverage::new(&[queue], "ns", &Default::default());
    }

    pub fn queues(&self, of: &RayObject) -> QueueSnapshot {
        let decision = self.decisions.get(&of.meta.uid).cloned();
        QueueSnapshot { coverage: self.coverage.clone(), decision, ..QueueSnapshot::default() }
    }

    pub fn claim(&self, holder: &str) -> Claim {
        Claim::deserialize(&self.get(holder)["status"]["slipway"]["claim"]).unwrap_or_default()
    }

    /// Admission's decision on the holder's request. A revocation is of its grant, if it has one.
    pub fn decide(&mut self, holder: &str, verdict: Verdict) {
        let claim = self.claim(holder);
        let revoked = claim.grant.filter(|_| matches!(verdict, Verdict::Revoke(_)));
        let number = revoked.map_or(claim.last, |grant| grant.number);
        let uid = self.get(holder)["metadata"]["uid"].as_str().unwrap().to_owned();
        self.decisions.insert(uid, Decision { object: Default::default(), number, verdict });
    }

    /// Begins to delete a pod.
    pub fn terminate(&mut self, pod: &str) {
        self.patch(
            pod,
            "/metadata",
            &json!({"deletionTimestamp": self.now + SignedDuration::from_secs(30)}),
        );
    }

    pub fn all(&self, kind: &str) -> Vec<&Value> {
        self.objects.iter().filter(|object| object["kind"] == kind).collect()
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        self.all(kind).into_iter().map(|object| name(object).to_owned()).collect()
    }

    pub fn get(&self, wanted: &str) -> &Value {
        self.objects.iter().find(|object| name(object) == wanted).expect(wanted)
    }

    pub fn service(&self) -> Arc<ServiceView> {
        view(self.get("a"))
    }

    pub fn record(&self) -> RayRecord {
        self.service().status.slipway.clone().unwrap()
    }

    pub fn events(&self) -> String {
        Vec::from_iter(self.record().transitions.iter().map(|it| it.event.as_str())).join(" ")
    }

    pub fn pending(&self) -> String {
        self.service().status.pending_service_status.ray_cluster_name.clone()
    }

    /// The cluster that the serve Service selects.
    pub fn selected(&self) -> Option<String> {
        let service = self.all("Service").into_iter().find(|it| name(it) == "a-serve-svc")?;
        Some(service["spec"]["selector"][label::CLUSTER].as_str()?.to_owned())
    }

    pub fn pods(&self, cluster: &str) -> Vec<Arc<PodView>> {
        let is_of_ray = |pod: &&Value| pod["metadata"]["labels"][label::CLUSTER].is_string();
        let pods = self.all("Pod").into_iter().filter(is_of_ray).map(view::<PodView>);
        pods.filter(|pod| pod.cluster.name == cluster).collect()
    }

    /// Merges `patch` into the part of an object at `pointer`.
    pub fn patch(&mut self, object: &str, pointer: &str, patch: &Value) {
        let Some(object) = self.objects.iter_mut().find(|it| name(it) == object) else { return };
        let before = object["spec"].clone();
        json_patch::merge(object.pointer_mut(pointer).unwrap(), patch);
        *object = without_nulls(object.take());
        if object["spec"] != before {
            let generation = &mut object["metadata"]["generation"];
            *generation = (generation.as_i64().unwrap_or(0) + 1).into();
        }
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
    }

    pub fn edit(&mut self, object: &str, pointer: &str, patch: Value) {
        self.patch(object, pointer, &patch);
        self.settle();
    }

    pub fn delete(&mut self, object: &str) {
        let is_owned = |it: &&Value| it["metadata"]["ownerReferences"][0]["name"] == object;
        let owned = Vec::from_iter(
            self.objects.iter().filter(is_owned).map(|it| it["metadata"]["uid"].clone()),
        );
        self.objects.retain(|it| name(it) != object && !owned.contains(&it["metadata"]["uid"]));
    }

    pub fn wait(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
        self.settle();
    }

    pub fn set_ready(&mut self, pod: &str, ready: bool) {
        let conditions = json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}]);
        let status = json!({"phase": "Running", "podIP": "10.0.0.1", "conditions": conditions});
        self.patch(pod, "", &json!({"status": status}));
    }

    /// Simulates a poll in which Ray has accepted the config, and its one application has `status`.
    pub fn set_application_status(&mut self, cluster: &str, status: &str, head_serves: bool) {
        let config = self.get(cluster)["metadata"]["annotations"][own_annotation::CONFIG].as_str();
        let id = config.map(config_id).unwrap_or_default();
        self.patch(cluster, "/metadata/annotations", &json!({own_annotation::ACCEPTED: id}));
        self.observe_serve(cluster, ServeState::Current, status, head_serves);
    }

    pub fn observe_serve(
        &mut self,
        cluster: &str,
        state: ServeState,
        status: &str,
        head_serves: bool,
    ) {
        let pods = self.pods(cluster);
        let Some(head) = current_head(&pods) else { return };
        let config = self.get(cluster)["metadata"]["annotations"][own_annotation::CONFIG].as_str();
        let application = ApplicationStatus { status: status.into(), ..Default::default() };
        let observation = ServeObservation {
            head_uid: head.meta.uid.clone(),
            config_id: config.map(config_id).unwrap_or_default(),
            state,
            applications: [("default".to_owned(), application)].into(),
            head_serves: Some(head_serves),
        };
        self.observations.insert(cluster.to_owned(), Arc::new(observation));
    }

    /// Makes every pod ready, and has every cluster run its config.
    pub fn run_everything(&mut self) {
        self.names("Pod").iter().for_each(|pod| self.set_ready(pod, true));
        self.names("RayCluster")
            .iter()
            .for_each(|it| self.set_application_status(it, "RUNNING", true));
        self.settle();
    }

    /// Plans and applies until the plans are empty. Panics if that takes over 20 passes.
    pub fn settle(&mut self) {
        assert!((0..20).any(|_| !self.step()), "the plans never end: {:#?}", self.objects);
    }

    /// Runs one pass over each object. Returns whether anything changed.
    pub fn step(&mut self) -> bool {
        let before = self.version;
        for service in Vec::from_iter(self.all("RayService").into_iter().map(view::<ServiceView>)) {
            let mut clusters = self.owned_clusters();
            clusters.retain(|it| it.view.object.meta.is_owned_by(&service.object.meta.uid));
            let granted = queue::granted_clusters(&service.object.key.name, service.claim());
            let gone = granted.iter().filter(|it| !self.names("RayCluster").contains(it));
            let observed = service::Observed {
                view: &service,
                clusters: &clusters,
                leftovers: &Vec::from_iter(gone.flat_map(|cluster| self.pods(cluster))),
                queues: &self.queues(&service.object),
                children: &self.children(&service.object),
                gate: None,
                refusal: None,
                now: self.now,
            };
            if service::unreadable(observed.view, observed.clusters, observed.children).is_some() {
                continue;
            }
            let plan = service::plan(&observed, &mut self.memory(&service.object).backoffs);
            self.apply(&service.object, &service.status, plan);
        }
        for OwnedCluster { view, pods, .. } in self.owned_clusters() {
            let observed = cluster::Observed {
                view: &view,
                pods: &pods,
                children: &self.children(&view.object),
                shares_storage: self.shares_storage,
                queues: &self.queues(&view.object),
                share: &self.share(&view),
                domain: "cluster.local",
                now: self.now,
            };
            if cluster::unreadable(observed.view, observed.pods, observed.children).is_some()
                && !view.object.meta.deleting
            {
                continue;
            }
            let plan = cluster::plan(&observed, self.memory(&view.object));
            self.apply(&view.object, &view.status, plan);
        }
        self.version != before
    }

    fn share(&self, cluster: &ClusterView) -> Share {
        let service = self.all("RayService").pop().map(view::<ServiceView>);
        let job = self.all("RayJob").pop().map(view::<JobView>);
        match cluster {
            ClusterView { service: Some(_), .. } => {
                Share::of_service(&cluster.object, service.as_deref())
            }
            ClusterView { job: Some(_), .. } => Share::of_job(&cluster.object, job.as_deref()),
            _ => Share::Own,
        }
    }

    pub fn memory(&mut self, of: &RayObject) -> &mut Memory {
        self.memories.entry(of.meta.uid.clone()).or_default()
    }

    fn owned_clusters(&self) -> Vec<OwnedCluster> {
        let cluster = |cluster: &Value| OwnedCluster {
            view: view::<ClusterView>(cluster),
            pods: self.pods(name(cluster)),
            observation: self.observations.get(name(cluster)).cloned(),
        };
        self.all("RayCluster").into_iter().map(cluster).collect()
    }

    pub fn children(&self, owner: &RayObject) -> Children {
        let of_kind = |kind: ChildKind| {
            self.all(&kind.resource().kind).into_iter().map(move |it| (kind, view(it)))
        };
        let mut all: Children = ChildKind::ALL.into_iter().flat_map(of_kind).collect();
        all.retain(|(_, child)| child.meta.is_owned_by(&owner.meta.uid));
        all
    }

    fn apply<S: serde::Serialize + PartialEq>(
        &mut self,
        owner: &RayObject,
        before: &S,
        plan: Plan<S>,
    ) {
        assert!(plan.requeue.is_none_or(|time| time > self.now), "it would plan without end");
        if plan.status != *before {
            self.patch(&owner.key.name, "", &json!({"status": null}));
            self.patch(&owner.key.name, "", &json!({"status": plan.status}));
        }
        for action in plan.actions {
            self.version += 1;
            self.take(owner, action);
        }
    }

    pub fn take(&mut self, owner: &RayObject, action: Action) {
        match action {
            Action::ApplyChild(child) => {
                let object = child.annotated();
                self.objects.retain(|it| it["kind"] != object["kind"] || name(it) != child.name());
                self.create(object, owner.as_owner());
            }
            Action::EnsureToken(object) | Action::CreateCluster(object) => {
                self.create(object, owner.as_owner())
            }
            Action::CreatePods(pods) => {
                pods.into_iter().for_each(|pod| self.create(pod, owner.as_owner()))
            }
            Action::DeleteChild(_, Meta { uid, .. }) => {
                self.objects.retain(|it| it["metadata"]["uid"] != *uid)
            }
            Action::DeleteCluster { cluster, .. } if self.pods_linger => {
                self.pods(&cluster.name).iter().for_each(|pod| self.terminate(&pod.meta.name));
                self.objects.retain(|it| name(it) != cluster.name);
            }
            Action::DeletePods { pods, .. } if self.pods_linger => {
                pods.iter().for_each(|pod| self.terminate(&pod.name));
            }
            Action::DeleteCluster { cluster, skip_drain } => {
                self.skip_drain.extend(skip_drain.into_iter().map(|pod| pod.name));
                self.delete(&cluster.name)
            }
            Action::DeletePods { pods, .. } => pods.iter().for_each(|pod| self.delete(&pod.name)),
            Action::ForceDeletePod(pod) => self.delete(&pod.name),
            Action::Job(action) => panic!("only a job's plan has {action:?}"),
            Action::LookUpWarning(pod) => {
                let warning = Some("FailedMount: no such secret".to_owned());
                self.memory(owner).last_warning =
                    Some(LastWarning { pod, looked_up_at: self.now, warning });
            }
            Action::PatchPod(mut patch)
            | Action::PatchCluster(mut patch)
            | Action::PatchService(mut patch) => {
                // The API server does not store an empty list of finalizers.
                if patch.body["metadata"]["finalizers"] == json!([]) {
                    patch.body["metadata"]["finalizers"] = Value::Null;
                }
                self.patch(&patch.target.name, "", &patch.body)
            }
        }
    }

    pub fn create(&mut self, mut object: Value, owners: Value) {
        self.version += 1;
        let metadata = &mut object["metadata"];
        let version = self.version.to_string();
        if let Some(stem) = metadata["generateName"].as_str().filter(|_| metadata["name"].is_null())
        {
            metadata["name"] = format!("{stem}{version}").into();
        }
        let stamps = json!({"uid": version, "resourceVersion": version, "creationTimestamp": self.now, "ownerReferences": owners});
        json_patch::merge(metadata, &stamps);
        self.objects.push(object);
    }
}
