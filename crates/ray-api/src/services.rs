//! The operations on Ray services, which gRPC and REST share.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use serde_json::Value;
use slipway_reconcile::Key;
use slipway_resources::json::Lenient;
use slipway_resources::ray::check_service;
use tonic::{Code, Status};

use crate::caller::Caller;
use crate::convert::{self, PodSize};
use crate::proto::RayService;
use crate::store::{self, ServiceResponse, ServiceView};
use crate::upstream::Objects;
use crate::{Result, check_name, check_same, invalid, missing_is_invalid};

/// An update is retried because it can conflict with the reconciler's status writes.
const UPDATE_ATTEMPTS: usize = 8;

pub struct Page {
    pub services: Vec<Arc<ServiceResponse>>,
    pub total_size: i32,
    pub next_page_token: String,
}

impl Caller<'_> {
    pub async fn create_service(
        &self,
        namespace: &str,
        service: Option<RayService>,
    ) -> Result<Arc<ServiceResponse>> {
        self.store.check_namespace(namespace)?;
        let service = checked(namespace, service)?;
        let mut object = self.render(&service).await?;
        object["metadata"]["annotations"]["ray.io/creation-timestamp"] = now().into();
        refuse_problems(&object)?;
        self.response(&self.services(namespace)?.create(&object).await?)
    }

    pub async fn update_service(
        &self,
        key: &Key,
        service: Option<RayService>,
    ) -> Result<Arc<ServiceResponse>> {
        self.store.check_key(key)?;
        let service = checked(&key.namespace, service)?;
        check_same("name", &service.name, &key.name)?;
        let mut current = self.fetch_for_update(key).await?;
        let wanted = self.render(&service).await?;
        for _ in 0..UPDATE_ATTEMPTS {
            let mut next = convert::updated(&current, &wanted)?;
            if next == current {
                return self.response(&current);
            }
            next["metadata"]["annotations"]["ray.io/update-timestamp"] = now().into();
            refuse_problems(&next)?;
            match self.services(&key.namespace)?.replace(&key.name, &next).await {
                Err(error) if error.code() == Code::Aborted => {
                    current = self.fetch_for_update(key).await?
                }
                response => return self.response(&response?),
            }
        }
        Err(Status::aborted(format!("the service {key} keeps changing; try again")))
    }

    pub async fn get_service(&self, key: &Key) -> Result<Arc<ServiceResponse>> {
        self.review(self.store.services.resource(), Some(&key.namespace), Some(&key.name)).await?;
        let view = match store::get(&self.store.services, key) {
            Some(view) => view,
            // Another replica of the server may have made it a moment ago.
            None => self.fetch(key).await?.1,
        };
        Ok(self.store.response(&view))
    }

    pub async fn list_services(
        &self,
        namespace: Option<&str>,
        page_token: &str,
        page_size: i32,
    ) -> Result<Page> {
        self.review(self.store.services.resource(), namespace, None).await?;
        let size =
            usize::try_from(page_size).map_err(|_| invalid("pageSize cannot be negative"))?;
        let after = read_token(page_token, namespace)?;
        let all = store::list(&self.store.services, namespace).await?;
        let start = all.partition_point(|view| view.key <= after);
        let rest = &all[start..];
        let page = &rest[..if size == 0 { rest.len() } else { size.min(rest.len()) }];
        let last = page.last().filter(|_| page.len() < rest.len());
        Ok(Page {
            services: page.iter().map(|view| self.store.response(view)).collect(),
            total_size: all.len().try_into().unwrap_or(i32::MAX),
            next_page_token: last.map(|view| token(&view.key)).unwrap_or_default(),
        })
    }

    pub async fn delete_service(&self, key: &Key) -> Result<()> {
        self.store.check_key(key)?;
        let (_, view) = self.fetch(key).await?;
        match self.services(&key.namespace)?.delete(&key.name, &view.meta.uid).await? {
            Some(terminating) => drop(store::insert(&self.store.services, &terminating)),
            None => self.store.services.mark_deleting(key, &key.name, &view.meta.uid),
        }
        Ok(())
    }

    fn services(&self, namespace: &str) -> Result<Objects> {
        self.objects(self.store.services.resource(), namespace)
    }

    /// Fails if part of the service cannot be read, because an update would drop that part.
    async fn fetch_for_update(&self, key: &Key) -> Result<Value> {
        let Lenient { object, unreadable, .. } = self.fetch(key).await?.0;
        let Some(why) = unreadable else { return Ok(object) };
        Err(Status::failed_precondition(format!("the service {key} cannot be read: {why}")))
    }

    /// Reads from the API server, and not from the cache.
    async fn fetch(&self, key: &Key) -> Result<(Lenient<Value>, Arc<ServiceView>)> {
        let missing = |why| Status::not_found(format!("the service {key} {why}"));
        let object = self.services(&key.namespace)?.get(&key.name).await?;
        let object = object.ok_or_else(|| missing("was not found"))?;
        let view = store::insert(&self.store.services, &object);
        Ok((object, view.ok_or_else(|| missing("was not made through this API"))?))
    }

    fn response(&self, object: &Value) -> Result<Arc<ServiceResponse>> {
        let unlabelled = || Status::internal("Kubernetes stored the service without its labels");
        let view = store::insert(&self.store.services, object).ok_or_else(unlabelled)?;
        Ok(self.store.response(&view))
    }

    async fn render(&self, service: &RayService) -> Result<Value> {
        let mut sizes = HashMap::new();
        for name in convert::template_names(service) {
            check_name("computeTemplate", name)?;
            let found = self.fetch_template(&Key::new(&service.namespace, name)).await;
            sizes.insert(name, PodSize::of(&found.map_err(missing_is_invalid)?.template)?);
        }
        convert::write_service(service, &|_, name| sizes.get(name).cloned().unwrap_or_default())
    }
}

fn checked(namespace: &str, service: Option<RayService>) -> Result<RayService> {
    let service = service.ok_or_else(|| invalid("service is required"))?;
    check_same("namespace", &service.namespace, namespace)?;
    convert::check_service(&service)?;
    Ok(service)
}

fn refuse_problems(object: &Value) -> Result<()> {
    let problems = check_service(object);
    if problems.has_errors() { Err(invalid(problems.refusal())) } else { Ok(()) }
}

fn now() -> String {
    Timestamp::now().strftime("%Y-%m-%d %H:%M:%S%.f +0000 UTC").to_string()
}

/// A page token names the last service of its page, so it never expires, and creating or deleting
/// services does not shift later pages.
fn token(last: &Key) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(format!("after/{last}"))
}

fn read_token(token: &str, within: Option<&str>) -> Result<Key> {
    let read = || {
        let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        let (namespace, name) = text.strip_prefix("after/")?.split_once('/')?;
        within.is_none_or(|within| within == namespace).then(|| Key::new(namespace, name))
    };
    let key = if token.is_empty() { Some(Key::default()) } else { read() };
    key.ok_or_else(|| invalid("pageToken is not one that this list gave"))
}
