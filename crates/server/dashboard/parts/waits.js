// The waits that last until someone acts, each with what it means and what to do.

/** Those with no advice here end their own message with it. */
const WAITS = new Map(
  Object.entries({
    AdmissionUnavailable: ["Admission does not answer", "Ask an operator to check that service."],
    ApplicationFailed: ["An application has failed", "Read the head's log."],
    BlockedByStuckJob: ["Another job has not stopped", "Ask its owner to remove its pods."],
    BudgetSpent: ["The queue's budget is spent", "Wait for it to renew, or use another queue."],
    ContainerCannotStart: ["A container cannot start"],
    CrashLoopBackOff: ["A container keeps failing"],
    CreateContainerConfigError: ["A container cannot start"],
    CreateRefused: ["Kubernetes refuses its pods"],
    ErrImagePull: ["An image cannot be pulled"],
    ImagePullBackOff: ["An image cannot be pulled"],
    ImagePullFailed: ["An image cannot be pulled"],
    InvalidRequest: ["No node could have what it asks for", "Edit its requests, or delete it."],
    NameTaken: ["A name that it needs is taken"],
    NeverFits: ["It is too large for its queue", "Ask for less, or use a larger queue."],
    NodeUnreachable: ["A node does not answer", "Ask an operator to check the node."],
    NoSuchQueue: ["Its queue does not exist", "Correct its label slipway.dev/queue."],
    NotInstalled: ["Something that it needs is not installed"],
    PodBlocked: ["A pod cannot start"],
    PodRejected: ["A node rejects its pod"],
    PodStuck: ["A pod does not stop", "Check the pod's finalizers and its node."],
    QueueInvalid: ["Its queue is not valid", "Ask the queue's owner to mend it."],
    QueueNotAllowed: ["It may not use that queue", "Name a queue that covers its namespace."],
    QueuePaused: ["Its queue is paused", "Ask the queue's owner, or use another queue."],
    QuotaExceeded: ["The namespace's ResourceQuota is used up"],
    RequestRefused: ["Kubernetes refuses a part of it", "Mend what the refusal names."],
    ResourceClaimNotFound: ["A ResourceClaim is missing", "Create it, or correct its name."],
    Retrying: ["A step keeps failing, and is being tried again"],
    RunContainerError: ["A container cannot start"],
    RuntimeNotFound: ["Its runtime does not exist", "Create it, or correct runtimeRef."],
    ServeConfigRejected: ["Ray rejects its Serve config", "Correct serveConfigV2."],
    SlowStart: ["A pod is slow to start"],
    Stalled: ["It has stalled", "Look in the logs for a rank that hung."],
    Unschedulable: ["No node can take a pod"],
    ValidationFailed: ["Its spec is not valid", "Correct the fields that are named."],
  }),
);

/** `[what is wrong, what to do]`, or nothing for a wait that passes by itself. */
export const needsHelp = ({ reason }) => WAITS.get(reason);
