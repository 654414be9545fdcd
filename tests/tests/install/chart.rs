//! What the chart renders. `slow::helm` runs it.

use serde_json::{Value, json};
use slipway_tests::{Private, Shape, run};

use crate::tools::{CHART, SERVICES, items, render, tool};

const EVERYTHING: &str = "namespaces={default},training.dedicated={PyTorchJob},nats.replicas=3,\
    networkPolicy.enabled=true,networkPolicy.scrapers[0].ipBlock.cidr=192.0.2.0/24,\
    ingress.enabled=true,ingress.host=slipway.example.com,ingress.tlsSecret=tls,\
    monitoring.serviceMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true,\
    monitoring.labels.team=a,webhook.certManager.enabled=true,disableIstioSidecar=true,\
    builder.registry=registry.example.com,builder.registrySecret=push,\
    training.settings.gang-scheduler-name=volcano,training.settings.wait-tries=1000000,\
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
    let is_bound =
        |role: &&Value| role["metadata"]["labels"]["app.kubernetes.io/component"].is_string();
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
    assert_eq!(crds.len(), slipway_resources::crds().len());
    let claims = of_kind(&objects, "StatefulSet").map(|it| &it["spec"]["volumeClaimTemplates"][0]);
    for kept in claims.chain(crds) {
        let annotations = &kept["metadata"]["annotations"];
        assert_eq!(annotations["helm.sh/resource-policy"], "keep");
        assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
    }
    let mut ports = of_kind(&objects, "Service").flat_map(|it| items(&it["spec"]["ports"]));
    assert!(ports.all(|port| port["appProtocol"].is_string()));
}

#[tokio::test]
async fn the_schema_names_a_mistyped_value() {
    for (value, named) in [
        ("trainig.replicas=1", "trainig"),
        ("server.replica=1", "replica"),
        ("training.kubeflow.TFJbo=false", "TFJbo"),
        ("nats.replicas=2", "replicas"),
        ("ingress.enabled=true", "ingress.host"),
    ] {
        let refused = run(tool("helm", &["template", CHART, "--set", value]).await, "").await;
        assert!(refused.code != Some(0) && refused.stderr.contains(named), "{refused:?}");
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
    for object in &objects {
        let is_admissions_list =
            object["metadata"]["name"] == "slipway-admission" && object["kind"] == "ClusterRole";
        assert!(is_admissions_list || !object.to_string().contains("mpijobs"), "{object}");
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
               postgres.external.secret=db,postgres.external.key=uri,postgres.external.caSecret=ca";
    let objects = render(own).await;
    assert_eq!(of_kind(&objects, "StatefulSet").count(), 0);
    assert!(!json!(objects).to_string().contains("slipway-passwords"));
    let status = |name| variable(&objects, "slipway-status", name);
    assert_eq!(
        status("SLIPWAY_DATABASE_URL")["valueFrom"]["secretKeyRef"],
        json!({"name": "db", "key": "uri"})
    );
    assert_eq!(status("PGSSLMODE")["value"], "verify-full");
    assert_eq!(status("SLIPWAY_NATS_CA")["value"], "/etc/slipway/nats/ca.crt");
}
