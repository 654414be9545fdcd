//! The operations on compute templates, which gRPC and REST share.

use std::sync::Arc;

use slipway_reconcile::Key;
use tonic::Status;

use crate::caller::Caller;
use crate::convert::{self, PodSize};
use crate::proto::ComputeTemplate;
use crate::store::{self, TemplateView};
use crate::upstream::Objects;
use crate::{Result, check_name, check_same, invalid};

impl Caller<'_> {
    pub async fn create_template(
        &self,
        namespace: &str,
        template: Option<ComputeTemplate>,
    ) -> Result<ComputeTemplate> {
        self.store.check_namespace(namespace)?;
        let template = template.ok_or_else(|| invalid("computeTemplate is required"))?;
        check_same("namespace", &template.namespace, namespace)?;
        check_name("name", &template.name)?;
        PodSize::of(&template)?;
        let created =
            self.templates(namespace)?.create(&convert::write_template(&template)).await?;
        let view = store::insert(&self.store.templates, &created);
        Ok(view.map_or(template, |view| view.template.clone()))
    }

    pub async fn get_template(&self, key: &Key) -> Result<ComputeTemplate> {
        self.review(self.store.templates.resource(), Some(&key.namespace), Some(&key.name)).await?;
        let view = match store::get(&self.store.templates, key) {
            Some(view) => view,
            None => self.fetch_template(key).await?,
        };
        Ok(view.template.clone())
    }

    pub async fn list_templates(&self, namespace: Option<&str>) -> Result<Vec<ComputeTemplate>> {
        self.review(self.store.templates.resource(), namespace, None).await?;
        let all = store::list(&self.store.templates, namespace).await?;
        Ok(all.iter().map(|view| view.template.clone()).collect())
    }

    pub async fn delete_template(&self, key: &Key) -> Result<()> {
        self.store.check_key(key)?;
        let view = self.fetch_template(key).await?;
        if self.templates(&key.namespace)?.delete(&key.name, &view.meta.uid).await?.is_none() {
            self.store.templates.mark_deleting(key, &key.name, &view.meta.uid);
        }
        Ok(())
    }

    /// Reads from the API server. A ConfigMap without the template label counts as not found.
    pub async fn fetch_template(&self, key: &Key) -> Result<Arc<TemplateView>> {
        let found = self.templates(&key.namespace)?.get(&key.name).await?;
        let view = found.and_then(|object| store::insert(&self.store.templates, &object));
        view.ok_or_else(|| Status::not_found(format!("the compute template {key} was not found")))
    }

    fn templates(&self, namespace: &str) -> Result<Objects> {
        self.objects(self.store.templates.resource(), namespace)
    }
}
