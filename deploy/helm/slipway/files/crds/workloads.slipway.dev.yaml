---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloads.slipway.dev
spec:
  group: slipway.dev
  names:
    kind: Workload
    listKind: WorkloadList
    plural: workloads
    singular: workload
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.owner.kind
      name: Kind
      type: string
    - jsonPath: .spec.owner.name
      name: Owner
      type: string
    - jsonPath: .status.slipway.phase
      name: Phase
      type: string
    - jsonPath: .status.slipway.reason
      name: Reason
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
            description: Which work this is. Slipway makes and deletes Workloads by itself.
            properties:
              owner:
                description: The top owner of some pods, in their namespace.
                properties:
                  apiVersion:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  uid:
                    description: Empty for a pod group.
                    type: string
                type: object
            type: object
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
