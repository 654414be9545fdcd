---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustertrainingruntimes.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  names:
    kind: ClusterTrainingRuntime
    listKind: ClusterTrainingRuntimeList
    plural: clustertrainingruntimes
    singular: clustertrainingruntime
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.trainer\.kubeflow\.org/framework
      name: Framework
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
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
            description: A template for TrainJobs.
            properties:
              mlPolicy:
                description: The framework whose variables and files the pods get.
                properties:
                  flux:
                    description: Refused.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  jax:
                    description: It has no settings.
                    type: object
                  mpi:
                    description: The job `launcher` runs `mpirun`, which reaches the job `node` over SSH.
                    properties:
                      mpiImplementation:
                        default: OpenMPI
                        description: Only `OpenMPI`.
                        type: string
                      numProcPerNode:
                        default: 1
                        description: Slots on each host. 1 gives way to the number of GPUs.
                        format: int32
                        type: integer
                      runLauncherAsNode:
                        default: false
                        description: Counts the launcher as one of the nodes.
                        type: boolean
                      sshAuthMountPath:
                        default: /root/.ssh
                        description: Where the job's SSH keys are mounted.
                        type: string
                    type: object
                  numNodes:
                    description: How many pods train, unless the job says. Defaults to 1.
                    format: int32
                    type: integer
                  torch:
                    description: The variables that `torchrun` reads.
                    properties:
                      elasticPolicy:
                        description: Refused.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      envInjection:
                        description: Other containers that get the variables.
                        properties:
                          targets:
                            items:
                              description: Containers or init containers of one job.
                              properties:
                                containerNames:
                                  items:
                                    type: string
                                  type: array
                                jobName:
                                  type: string
                              required:
                              - jobName
                              - containerNames
                              type: object
                            type: array
                        type: object
                      numProcPerNode:
                        description: Processes in each pod unless the job says, as Trainer 2.0 and 2.1 had it.
                        x-kubernetes-int-or-string: true
                    type: object
                  xgboost:
                    description: It has no settings.
                    type: object
                type: object
              podGroupPolicy:
                description: Has a gang scheduler place the pods together.
                properties:
                  coscheduling:
                    description: A PodGroup for the coscheduling plugin.
                    properties:
                      scheduleTimeoutSeconds:
                        description: How long some pods wait for the rest. Defaults to 60.
                        format: int32
                        type: integer
                    type: object
                  volcano:
                    description: A PodGroup for Volcano.
                    properties:
                      networkTopology:
                        description: Copied to the PodGroup.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
              template:
                description: The pods, in the form of a JobSet.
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
                    description: The groups of pods, and the rules between them.
                    properties:
                      coordinator:
                        description: Refused.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      failurePolicy:
                        description: More retries, once a job's own are used.
                        properties:
                          maxRestarts:
                            description: How many times the trainer gets its retries again.
                            format: int32
                            type: integer
                          restartStrategy:
                            description: "`Recreate` or `BlockingRecreate`. Under both, the old pods stop first."
                            type: string
                          rules:
                            description: Refused.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                        type: object
                      managedBy:
                        description: Refused.
                        type: string
                      network:
                        description: The headless Service under which pods have their host names.
                        properties:
                          enableDNSHostnames:
                            description: Only true.
                            type: boolean
                          publishNotReadyAddresses:
                            description: Only true.
                            type: boolean
                          subdomain:
                            description: Its name. Defaults to the job's.
                            type: string
                        type: object
                      replicatedJobs:
                        items:
                          description: One group of equal pods.
                          properties:
                            dependsOn:
                              description: Earlier jobs that this one waits for.
                              items:
                                description: A job to wait for.
                                properties:
                                  name:
                                    type: string
                                  status:
                                    description: "`Ready` or `Complete`."
                                    type: string
                                required:
                                - name
                                - status
                                type: object
                              type: array
                            groupName:
                              description: Becomes the label `jobset.sigs.k8s.io/group-name`.
                              type: string
                            name:
                              type: string
                            replicas:
                              description: Only 1.
                              format: int32
                              type: integer
                            template:
                              description: One group's pods, in the form of a batch Job.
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
                                  description: >-
                                    How many pods a group has, and how often they are retried. A Job's other fields
                                    are refused.
                                  properties:
                                    backoffLimit:
                                      description: Retries. Defaults to 6. The trainer's is the whole job's.
                                      format: int32
                                      type: integer
                                    completionMode:
                                      description: Only `Indexed`.
                                      type: string
                                    completions:
                                      description: The same as `parallelism`.
                                      format: int32
                                      type: integer
                                    parallelism:
                                      description: Defaults to 1. For the trainer, `numNodes` decides.
                                      format: int32
                                      type: integer
                                    podReplacementPolicy:
                                      description: Only `Failed`.
                                      type: string
                                    template:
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
                                  x-kubernetes-preserve-unknown-fields: true
                              required:
                              - spec
                              type: object
                          required:
                          - name
                          - template
                          type: object
                        type: array
                      startupPolicy:
                        description: The older way to order jobs.
                        properties:
                          startupPolicyOrder:
                            description: "`AnyOrder`, or `InOrder` to start each job once the one before it is ready."
                            type: string
                        required:
                        - startupPolicyOrder
                        type: object
                      successPolicy:
                        description: Which jobs decide success.
                        properties:
                          operator:
                            description: "`All` or `Any`."
                            type: string
                          targetReplicatedJobs:
                            description: Defaults to every job.
                            items:
                              type: string
                            type: array
                        required:
                        - operator
                        type: object
                      suspend:
                        description: "Has no effect: the TrainJob's own decides."
                        type: boolean
                      ttlSecondsAfterFinished:
                        description: Refused.
                        format: int32
                        type: integer
                      volumeClaimPolicies:
                        items:
                          description: Claims that each TrainJob gets, named `TEMPLATE-JOB`.
                          properties:
                            retentionPolicy:
                              description: What becomes of the claims.
                              properties:
                                whenDeleted:
                                  description: "When the job is deleted: `Delete` (the default) or `Retain`."
                                  type: string
                              type: object
                            templates:
                              description: >-
                                A pod has a claim as a volume if one of its containers mounts the template's
                                name.
                              items:
                                description: A PersistentVolumeClaim.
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
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  status:
                                    description: Written by Go clients, and not read.
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                required:
                                - metadata
                                - spec
                                type: object
                              type: array
                          required:
                          - templates
                          type: object
                        type: array
                    required:
                    - replicatedJobs
                    type: object
                required:
                - spec
                type: object
            required:
            - template
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
