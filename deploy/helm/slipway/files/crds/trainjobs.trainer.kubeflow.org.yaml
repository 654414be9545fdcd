---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainjobs.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  names:
    kind: TrainJob
    listKind: TrainJobList
    plural: trainjobs
    singular: trainjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[-1:].type
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.slipway.phase
      name: Phase
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A distributed training job of the kind TrainJob.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The runtime that a job is made from, and what the job changes in it.
            properties:
              activeDeadlineSeconds:
                description: Fails the job this many seconds after it starts or resumes.
                format: int64
                type: integer
              annotations:
                additionalProperties:
                  type: string
                description: Annotations for every pod, as Trainer 2.0 and 2.1 had them.
                type: object
              initializer:
                description: What is downloaded before training starts.
                properties:
                  dataset:
                    description: What a job changes in one of the runtime's initializers.
                    properties:
                      env:
                        description: Variables, which replace the runtime's of the same name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      secretRef:
                        description: A Secret whose keys become variables.
                        properties:
                          name:
                            type: string
                        required:
                        - name
                        type: object
                      storageUri:
                        description: What to download, such as `hf://OWNER/NAME`. It becomes `STORAGE_URI`.
                        type: string
                    type: object
                  model:
                    description: What a job changes in one of the runtime's initializers.
                    properties:
                      env:
                        description: Variables, which replace the runtime's of the same name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      secretRef:
                        description: A Secret whose keys become variables.
                        properties:
                          name:
                            type: string
                        required:
                        - name
                        type: object
                      storageUri:
                        description: What to download, such as `hf://OWNER/NAME`. It becomes `STORAGE_URI`.
                        type: string
                    type: object
                type: object
              labels:
                additionalProperties:
                  type: string
                description: Labels for every pod, as Trainer 2.0 and 2.1 had them.
                type: object
              managedBy:
                default: trainer.kubeflow.org/trainjob-controller
                description: "The controller in charge: `trainer.kubeflow.org/trainjob-controller` (the default, meaning this one) or `kueue.x-k8s.io/multikueue`."
                enum:
                - trainer.kubeflow.org/trainjob-controller
                - kueue.x-k8s.io/multikueue
                type: string
                x-kubernetes-validations:
                - message: cannot be changed once the job exists
                  rule: self == oldSelf
              podSpecOverrides:
                description: "Refused: use `runtimePatches`."
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              podTemplateOverrides:
                description: "Refused: use `runtimePatches`."
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              runtimePatches:
                description: Changes to the runtime's templates, applied in order and before `trainer`.
                items:
                  description: One manager's changes to the runtime.
                  properties:
                    manager:
                      description: Who made it, such as `example.com/platform`. Each has one patch.
                      type: string
                    time:
                      description: When it was made. It has no effect.
                      format: date-time
                      type: string
                    trainingRuntimeSpec:
                      description: Changes to a runtime's spec.
                      properties:
                        template:
                          description: Changes to a runtime's template.
                          properties:
                            metadata:
                              description: Labels and annotations, which go to the pods below.
                              properties:
                                annotations:
                                  additionalProperties:
                                    type: string
                                  type: object
                                labels:
                                  additionalProperties:
                                    type: string
                                  type: object
                                name:
                                  description: Only a volume claim uses it.
                                  type: string
                              type: object
                            spec:
                              description: Changes to a runtime's jobs.
                              properties:
                                replicatedJobs:
                                  items:
                                    description: Changes to the runtime's job of this name.
                                    properties:
                                      name:
                                        type: string
                                      template:
                                        description: Changes to one job's template.
                                        properties:
                                          metadata:
                                            description: Labels and annotations, which go to the pods below.
                                            properties:
                                              annotations:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                              labels:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                              name:
                                                description: Only a volume claim uses it.
                                                type: string
                                            type: object
                                          spec:
                                            description: Changes to one job's pods.
                                            properties:
                                              template:
                                                description: Labels, annotations, and the parts of a pod spec to merge.
                                                properties:
                                                  metadata:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                  spec:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                type: object
                                            type: object
                                        type: object
                                    required:
                                    - name
                                    type: object
                                  type: array
                              type: object
                          type: object
                      type: object
                  required:
                  - manager
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - manager
                x-kubernetes-list-type: map
              runtimeRef:
                description: The runtime. The job keeps a copy, so later edits of it change nothing.
                properties:
                  apiGroup:
                    default: trainer.kubeflow.org
                    description: Only `trainer.kubeflow.org`.
                    type: string
                  kind:
                    default: ClusterTrainingRuntime
                    description: "`ClusterTrainingRuntime` (the default), or `TrainingRuntime` for one in the job's namespace."
                    type: string
                  name:
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: cannot be changed once the job exists
                  rule: self == oldSelf
              suspend:
                default: false
                description: While true, the job has no pods. Setting it on a running job deletes them.
                type: boolean
              trainer:
                description: The program, and how many nodes run it.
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
                    description: Variables, which replace the runtime's of the same name.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  image:
                    type: string
                  numNodes:
                    description: How many pods train. Defaults to the runtime's, or 1.
                    format: int32
                    type: integer
                  numProcPerNode:
                    description: How many processes each pod runs. By default one for each GPU.
                    x-kubernetes-int-or-string: true
                  resourcesPerNode:
                    description: Requests and limits, which replace the runtime's for the same resource.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
            required:
            - runtimeRef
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
              jobsStatus:
                description: Where each of the runtime's jobs stands.
                items:
                  description: >-
                    Where one of the runtime's jobs stands. The counts are of jobs, so each is 0 or
                    1.
                  properties:
                    active:
                      format: int32
                      type: integer
                    failed:
                      format: int32
                      type: integer
                    name:
                      type: string
                    ready:
                      format: int32
                      type: integer
                    succeeded:
                      format: int32
                      type: integer
                    suspended:
                      format: int32
                      type: integer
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
              trainerStatus:
                description: The progress that the program has reported. The reconciler only keeps it.
                properties:
                  estimatedRemainingSeconds:
                    format: int32
                    type: integer
                  lastUpdatedTime:
                    format: date-time
                    type: string
                  metrics:
                    items:
                      description: One figure, such as the loss.
                      properties:
                        name:
                          type: string
                        value:
                          type: string
                      type: object
                    type: array
                  progressPercentage:
                    format: int32
                    type: integer
                type: object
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
      status: {}
