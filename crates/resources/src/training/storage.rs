//! Where a KubeDL job's model goes, and the cache that its data comes from.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The model that a job produces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelVersion {
    /// The model that this is a version of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_name: Option<String>,
    /// Who made the version. The job's name replaces it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_by: Option<String>,
    /// The repository for the model's image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_repo: Option<String>,
    /// The tag of that image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_tag: Option<String>,
    /// Where the job writes the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<ModelStorage>,
}

/// Where a model is written. Set one of the three.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Storage")]
pub struct ModelStorage {
    /// A directory on a node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_storage: Option<LocalStorage>,
    /// An NFS export.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nfs: Option<NfsStorage>,
    /// An Amazon EFS volume.
    #[serde(rename = "AWSEfs", skip_serializing_if = "Option::is_none")]
    pub aws_efs: Option<EfsStorage>,
}

/// A directory on a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalStorage {
    /// The directory on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Where containers see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
    /// The node that holds the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
}

/// An NFS export.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Nfs")]
pub struct NfsStorage {
    /// The server's address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// The exported directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Where containers see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
}

/// An Amazon EFS volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "AWSEfs")]
pub struct EfsStorage {
    /// Names the file system to the CSI driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_handle: Option<String>,
    /// Passed to the driver as they are.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

/// A cached data set, mounted in every pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheBackend {
    /// The name of the cache and of its PersistentVolumeClaim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Where containers see the data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
    /// What is cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<Dataset>,
    /// What does the caching.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_engine: Option<CacheEngine>,
    /// How long the cache is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DataSource {
    /// The data's URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    /// Its directory under the mount path.
    #[serde(skip_serializing_if = "Option::is_none")]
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AlluxioRuntime {
    /// How many cache workers it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// Where each worker keeps data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tiered_storage: Vec<StorageTier>,
}

/// One level of a cache worker's storage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "TieredStorage")]
pub struct StorageTier {
    /// The directory on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_path: Option<String>,
    /// How much it may hold, such as `10Gi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<String>,
    /// `MEM`, `SSD` or `HDD`.
    #[serde(skip_serializing_if = "Option::is_none")]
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
