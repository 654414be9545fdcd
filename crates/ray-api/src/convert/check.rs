//! Validates the API's message. The resource is validated too, after conversion.

use std::collections::BTreeSet;

use slipway_resources::ray::MAX_GROUPS;

use crate::proto::RayService;
use crate::{Result, invalid, require};

pub fn check_service(service: &RayService) -> Result<()> {
    require("name", &service.name)?;
    require("user", &service.user)?;
    let cluster =
        service.cluster_spec.as_ref().ok_or_else(|| invalid("clusterSpec is required"))?;
    let at = "clusterSpec.headGroupSpec";
    let head =
        cluster.head_group_spec.as_ref().ok_or_else(|| invalid(format!("{at} is required")))?;
    let check_pod = |at: &str, template: &str, image: &str, policy: &str| {
        require(&format!("{at}.computeTemplate"), template)?;
        if !["", "Always", "IfNotPresent"].contains(&policy) {
            return Err(invalid(format!("{at}.imagePullPolicy must be Always or IfNotPresent")));
        }
        let image_or_version = if image.is_empty() { &service.version } else { image };
        require(&format!("version or {at}.image"), image_or_version)
    };
    check_pod(at, &head.compute_template, &head.image, &head.image_pull_policy)?;
    if head.ray_start_params.is_empty() {
        return Err(invalid(format!("{at}.rayStartParams needs at least one entry")));
    }
    // Checked before conversion, which expands each group into a whole pod template.
    if cluster.worker_group_spec.len() > MAX_GROUPS {
        return Err(invalid(format!("clusterSpec.workerGroupSpec has over {MAX_GROUPS} groups")));
    }
    for (index, group) in cluster.worker_group_spec.iter().enumerate() {
        let at = format!("clusterSpec.workerGroupSpec[{index}]");
        require(&format!("{at}.groupName"), &group.group_name)?;
        check_pod(&at, &group.compute_template, &group.image, &group.image_pull_policy)?;
        if group.max_replicas == 0 || group.min_replicas > group.max_replicas {
            let rule = "must be above 0, and at least minReplicas";
            return Err(invalid(format!("{at}.maxReplicas {rule}")));
        }
    }
    require("serveConfigV2", &service.serve_config_v2)
}

pub fn template_names(service: &RayService) -> BTreeSet<&str> {
    let cluster = service.cluster_spec.iter();
    let head = cluster.clone().flat_map(|it| &it.head_group_spec).map(|it| &*it.compute_template);
    head.chain(cluster.flat_map(|it| &it.worker_group_spec).map(|it| &*it.compute_template))
        .collect()
}
