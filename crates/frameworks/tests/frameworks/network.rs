//! One Service for a whole job.

use serde_json::json;
use slipway_frameworks::{Network, Options, check_with};

use crate::sample::{KINDS, Objects, Sample, assert_env, assert_has, sample};

fn asking_for(network: &str, mut sample: Sample) -> Sample {
    sample.object["metadata"]["annotations"]["slipway.dev/network"] = json!(network);
    sample
}

fn shared_by_default(sample: &Sample) -> Objects {
    let options = Options { network: Network::Shared, ..Options::default() };
    Objects(check_with(sample.kind, &sample.object, &options).job.unwrap().render(&options))
}

#[test]
fn pods_keep_their_short_names_behind_one_service() {
    let objects = asking_for("shared", sample("kubeflow/PyTorchJob", "Master Worker=2")).render();
    assert_eq!(objects.names("Service"), "j-net");
    assert_has(&objects.get("Service", "j-net")["spec"], "clusterIP: None");
    assert_has(
        objects.pod_spec("j-worker-1"),
        "hostname: j-worker-1, subdomain: j-net, dnsConfig: {searches: [j-net.ns.svc.cluster.local]}",
    );
    assert_env(objects.container("j-worker-1"), "MASTER_ADDR=j-master-0");
    assert_env(&objects.pod_spec("j-worker-1")["initContainers"][0], "HOST=j-master-0.j-net");
}

#[test]
fn long_names_go_through_the_shared_service() {
    let objects = asking_for("shared", sample("kubeflow/TFJob", "Worker=2")).render();
    let workers = &objects.config("j-worker-0", "TF_CONFIG")["cluster"]["worker"];
    assert_eq!(workers[1], "j-worker-1.j-net.ns.svc:2222");
}

#[test]
fn the_default_applies_only_where_it_can_work_and_yields_to_the_job() {
    for (kind, _, roles) in KINDS {
        let job = sample(kind, roles);
        let services = shared_by_default(&job).names("Service");
        if ["MPI", "Mars", "ElasticDL"].iter().any(|framework| kind.contains(framework)) {
            assert_eq!(services, job.render().names("Service"), "{kind}");
            asking_for("shared", job).assert_refused("cannot be shared");
        } else {
            assert_eq!(services, "j-net", "{kind}");
            let own = shared_by_default(&asking_for("per-replica", job.clone()));
            assert_eq!(own.0, job.render().0, "{kind}");
        }
    }
}

#[test]
fn a_pod_with_its_own_hostname_cannot_share() {
    let mut job = asking_for("shared", sample("kubeflow/JAXJob", "Worker"));
    job.object["spec"]["jaxReplicaSpecs"]["Worker"]["template"]["spec"]["hostname"] = json!("me");
    job.assert_refused("sets its own hostname");
}
