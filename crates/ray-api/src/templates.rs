//! The operations on compute templates, which gRPC and REST share.

use std::sync::Arc;

use slipway_reconcile::Key;
use tonic::Status;

use crate::caller::Caller;
use crate::convert::{self, PodSize};
use crate::proto::ComputeTemplate;
use crate::store::{self, TemplateView};
use crate::upstream::Objects;
use crate::{Api, Result, check_name, check_same, invalid};

impl Api {
    pub(crate) async fn create_template(
        &self,
        caller: &Caller,
        namespace: &str,
        template: Option<ComputeTemplate>,
    ) -> Result<ComputeTemplate> {
        self.store.check_namespace(namespace)?;
        let template = template.ok_or_else(|| invalid("computeTemplate is required"))?;
        check_same("namespace", &template.namespace, namespace)?;
        check_name("name", &template.name)?;
        PodSize::of(&template)?;
        let created =
            self.templates(caller, namespace)?.create(&convert::write_template(&template)).await?;
        Ok(store::insert(&self.store.templates, &created)
            .map_or(template, |view| view.template.clone()))
    }

    pub(crate) async fn get_template(&self, caller: &Caller, key: &Key) -> Result<ComputeTemplate> {
        self.review_get(caller, self.store.templates.resource(), key).await?;
        let view = match store::get(&self.store.templates, key) {
            Some(view) => view,
            None => self.fetch_template(caller, key).await?,
        };
        Ok(view.template.clone())
    }

    pub(crate) async fn list_templates(
        &self,
        caller: &Caller,
        namespace: Option<&str>,
    ) -> Result<Vec<ComputeTemplate>> {
        self.review_list(caller, self.store.templates.resource(), namespace).await?;
        let all = store::list(&self.store.templates, namespace).await?;
        Ok(all.iter().map(|view| view.template.clone()).collect())
    }

    pub(crate) async fn delete_template(&self, caller: &Caller, key: &Key) -> Result<()> {
        check_name("name", &key.name).and(self.store.check_namespace(&key.namespace))?;
        let view = self.fetch_template(caller, key).await?;
        if self
            .templates(caller, &key.namespace)?
            .delete(&key.name, &view.meta.uid)
            .await?
            .is_none()
        {
            self.store.templates.mark_deleting(key, &key.name, &view.meta.uid);
        }
        Ok(())
    }

    /// Reads from the API server. A ConfigMap without the template label counts as not found.
    pub(crate) async fn fetch_template(
        &self,
        caller: &Caller,
        key: &Key,
    ) -> Result<Arc<TemplateView>> {
        let found = self.templates(caller, &key.namespace)?.get(&key.name).await?;
        let view = found.and_then(|object| store::insert(&self.store.templates, &object));
        view.ok_or_else(|| Status::not_found(format!("the compute template {key} was not found")))
    }

    fn templates(&self, caller: &Caller, namespace: &str) -> Result<Objects> {
        Ok(Objects::new(self.auth.client(caller)?, self.store.templates.resource(), namespace))
    }
}
