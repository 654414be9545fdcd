//! The operator's settings that shape a job's objects.

/// The defaults are upstream's, so that images already mirrored into a cluster keep working.
#[derive(Clone, Debug)]
pub struct Options {
    /// The image of the init container in which PyTorch workers wait for their master.
    pub wait_image: String,
    /// How many lookups it makes, a second apart, before it fails. 0 leaves the container out.
    pub wait_tries: u32,
    /// The image that copies kubectl into an MPI launcher, in place of each group's own.
    pub kubectl_delivery_image: Option<String>,
    /// `volcano`, or the name of a scheduler built on scheduler-plugins.
    pub gang_scheduler: Option<String>,
    /// Ends the host names that are written out in full.
    pub cluster_domain: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            wait_image: "alpine:3.10".to_owned(),
            wait_tries: 1800,
            kubectl_delivery_image: None,
            gang_scheduler: None,
            cluster_domain: None,
        }
    }
}
