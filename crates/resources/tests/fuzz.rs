//! Damaged input is refused, or is read as something that the rest of Slipway can rely on.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde_json::Value;
use slipway_resources::quantity::Quantity;
use slipway_resources::ranges::{Counts, Indexes};
use slipway_resources::ray::serve_config;
use slipway_resources::{bento, manifest, notification, queue};

fn object(yaml: &str) -> Value {
    manifest::read(yaml.as_bytes()).expect("it is an object").remove(0).object
}

fn survives_its_text<T: FromStr + Display + PartialEq + Debug>(text: &str) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(value.to_string().parse::<T>().ok(), Some(value));
    true
}

#[test]
fn quantities_and_ranges_survive_their_text() {
    let quantities = ["1.5Gi", "-250m", "12e6", "7Ei", ".000000001", "9223372036854775807"];
    slipway_fuzz::texts(&quantities, survives_its_text::<Quantity>);
    slipway_fuzz::texts(&["0-3,7,20-99", "5"], survives_its_text::<Indexes>);
    slipway_fuzz::texts(&["0x3,2,1x20", "5"], survives_its_text::<Counts>);
}

#[test]
fn a_file_is_refused_at_one_of_its_lines_or_reads_the_same_as_json() {
    let files = [
        "# c\nkind: A\nbase: &a {x: [1, 0.5, ~], y: 'it''s'}\nmore:\n  <<: *a\n  z: |\n    t\n---\nkind: B\nn: 0644\n",
        "{\"kind\": \"A\", \"text\": \"\\u00e9\\n\", \"list\": [1e3, true]}\n{\"kind\": \"B\"}",
    ];
    slipway_fuzz::texts(&files, |text| match manifest::read(text.as_bytes()) {
        Ok(documents) => {
            for document in documents {
                assert_eq!(object(&document.object.to_string()), document.object);
            }
            true
        }
        Err(error) => {
            let lines = text.split(['\n', '\r']).count() + 1;
            assert!((1..=lines).contains(&error.line), "{error}");
            false
        }
    });
}

#[test]
fn a_serve_config_that_is_read_can_be_imported() {
    let config = "applications:\n- {name: a, import_path: 'a:b', route_prefix: /a}\n\
                  - name: b\n  import_path: c:d\n  deployments: [{name: e, num_replicas: 2}]\n";
    slipway_fuzz::texts(&[config], |text| {
        let Ok(config) = serve_config::parse(text) else { return false };
        assert!(config["applications"][0]["import_path"].is_string());
        true
    });
}

#[test]
fn a_queue_that_is_accepted_has_sound_numbers() {
    let queue = object(
        "{metadata: {name: q}, spec: {namespaces: [a], pool: p, weight: 2, maxPriority: 9,
          namespaceSelector: {matchExpressions: [{key: k, operator: In, values: [v]}]},
          quota: {cpu: 8}, borrowingLimit: {cpu: 1}, lendingLimit: {cpu: 1}, startTimeoutSeconds: 9,
          flavors: [{name: f, nodeLabels: {a: b}, tolerations: [{key: k}], quota: {a.io/gpu: 4}}],
          budgets: [{resource: a.io/gpu, flavor: f, hours: 1.5, period: week}]}}",
    );
    slipway_fuzz::values(&[queue], |queue| {
        let (spec, problems) = queue::read(queue);
        let is_sound = spec.weight.is_none_or(|weight| weight > 0)
            && spec.limits.quota.values().all(|quota| *quota >= Quantity::ZERO)
            && spec.budgets.iter().all(|budget| budget.hours >= 0.0)
            && !spec.start_timeout().is_negative();
        assert!(is_sound || problems.has_errors());
        !problems.has_errors()
    });
}

#[test]
fn a_notification_that_is_accepted_can_be_matched() {
    let notification = object(
        "{metadata: {name: n1}, spec: {events: [failed], format: Slack, urlFrom: {name: s, key: u},
          selector: {matchExpressions: [{key: k, operator: In, values: [v]}]}}}",
    );
    slipway_fuzz::values(&[notification], |notification| {
        let (spec, problems) = notification::read(notification);
        let can_match = spec.labels().is_ok() && spec.event_names().all(|name| name.is_ok());
        assert!(can_match || problems.has_errors());
        !problems.has_errors()
    });
}

#[test]
fn a_bento_request_that_is_accepted_names_a_bento() {
    let request = object(
        "{metadata: {name: r}, spec: {bentoTag: 'a:v1', downloadUrl: 'https://a.example/b?c=d',
          models: [{tag: 'm:v1', downloadUrl: 's3://b/m'}], buildArgs: [A=b], runners: [{name: r}],
          imageBuilderContainerResources: {limits: {cpu: 1}}}}",
    );
    slipway_fuzz::values(&[request], |request| {
        let (spec, problems) = bento::check_request(request);
        if !problems.has_errors() {
            assert!(bento::split_tag(&spec.unwrap().bento_tag).is_some());
        }
        !problems.has_errors()
    });
}
