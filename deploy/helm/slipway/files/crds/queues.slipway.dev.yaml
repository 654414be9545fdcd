---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.slipway.dev
spec:
  group: slipway.dev
  names:
    kind: Queue
    listKind: QueueList
    plural: queues
    singular: queue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .spec.pool
      name: Pool
      type: string
    - jsonPath: .status.admitted
      name: Admitted
      type: integer
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A quota that the jobs of some namespaces share, and wait for.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: Whose jobs wait here, and how much they may use at once.
            properties:
              aliases:
                description: >-
                  Other names for the queue in the label kueue.x-k8s.io/queue-name, each within
                  one namespace, as LocalQueues are. One named `default` makes this the namespace's
                  default queue.
                items:
                  properties:
                    name:
                      type: string
                    namespace:
                      description: It does not make the queue cover that namespace.
                      type: string
                  required:
                  - namespace
                  - name
                  type: object
                type: array
              borrowingLimit:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: >-
                  The most that may be borrowed from the pool. No limit for a resource that is
                  not listed.
                type: object
              budgets:
                description: Caps on resource-hours.
                items:
                  properties:
                    flavor:
                      description: Counts only this flavor.
                      type: string
                    hours:
                      description: Resource-hours in each period.
                      format: double
                      type: number
                    period:
                      description: A period of the calendar, in UTC. A week starts on Monday.
                      enum:
                      - day
                      - week
                      - month
                      type: string
                    resource:
                      description: Such as nvidia.com/gpu.
                      type: string
                    suspendRunning:
                      description: Once it is spent, running jobs go back to the queue too.
                      type: boolean
                  required:
                  - resource
                  - hours
                  - period
                  type: object
                type: array
              bypass:
                description: >-
                  The UIDs of jobs that start without a grant, as while admission is down. They
                  are charged, and never preempted.
                items:
                  type: string
                type: array
              checkNodes:
                description: A job is admitted only if nodes have room for it. True by default.
                type: boolean
              default:
                description: Where several queues cover a namespace, this one takes the jobs that name none.
                type: boolean
              flavors:
                description: Kinds of node, each with its own quota, in order of preference.
                items:
                  description: What a flavor adds to pods.
                  properties:
                    borrowingLimit:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: >-
                        The most that may be borrowed from the pool. No limit for a resource that is
                        not listed.
                      type: object
                    lendingLimit:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: >-
                        The most that is lent to the pool. All idle quota for a resource that is not
                        listed.
                      type: object
                    name:
                      description: Queues in a pool lend each other the flavors that have the same name.
                      type: string
                    nodeLabels:
                      additionalProperties:
                        type: string
                      description: Added to each pod's node selector.
                      type: object
                    quota:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: >-
                        What jobs may request in all, such as cpu, nvidia.com/gpu or pods. Others are
                        not limited.
                      type: object
                    tolerations:
                      description: Added to each pod.
                      items:
                        description: >-
                          The pod this Toleration is attached to tolerates any taint that matches the
                          triple <key,value,effect> using the matching operator <operator>.
                        properties:
                          effect:
                            description: >-
                              Effect indicates the taint effect to match. Empty means match all taint
                              effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                            type: string
                          key:
                            description: >-
                              Key is the taint key that the toleration applies to. Empty means match all
                              taint keys. If the key is empty, operator must be Exists; this combination means to
                              match all values and all keys.
                            type: string
                          operator:
                            description: >-
                              Operator represents a key's relationship to the value. Valid operators are
                              Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                              that a pod can tolerate all taints of a particular category.
                            type: string
                          tolerationSeconds:
                            description: >-
                              TolerationSeconds represents the period of time the toleration (which must be
                              of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                              default, it is not set, which means tolerate the taint forever (do not evict). Zero
                              and negative values will be treated as 0 (evict immediately) by the system.
                            format: int64
                            type: integer
                          value:
                            description: >-
                              Value is the taint value the toleration matches to. If the operator is Exists,
                              the value should be empty, otherwise just a regular string.
                            type: string
                        type: object
                      type: array
                    topology:
                      description: >-
                        The node labels that say where its nodes are, widest first, such as a block and
                        a rack.
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  type: object
                type: array
              lendingLimit:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: >-
                  The most that is lent to the pool. All idle quota for a resource that is not
                  listed.
                type: object
              maxPriority:
                description: Higher priorities count as this one.
                format: int32
                type: integer
              namespaceSelector:
                description: Covers these namespaces too. An empty selector matches all.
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
              namespaces:
                description: The namespaces that the queue covers. Their jobs start only with a grant.
                items:
                  type: string
                type: array
              paused:
                description: Admits nothing. Running jobs go on.
                type: boolean
              pool:
                description: Queues that name the same pool lend each other idle quota.
                type: string
              preemption:
                description: Which running jobs a waiting one may stop.
                properties:
                  reclaim:
                    description: Jobs of other queues that have borrowed this queue's quota. True by default.
                    type: boolean
                  withinQueue:
                    description: Jobs of lower priority in this queue.
                    type: boolean
                type: object
              quota:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: >-
                  What jobs may request in all, such as cpu, nvidia.com/gpu or pods. Others are
                  not limited.
                type: object
              reserveAfterSeconds:
                description: >-
                  How long others may pass a job that does not fit before quota is kept for it.
                  300 by default.
                format: int32
                type: integer
              startTimeoutSeconds:
                description: >-
                  How long an admitted job's pods have to start before it queues again. 600 by
                  default.
                format: int32
                type: integer
              weight:
                description: >-
                  The queue's share of what the pool lends, against the others' weights. 1 by
                  default.
                format: int32
                type: integer
            type: object
          status:
            description: How a queue is used.
            properties:
              admitted:
                description: Jobs that hold quota.
                format: int64
                type: integer
              budgets:
                items:
                  description: One budget, in its present period.
                  properties:
                    flavor:
                      type: string
                    hours:
                      format: double
                      type: number
                    period:
                      description: A period of the calendar, in UTC. A week starts on Monday.
                      enum:
                      - day
                      - week
                      - month
                      type: string
                    renewsAt:
                      description: When the next period starts.
                      type: string
                    resource:
                      type: string
                    spentHours:
                      format: double
                      type: number
                  required:
                  - resource
                  - period
                  - hours
                  - spentHours
                  - renewsAt
                  type: object
                type: array
              message:
                description: What is wrong with an invalid queue.
                type: string
              resources:
                items:
                  description: One quota, in Kubernetes quantities.
                  properties:
                    borrowed:
                      description: The part of `used` that is past the quota.
                      type: string
                    flavor:
                      type: string
                    lent:
                      description: The part of its idle quota that other queues are using.
                      type: string
                    quota:
                      type: string
                    resource:
                      type: string
                    used:
                      type: string
                  required:
                  - resource
                  - quota
                  - used
                  - borrowed
                  type: object
                type: array
              state:
                description: Only an active queue admits jobs.
                enum:
                - Active
                - Paused
                - Invalid
                type: string
              waiting:
                description: Jobs that wait for quota.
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
