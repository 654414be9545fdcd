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

use crate::caller::{AccessRequest, Caller};
use crate::convert::{self, PodSize};
use crate::store::{self, ServiceResponse, ServiceView};
use crate::upstream::Objects;
use crate::{Api, Result, check_name, check_same, invalid, proto};

/// An update is retried because it can conflict with the reconciler's status writes.
const UPDATE_ATTEMPTS: usize = 8;

pub struct Page {
    pub services: Vec<Arc<ServiceResponse>>,
    pub total_size: i32,
    pub next_page_token: String,
}

impl Api {
    pub(crate) async fn create_service(
        &self,
        caller: &Caller,
        namespace: &str,
        service: Option<proto::RayService>,
    ) -> Result<Arc<ServiceResponse>> {
        self.store.check_namespace(namespace)?;
        let service = checked(namespace, service)?;
        let mut object = self.render(caller, &service).await?;
        object["metadata"]["annotations"]["ray.io/creation-timestamp"] = now().into();
        refuse_problems(&object)?;
        self.response(&self.services(caller, namespace)?.create(&object).await?)
    }

    pub(crate) async fn update_service(
        &self,
        caller: &Caller,
        key: &Key,
        service: Option<proto::RayService>,
    ) -> Result<Arc<ServiceResponse>> {
        check_name("name", &key.name)?;
        self.store.check_namespace(&key.namespace)?;
        let service = checked(&key.namespace, service)?;
        check_same("name", &service.name, &key.name)?;
        let mut current = self.fetch_for_update(caller, key).await?;
        let wanted = self.render(caller, &service).await?;
        for _ in 0..UPDATE_ATTEMPTS {
            let mut next = convert::updated(&current, &wanted)?;
            if next == current {
                return self.response(&current);
            }
            next["metadata"]["annotations"]["ray.io/update-timestamp"] = now().into();
            refuse_problems(&next)?;
            match self.services(caller, &key.namespace)?.replace(&key.name, &next).await {
                Err(error) if error.code() == Code::Aborted => {
                    current = self.fetch_for_update(caller, key).await?
                }
                response => return self.response(&response?),
            }
        }
        Err(Status::aborted(format!("the service {key} keeps changing; try again")))
    }

    pub(crate) async fn get_service(
        &self,
        caller: &Caller,
        key: &Key,
    ) -> Result<Arc<ServiceResponse>> {
        self.review_get(caller, self.store.services.resource(), key).await?;
        let view = match store::get(&self.store.services, key) {
            Some(view) => view,
            // Another replica of the server may have made it a moment ago.
            None => self.fetch(caller, key).await?.1,
        };
        Ok(self.store.response(&view))
    }

    pub(crate) async fn list_services(
        &self,
        caller: &Caller,
        namespace: Option<&str>,
        page_token: &str,
        page_size: i32,
    ) -> Result<Page> {
        self.review_list(caller, self.store.services.resource(), namespace).await?;
        let size =
            usize::try_from(page_size).map_err(|_| invalid("pageSize cannot be negative"))?;
        let after = read_token(page_token, namespace)?;
        let all = store::list(&self.store.services, namespace).await?;
        let rest =
            &all[all.partition_point(|view| view.position() <= (&after.namespace, &after.name))..];
        let page = &rest[..if size == 0 { rest.len() } else { size.min(rest.len()) }];
        let last = page.last().filter(|_| page.len() < rest.len());
        Ok(Page {
            services: page.iter().map(|view| self.store.response(view)).collect(),
            total_size: all.len().try_into().unwrap_or(i32::MAX),
            next_page_token: last.map(|view| token(view.position())).unwrap_or_default(),
        })
    }

    pub(crate) async fn delete_service(&self, caller: &Caller, key: &Key) -> Result<()> {
        check_name("name", &key.name).and(self.store.check_namespace(&key.namespace))?;
        let (_, view) = self.fetch(caller, key).await?;
        match self.services(caller, &key.namespace)?.delete(&key.name, &view.meta.uid).await? {
            Some(terminating) => drop(store::insert(&self.store.services, &terminating)),
            None => self.store.services.mark_deleting(key, &key.name, &view.meta.uid),
        }
        Ok(())
    }

    pub(crate) async fn review_get(
        &self,
        caller: &Caller,
        kind: &kube::core::ApiResource,
        key: &Key,
    ) -> Result<()> {
        check_name("name", &key.name).and(self.store.check_namespace(&key.namespace))?;
        let request = AccessRequest {
            verb: "get",
            kind,
            namespace: Some(&key.namespace),
            name: Some(&key.name),
        };
        self.auth.review(caller, request).await
    }

    pub(crate) async fn review_list(
        &self,
        caller: &Caller,
        kind: &kube::core::ApiResource,
        namespace: Option<&str>,
    ) -> Result<()> {
        namespace.map_or(Ok(()), |namespace| self.store.check_namespace(namespace))?;
        self.auth.review(caller, AccessRequest { verb: "list", kind, namespace, name: None }).await
    }

    fn services(&self, caller: &Caller, namespace: &str) -> Result<Objects> {
        Ok(Objects::new(self.auth.client(caller)?, self.store.services.resource(), namespace))
    }

    /// Fails if part of the service cannot be read, because an update would drop that part.
    async fn fetch_for_update(&self, caller: &Caller, key: &Key) -> Result<Value> {
        let Lenient { object, unreadable } = self.fetch(caller, key).await?.0;
        let refuse = |why| {
            Err(Status::failed_precondition(format!("the service {key} cannot be read: {why}")))
        };
        unreadable.map_or(Ok(object), refuse)
    }

    /// Reads from the API server, and not from the cache.
    async fn fetch(
        &self,
        caller: &Caller,
        key: &Key,
    ) -> Result<(Lenient<Value>, Arc<ServiceView>)> {
        let missing = |why| Status::not_found(format!("the service {key} {why}"));
        let object = self.services(caller, &key.namespace)?.get(&key.name).await?;
        let object = object.ok_or_else(|| missing("was not found"))?;
        let view = store::insert(&self.store.services, &object);
        Ok((object, view.ok_or_else(|| missing("was not made through this API"))?))
    }

    fn response(&self, object: &Value) -> Result<Arc<ServiceResponse>> {
        let view = store::insert(&self.store.services, object);
        let view = view
            .ok_or_else(|| Status::internal("Kubernetes stored the service without its labels"))?;
        Ok(self.store.response(&view))
    }

    async fn render(&self, caller: &Caller, service: &proto::RayService) -> Result<Value> {
        let mut sizes = HashMap::new();
        for name in convert::template_names(service) {
            check_name("computeTemplate", name)?;
            let found = self.fetch_template(caller, &Key::new(&service.namespace, name)).await;
            let found = found.map_err(|error| {
                if error.code() == Code::NotFound { invalid(error.message()) } else { error }
            })?;
            sizes.insert(name, PodSize::of(&found.template)?);
        }
        convert::write_service(service, &|_, template| {
            sizes.get(template).cloned().unwrap_or_default()
        })
    }
}

fn checked(namespace: &str, service: Option<proto::RayService>) -> Result<proto::RayService> {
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
fn token((namespace, name): (&str, &str)) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(format!("after/{namespace}/{name}"))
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
