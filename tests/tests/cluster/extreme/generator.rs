//! What the generator itself promises.

use serde_json::Value;
use slipway_tests::extreme::{Generator, LOOPBACK, SCHEDULER, Tenant};

fn visit(field: &str, value: &Value, check: &impl Fn(&str, &Value)) {
    check(field, value);
    value.as_object().into_iter().flatten().for_each(|(field, inner)| visit(field, inner, check));
    value.as_array().into_iter().flatten().for_each(|inner| visit(field, inner, check));
}

#[test]
fn no_specimen_can_reach_a_node_or_another_host() {
    let generator = Generator::new(0, Tenant::named("a"));
    for (kind, number) in (0..generator.kinds()).flat_map(|kind| (0..25).map(move |n| (kind, n))) {
        let test_object = generator.test_object(kind, number);
        let check = |field: &str, value: &Value| {
            let rights = ["privileged", "hostNetwork", "hostPID", "hostIPC", "hostPath", "podIP"];
            assert!(!rights.contains(&field), "{field} in {test_object}");
            if value.get("containers").is_some() {
                assert_eq!(value["schedulerName"], SCHEDULER, "{test_object}");
                assert!(value.get("nodeName").is_none(), "{test_object}");
            }
            let is_address = ["url", "downloadUrl", "image", "redisAddress", "host", "server"];
            if let Some(text) = value.as_str().filter(|_| is_address.contains(&field)) {
                let host = text.trim_start_matches("http://").split('/').next().unwrap();
                let is_safe = host == LOOPBACK || host.ends_with(".invalid") || text == "busybox";
                assert!(is_safe, "{field} in {test_object}");
            }
        };
        visit("", &test_object.object, &check);
        visit("", test_object.status.as_ref().unwrap_or_default(), &check);
    }
}

#[test]
fn a_seed_gives_the_same_specimens_each_time_and_another_seed_others() {
    let bodies = |seed| {
        let generator = Generator::new(seed, Tenant::named("a"));
        Vec::from_iter((0..generator.kinds()).map(|kind| generator.test_object(kind, 0).body()))
    };
    assert!(bodies(1) == bodies(1) && bodies(1) != bodies(2));
}
