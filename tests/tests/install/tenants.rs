//! The page on adding a tenant, followed command by command.

use slipway_tests::bento::{FileServer, Root, Sample};
use slipway_tests::{Cluster, unique_name};

use crate::inbox::Inbox;
use crate::manual::{commands, sections, shell};

const PAGE: &str = "tenants.md";

/// Run as the tenant, before the page removes it.
const QUESTIONS: &str = r#"
kubectl auth whoami | grep "system:serviceaccount:$TEAM:member"
kubectl config view -o jsonpath='{.users[*].name}' | grep -x member
echo "uid=$(kubectl get pytorchjobs.kubeflow.org/hello -o jsonpath='{.metadata.uid}')"
until slipway history --queue $TEAM | grep 'hello.*Succeeded'; do sleep 1; done
kubectl wait notification/outcomes --for=jsonpath='{.status.delivered}'=2 --timeout=2m
refused() { if "$@" 2>&1; then echo "allowed: $*"; exit 1; fi; }
refused slipway history -n default
refused kubectl auth can-i update queues.slipway.dev
refused kubectl auth can-i update pytorchjobs.kubeflow.org --subresource=status
"#;

#[tokio::test]
async fn a_tenant_that_is_added_as_the_page_says_trains_builds_and_hears_of_it() {
    let (cluster, directory) = (Cluster::shared().await, tempfile::tempdir().unwrap());
    cluster.provide_root(&Root::BUILDAH).await;
    let (file_server, (inbox, hook)) = (FileServer::start(&cluster), Inbox::listen(&cluster).await);
    let bento = file_server.put("iris", &Sample::new("v1").tar());

    let mut steps = Vec::from_iter(sections(PAGE).iter().map(|(title, _)| commands(PAGE, title)));
    steps.insert(steps.len() - 1, QUESTIONS.to_owned());
    let script =
        format!("TEAM={} HOOK_URL={hook} BENTO_URL='{bento}'\n{}", unique_name(), steps.concat());
    let printed = shell(&cluster, directory.path(), &script).await.success();
    inbox.hears_of(printed.lines().find_map(|line| line.strip_prefix("uid=")).unwrap()).await;
}
