//! Converts volumes. One volume in the API is both a pod's volume and its mount.

use std::collections::HashMap;

use serde_json::{Value, json};
use slipway_resources::quantity::Quantity;

use super::{MANAGED_BY, items, non_empty, text};
use crate::proto::Volume;
use crate::proto::volume::{AccessMode, HostPathType, MountPropagationMode, VolumeType};
use crate::{Result, invalid};

const ACCESS_MODES: [(AccessMode, &str); 3] = [
    (AccessMode::Rwo, "ReadWriteOnce"),
    (AccessMode::Rox, "ReadOnlyMany"),
    (AccessMode::Rwx, "ReadWriteMany"),
];
const PROPAGATIONS: [(MountPropagationMode, &str); 2] = [
    (MountPropagationMode::Hosttocontainer, "HostToContainer"),
    (MountPropagationMode::Bidirectional, "Bidirectional"),
];

pub fn write_mount(volume: &Volume) -> Value {
    let propagation =
        PROPAGATIONS.into_iter().find(|(mode, _)| *mode == volume.mount_propagation_mode());
    json!({
        "name": volume.name,
        "mountPath": volume.mount_path,
        "readOnly": volume.read_only.then_some(true),
        "mountPropagation": propagation.map(|(_, name)| name),
    })
}

pub fn write(volume: &Volume) -> Result<Value> {
    let Volume { name, source, .. } = volume;
    let refuse = |why: &str| invalid(format!("volume {name:?}: {why}"));
    let storage = non_empty(&volume.storage).map(Quantity::parse).transpose();
    let storage = storage.map_err(|_| refuse("storage must be a quantity, such as 10Gi"))?;
    let files =
        Vec::from_iter(volume.items.iter().map(|(key, path)| json!({"key": key, "path": path})));
    let type_ =
        VolumeType::try_from(volume.volume_type).map_err(|_| refuse("volumeType is unknown"))?;
    let (field, details) = match type_ {
        VolumeType::PersistentVolumeClaim => {
            let read_only = volume.read_only.then_some(true);
            ("persistentVolumeClaim", json!({"claimName": source, "readOnly": read_only}))
        }
        VolumeType::HostPath => {
            let is_file = volume.host_path_type() == HostPathType::File;
            let path_type = if is_file { "File" } else { "Directory" };
            ("hostPath", json!({"path": source, "type": path_type}))
        }
        VolumeType::Configmap => ("configMap", json!({"name": source, "items": files})),
        VolumeType::Secret => ("secret", json!({"secretName": source, "items": files})),
        VolumeType::EmptyDir => ("emptyDir", json!({"sizeLimit": storage})),
        VolumeType::Ephemeral => {
            let modes = ACCESS_MODES.into_iter().filter(|(mode, _)| *mode == volume.access_mode());
            let claim = json!({
                "metadata": {"labels": {MANAGED_BY.0: MANAGED_BY.1}},
                "spec": {
                    "accessModes": Vec::from_iter(modes.map(|(_, name)| name)),
                    "storageClassName": non_empty(&volume.storage_class_name),
                    "resources": {"requests": {"storage": storage.ok_or_else(|| refuse("storage is required"))?}},
                },
            });
            ("ephemeral", json!({"volumeClaimTemplate": claim}))
        }
    };
    Ok(json!({"name": name, field: details}))
}

pub fn read_mount(mount: &Value) -> Volume {
    let propagation = PROPAGATIONS.into_iter().find(|(_, name)| mount["mountPropagation"] == *name);
    Volume {
        name: text(&mount["name"]),
        mount_path: text(&mount["mountPath"]),
        read_only: mount["readOnly"] == true,
        mount_propagation_mode: propagation.map_or(0, |(mode, _)| mode.into()),
        ..Volume::default()
    }
}

pub fn read_all(mounts: &Value, volumes: &Value) -> Vec<Volume> {
    let by_name: HashMap<_, _> = items(volumes).iter().map(|it| (&it["name"], it)).collect();
    items(mounts).iter().filter_map(|mount| read(mount, by_name.get(&mount["name"])?)).collect()
}

/// `None` for a type of volume that the API cannot represent.
fn read(mount: &Value, found: &Value) -> Option<Volume> {
    let mut volume = read_mount(mount);
    let (field, details) = found.as_object()?.iter().find(|(field, _)| *field != "name")?;
    let claim = &details["volumeClaimTemplate"]["spec"];
    let (type_, source) = match field.as_str() {
        "persistentVolumeClaim" => (VolumeType::PersistentVolumeClaim, "claimName"),
        "hostPath" => (VolumeType::HostPath, "path"),
        "configMap" => (VolumeType::Configmap, "name"),
        "secret" => (VolumeType::Secret, "secretName"),
        "emptyDir" => (VolumeType::EmptyDir, ""),
        "ephemeral" => (VolumeType::Ephemeral, ""),
        _ => return None,
    };
    volume.set_volume_type(type_);
    volume.source = text(&details[source]);
    volume.items =
        items(&details["items"]).iter().map(|it| (text(&it["key"]), text(&it["path"]))).collect();
    volume.storage =
        text(details.get("sizeLimit").unwrap_or(&claim["resources"]["requests"]["storage"]));
    volume.storage_class_name = text(&claim["storageClassName"]);
    let mode = ACCESS_MODES.into_iter().find(|(_, name)| claim["accessModes"][0] == *name);
    volume.access_mode = mode.map_or(0, |(mode, _)| mode.into());
    if details["type"] == "File" {
        volume.set_host_path_type(HostPathType::File);
    }
    Some(volume)
}
