//! Who reports: the pod that a token is bound to, and that pod's owner.

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewStatus};
use k8s_openapi::api::core::v1::Pod;
use kube::core::ApiResource;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_frameworks::trainer::progress;
use slipway_reconcile::{Key, Kube, RawObject};

use super::refusal::Refusal;

/// The UID of the controller of the token's pod, which must be in the job's namespace.
///
/// The audience alone proves nothing, since any pod may ask for a token with any audience.
pub async fn owner_of_pod(kube: &Kube, job: &Key, token: &str) -> Result<String, Refusal> {
    let audience = progress::audience(&job.namespace, &job.name);
    let review = json!({"spec": {"token": token, "audiences": [audience]}});
    let reviews = ApiResource::erase::<TokenReview>(&());
    let review: TokenReview = kube.objects(&reviews, "").create(&review).await?;
    let (name, uid) = bound_pod(review.status.unwrap_or_default(), &audience)?;

    let pods = ApiResource::erase::<Pod>(&());
    let pods = kube.objects(&pods, &job.namespace);
    let pod = pods.get::<RawObject<IgnoredAny, IgnoredAny>>(&name).await?.map(|pod| pod.meta());
    let owner = pod.filter(|pod| pod.uid == uid).and_then(|pod| pod.owner);
    Ok(owner.ok_or(Refusal::NotItsPod)?.uid)
}

/// The name and UID of the pod.
fn bound_pod(review: TokenReviewStatus, audience: &str) -> Result<(String, String), Refusal> {
    // An authenticator that knows nothing of audiences answers without ours.
    let has_audience = review.audiences.iter().flatten().any(|it| it == audience);
    if review.authenticated != Some(true) || !has_audience {
        return Err(Refusal::BadToken);
    }
    let mut extra = review.user.and_then(|user| user.extra).unwrap_or_default();
    let mut claim = |name| extra.remove(&format!("authentication.kubernetes.io/{name}"))?.pop();
    claim("pod-name").zip(claim("pod-uid")).ok_or(Refusal::NotItsPod)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_needs_the_audience_and_a_pod() {
        let pod = json!({"extra": {
            "authentication.kubernetes.io/pod-name": ["a"],
            "authentication.kubernetes.io/pod-uid": ["1"],
        }});
        let judge = |authenticated, audiences: &[&str], user: &serde_json::Value| {
            let status =
                json!({"authenticated": authenticated, "audiences": audiences, "user": user});
            bound_pod(serde_json::from_value(status).unwrap(), "ours")
        };
        assert_eq!(judge(true, &["ours"], &pod), Ok(("a".to_owned(), "1".to_owned())));
        assert_eq!(judge(false, &["ours"], &pod), Err(Refusal::BadToken));
        assert_eq!(judge(true, &[], &pod), Err(Refusal::BadToken));
        assert_eq!(judge(true, &["ours"], &json!({})), Err(Refusal::NotItsPod));
    }
}
