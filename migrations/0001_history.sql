-- Every job of every kind, past and present. The newest report about a job fills its row.
CREATE TABLE jobs (
    cluster       text NOT NULL,
    uid           text COLLATE "C" NOT NULL,
    namespace     text NOT NULL,
    -- Access follows this, so a later namespace of the same name sees none of these rows.
    namespace_uid text NOT NULL,
    name          text NOT NULL,
    api_version   text NOT NULL,
    kind          text NOT NULL,
    phase         text NOT NULL,
    reason        text NOT NULL,
    message       text NOT NULL,
    labels        jsonb NOT NULL,
    queue         text,
    resources     jsonb NOT NULL,
    details       jsonb NOT NULL,
    pods          jsonb NOT NULL,
    retries       bigint NOT NULL,
    created_at    timestamptz NOT NULL,
    started_at    timestamptz,
    finished_at   timestamptz,
    deleted_at    timestamptz,
    -- The resourceVersion of the newest report, and the number of its last transition.
    version       bigint NOT NULL,
    transition    bigint NOT NULL,
    -- The sequence of the job's last event.
    sequence      bigint NOT NULL,
    PRIMARY KEY (cluster, uid)
) WITH (fillfactor = 85);

-- Lists go newest first and page by (created_at, uid), so each filter's index ends with those.
CREATE INDEX jobs_by_time ON jobs (cluster, created_at, uid);
CREATE INDEX jobs_by_namespace ON jobs (cluster, namespace, created_at, uid);
CREATE INDEX jobs_by_kind ON jobs (cluster, kind, created_at, uid);
CREATE INDEX jobs_by_phase ON jobs (cluster, phase, created_at, uid);
CREATE INDEX jobs_by_name ON jobs (cluster, name, created_at, uid);
CREATE INDEX jobs_by_label ON jobs USING gin (labels);
CREATE INDEX jobs_live ON jobs (cluster, api_version, kind, uid) WHERE deleted_at IS NULL;

-- Each ended run of a replica. A row never changes.
CREATE TABLE attempts (
    cluster     text NOT NULL,
    uid         text COLLATE "C" NOT NULL,
    role        text COLLATE "C" NOT NULL,
    replica     bigint NOT NULL,
    number      bigint NOT NULL,
    pod         text NOT NULL,
    container   text,
    node        text,
    outcome     text NOT NULL,
    exit_code   integer,
    reason      text NOT NULL,
    message     text NOT NULL,
    started_at  timestamptz,
    finished_at timestamptz NOT NULL,
    PRIMARY KEY (cluster, uid, role, replica, number)
);

-- What was submitted. It may arrive before its job, so it has no foreign key.
CREATE TABLE manifests (
    cluster    text NOT NULL,
    uid        text COLLATE "C" NOT NULL,
    generation bigint NOT NULL,
    -- JSON, unless it was cut.
    body       text NOT NULL,
    cut        boolean NOT NULL,
    PRIMARY KEY (cluster, uid)
);

-- Public events: both the outbox and the record of what was sent.
CREATE TABLE events (
    cluster     text NOT NULL,
    id          text COLLATE "C" NOT NULL,
    subject     text NOT NULL,
    -- Text and not jsonb, so that an event sent again has the same bytes.
    payload     text NOT NULL,
    -- The object whose life the event belongs to, and its place there.
    uid         text COLLATE "C",
    sequence    bigint,
    recorded_at timestamptz NOT NULL DEFAULT now(),
    -- The order of insertion. Transactions commit in another order, so readers cannot follow it.
    position    bigint GENERATED ALWAYS AS IDENTITY,
    -- Given after commit, with no gaps: a reader at one cursor has seen all before it.
    cursor      bigint,
    PRIMARY KEY (cluster, id)
);

CREATE UNIQUE INDEX events_by_object ON events (cluster, uid, sequence);
CREATE UNIQUE INDEX events_by_cursor ON events (cluster, cursor) WHERE cursor IS NOT NULL;
CREATE INDEX events_unnumbered ON events (cluster, position) WHERE cursor IS NULL;

-- How far each cluster's events have got.
CREATE TABLE outbox (
    cluster         text PRIMARY KEY,
    numbered        bigint NOT NULL DEFAULT 0,
    published       bigint NOT NULL DEFAULT 0,
    -- Where the stream ended after the last event was published.
    stream_sequence bigint NOT NULL DEFAULT 0
);
