//! Following one object through the Kubernetes API.

use std::fmt::Debug;
use std::pin::pin;

use futures::{Stream, StreamExt, stream};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::Error;
use crate::training::{JobSpec, TrainingJob};

/// Waits until a job has succeeded or failed, and returns it as it then is.
///
/// It retries while the API server is unavailable. It has no deadline, and is safe to cancel.
pub async fn wait<S>(
    api: &Api<TrainingJob<S>>,
    job: &TrainingJob<S>,
) -> Result<TrainingJob<S>, Error>
where
    S: JobSpec + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut versions = pin!(watch(api, job));
    while let Some(version) = versions.next().await {
        match version {
            Ok(job) if is_finished(&job) => return Ok(job),
            Err(error) if !error.is_transient() => return Err(error),
            _ => {}
        }
    }
    Err(Error::Deleted)
}

fn is_finished<S>(job: &TrainingJob<S>) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|it| it.status == "True" && matches!(&*it.type_, "Succeeded" | "Failed"))
}

/// Yields an object as it is now and after each change, and ends when it is gone. A later object
/// of the same name is another object.
///
/// After an error the watch resumes, with backoff, if it is polled again.
pub fn watch<K>(api: &Api<K>, object: &K) -> impl Stream<Item = Result<K, Error>> + Send + use<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let config = watcher::Config::default().fields(&format!("metadata.name={}", object.name_any()));
    let events = watcher::watcher(api.clone(), config).default_backoff().boxed();
    stream::unfold(Some((events, object.uid(), false)), |state| async move {
        let (mut events, uid, mut listed) = state?;
        let item = loop {
            match events.next().await? {
                Ok(Event::Init) => listed = false,
                Ok(Event::InitDone) if listed => {}
                Ok(Event::InitDone) => return None,
                Ok(Event::InitApply(current) | Event::Apply(current) | Event::Delete(current))
                    if uid.is_some() && current.uid() != uid =>
                {
                    return None;
                }
                Ok(Event::InitApply(current) | Event::Apply(current)) => {
                    listed = true;
                    break Ok(current);
                }
                Ok(Event::Delete(last)) => return Some((Ok(last), None)),
                Err(error) => match cause(error) {
                    Some(cause) => break Err(cause.into()),
                    None => continue,
                },
            }
        };
        Some((item, Some((events, uid, listed))))
    })
}

/// `None` for an error that the watcher recovers from at once by listing again.
fn cause(error: watcher::Error) -> Option<kube::Error> {
    let cause = match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => cause,
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        watcher::Error::NoResourceVersion => return None,
    };
    (!matches!(&cause, kube::Error::Api(status) if status.code == 410)).then_some(cause)
}
