//! Lists a kind and then watches it, forever.
//!
//! kube's watcher exposes neither a list's version nor that a watch has started again, and a cache
//! needs both.

use std::pin::pin;
use std::time::Duration;

use futures::{AsyncReadExt, StreamExt};
use kube::api::{ListParams, WatchParams};
use kube::core::{ApiResource, ObjectList, Request, WatchEvent};
use slipway_runtime::Backoff;
use tokio::time::timeout;

use crate::api::{ApiError, Kube};
use crate::namespaces;
use crate::object::{Key, RawObject, View};

const PAGE_SIZE: u32 = 250;
/// A longer page is dropped, and asked for again with fewer objects.
const PAGE_BYTES: u64 = 16 << 20;
/// Longer than the API server gives a request.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(70);
/// A watch that has been open for this long counts as working, even with no event.
const ESTABLISHED_AFTER: Duration = Duration::from_secs(1);
/// The API server ends a watch sooner, so one that is silent for this long has a dead connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);

type Raw<T> = RawObject<<T as View>::Spec, <T as View>::Status>;

pub enum WatchStep<T> {
    /// A list begins, and any earlier one that did not complete is discarded.
    Listing,
    Found(Key, T),
    /// The list was complete at this version.
    Listed(u64),
    Watching,
    Changed(Key, T),
    Deleted(Key, T),
    /// Every change up to this version has been delivered.
    Reached(u64),
    Failed(ApiError),
}

pub struct Watch<'a> {
    pub kube: &'a Kube,
    pub resource: &'a ApiResource,
    /// Empty for the whole cluster.
    pub namespace: &'a str,
    pub labels: &'a str,
    pub fields: &'a str,
}

impl Watch<'_> {
    /// Resumes from `version`, or lists if there is none or it is too old. `version` is kept current.
    pub async fn run<T: View>(
        &self,
        version: &mut Option<String>,
        mut notify: impl FnMut(WatchStep<T>),
    ) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        loop {
            let result = match version {
                None => self.list(&mut notify).await.map(|listed| *version = Some(listed)),
                Some(version) => self.watch(version, &mut backoff, &mut notify).await,
            };
            let Err(error) = result else { continue };
            // Deleting a namespace deletes our role bindings in it, and all of its objects.
            if error.code() == Some(403) && self.is_namespace_gone().await {
                *version = None;
                notify(WatchStep::Listing);
                notify(WatchStep::Listed(0));
                notify(WatchStep::Watching);
            } else {
                // The kind has gone, the version is too old, or etcd was restored to before it.
                version.take_if(|_| matches!(error.code(), Some(404 | 410 | 504)));
                notify(WatchStep::Failed(error));
            }
            backoff.wait().await;
        }
    }

    /// Returns the list's version.
    pub async fn list<T: View>(
        &self,
        notify: &mut impl FnMut(WatchStep<T>),
    ) -> Result<String, ApiError> {
        notify(WatchStep::Listing);
        let mut query = ListParams::default().limit(PAGE_SIZE);
        (query.label_selector, query.field_selector) = self.selectors();
        loop {
            let page = timeout(ANSWER_TIMEOUT, self.page::<T>(&query)).await;
            let Some(page) = page.map_err(ApiError::unanswered)?? else {
                query.limit = query.limit.map(|limit| limit.div_ceil(5));
                continue;
            };
            let views = page.items.into_iter().filter_map(T::read);
            views.for_each(|(key, view)| notify(WatchStep::Found(key, view)));
            query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if query.continue_token.is_none() {
                let version = page.metadata.resource_version.unwrap_or_default();
                notify(WatchStep::Listed(version.parse().map_err(ApiError::unanswered)?));
                return Ok(version);
            }
        }
    }

    /// `None` if it is too long.
    async fn page<T: View>(
        &self,
        query: &ListParams,
    ) -> Result<Option<ObjectList<Raw<T>>>, ApiError> {
        let request = self.request().list(query).map_err(ApiError::unanswered)?;
        let client = self.kube.client();
        let limit = if query.limit == Some(1) { u64::MAX } else { PAGE_BYTES };
        let mut body = pin!(client.request_stream(request).await?.take(limit));
        let mut json = Vec::new();
        if body.read_to_end(&mut json).await.map_err(ApiError::unanswered)? as u64 == limit {
            return Ok(None);
        }
        serde_json::from_slice(&json).map_err(ApiError::unanswered)
    }

    /// Returns when the API server ends the watch, as it does every few minutes and in bursts.
    async fn watch<T: View>(
        &self,
        version: &mut String,
        backoff: &mut Backoff,
        notify: &mut impl FnMut(WatchStep<T>),
    ) -> Result<(), ApiError> {
        let mut query = WatchParams::default();
        (query.label_selector, query.field_selector) = self.selectors();
        let request = self.request().watch(&query, version).map_err(ApiError::unanswered)?;
        let client = self.kube.client();
        let events = timeout(ANSWER_TIMEOUT, client.request_events::<Raw<T>>(request)).await;
        let mut events = pin!(events.map_err(ApiError::unanswered)??);
        let mut works = false;
        loop {
            let next =
                timeout(if works { LONGEST_SILENCE } else { ESTABLISHED_AFTER }, events.next());
            let event = match next.await.ok().map(Option::transpose).transpose()? {
                Some(Some(WatchEvent::Error(status))) => return Err(ApiError::Refused(status)),
                None | Some(None) if works => return Ok(()),
                Some(None) => return Err(ApiError::unanswered("the watch was closed at once")),
                event => event.flatten(),
            };
            if !std::mem::replace(&mut works, true) {
                backoff.reset();
                notify(WatchStep::Watching);
            }
            let (object, step): (_, fn(Key, T) -> WatchStep<T>) = match event {
                Some(WatchEvent::Added(it) | WatchEvent::Modified(it)) => (it, WatchStep::Changed),
                Some(WatchEvent::Deleted(it)) => (it, WatchStep::Deleted),
                Some(WatchEvent::Bookmark(mark)) => {
                    *version = mark.metadata.resource_version;
                    version.parse().into_iter().for_each(|it| notify(WatchStep::Reached(it)));
                    continue;
                }
                Some(WatchEvent::Error(_)) | None => continue,
            };
            object.metadata.resource_version.iter().for_each(|it| version.clone_from(it));
            T::read(object).into_iter().for_each(|(key, view)| notify(step(key, view)));
        }
    }

    async fn is_namespace_gone(&self) -> bool {
        !self.namespace.is_empty()
            && namespaces::latest(self.kube, self.namespace).await.is_ok_and(|it| it.uid.is_none())
    }

    fn request(&self) -> Request {
        self.kube.objects(self.resource, self.namespace).request
    }

    fn selectors(&self) -> (Option<String>, Option<String>) {
        [self.labels, self.fields].map(|it| Some(it.to_owned()).filter(|it| !it.is_empty())).into()
    }
}
