//! Mutations of JSON.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

const EDGE_CASES: &str = r#"[null, true, 0, -1, 1, 3, 65536, 2147483647, 4294967295, 4294967296,
    9223372036854775807, -9223372036854775808, 18446744073709551615, 0.5, 1.0e+300, "", " ", "/", "-",
    "é☃", "a'b", "0", "9223372036854775807", "8Ei", "1e999", "-1Gi", "{", "null", "[]", "true",
    "@every 9999999h", "@every -1s", "TZ= ", "0 0 31 2 *", "9999-12-30T00:00:00Z", "99999999h",
    "-009999-01-02T01:59:59Z", [], [null], [[]], [{}], {}, {"": null}, {"a": {"b": 1}}]"#;

/// Changes one field, which may be inside JSON that a string holds.
pub fn damage(root: &mut Value, random: &mut Rng) {
    static VALUES: LazyLock<Vec<Value>> =
        LazyLock::new(|| serde_json::from_str(EDGE_CASES).expect("it is JSON"));
    let mut pointers = Vec::new();
    collect_pointers(root, String::new(), &mut pointers);
    let target = random.choice(pointers).and_then(|pointer| root.pointer_mut(&pointer));
    let target = target.expect("each pointer leads to a value");
    let embedded = target.as_str().and_then(|text| serde_json::from_str(text).ok());
    match (target, embedded) {
        (target, Some(mut inner @ Value::Object(_))) if random.bool() => {
            damage(&mut inner, random);
            *target = json!(inner.to_string());
        }
        (Value::Object(fields), _) if random.bool() => fields.retain(|_, _| random.u8(..4) > 0),
        (Value::Array(items), _) if random.bool() => items.extend_from_within(..),
        (Value::String(text), _) if random.bool() => crate::text::damage(text, random),
        (target, _) => *target = VALUES[random.usize(..VALUES.len())].clone(),
    }
}

fn collect_pointers(value: &Value, pointer: String, all: &mut Vec<String>) {
    for (key, field) in value.as_object().into_iter().flatten() {
        let key = key.replace('~', "~0").replace('/', "~1");
        collect_pointers(field, format!("{pointer}/{key}"), all);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        collect_pointers(item, format!("{pointer}/{index}"), all);
    }
    all.push(pointer);
}
