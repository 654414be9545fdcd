use k8s_openapi::api::core::v1::Pod;
use kube::core::{DynamicObject, ObjectList, WatchEvent};
use proptest::prelude::*;
use serde_json::json;

use super::*;

fn nested(depth: usize) -> String {
    let deep = "[".repeat(depth - 2) + &"]".repeat(depth - 2);
    format!(r#"{{"metadata":{{"name":"deep"}},"spec":{{"a\"":{deep},"b":1}}}}"#)
}

fn read<T: DeserializeOwned>(json: &str) -> Lenient<T> {
    serde_json::from_str(json).unwrap()
}

#[test]
fn an_object_of_any_depth_fails_neither_its_list_nor_its_watch() {
    assert_eq!(read::<Value>(&nested(MAX_DEPTH)).unreadable, None);
    for depth in [MAX_DEPTH + 1, 130, 100_000] {
        let list = format!(r#"{{"items":[{},{{"metadata":{{"name":"plain"}}}}]}}"#, nested(depth));
        let list: ObjectList<Lenient<DynamicObject>> = serde_json::from_str(&list).unwrap();
        let [deep, plain] = &list.items[..] else { panic!("{list:?}") };
        assert_eq!(deep.unreadable.as_deref(), Some(r#"spec.a\": is nested more than 100 deep"#));
        assert_eq!((&deep.data["spec"]["b"], &plain.unreadable), (&json!(1), &None));

        let event = format!(r#"{{"type":"ADDED","object":{}}}"#, nested(depth));
        let event: WatchEvent<Lenient<DynamicObject>> = serde_json::from_str(&event).unwrap();
        assert!(matches!(event, WatchEvent::Added(it) if it.unreadable.is_some()));
    }
}

#[test]
fn a_part_that_does_not_fit_is_named_and_the_others_are_kept() {
    let last = "9999-12-31T23:59:59Z";
    let pod = json!({
        "metadata": {"name": "p", "managedFields": [{"time": last}]},
        "spec": {"nodeName": "n", "containers": []},
        "status": {"startTime": last},
    });
    let Lenient { object, unreadable, .. } = read::<Pod>(&pod.to_string());
    assert!(unreadable.unwrap().starts_with("status.startTime: "));
    assert_eq!((object.metadata.name.unwrap(), object.status), ("p".into(), None));
    assert_eq!(object.spec.unwrap().node_name.unwrap(), "n");
}

#[test]
fn only_the_latest_time_is_kept_of_managed_fields() {
    let [early, late] = ["2026-01-01T00:00:01Z", "2026-01-01T00:00:02Z"];
    let entries = json!([{"time": late, "fieldsV1": {"f:time": {}}}, {}, {"time": early}]);
    let found = read::<Value>(&json!({"metadata": {"managedFields": entries}}).to_string());
    assert_eq!(found.object, json!({"metadata": {"managedFields": null}}));
    assert_eq!(found.modified_at, Some(late.parse().unwrap()));

    let found = read::<Value>(r#"{"metadata": {"managedFields": [{"time": "never"}]}}"#);
    assert_eq!((found.modified_at, found.unreadable), (None, None));
}

#[test]
fn text_under_the_parsers_own_key_stays_text() {
    let found = read::<Value>(&format!(r#"{{"spec": {{"{RESERVED_KEY}" : "[[["}}}}"#));
    assert_eq!(found.object, json!({"spec": {format!("{RESERVED_KEY}_"): "[[["}}));
    assert_eq!(found.unreadable.unwrap(), "spec: has a key that is reserved");
}

fn any_json() -> impl Strategy<Value = Value> {
    const TEXT: &str = r#"[\[\]{}:,"\\é\x00a]{0,6}"#;
    let leaf = prop_oneof![any::<i64>().prop_map(Value::from), TEXT.prop_map(Value::from)];
    leaf.prop_recursive(6, 40, 4, |inner| {
        let entries = prop::collection::vec((TEXT, inner.clone()), 0..4);
        prop_oneof![
            prop::collection::vec(inner, 0..4).prop_map(Value::from),
            entries.prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_ordinary_object_is_read_as_it_is(spec in any_json()) {
        let object = json!({"spec": spec, "status": {"managedFields": [RESERVED_KEY]}});
        let found = read::<Value>(&format!("{object:#}"));
        prop_assert_eq!((found.object, found.unreadable), (object, None));
    }
}
