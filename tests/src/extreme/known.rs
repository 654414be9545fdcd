//! Fixed inputs, each for a known way in which one object could stop every tenant's work.

use fastrand::Rng;
use serde_json::{Value, json};

use super::samples::{self, PARENT_KIND};
use super::{Tenant, TestObject, edges, isolation};

/// The names of the objects that every run includes.
pub mod name {
    /// A job whose grace period does not fit 32 bits.
    pub const LONG_GRACE: &str = "long-grace";
    /// A JAXJob, a RayService and a BentoRequest with an unknown field nested 130 deep.
    pub const DEEP: &str = "deep";
    /// A job under a queue, with 1.1 MB of labels.
    pub const HEAVY_LABELS: &str = "heavy-labels";
    /// A job with 4,400 labels of 120 bytes.
    pub const MANY_LABELS: &str = "many-labels";
    /// A job under a queue that asks for a resource whose name has 4,000 characters.
    pub const LONG_RESOURCE: &str = "long-resource";
    /// A job under a queue that asks for `memory: "-1"`.
    pub const NEGATIVE_MEMORY: &str = "negative-memory";
}

const POD: &str = "/spec/jaxReplicaSpecs/Worker/template/spec";
const REQUESTS: &str = "/spec/jaxReplicaSpecs/Worker/template/spec/containers/0/resources/requests";
const HEAD: &str = "/spec/rayClusterConfig/headGroupSpec/template/spec";
const BUILD: &str = "/spec/imageBuilderContainerResources";

/// Their jobs run `true` in BusyBox, so any node may have them.
pub fn all(tenant: &Tenant) -> Vec<TestObject> {
    let plain = &tenant.plain();
    let queued = &tenant.queued();
    let job = &samples::job(&PARENT_KIND, tenant);
    let deep = || edges::nested('{', 130);
    let service = &samples::ray_service(tenant);
    let request = &samples::bento_request(tenant);
    let resource =
        format!("extreme.invalid/{}", edges::incompressible_text(&mut Rng::with_seed(0), 3_984));
    let cases: [(_, _, _, _, &str, Value); 8] = [
        (
            job,
            plain,
            name::LONG_GRACE,
            POD,
            "terminationGracePeriodSeconds",
            json!(9_999_999_999_i64),
        ),
        (job, plain, name::DEEP, POD, "extreme", deep()),
        (service, plain, name::DEEP, HEAD, "extreme", deep()),
        (request, plain, name::DEEP, BUILD, "extreme", deep()),
        (job, queued, name::HEAVY_LABELS, "/metadata", "labels", edges::labels(9_000)),
        (job, plain, name::MANY_LABELS, "/metadata", "labels", edges::labels(4_400)),
        (job, queued, name::LONG_RESOURCE, REQUESTS, &resource, json!("1")),
        (job, queued, name::NEGATIVE_MEMORY, REQUESTS, "memory", json!("-1")),
    ];
    let test_object =
        |(sample, namespace, name, pointer, field, value): (_, &String, _, &str, &str, Value)| {
            let mut test_object = TestObject::valid(sample, Some(namespace), name);
            test_object
                .mutations
                .push(format!("{pointer}/{field:.40}: {}", edges::summarize(&value)));
            test_object.object.pointer_mut(pointer).expect("the sample has it")[field] = value;
            if test_object.resource.kind != PARENT_KIND.kind() {
                isolation::confine(&mut test_object.object, &tenant.name);
            }
            test_object
        };
    cases.into_iter().map(test_object).collect()
}
