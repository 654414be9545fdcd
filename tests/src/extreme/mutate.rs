//! Picks a field that an object has or that its schema allows, and sets it to an edge value.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fastrand::Rng;
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};
use slipway_resources::schema::structural;

use super::edges::{self, pick, summarize};
use super::isolation::{self, is_address, is_forbidden};

/// Our CRDs have no schema for a pod's spec, so Kubernetes' own is used.
static POD_SPEC: LazyLock<Value> = LazyLock::new(structural::<PodSpec>);

/// Maps from a resource's name to its quantity.
#[rustfmt::skip]
const QUANTITY_MAPS: &[&str] = &[
    "requests", "limits", "overhead", "quota", "borrowingLimit", "lendingLimit", "minResources",
    "hard", "used", "default", "defaultRequest", "max", "capacity", "allocatable", "podFixed", "each",
];
const LABELS: &[&str] = &["labels", "matchLabels", "nodeSelector", "nodeLabels", "selector"];
/// The fields that identify the items of a list.
const IDENTIFIERS: &[&str] = &["name", "groupName", "key", "type", "resource", "mountPath"];
/// How much a list or a map grows by at most, well under what etcd takes.
const MAX_BYTES_ADDED: usize = 150_000;

/// A field that is there, or that the schema would allow.
#[derive(Clone)]
struct Location<'a> {
    path: Vec<PathSegment>,
    schema: &'a Value,
    /// The API server stores anything here.
    is_schemaless: bool,
}

#[derive(Clone)]
enum PathSegment {
    Field(String),
    Item(usize),
}

/// Changes one field in `root`, and describes the change.
pub fn anywhere(root: &mut Value, schema: &Value, is_schemaless: bool, random: &mut Rng) -> String {
    // Most fields are strings in a pod template, so a category is picked first, each equally often.
    let mut categories = BTreeMap::<_, Vec<Location>>::new();
    Location { path: Vec::new(), schema, is_schemaless }.visit_all(root, &mut |location, value| {
        let category = (location.is_schemaless, value.is_null(), location.is_numeric(value));
        categories.entry(category).or_default().push(location);
    });
    let Some(category) = random.choice(categories.values()) else {
        return "nothing to change".into();
    };
    let mut location = pick(random, category);
    let is_new = location.find(root).is_null();
    loop {
        let target = location.find(root);
        if target.is_null() {
            *target = minimal_value(location.schema, location.field());
        }
        // A new field is empty, so it is more useful to mutate something inside it.
        let inner = Vec::from_iter(location.allowed().filter(|_| is_new && random.u8(..8) > 0));
        match random.choice(inner) {
            Some(inner) => location = inner,
            None => return format!("{location}: {}", location.set_to_edge(target, random)),
        }
    }
}

/// Changes what every kind has: its name, labels, annotations or managed fields.
pub fn metadata(object: &mut Value, random: &mut Rng) -> String {
    let api_version = object["apiVersion"].clone();
    let metadata = &mut object["metadata"];
    match random.u8(..10) {
        0 => {
            let name = metadata["name"].as_str().unwrap_or_default();
            let (length, filler) = pick(random, &[(45, "n"), (63, "n"), (64, "n"), (253, ".n")]);
            let room = (length - name.len().min(length)) / filler.len();
            metadata["name"] = format!("{name}{}", filler.repeat(room)).into();
            format!("name: up to {length} characters")
        }
        1 | 2 => {
            let (field, count) = pick(
                random,
                &[("labels", 300), ("labels", 4_400), ("annotations", 300), ("annotations", 2_000)],
            );
            for (key, value) in edges::labels(count).as_object().into_iter().flatten() {
                metadata[field][key] = value.clone();
            }
            format!("{field}: {count} more")
        }
        3 => {
            let fields = edges::deep_object(random);
            let time = edges::time(random);
            let how = format!("managedFields: {} at {time}", summarize(&fields));
            metadata["managedFields"] = json!([{
                "manager": "extreme", "operation": "Apply", "apiVersion": api_version, "time": time,
                "fieldsType": "FieldsV1", "fieldsV1": fields,
            }]);
            how
        }
        _ => {
            let field = pick(random, &["labels", "annotations", "annotations"]);
            let mut part = json!({field: metadata[field].take()});
            let how = anywhere(&mut part, &Value::Null, false, random);
            metadata[field] = part[field].take();
            how
        }
    }
}

impl<'a> Location<'a> {
    fn field(&self) -> &str {
        self.fields().next_back().unwrap_or_default()
    }

    fn fields(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.path.iter().filter_map(|step| match step {
            PathSegment::Field(name) => Some(name.as_str()),
            PathSegment::Item(_) => None,
        })
    }

    fn is_in(&self, maps: &[&str]) -> bool {
        self.fields().nth_back(1).is_some_and(|map| maps.contains(&map))
    }

    /// Whether it holds a number, a quantity or a time.
    fn is_numeric(&self, value: &Value) -> bool {
        let is_time = value.as_str().is_some_and(|text| text.parse::<jiff::Timestamp>().is_ok());
        value.is_number()
            || is_time
            || self.is_in(QUANTITY_MAPS)
            || self.schema["format"].is_string()
    }

    fn enter(&self, step: PathSegment) -> Self {
        let schema = match &step {
            PathSegment::Field(name) if name == "spec" && self.is_schemaless_template() => {
                &POD_SPEC
            }
            PathSegment::Field(name) => {
                self.schema["properties"].get(name).unwrap_or(&self.schema["additionalProperties"])
            }
            PathSegment::Item(_) => &self.schema["items"],
        };
        let is_schemaless =
            self.is_schemaless || self.is_schemaless_template() || preserves_unknown_fields(schema);
        Self { path: self.path.iter().cloned().chain([step]).collect(), schema, is_schemaless }
    }

    fn is_schemaless_template(&self) -> bool {
        self.field() == "template" && preserves_unknown_fields(&self.schema["properties"]["spec"])
    }

    /// The locations directly inside this one that its schema allows.
    fn allowed(&self) -> impl Iterator<Item = Self> {
        let names = self.schema["properties"].as_object().into_iter().flat_map(|all| all.keys());
        let fields =
            names.filter(|name| !is_forbidden(name)).map(|name| PathSegment::Field(name.clone()));
        let entry = self.schema["additionalProperties"]
            .is_object()
            .then(|| PathSegment::Field("cpu".into()));
        let item = self.schema["items"].is_object().then_some(PathSegment::Item(0));
        fields.chain(entry).chain(item).map(|step| self.enter(step))
    }

    /// Visits every location below this one, with its value if it has one.
    fn visit_all(&self, value: &Value, visit: &mut impl FnMut(Self, &Value)) {
        // Entries that an earlier mutation added are all alike, so only the first few are visited.
        let fields =
            value.as_object().into_iter().flatten().filter(|(name, _)| !is_forbidden(name));
        let fields = fields.take(24).map(|(name, inner)| (PathSegment::Field(name.clone()), inner));
        let items = value.as_array().into_iter().flatten().take(3).enumerate();
        for (step, inner) in
            fields.chain(items.map(|(index, inner)| (PathSegment::Item(index), inner)))
        {
            let location = self.enter(step);
            location.visit_all(inner, visit);
            visit(location, inner);
        }
        if value.is_object() && self.schema["properties"].is_object() {
            let absent = self.allowed().filter(|location| value.get(location.field()).is_none());
            absent.for_each(|location| visit(location, &Value::Null));
        }
    }

    fn find<'v>(&self, root: &'v mut Value) -> &'v mut Value {
        self.path.iter().fold(root, |value, step| match step {
            PathSegment::Field(name) => &mut value[name],
            PathSegment::Item(index) => {
                let items = value.as_array_mut().expect("an item is in a list");
                items.resize(items.len().max(index + 1), Value::Null);
                &mut items[*index]
            }
        })
    }

    fn set_to_edge(&self, target: &mut Value, random: &mut Rng) -> String {
        let field = self.field();
        let schema = self.schema;
        let holds_address = is_address(field) && !target.is_object() && !target.is_array();
        *target = match &mut *target {
            Value::String(_) if holds_address => isolation::address(random, field),
            Value::Object(fields) if self.is_schemaless && random.bool() => {
                let value = edges::anything(random);
                let how = format!("an unknown field, {}", summarize(&value));
                fields.insert("extreme".into(), value);
                return how;
            }
            _ if self.is_schemaless && !is_address(field) && random.u8(..6) == 0 => {
                edges::anything(random)
            }
            Value::Object(_) => return self.grow_map(target, random),
            Value::Array(items) => return self.grow_list(items, random),
            Value::Bool(flag) => (!*flag).into(),
            _ if self.is_in(QUANTITY_MAPS) || schema["x-kubernetes-int-or-string"] == true => {
                edges::quantity(random)
            }
            Value::Number(_) if schema["type"] == "number" => edges::float(random),
            Value::Number(_) => {
                edges::integer(random, self.is_schemaless || schema["format"] != "int32").into()
            }
            _ if self.is_in(LABELS) && !self.is_schemaless => edges::word(random).into(),
            _ if schema["enum"].is_array() => {
                pick(random, schema["enum"].as_array().expect("it is a list"))
            }
            Value::String(text) if text.parse::<jiff::Timestamp>().is_ok() => edges::time(random),
            Value::String(text) if text.starts_with('{') && random.u8(..4) > 0 => {
                let mut inner = serde_json::from_str(text).unwrap_or(json!({}));
                let how = anywhere(&mut inner, &Value::Null, true, random);
                *text = edges::render(&inner);
                return format!("in its JSON, {how}");
            }
            Value::String(text) if text.parse::<i64>().is_ok() && random.u8(..4) > 0 => {
                edges::integer(random, true).to_string().into()
            }
            Value::String(text) if text.parse::<jiff::SignedDuration>().is_ok() => {
                edges::duration(random)
            }
            _ => edges::text(random).into(),
        };
        summarize(target)
    }

    fn grow_list(&self, items: &mut Vec<Value>, random: &mut Rng) -> String {
        if !items.is_empty() && random.u8(..5) == 0 {
            items.clear();
            return "emptied".into();
        }
        let prototype = items.first().cloned();
        let prototype =
            prototype.unwrap_or_else(|| minimal_value(&self.schema["items"], self.field()));
        let count = how_many(&prototype, random);
        let are_distinct = random.u8(..4) > 0;
        items.extend((0..count).map(|n| {
            let mut item = prototype.clone();
            let name = IDENTIFIERS.iter().find(|name| item[name].is_string());
            match name.filter(|_| are_distinct) {
                Some(name) => item[name] = format!("n{n}").into(),
                None if item.is_string() && !is_address(self.field()) => {
                    item = json!(format!("n{n}"))
                }
                None => {}
            }
            item
        }));
        format!("{count} more items, {}", if are_distinct { "distinct" } else { "alike" })
    }

    fn grow_map(&self, map: &mut Value, random: &mut Rng) -> String {
        let fields = map.as_object_mut().expect("it is an object");
        if self.schema["properties"].is_object() {
            let names = Vec::from_iter(fields.keys().filter(|name| !is_forbidden(name)).cloned());
            let name = random.choice(names).unwrap_or_default();
            fields.remove(&name);
            return format!("without {name:?}");
        }
        let prototype =
            fields.iter().find(|(name, _)| !is_forbidden(name)).map(|(_, it)| it.clone());
        let prototype =
            prototype.unwrap_or_else(|| minimal_value(&self.schema["additionalProperties"], ""));
        if random.bool() {
            let key = if random.bool() {
                edges::incompressible_text(random, 4_000)
            } else {
                edges::text(random)
            };
            let how = format!("the key {}", summarize(&json!(key)));
            fields.insert(key, prototype);
            return how;
        }
        let count = how_many(&prototype, random);
        let prefix =
            if prototype.is_object() || self.field() == "data" { "" } else { "extreme.invalid/" };
        fields.extend((0..count).map(|n| (format!("{prefix}k{n}"), prototype.clone())));
        format!("{count} more entries")
    }
}

impl std::fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.iter().try_for_each(|step| match step {
            PathSegment::Field(name) => write!(f, ".{:.40}", name.escape_debug().to_string()),
            PathSegment::Item(index) => write!(f, "[{index}]"),
        })
    }
}

fn preserves_unknown_fields(schema: &Value) -> bool {
    schema["x-kubernetes-preserve-unknown-fields"] == true
        && schema["x-kubernetes-int-or-string"] != true
        && schema["type"] == "object"
}

fn how_many(prototype: &Value, random: &mut Rng) -> usize {
    pick(random, &[70, 1_100, 5_000]).min(MAX_BYTES_ADDED / (prototype.to_string().len() + 24))
}

/// The plainest value that a schema takes.
fn minimal_value(schema: &Value, field: &str) -> Value {
    if let Some(first) = schema["enum"].get(0) {
        return first.clone();
    }
    match schema["type"].as_str() {
        Some("object") => {
            let required = schema["required"].as_array().into_iter().flatten();
            let required = required.filter_map(Value::as_str).filter(|name| !is_forbidden(name));
            required.map(|name| (name, minimal_value(&schema["properties"][name], name))).collect()
        }
        Some("array") => json!([]),
        Some("boolean") => json!(false),
        Some("integer" | "number") => json!(1),
        _ if schema["format"] == "date-time" => json!(super::samples::TIME),
        _ if is_address(field) => json!(isolation::LOOPBACK),
        _ if schema["x-kubernetes-int-or-string"] == true || field == "cpu" => json!("1"),
        _ => json!("a"),
    }
}
