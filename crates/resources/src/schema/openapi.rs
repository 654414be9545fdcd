//! A spec's schema for the OpenAPI document, in which each struct is a named component.
//!
//! A component's name is a class name in generated clients. It is the struct's name, or the one in
//! its `#[schemars(rename)]`, so changing either breaks the SDK's users.

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value};

use super::{CHECKED_AS, POD_SPEC, simplify};

const COMPONENTS: &str = "/components/schemas";

pub struct OpenApiSchema {
    pub root: Value,
    /// What `root` refers to, by name. The server supplies `PodTemplate`.
    pub components: Map<String, Value>,
}

impl OpenApiSchema {
    pub fn of<T: JsonSchema>() -> Self {
        let settings = SchemaSettings::default().with(|it| it.definitions_path = COMPONENTS.into());
        let mut generator = settings.into_generator();
        let root = T::json_schema(&mut generator);
        let definitions = generator.take_definitions(false);
        let mut transform = RecursiveTransform(|schema: &mut Schema| {
            adapt(schema.ensure_object(), &definitions);
            simplify(schema);
        });
        let mut finish = |mut schema: Schema| {
            transform.transform(&mut schema);
            schema
        };
        let structs = definitions.iter().filter(|(_, schema)| schema["properties"].is_object());
        let components = structs.filter_map(|(name, schema)| {
            let mut schema = finish(schema.clone().try_into().ok()?);
            schema.remove("description");
            Some((name.clone(), schema.to_value()))
        });
        Self { components: components.collect(), root: finish(root).to_value() }
    }
}

fn adapt(keywords: &mut Map<String, Value>, definitions: &Map<String, Value>) {
    // An optional struct is `anyOf: [reference, null]`, and a manifest has no use for the null.
    if let Some(Value::Object(reference)) = keywords.remove("anyOf").map(|mut it| it[0].take()) {
        keywords.extend(reference);
    }
    if keywords.get("properties").is_some_and(|fields| fields["spec"][CHECKED_AS] == POD_SPEC) {
        keywords.clear();
        keywords.insert("$ref".into(), format!("#{COMPONENTS}/PodTemplate").into());
    }
    let name = keywords.get("$ref").and_then(|to| to.as_str()?.rsplit('/').next());
    if let Some(Value::Object(target)) = name.and_then(|name| definitions.get(name)) {
        // A reference to a struct inherits only its description. Any other type is inlined.
        let is_struct = target.contains_key("properties");
        keywords.retain(|key, _| is_struct || key != "$ref");
        for (key, value) in target.iter().filter(|(key, _)| !is_struct || *key == "description") {
            keywords.entry(key).or_insert(value.clone());
        }
    }
    keywords.retain(|key, _| !key.starts_with("x-"));
}
