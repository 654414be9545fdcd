use serde_json::{Value, json};

use super::*;

const GPUS: &str = "gpu.nvidia.com.deviceclass.resource.k8s.io/devices";

fn template(requests: &Value) -> Value {
    let spec = json!({"spec": {"devices": {"requests": requests}}});
    json!({"kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": spec})
}

fn claim(requests: &Value, status: &Value) -> Value {
    let spec = json!({"devices": {"requests": requests}});
    json!({"kind": "ResourceClaim", "metadata": {"name": "c"}, "spec": spec, "status": status})
}

fn from_template(status: &Value) -> Vec<ClaimRef> {
    let claims = json!([{"name": "gpu", "resourceClaimTemplateName": "t"}]);
    ClaimRef::of_pod(
        &json!({"resourceClaims": claims}),
        serde_json::from_value(status.clone()).ok().as_ref(),
    )
}

#[test]
fn a_request_counts_as_the_most_that_it_may_get_under_both_names() {
    let gpus = |count: u32| json!({"deviceClassName": "gpu.nvidia.com", "count": count});
    let both = |count: &str| json!({GPUS: count, "nvidia.com/gpu": count});
    let class = json!({
        "kind": "DeviceClass", "metadata": {"name": "big"},
        "spec": {"extendedResourceName": "nvidia.com/gpu"},
    });
    let all = json!({"deviceClassName": "gpu.nvidia.com", "allocationMode": "All"});
    for (requests, expected) in [
        (json!([{"exactly": gpus(8)}]), both("8")),
        (json!([gpus(2), {"deviceClassName": "gpu.nvidia.com"}]), both("3")),
        (json!([{"exactly": all}]), both("32")),
        (json!([{"exactly": {"deviceClassName": "big", "adminAccess": true}}]), json!({})),
        (
            json!([{"firstAvailable": [{"deviceClassName": "big"}, gpus(2)]}]),
            json!({GPUS: "2", "big.deviceclass.resource.k8s.io/devices": "1", "nvidia.com/gpu": "2"}),
        ),
    ] {
        let devices = DeviceSnapshot::of(&[template(&requests), class.clone()]);
        assert_eq!(json!(devices.claimed(&from_template(&Value::Null)).own), expected);
    }
}

#[test]
fn a_live_pod_counts_as_what_its_claim_got_whatever_became_of_the_template() {
    let alternatives = json!([
        {"name": "many", "deviceClassName": "gpu.amd.com", "count": 8},
        {"name": "all", "deviceClassName": "gpu.nvidia.com", "allocationMode": "All"},
    ]);
    let results = json!([{"request": "gpu/all"}, {"request": "gpu/all"}]);
    let made = claim(
        &json!([{"name": "gpu", "firstAvailable": alternatives}]),
        &json!({"allocation": {"devices": {"results": results}}}),
    );
    let status = json!({"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "c"}]});
    let devices = DeviceSnapshot::of(&[made, template(&json!([]))]);
    let billed = devices.billed(Default::default(), &from_template(&status), "uid");
    assert_eq!(json!(billed), json!({GPUS: "2", "nvidia.com/gpu": "2"}));
}

#[test]
fn a_shared_claim_is_billed_to_one_pod() {
    let users = json!({"reservedFor": [{"uid": "first"}, {"uid": "second"}]});
    let devices = DeviceSnapshot::of(&[claim(&json!([{"deviceClassName": "nic"}]), &users)]);
    let references = [ClaimRef::Shared("c".into()), ClaimRef::Shared("c".into())];
    let nic = json!({"nic.deviceclass.resource.k8s.io/devices": "1"});
    assert!(devices.claimed(&references).own.is_empty());
    assert_eq!(json!(devices.billed(Default::default(), &references, "first")), nic);
    assert!(devices.billed(Default::default(), &references, "second").is_empty());
}

#[test]
fn a_template_is_missing_only_where_the_cluster_has_such_things() {
    let missing = |devices: DeviceSnapshot| devices.claimed(&from_template(&Value::Null)).missing;
    assert_eq!(
        missing(DeviceSnapshot::of(&[])).unwrap().to_string(),
        "ResourceClaimTemplate \"t\""
    );
    assert_eq!(missing(DeviceSnapshot::default()), None);
}
