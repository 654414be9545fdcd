//! Which cluster serves, which is being made ready, and when the traffic moves.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_reconcile::KubeEvent;
use slipway_resources::ray::{RayServiceSpec, check_cluster, label};

use super::{Pass, Site};
use crate::observe::note;
use crate::plan::{Action, suffix};
use crate::render::{self, Cluster};
use crate::shape::{self, Shape};

const DELETION_DELAY_SECONDS: i32 = 60;
/// New connections still reach a cluster until each node's kube-proxy has seen the new selector.
const SWITCH_SECONDS: i64 = 2;

impl<'a> Pass<'a> {
    /// The status says which is which, except that a cluster is active once it has the traffic.
    pub(super) fn find_clusters(&mut self) {
        let status = &self.seen.view.status;
        self.active = self.cluster(&status.active_service_status.ray_cluster_name);
        self.pending_name.clone_from(&status.pending_service_status.ray_cluster_name);
        let services = self.seen.children.iter().filter(|(_, view)| view.is_serve_service);
        for site in
            Vec::from_iter(services.filter_map(|(_, view)| self.cluster(view.selected_cluster()?)))
        {
            if site.name() == self.pending_name {
                self.active = Some(site);
                self.pending_name.clear();
            }
            self.active.get_or_insert(site);
        }
    }

    /// Marks the clusters that KubeRay made. Says whether there were any.
    pub(super) fn adopt(&mut self) -> bool {
        let is_unchanged = self.seen.view.status.observed_generation == self.service.generation;
        let newest = self.pending().or(self.active.filter(|_| self.pending_name.is_empty()));
        for site in
            self.active.into_iter().chain(self.pending()).filter(|it| shape_of(it).is_none())
        {
            // Its maker saw this very spec and kept the cluster, whatever has edited it since.
            let is_current = is_unchanged && newest.is_some_and(|it| it.name() == site.name());
            let shape = Shape::of(if is_current { self.goal() } else { &site.object().spec });
            // KubeRay ignored edits to the counts. Applying them now could delete pods.
            let notes =
                json!({note::SHAPE: shape.to_string(), note::TUNING: shape::tuning(self.goal())});
            let event = KubeEvent::normal("AdoptedRayCluster", format!("Adopted {}", site.name()));
            self.edit(site, json!({"metadata": {"annotations": notes}}), Some(event));
        }
        !self.plan.actions.is_empty()
    }

    /// Names a pending cluster if one is needed. Returns the name of one that no longer is.
    pub(super) fn choose_clusters(&mut self, spec: &RayServiceSpec) -> String {
        let keeps_active = self.active.is_some_and(|active| self.fits(active) || !spec.upgrades());
        if self.active.is_some_and(|active| !self.fits(active)) && keeps_active {
            let warning = "spec.rayClusterConfig: its changes have no effect while upgradeStrategy.type is None";
            self.record.warnings.push(warning.into());
        }
        let is_outdated = self.pending().is_some_and(|pending| !self.fits(pending));
        let abandoned = if keeps_active || is_outdated {
            std::mem::take(&mut self.pending_name)
        } else {
            String::new()
        };
        if !keeps_active && self.pending_name.is_empty() {
            let seed = json!([self.service.meta.uid, self.service.meta.version]);
            self.pending_name = format!("{}-{}", self.service.key.name, suffix(&seed));
        }
        abandoned
    }

    /// The spec goes to the pending cluster alone, if there is one.
    pub(super) fn keep_clusters(&mut self, spec: &RayServiceSpec) {
        let target = if self.pending_name.is_empty() { self.active } else { self.pending() };
        if let Some(site) = target {
            self.update(site, spec);
        } else if let Some(pause) = self.pauses.next(self.seen.now) {
            self.plan.has_come(pause.until, self.seen.now);
        } else if self.seen.clusters.iter().all(|site| site.name() != self.pending_name) {
            let cluster = render::cluster_of(self.service, &self.pending_name);
            self.plan.actions.push(Action::CreateCluster(cluster));
        }
        if let Some(active) =
            self.active.filter(|it| it.object().annotation(note::RETIRED).is_some())
        {
            self.edit(active, json!({"metadata": {"annotations": {note::RETIRED: null}}}), None);
        }
    }

    fn update(&mut self, site: &Site, spec: &RayServiceSpec) {
        let (cluster, goal, fits) = (site.object(), self.goal(), self.fits(site));
        let tuning = shape::tuning(goal);
        let has_grown = fits && shape_of(site) != Some(Shape::of(goal));
        if has_grown || cluster.annotation(note::TUNING) != Some(&tuning) {
            let mut notes = json!({note::TUNING: tuning});
            if has_grown {
                notes[note::SHAPE] = Shape::of(goal).to_string().into();
            }
            let patch = json!({"metadata": {"annotations": notes}, "spec": shape::tuned(&cluster.spec, goal, fits)});
            self.edit(
                site,
                patch,
                Some(KubeEvent::normal("UpdatedRayCluster", format!("Updated {}", site.name()))),
            );
        }
        let present = cluster.annotation(note::CONFIG);
        if present != spec.serve_config_v2.as_deref() {
            let mut notes = json!({note::CONFIG: spec.serve_config_v2, note::ACCEPTED: null});
            if cluster.annotation(note::ACCEPTED) == Some(&site.config_id()) {
                notes[note::FALLBACK] = present.into();
            }
            self.edit(site, json!({"metadata": {"annotations": notes}}), None);
        }
    }

    /// A head takes requests only while its proxy is healthy.
    pub(super) fn label_heads(&mut self) {
        let is_excluded = self.service.spec["excludeHeadPodFromServeSvc"] == true;
        for site in self.active.into_iter().chain(self.pending()) {
            let Some(head) = site.head().filter(|head| head.is_live()) else { continue };
            let is_healthy = site.sighting().and_then(|sighting| sighting.head_serves);
            let serves = !is_excluded && head.ready && is_healthy.unwrap_or(head.serves);
            if serves != head.serves {
                let message = format!("Set {} to {serves} on {}", label::SERVE, head.meta.name);
                self.plan.actions.push(Action::MarkPod {
                    pod: head.meta.clone(),
                    metadata: json!({"labels": {label::SERVE: serves.to_string()}}),
                    event: Some(KubeEvent::normal("UpdatedHeadPodServeLabel", message)),
                });
            }
        }
    }

    pub(super) fn aim_services(&mut self) {
        let ready = self.pending().filter(|pending| self.obstacle(pending).is_none());
        let cluster = ready.or(self.active).map(Site::object);
        // Anyone may have edited it, and only a valid spec can be rendered.
        let cluster = cluster.filter(|it| !check_cluster(&it.manifest()).has_errors());
        if let Some(cluster) = cluster.and_then(Cluster::read) {
            self.plan
                .keep_children(cluster.stable_services(self.service).into(), self.seen.children);
        }
    }

    /// A cluster that had traffic stays a while, for the requests that are under way.
    pub(super) fn retire_others(&mut self, spec: &RayServiceSpec, abandoned: &str) {
        let seconds = spec.ray_cluster_deletion_delay_seconds.unwrap_or(DELETION_DELAY_SECONDS);
        let (delay, now) =
            (SignedDuration::from_secs(SWITCH_SECONDS + i64::from(seconds)), self.seen.now);
        for site in self.live_clusters() {
            if site.name() == self.pending_name
                || self.active.is_some_and(|it| it.name() == site.name())
            {
                continue;
            }
            let retired =
                site.object().annotation(note::RETIRED).and_then(|it| it.parse::<Timestamp>().ok());
            let is_due =
                retired.is_some_and(|since| self.plan.has_passed(since.min(now), delay, now));
            if is_due || site.name() == abandoned {
                // Ray drains a node for 30 s. When all nodes drain at once, their proxies keep
                // callers' connections open, and requests on those hang and then fail.
                let plain = site.pods.iter().filter(|pod| !pod.has_own_shutdown);
                self.plan.actions.push(Action::DeleteCluster {
                    cluster: site.object().meta.clone(),
                    cut_short: plain.map(|pod| pod.meta.clone()).collect(),
                });
            } else if retired.is_none() {
                self.edit(site, json!({"metadata": {"annotations": {note::RETIRED: now}}}), None);
            }
        }
    }

    fn goal(&self) -> &'a Value {
        &self.service.spec["rayClusterConfig"]
    }

    fn fits(&self, site: &Site) -> bool {
        shape_of(site).is_some_and(|shape| shape.fits(self.goal()))
    }

    fn edit(&mut self, site: &Site, patch: Value, event: Option<KubeEvent>) {
        let cluster = site.object().meta.clone();
        self.plan.actions.push(Action::EditCluster { cluster, patch, event });
    }
}

fn shape_of(site: &Site) -> Option<Shape> {
    Shape::parse(site.object().annotation(note::SHAPE)?)
}
