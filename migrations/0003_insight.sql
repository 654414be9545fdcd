ALTER TABLE jobs
    ADD cause jsonb,
    -- `started_at` moves on when a job is resumed. This does not.
    ADD first_started_at timestamptz;
UPDATE jobs SET first_started_at = started_at WHERE started_at IS NOT NULL;

-- The newest event that retention has taken. A reader at an earlier cursor has missed some.
ALTER TABLE outbox ADD pruned bigint NOT NULL DEFAULT 0;

CREATE INDEX jobs_by_queue ON jobs (cluster, queue, created_at, uid) WHERE queue IS NOT NULL;
CREATE INDEX jobs_by_namespace_phase ON jobs (cluster, namespace, phase, created_at, uid);
CREATE INDEX jobs_by_namespace_name ON jobs (cluster, namespace, name, created_at, uid);
CREATE INDEX jobs_by_finish ON jobs (cluster, finished_at, uid) WHERE finished_at IS NOT NULL;
CREATE INDEX jobs_by_namespace_finish ON jobs (cluster, namespace, finished_at, uid)
    WHERE finished_at IS NOT NULL;
CREATE INDEX jobs_gone ON jobs (cluster, deleted_at) WHERE deleted_at IS NOT NULL;
CREATE INDEX events_of_no_job ON events (cluster, recorded_at) WHERE uid IS NULL;

-- The end of a container's output. It may arrive before its job, so it has no foreign key.
CREATE TABLE logs (
    cluster   text NOT NULL,
    uid       text COLLATE "C" NOT NULL,
    role      text COLLATE "C" NOT NULL,
    replica   bigint NOT NULL,
    attempt   bigint NOT NULL,
    container text NOT NULL,
    pod       text NOT NULL,
    leader    boolean NOT NULL,
    body      text NOT NULL,
    cut       boolean NOT NULL,
    position  bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (cluster, uid, role, replica, attempt, container)
);

-- Each Notification has been sent all of its events up to this cursor.
CREATE TABLE deliveries (
    cluster text NOT NULL,
    uid     text COLLATE "C" NOT NULL,
    cursor  bigint NOT NULL,
    PRIMARY KEY (cluster, uid)
);

-- Labels in order of time. The index on `jobs.labels` finds every match before it can sort them.
CREATE TABLE job_labels (
    cluster    text NOT NULL,
    key        text COLLATE "C" NOT NULL,
    value      text COLLATE "C" NOT NULL,
    created_at timestamptz NOT NULL,
    uid        text COLLATE "C" NOT NULL,
    namespace  text NOT NULL,
    PRIMARY KEY (cluster, key, created_at, uid)
);
CREATE INDEX job_labels_by_value ON job_labels (cluster, key, value, created_at, uid);

-- Totals by hour and by day. A row's size does not depend on how many jobs it counts. Those with
-- an empty namespace count the whole cluster again.
CREATE TABLE rollups (
    cluster       text NOT NULL,
    period        text NOT NULL,
    namespace     text NOT NULL,
    start         timestamptz NOT NULL,
    namespace_uid text NOT NULL,
    api_version   text NOT NULL,
    kind          text NOT NULL,
    queue         text NOT NULL,
    created       bigint NOT NULL,
    started       bigint NOT NULL,
    succeeded     bigint NOT NULL,
    failed        bigint NOT NULL,
    deleted       bigint NOT NULL,
    -- How many times fell in each `slipway_bucket`.
    waits         integer[] NOT NULL,
    runs          integer[] NOT NULL,
    -- For each node, the failed jobs that failed first on it.
    nodes         jsonb NOT NULL,
    PRIMARY KEY (cluster, period, namespace, start, namespace_uid, api_version, kind, queue)
) WITH (fillfactor = 70);
CREATE INDEX rollups_by_time ON rollups (cluster, period, start);

-- 1 is under a second. From there, four buckets to each doubling, up to 48 days.
CREATE FUNCTION slipway_bucket(span interval) RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN span < '1s' THEN 1
                WHEN span >= '1s'
                THEN least(90, 2 + floor(4 * ln(date_part('epoch', span)) / ln(2::float8)))::integer
           END
$$;

CREATE FUNCTION slipway_histogram(buckets integer[], counts bigint[]) RETURNS integer[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    histogram integer[] := array_fill(0, ARRAY[90]);
BEGIN
    FOR i IN 1 .. coalesce(cardinality(buckets), 0) LOOP
        histogram[buckets[i]] := histogram[buckets[i]] + counts[i];
    END LOOP;
    RETURN histogram;
END $$;

CREATE FUNCTION slipway_add(a integer[], b integer[]) RETURNS integer[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF 0 = ALL (b) THEN
        RETURN a;
    END IF;
    RETURN ARRAY(SELECT x + y FROM unnest(a, b) AS pair(x, y));
END $$;

CREATE FUNCTION slipway_add(a jsonb, b jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF b = '{}' THEN
        RETURN a;
    END IF;
    RETURN a || (SELECT jsonb_object_agg(key, coalesce((a->>key)::bigint, 0) + value::bigint)
                 FROM jsonb_each_text(b));
END $$;

CREATE AGGREGATE slipway_sum(integer[]) (sfunc = slipway_add, stype = integer[]);
CREATE AGGREGATE slipway_sum(jsonb) (sfunc = slipway_add, stype = jsonb);

-- In seconds: the middle of the bucket that holds the fraction's rank.
CREATE FUNCTION slipway_percentile(histogram integer[], fraction float8) RETURNS float8
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT min(CASE WHEN bucket = 1 THEN 0 ELSE power(2::float8, (bucket - 1.5) / 4) END)
    FROM (SELECT bucket, sum(count) OVER (ORDER BY bucket) AS reached, sum(count) OVER () AS total
          FROM unnest(histogram) WITH ORDINALITY AS h(count, bucket)) AS ranks
    WHERE total > 0 AND reached >= fraction * total
$$;

-- Counts the new versions of some jobs, and takes back what their old versions counted for.
CREATE FUNCTION slipway_roll_up(added jobs[], removed jobs[]) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    INSERT INTO rollups AS r
    SELECT cluster, period, s.namespace, date_trunc(period, at, 'UTC'), s.namespace_uid,
           api_version, kind, coalesce(queue, ''),
           coalesce(sum(n) FILTER (WHERE mark = 'created'), 0),
           coalesce(sum(n) FILTER (WHERE mark = 'started'), 0),
           coalesce(sum(n) FILTER (WHERE mark = 'Succeeded'), 0),
           coalesce(sum(n) FILTER (WHERE mark = 'Failed'), 0),
           coalesce(sum(n) FILTER (WHERE mark = 'Deleted'), 0),
           slipway_histogram(array_agg(wait) FILTER (WHERE wait IS NOT NULL),
                             array_agg(n) FILTER (WHERE wait IS NOT NULL)),
           slipway_histogram(array_agg(run) FILTER (WHERE run IS NOT NULL),
                             array_agg(n) FILTER (WHERE run IS NOT NULL)),
           coalesce(slipway_sum(jsonb_build_object(node, n)) FILTER (WHERE node IS NOT NULL), '{}')
    FROM (SELECT cluster, namespace, namespace_uid, api_version, kind, queue,
                 date_trunc('hour', at, 'UTC') AS at, mark, wait, run, node, sum(sign) AS n
          FROM (SELECT 1 AS sign, * FROM unnest(added)
                UNION ALL SELECT -1, * FROM unnest(removed)) AS j,
               LATERAL (VALUES
                   ('created', created_at, NULL::integer, NULL::integer, NULL),
                   ('started', first_started_at, slipway_bucket(first_started_at - created_at),
                    NULL, NULL),
                   (phase,
                    CASE WHEN phase = 'Deleted' THEN deleted_at
                         WHEN phase IN ('Succeeded', 'Failed')
                         THEN coalesce(finished_at, created_at) END,
                    NULL,
                    CASE WHEN phase <> 'Deleted'
                         THEN slipway_bucket(finished_at - first_started_at) END,
                    CASE WHEN phase = 'Failed' THEN cause #>> '{attempt,node}' END)
               ) AS m(mark, at, wait, run, node)
          WHERE at IS NOT NULL
          GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 HAVING sum(sign) <> 0) AS c,
         (VALUES ('hour'), ('day')) AS p(period),
         LATERAL (VALUES (c.namespace, c.namespace_uid), ('', '')) AS s(namespace, namespace_uid)
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
    ON CONFLICT ON CONSTRAINT rollups_pkey DO UPDATE SET
        created = r.created + excluded.created, started = r.started + excluded.started,
        succeeded = r.succeeded + excluded.succeeded, failed = r.failed + excluded.failed,
        deleted = r.deleted + excluded.deleted, waits = slipway_add(r.waits, excluded.waits),
        runs = slipway_add(r.runs, excluded.runs), nodes = slipway_add(r.nodes, excluded.nodes);
END $$;

-- Triggers keep both tables right whichever version of Slipway writes. Totals outlive their jobs.
CREATE FUNCTION slipway_count_jobs() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        PERFORM slipway_roll_up(ARRAY(SELECT j::jobs FROM added AS j), '{}');
        INSERT INTO job_labels
        SELECT cluster, key, value, created_at, uid, namespace FROM added, jsonb_each_text(labels);
    ELSE
        PERFORM slipway_roll_up(ARRAY(SELECT j::jobs FROM added AS j),
                                ARRAY(SELECT j::jobs FROM removed AS j));
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION slipway_relabel_job() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM job_labels
    WHERE cluster = OLD.cluster AND key = ANY (ARRAY(SELECT jsonb_object_keys(OLD.labels)))
      AND created_at = OLD.created_at AND uid = OLD.uid;
    INSERT INTO job_labels
    SELECT NEW.cluster, key, value, NEW.created_at, NEW.uid, NEW.namespace
    FROM jsonb_each_text(NEW.labels);
    RETURN NULL;
END $$;

SELECT slipway_roll_up(array_agg(jobs), '{}') FROM jobs GROUP BY date_trunc('day', created_at);
INSERT INTO job_labels
SELECT cluster, key, value, created_at, uid, namespace FROM jobs, jsonb_each_text(labels);

CREATE TRIGGER count_new AFTER INSERT ON jobs REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_count_jobs();
CREATE TRIGGER count_changed AFTER UPDATE ON jobs REFERENCING OLD TABLE AS removed NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_count_jobs();
CREATE TRIGGER relabel AFTER UPDATE OF labels ON jobs
    FOR EACH ROW WHEN (OLD.labels <> NEW.labels) EXECUTE FUNCTION slipway_relabel_job();
CREATE TRIGGER unlabel AFTER DELETE ON jobs FOR EACH ROW EXECUTE FUNCTION slipway_relabel_job();

-- What the grants that have ended held, by hour and by day.
CREATE TABLE usage_rollups (
    cluster       text NOT NULL,
    period        text NOT NULL,
    start         timestamptz NOT NULL,
    namespace     text NOT NULL,
    namespace_uid text NOT NULL,
    api_version   text NOT NULL,
    kind          text NOT NULL,
    queue         text NOT NULL,
    flavor        text NOT NULL,
    resource      text NOT NULL,
    nano_seconds  numeric NOT NULL,
    PRIMARY KEY (cluster, period, start, namespace, namespace_uid, api_version, kind, queue, flavor,
                 resource)
) WITH (fillfactor = 85);

CREATE FUNCTION slipway_roll_up_usage(added grants[]) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    INSERT INTO usage_rollups AS r
    SELECT cluster, period, date_trunc(period, hour, 'UTC'), namespace, namespace_uid, api_version,
           kind, coalesce(queue, ''), coalesce(flavor, ''), key,
           sum(value::numeric * extract(epoch FROM
               least(ended_at, hour + interval '1h') - greatest(started_at, hour))::numeric)
    FROM unnest(added), jsonb_each_text(nanos), (VALUES ('hour'), ('day')) AS p(period),
         generate_series(date_trunc('hour', started_at, 'UTC'), ended_at, interval '1h') AS hour
    WHERE ended_at > greatest(started_at, hour)
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
    ON CONFLICT ON CONSTRAINT usage_rollups_pkey
    DO UPDATE SET nano_seconds = r.nano_seconds + excluded.nano_seconds;
END $$;

-- A grant that has ended never changes, so each is counted once.
CREATE FUNCTION slipway_count_grants() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        PERFORM slipway_roll_up_usage(ARRAY(SELECT g::grants FROM added AS g));
    ELSE
        PERFORM slipway_roll_up_usage(ARRAY[NEW]);
    END IF;
    RETURN NULL;
END $$;

SELECT slipway_roll_up_usage(array_agg(grants)) FROM grants GROUP BY date_trunc('day', started_at);
CREATE TRIGGER count_new AFTER INSERT ON grants REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_count_grants();
CREATE TRIGGER count_ended AFTER UPDATE OF ended_at ON grants
    FOR EACH ROW WHEN (OLD.ended_at IS NULL AND NEW.ended_at IS NOT NULL)
    EXECUTE FUNCTION slipway_count_grants();

-- The views are a promise to their readers. The tables behind them are not.
CREATE VIEW slipway_jobs AS
SELECT cluster, uid, namespace, name, api_version, kind, queue, labels, resources, phase, reason,
       message, retries, created_at, first_started_at AS started_at, finished_at, deleted_at,
       date_part('epoch', first_started_at - created_at) AS wait_seconds,
       date_part('epoch', finished_at - first_started_at) AS run_seconds,
       cause->>'category' AS cause, cause->>'summary' AS cause_summary,
       cause #>> '{attempt,node}' AS cause_node
FROM jobs;

CREATE VIEW slipway_attempts AS
SELECT cluster, uid, j.namespace, j.name, j.kind, role, replica, number, pod, container, node,
       outcome, outcome = 'Disrupted' AS disrupted, exit_code, a.reason, a.message, a.started_at,
       a.finished_at
FROM attempts AS a JOIN jobs AS j USING (cluster, uid);

CREATE VIEW slipway_events AS
SELECT cluster, cursor, id, uid, sequence, recorded_at, payload::jsonb AS event FROM events;

CREATE VIEW slipway_stats AS
SELECT cluster, period, start, namespace, api_version, kind, queue, created, started, succeeded,
       failed, deleted, waits, runs
FROM rollups WHERE namespace <> '';

CREATE VIEW slipway_node_failures AS
SELECT cluster, period, start, namespace, api_version, kind, queue, key AS node,
       value::bigint AS jobs
FROM rollups, jsonb_each_text(nodes) WHERE namespace <> '' AND value <> '0';
