---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: jaxjobs.kubeflow.org
spec:
  group: kubeflow.org
  names:
    kind: JAXJob
    listKind: JAXJobList
    plural: jaxjobs
    singular: jaxjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[-1:].type
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A distributed training job of the kind JAXJob.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What a JAX job runs.
            properties:
              jaxReplicaSpecs:
                additionalProperties:
                  description: The pods of one role.
                  properties:
                    replicas:
                      description: How many pods the role has. Most roles default to 1.
                      format: int32
                      type: integer
                    restartPolicy:
                      description: "What follows a failure: `Always`, `OnFailure`, `Never` or `ExitCode`. The default depends on the kind."
                      type: string
                    template:
                      description: The pod that each replica runs.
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
                  type: object
                description: "The pods of each role: only `Worker`."
                type: object
              runPolicy:
                default: {}
                description: Retries, deadlines, clean-up, scheduling and suspension.
                properties:
                  activeDeadlineSeconds:
                    description: Fails the job this many seconds after it starts.
                    format: int64
                    type: integer
                  backoffLimit:
                    description: How many retries the job may use before it fails.
                    format: int32
                    type: integer
                  cleanPodPolicy:
                    description: "Which pods are deleted when the job ends: `All`, `Running` or `None`."
                    type: string
                  managedBy:
                    description: "The controller in charge: the upstream operator (the default, meaning this one) or `kueue.x-k8s.io/multikueue`. It cannot be changed."
                    type: string
                  schedulingPolicy:
                    description: Settings for the queue and the gang scheduler.
                    properties:
                      minAvailable:
                        description: How many pods must fit before any is scheduled. Defaults to all of them.
                        format: int32
                        type: integer
                      minResources:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        description: What must be free before any pod is scheduled.
                        type: object
                      priorityClass:
                        description: The PriorityClass of the job as a whole.
                        type: string
                      queue:
                        description: The queue that the job waits in. It cannot be changed.
                        type: string
                      scheduleTimeoutSeconds:
                        description: How long the gang scheduler holds some pods while it waits for the rest.
                        format: int32
                        type: integer
                    type: object
                  suspend:
                    default: false
                    description: While true, the job has no pods. Setting it on a running job deletes them.
                    type: boolean
                  ttlSecondsAfterFinished:
                    description: Deletes the job this many seconds after it ends.
                    format: int32
                    type: integer
                type: object
            required:
            - jaxReplicaSpecs
            type: object
          status:
            description: Where a training job stands.
            properties:
              cacheBackendName:
                description: "KubeDL: the CacheBackend that the pods mount."
                type: string
              completionTime:
                description: When the job succeeded or failed. The time to live counts from here.
                format: date-time
                type: string
              conditions:
                description: One entry for each type. The last one is the job's state.
                items:
                  description: One fact about a job, and since when it has held.
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    lastUpdateTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: Created, Queuing, Running, Restarting, Suspended, Waiting, Succeeded or Failed.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
              lastReconcileTime:
                description: Kept if another client sets it. Slipway does not.
                format: date-time
                type: string
              modelVersionName:
                description: "KubeDL: the ModelVersion made when the job succeeded."
                type: string
              replicaStatuses:
                additionalProperties:
                  description: How many of a role's pods are in each state.
                  properties:
                    active:
                      format: int32
                      type: integer
                    evicted:
                      description: "KubeDL: kept for its clients, and never set."
                      format: int32
                      type: integer
                    failed:
                      format: int32
                      type: integer
                    labelSelector:
                      description: "Kubeflow: kept for its clients, and never set."
                      nullable: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    selector:
                      description: Selects the role's pods, for the scale subresource.
                      type: string
                    succeeded:
                      format: int32
                      type: integer
                  type: object
                description: Pod counts for each role.
                type: object
              slipway:
                description: Slipway's own record of the job.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              startTime:
                description: When the job first made pods, or last resumed. The deadline counts from here.
                format: date-time
                type: string
              webServiceAddresses:
                description: "Mars: where each web service can be reached."
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.replicaStatuses.Worker.selector
        specReplicasPath: .spec.jaxReplicaSpecs.Worker.replicas
        statusReplicasPath: .status.replicaStatuses.Worker.active
      status: {}
