//! Where a KubeDL job's model goes, and the cache that its data comes from.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_default;

/// The model that a job produces.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelVersion {
    /// The model that this is a version of.
    pub model_name: Option<String>,
    /// Who made the version. The job's name replaces it.
    pub created_by: Option<String>,
    /// The repository for the model's image.
    pub image_repo: Option<String>,
    /// The tag of that image.
    pub image_tag: Option<String>,
    /// Where the job writes the model.
    pub storage: Option<ModelStorage>,
}

/// Where a model is written. Set one of the three.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Storage")]
pub struct ModelStorage {
    /// A directory on a node.
    pub local_storage: Option<LocalStorage>,
    /// An NFS export.
    pub nfs: Option<NfsStorage>,
    /// An Amazon EFS volume.
    #[serde(rename = "AWSEfs")]
    pub aws_efs: Option<EfsStorage>,
}

/// A directory on a node.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalStorage {
    /// The directory on the node.
    pub path: Option<String>,
    /// Where containers see it.
    pub mount_path: Option<String>,
    /// The node that holds the model.
    pub node_name: Option<String>,
}

/// An NFS export.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Nfs")]
pub struct NfsStorage {
    /// The server's address.
    pub server: Option<String>,
    /// The exported directory.
    pub path: Option<String>,
    /// Where containers see it.
    pub mount_path: Option<String>,
}

/// An Amazon EFS volume.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "AWSEfs")]
pub struct EfsStorage {
    /// Names the file system to the CSI driver.
    pub volume_handle: Option<String>,
    /// Passed to the driver as they are.
    pub attributes: BTreeMap<String, String>,
}

/// A cached data set, mounted in every pod.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheBackend {
    /// The name of the cache and of its PersistentVolumeClaim.
    pub name: Option<String>,
    /// Where containers see the data.
    pub mount_path: Option<String>,
    /// What is cached.
    pub dataset: Option<Dataset>,
    /// What does the caching.
    pub cache_engine: Option<CacheEngine>,
    /// How long the cache is kept.
    pub options: Option<CacheOptions>,
}

/// The data to cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dataset {
    /// Each becomes a directory of the cache.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data_sources: Vec<DataSource>,
}

/// One origin of cached data.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DataSource {
    /// The data's URL.
    pub location: Option<String>,
    /// Its directory under the mount path.
    pub sub_dir_name: Option<String>,
}

/// The system that caches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheEngine {
    /// Caching by Fluid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fluid: Option<Fluid>,
}

/// Fluid's settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fluid {
    /// The Alluxio cluster that Fluid starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alluxio_runtime: Option<AlluxioRuntime>,
}

/// An Alluxio cluster.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AlluxioRuntime {
    /// How many cache workers it has.
    pub replicas: Option<i32>,
    /// Where each worker keeps data.
    pub tiered_storage: Vec<StorageTier>,
}

/// One level of a cache worker's storage.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "TieredStorage")]
pub struct StorageTier {
    /// The directory on the node.
    pub cache_path: Option<String>,
    /// How much it may hold, such as `10Gi`.
    pub quota: Option<String>,
    /// `MEM`, `SSD` or `HDD`.
    pub medium_type: Option<String>,
}

/// The lifetime of a cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Options")]
pub struct CacheOptions {
    /// Seconds without use after which the cache is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_time: Option<i64>,
}
