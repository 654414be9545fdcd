---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rayservices.ray.io
spec:
  group: ray.io
  names:
    categories:
    - all
    kind: RayService
    listKind: RayServiceList
    plural: rayservices
    singular: rayservice
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.serviceStatus
      name: service status
      type: string
    - jsonPath: .status.numServeEndpoints
      name: num serve endpoints
      type: string
    - jsonPath: .status.slipway.phase
      name: phase
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: Ray Serve applications, and the cluster that they run on.
            properties:
              deploymentUnhealthySecondThreshold:
                description: Has no effect.
                format: int32
                type: integer
              excludeHeadPodFromServeSvc:
                description: Sends no requests to the head.
                type: boolean
              managedBy:
                description: "`kueue.x-k8s.io/multikueue` leaves the service to that controller."
                enum:
                - ray.io/kuberay-operator
                - kueue.x-k8s.io/multikueue
                type: string
                x-kubernetes-validations:
                - message: managedBy cannot change
                  rule: self == oldSelf
              rayClusterConfig:
                description: >-
                  The cluster. Most changes start a new one, which takes the traffic when it is
                  ready.
                properties:
                  authOptions:
                    description: Who may use the cluster.
                    properties:
                      enableK8sTokenAuth:
                        description: Not supported.
                        type: boolean
                      mode:
                        description: "`token` or `disabled`."
                        type: string
                      secretName:
                        description: A Secret with the key `auth_token`. Unset, one is made under the cluster's name.
                        type: string
                    type: object
                  autoscalerOptions:
                    description: Ray's autoscaler, and the container that it runs in.
                    properties:
                      args:
                        items:
                          type: string
                        type: array
                      command:
                        items:
                          type: string
                        type: array
                      env:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      envFrom:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      idleTimeoutSeconds:
                        format: int32
                        type: integer
                      image:
                        type: string
                      imagePullPolicy:
                        type: string
                      resources:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      securityContext:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      upscalingMode:
                        description: "`Default`, `Aggressive` or `Conservative`."
                        type: string
                      version:
                        description: "`v1` or `v2`. Unset, Ray chooses."
                        type: string
                      volumeMounts:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                  enableInTreeAutoscaling:
                    description: Runs Ray's autoscaler beside the head.
                    type: boolean
                  gcsFaultToleranceOptions:
                    description: Keeps the head's state in Redis, so that workers outlive the head.
                    properties:
                      backend:
                        description: Not supported.
                        type: string
                      externalStorageNamespace:
                        description: The default is the cluster's UID, which keeps old and new clusters apart.
                        type: string
                      redisAddress:
                        type: string
                      redisPassword:
                        description: A value, or where to get it, as for an environment variable.
                        properties:
                          value:
                            type: string
                          valueFrom:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                      redisUsername:
                        description: A value, or where to get it, as for an environment variable.
                        properties:
                          value:
                            type: string
                          valueFrom:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                      storage:
                        description: Not supported.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  headGroupSpec:
                    description: The head node.
                    properties:
                      enableIngress:
                        description: Makes an Ingress to the dashboard.
                        type: boolean
                      headService:
                        description: A Service to base the head Services on.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      ingressOptions:
                        description: The Ingress to the dashboard.
                        properties:
                          host:
                            type: string
                          path:
                            type: string
                          pathType:
                            type: string
                          tls:
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels for both the Ray node and the pod.
                        type: object
                      rayStartParams:
                        additionalProperties:
                          type: string
                        description: Flags of `ray start`. A shell expands their values.
                        type: object
                      resources:
                        additionalProperties:
                          type: string
                        description: What each node offers to Ray, in place of its container's limits.
                        type: object
                      serviceType:
                        description: The type of the head and serve Services.
                        type: string
                      template:
                        description: The pod. Ray runs in its first container.
                        properties:
                          metadata:
                            description: Labels and annotations for the pod.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            description: Any pod spec; see `kubectl explain pod.spec`.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                    required:
                    - template
                    type: object
                  headServiceAnnotations:
                    additionalProperties:
                      type: string
                    type: object
                  historyServerOptions:
                    description: Not supported.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  managedBy:
                    description: "`kueue.x-k8s.io/multikueue` leaves the cluster to that controller."
                    type: string
                  networkPolicy:
                    description: Not supported.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  rayVersion:
                    description: The version of Ray in the images. It chooses the probes.
                    type: string
                  suspend:
                    description: Deletes the pods until it is unset.
                    type: boolean
                  tlsOptions:
                    description: Not supported.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  upgradeStrategy:
                    description: What a change to a pod template leads to.
                    properties:
                      type:
                        description: "`None`, the default, leaves running pods alone. `Recreate` replaces them all."
                        type: string
                    type: object
                  workerGroupSpecs:
                    default: []
                    items:
                      description: Workers that are alike.
                      properties:
                        groupName:
                          type: string
                        idleTimeoutSeconds:
                          description: Read by the autoscaler.
                          format: int32
                          type: integer
                        labels:
                          additionalProperties:
                            type: string
                          description: Labels for both the Ray node and the pod.
                          type: object
                        maxReplicas:
                          default: 2147483647
                          format: int32
                          type: integer
                        minReplicas:
                          default: 0
                          format: int32
                          type: integer
                        numOfHosts:
                          default: 1
                          description: Pods in each replica. They come and go together.
                          format: int32
                          type: integer
                        priority:
                          description: Read by the autoscaler.
                          format: int32
                          type: integer
                        rayStartParams:
                          additionalProperties:
                            type: string
                          description: Flags of `ray start`. A shell expands their values.
                          type: object
                        replicas:
                          default: 0
                          description: With autoscaling, only the number to start with.
                          format: int32
                          type: integer
                        resources:
                          additionalProperties:
                            type: string
                          description: What each node offers to Ray, in place of its container's limits.
                          type: object
                        scaleStrategy:
                          default: {}
                          description: Written by the autoscaler.
                          properties:
                            workersToDelete:
                              items:
                                type: string
                              type: array
                          type: object
                        suspend:
                          description: Deletes the group's pods until it is unset.
                          type: boolean
                        template:
                          description: The pod. Ray runs in its first container.
                          properties:
                            metadata:
                              description: Labels and annotations for the pod.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            spec:
                              description: Any pod spec; see `kubectl explain pod.spec`.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                      required:
                      - groupName
                      - template
                      type: object
                    type: array
                required:
                - headGroupSpec
                type: object
              rayClusterDeletionDelaySeconds:
                description: How long a cluster outlives its use. The default is 60.
                format: int32
                type: integer
              serveConfigV2:
                description: The Serve config, as YAML. A change is applied in place.
                type: string
              serveService:
                description: A Service to base the serve Service on.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              serviceUnhealthySecondThreshold:
                description: Has no effect.
                format: int32
                type: integer
              suspend:
                description: Deletes the clusters and Services until it is unset.
                type: boolean
              upgradeStrategy:
                description: What a change to the cluster leads to.
                properties:
                  clusterUpgradeOptions:
                    description: Not supported.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  type:
                    description: "`NewCluster`, the default, or `None` to keep the present cluster."
                    type: string
                type: object
            required:
            - rayClusterConfig
            type: object
          status:
            description: Where a service stands.
            properties:
              activeServiceStatus:
                description: The cluster that has the traffic.
                properties:
                  applicationStatuses:
                    additionalProperties:
                      description: What Ray Serve says of an application.
                      properties:
                        message:
                          type: string
                        serveDeploymentStatuses:
                          additionalProperties:
                            description: What Ray Serve says of a deployment.
                            properties:
                              message:
                                type: string
                              status:
                                type: string
                            type: object
                          type: object
                        status:
                          type: string
                      type: object
                    type: object
                  rayClusterName:
                    type: string
                  rayClusterStatus:
                    description: Where a cluster stands.
                    properties:
                      availableWorkerReplicas:
                        format: int32
                        type: integer
                      conditions:
                        description: >-
                          HeadPodReady, RayClusterProvisioned, ReplicaFailure, RayClusterSuspending and
                          RayClusterSuspended.
                        items:
                          description: >-
                            Condition contains details for one aspect of the current state of this API
                            Resource.
                          properties:
                            lastTransitionTime:
                              description: >-
                                lastTransitionTime is the last time the condition transitioned from one status
                                to another. This should be when the underlying condition changed.  If that is not
                                known, then using the time when the API field changed is acceptable.
                              format: date-time
                              type: string
                            message:
                              description: >-
                                message is a human readable message indicating details about the transition.
                                This may be an empty string.
                              type: string
                            observedGeneration:
                              description: >-
                                observedGeneration represents the .metadata.generation that the condition was
                                set based upon. For instance, if .metadata.generation is currently 12, but the
                                .status.conditions[x].observedGeneration is 9, the condition is out of date with
                                respect to the current state of the instance.
                              format: int64
                              type: integer
                            reason:
                              description: >-
                                reason contains a programmatic identifier indicating the reason for the
                                condition's last transition. Producers of specific condition types may define expected
                                values and meanings for this field, and whether the values are considered a
                                guaranteed API. The value should be a CamelCase string. This field may not be empty.
                              type: string
                            status:
                              description: status of the condition, one of True, False, Unknown.
                              type: string
                            type:
                              description: type of condition in CamelCase or in foo.example.com/CamelCase.
                              type: string
                          required:
                          - lastTransitionTime
                          - message
                          - reason
                          - status
                          - type
                          type: object
                        type: array
                      desiredCPU:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredGPU:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredMemory:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredTPU:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredWorkerReplicas:
                        format: int32
                        type: integer
                      endpoints:
                        additionalProperties:
                          type: string
                        description: "The head Service's ports: the node port, or else the target port."
                        type: object
                      head:
                        description: Where the head is.
                        properties:
                          podIP:
                            type: string
                          podName:
                            type: string
                          serviceIP:
                            type: string
                          serviceName:
                            type: string
                        type: object
                      lastUpdateTime:
                        format: date-time
                        type: string
                      maxWorkerReplicas:
                        format: int32
                        type: integer
                      minWorkerReplicas:
                        format: int32
                        type: integer
                      observedGeneration:
                        format: int64
                        type: integer
                      readyWorkerReplicas:
                        format: int32
                        type: integer
                      reason:
                        description: What the cluster waits for.
                        type: string
                      slipway:
                        description: >-
                          Slipway's own record of the cluster. A cluster that a RayService or a RayJob
                          owns has none.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      state:
                        description: "`ready` while every pod is, `suspended`, or absent."
                        type: string
                      stateTransitionTimes:
                        additionalProperties:
                          format: date-time
                          type: string
                        type: object
                    type: object
                type: object
              conditions:
                description: Ready, UpgradeInProgress, Suspending and Suspended.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              lastUpdateTime:
                format: date-time
                type: string
              numServeEndpoints:
                description: Ready pods behind the serve Service.
                format: int32
                type: integer
              observedGeneration:
                format: int64
                type: integer
              pendingServiceStatus:
                description: The cluster that is being made ready for it.
                properties:
                  applicationStatuses:
                    additionalProperties:
                      description: What Ray Serve says of an application.
                      properties:
                        message:
                          type: string
                        serveDeploymentStatuses:
                          additionalProperties:
                            description: What Ray Serve says of a deployment.
                            properties:
                              message:
                                type: string
                              status:
                                type: string
                            type: object
                          type: object
                        status:
                          type: string
                      type: object
                    type: object
                  rayClusterName:
                    type: string
                  rayClusterStatus:
                    description: Where a cluster stands.
                    properties:
                      availableWorkerReplicas:
                        format: int32
                        type: integer
                      conditions:
                        description: >-
                          HeadPodReady, RayClusterProvisioned, ReplicaFailure, RayClusterSuspending and
                          RayClusterSuspended.
                        items:
                          description: >-
                            Condition contains details for one aspect of the current state of this API
                            Resource.
                          properties:
                            lastTransitionTime:
                              description: >-
                                lastTransitionTime is the last time the condition transitioned from one status
                                to another. This should be when the underlying condition changed.  If that is not
                                known, then using the time when the API field changed is acceptable.
                              format: date-time
                              type: string
                            message:
                              description: >-
                                message is a human readable message indicating details about the transition.
                                This may be an empty string.
                              type: string
                            observedGeneration:
                              description: >-
                                observedGeneration represents the .metadata.generation that the condition was
                                set based upon. For instance, if .metadata.generation is currently 12, but the
                                .status.conditions[x].observedGeneration is 9, the condition is out of date with
                                respect to the current state of the instance.
                              format: int64
                              type: integer
                            reason:
                              description: >-
                                reason contains a programmatic identifier indicating the reason for the
                                condition's last transition. Producers of specific condition types may define expected
                                values and meanings for this field, and whether the values are considered a
                                guaranteed API. The value should be a CamelCase string. This field may not be empty.
                              type: string
                            status:
                              description: status of the condition, one of True, False, Unknown.
                              type: string
                            type:
                              description: type of condition in CamelCase or in foo.example.com/CamelCase.
                              type: string
                          required:
                          - lastTransitionTime
                          - message
                          - reason
                          - status
                          - type
                          type: object
                        type: array
                      desiredCPU:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredGPU:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredMemory:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredTPU:
                        x-kubernetes-preserve-unknown-fields: true
                      desiredWorkerReplicas:
                        format: int32
                        type: integer
                      endpoints:
                        additionalProperties:
                          type: string
                        description: "The head Service's ports: the node port, or else the target port."
                        type: object
                      head:
                        description: Where the head is.
                        properties:
                          podIP:
                            type: string
                          podName:
                            type: string
                          serviceIP:
                            type: string
                          serviceName:
                            type: string
                        type: object
                      lastUpdateTime:
                        format: date-time
                        type: string
                      maxWorkerReplicas:
                        format: int32
                        type: integer
                      minWorkerReplicas:
                        format: int32
                        type: integer
                      observedGeneration:
                        format: int64
                        type: integer
                      readyWorkerReplicas:
                        format: int32
                        type: integer
                      reason:
                        description: What the cluster waits for.
                        type: string
                      slipway:
                        description: >-
                          Slipway's own record of the cluster. A cluster that a RayService or a RayJob
                          owns has none.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      state:
                        description: "`ready` while every pod is, `suspended`, or absent."
                        type: string
                      stateTransitionTimes:
                        additionalProperties:
                          format: date-time
                          type: string
                        type: object
                    type: object
                type: object
              serviceStatus:
                description: "`Running` while the service is ready."
                type: string
              slipway:
                description: Slipway's own record of the service.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
