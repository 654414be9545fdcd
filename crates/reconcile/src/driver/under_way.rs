//! Tells admission which objects have a pass under way. Such a pass may yet create pods for a job
//! that has been deleted, so the job must keep its quota until the pass is over.

use std::sync::{Arc, Weak};

use kube::core::ApiResource;
use parking_lot::Mutex;
use slipway_messages::internal::PassQuery;
use slipway_runtime::Context;

use crate::Meta;

#[derive(Default)]
pub(super) struct UnderWay(Mutex<Vec<Weak<Meta>>>);

impl UnderWay {
    /// The pass counts until the result is dropped. One over an object that is being deleted never
    /// does, since it runs no more work.
    pub fn begin(&self, object: &Meta) -> Option<Arc<Meta>> {
        let object = (!object.deleting).then(|| Arc::new(object.clone()))?;
        let mut passes = self.0.lock();
        passes.retain(|it| it.strong_count() > 0);
        passes.push(Arc::downgrade(&object));
        Some(object)
    }

    pub async fn answer_queries(&self, context: &Context, resource: &ApiResource) {
        let ApiResource { api_version, kind, .. } = resource;
        let subject = PassQuery::subject_of(context.cluster_name(), api_version, kind);
        let answer = |query: PassQuery| self.includes(&query.uid);
        if let Err(error) = context.bus().answer(subject, answer).await {
            tracing::warn!(kind, %error, "cannot tell admission which passes are under way");
        }
    }

    fn includes(&self, uid: &str) -> bool {
        let passes = self.0.lock();
        passes.iter().filter_map(Weak::upgrade).any(|it| it.uid == uid || it.is_owned_by(uid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Owner;

    #[test]
    fn a_pass_counts_for_its_object_and_its_owner_until_it_ends() {
        let passes = UnderWay::default();
        let counted = || ["cluster", "job", "other"].map(|uid| passes.includes(uid));
        let owner = Some(Owner { uid: "job".into(), ..Owner::default() });
        let cluster = Meta { uid: "cluster".into(), owner, ..Meta::default() };

        let pass = passes.begin(&cluster);
        assert_eq!(counted(), [true, true, false]);
        drop(pass);
        assert_eq!(counted(), [false; 3]);
        let _pass = passes.begin(&Meta { deleting: true, ..cluster });
        assert_eq!(counted(), [false; 3]);
    }
}
