//! The environment of each framework's pods.

use slipway_frameworks::{Options, Stage};
use slipway_resources::status::JobStatus;

use crate::sample::{Objects, UID, assert_env, assert_has, sample, yaml};

#[test]
fn each_pod_learns_its_peers_and_its_own_place() {
    #[rustfmt::skip]
    let cases = [
        ("kubedl/PyTorchJob", "Master Worker=2", "j-master-0", "MASTER_ADDR=localhost MASTER_PORT=23456 RANK=0 WORLD_SIZE=3"),
        ("kubedl/PyTorchJob", "Master Worker=2", "j-worker-1", "MASTER_ADDR=j-master-0 RANK=2 PYTHONUNBUFFERED=1 PET_NNODES"),
        ("kubeflow/PyTorchJob", "Master Worker=2", "j-master-0", "MASTER_ADDR=j-master-0 MASTER_PORT=23456 RANK=0 WORLD_SIZE=3"),
        ("kubeflow/PyTorchJob", "Master Worker=2", "j-worker-1", "PET_MASTER_ADDR=j-master-0 PET_MASTER_PORT=23456 RANK=2 PET_NODE_RANK=2"),
        ("kubeflow/PyTorchJob", "Worker=2", "j-worker-1", "PET_NNODES=2 PET_NPROC_PER_NODE=auto MASTER_ADDR RANK WORLD_SIZE"),
        ("kubedl/XGBoostJob", "Master Worker=2", "j-worker-0", "MASTER_ADDR=j-master-0 MASTER_PORT=9999 RANK=1 WORLD_SIZE=3 WORKER_ADDRS"),
        ("kubeflow/XGBoostJob", "Master Worker=2", "j-master-0", "RANK=0 WORKER_PORT=9999 WORKER_ADDRS=j-worker-0,j-worker-1"),
        ("kubeflow/XGBoostJob", "Master", "j-master-0", "MASTER_ADDR=j-master-0 WORLD_SIZE=1 WORKER_PORT DMLC_TRACKER_URI"),
        ("kubeflow/JAXJob", "Worker=3", "j-worker-2", "COORDINATOR_ADDRESS=j-worker-0 COORDINATOR_PORT=6666 NUM_PROCESSES=3 PROCESS_ID=2"),
        ("kubeflow/PaddleJob", "Worker=2", "j-worker-0", "POD_IP_DUMMY=status.podIP PADDLE_MASTER=$(POD_IP_DUMMY):36543"),
        ("kubeflow/PaddleJob", "Worker=2", "j-worker-1", "PADDLE_MASTER=j-worker-0:36543 PADDLE_JOB_ID=j PADDLE_NNODES=2 PADDLE_TRAINER_NUM"),
        ("kubeflow/PaddleJob", "Master=2 Worker", "j-master-1", "PADDLE_MASTER=j-master-0:36543 PADDLE_SERVER_NUM=1 PADDLE_NNODES=3"),
        ("kubeflow/PaddleJob", "Master=2 Worker", "j-worker-0", "PADDLE_MASTER=j-master-0:36543 PADDLE_TRAINER_NUM=1 POD_IP_DUMMY"),
        ("kubedl/XDLJob", "PS Worker=2", "j-worker-1", "TASK_NAME=worker TASK_INDEX=1"),
        ("kubedl/TFJob", "Worker", "j-worker-0", "TF_CONFIG"),
        ("kubeflow/TFJob", "Worker", "j-worker-0", "TF_CONFIG"),
    ];
    for (kind, roles, pod, expected) in cases {
        assert_env(sample(kind, roles).render().container(pod), expected);
    }
}

#[test]
fn tf_config_lists_the_cluster_in_the_tensorflow_container_only() {
    let containers = "containers: [{name: tensorflow, image: i}, {name: sidecar, image: i}]";
    let cluster =
        "ps: ['j-ps-0.ns.svc:2222'], worker: ['j-worker-0.ns.svc:2222', 'j-worker-1.ns.svc:2222']";
    for (kind, evaluator) in
        [("kubedl/TFJob", ""), ("kubeflow/TFJob", ", evaluator: ['j-evaluator-0.ns.svc:2222']")]
    {
        let objects = sample(kind, "PS Worker=2 Evaluator").pod_spec("Worker", containers).render();
        let expected = format!(
            "{{cluster: {{{cluster}{evaluator}}}, task: {{type: worker, index: 1}}, environment: cloud}}"
        );
        assert_eq!(objects.config("j-worker-1", "TF_CONFIG"), yaml(&expected));
        assert_env(&objects.pod_spec("j-worker-1")["containers"][1], "TF_CONFIG");
    }
    let options = Options { cluster_domain: Some("example".into()), ..Options::default() };
    let objects = Objects(sample("kubeflow/TFJob", "Chief Worker").job().render(&options));
    assert_has(
        &objects.config("j-worker-0", "TF_CONFIG"),
        "cluster: {chief: ['j-chief-0.ns.svc.example:2222']}",
    );
}

#[test]
fn a_dynamic_worker_knows_only_itself_and_the_parameter_servers() {
    let own = "{'1': 'j-worker-1.ns.svc:2222'}";
    let servers = "['j-ps-0.ns.svc:2222', 'j-ps-1.ns.svc:2222']";
    for (roles, role, workers, servers) in [
        ("PS=2 Worker=3", "worker", own, servers),
        ("PS=2 Worker=3", "ps", "{}", servers),
        ("Worker=3", "worker", own, "null"),
    ] {
        let objects = sample("kubeflow/TFJob", roles).spec("enableDynamicWorker: true").render();
        let expected = format!(
            "{{cluster: {{worker: {workers}, ps: {servers}}}, task: {{type: {role}, index: 1}}}}"
        );
        assert_eq!(objects.config(&format!("j-{role}-1"), "TF_CONFIG"), yaml(&expected));
    }
}

#[test]
fn pytorchs_world_counts_processes_where_their_number_is_known() {
    for (processes, world) in [("4", 12), ("gpu", 3)] {
        let job = sample("kubeflow/PyTorchJob", "Master Worker=2")
            .spec(&format!("nprocPerNode: '{processes}'"));
        let expected = format!("WORLD_SIZE={world} PET_NPROC_PER_NODE={processes} PET_NNODES=3");
        assert_env(job.render().container("j-worker-0"), &expected);
    }
}

#[test]
fn pytorch_workers_wait_for_the_masters_record_unless_told_not_to() {
    let job = sample("kubeflow/PyTorchJob", "Master Worker")
        .pod_spec("Worker", "initContainers: [{name: own, image: i}]");
    let objects = job.render();
    assert_has(
        objects.pod_spec("j-worker-0"),
        "initContainers: [{name: own}, {name: init-pytorch, image: 'alpine:3.10'}]",
    );
    assert_has(objects.pod_spec("j-master-0"), "initContainers: null");
    assert_has(&objects.get("Service", "j-master-0")["spec"], "publishNotReadyAddresses: null");

    let never = Options { wait_tries: 0, ..Options::default() };
    for objects in [
        Objects(job.job().render(&never)),
        job.annotate("slipway.dev/wait-for-master", "false").render(),
    ] {
        assert_has(objects.pod_spec("j-worker-0"), "initContainers: [{name: own}]");
        assert_has(&objects.get("Service", "j-master-0")["spec"], "publishNotReadyAddresses: true");
    }
}

#[test]
fn an_elastic_policy_becomes_torchruns_settings() {
    #[rustfmt::skip]
    let cases = [
        ("", "PET_NNODES=2:2 PET_RDZV_ENDPOINT=j-worker-0:23456 PET_RDZV_BACKEND=c10d PET_RDZV_ID PET_MAX_RESTARTS"),
        ("minReplicas: 1, maxReplicas: 5, rdzvConf: [], standalone: false", "PET_NNODES=1:5 PET_RDZV_CONF PET_STANDALONE"),
        ("maxReplicas: 3, standalone: true, nProcPerNode: 4", "PET_NNODES=3:3 PET_STANDALONE=1 PET_NPROC_PER_NODE=4"),
        ("rdzvBackend: etcd, rdzvHost: h, rdzvPort: 7, rdzvId: x", "PET_RDZV_BACKEND=etcd PET_RDZV_ENDPOINT=h:7 PET_RDZV_ID=x"),
        ("maxRestarts: 0, rdzvConf: [{key: a, value: b}, {key: c, value: d}]", "PET_MAX_RESTARTS=0 PET_RDZV_CONF=a=b,c=d"),
    ];
    for (policy, expected) in cases {
        let objects = sample("kubeflow/PyTorchJob", "Worker=2")
            .spec(&format!("elasticPolicy: {{{policy}}}"))
            .render();
        assert_env(objects.container("j-worker-1"), expected);
        assert_eq!(objects.names("HorizontalPodAutoscaler"), "");
    }
}

#[test]
fn elastic_metrics_get_an_autoscaler_while_the_job_is_active() {
    let policy = "minReplicas: 1, maxReplicas: 5, \
        metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 80}}}]";
    let job =
        sample("kubeflow/PyTorchJob", "Worker=2").spec(&format!("elasticPolicy: {{{policy}}}"));
    let target = "scaleTargetRef: {apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: j}";
    let expected = format!("apiVersion: autoscaling/v2, spec: {{{target}, {policy}}}");
    assert_has(job.render().get("HorizontalPodAutoscaler", "j"), &expected);
    assert!(Objects::at(&job.job(), Stage::Idle, 0, &Options::default()).0.is_empty());
}

#[test]
fn xdl_gets_every_role_and_a_zookeeper_path_of_its_own() {
    for address in ["zfs://zk:2181", "zfs://zk:2181/"] {
        let env = format!("env: [{{name: ZK_ADDR, value: '{address}'}}]");
        let objects = sample("kubedl/XDLJob", "PS Scheduler Worker").container("PS", &env).render();
        assert_env(objects.container("j-ps-0"), &format!("ZK_ADDR=zfs://zk:2181/{UID}"));
        let expected = "{task: {type: ps, index: 0}, \
            cluster: {ps: ['j-ps-0:2222'], scheduler: ['j-scheduler-0:2222'], worker: ['j-worker-0:2222']}}";
        assert_eq!(objects.config("j-ps-0", "XDL_CONFIG"), yaml(expected));
    }
}

#[test]
fn mars_workers_learn_their_resources_and_are_not_listed() {
    let objects = sample("kubedl/MarsJob", "Scheduler WebService Worker")
        .container("Worker", "resources: {requests: {cpu: 1500m, memory: 2Gi}}")
        .container("Scheduler", "resources: {limits: {cpu: 3}}")
        .render();
    assert_env(
        objects.container("j-worker-0"),
        "MARS_CPU_TOTAL=2 MARS_MEMORY_TOTAL=2147483648 MARS_CPU_USE_PROCESS_STAT=1 \
         MARS_MEM_USE_CGROUP_STAT=1 MARS_BIND_PORT=11111 MARS_K8S_GROUP_LABELS=job-name \
         MARS_CONTAINER_IP=status.podIP MARS_K8S_POD_NAME=metadata.name \
         MARS_K8S_POD_NAMESPACE=metadata.namespace \
         MARS_PLASMA_DIRS=/dev/shm MARS_LOCK_FREE_FILEIO=1",
    );
    assert_env(objects.container("j-scheduler-0"), "MARS_CPU_TOTAL=3 MARS_MEMORY_TOTAL=0");
    let expected = "{cluster: {scheduler: ['j-scheduler-0.ns.svc:11111'], webservice: ['j-webservice-0.ns.svc:11111']}, \
        task: {type: worker, index: 0, resources: {cpu_procs: 2, phy_mem: 2147483648}}}";
    assert_eq!(objects.config("j-worker-0", "MARS_CLUSTER_DETAIL"), yaml(expected));
    assert_has(&objects.config("j-scheduler-0", "MARS_CLUSTER_DETAIL"), "task: {resources: null}");
}

#[test]
fn mars_memory_tuning_gives_workers_their_volumes() {
    #[rustfmt::skip]
    let cases = [
        ("", "MARS_PLASMA_DIRS=/dev/shm MARS_LOCK_FREE_FILEIO=1 MARS_CACHE_MEM_SIZE", "null", "null"),
        ("spillDirs: [/a, /b], lockFreeFileIO: false", "MARS_SPILL_DIRS=/a:/b MARS_LOCK_FREE_FILEIO=0",
         "[{name: mars-empty-dir-0}, {name: mars-empty-dir-1}]", "[{mountPath: /a}, {mountPath: /b}]"),
        ("workerCachePercentage: 150", "MARS_CACHE_MEM_SIZE=1000",
         "[{name: mars-shared-cache, emptyDir: {medium: Memory, sizeLimit: '1000'}}]", "[{mountPath: /dev/shm}]"),
        ("workerCachePercentage: 50, workerCacheSize: '300', plasmaStore: /p", "MARS_CACHE_MEM_SIZE=300",
         "[{emptyDir: {sizeLimit: '300'}}]", "[{name: mars-shared-cache, mountPath: /p}]"),
    ];
    for (policy, env, volumes, mounts) in cases {
        let objects = sample("kubedl/MarsJob", "Scheduler Worker")
            .spec(&format!("workerMemoryTuningPolicy: {{{policy}}}"))
            .container("Worker", "resources: {limits: {memory: 1k}}")
            .render();
        assert_env(objects.container("j-worker-0"), env);
        assert_has(
            objects.pod_spec("j-worker-0"),
            &format!("volumes: {volumes}, containers: [{{volumeMounts: {mounts}}}]"),
        );
        assert_env(objects.container("j-scheduler-0"), "MARS_PLASMA_DIRS");
    }
}

#[test]
fn a_mars_web_host_gets_an_ingress_and_an_address_in_status() {
    let job = sample("kubedl/MarsJob", "Scheduler WebService");
    assert_eq!(job.render().names("Ingress"), "");
    let job = job.spec("webHost: mars.example");
    let route = "pathType: ImplementationSpecific, backend: {service: {name: j-webservice-0, port: {number: 11111}}}";
    let paths = format!(
        "{{path: '/mars/ns/j-webservice-0/(.*)', {route}}}, {{path: /mars/ns/j-webservice-0, {route}}}"
    );
    let objects = job.render();
    let ingress = objects.get("Ingress", "j-webservice-0");
    assert_has(
        &ingress["spec"],
        &format!("rules: [{{host: mars.example, http: {{paths: [{paths}]}}}}]"),
    );
    assert_has(
        &ingress["metadata"],
        "annotations: {nginx.ingress.kubernetes.io/rewrite-target: /$1}",
    );
    let mut status = JobStatus::default();
    job.job().describe_extras(&[], &mut status);
    assert_eq!(status.web_service_addresses, ["mars.example/mars/ns/j-webservice-0"]);
}
