//! The two gRPC services, and reflection.

use std::sync::Arc;

use axum::Router;
use slipway_reconcile::Key;
use tonic::{Request, Response};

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
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
    };
    let services =
        RayServeServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let templates =
        ComputeTemplateServiceServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
    Ok(Router::new()
        .route_service("/proto.RayServeService/{method}", services)
        .route_service("/proto.ComputeTemplateService/{method}", templates)
        .route_service("/grpc.reflection.v1.ServerReflection/{method}", reflection().build_v1()?)
        .route_service(
            "/grpc.reflection.v1alpha.ServerReflection/{method}",
            reflection().build_v1alpha()?,
        ))
}

impl Api {
    async fn authenticate<T>(&self, request: Request<T>) -> Result<(Caller, T)> {
        let (metadata, _, message) = request.into_parts();
        Ok((self.auth.caller(&metadata.into_headers()).await?, message))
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
        self.create_service(&caller, &call.namespace, call.service).await.map(reply)
    }

    async fn update_ray_service(
        &self,
        request: Request<UpdateRayServiceRequest>,
    ) -> Reply<RayService> {
        let (caller, call) = self.authenticate(request).await?;
        let key = Key::new(&call.namespace, &call.name);
        self.update_service(&caller, &key, call.service).await.map(reply)
    }

    async fn get_ray_service(&self, request: Request<GetRayServiceRequest>) -> Reply<RayService> {
        let (caller, call) = self.authenticate(request).await?;
        self.get_service(&caller, &Key::new(&call.namespace, &call.name)).await.map(reply)
    }

    async fn list_ray_services(
        &self,
        request: Request<ListRayServicesRequest>,
    ) -> Reply<ListRayServicesResponse> {
        let (caller, call) = self.authenticate(request).await?;
        let page = self
            .list_services(&caller, Some(&call.namespace), &call.page_token, call.page_size)
            .await?;
        let services = page.messages();
        let Page { total_size, next_page_token, .. } = page;
        Ok(Response::new(ListRayServicesResponse { services, total_size, next_page_token }))
    }

    async fn list_all_ray_services(
        &self,
        request: Request<ListAllRayServicesRequest>,
    ) -> Reply<ListAllRayServicesResponse> {
        let (caller, call) = self.authenticate(request).await?;
        let page = self.list_services(&caller, None, &call.page_token, call.page_size).await?;
        let services = page.messages();
        let Page { total_size, next_page_token, .. } = page;
        Ok(Response::new(ListAllRayServicesResponse { services, total_size, next_page_token }))
    }

    async fn delete_ray_service(&self, request: Request<DeleteRayServiceRequest>) -> Reply<()> {
        let (caller, call) = self.authenticate(request).await?;
        self.delete_service(&caller, &Key::new(&call.namespace, &call.name))
            .await
            .map(Response::new)
    }
}

#[tonic::async_trait]
impl ComputeTemplateService for Api {
    async fn create_compute_template(
        &self,
        request: Request<CreateComputeTemplateRequest>,
    ) -> Reply<ComputeTemplate> {
        let (caller, call) = self.authenticate(request).await?;
        self.create_template(&caller, &call.namespace, call.compute_template)
            .await
            .map(Response::new)
    }

    async fn get_compute_template(
        &self,
        request: Request<GetComputeTemplateRequest>,
    ) -> Reply<ComputeTemplate> {
        let (caller, call) = self.authenticate(request).await?;
        self.get_template(&caller, &Key::new(&call.namespace, &call.name)).await.map(Response::new)
    }

    async fn list_compute_templates(
        &self,
        request: Request<ListComputeTemplatesRequest>,
    ) -> Reply<ListComputeTemplatesResponse> {
        let (caller, call) = self.authenticate(request).await?;
        let compute_templates = self.list_templates(&caller, Some(&call.namespace)).await?;
        Ok(Response::new(ListComputeTemplatesResponse { compute_templates }))
    }

    async fn list_all_compute_templates(
        &self,
        request: Request<ListAllComputeTemplatesRequest>,
    ) -> Reply<ListAllComputeTemplatesResponse> {
        let (caller, _) = self.authenticate(request).await?;
        let compute_templates = self.list_templates(&caller, None).await?;
        Ok(Response::new(ListAllComputeTemplatesResponse { compute_templates }))
    }

    async fn delete_compute_template(
        &self,
        request: Request<DeleteComputeTemplateRequest>,
    ) -> Reply<()> {
        let (caller, call) = self.authenticate(request).await?;
        self.delete_template(&caller, &Key::new(&call.namespace, &call.name))
            .await
            .map(Response::new)
    }
}
