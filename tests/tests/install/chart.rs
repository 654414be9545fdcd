//! What the chart renders. `slow::helm` runs it.

use serde_json::{Value, json};
use slipway_tests::{Private, Shape, run};

use crate::tools::{CHART, SERVICES, items, render, repository, tool};

const EVERYTHING: &str = "namespaces={default},training.dedicated={PyTorchJob},nats.replicas=3,\
    networkPolicy.enabled=true,networkPolicy.scrapers[0].ipBlock.cidr=192.0.2.0/24,\
    ingress.enabled=true,ingress.host=slipway.example.com,ingress.tlsSecret=tls,\
    monitoring.serviceMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true,\
    monitoring.labels.team=a,webhook.certManager.enabled=true,disableIstioSidecar=true,\
    builder.registry=registry.example.com,builder.registrySecret=push,\
    training.settings.gang-scheduler-name=volcano,training.settings.wait-tries=1000000,\
    builder.buildNamespace=kube-public,builder.scratch.className=fast,\
    commonLabels.owner=ml,nats.priorityClassName=stores,postgres.priorityClassName=stores,\
    defaults.topologySpreadConstraints[0].maxSkew=1,\
    defaults.topologySpreadConstraints[0].topologyKey=zone,\
    defaults.topologySpreadConstraints[0].whenUnsatisfiable=DoNotSchedule,\
    defaults.podLabels.team=a,defaults.tolerations[0].operator=Exists,image.pullSecrets={pull}";

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn variable<'a>(objects: &'a [Value], deployment: &str, name: &str) -> &'a Value {
    let deployment = of_kind(objects, "Deployment").find(|it| it["metadata"]["name"] == deployment);
    let variables = items(&deployment.unwrap()["spec"]["template"]["spec"]["containers"][0]["env"]);
    variables.iter().find(|variable| variable["name"] == name).unwrap_or(&Value::Null)
}

fn rules<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    let is_bound = move |role: &&Value| {
        objects.iter().any(|it| {
            it["roleRef"]["kind"] == kind && it["roleRef"]["name"] == role["metadata"]["name"]
        })
    };
    of_kind(objects, kind).filter(is_bound).flat_map(|role| items(&role["rules"]))
}

#[tokio::test]
async fn it_renders_the_same_each_time_and_keeps_crds_and_volumes_from_pruning() {
    let objects = render("").await;
    assert_eq!(objects, render("").await);
    assert_eq!(of_kind(&objects, "Deployment").count(), SERVICES.len());
    assert!(
        of_kind(&objects, "Secret").all(|it| it["data"].is_null() && it["stringData"].is_null())
    );

    let crds: Vec<_> = of_kind(&objects, "CustomResourceDefinition").collect();
    assert_eq!(crds.len(), slipway_kinds::crds().len());
    let claims = of_kind(&objects, "StatefulSet").map(|it| &it["spec"]["volumeClaimTemplates"][0]);
    for kept in claims.chain(of_kind(&objects, "PersistentVolumeClaim")).chain(crds) {
        let annotations = &kept["metadata"]["annotations"];
        assert_eq!(annotations["helm.sh/resource-policy"], "keep");
        assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
    }
    let mut ports = of_kind(&objects, "Service").flat_map(|it| items(&it["spec"]["ports"]));
    assert!(ports.all(|port| port["appProtocol"].is_string()));
}

#[tokio::test]
async fn a_bad_value_is_refused_by_name() {
    for (value, named) in [
        ("trainig.replicas=1", "trainig"),
        ("server.replica=1", "replica"),
        ("training.kubeflow.TFJbo=false", "TFJbo"),
        ("nats.replicas=2", "replicas"),
        ("ingress.enabled=true", "ingress.host"),
        ("ingress.enabled=true,ingress.host=example.com", "ingress.tlsSecret"),
        ("training.settings.wait-trys=1", "training.settings.wait-trys"),
        ("server.settings.wait-tries=1", "server.settings.wait-tries"),
        ("defaults.settings.log-levle=debug", "defaults.settings.log-levle"),
        ("postgres.backup.keep=0", "keep"),
        (r"commonLabels.app\.kubernetes\.io/component=a", "app.kubernetes.io/component"),
        ("nats.external.credsSecret=login", "nats.external.secret"),
        ("builder.buildNamespace=own", "builder.buildNamespace"),
        ("builder.settings.build-namespace=own", "builder.buildNamespace"),
        ("builder.scratch.size=1.5Gi", "scratch"),
    ] {
        let refused =
            run(tool("helm", &["template", CHART, "-n=own", "--set", value]).await, "").await;
        assert!(refused.code != Some(0) && refused.stderr.contains(named), "{refused:?}");
    }
}

#[tokio::test]
async fn a_copy_of_its_directory_renders_the_same() {
    let (elsewhere, mut copy) = (tempfile::tempdir().unwrap(), std::process::Command::new("cp"));
    copy.arg("-r").arg(repository(CHART)).arg(elsewhere.path());
    run(copy, "").await.success();
    let rendered = async |chart| run(tool("helm", &["template", chart]).await, "").await.success();
    let copied = elsewhere.path().join("slipway");
    assert!(rendered(copied.to_str().unwrap()).await == rendered(CHART).await);
}

#[tokio::test]
async fn an_ingress_may_leave_tls_to_what_stands_in_front_of_it() {
    let objects =
        render("ingress.enabled=true,ingress.host=example.com,ingress.externalTLS=true").await;
    assert!(of_kind(&objects, "Ingress").next().unwrap()["spec"]["tls"].is_null());
}

#[tokio::test]
async fn labels_and_placement_reach_every_pod_and_no_selector() {
    let objects = render(EVERYTHING).await;
    for object in &objects {
        let (name, spec) = (&object["metadata"]["name"], &object["spec"]);
        assert_eq!(object["metadata"]["labels"]["owner"], "ml", "{name}");
        // These cannot be changed later.
        assert!(
            !json!([spec["selector"], spec["volumeClaimTemplates"]]).to_string().contains("owner")
        );
        let Some(pod) = spec.get("template").or(spec.pointer("/jobTemplate/spec/template")) else {
            continue;
        };
        assert_eq!(pod["metadata"]["labels"]["owner"], "ml", "{name}");
        let is_for_a_store = object["kind"] == "StatefulSet" || object["kind"] == "CronJob";
        assert_eq!(pod["spec"]["priorityClassName"] == "stores", is_for_a_store, "{name}");
        if object["kind"] == "Deployment" {
            let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule", "labelSelector": spec["selector"]});
            assert_eq!(pod["spec"]["topologySpreadConstraints"], json!([spread]));
        }
    }
}

#[tokio::test]
async fn every_image_has_an_exact_version() {
    let objects = json!(render("").await).to_string();
    let images = objects.split(r#""image":""#).skip(1).map(|rest| rest.split_once('"').unwrap().0);
    let images = std::collections::BTreeSet::from_iter(images);
    assert!(images.len() == 3 && images.iter().all(|image| image.contains('.')), "{images:?}");
}

#[tokio::test]
async fn the_builders_scratch_is_capped_and_requested() {
    let objects =
        render("builder.scratch.size=30Gi,builder.buildSecurityContext.runAsUser=1000").await;
    let builder = |name| &variable(&objects, "slipway-builder", name)["value"];
    assert_eq!(builder("SLIPWAY_MAX_SCRATCH_SIZE"), "30Gi");
    assert_eq!(builder("SLIPWAY_BUILD_SECURITY_CONTEXT"), r#"{"runAsUser":1000}"#);
    for deployment in of_kind(&objects, "Deployment") {
        let pod = &deployment["spec"]["template"]["spec"];
        let requests = &pod["containers"][0]["resources"]["requests"];
        let room =
            json!([requests["ephemeral-storage"], pod["volumes"][0]["emptyDir"]["sizeLimit"]]);
        let is_builder = deployment["metadata"]["name"] == "slipway-builder";
        assert_eq!(room, if is_builder { json!(["30Gi", "31Gi"]) } else { json!([null, null]) });
    }
}

#[tokio::test]
async fn kubernetes_accepts_it_with_every_option_on() {
    let (objects, cluster) = tokio::join!(render(EVERYTHING), Private::start(Shape::ApiOnly));
    let restricted = "pod-security.kubernetes.io/warn=restricted";
    cluster.kubectl(&["label", "namespace/default", restricted]).await.success();
    let is_built_in = |object: &&Value| {
        !["cert-manager.io/v1", "monitoring.coreos.com/v1"]
            .map(Value::from)
            .contains(&object["apiVersion"])
    };
    let built_in: Vec<_> = objects.iter().filter(is_built_in).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": built_in});
    let apply = ["apply", "--server-side", "--warnings-as-errors", "-f", "-"];
    run(cluster.command(cluster.access.kubectl(), &apply), &list.to_string()).await.success();

    let pytorch = |name| &variable(&objects, "slipway-training-pytorchjob", name)["value"];
    assert_eq!(pytorch("SLIPWAY_KINDS"), "pytorchjobs.training.kubedl.io,pytorchjobs.kubeflow.org");
    assert_eq!(pytorch("SLIPWAY_WAIT_TRIES"), "1000000");
    assert_eq!(pytorch("SLIPWAY_DISABLE_ISTIO_SIDECAR"), "true");
    assert!(
        !variable(&objects, "slipway-training", "SLIPWAY_KINDS").to_string().contains("pytorch")
    );
    let gangs = variable(&objects, "slipway-admission", "SLIPWAY_GANG_SCHEDULER_NAME");
    assert_eq!(gangs["value"], "volcano");
    for namespaced in ["pods", "secrets", "tfjobs"].map(Value::from) {
        assert!(
            rules(&objects, "ClusterRole").all(|it| !items(&it["resources"]).contains(&namespaced))
        );
    }
}

#[tokio::test]
async fn a_kind_that_is_off_gets_no_crd_no_webhook_and_no_right_to_write() {
    let objects = render("training.kubeflow.MPIJob=false,training.kubedl.MPIJob=false").await;
    let training =
        of_kind(&objects, "ClusterRole").find(|it| it["metadata"]["name"] == "slipway-training");
    assert!(!training.unwrap().to_string().contains("pods/exec"));
    // Jobs of such a kind may still hold quota, and other work may come after them.
    let reads = ["get", "list", "watch"].map(Value::from);
    for object in objects.iter().filter(|it| it.to_string().contains("mpijobs")) {
        assert_eq!(object["kind"], "ClusterRole", "{object}");
        assert!(
            object["metadata"]["labels"]["app.kubernetes.io/component"].is_string(),
            "{object}"
        );
        for rule in items(&object["rules"]).iter().filter(|it| it.to_string().contains("mpijobs")) {
            assert!(items(&rule["verbs"]).iter().all(|verb| reads.contains(verb)), "{rule}");
        }
    }
}

#[tokio::test]
async fn an_observer_may_write_only_to_slipways_own_objects() {
    let objects = render("observe=true").await;
    assert_eq!(variable(&objects, "slipway-training", "SLIPWAY_OBSERVE")["value"], "true");
    assert_eq!(of_kind(&objects, "ValidatingWebhookConfiguration").count(), 0);
    assert!(
        of_kind(&objects, "CustomResourceDefinition")
            .all(|it| it["spec"]["group"] == "slipway.dev")
    );
    let harmless =
        ["slipway.dev", "authentication.k8s.io", "authorization.k8s.io"].map(Value::from);
    let reads = ["get", "list", "watch"].map(Value::from);
    for rule in rules(&objects, "ClusterRole").filter(|it| !harmless.contains(&it["apiGroups"][0]))
    {
        assert!(items(&rule["verbs"]).iter().all(|verb| reads.contains(verb)), "{rule}");
    }
}

#[tokio::test]
async fn a_teams_own_stores_replace_the_bundled_ones() {
    let own = "nats.external.secret=bus,nats.external.caSecret=ca,\
               nats.external.credsSecret=login,nats.external.publicCertSecret=identity,\
               postgres.external.secret=db,postgres.external.key=uri,postgres.external.caSecret=ca";
    let objects = render(own).await;
    for kind in ["StatefulSet", "CronJob", "PersistentVolumeClaim"] {
        assert_eq!(of_kind(&objects, kind).count(), 0);
    }
    assert!(!json!(objects).to_string().contains("slipway-passwords"));
    let status = |name| variable(&objects, "slipway-status", name);
    assert_eq!(
        status("SLIPWAY_DATABASE_URL")["valueFrom"]["secretKeyRef"],
        json!({"name": "db", "key": "uri"})
    );
    assert_eq!(status("PGSSLMODE")["value"], "verify-full");
    assert_eq!(status("SLIPWAY_NATS_CA")["value"], "/etc/slipway/nats/ca.crt");
    let pod = &of_kind(&objects, "Deployment").next().unwrap()["spec"]["template"]["spec"];
    for (name, secret, key) in [
        ("SLIPWAY_NATS_CREDS", "login", "user.creds"),
        ("SLIPWAY_NATS_PUBLIC_CERT", "identity", "tls.crt"),
        ("SLIPWAY_NATS_PUBLIC_KEY", "identity", "tls.key"),
    ] {
        let volume = items(&pod["volumes"]).iter().find(|it| it["secret"]["secretName"] == secret);
        let mut mounts = items(&pod["containers"][0]["volumeMounts"]).iter();
        let mount = mounts.find(|it| it["name"] == volume.unwrap()["name"]).unwrap();
        assert_eq!(
            status(name)["value"],
            format!("{}/{key}", mount["mountPath"].as_str().unwrap())
        );
    }
    assert!(status("SLIPWAY_NATS_CERT").is_null() && status("SLIPWAY_NATS_PUBLIC_CREDS").is_null());
}
