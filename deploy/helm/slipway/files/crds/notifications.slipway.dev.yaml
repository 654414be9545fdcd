---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: notifications.slipway.dev
spec:
  group: slipway.dev
  names:
    kind: Notification
    listKind: NotificationList
    plural: notifications
    singular: notification
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.delivered
      name: Delivered
      type: integer
    - jsonPath: .status.setAside
      name: Set-Aside
      type: integer
    - jsonPath: .status.lastError
      name: Last-Error
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Posts the events of a namespace's jobs to a URL.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: Which events to post, and where.
            properties:
              events:
                description: >-
                  The types of event, such as `failed` or `dev.slipway.job.failed`. All of jobs'
                  by default. `budget-warning` and `budget-spent` are about the queues that cover
                  the namespace.
                items:
                  type: string
                type: array
              format:
                description: "`CloudEvents`, the default, or `Slack`."
                enum:
                - CloudEvents
                - Slack
                type: string
              selector:
                description: The labels of the jobs. All jobs of the namespace by default.
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              signingKey:
                description: "Signs each request in the Standard Webhooks way: `whsec_` and 24 to 64 bytes in base64."
                type: string
              signingKeyFrom:
                description: Takes the key from a Secret, in place of `signingKey`.
                properties:
                  key:
                    type: string
                  name:
                    description: >-
                      The Secret. Its label `slipway.dev/notification` must hold this Notification's
                      name.
                    type: string
                required:
                - name
                - key
                type: object
              url:
                description: Where to post.
                type: string
              urlFrom:
                description: Takes the URL from a Secret, in place of `url`.
                properties:
                  key:
                    type: string
                  name:
                    description: >-
                      The Secret. Its label `slipway.dev/notification` must hold this Notification's
                      name.
                    type: string
                required:
                - name
                - key
                type: object
            type: object
          status:
            description: How delivery is going.
            properties:
              delivered:
                description: How many events the endpoint has accepted.
                format: int64
                type: integer
              failures:
                description: Failed tries of the event that waits.
                format: int32
                type: integer
              lastDeliveryTime:
                format: date-time
                type: string
              lastError:
                description: What is wrong now.
                type: string
              lastErrorTime:
                format: date-time
                type: string
              lastSetAside:
                description: An event that was given up. History still has it.
                properties:
                  error:
                    type: string
                  id:
                    description: The event's `id`.
                    type: string
                  subject:
                    description: The event's `subject`, which names its job.
                    type: string
                  time:
                    format: date-time
                    type: string
                type: object
              nextAttemptTime:
                format: date-time
                type: string
              observedGeneration:
                format: int64
                type: integer
              refusals:
                description: Those of the latest failures in a row that found fault with the event itself.
                format: int32
                type: integer
              setAside:
                description: How many events the endpoint refused for good, and so never got.
                format: int64
                type: integer
              state:
                description: "`Ready`; `Retrying` while an event waits; `Invalid` until the spec or a Secret is mended."
                type: string
              version:
                description: >-
                  The format of this status. A release leaves alone one of a later format than
                  its own.
                format: int64
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
