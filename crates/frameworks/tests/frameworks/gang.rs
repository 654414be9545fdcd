//! PodGroups, for each scheduler.

use slipway_frameworks::{Options, Stage};

use crate::sample::{Objects, Sample, assert_has, sample};

fn under(scheduler: &str) -> Options {
    Options { gang_scheduler: Some(scheduler.to_owned()), ..Options::default() }
}

/// A master that asks for one core, and three workers that are limited to two.
fn pytorch(group: &str) -> Sample {
    sample(&format!("{group}/PyTorchJob"), "Master Worker=3")
        .container("Master", "resources: {requests: {cpu: 1}}")
        .container("Worker", "resources: {limits: {cpu: 2}}")
}

#[test]
fn a_kubeflow_job_is_one_gang() {
    #[rustfmt::skip]
    let cases = [
        ("volcano", "", "minMember: 4, minResources: {cpu: '7'}, queue: default"),
        ("volcano", "minAvailable: 2, queue: q, priorityClass: p", "minMember: 2, minResources: {cpu: '3'}, queue: q, priorityClassName: p"),
        ("plugins", "minResources: {cpu: '9'}, scheduleTimeoutSeconds: 5", "minMember: 4, minResources: {cpu: '9'}, scheduleTimeoutSeconds: 5, queue: null"),
    ];
    for (scheduler, policy, expected) in cases {
        let job = pytorch("kubeflow")
            .spec(&format!("runPolicy: {{schedulingPolicy: {{{policy}}}}}"))
            .job();
        assert_has(&Objects(job.render(&under(scheduler))).get("PodGroup", "j")["spec"], expected);
        assert_eq!(Objects::at(&job, Stage::Idle, 0, &under(scheduler)).names("PodGroup"), "");
    }
    assert_eq!(pytorch("kubeflow").render().names("PodGroup"), "");
}

#[test]
fn pods_join_their_group_as_each_scheduler_expects() {
    #[rustfmt::skip]
    let cases = [
        ("kubeflow", "volcano", "j", "scheduling.volcano.sh/v1beta1",
         "metadata: {annotations: {scheduling.k8s.io/group-name: j, volcano.sh/task-spec: worker}}, spec: {schedulerName: volcano}"),
        ("kubeflow", "plugins", "j", "scheduling.x-k8s.io/v1alpha1",
         "metadata: {labels: {scheduling.x-k8s.io/pod-group: j}}, spec: {schedulerName: plugins}"),
        ("kubedl", "volcano", "j-worker", "scheduling.volcano.sh/v1beta1",
         "metadata: {annotations: {scheduling.k8s.io/group-name: j-worker}}, spec: {schedulerName: volcano}"),
        ("kubedl", "kube-coscheduler", "j-worker", "scheduling.sigs.k8s.io/v1alpha1",
         "metadata: {labels: {pod-group.scheduling.sigs.k8s.io: j-worker, pod-group.scheduling.sigs.k8s.io/name: j-worker, \
          pod-group.scheduling.sigs.k8s.io/min-available: '3'}}"),
    ];
    for (group, scheduler, name, api_version, pod) in cases {
        let job = pytorch(group).pod_spec("Master", "schedulerName: mine").job();
        let objects = Objects(job.render(&under(scheduler)));
        assert_eq!(objects.get("PodGroup", name)["apiVersion"], api_version);
        assert_has(objects.get("Pod", "j-worker-2"), pod);
        assert_has(objects.pod_spec("j-master-0"), "schedulerName: mine");
    }
}

#[test]
fn roles_that_start_in_turn_never_share_a_gang() {
    let job = pytorch("kubedl").spec("schedulingPolicy: {queue: q, priorityClassName: p}").job();
    let objects = Objects(job.render(&under("volcano")));
    assert_eq!(objects.names("PodGroup"), "j-master j-worker");
    let group = objects.get("PodGroup", "j-worker");
    assert_has(&group["metadata"]["labels"], "kubedl.io/gang-job-name: j, replica-type: worker");
    assert_has(
        &group["spec"],
        "minMember: 3, minResources: {cpu: '6'}, queue: q, priorityClassName: p",
    );

    let mpi = sample("kubeflow/MPIJob", "Launcher Worker=2").annotate("a", "b").job();
    let objects = Objects(mpi.render(&under("volcano")));
    assert_has(
        objects.get("PodGroup", "j"),
        "metadata: {annotations: {a: b}}, spec: {minMember: 2}",
    );
}
