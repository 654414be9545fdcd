-- The ledger: each grant of quota, and for how long it was held. Jobs under no queue have rows too.
CREATE TABLE grants (
    cluster       text NOT NULL,
    uid           text COLLATE "C" NOT NULL,
    number        bigint NOT NULL,
    namespace     text NOT NULL,
    namespace_uid text NOT NULL,
    name          text NOT NULL,
    api_version   text NOT NULL,
    kind          text NOT NULL,
    labels        jsonb NOT NULL,
    queue         text,
    flavor        text,
    -- As Kubernetes quantities, and in billionths of a unit for sums.
    resources     jsonb NOT NULL,
    nanos         jsonb NOT NULL,
    started_at    timestamptz NOT NULL,
    -- Null while it is held. A row that has ended never changes but for `billed_until`.
    ended_at      timestamptz,
    -- When and why admission asked for it back.
    revocation    jsonb,
    -- It ended because the job did, so its length is a run time.
    completed     boolean NOT NULL,
    -- Usage events cover it up to here.
    billed_until  timestamptz NOT NULL,
    PRIMARY KEY (cluster, uid, number)
);

CREATE INDEX grants_by_end ON grants (cluster, coalesce(ended_at, 'infinity'));
CREATE INDEX grants_unbilled ON grants (cluster) WHERE billed_until IS DISTINCT FROM ended_at;

-- Each write to the ledger moves this on from the value that its writer last saw. A new leader
-- and a restored backup both change it, and so stop a writer whose picture is out of date.
CREATE TABLE ledger_epochs (
    cluster text PRIMARY KEY,
    epoch   bigint NOT NULL
);

-- Each queue as admission last saw it, with the position and estimate of every waiting job.
CREATE TABLE queues (
    cluster     text NOT NULL,
    name        text COLLATE "C" NOT NULL,
    view        json NOT NULL,
    -- Moves on while admission runs, even if the view stays the same.
    observed_at timestamptz NOT NULL,
    PRIMARY KEY (cluster, name)
);
