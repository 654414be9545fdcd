-- The work that the job waits for, or came after. Tenants can write it, so it counts only within
-- the job's own namespace.
ALTER TABLE jobs ADD predecessor jsonb;
CREATE INDEX jobs_by_predecessor ON jobs (cluster, (predecessor->>'uid'))
    WHERE predecessor IS NOT NULL;
CREATE INDEX jobs_live_by_digest ON jobs (cluster, split_part(details->>'image', '@', 2))
    WHERE deleted_at IS NULL AND details ? 'image';

-- Each ended run of a build. A row never changes.
CREATE TABLE build_runs (
    cluster      text NOT NULL,
    uid          text COLLATE "C" NOT NULL,
    ended_at     timestamptz NOT NULL,
    run          jsonb NOT NULL,
    -- The two halves of `NAME:TAG@DIGEST`. Null if the run made no image.
    image_name   text COLLATE "C",
    image_digest text COLLATE "C",
    PRIMARY KEY (cluster, uid, ended_at)
);
CREATE INDEX build_runs_by_name ON build_runs (cluster, image_name, ended_at)
    WHERE image_name IS NOT NULL;
CREATE INDEX build_runs_by_digest ON build_runs (cluster, image_digest)
    WHERE image_digest IS NOT NULL;
CREATE INDEX build_runs_by_predecessor ON build_runs (cluster, (run #>> '{after,uid}'));

-- Earlier releases kept only a build's latest image, which its last `succeeded` event announced.
INSERT INTO build_runs
SELECT cluster, uid, (event->>'time')::timestamptz,
       jsonb_strip_nulls(jsonb_build_object(
           'phase', 'Succeeded', 'reason', event #>> '{data,reason}', 'finishedAt', event->>'time',
           'startedAt', CASE WHEN phase = 'Succeeded' THEN started_at END,
           'bentoTag', coalesce(CASE WHEN phase = 'Succeeded' THEN details->>'bentoTag' END, ''),
           'sourceDigest', CASE WHEN phase = 'Succeeded' THEN details->>'sourceDigest' END,
           'image', details->>'image')),
       nullif(split_part(details->>'image', '@', 1), ''),
       nullif(split_part(details->>'image', '@', 2), '')
FROM jobs AS j, LATERAL (
    SELECT payload::jsonb AS event FROM events AS e
    WHERE (e.cluster, e.uid) = (j.cluster, j.uid) AND subject LIKE '%.succeeded'
    ORDER BY sequence DESC LIMIT 1) AS announced
WHERE kind = 'BentoRequest' AND octet_length(details->>'image') BETWEEN 1 AND 1280;

-- The parts of code snapshots, each stored once under a hash that Postgres takes of it. So a job
-- can refer only to bytes that it has supplied itself.
CREATE TABLE code_blobs (
    cluster text NOT NULL,
    hash    bytea NOT NULL,
    data    bytea NOT NULL,
    PRIMARY KEY (cluster, hash)
);
-- They are compressed already.
ALTER TABLE code_blobs ALTER data SET STORAGE EXTERNAL;

-- A part may arrive before its job, so it has no foreign key. A row never changes.
CREATE TABLE code_parts (
    cluster text NOT NULL,
    uid     text COLLATE "C" NOT NULL,
    part    integer NOT NULL,
    hash    bytea NOT NULL,
    PRIMARY KEY (cluster, uid, part)
);
CREATE INDEX code_parts_by_hash ON code_parts (cluster, hash);

-- What each job's program has reported, thinned.
CREATE TABLE progress (
    cluster text NOT NULL,
    uid     text COLLATE "C" NOT NULL,
    -- Microseconds since 1970, by the program's clock.
    micros  bigint NOT NULL,
    -- Of two points with one time, that of the later report stands.
    version bigint NOT NULL,
    point   jsonb NOT NULL,
    PRIMARY KEY (cluster, uid, micros)
);

ALTER TABLE logs
    ADD head text NOT NULL DEFAULT '',
    ADD succeeded boolean NOT NULL DEFAULT false;

-- The objects of which history has a manifest, logs or code, but no report yet.
CREATE TABLE unreported (
    cluster text NOT NULL,
    uid     text COLLATE "C" NOT NULL,
    since   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (cluster, uid)
);
INSERT INTO unreported
SELECT cluster, uid FROM (SELECT cluster, uid FROM manifests UNION SELECT cluster, uid FROM logs) AS o
WHERE NOT EXISTS (SELECT FROM jobs AS j WHERE (j.cluster, j.uid) = (o.cluster, o.uid));

-- Triggers, so that these rows go with their job whichever release prunes or erases it.
CREATE FUNCTION slipway_forget_jobs() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM build_runs WHERE (cluster, uid) IN (SELECT cluster, uid FROM removed);
    DELETE FROM code_parts WHERE (cluster, uid) IN (SELECT cluster, uid FROM removed);
    DELETE FROM progress WHERE (cluster, uid) IN (SELECT cluster, uid FROM removed);
    RETURN NULL;
END $$;

CREATE TRIGGER forget AFTER DELETE ON jobs REFERENCING OLD TABLE AS removed
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_forget_jobs();

CREATE FUNCTION slipway_forget_code() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM code_blobs AS b
    WHERE (cluster, hash) IN (SELECT cluster, hash FROM removed)
      AND NOT EXISTS (SELECT FROM code_parts AS p WHERE (p.cluster, p.hash) = (b.cluster, b.hash));
    RETURN NULL;
END $$;

CREATE TRIGGER forget AFTER DELETE ON code_parts REFERENCING OLD TABLE AS removed
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_forget_code();
