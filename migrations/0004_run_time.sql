-- A job's run time is the time that it spent in a running phase, and no longer all from its first
-- start to its end.
ALTER TABLE jobs
    -- The spans that have ended. Null in a row that only an earlier release has written.
    ADD ran interval,
    -- When the present span began.
    ADD running_since timestamptz;

-- An earlier release may end a job and leave its span open, so the job's end closes the span too.
CREATE FUNCTION slipway_run_time(
    ran interval, running_since timestamptz, started_at timestamptz, ended_at timestamptz
) RETURNS interval LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN started_at IS NULL THEN NULL
                WHEN ran IS NULL THEN coalesce(ended_at, now()) - started_at
                ELSE ran + greatest(coalesce(ended_at, now()) - running_since, '0') END
$$;

CREATE OR REPLACE FUNCTION slipway_roll_up(added jobs[], removed jobs[]) RETURNS void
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
                    CASE WHEN phase <> 'Deleted' AND finished_at IS NOT NULL
                         THEN slipway_bucket(slipway_run_time(
                             ran, running_since, first_started_at, finished_at)) END,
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

CREATE OR REPLACE VIEW slipway_jobs AS
SELECT cluster, uid, namespace, name, api_version, kind, queue, labels, resources, phase, reason,
       message, retries, created_at, first_started_at AS started_at, finished_at, deleted_at,
       date_part('epoch', first_started_at - created_at) AS wait_seconds,
       date_part('epoch', slipway_run_time(
           ran, running_since, first_started_at, coalesce(finished_at, deleted_at))) AS run_seconds,
       cause->>'category' AS cause, cause->>'summary' AS cause_summary,
       cause #>> '{attempt,node}' AS cause_node
FROM jobs;

-- Works out the run time of each stored job from its events. The trigger moves the job to its new
-- bucket in the totals, and holds all rows of a statement in memory, so they go a day at a time.
DO $$
DECLARE
    batch record;
BEGIN
    FOR batch IN SELECT DISTINCT cluster, date_trunc('day', created_at, 'UTC') AS day FROM jobs LOOP
        UPDATE jobs AS j SET (ran, running_since) = (
            SELECT CASE WHEN count(*) > 0
                        THEN coalesce(sum(greatest(next - at, '0')) FILTER (WHERE runs), '0') END,
                   max(at) FILTER (WHERE runs AND next IS NULL)
            FROM (SELECT (event->>'time')::timestamptz AS at,
                         lead((event->>'time')::timestamptz) OVER (ORDER BY sequence) AS next,
                         event #>> '{data,phase}' IN ('Running', 'Upgrading', 'Degraded') AS runs
                  FROM (SELECT sequence, payload::jsonb AS event FROM events AS e
                        WHERE e.cluster = j.cluster AND e.uid = j.uid OFFSET 0) AS parsed) AS steps)
        WHERE cluster = batch.cluster
          AND created_at >= batch.day AND created_at < batch.day + interval '24h';
    END LOOP;
END $$;
