//! The two gRPC services, and reflection.

use std::sync::Arc;

use axum::Router;
use slipway_reconcile::Key;
use tonic::{Request, Response};
use tonic_reflection::server::Builder;

use crate::caller::Caller;
use crate::proto::compute_template_service_server::{
    ComputeTemplateService, ComputeTemplateServiceServer,
};
use crate::proto::ray_serve_service_server::{RayServeService, RayServeServiceServer};
use crate::proto::*;
use crate::services::Page;
use crate::store::ServiceResponse;
use crate::{Api, MAX_REQUEST_BYTES, Result};

type Reply<T> = Result<Response<T>>;

pub fn router(api: Arc<Api>) -> anyhow::Result<Router> {
    let reflection = || Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    let v1alpha = reflection().build_v1alpha()?;
    let services =
        RayServeServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let templates =
        ComputeTemplateServiceServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
    Ok(Router::new()
        .route_service("/proto.RayServeService/{method}", services)
        .route_service("/proto.ComputeTemplateService/{method}", templates)
        .route_service("/grpc.reflection.v1.ServerReflection/{method}", reflection().build_v1()?)
        .route_service("/grpc.reflection.v1alpha.ServerReflection/{method}", v1alpha))
}

impl Api {
    async fn authenticate<T>(&self, request: Request<T>) -> Result<(Caller<'_>, T)> {
        let (metadata, _, message) = request.into_parts();
        Ok((self.caller(&metadata.into_headers()).await?, message))
    }
}

fn reply(service: Arc<ServiceResponse>) -> Response<RayService> {
    Response::new(service.message.clone())
}

impl Page {
    fn messages(&self) -> Vec<RayService> {
        self.services.iter().map(|service| service.message.clone()).collect()
    }
}

#[tonic::async_trait]
impl RayServeService for Api {
    async fn create_ray_service(
        &self,
        request: Request<CreateRayServiceRequest>,
    ) -> Reply<RayService> {
        let (caller, call) = self.authenticate(request).await?;
        caller.create_service(&call.namespace, call.service).await.map(reply)
    }

    async fn update_ray_service(
        &self,
        request: Request<UpdateRayServiceRequest>,
    ) -> Reply<RayService> {
        let (caller, call) = self.authenticate(request).await?;
        let key = Key::new(&call.namespace, &call.name);
        caller.update_service(&key, call.service).await.map(reply)
    }

    async fn get_ray_service(&self, request: Request<GetRayServiceRequest>) -> Reply<RayService> {
        let (caller, call) = self.authenticate(request).await?;
        caller.get_service(&Key::new(&call.namespace, &call.name)).await.map(reply)
    }

    async fn list_ray_services(
        &self,
        request: Request<ListRayServicesRequest>,
    ) -> Reply<ListRayServicesResponse> {
        let (caller, call) = self.authenticate(request).await?;
        let namespace = Some(&*call.namespace);
        let page = caller.list_services(namespace, &call.page_token, call.page_size).await?;
        let services = page.messages();
        let Page { total_size, next_page_token, .. } = page;
        Ok(Response::new(ListRayServicesResponse { services, total_size, next_page_token }))
    }

    async fn list_all_ray_services(
        &self,
        request: Request<ListAllRayServicesRequest>,
    ) -> Reply<ListAllRayServicesResponse> {
        let (caller, call) = self.authenticate(request).await?;
        let page = caller.list_services(None, &call.page_token, call.page_size).await?;
        let services = page.messages();
        let Page { total_size, next_page_token, .. } = page;
        Ok(Response::new(ListAllRayServicesResponse { services, total_size, next_page_token }))
    }

    async fn delete_ray_service(&self, request: Request<DeleteRayServiceRequest>) -> Reply<()> {
        let (caller, call) = self.authenticate(request).await?;
        caller.delete_service(&Key::new(&call.namespace, &call.name)).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl ComputeTemplateService for Api {
    async fn create_compute_template(
        &self,
        request: Request<CreateComputeTemplateRequest>,
    ) -> Reply<ComputeTemplate> {
        let (caller, call) = self.authenticate(request).await?;
        caller.create_template(&call.namespace, call.compute_template).await.map(Response::new)
    }

    async fn get_compute_template(
        &self,
        request: Request<GetComputeTemplateRequest>,
    ) -> Reply<ComputeTemplate> {
        let (caller, call) = self.authenticate(request).await?;
        caller.get_template(&Key::new(&call.namespace, &call.name)).await.map(Response::new)
    }

    async fn list_compute_templates(
        &self,
        request: Request<ListComputeTemplatesRequest>,
    ) -> Reply<ListComputeTemplatesResponse> {
        let (caller, call) = self.authenticate(request).await?;
        let compute_templates = caller.list_templates(Some(&call.namespace)).await?;
        Ok(Response::new(ListComputeTemplatesResponse { compute_templates }))
    }

    async fn list_all_compute_templates(
        &self,
        request: Request<ListAllComputeTemplatesRequest>,
    ) -> Reply<ListAllComputeTemplatesResponse> {
        let (caller, _) = self.authenticate(request).await?;
        let compute_templates = caller.list_templates(None).await?;
        Ok(Response::new(ListAllComputeTemplatesResponse { compute_templates }))
    }

    async fn delete_compute_template(
        &self,
        request: Request<DeleteComputeTemplateRequest>,
    ) -> Reply<()> {
        let (caller, call) = self.authenticate(request).await?;
        caller.delete_template(&Key::new(&call.namespace, &call.name)).await.map(Response::new)
    }
}
