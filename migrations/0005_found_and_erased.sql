ALTER TABLE jobs
    -- The version of the roll call that lacked the job. Null if that was an earlier release's,
    -- which may not have looked in the job's namespace.
    ADD missing_version bigint,
    -- When the job last turned up after history had it as deleted.
    ADD found_at timestamptz;

-- The jobs whose record an administrator has erased. Whatever comes about them later is dropped.
CREATE TABLE erasures (
    cluster   text NOT NULL,
    uid       text COLLATE "C" NOT NULL,
    erased_at timestamptz NOT NULL DEFAULT now(),
    erased_by text NOT NULL,
    PRIMARY KEY (cluster, uid)
);
