//! The proto3 JSON mapping, spelled as KubeRay's gateway spells it.

use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{
    DescriptorPool, DeserializeOptions, DynamicMessage, MessageDescriptor, SerializeOptions,
};

use crate::{Result, invalid, proto};

fn descriptor(name: &str) -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(proto::DESCRIPTORS).expect("the build made them"));
    POOL.get_message_by_name(&format!("proto.{name}")).expect("the message is in the files")
}

/// `name` must be the message's type name in the proto files.
pub fn write(name: &str, message: &impl Message) -> String {
    let mut dynamic = DynamicMessage::new(descriptor(name));
    dynamic.transcode_from(message).expect("the name is the message's");
    let mut json = Vec::new();
    let options = SerializeOptions::new().use_enum_numbers(true);
    let written =
        dynamic.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options);
    written.expect("every time is in range, and memory takes any write");
    String::from_utf8(json).expect("JSON is UTF-8")
}

/// Unknown fields are dropped, as clients of other versions expect.
pub fn read<T: Message + Default>(name: &str, body: &[u8]) -> Result<T> {
    let malformed = |error: &dyn std::fmt::Display| {
        invalid(format!("the body is not a {name} in JSON: {error}"))
    };
    let text = slipway_resources::text::decode(body).map_err(|error| malformed(&error))?;
    let mut parser = serde_json::Deserializer::from_str(&text);
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let dynamic = DynamicMessage::deserialize_with_options(descriptor(name), &mut parser, &options);
    let dynamic = dynamic.and_then(|dynamic| parser.end().map(|()| dynamic));
    dynamic.map_err(|error| malformed(&error))?.transcode_to().map_err(|error| malformed(&error))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn any_spelling_is_read_and_one_is_written() {
        let body = r#"{"serve_config_V2": "a", "user": null, "newer": [1], "deleteAt": "1969-12-31T23:59:59Z",
            "clusterSpec": {"worker_group_spec": [
                {"replicas": "2", "min_replicas": 0, "volumes": [{"volumeType": "SECRET"}], "environment": {}}
            ]}}"#;
        let service: proto::RayService =
            read("RayService", format!("\u{feff}{body}\r\n").as_bytes()).unwrap();
        let written: Value = serde_json::from_str(&write("RayService", &service)).unwrap();
        let group = json!({"replicas": 2, "volumes": [{"volumeType": 4}], "environment": {}});
        let expected = json!({
            "serveConfigV2": "a",
            "deleteAt": "1969-12-31T23:59:59Z",
            "clusterSpec": {"workerGroupSpec": [group]},
        });
        assert_eq!(written, expected);
    }

    #[test]
    fn what_is_not_the_message_is_refused() {
        for body in ["", "{", "[]", "{} {}", r#"{"name": 1}"#, &"[".repeat(100_000)] {
            assert!(
                read::<proto::RayService>("RayService", body.as_bytes()).is_err(),
                "{body:.20}"
            );
        }
    }
}
